"""Gathering statistics from logits, block by block in each lane.

A block is [lanes, width]. In a wide row a lane is a thread, and a block has one column and one mask for each lane's
vector. Otherwise a lane is a row, and there is a column for each logit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Array, Pair, Statistics
from .divergence import (
    close_terms,
    exact_log_ratio,
    mixture_terms,
    scale_of_q,
    sides,
    usual_gap,
)
from .numerics import (
    INF,
    INTERPRETED,
    halves_of,
    maximum_or_nan,
    number,
    packed_maximum,
    packs,
    widened,
)
from .statistics import NO_COLUMN, added, recentred, replaced, summed, usual
from .transform import capped, capped_in_pairs, exponential, floored


class Block(NamedTuple):
    """Its values keep the dtype that they were loaded in until they are used, which halves the registers they hold."""

    logits: Array  # -inf wherever nothing was read
    paired: Array  # the probabilities, or the teacher's logits
    weights: Array
    inside: Array
    column: Array


@triton.jit
def in_fp32(block):
    return Block(widened(block[0]), widened(block[1]), widened(block[2]), block[3], block[4])


@triton.jit
def by_column(values, column):
    return tl.sum(values, 1, keep_dims=True) if column.shape[1] == 1 else values


@triton.jit
def products_by_column(a, b, column):
    """`by_column(a * b)`, in one instruction a product."""
    if INTERPRETED or column.shape[1] > 1 or a.shape[1] == 1:
        total = by_column(a * b, column)
    else:
        total = plus_products(tl.zeros([a.shape[0], 1], tl.float32), a, b)
    return total


@triton.jit
def plus_products(total, a, b):
    if a.shape[1] == 1:
        total = tl.fma(a, b, total)
    else:
        a_left, a_right = halves_of(a)
        b_left, b_right = halves_of(b)
        total = plus_products(plus_products(total, a_left, b_left), a_right, b_right)
    return total


@triton.jit
def highest_pair(values):
    """Of each lane's half-precision values, the highest in an even column and the highest in an odd one."""
    if values.shape[1] == 2:
        pair = values
    else:
        left, right = halves_of(values)
        pair = highest_pair(packed_maximum(left, right))
    return pair


@triton.jit
def highest_by_column(values, column, NAN: tl.constexpr):
    """With `NAN`, that counts as +inf: torch.argmax takes it for the highest value, and tl.max would drop it."""
    if column.shape[1] == 1 and packs(values):
        values = highest_pair(values)
    values = widened(values)
    if NAN and (INTERPRETED or column.shape[1] > 1):  # in the interpreter, a reduction of our own is a Python loop
        values = tl.where(values == values, values, INF)
    if column.shape[1] == 1:
        if NAN and not INTERPRETED:
            values = tl.reduce(values, 1, maximum_or_nan, keep_dims=True)
            values = tl.where(values == values, values, INF)
        else:
            values = tl.max(values, 1, keep_dims=True)
    return values


@triton.jit
def highest_in(blocks, TEACHER: tl.constexpr, NAN: tl.constexpr):
    """Each lane's highest logit, and the first column that has it."""
    tops, leading = (), Block(*blocks[0])
    values = leading.paired if TEACHER else leading.logits
    if leading.column.shape[1] == 1 and packs(values) and not NAN:  # no column is wanted, so blocks can be combined
        for i in tl.static_range(1, len(blocks)):
            values = packed_maximum(values, Block(*blocks[i]).paired if TEACHER else Block(*blocks[i]).logits)
        tops = (highest_by_column(values, leading.column, NAN),)
    else:
        for i in tl.static_range(len(blocks)):
            block = Block(*blocks[i])
            tops += (highest_by_column(block.paired if TEACHER else block.logits, block.column, NAN),)
    highest = tops[0]
    for i in tl.static_range(1, len(tops)):
        highest = tl.maximum(highest, tops[i])
    highest = tl.max(highest, 1, keep_dims=True)
    first = tl.full(tops[0].shape, NO_COLUMN, tl.int32)
    if NAN:
        for i in tl.static_range(len(blocks) - 1, -1, -1):
            block = Block(*blocks[i])
            first = tl.where((tops[i] == highest) & block.inside, block.column, first)
    return highest, tl.min(first, 1, keep_dims=True)


@triton.jit
def capped_block(x, block, tanh_scale, softmax_scale):
    in_vectors: tl.constexpr = block.column.shape[1] < x.shape[1]
    return capped_in_pairs(x, tanh_scale, softmax_scale) if in_vectors else capped(x, tanh_scale)


@triton.jit
def pair_of(u, block, objective):
    """`u` is the student's capped block."""
    v = capped_block(block.paired, block, objective.teacher_tanh_scale, objective.teacher_scale)
    return Pair(u, v, block.logits, block.paired)


@triton.jit
def max_inside(row_max, block, tanh_scale):
    """A softcap makes the padding's -inf finite. From an infinite row_max, its exponential is zero all the same."""
    return row_max if tanh_scale is None else tl.where(block.inside, row_max, INF)


