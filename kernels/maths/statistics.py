"""The statistics of a row: gathered block by block in each lane, then merged across lanes, parts or shards.

A block is [lanes, width]. In a wide row a lane is a thread, and a block has one column and one mask for each lane's
vector. Otherwise a lane is a row, and there is a column for each logit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import features
from ..arguments import Array, Pair, Statistics
from .divergence import (
    are_close,
    close_terms,
    exact_log_ratio,
    for_any_row,
    gain_of_q,
    mixture_terms,
    recentred_close_sums,
    sides,
    times,
    usual_gap,
)
from .numerics import (
    INF,
    INTERPRETED,
    LOWEST,
    exp,
    halves_of,
    maximum_or_nan,
    number,
    packed_maximum,
    packs,
    widened,
)
from .transform import exponential, floored, squashed, squashed_in_pairs

NAMES = tl.constexpr(Statistics._fields)
FIELDS = tl.constexpr(len(Statistics._fields))
SUMS = tl.constexpr(features.SUMS)
CLOSE_SUMS = tl.constexpr(features.CLOSE_SUMS)
NO_COLUMN = tl.constexpr(2**30)  # leaves room to add a column to it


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
def empty_statistics(zero):
    lowest, column = zero + LOWEST, tl.full(zero.shape, NO_COLUMN, tl.int32)
    return Statistics(
        peak=lowest, sumexp=zero, weighted_mass=zero, class_mass=zero, teacher_peak=lowest, teacher_sumexp=zero,
        student_sumexp=zero, kl=zero, excess=zero, close_kl=zero, overlap=zero, mean_surplus=zero,
        student_to_mixture=zero, teacher_to_mixture=zero, target_sum=zero, target_mass=zero, weighted_sum=zero,
        class_sum=zero, moment=zero, sumsq=zero, maxval=zero - INF, argmax=column,
    )  # fmt: skip


@triton.constexpr_function
def position(name):
    return list(NAMES.value).index(name)


@triton.constexpr_function
def has(fields, index):
    return fields >> index & 1 == 1


@triton.constexpr_function
def has_sum(fields, index):
    return (fields & SUMS.value) >> index & 1 == 1


@triton.constexpr_function
def sums_before(fields, index):
    return (fields & SUMS.value & (1 << index) - 1).bit_count()


@triton.constexpr_function
def usual(fields):
    """Without the close sums, which are gathered apart and only where they are needed."""
    return fields & ~CLOSE_SUMS.value


@triton.jit
def replaced(s, NAME: tl.constexpr, value):
    fields = ()
    for i in tl.static_range(FIELDS):
        fields += (value if i == position(NAME) else s[i],)
    return Statistics(*fields)


@triton.jit
def overlaid(s, other, CHOSEN: tl.constexpr):
    fields = ()
    for i in tl.static_range(FIELDS):
        fields += (other[i] if has(CHOSEN, i) else s[i],)
    return Statistics(*fields)


@triton.jit
def added(s, terms, CHOSEN: tl.constexpr):
    """`s`, with `terms` added to those of its sums that are `CHOSEN`."""
    fields = ()
    for i in tl.static_range(FIELDS):
        fields += (s[i] + terms[i] if has_sum(CHOSEN, i) else s[i],)
    return Statistics(*fields)


@triton.jit
def add_two(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def add_three(a, b, c, other_a, other_b, other_c):
    return a + other_a, b + other_b, c + other_c


@triton.jit
def sums_of(blocks, AXIS: tl.constexpr):
    """The sum of each. Sums of everything go a few at a time, because those share the barriers between warps."""
    TOGETHER: tl.constexpr = 1 if INTERPRETED or AXIS is not None else 3
    sums = ()
    for i in tl.static_range(0, len(blocks), TOGETHER):
        if TOGETHER == 1 or i + 1 == len(blocks):
            sums += (tl.sum(blocks[i], AXIS, keep_dims=AXIS is not None),)
        elif i + 2 == len(blocks):
            sums += tl.reduce((blocks[i], blocks[i + 1]), None, add_two)
        else:
            sums += tl.reduce((blocks[i], blocks[i + 1], blocks[i + 2]), None, add_three)
    return sums


@triton.jit
def summed(terms, others, AXIS: tl.constexpr, CHOSEN: tl.constexpr):
    """The sums that are `CHOSEN`, along `AXIS` or else of everything. The other fields are from `others`."""
    chosen, fields = (), ()
    for i in tl.static_range(FIELDS):
        if has_sum(CHOSEN, i):
            chosen += (terms[i],)
    sums = sums_of(chosen, AXIS)
    for i in tl.static_range(FIELDS):
        fields += (sums[sums_before(CHOSEN, i)] if has_sum(CHOSEN, i) else others[i],)
    return Statistics(*fields)


@triton.jit
def recentred(s, peak, teacher_peak, gain, objective, F: tl.constexpr):
    """The usual sums, measured from higher peaks. Also how far p has dropped, for `recentred_close_sums`."""
    drop = tl.maximum(s.peak - peak, LOWEST)
    shrink = exponential(drop, gain)
    student_drop, teacher_drop, moment = drop, drop, s.moment * shrink + s.sumexp * shrink * drop
    p_drop, kl = drop, s.kl
    if F.kl or F.mixture:
        student_drop = drop * number(objective.student_gain)
        teacher_drop = (s.teacher_peak - teacher_peak) * number(objective.teacher_gain)
        moment = s.moment * exp(student_drop) + s.student_sumexp * exp(student_drop) * drop
        p_drop, q_drop = sides(student_drop, teacher_drop, F)
        p, _ = sides(s.student_sumexp, s.teacher_sumexp, F)
        kl = times(exp(p_drop), s.kl + times(p, p_drop - q_drop))
    moved = Statistics(
        peak=peak, sumexp=s.sumexp * shrink, weighted_mass=s.weighted_mass, class_mass=s.class_mass,
        teacher_peak=teacher_peak, teacher_sumexp=s.teacher_sumexp * exp(teacher_drop),
        student_sumexp=s.student_sumexp * exp(student_drop), kl=kl, excess=s.excess, close_kl=s.close_kl,
        overlap=s.overlap * exp(0.5 * student_drop + 0.5 * teacher_drop), mean_surplus=s.mean_surplus,
        student_to_mixture=s.student_to_mixture, teacher_to_mixture=s.teacher_to_mixture,
        target_sum=s.target_sum + s.target_mass * drop, target_mass=s.target_mass,
        weighted_sum=s.weighted_sum + s.weighted_mass * drop, class_sum=s.class_sum + s.class_mass * drop,
        moment=moment, sumsq=s.sumsq * shrink * shrink,
        maxval=s.maxval, argmax=s.argmax,
    )  # fmt: skip
    return moved, p_drop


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
def squashed_block(x, block, squash, gain):
    in_vectors: tl.constexpr = block.column.shape[1] < x.shape[1]
    return squashed_in_pairs(x, squash, gain) if in_vectors else squashed(x, squash)


@triton.jit
def pair_of(u, block, objective):
    """`u` is the student's squashed block."""
    v = squashed_block(block.paired, block, objective.teacher_squash, objective.teacher_gain)
    return Pair(u, v, block.logits, block.paired)


