"""Where a row lies in memory, and how a block of it is read and written.

A wide row has a program to itself, and a lane is a thread. The row is cut at its first and last
16-byte boundaries into a body and two ragged ends, which share an edge block of one logit a lane:

    | head | body, a multiple of `vector` | tail |

Narrow rows share a program, and a lane is a whole row, all body. So what a row has once is a scalar
when rows are wide, and is shaped like the lanes when they are narrow.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Array
from .lanes import DEPTH, index_along, lane_index
from .numerics import INF, as_mask, store_rounded, widened

DEEPEST = tl.constexpr(4)


class Matrix(NamedTuple):
    """A tensor shaped like the logits."""

    pointer: Array
    outer_stride: int
    inner_stride: int
    class_stride: int
    in_step: tl.constexpr  # whether each wide row meets a vector boundary where the logits' row does


# Triton 3.6 loses the constants inside a nested tuple unless the outer one ends in a constant. Hence `end`.
class Sources(NamedTuple):
    """A `Batch`, as the row kernel takes it."""

    logits: Matrix | None
    labels: Array
    probabilities: Matrix | None
    class_weights: Matrix | None
    first_class: Array
    end: None = None


class Destinations(NamedTuple):
    """`Gradients`, as the row kernel takes them."""

    logits: Matrix | None
    probabilities: Matrix | None
    end: None = None


class Row(NamedTuple):
    token: Array
    outer: Array
    inner: Array
    present: Array  # false past the last token
    counted: Array  # present and not ignored
    label: Array  # as a column of these logits; -1 if it is not among them
    classes: Array
    head: Array  # columns before the body
    body: Array  # columns in the body


class Span(NamedTuple):
    """The columns `origin + lane + within` of a row, as far as they are `inside` it."""

    origin: Array  # one for the row
    lane: Array  # one for each lane
    within: Array  # the same in every lane, and known to the compiler
    runs: Array  # `within`, at the start of each run
    inside: Array


class Block(NamedTuple):
    span: Span
    logits: Array  # -inf wherever nothing was read
    weights: Array
    probabilities: Array


@triton.jit
def row_start(matrix, outer, inner):
    return matrix.pointer + (outer * matrix.outer_stride + inner * matrix.inner_stride)


@triton.jit
def locate_row(tile, batch, objective, tokens, inner_tokens, classes, TILING: tl.constexpr):
    token = tile.to(tl.int64)
    if not TILING.wide:
        token = token * TILING.lanes + lane_index(TILING)
    present = as_mask(token < tokens)
    outer, inner = token, 0
    if inner_tokens is not None:
        outer, inner = token // inner_tokens, token % inner_tokens

    counted, label = present, -1
    if batch.labels is not None:
        # Compared in 64 bits: narrowed first, 2**32 + 1 would pass for class 1.
        wide = tl.load(batch.labels + token, present).to(tl.int64)
        counted = present & (wide != objective.ignore_index)
        if batch.first_class is not None:
            wide -= tl.load(batch.first_class)
        label = tl.where(counted & (wide >= 0) & (wide < classes), wide, -1).to(tl.int32)

    head, body = 0, classes
    if TILING.wide:
        gap = (0 - row_start(batch.logits, outer, inner).to(tl.int64).to(tl.int32)) & 15
        head = gap // (16 // TILING.vector)
        body = (classes - head) & -TILING.vector
    return Row(token, outer, inner, present, counted, label, classes, head, body)


@triton.jit
def body_span(row, first, COUNT: tl.constexpr, WHOLE: tl.constexpr, TILING: tl.constexpr):
    """`COUNT` runs for each lane, from run number `first` on. The first `WHOLE` are inside every row."""
    runs = index_along(DEPTH, COUNT) * TILING.stride
    within = runs + index_along(3, TILING.vector)
    lane = first * TILING.stride + lane_index(TILING) * (TILING.vector if TILING.wide else 0)
    # A wide row has one mask a vector, or its accesses would not be 16 bytes wide.
    inside = (runs < WHOLE * TILING.stride) | ((runs if TILING.wide else within) < row.body - lane)
    return Span(row.head, lane, within, runs, inside)


@triton.jit
def label_vector(row, TILING: tl.constexpr):
    """The first column of the body's vector that holds the label, or a column before the row."""
    offset = row.label - row.head
    return tl.where((offset >= 0) & (offset < row.body), row.head + (offset & -TILING.vector), -TILING.vector)


