"""The host's side of the matrix kernels. `core.plain.matrix` has the same functions in PyTorch."""

import torch
from torch import Tensor

from ..arguments import Corrections, Fp8
from ..maths.numerics import INTERPRETED
from ..tiling import ceil_div, ceil_power_of_2
from ..triton_internals import launch
from .kernels import cast_kernel, correct_kernel, extremes_kernel, scale_kernel

# How many elements a program takes, and the side of the square that one casts to fp8.
GPU_BLOCK, GPU_SIDE = 2048, 128
# The interpreter's time goes by operations, not elements, so it takes larger blocks.
BLOCK, SIDE = (2**18, 512) if INTERPRETED.value else (GPU_BLOCK, GPU_SIDE)


def blocks_of(rows: int, columns: int) -> tuple[int, int, int]:
    """Cut a matrix into one block for each program. Returns how many blocks there are, and their height and width."""
    width = min(ceil_power_of_2(columns), BLOCK // (1 if INTERPRETED.value else 4))
    height = min(BLOCK // width, ceil_power_of_2(rows)) if INTERPRETED.value else BLOCK // width
    return ceil_div(rows, height) * ceil_div(columns, width), height, width


def scale_rows(out: Tensor, values: Tensor, scale: Tensor | None, order: Tensor | None = None) -> None:
    """`out[order] = values * scale`, rounded once, for contiguous matrices. `scale` is 0-d or has one number a row."""
    rows, columns = values.shape
    programs, height, width = blocks_of(rows, columns)
    scale_stride = 0 if scale is None else scale.dim()
    if programs:
        tensors = out, values, scale, scale_stride, order
        launch(scale_kernel, out.device, programs, *tensors, rows, columns, height, width)


def extremes(matrix: Tensor) -> Tensor:
    """The column of each row's highest entry and that of its lowest, as `[rows, 2]`."""
    rows, columns = matrix.shape
    found = matrix.new_empty((rows, 2), dtype=torch.int64)
    _, height, width = blocks_of(rows, columns) if INTERPRETED.value else (rows, 1, 4096)
    tensors = found, matrix, matrix.stride(0)
    launch(extremes_kernel, matrix.device, ceil_div(rows, height), *tensors, rows, columns, height, width, warps=8)
    return found


def cast(
    matrix: Tensor,
    dtype: torch.dtype,
    row_scale: Tensor | None = None,
    transposed_scale: Tensor | None = None,
    centre: Tensor | None = None,
    column_scale: Tensor | None = None,
) -> Fp8:
    """Cast `matrix` to the fp8 `dtype`, for one side of a backward matmul. There are two uses:

    - For the logits' gradient, give `row_scale`, `transposed_scale` or both, each with one number a row. The first
      gives the scaled matrix and its row sums, and the second its transpose and its column sums.
    - For the other operand, give `centre` and `column_scale`, to get the transpose of `(matrix - centre) *
      column_scale`.
    """
    rows, columns = matrix.shape
    padded = ceil_div(rows, 16) * 16, ceil_div(columns, 16) * 16
    down, across = (ceil_div(size, SIDE) for size in padded)

    def new(wanted: bool, shape: tuple[int, int], dtype: torch.dtype) -> Tensor | None:
        return matrix.new_empty(shape, dtype=dtype) if wanted else None

    found = Fp8(
        as_is=new(row_scale is not None, padded, dtype),
        transposed=new(transposed_scale is not None or centre is not None, padded[::-1], dtype),
        row_sums=new(row_scale is not None, (across, rows), torch.float32),
        column_sums=new(transposed_scale is not None, (down, columns), torch.float32),
    )
    inputs = matrix, matrix.stride(0), row_scale, transposed_scale, centre, column_scale
    launch(cast_kernel, matrix.device, down * across, *found, *inputs, rows, columns, *padded, SIDE, warps=8)
    sums = (None if each is None else each.sum(0) for each in (found.row_sums, found.column_sums))
    return Fp8(found.as_is, found.transposed, *sums)


def correct(out: Tensor, product: Tensor, c: Corrections, adds: bool) -> None:
    """Apply the corrections `c` to the `product` of an fp8 matmul. The result replaces `out`, or if `adds` is added."""
    rows, columns = out.shape
    programs, height, width = blocks_of(rows, columns)
    starts = torch.searchsorted(c.rows.contiguous(), torch.arange(rows + 1, device=out.device))
    scaled_product = product, product.stride(0), c.row_unit, c.row_unit.dim(), c.column_unit, c.sums, c.centre
    exact_terms = starts, c.sources, c.coefficients, c.operand, c.operand.stride(0)
    launch(correct_kernel, out.device, programs, out, *scaled_product, *exact_terms, rows, columns, adds, height, width)
