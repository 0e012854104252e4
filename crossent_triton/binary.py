"""`binary_cross_entropy_with_logits`: the two-class form, for heads with very many independent labels."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import checks, dtensor, native
from .backend import kernels, uses_kernels
from .guessing import Guessed, can_guess
from .kernels.arguments import Broadcast, Gradients, Guess, Upstream
from .modes import is_transformed, operator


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
    if reduction != "none" and can_guess(input, target):
        return Guessed.apply(BinaryLoss(reduction), 2, *tensors)[0]  # type: ignore[no-any-return]
    return run(*tensors, reduction)  # type: ignore[no-any-return]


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
    return Broadcast(factor.expand(factor.shape[:first] + shape[first:end] + factor.shape[end:]).contiguous(), period, repeat)


def sweep(logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, **outputs: Any) -> Any:
    factors = broadcast(weight, logits.shape), broadcast(pos_weight, logits.shape)
    return kernels().binary_sweep(logits.contiguous(), target.contiguous(), *factors, **outputs)


def divisor(logits: Tensor, reduction: str) -> float:
    return float(logits.numel()) if reduction == "mean" else 1.0


class BinaryLoss(NamedTuple):
    """The reduced loss of (logits, target, weight, pos_weight), as `guessing.Loss`."""

    reduction: str

    def new_gradient(self, logits: Tensor) -> Tensor:
        return logits.new_empty(logits.shape)

    def first_pass(self, tensors: Any, upstream: Upstream, gradient: Tensor, guess: Guess) -> tuple[Tensor, ...]:
        kernels().prepare(upstream.denominator, guess, divisor(tensors[0], self.reduction))
        sums = sweep(*tensors, summed=True, upstream=upstream, gradients=Gradients(gradient), guess=guess)
        loss = torch.empty_like(upstream.denominator)
        kernels().reduce(loss, sums, upstream.denominator)
        return (loss,)

    def check(self, tensors: Any, upstream: Upstream, gradient: Tensor, guess: Guess) -> None:
        sweep(*tensors, summed=True, upstream=upstream, gradients=Gradients(gradient), guess=guess, checking=True)

    def native(self, tensors: Any) -> Tensor:
        return native.binary_cross_entropy(*tensors, self.reduction)  # type: ignore[call-arg]


def new_loss(logits: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: str) -> Tensor:
    return logits.new_empty(logits.shape if reduction == "none" else (), dtype=torch.float32)


def binary(logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str) -> Tensor:
    loss = new_loss(logits, target, weight, pos_weight, reduction)
    if reduction == "none":
        sweep(logits, target, weight, pos_weight, losses=loss)
    else:
        kernels().reduce(loss, sweep(logits, target, weight, pos_weight, summed=True), divisor(logits, reduction))
    return loss


def new_gradients(logits: Tensor, target: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    needed = rest[-1]
    return logits.new_empty(logits.shape if needed[0] else 0), target.new_empty(target.shape if needed[1] else 0)


def binary_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    upstream: Tensor,
    reduction: str,
    needed: list[bool],
) -> tuple[Tensor, Tensor]:
    buffers = new_gradients(logits, target, needed)
    gradients = Gradients(*(buffer if need else None for buffer, need in zip(buffers, needed, strict=True)))
    if reduction == "none" and any(upstream.stride()):
        arriving = Upstream(loss=upstream.contiguous())
    else:  # one number, even if it was expanded
        arriving = Upstream(upstream.as_strided((), ()) / divisor(logits, reduction))
    sweep(logits, target, weight, pos_weight, upstream=arriving, gradients=gradients)
    return buffers


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:4])
    ctx.reduction = inputs[4]


def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    tensors, needed = ctx.saved_tensors, list(ctx.needs_input_grad[:2])
    if torch.is_grad_enabled():
        found = native.differentiable_gradients(lambda: BinaryLoss(ctx.reduction).native(tensors), tensors, needed, upstream)
    else:
        found = run_backward(*tensors, upstream, ctx.reduction, needed)
    return *(each if need else None for each, need in zip(found, needed, strict=True)), None, None, None


run = operator("binary", binary, new_loss, setup_context=setup_context, backward=backward)
run_backward = operator("binary_backward", binary_backward, new_gradients)
