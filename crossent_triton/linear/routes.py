"""The two ways from a tile's operands to its statistics and its gradient. The strategies take either.

| Route    | Taken                                                                                           |
|----------|-------------------------------------------------------------------------------------------------|
| Epilogue | For bf16 on sm_90, with a head that a tensor descriptor can address                             |
| Library  | Otherwise, and for smoothing, probabilities, a teacher, an adapter, rounded logits, more selected  |
|          | than `MOST_SELECTED`, or a gradient through the entropy                                            |
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core import selection
from ..core.backend import backend_for, kernels, uses_kernels
from ..core.call import Call, new_records
from ..core.torch_internals import constant_when_compiling
from ..kernels.arguments import Gradients, PerToken, Upstream
from ..kernels.features import Features, mixing
from ..parallel import shards
from .precision import is_unbounded_in_fp16, row_factors, spans
from .tiles import Chunk, Gradient, Tiles

# With more, gathering the head's rows for them would cost more than a pass over the logits.
MOST_SELECTED = 512
# Tiles whose records wait to be merged.
MERGED_AT_ONCE = 16


class Rows(NamedTuple):
    """What forward finds out about each token, for backward."""

    records: Any
    assumed_max: Any = None  # what this shard's epilogue measures from
    selected_logits: Any = None

    def of(self, rows: slice) -> "Rows":
        return Rows(*(None if each is None else each[rows] for each in self))


class ForTarget(NamedTuple):
    """A probability target's gradient goes through no matmul, so it is made at the true upstream gradient."""

    gradient: Tensor
    upstream: Upstream


@constant_when_compiling
def has_epilogue(device: torch.device) -> bool:
    if device.type == "cuda":
        return (
            torch.cuda.is_available()
            and torch.version.hip is None
            and torch.cuda.get_device_capability(device) == (9, 0)
        )
    return device.type == "meta" or bool(kernels("head").supports(device))


def suits_epilogue(call: Call) -> bool:
    """By all that is known while tracing."""
    head, targets, request = call.student, call.targets, call.request
    return (
        request.dtype == torch.bfloat16 and request.logits_dtype == torch.float32 and request.divergence is None
        and targets.probabilities is None and call.objective.smoothing is None and head.adapter_weight is None
        and (targets.selected is None or targets.selected.shape[1] <= MOST_SELECTED)
        and head.weight.shape[1] % 8 == 0 and head.weight.shape[1] > 0
        and uses_kernels(head.hidden) and has_epilogue(head.hidden.device)
    )  # fmt: skip


def is_addressable(weight: Tensor) -> bool:
    return (
        len(weight) > 0
        and weight.stride(1) == 1
        and weight.stride(0) % 8 == 0
        and weight.stride(0) > 0
        and weight.data_ptr() % 16 == 0
    )


class Route:
    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.call, self.objective, self.features = tiles, tiles.call, tiles.call.objective, tiles.features
        self.group = tiles.call.request.process_group

    def complete(self, chunk: Chunk, records: Tensor, features: Features, known: Any, results: PerToken | None) -> None:
        batch = self.tiles.batch(chunk.rows, logits=chunk.student.hidden)
        shards.complete(records, batch, self.call, features, known, results)


