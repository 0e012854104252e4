"""Handing a call to lazy logits, which may fuse it. `lazy/` imports this package, so they are known by a base."""

from collections.abc import Callable
from typing import Any

from torch.overrides import handle_torch_function, has_torch_function_unary

from ..core.torch_internals import never_traced


class Lazy:
    """A base class of `LazyLogits`."""


@never_traced
def takes_calls(logits: object) -> bool:
    """False while the logits themselves run a call that they could not fuse."""
    return has_torch_function_unary(logits)


def is_lazy(logits: object) -> bool:
    return isinstance(logits, Lazy) and takes_calls(logits)


@never_traced
def call_on_lazy(function: Callable[..., Any], logits: object, *args: object, **kwargs: object) -> Any:
    return handle_torch_function(function, (logits,), logits, *args, **kwargs)
