"""One tile of logits: its three matmuls, and its passage through the row maths."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..backend import rows_for
from ..kernels.arguments import Batch, Gradients
from ..request import Request
from .matmul import Arithmetic, spans
from .planner import SLICE_CLASSES, SMALLEST_CHUNK, Plan, padded
from .tokens import Tokens


class Tiles:
    """The operands of one call and the plan that cuts them up. `rows` and `columns` are always a tile's."""

    def __init__(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        class_weights: Tensor | None,
        first_class: Tensor | None,
        tokens: Tokens,
        request: Request,
        plan: Plan,
        dtype: torch.dtype,
        logits_dtype: torch.dtype,
    ) -> None:
        self.hidden, self.bias, self.class_weights, self.first_class = hidden, bias, class_weights, first_class
        self.tokens, self.request, self.plan, self.dtype, self.logits_dtype = tokens, request, plan, dtype, logits_dtype
        self.weight = weight.to(dtype) if plan.casts_once else weight
        self.classes = weight.shape[0]
        self.arithmetic = Arithmetic(max(min(plan.token_chunk, plan.class_chunk), SMALLEST_CHUNK))

    def row_spans(self) -> Iterator[slice]:
        return spans(self.tokens.count, self.plan.token_chunk)

    def column_spans(self) -> list[slice]:
        """An empty shard has one all the same, because it takes part in every collective."""
        return list(spans(self.classes, self.plan.class_chunk)) or [slice(0, 0)]

    def new_tile(self, dtype: torch.dtype, classes: int | None = None) -> Tensor:
        """Its rows are padded, so that each starts aligned for cuBLAS and for the kernel."""
        columns = min(self.plan.class_chunk, self.classes) if classes is None else classes
        return self.hidden.new_empty((min(self.plan.token_chunk, self.tokens.count), padded(columns)), dtype=dtype)

    def new_gradient_tile(self) -> Tensor | None:
        """None where the gradient replaces the logits."""
        return None if self.logits_dtype == self.dtype else self.new_tile(self.dtype)

    def hidden_chunk(self, rows: slice) -> Tensor:
        return self.tokens.hidden_chunk(self.hidden, rows, self.dtype)

    def slices(self, columns: slice, casting: bool) -> Iterator[tuple[slice, slice]]:
        """Parts of a tile's classes, as (in the head, in the tile).

        An odd last few go separately: one unaligned size would put the whole matmul on a slow cuBLAS kernel.
        """
        aligned = columns.stop - (columns.stop - columns.start) % 8
        step = SLICE_CLASSES if casting and self.weight.dtype != self.dtype else self.classes + 1
        for part in (*spans(aligned, step, columns.start), *spans(columns.stop, 8, aligned)):
            yield part, slice(part.start - columns.start, part.stop - columns.start)

    def logits(self, buffer: Tensor, chunk: Tensor, columns: slice) -> Tensor:
        tile = buffer[: len(chunk), : columns.stop - columns.start]
        for part, within in self.slices(columns, casting=True):
            bias = None if self.bias is None else self.bias[part].to(tile.dtype)
            self.arithmetic.matmul(tile[:, within], chunk, self.weight[part].to(self.dtype).t(), bias)
        return tile

    def sweep(self, tile: Tensor, rows: slice, columns: slice, **outputs: Any) -> None:
        first_class = self.first_class
        if tile.shape[1] < self.classes:
            start = tile.new_full((), columns.start, dtype=torch.int64)
            first_class = start if first_class is None else start + first_class
        weights = None if self.class_weights is None else self.class_weights[columns]
        batch = Batch(tile, self.tokens.labels[rows], None, weights, first_class)
        rows_for(tile).sweep(batch, self.request.objective, extras=self.request.extras, **outputs)

    def gradient(self, buffer: Tensor | None, tile: Tensor, rows: slice, columns: slice, **arguments: Any) -> Tensor:
        gradient = tile if buffer is None else buffer[: tile.shape[0], : tile.shape[1]]
        self.sweep(tile, rows, columns, gradients=Gradients(gradient), **arguments)
        return gradient

    def backpropagate(
        self,
        gradient: Tensor,
        chunk: Tensor,
        rows: slice,
        columns: slice,
        for_hidden: Tensor | None,
        for_weight: Tensor | None,
        for_bias: Tensor | None,
    ) -> None:
        """Add a tile's share to the gradients. The last two span its classes, and the first chunk sets `for_weight`."""
        if for_hidden is not None:
            total = for_hidden[rows]
            for part, within in self.slices(columns, casting=True):
                self.arithmetic.matmul(total, gradient[:, within], self.weight[part].to(self.dtype), total)
        if for_weight is not None:
            for _, within in self.slices(columns, casting=False):
                total = for_weight[within]
                self.arithmetic.matmul(total, gradient[:, within].t(), chunk, total if rows.start else None)
        if for_bias is not None:
            self.arithmetic.add_column_sums(for_bias, gradient)