@triton.jit
def peak_inside(peak, block, squash):
    """A softcap makes the padding's -inf finite. From an infinite peak, its exponential is zero all the same."""
    return peak if squash is None else tl.where(block.inside, peak, INF)


@triton.jit
def softmax_terms(s, block, u, e, token, F: tl.constexpr):
    """What a block adds to the sums of a cross-entropy, given `e`, its exponentials from `s.peak`."""
    centred, w, column = u - s.peak, block.weights, block.column
    if F.labels and column.shape[1] == e.shape[1]:  # a wide row's label is never among its vectors
        e = tl.where(column == token.label, 0.0, e)
    q = block.paired
    expected = tl.where(q == 0.0, 0.0, centred) * q  # 0 * -inf counts as 0
    return Statistics(
        peak=s.peak, sumexp=by_column(e, column), weighted_mass=by_column(w * q, column),
        class_mass=tl.where(block.inside, by_column(w, column), 0.0),
        teacher_peak=s.teacher_peak, teacher_sumexp=s.teacher_sumexp, student_sumexp=s.student_sumexp, kl=s.kl,
        excess=s.excess, close_kl=s.close_kl, overlap=s.overlap, mean_surplus=s.mean_surplus,
        student_to_mixture=s.student_to_mixture, teacher_to_mixture=s.teacher_to_mixture,
        target_sum=by_column(expected, column), target_mass=by_column(q, column),
        weighted_sum=by_column(w * expected, column),
        class_sum=tl.where(block.inside, by_column(w * centred, column), 0.0),
        moment=products_by_column(e, floored(centred, token.gain), column), sumsq=products_by_column(e, e, column),
        maxval=s.maxval, argmax=s.argmax,
    )  # fmt: skip


