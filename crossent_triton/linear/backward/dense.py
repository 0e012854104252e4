"""The exact backward matmuls, in the operands' dtype: `dhidden = G @ weight` and `dweight = G.T @ hidden`."""

from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...core.backend import backend_for
from ...core.layout import sliced
from ...core.options import Request
from ...core.plain.matrix import piece_size
from .. import costs
from ..head import HeadGradients
from ..matmul import matmul
from ..operands import Term
from ..problem import Problem, Tile, padded
from ..tiles import Chunk, Tiles, tile_columns


class TileGradient(NamedTuple):
    """The gradient G of a tile of logits: `matrix`, with each row times its `factor` if there is one."""

    matrix: Tensor
    factor: Tensor | None = None
    restore: Callable[[], None] | None = None  # to call after the matmuls, if the matrix is kept for another backward
    selected: Tensor | None = None  # each token's selected classes, whose entries an approximation has to keep exact


class DenseBackward:
    """An approximation subclasses this, to override `multiply_main` and the costs. Adapter and bias stay exact."""

    prefers_whole_rows: ClassVar[bool] = False  # whether a tile of all classes is worth its memory
    always_widens_on_cpu: ClassVar[bool] = False  # whether its matmuls take fp32 blocks there, whatever the operands

    def __init__(self, tiles: Tiles, through_logsumexp: bool = False) -> None:
        """`through_logsumexp` says that a gradient has arrived at that statistic."""
        self.tiles, self.through_logsumexp = tiles, through_logsumexp

    @classmethod
    def check(cls, request: Request, device: torch.device) -> None:
        """Raise if this way cannot serve the request."""

    def multiply(self, gradient: TileGradient, chunk: Chunk, columns: slice, sums: HeadGradients) -> None:
        """Add a tile's share to `sums`, or set those that it is the first tile to reach.

        Sums by token span all taken tokens, and are left for the caller to multiply by `gradient.factor`, which is the
        same in every tile of a row. Sums by class span this tile's `columns` alone.
        """
        rows, student = chunk.rows, chunk.student
        if columns.stop == columns.start:  # a shard without classes
            for total in sums.by_token().values():
                total[rows].zero_()
            return
        dhidden = None if sums.hidden is None else sliced(sums.hidden, rows)
        adds = rows.start > 0 or self.tiles.call.request.weight_grad is not None
        self.multiply_main(gradient, student.main, columns, dhidden, sums.weight, adds)
        if student.adapter is not None:
            dhidden = None if sums.adapter_hidden is None else sliced(sums.adapter_hidden, rows)
            self.multiply_exactly(gradient, student.adapter, columns, dhidden, sums.adapter_weight, rows.start > 0)
        if sums.bias is not None:
            # The columns' sums, as a matmul by ones. Eight columns of them keep it aligned.
            ones, totals = gradient.matrix.new_ones((len(gradient.matrix), 8)), sums.bias.new_empty((len(sums.bias), 8))
            self.transposed_product(totals, gradient, ones, columns, adds=False)
            if rows.start == 0:
                sums.bias.copy_(totals[:, 0])
            else:
                sums.bias.add_(totals[:, 0])

    def multiply_exactly(
        self,
        gradient: TileGradient,
        term: Term,
        columns: slice,
        dhidden: Tensor | None,
        dweight: Tensor | None,
        adds: bool,
    ) -> None:
        """Both matmuls of one term, for a tile of these `columns`. Unless it `adds`, it overwrites `dweight`."""
        if dhidden is not None:
            for span in self.tiles.matmul_spans(columns, term.weight.needs_copy):
                so_far = dhidden if span.start > 0 else None
                part = tile_columns(gradient.matrix, span, columns)
                matmul(dhidden, part, term.weight.operand(span), so_far, self.tiles.block)
        if dweight is not None:
            self.transposed_product(dweight, gradient, term.hidden, columns, adds)

    multiply_main = multiply_exactly  # for the head's own weight

    def transposed_product(
        self, out: Tensor, gradient: TileGradient, hidden: Tensor, columns: slice, adds: bool
    ) -> None:
        """`G.T @ hidden`, written or added to `out`. The rows' factors go on `hidden`, which is the smaller."""
        hidden = self.times_factors(hidden, gradient)
        for span in self.tiles.matmul_spans(columns, copies_weight=False):
            total = sliced(out, slice(span.start - columns.start, span.stop - columns.start))
            part = tile_columns(gradient.matrix, span, columns)
            matmul(total, part.t(), hidden, total if adds else None, self.tiles.block)

    @staticmethod
    def times_factors(hidden: Tensor, gradient: TileGradient) -> Tensor:
        if gradient.factor is None:
            return hidden
        scaled = torch.empty_like(hidden)
        backend_for(hidden, "matrix").scale_rows(scaled, hidden, gradient.factor)
        return scaled

    # What the planner asks:

    @classmethod
    def for_tile(cls, problem: Problem, tile: Tile) -> "type[DenseBackward]":
        """The way that such tiles are really multiplied back. An approximation may not be worth its cost there."""
        return cls

    @classmethod
    def workspace_bytes(cls, problem: Problem, tile: Tile, has_factor: bool) -> int:
        """What `multiply` allocates."""
        scaled_hidden = padded(tile.rows) * problem.trained_hidden_size * problem.itemsize if has_factor else 0
        bias = padded(tile.columns) * 16 * problem.sum_itemsize if problem.needs_bias else 0
        total = scaled_hidden + bias
        if problem.without_kernels:  # which scales rows a piece at a time
            piece = max(piece_size(max(problem.tokens, problem.classes) * problem.hidden_size), problem.hidden_size)
            total += 3 * problem.sum_itemsize * piece
        return total

    @classmethod
    def bytes_between_tiles(cls, problem: Problem, tile: Tile) -> int:
        """The part of `workspace_bytes` that is still held while the next tile is made."""
        return 0

    @classmethod
    def seconds(cls, problem: Problem, tile: Tile, casts_once: bool, into_buffer: bool) -> float:
        """Of `multiply`. `into_buffer` says that the weights' gradient is added to an fp32 sum."""
        return cls.matmul_seconds(problem, tile, casts_once, into_buffer, problem.itemsize)

    @staticmethod
    def matmul_seconds(problem: Problem, tile: Tile, casts_once: bool, into_buffer: bool, itemsize: int) -> float:
        """Of the two matmuls alone, with operands of `itemsize`."""
        entries, hidden_size, trained, seconds = (
            tile.rows * tile.columns,
            problem.hidden_size,
            problem.trained_hidden_size,
            0.0,
        )
        if problem.has_gradient_by_token:
            moved = (entries + tile.columns * hidden_size) * itemsize + 8 * tile.rows * hidden_size
            seconds += costs.cast_seconds(problem, tile.columns, casts_once)
            seconds += costs.matmul_seconds(problem.card, tile, hidden_size, itemsize, moved)
        if trained:
            written = tile.columns * trained * (8 if into_buffer else problem.itemsize)
            moved = (entries + tile.rows * trained) * itemsize + written
            exposed = costs.EXPOSED_WHEN_ADDING if into_buffer else costs.EXPOSED
            seconds += costs.matmul_seconds(problem.card, tile, trained, itemsize, moved, exposed)
        return seconds
