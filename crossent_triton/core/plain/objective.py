"""`kernels/maths/objective.py` in PyTorch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.arguments import Gradients, Objective, PerToken, Statistics, Upstream
from ...kernels.features import Features
from ..torch_internals import assert_on_device
from .divergence import divergence_gradient, divergence_of
from .statistics import Slab, Tokens, exponential, lowest

WHEN_IGNORED = PerToken(*[0] * len(PerToken._fields))._replace(argmax=-1)


class Totals(NamedTuple):
    own: Any  # the label's exponential
    total: Tensor
    log_total: Tensor
    mean_centred: Tensor


class Coefficients(NamedTuple):
    a: Tensor
    b: Tensor | None
    c: Any
    d: Any
    at_label: Tensor
    pull: Any
    log_total: Tensor
    divergence: Any


def totals(s: Statistics, softmax_scale: Any, features: Features) -> Totals:
    own: Any = s.target_mass * exponential(s.target_sum, softmax_scale) if features.labels else 0.0
    total, moment = s.sumexp + own, s.moment
    if features.labels and features.entropy:
        moment = moment + own * s.target_sum.clamp(min=lowest(total))
    return Totals(own, total, (s.sumexp + (own - 1)).log1p_(), moment / total)


def target_shares(tokens: Tokens, objective: Objective) -> tuple[Any, Any]:
    return (
        (1.0, 0.0)
        if objective.smoothing is None
        else (1 - objective.smoothing, objective.smoothing / tokens.vocabulary)
    )


def write_results(
    results: PerToken, rows: slice, s: Statistics, tokens: Tokens, objective: Objective, features: Features
) -> None:
    softmax_scale, counted = tokens.softmax_scale, tokens.counted
    own, _, log_total, mean_centred = totals(s, softmax_scale, features)
    lse = softmax_scale * s.row_max + log_total
    if features.labels:
        owned = (s.target_mass == 1) | ~counted
        assert_on_device(owned.all(), "crossent_triton: a target is neither a class index nor ignore_index")

    def loss() -> Tensor:
        value = torch.zeros_like(lse)
        if features.labels or features.soft:
            kept, each = target_shares(tokens, objective)
            value = kept * (s.weighted_mass * log_total - softmax_scale * s.weighted_sum)
            if objective.smoothing is not None:
                value = torch.where(torch.zeros_like(lse) + kept == 0, 0, value) if features.soft else value
                value += each * (s.class_mass * log_total - softmax_scale * s.class_sum)
            if objective.z_loss is not None:
                value += objective.z_loss * lse * lse
            if objective.target_weight is not None:
                value *= objective.target_weight
        if features.kl or features.mixture:
            value += divergence_of(s, objective, features)
        return value * tokens.weight

    def entropy() -> Tensor:
        if features.kl or features.mixture:
            return s.student_sumexp.log() - objective.student_scale * s.moment / s.student_sumexp
        return log_total - softmax_scale * mean_centred

    values = PerToken(
        loss=loss,
        share=lambda: s.weighted_mass if features.labels else torch.ones_like(lse),
        log_probs=lambda: softmax_scale * s.target_sum - s.target_mass * log_total,
        lse=lambda: lse,
        entropy=entropy,
        argmax=lambda: s.argmax,
        mean_logit=lambda: softmax_scale * (s.row_max + s.class_sum / tokens.vocabulary),
        log_sum_sq_probs=lambda: (s.sumsq + own * own).log() - 2 * log_total,
    )
    for buffer, value, when_ignored in zip(results, values, WHEN_IGNORED, strict=True):
        if buffer is not None:
            buffer[rows, None] = value() if counted is None else torch.where(counted, value(), when_ignored)


def steepest_slope(softmax_scale: Any, tanh_scale: Any) -> Any:
    return softmax_scale if tanh_scale is None else softmax_scale * tanh_scale


def flattened(gradient: Tensor, u: Tensor, tanh_scale: Any) -> Tensor:
    return gradient if tanh_scale is None else gradient.mul_(u.square().neg_().add_(1))


def coefficients(
    s: Statistics, upstream: Upstream, rows: slice, tokens: Tokens, objective: Objective, features: Features
) -> Coefficients:
    def arriving(values: Tensor | None) -> Any:
        return 0.0 if values is None else values[rows, None]

    own, total, log_total, mean_centred = totals(s, tokens.softmax_scale, features)
    dloss, divergence = arriving(upstream.dloss), None
    if upstream.dreduced is not None:
        dloss = upstream.dreduced / (1 if upstream.denominator is None else upstream.denominator)
    dloss = dloss * tokens.weight
    if features.kl or features.mixture:
        divergence = dloss * steepest_slope(objective.student_scale, objective.tanh_scale)
    if objective.target_weight is not None:
        dloss = dloss * objective.target_weight
    kept, each = target_shares(tokens, objective)

    attraction, rest, b = dloss * kept * s.weighted_mass - arriving(upstream.dlog_probs), arriving(upstream.dlse), None
    if objective.smoothing is not None:
        rest = rest + dloss * each * s.class_mass
    if objective.z_loss is not None:
        rest = rest + dloss * 2 * objective.z_loss * (tokens.softmax_scale * s.row_max + log_total)
    at_label = own * rest - attraction * s.sumexp
    slope = steepest_slope(tokens.softmax_scale, objective.tanh_scale)
    unit = slope / total
    if upstream.dentropy is not None:
        b = -arriving(upstream.dentropy) * tokens.softmax_scale
        rest = rest - b * mean_centred
        at_label += own * (s.target_sum.clamp(min=lowest(total)) - mean_centred) * b
    return Coefficients(
        (attraction + rest) * unit, None if b is None else b * unit, -dloss * each * slope, -dloss * kept * slope,
        at_label * unit, -dloss * kept, log_total, divergence,
    )  # fmt: skip


def softmax_gradient(centred: Tensor, k: Coefficients, softmax_scale: Any) -> Tensor:
    """The first term of the formula."""
    e = exponential(centred, softmax_scale)
    return e.mul_(k.a) if k.b is None else (e * centred.clamp(min=lowest(e))).mul_(k.b).addcmul_(e, k.a)


def gradients_of(
    slab: Slab,
    s: Statistics,
    k: Coefficients,
    tokens: Tokens,
    objective: Objective,
    wanted: Gradients,
    features: Features,
) -> Gradients:
    centred, values, for_target = slab.u - s.row_max, None, None
    if wanted.probabilities is not None:
        for_target = slab.weighted(k.pull * (tokens.softmax_scale * centred - k.log_total))
    if wanted.logits is None:
        return Gradients(None, for_target)
    if features.labels or features.soft:
        values = softmax_gradient(centred, k, tokens.softmax_scale)
        if features.labels:
            values.scatter_(1, tokens.label, torch.where(tokens.owned, k.at_label, values.gather(1, tokens.label)))
        if objective.smoothing is not None:
            values += slab.weighted(k.c)
        if features.soft:
            values.addcmul_(slab.weighted(slab.probabilities), k.d)
    if features.kl or features.mixture:
        term = divergence_gradient(slab.pair, s, objective, features).mul_(k.divergence)
        values = term if values is None else values.add_(term)
    assert values is not None
    values = flattened(values, slab.u, objective.tanh_scale)
    if tokens.counted is not None and not (values.is_cpu and tokens.counted.numpy().all()):
        values.masked_fill_(~tokens.counted, 0)
    return Gradients(values, for_target)
