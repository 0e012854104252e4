"""The record that `patch` leaves on a model."""

import dataclasses
from typing import Any, NamedTuple

import torch
from torch import nn

PATCH = "_crossent_patch"


class Options(NamedTuple):
    """The arguments of `patch`."""

    loss_only_eval: bool = False
    label_smoothing: float = 0.0
    z_loss: float = 0.0
    return_stats: bool = False
    logits_dtype: torch.dtype | None = None
    backward_dtype: torch.dtype | None = None
    max_workspace_bytes: int | None = None

    @property
    def changes_results(self) -> bool:
        return bool(self.label_smoothing or self.z_loss or self.return_stats)

    @property
    def of_head(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("logits_dtype", "backward_dtype", "max_workspace_bytes")}


@dataclasses.dataclass
class Patch:
    options: Options = dataclasses.field(default_factory=Options)
    serial: str = ""  # another library's wrapper may go on calling the `forward` of an earlier patch
    failure: str | None = None  # how the model once failed on logits that were no tensor


def patch_of(model: nn.Module) -> Patch | None:
    """A model that was pickled while patched by 0.1.0 comes back unpatched, with an empty record."""
    patch = getattr(model, PATCH, None)
    return patch if patch is not None and patch.serial else None


def options_of(model: nn.Module) -> Options:
    patch = patch_of(model)
    return Options() if patch is None else patch.options
