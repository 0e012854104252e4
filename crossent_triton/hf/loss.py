"""A model's own loss, with the options of its patch: from the head while its logits are lazy, and else from them."""

import math
from typing import Any, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss, ForMaskedLMLoss

from .. import TokenStats, cross_entropy
from ..core.torch_internals import never_traced
from ..core.tree import map_leaves
from ..parallel.overrides import Method
from .lazy_head import Checkpoints, Logits, as_tensor, recipe_of
from .options import Options

# Of `ForCausalLMLoss`, in order. `ForMaskedLMLoss` has all but the last.
LOSS_PARAMETERS = ("logits", "labels", "vocab_size", "num_items_in_batch", "ignore_index", "shift_labels")


class PyTorchKeywords(TypedDict, total=False):
    """The options that a model can give to `F.cross_entropy`."""

    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float


class LossKeywords(PyTorchKeywords):
    """The model's options, with those that the patch and the trainer add."""

    normalizer: Tensor | int | None
    z_loss: float
    return_stats: bool


def next_labels(labels: Tensor, ignore_index: int = -100) -> Tensor:
    """The labels shifted for a causal model: each position gets the next one's, and the last is ignored."""
    return F.pad(labels.long(), (0, 1), value=ignore_index)[..., 1:]


def as_normalizer(num_items_in_batch: Tensor | int | None) -> Tensor | int | None:
    """A trainer's count of tokens may be a tensor of shape `[1]`, and a normalizer has to be 0-d."""
    return num_items_in_batch.reshape(()) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch


class ModelLoss:
    """For one call of a model. `loss_function` and `cross_entropy` replace the two ways in which models get a loss."""

    def __init__(self, options: Options, checkpoints: Checkpoints) -> None:
        self.options, self.checkpoints = options, checkpoints
        self.token_shape: tuple[int, ...] | None = None  # of the head's latest call
        self.stats: TokenStats | None = None  # of the first loss
        self.has_run = False

    def loss_function(self, replaced: Method, *args: Any, **kwargs: Any) -> object:
        """For `model.loss_function`. It takes over if that is transformers' causal or masked loss.

        Those two would make an fp32 copy of real logits, and divide a sum where we can pass a normalizer.
        """
        if replaced not in (ForCausalLMLoss, ForMaskedLMLoss) or self.checkpoints.has_entered_one():
            return replaced(*args, **kwargs)
        given = dict(zip(LOSS_PARAMETERS, args, strict=False)) | kwargs
        target, ignore_index = given["labels"], given.get("ignore_index", -100)
        if replaced is ForCausalLMLoss:
            target = next_labels(target, ignore_index) if given.get("shift_labels") is None else given["shift_labels"]
        return self.of(given["logits"], target, given.get("num_items_in_batch"), ignore_index=ignore_index)

    eagerly = never_traced(loss_function)

    def cross_entropy(
        self,
        logits: Logits,
        target: Logits,
        size_average: bool | None = None,
        reduce: bool | None = None,
        **given: Unpack[PyTorchKeywords],
    ) -> Tensor:
        """For `F.cross_entropy`. Any unusual form goes back to PyTorch, with real logits."""
        purpose = "a cross-entropy that is not of `[tokens, classes]` and class indices"
        target, weight = as_tensor(target, purpose), given.get("weight")
        is_usual = size_average is None and reduce is None and (weight is None or not weight.requires_grad)
        is_usual = is_usual and not self.checkpoints.has_entered_one()
        if is_usual and not target.is_floating_point() and logits.ndim == target.ndim + 1 and logits.ndim in (2, 3):
            loss = self.of(logits if logits.ndim == 2 else logits.transpose(1, 2), target, **given)
            return loss.view(target.shape) if given.get("reduction") == "none" else loss
        return F.cross_entropy(as_tensor(logits, purpose), target, size_average=size_average, reduce=reduce, **given)

    def of(
        self, logits: Logits, target: Tensor, normalizer: Tensor | int | None = None, **given: Unpack[PyTorchKeywords]
    ) -> Tensor:
        """The loss of logits that have their classes last."""
        token_shape, options = logits.shape[:-1], self.options
        if target.numel() != math.prod(token_shape):
            raise ValueError(f"labels of shape {list(target.shape)} do not fit logits for {list(token_shape)} tokens")
        keywords: LossKeywords = {
            **given,
            "normalizer": as_normalizer(normalizer),
            "label_smoothing": options.label_smoothing or given.get("label_smoothing", 0.0),
            "z_loss": options.z_loss,
            "return_stats": options.return_stats,
        }
        recipe = recipe_of(logits)
        if recipe is None:
            loss, stats = self.of_real(
                as_tensor(logits, "a loss of them after a view or an autograd.Function changed them"), target, keywords
            )
        else:
            loss, scores = recipe.loss(target, **keywords)
            stats = scores.stats if options.return_stats else None
        self.has_run, self.stats = True, self.stats or stats
        return loss

    def of_real(self, logits: Tensor, target: Tensor, keywords: LossKeywords) -> tuple[Tensor, TokenStats | None]:
        """The loss and any statistics. Those get the shape of the head's tokens, if it fits."""
        result = cross_entropy(logits.flatten(0, -2), target.flatten().to(logits.device), **keywords)
        if isinstance(result, Tensor):
            return result, None
        loss, stats = result
        fits = self.token_shape and math.prod(self.token_shape) == target.numel()
        shape = self.token_shape if self.token_shape and fits else logits.shape[:-1]
        return loss, map_leaves(Tensor, lambda each: each.view(shape), stats)


class NoLoss(ModelLoss):
    """A zero that costs nothing. An encoder-decoder model needs labels for its decoder's input, even for no loss."""

    def of(
        self, logits: Logits, target: Tensor, normalizer: Tensor | int | None = None, **given: Unpack[PyTorchKeywords]
    ) -> Tensor:
        return torch.zeros(target.shape if given.get("reduction") == "none" else (), device=logits.device)
