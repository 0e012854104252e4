"""The value and the gradient of a divergence between a student and a teacher, in plain PyTorch.

In KL(p || q), p is the teacher and q the student, or the other way round for a reverse KL. Here p and q are each
side's exponentials, measured from its own maximum and not yet normalised, and `r = log(q / p)`. A *mixture* is the
Jensen-Shannon case, in which each side is compared with a weighted mean of both. There p is the teacher.

The *usual* formula, the sum of `p * log(p / q)`, is right to about 1e-6 nats. That is too little where the sides are
*close*. Those rows also get the *close sums*, `excess` and `close_kl`. They are series in an `r` that is taken from the
difference of the logits themselves. `docs/maths.md` has the formulas, and `kernels/maths/divergence.py` the kernels'.

Much is done in place, because the planner counts on few temporaries: see `KL_SLAB_COPIES`.
"""

import math

import torch
from torch import Tensor

from ...kernels.arguments import Number, Objective, Pair, Statistics
from ...kernels.features import CAREFUL_MIXTURE, CLOSE_KL, SURE_SUMEXP, Features
from ..call import required

# Stands for a log-probability of -inf, so that the difference of two is not NaN.
IMPOSSIBLE = -1e30
# Up to this size of `r`, a term is taken from a series in `r` and not from the difference of two probabilities.
SMALL = 0.25


def as_p_and_q(student: Tensor, teacher: Tensor, features: Features) -> tuple[Tensor, Tensor]:
    """Something of the student's and of the teacher's, in the order of KL(p || q)."""
    return (student, teacher) if features.reverse else (teacher, student)


def scales_of(objective: Objective) -> tuple[Number, Number]:
    """What the student's and the teacher's capped logits are multiplied by, before their softmaxes."""
    return required(objective.student_scale), required(objective.teacher_scale)


def expm1_(x: Tensor) -> Tensor:
    """`exp(x) - 1` in place, for x up to 1. It goes by `tanh(x / 2)`: PyTorch's takes ten times as long on a CPU."""
    tanh = x.mul_(0.5).tanh_()
    return tanh.div_(tanh.mul(-0.5).add_(0.5))


def exp_remainder(r: Tensor) -> Tensor:
    """`exp(r) - 1 - r`, for a `SMALL` r, by a Taylor series with enough terms for its dtype."""
    last_power = 13 if r.dtype == torch.float64 else 6
    total = r / math.factorial(last_power)
    for power in range(last_power - 1, 1, -1):
        total.add_(1 / math.factorial(power)).mul_(r)
    return total.mul_(r)


def product_or_zero(p: Tensor, factor: Tensor) -> Tensor:
    """`p * factor`, with zero for NaN: a class that p rules out adds nothing, even if its factor is infinite.

    A NaN among the logits still reaches the loss, through the sums of the exponentials.
    """
    return (p * factor).nan_to_num_(nan=0, posinf=math.inf, neginf=-math.inf)


