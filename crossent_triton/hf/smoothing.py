"""A trainer's `label_smoothing_factor`, for which it withholds the labels from the model and takes its logits."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

from ..parallel.head_call import forward_name
from ..parallel.overrides import overriding
from .interception import Interception, intercept, next_labels
from .options import Options
from .refusals import warn_once

Method = Callable[..., Any]


def wrapped(original: Method, method: Method) -> Method:
    """A function, for a class to hold, that is `method(original, ...)`."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(original, *args, **kwargs)

    return wrapper


def why_not_smoothed(trainer: Any) -> str | None:
    if trainer.compute_loss_func is not None:
        return "the trainer gives its logits to compute_loss_func"
    if type(trainer.label_smoother) is not LabelSmoother:
        return "the trainer has a label smoother of its own"
    return "the trainer smooths the logits that DataParallel gathers: use DDP" if trainer.args.n_gpu > 1 else None


def with_fused_smoothing(
    compute_loss: Method,
    inner: Any,
    options: Options,
    shifts: bool,
    trainer: Any,
    model: Any,
    inputs: Any,
    return_outputs: bool = False,
    num_items_in_batch: Tensor | int | None = None,
) -> Any:
    """The trainer's `compute_loss`, in which the model computes the smoothed loss and the smoother hands it on."""
    smoother, labels, reason = trainer.label_smoother, inputs.get("labels"), why_not_smoothed(trainer)
    call = functools.partial(compute_loss, trainer, model, inputs, return_outputs, num_items_in_batch)
    if reason is not None and inner.training:
        warn_once(inner, reason)
    if reason is not None or labels is None:
        return call()
    options = options._replace(label_smoothing=smoother.epsilon)
    target = next_labels(labels, smoother.ignore_index) if shifts else labels

    def forward(replaced: Method, *args: Any, **kwargs: Any) -> Any:
        def body(interception: Interception) -> Any:
            outputs = interception.run(replaced, args, {**kwargs, "return_dict": True})
            loss = interception.loss(outputs["logits"], target, num_items_in_batch, ignore_index=smoother.ignore_index)
            return interception.finished(type(outputs)(**{**outputs, "loss": loss}))

        if kwargs.get("fused_lm_head"):  # TRL's second call, for its metrics
            return replaced(*args, **kwargs)
        return intercept(inner, options, inner.training or options.loss_only_eval, body)

    def hand_on(outputs: Any, labels: Tensor, shift_labels: bool = False, **unused: Any) -> Tensor:
        if shift_labels != shifts:
            raise RuntimeError("this trainer shifts labels unlike the ones we know: pass label_smoothing to hf.patch")
        return outputs["loss"]

    trainer.label_smoother = hand_on
    try:
        with overriding(inner, forward_name(inner), forward):
            return call()
    finally:
        trainer.label_smoother = smoother
