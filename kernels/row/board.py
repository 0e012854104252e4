"""Reading the board: the buffer in which each program of `row_kernel` posts the record of its part of a row.

A part's gradient needs the statistics of all parts of its row. This is the only place where a program waits for others.
"""

import triton
import triton.language as tl

from ..maths.numerics import INF, LOWEST
from ..maths.statistics import merged_at
from ..records import NOT_POSTED, load_words, past_stale_lines, past_the_nearest_cache, record_at, unpacked
from ..speculation import FAILED


@triton.jit
def poll(records, exists, FEATURES: tl.constexpr):
    """Read a row's `records` once. Returns the parts' statistics and their highest `row_max`.

    That maximum is +inf if and only if a word has not been posted yet, so one reduction answers both questions.
    """
    words = load_words(records, exists, FEATURES.partial, FEATURES.polled, VOLATILE=True)
    parts = unpacked(words, exists, FEATURES.polled)
    maxima = tl.minimum(parts.row_max, -LOWEST)  # so that a logit of +inf does not pass for a missing word
    for i in tl.static_range(len(words)):
        maxima = tl.where(words[i] == NOT_POSTED, INF, maxima)
    return parts, tl.max(maxima)


@triton.jit
def await_row(board, state, patience, token, objective, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """Wait until all parts of the token's row are posted, and merge the statistics that the gradient needs.

    After `patience` polls, or once another program has given up, it sets `FAILED` in `state` and returns garbage.
    Backward then makes the gradient again. `patience` is None where the board is known to be full, and nothing is
    waited for.
    """
    # The loop has barriers in it, so all threads must agree on when it ends. Two threads that load the same volatile
    # word can see different values. So `part` has an entry for each thread, which makes exactly one thread load each
    # word and the flag, and the loop tests only values that were reduced over all threads.
    part = tl.arange(0, TILING.lanes)[:, None]
    records = record_at(board, token.index * TILING.parts + part, FEATURES.partial_words)
    exists = part < TILING.parts
    parts, row_max = poll(records, exists, FEATURES)
    if patience is not None and row_max == INF:
        tries = tl.zeros_like(patience)
        while (row_max == INF) & (tries < patience):
            failed = tl.load(
                state + FAILED + part, part == 0, 0.0, cache_modifier=past_stale_lines(True), volatile=True
            )
            tries = tl.where(tl.max(failed) != 0.0, patience, tries + 1)
            parts, row_max = poll(records, exists, FEATURES)
        tl.store(state + FAILED, 1.0, row_max == INF, cache_modifier=past_the_nearest_cache())
    return merged_at(parts, row_max, token.softmax_scale, objective, None, FEATURES.polled, FEATURES)
