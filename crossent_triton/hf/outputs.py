"""The output of a fused call: every field in its usual place, with a stand-in for the logits."""

import dataclasses
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from transformers.utils import ModelOutput

from ..core.torch_internals import constant_when_compiling

WHY = (
    "this call has no logits, because hf.patch computed its loss without them. To get logits, call the model without "
    "labels, or in eval mode without loss_only_eval. For accuracy and entropy, pass return_stats=True to hf.patch"
)


class NoLogits(tuple[()]):
    """An empty tuple, which DDP, DataParallel, DeepSpeed and accelerate all pass on as it is."""

    def __repr__(self) -> str:
        return f"<{WHY}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(WHY)

    def __getitem__(self, key: Any) -> NoReturn:
        raise TypeError(WHY)

    __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __getitem__

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> NoReturn:
        raise RuntimeError(WHY)  # an operator would swallow a TypeError


NO_LOGITS = NoLogits()
# The classes that have been made so far.
fused_types = SimpleNamespace()


def rebuilt(base: type, items: dict[str, Any]) -> ModelOutput:
    return fused_type(base)(**items)


def subclass_of(base: Any) -> type:
    def set_item(self: Any, key: str, value: Any) -> None:
        base.__setitem__(self, key, value)
        if isinstance(value, NoLogits):
            object.__setattr__(self, key, None)

    def reduce(self: Any) -> tuple[Any, ...]:
        return rebuilt, (base, dict(self))

    namespace = {"__setitem__": set_item, "__reduce__": reduce, "__module__": __name__}
    stats = ("stats", Any, dataclasses.field(default=None))
    return dataclasses.make_dataclass(base.__name__, [stats], bases=(base,), namespace=namespace)


@constant_when_compiling
def name_of_fused_type(base: type) -> str:
    """In `fused_types`. The compiler can guard on a class that it finds there, but not on one that this returns."""
    name = f"for_{id(base)}"
    if name not in vars(fused_types):
        vars(fused_types).setdefault(name, subclass_of(base))  # two threads must not end up with a class each
    return name


def fused_type(base: type) -> type:
    """`base` with a field `stats`, and None as the attribute where the item is `NoLogits`.

    It has to be a class, because wrappers build an output anew from its type and items.
    """
    return base if base.__module__ == __name__ else getattr(fused_types, name_of_fused_type(base))


def with_items(outputs: dict[str, Any], items: dict[str, Any]) -> dict[str, Any]:
    """The model's own outputs, changed in place where that is possible: building them takes 20 microseconds."""
    kind = type(outputs)
    if isinstance(outputs, ModelOutput) and ("stats" in items or any([each is NO_LOGITS for each in items.values()])):
        kind = fused_type(kind)
    if torch.compiler.is_compiling():
        return kind(**items)
    if kind is not type(outputs):
        outputs.__class__ = kind
    for name, value in items.items():
        if dict.get(outputs, name) is not value:
            outputs[name] = value
    return outputs
