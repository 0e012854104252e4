"""`binary_cross_entropy_with_logits`: the two-class form, for heads with very many independent labels.

In its `Targets`, `token_weights` is `weight` and `class_weights` is `pos_weight`.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.backend import kernels, uses_kernels
from ..core.call import Call, Logits, Scores, Targets
from ..core.operators import Definition, Needed, Operator
from ..core.options import settings_of
from ..core.torch_internals import legacy_reduction
from ..kernels.arguments import Broadcast, Gradients, Total, Upstream, Verify
from ..parallel import dtensor
from . import composite
from .entry import NO_TEACHER, run
from .speculative import latest_for


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.binary_cross_entropy_with_logits`, with the values and gradients of `input.float()`."""
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    objective, request = settings_of({"reduction": reduction})
    checks.check_tensor("input", input, checks.FLOAT_DTYPES)
    checks.check_tensor("target", target, checks.FLOAT_DTYPES, input.device)
    checks.check_shape("target", target, input.shape, "that of the input")
    fused = uses_kernels(input) and uses_kernels(target) and input.numel() > 0
    for name, factor in (("weight", weight), ("pos_weight", pos_weight)):
        if factor is not None:
            if not isinstance(factor, Tensor):
                raise TypeError(f"{name} must be a tensor, got {type(factor).__name__}")
            if not broadcasts(factor.shape, input.shape):
                raise ValueError(f"{name} of shape {list(factor.shape)} does not broadcast to {list(input.shape)}")
            fused = fused and not factor.requires_grad and factor.device == input.device
    if fused := fused and not dtensor.any_among(input, target, weight, pos_weight):
        input, target = input.contiguous(), target.contiguous()
    targets = Targets(target, class_weights=pos_weight, token_weights=weight)
    return run(Call(Logits(input), targets, NO_TEACHER, objective, request), OPERATOR, speculate, not fused).loss


class State(NamedTuple):
    pass


def broadcasts(shape: torch.Size, to: torch.Size) -> bool:
    return len(shape) <= len(to) and all(a == 1 or a == b for a, b in zip(shape[::-1], to[::-1], strict=False))


def broadcast(factor: Tensor | None, shape: torch.Size) -> Broadcast:
    """The factor, expanded only between the first and the last dimension on which it varies."""
    if factor is None:
        return Broadcast()
    factor = factor.reshape((1,) * (len(shape) - factor.dim()) + factor.shape)
    varying = [dim for dim, size in enumerate(factor.shape) if size > 1]
    first, end = (varying[0], varying[-1] + 1) if varying else (len(shape), len(shape))
    period, repeat = math.prod(shape[first:]), math.prod(shape[end:])
    if period >= 2**31 or (period == shape.numel() and repeat == 1):
        return Broadcast(factor.expand(shape).contiguous())
    return Broadcast(
        factor.expand(factor.shape[:first] + shape[first:end] + factor.shape[end:]).contiguous(), period, repeat
    )


def operands(call: Call) -> tuple[Any, ...]:
    logits, targets = call.student.logits, call.targets
    factors = broadcast(targets.token_weights, logits.shape), broadcast(targets.class_weights, logits.shape)
    return logits.contiguous(), targets.probabilities.contiguous(), *factors


def divisor(call: Call) -> float:
    return float(call.student.logits.numel()) if call.request.reduction == "mean" else 1.0


def new_scores(call: Call, needed: Needed = ()) -> tuple[Scores, State]:
    logits = call.student.logits
    return Scores(logits.new_empty(() if call.request.reduced else logits.shape, dtype=torch.float32)), State()


def new_gradients(call: Call, needed: Needed) -> Gradients:
    tensors = zip((call.student.logits, call.targets.probabilities), needed, strict=True)
    return Gradients(*[each.new_empty(each.shape) if need else None for each, need in tensors])


def forward(call: Call, needed: Needed) -> tuple[Scores, State]:
    scores, state = new_scores(call)
    if call.request.reduced:
        kernels("binary").element_pass(*operands(call), total=Total(scores.loss, None, divisor(call)))
    else:
        kernels("binary").element_pass(*operands(call), losses=scores.loss)
    return scores, state


def backward(call: Call, state: State, dscores: Scores, needed: Needed, eager: bool) -> Gradients:
    gradients = new_gradients(call, needed)
    if any(dscores.loss.stride()):
        upstream = Upstream(dloss=dscores.loss.contiguous())
    else:  # one number, even if it was expanded
        upstream = Upstream(dscores.loss.as_strided((), ()) / divisor(call))
    kernels("binary").element_pass(*operands(call), upstream=upstream, gradients=gradients)
    return gradients


def speculate(call: Call) -> tuple[Scores, Tensor, Verify]:
    (scores, _), gradients = new_scores(call), new_gradients(call, (True, False))
    total, latest = Total(scores.loss, None, divisor(call)), latest_for(scores.loss.device, "binary")
    return (
        scores,
        gradients.logits,
        kernels("binary").element_pass(*operands(call), total=total, gradients=gradients, latest=latest),
    )


OPERATOR = Operator(Definition("binary", Logits, State, forward, backward, new_scores, new_gradients, composite.binary))
