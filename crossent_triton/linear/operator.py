"""The head as a differentiable operator."""

from ..core.call import Call, Scores
from ..core.definition import Definition
from ..core.operators import Operator
from .head import Head, HeadGradients
from .planning import make_plan
from .strategies import Strategy
from .traced import TRACED


def planned_strategy(call: Call[Head]) -> Strategy:
    plan = make_plan(call)
    return plan.schedule.strategy(plan)


def no_composite(call: Call[Head]) -> Scores:
    raise NotImplementedError(
        "the linear head has no second derivative, and does not support torch.func or forward-mode AD"
    )


OPERATOR = Operator(
    Definition(
        name="linear",
        side=Head,
        differentiable=HeadGradients._fields,
        choose_step=planned_strategy,
        composite=no_composite,
        traced=TRACED,
        operands_may_move=True,  # FSDP and ZeRO-3 free a head after forward
    )
)
