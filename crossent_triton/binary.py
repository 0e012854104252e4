"""`binary_cross_entropy_with_logits`: the two-class form, for heads with very many independent labels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks, dtensor, native
from .backend import kernels, uses_kernels
from .guessing import Guessed, can_guess
from .kernels.arguments import Broadcast, Check, Gradients, Guess, Upstream
from .modes import Outputs, is_transformed, operator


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
    reduction = checks.reduction_of(reduction, size_average, reduce)
    checks.check_tensor("input", input, checks.FLOAT_DTYPES)
    checks.check_tensor("target", target, checks.FLOAT_DTYPES, input.device)
    checks.check_shape("target", target, input.shape, "that of the input")
    factors = [factor for factor in (weight, pos_weight) if factor is not None]
    for name, factor in (("weight", weight), ("pos_weight", pos_weight)):
        if factor is not None and not broadcasts(factor.shape, input.shape):
            raise ValueError(f"{name} of shape {list(factor.shape)} does not broadcast to {list(input.shape)}")

    unusual = any(factor.requires_grad or factor.device != input.device for factor in factors)
    fused = uses_kernels(input) and uses_kernels(target) and input.numel() > 0
    if unusual or not fused or is_transformed() or dtensor.any_among(input, target):
        return native.binary_cross_entropy(input, target, weight, pos_weight, reduction)
    tensors = input.contiguous(), target.contiguous(), weight, pos_weight
    if reduction != "none" and can_guess(*tensors):
        return Guessed.apply(BinaryLoss(reduction), 2, *tensors)[0]
    return run(*tensors, reduction)[0]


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


def sweep(logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, **outputs: Any) -> Any:
    factors = broadcast(weight, logits.shape), broadcast(pos_weight, logits.shape)
    return kernels().binary_sweep(logits.contiguous(), target.contiguous(), *factors, **outputs)


def divisor(logits: Tensor, reduction: str) -> float:
    return float(logits.numel()) if reduction == "mean" else 1.0


class BinaryLoss(NamedTuple):
    """The reduced loss of (logits, target, weight, pos_weight), as `guessing.Loss`."""

    reduction: str

    def run(self, tensors: Any, upstream: Upstream, guess: Guess) -> tuple[tuple[Tensor, ...], Tensor, Check]:
        kernels().prepare(upstream.denominator, guess, divisor(tensors[0], self.reduction))
        loss, gradient = torch.empty_like(upstream.denominator), tensors[0].new_empty(tensors[0].shape)
        sums, check = sweep(*tensors, summed=True, upstream=upstream, gradients=Gradients(gradient), guess=guess)
        kernels().reduce(loss, sums, upstream.denominator)
        return (loss,), gradient, check

    def native(self, tensors: Any) -> Tensor:
        return native.binary_cross_entropy(*tensors, self.reduction)  # type: ignore[call-arg]


def new_loss(logits: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: str) -> Outputs:
    return (logits.new_empty(logits.shape if reduction == "none" else (), dtype=torch.float32),)


def binary(logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str) -> Outputs:
    (loss,) = new_loss(logits, target, weight, pos_weight, reduction)
    if reduction == "none":
        sweep(logits, target, weight, pos_weight, losses=loss)
    else:
        kernels().reduce(loss, sweep(logits, target, weight, pos_weight, summed=True)[0], divisor(logits, reduction))
    return (loss,)


def new_gradients(logits: Tensor, target: Tensor, *rest: Any) -> Outputs:
    return tuple(
        each.new_empty(each.shape) if needed else None for each, needed in zip((logits, target), rest[-1], strict=True)
    )


def binary_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    upstream: Tensor,
    reduction: str,
    needed: list[bool],
) -> Outputs:
    buffers = new_gradients(logits, target, needed)
    if reduction == "none" and any(upstream.stride()):
        arriving = Upstream(loss=upstream.contiguous())
    else:  # one number, even if it was expanded
        arriving = Upstream(upstream.as_strided((), ()) / divisor(logits, reduction))
    sweep(logits, target, weight, pos_weight, upstream=arriving, gradients=Gradients(*buffers))
    return buffers


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.reduction = inputs[4]


def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    tensors, needed = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
    if torch.is_grad_enabled():
        found = native.differentiable_gradients(
            lambda: BinaryLoss(ctx.reduction).native(tensors), tensors, needed, upstream
        )
    else:
        found = run_backward(*tensors, upstream, ctx.reduction, needed)
    return *(each if need else None for each, need in zip(found, needed, strict=True)), None, None, None


run = operator("binary", binary, new_loss, 1, setup_context=setup_context, backward=backward)
run_backward = operator("binary_backward", binary_backward, new_gradients, 2)
