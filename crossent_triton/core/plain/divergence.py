"""`kernels/maths/divergence.py` in PyTorch, whose `tanh` and `log1p` take the place of its series."""

import math

import torch
from torch import Tensor

from ...kernels.arguments import Objective, Pair, Statistics
from ...kernels.features import CAREFUL_MIXTURE, CLOSE_KL, SURE_SUMEXP, Features

IMPOSSIBLE = -1e30
# Up to this size of `r`, a term is taken from `r` and not from the difference of two probabilities.
SMALL = 0.25


def sides(student: Tensor, teacher: Tensor, features: Features) -> tuple[Tensor, Tensor]:
    return (student, teacher) if features.reverse else (teacher, student)


def expm1_(x: Tensor) -> Tensor:
    """For x up to 1. PyTorch's own takes ten times as long on a CPU."""
    half = x.mul_(0.5).tanh_()
    return half.div_(half.mul(-0.5).add_(0.5))


def exp_remainder(r: Tensor) -> Tensor:
    """`exp(r) - 1 - r`, for a `SMALL` r. The series has enough terms for its dtype."""
    last = 13 if r.dtype == torch.float64 else 6
    total = r / math.factorial(last)
    for power in range(last - 1, 1, -1):
        total.add_(1 / math.factorial(power)).mul_(r)
    return total.mul_(r)


def times(p: Tensor, log_ratio: Tensor) -> Tensor:
    """A class that p rules out adds nothing. A NaN among the logits still shows, in the sums of the exponentials."""
    return (p * log_ratio).nan_to_num_(0, math.inf, -math.inf)


def kl_term(p: Tensor, q: Tensor, r: Tensor) -> Tensor:
    return torch.where(r.abs() < SMALL, exp_remainder(r).mul_(p), (q - p).sub_(times(p, r)))


def usual_kl(s: Statistics, features: Features) -> Tensor:
    p, q = sides(s.student_sumexp, s.teacher_sumexp, features)
    return 4 - 4 * s.overlap / (p * q).sqrt() if features.mixture else s.kl / p + (q / p).log()


def are_close(s: Statistics, features: Features) -> Tensor:
    return usual_kl(s, features) < CLOSE_KL


def for_any_row(condition: Tensor) -> bool:
    """For skipping work that no row needs. Only on a CPU can the host ask without waiting."""
    return not condition.is_cpu or bool(condition.numpy().any())


def may_be_close(s: Statistics, features: Features) -> bool:
    return for_any_row(are_close(s, features))


