"""One call of a model, with its head and its cross-entropy taken over for the duration."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss, ForMaskedLMLoss

from .. import TokenStats, cross_entropy
from ..core.torch_internals import (
    CALL_WITH_HOOKS,
    has_forward_hooks,
    has_saved_tensor_hooks,
    is_inside_autograd_function,
)
from ..linear.functional import Head, Scores, score_head
from ..parallel.head_call import Result, map_tensors
from ..parallel.overrides import overriding, standing_in
from .deferred import DeferredLogits, HeadCall, Logits, RealLogits, defer, eagerly, tensors
from .heads import ancestors, output_layer, why_not_fusable
from .options import Options, patch_of
from .outputs import NO_LOGITS, with_items
from .refusals import UnsupportedModelError, warn_once


def next_labels(labels: Tensor, ignore_index: int = -100) -> Tensor:
    return F.pad(labels.long(), (0, 1), value=ignore_index)[..., 1:]


def loss_function_of(model: Any) -> Any:
    """`model.loss_function`, which would log a complaint for the models that never use it."""
    return getattr(model, "_loss_function", None) or LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)


class Epilogue(NamedTuple):
    """Only for unpickling a model that 0.1.0 had patched, which names this class."""

    logit_scale: float
    softcap: float | None
    bias: str | None


class Interception:
    """Unless `defers`, the head is called as usual, and its logits are only followed to their loss."""

    def __init__(self, model: Any, options: Options, defers: bool) -> None:
        self.model, self.options, self.layer = model, options, output_layer(model)
        self.refusal = why_not_fusable(model, self.layer) if defers else None
        self.defers = defers and self.refusal is None
        self.calls: list[HeadCall] = []
        self.tokens: torch.Size | None = None
        self.stats: TokenStats | None = None
        self.has_loss = False
        self.inputs: tuple[Any, ...] = ()
        self.had_grad = torch.is_grad_enabled()
        self.had_hooks = torch.compiler.is_compiling() or has_saved_tensor_hooks()

    def is_checkpointed(self) -> bool:
        """Inside a checkpoint that the model has entered. Backward will run it again, and without the interception."""
        if torch.compiler.is_compiling() or not self.had_grad:
            return False
        if torch.is_grad_enabled():
            return not self.had_hooks and has_saved_tensor_hooks()
        return is_inside_autograd_function()

    def run(self, forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The model's outputs, which may hold `Logits`."""
        self.inputs = (*args, *kwargs.values())
        if torch.compiler.is_compiling():
            with standing_in(ancestors(self.model, self.layer)[-1], self.layer, self.head):
                return forward(*args, **kwargs)
        # With hooks, the whole call is put off: FSDP would otherwise gather the head twice.
        entry = CALL_WITH_HOOKS if has_forward_hooks(self.layer) else "forward"
        with (
            overriding(self.layer, entry, partial(eagerly, self.head)),
            overriding(
                self.model, "_loss_function", partial(eagerly, self.loss_function), loss_function_of(self.model)
            ),
        ):
            return forward(*args, **kwargs)

    def head(self, replaced: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if any(call.is_running for call in self.calls):
            return replaced(*args, **kwargs)
        if self.is_checkpointed():
            self.refusal = "it calls its output layer inside a checkpoint"
            return replaced(*args, **kwargs)
        follows_real = self.options.changes_results
        if self.defers and len(args) == 1 and not kwargs:
            self.calls.append(HeadCall(self.layer, tensors(args[0], "its head again")))
            self.tokens = args[0].shape[:-1]
            return defer(self.functional_loss, self.calls[-1], follows_real)
        logits = replaced(*args, **kwargs)
        if not (follows_real and isinstance(logits, Tensor)):
            return logits
        self.tokens = logits.shape[:-1]
        return RealLogits(self.functional_loss, logits)

    def loss_function(self, replaced: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """transformers' own two would make an fp32 copy of real logits, and divide a sum where we take a normalizer."""
        if (replaced is ForCausalLMLoss or replaced is ForMaskedLMLoss) and not self.is_checkpointed():
            return self.standard_loss(replaced is ForCausalLMLoss, *args, **kwargs)
        return replaced(*args, **kwargs)

    def standard_loss(
        self,
        is_causal: bool,
        logits: Any,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        if is_causal:
            labels = next_labels(labels, ignore_index) if shift_labels is None else shift_labels
        return self.loss(logits, labels, num_items_in_batch, ignore_index=ignore_index)

    def functional_loss(
        self, logits: Logits, target: Tensor, size_average: Any = None, reduce: Any = None, **arguments: Any
    ) -> Tensor:
        """Takes the arguments that `F.cross_entropy` hands to `__torch_function__`."""
        is_usual = isinstance(target, Tensor) and not target.is_floating_point() and logits.ndim == 2
        if is_usual and size_average is None and reduce is None:
            return self.loss(logits, target, **arguments)
        purpose = "a cross-entropy that is not of `[tokens, classes]` and class indices"
        real, target = tensors((logits, target), purpose)
        return F.cross_entropy(real, target, size_average=size_average, reduce=reduce, **arguments)

    def loss(self, logits: Any, target: Tensor, normalizer: Tensor | int | None = None, **arguments: Any) -> Tensor:
        tokens, options = logits.shape[:-1], self.options
        if target.numel() != math.prod(tokens):
            raise ValueError(f"labels of shape {list(target.shape)} do not fit logits for {list(tokens)} tokens")
        arguments["normalizer"] = normalizer.reshape(()) if isinstance(normalizer, Tensor) else normalizer
        arguments["label_smoothing"] = options.label_smoothing or arguments.get("label_smoothing", 0.0)
        arguments.update(z_loss=options.z_loss, return_stats=options.return_stats)
        if isinstance(logits, DeferredLogits) and logits.is_deferred():
            loss, stats = self.fused_loss(logits, target, arguments)
        else:
            loss, stats = self.loss_of_logits(tensors(logits, "logits that a view has changed"), target, arguments)
        self.has_loss, self.stats = True, self.stats or stats
        return loss

    def fused_loss(
        self, logits: DeferredLogits, target: Tensor, arguments: dict[str, Any]
    ) -> tuple[Tensor, TokenStats | None]:
        target = logits.per_head_token(target.long(), arguments.get("ignore_index", -100))

        def score(head: Head, **epilogue: Any) -> Scores:
            return score_head(head, target.to(head.hidden.device), **epilogue, **arguments, **self.options.of_head)

        scores = logits.score(score)
        loss = scores.loss.to(logits.device)
        if arguments.get("reduction") == "none":
            kept = logits.epilogue.tokens
            loss = loss.flatten() if kept is None else loss.flatten()[kept.flatten()]
        return loss, scores.stats if self.options.return_stats else None

    def loss_of_logits(
        self, logits: Tensor, target: Tensor, arguments: dict[str, Any]
    ) -> tuple[Tensor, TokenStats | None]:
        result = cross_entropy(logits.flatten(0, -2), target.flatten().to(logits.device), **arguments)
        if not self.options.return_stats:
            return result, None
        shape = self.tokens if self.tokens and math.prod(self.tokens) == target.numel() else logits.shape[:-1]
        return result[0], map_tensors(lambda each: each.view(shape), result[1])

    def why_not_fused(self) -> str | None:
        if self.refusal is not None:
            return self.refusal
        if not self.calls:
            return "its forward does not call the layer that `get_output_embeddings()` returns"
        purposes = [call.needed_for for call in self.calls if call.values]
        return f"it needs its logits for {purposes[0]}" if purposes else None

    def as_output(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value
        if isinstance(value, DeferredLogits) and value.call.is_scored and not value.call.values:
            return NO_LOGITS
        return tensors(value, "its output")

    def finished(self, outputs: Any) -> Any:
        """The outputs as the caller gets them."""
        if self.options.changes_results and not self.has_loss:
            raise UnsupportedModelError(
                f"{type(self.model).__name__} does not pass its logits to `F.cross_entropy` or to transformers' own "
                "loss outside a checkpoint, so label_smoothing, z_loss and return_stats cannot apply: "
                "patch it without them"
            )
        if isinstance(outputs, dict):
            items = {name: self.as_output(value) for name, value in outputs.items()}
            if self.stats is not None:
                items["stats"] = self.stats
            return with_items(outputs, items)
        if type(outputs) is tuple:
            return (*map(self.as_output, outputs), *([] if self.stats is None else [self.stats]))
        return self.as_output(outputs)


def intercept(
    model: Any,
    options: Options,
    defers: bool,
    body: Callable[[Interception], Result],
    kind: type[Interception] = Interception,
) -> Result:
    """`body`, which calls the model through the interception, and a warning if logits were built against our wish.

    Deferred logits are no `Tensor`. A model that insists on one is called again, and from then on given real logits.
    """
    patch = patch_of(model)
    failure = None if patch is None else patch.failure
    interception = kind(model, options, defers and failure is None)
    try:
        result = body(interception)
    except TypeError as error:
        if not interception.calls:
            raise
        if any(isinstance(each, Cache) for each in interception.inputs):
            raise UnsupportedModelError(
                f"{type(model).__name__} failed without its logits as a tensor ({error}), and a second try would add "
                "the same tokens to the cache again: patch it and call it once without a cache, or leave it unpatched"
            ) from error
        failure = f"it needs its logits as a tensor: {error}"
        result = body(kind(model, options, defers=False))
        if patch is not None:
            patch.failure = failure
    if defers and (reason := failure or interception.why_not_fused()):
        warn_once(model, reason)
    return result
