"""A tile's two backward matmuls in fp8: the gradient in e5m2, and the other operand in e4m3.

That is within 2% only because what is largest stays out of it: each row's highest and lowest entries, which are its
label's and its closest rival's, and the operand's mean row. Those are added afterwards, in fp32.
"""

import torch
from torch import Tensor

from ..core import selection
from ..core.backend import backend_for
from ..kernels.arguments import Corrections
from .precision import fp8_matmul

# Where the largest entry of each format is put.
E5M2_TOP, E4M3_TOP = 2.0**15, 440.0
TINY = 1e-30


def exact_entries(matrix: Tensor, also: Tensor | None, first_class: int) -> selection.Entries:
    """With columns of the tile as their classes."""
    columns = backend_for(matrix, "matrix").extremes(matrix)
    if also is not None:
        more, inside = selection.columns_of(also, first_class, matrix.shape[1])
        columns = torch.cat([columns, torch.where(inside, more, -1)], 1)
    columns = columns.sort(1).values
    columns[:, :-1].masked_fill_(columns[:, :-1] == columns[:, 1:], -1)
    return selection.Entries(columns, selection.gathered(matrix, columns, None))


def multiply(out: Tensor, gradient: Tensor, partial: Corrections, adds: bool, side: int) -> None:
    """`partial` lacks only what depends on the operand's own centre and scale."""
    operand, backend = partial.operand.contiguous(), backend_for(out, "matrix")
    low, high = torch.aminmax(operand, dim=0)
    centre = operand.mean(0).float()
    unit = torch.maximum(high - centre, centre - low).clamp_(min=TINY) / E4M3_TOP
    rounded = backend.cast(operand, torch.float8_e4m3fn, centre=centre, column_scale=1 / unit).transposed
    product = fp8_matmul(gradient, rounded.t(), torch.bfloat16 if out.itemsize == 2 else torch.float32, side)
    backend.correct(out, product, partial._replace(column_unit=unit, centre=centre, operand=operand), adds)


def backpropagate(
    matrix: Tensor,
    factor: Tensor | None,
    also_exact: Tensor | None,
    first_class: int,
    hidden: Tensor,
    weight: Tensor,
    dhidden: Tensor | None,
    dweight: Tensor | None,
    adds: tuple[bool, bool],
    side: int,
) -> None:
    """As `Tiles.backpropagate`. `adds` is for `dhidden` and for `dweight`."""
    if dhidden is None and dweight is None:
        return
    exact, (rows, width) = exact_entries(matrix, also_exact, first_class), matrix.shape
    # With the same floor in both units, neither scale can overflow.
    largest = exact.values.abs().amax(1).clamp_(min=TINY)
    factor = torch.ones_like(largest) if factor is None else factor
    row_unit, unit = largest / E5M2_TOP, (largest * factor.abs()).amax().clamp_(min=TINY) / E5M2_TOP
    selection.overwrite(matrix, exact._replace(values=torch.zeros_like(exact.values)), None)
    scales = None if dhidden is None else 1 / row_unit, None if dweight is None else factor / unit
    rest = backend_for(matrix, "matrix").cast(matrix, torch.float8_e5m2, *scales)
    selection.overwrite(matrix, exact, None)  # it may be kept for another backward

    tokens = torch.arange(rows, device=matrix.device)[:, None].expand_as(exact.classes).flatten()
    if dhidden is not None:
        terms = tokens, exact.classes.clamp(min=0).flatten(), exact.values.flatten(), weight
        multiply(dhidden, rest.as_is, Corrections(row_unit, None, rest.row_sums, None, *terms), adds[0], side)
    if dweight is not None:
        classes, order = torch.where(exact.classes < 0, width, exact.classes).flatten().sort(stable=True)
        terms = classes, tokens[order], (exact.values * factor[:, None]).flatten()[order], hidden
        multiply(dweight, rest.transposed, Corrections(unit, None, rest.column_sums, None, *terms), adds[1], side)
