"""Binary cross-entropy with logits: loss and gradient in one pass over flat, contiguous elements."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Array
from ..maths.numerics import (
    INF,
    INTERPRETED,
    LOG2_E,
    as_mask,
    load_or,
    reciprocal,
    store_if_wanted,
    store_rounded,
    widened,
)
from ..speculation import consult


class Start(NamedTuple):
    """Where a tile begins: among the elements, and in the period of each factor."""

    element: Array
    weight: Array
    pos_weight: Array


@triton.jit
def phase_of(factor, start):
    """Once for a tile, since dividing in 64 bits takes several times as long."""
    return start if factor.period is None else (start % factor.period).to(tl.uint32)


@triton.jit
def load_broadcast(factor, phase, offsets, mask, TILING: tl.constexpr):
    VECTOR: tl.constexpr = TILING.vector
    if factor.period is None:
        values = tl.load(factor.tensor + phase + offsets, mask)
    else:
        # Counted in vectors, so that the compiler sees that each stays whole.
        period, index = tl.cast(factor.period, tl.uint32) // VECTOR, phase // VECTOR + offsets.to(tl.uint32) // VECTOR
        if TILING.wraps_once:
            index -= tl.where(index >= period, period, 0)
        else:
            index %= period
        values = tl.load(factor.tensor + index // tl.cast(factor.repeat, tl.uint32) * VECTOR + offsets % VECTOR, mask)
    return widened(values)


@triton.jit
def log1p_over(e):
    """`log(1 + e) / e` for 0 <= e <= 1, fitted to 2e-6. `log(1 + e)` would lose the small terms of a sparse target."""
    tail = -0.23611343 + e * (0.15102767 + e * (-0.06785118 + e * 0.01458831))
    return 1.0 + e * (-0.49990747 + e * (0.33140426 + e * tail))


@triton.jit
def binary_terms(start, offsets, inside, logits, targets, weight, pos_weight, TILING: tl.constexpr,
                 CAREFUL: tl.constexpr):  # fmt: skip
    """The losses, and their derivatives by the logits and by the targets. Unless `CAREFUL`, -inf gives NaN or inf."""
    x = widened(tl.load(logits + start.element + offsets, inside, 0.0, eviction_policy="evict_first"))
    y = widened(tl.load(targets + start.element + offsets, inside, 0.0, eviction_policy="evict_first"))
    # loss = boost * y * softplus(-x) + (1 - y) * softplus(x) = linear * x + mass * log1p(e), and nothing cancels.
    e, above = tl.exp2(tl.abs(x) * -LOG2_E), (x >= 0.0).to(tl.float32)
    boost, mass, linear = 1.0, 1.0, above - y
    if pos_weight.tensor is not None:
        boost = load_broadcast(pos_weight, start.pos_weight, offsets, inside, TILING)
        mass, linear = boost * y + (1.0 - y), tl.where(x >= 0.0, 1.0 - y, -boost * y)
    loss = linear * x + mass * e * log1p_over(e)
    if CAREFUL:  # a logit of -inf adds nothing where the target is 0, and elsewhere is NaN, as in PyTorch
        loss = tl.where(x == -INF, tl.where(y == 0.0, 0.0, INF - INF), loss)
    by_logit = linear + (1.0 - 2.0 * above) * (mass * e) * reciprocal(1.0 + e)
    by_target = (boost - 1.0) * e * log1p_over(e) - tl.where(x >= 0.0, x, boost * x)
    if weight.tensor is not None:
        w = load_broadcast(weight, start.weight, offsets, inside, TILING)
        loss, by_logit, by_target = w * loss, w * by_logit, w * by_target
    return tl.where(inside, loss, 0.0), by_logit, by_target


@triton.jit
def binary_piece(start, offsets, inside, logits, targets, weight, pos_weight, losses, dlosses, dreduced, gradients,
                 writing, TILING: tl.constexpr, CAREFUL: tl.constexpr):  # fmt: skip
    """The elements at `offsets` in the tile that begins at `start`. Returns their losses."""
    index = start.element + offsets
    loss, by_logit, by_target = binary_terms(
        start, offsets, inside, logits, targets, weight, pos_weight, TILING, CAREFUL
    )
    dloss = dreduced if dlosses is None else load_or(dlosses, index, inside, 0.0)
    if gradients.logits is not None:
        store_rounded(gradients.logits + index, dloss * by_logit, inside & writing)
    if gradients.probabilities is not None:
        store_rounded(gradients.probabilities + index, dloss * by_target, inside)
    store_if_wanted(losses, index, loss, inside)
    return loss


@triton.jit(do_not_specialize=["actual", "verifying", "tiles", "last"])
def binary_kernel(actual, verifying, speculation, logits, targets, weight, pos_weight, losses, sums, upstream,
                  gradients, tiles, last, TILING: tl.constexpr):  # fmt: skip
    """Write whichever of `losses` (one an element), `sums` (one a tile) and `gradients` is given.

    The last tile has `last` elements. One that is not full, or whose sum is not finite, goes in masked pieces, with
    the care that infinite logits need.
    """
    BLOCK: tl.constexpr = TILING.tile
    PIECE: tl.constexpr = TILING.piece
    working, writing, dreduced = consult(speculation, actual, verifying, upstream)
    tile = tl.program_id(0)
    while working if INTERPRETED else tl.condition(working, disable_licm=True):
        first, size = tile.to(tl.int64) * BLOCK, tl.where(tile == tiles - 1, last, BLOCK)
        start = Start(first, phase_of(weight, first), phase_of(pos_weight, first))
        total, careful = tl.full([], 0.0, tl.float32), as_mask(size < BLOCK)
        if ~careful:
            # Up to `size`, which the compiler does not know: it would unroll the loop, and hold every piece at once.
            by_lane, done = tl.zeros([PIECE // 4], tl.float32), tl.zeros_like(tile)
            while done < size:
                loss = binary_piece(
                    start, done + tl.arange(0, PIECE), tl.full([PIECE], 1, tl.int1), logits, targets, weight,
                    pos_weight, losses, upstream.dloss, dreduced, gradients, writing, TILING, losses is not None,
                )  # fmt: skip
                by_lane += tl.sum(tl.reshape(loss, [PIECE // 4, 4]), 1)
                done += PIECE
            total = tl.sum(by_lane)
            if sums is not None:
                careful = ~as_mask(tl.abs(total) < INF)
        if careful:
            total, done = tl.zeros_like(total), tl.zeros_like(tile)
            while done < size:
                offsets = done + tl.arange(0, BLOCK // 16)
                loss = binary_piece(
                    start, offsets, offsets < size, logits, targets, weight, pos_weight, losses, upstream.dloss,
                    dreduced, gradients, writing, TILING, True,
                )  # fmt: skip
                total += tl.sum(loss)
                done += BLOCK // 16
        store_if_wanted(sums, tile, total, True)
        tile += tl.num_programs(0)
        working = as_mask(tile < tiles)
