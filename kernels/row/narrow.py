"""Narrow rows, many to a program. A lane is a whole row, so no program needs another's statistics."""

import triton
import triton.language as tl

from ..maths.divergence import are_close
from ..maths.gathering import absorb, close_sums
from ..maths.numerics import INTERPRETED
from ..maths.objective import coefficients, results_of
from ..maths.statistics import empty_statistics, overlaid, with_close_sums, with_label, with_rough_close_sums
from ..records import load_record, record_at, store_record
from ..speculation import consult
from ..tokens import load_token, load_upstream, store_results
from .blocks import Span, load_block, load_label, locate_row, with_exact_argmax, write_gradients


@triton.jit
def load_step(step, batch, layout, row, token, F: tl.constexpr, TILING: tl.constexpr):
    origin, spans, blocks = tl.cast(step * (TILING.runs * TILING.width), tl.int32), (), ()
    for run in tl.static_range(tl.constexpr(TILING.runs)):
        within = tl.arange(0, TILING.width)[None, :]
        column = origin + run * TILING.width + within
        if ((TILING.steps - 1) * TILING.runs + run + 1) * TILING.width <= TILING.classes:
            inside = tl.full(within.shape, 1, tl.int1)
        else:
            inside = column < TILING.classes
        span = Span(origin, within, tl.full([], run * TILING.width, tl.int32), inside, column)
        spans += (span,)
        blocks += (load_block(batch, layout, row, span, inside & token.counted, TILING.vector, "", F),)
    return spans, blocks


@triton.jit
def gather_close_sums(s, batch, objective, layout, row, token, F: tl.constexpr, TILING: tl.constexpr):
    """`s` with its close sums, for which the rows are read again if any of them needs it."""
    s, close = with_rough_close_sums(s, F), are_close(s, F)
    excess, close_kl = s.excess, s.close_kl
    if tl.max(close.to(tl.int32)) != 0:
        excess, close_kl = tl.zeros_like(excess), tl.zeros_like(close_kl)
        for step in range(TILING.steps):
            _, blocks = load_step(step, batch, layout, row, token, F, TILING)
            for i in tl.static_range(len(blocks)):
                terms = close_sums(s, blocks[i], objective, F)
                excess, close_kl = excess + terms[0], close_kl + terms[1]
        excess, close_kl = tl.where(close, excess, s.excess), tl.where(close, close_kl, s.close_kl)
    return with_close_sums(s, excess, close_kl)


@triton.jit
def narrow_rows(tile, verifying, writing, dreduced, batch, objective, known, records, results, upstream, gradients,
                layout, tokens, inner_tokens, F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    GRADIENT: tl.constexpr = gradients.logits is not None or gradients.probabilities is not None
    ENTROPY: tl.constexpr = upstream.dentropy is not None
    # Wide loads of the labels would put other rows in a thread than its logits do.
    index = tile.to(tokens.dtype) * TILING.lanes + tl.arange(0, TILING.lanes)
    index = tl.multiple_of(tl.max_contiguous(index, 1), 1)[:, None]
    token = load_token(index, tokens, TILING.classes, batch, objective)
    row = locate_row(index, inner_tokens)
    spans, blocks = load_step(0, batch, layout, row, token, F, TILING)
    s = empty_statistics(tl.full(index.shape, 0.0, tl.float32))
    whole = s if known is None else load_record(known, token, F)
    if known is None or F.mixing:
        s = absorb(s, blocks, whole, token, objective, True, F)
        for step in range(1, TILING.steps):
            s = absorb(s, load_step(step, batch, layout, row, token, F, TILING)[1], whole, token, objective, False, F)
        if F.mixing:
            s = overlaid(whole, s, F.gathered)
        else:
            if F.kl or F.mixture:
                s = gather_close_sums(s, batch, objective, layout, row, token, F, TILING)
            s = with_label(s, load_label(batch, layout, row, token, F), token, objective, F)
            s = with_exact_argmax(s, batch, layout, row, token, TILING.classes, 1, F)
        if records is not None:
            store_record(record_at(records, index, F.recorded_pairs), s, token.present, F.recorded)
        if results.loss is not None or results.log_probs is not None:
            values = results_of(s, token, objective, TILING.warps, F)
            store_results(results, values, token, verifying == 0, TILING.summed)  # by then they are the caller's
    else:
        s = whole
    if GRADIENT:
        if writing:
            k = coefficients(s, load_upstream(upstream, dreduced, token), token, objective, F)
            if F.labels:
                zero = tl.full([1, 1], 0, tl.int32)
                at = Span(tl.maximum(token.label, 0), zero, zero, token.label >= 0, token.label)
                own = load_block(batch, layout, row, at, at.inside, 1, "", F)
                tl.debug_barrier()  # in place, another thread of the row would overwrite that logit
            VECTOR: tl.constexpr = TILING.vector
            write_gradients(gradients, layout, row, spans, blocks, s, k, token, objective, VECTOR, False, ENTROPY, F)
            for later in range(1, TILING.steps):
                places, again = load_step(later, batch, layout, row, token, F, TILING)
                write_gradients(
                    gradients, layout, row, places, again, s, k, token, objective, VECTOR, False, ENTROPY, F
                )
            if F.labels:  # a second store of the label's entry costs less than a test of every other
                tl.debug_barrier()
                write_gradients(gradients, layout, row, (at,), (own,), s, k, token, objective, 1, True, ENTROPY, F)


@triton.jit(do_not_specialize=["actual", "verifying", "tokens", "inner_tokens"])
def narrow_kernel(actual, verifying, speculation, batch, objective, known, records, results, upstream, gradients,
                  layout, tokens, inner_tokens, F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Take statistics from `known` or gather them; write whichever of `records`, `results` and `gradients` is given."""
    working, writing, dreduced = consult(speculation, actual, verifying, upstream)
    tile = tl.program_id(0)
    # Only a verifying launch has fewer programs than tiles.
    while working if INTERPRETED else tl.condition(working, disable_licm=True):
        narrow_rows(
            tile, verifying, writing, dreduced, batch, objective, known, records, results, upstream, gradients, layout,
            tokens, inner_tokens, F, TILING,
        )  # fmt: skip
        tile += tl.num_programs(0)
        working = tile < tl.cdiv(tokens, TILING.lanes) if speculation.state is not None else ~working
