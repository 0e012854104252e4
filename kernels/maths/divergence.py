"""The value and the gradient of a divergence between a student and a teacher, which are its two "sides".

It is a KL(p || q) in either direction, or Jensen-Shannon, which compares each side with a mixture of the two. Here p
and q are the sides' exponentials, each measured from its own maximum and not yet normalised.

Most rows need only the usual formula, the sum of `p * log(p / q)`, which is right to about 1e-6 nats. Where the sides
are close, that error is as large as the divergence, and the gradient `q - p` cancels too. Those rows also get the
"close sums": `excess`, of `q - p`, and `close_kl`, of `p * (exp(r) - 1 - r)`. Both are series in `r = log(q / p)`,
which is taken from the difference of the logits themselves. `docs/maths.md` has the formulas.
"""

import triton
import triton.language as tl

from .. import features
from .numerics import (
    INF,
    LN_2,
    LOG2_E,
    NEAR_ONE,
    as_mask,
    exp,
    log,
    log1p_series,
    log2,
    log_near_one,
    number,
    reciprocal,
)
from .transform import capped

CLOSE_KL = tl.constexpr(features.CLOSE_KL)
CAREFUL_MIXTURE = tl.constexpr(features.CAREFUL_MIXTURE)
SURE_SUMEXP = tl.constexpr(features.SURE_SUMEXP)
# The series are used while `abs(r)` is under this.
SMALL = tl.constexpr(0.25)
# Stands in for a log-probability of -inf, so that the difference of two is never NaN.
IMPOSSIBLE = tl.constexpr(-1e30)
# Keeps the logarithm finite at a class that both sides rule out.
LEAST_MIXTURE = tl.constexpr(2.0**-125)


@triton.jit
def as_p_and_q(student, teacher, FEATURES: tl.constexpr):
    """A value of each side, ordered as (p, q) of KL(p || q): the teacher's comes first, unless the KL is reversed."""
    if FEATURES.reverse:
        p, q = student, teacher
    else:
        p, q = teacher, student
    return p, q


@triton.jit
def exp_remainder(r):
    """`exp(r) - 1 - r` by its series, for `abs(r) < SMALL`."""
    return r * r * tl.fma(r, tl.fma(r, tl.fma(r, 1 / 120, 1 / 24), 1 / 6), 1 / 2)


@triton.jit
def product_or_zero(p, log_ratio):
    """`p * log_ratio`, but zero where p is zero, even at an infinite ratio."""
    return tl.where(p > 0.0, p * log_ratio, 0.0)


@triton.jit
def kl_term(p, q, r):
    """One class's `p * log(p / q) + q - p`, given `r = log(q / p)`.

    Over a row of probabilities these add up to KL(p || q). None is negative, so nothing cancels in that sum.
    """
    return tl.where(tl.abs(r) < SMALL, p * exp_remainder(r), q - p - product_or_zero(p, r))


@triton.jit
def scale_of_q(objective, FEATURES: tl.constexpr):
    """What multiplies the capped logits of side q."""
    return number(objective.teacher_scale if FEATURES.reverse else objective.student_scale)


@triton.jit
def usual_gap(student, teacher, objective, FEATURES: tl.constexpr):
    """`log(q / p) / scale_of_q`, from each side's capped logits less its maximum.

    The scale is left out so that a logit masked with `finfo.min` does not overflow.
    """
    p, q = as_p_and_q(student, teacher, FEATURES)
    p_scale, q_scale = as_p_and_q(number(objective.student_scale), number(objective.teacher_scale), FEATURES)
    return tl.fma(p, -tl.where(p_scale == q_scale, 1.0, p_scale / q_scale), q)


@triton.jit
def usual_kl(stats, FEATURES: tl.constexpr):
    """KL(p || q) of the normalised sides, by the usual formula.

    For a mixture it is four times the squared Hellinger distance, which only serves to judge closeness. Near zero that
    equals the KL, and like Jensen-Shannon it stays small where one side rules out a class that the other finds
    unlikely.
    """
    p, q = as_p_and_q(stats.student_sumexp, stats.teacher_sumexp, FEATURES)
    if FEATURES.mixture:
        kl = 4.0 - 4.0 * stats.overlap * tl.rsqrt(p * q)
    else:
        kl = stats.kl * reciprocal(p) + log(q * reciprocal(p))
    return kl


