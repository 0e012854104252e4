"""`statistics.py` and `gathering.py` of `kernels/maths` in PyTorch: a few whole rows at a time, with no lanes."""

import math
from typing import Any

import torch
from torch import Tensor

from ...kernels.arguments import Batch, Objective, Pair, Statistics
from ...kernels.features import SUMS, Features, pair_starts
from .divergence import (
    are_close,
    close_terms,
    exact_log_ratio,
    may_be_close,
    recentred_close_sums,
    sides,
    times,
    with_mixture_sums,
)

ARGMAX = Statistics._fields.index("argmax")


def as_floats(records: Tensor) -> Tensor:
    return records.view(torch.float64 if records.dtype == torch.int64 else torch.float32)


def stored_fields(features: Features) -> list[int]:
    return [field for first in pair_starts(features.recorded) for field in (first, first + 1)]


def load_records(records: Tensor, features: Features) -> Statistics:
    """Each field is a column."""
    floats = as_floats(records)
    fields = [floats.new_zeros(())] * len(Statistics._fields)
    for word, field in enumerate(stored_fields(features)):
        fields[field] = (records if field == ARGMAX else floats)[..., word : word + 1]
    return Statistics(*fields)


def store_records(records: Tensor, s: Statistics, features: Features) -> None:
    floats = as_floats(records)
    for word, field in enumerate(stored_fields(features)):
        (records if field == ARGMAX else floats)[:, word : word + 1] = s[field]


def lowest(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).min


def capped(logits: Tensor, tanh_scale: Any) -> Tensor:
    return logits if tanh_scale is None else (logits * tanh_scale).tanh_()


def exponential(centred: Tensor, softmax_scale: Any) -> Tensor:
    return (
        centred.exp() if isinstance(softmax_scale, float) and softmax_scale == 1 else (centred * softmax_scale).exp_()
    )


class Tokens:
    """What some rows have once, each as a column or a number."""

    def __init__(self, batch: Batch, rows: slice, classes: int, objective: Objective) -> None:
        self.counted: Any = None
        if batch.labels is not None:
            labels = batch.labels[rows, None].long()
            self.counted = labels != objective.ignore_index
            labels = labels if batch.first_class is None else labels - batch.first_class
            self.owned = self.counted & (labels >= 0) & (labels < classes)
            self.label = torch.where(self.owned, labels, 0)
        self.softmax_scale = objective.softmax_scale
        if batch.temperatures is not None:
            self.softmax_scale = self.softmax_scale / torch.where(self.counted, batch.temperatures[rows, None], 1)
        self.weight = 1.0 if batch.token_weights is None else batch.token_weights[rows, None]
        self.vocabulary = classes if batch.vocabulary is None else batch.vocabulary


class Slab:
    """Some rows in the accumulator's dtype."""

    def __init__(self, batch: Batch, index: Any, objective: Objective, dtype: torch.dtype) -> None:
        def taken(tensor: Tensor | None) -> Any:
            return None if tensor is None else tensor[index].to(dtype).flatten(0, -2)

        self.logits, self.probabilities = taken(batch.logits), taken(batch.probabilities)
        self.u = capped(self.logits, objective.tanh_scale)
        teacher = taken(batch.teacher)
        self.teacher: Any = None if teacher is None else capped(teacher, objective.teacher_tanh_scale)
        self.pair = Pair(self.u, self.teacher, self.logits, teacher)
        self.weights = None if batch.class_weights is None else batch.class_weights.to(dtype)
        self.first_class = batch.first_class

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights


