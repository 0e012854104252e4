"""`binary_cross_entropy_with_logits`: the two-class form, for heads with very many independent labels."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core import checks
from ..core.backend import kernels, uses_kernels
from ..core.call import Call, Scores, Targets, Tensors, accumulator_dtype, required
from ..core.definition import Definition, Step, Traced
from ..core.operators import Operator
from ..core.options import cached_options
from ..core.saving import savable
from ..core.torch_internals import legacy_reduction
from ..kernels.arguments import Broadcast, Gradients, Total, Upstream, Verify
from ..parallel import dtensor
from .composite import without_impossible_classes
from .speculative import Speculative, guess_for, may_speculate


class WeightedLogits(NamedTuple):
    """The logits, and the two factors of their losses. Each factor broadcasts to the logits' shape."""

    logits: Tensor
    weight: Tensor | None
    pos_weight: Tensor | None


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
    objective, request = cached_options({"reduction": reduction})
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
    split = None
    if dtensor.any_among(input, target, weight, pos_weight):
        split = dtensor.split_elements(input, objective, request)
        input, target = (required(dtensor.local_elements(each, split)) for each in (input, target))
        weight, pos_weight = (dtensor.local_elements(each, split) for each in (weight, pos_weight))
        request, fused = split.request, fused and input.numel() > 0
    if fused:
        input, target = input.contiguous(), target.contiguous()
    call = Call(WeightedLogits(input, weight, pos_weight), Targets(probabilities=target), None, objective, request)
    scores = OPERATOR.run(call) if fused else by_pytorch(call)
    return required((scores if split is None else dtensor.assembled(scores, split)).loss)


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


def operands(call: Call[WeightedLogits]) -> tuple[Tensor, Tensor, Broadcast, Broadcast]:
    """The logits, the target and both factors, as the kernel reads them."""
    logits, weight, pos_weight = call.student
    target = required(call.targets.probabilities)
    factors = broadcast(weight, logits.shape), broadcast(pos_weight, logits.shape)
    return logits.contiguous(), target.contiguous(), *factors


def divisor(call: Call[WeightedLogits]) -> float:
    return float(call.student.logits.numel()) if call.request.reduction == "mean" else 1.0


def new_loss(call: Call[WeightedLogits]) -> Tensor:
    logits = call.student.logits
    return logits.new_empty(() if call.request.reduced else logits.shape, dtype=torch.float32)


def new_gradients(call: Call[WeightedLogits]) -> Gradients:
    tensors = {"logits": call.student.logits, "probabilities": required(call.targets.probabilities)}
    return Gradients(**{name: tensors[name].new_empty(tensors[name].shape) for name in call.needs})


class BinaryTwoStep(Step[WeightedLogits]):
    """The loss in forward and the gradient in backward. Each element stands alone, so nothing needs saving."""

    def forward(self, call: Call[WeightedLogits]) -> tuple[Scores, Tensors]:
        loss = new_loss(call)
        if call.request.reduced:
            kernels("binary").element_pass(*operands(call), total=Total(loss, None, divisor(call)))
        else:
            kernels("binary").element_pass(*operands(call), losses=loss)
        return Scores(loss), ()

    def backward(self, call: Call[WeightedLogits], saved: Tensors, dscores: Scores) -> Gradients:
        gradients, dloss = new_gradients(call), required(dscores.loss)
        if any(dloss.stride()):
            upstream = Upstream(dloss=dloss.contiguous())
        else:  # one number, even if it was expanded
            upstream = Upstream(dreduced=dloss.as_strided((), ()) / divisor(call))
        kernels("binary").element_pass(*operands(call), upstream=upstream, gradients=gradients)
        return gradients


def speculate_elements(call: Call[WeightedLogits]) -> tuple[Scores, Tensor, Verify]:
    loss, gradients = new_loss(call), new_gradients(call)
    total, guess = Total(loss, None, divisor(call)), guess_for(loss.device, "binary")
    verify = kernels("binary").element_pass(*operands(call), total=total, gradients=gradients, latest=guess)
    return Scores(loss), required(gradients.logits), verify


def by_pytorch(call: Call[WeightedLogits]) -> Scores:
    """PyTorch's own function, in fp32 or wider. It serves where there are no kernels, and for second derivatives."""
    logits, *factors, target = savable((*call.student, call.targets.probabilities))
    logits, target = required(logits), required(target)
    dtype = torch.promote_types(accumulator_dtype(logits), target.dtype)
    weight, pos_weight = (None if each is None else each.to(dtype) for each in factors)
    logits = without_impossible_classes(logits.to(dtype), target)
    reduction = required(call.request.reduction)
    loss = F.binary_cross_entropy_with_logits(
        logits, target.to(dtype), weight, reduction=reduction, pos_weight=pos_weight
    )
    return Scores(loss)


def choose_step(call: Call[WeightedLogits]) -> Step[WeightedLogits]:
    return Speculative(speculate_elements) if may_speculate(call) else TWO_STEP


TWO_STEP = BinaryTwoStep()
OPERATOR = Operator(
    Definition(
        name="binary",
        side=WeightedLogits,
        differentiable=Gradients._fields,
        choose_step=choose_step,
        composite=by_pytorch,
        traced=Traced(
            saved=(),
            forward=TWO_STEP.forward,
            backward=TWO_STEP.backward,
            fake_forward=lambda call: (Scores(new_loss(call)), ()),
            fake_backward=new_gradients,
            from_eager=lambda step, call, saved: saved,
        ),
    )
)
