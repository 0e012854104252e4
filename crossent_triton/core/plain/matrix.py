"""`kernels/matrix/launch.py` in PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.arguments import Corrections, Fp8

# Elements at a time, because PyTorch widens whole operands first.
PIECE = 2**12


def scale_rows(out: Tensor, values: Tensor, scale: Tensor | None, order: Tensor | None = None) -> None:
    step = max(PIECE // max(values.shape[1], 1), len(values) // 64, 1)
    for at in range(0, len(values), step):
        rows = slice(at, at + step)
        piece = values[rows] if scale is None else values[rows] * (scale[rows, None] if scale.dim() else scale[None])
        out[rows if order is None else order[rows]] = piece.to(out.dtype)


def extremes(matrix: Tensor) -> Tensor:
    return torch.stack([matrix.argmax(1), matrix.argmin(1)], 1)


def cast(
    matrix: Tensor,
    dtype: torch.dtype,
    row_scale: Tensor | None = None,
    transposed_scale: Tensor | None = None,
    centre: Tensor | None = None,
    column_scale: Tensor | None = None,
) -> Fp8:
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
    total = out.new_zeros((len(out) + 1, out.shape[1]), dtype=torch.float32)  # the last row takes the unused terms
    total[:-1].addcmul_(product[: len(out), : out.shape[1]], c.column_unit).addr_(c.sums, c.centre)
    total[:-1] *= c.row_unit.view(-1, 1)
    terms, rows = c.operand[c.sources] * c.coefficients[:, None], c.rows.clamp(max=len(out))
    # Each of these keeps to one order on its own kind of device only.
    total.index_add_(0, rows, terms) if total.is_cpu else total.index_put_((rows,), terms, accumulate=True)
    out.add_(total[:-1]) if adds else out.copy_(total[:-1])
