"""A small result that is computed when it is first read. Taking a view of it, as `squeeze` does, is no reading."""

import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core.torch_internals import never_traced, without_memory, without_subclass_functions
from ..core.tree import map_leaves
from .shell import QUESTIONS, Args, Kwargs, Shell, layout_of, on_values

NOT_READINGS = QUESTIONS | {"squeeze", "unsqueeze", "view", "reshape", "flatten", "__getitem__"}
VIEWS = {getattr(torch.ops.aten, name) for name in ("squeeze", "unsqueeze", "view", "select", "slice", "alias")}


class PendingResult(Shell):
    compute: Callable[[], Tensor] | None  # until it has been read
    result: Tensor
    lock: threading.Lock

    def computed(self, purpose: str) -> Tensor:
        with self.lock:
            if self.compute is not None:
                self.replace_values(self.compute())
        return self.result

    def replace_values(self, values: Tensor) -> None:
        self.result, self.compute = values, None

    @classmethod
    @never_traced
    def __torch_function__(cls, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        """Compute it here, where a mode such as `FlopCounterMode` sees the call, and not only inside an operator."""
        if getattr(function, "__name__", "") not in NOT_READINGS:
            map_leaves(PendingResult, lambda each: each.computed(""), args)
        with without_subclass_functions():
            return function(*args, **(kwargs or {}))

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, operator: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        kwargs, base = kwargs or {}, args[0]
        with without_subclass_functions():
            is_pending = isinstance(base, PendingResult) and base.compute is not None
            if not (is_pending and operator.overloadpacket in VIEWS) or torch.is_inference_mode_enabled():
                return on_values(operator, args, kwargs)

            def view() -> Tensor:
                with torch.no_grad():
                    return operator(base.computed(""), *args[1:], **kwargs)

            return pending(view, operator(layout_of(base), *args[1:], **kwargs), base.dtype, base.device)


def pending(compute: Callable[[], Tensor], layout: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    result = without_memory(PendingResult, layout, dtype, device)
    result.compute, result.lock = compute, threading.Lock()
    return result
