"""`crossent_triton.core.plain.matrix` has the same functions in PyTorch."""

import torch
from torch import Tensor

from ..arguments import Corrections, Fp8
from ..maths.numerics import INTERPRETED
from ..tiling import ceil_div, ceil_power_of_2
from ..triton_internals import launch
from .kernels import cast_kernel, correct_kernel, extremes_kernel, scale_kernel

# A program's elements, and the side of the square that it casts to fp8.
GPU_BLOCK, GPU_SIDE = 2048, 128
# The interpreter pays by the operation, not by the element.
BLOCK, SIDE = (2**18, 512) if INTERPRETED.value else (GPU_BLOCK, GPU_SIDE)


def blocks_of(rows: int, columns: int) -> tuple[int, int, int]:
    """How many there are, and their height and width."""
    width = min(ceil_power_of_2(columns), BLOCK // (1 if INTERPRETED.value else 4))
    height = min(BLOCK // width, ceil_power_of_2(rows)) if INTERPRETED.value else BLOCK // width
    return ceil_div(rows, height) * ceil_div(columns, width), height, width


def scale_rows(out: Tensor, values: Tensor, scale: Tensor | None, order: Tensor | None = None) -> None:
    """`out[order] = values * scale`, rounded once, of contiguous matrices. `scale` is 0-d or has one number a row."""
    count, *block = blocks_of(*values.shape)
    if count:
        launch(
            scale_kernel,
            out.device,
            count,
            out,
            values,
            scale,
            0 if scale is None else scale.dim(),
            order,
            *values.shape,
            *block,
        )


def extremes(matrix: Tensor) -> Tensor:
    found, (rows, columns) = matrix.new_empty((len(matrix), 2), dtype=torch.int64), matrix.shape
    _, height, width = blocks_of(rows, columns) if INTERPRETED.value else (rows, 1, 4096)
    launch(
        extremes_kernel,
        matrix.device,
        ceil_div(rows, height),
        found,
        matrix,
        matrix.stride(0),
        rows,
        columns,
        height,
        width,
        warps=8,
    )
    return found


def cast(
    matrix: Tensor,
    dtype: torch.dtype,
    row_scale: Tensor | None = None,
    transposed_scale: Tensor | None = None,
    centre: Tensor | None = None,
    column_scale: Tensor | None = None,
) -> Fp8:
    """Either a gradient, in each layout for which a scale is given, or an operand: centred, scaled and transposed."""
    rows, columns = matrix.shape
    padded = ceil_div(rows, 16) * 16, ceil_div(columns, 16) * 16
    down, across = (ceil_div(size, SIDE) for size in padded)

    def new(wanted: bool, shape: tuple[int, int], dtype: torch.dtype) -> Tensor | None:
        return matrix.new_empty(shape, dtype=dtype) if wanted else None

    found = Fp8(
        new(row_scale is not None, padded, dtype),
        new(transposed_scale is not None or centre is not None, padded[::-1], dtype),
        new(row_scale is not None, (across, rows), torch.float32),
        new(transposed_scale is not None, (down, columns), torch.float32),
    )
    launch(
        cast_kernel,
        matrix.device,
        down * across,
        *found,
        matrix,
        matrix.stride(0),
        row_scale,
        transposed_scale,
        centre,
        column_scale,
        rows,
        columns,
        *padded,
        SIDE,
        warps=8,
    )
    sums = (None if each is None else each.sum(0) for each in (found.row_sums, found.column_sums))
    return Fp8(found.as_is, found.transposed, *sums)


def correct(out: Tensor, product: Tensor, c: Corrections, adds: bool) -> None:
    starts = torch.searchsorted(c.rows.contiguous(), torch.arange(len(out) + 1, device=out.device))
    count, *block = blocks_of(*out.shape)
    launch(
        correct_kernel,
        out.device,
        count,
        out,
        product,
        product.stride(0),
        c.row_unit,
        c.row_unit.dim(),
        c.column_unit,
        c.sums,
        c.centre,
        starts,
        c.sources,
        c.coefficients,
        c.operand,
        c.operand.stride(0),
        *out.shape,
        adds,
        *block,
    )
