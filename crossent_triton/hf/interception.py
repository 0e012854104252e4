"""One call of a model, with its head and its cross-entropy taken over for the duration.

`intercept` is the entry. While the model's own `forward` runs, its head returns a proxy for the logits (see
`deferred.py`), and a cross-entropy of that proxy comes to `Interception.loss`. Afterwards, `Interception.finished`
takes the proxies out of the model's outputs.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss, ForMaskedLMLoss

from .. import TokenStats, cross_entropy
from ..core.call import required
from ..core.torch_internals import (
    CALL_WITH_HOOKS,
    has_forward_hooks,
    has_saved_tensor_hooks,
    is_inside_autograd_function,
)
from ..core.tree import map_leaves
from ..linear.functional import Head, Scores, score_head
from ..parallel.head_call import Result
from ..parallel.overrides import Method, overriding, standing_in
from .deferred import (
    Args,
    DeferredLogits,
    HeadCall,
    Kwargs,
    LogitsProxy,
    RealLogits,
    TransformKeywords,
    as_tensor,
    defer,
    eagerly,
    without_proxies,
)
from .heads import ancestors, output_layer, why_not_fusable
from .options import Options, patch_of
from .outputs import NO_LOGITS, with_items
from .refusals import UnsupportedModelError, warn_once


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


class OldLogitTransform(NamedTuple):
    """Part of the record that 0.1.0 left on a patched model. It is only ever unpickled, and never read."""

    logit_scale: float
    softcap: float | None
    bias: str | None


Epilogue = OldLogitTransform  # the name that those pickles look for in this module


def next_labels(labels: Tensor, ignore_index: int = -100) -> Tensor:
    """The labels shifted for a causal model: each position gets the next one's, and the last is ignored."""
    return F.pad(labels.long(), (0, 1), value=ignore_index)[..., 1:]


def as_normalizer(num_items_in_batch: Tensor | int | None) -> Tensor | int | None:
    """A trainer's count of tokens may be a tensor of shape `[1]`, and a normalizer has to be 0-d."""
    return num_items_in_batch.reshape(()) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch


def loss_function_of(model: PreTrainedModel) -> Any:
    """What `model.loss_function` returns, without the complaint that it logs for models that never use it."""
    return getattr(model, "_loss_function", None) or LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)


