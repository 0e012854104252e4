"""From a row's statistics to its results and to its gradient: `kernels/maths/objective.py` in plain PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ...kernels.arguments import Gradients, Number, Objective, PerToken, Statistics, Upstream
from ...kernels.features import Features
from ..call import required
from ..torch_internals import assert_on_device
from .divergence import divergence_gradient, divergence_of
from .formulas import where_counted
from .statistics import Slab, TokenColumns, exponential, lowest


class Totals(NamedTuple):
    """A row's sums with the label's term put back, which `Statistics` leaves out."""

    label_exp: Number  # the label's exponential, or 0 without labels
    total: Tensor  # the sum of all exponentials
    log_total: Tensor
    mean_centred: Tensor  # the mean of the centred logits under the softmax, if the entropy is wanted


class RowCoefficients(NamedTuple):
    """The few numbers of each row from which its whole gradient follows, as in `docs/maths.md`.

    With `x` the centred logits, `w` the class weights and `q` a target of probabilities:

        d loss / d logit_j = exp(softmax_scale * x_j) * (a + b * x_j) + w_j * (c + d * q_j)
        d loss / d q_j     = w_j * dlog_prob * (softmax_scale * x_j - log_total)

    The first is still to be multiplied by the slope of a softcap's tanh.
    """

    a: Tensor
    b: Tensor | None  # None unless a gradient arrives at the entropy
    c: Number
    d: Number
    at_label: Tensor  # at a label, the softmax's term and the target's together: apart they would nearly cancel
    dlog_prob: Number
    log_total: Tensor
    of_divergence: Number | None  # what multiplies `divergence_gradient`


def totals_of(s: Statistics, softmax_scale: Number, features: Features) -> Totals:
    label_exp: Number = s.target_mass * exponential(s.target_sum, softmax_scale) if features.labels else 0.0
    total, moment = s.sumexp + label_exp, s.moment
    if features.labels and features.entropy:
        moment = moment + label_exp * s.target_sum.clamp(min=lowest(total))
    # A confident row's total is barely above 1, and its loss is in the digits that `log(total)` would lose.
    log_total = (s.sumexp + (label_exp - 1)).log1p_()
    return Totals(label_exp=label_exp, total=total, log_total=log_total, mean_centred=moment / total)


def target_shares(tokens: TokenColumns, objective: Objective) -> tuple[Number, Number]:
    """The probability that label smoothing leaves to the target, and what it gives to every class."""
    if objective.smoothing is None:
        return 1.0, 0.0
    return 1 - objective.smoothing, objective.smoothing / tokens.vocabulary


def token_losses(
    s: Statistics, log_total: Tensor, lse: Tensor, tokens: TokenColumns, objective: Objective, features: Features
) -> Tensor:
    """Each token's cross-entropy, z-loss and divergence, as far as the call has them, times the token's weight."""
    if features.labels or features.soft:
        target_share, class_share = target_shares(tokens, objective)
        loss = target_share * (s.weighted_mass * log_total - tokens.softmax_scale * s.weighted_sum)
        if objective.smoothing is not None:
            if features.soft:  # a smoothing of 1 leaves nothing of the target, even if its term is infinite
                loss = torch.where(torch.zeros_like(lse) + target_share == 0, 0, loss)
            loss += class_share * (s.class_mass * log_total - tokens.softmax_scale * s.class_sum)
        if objective.z_loss is not None:
            loss += objective.z_loss * lse * lse
        if objective.target_weight is not None:
            loss *= objective.target_weight
    else:
        loss = torch.zeros_like(lse)
    if features.kl or features.mixture:
        loss += divergence_of(s, objective, features)
    return loss * tokens.weight


def write_results(
    results: PerToken, s: Statistics, tokens: TokenColumns, objective: Objective, features: Features
) -> None:
    """Fill in these tokens' part of each buffer in `results`, from the statistics of their whole rows."""
    softmax_scale, totals = tokens.softmax_scale, totals_of(s, tokens.softmax_scale, features)
    lse = softmax_scale * s.row_max + totals.log_total
    if features.labels:
        label_was_found = (s.target_mass == 1) | ~required(tokens.counted)
        assert_on_device(label_was_found.all(), "crossent_triton: a target is neither a class index nor ignore_index")

    def write(buffer: Tensor, values: Tensor, when_ignored: int = 0) -> None:
        buffer[tokens.rows, None] = where_counted(values, tokens.counted, when_ignored)

    if results.loss is not None:
        write(results.loss, token_losses(s, totals.log_total, lse, tokens, objective, features))
    if results.share is not None:
        write(results.share, s.weighted_mass if features.labels else torch.ones_like(lse))
    if results.log_probs is not None:
        write(results.log_probs, softmax_scale * s.target_sum - s.target_mass * totals.log_total)
    if results.lse is not None:
        write(results.lse, lse)
    if results.entropy is not None:
        if features.kl or features.mixture:  # the student's, at the divergence's temperature
            entropy = s.student_sumexp.log() - required(objective.student_scale) * s.moment / s.student_sumexp
        else:
            entropy = totals.log_total - softmax_scale * totals.mean_centred
        write(results.entropy, entropy)
    if results.argmax is not None:
        write(results.argmax, s.argmax, when_ignored=-1)
    if results.mean_logit is not None:
        write(results.mean_logit, softmax_scale * (s.row_max + s.class_sum / tokens.vocabulary))
    if results.log_sum_sq_probs is not None:
        write(results.log_sum_sq_probs, (s.sumsq + totals.label_exp * totals.label_exp).log() - 2 * totals.log_total)


