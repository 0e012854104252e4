"""Tensors of any shape as rows that the kernel can read where they lie, and gradients to match."""

import math

import torch
from torch import Tensor

from ..kernels.tiling import NARROW_CLASSES


def token_count(rows: Tensor) -> int:
    """Of [..., width]. Not `Size.numel`, which would tie a compiled graph to one count."""
    shape = rows.shape
    return shape[0] if len(shape) == 2 else math.prod(shape[:-1])


def sliced(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`. Most steps are one tile, and skipping the views of all rows saves much of their host time."""
    return tensor if rows.start == 0 and rows.stop == tensor.shape[0] else tensor[rows]


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    """Slices of at most `step` that cover the range from `start` to `stop`."""
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def as_rows(tensor: Tensor) -> Tensor:
    """[..., width] as [tokens, width] or [outer, inner, width]. A view, unless two strides cannot describe it."""
    if tensor.dim() <= 2:
        return tensor if tensor.dim() == 2 else tensor[None]
    if tensor.is_contiguous():
        return tensor.flatten(0, -2)
    if tensor.dim() > 3 and tensor.stride(-3) == tensor.shape[-2] * tensor.stride(-2):
        return tensor.flatten(1, -2)
    return tensor.flatten(0, -3)


def with_adjacent_classes(rows: Tensor) -> Tensor:
    """Narrow rows may have any class stride. A wide one would waste most of every memory access."""
    return rows if rows.stride(-1) == 1 or rows.shape[-1] <= NARROW_CLASSES else rows.contiguous()


def gradient_like(rows: Tensor, same_offset: bool = False) -> Tensor:
    """A buffer whose wide rows meet 16-byte boundaries at the columns where those of `rows` do.

    `same_offset` extends that to a start that is off a boundary. The compiler requires its absence.
    """
    vector = 16 // rows.itemsize
    offset = rows.data_ptr() // rows.itemsize % vector if same_offset else 0
    if rows.shape[-1] <= NARROW_CLASSES or (offset == 0 and rows.is_contiguous()):
        return torch.empty_like(rows)
    strides, extent = [1], rows.shape[-1]
    for dim in reversed(range(rows.dim() - 1)):
        strides.insert(0, extent + (rows.stride(dim) - extent) % vector)
        extent = strides[0] * rows.shape[dim]
    if offset == 0:
        return rows.new_empty_strided(rows.shape, strides)
    return rows.new_empty(offset + extent).as_strided(rows.shape, strides, offset)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share an address, as after `expand` or `unfold`."""
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
