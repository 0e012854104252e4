"""The kernel for narrow rows. A program takes a group of whole rows, one in each lane, so none waits for another."""

import triton
import triton.language as tl

from ..maths.accumulation import accumulate, close_sums
from ..maths.divergence import are_close
from ..maths.numerics import INTERPRETED
from ..maths.objective import coefficients, results_of
from ..maths.statistics import empty_statistics, overlaid, with_close_sums, with_label, with_rough_close_sums
from ..records import load_record, record_at, store_record
from ..speculation import launch_role
from ..tokens import load_token, load_upstream, store_results
from .blocks import Span, load_block, load_label, locate_row, with_exact_argmax, write_gradients


@triton.jit
def load_step(step, batch, layout, row, token, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """The spans and the loaded blocks of one step along the rows. Rows that are not counted are not read."""
    origin, spans, blocks = tl.cast(step * (TILING.blocks * TILING.width), tl.int32), (), ()
    for i in tl.static_range(tl.constexpr(TILING.blocks)):
        within = tl.arange(0, TILING.width)[None, :]
        column = origin + i * TILING.width + within
        if ((TILING.steps - 1) * TILING.blocks + i + 1) * TILING.width <= TILING.classes:
            inside = tl.full(within.shape, 1, tl.int1)  # this block is within the row even in the last step
        else:
            inside = column < TILING.classes
        span = Span(origin, within, tl.full([], i * TILING.width, tl.int32), inside, column)
        spans += (span,)
        blocks += (load_block(batch, layout, row, span, inside & token.counted, TILING.vector, "", FEATURES),)
    return spans, blocks


@triton.jit
def reread_close_sums(stats, batch, objective, layout, row, token, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """`stats`, with its close sums. If any row's sides are close, the group is read again to compute them exactly."""
    stats, close = with_rough_close_sums(stats, FEATURES), are_close(stats, FEATURES)
    excess, close_kl = stats.excess, stats.close_kl
    if tl.max(close.to(tl.int32)) != 0:
        excess, close_kl = tl.zeros_like(excess), tl.zeros_like(close_kl)
        for step in range(TILING.steps):
            _, blocks = load_step(step, batch, layout, row, token, FEATURES, TILING)
            for i in tl.static_range(len(blocks)):
                more_excess, more_close_kl = close_sums(stats, blocks[i], objective, FEATURES)
                excess, close_kl = excess + more_excess, close_kl + more_close_kl
        excess, close_kl = tl.where(close, excess, stats.excess), tl.where(close, close_kl, stats.close_kl)
    return with_close_sums(stats, excess, close_kl)


@triton.jit
def narrow_rows(group, verifying, writing, dreduced, batch, objective, known, records, results, upstream, gradients,
                layout, tokens, inner_tokens, FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """All of `narrow_kernel`'s work on one group of rows: their statistics and results, and then their gradient.

    `writing` says whether to write the gradient, and `dreduced` is what a reduced loss passes to each token. The first
    step's blocks stay in registers for the gradient, and any later steps are read again.
    """
    GRADIENT: tl.constexpr = gradients.logits is not None or gradients.probabilities is not None
    ENTROPY: tl.constexpr = upstream.dentropy is not None
    # The hints hide that the indices are consecutive. The compiler would load the labels in vectors, and a thread
    # would then hold the labels of other rows than those of its logits.
    index = group.to(tokens.dtype) * TILING.lanes + tl.arange(0, TILING.lanes)
    index = tl.multiple_of(tl.max_contiguous(index, 1), 1)[:, None]
    token = load_token(index, tokens, TILING.classes, batch, objective)
    row = locate_row(index, inner_tokens)
    spans, blocks = load_step(0, batch, layout, row, token, FEATURES, TILING)
    stats = empty_statistics(tl.full(index.shape, 0.0, tl.float32))
    row_stats = stats if known is None else load_record(known, token, FEATURES)
    if known is None or FEATURES.mixing:
        stats = accumulate(stats, blocks, row_stats, token, objective, FEATURES, FIRST=True)
        for step in range(1, TILING.steps):
            _, next_blocks = load_step(step, batch, layout, row, token, FEATURES, TILING)
            stats = accumulate(stats, next_blocks, row_stats, token, objective, FEATURES, FIRST=False)
        if FEATURES.mixing:
            stats = overlaid(row_stats, stats, FEATURES.partial)
        else:
            if FEATURES.teacher:
                stats = reread_close_sums(stats, batch, objective, layout, row, token, FEATURES, TILING)
            stats = with_label(stats, load_label(batch, layout, row, token, FEATURES), token, objective, FEATURES)
            stats = with_exact_argmax(stats, batch, layout, row, token, TILING.classes, 1, FEATURES)
        if records is not None:
            store_record(record_at(records, index, FEATURES.recorded_words), stats, token.present, FEATURES.recorded)
        if results.loss is not None or results.log_probs is not None:
            values = results_of(stats, token, objective, TILING.warps, FEATURES)
            # Not when verifying: by backward, the caller owns the results and may have changed them.
            store_results(results, values, token, verifying == 0, TILING.summed)
    else:
        stats = row_stats
    if GRADIENT:
        if writing:
            coeffs = coefficients(stats, load_upstream(upstream, dreduced, token), token, objective, FEATURES)
            if FEATURES.labels:
                zero = tl.full([1, 1], 0, tl.int32)
                label_span = Span(tl.maximum(token.label, 0), zero, zero, token.label >= 0, token.label)
                label_block = load_block(batch, layout, row, label_span, label_span.inside, 1, "", FEATURES)
                tl.debug_barrier()  # if the gradient replaces the logits, another thread could overwrite that one
            VECTOR: tl.constexpr = TILING.vector
            write_gradients(
                gradients, layout, row, spans, blocks, stats, coeffs, token, objective, VECTOR, FEATURES, ENTROPY
            )
            for later in range(1, TILING.steps):
                later_spans, later_blocks = load_step(later, batch, layout, row, token, FEATURES, TILING)
                write_gradients(
                    gradients, layout, row, later_spans, later_blocks, stats, coeffs, token, objective, VECTOR,
                    FEATURES, ENTROPY,
                )  # fmt: skip
            # The label's entry was written like any other. Writing it again costs less than testing every column.
            if FEATURES.labels:
                tl.debug_barrier()
                write_gradients(
                    gradients, layout, row, (label_span,), (label_block,), stats, coeffs, token, objective, 1, FEATURES,
                    ENTROPY, LABEL=True,
                )  # fmt: skip


@triton.jit(do_not_specialize=["true_upstream", "verifying", "tokens", "inner_tokens"])
def narrow_kernel(true_upstream, verifying, speculation, batch, objective, known, records, results, upstream, gradients,
                  layout, tokens, inner_tokens, FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """One pass over narrow rows, which writes whichever of `records`, `results` and `gradients` are given.

    The rows' statistics are computed, unless `known` has them. A mixture's second pass adds to the `known` ones. With a
    `speculation`, forward writes the gradient for a guess, and backward launches the kernel again, `verifying` it
    against `true_upstream`: see `launch_role`.
    """
    working, writing, dreduced = launch_role(speculation, true_upstream, verifying, upstream)
    group = tl.program_id(0)
    # Only a verifying launch has fewer programs than groups, and so goes round more than once.
    while working if INTERPRETED else tl.condition(working, disable_licm=True):
        narrow_rows(
            group, verifying, writing, dreduced, batch, objective, known, records, results, upstream, gradients, layout,
            tokens, inner_tokens, FEATURES, TILING,
        )  # fmt: skip
        group += tl.num_programs(0)
        working = group < tl.cdiv(tokens, TILING.lanes) if speculation.state is not None else ~working