def steepest_slope(softmax_scale: Number, tanh_scale: Number | None) -> Number:
    """The derivative of what the softmax sees with respect to a logit. With a softcap, that at a logit of zero."""
    return softmax_scale if tanh_scale is None else softmax_scale * tanh_scale


def softcap_backward_(gradient: Tensor, capped_logits: Tensor, tanh_scale: Number | None) -> Tensor:
    """Multiply `gradient` in place by the rest of a softcap's derivative, `1 - tanh ** 2`, if there is a softcap."""
    return gradient if tanh_scale is None else gradient.mul_(capped_logits.square().neg_().add_(1))


def coefficients(
    s: Statistics, upstream: Upstream, tokens: TokenColumns, objective: Objective, features: Features
) -> RowCoefficients:
    """The coefficients of each row's gradient, given the `upstream` gradients of all of the batch's results."""

    def arriving(gradients: Tensor | None) -> Number:
        return 0.0 if gradients is None else gradients[tokens.rows, None]

    totals = totals_of(s, tokens.softmax_scale, features)
    dloss = arriving(upstream.dloss)
    if upstream.dreduced is not None:
        dloss = upstream.dreduced / (1 if upstream.denominator is None else upstream.denominator)
    dloss = dloss * tokens.weight
    of_divergence = None
    if features.kl or features.mixture:
        of_divergence = dloss * steepest_slope(required(objective.student_scale), objective.tanh_scale)
    if objective.target_weight is not None:
        dloss = dloss * objective.target_weight
    target_share, class_share = target_shares(tokens, objective)

    # The softmax's coefficient has two parts. `label_coefficient` multiplies `p - onehot`, and the `rest` only `p`.
    label_coefficient = dloss * target_share * s.weighted_mass - arriving(upstream.dlog_probs)
    rest = arriving(upstream.dlse)
    if objective.smoothing is not None:
        rest = rest + dloss * class_share * s.class_mass
    if objective.z_loss is not None:
        rest = rest + dloss * 2 * objective.z_loss * (tokens.softmax_scale * s.row_max + totals.log_total)
    # At the label, `p - 1` is minus the other classes' probability, which `sumexp` has with all its digits.
    at_label = totals.label_exp * rest - label_coefficient * s.sumexp
    b = None
    if upstream.dentropy is not None:
        b = -upstream.dentropy[tokens.rows, None] * tokens.softmax_scale
        rest = rest - b * totals.mean_centred
        at_label += totals.label_exp * (s.target_sum.clamp(min=lowest(totals.total)) - totals.mean_centred) * b

    slope = steepest_slope(tokens.softmax_scale, objective.tanh_scale)
    slope_over_total = slope / totals.total  # `a` and `b` multiply exponentials, which are not yet probabilities
    return RowCoefficients(
        a=(label_coefficient + rest) * slope_over_total,
        b=None if b is None else b * slope_over_total,
        c=-dloss * class_share * slope,
        d=-dloss * target_share * slope,
        at_label=at_label * slope_over_total,
        dlog_prob=-dloss * target_share,
        log_total=totals.log_total,
        of_divergence=of_divergence,
    )


