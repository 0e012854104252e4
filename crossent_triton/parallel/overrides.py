"""Replacing a module's method: for good, or for one thread and one call while other threads go on using the module."""

import contextlib
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Iterator

import torch
from torch import nn

from ..core.torch_internals import MAKE_REPLICA, children_of

# A method of another library's class, whose arguments and result we only pass along.
Method = Callable[..., object]
INSTALLING = threading.Lock()  # held while an `Override` is put on a module or taken off


class Override:
    """Sits in a module's dictionary, in place of a method, for as long as any thread is overriding that method.

    A call goes to the calling thread's replacement, or to `default` if that thread has none.
    """

    def __init__(self, own: Method | None, default: Method) -> None:
        self.own = own  # what the module's dictionary held before, to be put back
        self.__wrapped__ = default
        self.users = 0  # the `overriding` blocks that are open, in all threads
        self.thread = threading.local()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return getattr(self.thread, "method", self.__wrapped__)(*args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        """A module that is copied in the middle of a call gets the method that was replaced."""
        return operator.getitem, ([self.__wrapped__], 0)


def own_method(module: nn.Module, name: str) -> Method | None:
    """The method that the instance, and not its class, has under this name, looking through any `Override`."""
    found = module.__dict__.get(name)
    return found.own if isinstance(found, Override) else found


def restore(module: nn.Module, name: str, own: Method | None) -> None:
    """Put back what the module's dictionary held under `name`. None stands for no entry."""
    if own is None:
        del module.__dict__[name]
    else:
        module.__dict__[name] = own


@contextlib.contextmanager
def overriding(module: nn.Module, name: str, method: Method, default: Method | None = None) -> Iterator[None]:
    """Within the block and in this thread, `module.name(...)` calls `method(replaced, ...)`.

    `replaced` is what would have been called otherwise, so blocks can nest. `default` serves as `replaced` for an
    attribute that the module may not have.
    """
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
    """Takes a module's place in its parent. A call goes to `method(module, ...)`, and attributes to the module."""

    def __init__(self, module: nn.Module, method: Method) -> None:
        self.stands_for, self.method = module, method

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self.method(self.stands_for, *args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self.stands_for, name)


@contextlib.contextmanager
def standing_in(parent: nn.Module, child: nn.Module, method: Method) -> Iterator[None]:
    """Within the block, the parent's call of `child(...)` is `method(child, ...)`. Only for use while tracing.

    `overriding` cannot give a whole graph on torch 2.11, whose compiler skips an overridden `forward` and cannot
    delete one.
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


class WeakMethod:
    """A bound method that refers to its model weakly, to be stored on that model.

    An ordinary bound method would make a reference cycle, and keep the model's memory after `del`.
    """

    def __init__(self, function: Method, model: nn.Module) -> None:
        self.__func__, self.reference = function, weakref.ref(model)

    @property
    def __self__(self) -> nn.Module:
        model = self.reference()
        if model is None:
            raise ReferenceError("the model has been freed: keep the model, and not only its `forward`")
        return model

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        return self.__func__(self.__self__, *args, **kwargs)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.__func__, self.__self__)


def make_replica(model: nn.Module) -> nn.Module:
    """A copy of the model for DataParallel, with `forward` bound to the copy.

    DataParallel copies attributes as they are, which would leave each replica running the original's `forward`.
    """
    replica = getattr(type(model), MAKE_REPLICA)(model)
    if hasattr(model.forward, "__func__"):
        replica.forward = WeakMethod(model.forward.__func__, replica)
    return replica


def wrapped(original: Method, method: Method) -> Method:
    """A function to put on a class in place of `original`. It calls `method(original, ...)`."""

    @functools.wraps(original)
    def wrapper(*args: object, **kwargs: object) -> object:
        return method(original, *args, **kwargs)

    return wrapper
