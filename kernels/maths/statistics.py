"""Operations on `Statistics`: chiefly, merging those of lanes, parts or shards into those of a whole row.

Sums that were measured from different maxima are first brought to the same one by `recentred`, and then added.
`accumulation.py` makes statistics from logits.

A kernel computes only the fields that its loss needs. `CHOSEN` and `fields` name a set of them, as a bit mask over
`Statistics._fields`. The loops over fields are unrolled at compile time, and fields that are never used cost nothing.
"""

import triton
import triton.language as tl

from .. import features
from ..arguments import Statistics
from .divergence import are_close, as_p_and_q, may_hold_for_a_row, product_or_zero, recentred_close_sums
from .numerics import INF, INTERPRETED, LOWEST, exp, number
from .transform import capped, exponential

FIELD_NAMES = tl.constexpr(Statistics._fields)
FIELD_COUNT = tl.constexpr(len(Statistics._fields))
SUMS = tl.constexpr(features.SUMS)
CLOSE_SUMS = tl.constexpr(features.CLOSE_SUMS)
# The argmax of no classes. It loses to any real column in a minimum, and adding a column to it does not overflow.
NO_COLUMN = tl.constexpr(2**30)


@triton.jit
def empty_statistics(zero):
    """The statistics of no classes, which change nothing in a merge. `zero` is an fp32 zero of the shape wanted."""
    lowest, column = zero + LOWEST, tl.full(zero.shape, NO_COLUMN, tl.int32)
    return Statistics(
        row_max=lowest, sumexp=zero, weighted_mass=zero, class_mass=zero, teacher_max=lowest, teacher_sumexp=zero,
        student_sumexp=zero, kl=zero, excess=zero, close_kl=zero, overlap=zero, mean_surplus=zero,
        student_to_mixture=zero, teacher_to_mixture=zero, target_sum=zero, target_mass=zero, weighted_sum=zero,
        class_sum=zero, moment=zero, sumsq=zero, argmax_logit=zero - INF, argmax=column,
    )  # fmt: skip


@triton.constexpr_function
def position(name):
    """The index of the field called `name`."""
    return list(FIELD_NAMES.value).index(name)


@triton.constexpr_function
def has(fields, index):
    """Whether the set `fields` contains field `index`."""
    return fields >> index & 1 == 1


@triton.constexpr_function
def has_sum(fields, index):
    """Whether the set `fields` contains field `index`, and that field is a sum, not a maximum or the argmax."""
    return (fields & SUMS.value) >> index & 1 == 1


@triton.constexpr_function
def sums_before(fields, index):
    """How many sums the set `fields` has before field `index`."""
    return (fields & SUMS.value & (1 << index) - 1).bit_count()


@triton.constexpr_function
def without_close_sums(fields):
    """The set `fields` without the close sums, which are computed separately, and only for rows that need them."""
    return fields & ~CLOSE_SUMS.value


@triton.jit
def replaced(stats, NAME: tl.constexpr, value):
    """`stats._replace(NAME=value)`, which Triton does not have."""
    fields = ()
    for i in tl.static_range(FIELD_COUNT):
        fields += (value if i == position(NAME) else stats[i],)
    return Statistics(*fields)


@triton.jit
def overlaid(stats, other, CHOSEN: tl.constexpr):
    """`stats`, with its `CHOSEN` fields taken from `other`."""
    fields = ()
    for i in tl.static_range(FIELD_COUNT):
        fields += (other[i] if has(CHOSEN, i) else stats[i],)
    return Statistics(*fields)


@triton.jit
def added(stats, terms, CHOSEN: tl.constexpr):
    """`stats`, with `terms` added to its `CHOSEN` sums. Both must be measured from the same maxima."""
    fields = ()
    for i in tl.static_range(FIELD_COUNT):
        fields += (stats[i] + terms[i] if has_sum(CHOSEN, i) else stats[i],)
    return Statistics(*fields)


@triton.jit
def add_two(a, b, other_a, other_b):
    return a + other_a, b + other_b


@triton.jit
def add_three(a, b, c, other_a, other_b, other_c):
    return a + other_a, b + other_b, c + other_c


@triton.jit
def sums_of(blocks, AXIS: tl.constexpr):
    """The sum of each of a tuple of blocks, along `AXIS`, or of all its elements if that is None.

    A sum of all elements needs barriers between warps, so up to three are made in one reduction, which shares those.
    """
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
    """Add up the `CHOSEN` sums of `terms` along `AXIS`, or to scalars if that is None. The rest come from `others`."""
    chosen, fields = (), ()
    for i in tl.static_range(FIELD_COUNT):
        if has_sum(CHOSEN, i):
            chosen += (terms[i],)
    sums = sums_of(chosen, AXIS)
    for i in tl.static_range(FIELD_COUNT):
        fields += (sums[sums_before(CHOSEN, i)] if has_sum(CHOSEN, i) else others[i],)
    return Statistics(*fields)


