"""Wrappers for the methods of `Trainer` that go around a model's own loss, or that expect its logits.

Each takes the `original` method first. None of them acts on a model that is not patched.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from ..core.call import required
from ..parallel.head_call import origin
from ..parallel.overrides import Method
from . import trl_seam
from .heads import ancestors, transformers_model
from .options import options_of, patch_of
from .refusals import UnsupportedModelError, warn_once
from .smoothing import with_fused_smoothing, wrapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer


def patched_model(trainer: Trainer) -> PreTrainedModel | None:
    """The transformers model inside the trainer's model, if it is patched."""
    inner = transformers_model(trainer.model)
    return None if inner is None or patch_of(inner) is None else inner


def shifts_labels(trainer: Trainer, model: nn.Module, inner: PreTrainedModel) -> bool:
    """Whether Trainer has its label smoother shift the labels.

    Trainer decides by the name of the model's class, looking through PEFT but not through `torch.compile`.
    """
    unwrapped = trainer.accelerator.unwrap_model(model)
    named = inner if origin(type(unwrapped).forward).startswith("peft.") else unwrapped
    return type(named).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()


def compute_loss(original: Method, trainer: Trainer, model: nn.Module, *args: Any, **kwargs: Any) -> object:
    """If the trainer would compute its loss from the logits, fuse that loss or warn that it cannot be fused."""
    takes_logits = trainer.label_smoother is not None or trainer.compute_loss_func is not None
    inner = patched_model(trainer) if takes_logits else None
    if inner is None:
        return original(trainer, model, *args, **kwargs)
    shifts = shifts_labels(trainer, model, inner)
    return with_fused_smoothing(original, inner, options_of(inner), shifts, trainer, model, *args, **kwargs)


def training_step(original: Method, trainer: Trainer, *args: object, **kwargs: object) -> object:
    """TRL's trainers bypass the patch: refuse the options that would be lost, and warn unless `patch_trl` is on."""
    inner = patched_model(trainer) if trl_seam.uses_seam(trainer) else None
    if inner is not None:
        name, options = type(trainer).__name__, options_of(inner)
        if options.z_loss or (options.label_smoothing and trainer.label_smoother is None):
            raise UnsupportedModelError(
                f"{name} computes a loss of its own, to which the label_smoothing and z_loss of hf.patch cannot apply: "
                "patch the model without them. SFTConfig has label_smoothing_factor"
            )
        if not trl_seam.is_trl_patched():
            warn_once(inner, f"{name} computes its loss with TRL's own head: call hf.patch_trl()")
    return original(trainer, *args, **kwargs)


def reads_only_the_loss(trainer: Trainer, inner: nn.Module) -> bool:
    """Whether all the code between the trainer and the model is known. A user's may read the logits, in eval alone."""
    wrappers = [each for each in ancestors(required(trainer.model), inner) if each is not inner]
    is_known = getattr(trainer.compute_loss, "__module__", None) in ("transformers.trainer", "trl.trainer.sft_trainer")
    return is_known and all(
        origin(type(each).forward).startswith(("peft.", "torch.", "deepspeed.")) for each in wrappers
    )


@contextlib.contextmanager
def loss_only_eval(model: nn.Module) -> Iterator[None]:
    """Within the block, a patched model has that option."""
    patch = required(patch_of(model))
    options, patch.options = patch.options, patch.options._replace(loss_only_eval=True)
    try:
        yield
    finally:
        patch.options = options


def prediction_step(
    original: Method,
    trainer: Trainer,
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    prediction_loss_only: bool,
    ignore_keys: list[str] | None = None,
) -> object:
    """Fuse a step that is for the loss alone. In any other, insist on logits, and keep `stats` out of them."""
    inner = patched_model(trainer)
    if inner is not None and prediction_loss_only and reads_only_the_loss(trainer, inner):
        with loss_only_eval(inner):
            return original(trainer, model, inputs, prediction_loss_only, ignore_keys)
    if inner is not None and not prediction_loss_only and inputs.get("labels") is not None:
        options = options_of(inner)
        if options.loss_only_eval:
            raise ValueError(
                "compute_metrics and predict need logits, and there are none, because the model was patched with "
                "loss_only_eval=True. Patch it without that, or set prediction_loss_only=True"
            )
        if options.return_stats:  # Trainer takes every other field of the outputs for a prediction
            usual = getattr(inner.config, "keys_to_ignore_at_inference", ["cache", "past_key_values"])
            ignore_keys = [*(usual if ignore_keys is None else ignore_keys), "stats"]
    return original(trainer, model, inputs, prediction_loss_only, ignore_keys)


@functools.cache
def adapt_trainer() -> None:
    """Put the wrappers on `transformers.Trainer`, once for each process. They are never taken off."""
    if not transformers.utils.is_accelerate_available():  # there is no Trainer without it
        return
    for method in (compute_loss, training_step, prediction_step):
        setattr(transformers.Trainer, method.__name__, wrapped(getattr(transformers.Trainer, method.__name__), method))