class Library(Route):
    """The library's matmul with an fp32 result, then the row maths."""

    def batch(self, chunk: Chunk, columns: slice, out: Tensor | None = None) -> Any:
        teacher = None if chunk.teacher.hidden is None else self.tiles.logits(chunk.teacher, columns)
        return self.tiles.batch(chunk.rows, columns, self.tiles.logits(chunk.student, columns, out), teacher)

    def note_selected(self, chunk: Chunk, batch: Any, found: Rows) -> None:
        if found.selected_logits is not None:
            found.selected_logits.add_(
                selection.gathered(batch.logits, self.tiles.tokens.targets.selected[chunk.rows], batch.first_class)
            )

    def whole_rows(self, chunk: Chunk, batch: Any, found: Rows, results: PerToken) -> None:
        backend, features, known = backend_for(batch.logits), self.features, None
        self.note_selected(chunk, batch, found)
        for sweep in (features, mixing(features)) if features.mixture else (features,):
            last = sweep.mixing or not sweep.mixture
            records = found.records if last else torch.empty_like(found.records)
            direct = results if last and self.group is None else PerToken()
            backend.row_pass(batch, self.objective, sweep, known=known, records=records, results=direct)
            if self.group is not None:
                self.complete(chunk, records, sweep, known, results if last else None)
            known = records

    def in_tiles(self, chunk: Chunk, found: Rows, results: PerToken) -> None:
        backend, column_spans, filled = backend_for(chunk.student.hidden), self.tiles.column_spans(), 0
        parts = new_records(
            chunk.student.hidden, self.features, min(len(column_spans), MERGED_AT_ONCE), len(found.records)
        )
        for columns in column_spans:
            batch = self.batch(chunk, columns)
            self.note_selected(chunk, batch, found)
            backend.row_pass(batch, self.objective, self.features, records=parts[filled])
            del batch
            filled, last = filled + 1, columns is column_spans[-1]
            if last or filled == len(parts):
                direct = results if last and self.group is None else None
                backend.merge(
                    parts[:filled],
                    self.tiles.batch(chunk.rows),
                    self.objective,
                    self.features,
                    None,
                    found.records,
                    direct,
                )
                parts[0], filled = found.records, 1
        if self.group is not None:
            self.complete(chunk, found.records, self.features, None, results)

    def statistics(self, chunk: Chunk, found: Rows, results: PerToken, stored: Tensor | None) -> None:
        if self.tiles.tile.columns >= self.tiles.classes:
            self.whole_rows(chunk, self.batch(chunk, slice(0, self.tiles.classes), stored), found, results)
        else:
            self.in_tiles(chunk, found, results)
        shards.all_reduce(found.selected_logits, self.group)

    def gradient_of(self, batch: Any, found: Rows, upstream: Upstream, kept: bool) -> Gradient:
        matrix, factor = batch.logits, None
        if kept or matrix.dtype != self.tiles.dtype:
            matrix = self.tiles.new_tile(self.tiles.dtype, *matrix.shape)
        if is_unbounded_in_fp16(self.call):
            factor = row_factors(found.records, self.features)
            upstream = Upstream(dloss=(upstream.dreduced if upstream.dloss is None else upstream.dloss) / factor)
        self.write(Gradients(matrix), batch, found, upstream)
        return Gradient(matrix, factor)

    def write(self, gradients: Gradients, batch: Any, found: Rows, upstream: Upstream) -> None:
        backend_for(batch.logits).row_pass(
            batch, self.objective, self.features, known=found.records, upstream=upstream, gradients=gradients
        )

    def gradient(
        self,
        chunk: Chunk,
        columns: slice,
        found: Rows,
        upstream: Upstream,
        stored: Any,
        largest: Any,
        for_target: ForTarget | None,
    ) -> Gradient:
        batch = self.batch(chunk, columns) if stored is None else self.tiles.batch(chunk.rows, columns, stored)
        if for_target is not None:
            self.write(Gradients(None, for_target.gradient), batch, found, for_target.upstream)
        return self.gradient_of(batch, found, upstream, stored is not None)

    def both(self, chunk: Chunk, found: Rows, results: PerToken, dloss: Tensor) -> Gradient:
        """Statistics, and the gradient for `dloss` at every token."""
        batch, features, known = self.batch(chunk, slice(0, self.tiles.classes)), self.features, None
        # A speculation that fails is made again from the logits, so it needs a buffer of its own.
        can_speculate = uses_kernels(batch.logits) and batch.logits.dtype != self.tiles.dtype
        if not can_speculate or self.group is not None or is_unbounded_in_fp16(self.call):
            self.whole_rows(chunk, batch, found, results)
            return self.gradient_of(batch, found, Upstream(dloss), kept=False)
        if features.mixture:
            kernels().row_pass(batch, self.objective, features, records=(known := torch.empty_like(found.records)))
            features = mixing(features)
        matrix, latest = (
            self.tiles.new_tile(self.tiles.dtype, *batch.logits.shape),
            torch.stack([dloss, torch.ones_like(dloss)]),
        )
        _, verify = kernels().speculate(
            batch, self.objective, features, latest, 1.0, matrix, known, found.records, results
        )
        verify(dloss)
        return Gradient(matrix)


