"""The host's side of the matrix kernels. `core.plain.matrix` has the same functions in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..arguments import Corrections, Fp8
from ..maths.numerics import INTERPRETED
from ..tiling import ceil_div, ceil_power_of_2
from ..triton_internals import launch
from .kernels import cast_kernel, correct_kernel, extremes_kernel, scale_kernel
from .sampling import gather_kernel, moments_kernel
from .selecting import group_maxima_kernel, highest_kernel

# How many elements a program takes, and the side of the square that one casts to fp8.
GPU_BLOCK, GPU_SIDE = 2048, 128
# The interpreter's time goes by operations, not elements, so it takes larger blocks.
BLOCK, SIDE = (2**18, 512) if INTERPRETED.value else (GPU_BLOCK, GPU_SIDE)
# A program of `moments` makes so many rows of its products, from so many terms at a step and at most so many in all.
MOMENTS_KEPT, MOMENTS_DEPTH, MOMENTS_TERMS = (512, 512, 2048) if INTERPRETED.value else (128, 64, 8192)
MOMENTS_WARPS, MOMENTS_STAGES = 8, 3
# The block of a gather's output that one program writes, if it gathers rows and if it gathers columns.
ROWS_BLOCK, COLUMNS_BLOCK = ((512, 512), (512, 512)) if INTERPRETED.value else ((8, 512), (16, 256))
# How many entries a program of `group_maxima` reads, and the warps of one of `highest`.
MAXIMA_BLOCK, HIGHEST_WARPS = BLOCK if INTERPRETED.value else 4096, 4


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


def readable_columns(matrix: Tensor) -> int:
    """Its count of columns, rounded up to whole vectors if even the last row then stays within its storage."""
    (rows, columns), (row_stride, column_stride) = matrix.shape, matrix.stride()
    readable = ceil_div(columns, 16) * 16
    end = int(matrix.storage_offset()) + (rows - 1) * row_stride + readable
    return readable if column_stride == 1 and end * matrix.itemsize <= matrix.untyped_storage().nbytes() else columns


def as_probes(probes: Tensor, dtype: torch.dtype) -> Tensor:
    """Contiguous, in `dtype`, and with zeros up to a width that the tensor cores take."""
    return F.pad(probes.to(dtype), (0, max(ceil_power_of_2(probes.shape[1]), 16) - probes.shape[1])).contiguous()


def moments(
    matrix: Tensor,
    first_probes: Tensor,
    second_probes: Tensor | None = None,
    *,
    centre: Tensor | None = None,
    scale: Tensor | None = None,
    transposed: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """With M the `matrix` less a `centre` row: `M @ first_probes` and `(scale[:, None] * M) ** 2 @ second_probes`.

    If `transposed`, both take the transpose of their left side. The matrix is read once. The first product rounds no
    entry of a matrix without a centre. All else is rounded to bf16, and the sums are in fp32.
    """
    kept, summed = matrix.shape[::-1] if transposed else matrix.shape
    dtype = matrix.dtype if centre is None else torch.bfloat16
    unit = first_probes.abs().amax(0).clamp_(min=1e-37) if dtype == torch.float16 else None  # which lacks their range
    first_operand = as_probes(first_probes if unit is None else first_probes / unit, dtype)
    second_operand = None if second_probes is None else as_probes(second_probes, torch.bfloat16)
    depth = MOMENTS_DEPTH * 2 // matrix.itemsize
    splits = ceil_div(summed, MOMENTS_TERMS)
    steps = ceil_div(summed, splits * depth)
    first_width, second_width = first_operand.shape[1], 16 if second_operand is None else second_operand.shape[1]
    first = first_probes.new_empty((splits, kept, first_width))
    second = None if second_probes is None else second_probes.new_empty((splits, kept, second_width))
    launch(
        moments_kernel, matrix.device, splits * ceil_div(kept, MOMENTS_KEPT), first, second, matrix, *matrix.stride(),
        centre, scale, first_operand, second_operand, *matrix.shape, readable_columns(matrix), steps,
        steps if INTERPRETED.value else 0, transposed, first_width, second_width, MOMENTS_KEPT, depth,
        warps=MOMENTS_WARPS, num_stages=MOMENTS_STAGES,
    )  # fmt: skip

    def total(parts: Tensor, probes: Tensor) -> Tensor:
        return (parts[0] if splits == 1 else parts.sum(0))[:, : probes.shape[1]]

    first = total(first, first_probes) if unit is None else total(first, first_probes) * unit
    return first, None if second is None or second_probes is None else total(second, second_probes)


def gather(
    out: Tensor,
    matrix: Tensor,
    *,
    rows: Tensor | None = None,
    columns: Tensor | None = None,
    centre: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    """`(matrix[rows][:, columns] - centre) * scale[:, None]`, into a contiguous `out`, whose rest gets zeros."""
    count, width = len(matrix if rows is None else rows), matrix.shape[1] if columns is None else len(columns)
    readable = readable_columns(matrix) if columns is None else ceil_div(width, 16) * 16  # the rest read column 0
    block = ROWS_BLOCK if columns is None else COLUMNS_BLOCK
    programs = ceil_div(len(out), block[0]) * ceil_div(out.shape[1], block[1])
    if programs:
        tensors = out, matrix, *matrix.stride(), rows, columns, centre, scale
        launch(gather_kernel, out.device, programs, *tensors, count, width, readable, *out.shape, *block)


def group_maxima(matrix: Tensor, size: int) -> Tensor:
    """The highest of every `size` neighbouring columns, in each row of an fp32 `matrix`. `size` is a power of two."""
    rows, columns = matrix.shape
    maxima = matrix.new_empty((rows, ceil_div(columns, size)))
    width = max(min(MAXIMA_BLOCK, ceil_power_of_2(columns)), size)
    height = min(max(MAXIMA_BLOCK // width, 1), ceil_power_of_2(rows))
    launch(
        group_maxima_kernel, matrix.device, ceil_div(rows, height) * ceil_div(columns, width), maxima, matrix,
        matrix.stride(0), rows, columns, readable_columns(matrix), size, height, width // size,
    )  # fmt: skip
    return maxima


def highest(matrix: Tensor, k: int, groups: Tensor | None = None, size: int = 1) -> Tensor:
    """The columns of each row's `k` highest entries, from left to right. Of equal entries, the first count.

    `groups`, `[rows, k]` in ascending order, narrows the search to those groups of `size` neighbouring columns.
    """
    rows, columns = matrix.shape
    found = matrix.new_empty((rows, k), dtype=torch.int64)
    width = ceil_power_of_2(columns if groups is None else k * size)
    height = min(BLOCK // width, ceil_power_of_2(rows)) if INTERPRETED.value else 1
    launch(
        highest_kernel, matrix.device, ceil_div(rows, height), found, matrix, matrix.stride(0), groups, rows, columns,
        k, size, height, width, warps=HIGHEST_WARPS if width > 512 else 1,
    )  # fmt: skip
    return found
