"""The small kernels around the row kernel, which touch a few numbers a token."""

import triton
import triton.language as tl

from .numerics import INF, load_or
from .objective import write_results
from .statistics import WORDS, load_record, merged, store_record


@triton.jit(do_not_specialize=["tokens", "parts"])
def merge_kernel(partial, records, results, labels, objective, tokens, parts, COMPLETE: tl.constexpr,
                 BLOCK: tl.constexpr):  # fmt: skip
    """Merge `partial`, [parts, tokens] records in class order. `COMPLETE` says that they span the vocabulary."""
    token = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    present = token < tokens
    s = load_record(partial, token, present)
    part = 1
    while part < parts:
        s = merged(s, load_record(partial + part.to(tl.int64) * tokens * WORDS, token, present), objective)
        part += 1
    store_record(records, token, s, present)
    if COMPLETE:
        counted = present & (tl.load(labels + token, present).to(tl.int64) != objective.ignore_index)
        write_results(results, s, token, present, counted, objective, False)


@triton.jit
def number(value, KIND: tl.constexpr):
    return tl.load(value).to(tl.float32) if KIND == "tensor" else tl.cast(value, tl.float32)


@triton.jit
def divisor_of(normalizer):
    """A normalizer of zero counts as infinite, which makes the loss and every gradient zero."""
    return tl.where(normalizer == 0.0, INF, normalizer)


@triton.jit(do_not_specialize=["tokens", "classes"])
def prepare_kernel(denominator, guess, labels, class_weights, normalizer, ignore_index, tokens, classes,
                   NORMALIZER: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip
    """What a gradient written in forward must know first: the denominator, and this call's guess."""
    if NORMALIZER is not None:
        tl.store(denominator, divisor_of(number(normalizer, NORMALIZER)))
    else:
        sums = tl.zeros([BLOCK], tl.float32)
        start = 0
        while start < tokens:
            token = start + tl.arange(0, BLOCK)
            label = tl.load(labels + token, token < tokens).to(tl.int64)
            counted = (token < tokens) & (label != ignore_index) & (label >= 0) & (label < classes)
            sums += tl.where(counted, load_or(class_weights, label, counted, 1.0), 0.0)
            start += BLOCK
        tl.store(denominator, tl.sum(sums))
    tl.store(guess.used + tl.arange(0, 2), tl.load(guess.latest + tl.arange(0, 2)))


@triton.jit(do_not_specialize=["tokens"])
def reduce_kernel(loss, denominator, losses, weights, normalizer, tokens, NORMALIZER: tl.constexpr,
                  BLOCK: tl.constexpr):  # fmt: skip
    """The sum of `losses` over the normalizer, or else over the sum of `weights`. One program fixes the order."""
    loss_sums, weight_sums = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    start = 0
    while start < tokens:
        token = start + tl.arange(0, BLOCK)
        loss_sums += tl.load(losses + token, token < tokens, 0.0)
        if NORMALIZER is None:
            weight_sums += tl.load(weights + token, token < tokens, 0.0)
        start += BLOCK
    divisor = tl.sum(weight_sums) if NORMALIZER is None else number(normalizer, NORMALIZER)
    if denominator is not None:
        if NORMALIZER is not None:
            divisor = divisor_of(divisor)
        tl.store(denominator, divisor)
    # As in PyTorch, a mean over no weight is NaN even where smoothing has added something.
    total = tl.where(divisor == 0.0, 0.0, tl.sum(loss_sums))
    tl.store(loss, tl.where(divisor == INF, 0.0, tl.div_rn(total, divisor)))
