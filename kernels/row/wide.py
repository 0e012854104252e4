"""The kernels for wide rows. A program takes the statistics of one part of a row, then the gradient of an earlier part.

That part is `lag` programs behind: far enough for its row's statistics to be on the board, and near enough for its
logits to be in L2 still. So the logits come from device memory only once. A launch may also do either job alone.

`part` counts the parts of one row, and `flat_part` those of all rows, which makes it an index into the board.
"""

import triton
import triton.language as tl

from ..maths.accumulation import accumulate, close_sums
from ..maths.divergence import are_close, needs_care
from ..maths.numerics import INTERPRETED, as_mask
from ..maths.objective import coefficients, results_of
from ..maths.statistics import (
    empty_statistics,
    merged,
    overlaid,
    with_close_sums,
    with_label,
    with_rough_close_sums,
    without_close_sums,
)
from ..records import load_record, record_at, store_record
from ..speculation import check_guess, read_guess
from ..tokens import load_token, load_upstream, store_results
from .blocks import Span, load_label, locate_row, store_block, with_exact_argmax, write_gradients
from .board import await_row
from .spans import body_spans, edge_span, lead_of, load_edge, load_spans


@triton.jit
def token_of(flat_part, PARTS: tl.constexpr):
    """The token whose row has this part. The division is unsigned, which is cheaper."""
    return (flat_part.to(tl.uint32) // PARTS).to(tl.int32)


@triton.jit
def reread_close_sums(part, stats, token, row, batch, objective, layout, classes, FEATURES: tl.constexpr,
                      TILING: tl.constexpr):  # fmt: skip
    """A part's `excess` and `close_kl`, measured from the maxima in `stats`, by reading the part again.

    Few rows need them. So it loads one block at a time, which keeps this path from raising the kernel's count of
    registers.
    """
    BLOCKS: tl.constexpr = TILING.steps * TILING.blocks
    lead = lead_of(layout, row, TILING)
    excess = tl.full([tl.constexpr(TILING.lanes), 1], 0.0, tl.float32)
    close_kl = excess
    if part == 0:
        edge = load_edge(batch, layout, row, lead, token, classes, FEATURES, TILING)
        excess, close_kl = close_sums(stats, edge[0], objective, FEATURES)
    for i in range(BLOCKS):
        spans = body_spans(part * BLOCKS + i, lead, token, classes, 1, FEATURES, TILING)
        blocks = load_spans(batch, layout, row, spans, TILING.vector, "", FEATURES)
        more_excess, more_close_kl = close_sums(stats, blocks[0], objective, FEATURES)
        excess, close_kl = excess + more_excess, close_kl + more_close_kl
    return tl.sum(excess), tl.sum(close_kl)


@triton.jit
def lane_statistics(part, token, row, batch, objective, row_stats, layout, classes, BLOCKS: tl.constexpr,
                    EVICT: tl.constexpr, FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Each lane's statistics of one part of a row, which is read `BLOCKS` blocks at a time.

    The row's first part takes the edge too. `row_stats` is read only in a mixture's second pass.
    """
    STEPS: tl.constexpr = TILING.steps * TILING.blocks // BLOCKS
    lead = lead_of(layout, row, TILING)
    lanes = empty_statistics(tl.full([tl.constexpr(TILING.lanes), 1], 0.0, tl.float32))
    for step in range(STEPS):
        spans = body_spans(part * STEPS + step, lead, token, classes, BLOCKS, FEATURES, TILING)
        blocks = load_spans(batch, layout, row, spans, TILING.vector, EVICT, FEATURES)
        if FEATURES.labels or TILING.ragged:
            if part + step == 0:  # after the body's loads are issued, so that the two overlap
                edge = load_edge(batch, layout, row, lead, token, classes, FEATURES, TILING)
                lanes = accumulate(lanes, edge, row_stats, token, objective, FEATURES, FIRST=True)
        lanes = accumulate(lanes, blocks, row_stats, token, objective, FEATURES, FIRST=False)
    return lanes


@triton.jit
def part_statistics(part, token, row, batch, objective, row_stats, layout, classes, EVICT: tl.constexpr,
                    FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Read one part of a row, and return its statistics as scalars. The label's own terms are not yet in them.

    `row_stats` is read only in a mixture's second pass, where it holds what the first pass found for the whole row.
    """
    if FEATURES.mixing and needs_care(row_stats, objective, FEATURES):  # a block at a time, to save registers
        lanes = lane_statistics(
            part, token, row, batch, objective, row_stats, layout, classes, 1, EVICT, FEATURES, TILING
        )
    else:
        lanes = lane_statistics(
            part, token, row, batch, objective, row_stats, layout, classes, TILING.blocks, EVICT, FEATURES, TILING
        )
    stats = merged(lanes, token.softmax_scale, objective, None, without_close_sums(FEATURES.partial), FEATURES)
    if FEATURES.teacher and not FEATURES.mixing:
        stats = with_rough_close_sums(stats, FEATURES)
        excess, close_kl = stats.excess, stats.close_kl
        if are_close(stats, FEATURES):
            excess, close_kl = reread_close_sums(
                part, stats, token, row, batch, objective, layout, classes, FEATURES, TILING
            )
        stats = with_close_sums(stats, excess, close_kl)
    return stats


@triton.jit
def statistics_job(flat_part, token, batch, objective, known, board, records, results, layout, inner_tokens, classes,
                   FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Compute the statistics of one part. With a `board`, post them there for other programs.

    Without one, the part is a whole row, and its `records` and `results` are stored here, if they are given.
    """
    row, stats = locate_row(token.index, inner_tokens), empty_statistics(tl.full([], 0.0, tl.float32))
    row_stats = stats if known is None else load_record(known, token, FEATURES)
    if board is None:
        label = load_label(batch, layout, row, token, FEATURES)
    if token.counted:
        EVICT: tl.constexpr = "evict_first" if board is None else ""  # with a board, the gradient reads them from L2
        part = flat_part - token.index * TILING.parts
        stats = part_statistics(part, token, row, batch, objective, row_stats, layout, classes, EVICT, FEATURES, TILING)
    if board is not None:
        store_record(record_at(board, flat_part, FEATURES.partial_words), stats, token.counted, FEATURES.partial)
    else:
        if FEATURES.mixing:
            stats = overlaid(row_stats, stats, FEATURES.partial)
        else:
            stats = with_label(stats, label, token, objective, FEATURES)
            stats = with_exact_argmax(stats, batch, layout, row, token, classes, TILING.vector, FEATURES)
        if records is not None:
            record = record_at(records, token.index, FEATURES.recorded_words)
            store_record(record, stats, token.present, FEATURES.recorded)
        if results.loss is not None or results.log_probs is not None:
            values = results_of(stats, token, objective, TILING.warps, FEATURES)
            store_results(results, values, token, mask=True)


@triton.jit
def write_with_care(first_block, row, stats, coeffs, token, batch, objective, gradients, layout, classes,
                    FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Write one step's gradient, from the row's block `first_block` on, for a divergence that `needs_care`.

    Those formulas take many registers, so it loads one block at a time.
    """
    lead = lead_of(layout, row, TILING)
    for i in range(TILING.blocks):
        spans = body_spans(first_block + i, lead, token, classes, 1, FEATURES, TILING)
        blocks = load_spans(batch, layout, row, spans, TILING.vector, "evict_first", FEATURES)
        write_gradients(
            gradients, layout, row, spans, blocks, stats, coeffs, token, objective, TILING.vector, FEATURES,
            ENTROPY=False,
        )  # fmt: skip


@triton.jit
def write_zeros(spans, has_edge, row, token, gradients, layout, classes, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """Write the gradient of an ignored row, without reading it: zeros at `spans`, and at the edge if `has_edge`."""
    zero = tl.full([], 0.0, tl.float32)
    for i in tl.static_range(len(spans)):
        span = Span(*spans[i])
        store_block(gradients, layout, row, span, span.inside, zero, zero, TILING.vector)
    edge = edge_span(lead_of(layout, row, TILING), token, classes, FEATURES, TILING)
    store_block(gradients, layout, row, edge, edge.inside & as_mask(has_edge), zero, zero, 1)


@triton.jit
def gradient_job(flat_part, token, batch, objective, known, board, state, upstream, dreduced, gradients, layout,
                 inner_tokens, classes, patience, FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Write the gradient of one part of a row.

    The row's statistics come from the `board`, for which it waits as `await_row` says, or else from the `known`
    records. A mixture's second pass takes some from each. `dreduced` is the gradient that a reduced loss passes to each
    token.
    """
    ENTROPY: tl.constexpr = upstream.dentropy is not None
    VECTOR: tl.constexpr = TILING.vector
    # How many blocks are loaded before the wait, so that they arrive during it. With two operands only half are,
    # because the wait needs registers too.
    ONLY_HALF: tl.constexpr = board is not None and (FEATURES.soft or FEATURES.teacher)
    EARLY: tl.constexpr = (TILING.blocks + 1) // 2 if ONLY_HALF else TILING.blocks
    part, row = flat_part - token.index * TILING.parts, locate_row(token.index, inner_tokens)
    lead = lead_of(layout, row, TILING)
    has_edge = part == 0 if FEATURES.labels or TILING.ragged else False
    for step in range(TILING.steps):
        spans = body_spans(part * TILING.steps + step, lead, token, classes, TILING.blocks, FEATURES, TILING)
        if token.counted:
            # The padding's gradient is never stored, so it can be zeros, which take fewer instructions than -inf.
            blocks = load_spans(batch, layout, row, spans[:EARLY], VECTOR, "evict_first", FEATURES, PADDING=0.0)
            if known is not None:
                stats = load_record(known, token, FEATURES)
            if board is not None:
                label = load_label(batch, layout, row, token, FEATURES)
                polled = await_row(board, state, patience, token, objective, FEATURES, TILING)
                if FEATURES.mixing:
                    stats = overlaid(stats, polled, FEATURES.polled)
                else:
                    stats = with_label(polled, label, token, objective, FEATURES)
            coeffs = coefficients(stats, load_upstream(upstream, dreduced, token), token, objective, FEATURES)
            if FEATURES.teacher and needs_care(stats, objective, FEATURES):
                first_block = (part * TILING.steps + step) * TILING.blocks
                write_with_care(
                    first_block, row, stats, coeffs, token, batch, objective, gradients, layout, classes, FEATURES,
                    TILING,
                )  # fmt: skip
            else:
                late_blocks = load_spans(
                    batch, layout, row, spans[EARLY:], VECTOR, "evict_first", FEATURES, PADDING=0.0
                )
                write_gradients(
                    gradients, layout, row, spans, blocks + late_blocks, stats, coeffs, token, objective, VECTOR,
                    FEATURES, ENTROPY,
                )  # fmt: skip
            if has_edge & (step == 0):
                edge = (edge_span(lead, token, classes, FEATURES, TILING),)
                edge_blocks = load_spans(batch, layout, row, edge, 1, "", FEATURES)
                write_gradients(
                    gradients, layout, row, edge, edge_blocks, stats, coeffs, token, objective, 1, FEATURES, ENTROPY,
                    LABEL=True,
                )  # fmt: skip
        else:
            write_zeros(spans, has_edge, row, token, gradients, layout, classes, FEATURES, TILING)


@triton.jit(do_not_specialize=["lag", "patience", "tokens", "inner_tokens"])
def row_kernel(lag, patience, records, results, upstream, speculation, board, batch, objective, known, gradients,
               layout, tokens, inner_tokens, classes, FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """One pass over wide rows, with a program for each part. What it does depends on which arguments are given:

    - No `gradients`: statistics alone. A part is a whole row, and its `records` and `results` are stored.
    - `gradients` and no `board`: the gradient for `upstream`, from the `known` records. `lag` must be 0.
    - `gradients` and a `board`: both, for the upstream gradient that `speculation` guesses. The launch needs `lag` more
      programs than there are parts, and `board_kernel` then makes the results. `patience` limits each wait.
    """
    program = tl.program_id(0)
    statistics_token = load_token(token_of(program, TILING.parts), tokens, classes, batch, objective)
    if gradients.logits is None and gradients.probabilities is None:
        statistics_job(
            program, statistics_token, batch, objective, known, board, records, results, layout, inner_tokens, classes,
            FEATURES, TILING,
        )  # fmt: skip
    else:
        # The loads of both tokens' labels and of the guess are issued before any is used, so that they overlap.
        gradient_part = program - lag
        gradient_index = token_of(tl.maximum(gradient_part, 0), TILING.parts)
        gradient_token = load_token(gradient_index, tokens, classes, batch, objective)
        writing, dreduced = read_guess(speculation, upstream)
        if board is not None:
            if statistics_token.counted:
                statistics_job(
                    program, statistics_token, batch, objective, known, board, records, results, layout, inner_tokens,
                    classes, FEATURES, TILING,
                )  # fmt: skip
        if writing & (gradient_part >= 0):
            gradient_job(
                gradient_part, gradient_token, batch, objective, known, board, speculation.state, upstream, dreduced,
                gradients, layout, inner_tokens, classes, patience, FEATURES, TILING,
            )  # fmt: skip


@triton.jit(do_not_specialize=["true_upstream", "tokens", "inner_tokens"])
def verify_kernel(true_upstream, upstream, speculation, board, batch, objective, known, gradients, layout, tokens,
                  inner_tokens, classes, FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Backward's check of a speculative gradient: unless it is right for `true_upstream`, make it again.

    The statistics come from the board that forward filled. There is nearly always nothing to do, so the launch has few
    programs, which loop over the parts. In `row_kernel`, that loop would cost a third of the registers. Neither kernel
    is compiled to fuse multiplications with additions, so the two give the same bits.
    """
    working, dreduced = check_guess(speculation, true_upstream)
    flat_part = tl.program_id(0)
    while working if INTERPRETED else tl.condition(working, disable_licm=True):
        token = load_token(token_of(flat_part, TILING.parts), tokens, classes, batch, objective)
        gradient_job(
            flat_part, token, batch, objective, known, board, speculation.state, upstream, dreduced, gradients, layout,
            inner_tokens, classes, None, FEATURES, TILING,
        )  # fmt: skip
        flat_part += tl.num_programs(0)
        working = flat_part < tokens * TILING.parts
