"""What the matmul needs of each token before it runs, and what its gradient needs after."""

import triton
import triton.language as tl

from ..maths.numerics import INF, load_or, number, rounded, unsigned
from ..maths.objective import coefficients
from ..maths.transform import exponential, flattened, squashed
from ..records import load_record
from ..tokens import load_token, load_upstream, reduced_upstream
from .epilogue import gathered_product

# A row's factor is at least this share of its largest single entry, so that the entry over the factor fits bf16.
# The guard bounds the row's exponentials by 2**56, so what this adds to the rest of the row is 1e-6 of it at most.
SMALLEST_FACTOR = tl.constexpr(2.0**-76)
# Nor is it below this, so that a hidden state times it does not underflow.
FACTOR_FLOOR = tl.constexpr(2.0**-110)


@triton.jit(do_not_specialize=["total", "count", "classes"])
def picked_logit_kernel(logits, peaks, picks, hidden, weight, weight_stride, bias, first_class, objective, total, count,
                        classes, HIDDEN: tl.constexpr, PICKS: tl.constexpr, DEPTH: tl.constexpr):  # fmt: skip
    """The logits of `count` classes a token, or zero for those of another shard. With `peaks`, they are the labels."""
    pick = tl.program_id(0) * PICKS + tl.arange(0, PICKS)
    given = tl.load(picks + pick, pick < total, 0).to(tl.int64)
    counted = given >= 0 if peaks is None else given != objective.ignore_index
    column = given - number(first_class, tl.int64)
    owned = (pick < total) & counted & (column >= 0) & (column < classes)
    hidden_rows = hidden + unsigned(pick // count)[:, None] * HIDDEN
    weight_rows = weight + column[:, None] * weight_stride
    # Only the diagonal is wanted. The rest is cheap beside gathering the rows.
    z = gathered_product(hidden_rows, owned[:, None], weight_rows, owned[:, None], HIDDEN, DEPTH)
    logit = tl.sum(tl.where(pick[:, None] == pick[None, :], z, 0.0), 1) + load_or(bias, column, owned, 0.0)
    tl.store(logits + pick, logit, pick < total)
    if peaks is not None:  # from an infinite peak, an ignored token's exponentials are zero
        tl.store(peaks + pick, tl.where(counted, squashed(logit, objective.squash), INF), pick < total)


@triton.jit(do_not_specialize=["tokens", "classes", "offset", "width"])
def factor_kernel(rows, tile, tile_stride, largest, records, upstream, batch, objective, tokens, classes, offset, width,
                  F: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """Each row's factor, and the gradient at its label: in `rows`, or else over the factor and in the stored `tile`."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    token = load_token(index, tokens, classes, batch, objective)
    s = load_record(records, token, F)
    k = coefficients(s, load_upstream(upstream, reduced_upstream(upstream), token), token, objective, F)
    # The exponentials are from this shard's own peak.
    drop = load_or(rows.peaks, index, token.counted, 0.0) - s.peak
    factor = tl.where(token.counted, k.a * exponential(drop, token.gain), 0.0)
    u = tl.clamp(s.peak + s.target_sum, -1.0, 1.0)
    at_label = tl.where(token.counted, flattened(k.at_label, u, objective.squash), 0.0)
    if tile is None:
        tl.store(rows.at_label + index, at_label, token.present)
    else:
        size = tl.maximum(tl.abs(at_label), load_or(largest, index, token.counted, 0.0))
        least = tl.where(size > 0.0, tl.maximum(size * SMALLEST_FACTOR, FACTOR_FLOOR), 0.0)
        factor = tl.where(tl.abs(factor) < least, least, factor)
        column = token.label - offset
        entry = rounded(tl.where(factor == 0.0, 0.0, tl.div_rn(at_label, factor)), tl.bfloat16)
        tl.store(tile + unsigned(index) * tile_stride + column, entry, (column >= 0) & (column < width))
    tl.store(rows.factors + index, factor, token.present)
