"""The two ways of saying that something is not fused: an error, and a warning given once."""

import warnings
import weakref

import torch
from torch import nn

from ..core.torch_internals import constant_when_compiling

# The reasons that have been given for each model.
WARNED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class UnsupportedModelError(ValueError):
    """The model cannot do what was asked of it."""


class NotFusedWarning(UserWarning):
    """A call gave the right result, but built the full logits to get it."""


@constant_when_compiling  # so that it warns while tracing, and breaks no graph
def warn(name: str, reason: str) -> bool:
    """Give a `NotFusedWarning`. The result is only there for the compiler to take as its constant."""
    warnings.warn(f"{name} is not fused, because {reason}", NotFusedWarning, stacklevel=2)
    return True


def warn_once(model: nn.Module, reason: str) -> None:
    """Warn that the model is not fused, once for each reason. Under `torch.compile`, it is once for each trace."""
    reasons = set() if torch.compiler.is_compiling() else WARNED.setdefault(model, set())
    if reason not in reasons:
        reasons.add(reason)
        warn(type(model).__name__, reason)
