"""From a row's statistics to its results, such as the loss and the entropy, and to the gradient of its logits."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import PerToken
from .accumulation import capped_block, pair_of
from .divergence import divergence_gradient, divergence_of
from .numerics import INF, log, log_near_one, number, reciprocal
from .transform import exponential, floored, softcap_backward, steepest_slope


class Token(NamedTuple):
    """What a kernel knows of a row before it reads the logits: scalars, or columns with a value for each row."""

    index: tl.tensor
    present: tl.tensor  # false past the last token
    counted: tl.tensor  # present, and its label is not `ignore_index`
    label: tl.tensor  # as a column of these logits; -1 if it is not among them
    softmax_scale: tl.tensor  # the objective's, over the token's own temperature
    weight: tl.tensor  # multiplies the token's loss
    vocabulary: tl.tensor  # the count of classes on all shards together, as a float


class Coefficients(NamedTuple):
    """The few numbers a row from which each entry of its gradient follows. `docs/maths.md` derives the first four.

    With `u` the capped logits, `w` the class weights and `q` a target of probabilities:

        d loss / d logit_j  =  exp(softmax_scale * (u_j - row_max)) * (a + b * (u_j - row_max)) + w_j * (c + d * q_j)
        d loss / d q_j      =  w_j * dlog_prob * (softmax_scale * (u_j - row_max) - log_total)

    Under a softcap, the first is still to be multiplied by the derivative of tanh.
    """

    a: tl.tensor
    b: tl.tensor
    c: tl.tensor
    d: tl.tensor
    # At a label, replaces the first term and `d`'s. In a confident row those two would nearly cancel.
    at_label: tl.tensor
    dlog_prob: tl.tensor  # the gradient at a class's log-probability, for each unit of `w_j * q_j`
    log_total: tl.tensor  # log of the row's sum of exponentials
    divergence: tl.tensor  # multiplies `divergence_gradient`


@triton.jit
def totals_of(stats, token, FEATURES: tl.constexpr):
    """The softmax's sums over the whole row, with the label's term, which `stats` keeps apart, put back.

    Returns the label's exponential, the sum of all exponentials, its logarithm, and the mean of `u - row_max` under the
    softmax.
    """
    label_exp = stats.target_mass * exponential(stats.target_sum, token.softmax_scale) if FEATURES.labels else 0.0
    total = stats.sumexp + label_exp
    moment = (
        stats.moment + label_exp * floored(stats.target_sum, token.softmax_scale) if FEATURES.labels else stats.moment
    )
    return label_exp, total, log_near_one(total, stats.sumexp + (label_exp - 1.0)), moment * reciprocal(total)


@triton.jit
def target_shares(token, objective):
    """Label smoothing's two weights: `1 - smoothing` for the target, and `smoothing / vocabulary` for every class."""
    on_target, on_each_class = 1.0, 0.0
    if objective.smoothing is not None:
        on_target, on_each_class = 1.0 - number(objective.smoothing), number(objective.smoothing) / token.vocabulary
    return on_target, on_each_class


@triton.jit
def results_of(stats, token, objective, WARPS: tl.constexpr, FEATURES: tl.constexpr):
    """Every per-token result, from the statistics of a whole row. The compiler drops those that are not stored.

    A token that is not counted gets zeros, and an argmax of -1. A label outside the vocabulary fails a device assert.
    `WARPS` is the kernel's count of warps, which is needed to make only one thread report that.
    """
    label_exp, _, log_total, mean_centred = totals_of(stats, token, FEATURES)
    softmax_scale = token.softmax_scale
    lse = softmax_scale * stats.row_max + log_total
    loss, entropy = tl.zeros_like(lse), log_total - softmax_scale * mean_centred
    if FEATURES.labels or FEATURES.soft:
        on_target, on_each_class = target_shares(token, objective)
        loss = on_target * (stats.weighted_mass * log_total - softmax_scale * stats.weighted_sum)
        if objective.smoothing is not None:
            if FEATURES.soft:  # at a smoothing of 1 the target adds nothing, even where its loss is infinite
                loss = tl.where(on_target == 0.0, 0.0, loss)
            loss += on_each_class * (stats.class_mass * log_total - softmax_scale * stats.class_sum)
        if objective.z_loss is not None:
            loss += number(objective.z_loss) * lse * lse
        if objective.target_weight is not None:
            loss *= number(objective.target_weight)
    if FEATURES.teacher:
        loss += divergence_of(stats, objective, FEATURES)
        entropy = log(stats.student_sumexp) - number(objective.student_scale) * stats.moment / stats.student_sumexp
    if FEATURES.labels:
        # A valid label lies in exactly one part of the row, so the parts' masses add up to 1, whatever the logits are.
        valid = ~token.counted | (stats.target_mass == 1.0)
        all_valid = valid if len(valid.shape) == 0 else tl.min(valid.to(tl.int32)) != 0
        quiet = tl.arange(0, 32 * WARPS) > 0  # every thread that fails an assert prints it
        tl.device_assert(quiet | all_valid, "crossent_triton: a target is neither a class index nor ignore_index")
        loss = tl.where(valid, loss, INF - INF)  # should the assert be compiled out
    counted = token.counted
    return PerToken(
        loss=tl.where(counted, loss * token.weight, 0.0),
        share=tl.where(counted, stats.weighted_mass if FEATURES.labels else 1.0, 0.0),
        log_probs=tl.where(counted, softmax_scale * stats.target_sum - stats.target_mass * log_total, 0.0),
        lse=tl.where(counted, lse, 0.0),
        entropy=tl.where(counted, entropy, 0.0),
        argmax=tl.where(counted, stats.argmax, -1),
        mean_logit=tl.where(counted, softmax_scale * (stats.row_max + stats.class_sum / token.vocabulary), 0.0),
        log_sum_sq_probs=tl.where(counted, log(stats.sumsq + label_exp * label_exp) - 2 * log_total, 0.0),
    )


