"""Running a loss in whichever way PyTorch is running us. This is the one place that chooses between them.

| PyTorch is                                          | The loss runs as                                      |
|-----------------------------------------------------|-------------------------------------------------------|
| In plain eager mode                                 | A `Step`, inside the autograd function `Eager`        |
| Compiling, in a dispatch mode, or given a subclass  | The custom operators of `custom_op.py`                |
| In `torch.func` or forward-mode differentiation     | The definition's `composite` of PyTorch's operators   |

Eager calls avoid the custom operators because the dispatcher would cost more host time than the launches do.
"""

from typing import Any

import torch
from torch import Tensor

from . import saving
from .call import Call, Scores, Side, Tensors, differentiable_scores
from .custom_op import CustomOperator
from .definition import Definition, Inputs, Step
from .torch_internals import is_plain_eager, is_transformed


class Operator[S: Side]:
    def __init__(self, definition: Definition[S]) -> None:
        self.definition, self.inputs, self.custom = definition, Inputs(definition), CustomOperator(definition)

    def run(self, call: Call[S]) -> Scores:
        if is_transformed():  # a custom operator would drop forward-mode tangents without a word
            return self.definition.composite(call)
        tensors = call.tensors
        differentiable = self.inputs.differentiable(tensors)
        needs = self.inputs.needing_gradients(differentiable)
        call = Call(call.student, call.targets, call.teacher, call.objective, call.request, needs)
        if not is_plain_eager(tensors):
            return self.custom.scores(call)
        step = self.definition.choose_step(call)
        if not call.needs:
            scores, _ = step.forward(call)
            return scores
        return Scores(*Eager.apply(self, step, call, *differentiable))


class Eager(torch.autograd.Function):
    """The differentiable tensors are in `call` already. They are also arguments so that autograd sees them."""

    @staticmethod
    def forward[S: Side](
        ctx: Any, operator: Operator[S], step: Step[S], call: Call[S], *differentiable: Tensor | None
    ) -> Tensors:
        scores, saved = step.forward(call)
        ctx.operator, ctx.step, ctx.options = operator, step, (call.objective, call.request, call.needs)
        saving.save(ctx, (*call.tensors, *saved))
        if not call.request.stats:
            return (scores.loss,)
        has_gradient = differentiable_scores(call.request)
        detached = [score for name, score in scores._asdict().items() if name not in has_gradient]
        ctx.mark_non_differentiable(*[score for score in detached if score is not None])
        ctx.set_materialize_grads(False)  # a gradient that never arrives stays None, and costs nothing
        return tuple(scores)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> Tensors:
        operator: Operator[Side] = ctx.operator
        step: Step[Side] = ctx.step
        definition, dscores = operator.definition, Scores(*arriving)
        if all(each is None for each in arriving):
            step.release()
            return (None,) * (3 + len(definition.differentiable))
        tensors = saving.restore(ctx, may_move=definition.operands_may_move)
        call, saved = operator.inputs.call_of(tensors, *ctx.options), tensors[len(operator.inputs.names) :]
        if not torch.is_grad_enabled() and is_plain_eager(arriving):
            return None, None, None, *step.backward(call, saved, dscores)
        step.release()
        saved = definition.traced.from_eager(step, call, saved)
        return None, None, None, *operator.custom.gradients(call, saved, dscores)