class Interception:
    """The state of one call of a model, and the methods that stand in for its head and its loss during that call.

    Unless `defers`, the head is called as usual, and its logits are only followed to their loss.
    """

    def __init__(self, model: PreTrainedModel, options: Options, defers: bool) -> None:
        self.model, self.options, self.layer = model, options, output_layer(model)
        self.refusal = why_not_fusable(model, self.layer) if defers else None  # why the head cannot be deferred
        self.defers = defers and self.refusal is None
        self.calls: list[HeadCall] = []  # those that were deferred
        self.token_shape: torch.Size | None = None  # of the head's latest call
        self.stats: TokenStats | None = None  # of the first loss
        self.has_loss = False
        self.inputs: Args = ()  # all the arguments of the model
        self.had_grad = torch.is_grad_enabled()
        self.had_saved_tensor_hooks = not torch.compiler.is_compiling() and has_saved_tensor_hooks()
        self.began_in_trace = torch.compiler.is_compiling()

    def is_checkpointed(self) -> bool:
        """Whether the model has entered an activation checkpoint since this call began.

        Backward runs a checkpoint's code again, with no interception, so that code has to be left as it is.
        """
        if torch.compiler.is_compiling() or not self.had_grad:
            return False
        if not torch.is_grad_enabled():  # a reentrant checkpoint is an `autograd.Function`
            return is_inside_autograd_function()
        # The other kind installs saved-tensor hooks. They tell us so only if there are known to have been none before.
        return not (self.began_in_trace or self.had_saved_tensor_hooks) and has_saved_tensor_hooks()

    def run(self, forward: Callable[..., Result], args: Args, kwargs: Kwargs) -> Result:
        """Call the model's `forward`, with its head and its loss replaced. The outputs may still hold proxies."""
        self.inputs = (*args, *kwargs.values())
        if torch.compiler.is_compiling():
            with standing_in(ancestors(self.model, self.layer)[-1], self.layer, self.head):
                return forward(*args, **kwargs)
        # If the head has hooks, they are deferred with it: FSDP would otherwise gather the head twice.
        entry = CALL_WITH_HOOKS if has_forward_hooks(self.layer) else "forward"
        with (
            overriding(self.layer, entry, partial(eagerly, self.head)),
            overriding(
                self.model, "_loss_function", partial(eagerly, self.loss_function), loss_function_of(self.model)
            ),
        ):
            return forward(*args, **kwargs)

    def head(self, replaced: Method, *args: Tensor | LogitsProxy, **kwargs: object) -> object:
        """Runs in place of the head, which is `replaced`. It returns deferred logits where it can.

        Otherwise it calls the head, and puts the logits behind a proxy only if the patch's options change their loss.
        """
        if any(call.is_running for call in self.calls):  # this is our own late call of the head
            return replaced(*args, **kwargs)
        if self.is_checkpointed():
            self.refusal = "it calls its output layer inside a checkpoint"
            return replaced(*args, **kwargs)
        follows_real = self.options.changes_results
        if self.defers and len(args) == 1 and not kwargs:
            (hidden,) = args
            call = HeadCall(self.layer, as_tensor(hidden, "its head again"))
            self.calls.append(call)
            self.token_shape = hidden.shape[:-1]
            return defer(self.functional_loss, call, follows_real)
        logits = replaced(*args, **kwargs)
        if not (follows_real and isinstance(logits, Tensor)):
            return logits
        self.token_shape = logits.shape[:-1]
        return RealLogits(self.functional_loss, logits)

    def loss_function(self, replaced: Method, *args: Any, **kwargs: Any) -> object:
        """Runs in place of `model.loss_function`, and takes over if that is transformers' causal or masked loss.

        Those two would make an fp32 copy of real logits, and divide a sum where we can pass a normalizer.
        """
        if (replaced is ForCausalLMLoss or replaced is ForMaskedLMLoss) and not self.is_checkpointed():
            return self.standard_loss(replaced is ForCausalLMLoss, *args, **kwargs)
        return replaced(*args, **kwargs)

    def standard_loss(
        self,
        is_causal: bool,
        logits: Tensor | LogitsProxy,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: object,
    ) -> Tensor:
        """Our `ForCausalLMLoss` or `ForMaskedLMLoss`. After `is_causal`, it takes their arguments."""
        if is_causal:
            labels = next_labels(labels, ignore_index) if shift_labels is None else shift_labels
        return self.loss(logits, labels, num_items_in_batch, ignore_index=ignore_index)

    def functional_loss(
        self,
        logits: LogitsProxy,
        target: Tensor | LogitsProxy,
        size_average: bool | None = None,
        reduce: bool | None = None,
        **given: Unpack[PyTorchKeywords],
    ) -> Tensor:
        """Runs in place of `F.cross_entropy` of a proxy. Any unusual form goes back to PyTorch, with real logits."""
        has_usual_form = logits.ndim == 2 and size_average is None and reduce is None
        if has_usual_form and isinstance(target, Tensor) and not target.is_floating_point():
            return self.loss(logits, target, **given)
        purpose = "a cross-entropy that is not of `[tokens, classes]` and class indices"
        real, target = as_tensor(logits, purpose), as_tensor(target, purpose)
        return F.cross_entropy(real, target, size_average=size_average, reduce=reduce, **given)

    def loss(
        self,
        logits: Tensor | LogitsProxy,
        target: Tensor,
        normalizer: Tensor | int | None = None,
        **given: Unpack[PyTorchKeywords],
    ) -> Tensor:
        """The cross-entropy with the patch's options: from the head while the logits are deferred, else from them."""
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
        if isinstance(logits, DeferredLogits) and logits.is_deferred():
            loss, stats = self.fused_loss(logits, target, keywords)
        else:
            loss, stats = self.loss_of_logits(as_tensor(logits, "logits that a view has changed"), target, keywords)
        self.has_loss, self.stats = True, self.stats or stats
        return loss

    def fused_loss(
        self, logits: DeferredLogits, target: Tensor, keywords: LossKeywords
    ) -> tuple[Tensor, TokenStats | None]:
        """The loss and any statistics, computed from the head. Tokens that the model has dropped are ignored."""
        target = logits.per_head_token(target.long(), keywords.get("ignore_index", -100))

        def score(head: Head, transform: TransformKeywords) -> Scores:
            labels = target.to(head.hidden.device)
            return score_head(head, labels, **transform, **keywords, **self.options.head_keywords)

        scores = logits.score(score)
        loss = required(scores.loss).to(logits.device)
        if keywords.get("reduction") == "none":
            kept = logits.transform.tokens
            loss = loss.flatten() if kept is None else loss.flatten()[kept.flatten()]
        return loss, scores.stats if self.options.return_stats else None

    def loss_of_logits(
        self, logits: Tensor, target: Tensor, keywords: LossKeywords
    ) -> tuple[Tensor, TokenStats | None]:
        """The loss and any statistics of real logits. The statistics get the shape of the head's tokens, if it fits."""
        result = cross_entropy(logits.flatten(0, -2), target.flatten().to(logits.device), **keywords)
        if isinstance(result, Tensor):
            return result, None
        loss, stats = result
        shape = logits.shape[:-1]
        if self.token_shape and math.prod(self.token_shape) == target.numel():
            shape = self.token_shape
        return loss, map_leaves(Tensor, lambda each: each.view(shape), stats)

    def why_not_fused(self) -> str | None:
        """After the call: why the full logits were built, or None if they were not."""
        if self.refusal is not None:
            return self.refusal
        if not self.calls:
            return "its forward does not call the layer that `get_output_embeddings()` returns"
        purposes = [call.replayed_for for call in self.calls if call.is_replayed]
        return f"it needs its logits for {purposes[0]}" if purposes else None

    def as_output(self, value: object) -> object:
        """One field of the outputs, without proxies. Logits that the loss has done without become `NO_LOGITS`."""
        if isinstance(value, Tensor):
            return value
        if isinstance(value, DeferredLogits) and value.call.is_scored and not value.call.is_replayed:
            return NO_LOGITS
        return without_proxies(value, "its output")

    def finished(self, outputs: object) -> object:
        """The outputs of `run` as the caller gets them: without proxies, and with `stats` if they were asked for."""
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
            fields = tuple([self.as_output(value) for value in outputs])
            return fields if self.stats is None else (*fields, self.stats)
        return self.as_output(outputs)


def intercept(
    model: PreTrainedModel,
    options: Options,
    defers: bool,
    body: Callable[[Interception], Result],
    kind: type[Interception] = Interception,
) -> Result:
    """Run `body`, which calls the model through the interception that it is given, and return its result.

    If `defers` and logits were built all the same, this warns once with the reason.

    A proxy is no `Tensor`, and a model that insists on one raises a TypeError. Then `body` is run again with real
    logits. A patched model remembers that, and gets real logits from then on.
    """
    patch = patch_of(model)
    failure = None if patch is None else patch.failure
    interception = kind(model, options, defers and failure is None)
    try:
        result = body(interception)
    except TypeError as error:
        if not interception.calls:  # nothing was deferred, so the error is the model's own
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
    if defers:
        reason = failure or interception.why_not_fused()
        if reason:
            warn_once(model, reason)
    return result
