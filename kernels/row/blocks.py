"""Where a row lies in memory, and how a block of it is read and written. Wide and narrow rows share all of this."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..maths.accumulation import Block, in_fp32
from ..maths.numerics import INF, load_each, load_or, number, store_rounded, unsigned, widened
from ..maths.objective import gradients_of
from ..maths.statistics import replaced


class Strides(NamedTuple):
    """The strides, in elements, of a tensor that is indexed like the logits: `[outer, inner, classes]`."""

    outer: int
    inner: int  # 0 if there is only one dimension of tokens
    classes: int
    aligned_like_logits: tl.constexpr  # whether a vector of it is aligned wherever one of the logits is


class Layout(NamedTuple):
    """The strides of each tensor that a row kernel reads or writes by class, or None for one that is not given."""

    logits: Strides | None = None
    reference: Strides | None = None  # of the target probabilities or the teacher's logits
    class_weights: Strides | None = None
    dlogits: Strides | None = None
    dprobabilities: Strides | None = None
    misalignment: int = 0  # how many elements the first logit lies past a 16-byte boundary
    end: None = None  # Triton 3.6 loses the constants inside a nested tuple unless the outer one ends in a constant


class Row(NamedTuple):
    """A token's indices in logits of `[outer, inner, classes]`, in 64 bits."""

    outer: tl.tensor
    inner: tl.tensor


class Span(NamedTuple):
    """The columns of a row that one `Block` covers: `origin + within + shift`, wherever `inside` is true.

    The three terms are kept apart so that the blocks of one step share their address arithmetic.
    A span that is taken out of a tuple may have lost its field names, which `Span(*spans[i])` restores.
    """

    origin: tl.tensor  # the step's first column
    within: tl.tensor  # each logit's place in the block
    shift: tl.tensor  # the block's place in the step: a constant, which the compiler folds into the instruction
    inside: tl.tensor
    column: tl.tensor  # as in a `Block`


@triton.jit
def locate_row(index, inner_tokens):
    """The `Row` of token `index`. `inner_tokens` is the size of the inner dimension, or None for 2-D logits."""
    outer, inner = index, tl.zeros_like(index)
    if inner_tokens is not None:
        outer, inner = index // inner_tokens, index % inner_tokens
    return Row(unsigned(outer), unsigned(inner))


@triton.jit
def row_offset(strides, row):
    """How many elements into a tensor with these `strides` the row starts."""
    return row.outer * unsigned(strides.outer) + row.inner * unsigned(strides.inner)


