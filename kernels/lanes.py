"""The shape of a block, and the reductions that stay within a lane.

Every block is [ctas, depth, lanes, vector]. A lane owns `depth` runs of `vector` adjacent logits, and
keeps statistics of its own, shaped [ctas, 1, lanes, 1].
"""

import triton
import triton.language as tl

from .numerics import INF, INTERPRETED, TRITON_VERSION

# Threads go to the lanes only if that axis wins the compiler's tie with the depth: the earlier axis in
# Triton 3.6, the later one since. The other order is still right, but detours through shared memory.
DEPTH = tl.constexpr(1 if TRITON_VERSION >= (3, 7) else 2)
LANES = tl.constexpr(3 - DEPTH.value)


@triton.jit
def index_along(AXIS: tl.constexpr, SIZE: tl.constexpr):
    index = tl.arange(0, SIZE)
    for axis in tl.static_range(4):
        if axis != AXIS:
            index = tl.expand_dims(index, axis)
    return index


@triton.jit
def lane_index(TILING: tl.constexpr):
    return index_along(0, TILING.ctas) * TILING.lanes + index_along(LANES, TILING.lanes)


@triton.jit
def lane_sum(block):
    return tl.sum(tl.sum(block, DEPTH, keep_dims=True), 3, keep_dims=True)


@triton.jit
def lane_sum_inside(block, inside):
    """For values that are not zero in the padding. Where one mask serves a whole run, it is applied once."""
    if inside.shape[3] == 1:
        block = tl.sum(block, 3, keep_dims=True)
    return lane_sum(tl.where(inside, block, 0.0))


@triton.jit
def lane_min(block):
    return tl.min(tl.min(block, DEPTH, keep_dims=True), 3, keep_dims=True)


@triton.jit
def maximum_or_nan(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def lane_max(block):
    """NaN counts as +inf: torch.argmax takes it for the highest value, and tl.max would drop it."""
    if INTERPRETED:  # where a reduction of our own would be a Python loop
        highest = tl.max(tl.max(tl.where(block == block, block, INF), DEPTH, keep_dims=True), 3, keep_dims=True)
    else:
        highest = tl.reduce(tl.reduce(block, DEPTH, maximum_or_nan, keep_dims=True), 3, maximum_or_nan, keep_dims=True)
    return tl.where(highest == highest, highest, INF)
