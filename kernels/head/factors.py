"""The gradient of a row's logits is its exponentials times one factor, but for the entry at its label."""

import triton
import triton.language as tl

from ..maths.numerics import as_mask, load_or, rounded, unsigned, widened
from ..maths.objective import coefficients
from ..maths.transform import exponential, flattened
from ..records import load_record
from ..tokens import load_token, load_upstream, reduced_upstream

# A row's factor is at least this share of its largest single entry, so that the entry over the factor fits bf16.
# The guard bounds the row's exponentials by 2**56, so what this adds to the rest of the row is 1e-6 of it at most.
SMALLEST_SHARE = tl.constexpr(2.0**-76)
# Times a factor below this, a hidden state could underflow. The row is then scaled down to its probabilities, and its
# factor goes up by as much. A factor that is still too small is raised, but to no more than this share of the entry.
SMALLEST_FACTOR, HARMLESS_SHARE = tl.constexpr(2.0**-110), tl.constexpr(2.0**-10)
# How far a row is scaled down at most.
SMALLEST_SCALE = tl.constexpr(2.0**-60)
SCALED_AT_ONCE = tl.constexpr(2048)


@triton.jit
def floor_power_of_2(x):
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def scale_some_rows(tile, tile_stride, width, index, scales):
    """Multiply the rows at `index` by their `scales`, in place. Rows whose scale is 1 cost nothing."""
    waiting = scales != 1.0
    row = tl.max(tl.where(waiting, index, -1))
    while as_mask(row >= 0):
        scale, start = tl.sum(tl.where(index == row, scales, 0.0)), 0
        while start < width:
            column = start + tl.arange(0, SCALED_AT_ONCE)
            entries = tile + unsigned(row) * tile_stride + column
            scaled = widened(tl.load(entries, column < width)) * scale
            tl.store(entries, rounded(scaled, tl.bfloat16), column < width)
            start += SCALED_AT_ONCE
        row = tl.max(tl.where(waiting & (index < row), index, -1))


@triton.jit
def load_coefficients(index, records, upstream, batch, objective, tokens, classes, F: tl.constexpr):
    """The tokens, their statistics, the factors of exponentials from `s.row_max`, and the gradients at the labels."""
    token = load_token(index, tokens, classes, batch, objective)
    s = load_record(records, token, F)
    k = coefficients(s, load_upstream(upstream, reduced_upstream(upstream), token), token, objective, F)
    u = tl.clamp(s.row_max + s.target_sum, -1.0, 1.0)
    return token, s, k.a, tl.where(token.counted, flattened(k.at_label, u, objective.tanh_scale), 0.0)


@triton.jit(do_not_specialize=["tokens", "classes"])
def recomputing_kernel(rows, records, upstream, batch, objective, tokens, classes, F: tl.constexpr,
                       BLOCK: tl.constexpr):  # fmt: skip
    """Fill in the `rows` with which the matmul stores the gradient itself."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, s, factor, at_label = load_coefficients(index, records, upstream, batch, objective, tokens, classes, F)
    tl.store(rows.assumed_max + index, s.row_max, token.present)
    tl.store(rows.factors + index, factor, token.present)
    tl.store(rows.at_label + index, at_label, token.present)


@triton.jit(do_not_specialize=["tokens", "classes", "offset", "width"])
def factor_kernel(factors, scales, assumed_max, tile, tile_stride, largest, records, upstream, batch, objective, tokens,
                  classes, offset, width, F: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """Make a stored `tile` of exponentials, times the `factors`, the gradient. Its rows are multiplied by `scales`."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, s, factor, at_label = load_coefficients(index, records, upstream, batch, objective, tokens, classes, F)
    # The stored exponentials are from this shard's own row_max, and the record's may be higher.
    shrink = exponential(load_or(assumed_max, index, token.counted, 0.0) - s.row_max, token.softmax_scale)
    shrink = tl.where(token.counted, shrink, 0.0)
    size = tl.maximum(tl.abs(at_label), load_or(largest, index, token.counted, 0.0))

    underflows = tl.maximum(tl.abs(factor * shrink), size * SMALLEST_SHARE) < SMALLEST_FACTOR
    has_gradient = (factor != 0.0) | (size > 0.0)
    to_probabilities = floor_power_of_2(tl.clamp(shrink / tl.maximum(s.sumexp, 1.0), SMALLEST_SCALE, 1.0))
    scale = tl.where(underflows & has_gradient, to_probabilities, 1.0)
    scale_some_rows(tile, tile_stride, width, index, scale)
    tl.debug_barrier()  # another thread may have scaled the entry that this one now replaces

    factor *= tl.div_rn(shrink, scale)
    least = tl.maximum(size * SMALLEST_SHARE, tl.minimum(size * HARMLESS_SHARE, SMALLEST_FACTOR))
    factor = tl.where(tl.abs(factor) < least, least, factor)
    column = token.label - offset
    entry = rounded(tl.where(factor == 0.0, 0.0, tl.div_rn(at_label, factor)), tl.bfloat16)
    tl.store(tile + unsigned(index) * tile_stride + column, entry, (column >= 0) & (column < width))
    tl.store(factors + index, factor, token.present)
    tl.store(scales + index, scale, token.present)


@triton.jit(do_not_specialize=["tokens", "width"])
def unscale_kernel(scales, tile, tile_stride, tokens, width, BLOCK: tl.constexpr):
    """The scales are powers of two, so the rows get back their bits, but for probabilities of under 1e-38."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scale_some_rows(tile, tile_stride, width, index, tl.div_rn(1.0, tl.load(scales + index, index < tokens, 1.0)))
