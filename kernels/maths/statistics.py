"""The statistics of a row: the record, and how those of lanes, parts or shards merge. `gathering.py` makes them."""

import triton
import triton.language as tl

from .. import features
from ..arguments import Statistics
from .divergence import (
    are_close,
    for_any_row,
    recentred_close_sums,
    sides,
    times,
)
from .numerics import (
    INF,
    INTERPRETED,
    LOWEST,
    exp,
    number,
)
from .transform import capped, exponential

NAMES = tl.constexpr(Statistics._fields)
FIELDS = tl.constexpr(len(Statistics._fields))
SUMS = tl.constexpr(features.SUMS)
CLOSE_SUMS = tl.constexpr(features.CLOSE_SUMS)
NO_COLUMN = tl.constexpr(2**30)  # leaves room to add a column to it


@triton.jit
def empty_statistics(zero):
    lowest, column = zero + LOWEST, tl.full(zero.shape, NO_COLUMN, tl.int32)
    return Statistics(
        row_max=lowest, sumexp=zero, weighted_mass=zero, class_mass=zero, teacher_max=lowest, teacher_sumexp=zero,
        student_sumexp=zero, kl=zero, excess=zero, close_kl=zero, overlap=zero, mean_surplus=zero,
        student_to_mixture=zero, teacher_to_mixture=zero, target_sum=zero, target_mass=zero, weighted_sum=zero,
        class_sum=zero, moment=zero, sumsq=zero, argmax_logit=zero - INF, argmax=column,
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
def recentred(s, row_max, teacher_max, softmax_scale, objective, F: tl.constexpr):
    """The usual sums, measured from higher assumed_max. Also how far p has dropped, for `recentred_close_sums`."""
    drop = tl.maximum(s.row_max - row_max, LOWEST)
    shrink = exponential(drop, softmax_scale)
    student_drop, teacher_drop, moment = drop, drop, s.moment * shrink + s.sumexp * shrink * drop
    p_drop, kl = drop, s.kl
    if F.kl or F.mixture:
        student_drop = drop * number(objective.student_scale)
        teacher_drop = (s.teacher_max - teacher_max) * number(objective.teacher_scale)
        moment = s.moment * exp(student_drop) + s.student_sumexp * exp(student_drop) * drop
        p_drop, q_drop = sides(student_drop, teacher_drop, F)
        p, _ = sides(s.student_sumexp, s.teacher_sumexp, F)
        kl = times(exp(p_drop), s.kl + times(p, p_drop - q_drop))
    moved = Statistics(
        row_max=row_max, sumexp=s.sumexp * shrink, weighted_mass=s.weighted_mass, class_mass=s.class_mass,
        teacher_max=teacher_max, teacher_sumexp=s.teacher_sumexp * exp(teacher_drop),
        student_sumexp=s.student_sumexp * exp(student_drop), kl=kl, excess=s.excess, close_kl=s.close_kl,
        overlap=s.overlap * exp(0.5 * student_drop + 0.5 * teacher_drop), mean_surplus=s.mean_surplus,
        student_to_mixture=s.student_to_mixture, teacher_to_mixture=s.teacher_to_mixture,
        target_sum=s.target_sum + s.target_mass * drop, target_mass=s.target_mass,
        weighted_sum=s.weighted_sum + s.weighted_mass * drop, class_sum=s.class_sum + s.class_mass * drop,
        moment=moment, sumsq=s.sumsq * shrink * shrink,
        argmax_logit=s.argmax_logit, argmax=s.argmax,
    )  # fmt: skip
    return moved, p_drop


@triton.jit
def with_close_sums(s, excess, close_kl):
    return replaced(replaced(s, "excess", excess), "close_kl", close_kl)


@triton.jit
def with_rough_close_sums(s, F: tl.constexpr):
    """Unless the sides are close, the usual sums give them well enough."""
    p, q = sides(s.student_sumexp, s.teacher_sumexp, F)
    return with_close_sums(s, q - p, s.kl + (q - p))


@triton.jit
def merged(parts, softmax_scale, objective, AXIS: tl.constexpr, CHOSEN: tl.constexpr, F: tl.constexpr):
    """The `CHOSEN` statistics of parts that lie along `AXIS`. Without one, all are of one row, and give scalars.

    Not for a kernel that fuses multiplications with additions: each thread would get a slightly different total.
    """
    return merged_at(
        parts, tl.max(parts.row_max, AXIS, keep_dims=AXIS is not None), softmax_scale, objective, AXIS, CHOSEN, F
    )


@triton.jit
def merged_at(parts, row_max, softmax_scale, objective, AXIS: tl.constexpr, CHOSEN: tl.constexpr, F: tl.constexpr):
    KEEP: tl.constexpr = AXIS is not None
    whole = empty_statistics(tl.full([parts.row_max.shape[0], 1] if KEEP else [], 0.0, tl.float32))
    if has(CHOSEN, position("row_max")):
        whole = replaced(whole, "row_max", row_max)
    if has(CHOSEN, position("teacher_max")):
        whole = replaced(whole, "teacher_max", tl.max(parts.teacher_max, AXIS, keep_dims=KEEP))
    if has(CHOSEN, position("argmax")):
        argmax_logit = tl.max(parts.argmax_logit, AXIS, keep_dims=KEEP)
        argmax = tl.min(tl.where(parts.argmax_logit == argmax_logit, parts.argmax, NO_COLUMN), AXIS, keep_dims=KEEP)
        whole = replaced(replaced(whole, "argmax_logit", argmax_logit), "argmax", argmax)
    moved, p_drop = recentred(parts, whole.row_max, whole.teacher_max, softmax_scale, objective, F)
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
        centred, mass = (
            tl.where(owned, capped(logit, objective.tanh_scale) - s.row_max, 0.0),
            tl.where(owned, weight, 0.0),
        )
        s = replaced(replaced(s, "target_sum", centred), "target_mass", owned.to(tl.float32))
        s = replaced(replaced(s, "weighted_sum", mass * centred), "weighted_mass", mass)
    return s
