"""A linear head's passes over matrices, in plain PyTorch. `kernels/matrix/launch.py` has the same functions."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.arguments import Corrections, Fp8
from ..layout import spans

# PyTorch widens whole operands before it multiplies them. To bound that copy, rows are scaled in pieces: about
# `MOST_PIECES` of them, unless they would have fewer elements than `SMALLEST_PIECE` or more than `LARGEST_PIECE`.
SMALLEST_PIECE, LARGEST_PIECE, MOST_PIECES = 2**12, 2**20, 64
# The rows and columns that `moments` and `gather` widen at once, so that they stay in a CPU's cache.
BLOCK_ROWS, BLOCK_COLUMNS = 256, 2048


def piece_size(elements: int) -> int:
    return min(max(elements // MOST_PIECES, SMALLEST_PIECE), LARGEST_PIECE)


def scale_rows(out: Tensor, values: Tensor, scale: Tensor | None, order: Tensor | None = None) -> None:
    """`out[order] = values * scale`, rounded once to the dtype of `out`. `scale` is 0-d or has one number a row."""
    step = max(piece_size(values.numel()) // max(values.shape[1], 1), 1)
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


def moments(
    matrix: Tensor,
    first_probes: Tensor,
    second_probes: Tensor | None = None,
    *,
    centre: Tensor | None = None,
    scale: Tensor | None = None,
    transposed: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """With M the `matrix` less a `centre` row: `M @ first_probes` and `(scale[:, None] * M) ** 2 @ second_probes`.

    If `transposed`, both take the transpose of their left side.
    """
    kept = matrix.shape[transposed]

    def zeros_for(probes: Tensor) -> Tensor:
        """In the order that lets a CPU's matmul stream along the rows of the matrix."""
        width = probes.shape[1]
        return probes.new_zeros((width, kept)).t() if transposed else probes.new_zeros((kept, width))

    def add_product(total: Tensor, values: Tensor, probes: Tensor, rows: slice, columns: slice) -> None:
        if transposed:
            total[columns].t().addmm_(probes[rows].t(), values)
        else:
            total[rows].addmm_(values, probes[columns])

    centres_afterwards = transposed and second_probes is None  # which saves a copy of each block
    first, second = zeros_for(first_probes), None if second_probes is None else zeros_for(second_probes)
    for rows, columns in itertools.product(spans(len(matrix), BLOCK_ROWS), spans(matrix.shape[1], BLOCK_COLUMNS)):
        values = matrix[rows, columns].to(first.dtype)
        if centre is not None and not centres_afterwards:
            values = values - centre[columns]
        add_product(first, values, first_probes, rows, columns)
        if second is not None and second_probes is not None:
            squares = values.square() if scale is None else (values * scale[rows, None]).square_()
            add_product(second, squares, second_probes, rows, columns)
    if centre is not None and centres_afterwards:
        first.addr_(centre, first_probes.sum(0), alpha=-1)
    return first, second


def gather(
    out: Tensor,
    matrix: Tensor,
    *,
    rows: Tensor | None = None,
    columns: Tensor | None = None,
    centre: Tensor | None = None,
    scale: Tensor | None = None,
) -> None:
    """`(matrix[rows][:, columns] - centre) * scale[:, None]`, into `out`, whose rest gets zeros."""
    count, width = len(matrix if rows is None else rows), matrix.shape[1] if columns is None else len(columns)
    out[count:], out[:count, width:] = 0, 0
    for part in spans(count, max(BLOCK_ROWS * BLOCK_COLUMNS // max(width, 1), 1)):
        values = matrix[part] if rows is None else matrix.index_select(0, rows[part])
        if columns is not None:
            values = values.gather(1, columns.expand(len(values), width))
        if centre is not None:
            values = values - centre
        if scale is None:
            out[part, :width] = values
        else:
            torch.mul(values, scale[part, None], out=out[part, :width])


def group_maxima(matrix: Tensor, size: int) -> Tensor:
    """The highest of every `size` neighbouring columns in each row. The last group may be smaller."""
    whole = matrix.shape[1] // size * size
    maxima = matrix[:, :whole].unflatten(1, (-1, size)).amax(2)
    return maxima if whole == matrix.shape[1] else torch.cat([maxima, matrix[:, whole:].amax(1, keepdim=True)], 1)


def highest(matrix: Tensor, k: int, groups: Tensor | None = None, size: int = 1) -> Tensor:
    """The columns of each row's `k` highest entries, from left to right. Of equal entries, the first count.

    `groups`, [rows, k] in ascending order, narrows the search to those groups of `size` neighbouring columns.
    """
    if groups is not None:
        columns = (groups[:, :, None] * size + torch.arange(size, device=groups.device)).flatten(1)
        values = matrix.gather(1, columns.clamp(max=matrix.shape[1] - 1))
        return columns.gather(1, highest(values.masked_fill_(columns >= matrix.shape[1], -torch.inf), k))
    # `topk` may take any of the entries that tie with its last. So it only says what that is, and how many it took.
    values = matrix.masked_fill(matrix.isnan(), torch.inf)
    top = values.topk(k, sorted=False).values
    bound = top.amin(1, keepdim=True)
    is_tied = values == bound
    chosen = (values > bound) | (is_tied & (is_tied.cumsum(1) <= (top == bound).sum(1, keepdim=True)))
    return torch.searchsorted(chosen.cumsum(1), torch.arange(1, k + 1, device=matrix.device).repeat(len(matrix), 1))
