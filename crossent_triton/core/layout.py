"""Tensors of any shape as rows that the kernels can read without a copy, and gradients to match."""

import math

import torch
from torch import Tensor

from ..kernels.tiling import NARROW_CLASSES


def token_count(rows: Tensor) -> int:
    """How many rows a [..., width] tensor has. `Size.numel` would tie a compiled graph to one count."""
    shape = rows.shape
    return shape[0] if len(shape) == 2 else math.prod(shape[:-1])


def sliced(tensor: Tensor, rows: slice) -> Tensor:
    """`tensor[rows]`, without making a view if that is every row. Views are much of a small call's host time."""
    return tensor if rows.start == 0 and rows.stop == tensor.shape[0] else tensor[rows]


def spans(stop: int, step: int, start: int = 0) -> list[slice]:
    """Slices of at most `step` that cover the range from `start` to `stop`."""
    return [slice(at, min(at + step, stop)) for at in range(start, stop, step)]


def as_rows(tensor: Tensor) -> Tensor:
    """[..., width] as [tokens, width] or [outer, inner, width]. It is a view if two strides can locate each row.

    The second form is for slices such as `logits[:, :-1]`, which could not be flattened without a copy.
    """
    if tensor.dim() <= 2:
        return tensor if tensor.dim() == 2 else tensor[None]
    if tensor.is_contiguous():
        return tensor.flatten(0, -2)
    # If the last two dimensions of tokens can be joined, the gap between rows is further out.
    if tensor.dim() > 3 and tensor.stride(-3) == tensor.shape[-2] * tensor.stride(-2):
        return tensor.flatten(1, -2)
    return tensor.flatten(0, -3)


def with_adjacent_classes(rows: Tensor) -> Tensor:
    """Copy wide rows whose classes are not adjacent: reading those would waste most of every memory access."""
    return rows if rows.stride(-1) == 1 or rows.shape[-1] <= NARROW_CLASSES else rows.contiguous()


def gradient_like(rows: Tensor, same_offset: bool = False) -> Tensor:
    """An empty buffer for the gradient of `rows`, laid out so that a kernel can move both in 16-byte vectors.

    For that, each wide row is padded to meet 16-byte boundaries at the same columns as its row in `rows`.
    `same_offset` also matches a first element that is off a boundary. It must be false under the compiler, which
    requires an output to start where its storage does.
    """
    vector = 16 // rows.itemsize  # in elements, as are the offset and the strides
    offset = rows.data_ptr() // rows.itemsize % vector if same_offset else 0
    if rows.shape[-1] <= NARROW_CLASSES or (offset == 0 and rows.is_contiguous()):
        return torch.empty_like(rows)
    strides, extent = [1], rows.shape[-1]
    for dim in reversed(range(rows.dim() - 1)):
        stride = extent + (rows.stride(dim) - extent) % vector
        strides.insert(0, stride)
        extent = stride * rows.shape[dim]
    if offset == 0:
        return rows.new_empty_strided(rows.shape, strides)
    return rows.new_empty(offset + extent).as_strided(rows.shape, strides, offset)


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two elements may share an address, as after `expand` or `unfold`."""
    reach = 1  # how many elements of memory the dimensions so far span
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False
