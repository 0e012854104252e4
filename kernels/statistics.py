"""The statistics of a row: gathered block by block in each lane, then merged across lanes or shards."""

import triton
import triton.language as tl

from . import arguments
from .arguments import Statistics
from .blocks import block_at
from .lanes import lane_index, lane_max, lane_min, lane_sum, lane_sum_inside
from .numerics import INF, LOWEST
from .transform import exponential, floored, softened, squashed

WORDS = tl.constexpr(arguments.RECORD_WORDS)
NO_COLUMN = tl.constexpr(2**30)  # leaves room to add a column to it


@triton.jit
def empty_statistics(classes, TILING: tl.constexpr):
    zero = tl.full(lane_index(TILING).shape, 0.0, tl.float32)
    column = tl.full(zero.shape, NO_COLUMN, tl.int32)
    return Statistics(zero + LOWEST, zero, zero, zero, zero, zero, zero, zero, zero, zero - INF, column, classes)


@triton.jit
def recentred(s, peak, objective):
    """The same statistics, measured from a higher `peak`."""
    drop = tl.maximum(s.peak - peak, LOWEST)
    shrink = exponential(drop, objective)
    total = s.total * shrink
    return Statistics(
        peak, total, s.moment * shrink + total * drop,
        s.picked + s.picked_mass * drop, s.picked_mass,
        s.aimed + s.aimed_mass * drop, s.aimed_mass,
        s.spread + s.spread_mass * drop, s.spread_mass,
        s.top, s.argmax, s.classes,
    )  # fmt: skip


@triton.jit
def first_highest(top, argmax, other_top, other_argmax):
    wins = (other_top > top) | ((other_top == top) & (other_argmax < argmax))
    return tl.where(wins, other_top, top), tl.where(wins, other_argmax, argmax)


@triton.jit
def absorb(s, blocks, objective, SOFT: tl.constexpr, EXTRAS: tl.constexpr):
    """Add a tuple of blocks to each lane's statistics. `SOFT` means probability targets."""
    highest = lane_max(block_at(blocks, 0).logits)
    for i in tl.static_range(1, len(blocks)):
        highest = tl.maximum(highest, lane_max(block_at(blocks, i).logits))
    s = recentred(s, tl.maximum(s.peak, squashed(highest, objective)), objective)

    total, moment, spread, spread_mass = s.total, s.moment, s.spread, s.spread_mass
    picked, picked_mass, aimed, aimed_mass = s.picked, s.picked_mass, s.aimed, s.aimed_mass
    column = tl.full(highest.shape, NO_COLUMN, tl.int32)
    for i in tl.static_range(len(blocks)):
        block = block_at(blocks, i)
        span = block.span
        if EXTRAS.argmax:
            within = lane_min(tl.where(block.logits < highest, NO_COLUMN, span.within))
            column = tl.minimum(column, span.origin + span.lane + within)
        u = squashed(block.logits, objective)
        centred, e = u - s.peak, softened(u, s.peak, objective)
        if objective.squash is None:
            total += lane_sum(e)
            if EXTRAS.entropy:
                moment += lane_sum(e * floored(centred, objective))
        else:  # a softcap makes the padding's -inf finite
            total += lane_sum_inside(e, span.inside)
            if EXTRAS.entropy:
                moment += lane_sum_inside(e * centred, span.inside)
        if objective.smoothing is not None:
            spread += lane_sum_inside(block.weights * centred, span.inside)
            spread_mass += lane_sum_inside(block.weights, span.inside)
        if SOFT:
            q = block.probabilities
            centred = tl.where(q == 0.0, 0.0, centred)  # 0 * -inf counts as 0
            picked += lane_sum(q * centred)
            picked_mass += lane_sum(q)
            aimed += lane_sum(block.weights * q * centred)
            aimed_mass += lane_sum(block.weights * q)

    top, argmax = s.top, s.argmax
    if EXTRAS.argmax:
        top, argmax = first_highest(top, argmax, highest, column)
    return Statistics(
        s.peak, total, moment, picked, picked_mass, aimed, aimed_mass, spread, spread_mass, top, argmax, s.classes
    )


@triton.jit
def across_lanes(lanes, objective, SOFT: tl.constexpr, WEIGHTED: tl.constexpr, EXTRAS: tl.constexpr):
    """A wide row's statistics from its lanes'. Across a cluster each reduction is two barriers: none is spare."""
    top, argmax, moment, picked, picked_mass, spread, spread_mass = 0.0, 0, 0.0, 0.0, 0.0, 0.0, 0.0
    if EXTRAS.argmax:
        top = tl.max(lanes.top)
        argmax = tl.min(tl.where(lanes.top == top, lanes.argmax, NO_COLUMN))
        peak = tl.maximum(squashed(top, objective), LOWEST)
    else:
        peak = tl.max(lanes.peak)
    s = recentred(lanes, peak, objective)
    if EXTRAS.entropy:
        moment = tl.sum(s.moment)
    if objective.smoothing is not None:
        spread = tl.sum(s.spread)
        spread_mass = tl.sum(s.spread_mass) if WEIGHTED else tl.cast(s.classes, tl.float32)
    if SOFT:
        picked, picked_mass = tl.sum(s.picked), tl.sum(s.picked_mass)
    aimed, aimed_mass = picked, picked_mass
    if SOFT and WEIGHTED:
        aimed, aimed_mass = tl.sum(s.aimed), tl.sum(s.aimed_mass)
    return Statistics(
        peak,
        tl.sum(s.total),
        moment,
        picked,
        picked_mass,
        aimed,
        aimed_mass,
        spread,
        spread_mass,
        top,
        argmax,
        s.classes,
    )


@triton.jit
def with_label(s, logit, weight, owned, objective):
    """The statistics with a one-hot target, which needs no sum: its logit and weight are gathered."""
    picked = tl.where(owned, squashed(logit, objective) - s.peak, 0.0)
    mass = tl.where(owned, weight, 0.0)
    return Statistics(
        s.peak, s.total, s.moment, picked, owned.to(tl.float32), mass * picked, mass,
        s.spread, s.spread_mass, s.top, s.argmax, s.classes,
    )  # fmt: skip


@triton.jit
def merged(left, right, objective):
    """The statistics of two neighbouring parts of a row, taken as one."""
    peak = tl.maximum(left.peak, right.peak)
    a, b = recentred(left, peak, objective), recentred(right, peak, objective)
    top, argmax = first_highest(a.top, a.argmax, b.top, b.argmax + a.classes)
    return Statistics(
        peak, a.total + b.total, a.moment + b.moment,
        a.picked + b.picked, a.picked_mass + b.picked_mass,
        a.aimed + b.aimed, a.aimed_mass + b.aimed_mass,
        a.spread + b.spread, a.spread_mass + b.spread_mass,
        top, argmax, a.classes + b.classes,
    )  # fmt: skip


@triton.jit
def load_record(records, token, mask):
    at = records + token * WORDS
    w = ()
    for word in tl.static_range(WORDS):
        w += (tl.load(at + word, mask),)
    argmax, classes = w[10].to(tl.int32, bitcast=True), w[11].to(tl.int32, bitcast=True)
    return Statistics(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], argmax, classes)


@triton.jit
def store_record(records, token, s, mask):
    at = records + token * WORDS
    for word in tl.static_range(WORDS):
        tl.store(at + word, tl.cast(s[word], tl.float32, bitcast=True), mask)
