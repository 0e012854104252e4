"""A tile's two backward matmuls in fp8: the gradient in e5m2, and the other operand in e4m3.

That is within 2% only because what is largest stays out of it: each row's highest and lowest entries, which are its
label's and its closest rival's, and the operand's mean row. Those are added afterwards, in fp32.
"""

import torch
from torch import Tensor

from ...core import selection
from ...core.backend import backend_for
from ...core.call import required
from ...core.options import Request
from ...core.torch_internals import constant_when_compiling, scaled_matmul
from ...kernels.arguments import Corrections
from .. import costs
from ..matmul import STRICT_SUMS, matmul
from ..operands import Term
from ..problem import Problem, Tile, padded
from .dense import DenseBackward, TileGradient

# What the largest entry is scaled to in each format.
E5M2_TOP, E4M3_TOP = 2.0**15, 440.0
TINY = 1e-30


@constant_when_compiling
def has_fp8(device: torch.device) -> bool:
    """Whether the device has fp8 matmuls. On a CPU their rounding is simulated."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type in ("cpu", "meta", "cuda")
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def exact_entries(matrix: Tensor, selected: Tensor | None, first_class: int) -> selection.Entries:
    """The entries that stay out of fp8: each row's extremes and `selected` classes, by their columns in the tile."""
    columns = backend_for(matrix, "matrix").extremes(matrix)
    if selected is not None:
        more, inside = selection.columns_of(selected, first_class, matrix.shape[1])
        columns = torch.cat([columns, torch.where(inside, more, -1)], 1)
    columns = columns.sort(1).values
    columns[:, :-1].masked_fill_(columns[:, :-1] == columns[:, 1:], -1)  # each counts once
    return selection.Entries(columns, selection.logits_of(matrix, columns, None))


class Fp8Backward(DenseBackward):
    prefers_whole_rows = True
    always_widens_on_cpu = True

    @classmethod
    def check(cls, request: Request, device: torch.device) -> None:
        if request.dtype == torch.float64 or not has_fp8(device):
            raise ValueError(
                f"backward_dtype={request.backward_dtype} needs an NVIDIA GPU of compute capability 8.9 or later, and "
                f"operands that are not float64; these are {request.dtype} on {device}. Leave it as None"
            )

    def multiply_main(
        self,
        gradient: TileGradient,
        term: Term,
        columns: slice,
        dhidden: Tensor | None,
        dweight: Tensor | None,
        adds: bool,
    ) -> None:
        if dhidden is None and dweight is None:
            return
        matrix, (height, width) = gradient.matrix, gradient.matrix.shape
        exact = exact_entries(matrix, gradient.selected, self.tiles.place.first_class + columns.start)

        # For `dhidden` each row has a unit of its own. `dweight` sums over rows, so there they share one.
        largest = exact.values.abs().amax(1).clamp_(min=TINY)  # with one floor under both, no scale can overflow
        factor = torch.ones_like(largest) if gradient.factor is None else gradient.factor
        row_unit, shared_unit = largest / E5M2_TOP, (largest * factor.abs()).amax().clamp_(min=TINY) / E5M2_TOP
        row_scale = None if dhidden is None else 1 / row_unit
        transposed_scale = None if dweight is None else factor / shared_unit
        selection.overwrite(matrix, exact._replace(values=torch.zeros_like(exact.values)), None)
        rest = backend_for(matrix, "matrix").cast(matrix, torch.float8_e5m2, row_scale, transposed_scale)
        selection.overwrite(matrix, exact, None)  # it may be kept for another backward

        tokens = torch.arange(height, device=matrix.device)[:, None].expand_as(exact.classes).flatten()
        if dhidden is not None:
            product, unit, centre, weight = self.rounded_product(dhidden, rest.as_is, term.weight.unrounded(columns))
            corrections = Corrections(
                row_unit=row_unit,
                column_unit=unit,
                sums=required(rest.row_sums),
                centre=centre,
                rows=tokens,
                sources=exact.classes.clamp(min=0).flatten(),
                coefficients=exact.values.flatten(),
                operand=weight,
            )
            backend_for(dhidden, "matrix").correct(dhidden, product, corrections, columns.start > 0)
            del product, weight, corrections  # the workspace has room for one product at a time
        if dweight is not None:
            classes, order = torch.where(exact.classes < 0, width, exact.classes).flatten().sort(stable=True)
            product, unit, centre, hidden = self.rounded_product(dweight, rest.transposed, term.hidden)
            corrections = Corrections(
                row_unit=shared_unit,
                column_unit=unit,
                sums=required(rest.column_sums),
                centre=centre,
                rows=classes,
                sources=tokens[order],
                coefficients=(exact.values * factor[:, None]).flatten()[order],
                operand=hidden,
            )
            backend_for(dweight, "matrix").correct(dweight, product, corrections, adds)

    def rounded_product(
        self, out: Tensor, gradient: Tensor | None, operand: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The fp8 matmul of `gradient` by `operand`, less its mean row and in a unit for each column.

        Returns the product, those units, the mean row, and the operand made contiguous.
        """
        operand, gradient = operand.contiguous(), required(gradient)
        low, high = torch.aminmax(operand, dim=0)
        centre = operand.mean(0).float()
        unit = torch.maximum(high - centre, centre - low).clamp_(min=TINY) / E4M3_TOP
        cast = backend_for(out, "matrix").cast(operand, torch.float8_e4m3fn, centre=centre, column_scale=1 / unit)
        rounded, dtype = required(cast.transposed).t(), torch.bfloat16 if out.itemsize == 2 else torch.float32
        if gradient.is_cpu:
            product = gradient.new_empty((len(gradient), rounded.shape[1]), dtype=dtype)
            matmul(product, gradient, rounded, None, self.tiles.block)
        else:
            with STRICT_SUMS[torch.bfloat16]:
                product = scaled_matmul(gradient, rounded, dtype)
        return product, unit, centre, operand

    @classmethod
    def workspace_bytes(cls, problem: Problem, tile: Tile, has_factor: bool) -> int:
        rows, columns, hidden_size = padded(tile.rows), padded(tile.columns), padded(problem.hidden_size)
        gradient = rows * columns * 17 // 8  # in both layouts, with their sums
        operands_and_products = (rows + columns) * (hidden_size * 5 + 64)
        exact_terms = rows * (2 + problem.selected) * 128
        total = super().workspace_bytes(problem, tile, has_factor) + gradient + operands_and_products + exact_terms
        if problem.without_kernels:  # which makes fp32 temporaries of all those
            total += 12 * (rows * columns + (rows * (3 + problem.selected) + columns) * hidden_size)
        return total

    @classmethod
    def seconds(cls, problem: Problem, tile: Tile, casts_once: bool, into_buffer: bool) -> float:
        to_cast_and_correct = 6 * tile.rows * tile.columns + 16 * (tile.rows + tile.columns) * problem.hidden_size
        matmuls = cls.matmul_seconds(problem, tile, casts_once, into_buffer, itemsize=1)
        return costs.stream_seconds(problem.card, to_cast_and_correct) + matmuls