def row_sum(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def softmax_sums(s: Statistics, slab: Slab, centred: Tensor, tokens: Tokens, features: Features) -> Statistics:
    e = exponential(centred, tokens.softmax_scale)
    if features.labels:
        e.scatter_(1, tokens.label, e.gather(1, tokens.label).masked_fill_(tokens.owned, 0))
        own = torch.where(tokens.owned, centred.gather(1, tokens.label), 0)
        mass = tokens.owned.to(e.dtype)
        weight = mass if slab.weights is None else torch.where(tokens.owned, slab.weights[tokens.label], 0)
        s = s._replace(target_sum=own, target_mass=mass, weighted_sum=weight * own, weighted_mass=weight)
    s = s._replace(sumexp=row_sum(e))
    if features.sumsq:
        s = s._replace(sumsq=row_sum(e * e))
    if features.entropy and slab.teacher is None:
        s = s._replace(moment=row_sum(e.mul_(centred.clamp(min=lowest(e)))))
    if features.smoothing or features.mean_logit:
        mass = centred.shape[1] if slab.weights is None else slab.weights.sum()
        s = s._replace(class_sum=row_sum(slab.weighted(centred)), class_mass=s.class_mass + mass)
    if features.soft:
        q = slab.probabilities
        terms = centred.masked_fill_(q == 0, 0).mul_(q)
        s = s._replace(target_sum=row_sum(terms), target_mass=row_sum(q))
        if slab.weights is None:
            return s._replace(weighted_sum=s.target_sum, weighted_mass=s.target_mass)
        s = s._replace(weighted_sum=row_sum(slab.weighted(terms)), weighted_mass=row_sum(slab.weighted(q)))
    return s


def divergence_sums(s: Statistics, slab: Slab, centred: Tensor, objective: Objective, features: Features) -> Statistics:
    teacher_max = slab.teacher.amax(1, keepdim=True).clamp_(min=lowest(centred))
    student, teacher = centred * objective.student_scale, (slab.teacher - teacher_max).mul_(objective.teacher_scale)
    log_p, log_q = sides(student, teacher, features)
    log_ratio = log_p - log_q
    p, q = log_p.exp_(), log_q.exp_()  # and so `student` and `teacher` too
    kl = times(p, log_ratio)
    del log_ratio
    s = s._replace(
        teacher_max=teacher_max, teacher_sumexp=row_sum(teacher), student_sumexp=row_sum(student), kl=row_sum(kl)
    )
    if features.mixture:
        s = s._replace(overlap=row_sum((p * q).sqrt_()))
    if features.entropy:
        s = s._replace(moment=row_sum(centred.clamp(min=lowest(centred)).mul_(student)))
    total_p, total_q = sides(s.student_sumexp, s.teacher_sumexp, features)
    excess, close_kl = total_q - total_p, s.kl + (total_q - total_p)
    if may_be_close(s, features):
        excesses, close_kls = close_terms(p, q, exact_log_ratio(slab.pair, s, objective, features), kl)
        close = are_close(s, features)
        excess, close_kl = (
            torch.where(close, row_sum(excesses), excess),
            torch.where(close, row_sum(close_kls), close_kl),
        )
    return s._replace(excess=excess, close_kl=close_kl)


def gather(
    slab: Slab, tokens: Tokens, known: Statistics | None, objective: Objective, features: Features
) -> Statistics:
    if known is not None:
        return with_mixture_sums(slab.pair, known, objective, features)
    zero = slab.u.new_zeros(len(slab.u), 1)
    s = Statistics(*[zero] * len(Statistics._fields))._replace(argmax=zero.long() + 2**30, argmax_logit=zero - math.inf)
    if slab.u.shape[1] == 0:
        return s._replace(row_max=zero + lowest(zero), teacher_max=zero + lowest(zero))
    s = s._replace(row_max=slab.u.amax(1, keepdim=True).clamp_(min=lowest(zero)))
    centred = slab.u - s.row_max
    if features.argmax:
        argmax_logit, argmax = slab.logits.max(1, keepdim=True)
        argmax = argmax if slab.first_class is None else argmax + slab.first_class
        s = s._replace(argmax_logit=torch.where(argmax_logit.isnan(), math.inf, argmax_logit), argmax=argmax)
    if slab.teacher is not None:
        s = divergence_sums(s, slab, centred, objective, features)
    return softmax_sums(s, slab, centred, tokens, features) if features.labels or features.soft else s


def merged(parts: Statistics, softmax_scale: Any, objective: Objective, features: Features) -> Statistics:
    """Of fields shaped [parts, tokens, 1]."""
    row_max = parts.row_max.amax(0)
    drop = (parts.row_max - row_max).clamp_(min=lowest(row_max))
    shrink = exponential(drop, softmax_scale)
    moved = parts._replace(
        sumexp=parts.sumexp * shrink,
        moment=parts.moment * shrink + parts.sumexp * shrink * drop,
        sumsq=parts.sumsq * shrink * shrink,
        target_sum=parts.target_sum + parts.target_mass * drop,
        weighted_sum=parts.weighted_sum + parts.weighted_mass * drop,
        class_sum=parts.class_sum + parts.class_mass * drop,
    )
    if features.kl or features.mixture:
        teacher_max = parts.teacher_max.amax(0)
        drops = drop * objective.student_scale, (parts.teacher_max - teacher_max) * objective.teacher_scale
        moved = moved._replace(
            teacher_max=teacher_max, student_sumexp=parts.student_sumexp * drops[0].exp(),
            teacher_sumexp=parts.teacher_sumexp * drops[1].exp(),
            moment=parts.moment * drops[0].exp() + parts.student_sumexp * drops[0].exp() * drop,
        )  # fmt: skip
        (p_drop, q_drop), (p, _) = sides(*drops, features), sides(parts.student_sumexp, parts.teacher_sumexp, features)
        moved = moved._replace(row_max=row_max, kl=times(p_drop.exp(), parts.kl + times(p, p_drop - q_drop)))
        excess, close_kl = recentred_close_sums(parts, moved, p_drop, objective, features)
        moved = moved._replace(
            excess=excess, close_kl=close_kl, overlap=parts.overlap * (p_drop / 2 + q_drop / 2).exp()
        )
    whole = Statistics(*[each.sum(0) if SUMS >> i & 1 else each for i, each in enumerate(moved)])._replace(
        row_max=row_max
    )
    if features.argmax:
        argmax_logit = parts.argmax_logit.amax(0)
        whole = whole._replace(
            argmax_logit=argmax_logit,
            argmax=torch.where(parts.argmax_logit == argmax_logit, parts.argmax, 2**30).amin(0),
        )
    return whole
