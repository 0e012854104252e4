"""The record that `patch` leaves on a model. It is pickled with the model, so its names must not change."""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from ..lazy.source import HeadKeywords

PATCH = "_crossent_patch"  # the attribute of the model that holds it


class Options(NamedTuple):
    """The arguments of `patch`. Pickles hold them by position, so a new field goes last."""

    loss_only_eval: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    return_stats: bool = False
    logits_dtype: torch.dtype | None = None
    backward_dtype: torch.dtype | None = None
    max_workspace_bytes: int | None = None
    gradient_tolerance: float | None = None
    lazy: bool = False

    @property
    def changes_results(self) -> bool:
        """Whether the model's own loss would not do, so that even real logits have to come to ours."""
        return bool(self.label_smoothing or self.z_loss or self.return_stats)

    @property
    def head_keywords(self) -> HeadKeywords:
        return {
            "logits_dtype": self.logits_dtype,
            "backward_dtype": self.backward_dtype,
            "gradient_tolerance": self.gradient_tolerance,
            "max_workspace_bytes": self.max_workspace_bytes,
        }


@dataclasses.dataclass
class Patch:
    """One call of `patch` on one model."""

    options: Options = dataclasses.field(default_factory=Options)
    # Unique to this patch. Another library's wrapper may still call an earlier patch's `forward`, which must not act.
    serial: str = ""
    failure: str | None = None  # how the model once failed on lazy logits. From then on it is given real ones
    was_applied: bool = False  # whether a loss has got the options that change it, since a trainer last cleared this


def patch_of(model: nn.Module) -> Patch | None:
    """The model's patch, or None if it has none.

    A model that was pickled while patched by 0.1.0 counts as unpatched. Its record has no serial.
    """
    patch = getattr(model, PATCH, None)
    return patch if patch is not None and patch.serial else None


def options_of(model: nn.Module) -> Options:
    """The options that the model was patched with, or the defaults if it was not."""
    patch = patch_of(model)
    return Options() if patch is None else patch.options


@contextlib.contextmanager
def with_options(model: nn.Module, **changes: Any) -> Iterator[None]:
    """Within the block, a patched model has these options."""
    patch = getattr(model, PATCH)
    options, patch.options = patch.options, patch.options._replace(**changes)
    try:
        yield
    finally:
        patch.options = options


class ThisThread(threading.local):
    def __init__(self) -> None:
        self.intercepted: nn.Module | None = None


THIS_THREAD = ThisThread()


@contextlib.contextmanager
def standing_aside(model: nn.Module) -> Iterator[None]:
    """Within the block and in this thread, the model's patch does nothing: its call is being intercepted already."""
    earlier, THIS_THREAD.intercepted = THIS_THREAD.intercepted, model
    try:
        yield
    finally:
        THIS_THREAD.intercepted = earlier


def stands_aside(model: nn.Module) -> bool:
    return THIS_THREAD.intercepted is model
