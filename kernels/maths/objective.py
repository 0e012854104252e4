"""From a row's statistics to its results, and to its gradient."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Array, PerToken
from .divergence import divergence_gradient, divergence_of
from .gathering import capped_block, pair_of
from .numerics import INF, log, log_near_one, number, reciprocal
from .transform import exponential, flattened, floored, steepest_slope


class Token(NamedTuple):
    """What a row has once: scalars, or a column with a value for each row."""

    index: Array
    present: Array  # false past the last token
    counted: Array  # present and not ignored
    label: Array  # as a column of these logits; -1 if it is not among them
    softmax_scale: Array
    weight: Array
    vocabulary: Array


class Coefficients(NamedTuple):
    """With `u` the capped logits, `w` the class weights and `q` a target of probabilities:

        d loss / d u_j  ~  exp(softmax_scale * (u_j - row_max)) * (a + b * (u_j - row_max)) + w_j * (c + d * q_j)
        d loss / d q_j  =  w_j * pull * (softmax_scale * (u_j - row_max) - log_total)

    At a label, `at_label` replaces the first term, from which the label's own would nearly cancel.
    """

    a: Array
    b: Array
    c: Array
    d: Array
    at_label: Array
    pull: Array
    log_total: Array
    divergence: Array  # what multiplies that gradient


@triton.jit
def totals(s, token, F: tl.constexpr):
    """The label's exponential, the whole row's sum and its logarithm, and the mean of `u - row_max` under the softmax."""
    own = s.target_mass * exponential(s.target_sum, token.softmax_scale) if F.labels else 0.0
    total = s.sumexp + own
    moment = s.moment + own * floored(s.target_sum, token.softmax_scale) if F.labels else s.moment
    return own, total, log_near_one(total, s.sumexp + (own - 1.0)), moment * reciprocal(total)


@triton.jit
def target_shares(token, objective):
    """What smoothing leaves to the target, and what it gives to every class."""
    kept, each = 1.0, 0.0
    if objective.smoothing is not None:
        kept, each = 1.0 - number(objective.smoothing), number(objective.smoothing) / token.vocabulary
    return kept, each


@triton.jit
def results_of(s, token, objective, WARPS: tl.constexpr, F: tl.constexpr):
    own, _, log_total, mean_centred = totals(s, token, F)
    softmax_scale = token.softmax_scale
    lse = softmax_scale * s.row_max + log_total
    loss, entropy = tl.zeros_like(lse), log_total - softmax_scale * mean_centred
    if F.labels or F.soft:
        kept, each = target_shares(token, objective)
        loss = kept * (s.weighted_mass * log_total - softmax_scale * s.weighted_sum)
        if objective.smoothing is not None:
            if F.soft:
                loss = tl.where(kept == 0.0, 0.0, loss)
            loss += each * (s.class_mass * log_total - softmax_scale * s.class_sum)
        if objective.z_loss is not None:
            loss += number(objective.z_loss) * lse * lse
        if objective.target_weight is not None:
            loss *= number(objective.target_weight)
    if F.kl or F.mixture:
        loss += divergence_of(s, objective, F)
        entropy = log(s.student_sumexp) - number(objective.student_scale) * s.moment / s.student_sumexp
    if F.labels:
        # A label is owned by exactly one part of the row, whatever the row's values.
        owned = ~token.counted | (s.target_mass == 1.0)
        all_owned = owned if len(owned.shape) == 0 else tl.min(owned.to(tl.int32)) != 0
        quiet = tl.arange(0, 32 * WARPS) > 0  # every thread that fails an assert prints it
        tl.device_assert(quiet | all_owned, "crossent_triton: a target is neither a class index nor ignore_index")
        loss = tl.where(owned, loss, INF - INF)  # should the assert be compiled out
    counted = token.counted
    return PerToken(
        loss=tl.where(counted, loss * token.weight, 0.0),
        share=tl.where(counted, s.weighted_mass if F.labels else 1.0, 0.0),
        log_probs=tl.where(counted, softmax_scale * s.target_sum - s.target_mass * log_total, 0.0),
        lse=tl.where(counted, lse, 0.0),
        entropy=tl.where(counted, entropy, 0.0),
        argmax=tl.where(counted, s.argmax, -1),
        mean_logit=tl.where(counted, softmax_scale * (s.row_max + s.class_sum / token.vocabulary), 0.0),
        log_sum_sq_probs=tl.where(counted, log(s.sumsq + own * own) - 2 * log_total, 0.0),
    )


@triton.jit
def coefficients(s, upstream, token, objective, F: tl.constexpr):
    """`upstream` holds values here, with that of a reduced loss already in `dloss`."""
    own, total, log_total, mean_centred = totals(s, token, F)
    dloss, divergence = upstream.dloss * token.weight, 0.0
    if F.kl or F.mixture:
        divergence = dloss * steepest_slope(number(objective.student_scale), objective.tanh_scale)
    if objective.target_weight is not None:
        dloss *= number(objective.target_weight)
    kept, each = target_shares(token, objective)

    # The softmax's factor is the sum of `attraction`, which the target's own term answers, and the `rest`.
    attraction = dloss * kept * s.weighted_mass - upstream.dlog_probs
    rest, b = upstream.dlse, -upstream.dentropy * token.softmax_scale
    if objective.smoothing is not None:
        rest += dloss * each * (s.class_mass if F.weighted else token.vocabulary)
    if objective.z_loss is not None:
        rest += dloss * 2 * number(objective.z_loss) * (token.softmax_scale * s.row_max + log_total)
    at_label = own * rest - attraction * s.sumexp
    if F.entropy:
        rest -= b * mean_centred
        at_label += own * b * (floored(s.target_sum, token.softmax_scale) - mean_centred)

    slope, counted = steepest_slope(token.softmax_scale, objective.tanh_scale), token.counted
    unit = slope * reciprocal(total)
    return Coefficients(
        a=tl.where(counted, (attraction + rest) * unit, 0.0),
        b=tl.where(counted, b * unit, 0.0),
        c=tl.where(counted, -dloss * each * slope, 0.0),
        d=-dloss * kept * slope,
        at_label=at_label * unit,
        pull=-dloss * kept,
        log_total=log_total,
        divergence=divergence,
    )


@triton.jit
def gradients_of(block, s, k, token, objective, LABEL: tl.constexpr, ENTROPY: tl.constexpr, F: tl.constexpr):
    """Of a block's logits and probabilities. It may hold the `LABEL`, and a gradient may arrive at the `ENTROPY`."""
    u = capped_block(block.logits, block, objective.tanh_scale, objective.softmax_scale)
    centred, values = u - s.row_max, tl.zeros_like(u)
    if F.labels or F.soft:
        e = exponential(centred, token.softmax_scale)
        values = e * (k.a + k.b * floored(centred, token.softmax_scale) if ENTROPY else k.a)
        if F.labels and LABEL:
            values = tl.where(block.column == token.label, k.at_label, values)
        if F.soft:
            values += block.weights * (k.c + k.d * block.paired)
        elif objective.smoothing is not None:
            values += block.weights * k.c
    if F.kl or F.mixture:
        term = k.divergence * divergence_gradient(pair_of(u, block, objective), s, objective, F)
        if len(token.counted.shape) > 0:  # an ignored row that has a program to itself never comes here
            term = tl.where(token.counted, term, 0.0)
        values = values + term if F.labels else term
    return flattened(values, u, objective.tanh_scale), block.weights * k.pull * (
        token.softmax_scale * centred - k.log_total
    )
