"""The record that `patch` leaves on a model. It is pickled with the model, so its names must not change."""

import dataclasses
import weakref
from typing import Any, NamedTuple, TypedDict

import torch
from torch import nn

PATCH = "_crossent_patch"  # the attribute of the model that holds it
# Every model that has been patched in this process, or copied or loaded with a patch. Some may since be unpatched.
PATCHED_MODELS: weakref.WeakSet[Any] = weakref.WeakSet()


class HeadKeywords(TypedDict):
    """The options of `patch` that only `score_head` takes, and a loss of real logits does not."""

    logits_dtype: torch.dtype | None
    backward_dtype: torch.dtype | None
    gradient_tolerance: float | None
    max_workspace_bytes: int | None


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
    failure: str | None = None  # how the model once failed on deferred logits. From then on it is given real ones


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
