"""Statistics in memory. A record is 64-bit words, one for each pair of fields that is in use.

A word is written whole, so another program can poll it without a fence: all ones, two NaNs that no arithmetic
gives, means that it is not there yet.
"""

import triton
import triton.language as tl
from triton.language import target_info

from .arguments import Statistics
from .maths.numerics import INF, INTERPRETED, unsigned
from .maths.statistics import FIELDS, empty_statistics, has, replaced

NOT_POSTED = tl.constexpr(-1)


@triton.constexpr_function
def slot(fields, first):
    return sum(fields >> earlier & 3 != 0 for earlier in range(0, first, 2))


@triton.constexpr_function
def past_the_nearest_cache():
    """On AMD, each die has an L2 of its own."""
    return ".wt" if not INTERPRETED.value and target_info.is_hip() else ".cg"


@triton.constexpr_function
def past_stale_lines(volatile):
    """AMD's back end drops `volatile`, so a poll would read the same cached line until it gave up."""
    return ".cv" if volatile and not INTERPRETED.value and target_info.is_hip() else ""


@triton.jit
def record_at(records, index, PAIRS: tl.constexpr):
    return records.to(tl.pointer_type(tl.int64)) + unsigned(index) * PAIRS


@triton.jit
def store_record(record, s, mask, STORED: tl.constexpr):
    for first in tl.static_range(0, FIELDS, 2):
        if has(STORED, first) or has(STORED, first + 1):
            low, high = s[first].to(tl.uint32, bitcast=True), s[first + 1].to(tl.uint32, bitcast=True)
            word = (high.to(tl.uint64) << 32 | low.to(tl.uint64)).to(tl.int64, bitcast=True)
            tl.store(record + slot(STORED, first), word, mask, cache_modifier=past_the_nearest_cache())


@triton.jit
def store_record_in_halves(record, s, mask, STORED: tl.constexpr):
    """For one that nothing polls. On the way out of a matmul's layout, it takes half the shared memory."""
    for i in tl.static_range(FIELDS):
        if has(STORED, i):
            half = record.to(tl.pointer_type(tl.int32)) + 2 * slot(STORED, i - i % 2) + i % 2
            tl.store(half, s[i].to(tl.int32, bitcast=True), mask)


@triton.jit
def load_words(record, mask, STORED: tl.constexpr, WANTED: tl.constexpr, VOLATILE: tl.constexpr):
    words = ()
    for first in tl.static_range(0, FIELDS, 2):
        if has(WANTED, first) or has(WANTED, first + 1):
            word = record + slot(STORED, first)
            words += (tl.load(word, mask, 0, cache_modifier=past_stale_lines(VOLATILE), volatile=VOLATILE),)
    return words


@triton.jit
def unpacked(words, mask, WANTED: tl.constexpr):
    """Where masked, and in the fields that are not `WANTED`, the statistics of no classes."""
    empty, fields = empty_statistics(tl.full(words[0].shape, 0.0, tl.float32)), ()
    for i in tl.static_range(FIELDS):
        if has(WANTED, i):
            half = (words[slot(WANTED, i - i % 2)] >> 32 * (i % 2)).to(tl.int32)
            fields += (tl.where(mask, half.to(empty[i].dtype, bitcast=True), empty[i]),)
        else:
            fields += (empty[i],)
    return Statistics(*fields)


@triton.jit
def load_record(records, token, F: tl.constexpr):
    """Of a whole row. An ignored one gets an infinite row_max, from which even a capped logit's exponential is zero."""
    record = record_at(records, token.index, F.recorded_pairs)
    s = unpacked(load_words(record, token.counted, F.recorded, F.recorded, False), token.counted, F.recorded)
    return replaced(s, "row_max", tl.where(token.counted, s.row_max, INF))
