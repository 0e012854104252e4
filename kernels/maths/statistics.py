"""The statistics of a row: gathered block by block in each lane, then merged across lanes, parts or shards.

A block is [lanes, width]. In a wide row a lane is a thread, and a block has one column and one mask for each lane's
vector. Otherwise a lane is a row, and there is a column for each logit.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .. import features
from ..arguments import Array, Statistics
from .divergence import kl_term, log_ratio, mixture_terms, normalised, regrouped, sides
from .numerics import INF, INTERPRETED, LOWEST, exp, maximum_or_nan, number, packs, packed_maximum, widened
from .transform import exponential, floored, squashed, squashed_in_pairs

NAMES = tl.constexpr(Statistics._fields)
FIELDS = tl.constexpr(len(Statistics._fields))
SUMS = tl.constexpr(features.SUMS)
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
        student_sumexp=zero, kl=zero, student_to_mixture=zero, teacher_to_mixture=zero, target_sum=zero,
        target_mass=zero, weighted_sum=zero, class_sum=zero, moment=zero, sumsq=zero, maxval=zero - INF, argmax=column,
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
def without(fields, index):
    return fields & ~(1 << index)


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
def summed(terms, others, AXIS: tl.constexpr, CHOSEN: tl.constexpr):
    """The sums that are `CHOSEN`, along `AXIS` or else of everything. The other fields are from `others`."""
    fields = ()
    for i in tl.static_range(FIELDS):
        if has_sum(CHOSEN, i):
            fields += (tl.sum(terms[i], AXIS, keep_dims=AXIS is not None),)
        else:
            fields += (others[i],)
    return Statistics(*fields)


@triton.jit
def recentred(s, peak, teacher_peak, gain, objective, F: tl.constexpr):
    """The same sums, measured from higher peaks. Also returns how far each side has dropped, for `regrouped`."""
    drop = tl.maximum(s.peak - peak, LOWEST)
    shrink = exponential(drop, gain)
    student_drop, teacher_drop, moment = drop, drop, s.moment * shrink + s.sumexp * shrink * drop
    if F.kl or F.mixture:
        student_drop = drop * number(objective.student_gain)
        teacher_drop = (s.teacher_peak - teacher_peak) * number(objective.teacher_gain)
        moment = s.moment * exp(student_drop) + s.student_sumexp * exp(student_drop) * drop
    moved = Statistics(
        peak=peak, sumexp=s.sumexp * shrink, weighted_mass=s.weighted_mass, class_mass=s.class_mass,
        teacher_peak=teacher_peak, teacher_sumexp=s.teacher_sumexp * exp(teacher_drop),
        student_sumexp=s.student_sumexp * exp(student_drop), kl=s.kl,
        student_to_mixture=s.student_to_mixture, teacher_to_mixture=s.teacher_to_mixture,
        target_sum=s.target_sum + s.target_mass * drop, target_mass=s.target_mass,
        weighted_sum=s.weighted_sum + s.weighted_mass * drop, class_sum=s.class_sum + s.class_mass * drop,
        moment=moment, sumsq=s.sumsq * shrink * shrink,
        maxval=s.maxval, argmax=s.argmax,
    )  # fmt: skip
    return moved, student_drop, teacher_drop


@triton.jit
def by_column(values, column):
    return tl.sum(values, 1, keep_dims=True) if column.shape[1] == 1 else values


@triton.jit
def highest_pair(values):
    """Of each lane's half-precision values, the highest in an even column and the highest in an odd one."""
    if values.shape[1] == 2:
        pair = values
    else:
        halves = tl.reshape(values, [values.shape[0], 2, values.shape[1] // 2])
        left, right = tl.split(tl.permute(halves, [0, 2, 1]))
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
        student_to_mixture=s.student_to_mixture, teacher_to_mixture=s.teacher_to_mixture,
        target_sum=by_column(expected, column), target_mass=by_column(q, column),
        weighted_sum=by_column(w * expected, column),
        class_sum=tl.where(block.inside, by_column(w * centred, column), 0.0),
        moment=by_column(e * floored(centred, token.gain), column), sumsq=by_column(e * e, column),
        maxval=s.maxval, argmax=s.argmax,
    )  # fmt: skip


@triton.jit
def terms_of(s, block, token, objective, F: tl.constexpr):
    """What a block adds to each sum. While `F.mixing`, `s` is that of the whole row."""
    u = squashed_block(block.logits, block, objective.squash, objective.gain)
    peak, column, terms = peak_inside(s.peak, block, objective.squash), block.column, s
    if (F.labels or F.soft) and not F.mixing:
        e = exponential(u - peak, token.gain)
        terms = softmax_terms(s, block, u, e, token, F)
    if F.kl or F.mixture:
        v = squashed_block(block.paired, block, objective.teacher_squash, objective.teacher_gain)
        if F.mixing:
            from_student, from_teacher = mixture_terms(u, v, s, objective)
            terms = replaced(terms, "student_to_mixture", tl.where(block.inside, by_column(from_student, column), 0.0))
            terms = replaced(terms, "teacher_to_mixture", tl.where(block.inside, by_column(from_teacher, column), 0.0))
        else:
            teacher_peak = peak_inside(s.teacher_peak, block, objective.teacher_squash)
            student = (u - peak) * number(objective.student_gain)
            teacher = (v - teacher_peak) * number(objective.teacher_gain)
            log_p, log_q = sides(student, teacher, F)
            terms = replaced(terms, "student_sumexp", by_column(exp(student), column))
            moment = exp(student) * floored(u - s.peak, number(objective.student_gain))
            terms = replaced(terms, "moment", by_column(moment, column))
            terms = replaced(terms, "teacher_sumexp", by_column(exp(teacher), column))
            terms = replaced(terms, "kl", by_column(kl_term(exp(log_p), exp(log_q), log_q - log_p), column))
    return terms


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
            moved, student_drop, teacher_drop = recentred(s, peak, teacher_peak, token.gain, objective, F)
            s = replaced(moved, "kl", regrouped(s, student_drop, teacher_drop, 0.0, F)) if F.kl else moved
        if F.argmax:
            wins = (highest > s.maxval) | ((highest == s.maxval) & (column < s.argmax))
            s = replaced(s, "argmax", tl.where(wins, column, s.argmax))
            s = replaced(s, "maxval", tl.where(wins, highest, s.maxval))
        whole = s

    terms = terms_of(whole, in_fp32(blocks[0]), token, objective, F)
    for i in tl.static_range(1, len(blocks)):
        terms = added(terms, terms_of(whole, in_fp32(blocks[i]), token, objective, F), F.gathered)
    s = summed(terms, s, 1, F.gathered) if FIRST else added(s, summed(terms, s, 1, F.gathered), F.gathered)
    if F.kl:
        s = replaced(s, "kl", normalised(s.kl, s.student_sumexp, s.teacher_sumexp, F))
    return s


@triton.jit
def settled(values):
    """Keeps a product from being fused into a sum's first step, which gives each thread a slightly different total."""
    return values + 0.0


@triton.jit
def merged(parts, gain, objective, AXIS: tl.constexpr, CHOSEN: tl.constexpr, F: tl.constexpr):
    """The `CHOSEN` statistics of parts that lie along `AXIS`. Without one, all are of one row, and give scalars."""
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
    moved, student_drop, teacher_drop = recentred(parts, whole.peak, whole.teacher_peak, gain, objective, F)
    terms = ()
    for i in tl.static_range(FIELDS):
        terms += (settled(moved[i]),)
    whole = summed(Statistics(*terms), whole, AXIS, without(CHOSEN, position("kl")))
    if has(CHOSEN, position("kl")):
        _, q = sides(whole.student_sumexp, whole.teacher_sumexp, F)
        ratio = tl.where(q > 0.0, log_ratio(whole.student_sumexp, whole.teacher_sumexp, F), 0.0)
        kl = tl.sum(settled(regrouped(parts, student_drop, teacher_drop, ratio, F)), AXIS, keep_dims=KEEP)
        whole = replaced(whole, "kl", kl)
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
