"""One call of a model, with its head and its cross-entropy taken over for the duration.

While the model's own `forward` runs, its head returns lazy logits (`lazy_head.py`), and a cross-entropy of those goes
to a `ModelLoss` (`loss.py`). Afterwards, `finished` puts into the outputs what the caller is to get in their place.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.loss.loss_utils import LOSS_MAPPING, ForCausalLMLoss

from ..core.torch_internals import CALL_WITH_HOOKS, forward_hooks
from ..core.tree import map_leaves
from ..core.watch import note_built, report_not_fused
from ..lazy.following import FollowedLogits
from ..lazy.fusing import why_impossible_here
from ..lazy.layers import is_tensor_parallel, why_not_a_head
from ..lazy.source import ChangedInputError
from ..lazy.tensor import LazyLogits
from ..lazy.traced import TracedLogits
from ..parallel.head_call import forward_name, is_wrapped, why_output_is_needed
from ..parallel.overrides import overriding, standing_in
from .heads import UnsupportedModelError, ancestors, is_freed_early, output_layer
from .lazy_head import Checkpoints, LazyHead, Logits, as_tensor
from .loss import ModelLoss, NoLoss
from .options import Options, patch_of
from .outputs import NO_LOGITS, with_items

STAND_INS: tuple[type[Logits], ...] = (LazyLogits, TracedLogits, FollowedLogits)


class OldLogitTransform(NamedTuple):
    """Part of the record that 0.1.0 left on a patched model. It is only ever unpickled, and never read."""

    logit_scale: float
    softcap: float | None
    bias: str | None


Epilogue = OldLogitTransform  # the name that those pickles look for in this module


def loss_function_of(model: PreTrainedModel) -> Any:
    """What `model.loss_function` returns, without the complaint that it logs for models that never use it."""
    return getattr(model, "_loss_function", None) or LOSS_MAPPING.get(getattr(model, "loss_type", ""), ForCausalLMLoss)


class Interception:
    """Unless it `defers`, the head is called as usual, and its logits are only followed to their loss.

    `outlives_call` says that the head's tensors will still be needed once the model's `forward` has returned.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        options: Options,
        defers: bool,
        wants_loss: bool = True,
        outlives_call: bool = False,
    ) -> None:
        self.model, self.layer, self.patch, self.defers = model, output_layer(model), patch_of(model), defers
        # Lazy logits that the caller gets have to be tensors, and so cannot be made in a trace.
        self.is_traced = torch.compiler.is_compiling() and not options.lazy
        self.refusal = self.why_not_lazy() if defers else None
        if self.refusal is not None:  # real logits need no graph break
            self.is_traced = torch.compiler.is_compiling()
        stays_gathered = not (options.lazy or outlives_call or is_freed_early(model, self.layer))
        self.loss = (ModelLoss if wants_loss else NoLoss)(options, Checkpoints())
        self.head = LazyHead(model, self.layer, self.loss, defers and self.refusal is None, stays_gathered)

    def why_not_lazy(self) -> str | None:
        problem = why_not_a_head(self.layer)
        if self.is_traced or is_tensor_parallel(self.layer):  # then the layer's hooks do not get the logits
            problem = problem or why_output_is_needed(self.layer)
        if problem:
            return f"its output layer {problem}"
        return (None if self.is_traced else why_impossible_here()) or getattr(self.patch, "failure", None)

    def run(self, forward: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        """Call the model's `forward`. The outputs may hold lazy logits. If logits were built, it has said why.

        A model that goes on to change its head's input is called again, for real logits. Its patch remembers that.
        """
        head = self.head
        try:
            outputs = (self.in_trace if self.is_traced else self.eagerly)(forward, args, kwargs)
            for source in head.sources:
                if not source.is_built:
                    source.current_head()
        except (ChangedInputError, TypeError) as error:
            # A proxy in a trace is no `Tensor`, and a model that insists on one raises a TypeError.
            if not head.sources or (isinstance(error, TypeError) and not self.is_traced):
                raise
            if any(isinstance(each, Cache) for each in (*args, *kwargs.values())):
                raise UnsupportedModelError(
                    f"{type(self.model).__name__} failed without its logits ({error}), and a second try would add the "
                    "same tokens to the cache again: patch it and call it once without a cache, or leave it unpatched"
                ) from error
            self.refusal, head.defers, head.sources, self.loss.stats = f"it needs real logits: {error}", False, [], None
            if self.patch is not None:
                self.patch.failure = self.refusal
            return self.run(forward, args, kwargs)

        for source in head.sources:  # from here on, a cross-entropy is the caller's own
            source.loss, source.follows_real = None, False
        if not self.defers:
            note_built("it was called in eval mode")
        elif head.was_checkpointed:
            report_not_fused(self.model, "it calls its output layer inside a checkpoint", torch.is_grad_enabled())
        elif not head.sources:
            reason = self.refusal or "its forward does not call the layer that `get_output_embeddings()` returns"
            report_not_fused(self.model, reason, torch.is_grad_enabled())
        return outputs

    def in_trace(self, forward: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        if not torch.compiler.is_compiling():  # the trace has been given up, at a graph break
            self.is_traced = False
            return self.eagerly(forward, args, kwargs)
        with standing_in(ancestors(self.model, self.layer)[-1], self.layer, self.head):
            return forward(*args, **kwargs)

    @torch.compiler.disable(recursive=False)  # the compiler may go on with the model's own code
    def eagerly(self, forward: Callable[..., Any], args: tuple[object, ...], kwargs: dict[str, object]) -> Any:
        # Hooks get lazy logits as they would real ones, but for those of tensor parallelism, which need a DTensor.
        self.head.is_inside = self.head.defers and not is_tensor_parallel(self.layer)
        whole_call = CALL_WITH_HOOKS if is_wrapped(self.layer) else "forward"
        name = forward_name(self.layer) if self.head.is_inside else whole_call
        with (
            overriding(self.layer, name, self.head.eagerly),
            overriding(self.model, "_loss_function", self.loss.eagerly, loss_function_of(self.model)),
        ):
            return forward(*args, **kwargs)

    def build_any_kept(self) -> None:
        """Without `lazy`, no lazy logits may outlive the call. A hook that keeps them may read them after a step."""
        sources = [] if self.loss.options.lazy else [each for each in self.head.sources if not each.is_built]
        kept = [logits for each in sources for reference in each.handed_out if (logits := reference()) is not None]
        # Without any hook it is the compiler that has them, or the model's own code, which is done with them.
        if kept and any(map(forward_hooks, [*ancestors(self.model, self.layer)[1:], self.layer])):
            for logits in kept:
                logits.materialise("a hook that keeps them")

    def as_output(self, value: object) -> object:
        """One field of the outputs. Lazy logits stay if they were asked for, and else go if a loss has used them."""
        if isinstance(value, (LazyLogits, TracedLogits)) and value.source is not None and not value.source.is_built:
            if self.loss.options.lazy:
                return value
            if value.source.is_scored:
                return NO_LOGITS
        if type(value) is Tensor:
            return value
        return map_leaves(STAND_INS, lambda each: as_tensor(each, "its output"), value)

    def finished(self, outputs: object, has_labels: bool = True) -> object:
        """The outputs of `run` as the caller gets them, with `stats` if they were asked for."""
        loss = self.loss
        if loss.options.changes_results and has_labels and not loss.has_run:
            raise UnsupportedModelError(
                f"{type(self.model).__name__} does not pass its logits to `F.cross_entropy` or to transformers' own "
                "loss outside a checkpoint, so label_smoothing, z_loss and return_stats cannot apply: "
                "patch it without them"
            )
        if loss.has_run and loss.options.changes_results and self.patch is not None:
            self.patch.was_applied = True
        if isinstance(outputs, dict):
            items = {name: self.as_output(value) for name, value in outputs.items()}
            if loss.stats is not None:
                items["stats"] = loss.stats
            return with_items(outputs, items)
        if type(outputs) is tuple:
            fields = tuple([self.as_output(value) for value in outputs])
            return fields if loss.stats is None else (*fields, loss.stats)
        return self.as_output(outputs)