def exact_difference(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    difference = a - b
    b_part = a - difference
    return difference, (difference + b_part).neg_().add_(a).add_(b_part.sub_(b))


def log_ratio_at(
    gap: Tensor, lost: Tensor, teacher: Tensor, s: Statistics, objective: Objective, features: Features
) -> Tensor:
    max_gap, max_lost = exact_difference(s.row_max, s.teacher_max)
    r = gap.sub_(max_gap).add_(lost - max_lost).mul_(objective.student_scale)
    r += (teacher - s.teacher_max).mul_(objective.student_scale - objective.teacher_scale)
    return r.neg_() if features.reverse else r


def exact_log_ratio(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    if objective.tanh_scale is not None and objective.teacher_tanh_scale is not None:
        apart = (pair.student_logits - pair.teacher_logits).mul_(objective.tanh_scale)
        apart += pair.teacher_logits * (objective.tanh_scale - objective.teacher_tanh_scale)
        gap, lost = apart.tanh_().mul_((pair.student * pair.teacher).neg_().add_(1)), apart.new_zeros(())
    else:
        gap, lost = exact_difference(pair.student, pair.teacher)
    return log_ratio_at(gap, lost, pair.teacher, s, objective, features)


def log_total_ratio(s: Statistics, features: Features) -> Tensor:
    p, q = sides(s.student_sumexp, s.teacher_sumexp, features)
    return torch.where(s.excess.abs() < p / 2, (s.excess / p).log1p_(), (q / p).log_())


def close_terms(p: Tensor, q: Tensor, r: Tensor, kl: Tensor) -> tuple[Tensor, Tensor]:
    small, remainder, excess = r.abs() < SMALL, exp_remainder(r).mul_(p), q - p
    return torch.where(small, remainder.addcmul(p, r), excess), torch.where(small, remainder, excess + kl)


def recentred_close_sums(
    part: Statistics, moved: Statistics, p_drop: Tensor, objective: Objective, features: Features
) -> tuple[Tensor, Tensor]:
    gap, lost = exact_difference(part.row_max, part.teacher_max)
    r, shrink = log_ratio_at(gap, lost, part.teacher_max, moved, objective, features), p_drop.exp()
    excess, close_kl = close_terms(*sides(moved.student_sumexp, moved.teacher_sumexp, features), r, moved.kl)
    small, own, growth = r.abs() < SMALL, part.excess * shrink, r.expm1()
    excess += torch.where(small, own * (1 + growth), 0)
    return excess, close_kl + torch.where(small, times(shrink, part.close_kl) + own * growth, 0)


def kl_of(s: Statistics, features: Features) -> Tensor:
    p, _ = sides(s.student_sumexp, s.teacher_sumexp, features)
    ratio = log_total_ratio(s, features)
    of_totals = torch.where(ratio.abs() < SMALL, exp_remainder(ratio), s.excess / p - ratio)
    return torch.where(are_close(s, features), s.close_kl / p - of_totals, usual_kl(s, features))


def log_probabilities(pair: Pair, s: Statistics, objective: Objective) -> tuple[Tensor, Tensor]:
    return (
        (pair.student - s.row_max).mul_(objective.student_scale).sub_(s.student_sumexp.log()),
        (pair.teacher - s.teacher_max).mul_(objective.teacher_scale).sub_(s.teacher_sumexp.log()),
    )


def sharpened(r: Tensor, pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    if not may_be_close(s, features):
        return r
    exact = exact_log_ratio(pair, s, objective, features).sub_(log_total_ratio(s, features))
    return torch.where(are_close(s, features) & (exact.abs() < SMALL), exact, r)


def log_mixture(r: Tensor, share: Tensor, other_share: Tensor) -> Tensor:
    """`log(mixture / side)`, for a side with this `share`, whose probability is `exp(-r)` times the other's."""
    excess = expm1_(r.clamp(max=1)).mul_(other_share)
    if_large = torch.logaddexp(r + other_share.log(), share.log())
    excess = torch.where(r < 1, excess, r.exp().sub_(1).mul_(other_share))
    return torch.where(excess.abs() < 0.5, excess.log1p(), if_large)


class Mixture:
    """The two sides' probabilities, and the logarithm of their mixture over each."""

    def __init__(self, pair: Pair, s: Statistics, objective: Objective, features: Features) -> None:
        log_student, log_teacher = log_probabilities(pair, s, objective)
        self.student, self.teacher = log_student.exp(), log_teacher.exp()
        self.log_student, self.log_teacher = log_student.clamp_(min=IMPOSSIBLE), log_teacher.clamp_(min=IMPOSSIBLE)
        zero = log_student.new_zeros(())
        self.beta, self.complement = zero + objective.beta, zero + objective.beta_complement
        self.mixture = (self.teacher * self.beta).addcmul_(self.student, self.complement)
        self.log_mixture = self.mixture.clamp(min=torch.finfo(zero.dtype).tiny).log_()
        self.careful = self.beta * self.complement * usual_kl(s, features).clamp_(max=1) < CAREFUL_MIXTURE
        self.r = None  # log(student / teacher), if any row needs care
        if for_any_row(self.careful):
            self.r = sharpened(self.log_student - self.log_teacher, pair, s, objective, features)

    def over_student(self) -> Tensor:
        usual = self.log_mixture - self.log_student
        if self.r is None:
            return usual
        return torch.where(self.careful, log_mixture(-self.r, self.complement, self.beta), usual)

    def over_teacher(self) -> Tensor:
        usual = self.log_mixture - self.log_teacher
        if self.r is None:
            return usual
        return torch.where(self.careful, log_mixture(self.r, self.beta, self.complement), usual)

    def kl_from(self, side: Tensor, over_side: Tensor) -> Tensor:
        usual = -(side * over_side).sum(1, keepdim=True)
        if self.r is None:
            return usual
        return torch.where(self.careful, kl_term(side, self.mixture, over_side).sum(1, keepdim=True), usual)


def surplus_of(over_student: Tensor, pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    sure, zero = s.student_sumexp < SURE_SUMEXP, over_student.new_zeros(())
    if not for_any_row(sure):
        return -over_student
    at_maxima = log_mixture(log_total_ratio(s, features), zero + objective.beta_complement, zero + objective.beta)
    is_max = sure & (pair.student == s.row_max) & (pair.teacher == s.teacher_max)
    return (torch.where(sure, at_maxima, 0) - over_student).masked_fill_(is_max, 0)


def with_mixture_sums(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Statistics:
    m = Mixture(pair, s, objective, features)
    teacher_to_mixture, over_student = m.kl_from(m.teacher, m.over_teacher()), m.over_student()
    return s._replace(
        mean_surplus=surplus_of(over_student, pair, s, objective, features).mul_(m.student).sum(1, keepdim=True),
        student_to_mixture=m.kl_from(m.student, over_student),
        teacher_to_mixture=teacher_to_mixture,
    )


def divergence_of(s: Statistics, objective: Objective, features: Features) -> Tensor:
    if features.mixture:
        return (objective.beta * s.teacher_to_mixture + objective.beta_complement * s.student_to_mixture).clamp_(min=0)
    return kl_of(s, features).clamp_(min=0)


def reverse_gradient(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    log_p = (pair.student - s.row_max).mul_(objective.student_scale)
    log_ratio, kl = (s.teacher_max - pair.teacher).mul_(objective.teacher_scale).add_(log_p), s.kl
    if may_be_close(s, features):
        r, close = exact_log_ratio(pair, s, objective, features), are_close(s, features)
        log_ratio = torch.where(close & (r.abs() < SMALL), r.neg_(), log_ratio)
        far_surer = (s.student_sumexp < SURE_SUMEXP) & (s.close_kl > 16 * kl.abs())
        kl = torch.where(close & ~far_surer, s.close_kl - s.excess, kl)
    p = log_p.exp_().div_(s.student_sumexp)
    return log_ratio.sub_(kl / s.student_sumexp).mul_(p).masked_fill_(p == 0, 0)


def divergence_gradient(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    if features.mixture:
        m = Mixture(pair, s, objective, features)
        surplus = surplus_of(m.over_student(), pair, s, objective, features)
        return surplus.sub_(s.mean_surplus).mul_(m.student).mul_(m.complement)
    if features.reverse:
        return reverse_gradient(pair, s, objective, features)
    log_student, log_teacher = log_probabilities(pair, s, objective)
    p = log_teacher.exp_()
    gradient = log_student.exp_().sub_(p)
    if not may_be_close(s, features):
        return gradient
    r = sharpened(p.new_full((), math.inf), pair, s, objective, features)
    return torch.where(r < math.inf, exp_remainder(r).add_(r).mul_(p), gradient)
