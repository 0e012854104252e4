"""The small kernels after the row kernel: merging the parts of each row, and summing the losses."""

import triton
import triton.language as tl

from .maths.numerics import INF, as_mask
from .maths.objective import results_of
from .maths.statistics import merged, overlaid, replaced, with_label
from .records import load_record, load_words, record_at, store_record, unpacked
from .row.blocks import load_label, locate_row, with_exact_argmax
from .speculation import DENOMINATOR, FINISHED, PARTIAL_SUMS, divisor_of
from .tokens import load_token, store_results


@triton.jit
def sum_in_pairs(values):
    """Along each row. The order of `tl.sum` follows the layout, which changes with what else a record holds."""
    if values.shape[1] == 1:
        total = values
    else:
        total = sum_in_pairs(tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]), 2))
    return total


@triton.jit
def finish_rows(parts, token_stride, part_count, part_stride, batch, objective, known, records, results, layout, tokens,
                inner_tokens, classes, F: tl.constexpr, SHAPE: tl.constexpr,
                ONE_MAX: tl.constexpr = False):  # fmt: skip
    """Merge each token's records. With `batch.logits` they are only as gathered from those, and are completed here.

    Returns the tokens, their statistics and their losses.
    """
    STORED: tl.constexpr = F.recorded if batch.logits is None else F.gathered
    MERGED: tl.constexpr = F.gathered if F.mixing else STORED
    index = tl.program_id(0).to(tokens.dtype) * SHAPE.tokens + tl.arange(0, SHAPE.tokens)[:, None]
    token, part = load_token(index, tokens, classes, batch, objective), tl.arange(0, SHAPE.parts)[None, :]
    at = index.to(tl.int64) * token_stride + part.to(tl.int64) * part_stride
    exists = token.counted & (part < part_count)
    record = record_at(parts, at, F.recorded_pairs if batch.logits is None else F.gathered_pairs)
    each = unpacked(load_words(record, exists, STORED, MERGED, False), exists, MERGED)
    s = merged(each, token.softmax_scale, objective, 1, MERGED, F)
    if ONE_MAX:  # which all of a token's parts share
        s = replaced(s, "sumexp", sum_in_pairs(each.sumexp))
    if F.mixing:
        s = overlaid(load_record(known, token, F), s, MERGED)
    elif batch.logits is not None:
        row = locate_row(index, inner_tokens)
        s = with_label(s, load_label(batch, layout, row, token, F), token, objective, F)
        s = with_exact_argmax(s, batch, layout, row, token, classes, SHAPE.vector, F)
    if records is not None:
        store_record(record_at(records, index, F.recorded_pairs), s, token.present, F.recorded)
    losses = tl.zeros_like(s.row_max)
    if SHAPE.whole:
        values = results_of(s, token, objective, SHAPE.warps, F)
        store_results(results, values, token, True, False)
        losses = values.loss
    return token, s, losses


@triton.jit(do_not_specialize=["tokens", "part_count"])
def merge_kernel(parts, part_count, batch, objective, known, records, results, tokens, F: tl.constexpr,
                 SHAPE: tl.constexpr):  # fmt: skip
    """`parts` is [part_count, tokens] records: of shards, or of a head's tiles."""
    finish_rows(
        parts, 1, part_count, tokens, batch, objective, known, records, results, None, tokens, None, 0, F, SHAPE
    )


@triton.jit
def sum_in_order(values, count, BLOCK: tl.constexpr):
    sums, start = tl.zeros([BLOCK], tl.float32), 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(values + index, index < count, 0.0, cache_modifier=".cg")
        start += BLOCK
    return tl.sum(sums)


@triton.jit
def store_mean(loss, total, divisor):
    # As in PyTorch, a mean over no weight is NaN even where smoothing has added something.
    tl.store(loss, tl.where(divisor == INF, 0.0, tl.div_rn(tl.where(divisor == 0.0, 0.0, total), divisor)))


@triton.jit(do_not_specialize=["tokens", "inner_tokens"])
def board_kernel(loss, state, board, batch, objective, known, records, results, layout, tokens, inner_tokens, classes,
                 F: tl.constexpr, SHAPE: tl.constexpr):  # fmt: skip
    """The results from a full board. Whichever program finishes last sums the losses, so none waits."""
    _, _, losses = finish_rows(
        board, SHAPE.part_count, SHAPE.part_count, 1, batch, objective, known, records, results, layout, tokens,
        inner_tokens, classes, F, SHAPE,
    )  # fmt: skip
    tl.store(state + PARTIAL_SUMS + tl.program_id(0), tl.sum(losses))
    tl.debug_barrier()
    before = tl.atomic_add((state + FINISHED).to(tl.pointer_type(tl.int32)), 1, sem="acq_rel")
    if as_mask(before == tl.num_programs(0) - 1):
        store_mean(loss, sum_in_order(state + PARTIAL_SUMS, tl.num_programs(0), 1024), tl.load(state + DENOMINATOR))


@triton.jit(do_not_specialize=["count"])
def reduce_kernel(loss, denominator, losses, shares, normalizer, state, count, BLOCK: tl.constexpr):
    """The sum of `losses` over a speculation's denominator, the normalizer, or else the sum of `shares`."""
    if state is not None:
        divisor = tl.load(state + DENOMINATOR)
    elif normalizer is not None:
        divisor = divisor_of(normalizer)
    else:
        divisor = sum_in_order(shares, count, BLOCK)
    if denominator is not None:
        tl.store(denominator, divisor)
    store_mean(loss, sum_in_order(losses, count, BLOCK), divisor)
