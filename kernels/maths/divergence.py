"""The terms of a divergence KL(p || q), where p and q are the two sides' exponentials.

Most rows need only the usual sum of `p * log(p / q)`, which is right to about 1e-6 nats. Where the sides are close,
that is all there is of a divergence, and its gradient `q - p` cancels too. Those rows also get the close sums, of
`q - p` and of `p * (exp(r) - 1 - r)`. Both are series in `r = log(q / p)`, which is taken from the difference of
the logits themselves.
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
# Up to this size of `r`, the series are used.
SMALL = tl.constexpr(0.25)
# For a log-probability of -inf, where only its exponential and a finite difference are needed.
IMPOSSIBLE = tl.constexpr(-1e30)
# Keeps the logarithm finite at a class that both sides rule out.
LEAST_MIXTURE = tl.constexpr(2.0**-125)


@triton.jit
def sides(student, teacher, F: tl.constexpr):
    """As (p, q) of KL(p || q)."""
    if F.reverse:
        p, q = student, teacher
    else:
        p, q = teacher, student
    return p, q


@triton.jit
def exp_remainder(r):
    """`exp(r) - 1 - r`, for a `SMALL` r."""
    return r * r * tl.fma(r, tl.fma(r, tl.fma(r, 1 / 120, 1 / 24), 1 / 6), 1 / 2)


@triton.jit
def times(p, log_ratio):
    """A class that p rules out adds nothing, even at an infinite ratio."""
    return tl.where(p > 0.0, p * log_ratio, 0.0)


@triton.jit
def kl_term(p, q, r):
    """A class's share of KL(p || q), in a form that is never negative."""
    return tl.where(tl.abs(r) < SMALL, p * exp_remainder(r), q - p - times(p, r))


@triton.jit
def scale_of_q(objective, F: tl.constexpr):
    return number(objective.teacher_scale if F.reverse else objective.student_scale)


@triton.jit
def usual_gap(student, teacher, objective, F: tl.constexpr):
    """`log(q / p)` over q's softmax_scale, of logits less their assumed_max. In that unit, a mask of `finfo.min` does not overflow."""
    p, q = sides(student, teacher, F)
    p_scale, q_scale = sides(number(objective.student_scale), number(objective.teacher_scale), F)
    return tl.fma(p, -tl.where(p_scale == q_scale, 1.0, p_scale / q_scale), q)


@triton.jit
def usual_kl(s, F: tl.constexpr):
    """For a mixture, four times the squared Hellinger distance. Near zero that is the same, and like a mixture
    it stays small where one side rules out what the other only finds unlikely.
    """
    p, q = sides(s.student_sumexp, s.teacher_sumexp, F)
    if F.mixture:
        kl = 4.0 - 4.0 * s.overlap * tl.rsqrt(p * q)
    else:
        kl = s.kl * reciprocal(p) + log(q * reciprocal(p))
    return kl


@triton.jit
def are_close(s, F: tl.constexpr):
    return as_mask(usual_kl(s, F) < CLOSE_KL)


@triton.jit
def is_sure(s):
    """Whether the student gives one class nearly all of its mass."""
    return as_mask(s.student_sumexp < SURE_SUMEXP)


@triton.jit
def needs_care(s, objective, F: tl.constexpr):
    """Whether the usual formulas would lose digits. A mixture is also close to a side that outweighs the other."""
    if F.mixture:
        spread = number(objective.beta) * number(objective.beta_complement)
        careful = as_mask(spread * tl.minimum(usual_kl(s, F), 1.0) < CAREFUL_MIXTURE)
    else:
        careful = are_close(s, F)
    return careful


@triton.jit
def for_any_row(condition):
    """For skipping work that no row needs. Only a program that has a single row does so: others always do it."""
    return condition if len(condition.shape) == 0 else tl.full([], 1, tl.int1)


@triton.jit
def exact_difference(a, b):
    """`a - b` rounded, and what the rounding lost: Knuth's two-sum."""
    difference = a - b
    b_part = a - difference
    return difference, (a - (difference + b_part)) + (b_part - b)


