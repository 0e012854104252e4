"""Where a row lies in memory, and how a block of it is read and written."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Array
from ..maths.gathering import Block, in_fp32
from ..maths.numerics import INF, load_each, load_or, number, store_rounded, unsigned, widened
from ..maths.objective import gradients_of
from ..maths.statistics import replaced


class Strides(NamedTuple):
    """Of a tensor shaped like the logits."""

    outer: int
    inner: int
    classes: int
    in_step: tl.constexpr  # whether it meets a vector boundary wherever the logits do


# Triton 3.6 loses the constants inside a nested tuple unless the outer one ends in a constant. Hence `end`.
class Layout(NamedTuple):
    logits: Strides | None = None
    paired: Strides | None = None
    class_weights: Strides | None = None
    dlogits: Strides | None = None
    dprobabilities: Strides | None = None
    skew: int = 0  # logits between a 16-byte boundary and the first
    end: None = None


class Row(NamedTuple):
    outer: Array
    inner: Array


class Span(NamedTuple):
    """The columns `origin + within + run` of a row, as far as they are `inside` it."""

    origin: Array  # one for the row
    within: Array
    run: Array  # known to the compiler, which makes it part of the instruction
    inside: Array
    column: Array  # as in a `Block`


@triton.jit
def locate_row(index, inner_tokens):
    outer, inner = index, tl.zeros_like(index)
    if inner_tokens is not None:
        outer, inner = index // inner_tokens, index % inner_tokens
    return Row(unsigned(outer), unsigned(inner))


@triton.jit
def row_offset(strides, row):
    return row.outer * unsigned(strides.outer) + row.inner * unsigned(strides.inner)


@triton.jit
def address(pointer, strides, row, span, VECTOR: tl.constexpr):
    start = pointer + (row_offset(strides, row) + span.origin.to(tl.int64) * strides.classes)
    if VECTOR > 1 and strides.in_step:
        BYTES: tl.constexpr = min(VECTOR * pointer.dtype.element_ty.primitive_bitwidth // 8, 16)
        start = tl.multiple_of(start, [BYTES, BYTES] if len(start.shape) == 2 else BYTES)
    step = unsigned(strides.classes)
    return start + span.within.to(tl.int64) * step + unsigned(span.run) * step


@triton.jit
def load_block(batch, layout, row, span, mask, VECTOR: tl.constexpr, EVICT: tl.constexpr, F: tl.constexpr,
               PADDING: tl.constexpr = -INF):  # fmt: skip
    logits = tl.load(address(batch.logits, layout.logits, row, span, VECTOR), mask, PADDING, eviction_policy=EVICT)
    paired, weights = tl.full(logits.shape, 0.0, tl.float32), tl.full(logits.shape, 1.0, tl.float32)
    if F.soft:
        paired = tl.load(
            address(batch.probabilities, layout.paired, row, span, VECTOR), mask, 0.0, eviction_policy=EVICT
        )
    if F.kl or F.mixture:
        paired = tl.load(address(batch.teacher, layout.paired, row, span, VECTOR), mask, PADDING, eviction_policy=EVICT)
    if F.weighted and (F.soft or F.smoothing):
        weights = tl.load(address(batch.class_weights, layout.class_weights, row, span, VECTOR), mask, 0.0)
    return Block(logits, paired, weights, span.inside, span.column)


@triton.jit
def store_block(gradients, layout, row, span, mask, dlogits, dprobabilities, VECTOR: tl.constexpr):
    if gradients.logits is not None:
        store_rounded(address(gradients.logits, layout.dlogits, row, span, VECTOR), dlogits, mask)
    if gradients.probabilities is not None:
        store_rounded(address(gradients.probabilities, layout.dprobabilities, row, span, VECTOR), dprobabilities, mask)


@triton.jit
def write_gradients(gradients, layout, row, spans, blocks, s, k, token, objective, VECTOR: tl.constexpr,
                    LABEL: tl.constexpr, ENTROPY: tl.constexpr, F: tl.constexpr):  # fmt: skip
    for i in tl.static_range(len(blocks)):
        span = Span(*spans[i])
        inside = span.inside & token.present if len(token.present.shape) > 0 else span.inside
        dlogits, dprobabilities = gradients_of(in_fp32(blocks[i]), s, k, token, objective, LABEL, ENTROPY, F)
        store_block(gradients, layout, row, span, inside, dlogits, dprobabilities, VECTOR)


@triton.jit
def load_logit(batch, layout, row, column, mask):
    offset = row_offset(layout.logits, row) + column.to(tl.int64) * layout.logits.classes
    return widened(load_each(batch.logits + offset, mask, -INF))


@triton.jit
def load_label(batch, layout, row, token, F: tl.constexpr):
    """Its logit and its weight, for `with_label`."""
    logit, weight = 0.0, 1.0
    if F.labels:
        logit = load_logit(batch, layout, row, token.label, token.label >= 0)
        weight = load_or(batch.class_weights, token.label, token.label >= 0, 1.0)
    return logit, weight


@triton.jit
def with_exact_argmax(s, batch, layout, row, token, classes, VECTOR: tl.constexpr, F: tl.constexpr):
    """From the first column of the `VECTOR` that holds the highest logit, to its class."""
    if F.argmax:
        argmax = s.argmax
        if VECTOR > 1:
            for offset in tl.static_range(VECTOR - 1, -1, -1):
                column = s.argmax + offset
                logit = load_logit(batch, layout, row, column, token.counted & (column < classes))
                argmax = tl.where(logit < s.argmax_logit, argmax, column)
        if batch.first_class is not None:
            argmax += number(batch.first_class, tl.int32)
        s = replaced(s, "argmax", argmax)
    return s