@triton.jit
def divergence_terms(pair, s, block, objective, F: tl.constexpr):
    """The student's and the teacher's exponentials, and their `usual_gap`, or zero where p is."""
    student = pair.student - peak_inside(s.peak, block, objective.squash)
    teacher = pair.teacher - peak_inside(s.teacher_peak, block, objective.teacher_squash)
    gap = usual_gap(student, teacher, objective, F)
    student = exponential(student, number(objective.student_gain))
    teacher = exponential(teacher, number(objective.teacher_gain))
    p, _ = sides(student, teacher, F)
    return student, teacher, tl.where(p > 0.0, gap, 0.0)


@triton.jit
def terms_of(s, block, token, objective, F: tl.constexpr):
    """What a block adds to each sum. While `F.mixing`, `s` is that of the whole row."""
    u = squashed_block(block.logits, block, objective.squash, objective.gain)
    peak, column, terms = peak_inside(s.peak, block, objective.squash), block.column, s
    if (F.labels or F.soft) and not F.mixing:
        e = exponential(u - peak, token.gain)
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
            moment = student * floored(u - s.peak, number(objective.student_gain))
            terms = replaced(terms, "student_sumexp", by_column(student, column))
            terms = replaced(terms, "teacher_sumexp", by_column(teacher, column))
            terms = replaced(terms, "moment", by_column(moment, column))
            terms = replaced(terms, "kl", products_by_column(p, gap, column) * -gain_of_q(objective, F))
            terms = replaced(terms, "overlap", by_column(tl.sqrt(student * teacher), column))
    return terms


@triton.jit
def close_sums(s, block, objective, F: tl.constexpr):
    """What a block adds to each lane's `excess` and `close_kl`, from the peaks of `s`."""
    block = in_fp32(block)
    pair = pair_of(squashed_block(block.logits, block, objective.squash, objective.gain), block, objective)
    student, teacher, gap = divergence_terms(pair, s, block, objective, F)
    p, q = sides(student, teacher, F)
    excess, close_kl = close_terms(p, q, exact_log_ratio(pair, s, objective, F), p * gap * -gain_of_q(objective, F))
    return tl.sum(excess, 1, keep_dims=True), tl.sum(close_kl, 1, keep_dims=True)


@triton.jit
def with_close_sums(s, excess, close_kl):
    return replaced(replaced(s, "excess", excess), "close_kl", close_kl)


@triton.jit
def with_rough_close_sums(s, F: tl.constexpr):
    """Unless the sides are close, the usual sums give them well enough."""
    p, q = sides(s.student_sumexp, s.teacher_sumexp, F)
    return with_close_sums(s, q - p, s.kl + (q - p))