class Epilogue(Route):
    """Our own matmul, which leaves exponentials and their sums. There is no pass over the logits."""

    def slices(self, columns: slice) -> Any:
        """Of the head, in bf16."""
        weight, unit = (
            self.tiles.student.weight,
            kernels("head").tiling_of(*self.tiles.student.weight.shape[::-1]).columns,
        )
        step = columns.stop if weight.dtype == torch.bfloat16 else max(self.tiles.tile.columns // unit, 1) * unit
        return ((span, weight[span].to(torch.bfloat16)) for span in spans(columns.stop, step, columns.start))

    def statistics(self, chunk: Chunk, found: Rows, results: PerToken, stored: Tensor | None) -> None:
        launches, head, batch = kernels("head"), chunk.student, self.tiles.batch(chunk.rows)
        operands = head.hidden, head.weight, head.bias, batch.first_class, self.objective
        launches.selected_logits(
            label_logits := torch.empty_like(found.assumed_max), found.assumed_max, batch.labels, *operands
        )
        shards.all_reduce(found.assumed_max, self.group)
        if found.selected_logits is not None:
            launches.selected_logits(
                found.selected_logits, None, self.tiles.tokens.targets.selected[chunk.rows], *operands
            )
            shards.all_reduce(found.selected_logits, self.group)
        launches.statistics(
            head.hidden,
            head.weight,
            self.slices(slice(0, self.tiles.classes)),
            head.bias,
            label_logits,
            found.assumed_max,
            stored,
            batch,
            self.objective,
            self.features,
            found.records,
            results if self.group is None else None,
        )
        if self.group is not None:
            self.complete(chunk, found.records, self.features, None, results)

    def gradient(
        self,
        chunk: Chunk,
        columns: slice,
        found: Rows,
        upstream: Upstream,
        stored: Any,
        largest: Any,
        for_target: ForTarget | None,
    ) -> Gradient:
        """`largest` is the size of any entries that will be written over each row of it."""
        launches, head, classes = kernels("head"), chunk.student, self.tiles.classes
        batch = self.tiles.batch(chunk.rows)
        of_rows = found.records, upstream, batch, self.objective, self.features, classes
        if stored is not None:
            return Gradient(stored, *launches.factors(stored, columns.start, found.assumed_max, largest, *of_rows))
        rows = launches.recomputing_rows(*of_rows)
        matrix = self.tiles.new_tile(torch.bfloat16, len(head.hidden), columns.stop - columns.start)
        for part, within in self.tiles.slices(columns, head.weight.dtype != torch.bfloat16, odd_apart=False):
            launches.matmul(
                head.hidden,
                head.weight[part].to(torch.bfloat16),
                None if head.bias is None else head.bias[part],
                part.start,
                classes,
                rows,
                matrix[:, within],
                None,
                batch,
                self.objective,
                self.features,
            )
        return Gradient(matrix)

    def both(self, chunk: Chunk, found: Rows, results: PerToken, dloss: Tensor) -> Gradient:
        stored = self.tiles.new_tile(torch.bfloat16, len(found.assumed_max), self.tiles.classes)
        self.statistics(chunk, found, results, stored)
        return self.gradient(chunk, slice(0, self.tiles.classes), found, Upstream(dloss), stored, None, None)