@triton.jit
def coefficients(stats, upstream, token, objective, FEATURES: tl.constexpr):
    """A row's `Coefficients`, from the statistics of the whole row and the gradients that arrive at its results.

    `upstream` is as `load_upstream` returns it: values, not pointers, with a reduced loss's gradient already in
    `dloss`.
    """
    label_exp, total, log_total, mean_centred = totals_of(stats, token, FEATURES)
    dloss, divergence = upstream.dloss * token.weight, 0.0
    if FEATURES.teacher:
        divergence = dloss * steepest_slope(number(objective.student_scale), objective.tanh_scale)
    if objective.target_weight is not None:
        dloss *= number(objective.target_weight)
    on_target, on_each_class = target_shares(token, objective)

    # The gradient is `from_target * (softmax - target) + rest * softmax`. At a label, `softmax - 1` is taken as minus
    # the sum of the other classes, so that nothing cancels.
    from_target = dloss * on_target * stats.weighted_mass - upstream.dlog_probs
    rest, b = upstream.dlse, -upstream.dentropy * token.softmax_scale
    if objective.smoothing is not None:
        rest += dloss * on_each_class * (stats.class_mass if FEATURES.weighted else token.vocabulary)
    if objective.z_loss is not None:
        rest += dloss * 2 * number(objective.z_loss) * (token.softmax_scale * stats.row_max + log_total)
    at_label = label_exp * rest - from_target * stats.sumexp
    if FEATURES.entropy:
        rest -= b * mean_centred
        at_label += label_exp * b * (floored(stats.target_sum, token.softmax_scale) - mean_centred)

    slope, counted = steepest_slope(token.softmax_scale, objective.tanh_scale), token.counted
    slope_over_total = slope * reciprocal(total)
    return Coefficients(
        a=tl.where(counted, (from_target + rest) * slope_over_total, 0.0),
        b=tl.where(counted, b * slope_over_total, 0.0),
        c=tl.where(counted, -dloss * on_each_class * slope, 0.0),
        d=-dloss * on_target * slope,
        at_label=at_label * slope_over_total,
        dlog_prob=-dloss * on_target,
        log_total=log_total,
        divergence=divergence,
    )


@triton.jit
def gradients_of(block, stats, coeffs, token, objective, FEATURES: tl.constexpr, LABEL: tl.constexpr,
                 ENTROPY: tl.constexpr):  # fmt: skip
    """The gradients of an fp32 block's logits, and of its target probabilities.

    `LABEL` says that the block may contain the label's column. Without it, that column gets the formula of any other.
    `ENTROPY` says that a gradient arrives at the entropy, without which `coeffs.b` is zero and is left out.
    """
    u = capped_block(block.logits, block, objective.tanh_scale, objective.softmax_scale)
    centred, values = u - stats.row_max, tl.zeros_like(u)
    if FEATURES.labels or FEATURES.soft:
        exps = exponential(centred, token.softmax_scale)
        values = exps * (coeffs.a + coeffs.b * floored(centred, token.softmax_scale) if ENTROPY else coeffs.a)
        if FEATURES.labels and LABEL:
            values = tl.where(block.column == token.label, coeffs.at_label, values)
        if FEATURES.soft:
            values += block.weights * (coeffs.c + coeffs.d * block.reference)
        elif objective.smoothing is not None:
            values += block.weights * coeffs.c
    if FEATURES.teacher:
        term = coeffs.divergence * divergence_gradient(pair_of(u, block, objective), stats, objective, FEATURES)
        if len(token.counted.shape) > 0:  # an ignored row that has a program to itself never comes here
            term = tl.where(token.counted, term, 0.0)
        values = values + term if FEATURES.labels else term
    dlogits = softcap_backward(values, u, objective.tanh_scale)
    dprobabilities = block.weights * coeffs.dlog_prob * (token.softmax_scale * centred - coeffs.log_total)
    return dlogits, dprobabilities
