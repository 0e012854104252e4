"""Saving tensors for backward so that a kernel can trust what comes back.

`save` and `restore` take the place of `ctx.save_for_backward` and `ctx.saved_tensors`, which leave three gaps:

- Under saved-tensor hooks (checkpointing, offloading), autograd does not check for in-place changes.
- A hook may round what it stores, or return it with other strides.
- Assigning to `.data` is never checked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .call import Tensors
from .torch_internals import are_plain, has_saved_tensor_hooks, version_of

CHANGED = "a tensor that the loss needs for its gradient has been modified by an inplace operation"
REPLACED = "a tensor that the loss needs for its gradient has been freed, or given other data, before backward"

# A tensor's address, shape and dtype. It is a plain tuple because a named one takes too long to make for every call.
Fingerprint = tuple[int, torch.Size, torch.dtype]


class Anchor(torch.autograd.Function):
    """Zeros that take no memory, and pass their gradient on to a tensor.

    What comes back from a hook as bytes has no history. Adding these zeros restores it, for a second derivative.
    """

    @staticmethod
    def forward(ctx: object, tensor: Tensor) -> Tensor:
        return tensor.new_zeros(()).expand(tensor.shape)

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return gradient


class Guard(NamedTuple):
    """What is kept of a tensor while a hook has its bytes."""

    witness: Tensor  # shares its version counter, but not its memory
    version: int
    strides: tuple[int, ...]
    anchor: Tensor | None  # an `Anchor` of it, if it requires a gradient


def guard_of(tensor: Tensor) -> Guard:
    """A parameter is its own witness, and is not given to the hook. Any other tensor's memory is free to go."""
    if isinstance(tensor, torch.nn.Parameter):  # it lives on anyway, and ZeRO and FSDP put its data back in time
        return Guard(witness=tensor, version=version_of(tensor), strides=(), anchor=None)
    witness = tensor.detach()
    witness.data = tensor.new_empty(0)
    with torch.enable_grad():
        anchor = Anchor.apply(tensor) if tensor.requires_grad else None
    return Guard(witness=witness, version=version_of(witness), strides=tensor.stride(), anchor=anchor)


def as_ordinary(tensor: Tensor) -> Tensor:
    """An ordinary tensor that shares the memory of an inference tensor."""
    if not are_plain((tensor,)):  # a wrapper subclass has no memory of its own to share
        return tensor.clone()
    return tensor.new_empty(0).set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def savable[Item: Tensor | None](tensors: Sequence[Item]) -> Sequence[Item | Tensor]:
    """The same values, in tensors that autograd will save.

    It refuses those that were made under `inference_mode`, as a teacher's logits often are.
    """
    if torch.compiler.is_compiling():
        return tensors
    return [as_ordinary(each) if each is not None and each.is_inference() else each for each in tensors]


def fingerprints_of(tensors: Tensors) -> list[Fingerprint | None]:
    return [None if each is None else (each.data_ptr(), each.shape, each.dtype) for each in tensors]


def save(ctx: Any, tensors: Tensors) -> None:
    """Save `tensors` on an autograd function's `ctx`, with what `restore` needs to check them."""
    tensors = savable(tensors)
    ctx.fingerprints = fingerprints_of(tensors)
    ctx.guards = None
    if has_saved_tensor_hooks():
        ctx.guards = [None if each is None else guard_of(each) for each in tensors]
        tensors = [as_bytes(each) for each in tensors]
    ctx.save_for_backward(*tensors)


def as_bytes(tensor: Tensor | None) -> Tensor | None:
    """What a hook is given of a tensor: its [..., itemsize] bytes, which survive even a trip through half precision."""
    if tensor is None or isinstance(tensor, torch.nn.Parameter):
        return None
    return tensor.detach()[..., None].view(torch.uint8)


def from_bytes(stored: Tensor | None, guard: Guard, fingerprint: Fingerprint) -> Tensor:
    """The tensor that was saved, from what the hook has returned for it. An error if it has been changed since."""
    if version_of(guard.witness) != guard.version:
        raise RuntimeError(CHANGED)
    if stored is None:  # a parameter
        return guard.witness
    _, shape, dtype = fingerprint
    if stored.shape != (*shape, dtype.itemsize):
        raise RuntimeError(f"a saved-tensor hook returned shape {list(stored.shape)} for {[*shape, dtype.itemsize]}")
    byte_strides = (*(stride * dtype.itemsize for stride in guard.strides), 1)
    # Bytes that the hook has converted or laid out anew may not be viewable as `dtype`. A contiguous copy is.
    if stored.dtype != torch.uint8 or stored.stride() != byte_strides or stored.storage_offset() % dtype.itemsize:
        stored = stored.new_empty(stored.shape, dtype=torch.uint8).copy_(stored)
    tensor = stored.view(dtype)[..., 0]
    return tensor + guard.anchor if guard.anchor is not None and torch.is_grad_enabled() else tensor


def has_memory(tensor: Tensor) -> bool:
    """Whether a tensor's storage reaches its last element. FSDP frees a tensor by resizing its storage to nothing."""
    last = tensor.storage_offset() + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    return bool(tensor.numel() == 0 or last * tensor.itemsize < tensor.untyped_storage().nbytes())


def has_only_moved(tensor: Tensor, before: Fingerprint) -> bool:
    """Whether a tensor still has its shape, its dtype and its memory, wherever that now is."""
    _, shape, dtype = before
    return tensor.shape == shape and tensor.dtype == dtype and has_memory(tensor)


def restore(ctx: Any, may_move: bool = False) -> Tensors:
    """The tensors that `save` was given. An error if one has been changed, freed or given other data since.

    `may_move` allows a new address, for operands that a sharding wrapper frees after forward and gathers again.
    Under hooks, that is always allowed.
    """
    tensors = ctx.saved_tensors
    if ctx.guards is not None:
        tensors = [
            None if guard is None else from_bytes(stored, guard, fingerprint)
            for stored, guard, fingerprint in zip(tensors, ctx.guards, ctx.fingerprints, strict=True)
        ]
    fingerprints = fingerprints_of(tensors)
    if fingerprints != ctx.fingerprints:
        allows_new_address = may_move or ctx.guards is not None
        for tensor, now, before in zip(tensors, fingerprints, ctx.fingerprints, strict=True):
            if now != before and not (allows_new_address and has_only_moved(tensor, before)):
                raise RuntimeError(REPLACED)
    return tensors