def softmax_gradient(centred: Tensor, k: RowCoefficients, softmax_scale: Number) -> Tensor:
    """The softmax's term of the gradient: `exp(softmax_scale * centred) * (a + b * centred)`."""
    exps = exponential(centred, softmax_scale)
    if k.b is None:
        return exps.mul_(k.a)
    return (exps * centred.clamp(min=lowest(exps))).mul_(k.b).addcmul_(exps, k.a)


def cross_entropy_gradient(
    slab: Slab, centred: Tensor, k: RowCoefficients, tokens: TokenColumns, objective: Objective, features: Features
) -> Tensor:
    """The first formula of `RowCoefficients`, for every logit of a slab."""
    gradient = softmax_gradient(centred, k, tokens.softmax_scale)
    if features.labels:
        at_label = torch.where(tokens.has_label, k.at_label, gradient.gather(1, tokens.label_column))
        gradient.scatter_(1, tokens.label_column, at_label)
    if objective.smoothing is not None:
        gradient += k.c if slab.class_weights is None else k.c * slab.class_weights
    if features.soft:
        assert isinstance(k.d, Tensor)  # probabilities always have a loss, at which a gradient has arrived
        gradient.addcmul_(slab.weighted(required(slab.probabilities)), k.d)
    return gradient


def logits_gradient(
    slab: Slab,
    centred: Tensor,
    s: Statistics,
    k: RowCoefficients,
    tokens: TokenColumns,
    objective: Objective,
    features: Features,
) -> Tensor:
    """The gradient of a slab's logits: the cross-entropy's and the divergence's, and zero in an ignored row."""
    gradient = None
    if features.labels or features.soft:
        gradient = cross_entropy_gradient(slab, centred, k, tokens, objective, features)
    if features.kl or features.mixture:
        term = divergence_gradient(required(slab.pair), s, objective, features).mul_(required(k.of_divergence))
        gradient = term if gradient is None else gradient.add_(term)
    gradient = softcap_backward_(required(gradient), slab.capped, objective.tanh_scale)
    # On a CPU the host can see, without waiting, that no row is ignored.
    if tokens.counted is not None and not (gradient.is_cpu and tokens.counted.numpy().all()):
        gradient.masked_fill_(~tokens.counted, 0)
    return gradient


def write_gradients(
    gradients: Gradients,
    slab: Slab,
    s: Statistics,
    k: RowCoefficients,
    tokens: TokenColumns,
    objective: Objective,
    features: Features,
) -> None:
    """Fill in a slab's part of each buffer in `gradients`. The buffer for the logits' may be the logits themselves."""

    def write(buffer: Tensor, values: Tensor) -> None:
        part = buffer[slab.index]
        part.copy_(values.view(part.shape))

    centred = slab.capped - s.row_max
    if gradients.logits is not None:
        write(gradients.logits, logits_gradient(slab, centred, s, k, tokens, objective, features))
    if gradients.probabilities is not None:
        write(gradients.probabilities, slab.weighted(k.dlog_prob * (tokens.softmax_scale * centred - k.log_total)))
