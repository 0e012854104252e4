"""Replacing a module's method for one thread and one call, while other threads go on using the module."""

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from ..core.torch_internals import children_of

Method = Callable[..., Any]
INSTALLING = threading.Lock()


class Override:
    """Stands in the module's dictionary for as long as any thread needs it."""

    def __init__(self, own: Method | None, default: Method) -> None:
        self.own, self.__wrapped__ = own, default
        self.users = 0
        self.thread = threading.local()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.thread, "method", self.__wrapped__)(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A module that is copied in the middle of a call gets the method that was replaced."""
        return operator.getitem, ([self.__wrapped__], 0)


def own_method(module: nn.Module, name: str) -> Method | None:
    """What the instance, and not its class, has under this name, apart from any override."""
    found = module.__dict__.get(name)
    return found.own if isinstance(found, Override) else found


def restore(module: nn.Module, name: str, own: Method | None) -> None:
    if own is None:
        del module.__dict__[name]
    else:
        module.__dict__[name] = own


@contextlib.contextmanager
def overriding(module: nn.Module, name: str, method: Method, default: Method | None = None) -> Iterator[None]:
    """In this thread, `module.name(...)` is `method(replaced, ...)`. `default` is for a name that may be unset."""
    if torch.compiler.is_compiling():  # a trace has one thread, and cannot take a lock
        own = module.__dict__.get(name)
        module.__dict__[name] = functools.partial(method, default or getattr(module, name))
        try:
            yield
        finally:
            restore(module, name, own)
        return
    with INSTALLING:
        override = module.__dict__.get(name)
        if not isinstance(override, Override):
            override = module.__dict__[name] = Override(override, override or default or getattr(module, name))
        override.users += 1
    replaced = getattr(override.thread, "method", override.__wrapped__)
    override.thread.method = functools.partial(method, replaced)
    try:
        yield
    finally:
        override.thread.method = replaced
        with INSTALLING:
            override.users -= 1
            if not override.users:
                restore(module, name, override.own)


class StandIn:
    def __init__(self, module: nn.Module, method: Method) -> None:
        self.stands_for, self.method = module, method

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.method(self.stands_for, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stands_for, name)


@contextlib.contextmanager
def standing_in(parent: nn.Module, child: nn.Module, method: Method) -> Iterator[None]:
    """While tracing, the parent's call of `child(...)` is `method(child, ...)`.

    For a whole graph on torch 2.11, whose compiler skips an overridden `forward`, and cannot delete one.
    """
    children = children_of(parent)
    names = [name for name, each in children.items() if each is child]
    for name in names:
        children[name] = StandIn(child, method)
    try:
        yield
    finally:
        for name in names:
            children[name] = child
