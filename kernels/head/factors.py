"""The kernels that give the gradient of the head's logits, from each row's statistics and its upstream gradient.

A row's gradient is its exponentials times one factor, except at its label. If forward stored the exponentials,
`factor_kernel` finds the factors and fills in the label's entry, and backward's matmuls apply the factors. If not,
`recomputing_kernel` prepares the head's matmul to store the gradient itself.
"""

import triton
import triton.language as tl

from ..maths.numerics import as_mask, load_or, rounded, unsigned, widened
from ..maths.objective import coefficients
from ..maths.transform import exponential, softcap_backward
from ..records import load_record
from ..tokens import load_token, load_upstream, reduced_upstream

# Single entries, such as the label's, are stored divided by the row's factor. So that they fit bf16, the factor is
# raised to at least this share of the largest. The guard bounds the sum of the row's exponentials by 2**56, so that
# puts an error of at most 1e-6 of that entry into the rest of the row.
SMALLEST_SHARE = tl.constexpr(2.0**-76)
# Backward multiplies the hidden states by the factors, and with one below this they could underflow. Such a row's
# exponentials are scaled down to about its probabilities, and its factor goes up by as much.
SMALLEST_FACTOR = tl.constexpr(2.0**-110)
# A factor that is still too small is raised, but to no more than this share of the row's largest single entry.
HARMLESS_SHARE = tl.constexpr(2.0**-10)
# How far a row is scaled down at most.
SMALLEST_SCALE = tl.constexpr(2.0**-60)
# How many columns `scale_some_rows` takes at a time.
SCALED_AT_ONCE = tl.constexpr(2048)


@triton.jit
def floor_power_of_2(x):
    """The highest power of two that is at most a positive fp32 `x`, by clearing its mantissa."""
    return (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def scale_some_rows(tile, tile_stride, width, index, scales):
    """Multiply the rows of a bf16 `tile` at `index` by their `scales`, in place.

    It takes one row at a time, and skips those whose scale is 1, which is nearly always all of them.
    """
    needs_scaling = scales != 1.0
    row = tl.max(tl.where(needs_scaling, index, -1))
    while as_mask(row >= 0):
        scale, start = tl.sum(tl.where(index == row, scales, 0.0)), 0
        while start < width:
            column = start + tl.arange(0, SCALED_AT_ONCE)
            entries = tile + unsigned(row) * tile_stride + column
            scaled = widened(tl.load(entries, column < width)) * scale
            tl.store(entries, rounded(scaled, tl.bfloat16), column < width)
            start += SCALED_AT_ONCE
        row = tl.max(tl.where(needs_scaling & (index < row), index, -1))


@triton.jit
def load_coefficients(index, records, upstream, batch, objective, tokens, classes, FEATURES: tl.constexpr):
    """For the tokens at `index`: the `Token`, the statistics, the factor, and the gradient at the label.

    The factor turns exponentials that are measured from `stats.row_max` into the gradient.
    """
    token = load_token(index, tokens, classes, batch, objective)
    stats = load_record(records, token, FEATURES)
    coeffs = coefficients(stats, load_upstream(upstream, reduced_upstream(upstream), token), token, objective, FEATURES)
    u = tl.clamp(stats.row_max + stats.target_sum, -1.0, 1.0)  # the label's capped logit, which only a softcap reads
    return (
        token,
        stats,
        coeffs.a,
        tl.where(token.counted, softcap_backward(coeffs.at_label, u, objective.tanh_scale), 0.0),
    )


@triton.jit(do_not_specialize=["tokens", "classes"])
def recomputing_kernel(rows, records, upstream, batch, objective, tokens, classes, FEATURES: tl.constexpr,
                       BLOCK: tl.constexpr):  # fmt: skip
    """Fill in all of `rows`, an `EpilogueRows`, so that the head's matmul stores the gradient for `upstream`."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, stats, factor, at_label = load_coefficients(
        index, records, upstream, batch, objective, tokens, classes, FEATURES
    )
    tl.store(rows.assumed_max + index, stats.row_max, token.present)
    tl.store(rows.factors + index, factor, token.present)
    tl.store(rows.at_label + index, at_label, token.present)


@triton.jit(do_not_specialize=["tokens", "classes", "offset", "width"])
def factor_kernel(factors, scales, assumed_max, tile, tile_stride, largest, records, upstream, batch, objective, tokens,
                  classes, offset, width, FEATURES: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """Find `factors`, and edit a stored `tile` of exponentials, so that `factors[:, None] * tile` is the gradient.

    The tile has the `width` classes from `offset` on, measured from `assumed_max`. The label's entry, which forward
    left at zero, becomes its gradient over the factor. `largest`, if given, is the size of any other entries of each
    row's gradient that the caller will write in that way.

    A row whose factor would underflow is multiplied by a power of two, which goes into `scales` for `unscale_kernel`.
    The other rows' scales are 1.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token, stats, factor, at_label = load_coefficients(
        index, records, upstream, batch, objective, tokens, classes, FEATURES
    )
    # The stored exponentials are measured from this shard's `assumed_max`, and the record's `row_max` may be higher.
    shrink = exponential(load_or(assumed_max, index, token.counted, 0.0) - stats.row_max, token.softmax_scale)
    shrink = tl.where(token.counted, shrink, 0.0)
    largest_entry = tl.maximum(tl.abs(at_label), load_or(largest, index, token.counted, 0.0))

    underflows = tl.maximum(tl.abs(factor * shrink), largest_entry * SMALLEST_SHARE) < SMALLEST_FACTOR
    has_gradient = (factor != 0.0) | (largest_entry > 0.0)
    to_probabilities = floor_power_of_2(tl.clamp(shrink / tl.maximum(stats.sumexp, 1.0), SMALLEST_SCALE, 1.0))
    scale = tl.where(underflows & has_gradient, to_probabilities, 1.0)
    scale_some_rows(tile, tile_stride, width, index, scale)
    tl.debug_barrier()  # another thread may have scaled the entry that this one now replaces

    factor *= tl.div_rn(shrink, scale)
    least = tl.maximum(largest_entry * SMALLEST_SHARE, tl.minimum(largest_entry * HARMLESS_SHARE, SMALLEST_FACTOR))
    factor = tl.where(tl.abs(factor) < least, least, factor)
    column = token.label - offset
    entry = rounded(tl.where(factor == 0.0, 0.0, tl.div_rn(at_label, factor)), tl.bfloat16)
    tl.store(tile + unsigned(index) * tile_stride + column, entry, (column >= 0) & (column < width))
    tl.store(factors + index, factor, token.present)
    tl.store(scales + index, scale, token.present)


@triton.jit(do_not_specialize=["tokens", "width"])
def unscale_kernel(scales, tile, tile_stride, tokens, width, BLOCK: tl.constexpr):
    """Undo `factor_kernel`'s scaling of the rows of `tile`, so that another backward can use it.

    The scales are powers of two, so the rows get back their bits, except for probabilities of under 1e-38.
    """
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scale_some_rows(tile, tile_stride, width, index, tl.div_rn(1.0, tl.load(scales + index, index < tokens, 1.0)))
