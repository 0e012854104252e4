"""A `Plan` as two tensors, since nothing else can pass from one custom operator to the next."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call
from ..core.layout import token_count
from .backward import BACKWARDS
from .distributed import Place
from .head import Head, HeadGradients
from .plan import Plan
from .problem import Schedule, Tile
from .routes import ROUTES
from .strategies import STRATEGIES
from .tokens import TakenTokens


class PlanNumbers(NamedTuple):
    """All of a plan but its tokens' indices. They are kept in a tensor on the host, where reading them is no wait."""

    strategy: int  # an index into `STRATEGIES`
    route: int  # and into `ROUTES`
    multiplier_in_forward: int  # and these two into `BACKWARDS`
    multiplier_in_backward: int
    forward_rows: int
    forward_columns: int
    backward_rows: int  # 0 if there is no backward tile
    backward_columns: int
    casts_once: int
    buffers_weight_gradient: int
    first_class: int
    classes: int
    vocabulary: int
    widest: int
    tokens: int
    masks_ignored: int
    saved_tokens: int
    saved_classes: int
    needs: int  # the gradients that it was made for: a bit for each field of `HeadGradients`


def bits_of(needs: tuple[str, ...]) -> int:
    return sum(1 << HeadGradients._fields.index(name) for name in needs)


def serialised(plan: Plan, call: Call[Head]) -> tuple[Tensor, Tensor]:
    """The plan's numbers, and the indices of its tokens, padded with zeros to one for each of the call's."""
    schedule, tokens, backward = plan.schedule, plan.tokens, plan.schedule.backward_tile or Tile(0, 0)
    numbers = PlanNumbers(
        strategy=STRATEGIES.index(schedule.strategy),
        route=ROUTES.index(plan.route),
        multiplier_in_forward=BACKWARDS.index(plan.multiplier_in_forward),
        multiplier_in_backward=BACKWARDS.index(plan.multiplier_in_backward),
        forward_rows=schedule.forward_tile.rows,
        forward_columns=schedule.forward_tile.columns,
        backward_rows=backward.rows,
        backward_columns=backward.columns,
        casts_once=schedule.casts_once,
        buffers_weight_gradient=plan.buffers_weight_gradient,
        **plan.place._asdict(),
        tokens=tokens.size,
        masks_ignored=tokens.masks_ignored,
        saved_tokens=plan.saved_tokens,
        saved_classes=plan.saved_classes,
        needs=bits_of(call.needs),
    )
    indices = call.student.hidden.new_zeros(token_count(call.student.hidden), dtype=torch.int64)
    if tokens.indices is not None:
        indices[: tokens.size] = tokens.indices
    return torch.tensor(numbers, device="cpu"), indices


def fake_serialised(call: Call[Head]) -> tuple[Tensor, Tensor]:
    hidden = call.student.hidden
    numbers = torch.empty(len(PlanNumbers._fields), dtype=torch.int64, device="meta" if hidden.is_meta else "cpu")
    return numbers, hidden.new_empty(token_count(hidden), dtype=torch.int64)


def deserialised(numbers: Tensor, indices: Tensor, call: Call[Head]) -> tuple[Plan, bool]:
    """The plan, and whether it was made for every gradient that `call` now needs."""
    given = PlanNumbers(*numbers.numpy().tolist())
    schedule = Schedule(
        strategy=STRATEGIES[given.strategy],
        forward_tile=Tile(given.forward_rows, given.forward_columns),
        backward_tile=Tile(given.backward_rows, given.backward_columns) if given.backward_rows else None,
        casts_once=bool(given.casts_once),
    )
    takes_all = given.tokens == len(indices)
    plan = Plan(
        schedule=schedule,
        route=ROUTES[given.route],
        multiplier_in_forward=BACKWARDS[given.multiplier_in_forward],
        multiplier_in_backward=BACKWARDS[given.multiplier_in_backward],
        place=Place(given.first_class, given.classes, given.vocabulary, given.widest),
        tokens=TakenTokens(given.tokens, None if takes_all else indices[: given.tokens], bool(given.masks_ignored)),
        buffers_weight_gradient=bool(given.buffers_weight_gradient),
        saved_tokens=given.saved_tokens,
        saved_classes=given.saved_classes,
    )
    return plan, bits_of(call.needs) & ~given.needs == 0