@triton.jit
def softmax_terms(s, block, u, e, token, F: tl.constexpr):
    """What a block adds to the sums of a cross-entropy, given `e`, its exponentials from `s.row_max`."""
    centred, w, column = u - s.row_max, block.weights, block.column
    if F.labels and column.shape[1] == e.shape[1]:  # a wide row's label is never among its vectors
        e = tl.where(column == token.label, 0.0, e)
    q = block.paired
    expected = tl.where(q == 0.0, 0.0, centred) * q  # 0 * -inf counts as 0
    return Statistics(
        row_max=s.row_max, sumexp=by_column(e, column), weighted_mass=by_column(w * q, column),
        class_mass=tl.where(block.inside, by_column(w, column), 0.0),
        teacher_max=s.teacher_max, teacher_sumexp=s.teacher_sumexp, student_sumexp=s.student_sumexp, kl=s.kl,
        excess=s.excess, close_kl=s.close_kl, overlap=s.overlap, mean_surplus=s.mean_surplus,
        student_to_mixture=s.student_to_mixture, teacher_to_mixture=s.teacher_to_mixture,
        target_sum=by_column(expected, column), target_mass=by_column(q, column),
        weighted_sum=by_column(w * expected, column),
        class_sum=tl.where(block.inside, by_column(w * centred, column), 0.0),
        moment=products_by_column(e, floored(centred, token.softmax_scale), column), sumsq=products_by_column(e, e, column),
        argmax_logit=s.argmax_logit, argmax=s.argmax,
    )  # fmt: skip


@triton.jit
def divergence_terms(pair, s, block, objective, F: tl.constexpr):
    """The student's and the teacher's exponentials, and their `usual_gap`, or zero where p is."""
    student = pair.student - max_inside(s.row_max, block, objective.tanh_scale)
    teacher = pair.teacher - max_inside(s.teacher_max, block, objective.teacher_tanh_scale)
    gap = usual_gap(student, teacher, objective, F)
    student = exponential(student, number(objective.student_scale))
    teacher = exponential(teacher, number(objective.teacher_scale))
    p, _ = sides(student, teacher, F)
    return student, teacher, tl.where(p > 0.0, gap, 0.0)


@triton.jit
def terms_of(s, block, token, objective, F: tl.constexpr):
    """What a block adds to each sum. While `F.mixing`, `s` is that of the whole row."""
    u = capped_block(block.logits, block, objective.tanh_scale, objective.softmax_scale)
    row_max, column, terms = max_inside(s.row_max, block, objective.tanh_scale), block.column, s
    if (F.labels or F.soft) and not F.mixing:
        e = exponential(u - row_max, token.softmax_scale)
        terms = softmax_terms(s, block, u, e, token, F)
    if F.kl or F.mixture:
        pair = pair_of(u, block, objective)
        if F.mixing:
            _, surplus, from_student, from_teacher = mixture_terms(pair, s, objective, F)
            terms = replaced(terms, "mean_surplus", tl.where(block.inside, by_column(surplus, column), 0.0))
            terms = replaced(terms, "student_to_mixture", tl.where(block.inside, by_column(from_student, column), 0.0))
            terms = replaced(terms, "teacher_to_mixture", tl.where(block.inside, by_column(from_teacher, column), 0.0))
        else:
            student, teacher, gap = divergence_terms(pair, s, block, objective, F)
            p, _ = sides(student, teacher, F)
            moment = student * floored(u - s.row_max, number(objective.student_scale))
            terms = replaced(terms, "student_sumexp", by_column(student, column))
            terms = replaced(terms, "teacher_sumexp", by_column(teacher, column))
            terms = replaced(terms, "moment", by_column(moment, column))
            terms = replaced(terms, "kl", products_by_column(p, gap, column) * -scale_of_q(objective, F))
            terms = replaced(terms, "overlap", by_column(tl.sqrt(student * teacher), column))
    return terms


@triton.jit
def close_sums(s, block, objective, F: tl.constexpr):
    """What a block adds to each lane's `excess` and `close_kl`, from the assumed_max of `s`."""
    block = in_fp32(block)
    pair = pair_of(capped_block(block.logits, block, objective.tanh_scale, objective.softmax_scale), block, objective)
    student, teacher, gap = divergence_terms(pair, s, block, objective, F)
    p, q = sides(student, teacher, F)
    excess, close_kl = close_terms(p, q, exact_log_ratio(pair, s, objective, F), p * gap * -scale_of_q(objective, F))
    return tl.sum(excess, 1, keep_dims=True), tl.sum(close_kl, 1, keep_dims=True)


@triton.jit
def absorb(s, blocks, whole, token, objective, FIRST: tl.constexpr, F: tl.constexpr):
    """Add a tuple of blocks to each lane's statistics, which are empty if `FIRST`. `whole` is for `F.mixing`."""
    if not F.mixing:
        highest, column = highest_in(blocks, False, F.argmax)
        row_max, teacher_max = tl.maximum(s.row_max, capped(highest, objective.tanh_scale)), s.teacher_max
        if F.kl or F.mixture:
            teacher_highest, _ = highest_in(blocks, True, False)
            teacher_max = tl.maximum(teacher_max, capped(teacher_highest, objective.teacher_tanh_scale))
        if FIRST:
            s = replaced(replaced(s, "row_max", row_max), "teacher_max", teacher_max)
        else:
            s, _ = recentred(s, row_max, teacher_max, token.softmax_scale, objective, F)
        if F.argmax:
            wins = (highest > s.argmax_logit) | ((highest == s.argmax_logit) & (column < s.argmax))
            s = replaced(s, "argmax", tl.where(wins, column, s.argmax))
            s = replaced(s, "argmax_logit", tl.where(wins, highest, s.argmax_logit))
        whole = s

    CHOSEN: tl.constexpr = usual(F.gathered)
    terms = terms_of(whole, in_fp32(blocks[0]), token, objective, F)
    for i in tl.static_range(1, len(blocks)):
        terms = added(terms, terms_of(whole, in_fp32(blocks[i]), token, objective, F), CHOSEN)
    return summed(terms, s, 1, CHOSEN) if FIRST else added(s, summed(terms, s, 1, CHOSEN), CHOSEN)
