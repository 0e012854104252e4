"""What takes the place of a model's output layer during one call, and the kinds of logits that it returns."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..core.torch_internals import current_checkpoint, is_inside_autograd_function, never_traced
from ..lazy.following import FollowedLogits, followed
from ..lazy.layers import fetch_head, read_head
from ..lazy.recipe import Recipe
from ..lazy.source import Source
from ..lazy.tensor import LazyLogits, lazy_output
from ..lazy.traced import TracedLogits, followed_in_trace, traced_output
from ..parallel.overrides import Method

if TYPE_CHECKING:
    from .loss import ModelLoss

Logits = Tensor | TracedLogits


def recipe_of(logits: Logits) -> Recipe | None:
    """For a fused use, or None unless these logits are lazy."""
    return logits.recipe() if isinstance(logits, (LazyLogits, TracedLogits)) else None


def as_tensor(logits: Logits, purpose: str) -> Tensor:
    """A plain tensor. Lazy logits are built."""
    if isinstance(logits, (LazyLogits, TracedLogits)):
        return logits.materialise(purpose)
    return logits.as_subclass(Tensor) if isinstance(logits, FollowedLogits) else logits


class Checkpoints:
    """Backward runs an activation checkpoint's code again, with no interception, so that code has to be left alone."""

    def __init__(self) -> None:
        self.had_grad, self.began_in_trace = torch.is_grad_enabled(), torch.compiler.is_compiling()
        self.outer = None if self.began_in_trace else current_checkpoint()

    def has_entered_one(self) -> bool:
        """Whether the model has, since this was made."""
        if torch.compiler.is_compiling() or not self.had_grad:
            return False
        if not torch.is_grad_enabled():  # a reentrant checkpoint is an `autograd.Function`
            return is_inside_autograd_function()
        return not self.began_in_trace and current_checkpoint() not in (None, self.outer)


class LazyHead:
    """It returns lazy logits if it `defers`. Otherwise it calls the layer, and at most follows its logits to the loss.

    `stays_gathered` is that of `read_head`. `is_inside` says that this replaces only the layer's `forward`, so that the
    layer's hooks run around it, and not its whole call.
    """

    def __init__(self, model: nn.Module, layer: nn.Module, loss: ModelLoss, defers: bool, stays_gathered: bool) -> None:
        self.model, self.layer, self.loss = model, layer, loss
        self.defers, self.stays_gathered = defers, stays_gathered
        self.is_inside = self.is_fetching = self.was_checkpointed = False
        self.sources: list[Source] = []  # one for each call that was deferred

    def __call__(self, replaced: Method, *args: Logits, **kwargs: object) -> object:
        if self.is_fetching:  # this is our own call of the layer
            return replaced(*args, **kwargs)
        if self.loss.checkpoints.has_entered_one():
            self.was_checkpointed = True
            return replaced(*args, **kwargs)
        options, is_traced = self.loss.options, torch.compiler.is_compiling()
        if not (self.defers and len(args) == 1 and not kwargs):
            logits = replaced(*args, **kwargs)
            if not (options.changes_results and isinstance(logits, Tensor)):
                return logits
            self.loss.token_shape = logits.shape[:-1]
            return (followed_in_trace if is_traced else followed)(self.loss.cross_entropy, logits)

        hidden = as_tensor(args[0], "its head again")
        self.is_fetching = True
        try:
            head = (read_head if self.is_inside else fetch_head)(self.layer, hidden, self.stays_gathered)
        finally:
            self.is_fetching = False
        source = Source(head, options.head_keywords, owner=self.model)
        source.loss, source.follows_real = self.loss.cross_entropy, options.changes_results
        source.keeps_statistics = options.lazy
        self.sources.append(source)
        self.loss.token_shape = source.shape[:-1]
        return traced_output(source) if is_traced else lazy_output(source)

    # In an eager call, the compiler may still be at work on the model's own `forward`.
    eagerly = never_traced(__call__)