@triton.jit
def recentred(stats, row_max, teacher_max, softmax_scale, objective, FEATURES: tl.constexpr):
    """The same statistics, measured from a new `row_max` and `teacher_max` that are at least the old ones.

    This is the rescaling step of an online softmax, for every sum but the close sums. Also returns the change in
    `log(p)`, for p of KL(p || q), which `recentred_close_sums` needs to do the same for those.
    """
    drop = tl.maximum(stats.row_max - row_max, LOWEST)
    shrink = exponential(drop, softmax_scale)
    student_drop, teacher_drop, moment = drop, drop, stats.moment * shrink + stats.sumexp * shrink * drop
    p_drop, kl = drop, stats.kl
    if FEATURES.teacher:
        student_drop = drop * number(objective.student_scale)
        teacher_drop = (stats.teacher_max - teacher_max) * number(objective.teacher_scale)
        moment = stats.moment * exp(student_drop) + stats.student_sumexp * exp(student_drop) * drop
        p_drop, q_drop = as_p_and_q(student_drop, teacher_drop, FEATURES)
        p, _ = as_p_and_q(stats.student_sumexp, stats.teacher_sumexp, FEATURES)
        kl = product_or_zero(exp(p_drop), stats.kl + product_or_zero(p, p_drop - q_drop))
    moved = Statistics(
        row_max=row_max, sumexp=stats.sumexp * shrink, weighted_mass=stats.weighted_mass, class_mass=stats.class_mass,
        teacher_max=teacher_max, teacher_sumexp=stats.teacher_sumexp * exp(teacher_drop),
        student_sumexp=stats.student_sumexp * exp(student_drop), kl=kl, excess=stats.excess, close_kl=stats.close_kl,
        overlap=stats.overlap * exp(0.5 * student_drop + 0.5 * teacher_drop), mean_surplus=stats.mean_surplus,
        student_to_mixture=stats.student_to_mixture, teacher_to_mixture=stats.teacher_to_mixture,
        target_sum=stats.target_sum + stats.target_mass * drop, target_mass=stats.target_mass,
        weighted_sum=stats.weighted_sum + stats.weighted_mass * drop,
        class_sum=stats.class_sum + stats.class_mass * drop, moment=moment, sumsq=stats.sumsq * shrink * shrink,
        argmax_logit=stats.argmax_logit, argmax=stats.argmax,
    )  # fmt: skip
    return moved, p_drop


@triton.jit
def with_close_sums(stats, excess, close_kl):
    return replaced(replaced(stats, "excess", excess), "close_kl", close_kl)


@triton.jit
def with_rough_close_sums(stats, FEATURES: tl.constexpr):
    """`stats`, with its close sums derived from its other sums. That is accurate enough unless the sides are close."""
    p, q = as_p_and_q(stats.student_sumexp, stats.teacher_sumexp, FEATURES)
    return with_close_sums(stats, q - p, stats.kl + (q - p))


@triton.jit
def merged(parts, softmax_scale, objective, AXIS: tl.constexpr, CHOSEN: tl.constexpr, FEATURES: tl.constexpr):
    """Merge the `CHOSEN` statistics of `parts` along `AXIS`. If that is None, all are of one row, and give scalars.

    Do not call it where the compiler may fuse multiplications with additions: threads would get different totals.
    """
    row_max = tl.max(parts.row_max, AXIS, keep_dims=AXIS is not None)
    return merged_at(parts, row_max, softmax_scale, objective, AXIS, CHOSEN, FEATURES)


@triton.jit
def merged_at(parts, row_max, softmax_scale, objective, AXIS: tl.constexpr, CHOSEN: tl.constexpr,
              FEATURES: tl.constexpr):  # fmt: skip
    """`merged`, for a caller that already has the parts' highest `row_max`."""
    KEEP_DIMS: tl.constexpr = AXIS is not None
    total = empty_statistics(tl.full([parts.row_max.shape[0], 1] if KEEP_DIMS else [], 0.0, tl.float32))
    if has(CHOSEN, position("row_max")):
        total = replaced(total, "row_max", row_max)
    if has(CHOSEN, position("teacher_max")):
        total = replaced(total, "teacher_max", tl.max(parts.teacher_max, AXIS, keep_dims=KEEP_DIMS))
    if has(CHOSEN, position("argmax")):
        argmax_logit = tl.max(parts.argmax_logit, AXIS, keep_dims=KEEP_DIMS)
        candidates = tl.where(parts.argmax_logit == argmax_logit, parts.argmax, NO_COLUMN)
        argmax = tl.min(candidates, AXIS, keep_dims=KEEP_DIMS)
        total = replaced(replaced(total, "argmax_logit", argmax_logit), "argmax", argmax)
    moved, p_drop = recentred(parts, total.row_max, total.teacher_max, softmax_scale, objective, FEATURES)
    total = summed(moved, total, AXIS, without_close_sums(CHOSEN))
    if has(CHOSEN, position("excess")):
        excess, close_kl = total.excess, total.close_kl
        if may_hold_for_a_row(are_close(total, FEATURES)):
            excesses, close_kls = recentred_close_sums(parts, moved, p_drop, objective, FEATURES)
            excess, close_kl = tl.sum(excesses, AXIS, keep_dims=KEEP_DIMS), tl.sum(close_kls, AXIS, keep_dims=KEEP_DIMS)
        total = with_close_sums(total, excess, close_kl)
    return total


@triton.jit
def with_label(stats, label, token, objective, FEATURES: tl.constexpr):
    """Fill in the target's sums for a class index, which take only `label`: its logit and its class weight.

    They are zero where the label is not among these classes, as on another shard. Without labels, nothing changes.
    """
    if FEATURES.labels:
        logit, weight = label
        owned = token.label >= 0
        centred = tl.where(owned, capped(logit, objective.tanh_scale) - stats.row_max, 0.0)
        mass = tl.where(owned, weight, 0.0)
        stats = replaced(replaced(stats, "target_sum", centred), "target_mass", owned.to(tl.float32))
        stats = replaced(replaced(stats, "weighted_sum", mass * centred), "weighted_mass", mass)
    return stats