@triton.jit
def are_close(stats, FEATURES: tl.constexpr):
    """Whether the two sides are so alike that `usual_kl` has too few correct digits."""
    return as_mask(usual_kl(stats, FEATURES) < CLOSE_KL)


@triton.jit
def is_sure(stats):
    """Whether the student gives one class nearly all of its mass."""
    return as_mask(stats.student_sumexp < SURE_SUMEXP)


@triton.jit
def needs_care(stats, objective, FEATURES: tl.constexpr):
    """Whether the usual formulas would lose this row's digits.

    For a KL, that is when the sides are close. A mixture is also close to one side when `beta` is near 0 or 1.
    """
    if FEATURES.mixture:
        spread = number(objective.beta) * number(objective.beta_complement)
        careful = as_mask(spread * tl.minimum(usual_kl(stats, FEATURES), 1.0) < CAREFUL_MIXTURE)
    else:
        careful = are_close(stats, FEATURES)
    return careful


@triton.jit
def may_hold_for_a_row(condition):
    """The test for a branch that only rows with `condition` need.

    A program with a single row tests it. One with many always takes the branch, which must then select with `tl.where`.
    """
    return condition if len(condition.shape) == 0 else tl.full([], 1, tl.int1)


@triton.jit
def exact_difference(a, b):
    """`a - b` rounded to fp32, and the error of that rounding: Knuth's two-sum."""
    difference = a - b
    b_part = a - difference
    return difference, (a - (difference + b_part)) + (b_part - b)


@triton.jit
def log_ratio_at(gap, lost, teacher, stats, objective, FEATURES: tl.constexpr):
    """`log(q / p)`, with each side measured from its maximum in `stats`. It is NaN at an infinite logit.

    `teacher` is the teacher's capped logit, and the student's is `gap + lost` above it, as `exact_difference` gives
    them.
    """
    max_gap, max_lost = exact_difference(stats.row_max, stats.teacher_max)
    softmax_scale, teacher_scale = number(objective.student_scale), number(objective.teacher_scale)
    r = tl.fma(
        (gap - max_gap) + (lost - max_lost),
        softmax_scale,
        (teacher - stats.teacher_max) * (softmax_scale - teacher_scale),
    )
    return -r if FEATURES.reverse else r


@triton.jit
def exact_log_ratio(pair, stats, objective, FEATURES: tl.constexpr):
    """Each class's `log(q / p)`, from the difference of its two logits, so that it keeps its digits near zero."""
    if objective.tanh_scale is not None and objective.teacher_tanh_scale is not None:
        # Each tanh has been rounded. But tanh(a) - tanh(b) = tanh(a - b) * (1 - tanh(a) * tanh(b)).
        tanh_scale, teacher_tanh_scale = number(objective.tanh_scale), number(objective.teacher_tanh_scale)
        apart = tl.fma(
            pair.student_logits - pair.teacher_logits,
            tanh_scale,
            pair.teacher_logits * (tanh_scale - teacher_tanh_scale),
        )
        gap, lost = capped(apart, 1.0) * tl.fma(-pair.student, pair.teacher, 1.0), 0.0
    else:
        gap, lost = exact_difference(pair.student, pair.teacher)
    return log_ratio_at(gap, lost, pair.teacher, stats, objective, FEATURES)


@triton.jit
def log_total_ratio(stats, FEATURES: tl.constexpr):
    """`log(sum of q / sum of p)`, which keeps its digits near zero by way of `stats.excess`."""
    p, q = as_p_and_q(stats.student_sumexp, stats.teacher_sumexp, FEATURES)
    return log_near_one(q * reciprocal(p), stats.excess * reciprocal(p))


@triton.jit
def close_terms(p, q, r, kl):
    """What a class adds to `excess` and to `close_kl`, given `r = log(q / p)` and `kl = p * log(p / q)`."""
    small, remainder = tl.abs(r) < SMALL, p * exp_remainder(r)
    return tl.where(small, tl.fma(p, r, remainder), q - p), tl.where(small, remainder, kl + (q - p))


