"""The head's forward matmul, `hidden @ weight.T`, which runs the epilogue on each of its tiles."""

import triton
import triton.language as tl

from .. import tiling
from ..arguments import Statistics
from ..maths.numerics import halves_of, has_ptx
from ..maths.statistics import FIELD_COUNT, added, has_sum, replaced
from ..records import record_at, store_record_in_halves
from ..tokens import load_token
from .epilogue import epilogue
from .product import product, rows_from, store_block

GROUP = tl.constexpr(tiling.MATMUL_GROUP)


@triton.jit
def tile_at(tile, row_tiles, column_tiles):
    """Where tile number `tile` is: its index down the tokens, and its index across the classes.

    The numbering goes down `GROUP` tiles before it moves across, so programs that run together share weights in L2.
    """
    first = tile // (GROUP * column_tiles) * GROUP
    rows = tl.minimum(row_tiles - first, GROUP)
    within = tile % (GROUP * column_tiles)
    return first + within % rows, within // rows


@triton.jit
def quarters_of(z):
    """The columns of `z` in four blocks, from left to right."""
    left, right = halves_of(z)
    first, second = halves_of(left)
    third, fourth = halves_of(right)
    return first, second, third, fourth


@triton.jit
def side_by_side(left, right):
    """Two blocks concatenated along their columns: the inverse of `halves_of`."""
    return tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def joined(left, right, FEATURES: tl.constexpr):
    """Merge the statistics of two neighbouring pieces of a tile. They share their `row_max`, so sums just add."""
    stats = added(left, right, FEATURES.partial)
    if FEATURES.argmax:
        stats = replaced(stats, "argmax", tl.where(right.argmax_logit > left.argmax_logit, right.argmax, left.argmax))
        stats = replaced(stats, "argmax_logit", tl.maximum(left.argmax_logit, right.argmax_logit))
    return stats


@triton.jit
def pinned(x, TILING: tl.constexpr):
    """`x`, through a move that the compiler may not reorder.

    It would work out every quarter's addresses early and put off their last additions, and so spill registers. The
    tilings with descriptors give a thread fewer rows, and have the registers for that.
    """
    if has_ptx() and not TILING.descriptors:
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, is_pure=False, pack=1)
    return x


@triton.jit
def pinned_statistics(stats, FEATURES: tl.constexpr, TILING: tl.constexpr):
    """`stats`, with each field that the quarters add to `pinned`."""
    fields = ()
    for i in tl.static_range(FIELD_COUNT):
        fields += (pinned(stats[i], TILING) if has_sum(FEATURES.partial, i) else stats[i],)
    stats = Statistics(*fields)
    if FEATURES.argmax:
        stats = replaced(stats, "argmax", pinned(stats.argmax, TILING))
        stats = replaced(stats, "argmax_logit", pinned(stats.argmax_logit, TILING))
    return stats


@triton.jit
def one_tile(tile, epilogue_tile, hidden, weight, weight_stride, out, out_stride, bias, rows, parts, batch, objective,
             tokens, classes, offset, width, HIDDEN: tl.constexpr, FEATURES: tl.constexpr,
             TILING: tl.constexpr):  # fmt: skip
    """Multiply one tile, run the epilogue on it, and store what `head_kernel` was asked for.

    `epilogue_tile` equals `tile`, but a persistent program counts it separately. That lets the compiler start the next
    tile's loads before this one's epilogue.
    """
    DESCRIPTORS: tl.constexpr = TILING.descriptors
    row_tiles, column_tiles = tl.cdiv(tokens, TILING.rows), tl.cdiv(width, TILING.columns)
    i, j = tile_at(tile, row_tiles, column_tiles)
    hidden_rows = rows_from(hidden, HIDDEN, i * TILING.rows, tokens, TILING.rows, DESCRIPTORS)
    weight_rows = rows_from(weight, weight_stride, j * TILING.columns, width, TILING.columns, DESCRIPTORS)
    z = product(hidden_rows, weight_rows, TILING.rows, TILING.columns, HIDDEN, TILING.depth, DESCRIPTORS)
    i, j = tile_at(pinned(epilogue_tile, TILING), row_tiles, column_tiles)
    top, first = i * TILING.rows, j * TILING.columns
    token = load_token(top + tl.arange(0, TILING.rows)[:, None], tokens, classes, batch, objective)
    # Always in quarters, so that the sums have the same bits however the tile is stored.
    quarters, done = quarters_of(z), ()
    for k in tl.static_range(4):
        left = first + k * (TILING.columns // 4)
        stored, quarter_stats = epilogue(
            quarters[k], bias, pinned(left, TILING), width, offset, token, rows, objective, FEATURES, DESCRIPTORS
        )
        stats = quarter_stats if k == 0 else joined(stats, quarter_stats, FEATURES)  # noqa: F821
        stats = pinned_statistics(stats, FEATURES, TILING)
        done += (stored,)
        if out is not None and (k + 1) % (4 // TILING.stores) == 0:
            if TILING.stores <= 2:
                stored = side_by_side(done[k - 1], stored)
            if TILING.stores == 1:
                stored = side_by_side(side_by_side(done[0], done[1]), stored)
            out_rows = rows_from(out, out_stride, top, tokens, TILING.rows, DESCRIPTORS)
            store_block(out_rows, left + TILING.columns // 4 - stored.shape[1], stored, width, DESCRIPTORS)
    if parts is not None:
        part = token.index.to(tl.int64) * tl.cdiv(classes, TILING.columns) + (offset // TILING.columns + j)
        store_record_in_halves(record_at(parts, part, FEATURES.partial_words), stats, token.present, FEATURES.partial)


@triton.jit(do_not_specialize=["tokens", "classes", "offset", "width"])
def head_kernel(hidden, weight, weight_stride, out, out_stride, bias, rows, parts, batch, objective, tokens, classes,
                offset, width, HIDDEN: tl.constexpr, PROGRAMS: tl.constexpr, FEATURES: tl.constexpr,
                TILING: tl.constexpr):  # fmt: skip
    """The logits of the `width` classes from `offset` on, out of this rank's `classes`, put through the epilogue.

    `hidden`, `weight` and `out` are tensor descriptors or pointers, as `TILING` says, and only pointers have strides.
    `weight` and `bias` are those of that slice of classes. If `out` is given, it gets the exponentials or the gradient,
    as `rows`, an `EpilogueRows`, says. If `parts` is, it gets a partial record for each token and each tile of classes.
    `PROGRAMS` is the most that are launched, or 0 if each tile has its own.
    """
    if PROGRAMS == 0:
        tile = tl.program_id(0)
        one_tile(tile, tile, hidden, weight, weight_stride, out, out_stride, bias, rows, parts, batch, objective,
                 tokens, classes, offset, width, HIDDEN, FEATURES, TILING)  # fmt: skip
    else:
        epilogue_tile = tl.program_id(0) - PROGRAMS
        tiles = tl.cdiv(tokens, TILING.rows) * tl.cdiv(width, TILING.columns)
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
            epilogue_tile += PROGRAMS
            one_tile(tile, epilogue_tile, hidden, weight, weight_stride, out, out_stride, bias, rows, parts, batch,
                     objective, tokens, classes, offset, width, HIDDEN, FEATURES, TILING)  # fmt: skip
