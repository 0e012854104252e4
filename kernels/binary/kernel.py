"""The kernel for binary cross-entropy with logits: loss and gradient in one pass over flat, contiguous elements.

A program takes a block of elements, and goes through it a piece at a time.
"""

from typing import NamedTuple

import triton
import triton.language as tl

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
from ..speculation import launch_role


class BlockStart(NamedTuple):
    """Where a block begins: among the flat elements, and in the period of each `Broadcast` weight."""

    element: tl.tensor
    weight: tl.tensor
    pos_weight: tl.tensor


@triton.jit
def phase_of(broadcast, start):
    """Where element `start` falls in the period of a `Broadcast`.

    It is worked out once for a block, because a 64-bit modulo takes several times as long as a 32-bit one.
    """
    return start if broadcast.period is None else (start % broadcast.period).to(tl.uint32)


@triton.jit
def load_broadcast(broadcast, phase, offsets, mask, TILING: tl.constexpr):
    """The fp32 values of a `Broadcast` for the elements at `offsets` in a block, whose `phase_of` is `phase`."""
    VECTOR: tl.constexpr = TILING.vector
    if broadcast.period is None:
        values = tl.load(broadcast.tensor + phase + offsets, mask)
    else:
        # The index counts whole vectors, so that the compiler can see that a vector's addresses are consecutive.
        period = tl.cast(broadcast.period, tl.uint32) // VECTOR
        index = phase // VECTOR + offsets.to(tl.uint32) // VECTOR
        if TILING.wraps_once:
            index -= tl.where(index >= period, period, 0)
        else:
            index %= period
        vectors = broadcast.tensor + index // tl.cast(broadcast.repeat, tl.uint32) * VECTOR
        values = tl.load(vectors + offsets % VECTOR, mask)
    return widened(values)


@triton.jit
def log1p_over(e):
    """`log(1 + e) / e` for 0 <= e <= 1, as a polynomial fitted to 2e-6.

    Computing `1 + e` would round away a tiny `e`, and with a sparse target most terms of the loss are tiny.
    """
    tail = -0.23611343 + e * (0.15102767 + e * (-0.06785118 + e * 0.01458831))
    return 1.0 + e * (-0.49990747 + e * (0.33140426 + e * tail))


@triton.jit
def binary_terms(start, offsets, inside, logits, targets, weight, pos_weight, TILING: tl.constexpr,
                 CAREFUL: tl.constexpr):  # fmt: skip
    """The losses of the elements at `offsets` from `start`, and their derivatives by the logits and by the targets.

    `inside` masks the elements. A logit of -inf gets PyTorch's loss only if `CAREFUL`, and otherwise NaN or infinity.
    """
    x = widened(tl.load(logits + start.element + offsets, inside, 0.0, eviction_policy="evict_first"))
    y = widened(tl.load(targets + start.element + offsets, inside, 0.0, eviction_policy="evict_first"))
    # With e = exp(-abs(x)), the loss is
    #     positive_weight * y * softplus(-x) + (1 - y) * softplus(x)  =  linear * x + mass * log1p(e),
    # and in the second form nothing cancels.
    e, is_positive = tl.exp2(tl.abs(x) * -LOG2_E), (x >= 0.0).to(tl.float32)
    positive_weight, mass, linear = 1.0, 1.0, is_positive - y
    if pos_weight.tensor is not None:
        positive_weight = load_broadcast(pos_weight, start.pos_weight, offsets, inside, TILING)
        mass, linear = positive_weight * y + (1.0 - y), tl.where(x >= 0.0, 1.0 - y, -positive_weight * y)
    loss = linear * x + mass * e * log1p_over(e)
    if CAREFUL:  # a logit of -inf adds nothing where the target is 0, and elsewhere is NaN, as in PyTorch
        loss = tl.where(x == -INF, tl.where(y == 0.0, 0.0, INF - INF), loss)
    by_logit = linear + (1.0 - 2.0 * is_positive) * (mass * e) * reciprocal(1.0 + e)
    by_target = (positive_weight - 1.0) * e * log1p_over(e) - tl.where(x >= 0.0, x, positive_weight * x)
    if weight.tensor is not None:
        w = load_broadcast(weight, start.weight, offsets, inside, TILING)
        loss, by_logit, by_target = w * loss, w * by_logit, w * by_target
    return tl.where(inside, loss, 0.0), by_logit, by_target


@triton.jit
def binary_piece(start, offsets, inside, logits, targets, weight, pos_weight, losses, dlosses, dreduced, gradients,
                 writing, TILING: tl.constexpr, CAREFUL: tl.constexpr):  # fmt: skip
    """Store the losses and gradients that are wanted of the elements at `offsets` from `start`. Returns the losses.

    The gradient at each loss is in `dlosses`, or without that is `dreduced`. The logits' gradient is stored only if
    `writing`.
    """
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


@triton.jit(do_not_specialize=["true_upstream", "verifying", "blocks", "last_size"])
def binary_kernel(true_upstream, verifying, speculation, logits, targets, weight, pos_weight, losses, sums, upstream,
                  gradients, blocks, last_size, TILING: tl.constexpr):  # fmt: skip
    """Write whichever of `losses` (one for each element), `sums` (one for each block) and `gradients` are given.

    There are `blocks` blocks, and the last has `last_size` elements. A full block takes a fast loop without masks. One
    that is not full, or whose sum came out not finite, takes a careful loop that has masks and handles infinite logits.
    `launch_role` explains `true_upstream`, `verifying` and `speculation`.
    """
    BLOCK: tl.constexpr = TILING.block
    PIECE: tl.constexpr = TILING.piece
    working, writing, dreduced = launch_role(speculation, true_upstream, verifying, upstream)
    block = tl.program_id(0)
    while working if INTERPRETED else tl.condition(working, disable_licm=True):
        first, size = block.to(tl.int64) * BLOCK, tl.where(block == blocks - 1, last_size, BLOCK)
        start = BlockStart(first, phase_of(weight, first), phase_of(pos_weight, first))
        total, careful = tl.full([], 0.0, tl.float32), as_mask(size < BLOCK)
        if ~careful:
            # `size` equals `BLOCK` here. But given a constant, the compiler would unroll the loop and hold every
            # piece in registers at once.
            partial_sums, done = tl.zeros([PIECE // 4], tl.float32), tl.zeros_like(block)
            while done < size:
                loss = binary_piece(
                    start, done + tl.arange(0, PIECE), tl.full([PIECE], 1, tl.int1), logits, targets, weight,
                    pos_weight, losses, upstream.dloss, dreduced, gradients, writing, TILING,
                    CAREFUL=losses is not None,
                )  # fmt: skip
                partial_sums += tl.sum(tl.reshape(loss, [PIECE // 4, 4]), 1)
                done += PIECE
            total = tl.sum(partial_sums)
            if sums is not None:
                careful = ~as_mask(tl.abs(total) < INF)
        if careful:
            total, done = tl.zeros_like(total), tl.zeros_like(block)
            while done < size:
                offsets = done + tl.arange(0, BLOCK // 16)
                loss = binary_piece(
                    start, offsets, offsets < size, logits, targets, weight, pos_weight, losses, upstream.dloss,
                    dreduced, gradients, writing, TILING, CAREFUL=True,
                )  # fmt: skip
                total += tl.sum(loss)
                done += BLOCK // 16
        store_if_wanted(sums, block, total, True)
        block += tl.num_programs(0)
        working = as_mask(block < blocks)