@triton.jit
def recentred_close_sums(part, moved, p_drop, objective, FEATURES: tl.constexpr):
    """A part's `excess` and `close_kl`, measured from new maxima, so that they can be added to other parts'.

    `part` is its statistics from its own maxima. `moved` and `p_drop` are what `recentred` returns for it.
    """
    gap, lost = exact_difference(part.row_max, part.teacher_max)
    r, shrink = log_ratio_at(gap, lost, part.teacher_max, moved, objective, FEATURES), exp(p_drop)
    p, q = as_p_and_q(moved.student_sumexp, moved.teacher_sumexp, FEATURES)
    excess, close_kl = close_terms(p, q, r, moved.kl)
    # That treats the part as one class, with the ratio of its two maxima. Where it took the series, add what the
    # part's classes differ from that ratio by, which is what its own close sums hold.
    small, own, growth = tl.abs(r) < SMALL, part.excess * shrink, r + exp_remainder(r)
    excess += tl.where(small, own * (1.0 + growth), 0.0)
    return excess, close_kl + tl.where(small, product_or_zero(shrink, part.close_kl) + own * growth, 0.0)


@triton.jit
def kl_of(stats, FEATURES: tl.constexpr):
    """A whole row's KL(p || q): from the close sums if the sides are close, and otherwise by the usual formula."""
    p, _ = as_p_and_q(stats.student_sumexp, stats.teacher_sumexp, FEATURES)
    ratio = log_total_ratio(stats, FEATURES)
    of_totals = tl.where(tl.abs(ratio) < SMALL, exp_remainder(ratio), stats.excess * reciprocal(p) - ratio)
    return tl.where(are_close(stats, FEATURES), stats.close_kl * reciprocal(p) - of_totals, usual_kl(stats, FEATURES))


@triton.jit
def log2_probabilities(pair, stats, objective):
    """The student's and the teacher's log-probabilities in base 2. `stats` must be those of the whole row."""
    return (
        tl.fma(pair.student - stats.row_max, number(objective.student_scale) * LOG2_E, -log2(stats.student_sumexp)),
        tl.fma(pair.teacher - stats.teacher_max, number(objective.teacher_scale) * LOG2_E, -log2(stats.teacher_sumexp)),
    )


@triton.jit
def refined_log_ratio(r, pair, stats, objective, FEATURES: tl.constexpr):
    """`r`, each class's `log(q / p)` of normalised probabilities, recomputed exactly where it is near zero.

    Only rows whose sides are close are recomputed. Everywhere else `r` comes back as it was given.
    """
    if may_hold_for_a_row(are_close(stats, FEATURES)):
        exact = exact_log_ratio(pair, stats, objective, FEATURES) - log_total_ratio(stats, FEATURES)
        r = tl.where(are_close(stats, FEATURES) & (tl.abs(exact) < SMALL), exact, r)
    return r


@triton.jit
def careful_mixture_ratios(r, objective):
    """`log(mixture / student)` and `log(mixture / teacher)`, with all their digits even near zero.

    `r` is each class's `log(student / teacher)`, of probabilities.
    """
    # Divided by the larger of the two probabilities, the mixture is `1 + smaller_share * (smaller / larger - 1)`.
    beta, complement, size = number(objective.beta), number(objective.beta_complement), tl.abs(r)
    larger_share, smaller_share = tl.where(r > 0.0, complement, beta), tl.where(r > 0.0, beta, complement)
    smaller = exp(-size)
    shortfall = tl.where(size < SMALL, exp_remainder(-size) - size, smaller - 1.0)
    to_larger = log_near_one(tl.fma(smaller_share, smaller, larger_share), smaller_share * shortfall)
    excess = larger_share * -shortfall * reciprocal(smaller)
    to_smaller = tl.where(excess < NEAR_ONE, log1p_series(excess), to_larger + size)
    return tl.where(r > 0.0, to_larger, to_smaller), tl.where(r > 0.0, to_smaller, to_larger)


