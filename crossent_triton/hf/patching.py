"""`patch` and `unpatch`: what stays on a model is a record of the options, and a wrapper around its `forward`.

The wrapper is pickled with the model, so the classes here and their attributes keep their names.
"""

import functools
import inspect
import types
import uuid

import torch
import transformers
from packaging.version import Version
from torch import nn
from transformers import PreTrainedModel

from ..core.options import check_options
from ..core.torch_internals import MAKE_REPLICA
from ..core.watch import note_built
from ..parallel.head_call import forward_name
from ..parallel.overrides import Method, WeakMethod, make_replica  # pickles of 0.2.0 look for the last two here
from .generation import adapt_generation, is_generating
from .heads import language_models
from .interception import Interception
from .options import PATCH, Options, Patch, patch_of, stands_aside  # pickles of 0.1.0 look for `Patch` in this module
from .trainer import adapt_trainer

OLDEST_TRANSFORMERS = "5.6"
# Where accelerate keeps the `forward` that `unwrap_model(keep_fp32_wrapper=False)` goes back to.
BEFORE_AUTOCAST = "_original_forward"


class PatchedForward:
    """The function behind a patched model's `forward`, which intercepts the calls that can be fused.

    It acts only while the model holds the patch that it was made for, and otherwise just calls the original.
    """

    __name__ = "forward"

    def __init__(self, model: nn.Module, patch: Patch, own: Method | None) -> None:
        self.serial, self.kind = patch.serial, type(model)
        # The `forward` that the instance had before the patch, or None for its class's. That one is not kept as a bound
        # method, which would be unpickled as whatever the instance then has under that name: this very wrapper.
        self.own = None if getattr(own, "__func__", None) is type(model).forward else own
        self.without_autocast: BoundForward | None = None  # what `patch` put under `BEFORE_AUTOCAST`
        names = list(inspect.signature(type(model).forward).parameters)[1:]
        self.labels_at = names.index("labels") if "labels" in names else len(names)  # among positional arguments

    @property
    def __wrapped__(self) -> Method:
        return self.kind.forward

    def __call__(self, model: PreTrainedModel, /, *args: object, **kwargs: object) -> object:
        original = self.own or functools.partial(type(model).forward, model)
        patch = patch_of(model)
        labels = args[self.labels_at] if self.labels_at < len(args) else kwargs.get("labels")
        # The last is for the `forward` that TRL put on the model before the patch.
        if patch is None or patch.serial != self.serial or stands_aside(model) or kwargs.get("fused_lm_head"):
            return original(*args, **kwargs)
        options = patch.options
        if labels is None and (not options.lazy or is_generating()):
            note_built("it was called without labels")
            return original(*args, **kwargs)
        interception = Interception(model, options, defers=model.training or options.loss_only_eval or options.lazy)
        outputs = interception.finished(interception.run(original, args, kwargs), has_labels=labels is not None)
        interception.build_any_kept()
        return outputs

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state)
        adapt_trainer()  # this may be a process in which `patch` was never called
        adapt_generation()


class BoundForward(WeakMethod):
    """A `PatchedForward` bound to its model: what `model.forward` is after `patch`.

    Trainer and `generate` follow `__wrapped__` to find the signature. accelerate's `unwrap_model` follows it too,
    starting from its own wrapper of `__func__`, until it meets the `forward` that it saved.
    """

    __name__ = "forward"
    __func__: PatchedForward

    @property
    def __wrapped__(self) -> Method:
        function, model = self.__func__, self.__self__
        return function.without_autocast or function.own or types.MethodType(type(model).forward, model)

    def __eq__(self, other: object) -> bool:
        """`unwrap_model` reaches `__func__` and compares it with the bound method that it saved: they must match."""
        return other is self or other is self.__func__

    __hash__ = WeakMethod.__hash__


def patch[Model: nn.Module](
    model: Model,
    *,
    lazy: bool = False,
    loss_only_eval: bool = False,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    return_stats: bool = False,
    logits_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    gradient_tolerance: float | None = None,
    max_workspace_bytes: int | None = None,
) -> Model:
    """Make a language model compute its training loss without building logits. Returns `model`.

    In training mode with labels, `outputs.logits` is None. A call that cannot be fused builds its logits, and gives
    a `NotFusedWarning` the first time. The model is not run here, so it may be sharded or have no weights yet.

    Args:
        lazy: `outputs.logits` is `lazy_logits`, with or without labels, so that a loss of your own is fused too.
        loss_only_eval: Fuses calls with labels in eval mode too.
        return_stats: Adds `outputs.stats`, the `TokenStats` of each position's prediction.

    The other options go to `linear_cross_entropy`.

    Raises:
        UnsupportedModelError: It is not a transformers model, or has no output layer.
        ImportError: transformers is too old.
    """
    if Version(transformers.__version__) < Version(OLDEST_TRANSFORMERS):
        raise ImportError(f"hf.patch needs transformers {OLDEST_TRANSFORMERS} or later, not {transformers.__version__}")
    options = Options(
        lazy=lazy,
        loss_only_eval=loss_only_eval,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        return_stats=return_stats,
        logits_dtype=logits_dtype,
        backward_dtype=backward_dtype,
        gradient_tolerance=gradient_tolerance,
        max_workspace_bytes=max_workspace_bytes,
    )
    for name, value in (("lazy", lazy), ("loss_only_eval", loss_only_eval)):
        if not isinstance(value, bool):
            raise TypeError(f"{name} must be True or False, got {value!r}")
    check_options(label_smoothing=label_smoothing, z_loss=z_loss, return_stats=return_stats, **options.head_keywords)
    for inner in language_models(model):
        install(unpatch(inner), options)
    adapt_trainer()
    adapt_generation()
    return model


def install(inner: PreTrainedModel, options: Options) -> None:
    record = Patch(options, serial=uuid.uuid4().hex)
    attributes, name = inner.__dict__, forward_name(inner)
    function = PatchedForward(inner, record, attributes.get(name))
    if name == "forward" and BEFORE_AUTOCAST in attributes:  # so that the patch outlives accelerate's wrapper
        function.without_autocast = BoundForward(PatchedForward(inner, record, attributes[BEFORE_AUTOCAST]), inner)
        attributes[BEFORE_AUTOCAST] = function.without_autocast
    attributes[name] = BoundForward(function, inner)
    attributes[PATCH] = record
    attributes[MAKE_REPLICA] = WeakMethod(make_replica, inner)


def unpatch[Model: nn.Module](model: Model) -> Model:
    """Undo `patch`. Returns `model`, which need not have been patched."""
    for inner in [module for module in model.modules() if PATCH in module.__dict__]:
        attributes = inner.__dict__
        del attributes[PATCH], attributes[MAKE_REPLICA]
        for name in ("forward", forward_name(inner), BEFORE_AUTOCAST):
            forward = attributes.get(name)
            if not isinstance(forward, BoundForward):
                continue
            if name == "forward" and forward.__func__.own is None:
                del attributes[name]
            else:
                attributes[name] = forward.__func__.own or types.MethodType(type(inner).forward, inner)
    return model
