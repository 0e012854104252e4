"""Finishing the head's rows, and the guard against overflow.

The matmul measures a row's exponentials from its label's logit. If other logits are far above that, they overflow. Such
rows are flagged, and made again from their true maximum. All of it is decided on the device: the flagged rows go into a
list, so the work grows with their count, and the launches exit at once if there are none.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..finish import finish_rows
from ..maths.numerics import INF, as_mask, load_each, log, unsigned
from ..maths.statistics import recentred
from ..records import record_at, store_record
from ..tokens import load_token
from .epilogue import epilogue, logits_of
from .product import product, rows_at, rows_from, store_block

# A row whose sum is over this is flagged. It is a loss of 39 nats, and leaves room in fp32 for the sum of squares.
LARGEST_SUMEXP = tl.constexpr(2.0**56)
# Up to this sum, a record keeps its assumed maximum. A large vocabulary can reach it from its true maximum too.
ORDINARY_SUMEXP = tl.constexpr(2.0**20)


class Flagged(NamedTuple):
    """The list of rows to make again, in int32. Its order varies from run to run, but no row's bits depend on that."""

    length: Tensor  # 0-d, and zero at first
    rows: Tensor  # [tokens]


@triton.jit
def append(flagged, index, chosen):
    """Add to the `flagged` list the rows in the column `index` for which `chosen` is true."""
    ones = chosen.to(tl.int32)
    count = tl.sum(ones)
    if as_mask(count > 0):
        first = tl.atomic_add(flagged.length, count, sem="relaxed")
        tl.store(flagged.rows + first + tl.cumsum(ones, 0) - 1, index, chosen)


@triton.jit
def with_ordinary_sums(stats, token, objective, FEATURES: tl.constexpr):
    """`stats`, measured from a higher `row_max` wherever its sum of exponentials is over `ORDINARY_SUMEXP`.

    Backward multiplies and divides the upstream gradient by that sum, and a huge one could take it out of fp32's range.
    """
    rise = tl.where(
        (stats.sumexp > ORDINARY_SUMEXP) & (stats.sumexp < INF), log(stats.sumexp) / token.softmax_scale, 0.0
    )
    moved, _ = recentred(stats, stats.row_max + rise, stats.teacher_max, token.softmax_scale, objective, FEATURES)
    return moved


@triton.jit(do_not_specialize=["after_redo", "tokens", "classes"])
def finish_kernel(after_redo, flagged, parts, batch, objective, records, results, layout, tokens, classes,
                  FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Merge each token's partial records in `parts` into its `records` and `results`, and flag rows that overflowed.

    With `after_redo`, it flags nothing, and merges all rows again only if some were flagged. `batch.logits` holds just
    the label's logit of each token, and `layout` makes that stand for any column.
    """
    if as_mask(after_redo == 0) | as_mask(tl.load(flagged.length, after_redo != 0, 0) != 0):
        token, stats, _ = finish_rows(
            parts, TILING.part_count, TILING.part_count, 1, batch, objective, None, None, results, layout, tokens,
            None, classes, FEATURES, TILING, ONE_MAX=True,
        )  # fmt: skip
        record = record_at(records, token.index, FEATURES.recorded_words)
        store_record(record, with_ordinary_sums(stats, token, objective, FEATURES), token.present, FEATURES.recorded)
        if after_redo == 0:
            append(flagged, token.index, token.counted & ~(stats.sumexp <= LARGEST_SUMEXP))  # this flags NaN too


@triton.jit(do_not_specialize=["tokens", "classes"])
def redo_kernel(flagged, hidden, weight, weight_stride, out, out_stride, bias, rows, parts, batch, objective, tokens,
                classes, HIDDEN: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
                FEATURES: tl.constexpr):  # fmt: skip
    """Compute the flagged rows' logits again, in tiles of `[ROWS, COLUMNS]`. It is launched twice:

    - Without `parts`, it raises each row's `rows.assumed_max` to its highest capped logit.
    - With `parts`, it runs the epilogue from that maximum, and replaces the row's partial records and its row of any
      `out`.

    It reads the head where it lies, in any dtype: a cast beforehand would take time even when no row is flagged.
    """
    count = tl.load(flagged.length)
    row_tiles, column_tiles = tl.cdiv(count, ROWS), tl.cdiv(classes, COLUMNS)
    tile = tl.program_id(0)
    while tile < row_tiles * column_tiles:
        # Programs that run together take the same classes, and so share their weights in L2.
        i, j = tile % row_tiles, tile // row_tiles
        list_index, first = i * ROWS + tl.arange(0, ROWS)[:, None], j * COLUMNS
        index = tl.where(list_index < count, load_each(flagged.rows + list_index, list_index < count, 0), tokens)
        token = load_token(index, tokens, classes, batch, objective)
        weight_rows = rows_from(weight, weight_stride, first, classes, COLUMNS, DESCRIPTORS=False)
        z = product(rows_at(hidden, HIDDEN, index, token.present), weight_rows, ROWS, COLUMNS, HIDDEN, DEPTH)
        if parts is None:
            _, u, is_class = logits_of(z, bias, first, classes, objective)
            highest = tl.max(tl.where(is_class, u, -INF), 1, keep_dims=True)
            tl.atomic_max(rows.assumed_max + index, highest, token.present, sem="relaxed")
        else:
            stored, stats = epilogue(z, bias, first, classes, 0, token, rows, objective, FEATURES)
            part = unsigned(index) * column_tiles + j
            store_record(record_at(parts, part, FEATURES.partial_words), stats, token.present, FEATURES.partial)
            if out is not None:
                store_block(rows_at(out, out_stride, index, token.present), first, stored, classes, DESCRIPTORS=False)
        tile += tl.num_programs(0)
