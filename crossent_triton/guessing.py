"""The gradient written in forward, for the upstream gradient last seen: two passes instead of three.

The upstream gradient is rarely 1, but it rarely changes. Backward compares it with the guess on the device,
and runs the same kernel again if they differ. All of that is on the device, so a CUDA graph can replay it.
`kernels/guess.py` is the other half.
"""

from typing import Any, Protocol

import torch
from torch import Tensor

from . import native
from .backend import uses_kernels
from .kernels.arguments import Check, Guess, Upstream
from .modes import has_saved_tensor_hooks, is_plain_eager, save_for_backward, unwrapped

# By device and number of classes, so that a model's different heads do not spoil each other's guess.
latest_guesses: dict[tuple[torch.device, int], Tensor] = {}


class Loss(Protocol):
    """A scalar loss of some tensors, the first of which is the logits and alone needs a gradient."""

    def run(self, tensors: Any, upstream: Upstream, guess: Guess) -> tuple[tuple[Tensor, ...], Tensor, Check]:
        """Fill in the denominator and `guess.used`. Returns the loss with any stats, the gradient and its check."""

    def native(self, tensors: Any) -> Tensor:
        """The same loss from differentiable operators."""


def can_guess(logits: Tensor, target: Tensor, *others: Any) -> bool:
    return (
        is_plain_eager(logits, target, *others)
        and logits.requires_grad
        and not target.requires_grad
        and torch.is_grad_enabled()
        and uses_kernels(logits)
        and not has_saved_tensor_hooks()
    )


def run_with_guess(loss: Loss, key: int, tensors: tuple[Tensor, ...]) -> tuple[tuple[Tensor, ...], Tensor, Check]:
    device = tensors[0].device
    if (latest := latest_guesses.get((device, key))) is None:
        latest = latest_guesses[device, key] = torch.ones(2, dtype=torch.float32, device=device)
    guess = Guess(latest, torch.empty_like(latest))
    return loss.run(tensors, Upstream(guess.used, latest.new_empty(())), guess)


class Guessed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Loss, key: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        outputs, *ctx.unchecked = run_with_guess(loss, key, tensors)
        ctx.loss, ctx.key = loss, key
        save_for_backward(ctx, *tensors, constant=outputs[1:])
        return outputs

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *detached: None) -> tuple[Tensor | None, ...]:
        tensors, gradient = ctx.saved_tensors, None
        # Autograd takes over a buffer without a copy only if nothing else refers to it.
        unchecked, ctx.unchecked = ctx.unchecked, None
        if upstream is not None and torch.is_grad_enabled():
            (gradient,) = native.differentiable_gradients(lambda: ctx.loss.native(tensors), tensors, [True], upstream)
        elif upstream is not None:
            gradient, check = unchecked or run_with_guess(ctx.loss, ctx.key, tensors)[1:]  # a second backward
            check(unwrapped(upstream))
        return None, None, gradient, *[None] * (len(tensors) - 1)
