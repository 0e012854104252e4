"""Kernels that take one pass over a matrix, where PyTorch would take several or a slow one."""

import triton
import triton.language as tl

from ..maths.numerics import INF, INTERPRETED, load_or, rounded, unsigned, widened


@triton.jit
def block_at(rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """The row indices, column indices and mask of this program's block of a `[rows, columns]` matrix."""
    across = tl.cdiv(columns, COLUMNS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return unsigned(row), column, (row < rows) & (column < columns)


@triton.jit(do_not_specialize=["rows"])
def scale_kernel(out, values, scale, scale_stride, order, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """`out[order] = values * scale`, rounded once. `scale_stride` is 1 for a scale for each row, and 0 for just one."""
    row, column, inside = block_at(rows, columns, ROWS, COLUMNS)
    scaled = widened(tl.load(values + row * columns + column, inside))
    scaled *= load_or(scale, row * scale_stride, row < rows, 1.0)
    if order is not None:
        row = tl.load(order + row, row < rows, 0)
    tl.store(out + row * columns + column, rounded(scaled, out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def extremes_kernel(found, matrix, stride, rows, columns, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Store in `found`, `[rows, 2]`, the column of each row's highest entry and that of its lowest. NaN is skipped."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    high, low = tl.full([ROWS, COLUMNS], -INF, tl.float32), tl.full([ROWS, COLUMNS], INF, tl.float32)
    at_high, at_low, start = tl.zeros([ROWS, COLUMNS], tl.int32), tl.zeros([ROWS, COLUMNS], tl.int32), 0
    while start < columns:
        column = start + tl.arange(0, COLUMNS)[None, :]
        inside = (row[:, None] < rows) & (column < columns)
        values = widened(tl.load(matrix + unsigned(row)[:, None] * stride + column, inside, INF - INF))
        at_high, high = tl.where(values > high, column, at_high), tl.where(values > high, values, high)
        at_low, low = tl.where(values < low, column, at_low), tl.where(values < low, values, low)
        start += COLUMNS
    tl.store(found + 2 * row, tl.max(tl.where(high == tl.max(high, 1, keep_dims=True), at_high, 0), 1), row < rows)
    tl.store(found + 2 * row + 1, tl.max(tl.where(low == tl.min(low, 1, keep_dims=True), at_low, 0), 1), row < rows)


@triton.jit
def as_fp8(values, DTYPE: tl.constexpr):
    """fp32 `values` rounded to the nearest fp8 `DTYPE`.

    The interpreter's own cast does not round to nearest, so there the bits are put together by hand.
    """
    if INTERPRETED:
        DIGITS: tl.constexpr = 2 if DTYPE == tl.float8e5 else 3  # noqa: SIM300
        SMALLEST: tl.constexpr = 2.0**-14 if DTYPE == tl.float8e5 else 2.0**-6  # noqa: SIM300
        size = tl.abs(values)
        binade = (tl.maximum(size, SMALLEST).to(tl.uint32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        steps = (size / binade * 2**DIGITS + 2.0**23 - 2.0**23).to(tl.int32)
        exponent = ((binade / SMALLEST).to(tl.int32, bitcast=True) >> 23) - 127
        bits = tl.where(values == values, (exponent << DIGITS) + steps + tl.where(values < 0, 128, 0), 127)
        values = bits.to(tl.uint8).to(DTYPE, bitcast=True)
    return values.to(DTYPE)


@triton.jit(do_not_specialize=["rows"])
def cast_kernel(as_is, transposed, row_sums, column_sums, matrix, stride, row_scale, transposed_scale, centre,
                column_scale, rows, columns, padded_rows, padded_columns, SIDE: tl.constexpr):  # fmt: skip
    """Cast `matrix` to fp8, padded with zeros, in blocks of `[SIDE, SIDE]`. Each output and each scale may be None.

    With a `centre`, the matrix first becomes `(matrix - centre) * column_scale`. Then `as_is` gets it times
    `row_scale`, and `transposed` gets the transpose of it times `transposed_scale`. Both scales have one number for
    each row. `row_sums` and `column_sums` get each block's sums of those two before rounding, for the host to add up.
    """
    row, column, padded = block_at(padded_rows, padded_columns, SIDE, SIDE)
    inside = (row < rows) & (column < columns)
    values = widened(tl.load(matrix + row * stride + column, inside, 0.0))
    if centre is not None:
        values -= tl.load(centre + column, column < columns, 0.0)
        values = tl.where(inside, values * tl.load(column_scale + column, column < columns, 0.0), 0.0)
    if as_is is not None:
        scaled = values * load_or(row_scale, row, row < rows, 0.0)
        tl.store(as_is + row * padded_columns + column, as_fp8(scaled, as_is.dtype.element_ty), padded)
        block = tl.program_id(0) % tl.cdiv(padded_columns, SIDE)
        tl.store(row_sums + unsigned(block) * rows + row, tl.sum(scaled, 1, keep_dims=True), row < rows)
    if transposed is not None:
        scaled = values if transposed_scale is None else values * load_or(transposed_scale, row, row < rows, 0.0)
        tl.store(transposed + unsigned(column) * padded_rows + row, as_fp8(scaled, transposed.dtype.element_ty), padded)
        if column_sums is not None:
            block = tl.program_id(0) // tl.cdiv(padded_columns, SIDE)
            block_sums = column_sums + unsigned(block) * columns + column
            tl.store(block_sums, tl.sum(scaled, 0, keep_dims=True), column < columns)


@triton.jit(do_not_specialize=["rows", "unit_stride"])
def correct_kernel(out, product, product_stride, row_unit, unit_stride, column_unit, sums, centre, starts, sources,
                   coefficients, operand, operand_stride, rows, columns, ADDS: tl.constexpr, ROWS: tl.constexpr,
                   COLUMNS: tl.constexpr):  # fmt: skip
    """Apply `arguments.Corrections` to an fp8 matmul's `product`, and store the result in `out`, or with `ADDS` add it.

    Row r has the exact terms from `starts[r]` up to `starts[r + 1]`. It adds them itself, in order, so the sum is
    repeatable.
    """
    row, column, inside = block_at(rows, columns, ROWS, COLUMNS)
    total = widened(tl.load(product + row * product_stride + column, inside, 0.0))
    total *= tl.load(column_unit + column, column < columns)
    total += load_or(sums, row, row < rows, 0.0) * tl.load(centre + column, column < columns)
    total *= load_or(row_unit, row * unit_stride, row < rows, 0.0)
    entry, end = tl.load(starts + row, row < rows, 0), tl.load(starts + row + 1, row < rows, 0)
    while tl.max(end - entry) > 0:
        source = tl.load(sources + entry, entry < end, 0)
        values = widened(tl.load(operand + source * operand_stride + column, inside & (entry < end), 0.0))
        total += tl.load(coefficients + entry, entry < end, 0.0) * values
        entry += 1
    if ADDS:
        total += tl.load(out + row * columns + column, inside, 0.0)
    tl.store(out + row * columns + column, rounded(total, out.dtype.element_ty), inside)
