"""The head's forward matmul, `hidden @ weight.T`. Each program loops over tiles, and runs the epilogue on each."""

import triton
import triton.language as tl

from .. import tiling
from ..maths.numerics import INTERPRETED, halves_of
from ..maths.statistics import added, replaced
from ..records import record_at, store_record_in_halves
from ..tokens import load_token
from .epilogue import epilogue, plus_matmul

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
def one_tile(tile, epilogue_tile, hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes, offset,
             width, HIDDEN: tl.constexpr, FEATURES: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """Multiply one tile, run the epilogue on it, and store what `head_kernel` was asked for.

    `epilogue_tile` equals `tile`, but is counted separately. That lets the compiler start the next tile's loads before
    this one's epilogue.
    """
    row_tiles, column_tiles = tl.cdiv(tokens, TILING.rows), tl.cdiv(width, TILING.columns)
    i, j = tile_at(tile, row_tiles, column_tiles)
    z = tl.zeros([tl.constexpr(TILING.rows), tl.constexpr(TILING.columns)], tl.float32)
    for k in range((HIDDEN + TILING.depth - 1) // TILING.depth):
        hidden_block = hidden.load([i * TILING.rows, k * TILING.depth])
        weight_block = weight.load([j * TILING.columns, k * TILING.depth])
        z = plus_matmul(z, hidden_block, weight_block)
    i, j = tile_at(epilogue_tile, row_tiles, column_tiles)
    top, first = i * TILING.rows, j * TILING.columns
    token = load_token(top + tl.arange(0, TILING.rows)[:, None], tokens, classes, batch, objective)
    # Always in quarters, so that the sums have the same bits however the tile is stored.
    quarters, done = quarters_of(z), ()
    for k in tl.static_range(4):
        left = first + k * (TILING.columns // 4)
        stored, quarter_stats = epilogue(quarters[k], bias, left, width, offset, token, rows, objective, FEATURES)
        stats = quarter_stats if k == 0 else joined(stats, quarter_stats, FEATURES)  # noqa: F821
        done += (stored,)
        if out is not None:
            if TILING.stores == 4:
                out.store([top, left], stored)
            elif TILING.stores == 2 and k % 2 == 1:
                out.store([top, left - TILING.columns // 4], side_by_side(done[k - 1], stored))
            elif k == 3:
                out.store([top, first], side_by_side(side_by_side(done[0], done[1]), side_by_side(done[2], stored)))
    if parts is not None:
        part = token.index.to(tl.int64) * tl.cdiv(classes, TILING.columns) + (offset // TILING.columns + j)
        store_record_in_halves(record_at(parts, part, FEATURES.partial_words), stats, token.present, FEATURES.partial)


@triton.jit(do_not_specialize=["tokens", "classes", "offset", "width"])
def head_kernel(hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes, offset, width,
                HIDDEN: tl.constexpr, PROGRAMS: tl.constexpr, FEATURES: tl.constexpr,
                TILING: tl.constexpr):  # fmt: skip
    """The logits of the `width` classes from `offset` on, out of this rank's `classes`, put through the epilogue.

    `hidden`, `weight` and `out` are tensor descriptors, and `weight` and `bias` are those of that slice of classes. If
    `out` is given, it gets the exponentials or the gradient, as `rows`, an `EpilogueRows`, says. If `parts` is, it gets
    a partial record for each token and each tile of classes. `PROGRAMS` is the most that are launched.
    """
    if INTERPRETED:  # the interpreter cannot loop between run-time bounds, so each tile has a program
        tile = tl.program_id(0)
        one_tile(tile, tile, hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes, offset, width,
                 HIDDEN, FEATURES, TILING)  # fmt: skip
    else:
        epilogue_tile = tl.program_id(0) - PROGRAMS
        tiles = tl.cdiv(tokens, TILING.rows) * tl.cdiv(width, TILING.columns)
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
            epilogue_tile += PROGRAMS
            one_tile(tile, epilogue_tile, hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes,
                     offset, width, HIDDEN, FEATURES, TILING)  # fmt: skip
