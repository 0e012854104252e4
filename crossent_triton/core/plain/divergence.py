"""`kernels/maths/divergence.py` in PyTorch, whose `expm1` and `log1p` take the place of its series."""

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.arguments import Objective, Statistics
from ...kernels.features import Features

IMPOSSIBLE = -1e30


def kl_term(p: Tensor, q: Tensor, r: Tensor) -> Tensor:
    return torch.where(r.abs() < 1, r.expm1().sub_(r).mul_(p), (p * r).masked_fill_(p == 0, 0).neg_().add_(q).sub_(p))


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
    to_larger = r.abs().neg_().expm1_().mul_(torch.where(r > 0, 1 - share, share)).log1p_()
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
