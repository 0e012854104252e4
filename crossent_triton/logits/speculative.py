"""The gradient written in forward, for the upstream gradient last seen: two passes over memory instead of three.

The upstream gradient is rarely 1, but it rarely changes. Backward compares it with the guess, and makes the gradient
again if they differ. All of that happens on the device, so a CUDA graph can replay it. `kernels/speculation.py` is
the device's half.
"""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from ..core.call import Call, Logits, Scores, Side, Tensors, new_results, required, scores_of
from ..core.checks import check_values
from ..core.definition import Step
from ..core.layout import gradient_like, token_count
from ..core.torch_internals import has_saved_tensor_hooks
from ..kernels.arguments import Gradients, Verify
from .passes import statistics_and_gradient
from .two_step import whole_batch

# By device, vocabulary and kind of loss, so that most of a model's different losses keep guesses of their own.
latest_upstream: dict[Hashable, Tensor] = {}


def guess_for(device: torch.device, *kind: Hashable) -> Tensor:
    """The tensor in which the kernels keep the latest upstream gradient of this kind of loss. It starts at 1."""
    if (guess := latest_upstream.get((device, kind))) is None:
        guess = latest_upstream[device, kind] = torch.ones(2, dtype=torch.float32, device=device)
    return guess


def may_speculate(call: Call[Side]) -> bool:
    """Whether one number arrives in backward, and only the logits need a gradient.

    Saved-tensor hooks rule it out: they are there to save memory, and could not free the gradient that we hold.
    """
    return call.needs == ("logits",) and call.request.reduced and not has_saved_tensor_hooks()


class Speculative[S: Side](Step[S]):
    """`speculate` returns the results, the gradient for its guess, and the function that corrects that gradient."""

    def __init__(self, speculate: Callable[[Call[S]], tuple[Scores, Tensor, Verify]]) -> None:
        self.speculate = speculate
        self.unverified: tuple[Tensor, Verify] | None = None

    def forward(self, call: Call[S]) -> tuple[Scores, Tensors]:
        scores, gradient, verify = self.speculate(call)
        self.unverified = gradient, verify
        return scores, ()

    def backward(self, call: Call[S], saved: Tensors, dscores: Scores) -> Gradients:
        if self.unverified is None:  # a second backward, and the first has given the gradient away
            self.forward(call)
        gradient, verify = required(self.unverified)
        self.release()  # autograd takes over a buffer without a copy only if nothing else refers to it
        verify(required(dscores.loss))
        return Gradients(logits=gradient)

    def release(self) -> None:
        self.unverified = None


def speculate_rows(call: Call[Logits]) -> tuple[Scores, Tensor, Verify]:
    logits, normalizer = call.student.logits, call.normalizer
    classes, tokens = logits.shape[-1], token_count(logits)
    check_values(call.targets, classes, call.objective.ignore_index)
    if normalizer is None and call.targets.labels is None:  # every token counts
        normalizer = float(tokens)
    guess, gradient = guess_for(logits.device, classes, call.request.divergence), gradient_like(logits, True)
    results = new_results(logits, tokens, call.request, loss=False, share=False)
    loss, verify = statistics_and_gradient(whole_batch(call), call, guess, normalizer, gradient, None, results)
    return scores_of(results, loss), gradient, verify
