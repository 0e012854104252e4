"""The board on which programs post the statistics of their parts, and the one place where a program waits."""

import triton
import triton.language as tl

from ..maths.numerics import INF, LOWEST
from ..maths.statistics import merged_at
from ..records import NOT_POSTED, load_words, past_stale_lines, past_the_nearest_cache, record_at, unpacked
from ..speculation import FAILED


@triton.jit
def poll(records, exists, F: tl.constexpr):
    """The parts' statistics and their highest row_max, which is infinite if and only if a word is missing."""
    words = load_words(records, exists, F.gathered, F.polled, True)
    parts = unpacked(words, exists, F.polled)
    assumed_max = tl.minimum(parts.row_max, -LOWEST)
    for i in tl.static_range(len(words)):
        assumed_max = tl.where(words[i] == NOT_POSTED, INF, assumed_max)
    return parts, tl.max(assumed_max)


@triton.jit
def await_row(board, state, patience, token, objective, F: tl.constexpr, TILING: tl.constexpr):
    """The polled statistics of a whole row. If they do not come in time, garbage, and the speculation has failed.

    `patience` is None where the board is known to be full.
    """
    # As wide as the block, so that one thread loads each word: copies of a volatile load can differ. For the same
    # reason the flag is read by one thread, and only reductions steer the loop, which has barriers in it.
    part = tl.arange(0, TILING.lanes)[:, None]
    records = record_at(board, token.index * TILING.parts + part, F.gathered_pairs)
    exists = part < TILING.parts
    parts, row_max = poll(records, exists, F)
    if patience is not None and row_max == INF:
        tries = tl.zeros_like(patience)
        while (row_max == INF) & (tries < patience):
            failed = tl.load(
                state + FAILED + part, part == 0, 0.0, cache_modifier=past_stale_lines(True), volatile=True
            )
            tries = tl.where(tl.max(failed) != 0.0, patience, tries + 1)
            parts, row_max = poll(records, exists, F)
        tl.store(state + FAILED, 1.0, row_max == INF, cache_modifier=past_the_nearest_cache())
    return merged_at(parts, row_max, token.softmax_scale, objective, None, F.polled, F)
