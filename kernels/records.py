"""Storing `Statistics` in memory, and loading them. One stored `Statistics` is a "record".

A record is a few 64-bit words. Each holds two neighbouring fields, and a word that the loss does not need is left out.
`STORED` is the set of fields that a record has, and `WANTED` those to read, as `features.bits` makes them.

A word is written in one store, so another program can poll for it without a fence. Until then it is `NOT_POSTED`: all
ones, which is two NaNs that no arithmetic gives.
"""

import triton
import triton.language as tl
from triton.language import target_info

from .arguments import Statistics
from .maths.numerics import INF, INTERPRETED, unsigned
from .maths.statistics import FIELD_COUNT, empty_statistics, has, replaced

NOT_POSTED = tl.constexpr(-1)


@triton.constexpr_function
def word_index(fields, first):
    """Which word of a record of the set `fields` holds the even field `first` and the one after it."""
    return sum(fields >> earlier & 3 != 0 for earlier in range(0, first, 2))


@triton.constexpr_function
def past_the_nearest_cache():
    """The cache modifier for a store that other programs poll for. On AMD it must pass L2, as each die has its own."""
    return ".wt" if not INTERPRETED.value and target_info.is_hip() else ".cg"


@triton.constexpr_function
def past_stale_lines(volatile):
    """The cache modifier for a load that polls, if `volatile`.

    AMD's back end drops `tl.load`'s own `volatile`, so a poll would read the same cached line until it gave up.
    """
    return ".cv" if volatile and not INTERPRETED.value and target_info.is_hip() else ""


@triton.jit
def record_at(records, index, WORDS: tl.constexpr):
    """A pointer to record `index` of an array of records of `WORDS` words each."""
    return records.to(tl.pointer_type(tl.int64)) + unsigned(index) * WORDS


@triton.jit
def store_record(record, stats, mask, STORED: tl.constexpr):
    """Store the `STORED` fields of `stats`, a whole word at a time, so that another program may poll for them."""
    for first in tl.static_range(0, FIELD_COUNT, 2):
        if has(STORED, first) or has(STORED, first + 1):
            low, high = stats[first].to(tl.uint32, bitcast=True), stats[first + 1].to(tl.uint32, bitcast=True)
            word = (high.to(tl.uint64) << 32 | low.to(tl.uint64)).to(tl.int64, bitcast=True)
            tl.store(record + word_index(STORED, first), word, mask, cache_modifier=past_the_nearest_cache())


@triton.jit
def store_record_in_halves(record, stats, mask, STORED: tl.constexpr):
    """`store_record`, a field at a time, for a record that no program polls for.

    Values in a matmul's layout pass through shared memory on their way out, and this way they need half as much of it.
    """
    for i in tl.static_range(FIELD_COUNT):
        if has(STORED, i):
            half = record.to(tl.pointer_type(tl.int32)) + 2 * word_index(STORED, i - i % 2) + i % 2
            tl.store(half, stats[i].to(tl.int32, bitcast=True), mask)


@triton.jit
def load_words(record, mask, STORED: tl.constexpr, WANTED: tl.constexpr, VOLATILE: tl.constexpr = False):
    """A tuple of the words of a record that hold any `WANTED` field. `VOLATILE` is for polling."""
    words = ()
    for first in tl.static_range(0, FIELD_COUNT, 2):
        if has(WANTED, first) or has(WANTED, first + 1):
            word = record + word_index(STORED, first)
            words += (tl.load(word, mask, 0, cache_modifier=past_stale_lines(VOLATILE), volatile=VOLATILE),)
    return words


@triton.jit
def unpacked(words, mask, WANTED: tl.constexpr):
    """The `Statistics` in the words from `load_words`. They are empty where `mask` is false, and in unwanted fields."""
    empty, fields = empty_statistics(tl.full(words[0].shape, 0.0, tl.float32)), ()
    for i in tl.static_range(FIELD_COUNT):
        if has(WANTED, i):
            half = (words[word_index(WANTED, i - i % 2)] >> 32 * (i % 2)).to(tl.int32)
            fields += (tl.where(mask, half.to(empty[i].dtype, bitcast=True), empty[i]),)
        else:
            fields += (empty[i],)
    return Statistics(*fields)


@triton.jit
def load_record(records, token, FEATURES: tl.constexpr):
    """Each token's statistics, from the records of finished rows.

    A token that is not counted gets an infinite `row_max`, from which even a capped logit's exponential is zero.
    """
    record = record_at(records, token.index, FEATURES.recorded_words)
    words = load_words(record, token.counted, FEATURES.recorded, FEATURES.recorded)
    stats = unpacked(words, token.counted, FEATURES.recorded)
    return replaced(stats, "row_max", tl.where(token.counted, stats.row_max, INF))
