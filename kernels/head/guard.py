"""The overflow guard: rows whose label is too far behind are measured again, from their highest logit.

It is decided on the device. The flagged rows are gathered into a list, so the work grows with their count, and the
launches exit at once if there are none.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..arguments import Array
from ..finish import finish_rows
from ..maths.numerics import INF, as_mask, load_each, log, unsigned
from ..maths.statistics import recentred
from ..records import record_at, store_record
from ..tokens import load_token
from .epilogue import epilogue, gathered_product, logits_of

# A loss of 39 nats. The squares of a row's exponentials are summed too, and must fit fp32.
LARGEST_SUMEXP = tl.constexpr(2.0**56)
# A row's record keeps its row_max up to this sum, which a softmax measured from its highest logit can reach too.
ORDINARY_SUMEXP = tl.constexpr(2.0**20)


class Flagged(NamedTuple):
    """The rows to make again, in int32. Their order varies from run to run, and no row's bits depend on it."""

    count: Array  # 0-d, and zero at first
    rows: Array  # [tokens]


@triton.jit
def append(flagged, index, chosen):
    """Add the `chosen` ones of a column of rows to the list."""
    ones = chosen.to(tl.int32)
    count = tl.sum(ones)
    if as_mask(count > 0):
        first = tl.atomic_add(flagged.count, count, sem="relaxed")
        tl.store(flagged.rows + first + tl.cumsum(ones, 0) - 1, index, chosen)


@triton.jit
def with_ordinary_sums(s, token, objective, F: tl.constexpr):
    """Backward multiplies and divides the upstream gradient by a row's sum, which must not take it out of fp32."""
    rise = tl.where((s.sumexp > ORDINARY_SUMEXP) & (s.sumexp < INF), log(s.sumexp) / token.softmax_scale, 0.0)
    moved, _ = recentred(s, s.row_max + rise, s.teacher_max, token.softmax_scale, objective, F)
    return moved


@triton.jit(do_not_specialize=["again", "tokens", "classes"])
def finish_kernel(again, flagged, parts, batch, objective, records, results, layout, tokens, classes, F: tl.constexpr,
                  SHAPE: tl.constexpr):  # fmt: skip
    """Merge the tiles' statistics, and flag the rows that overflow. `again`, only merge, and only if any did."""
    if as_mask(again == 0) | as_mask(tl.load(flagged.count, again != 0, 0) != 0):
        token, s, _ = finish_rows(
            parts, SHAPE.part_count, SHAPE.part_count, 1, batch, objective, None, None, results, layout, tokens,
            None, classes, F, SHAPE, ONE_MAX=True,
        )  # fmt: skip
        record = record_at(records, token.index, F.recorded_pairs)
        store_record(record, with_ordinary_sums(s, token, objective, F), token.present, F.recorded)
        if again == 0:
            append(flagged, token.index, token.counted & ~(s.sumexp <= LARGEST_SUMEXP))  # NaN too


@triton.jit(do_not_specialize=["tokens", "classes"])
def redo_kernel(flagged, hidden, weight, weight_stride, out, out_stride, bias, rows, parts, batch, objective, tokens,
                classes, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
                F: tl.constexpr):  # fmt: skip
    """Without `parts`, raise the flagged rows' assumed_max to their highest logit. With them, make those rows again.

    It reads the head where it lies, in any dtype: casting it for these launches would cost even when they exit.
    """
    count = tl.load(flagged.count)
    row_tiles, column_tiles = tl.cdiv(count, ROWS), tl.cdiv(classes, COLUMNS)
    tile = tl.program_id(0)
    while tile < row_tiles * column_tiles:
        # Programs that run together take the same classes, and so share them in L2.
        i, j = tile % row_tiles, tile // row_tiles
        place, first = i * ROWS + tl.arange(0, ROWS)[:, None], j * COLUMNS
        index = tl.where(place < count, load_each(flagged.rows + place, place < count, 0), tokens)
        token, column = load_token(index, tokens, classes, batch, objective), first + tl.arange(0, COLUMNS)
        hidden_rows, weight_rows = hidden + unsigned(index) * HIDDEN, weight + unsigned(column)[:, None] * weight_stride
        z = gathered_product(hidden_rows, token.present, weight_rows, column[:, None] < classes, HIDDEN, DEPTH)
        if parts is None:
            _, u, real = logits_of(z, bias, first, classes, objective)
            highest = tl.max(tl.where(real, u, -INF), 1, keep_dims=True)
            tl.atomic_max(rows.assumed_max + index, highest, token.present, sem="relaxed")
        else:
            stored, s = epilogue(z, bias, first, classes, 0, token, rows, objective, F)
            part = unsigned(index) * column_tiles + j
            store_record(record_at(parts, part, F.gathered_pairs), s, token.present, F.gathered)
            if out is not None:
                inside = token.present & (column[None, :] < classes)
                tl.store(out + unsigned(index) * out_stride + column[None, :], stored, inside)
        tile += tl.num_programs(0)
