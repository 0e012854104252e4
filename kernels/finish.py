"""The small kernels that follow a pass over the logits: merging each row's partial records, and summing the losses."""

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
    """Each row's sum, added as a fixed tree of neighbours. The width must be a power of two.

    `tl.sum` adds in an order that follows the register layout. That changes with the other fields of a record, so
    asking for one more statistic would change the last bits of the loss.
    """
    if values.shape[1] == 1:
        total = values
    else:
        total = sum_in_pairs(tl.sum(tl.reshape(values, [values.shape[0], values.shape[1] // 2, 2]), 2))
    return total


@triton.jit
def finish_rows(parts, token_stride, part_count, part_stride, batch, objective, known, records, results, layout, tokens,
                inner_tokens, classes, FEATURES: tl.constexpr, TILING: tl.constexpr,
                ONE_MAX: tl.constexpr = False):  # fmt: skip
    """Merge the records in `parts` for this program's tokens, and store any `records` and `results`.

    A token has `part_count` records, at `token * token_stride + part * part_stride`. They are of two kinds:

    - With `batch.logits`, they are partial: as a pass over the logits left them. The label's logit and the exact argmax
      are read here, by way of `layout` and `inner_tokens`.
    - Without, each is a finished record of a slice of the vocabulary, and has those already.

    `known` is the first pass's records, which only a mixture's second pass reads. `ONE_MAX` says that all of a token's
    parts are measured from the same `row_max`. Returns the tokens, their statistics, and their losses, which are zero
    unless the parts span the vocabulary.
    """
    PARTIAL: tl.constexpr = batch.logits is not None
    STORED: tl.constexpr = FEATURES.partial if PARTIAL else FEATURES.recorded
    MERGED: tl.constexpr = FEATURES.partial if FEATURES.mixing else STORED
    index = tl.program_id(0).to(tokens.dtype) * TILING.tokens + tl.arange(0, TILING.tokens)[:, None]
    token, part = load_token(index, tokens, classes, batch, objective), tl.arange(0, TILING.parts)[None, :]
    at = index.to(tl.int64) * token_stride + part.to(tl.int64) * part_stride
    exists = token.counted & (part < part_count)
    record = record_at(parts, at, FEATURES.partial_words if PARTIAL else FEATURES.recorded_words)
    part_stats = unpacked(load_words(record, exists, STORED, MERGED), exists, MERGED)
    stats = merged(part_stats, token.softmax_scale, objective, 1, MERGED, FEATURES)
    if ONE_MAX:  # nothing was rescaled, so the sum can be taken in a fixed order
        stats = replaced(stats, "sumexp", sum_in_pairs(part_stats.sumexp))
    if FEATURES.mixing:
        stats = overlaid(load_record(known, token, FEATURES), stats, MERGED)
    elif PARTIAL:
        row = locate_row(index, inner_tokens)
        stats = with_label(stats, load_label(batch, layout, row, token, FEATURES), token, objective, FEATURES)
        stats = with_exact_argmax(stats, batch, layout, row, token, classes, TILING.vector, FEATURES)
    if records is not None:
        store_record(record_at(records, index, FEATURES.recorded_words), stats, token.present, FEATURES.recorded)
    losses = tl.zeros_like(stats.row_max)
    if TILING.spans_vocabulary:
        values = results_of(stats, token, objective, TILING.warps, FEATURES)
        store_results(results, values, token, mask=True)
        losses = values.loss
    return token, stats, losses


@triton.jit(do_not_specialize=["tokens", "part_count"])
def merge_kernel(parts, part_count, batch, objective, known, records, results, tokens, FEATURES: tl.constexpr,
                 TILING: tl.constexpr):  # fmt: skip
    """Merge `parts`, the `[part_count, tokens]` finished records of vocabulary shards or of a head's tiles.

    `batch.logits` must be None. `finish_rows` describes the other arguments.
    """
    finish_rows(
        parts, 1, part_count, tokens, batch, objective, known, records, results, None, tokens, None, 0, FEATURES, TILING
    )


@triton.jit
def sum_in_order(values, count, BLOCK: tl.constexpr):
    """The sum of `count` numbers in memory, by one program and in a fixed order, so that it is repeatable.

    It reads past L1, since other programs of the same launch may just have written them.
    """
    sums, start = tl.zeros([BLOCK], tl.float32), 0
    while start < count:
        index = start + tl.arange(0, BLOCK)
        sums += tl.load(values + index, index < count, 0.0, cache_modifier=".cg")
        start += BLOCK
    return tl.sum(sums)


@triton.jit
def store_mean(loss, total, divisor):
    """Store `total / divisor` at `loss`. An infinite divisor gives zero whatever the total is, and zero gives NaN."""
    # As in PyTorch, a mean over no weight is NaN even where smoothing has added something.
    tl.store(loss, tl.where(divisor == INF, 0.0, tl.div_rn(tl.where(divisor == 0.0, 0.0, total), divisor)))


@triton.jit(do_not_specialize=["tokens", "inner_tokens"])
def board_kernel(loss, state, board, batch, objective, known, records, results, layout, tokens, inner_tokens, classes,
                 FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Follows a speculating `row_kernel`: make each token's `records` and `results`, and the reduced `loss`.

    Each program merges the board's records for some tokens, and leaves the sum of their losses in `state`. Whichever
    finishes last adds up those sums, so no program waits.
    """
    _, _, losses = finish_rows(
        board, TILING.part_count, TILING.part_count, 1, batch, objective, known, records, results, layout, tokens,
        inner_tokens, classes, FEATURES, TILING,
    )  # fmt: skip
    tl.store(state + PARTIAL_SUMS + tl.program_id(0), tl.sum(losses))
    tl.debug_barrier()
    finished_before = tl.atomic_add((state + FINISHED).to(tl.pointer_type(tl.int32)), 1, sem="acq_rel")
    if as_mask(finished_before == tl.num_programs(0) - 1):
        store_mean(loss, sum_in_order(state + PARTIAL_SUMS, tl.num_programs(0), 1024), tl.load(state + DENOMINATOR))


@triton.jit(do_not_specialize=["count"])
def reduce_kernel(loss, denominator, losses, shares, normalizer, state, count, BLOCK: tl.constexpr):
    """In one program, store at `loss` the sum of `count` `losses` over a denominator.

    That is the one in a speculation's `state` if given, or else the `normalizer`, or else the sum of `shares`. It is
    stored too, if `denominator` is given.
    """
    if state is not None:
        divisor = tl.load(state + DENOMINATOR)
    elif normalizer is not None:
        divisor = divisor_of(normalizer)
    else:
        divisor = sum_in_order(shares, count, BLOCK)
    if denominator is not None:
        tl.store(denominator, divisor)
    store_mean(loss, sum_in_order(losses, count, BLOCK), divisor)
