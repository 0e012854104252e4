"""Computing a loss inside a head's own `__call__`, where FSDP has gathered its parameters."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .dtensor import is_dtensor, placements


@contextlib.contextmanager
def replaced(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    own = module.__dict__.get(name)
    module.__dict__[name] = value
    try:
        yield
    finally:
        if own is None:
            module.__dict__.pop(name)
        else:
            module.__dict__[name] = own


def has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def is_plain_linear(head: Any) -> bool:
    """Whether the head's output is `F.linear` of its input, weight and bias, and nothing else depends on it."""
    if type(head).forward is not nn.Linear.forward or "forward" in head.__dict__:
        return False
    # The hooks of torch.distributed move tensors between ranks, and leave the maths alone.
    origins = [getattr(getattr(hook, "func", hook), "__module__", "") for hook in head._forward_hooks.values()]
    if (
        head._backward_hooks
        or head._backward_pre_hooks
        or not all(each.startswith("torch.distributed.") for each in origins)
    ):
        return False
    # Quantisers swap in tensor subclasses.
    return (
        type(head.weight).__name__ in ("Parameter", "Tensor", "DTensor", "FakeTensor")
        and head.weight.is_floating_point()
    )


def plain(value: Any) -> Any:
    """Results without DTensors, as a tensor-parallel layer's are."""
    if isinstance(value, tuple):
        fields = [plain(each) for each in value]
        return type(value)(*fields) if hasattr(value, "_fields") else tuple(fields)
    return value.full_tensor() if is_dtensor(value) else value


def inside_call(head: Any, hidden: Tensor, score: Callable[[Tensor], Any]) -> Any:
    """`score(hidden)`, which returns a loss or `(loss, stats)`, run where the head's `forward` would be."""
    if not has_hooks(head):
        return score(hidden)
    found: list[Any] = []

    def forward(hidden: Tensor) -> Tensor:
        result = plain(score(hidden))
        loss, *stats = result if isinstance(result, tuple) else (result,)
        # The head's hooks expect logits, and FSDP gathers the parameters for backward when their gradient
        # arrives. So they get logits of no tokens, which the loss's gradient has to wait for.
        loss = loss.clone()
        found.extend((loss, *stats))
        logits = loss.sum().expand(0, 1)
        if not is_dtensor(head.weight):
            return logits
        mesh = head.weight.device_mesh
        return torch.distributed.tensor.DTensor.from_local(logits, mesh, placements([1] * mesh.ndim))

    with replaced(head, "forward", forward):
        logits = head(hidden)
    loss = found[0] + (logits.to_local() if is_dtensor(logits) else logits).sum()
    return (loss, found[1]) if len(found) > 1 else loss