@triton.jit
def log_ratio_at(gap, lost, teacher, s, objective, F: tl.constexpr):
    """`log(q / p)` from the assumed_max of `s`, where the student is `gap + lost` above the teacher. NaN at an infinity."""
    max_gap, max_lost = exact_difference(s.row_max, s.teacher_max)
    softmax_scale, teacher_scale = number(objective.student_scale), number(objective.teacher_scale)
    r = tl.fma(
        (gap - max_gap) + (lost - max_lost), softmax_scale, (teacher - s.teacher_max) * (softmax_scale - teacher_scale)
    )
    return -r if F.reverse else r


@triton.jit
def exact_log_ratio(pair, s, objective, F: tl.constexpr):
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
    return log_ratio_at(gap, lost, pair.teacher, s, objective, F)


@triton.jit
def log_total_ratio(s, F: tl.constexpr):
    """`log(sum of q / sum of p)`, of close sides."""
    p, q = sides(s.student_sumexp, s.teacher_sumexp, F)
    return log_near_one(q * reciprocal(p), s.excess * reciprocal(p))


@triton.jit
def close_terms(p, q, r, kl):
    """What a class adds to `excess` and to `close_kl`, given what it adds to `kl`."""
    small, remainder = tl.abs(r) < SMALL, p * exp_remainder(r)
    return tl.where(small, tl.fma(p, r, remainder), q - p), tl.where(small, remainder, kl + (q - p))


@triton.jit
def recentred_close_sums(part, moved, p_drop, objective, F: tl.constexpr):
    """A part's `excess` and `close_kl`, from the assumed_max of `moved`: the same part, whose p has dropped by `p_drop`."""
    gap, lost = exact_difference(part.row_max, part.teacher_max)
    r, shrink = log_ratio_at(gap, lost, part.teacher_max, moved, objective, F), exp(p_drop)
    p, q = sides(moved.student_sumexp, moved.teacher_sumexp, F)
    excess, close_kl = close_terms(p, q, r, moved.kl)
    # So far the part is one class. Where that took a series, it lacks what differs within the part.
    small, own, growth = tl.abs(r) < SMALL, part.excess * shrink, r + exp_remainder(r)
    excess += tl.where(small, own * (1.0 + growth), 0.0)
    return excess, close_kl + tl.where(small, times(shrink, part.close_kl) + own * growth, 0.0)


@triton.jit
def kl_of(s, F: tl.constexpr):
    p, _ = sides(s.student_sumexp, s.teacher_sumexp, F)
    ratio = log_total_ratio(s, F)
    of_totals = tl.where(tl.abs(ratio) < SMALL, exp_remainder(ratio), s.excess * reciprocal(p) - ratio)
    return tl.where(are_close(s, F), s.close_kl * reciprocal(p) - of_totals, usual_kl(s, F))


@triton.jit
def log2_probabilities(pair, s, objective):
    """Given the whole row's statistics."""
    return (
        tl.fma(pair.student - s.row_max, number(objective.student_scale) * LOG2_E, -log2(s.student_sumexp)),
        tl.fma(pair.teacher - s.teacher_max, number(objective.teacher_scale) * LOG2_E, -log2(s.teacher_sumexp)),
    )


@triton.jit
def sharpened(r, pair, s, objective, F: tl.constexpr):
    """`r`, the probabilities' `log(q / p)` as usually found, with all its digits if the sides are close."""
    if for_any_row(are_close(s, F)):
        exact = exact_log_ratio(pair, s, objective, F) - log_total_ratio(s, F)
        r = tl.where(are_close(s, F) & (tl.abs(exact) < SMALL), exact, r)
    return r


@triton.jit
def careful_mixture_ratios(r, objective):
    """log(mixture / student) and log(mixture / teacher) with all their digits, from `r = log(student / teacher)`."""
    # In units of the likelier side, the mixture is 1 + the other's share times its shortfall.
    beta, complement, size = number(objective.beta), number(objective.beta_complement), tl.abs(r)
    larger_share, smaller_share = tl.where(r > 0.0, complement, beta), tl.where(r > 0.0, beta, complement)
    smaller = exp(-size)
    shortfall = tl.where(size < SMALL, exp_remainder(-size) - size, smaller - 1.0)
    to_larger = log_near_one(tl.fma(smaller_share, smaller, larger_share), smaller_share * shortfall)
    excess = larger_share * -shortfall * reciprocal(smaller)
    to_smaller = tl.where(excess < NEAR_ONE, log1p_series(excess), to_larger + size)
    return tl.where(r > 0.0, to_larger, to_smaller), tl.where(r > 0.0, to_smaller, to_larger)


