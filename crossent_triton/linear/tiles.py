"""One pass over a call's logits, forward or backward, cut into tiles: the operands and the targets of each."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call, batch_of, required
from ..core.layout import sliced, spans
from ..kernels.arguments import Batch, PerToken, Upstream
from .head import Head, without_padding
from .operands import Operands, Term, operands_of
from .plan import Plan
from .problem import CAST_CLASSES, SMALLEST_SIDE, Tile, padded
from .tokens import Tokens


class Chunk(NamedTuple):
    """Some of the taken tokens: both heads' operands, with the hidden states of these `rows` alone."""

    rows: slice
    student: Operands
    teacher: Operands | None


class RowStatistics(NamedTuple):
    """What forward finds out about each token, and saves for backward."""

    records: Tensor
    assumed_max: Tensor | None = None  # the logit from which the epilogue route has measured its exponentials
    selected_logits: Tensor | None = None
    top_classes: Tensor | None = None  # the selected classes, if the call has to find them


def of_rows[Fields: (PerToken, Upstream, RowStatistics)](fields: Fields, rows: slice) -> Fields:
    """The same fields for some tokens. A 0-d tensor is for every token, and stays as it is."""
    return type(fields)._make([x if x is None or x.dim() == 0 else sliced(x, rows) for x in fields])


class Tiles:
    """Throughout, `rows` are counted among the taken tokens, and `columns` among this rank's `classes`."""

    def __init__(self, call: Call[Head], plan: Plan, size: Tile) -> None:
        self.call, self.size, self.place, self.classes = call, size, plan.place, plan.place.classes
        self.tokens, self.features, self.group = Tokens(call, plan.tokens), call.features, call.request.process_group
        self.dtype = required(call.request.dtype)  # of the matmuls, and so of a tile's gradient
        self.block = max(min(size), SMALLEST_SIDE)  # the most that a matmul may widen at once, on each side
        casts_once, teacher_dtype = plan.schedule.casts_once, call.request.teacher_dtype
        self.student, self.teacher = self.prepared(call.student, self.dtype, casts_once), None
        if call.teacher is not None:
            self.teacher = self.prepared(call.teacher, required(teacher_dtype), casts_once)
        self.all_rows, self.all_columns = slice(0, self.tokens.count), slice(0, self.classes)

    def prepared(self, head: Head, dtype: torch.dtype, casts_once: bool) -> Operands:
        """A head's operands for this rank's classes, with the copies that are made once for all tiles."""
        operands = operands_of(without_padding(head, self.classes), dtype)
        if operands.bias is not None:
            operands = operands._replace(bias=operands.bias.contiguous())
        if casts_once:
            operands = operands._replace(main=Term(operands.main.hidden, operands.main.weight.cast_whole()))
        return operands

    def row_spans(self) -> list[slice]:
        return spans(self.tokens.count, self.size.rows)

    def column_spans(self) -> list[slice]:
        """An empty shard has one all the same, because it takes part in every collective."""
        return spans(self.classes, self.size.columns) or [slice(0, 0)]

    def new_tile(self, dtype: torch.dtype, rows: int, columns: int) -> Tensor:
        """Its rows are padded, so that each starts aligned for cuBLAS and for the kernels."""
        tile = self.call.student.hidden.new_empty((rows, padded(columns)), dtype=dtype)
        return tile if tile.shape[1] == columns else tile[:, :columns]

    def chunk(self, rows: slice) -> Chunk:
        def of_term(term: Term) -> Term:
            return Term(self.tokens.hidden_rows(term.hidden, rows, term.weight.operand_dtype), term.weight)

        def of_head(head: Operands) -> Operands:
            return Operands(of_term(head.main), None if head.adapter is None else of_term(head.adapter), head.bias)

        return Chunk(rows, of_head(self.student), None if self.teacher is None else of_head(self.teacher))

    def batch(
        self, rows: slice, columns: slice, logits: Tensor | None = None, teacher_logits: Tensor | None = None
    ) -> Batch:
        """A tile's targets, with its logits if they are given, as the row maths takes them."""
        targets = self.tokens.targets
        if rows != self.all_rows:
            per_token = {name: getattr(targets, name) for name in ("labels", "token_weights", "temperatures")}
            targets = targets._replace(**{name: each[rows] for name, each in per_token.items() if each is not None})
        if targets.probabilities is not None and logits is not None:  # they are read only beside logits
            targets = targets._replace(probabilities=self.tokens.tile_of(targets.probabilities, rows, columns))
        if targets.class_weights is not None:
            targets = targets._replace(class_weights=targets.class_weights[columns])
        return batch_of(targets, logits, teacher_logits, self.place.first_class + columns.start, self.place.vocabulary)

    def matmul_spans(self, columns: slice, copies_weight: bool, odd_apart: bool = True) -> list[slice]:
        """A tile's `columns`, cut into those of one matmul each. If slices of the head are copied, they are kept small.

        With `odd_apart`, they are `aligned_spans`.
        """
        step = min(CAST_CLASSES, self.size.columns) if copies_weight else self.classes + 1
        return aligned_spans(columns, step) if odd_apart else spans(columns.stop, step, columns.start)


def aligned_spans(columns: slice, step: int) -> list[slice]:
    """`columns` in steps, but with the last few that make no multiple of 8 apart.

    One unaligned size would put a whole matmul on a slow cuBLAS kernel.
    """
    end = columns.stop - (columns.stop - columns.start) % 8
    return spans(end, step, columns.start) + spans(columns.stop, 8, end)


def tile_columns(tile: Tensor, span: slice, columns: slice) -> Tensor:
    """The part of a `tile` of these `columns` that has the classes of `span`."""
    return tile if span == columns else tile[:, span.start - columns.start : span.stop - columns.start]
