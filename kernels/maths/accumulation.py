"""Accumulating `Statistics` from logits, a few blocks at a time, as an online softmax does. `accumulate` is the entry.

A block is `[lanes, width]`, and each lane keeps statistics of its own. There are two kinds:

- In wide rows, a lane is a thread, and holds one vector of neighbouring logits of the program's only row. The vector is
  masked as a whole, so the block's `column` and `inside` have one entry for each lane.
- In narrow rows and in the head's matmul, a lane is a whole row, and `column` and `inside` have an entry for each of
  the block's columns.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Pair, Statistics
from .divergence import as_p_and_q, close_terms, exact_log_ratio, mixture_terms, scale_of_q, usual_gap
from .numerics import INF, INTERPRETED, halves_of, maximum_or_nan, number, packed_maximum, packs, widened
from .statistics import NO_COLUMN, added, recentred, replaced, summed, without_close_sums
from .transform import capped, capped_in_pairs, exponential, floored


class Block(NamedTuple):
    """Logits in registers, `[lanes, width]`, with what they are scored against.

    Values keep the dtype that they were loaded in until they are used, which halves the registers they take.
    A block that is taken out of a tuple may have lost its field names, which `Block(*blocks[i])` restores.
    """

    logits: tl.tensor  # padded where nothing was read: with -inf, unless only a gradient is computed
    reference: tl.tensor  # the target probabilities, or the teacher's logits, or zeros if there are neither
    weights: tl.tensor  # of the classes
    inside: tl.tensor  # false for padding. Shaped like `column`
    column: tl.tensor  # wide rows: `[lanes, 1]`, the class of each lane's first logit. Narrow rows: each logit's class


@triton.jit
def in_fp32(block):
    named = Block(*block)
    return Block(widened(named.logits), widened(named.reference), widened(named.weights), named.inside, named.column)


@triton.jit
def by_column(values, column):
    """Reduce `values` to one for each entry of `column`: each lane's sum in wide rows, and otherwise unchanged."""
    return tl.sum(values, 1, keep_dims=True) if column.shape[1] == 1 else values


@triton.jit
def products_by_column(a, b, column):
    """`by_column(a * b, column)`, with one multiply-add for each product where there is a sum to take."""
    if INTERPRETED or column.shape[1] > 1 or a.shape[1] == 1:
        total = by_column(a * b, column)
    else:
        total = plus_products(tl.zeros([a.shape[0], 1], tl.float32), a, b)
    return total


@triton.jit
def plus_products(total, a, b):
    """`total` plus each lane's dot product of `a` and `b`, as a chain of multiply-adds."""
    if a.shape[1] == 1:
        total = tl.fma(a, b, total)
    else:
        a_left, a_right = halves_of(a)
        b_left, b_right = halves_of(b)
        total = plus_products(plus_products(total, a_left, b_left), a_right, b_right)
    return total


@triton.jit
def highest_pair(values):
    """Reduce each lane's half-precision values to two: the highest of the even columns, and that of the odd ones."""
    if values.shape[1] == 2:
        pair = values
    else:
        left, right = halves_of(values)
        pair = highest_pair(packed_maximum(left, right))
    return pair


@triton.jit
def highest_by_column(values, column, NAN_IS_HIGHEST: tl.constexpr):
    """As `by_column`, but the maximum, in fp32.

    With `NAN_IS_HIGHEST`, NaN counts as +inf, as it does for `torch.argmax`. On a GPU, `tl.max` would drop it.
    """
    if column.shape[1] == 1 and packs(values):
        values = highest_pair(values)
    values = widened(values)
    # The interpreter would run a custom reduction as a Python loop, so there NaN is replaced first.
    if NAN_IS_HIGHEST and (INTERPRETED or column.shape[1] > 1):
        values = tl.where(values == values, values, INF)
    if column.shape[1] == 1:
        if NAN_IS_HIGHEST and not INTERPRETED:
            values = tl.reduce(values, 1, maximum_or_nan, keep_dims=True)
            values = tl.where(values == values, values, INF)
        else:
            values = tl.max(values, 1, keep_dims=True)
    return values


