"""Which columns of a wide row each thread takes.

Parts are cut where memory is aligned, not where the row begins, so that they can be read in vectors of 16 bytes. Those
whole vectors are the row's "body". Three vectors are left out of it: the incomplete ones at the row's two ends, and the
one that holds the label. They form the "edge", a block with one logit in each lane, which goes with the row's first
part. So the body needs neither a mask nor a test for the label on each logit.
"""

import triton
import triton.language as tl

from .. import tiling
from ..maths.numerics import INF
from .blocks import Span, load_block, row_offset

LINE = tl.constexpr(tiling.LINE)


@triton.jit
def lead_of(layout, row, TILING: tl.constexpr):
    """The row's "lead": by how many columns its first part, which starts at an aligned address, starts before it."""
    lead = tl.full([], 0, tl.int32)
    if TILING.ragged:
        lead = (row_offset(layout.logits, row).to(tl.int32) + layout.misalignment) & (LINE - 1)
    return lead


@triton.jit
def vector_of(column, lead, TILING: tl.constexpr):
    """The first column of the aligned vector that holds `column`. At the start of a row it can be negative."""
    return ((column + lead) & -TILING.vector) - lead


@triton.jit
def is_whole_vector(column, classes, TILING: tl.constexpr):
    """Whether all of the vector that starts at `column` is in the row. As unsigned, a negative column fails too."""
    return column.to(tl.uint32, bitcast=True) <= tl.cast(classes - TILING.vector, tl.uint32)


@triton.jit
def body_spans(step, lead, token, classes, BLOCKS: tl.constexpr, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """The `BLOCKS` spans that a program reads in one step, in each of which every lane takes one vector.

    `step` counts steps of that size from the start of the row. The vectors that belong to the edge are masked out.
    """
    origin = step * (BLOCKS * TILING.lanes * TILING.vector) - lead
    first, spans = tl.arange(0, TILING.lanes)[:, None] * TILING.vector, ()
    for i in tl.static_range(tl.constexpr(BLOCKS)):
        shift = tl.full([], i * TILING.lanes * TILING.vector, tl.int32)
        column = origin + first + shift
        inside = is_whole_vector(column, classes, TILING)
        if FEATURES.labels:
            inside &= column != vector_of(token.label, lead, TILING)
        spans += (Span(origin, first + tl.arange(0, TILING.vector)[None, :], shift, inside, column),)
    return spans


@triton.jit
def edge_span(lead, token, classes, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """The span of the row's edge. Its first lanes take the row's first vector, its last, and the label's, in turn.

    Each is masked out unless the body left it out, and no column is taken twice.
    """
    lane = tl.arange(0, TILING.lanes)[:, None]
    which = lane // TILING.vector
    vector = vector_of(tl.where(which == 0, 0, tl.where(which == 1, classes, token.label)), lead, TILING)
    column = vector + lane % TILING.vector
    whole = is_whole_vector(vector, classes, TILING)
    taken = tl.where(which < 2, ~whole, (which == 2) & whole) if FEATURES.labels else (which < 2) & ~whole
    return Span(tl.zeros_like(lead), column, tl.zeros_like(lead), taken & (column >= 0) & (column < classes), column)


@triton.jit
def load_spans(batch, layout, row, spans, VECTOR: tl.constexpr, EVICT: tl.constexpr, FEATURES: tl.constexpr,
               PADDING: tl.constexpr = -INF):  # fmt: skip
    """`load_block` for each of a tuple of spans."""
    blocks = ()
    for i in tl.static_range(len(spans)):
        span = Span(*spans[i])
        blocks += (load_block(batch, layout, row, span, span.inside, VECTOR, EVICT, FEATURES, PADDING),)
    return blocks


@triton.jit
def load_edge(batch, layout, row, lead, token, classes, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """The row's edge, as a tuple of one block."""
    return load_spans(batch, layout, row, (edge_span(lead, token, classes, FEATURES, TILING),), 1, "", FEATURES)
