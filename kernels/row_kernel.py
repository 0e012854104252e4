"""The row kernel: statistics, results and gradient, in one read and one write of each row.

The last blocks of a row stay in registers between the two. Those that do not fit are streamed before
them, and read again afterwards in the opposite order, while L2 still has them.
"""

import triton
import triton.language as tl

from .blocks import edge_span, load_at_label, load_block, load_runs, locate_row
from .gradient import measured_from, write_blocks
from .guess import consult
from .objective import coefficients, write_results
from .statistics import absorb, across_lanes, empty_statistics, load_record, store_record, with_label


@triton.jit
def sweep_row(row, batch, objective, known, records, results, upstream, gradients, checking, writing,
              EXTRAS: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    SOFT: tl.constexpr = batch.probabilities is not None
    STEP: tl.constexpr = TILING.step
    GRADIENT: tl.constexpr = gradients.logits is not None or gradients.probabilities is not None
    FIRST_READ: tl.constexpr = "evict_last" if GRADIENT else "evict_first"
    WHOLE: tl.constexpr = STEP + TILING.whole

    if known is None:
        lanes = empty_statistics(row.classes, TILING)
        if not SOFT:
            # Before the reductions, which order it ahead of any store when the gradient replaces the logits.
            at_label = load_at_label(batch.logits, row)
            weight = 1.0 if batch.class_weights is None else load_at_label(batch.class_weights, row)
        for first in range(0, TILING.streamed, STEP):
            blocks = load_runs(batch, objective, row, first, STEP, WHOLE, FIRST_READ, TILING)
            lanes = absorb(lanes, blocks, objective, SOFT, EXTRAS)

    held = load_runs(batch, objective, row, TILING.streamed, TILING.held, TILING.whole, "evict_first", TILING)
    if TILING.wide:
        edge = load_block(batch, objective, row, edge_span(row, not SOFT, TILING), "")

    if known is None:
        if TILING.wide:
            ends = load_block(batch, objective, row, edge_span(row, False, TILING), "")
            lanes = absorb(lanes, held + (ends,), objective, SOFT, EXTRAS)
            s = across_lanes(lanes, objective, SOFT, batch.class_weights is not None, EXTRAS)
        else:
            lanes = absorb(lanes, held, objective, SOFT, EXTRAS)
            s = lanes
        if not SOFT:
            s = with_label(s, at_label, weight, row.label >= 0, objective)
        if records is not None:
            store_record(records, row.token, s, row.present)
        if batch.first_class is None:
            # By the time of a check, the results are the caller's.
            write_results(results, s, row.token, row.present & (checking == 0), row.counted, objective, SOFT)
    else:
        s = load_record(known, row.token, row.present)

    if GRADIENT:
        if writing:
            ENTROPY: tl.constexpr = upstream.entropy is not None
            k = coefficients(s, upstream, row.token, row.counted, objective, SOFT)
            if TILING.wide:
                write_blocks(gradients, row, (edge,), k, objective, SOFT, ENTROPY, TILING)
            k_held = k
            if known is None and objective.squash is None and not ENTROPY and gradients.probabilities is None:
                # From the lane's peak, the gradient's exponentials are the very ones that absorb took. The
                # compiler holds those instead of the logits, and the gradient is one multiply.
                k_held = measured_from(k, lanes.peak, objective)
            write_blocks(gradients, row, held, k_held, objective, SOFT, ENTROPY, TILING)
            for back in range(STEP, TILING.streamed + STEP, STEP):
                blocks = load_runs(batch, objective, row, TILING.streamed - back, STEP, WHOLE, "evict_first", TILING)
                write_blocks(gradients, row, blocks, k, objective, SOFT, ENTROPY, TILING)


@triton.jit(do_not_specialize=["tokens", "inner_tokens", "checking"])
def row_kernel(upstream, checking, batch, objective, known, records, results, gradients, guess,
               tokens, inner_tokens, classes, EXTRAS: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Take statistics from `known` or gather them; write whichever of `records`, `results` and `gradients` is given."""
    tiles, writing = consult(guess, upstream, checking, tokens if TILING.wide else tl.cdiv(tokens, TILING.lanes))
    tile = tl.program_id(0)
    while tile < tiles:
        row = locate_row(tile, batch, objective, tokens, inner_tokens, classes, TILING)
        sweep_row(
            row, batch, objective, known, records, results, upstream, gradients, checking, writing, EXTRAS, TILING
        )
        tile += tl.num_programs(0)
