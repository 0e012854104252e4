"""The one matmul of the head's kernels, and the two ways in which it reaches memory.

An operand is some rows of a matrix. On sm_90 the head's matmul describes those by a tensor descriptor, and the card's
copy engine loads them. Everywhere else they are pointers, whose loads Triton pipelines by `cp.async`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..maths.numerics import INTERPRETED, rounded, widened

# The elements of bf16 in one 16-byte access. The host sees to it that every row starts on such a boundary.
VECTOR = tl.constexpr(8)


class Rows(NamedTuple):
    """Some rows of a matrix. Those that do not exist are read as zeros, and are not written."""

    matrix: tl.tensor  # a tensor descriptor, or else a column of pointers to the rows' starts
    which: tl.tensor  # with a descriptor, the index of the first row. With pointers, a mask of the rows that exist


@triton.jit
def rows_at(matrix, stride, index, exists):
    """The `Rows` of a `matrix` in memory at a column of indices."""
    # This changes no stride. It tells the compiler that rows are aligned, which it only sees for multiples of 16.
    return Rows(matrix + index.to(tl.int64) * (stride // VECTOR * VECTOR), exists)


@triton.jit
def rows_from(matrix, stride, first, total, COUNT: tl.constexpr, DESCRIPTORS: tl.constexpr):
    """`COUNT` neighbouring `Rows` from `first` on, of a `matrix` that has `total`."""
    if DESCRIPTORS:
        rows = Rows(matrix, first)
    else:
        index = first + tl.arange(0, COUNT)[:, None]
        rows = rows_at(matrix, stride, index, index < total)
    return rows


@triton.jit
def load_block(rows, first, WIDTH: tl.constexpr, COUNT: tl.constexpr, DESCRIPTORS: tl.constexpr):
    """`COUNT` columns of `rows` from `first` on, in bf16, with zeros past the rows' `WIDTH`."""
    if DESCRIPTORS:
        block = rows.matrix.load([rows.which, first])
    else:
        column = first + tl.arange(0, COUNT)[None, :]
        block = tl.load(rows.matrix + column, rows.which if WIDTH % COUNT == 0 else rows.which & (column < WIDTH), 0.0)
    return block if block.dtype == tl.bfloat16 else rounded(widened(block), tl.bfloat16)


@triton.jit
def store_block(rows, first, block, width, DESCRIPTORS: tl.constexpr):
    """Write `block` into `rows` from column `first` on. Either way, the padding up to a whole vector is written too."""
    if DESCRIPTORS:
        rows.matrix.store([rows.which, first], block)
    else:
        column = first + tl.arange(0, block.shape[1])[None, :]
        tl.store(rows.matrix + column, block, rows.which & (column < tl.cdiv(width, VECTOR) * VECTOR))


@triton.jit
def product(hidden, weight, TOKENS: tl.constexpr, CLASSES: tl.constexpr, HIDDEN: tl.constexpr, DEPTH: tl.constexpr,
            DESCRIPTORS: tl.constexpr = False):  # fmt: skip
    """The fp32 logits, without bias, of `TOKENS` `Rows` of the hidden states against `CLASSES` `Rows` of the head.

    The `HIDDEN` elements of a row are read `DEPTH` at a time. A logit has the same bits in every kernel that calls
    this, since the tensor cores add the same products in the same order. Any other sum would differ in its last bits,
    which for a logit of 1e8 are several nats.
    """
    z = tl.zeros([tl.constexpr(TOKENS), tl.constexpr(CLASSES)], tl.float32)
    for k in range((HIDDEN + DEPTH - 1) // DEPTH):
        hidden_block = load_block(hidden, k * DEPTH, HIDDEN, DEPTH, DESCRIPTORS)
        weight_block = load_block(weight, k * DEPTH, HIDDEN, DEPTH, DESCRIPTORS)
        if INTERPRETED:  # the interpreter would multiply the bits of bf16 as integers
            z += tl.dot(widened(hidden_block), widened(weight_block).T, input_precision="ieee")
        else:
            z = tl.dot(hidden_block, weight_block.T, z)
    return z
