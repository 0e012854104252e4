"""The row maths in plain PyTorch, for other devices and float64. It mirrors `kernels/launch.py`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from .kernels.arguments import Batch, Extras, Gradients, Normalizer, Objective, PerToken, Statistics, Upstream
from .request import accumulator_dtype

# Rows are taken about this many logits at a time, which bounds the temporaries and keeps them in cache.
SLAB = 2**20
# How many slab-sized temporaries are alive at once.
SLAB_COPIES = 6


def slabs(shape: torch.Size) -> Iterator[tuple[tuple[int | slice, ...], slice]]:
    """Indices into [tokens, classes] or [outer, inner, classes], each with the tokens that it covers."""
    rows = max(SLAB // max(shape[-1], 1), 1)
    inner = shape[1] if len(shape) == 3 else 1
    if inner <= rows:
        step = rows // max(inner, 1)
        for i in range(0, shape[0], step):
            yield (slice(i, i + step),), slice(i * inner, (i + step) * inner)
    else:
        for i in range(shape[0]):
            for j in range(0, inner, rows):
                yield (i, slice(j, j + rows)), slice(i * inner + j, i * inner + min(j + rows, inner))


def lowest(tensor: Tensor) -> float:
    return torch.finfo(tensor.dtype).min


def integer_words(records: Tensor) -> Tensor:
    return records.view(torch.int64 if records.dtype == torch.float64 else torch.int32)[..., -2:]


def load_records(records: Tensor) -> Statistics:
    return Statistics(*records[..., :-2].unbind(-1), *integer_words(records).unbind(-1))


def store_records(records: Tensor, s: Statistics) -> None:
    records[:, :-2] = torch.stack(s[:-2], -1)
    integer_words(records).copy_(torch.stack(s[-2:], -1))


class Slab:
    """Some rows in the accumulator's dtype, with their targets."""

    def __init__(self, batch: Batch, index: tuple[int | slice, ...], tokens: slice, objective: Objective) -> None:
        dtype = accumulator_dtype(batch.logits)
        self.logits = batch.logits[index].to(dtype).flatten(0, -2)
        self.squashed = self.logits if objective.squash is None else (self.logits * objective.squash).tanh_()
        self.weights = None if batch.class_weights is None else batch.class_weights.to(dtype)
        self.probabilities = self.counted = None
        if batch.probabilities is not None:
            self.probabilities = batch.probabilities[index].to(dtype).flatten(0, -2)
        else:
            labels = batch.labels[tokens].long()
            self.counted = labels != objective.ignore_index
            labels = labels if batch.first_class is None else labels - batch.first_class
            self.owned = self.counted & (labels >= 0) & (labels < self.logits.shape[1])
            self.column = torch.where(self.owned, labels, 0)[:, None]

    def weighted(self, values: Tensor) -> Tensor:
        return values if self.weights is None else values * self.weights


def gather(slab: Slab, objective: Objective, extras: Extras) -> Statistics:
    tokens, classes = slab.logits.shape
    zero, column = slab.logits.new_zeros(tokens), slab.logits.new_zeros(tokens, dtype=torch.int64)
    s = Statistics._make([zero] * 10 + [column, column + classes])
    if classes == 0:
        return s._replace(peak=zero + lowest(zero), top=zero - math.inf)
    peak = slab.squashed.amax(1).clamp_(min=lowest(zero))
    centred = slab.squashed - peak[:, None]
    e = (centred * objective.gain).exp_() if objective.gain != 1 else centred.exp()
    s = s._replace(peak=peak, total=e.sum(1))
    if extras.entropy:
        s = s._replace(moment=e.mul_(centred.clamp(min=lowest(zero))).sum(1))
    if extras.argmax:
        top, argmax = slab.logits.max(1)
        s = s._replace(top=torch.where(top.isnan(), math.inf, top), argmax=argmax)
    if objective.smoothing is not None:
        mass = classes if slab.weights is None else slab.weights.sum()
        s = s._replace(spread=slab.weighted(centred).sum(1), spread_mass=zero + mass)
    if slab.probabilities is None:
        picked = torch.where(slab.owned, centred.gather(1, slab.column)[:, 0], 0)
        mass = torch.where(slab.owned, zero + 1 if slab.weights is None else slab.weights[slab.column[:, 0]], 0)
        return s._replace(picked=picked, picked_mass=zero + slab.owned, aimed=mass * picked, aimed_mass=mass)
    q = slab.probabilities
    terms = centred.masked_fill_(q == 0, 0).mul_(q)
    s = s._replace(picked=terms.sum(1), picked_mass=q.sum(1))
    if slab.weights is None:
        return s._replace(aimed=s.picked, aimed_mass=s.picked_mass)
    return s._replace(aimed=slab.weighted(terms).sum(1), aimed_mass=slab.weighted(q).sum(1))


def target_shares(s: Statistics, objective: Objective) -> tuple[float, Tensor]:
    smoothing = objective.smoothing or 0.0
    return 1 - smoothing, smoothing / s.classes.to(s.total.dtype)


