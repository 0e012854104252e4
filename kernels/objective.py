"""From a row's statistics to its results, and to the few numbers that its gradient needs."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Array
from .numerics import INF, load_or, store_if_wanted
from .transform import steepest_slope


class Coefficients(NamedTuple):
    """With `u` the squashed logits, `w` the class weights and `q` the target, one-hot or not:

        d loss / d u_j  ~  exp(gain * (u_j - peak)) * (a + b * (u_j - peak)) + w_j * (c + d * q_j)
        d loss / d q_j  =  w_j * pull * (gain * (u_j - peak) - log_total)

    For a one-hot target `d` already includes the label's weight.
    """

    peak: Array
    a: Array
    b: Array
    c: Array
    d: Array
    pull: Array
    log_total: Array


@triton.jit
def target_shares(s, objective):
    """What smoothing leaves to the target, and what it gives to every class."""
    kept, each = 1.0, 0.0
    if objective.smoothing is not None:
        kept, each = 1.0 - objective.smoothing, objective.smoothing / tl.cast(s.classes, tl.float32)
    return kept, each


@triton.jit
def write_results(results, s, token, present, counted, objective, SOFT: tl.constexpr):
    if not SOFT:
        # A label is owned by exactly one part of the row, whatever the row's values.
        owned = ~counted | (s.picked_mass == 1.0)
        tl.device_assert(owned, "crossent_triton: a target is neither a class index nor ignore_index")
    log_total = tl.log(s.total)
    logsumexp = objective.gain * s.peak + log_total
    kept, each = target_shares(s, objective)
    loss = kept * (s.aimed_mass * log_total - objective.gain * s.aimed)
    if objective.smoothing is not None:
        if SOFT:
            loss = tl.where(kept == 0.0, 0.0, loss)
        loss += each * (s.spread_mass * log_total - objective.gain * s.spread)
    loss += objective.z_loss * logsumexp * logsumexp
    log_probs = objective.gain * s.picked - s.picked_mass * log_total
    entropy = log_total - objective.gain * s.moment / s.total
    if not SOFT:
        loss = tl.where(owned, loss, INF - INF)  # should the assert be compiled out

    store_if_wanted(results.loss, token, tl.where(counted, loss, 0.0), present)
    store_if_wanted(results.weight, token, tl.where(counted, 1.0 if SOFT else s.aimed_mass, 0.0), present)
    store_if_wanted(results.log_probs, token, tl.where(counted, log_probs, 0.0), present)
    store_if_wanted(results.logsumexp, token, tl.where(counted, logsumexp, 0.0), present)
    store_if_wanted(results.entropy, token, tl.where(counted, entropy, 0.0), present)
    store_if_wanted(results.argmax, token, tl.where(counted, s.argmax, -1), present)


@triton.jit
def loss_upstream(upstream, index, mask):
    """The gradient that arrives at each unreduced loss."""
    scale = load_or(upstream.loss, index, mask, 0.0)
    if upstream.reduced is not None:
        scale = tl.load(upstream.reduced) / load_or(upstream.denominator, 0, None, 1.0)
    return scale


@triton.jit
def coefficients(s, upstream, token, counted, objective, SOFT: tl.constexpr):
    at_loss = loss_upstream(upstream, token, counted)
    at_log_probs = load_or(upstream.log_probs, token, counted, 0.0)
    kept, each = target_shares(s, objective)
    log_total = tl.log(s.total)

    mass = kept * s.aimed_mass + each * s.spread_mass + 2 * objective.z_loss * (objective.gain * s.peak + log_total)
    a = at_loss * mass - at_log_probs * s.picked_mass + load_or(upstream.logsumexp, token, counted, 0.0)
    b = -load_or(upstream.entropy, token, counted, 0.0) * objective.gain
    if upstream.entropy is not None:
        a -= b * s.moment / s.total
    pull = -at_loss * kept
    d = pull if SOFT else pull * s.aimed_mass + at_log_probs

    slope = steepest_slope(objective)
    return Coefficients(
        s.peak,
        tl.where(counted, a * slope / s.total, 0.0),
        tl.where(counted, b * slope / s.total, 0.0),
        tl.where(counted, -at_loss * each * slope, 0.0),
        tl.where(counted, d * slope, 0.0),
        pull,
        log_total,
    )