@triton.jit
def highest_in(blocks, TEACHER: tl.constexpr, ARGMAX: tl.constexpr):
    """Each lane's highest logit in a tuple of blocks: the teacher's if `TEACHER`, and otherwise the student's.

    Also returns the first entry of `column` that has it, if `ARGMAX`, and otherwise `NO_COLUMN`.
    """
    maxima, first_block = (), Block(*blocks[0])
    values = first_block.reference if TEACHER else first_block.logits
    if first_block.column.shape[1] == 1 and packs(values) and not ARGMAX:  # the blocks need not be told apart
        for i in tl.static_range(1, len(blocks)):
            values = packed_maximum(values, Block(*blocks[i]).reference if TEACHER else Block(*blocks[i]).logits)
        maxima = (highest_by_column(values, first_block.column, ARGMAX),)
    else:
        for i in tl.static_range(len(blocks)):
            block = Block(*blocks[i])
            maxima += (highest_by_column(block.reference if TEACHER else block.logits, block.column, ARGMAX),)
    highest = maxima[0]
    for i in tl.static_range(1, len(maxima)):
        highest = tl.maximum(highest, maxima[i])
    highest = tl.max(highest, 1, keep_dims=True)
    first_column = tl.full(maxima[0].shape, NO_COLUMN, tl.int32)
    if ARGMAX:
        for i in tl.static_range(len(blocks) - 1, -1, -1):
            block = Block(*blocks[i])
            first_column = tl.where((maxima[i] == highest) & block.inside, block.column, first_column)
    return highest, tl.min(first_column, 1, keep_dims=True)


@triton.jit
def capped_block(x, block, tanh_scale, softmax_scale):
    """`capped(x, tanh_scale)`, for `x` shaped like `block`. Blocks of whole vectors take a faster form."""
    IN_VECTORS: tl.constexpr = block.column.shape[1] < x.shape[1]
    return capped_in_pairs(x, tanh_scale, softmax_scale) if IN_VECTORS else capped(x, tanh_scale)


@triton.jit
def pair_of(u, block, objective):
    """The two sides of a divergence over an fp32 block. `u` is the student's capped logits, which the caller has."""
    v = capped_block(block.reference, block, objective.teacher_tanh_scale, objective.teacher_scale)
    return Pair(u, v, block.logits, block.reference)


@triton.jit
def max_inside(row_max, block, tanh_scale):
    """The maximum to subtract from a block's capped logits: `row_max`, but +inf at the padding under a softcap.

    A softcap turns the padding's -inf into -1. Subtracting infinity makes its exponential zero all the same.
    """
    return row_max if tanh_scale is None else tl.where(block.inside, row_max, INF)


@triton.jit
def softmax_terms(stats, block, u, exps, token, FEATURES: tl.constexpr):
    """What an fp32 block adds to the sums of a cross-entropy, as `Statistics` with the shape of `by_column`.

    `u` is its capped logits and `exps` their exponentials, measured from `stats.row_max`. The fields that are no such
    sums are copied from `stats`.
    """
    centred, weights, column = u - stats.row_max, block.weights, block.column
    # The label's exponential stays out of the sums. A block of whole vectors never has it: see `row/spans.py`.
    if FEATURES.labels and column.shape[1] == exps.shape[1]:
        exps = tl.where(column == token.label, 0.0, exps)
    target = block.reference
    expected = tl.where(target == 0.0, 0.0, centred) * target  # 0 * -inf counts as 0
    return Statistics(
        row_max=stats.row_max, sumexp=by_column(exps, column), weighted_mass=by_column(weights * target, column),
        class_mass=tl.where(block.inside, by_column(weights, column), 0.0), teacher_max=stats.teacher_max,
        teacher_sumexp=stats.teacher_sumexp, student_sumexp=stats.student_sumexp, kl=stats.kl, excess=stats.excess,
        close_kl=stats.close_kl, overlap=stats.overlap, mean_surplus=stats.mean_surplus,
        student_to_mixture=stats.student_to_mixture, teacher_to_mixture=stats.teacher_to_mixture,
        target_sum=by_column(expected, column), target_mass=by_column(target, column),
        weighted_sum=by_column(weights * expected, column),
        class_sum=tl.where(block.inside, by_column(weights * centred, column), 0.0),
        moment=products_by_column(exps, floored(centred, token.softmax_scale), column),
        sumsq=products_by_column(exps, exps, column), argmax_logit=stats.argmax_logit, argmax=stats.argmax,
    )  # fmt: skip


@triton.jit
def divergence_terms(pair, stats, block, objective, FEATURES: tl.constexpr):
    """The student's and the teacher's exponentials, and their `usual_gap`, which is zero wherever p is zero."""
    student = pair.student - max_inside(stats.row_max, block, objective.tanh_scale)
    teacher = pair.teacher - max_inside(stats.teacher_max, block, objective.teacher_tanh_scale)
    gap = usual_gap(student, teacher, objective, FEATURES)
    student = exponential(student, number(objective.student_scale))
    teacher = exponential(teacher, number(objective.teacher_scale))
    p, _ = as_p_and_q(student, teacher, FEATURES)
    return student, teacher, tl.where(p > 0.0, gap, 0.0)


