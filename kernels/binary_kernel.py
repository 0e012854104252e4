"""Binary cross-entropy with logits: loss and gradient in one pass over flat, contiguous elements."""

import triton
import triton.language as tl

from .guess import consult
from .numerics import LOG2_E, reciprocal, store_if_wanted, store_rounded, widened
from .objective import loss_upstream


@triton.jit
def load_broadcast(factor, start, offsets, mask):
    if factor.tensor is None:
        values = tl.full(offsets.shape, 1.0, tl.float32)
    elif factor.period is None:
        values = tl.load(factor.tensor + start + offsets, mask)
    else:
        # Only the block's start is divided in 64 bits, which takes several times as long.
        period = tl.cast(factor.period, tl.uint32)
        index = (start % factor.period).to(tl.uint32) + offsets.to(tl.uint32)
        if period >= offsets.shape[0]:  # the usual case of many labels wraps once at most
            index = tl.minimum(index, index - period)
        else:
            index %= period
        values = tl.load(factor.tensor + index // tl.cast(factor.repeat, tl.uint32), mask)
    return widened(values)


@triton.jit
def log1p(e):
    """For 0 <= e <= 1, as 2 atanh(e / (2 + e)). `log(1 + e)` would lose the many small terms of a sparse target."""
    s = e * reciprocal(2.0 + e)
    t = s * s
    return s * (2 + t * (2 / 3 + t * (2 / 5 + t * (2 / 7 + t * (2 / 9 + t * (2 / 11 + t * (2 / 13)))))))


@triton.jit
def binary_tile(tile, inside, logits, targets, weight, pos_weight, losses, sums, upstream, gradients, writing):
    start, offsets = tile.to(tl.int64) * inside.shape[0], tl.arange(0, inside.shape[0])
    x = widened(tl.load(logits + start + offsets, inside, eviction_policy="evict_first"))
    y = widened(tl.load(targets + start + offsets, inside, eviction_policy="evict_first"))
    w = load_broadcast(weight, start, offsets, inside)
    boost = load_broadcast(pos_weight, start, offsets, inside)

    # loss = positive * softplus(-x) + negative * softplus(x), arranged so that nothing cancels.
    positive, negative = boost * y, 1.0 - y
    e = tl.exp2(tl.abs(x) * -LOG2_E)
    scale = w * loss_upstream(upstream, start + offsets, inside)
    if gradients.logits is not None:
        # sigmoid(x) and sigmoid(-x) are e / (1 + e) and 1 / (1 + e), in one order or the other.
        slope = tl.where(x < 0.0, negative * e - positive, negative - positive * e) * reciprocal(1.0 + e)
        store_rounded(gradients.logits + start + offsets, scale * slope, inside & writing)

    softened, below, above = log1p(e), tl.minimum(x, 0.0), tl.maximum(x, 0.0)
    if gradients.probabilities is not None:
        slope = (boost - 1.0) * softened - boost * below - above
        store_rounded(gradients.probabilities + start + offsets, scale * slope, inside)
    # A logit of -inf adds nothing where the target is 0. Elsewhere it is NaN, as in PyTorch.
    missed = tl.where(y == 0.0, 0.0, (positive + below * 0.0) * below)
    loss = w * ((positive + negative) * softened + negative * above - missed)
    store_if_wanted(losses, start + offsets, loss, inside)
    if sums is not None:
        tl.store(sums + tile, tl.sum(tl.where(inside, loss, 0.0)))


@triton.jit(do_not_specialize=["tiles", "last", "checking"])
def binary_kernel(upstream, checking, logits, targets, weight, pos_weight, losses, sums, gradients, guess, tiles,
                  last, BLOCK: tl.constexpr):  # fmt: skip
    """Write whichever of `losses` (one an element), `sums` (one a tile) and `gradients` is given.

    The last tile has `last` elements. Only it is masked, so the rest use 16-byte accesses at any size.
    """
    tiles, writing = consult(guess, upstream, checking, tiles)
    tile = tl.program_id(0)
    while tile < tiles:
        if tile < tiles - 1:
            inside = tl.full([BLOCK], 1, tl.int1)
            binary_tile(tile, inside, logits, targets, weight, pos_weight, losses, sums, upstream, gradients, writing)
        else:
            # `tiles - tile` is 1. Without it, every program would work out this mask before the loop.
            inside = tl.arange(0, BLOCK) < last * (tiles - tile)
            binary_tile(tile, inside, logits, targets, weight, pos_weight, losses, sums, upstream, gradients, writing)
        tile += tl.num_programs(0)
