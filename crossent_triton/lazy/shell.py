"""A real `Tensor` without memory of its own, whose values are asked for when an operator first needs them.

Autograd sees it as any other tensor, and so keeps track of its views, its changes in place and its hooks.
"""

import copy
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import (
    NO_TORCH_FUNCTION,
    changes_an_argument,
    copy_layout,
    never_traced,
    without_dispatch_modes,
    without_subclass_functions,
)
from ..core.tree import map_leaves

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
# What is asked of a tensor most often. None of it needs the values.
QUESTIONS = frozenset(("__get__", "size", "dim", "numel", "__len__", "is_floating_point"))
# These go to a tensor's memory without an operator.
READ_MEMORY = (
    *("data_ptr", "untyped_storage", "storage", "tolist", "numpy", "apply_", "map_", "map2_", "share_memory_"),
    *("__array__", "__dlpack__", "__reduce_ex__", "__repr__", "__format__"),
)
NO_MEMORY = torch.empty(2**60, dtype=torch.uint8, device="meta")


class Caller(threading.local):
    """What the user has called, which a warning should name in place of the ATen operator that it led to."""

    purpose: str | None = None


CALLER = Caller()


class Shell(Tensor):
    __torch_function__ = NO_TORCH_FUNCTION  # type: ignore[assignment]

    def computed(self, purpose: str) -> Tensor:
        """The values, as a tensor that autograd knows nothing of. It is called only by `on_values`."""
        raise NotImplementedError

    def replace_values(self, values: Tensor) -> None:
        """From now on, `computed` is to return these."""
        raise NotImplementedError

    @property
    def data(self) -> Tensor:
        return Tensor.data.__get__(self)  # type: ignore[attr-defined]

    @data.setter
    def data(self, values: Tensor) -> None:
        self.materialise("a change of `data`")
        values = (values.materialise("a change of `data`") if isinstance(values, Shell) else values).detach()
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.replace_values(values)

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, operator: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        return on_values(operator, args, kwargs or {})

    @never_traced
    def materialise(self, purpose: str) -> Tensor:
        """A plain tensor that is a view of this one."""
        earlier, CALLER.purpose = CALLER.purpose, purpose
        try:
            # The compiler asks a view's base for its storage, in a mode that takes only fake tensors.
            with without_subclass_functions(), without_dispatch_modes():
                return self.expand(self.shape)
        finally:
            CALLER.purpose = earlier

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        plain = self.materialise("`deepcopy`")
        return copy.deepcopy(plain.detach().requires_grad_(self.requires_grad) if self.is_leaf else plain, memo)


def layout_of(tensor: Tensor) -> Tensor:
    """A tensor on no device, with the same sizes and strides."""
    return NO_MEMORY.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def on_values(operator: Any, args: Args, kwargs: Kwargs) -> object:
    """Run an ATen operator on the values of the shells among its arguments."""
    shells: list[tuple[Shell, Tensor]] = []

    def real(shell: Shell) -> Tensor:
        shells.append((shell, shell.computed(CALLER.purpose or f"`{operator}`")))
        return shells[-1][1]

    result = operator(*map_leaves(Shell, real, args), **map_leaves(Shell, real, kwargs))
    if not changes_an_argument(operator):
        return result
    with without_subclass_functions():
        for shell, values in shells:
            if (shell.shape, shell.stride()) != (values.shape, values.stride()):
                copy_layout(shell, values)
    return map_leaves(Tensor, lambda each: next((shell for shell, values in shells if values is each), each), result)


def on_plain_tensor(name: str) -> Callable[..., object]:
    def method(self: Shell, *args: object, **kwargs: object) -> object:
        return getattr(self.materialise(f"`{name}`"), name)(*args, **kwargs)

    return method


for method_name in READ_MEMORY:
    setattr(Shell, method_name, on_plain_tensor(method_name))
