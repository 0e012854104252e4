"""The epilogue of the head's matmul: what becomes of a tile of logits while it is still in the accumulator, `z`.

A tile cannot know its rows' maxima, so its exponentials are measured from an `assumed_max` that is known beforehand: at
first, the label's logit. bf16 has the range of fp32, so they can be stored as they are, and the gradient is then those
times one factor for each row. `guard.py` deals with rows for which that guess was much too low.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..maths.accumulation import Block, softmax_terms
from ..maths.numerics import INF, INTERPRETED, load_or, rounded, widened
from ..maths.objective import Token
from ..maths.statistics import NO_COLUMN, empty_statistics, replaced, summed
from ..maths.transform import capped_in_pairs, exponential, softcap_backward


class EpilogueRows(NamedTuple):
    """What the epilogue is told about each row, as contiguous fp32 tensors of `[tokens]`.

    With only `assumed_max`, it stores the exponentials, and zero for the label. With all three, it stores the gradient.
    """

    assumed_max: Tensor  # what is subtracted from the capped logits before they are exponentiated
    factors: Tensor | None = None  # what turns the exponentials into the gradient
    at_label: Tensor | None = None  # the gradient at the label


@triton.jit
def logits_of(z, bias, first, width, objective):
    """Add the bias to the accumulator `z`, which holds the columns from `first` on, of `width` in all.

    Returns the logits, the capped logits, and a mask that is false for the columns past `width`.
    """
    inside = tl.arange(0, z.shape[1])[None, :] < width - first
    if bias is not None:
        z += widened(tl.load(bias + first + tl.arange(0, z.shape[1])[None, :], inside, 0.0))
    return z, capped_in_pairs(z, objective.tanh_scale, objective.softmax_scale), inside


@triton.jit
def highest_of(z, inside, column):
    """Each row's highest logit, and the first column that has it. As for `torch.argmax`, NaN is the highest."""
    if INTERPRETED:  # the interpreter's minimum keeps NaN, where a GPU's returns the other operand
        z = tl.where(z == z, z, INF)
    # One minimum turns NaN into +inf and the padding into -inf. A comparison for each would spill registers.
    z = tl.minimum(z, tl.where(inside, INF, -INF))
    highest = tl.max(z, 1, keep_dims=True)
    return highest, tl.min(tl.where(z == highest, column, NO_COLUMN), 1, keep_dims=True)


@triton.jit
def epilogue(z, bias, first, width, offset, token, rows, objective, FEATURES: tl.constexpr,
             BRANCHES: tl.constexpr = False):  # fmt: skip
    """Turn an accumulator `z` into the bf16 tile to store, as `EpilogueRows` describes, and its rows' statistics.

    The launch covers a slice of this rank's classes: `width` of them, from class `offset` on. The tile's columns begin
    at `first` within that slice, and `bias` is the slice's. With `BRANCHES`, only a tile that has padding masks it.
    That saves an instruction a logit, and costs registers.
    """
    z, u, inside = logits_of(z, bias, first, width, objective)
    column, label = tl.arange(0, z.shape[1])[None, :], token.label - offset - first
    token = Token(token.index, token.present, token.counted, label, token.softmax_scale, token.weight, token.vocabulary)
    stats = empty_statistics(tl.full(label.shape, 0.0, tl.float32))
    stats = replaced(stats, "row_max", load_or(rows.assumed_max, token.index, token.present, INF))
    if FEATURES.argmax:  # first, so that the logits need no registers beside their exponentials
        argmax_logit, argmax = highest_of(z, inside, column)
        stats = replaced(replaced(stats, "argmax_logit", argmax_logit), "argmax", argmax + first + offset)
    # Subtract, then scale. One multiply-add would round `row_max * softmax_scale`, by whole nats if that is large.
    exps = exponential(u - stats.row_max, token.softmax_scale)
    # The padding is masked here and not in `z`: a branch that may change the accumulator makes ptxas wait for every
    # step of the matmul.
    if not BRANCHES or first + z.shape[1] > width:
        exps = tl.where(inside, exps, 0.0)
    # The target is a label, so the sums that read `reference` are never used, and any block of that shape will do.
    block = Block(logits=z, reference=z, weights=tl.full(z.shape, 1.0, tl.float32), inside=inside, column=column)
    stats = summed(softmax_terms(stats, block, u, exps, token, FEATURES), stats, 1, FEATURES.partial)
    if rows.factors is None:
        stored = softcap_backward(tl.where(column == label, 0.0, exps), u, objective.tanh_scale)
    else:
        stored = softcap_backward(
            exps * load_or(rows.factors, token.index, token.present, 0.0), u, objective.tanh_scale
        )
        stored = tl.where(column == label, load_or(rows.at_label, token.index, token.present, 0.0), stored)
    return rounded(stored, tl.bfloat16), stats
