"""The kernels that find where a row's highest entries are. `linear/top_classes.py` says how they work together."""

import triton
import triton.language as tl

from ..maths.numerics import INF, unsigned

LOWEST_KEY = tl.constexpr(-(2**31))


@triton.jit(do_not_specialize=["rows"])
def group_maxima_kernel(maxima, matrix, stride, rows, columns, readable, SIZE: tl.constexpr, ROWS: tl.constexpr,
                        GROUPS: tl.constexpr):  # fmt: skip
    """Store the highest of every `SIZE` neighbouring columns of an fp32 `matrix`.

    Loads stop at `readable` and not at `columns`, which may be no whole vector.
    """
    groups = tl.cdiv(columns, SIZE)
    across = tl.cdiv(groups, GROUPS)
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    first_group = tl.program_id(0) % across * GROUPS
    column = first_group * SIZE + tl.arange(0, GROUPS * SIZE)[None, :]
    values = tl.load(matrix + unsigned(row) * stride + column, (row < rows) & (column < readable))
    highest = tl.max(tl.reshape(tl.where(column < columns, values, -INF), [ROWS, GROUPS, SIZE]), 2)
    group = first_group + tl.arange(0, GROUPS)[None, :]
    tl.store(maxima + unsigned(row) * groups + group, highest, (row < rows) & (group < groups))


@triton.jit
def keys_of(values):
    """Integers in the order of these fp32 `values`. The two zeros get the same one, since they tie."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, LOWEST_KEY - bits, bits)


@triton.jit
def count_of(flags):
    """In each row."""
    return tl.sum(flags.to(tl.int32), 1, keep_dims=True)


@triton.jit
def kth_highest(keys, k):
    """Of each row, by bisection: it settles one bit at a time, from the highest down."""
    bound = tl.where(count_of(keys >= 0) >= k, 0, LOWEST_KEY)
    for bit in range(31):
        trial = bound | (1 << (30 - bit))
        bound = tl.where(count_of(keys >= trial) >= k, trial, bound)
    return bound


@triton.jit(do_not_specialize=["rows", "k"])
def highest_kernel(found, matrix, stride, groups, rows, columns, k, SIZE: tl.constexpr, ROWS: tl.constexpr,
                   WIDTH: tl.constexpr):  # fmt: skip
    """Store the columns of the `k` highest entries of each row, from left to right. Of equal ones, the first count.

    With `groups`, `[rows, k]` in ascending order, only the `SIZE` columns of each of those are compared. At most
    `WIDTH` are.
    """
    row = unsigned(tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None])
    column, exists = tl.arange(0, WIDTH)[None, :], row < rows
    if groups is not None:
        exists &= column < k * SIZE
        column = tl.load(groups + row * k + column // SIZE, exists, 0).to(tl.int32) * SIZE + column % SIZE
    exists &= column < columns
    keys = tl.where(exists, keys_of(tl.load(matrix + row * stride + column, exists)), LOWEST_KEY)
    bound = kth_highest(keys, k)
    room = k - count_of(keys > bound)
    chosen = (keys > bound) | ((keys == bound) & (tl.cumsum((keys == bound).to(tl.int32), 1) <= room))
    tl.store(found + row * k + (tl.cumsum(chosen.to(tl.int32), 1) - 1), column, chosen & exists)
