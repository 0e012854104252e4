"""What becomes of a tile of logits while it is still in the matmul's accumulator.

Its exponentials are measured from a `row_max` that is known beforehand: at first the label's logit. bf16 has the range
of fp32, so they can be stored as they are, and the gradient is then those times one factor for each row.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Array
from ..maths.gathering import Block, softmax_terms
from ..maths.numerics import INF, INTERPRETED, load_or, rounded, widened
from ..maths.objective import Token
from ..maths.statistics import NO_COLUMN, empty_statistics, replaced, summed
from ..maths.transform import capped_in_pairs, exponential, flattened


class EpilogueRows(NamedTuple):
    """Each a contiguous [tokens] in fp32."""

    assumed_max: Array
    factors: Array = None  # if given, what is stored is the gradient itself
    at_label: Array = None


@triton.jit
def accumulated(z, hidden, weight):
    if INTERPRETED:  # which would multiply the bits of bf16 as integers
        z += tl.dot(widened(hidden), widened(weight).T, input_precision="ieee")
    else:
        z = tl.dot(hidden, weight.T, z)
    return z


@triton.jit
def as_operand(values):
    return values if values.dtype == tl.bfloat16 else rounded(widened(values), tl.bfloat16)


@triton.jit
def gathered_product(hidden_rows, present, weight_rows, owned, HIDDEN: tl.constexpr, DEPTH: tl.constexpr):
    """The logits of any rows of the hidden states and of the head, each given as a column of pointers with its mask.

    They have the bits that the head's matmul gives them, since the tensor cores add the same products in the same
    order. Any other sum would differ in its last bits, which for a logit of 1e8 are several nats.
    """
    z = tl.zeros([hidden_rows.shape[0], weight_rows.shape[0]], tl.float32)
    for k in range((HIDDEN + DEPTH - 1) // DEPTH):
        depth = k * DEPTH + tl.arange(0, DEPTH)[None, :]
        hidden = tl.load(hidden_rows + depth, present & (depth < HIDDEN), 0.0)
        weight = tl.load(weight_rows + depth, owned & (depth < HIDDEN), 0.0)
        z = accumulated(z, hidden, as_operand(weight))
    return z


@triton.jit
def logits_of(z, bias, first, width, objective):
    """From the accumulator of the columns from `first` on: the logits, the same capped, and which are classes."""
    inside = tl.arange(0, z.shape[1])[None, :] < width - first
    if bias is not None:
        z += widened(tl.load(bias + first + tl.arange(0, z.shape[1])[None, :], inside, 0.0))
    return z, capped_in_pairs(z, objective.tanh_scale, objective.softmax_scale), inside


@triton.jit
def highest_of(z, inside, column):
    """Each row's highest logit, and the first column that has it. As for torch.argmax, NaN is the highest."""
    if INTERPRETED:  # whose minimum keeps NaN
        z = tl.where(z == z, z, INF)
    # One instruction makes NaN infinite and hides what is not a class. Comparisons for each would spill.
    z = tl.minimum(z, tl.where(inside, INF, -INF))
    highest = tl.max(z, 1, keep_dims=True)
    return highest, tl.min(tl.where(z == highest, column, NO_COLUMN), 1, keep_dims=True)


@triton.jit
def epilogue(z, bias, first, width, offset, token, rows, objective, F: tl.constexpr):
    """The tile to store, and its statistics. Its columns begin at `first` of a slice, which begins at `offset`."""
    z, u, inside = logits_of(z, bias, first, width, objective)
    column, label = tl.arange(0, z.shape[1])[None, :], token.label - offset - first
    token = Token(token.index, token.present, token.counted, label, token.softmax_scale, token.weight, token.vocabulary)
    s = replaced(
        empty_statistics(tl.full(label.shape, 0.0, tl.float32)),
        "row_max",
        load_or(rows.assumed_max, token.index, token.present, INF),
    )
    if F.argmax:  # first, so that the logits need no registers beside their exponentials
        argmax_logit, argmax = highest_of(z, inside, column)
        s = replaced(replaced(s, "argmax_logit", argmax_logit), "argmax", argmax + first + offset)
    # Not one multiply-add: that would round `row_max * softmax_scale`, by whole nats where either is large.
    e = exponential(u - s.row_max, token.softmax_scale)
    # Not on `z`: a branch that may change the accumulator makes ptxas wait for every step of the matmul.
    if first + z.shape[1] > width:
        e = tl.where(inside, e, 0.0)
    block = Block(z, z, tl.full(z.shape, 1.0, tl.float32), inside, column)
    s = summed(softmax_terms(s, block, u, e, token, F), s, 1, F.gathered)
    if rows.factors is None:
        stored = flattened(tl.where(column == label, 0.0, e), u, objective.tanh_scale)
    else:
        stored = flattened(e * load_or(rows.factors, token.index, token.present, 0.0), u, objective.tanh_scale)
        stored = tl.where(column == label, load_or(rows.at_label, token.index, token.present, 0.0), stored)
    return rounded(stored, tl.bfloat16), s
