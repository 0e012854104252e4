"""The output of a fused call: every field in its usual place, with a stand-in for the logits.

`outputs.logits` is None. But a `ModelOutput` drops an item that is None, which would move the later ones up in
`outputs[i]`. So the item is `NO_LOGITS`, and the output gets a subclass in which the attribute and the item differ.
"""

import dataclasses
from types import SimpleNamespace
from typing import NoReturn

import torch
from transformers.utils import ModelOutput

from .. import TokenStats
from ..core.torch_internals import constant_when_compiling

WHY = (
    "this call has no logits, because hf.patch computed its loss without them. To get logits, call the model without "
    "labels, or in eval mode without loss_only_eval. For accuracy and entropy, pass return_stats=True to hf.patch"
)


class NoLogits(tuple[()]):
    """Takes the place of logits that were never built. Using it raises an error that says how to get them.

    It is an empty tuple, which DDP, DataParallel, DeepSpeed and accelerate all pass on as it is.
    """

    def __repr__(self) -> str:
        return f"<{WHY}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(WHY)

    def __getitem__(self, key: object) -> NoReturn:
        raise TypeError(WHY)

    __add__ = __sub__ = __mul__ = __rmul__ = __truediv__ = __getitem__

    @classmethod
    def __torch_function__(cls, function: object, types: object, args: object = (), kwargs: object = None) -> NoReturn:
        raise RuntimeError(WHY)  # an operator would swallow a TypeError


NO_LOGITS = NoLogits()
# The subclasses that `fused_type` has made so far.
fused_types = SimpleNamespace()


def rebuilt(base: type[ModelOutput], items: dict[str, object]) -> ModelOutput:
    """Unpickles an output. Its class was made at run time, so a pickle names this function and the base class."""
    return fused_type(base)(**items)


def make_fused_type(base: type[ModelOutput]) -> type:
    """A new subclass, as `fused_type` describes it."""

    def set_item(self: ModelOutput, key: str, value: object) -> None:
        base.__setitem__(self, key, value)
        if isinstance(value, NoLogits):
            object.__setattr__(self, key, None)

    def reduce(self: ModelOutput) -> tuple[object, ...]:
        return rebuilt, (base, dict(self))

    namespace = {"__setitem__": set_item, "__reduce__": reduce, "__module__": __name__}
    stats = ("stats", TokenStats | None, dataclasses.field(default=None))
    return dataclasses.make_dataclass(base.__name__, [stats], bases=(base,), namespace=namespace)


@constant_when_compiling
def name_of_fused_type(base: type[ModelOutput]) -> str:
    """The name in `fused_types` of the subclass of `base`, which is made on first use.

    This returns a name because the compiler can guard on a class that it looks up, but not on one that is returned.
    """
    name = f"for_{id(base)}"
    if name not in vars(fused_types):
        vars(fused_types).setdefault(name, make_fused_type(base))  # two threads must not end up with a class each
    return name


def fused_type(base: type[ModelOutput]) -> type:
    """The subclass of `base` with a field `stats`, and with None as the attribute where the item is `NoLogits`.

    It has to be a class, because wrappers build an output anew from its type and items.
    """
    return base if base.__module__ == __name__ else getattr(fused_types, name_of_fused_type(base))


def with_items(outputs: dict[str, object], items: dict[str, object]) -> dict[str, object]:
    """The model's outputs with `items` as their contents, and as their `fused_type` if the items call for that.

    Outside a trace they are changed in place, because building new ones takes 20 microseconds.
    """
    kind = type(outputs)
    needs_fused_type = "stats" in items or any([each is NO_LOGITS for each in items.values()])
    if isinstance(outputs, ModelOutput) and needs_fused_type:
        kind = fused_type(type(outputs))
    if torch.compiler.is_compiling():
        return kind(**items)
    if kind is not type(outputs):
        outputs.__class__ = kind
    for name, value in items.items():
        if dict.get(outputs, name) is not value:
            outputs[name] = value
    return outputs
