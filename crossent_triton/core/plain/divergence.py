"""`kernels/maths/divergence.py` in PyTorch, whose `tanh` and `log1p` take the place of its series."""

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.arguments import Objective, Statistics
from ...kernels.features import Features

IMPOSSIBLE = -1e30


def expm1_(x: Tensor) -> Tensor:
    """For x up to 1. PyTorch's own takes ten times as long on a CPU."""
    half = x.mul_(0.5).tanh_()
    return half.div_(half.mul(-0.5).add_(0.5))


def kl_term(p: Tensor, q: Tensor, r: Tensor) -> Tensor:
    """`q - p - p r`, where `r` is `log(q / p)`. It blends its two forms, since `where` is slow on a CPU."""
    near = r.nan_to_num(1).clamp_(-1, 1)
    is_far = near.abs().floor_()
    far = (q - p).sub_((p * r).nan_to_num_(0, math.inf, -math.inf)).mul_(is_far)
    return far.addcmul_(expm1_(near.clone()).sub_(near).mul_(p), is_far.neg_().add_(1))


def sides(student: Tensor, teacher: Tensor, features: Features) -> tuple[Tensor, Tensor]:
    return (student, teacher) if features.reverse else (teacher, student)


def regrouped(
    s: Statistics, student_drop: Tensor, teacher_drop: Tensor, whole: Statistics, features: Features
) -> Tensor:
    (p, q), (p_drop, q_drop) = (
        sides(s.student_sumexp, s.teacher_sumexp, features),
        sides(student_drop, teacher_drop, features),
    )
    whole_p, whole_q = sides(whole.student_sumexp, whole.teacher_sumexp, features)
    ratio, shrink = torch.where(whole_q > 0, (whole_q / whole_p).log(), 0), p_drop.exp()
    own = torch.where(shrink > 0, s.kl * shrink, 0)
    return own + kl_term(p * shrink, q * (q_drop - ratio).exp(), (q / p).log() + (q_drop - p_drop) - ratio)


def log_probabilities(student: Tensor, teacher: Tensor, s: Statistics, objective: Objective) -> tuple[Tensor, Tensor]:
    return (
        (student - s.peak).mul_(objective.student_gain).sub_(s.student_sumexp.log()),
        (teacher - s.teacher_peak).mul_(objective.teacher_gain).sub_(s.teacher_sumexp.log()),
    )


def to_mixture(log_student: Tensor, log_teacher: Tensor, beta: Any) -> tuple[Tensor, Tensor]:
    r = log_teacher.clamp(min=IMPOSSIBLE) - log_student.clamp(min=IMPOSSIBLE)
    share = r.new_zeros(()) + beta
    to_larger = expm1_(r.abs().neg_()).mul_(torch.where(r > 0, 1 - share, share)).log1p_()
    return to_larger + r.clamp(min=0), to_larger.sub_(r.clamp_(max=0))


def mixture_terms(student: Tensor, teacher: Tensor, s: Statistics, objective: Objective) -> tuple[Tensor, Tensor]:
    log_student, log_teacher = log_probabilities(student, teacher, s, objective)
    from_student, from_teacher = to_mixture(log_student, log_teacher, objective.beta)
    q, p = log_student.exp_(), log_teacher.exp_()
    mixture = torch.lerp(q, p, objective.beta)
    return kl_term(q, mixture, from_student), kl_term(p, mixture, from_teacher)


def divergence_of(s: Statistics, objective: Objective, features: Features) -> Tensor:
    if features.mixture:
        return (objective.beta * s.teacher_to_mixture + (1 - objective.beta) * s.student_to_mixture).clamp_(min=0)
    p, q = sides(s.student_sumexp, s.teacher_sumexp, features)
    return torch.where(q > 0, s.kl / p, math.nan).clamp_(min=0)


def divergence_gradient(
    student: Tensor, teacher: Tensor, s: Statistics, objective: Objective, features: Features
) -> Tensor:
    log_student, log_teacher = log_probabilities(student, teacher, s, objective)
    q = log_student.exp()
    if features.mixture:
        from_student, _ = to_mixture(log_student, log_teacher, objective.beta)
        return from_student.add_(s.student_to_mixture).mul_(q).mul_(objective.beta - 1)
    if features.reverse:
        return log_student.sub_(log_teacher).sub_(s.kl / s.student_sumexp).mul_(q).masked_fill_(q == 0, 0)
    return q.sub_(log_teacher.exp_())