@triton.jit
def absorb(s, blocks, whole, token, objective, FIRST: tl.constexpr, F: tl.constexpr):
    """Add a tuple of blocks to each lane's statistics, which are empty if `FIRST`. `whole` is for `F.mixing`."""
    if not F.mixing:
        highest, column = highest_in(blocks, False, F.argmax)
        peak, teacher_peak = tl.maximum(s.peak, squashed(highest, objective.squash)), s.teacher_peak
        if F.kl or F.mixture:
            teacher_highest, _ = highest_in(blocks, True, False)
            teacher_peak = tl.maximum(teacher_peak, squashed(teacher_highest, objective.teacher_squash))
        if FIRST:
            s = replaced(replaced(s, "peak", peak), "teacher_peak", teacher_peak)
        else:
            s, _ = recentred(s, peak, teacher_peak, token.gain, objective, F)
        if F.argmax:
            wins = (highest > s.maxval) | ((highest == s.maxval) & (column < s.argmax))
            s = replaced(s, "argmax", tl.where(wins, column, s.argmax))
            s = replaced(s, "maxval", tl.where(wins, highest, s.maxval))
        whole = s

    CHOSEN: tl.constexpr = usual(F.gathered)
    terms = terms_of(whole, in_fp32(blocks[0]), token, objective, F)
    for i in tl.static_range(1, len(blocks)):
        terms = added(terms, terms_of(whole, in_fp32(blocks[i]), token, objective, F), CHOSEN)
    return summed(terms, s, 1, CHOSEN) if FIRST else added(s, summed(terms, s, 1, CHOSEN), CHOSEN)


@triton.jit
def merged(parts, gain, objective, AXIS: tl.constexpr, CHOSEN: tl.constexpr, F: tl.constexpr):
    """The `CHOSEN` statistics of parts that lie along `AXIS`. Without one, all are of one row, and give scalars.

    Not for a kernel that fuses multiplications with additions: each thread would get a slightly different total.
    """
    return merged_at(parts, tl.max(parts.peak, AXIS, keep_dims=AXIS is not None), gain, objective, AXIS, CHOSEN, F)


@triton.jit
def merged_at(parts, peak, gain, objective, AXIS: tl.constexpr, CHOSEN: tl.constexpr, F: tl.constexpr):
    KEEP: tl.constexpr = AXIS is not None
    whole = empty_statistics(tl.full([parts.peak.shape[0], 1] if KEEP else [], 0.0, tl.float32))
    if has(CHOSEN, position("peak")):
        whole = replaced(whole, "peak", peak)
    if has(CHOSEN, position("teacher_peak")):
        whole = replaced(whole, "teacher_peak", tl.max(parts.teacher_peak, AXIS, keep_dims=KEEP))
    if has(CHOSEN, position("argmax")):
        maxval = tl.max(parts.maxval, AXIS, keep_dims=KEEP)
        argmax = tl.min(tl.where(parts.maxval == maxval, parts.argmax, NO_COLUMN), AXIS, keep_dims=KEEP)
        whole = replaced(replaced(whole, "maxval", maxval), "argmax", argmax)
    moved, p_drop = recentred(parts, whole.peak, whole.teacher_peak, gain, objective, F)
    whole = summed(moved, whole, AXIS, usual(CHOSEN))
    if has(CHOSEN, position("excess")):
        excess, close_kl = whole.excess, whole.close_kl
        if for_any_row(are_close(whole, F)):
            excesses, close_kls = recentred_close_sums(parts, moved, p_drop, objective, F)
            excess, close_kl = tl.sum(excesses, AXIS, keep_dims=KEEP), tl.sum(close_kls, AXIS, keep_dims=KEEP)
        whole = with_close_sums(whole, excess, close_kl)
    return whole


@triton.jit
def with_label(s, label, token, objective, F: tl.constexpr):
    """Gathered statistics, with a one-hot target. That needs no sum: `label` is its logit and its weight."""
    if F.labels:
        logit, weight = label
        owned = token.label >= 0
        centred, mass = tl.where(owned, squashed(logit, objective.squash) - s.peak, 0.0), tl.where(owned, weight, 0.0)
        s = replaced(replaced(s, "target_sum", centred), "target_mass", owned.to(tl.float32))
        s = replaced(replaced(s, "weighted_sum", mass * centred), "weighted_mass", mass)
    return s