@triton.jit
def mixture_terms(pair, stats, objective, FEATURES: tl.constexpr):
    """Each class's terms of Jensen-Shannon, given the whole row's maxima and normalisers in `stats`.

    Returns its surplus, then what it adds to the row's `mean_surplus`, `student_to_mixture` and `teacher_to_mixture`.
    The surplus is `log(student / mixture)`, less a constant of the row. The gradient is proportional to the surplus
    less its mean, so that constant drops out.
    """
    log2_student, log2_teacher = log2_probabilities(pair, stats, objective)
    student, teacher = tl.exp2(log2_student), tl.exp2(log2_teacher)
    log2_student, log2_teacher = tl.maximum(log2_student, IMPOSSIBLE), tl.maximum(log2_teacher, IMPOSSIBLE)
    mixture = tl.fma(teacher, number(objective.beta), tl.fma(student, number(objective.beta_complement), LEAST_MIXTURE))
    from_student, from_teacher = (log2(mixture) - log2_student) * LN_2, (log2(mixture) - log2_teacher) * LN_2
    student_term, teacher_term = -student * from_student, -teacher * from_teacher
    careful = needs_care(stats, objective, FEATURES)
    if may_hold_for_a_row(careful):
        r = refined_log_ratio((log2_student - log2_teacher) * LN_2, pair, stats, objective, FEATURES)
        exact_student, exact_teacher = careful_mixture_ratios(r, objective)
        from_student = tl.where(careful, exact_student, from_student)
        student_term = tl.where(careful, kl_term(student, mixture, exact_student), student_term)
        teacher_term = tl.where(careful, kl_term(teacher, mixture, exact_teacher), teacher_term)
    # Where the student is sure of a class, that class's surplus is nearly the mean, and the two would cancel in the
    # gradient. So there the row's constant is chosen to make that surplus exactly zero.
    sure = is_sure(stats)
    at_maxima, _ = careful_mixture_ratios(-log_total_ratio(stats, FEATURES), objective)
    is_max = sure & (pair.student == stats.row_max) & (pair.teacher == stats.teacher_max)
    surplus = tl.where(is_max, 0.0, tl.where(sure, at_maxima, 0.0) - from_student)
    return surplus, student * surplus, student_term, teacher_term


@triton.jit
def divergence_of(stats, objective, FEATURES: tl.constexpr):
    """A whole row's divergence, which rounding is not allowed to make negative."""
    if FEATURES.mixture:
        value = (
            number(objective.beta) * stats.teacher_to_mixture
            + number(objective.beta_complement) * stats.student_to_mixture
        )
    else:
        value = kl_of(stats, FEATURES)
    return tl.where(value < 0.0, 0.0, value)


@triton.jit
def close_reverse_kl(stats):
    """The most exact value of the sum `stats.kl`, for a reverse KL between close sides.

    That is from the close sums, unless the student is far surer than the teacher, when those two cancel.
    """
    far_surer = is_sure(stats) & as_mask(stats.close_kl > 16.0 * tl.abs(stats.kl))
    return tl.where(far_surer, stats.kl, stats.close_kl - stats.excess)


@triton.jit
def divergence_gradient(pair, stats, objective, FEATURES: tl.constexpr):
    """The divergence's gradient at the student's scaled logits in `pair`, given the whole row's statistics."""
    log2_student, log2_teacher = log2_probabilities(pair, stats, objective)
    of_student = tl.exp2(log2_student)
    if FEATURES.mixture:
        surplus, _, _, _ = mixture_terms(pair, stats, objective, FEATURES)
        gradient = of_student * number(objective.beta_complement) * (surplus - stats.mean_surplus)
    elif FEATURES.reverse:
        # The student's probability times `log(p / q)` less its mean. Both normalisers drop out of that difference.
        softmax_scale, over_total = scale_of_q(objective, FEATURES), reciprocal(stats.student_sumexp)
        gap = usual_gap(pair.student - stats.row_max, pair.teacher - stats.teacher_max, objective, FEATURES)
        above_mean = tl.fma(gap, -softmax_scale, -stats.kl * over_total)
        if may_hold_for_a_row(are_close(stats, FEATURES)):
            r, mean = exact_log_ratio(pair, stats, objective, FEATURES), close_reverse_kl(stats) * over_total
            above_mean = tl.where(
                are_close(stats, FEATURES), -tl.where(tl.abs(r) < SMALL, r, gap * softmax_scale) - mean, above_mean
            )
        gradient = tl.where(of_student == 0.0, 0.0, of_student * above_mean)
    else:
        of_teacher = tl.exp2(log2_teacher)
        gradient = of_student - of_teacher
        if may_hold_for_a_row(are_close(stats, FEATURES)):
            # Infinity marks the classes that were not recomputed, which keep the plain difference.
            r = refined_log_ratio(tl.full(pair.student.shape, INF, tl.float32), pair, stats, objective, FEATURES)
            gradient = tl.where(r < INF, of_teacher * (r + exp_remainder(r)), gradient)
    return gradient
