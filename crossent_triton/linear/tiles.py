"""The operands of one call, cut into tiles: the library's matmuls for a tile's logits and for its gradient."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.backend import backend_for
from ..core.call import Call, Head, batch_of
from ..kernels.arguments import Batch, PerToken, Upstream
from . import fp8, precision
from .plans import SLICE_CLASSES, SMALLEST_CHUNK, Plan, Tile, padded
from .precision import spans
from .tokens import Tokens, tile_of


class Place(NamedTuple):
    """This rank's classes among all of them, and the route that every rank takes."""

    first_class: int
    vocabulary: int
    widest: int
    classes: int
    epilogue: int


class Chunk(NamedTuple):
    """Both heads, with the hidden states of some rows."""

    rows: slice
    student: Head
    teacher: Head


class Gradient(NamedTuple):
    """Of a tile of logits: `matrix`, with each row times its `factor` if there is one."""

    matrix: Tensor
    factor: Tensor | None = None
    restore: Callable[[], None] | None = None  # to call after the matmuls, if the matrix is kept for another backward


def of_rows[Fields: (PerToken, Upstream)](fields: Fields, rows: slice) -> Fields:
    return type(fields)._make(each[rows] if each is not None and each.dim() else each for each in fields)


def terms(head: Head) -> list[tuple[Tensor, Tensor]]:
    """The pairs of hidden states and weights whose products add up to the logits."""
    return [(head.hidden, head.weight), (head.adapter_hidden, head.adapter_weight)][
        : 1 + (head.adapter_weight is not None)
    ]