def write_results(
    results: PerToken, tokens: slice, s: Statistics, counted: Tensor | None, objective: Objective
) -> None:
    """`counted` is None for probability targets."""
    if counted is not None:
        owned = (s.picked_mass == 1) | ~counted
        torch._assert_async(owned.all(), "crossent_triton: a target is neither a class index nor ignore_index")
    log_total = s.total.log()
    logsumexp = objective.gain * s.peak + log_total
    kept, each = target_shares(s, objective)
    loss = objective.z_loss * logsumexp * logsumexp
    if kept or counted is not None:
        loss += kept * (s.aimed_mass * log_total - objective.gain * s.aimed)
    if objective.smoothing is not None:
        loss += each * (s.spread_mass * log_total - objective.gain * s.spread)
    values = PerToken(
        loss=loss,
        weight=1.0 if counted is None else s.aimed_mass,
        log_probs=objective.gain * s.picked - s.picked_mass * log_total,
        logsumexp=logsumexp,
        entropy=log_total - objective.gain * s.moment / s.total,
        argmax=s.argmax,
    )
    for buffer, value, when_ignored in zip(results, values, PerToken(0, 0, 0, 0, 0, -1), strict=True):
        if buffer is not None:
            buffer[tokens] = value if counted is None else torch.where(counted, value, when_ignored)


def slab_gradients(
    slab: Slab, s: Statistics, upstream: Upstream, tokens: slice, objective: Objective, wanted: Gradients
) -> Gradients:
    """The formula of `kernels/objective.py`."""
    at_loss, at_log_probs, at_logsumexp, at_entropy = (
        torch.zeros_like(s.total) if each is None else each[tokens] for each in upstream[2:]
    )
    if upstream.reduced is not None:
        at_loss = at_loss + upstream.reduced / (1 if upstream.denominator is None else upstream.denominator)
    kept, each = target_shares(s, objective)
    log_total = s.total.log()
    centred = slab.squashed - s.peak[:, None]
    pull = -at_loss * kept

    for_target = None
    if wanted.probabilities is not None:
        for_target = slab.weighted(pull[:, None] * (objective.gain * centred - log_total[:, None]))
    if wanted.logits is None:
        return Gradients(None, for_target)

    slope = objective.gain * (objective.squash or 1.0)
    mass = kept * s.aimed_mass + each * s.spread_mass + 2 * objective.z_loss * (objective.gain * s.peak + log_total)
    a = (at_loss * mass - at_log_probs * s.picked_mass + at_logsumexp)[:, None]
    if upstream.entropy is not None:
        a = a - (at_entropy * objective.gain)[:, None] * (centred - (s.moment / s.total)[:, None]).clamp_(
            min=-1000 / objective.gain
        )
    values = (
        (centred.mul_(objective.gain) if objective.gain != 1 else centred).exp_().mul_(a * slope / s.total[:, None])
    )
    if objective.smoothing is not None:
        values -= slab.weighted((at_loss * each * slope)[:, None])
    if slab.probabilities is not None:
        values.addcmul_(slab.weighted(slab.probabilities), (pull * slope)[:, None])
    else:
        at_label = torch.where(slab.owned, (pull * s.aimed_mass + at_log_probs) * slope, 0)
        values.scatter_add_(1, slab.column, at_label[:, None])
    if objective.squash is not None:
        values *= slab.squashed.square().neg_().add_(1)
    if slab.counted is not None and not (values.is_cpu and slab.counted.all()):
        values.masked_fill_(~slab.counted[:, None], 0)
    return Gradients(values, for_target)


def sweep(
    batch: Batch,
    objective: Objective,
    *,
    extras: Extras,
    known: Tensor | None = None,
    records: Tensor | None = None,
    results: PerToken = PerToken(),
    upstream: Upstream = Upstream(),
    gradients: Gradients = Gradients(),
) -> None:
    for index, tokens in slabs(batch.logits.shape):
        slab = Slab(batch, index, tokens, objective)
        s = gather(slab, objective, extras) if known is None else load_records(known[tokens])
        if records is not None:
            store_records(records[tokens], s)
        if any(buffer is not None for buffer in results):
            write_results(results, tokens, s, slab.counted, objective)
        if any(buffer is not None for buffer in gradients) and slab.logits.numel():
            values = slab_gradients(slab, s, upstream, tokens, objective, gradients)
            for buffer, value in zip(gradients, values, strict=True):
                if buffer is not None:
                    buffer[index] = value.view(buffer[index].shape)


def merge(partial: Tensor, records: Tensor, labels: Tensor, objective: Objective, results: PerToken | None) -> None:
    s = load_records(partial)
    peak = s.peak.amax(0)
    drop = (s.peak - peak).clamp_(min=lowest(peak))
    shrink = (drop * objective.gain).exp_()
    total = s.total * shrink
    top, winner = s.top.max(0)
    argmax = (s.argmax + s.classes.cumsum(0) - s.classes).gather(0, winner[None])[0]
    whole = Statistics(
        peak, total.sum(0), (s.moment * shrink + total * drop).sum(0),
        (s.picked + s.picked_mass * drop).sum(0), s.picked_mass.sum(0),
        (s.aimed + s.aimed_mass * drop).sum(0), s.aimed_mass.sum(0),
        (s.spread + s.spread_mass * drop).sum(0), s.spread_mass.sum(0),
        top, argmax, s.classes.sum(0),
    )  # fmt: skip
    store_records(records, whole)
    if results is not None:
        write_results(results, slice(None), whole, labels.long() != objective.ignore_index, objective)


def divisor_of(normalizer: Tensor | float, like: Tensor) -> Tensor:
    """A normalizer of zero counts as infinite, which makes the loss and every gradient zero."""
    divisor = like.new_zeros(()) + normalizer
    return torch.where(divisor == 0, math.inf, divisor)


def reduce(loss: Tensor, losses: Tensor, normalizer: Normalizer, weights: Tensor, denominator: Tensor) -> None:
    denominator.copy_(weights.sum() if normalizer is None else divisor_of(normalizer, losses))
    loss.copy_(torch.where(denominator == math.inf, 0, losses.sum() * (denominator != 0) / denominator))
