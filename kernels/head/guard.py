"""The overflow guard: rows whose label is too far behind are measured again, from their highest logit.

It is decided on the device. Its launches exit at once unless a row has been flagged, and touch no other row.
"""

import triton
import triton.language as tl

from ..finish import finish_rows
from ..maths.numerics import INF, as_mask, load_or, rounded, unsigned, widened
from ..records import record_at, store_record
from ..tokens import load_token
from .epilogue import accumulated, epilogue, logits_of

# A loss of 39 nats. Past it, a row's factor times a small hidden state could underflow.
LARGEST_SUMEXP = tl.constexpr(2.0**56)


@triton.jit(do_not_specialize=["again", "tokens", "classes"])
def finish_kernel(again, flags, parts, batch, objective, records, results, layout, tokens, classes, F: tl.constexpr,
                  SHAPE: tl.constexpr):  # fmt: skip
    """Merge the tiles' statistics. `flags` is one for the whole launch, which starts as zero, then one for each row."""
    if as_mask(again == 0) | as_mask(tl.load(flags, again != 0, 0) != 0):
        token, s, _ = finish_rows(
            parts, SHAPE.part_count, SHAPE.part_count, 1, batch, objective, None, records, results, layout, tokens,
            None, classes, F, SHAPE, ONE_PEAK=True,
        )  # fmt: skip
        overflows = (token.counted & ~(s.sumexp <= LARGEST_SUMEXP)).to(tl.int32)  # NaN too
        tl.store(flags + 1 + token.index, overflows, token.present)
        tl.store(flags, 1, tl.max(overflows) != 0)


@triton.jit
def as_operand(values):
    return values if values.dtype == tl.bfloat16 else rounded(widened(values), tl.bfloat16)


@triton.jit(do_not_specialize=["tokens", "classes"])
def redo_kernel(
    flags,
    hidden,
    weight,
    weight_stride,
    out,
    out_stride,
    bias,
    rows,
    parts,
    batch,
    objective,
    tokens,
    classes,
    HIDDEN: tl.constexpr,
    ROWS: tl.constexpr,
    F: tl.constexpr,
    TILING: tl.constexpr,
):
    """Without `parts`, raise the flagged rows' peaks to their highest logit. With them, make those rows again.

    It reads the head where it lies, in any dtype: casting it for these launches would cost even when they exit.
    """
    top = tl.where(tl.load(flags) != 0, 0, tokens)
    column_tiles = tl.cdiv(classes, TILING.columns)
    while top < tokens:
        token = load_token(top + tl.arange(0, ROWS)[:, None], tokens, classes, batch, objective)
        flagged = load_or(flags + 1, token.index, token.present, 0) != 0
        j = tl.where(tl.max(flagged.to(tl.int32)) != 0, tl.program_id(0), column_tiles)
        while j < column_tiles:
            first, z = j * TILING.columns, tl.zeros([ROWS, tl.constexpr(TILING.columns)], tl.float32)
            column = first + tl.arange(0, TILING.columns)
            for k in range((HIDDEN + 31) // 32):
                depth = k * 32 + tl.arange(0, 32)[None, :]
                x = tl.load(hidden + unsigned(token.index) * HIDDEN + depth, token.present & (depth < HIDDEN), 0.0)
                inside = (column[:, None] < classes) & (depth < HIDDEN)
                z = accumulated(
                    z, x, as_operand(tl.load(weight + unsigned(column)[:, None] * weight_stride + depth, inside, 0.0))
                )
            if parts is None:
                _, u, real = logits_of(z, bias, first, classes, objective)
                u = tl.where(real, u, -INF)
                tl.atomic_max(rows.peaks + token.index, tl.max(u, 1, keep_dims=True), flagged, sem="relaxed")
            else:
                stored, s = epilogue(z, bias, first, classes, 0, token, rows, objective, F)
                part = token.index.to(tl.int64) * column_tiles + j
                store_record(record_at(parts, part, F.gathered_pairs), s, flagged, F.gathered)
                if out is not None:
                    tl.store(
                        out + unsigned(token.index) * out_stride + column[None, :],
                        stored,
                        flagged & (column[None, :] < classes),
                    )
            j += tl.num_programs(0)
        top += ROWS
