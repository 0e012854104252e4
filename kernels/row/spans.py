"""Which columns of a wide row each thread takes.

Parts are cut where memory is aligned, not where the row begins, and are read in vectors of 16 bytes. The ragged
ends of a row and the vector that holds its label are left out, and form an edge block of one logit a lane.
"""

import triton
import triton.language as tl

from .. import tiling
from ..maths.numerics import INF
from .blocks import Span, load_block, row_offset

LINE = tl.constexpr(tiling.LINE)


@triton.jit
def lead_of(layout, row, TILING: tl.constexpr):
    """The columns between the start of the first part and that of the row."""
    lead = tl.full([], 0, tl.int32)
    if TILING.ragged:
        lead = (row_offset(layout.logits, row).to(tl.int32) + layout.skew) & (LINE - 1)
    return lead


@triton.jit
def vector_of(column, lead, TILING: tl.constexpr):
    return ((column + lead) & -TILING.vector) - lead


@triton.jit
def is_whole(column, classes, TILING: tl.constexpr):
    return column.to(tl.uint32, bitcast=True) <= tl.cast(classes - TILING.vector, tl.uint32)


@triton.jit
def body_spans(step, lead, token, classes, RUNS: tl.constexpr, F: tl.constexpr, TILING: tl.constexpr):
    origin = step * (RUNS * TILING.lanes * TILING.vector) - lead
    first, spans = tl.arange(0, TILING.lanes)[:, None] * TILING.vector, ()
    for run in tl.static_range(tl.constexpr(RUNS)):
        skipped = tl.full([], run * TILING.lanes * TILING.vector, tl.int32)
        column = origin + first + skipped
        inside = is_whole(column, classes, TILING)
        if F.labels:
            inside &= column != vector_of(token.label, lead, TILING)
        spans += (Span(origin, first + tl.arange(0, TILING.vector)[None, :], skipped, inside, column),)
    return spans


@triton.jit
def edge_span(lead, token, classes, F: tl.constexpr, TILING: tl.constexpr):
    lane = tl.arange(0, TILING.lanes)[:, None]
    which = lane // TILING.vector
    vector = vector_of(tl.where(which == 0, 0, tl.where(which == 1, classes, token.label)), lead, TILING)
    column = vector + lane % TILING.vector
    whole = is_whole(vector, classes, TILING)
    taken = tl.where(which < 2, ~whole, (which == 2) & whole) if F.labels else (which < 2) & ~whole
    return Span(tl.zeros_like(lead), column, tl.zeros_like(lead), taken & (column >= 0) & (column < classes), column)


@triton.jit
def load_spans(batch, layout, row, spans, VECTOR: tl.constexpr, EVICT: tl.constexpr, F: tl.constexpr,
               PADDING: tl.constexpr = -INF):  # fmt: skip
    blocks = ()
    for i in tl.static_range(len(spans)):
        span = Span(*spans[i])
        blocks += (load_block(batch, layout, row, span, span.inside, VECTOR, EVICT, F, PADDING),)
    return blocks
