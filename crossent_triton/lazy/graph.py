"""Lazy logits in autograd's graph.

They have a `grad_fn`, so that any use of their values is differentiated as usual. A fused use goes around it, straight
to the head. Wrappers such as FSDP wait for the gradient of a module's output, and so must not be gone around: for them
the fused use is *anchored*. It then sends an empty gradient through the logits, which costs nothing.
"""

import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node, saved_tensors_hooks

from ..core.call import required
from ..linear.functional import Head
from ..parallel.dtensor import is_dtensor, placements
from ..parallel.head_call import origin
from .source import in_dtype

# The backward nodes with which DDP, FSDP and ZeRO-3 wrap a tensor only to learn when its gradient arrives.
SIGNALS = (
    "_DDPSinkBackward",
    "RegisterPostBackwardFunctionBackward",
    "PreBackwardFunctionForModuleBackward",
    "PostBackwardFunctionModuleBackward",
)
# And the packages whose hooks on a tensor do so. The last serves `FlopCounterMode`.
WAITING_PACKAGES = ("deepspeed.", "torch.distributed.fsdp", "torch.utils.module_tracker")


def owner_of(hook: Any) -> str:
    """The Python module that a tensor's hook comes from, looking through `register_multi_grad_hook`."""
    if origin(hook) == "torch.autograd.graph":
        hook = inspect.getclosurevars(hook).nonlocals.get("fn")
    return origin(hook)


def placed_like(gradient: Tensor, tensor: Tensor) -> Tensor:
    """A gradient that every rank has whole, split as its tensor is."""
    if not is_dtensor(tensor):
        return gradient
    mesh = tensor.device_mesh
    whole = torch.distributed.tensor.DTensor.from_local(gradient, mesh, placements([None] * mesh.ndim))
    return whole.redistribute(placements=tensor.placements)


class HeadOutput(torch.autograd.Function):
    """The node of what `make()` returns for the tensors of a `Head`. Its backward is that of `F.linear`."""

    @staticmethod
    def forward(ctx: Any, make: Callable[[], Tensor], *tensors: Tensor | None) -> Tensor:
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, dlogits: Tensor | None) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        if dlogits is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = Head(*ctx.saved_tensors)
        head, rows = in_dtype(saved, dlogits.dtype), dlogits.reshape(-1, dlogits.shape[-1])

        def by_class(hidden: Tensor) -> Tensor:
            return rows.t() @ hidden.reshape(len(rows), hidden.shape[-1])

        formulas = (
            lambda: dlogits @ head.weight,
            lambda: by_class(head.hidden),
            lambda: rows.sum(0),
            lambda: dlogits @ required(head.adapter_weight),
            lambda: by_class(required(head.adapter_hidden)),
        )
        each = zip(formulas, saved, ctx.needs_input_grad[1:], strict=True)
        return None, *[placed_like(formula(), required(tensor)) if needs else None for formula, tensor, needs in each]


class Anchor(torch.autograd.Function):
    """Returns `tensors`. Backward also passes through `output`, and through all that is between it and them."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, hooks: Sequence[Callable[[Tensor], Tensor]], *tensors: Tensor) -> Any:
        # An output with entries gets no gradient. An empty one can have a real one, which DTensor's nodes insist on.
        ctx.hooks, ctx.doutput = (
            hooks,
            None if output.numel() else torch.empty(output.shape, dtype=output.dtype, device=output.device),
        )
        ctx.set_materialize_grads(False)
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        for hook in ctx.hooks:
            gradients = tuple([None if each is None else hook(each) for each in gradients])
        return ctx.doutput, None, *gradients


def anchored(tensors: Sequence[Any], output: Tensor, hooks: Sequence[Callable[[Tensor], Tensor]] = ()) -> list[Any]:
    """The `tensors`, which `output` was computed from. Each of the `hooks` multiplies a gradient by a number."""
    trained = [each for each in tensors if each is not None and each.requires_grad]
    if not (trained and output.requires_grad and torch.is_grad_enabled()):
        return list(tensors)
    aliases = iter(Anchor.apply(output, tuple(hooks), *trained))
    return [next(aliases) if each is not None and each.requires_grad else each for each in tensors]


class EmptyOutput(torch.autograd.Function):
    """A `[0, 1]` tensor, like the logits of no tokens, that depends on `tensors` and gives them no gradient."""

    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty((0, 1), dtype=tensors[0].dtype, device=tensors[0].device)

    @staticmethod
    def backward(ctx: Any, *unused: object) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


def only_signals_between(node: Any, earlier: Node) -> bool:
    """Whether `node` leads to `earlier` through `SIGNALS` alone. Those are then told to let an empty gradient pass."""
    if node is earlier:
        return True
    if type(node).__name__ not in SIGNALS:
        return False
    node.set_materialize_grads(False)  # or it would be given zeros as large as the logits
    return any(only_signals_between(each, earlier) for each, _ in node.next_functions)


def saving_as_usual(overrides_hooks: bool) -> contextlib.AbstractContextManager[object]:
    """Within the block, if it `overrides_hooks`, tensors are saved for backward as they are."""
    return saved_tensors_hooks(Tensor.detach, Tensor.detach) if overrides_hooks else contextlib.nullcontext()
