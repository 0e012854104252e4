"""Telling the user what ran fused and why any logits were built: `watch`, and a warning that is given once."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import nn

from .torch_internals import constant_when_compiling

# A warning points at the first line of code outside these folders.
LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))
# The reasons that have been given for each model or layer.
WARNED: weakref.WeakKeyDictionary[nn.Module, set[str]] = weakref.WeakKeyDictionary()


class NotFusedWarning(UserWarning):
    """A call gave the right result, but built the full logits to get it."""


@dataclasses.dataclass(eq=False)
class Seen:
    """What has happened inside a `watch`, in any thread."""

    fused: int = 0  # the calls of a fused head
    built: list[str] = dataclasses.field(default_factory=list)  # a reason for each time that logits were built
    # Whether it is an error for a training step to build them.
    strict: bool = dataclasses.field(default=False, repr=False)


WATCHING: list[Seen] = []


@contextlib.contextmanager
def watch(*, strict: bool = False) -> Iterator[Seen]:
    """Count the calls of a fused head in the block, and list why any fused or patched model built its logits.

    With `strict`, building logits that need a gradient raises a `RuntimeError`, in place of the warning.
    """
    seen = Seen(strict=strict)
    WATCHING.append(seen)
    try:
        yield seen
    finally:
        WATCHING.remove(seen)


def note_fused() -> None:
    for seen in WATCHING:
        seen.fused += 1


def note_built(reason: str) -> None:
    """For logits that were built as the user would expect, and so without a warning."""
    if not torch.compiler.is_compiling():  # or each new watch would compile the graph again
        for seen in WATCHING:
            seen.built.append(reason)


@constant_when_compiling  # so that it reports while tracing, and breaks no graph
def report(name: str, reason: str, is_training: bool, is_new: bool) -> bool:
    """The result is only there for the compiler to take as its constant."""
    message = f"{name} is not fused, because {reason}"
    for seen in WATCHING:
        seen.built.append(reason)
    if is_training and is_strict():
        raise RuntimeError(message)
    if is_new:
        warnings.warn(message, NotFusedWarning, skip_file_prefixes=LIBRARIES)
    return True


def is_strict() -> bool:
    return any(seen.strict for seen in WATCHING)


def has_been_warned_of(owner: nn.Module) -> bool:
    return bool(WARNED.get(owner))


def report_not_fused(owner: nn.Module | None, reason: str, is_training: bool) -> None:
    """Tell each watch, and warn once for each `owner` and reason. Under `torch.compile`, once for each trace."""
    reasons = set() if owner is None or torch.compiler.is_compiling() else WARNED.setdefault(owner, set())
    is_new = reason not in reasons
    reasons.add(reason)
    report("lazy_logits" if owner is None else type(owner).__name__, reason, is_training, is_new)
