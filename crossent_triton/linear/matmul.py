"""The few operations whose way of reaching an fp32 result differs between CUDA and other devices.

Elsewhere PyTorch would first copy whole operands to fp32, so they are widened in small blocks.
"""

import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

from .planner import WIDENING_BLOCK


def spans(size: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(at, min(at + step, size)) for at in range(start, size, step))


def blocks(rows: int, columns: int, side: int) -> Iterator[tuple[slice, slice]]:
    return itertools.product(spans(rows, side), spans(columns, side))


class Arithmetic:
    """`side` bounds the temporaries, at four fp32 blocks of that side."""

    def __init__(self, side: int) -> None:
        self.side = min(side, WIDENING_BLOCK)

    def matmul(self, out: Tensor, a: Tensor, b: Tensor, plus: Tensor | None = None) -> None:
        """`out = a @ b + plus`, summed in fp32 and rounded once. `plus` is a row of `out`'s dtype, or `out`.

        Passing `out` also keeps autocast from changing any dtype.
        """
        widens = out.dtype != a.dtype
        # ROCm shows as CUDA, but refuses `out_dtype`. Half-precision matmuls are slow on most CPUs.
        if (widens and not (a.is_cuda and torch.version.hip is None)) or (a.is_cpu and a.itemsize == 2):
            for i, j in blocks(out.shape[0], out.shape[1], self.side):
                total = torch.zeros_like(out[i, j], dtype=torch.float32, memory_format=torch.contiguous_format)
                for k in spans(a.shape[1], self.side):
                    torch.addmm(total, a[i, k].float(), b[k, j].float(), out=total)
                out[i, j] = total if plus is None else total.add_(plus.expand_as(out)[i, j])
        elif plus is None:
            torch.mm(a, b, out.dtype, out=out) if widens else torch.mm(a, b, out=out)
        elif widens:
            # With `out_dtype`, cuBLASLt adds a row wrongly in some releases. Accumulating is right in all.
            torch.addmm(out if plus is out else out.copy_(plus), a, b, out.dtype, out=out)
        else:
            torch.addmm(plus, a, b, out=out)

    def add_column_sums(self, total: Tensor, matrix: Tensor) -> None:
        if matrix.is_cuda:
            for i in spans(len(matrix), 512):  # over more rows, PyTorch takes scratch memory to split the sum
                total += matrix[i].sum(0, dtype=total.dtype)
        else:
            for i, j in blocks(matrix.shape[0], matrix.shape[1], self.side):
                total[j] += matrix[i, j].sum(0, dtype=total.dtype)

    def store_scaled(self, out: Tensor, values: Tensor, scale: Tensor | None) -> None:
        """`out = values * scale`, rounded once. `scale` is one number, or a column."""
        if scale is None:
            out.copy_(values)
        elif out.is_cuda or out.dtype == values.dtype:
            torch.mul(values, scale, out=out)
        else:
            for i, j in blocks(out.shape[0], out.shape[1], self.side):
                out[i, j] = values[i, j] * scale.expand(out.shape[0], 1)[i]
