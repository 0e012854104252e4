"""Patching for a program that has no line of ours in it: the launcher's, and axolotl's."""

import contextlib
import functools
import warnings
from typing import Any

import transformers
from torch import nn

from ..core.watch import NotFusedWarning
from ..parallel.overrides import Method, wrapped
from .heads import UnsupportedModelError
from .patching import patch
from .trl_seam import is_trl_patched, patch_trl, uses_seam


def patch_if_language_model(model: nn.Module, **options: Any) -> None:
    """With `lazy=True`. From then on, a trainer of TRL that has a head of its own gets ours."""
    with contextlib.suppress(UnsupportedModelError):  # it is a backbone, or a classifier
        patch(model, lazy=True, **options)
        patch_trl_when_needed(**options)


@functools.cache
def patch_trl_when_needed(**options: Any) -> None:
    def init(original: Method, trainer: transformers.Trainer, *args: object, **kwargs: object) -> None:
        if uses_seam(trainer) and not is_trl_patched():
            try:
                patch_trl(**options)
            except ImportError as error:
                warnings.warn(f"{type(trainer).__name__} keeps its own head: {error}", NotFusedWarning, stacklevel=3)
        original(trainer, *args, **kwargs)

    if transformers.utils.is_accelerate_available():  # there is no Trainer without it
        transformers.Trainer.__init__ = wrapped(transformers.Trainer.__init__, init)  # type: ignore[assignment, method-assign]