def kl_term(p: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """Each class's share of KL(p || q), for normalised p and q, in a form that is never negative."""
    return torch.where(r.abs() < SMALL, exp_remainder(r).mul_(p), (q - p).sub_(product_or_zero(p, r)))


def usual_kl(s: Statistics, features: Features) -> Tensor:
    """Each row's KL by the usual formula, which is enough to tell how far apart the sides are.

    For a mixture it is four times the squared Hellinger distance. Near zero that is the same, and like a mixture's
    divergence it stays small where one side rules out what the other only finds unlikely.
    """
    total_p, total_q = as_p_and_q(s.student_sumexp, s.teacher_sumexp, features)
    if features.mixture:
        return 4 - 4 * s.overlap / (total_p * total_q).sqrt()
    return s.kl / total_p + (total_q / total_p).log()


def are_close(s: Statistics, features: Features) -> Tensor:
    """For each row, whether the sides are so alike that the usual formulas would lose their digits."""
    return usual_kl(s, features) < CLOSE_KL


def may_hold_for_a_row(condition: Tensor) -> bool:
    """False only if no row meets `condition`, so that work can be skipped. Only a CPU can tell without waiting."""
    return not condition.is_cpu or bool(condition.numpy().any())


def may_be_close(s: Statistics, features: Features) -> bool:
    return may_hold_for_a_row(are_close(s, features))


def exact_difference(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`a - b` rounded, and what the rounding lost: Knuth's two-sum."""
    difference = a - b
    b_part = a - difference
    return difference, (difference + b_part).neg_().add_(a).add_(b_part.sub_(b))


def log_ratio_at(
    gap: Tensor, lost: Tensor, teacher: Tensor, s: Statistics, objective: Objective, features: Features
) -> Tensor:
    """`r` where the student's capped logit is `gap + lost` above the teacher's, which is `teacher`.

    p and q are measured from the maxima in `s`. The result overwrites `gap`, and is NaN at an infinite logit.
    """
    student_scale, teacher_scale = scales_of(objective)
    gap_of_maxima, lost_of_maxima = exact_difference(s.row_max, s.teacher_max)
    r = gap.sub_(gap_of_maxima).add_(lost - lost_of_maxima).mul_(student_scale)
    r += (teacher - s.teacher_max).mul_(student_scale - teacher_scale)
    return r.neg_() if features.reverse else r


def exact_log_ratio(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    """`r` of every class, with all its digits where it is small, because it starts from the logits' difference."""
    if objective.tanh_scale is not None and objective.teacher_tanh_scale is not None:
        # Each side's tanh has been rounded. But tanh(a) - tanh(b) = tanh(a - b) * (1 - tanh(a) * tanh(b)).
        a_minus_b = (pair.student_logits - pair.teacher_logits).mul_(objective.tanh_scale)
        a_minus_b += pair.teacher_logits * (objective.tanh_scale - objective.teacher_tanh_scale)
        gap = a_minus_b.tanh_().mul_((pair.student * pair.teacher).neg_().add_(1))
        lost = gap.new_zeros(())
    else:
        gap, lost = exact_difference(pair.student, pair.teacher)
    return log_ratio_at(gap, lost, pair.teacher, s, objective, features)


def log_total_ratio(s: Statistics, features: Features) -> Tensor:
    """`log(sum of q / sum of p)`. Near zero it comes from `excess`, the difference of the two, which has its digits."""
    total_p, total_q = as_p_and_q(s.student_sumexp, s.teacher_sumexp, features)
    return torch.where(s.excess.abs() < total_p / 2, (s.excess / total_p).log1p_(), (total_q / total_p).log_())


def close_terms(p: Tensor, q: Tensor, r: Tensor, kl_terms: Tensor) -> tuple[Tensor, Tensor]:
    """What each class adds to `excess` and to `close_kl`, given what it adds to `kl`.

    Those are `q - p` and `p * (exp(r) - 1 - r)`. Where `r` is small, both come from its series.
    """
    small, remainder, excess = r.abs() < SMALL, exp_remainder(r).mul_(p), q - p
    return torch.where(small, remainder.addcmul(p, r), excess), torch.where(small, remainder, excess + kl_terms)


def recentred_close_sums(
    part: Statistics, moved: Statistics, p_drop: Tensor, objective: Objective, features: Features
) -> tuple[Tensor, Tensor]:
    """The `excess` and `close_kl` of a part of a row, measured from the whole row's maxima so that parts can be added.

    `moved` has those maxima, and the part's other sums measured from them. `p_drop` is what that added to `log(p)`.
    """
    # First take the part as one class, whose `r` is that of the part's own two maxima.
    gap, lost = exact_difference(part.row_max, part.teacher_max)
    r = log_ratio_at(gap, lost, part.teacher_max, moved, objective, features)
    total_p, total_q = as_p_and_q(moved.student_sumexp, moved.teacher_sumexp, features)
    excess, close_kl = close_terms(total_p, total_q, r, moved.kl)
    # Where that took the series, it lacks how the sides differ within the part.
    small, shrink, growth = r.abs() < SMALL, p_drop.exp(), r.expm1()
    excess_within = part.excess * shrink
    excess += torch.where(small, excess_within * (1 + growth), 0)
    return excess, close_kl + torch.where(small, product_or_zero(shrink, part.close_kl) + excess_within * growth, 0)


def kl_of(s: Statistics, features: Features) -> Tensor:
    """Each row's KL(p || q): from the close sums if its sides are close, and otherwise by the usual formula."""
    total_p, _ = as_p_and_q(s.student_sumexp, s.teacher_sumexp, features)
    ratio = log_total_ratio(s, features)
    # `close_kl` is of p and q before they are normalised. This is the part of it that their totals account for.
    of_totals = torch.where(ratio.abs() < SMALL, exp_remainder(ratio), s.excess / total_p - ratio)
    return torch.where(are_close(s, features), s.close_kl / total_p - of_totals, usual_kl(s, features))


def log_probabilities(pair: Pair, s: Statistics, objective: Objective) -> tuple[Tensor, Tensor]:
    """The student's and the teacher's, given the statistics of whole rows."""
    student_scale, teacher_scale = scales_of(objective)
    return (
        (pair.student - s.row_max).mul_(student_scale).sub_(s.student_sumexp.log()),
        (pair.teacher - s.teacher_max).mul_(teacher_scale).sub_(s.teacher_sumexp.log()),
    )


def refined_log_ratio(otherwise: Tensor, pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    """`log(q / p)` of the normalised sides, where it is small and its row is close. Elsewhere, `otherwise`."""
    if not may_be_close(s, features):
        return otherwise
    exact = exact_log_ratio(pair, s, objective, features).sub_(log_total_ratio(s, features))
    return torch.where(are_close(s, features) & (exact.abs() < SMALL), exact, otherwise)


def log_mixture_over_side(log_other_over_side: Tensor, share: Tensor, other_share: Tensor) -> Tensor:
    """`log(mixture / side)` with all its digits, where `mixture = share * side + other_share * other`."""
    r = log_other_over_side
    above_one = expm1_(r.clamp(max=1)).mul_(other_share)  # mixture / side - 1
    if_far_from_one = torch.logaddexp(r + other_share.log(), share.log())
    above_one = torch.where(r < 1, above_one, r.exp().sub_(1).mul_(other_share))
    return torch.where(above_one.abs() < 0.5, above_one.log1p(), if_far_from_one)


class Mixture:
    """The probabilities of a slab under the student, the teacher and their mixture, given whole rows' statistics.

    A row *needs care* if its divergence is so small that differences of log-probabilities would lose it: its sides
    are close, or one far outweighs the other. Its terms come from `log(student / teacher)` instead.
    """

    def __init__(self, pair: Pair, s: Statistics, objective: Objective, features: Features) -> None:
        log_student, log_teacher = log_probabilities(pair, s, objective)
        self.student, self.teacher = log_student.exp(), log_teacher.exp()
        self.log_student, self.log_teacher = log_student.clamp_(min=IMPOSSIBLE), log_teacher.clamp_(min=IMPOSSIBLE)
        self.teacher_share, self.student_share = mixture_shares(objective, like=log_student)
        self.mixture = (self.teacher * self.teacher_share).addcmul_(self.student, self.student_share)
        self.log_mixture = self.mixture.clamp(min=torch.finfo(log_student.dtype).tiny).log_()
        rough_divergence = self.teacher_share * self.student_share * usual_kl(s, features).clamp_(max=1)
        self.needs_care = rough_divergence < CAREFUL_MIXTURE
        self.r: Tensor | None = None  # log(student / teacher), unless no row needs care
        if may_hold_for_a_row(self.needs_care):
            self.r = refined_log_ratio(self.log_student - self.log_teacher, pair, s, objective, features)

    def log_over_student(self) -> Tensor:
        """`log(mixture / student)` of every class."""
        usual = self.log_mixture - self.log_student
        if self.r is None:
            return usual
        careful = log_mixture_over_side(-self.r, share=self.student_share, other_share=self.teacher_share)
        return torch.where(self.needs_care, careful, usual)

    def log_over_teacher(self) -> Tensor:
        """`log(mixture / teacher)` of every class."""
        usual = self.log_mixture - self.log_teacher
        if self.r is None:
            return usual
        careful = log_mixture_over_side(self.r, share=self.teacher_share, other_share=self.student_share)
        return torch.where(self.needs_care, careful, usual)

    def kl_from(self, side: Tensor, log_over_side: Tensor) -> Tensor:
        """These classes' share of each row's KL(side || mixture), given `log(mixture / side)`."""
        usual = -(side * log_over_side).sum(1, keepdim=True)
        if self.r is None:
            return usual
        return torch.where(self.needs_care, kl_term(side, self.mixture, log_over_side).sum(1, keepdim=True), usual)


def mixture_shares(objective: Objective, like: Tensor) -> tuple[Tensor, Tensor]:
    """The teacher's and the student's shares of a mixture, `beta` and `1 - beta`, as 0-d tensors."""
    zero = like.new_zeros(())
    return zero + required(objective.beta), zero + required(objective.beta_complement)


def surplus_of(log_over_student: Tensor, pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    """Each class's *surplus*: `log(student / mixture)`, less a constant of its row.

    A mixture's gradient needs the distance of the surplus from its mean under the student, whatever the constant is.
    If the student is sure of one class, that class is nearly all of the mean. The constant then makes the surplus
    zero at a class that both sides rank first, so that nothing cancels. In other rows the constant is zero.
    """
    is_sure = s.student_sumexp < SURE_SUMEXP
    if not may_hold_for_a_row(is_sure):
        return -log_over_student
    teacher_share, student_share = mixture_shares(objective, like=log_over_student)
    at_maxima = log_mixture_over_side(log_total_ratio(s, features), share=student_share, other_share=teacher_share)
    is_both_maxima = is_sure & (pair.student == s.row_max) & (pair.teacher == s.teacher_max)
    return (torch.where(is_sure, at_maxima, 0) - log_over_student).masked_fill_(is_both_maxima, 0)


def with_mixture_sums(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Statistics:
    """The second pass of a mixture: `s`, which has both sides' normalisers, with the three sums that need those."""
    mixture = Mixture(pair, s, objective, features)
    teacher_to_mixture = mixture.kl_from(mixture.teacher, mixture.log_over_teacher())
    log_over_student = mixture.log_over_student()
    mean_surplus = surplus_of(log_over_student, pair, s, objective, features).mul_(mixture.student).sum(1, keepdim=True)
    return s._replace(
        mean_surplus=mean_surplus,
        student_to_mixture=mixture.kl_from(mixture.student, log_over_student),
        teacher_to_mixture=teacher_to_mixture,
    )


def divergence_of(s: Statistics, objective: Objective, features: Features) -> Tensor:
    """Each row's divergence, which rounding is not allowed to make negative."""
    if not features.mixture:
        return kl_of(s, features).clamp_(min=0)
    teacher_share, student_share = required(objective.beta), required(objective.beta_complement)
    return (teacher_share * s.teacher_to_mixture + student_share * s.student_to_mixture).clamp_(min=0)


def divergence_gradient(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    """The gradient of each row's divergence with respect to the student's scaled logits."""
    if features.mixture:
        return mixture_gradient(pair, s, objective, features)
    if features.reverse:
        return reverse_kl_gradient(pair, s, objective, features)
    return forward_kl_gradient(pair, s, objective, features)


def forward_kl_gradient(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    """The student's probabilities less the teacher's. Where those nearly cancel, `teacher * (exp(r) - 1)`."""
    log_student, log_teacher = log_probabilities(pair, s, objective)
    teacher = log_teacher.exp_()
    usual = log_student.exp_().sub_(teacher)
    if not may_be_close(s, features):
        return usual
    r = refined_log_ratio(teacher.new_full((), math.inf), pair, s, objective, features)
    return torch.where(r < math.inf, exp_remainder(r).add_(r).mul_(teacher), usual)


def reverse_kl_gradient(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    """The student's probabilities, times the distance of `log(p / q)` from its mean under them.

    Both sides' normalisers drop out of that distance, and so do their rounding errors.
    """
    student_scale, teacher_scale = scales_of(objective)
    log_p = (pair.student - s.row_max).mul_(student_scale)
    log_ratio = (s.teacher_max - pair.teacher).mul_(teacher_scale).add_(log_p)
    kl_sum = s.kl
    if may_be_close(s, features):
        r, close = exact_log_ratio(pair, s, objective, features), are_close(s, features)
        log_ratio = torch.where(close & (r.abs() < SMALL), r.neg_(), log_ratio)
        # Where the student is far surer than the teacher, it is the two close sums that cancel.
        far_surer = (s.student_sumexp < SURE_SUMEXP) & (s.close_kl > 16 * s.kl.abs())
        kl_sum = torch.where(close & ~far_surer, s.close_kl - s.excess, s.kl)
    student = log_p.exp_().div_(s.student_sumexp)
    return log_ratio.sub_(kl_sum / s.student_sumexp).mul_(student).masked_fill_(student == 0, 0)


def mixture_gradient(pair: Pair, s: Statistics, objective: Objective, features: Features) -> Tensor:
    """`(1 - beta) * student * (surplus - mean surplus)`: see `surplus_of`."""
    mixture = Mixture(pair, s, objective, features)
    surplus = surplus_of(mixture.log_over_student(), pair, s, objective, features)
    return surplus.sub_(s.mean_surplus).mul_(mixture.student).mul_(mixture.student_share)
