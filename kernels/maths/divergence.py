"""The terms of a divergence, in forms that stay exact when the two sides nearly agree.

KL(p || q) is summed as `p * f(r)`, with `r = log(q / p)` and `f(r) = exp(r) - 1 - r`. No term is negative, so
nothing cancels, and an error in either normaliser only enters squared.
"""

import triton
import triton.language as tl

from .numerics import INF, exp, log, number, reciprocal

# For a log-probability of -inf, where only its exponential and a finite difference are needed.
IMPOSSIBLE = tl.constexpr(-1e30)


@triton.jit
def kl_term(p, q, r):
    series = p * r * r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120))))
    return tl.where(tl.abs(r) < 1 / 4, series, q - p - tl.where(p > 0.0, p * r, 0.0))


@triton.jit
def sides(student, teacher, F: tl.constexpr):
    """As (p, q) of KL(p || q)."""
    if F.reverse:
        p, q = student, teacher
    else:
        p, q = teacher, student
    return p, q


@triton.jit
def log_ratio(student_sumexp, teacher_sumexp, F: tl.constexpr):
    p, q = sides(student_sumexp, teacher_sumexp, F)
    return log(q * reciprocal(p))


@triton.jit
def regrouped(s, student_drop, teacher_drop, whole_ratio, F: tl.constexpr):
    """The chain rule: a part adds its own KL, and a term for itself as if it were one class.

    The drops, in nats, are from the part's peaks to those of the whole, whose `log_ratio` is `whole_ratio`.
    """
    p, q = sides(s.student_sumexp, s.teacher_sumexp, F)
    p_drop, q_drop = sides(student_drop, teacher_drop, F)
    shrink = exp(p_drop)
    r = log_ratio(s.student_sumexp, s.teacher_sumexp, F) + (q_drop - p_drop) - whole_ratio
    return tl.where(shrink > 0.0, s.kl * shrink, 0.0) + kl_term(p * shrink, q * exp(q_drop - whole_ratio), r)


@triton.jit
def normalised(kl, student_sumexp, teacher_sumexp, F: tl.constexpr):
    """From terms that took the two sumexps to be equal, to the KL within the part."""
    p, q = sides(student_sumexp, teacher_sumexp, F)
    return tl.where(kl == INF, INF, kl - kl_term(p, q, log_ratio(student_sumexp, teacher_sumexp, F)))


@triton.jit
def log_probabilities(student, teacher, s, objective):
    """Of squashed logits, given the whole row's statistics."""
    log_student = (student - s.peak) * number(objective.student_gain) - log(s.student_sumexp)
    log_teacher = (teacher - s.teacher_peak) * number(objective.teacher_gain) - log(s.teacher_sumexp)
    return log_student, log_teacher


@triton.jit
def to_mixture(log_student, log_teacher, beta):
    """log(mixture / student) and log(mixture / teacher)."""
    r = tl.maximum(log_teacher, IMPOSSIBLE) - tl.maximum(log_student, IMPOSSIBLE)
    spread = beta * (1.0 - beta)
    # The cumulants of a coin that shows the teacher with probability beta.
    curve = r * r * (spread / 2 + r * (spread * (1.0 - 2 * beta) / 6 + r * (spread * (1.0 - 6 * spread) / 24)))
    smaller = exp(-tl.abs(r))
    to_larger = log(tl.where(r > 0.0, beta + (1.0 - beta) * smaller, (1.0 - beta) + beta * smaller))
    near = tl.abs(r) < 1 / 8
    return (
        tl.where(near, beta * r + curve, to_larger + tl.maximum(r, 0.0)),
        tl.where(near, (beta - 1.0) * r + curve, to_larger - tl.minimum(r, 0.0)),
    )


@triton.jit
def mixture_terms(student, teacher, s, objective):
    log_student, log_teacher = log_probabilities(student, teacher, s, objective)
    beta, q, p = number(objective.beta), exp(log_student), exp(log_teacher)
    from_student, from_teacher = to_mixture(log_student, log_teacher, beta)
    mixture = beta * p + (1.0 - beta) * q
    return kl_term(q, mixture, from_student), kl_term(p, mixture, from_teacher)


@triton.jit
def divergence_of(s, objective, F: tl.constexpr):
    if F.mixture:
        beta = number(objective.beta)
        value = beta * s.teacher_to_mixture + (1.0 - beta) * s.student_to_mixture
    else:
        p, q = sides(s.student_sumexp, s.teacher_sumexp, F)
        value = tl.where(q > 0.0, s.kl / p, INF - INF)
    return tl.where(value < 0.0, 0.0, value)


@triton.jit
def divergence_gradient(student, teacher, s, objective, F: tl.constexpr):
    """With respect to the student's scaled logits."""
    log_student, log_teacher = log_probabilities(student, teacher, s, objective)
    q = exp(log_student)
    if F.mixture:
        beta = number(objective.beta)
        from_student, _ = to_mixture(log_student, log_teacher, beta)
        gradient = q * (beta - 1.0) * (from_student + s.student_to_mixture)
    elif F.reverse:
        gradient = tl.where(q == 0.0, 0.0, q * (log_student - log_teacher - s.kl / s.student_sumexp))
    else:
        gradient = q - exp(log_teacher)
    return gradient
