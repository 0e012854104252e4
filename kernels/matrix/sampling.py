"""The sampled backward's passes over a matrix: its moments, and a gather of some of its rows or columns.

A matrix may have any strides. Both kernels read its rows up to `readable`, which is `columns` rounded up wherever
memory has room, so that a ragged last vector does not make every access narrow.
"""

import triton
import triton.language as tl

from ..maths.numerics import INTERPRETED, rounded, unsigned, widened
from .kernels import block_at


@triton.jit
def plus_product(total, values, probes):
    """`total + values @ probes`, with `values` in the dtype of `probes`."""
    if values.dtype != probes.dtype:
        values = rounded(widened(values), probes.dtype)
    if INTERPRETED:  # the interpreter would multiply the bits of bf16 as integers
        values, probes = widened(values), widened(probes)
    return tl.dot(values, probes, total, input_precision="ieee")


@triton.jit
def load_probes(probes, index, count, WIDTH: tl.constexpr):
    """The rows at `index` of a contiguous `[count, WIDTH]` matrix, with zeros past its end."""
    return tl.load(probes + index[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], index[:, None] < count, 0.0)


@triton.jit
def store_sums(out, sums, split, index, count):
    """Into `out`, which is `[splits, count, width]`."""
    row = unsigned(split) * count + index[:, None]
    tl.store(out + row * sums.shape[1] + tl.arange(0, sums.shape[1])[None, :], sums, index[:, None] < count)


@triton.jit(do_not_specialize=["rows", "steps"])
def moments_kernel(first, second, matrix, row_stride, column_stride, centre, scale, first_probes, second_probes, rows,
                   columns, readable, steps, INTERPRETED_STEPS: tl.constexpr, TRANSPOSED: tl.constexpr,
                   FIRST: tl.constexpr, SECOND: tl.constexpr, KEPT: tl.constexpr, DEPTH: tl.constexpr):  # fmt: skip
    """With M the `matrix` less any `centre` row: `M @ first_probes`, and `(scale * M) ** 2 @ second_probes`.

    `scale` has one number a row. If `TRANSPOSED`, both products take the transpose of their left side. The probes are
    `FIRST` and `SECOND` columns wide. A program makes `KEPT` rows of each product, but only `steps` times `DEPTH` terms
    of their sums, so the outputs have a part for each such split, which the host adds up.
    """
    kept_count, summed_count = (columns, rows) if TRANSPOSED else (rows, columns)
    blocks = tl.cdiv(kept_count, KEPT)
    kept, split = tl.program_id(0) % blocks * KEPT + tl.arange(0, KEPT), tl.program_id(0) // blocks
    first_sums, second_sums = tl.zeros([KEPT, FIRST], tl.float32), tl.zeros([KEPT, SECOND], tl.float32)
    for step in range(INTERPRETED_STEPS if INTERPRETED else steps):  # it cannot loop between run-time bounds
        summed = (split * steps + step) * DEPTH + tl.arange(0, DEPTH)
        row = summed[None, :] if TRANSPOSED else kept[:, None]
        column = kept[:, None] if TRANSPOSED else summed[None, :]
        entries = matrix + row.to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
        values = tl.load(entries, (row < rows) & (column < readable), 0.0)
        if centre is not None:
            values = widened(values) - tl.load(centre + column, column < columns, 0.0)
        if not TRANSPOSED:  # the padding may hold NaN, which a probe of zero would not remove
            values = tl.where(column < columns, values, tl.zeros_like(values))
        first_sums = plus_product(first_sums, values, load_probes(first_probes, summed, summed_count, FIRST))
        if second is not None:
            scaled = widened(values)
            if scale is not None:
                scaled *= tl.load(scale + row, row < rows, 0.0)
            probes = load_probes(second_probes, summed, summed_count, SECOND)
            second_sums = plus_product(second_sums, scaled * scaled, probes)
    store_sums(first, first_sums, split, kept, kept_count)
    if second is not None:
        store_sums(second, second_sums, split, kept, kept_count)


@triton.jit(
    do_not_specialize=["rows", "columns", "out_rows"],
    do_not_specialize_on_alignment=["row_index", "column_index", "scale"],
)
def gather_kernel(out, matrix, row_stride, column_stride, row_index, column_index, centre, scale, rows, columns,
                  readable, out_rows, out_columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):  # fmt: skip
    """`out = (matrix[row_index][:, column_index] - centre) * scale`, rounded once. Any of those four may be None.

    That is `[rows, columns]`, and the rest of the contiguous `out` gets zeros. `scale` has one number a row.
    """
    row, column, in_out = block_at(out_rows, out_columns, ROWS, COLUMNS)
    source_row = row if row_index is None else tl.load(row_index + row, row < rows, 0)
    source_column = column if column_index is None else tl.load(column_index + column, column < columns, 0)
    entries = matrix + source_row * row_stride + source_column.to(tl.int64) * column_stride
    values = widened(tl.load(entries, (row < rows) & (column < readable), 0.0))
    if centre is not None:
        values -= tl.load(centre + column, column < columns, 0.0)
    if scale is not None:
        values *= tl.load(scale + row, row < rows, 0.0)
    values = tl.where((row < rows) & (column < columns), values, 0.0)
    tl.store(out + row * out_columns + column, rounded(values, out.dtype.element_ty), in_out)
