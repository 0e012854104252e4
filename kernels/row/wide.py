"""The row kernel: a program takes the statistics of one part of a row, and writes the gradient of an earlier part.

That part is `lag` programs behind: far enough for its row's statistics to be posted, and near enough for L2 to
hold it still. Given only one of the two jobs, the kernel does that alone.
"""

import triton
import triton.language as tl

from ..maths.divergence import are_close, needs_care
from ..maths.gathering import absorb, close_sums
from ..maths.numerics import INTERPRETED, as_mask
from ..maths.objective import coefficients, results_of
from ..maths.statistics import (
    empty_statistics,
    merged,
    overlaid,
    usual,
    with_close_sums,
    with_label,
    with_rough_close_sums,
)
from ..records import load_record, record_at, store_record
from ..speculation import guessed, verified
from ..tokens import load_token, load_upstream, store_results
from .blocks import Span, load_label, locate_row, store_block, with_exact_argmax, write_gradients
from .board import await_row
from .spans import body_spans, edge_span, lead_of, load_spans


@triton.jit
def quotient(tile, PARTS: tl.constexpr):
    """Unsigned, which is cheaper."""
    return (tile.to(tl.uint32) // PARTS).to(tl.int32)


@triton.jit
def gather_close_sums(part, s, token, row, batch, objective, layout, classes, F: tl.constexpr, TILING: tl.constexpr):
    """Reads the part again, a vector a lane at a time, so that this rare work adds nothing to the registers."""
    RUNS: tl.constexpr = TILING.steps * TILING.runs
    lead = lead_of(layout, row, TILING)
    excess = tl.full([tl.constexpr(TILING.lanes), 1], 0.0, tl.float32)
    close_kl = excess
    if part == 0:
        edge = load_spans(batch, layout, row, (edge_span(lead, token, classes, F, TILING),), 1, "", F)
        excess, close_kl = close_sums(s, edge[0], objective, F)
    for run in range(RUNS):
        spans = body_spans(part * RUNS + run, lead, token, classes, 1, F, TILING)
        terms = close_sums(s, load_spans(batch, layout, row, spans, TILING.vector, "", F)[0], objective, F)
        excess, close_kl = excess + terms[0], close_kl + terms[1]
    return tl.sum(excess), tl.sum(close_kl)


@triton.jit
def gather_lanes(part, token, row, batch, objective, whole, layout, classes, RUNS: tl.constexpr, EVICT: tl.constexpr,
                 F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Each lane's statistics of a part, which it reads `RUNS` vectors at a time."""
    STEPS: tl.constexpr = TILING.steps * TILING.runs // RUNS
    lead = lead_of(layout, row, TILING)
    lanes = empty_statistics(tl.full([tl.constexpr(TILING.lanes), 1], 0.0, tl.float32))
    for step in range(STEPS):
        spans = body_spans(part * STEPS + step, lead, token, classes, RUNS, F, TILING)
        blocks = load_spans(batch, layout, row, spans, TILING.vector, EVICT, F)
        if F.labels or TILING.ragged:
            if part + step == 0:  # while the body is on its way
                edge = load_spans(batch, layout, row, (edge_span(lead, token, classes, F, TILING),), 1, "", F)
                lanes = absorb(lanes, edge, whole, token, objective, True, F)
        lanes = absorb(lanes, blocks, whole, token, objective, False, F)
    return lanes


@triton.jit
def gather_part(part, token, row, batch, objective, whole, layout, classes, EVICT: tl.constexpr, F: tl.constexpr,
                TILING: tl.constexpr):  # fmt: skip
    if F.mixing and needs_care(whole, objective, F):  # a vector at a time, as in `gather_close_sums`
        lanes = gather_lanes(part, token, row, batch, objective, whole, layout, classes, 1, EVICT, F, TILING)
    else:
        lanes = gather_lanes(part, token, row, batch, objective, whole, layout, classes, TILING.runs, EVICT, F, TILING)
    s = merged(lanes, token.softmax_scale, objective, None, usual(F.gathered), F)
    if (F.kl or F.mixture) and not F.mixing:
        s = with_rough_close_sums(s, F)
        excess, close_kl = s.excess, s.close_kl
        if are_close(s, F):
            excess, close_kl = gather_close_sums(part, s, token, row, batch, objective, layout, classes, F, TILING)
        s = with_close_sums(s, excess, close_kl)
    return s


@triton.jit
def statistics_job(tile, token, batch, objective, known, board, records, results, layout, inner_tokens, classes,
                   F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """With a board, post a part's. Without one the part is the whole row, and is finished here."""
    row, s = locate_row(token.index, inner_tokens), empty_statistics(tl.full([], 0.0, tl.float32))
    whole = s if known is None else load_record(known, token, F)
    if board is None:
        label = load_label(batch, layout, row, token, F)
    if token.counted:
        EVICT: tl.constexpr = "evict_first" if board is None else ""
        s = gather_part(
            tile - token.index * TILING.parts, token, row, batch, objective, whole, layout, classes, EVICT, F, TILING
        )
    if board is not None:
        store_record(record_at(board, tile, F.gathered_pairs), s, token.counted, F.gathered)
    else:
        if F.mixing:
            s = overlaid(whole, s, F.gathered)
        else:
            s = with_label(s, label, token, objective, F)
            s = with_exact_argmax(s, batch, layout, row, token, classes, TILING.vector, F)
        if records is not None:
            store_record(record_at(records, token.index, F.recorded_pairs), s, token.present, F.recorded)
        if results.loss is not None or results.log_probs is not None:
            values = results_of(s, token, objective, TILING.warps, F)
            store_results(results, values, token, True, False)


@triton.jit
def write_with_care(first_run, row, s, k, token, batch, objective, gradients, layout, classes, F: tl.constexpr,
                          TILING: tl.constexpr):  # fmt: skip
    """The gradient of a divergence that `needs_care`: a vector a lane at a time, as in `gather_close_sums`."""
    lead = lead_of(layout, row, TILING)
    for run in range(TILING.runs):
        spans = body_spans(first_run + run, lead, token, classes, 1, F, TILING)
        blocks = load_spans(batch, layout, row, spans, TILING.vector, "evict_first", F)
        write_gradients(gradients, layout, row, spans, blocks, s, k, token, objective, TILING.vector, False, False, F)


@triton.jit
def write_zeros(spans, has_edge, row, token, gradients, layout, classes, F: tl.constexpr, TILING: tl.constexpr):
    """The gradient of an ignored row, which is never read."""
    zero = tl.full([], 0.0, tl.float32)
    for run in tl.static_range(len(spans)):
        span = Span(*spans[run])
        store_block(gradients, layout, row, span, span.inside, zero, zero, TILING.vector)
    edge = edge_span(lead_of(layout, row, TILING), token, classes, F, TILING)
    store_block(gradients, layout, row, edge, edge.inside & as_mask(has_edge), zero, zero, 1)


@triton.jit
def gradient_job(tile, token, batch, objective, known, board, state, upstream, dreduced, gradients, layout,
                 inner_tokens, classes, patience, F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    ENTROPY: tl.constexpr = upstream.dentropy is not None
    VECTOR: tl.constexpr = TILING.vector
    # The runs that are asked for before the wait. Those of two operands would not all fit beside its own registers.
    EARLY: tl.constexpr = (TILING.runs + 1) // 2 if board is not None and (F.soft or F.kl or F.mixture) else TILING.runs
    part, row = tile - token.index * TILING.parts, locate_row(token.index, inner_tokens)
    lead = lead_of(layout, row, TILING)
    has_edge = part == 0 if F.labels or TILING.ragged else False
    for step in range(TILING.steps):
        spans = body_spans(part * TILING.steps + step, lead, token, classes, TILING.runs, F, TILING)
        if token.counted:
            # What is not read is not written either, and zeros take fewer instructions to pad with.
            blocks = load_spans(batch, layout, row, spans[:EARLY], VECTOR, "evict_first", F, 0.0)
            if known is not None:
                s = load_record(known, token, F)
            if board is not None:
                label = load_label(batch, layout, row, token, F)
                polled = await_row(board, state, patience, token, objective, F, TILING)
                if F.mixing:
                    s = overlaid(s, polled, F.polled)
                else:
                    s = with_label(polled, label, token, objective, F)
            k = coefficients(s, load_upstream(upstream, dreduced, token), token, objective, F)
            if (F.kl or F.mixture) and needs_care(s, objective, F):
                first = (part * TILING.steps + step) * TILING.runs
                write_with_care(first, row, s, k, token, batch, objective, gradients, layout, classes, F, TILING)
            else:
                late = load_spans(batch, layout, row, spans[EARLY:], VECTOR, "evict_first", F, 0.0)
                write_gradients(
                    gradients, layout, row, spans, blocks + late, s, k, token, objective, VECTOR, False, ENTROPY, F
                )
            if has_edge & (step == 0):
                edge = (edge_span(lead, token, classes, F, TILING),)
                ends = load_spans(batch, layout, row, edge, 1, "", F)
                write_gradients(gradients, layout, row, edge, ends, s, k, token, objective, 1, True, ENTROPY, F)
        else:
            write_zeros(spans, has_edge, row, token, gradients, layout, classes, F, TILING)


@triton.jit(do_not_specialize=["lag", "patience", "tokens", "inner_tokens"])
def row_kernel(lag, patience, records, results, upstream, speculation, board, batch, objective, known, gradients,
               layout, tokens, inner_tokens, classes, F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """With a board, both jobs. Without one, the gradient from `known` statistics if it is wanted, else statistics."""
    program = tl.program_id(0)
    ahead = load_token(quotient(program, TILING.parts), tokens, classes, batch, objective)
    if gradients.logits is None and gradients.probabilities is None:
        statistics_job(
            program, ahead, batch, objective, known, board, records, results, layout, inner_tokens, classes, F, TILING
        )
    else:
        # Both labels and the guess are asked for before anything waits for one of them.
        behind = program - lag
        token = load_token(quotient(tl.maximum(behind, 0), TILING.parts), tokens, classes, batch, objective)
        writing, dreduced = guessed(speculation, upstream)
        if board is not None:
            if ahead.counted:
                statistics_job(
                    program, ahead, batch, objective, known, board, records, results, layout, inner_tokens, classes, F,
                    TILING,
                )  # fmt: skip
        if writing & (behind >= 0):
            gradient_job(
                behind, token, batch, objective, known, board, speculation.state, upstream, dreduced, gradients, layout,
                inner_tokens, classes, patience, F, TILING,
            )  # fmt: skip


@triton.jit(do_not_specialize=["actual", "tokens", "inner_tokens"])
def verify_kernel(actual, upstream, speculation, board, batch, objective, known, gradients, layout, tokens,
                  inner_tokens, classes, F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Unless forward's gradient is right for the `actual` upstream gradient, make it again from the full board.

    It nearly always has no work, so it has few programs, which loop. In `row_kernel` that loop would cost a third of
    the registers. Neither is compiled to fuse multiplications with additions, so the two give the same bits.
    """
    working, dreduced = verified(speculation, actual)
    tile = tl.program_id(0)
    while working if INTERPRETED else tl.condition(working, disable_licm=True):
        token = load_token(quotient(tile, TILING.parts), tokens, classes, batch, objective)
        gradient_job(
            tile, token, batch, objective, known, board, speculation.state, upstream, dreduced, gradients, layout,
            inner_tokens, classes, None, F, TILING,
        )  # fmt: skip
        tile += tl.num_programs(0)
        working = tile < tokens * TILING.parts
