"""Saving tensors for backward so that a kernel can trust what comes back.

Autograd's version checks are off under saved-tensor hooks, a hook may round what it stores or lay it out anew, and
assigning to `.data` is never checked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .torch_internals import are_plain, has_saved_tensor_hooks, version_of

CHANGED = "a tensor that the loss needs for its gradient has been modified by an inplace operation"
REPLACED = "a tensor that the loss needs for its gradient has been freed, or given other data, before backward"


class Anchor(torch.autograd.Function):
    """Zeros without memory that stand in the graph where a tensor does, for a second derivative."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Guard(NamedTuple):
    """What is kept of a tensor while a hook has its bytes."""

    witness: Tensor  # shares its version counter, but not its memory
    version: int
    strides: tuple[int, ...]
    anchor: Tensor | None


def guard_of(tensor: Tensor) -> Guard:
    if isinstance(tensor, torch.nn.Parameter):  # lives on anyway, and ZeRO and FSDP put its data back in time
        return Guard(tensor, version_of(tensor), (), None)
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    with torch.enable_grad():
        anchor = Anchor.apply(tensor) if tensor.requires_grad else None
    return Guard(witness, version_of(witness), tensor.stride(), anchor)


def as_ordinary(tensor: Tensor) -> Tensor:
    """The memory of an inference tensor, as a tensor that is not one. A subclass has no memory of its own to share."""
    if not are_plain((tensor,)):
        return tensor.clone()
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def savable(tensors: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Autograd refuses to save what was made under `inference_mode`, as a teacher's logits often are."""
    if torch.compiler.is_compiling():
        return tensors
    return [as_ordinary(each) if each is not None and each.is_inference() else each for each in tensors]


def save(ctx: Any, tensors: Sequence[Tensor | None]) -> None:
    """Under hooks they are saved as bytes, which survive even a round trip through half precision."""
    tensors = savable(tensors)
    ctx.places = [None if each is None else (each.data_ptr(), each.shape, each.dtype) for each in tensors]
    ctx.guards = None
    if has_saved_tensor_hooks():
        ctx.guards = [None if each is None else guard_of(each) for each in tensors]
        tensors = [
            None if each is None or guard.witness is each else each.detach()[..., None].view(torch.uint8)
            for each, guard in zip(tensors, ctx.guards, strict=True)
        ]
    ctx.save_for_backward(*tensors)


def from_bytes(stored: Tensor | None, guard: Guard, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if version_of(guard.witness) != guard.version:
        raise RuntimeError(CHANGED)
    if stored is None:
        return guard.witness
    if stored.shape != (*shape, dtype.itemsize):
        raise RuntimeError(f"a saved-tensor hook returned shape {list(stored.shape)} for {[*shape, dtype.itemsize]}")
    strides = (*(stride * dtype.itemsize for stride in guard.strides), 1)
    if stored.dtype != torch.uint8 or stored.stride() != strides or stored.storage_offset() % dtype.itemsize:
        stored = stored.new_empty(stored.shape, dtype=torch.uint8).copy_(stored)
    tensor = stored.view(dtype)[..., 0]
    return tensor + guard.anchor if guard.anchor is not None and torch.is_grad_enabled() else tensor


def has_memory(tensor: Tensor) -> bool:
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(tensor.numel() == 0 or last * tensor.itemsize < tensor.untyped_storage().nbytes())


def restore(ctx: Any, may_move: bool = False) -> Sequence[Any]:
    """`may_move` is for operands that a sharding wrapper frees after forward, and gathers again elsewhere."""
    tensors = ctx.saved_tensors
    if ctx.guards is not None:
        tensors = [
            None if guard is None else from_bytes(stored, guard, place[1], place[2])
            for stored, guard, place in zip(tensors, ctx.guards, ctx.places, strict=True)
        ]
    places = [None if each is None else (each.data_ptr(), each.shape, each.dtype) for each in tensors]
    if places != ctx.places:
        for tensor, now, before in zip(tensors, places, ctx.places, strict=True):
            movable = may_move or ctx.guards is not None
            if now != before and not (movable and now[1:] == before[1:] and has_memory(tensor)):  # type: ignore[index]
                raise RuntimeError(REPLACED)
    return tensors