@triton.jit
def edge_span(row, WITH_LABEL: tl.constexpr, TILING: tl.constexpr):
    """The head, the tail and, if asked for, the vector that holds the label."""
    part, offset = lane_index(TILING) // TILING.vector, lane_index(TILING) % TILING.vector
    columns = tl.where(part == 0, offset, row.head + row.body + offset)
    inside = (part < 2) & (columns < tl.where(part == 0, row.head, row.classes))
    if WITH_LABEL:
        columns = tl.where(part == 2, label_vector(row, TILING) + offset, columns)
        inside |= (part == 2) & (columns >= 0)
    zero = tl.full([1, 1, 1, 1], 0, tl.int32)
    return Span(tl.full([], 0, tl.int32), columns, zero, zero, inside)


@triton.jit
def address(matrix, row, span):
    start = row_start(matrix, row.outer, row.inner) + span.origin * matrix.class_stride
    VECTOR: tl.constexpr = span.within.shape[3]
    if VECTOR > 1 and matrix.in_step:
        start = tl.multiple_of(start, VECTOR * start.dtype.element_ty.primitive_bitwidth // 8)
    return start + span.lane.to(tl.int64) * matrix.class_stride + span.within.to(tl.int64) * matrix.class_stride


@triton.jit
def load_block(batch, objective, row, span, EVICT: tl.constexpr):
    mask = span.inside & row.counted
    logits = tl.load(address(batch.logits, row, span), mask, -INF, eviction_policy=EVICT)
    weights = tl.full(logits.shape, 1.0, tl.float32)
    probabilities = tl.full(logits.shape, 0.0, tl.float32)
    if batch.probabilities is not None:
        probabilities = tl.load(address(batch.probabilities, row, span), mask, 0.0, eviction_policy=EVICT)
    if batch.class_weights is not None and (batch.probabilities is not None or objective.smoothing is not None):
        weights = tl.load(address(batch.class_weights, row, span), mask, 0.0)
    return Block(span, widened(logits), widened(weights), widened(probabilities))


@triton.jit
def load_runs(batch, objective, row, first, COUNT: tl.constexpr, WHOLE: tl.constexpr, EVICT: tl.constexpr,
              TILING: tl.constexpr):  # fmt: skip
    """`COUNT` runs as a tuple of blocks, whose depths have to be powers of two.

    Deeper blocks would spill: the compiler finishes each operation on a block before it starts the next.
    """
    blocks = ()
    for done in tl.static_range(0, COUNT - DEEPEST + 1, DEEPEST):
        span = body_span(row, first + done, DEEPEST, WHOLE - done, TILING)
        blocks += (load_block(batch, objective, row, span, EVICT),)
    for depth in tl.static_range(DEEPEST // 2, 0, -1):
        if depth & (depth - 1) == 0 and COUNT & depth:
            span = body_span(row, first + (COUNT & -2 * depth), depth, WHOLE - (COUNT & -2 * depth), TILING)
            blocks += (load_block(batch, objective, row, span, EVICT),)
    return blocks


@triton.jit
def block_at(blocks, INDEX: tl.constexpr):
    """`blocks[INDEX]`, with the field names that Triton 3.6 drops when it concatenates tuples."""
    span, logits, weights, probabilities = blocks[INDEX]
    return Block(Span(span[0], span[1], span[2], span[3], span[4]), logits, weights, probabilities)


@triton.jit
def load_at_label(matrix, row):
    pointer = row_start(matrix, row.outer, row.inner) + row.label.to(tl.int64) * matrix.class_stride
    return tl.load(pointer, row.label >= 0, 0.0).to(tl.float32)


@triton.jit
def store_block(matrix, row, span, values, mask):
    store_rounded(address(matrix, row, span), values, mask & row.present)