def needs_copy(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether a matmul in `dtype` cannot read a head where it lies. The library reads by rows or by columns."""
    if weight.dtype != dtype:
        return True
    if weight.is_contiguous():
        return False
    (classes, size), (class_stride, stride) = weight.shape, weight.stride()
    return not ((stride == 1 and class_stride >= size) or (class_stride == 1 and stride >= classes))


class Tiles:
    """`rows` and `columns` are always a tile's, among the counted tokens and this shard's `classes`."""

    def __init__(self, call: Call, tokens: Tokens, place: Place, plan: Plan, tile: Tile) -> None:
        self.call, self.tokens, self.plan, self.tile = call, tokens, plan, tile
        self.place, self.classes = place, place.classes
        self.dtype: Any = call.request.dtype
        self.features, self.side = call.features, max(min(tile), SMALLEST_CHUNK)
        self.student, self.teacher = (
            self.cut(call.student, self.dtype),
            self.cut(call.teacher, call.request.teacher_dtype),
        )
        self.matrices = backend_for(call.student.hidden, "matrix")

    def cut(self, head: Head, dtype: Any) -> Head:
        if head.weight is None:
            return head
        weight, bias, adapter = (
            None if x is None else x[: self.classes] for x in (head.weight, head.bias, head.adapter_weight)
        )
        if self.plan.casts_once and needs_copy(weight, dtype):  # type: ignore[arg-type]
            weight = weight.to(dtype, copy=True)  # type: ignore[union-attr]
        return head._replace(weight=weight, bias=None if bias is None else bias.contiguous(), adapter_weight=adapter)

    def row_spans(self) -> Iterator[slice]:
        return spans(self.tokens.count, self.tile.rows)

    def column_spans(self) -> list[slice]:
        """An empty shard has one all the same, because it takes part in every collective."""
        return list(spans(self.classes, self.tile.columns)) or [slice(0, 0)]

    def new_tile(self, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        """Its rows are padded, so that each starts aligned for cuBLAS and for the kernels."""
        return self.student.hidden.new_empty((rows, padded(columns)), dtype=dtype)[:, :columns]

    def chunk(self, rows: slice) -> Chunk:
        def of(head: Head, dtype: Any) -> Head:
            hidden, adapter = (self.tokens.chunk(each, rows, dtype) for each in (head.hidden, head.adapter_hidden))
            return head._replace(hidden=hidden, adapter_hidden=adapter)

        return Chunk(rows, of(self.student, self.dtype), of(self.teacher, self.call.request.teacher_dtype))

    def batch(self, rows: slice, columns: slice | None = None, logits: Any = None, teacher: Any = None) -> Batch:
        """Of these `columns`, or else of the whole shard."""
        columns, targets = columns or slice(0, self.classes), self.tokens.targets
        per_token = {name: getattr(targets, name) for name in ("labels", "token_weights", "temperatures")}
        targets = targets._replace(**{name: each[rows] for name, each in per_token.items() if each is not None})
        if targets.probabilities is not None and logits is not None:  # they are read only beside logits
            targets = targets._replace(probabilities=tile_of(targets.probabilities, rows, columns))
        if targets.class_weights is not None:
            targets = targets._replace(class_weights=targets.class_weights[columns])
        return batch_of(targets, logits, teacher, self.place.first_class + columns.start, self.place.vocabulary)

    def slices(self, columns: slice, casting: bool, odd_apart: bool = True) -> Iterator[tuple[slice, slice]]:
        """Parts of a tile's classes, as (in the head, in the tile).

        An odd last few go separately: one unaligned size would put the whole matmul on a slow cuBLAS kernel.
        """
        aligned = columns.stop - (columns.stop - columns.start) % 8 * odd_apart
        step = min(SLICE_CLASSES, self.tile.columns) if casting else self.classes + 1
        for part in (*spans(aligned, step, columns.start), *spans(columns.stop, 8, aligned)):
            yield part, slice(part.start - columns.start, part.stop - columns.start)

    def logits(self, head: Head, columns: slice, out: Tensor | None = None) -> Tensor:
        """Of a chunk's student or teacher."""
        if out is None:
            out = self.new_tile(self.call.request.logits_dtype, len(head.hidden), columns.stop - columns.start)  # type: ignore[arg-type]
        for index, (hidden, weight) in enumerate(terms(head)):
            for part, within in self.slices(columns, needs_copy(weight, hidden.dtype)):
                tile = out[:, within]
                plus = tile if index else None if head.bias is None else head.bias[part].to(out.dtype)
                precision.matmul(tile, hidden, weight[part].to(hidden.dtype).t(), plus, self.side)
        return out

    def backpropagate(self, gradient: Gradient, chunk: Chunk, columns: slice, sums: Head, exact: Tensor | None) -> None:
        """Add a tile's share to the gradients, or set those that it is the first for.

        Those of the hidden states span all tokens, and are left short of the factor. The rest span the tile's classes.
        `exact` are classes whose entries fp8 must not round.
        """
        matrix, factor, rows = gradient.matrix, gradient.factor, chunk.rows
        wanted: Any = [(sums.hidden, sums.weight), (sums.adapter_hidden, sums.adapter_weight)]
        for index, ((hidden, weight), (all_rows, dweight)) in enumerate(
            zip(terms(chunk.student), wanted, strict=False)
        ):
            dhidden: Any = None if all_rows is None else all_rows[rows]
            if matrix.shape[1] == 0:
                dhidden = None if dhidden is None else dhidden.zero_()
            elif index == 0 and self.call.request.backward_dtype is not None:
                first_class, adds = self.place.first_class + columns.start, (columns.start > 0, rows.start > 0)
                fp8.backpropagate(
                    matrix, factor, exact, first_class, hidden, weight[columns], dhidden, dweight, adds, self.side
                )
            else:
                for part, within in self.slices(columns, needs_copy(weight, self.dtype)) if dhidden is not None else ():
                    plus = dhidden if part.start else None
                    precision.matmul(dhidden, matrix[:, within], weight[part].to(self.dtype), plus, self.side)
                if dweight is not None:
                    self.add_transposed(dweight, gradient, hidden, columns, rows.start > 0)
        if sums.bias is not None:
            # As a matmul, whose one useful column of eight keeps it aligned.
            totals = sums.bias.new_empty((matrix.shape[1], 8))
            self.add_transposed(totals, gradient, matrix.new_ones((len(matrix), 8)), columns, False)
            sums.bias.add_(totals[:, 0]) if rows.start else sums.bias.copy_(totals[:, 0])

    def add_transposed(self, out: Tensor, gradient: Gradient, hidden: Tensor, columns: slice, adds: bool) -> None:
        if gradient.factor is not None:
            self.matrices.scale_rows(scaled := torch.empty_like(hidden), hidden, gradient.factor)
            hidden = scaled
        for _, within in self.slices(columns, casting=False):
            total = out[within]
            precision.matmul(total, gradient.matrix[:, within].t(), hidden, total if adds else None, self.side)
