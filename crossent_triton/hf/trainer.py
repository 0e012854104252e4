"""Wrappers for the methods of `Trainer` that go around a model's own loss, or that expect its logits.

Each takes the `original` method first. None of them acts on a model that is not patched.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

from ..core.call import required
from ..core.watch import has_been_warned_of, is_strict, report_not_fused, watch
from ..parallel.head_call import origin
from ..parallel.overrides import Method, wrapped
from . import trl_seam
from .heads import UnsupportedModelError, ancestors, outermost_models
from .options import options_of, patch_of, with_options
from .smoothing import with_fused_smoothing

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer


def patched_model(trainer: Trainer) -> PreTrainedModel | None:
    """The patched transformers model inside the trainer's model. Of several, the first that is being trained."""
    patched = [each for each in outermost_models(required(trainer.model)) if patch_of(each) is not None]
    trained = (each for each in patched if any(parameter.requires_grad for parameter in each.parameters()))
    return next(trained, patched[0]) if len(patched) > 1 else next(iter(patched), None)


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
    """Whatever the trainer does with the model, warn if nothing was fused, and refuse if an option was lost."""
    inner = patched_model(trainer)
    if inner is None:
        return original(trainer, *args, **kwargs)
    name, patch = type(trainer).__name__, required(patch_of(inner))
    patch.was_applied = False
    with watch() as seen:
        loss = original(trainer, *args, **kwargs)
    if (patch.options.z_loss or patch.options.label_smoothing) and not patch.was_applied:
        raise UnsupportedModelError(
            f"{name} computes a loss of its own, to which the label_smoothing and z_loss of hf.patch cannot apply: "
            "patch the model without them. The trainer's label_smoothing_factor is fused"
        )
    if not seen.fused and (is_strict() or not has_been_warned_of(inner)):
        remedy = "" if patch.options.lazy else ": if it computes one from the logits, patch the model with lazy=True"
        reason = f"a step of {name} did not use the model's own loss{remedy}"
        if trl_seam.uses_seam(trainer) and not trl_seam.is_trl_patched():
            reason = f"{name} computes its loss with TRL's own head: call hf.patch_trl()"
        report_not_fused(inner, reason, is_training=True)
    return loss


def train(original: Method, trainer: Trainer, *args: object, **kwargs: object) -> object:
    """Keep other libraries' kernels from taking over a patched model's loss."""
    if patched_model(trainer) is None:
        return original(trainer, *args, **kwargs)
    trl_seam.keep_lazy_logits_from_trls_kernel()
    if trainer.args.use_liger_kernel:  # which would replace the model's `forward`. Its other kernels can stay
        no_loss = {"fused_linear_cross_entropy": False, "cross_entropy": False}
        trainer.args.liger_kernel_config = (trainer.args.liger_kernel_config or {}) | no_loss
    return original(trainer, *args, **kwargs)


def reads_only_the_loss(trainer: Trainer, inner: nn.Module) -> bool:
    """Whether all the code between the trainer and the model is known. A user's may read the logits, in eval alone."""
    wrappers = [each for each in ancestors(required(trainer.model), inner) if each is not inner]
    is_known = getattr(trainer.compute_loss, "__module__", None) in ("transformers.trainer", "trl.trainer.sft_trainer")
    return is_known and all(
        origin(type(each).forward).startswith(("peft.", "torch.", "deepspeed.")) for each in wrappers
    )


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
        with with_options(inner, loss_only_eval=True):
            return original(trainer, model, inputs, prediction_loss_only, ignore_keys)
    if inner is not None and not prediction_loss_only and inputs.get("labels") is not None:
        options = options_of(inner)
        if options.loss_only_eval and not options.lazy:
            raise ValueError(
                "compute_metrics and predict need logits, and there are none, because the model was patched with "
                "loss_only_eval=True. Patch it without that, or set prediction_loss_only=True"
            )
        if options.return_stats:  # Trainer takes every other field of the outputs for a prediction
            usual = getattr(inner.config, "keys_to_ignore_at_inference", ["cache", "past_key_values"])
            ignore_keys = [*(usual if ignore_keys is None else ignore_keys), "stats"]
    # Logits that are gathered for `compute_metrics` have to be built, unless a function is given them first.
    gathers = inner is not None and not prediction_loss_only and trainer.preprocess_logits_for_metrics is None
    with with_options(required(inner), lazy=False, loss_only_eval=False) if gathers else contextlib.nullcontext():
        return original(trainer, model, inputs, prediction_loss_only, ignore_keys)


def generating_step(
    original: Method,
    trainer: Trainer,
    model: nn.Module,
    inputs: object,
    prediction_loss_only: bool,
    *args: object,
    **kwargs: object,
) -> object:
    """`Seq2SeqTrainer.prediction_step`. When it generates, it gives the logits to its label smoother by itself."""
    inner, smoother = patched_model(trainer), trainer.label_smoother
    generates = getattr(trainer.args, "predict_with_generate", False) and not prediction_loss_only
    if inner is None or smoother is None or type(smoother) is not LabelSmoother or not generates:
        return original(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
    trainer.label_smoother = None  # so that it takes the model's loss
    try:
        with with_options(inner, label_smoothing=smoother.epsilon):
            return original(trainer, model, inputs, prediction_loss_only, *args, **kwargs)
    finally:
        trainer.label_smoother = smoother


@functools.cache
def adapt_trainer() -> None:
    """Put the wrappers on `transformers.Trainer`, once for each process. They are never taken off."""
    if not transformers.utils.is_accelerate_available():  # there is no Trainer without it
        return
    for kind, name, method in (
        (transformers.Trainer, "compute_loss", compute_loss),
        (transformers.Trainer, "training_step", training_step),
        (transformers.Trainer, "prediction_step", prediction_step),
        (transformers.Trainer, "train", train),
        (transformers.Seq2SeqTrainer, "prediction_step", generating_step),
    ):
        setattr(kind, name, wrapped(getattr(kind, name), method))
