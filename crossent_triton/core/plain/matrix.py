"""A linear head's passes over matrices, in plain PyTorch. `kernels/matrix/launch.py` has the same functions."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.arguments import Corrections, Fp8

# PyTorch widens whole operands before it multiplies them. To bound that copy, rows are scaled in pieces: about
# `MOST_PIECES` of them, unless they would have fewer elements than `SMALLEST_PIECE`.
SMALLEST_PIECE, MOST_PIECES = 2**12, 64


def scale_rows(out: Tensor, values: Tensor, scale: Tensor | None, order: Tensor | None = None) -> None:
    """`out[order] = values * scale`, rounded once to the dtype of `out`. `scale` is 0-d or has one number a row."""
    step = max(SMALLEST_PIECE // max(values.shape[1], 1), len(values) // MOST_PIECES, 1)
    for start in range(0, len(values), step):
        rows = slice(start, start + step)
        piece = values[rows]
        if scale is not None:
            # A 0-d scale gets a dimension, or the product would be rounded to the dtype of `values`.
            piece = piece * (scale[rows, None] if scale.dim() else scale[None])
        out[rows if order is None else order[rows]] = piece.to(out.dtype)


def extremes(matrix: Tensor) -> Tensor:
    """The columns of each row's highest and lowest entries, as [rows, 2]."""
    return torch.stack([matrix.argmax(1), matrix.argmin(1)], 1)


def cast(
    matrix: Tensor,
    dtype: torch.dtype,
    row_scale: Tensor | None = None,
    transposed_scale: Tensor | None = None,
    centre: Tensor | None = None,
    column_scale: Tensor | None = None,
) -> Fp8:
    """Round a matrix to the fp8 `dtype`, for the matmuls of backward.

    A matmul's operand comes with a `centre` and a `column_scale` for each column, and is returned transposed.
    A gradient is returned as it is if `row_scale` is given, and transposed if `transposed_scale` is. Both of those
    have one number for each row of `matrix`.
    """

    def in_fp8(values: Tensor) -> Tensor:
        return F.pad(values, (0, -values.shape[1] % 16, 0, -values.shape[0] % 16)).to(dtype).contiguous()

    if centre is not None and column_scale is not None:
        return Fp8(transposed=in_fp8(((matrix - centre) * column_scale).t()))
    found = Fp8()
    if row_scale is not None:
        scaled = matrix * row_scale[:, None]
        found = found._replace(as_is=in_fp8(scaled), row_sums=scaled.sum(1))
    if transposed_scale is not None:
        scaled = matrix * transposed_scale[:, None]
        found = found._replace(transposed=in_fp8(scaled.t()), column_sums=scaled.sum(0))
    return found


def correct(out: Tensor, product: Tensor, c: Corrections, adds: bool) -> None:
    """Turn the padded `product` of two fp8 matrices into a gradient, by the formula of `Corrections`.

    That undoes the scaling and centring of `cast`, and adds the terms that were kept out of fp8. The gradient is
    added to `out` if `adds`, and otherwise overwrites it.
    """
    height, width = out.shape
    total = out.new_zeros((height + 1, width), dtype=torch.float32)  # the extra row takes the unused terms
    gradient = total[:-1]
    gradient.addcmul_(product[:height, :width], c.column_unit).addr_(c.sums, c.centre)
    gradient *= c.row_unit.view(-1, 1)
    terms, rows = c.operand[c.sources] * c.coefficients[:, None], c.rows.clamp(max=height)
    # Each of these two is deterministic only on its own kind of device.
    if total.is_cpu:
        total.index_add_(0, rows, terms)
    else:
        total.index_put_((rows,), terms, accumulate=True)
    if adds:
        out.add_(gradient)
    else:
        out.copy_(gradient)