@triton.jit
def address(pointer, strides, row, span, VECTOR: tl.constexpr):
    """Pointers to a span of a row, in the tensor at `pointer`.

    Where the tensor is aligned like the logits, the compiler is told so, and then accesses `VECTOR` elements at once.
    """
    start = pointer + (row_offset(strides, row) + span.origin.to(tl.int64) * strides.classes)
    if VECTOR > 1 and strides.aligned_like_logits:
        BYTES: tl.constexpr = min(VECTOR * pointer.dtype.element_ty.primitive_bitwidth // 8, 16)
        start = tl.multiple_of(start, [BYTES, BYTES] if len(start.shape) == 2 else BYTES)
    stride = unsigned(strides.classes)
    return start + span.within.to(tl.int64) * stride + unsigned(span.shift) * stride


@triton.jit
def load_block(batch, layout, row, span, mask, VECTOR: tl.constexpr, EVICT: tl.constexpr, FEATURES: tl.constexpr,
               PADDING: tl.constexpr = -INF):  # fmt: skip
    """Load a span's logits where `mask` is true, with the probabilities, teacher and class weights that the loss has.

    Masked logits are `PADDING`. `EVICT` is `tl.load`'s eviction policy: "evict_first" for a last reading, or else "".
    """
    logits = tl.load(address(batch.logits, layout.logits, row, span, VECTOR), mask, PADDING, eviction_policy=EVICT)
    reference, weights = tl.full(logits.shape, 0.0, tl.float32), tl.full(logits.shape, 1.0, tl.float32)
    if FEATURES.soft:
        probabilities = address(batch.probabilities, layout.reference, row, span, VECTOR)
        reference = tl.load(probabilities, mask, 0.0, eviction_policy=EVICT)
    if FEATURES.teacher:
        teacher = address(batch.teacher, layout.reference, row, span, VECTOR)
        reference = tl.load(teacher, mask, PADDING, eviction_policy=EVICT)
    if FEATURES.weighted and (FEATURES.soft or FEATURES.smoothing):
        weights = tl.load(address(batch.class_weights, layout.class_weights, row, span, VECTOR), mask, 0.0)
    return Block(logits, reference, weights, span.inside, span.column)


@triton.jit
def store_block(gradients, layout, row, span, mask, dlogits, dprobabilities, VECTOR: tl.constexpr):
    """Store a span's `dlogits` and `dprobabilities`, in whichever tensors of `gradients` are given."""
    if gradients.logits is not None:
        store_rounded(address(gradients.logits, layout.dlogits, row, span, VECTOR), dlogits, mask)
    if gradients.probabilities is not None:
        store_rounded(address(gradients.probabilities, layout.dprobabilities, row, span, VECTOR), dprobabilities, mask)


@triton.jit
def write_gradients(gradients, layout, row, spans, blocks, stats, coeffs, token, objective, VECTOR: tl.constexpr,
                    FEATURES: tl.constexpr, ENTROPY: tl.constexpr, LABEL: tl.constexpr = False):  # fmt: skip
    """Compute and store the gradients of a tuple of loaded `blocks`, each at its own span in `spans`.

    `LABEL` says that they may contain the label's column, and `ENTROPY` that a gradient arrives at the entropy.
    """
    for i in tl.static_range(len(blocks)):
        span = Span(*spans[i])
        inside = span.inside & token.present if len(token.present.shape) > 0 else span.inside
        dlogits, dprobabilities = gradients_of(
            in_fp32(blocks[i]), stats, coeffs, token, objective, FEATURES, LABEL, ENTROPY
        )
        store_block(gradients, layout, row, span, inside, dlogits, dprobabilities, VECTOR)


@triton.jit
def load_logit(batch, layout, row, column, mask):
    """One logit of each row, in fp32, or -inf where `mask` is false."""
    offset = row_offset(layout.logits, row) + column.to(tl.int64) * layout.logits.classes
    return widened(load_each(batch.logits + offset, mask, -INF))


@triton.jit
def load_label(batch, layout, row, token, FEATURES: tl.constexpr):
    """The label's logit and its class weight, for `with_label`. They are placeholders if there is no label here."""
    logit, weight = 0.0, 1.0
    if FEATURES.labels:
        logit = load_logit(batch, layout, row, token.label, token.label >= 0)
        weight = load_or(batch.class_weights, token.label, token.label >= 0, 1.0)
    return logit, weight


@triton.jit
def with_exact_argmax(stats, batch, layout, row, token, classes, VECTOR: tl.constexpr, FEATURES: tl.constexpr):
    """`stats`, with its argmax turned into a class of the whole vocabulary.

    In a wide row, accumulation notes only the first column of the vector that holds the highest logit. Here those
    `VECTOR` logits are read again to find which it is. A shard's `first_class` is then added.
    """
    if FEATURES.argmax:
        argmax = stats.argmax
        if VECTOR > 1:
            for offset in tl.static_range(VECTOR - 1, -1, -1):
                column = stats.argmax + offset
                logit = load_logit(batch, layout, row, column, token.counted & (column < classes))
                argmax = tl.where(logit < stats.argmax_logit, argmax, column)
        if batch.first_class is not None:
            argmax += number(batch.first_class, tl.int32)
        stats = replaced(stats, "argmax", argmax)
    return stats
