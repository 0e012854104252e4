"""The head's forward matmul: persistent programs, tensor descriptors, and the epilogue on each finished tile."""

import triton
import triton.language as tl

from .. import tiling
from ..maths.numerics import INTERPRETED, halves_of
from ..maths.statistics import added, replaced
from ..records import record_at, store_record_in_halves
from ..tokens import load_token
from .epilogue import accumulated, epilogue

GROUP = tl.constexpr(tiling.MATMUL_GROUP)


@triton.jit
def tile_at(tile, row_tiles, column_tiles):
    first = tile // (GROUP * column_tiles) * GROUP
    rows = tl.minimum(row_tiles - first, GROUP)
    within = tile % (GROUP * column_tiles)
    return first + within % rows, within // rows


@triton.jit
def quarters_of(z):
    left, right = halves_of(z)
    first, second = halves_of(left)
    third, fourth = halves_of(right)
    return first, second, third, fourth


@triton.jit
def side_by_side(left, right):
    return tl.reshape(tl.permute(tl.join(left, right), [0, 2, 1]), [left.shape[0], 2 * left.shape[1]])


@triton.jit
def joined(left, right, F: tl.constexpr):
    """Two neighbouring pieces' statistics, which share their row_max."""
    s = added(left, right, F.gathered)
    if F.argmax:
        s = replaced(s, "argmax", tl.where(right.argmax_logit > left.argmax_logit, right.argmax, left.argmax))
        s = replaced(s, "argmax_logit", tl.maximum(left.argmax_logit, right.argmax_logit))
    return s


@triton.jit
def one_tile(tile, later, hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes, offset, width,
             HIDDEN: tl.constexpr, F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    row_tiles, column_tiles = tl.cdiv(tokens, TILING.rows), tl.cdiv(width, TILING.columns)
    i, j = tile_at(tile, row_tiles, column_tiles)
    z = tl.zeros([tl.constexpr(TILING.rows), tl.constexpr(TILING.columns)], tl.float32)
    for k in range((HIDDEN + TILING.depth - 1) // TILING.depth):
        z = accumulated(
            z, hidden.load([i * TILING.rows, k * TILING.depth]), weight.load([j * TILING.columns, k * TILING.depth])
        )
    i, j = tile_at(later, row_tiles, column_tiles)
    top, first = i * TILING.rows, j * TILING.columns
    token = load_token(top + tl.arange(0, TILING.rows)[:, None], tokens, classes, batch, objective)
    # Always in quarters, so that the sums have the same bits however the tile is stored.
    quarters, done = quarters_of(z), ()
    for k in tl.static_range(4):
        left = first + k * (TILING.columns // 4)
        stored, own = epilogue(quarters[k], bias, left, width, offset, token, rows, objective, F)
        s = own if k == 0 else joined(s, own, F)  # noqa: F821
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
        store_record_in_halves(record_at(parts, part, F.gathered_pairs), s, token.present, F.gathered)


@triton.jit(do_not_specialize=["tokens", "classes", "offset", "width"])
def head_kernel(hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes, offset, width,
                HIDDEN: tl.constexpr, PROGRAMS: tl.constexpr, F: tl.constexpr, TILING: tl.constexpr):  # fmt: skip
    """For the `width` classes from `offset` on: their tile into `out`, their statistics into `parts`, or both."""
    if INTERPRETED:  # which has a program for each tile, and cannot loop between values
        tile = tl.program_id(0)
        one_tile(tile, tile, hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes, offset, width,
                 HIDDEN, F, TILING)  # fmt: skip
    else:
        # A second counter for the epilogue lets the next tile's loads start before it.
        later = tl.program_id(0) - PROGRAMS
        tiles = tl.cdiv(tokens, TILING.rows) * tl.cdiv(width, TILING.columns)
        for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=True):
            later += PROGRAMS
            one_tile(tile, later, hidden, weight, out, bias, rows, parts, batch, objective, tokens, classes, offset,
                     width, HIDDEN, F, TILING)  # fmt: skip
