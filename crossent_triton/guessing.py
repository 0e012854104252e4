"""The gradient written in forward, for the upstream gradient last seen: two passes instead of three.

The upstream gradient is rarely 1, but it rarely changes. Backward compares it with the guess on the device,
and runs the same kernel again if they differ. `kernels/guess.py` is the other half.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from . import native
from .backend import uses_kernels
from .kernels.arguments import Guess, Upstream
from .modes import has_saved_tensor_hooks, is_capturing, is_plain_eager

# By device and number of classes, so that a model's different heads do not spoil each other's guess.
latest_guesses: dict[tuple[torch.device, int], Tensor] = {}


class Loss(Protocol):
    """A scalar loss of some tensors, the first of which is the logits and alone needs a gradient."""

    def new_gradient(self, logits: Tensor) -> Tensor:
        """A buffer in the layout that the kernel writes."""

    def first_pass(self, tensors: Any, upstream: Upstream, gradient: Tensor, guess: Guess) -> tuple[Tensor, ...]:
        """Fill in the denominator and `guess.used`, and return the loss followed by any detached results."""

    def check(self, tensors: Any, upstream: Upstream, gradient: Tensor, guess: Guess) -> None:
        """Launch the first pass's kernel again, to check the guess."""

    def native(self, tensors: Any) -> Tensor:
        """The same loss from differentiable operators."""


def can_guess(logits: Tensor, target: Tensor) -> bool:
    return (
        is_plain_eager(logits)
        and logits.requires_grad
        and not target.requires_grad
        and torch.is_grad_enabled()
        and uses_kernels(logits)
        and not has_saved_tensor_hooks()
        and not is_capturing(logits)
    )


class Guessed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Loss, key: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        logits = tensors[0]
        latest = latest_guesses.get((logits.device, key))
        if latest is None:
            latest = latest_guesses[logits.device, key] = logits.new_ones(2, dtype=torch.float32)
        ctx.loss, ctx.guess, ctx.denominator = loss, Guess(latest, torch.empty_like(latest)), latest.new_empty(())
        ctx.gradient = loss.new_gradient(logits)
        outputs = loss.first_pass(tensors, Upstream(ctx.guess.used, ctx.denominator), ctx.gradient, ctx.guess)
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(*outputs[1:])
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *detached: None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        # Autograd takes over a buffer without a copy only if nothing else refers to it.
        gradient, ctx.gradient = ctx.gradient, None
        if upstream is None:
            gradient = None
        elif torch.is_grad_enabled():
            (gradient,) = native.differentiable_gradients(lambda: ctx.loss.native(tensors), tensors, [True], upstream)
        else:
            if gradient is None:  # a second backward
                gradient = ctx.loss.new_gradient(tensors[0])
                ctx.guess.used.zero_()
            if upstream.data_ptr() % 16:  # Triton would compile another kernel, whose bits might differ
                upstream = upstream.clone()
            ctx.loss.check(tensors, Upstream(upstream, ctx.denominator), gradient, ctx.guess)
        return None, None, gradient, *[None] * (len(tensors) - 1)