@triton.jit
def mixture_terms(pair, s, objective, F: tl.constexpr):
    """A class's surplus, and its shares of the row's `mean_surplus`, `student_to_mixture` and `teacher_to_mixture`.

    The surplus is log(student / mixture), less a constant of the row. The gradient is its distance from its mean.
    """
    log2_student, log2_teacher = log2_probabilities(pair, s, objective)
    student, teacher = tl.exp2(log2_student), tl.exp2(log2_teacher)
    log2_student, log2_teacher = tl.maximum(log2_student, IMPOSSIBLE), tl.maximum(log2_teacher, IMPOSSIBLE)
    mixture = tl.fma(teacher, number(objective.beta), tl.fma(student, number(objective.beta_complement), LEAST_MIXTURE))
    from_student, from_teacher = (log2(mixture) - log2_student) * LN_2, (log2(mixture) - log2_teacher) * LN_2
    student_term, teacher_term = -student * from_student, -teacher * from_teacher
    careful = needs_care(s, objective, F)
    if for_any_row(careful):
        r = sharpened((log2_student - log2_teacher) * LN_2, pair, s, objective, F)
        exact_student, exact_teacher = careful_mixture_ratios(r, objective)
        from_student = tl.where(careful, exact_student, from_student)
        student_term = tl.where(careful, kl_term(student, mixture, exact_student), student_term)
        teacher_term = tl.where(careful, kl_term(teacher, mixture, exact_teacher), teacher_term)
    # Where the student is sure of a class, that is nearly all of the mean. Measured from it, nothing cancels.
    sure = is_sure(s)
    at_maxima, _ = careful_mixture_ratios(-log_total_ratio(s, F), objective)
    is_max = sure & (pair.student == s.row_max) & (pair.teacher == s.teacher_max)
    surplus = tl.where(is_max, 0.0, tl.where(sure, at_maxima, 0.0) - from_student)
    return surplus, student * surplus, student_term, teacher_term


@triton.jit
def divergence_of(s, objective, F: tl.constexpr):
    if F.mixture:
        value = number(objective.beta) * s.teacher_to_mixture + number(objective.beta_complement) * s.student_to_mixture
    else:
        value = kl_of(s, F)
    return tl.where(value < 0.0, 0.0, value)


@triton.jit
def close_reverse_kl(s):
    """`s.kl` with its digits. The close sums lose those where the student is far surer than the teacher."""
    far_surer = is_sure(s) & as_mask(s.close_kl > 16.0 * tl.abs(s.kl))
    return tl.where(far_surer, s.kl, s.close_kl - s.excess)


@triton.jit
def divergence_gradient(pair, s, objective, F: tl.constexpr):
    """With respect to the student's scaled logits."""
    log2_student, log2_teacher = log2_probabilities(pair, s, objective)
    of_student = tl.exp2(log2_student)
    if F.mixture:
        surplus, _, _, _ = mixture_terms(pair, s, objective, F)
        gradient = of_student * number(objective.beta_complement) * (surplus - s.mean_surplus)
    elif F.reverse:
        # The distance of log(p / q) from its mean. Both normalisers drop out, and so do their errors.
        softmax_scale, over_total = scale_of_q(objective, F), reciprocal(s.student_sumexp)
        gap = usual_gap(pair.student - s.row_max, pair.teacher - s.teacher_max, objective, F)
        above_mean = tl.fma(gap, -softmax_scale, -s.kl * over_total)
        if for_any_row(are_close(s, F)):
            r, mean = exact_log_ratio(pair, s, objective, F), close_reverse_kl(s) * over_total
            above_mean = tl.where(
                are_close(s, F), -tl.where(tl.abs(r) < SMALL, r, gap * softmax_scale) - mean, above_mean
            )
        gradient = tl.where(of_student == 0.0, 0.0, of_student * above_mean)
    else:
        of_teacher = tl.exp2(log2_teacher)
        gradient = of_student - of_teacher
        if for_any_row(are_close(s, F)):
            r = sharpened(tl.full(pair.student.shape, INF, tl.float32), pair, s, objective, F)
            gradient = tl.where(r < INF, of_teacher * (r + exp_remainder(r)), gradient)
    return gradient
