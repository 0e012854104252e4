"""`patch` and `unpatch`: the one thing that stays on a model is a wrapper around its `forward`."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from .interception import Epilogue, Interception
from .probe import UnsupportedModelError, learn_epilogue

Model = TypeVar("Model", bound=nn.Module)


class Patch(NamedTuple):
    epilogue: Epilogue | None  # None once unpatched, should another library's wrapper still call ours
    loss_only_eval: bool
    options: dict[str, Any]
    wrapped: Callable[..., Any] | None  # the instance's own `forward` from before, if it had one


def language_model(model: nn.Module) -> Any:
    """The transformers model inside any PEFT, DDP or `torch.compile` wrapper."""
    found = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), None)
    if found is None:
        raise UnsupportedModelError(f"{type(model).__name__} is not a transformers model, and contains none")
    return found


def patched_forward(own_forward: Callable[..., Any]) -> Callable[..., Any]:
    """It refers to no instance, so that a `deepcopy` of the bound method belongs to the copy."""
    positional = list(inspect.signature(own_forward).parameters)[1:]
    labels_at = positional.index("labels") if "labels" in positional else len(positional)

    @functools.wraps(own_forward)  # Trainer and `generate` read the signature
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        epilogue, loss_only_eval, options, wrapped = self._crossent_patch
        original = wrapped or functools.partial(own_forward, self)
        labels = args[labels_at] if labels_at < len(args) else kwargs.get("labels")
        if epilogue is None or labels is None or self.loss_function is not ForCausalLMLoss:
            return original(*args, **kwargs)
        return Interception(self, epilogue, self.training or loss_only_eval, options).run(original, *args, **kwargs)

    forward.crossent_wrapper = forward  # type: ignore[attr-defined]
    return forward


def _replicate_for_data_parallel(model: Any) -> Any:
    """DataParallel copies attributes as they are, which would leave each replica running the original's `forward`."""
    replica = type(model)._replicate_for_data_parallel(model)
    if isinstance(model.forward, types.MethodType):
        replica.forward = types.MethodType(model.forward.__func__, replica)
    return replica


def patch(
    model: Model,
    *,
    loss_only_eval: bool = False,
    logits_dtype: torch.dtype | None = None,
    max_workspace_bytes: int | None = None,
) -> Model:
    """Make a causal language model compute its training loss without building logits. Returns `model`.

    In training mode with labels, `outputs.logits` is None. `loss_only_eval` extends that to eval mode. The
    other two options go to `linear_cross_entropy`.

    Raises:
        UnsupportedModelError: The model's loss could not be reproduced. It is left as it was.
    """
    inner = language_model(model)
    earlier, reached = inner.__dict__.get("_crossent_patch"), []

    def unpatched(*args: Any, **kwargs: Any) -> Any:
        reached.append(True)
        return (earlier.wrapped or functools.partial(type(inner).forward, inner))(*args, **kwargs)

    if earlier is not None:
        inner._crossent_patch = earlier._replace(epilogue=None, wrapped=unpatched)
    try:
        epilogue = learn_epilogue(inner, loss_only_eval)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"cannot patch {type(inner).__name__}: {error}") from error.__cause__
    finally:
        if earlier is not None:
            inner._crossent_patch = earlier
    options = {"logits_dtype": logits_dtype, "max_workspace_bytes": max_workspace_bytes}
    # An earlier wrapper may be gone: pickling drops it, and so can another library that restores `forward`.
    wrapped = earlier.wrapped if reached else inner.__dict__.get("forward")
    inner._crossent_patch = Patch(epilogue, loss_only_eval, options, wrapped)
    inner._replicate_for_data_parallel = types.MethodType(_replicate_for_data_parallel, inner)
    if not reached:
        inner.forward = types.MethodType(patched_forward(type(inner).forward), inner)
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`. Returns `model`, which need not have been patched."""
    inner = language_model(model)
    earlier = inner.__dict__.get("_crossent_patch")
    if earlier is None:
        return model
    outermost = getattr(inner.forward, "__func__", None)
    # `functools.wraps` copies the mark to later wrappers, but there it does not point at them.
    if outermost is None or getattr(outermost, "crossent_wrapper", None) is not outermost:
        inner._crossent_patch = earlier._replace(epilogue=None)
        return model
    del inner._crossent_patch, inner._replicate_for_data_parallel, inner.forward
    if earlier.wrapped is not None:
        inner.forward = earlier.wrapped
    return model