@triton.jit
def terms_of(stats, block, token, objective, FEATURES: tl.constexpr):
    """What an fp32 block adds to each sum but the close sums, measured from the maxima in `stats`.

    In a mixture's second pass, `stats` must be those of the whole row, and only the mixture's three sums are made.
    """
    u = capped_block(block.logits, block, objective.tanh_scale, objective.softmax_scale)
    row_max, column, terms = max_inside(stats.row_max, block, objective.tanh_scale), block.column, stats
    if (FEATURES.labels or FEATURES.soft) and not FEATURES.mixing:
        exps = exponential(u - row_max, token.softmax_scale)
        terms = softmax_terms(stats, block, u, exps, token, FEATURES)
    if FEATURES.teacher:
        pair = pair_of(u, block, objective)
        if FEATURES.mixing:
            _, surplus, from_student, from_teacher = mixture_terms(pair, stats, objective, FEATURES)
            terms = replaced(terms, "mean_surplus", tl.where(block.inside, by_column(surplus, column), 0.0))
            terms = replaced(terms, "student_to_mixture", tl.where(block.inside, by_column(from_student, column), 0.0))
            terms = replaced(terms, "teacher_to_mixture", tl.where(block.inside, by_column(from_teacher, column), 0.0))
        else:
            student, teacher, gap = divergence_terms(pair, stats, block, objective, FEATURES)
            p, _ = as_p_and_q(student, teacher, FEATURES)
            moment = student * floored(u - stats.row_max, number(objective.student_scale))
            terms = replaced(terms, "student_sumexp", by_column(student, column))
            terms = replaced(terms, "teacher_sumexp", by_column(teacher, column))
            terms = replaced(terms, "moment", by_column(moment, column))
            terms = replaced(terms, "kl", products_by_column(p, gap, column) * -scale_of_q(objective, FEATURES))
            terms = replaced(terms, "overlap", by_column(tl.sqrt(student * teacher), column))
    return terms


@triton.jit
def close_sums(stats, block, objective, FEATURES: tl.constexpr):
    """What a block adds to each lane's `excess` and `close_kl`, measured from the maxima in `stats`."""
    block = in_fp32(block)
    pair = pair_of(capped_block(block.logits, block, objective.tanh_scale, objective.softmax_scale), block, objective)
    student, teacher, gap = divergence_terms(pair, stats, block, objective, FEATURES)
    p, q = as_p_and_q(student, teacher, FEATURES)
    r = exact_log_ratio(pair, stats, objective, FEATURES)
    excess, close_kl = close_terms(p, q, r, p * gap * -scale_of_q(objective, FEATURES))
    return tl.sum(excess, 1, keep_dims=True), tl.sum(close_kl, 1, keep_dims=True)


@triton.jit
def accumulate(stats, blocks, row_stats, token, objective, FEATURES: tl.constexpr, FIRST: tl.constexpr):
    """Add a tuple of blocks to each lane's running `stats`: raise the maxima, rescale the sums, and add the new terms.

    `FIRST` says that `stats` is empty, which saves the rescaling. `row_stats` is read only in a mixture's second pass,
    where it holds the first pass's statistics of the whole row, and the maxima stay as they are.
    """
    if not FEATURES.mixing:
        highest, column = highest_in(blocks, TEACHER=False, ARGMAX=FEATURES.argmax)
        row_max, teacher_max = tl.maximum(stats.row_max, capped(highest, objective.tanh_scale)), stats.teacher_max
        if FEATURES.teacher:
            teacher_highest, _ = highest_in(blocks, TEACHER=True, ARGMAX=False)
            teacher_max = tl.maximum(teacher_max, capped(teacher_highest, objective.teacher_tanh_scale))
        if FIRST:
            stats = replaced(replaced(stats, "row_max", row_max), "teacher_max", teacher_max)
        else:
            stats, _ = recentred(stats, row_max, teacher_max, token.softmax_scale, objective, FEATURES)
        if FEATURES.argmax:
            wins = (highest > stats.argmax_logit) | ((highest == stats.argmax_logit) & (column < stats.argmax))
            stats = replaced(stats, "argmax", tl.where(wins, column, stats.argmax))
            stats = replaced(stats, "argmax_logit", tl.where(wins, highest, stats.argmax_logit))
        row_stats = stats

    CHOSEN: tl.constexpr = without_close_sums(FEATURES.partial)
    terms = terms_of(row_stats, in_fp32(blocks[0]), token, objective, FEATURES)
    for i in tl.static_range(1, len(blocks)):
        terms = added(terms, terms_of(row_stats, in_fp32(blocks[i]), token, objective, FEATURES), CHOSEN)
    return summed(terms, stats, 1, CHOSEN) if FIRST else added(stats, summed(terms, stats, 1, CHOSEN), CHOSEN)
