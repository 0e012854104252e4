"""Fusing a trainer's `label_smoothing_factor`.

With that option, a trainer withholds the labels from the model, and gives the logits to its `label_smoother`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from torch import Tensor, nn
from transformers.trainer_pt_utils import LabelSmoother

from ..core.watch import report_not_fused
from ..parallel.head_call import forward_name
from ..parallel.overrides import Method, overriding
from .interception import Interception
from .loss import next_labels
from .options import Options, standing_aside

if TYPE_CHECKING:
    from transformers import PreTrainedModel, Trainer
    from transformers.utils import ModelOutput


def why_smoothing_is_not_fused(trainer: Trainer) -> str | None:
    """Why the trainer needs the real logits for its loss, or None if we can compute its smoothed loss from the head."""
    if trainer.compute_loss_func is not None:
        return "the trainer gives its logits to compute_loss_func"
    if type(trainer.label_smoother) is not LabelSmoother:
        return "the trainer has a label smoother of its own"
    if trainer.args.n_gpu > 1:
        return "the trainer smooths the logits that DataParallel gathers: use DDP"
    return None


def with_fused_smoothing(
    compute_loss: Method,
    inner: PreTrainedModel,
    options: Options,
    shifts: bool,
    trainer: Trainer,
    model: nn.Module,
    inputs: Mapping[str, Tensor],
    return_outputs: bool = False,
    num_items_in_batch: Tensor | int | None = None,
) -> object:
    """Run the trainer's `compute_loss`, with the smoothed loss computed inside the model's call.

    Meanwhile the trainer's smoother is replaced by a function that only reads that loss from the outputs. `inner` is
    the transformers model inside `model`, and `shifts` is whether this trainer shifts the labels for it. The arguments
    from `trainer` on are those of `compute_loss`.
    """
    smoother, labels = trainer.label_smoother, inputs.get("labels")
    reason = why_smoothing_is_not_fused(trainer)
    call = functools.partial(compute_loss, trainer, model, inputs, return_outputs, num_items_in_batch)
    if reason is not None and inner.training and not options.lazy:
        report_not_fused(inner, reason, is_training=True)
    if reason is not None or smoother is None or labels is None:
        return call()
    options = options._replace(label_smoothing=smoother.epsilon)
    target = next_labels(labels, smoother.ignore_index) if shifts else labels
    # Older releases take the mean over each batch by itself, also when they accumulate gradients.
    normalizer = num_items_in_batch if "num_items_in_batch" in inspect.signature(smoother).parameters else None

    def forward(replaced: Callable[..., ModelOutput], *args: object, **kwargs: object) -> object:
        if kwargs.get("fused_lm_head"):  # TRL's second call, for its metrics
            return replaced(*args, **kwargs)
        interception = Interception(inner, options, defers=inner.training or options.loss_only_eval or options.lazy)
        with standing_aside(inner):
            outputs = interception.run(replaced, args, {**kwargs, "return_dict": True})
        loss = interception.loss.of(outputs["logits"], target, normalizer, ignore_index=smoother.ignore_index)
        return interception.finished(type(outputs)(**{**outputs, "loss": loss}))

    def loss_from_outputs(
        outputs: Mapping[str, Tensor], labels: Tensor, shift_labels: bool = False, **unused: object
    ) -> Tensor:
        if shift_labels != shifts:
            raise RuntimeError("this trainer shifts labels unlike the ones we know: pass label_smoothing to hf.patch")
        return outputs["loss"]

    trainer.label_smoother = loss_from_outputs  # type: ignore[assignment]
    try:
        with overriding(inner, forward_name(inner), forward):
            return call()
    finally:
        trainer.label_smoother = smoother
