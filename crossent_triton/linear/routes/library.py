"""PyTorch's matmul, and then the row maths, as for logits that a user gives."""

from torch import Tensor

from ...core import selection
from ...core.backend import backend_for, uses_kernels
from ...core.call import new_records, required
from ...kernels.arguments import Batch, Gradients, PerToken, Upstream
from ...logits import passes
from ...parallel import shards
from .. import costs, fp16
from ..backward import TileGradient
from ..matmul import matmul
from ..operands import Operands
from ..problem import SMALLEST_SIDE, Problem, Tile, ample_columns, padded
from ..tiles import Chunk, RowStatistics, tile_columns
from ..top_classes import top_classes
from .base import ColumnLimit, GradientRequest, Route

# The most tiles of a chunk whose records wait to be merged.
MERGED_AT_ONCE = 16


class LibraryRoute(Route):
    reuses_stored_tile = False
    takes_any_strides = True
    bits_depend_on_tiles = True

    def statistics(self, chunk: Chunk, found: RowStatistics, results: PerToken, stored: Tensor | None) -> None:
        if self.tiles.size.columns >= self.tiles.classes:
            batch = self.with_top_classes(self.batch(chunk, self.tiles.all_columns, stored), chunk, found)
            self.gather_selected(chunk, batch, found)
            passes.row_statistics(batch, self.call, found.records, results)
        else:
            self.merged_statistics(chunk, found, results)
        shards.all_reduce(found.selected_logits, self.tiles.group)

    def gradient(self, chunk: Chunk, columns: slice, request: GradientRequest) -> TileGradient:
        is_stored = request.stored is not None
        batch = self.tiles.batch(chunk.rows, columns, request.stored) if is_stored else self.batch(chunk, columns)
        if request.dprobabilities is not None:
            gradients = Gradients(probabilities=request.dprobabilities)
            self.write(gradients, batch, request.found, required(request.true_upstream))
        out = self.buffer_for_gradient(required(batch.logits), may_overwrite=not is_stored)
        return self.gradient_of(batch, request.found, request.upstream, out)

    def statistics_and_gradient(
        self, chunk: Chunk, found: RowStatistics, results: PerToken, upstream: Tensor, out: Tensor | None = None
    ) -> TileGradient:
        tiles, batch = self.tiles, self.with_top_classes(self.batch(chunk, self.tiles.all_columns), chunk, found)
        logits = required(batch.logits)
        self.gather_selected(chunk, batch, found)
        shards.all_reduce(found.selected_logits, tiles.group)
        if out is None:
            out = self.buffer_for_gradient(logits, may_overwrite=True)
        # One pass may have to be made again from the logits, so its gradient cannot take their place.
        if out is not logits and uses_kernels(logits) and tiles.group is None and not fp16.needs_row_factors(self.call):
            guess = passes.trusted_guess(upstream)
            _, verify = passes.statistics_and_gradient(batch, self.call, guess, 1.0, out, found.records, results)
            verify(upstream)
            return TileGradient(out)
        passes.row_statistics(batch, self.call, found.records, results)
        return self.gradient_of(batch, found, Upstream(dreduced=upstream), out)

    def logits(self, head: Operands, columns: slice, out: Tensor | None = None) -> Tensor:
        """Of a chunk's student or teacher."""
        tiles = self.tiles
        if out is None:
            dtype = required(self.call.request.logits_dtype)
            out = tiles.new_tile(dtype, len(head.main.hidden), columns.stop - columns.start)
        for term in head.terms:
            for span in tiles.matmul_spans(columns, term.weight.needs_copy):
                part = tile_columns(out, span, columns)
                plus: Tensor | None = part  # an adapter adds to what is there
                if term is head.main:
                    plus = None if head.bias is None else head.bias[span].to(out.dtype)
                matmul(part, term.hidden, term.weight.operand(span).t(), plus, tiles.block)
        return out

    def batch(self, chunk: Chunk, columns: slice, out: Tensor | None = None) -> Batch:
        """Make a tile's logits, the student's in `out` if that is given, and put its targets beside them."""
        teacher_logits = None if chunk.teacher is None else self.logits(chunk.teacher, columns)
        if (stored_logits := self.call.targets.stored_logits) is not None:
            teacher_logits = self.tiles.tokens.tile_of(stored_logits, chunk.rows, columns)
        return self.tiles.batch(chunk.rows, columns, self.logits(chunk.student, columns, out), teacher_logits)

    def with_top_classes(self, batch: Batch, chunk: Chunk, found: RowStatistics) -> Batch:
        """If the call asks for them, put the top classes of these whole rows in `found`. The first is the label."""
        classes, tiles = found.top_classes, self.tiles
        if classes is None:
            return batch
        classes.copy_(top_classes(required(batch.logits), classes.shape[1], tiles.place.first_class, tiles.group))
        if tiles.tokens.mask is not None:
            classes.masked_fill_(~tiles.tokens.mask[chunk.rows, None], -1)
        return batch._replace(labels=classes[:, 0].contiguous())

    def gather_selected(self, chunk: Chunk, batch: Batch, found: RowStatistics) -> None:
        """Add the logits of the selected classes that are in this tile to `found`, where they start at zero."""
        if found.selected_logits is not None:
            given = required(self.tiles.tokens.targets.selected)[chunk.rows]
            classes = given if found.top_classes is None else found.top_classes
            found.selected_logits.add_(selection.logits_of(required(batch.logits), classes, batch.first_class))

    def merged_statistics(self, chunk: Chunk, found: RowStatistics, results: PerToken) -> None:
        """Where a tile has only some classes: each gives a record a token, and those are merged."""
        tiles, objective, features, hidden = (
            self.tiles,
            self.call.objective,
            self.tiles.features,
            self.call.student.hidden,
        )
        backend, column_spans, targets = (
            backend_for(hidden),
            tiles.column_spans(),
            tiles.batch(chunk.rows, tiles.all_columns),
        )
        waiting = new_records(hidden, features, min(len(column_spans), MERGED_AT_ONCE), len(found.records))
        count = 0
        for columns in column_spans:
            batch = self.batch(chunk, columns)
            self.gather_selected(chunk, batch, found)
            backend.row_pass(batch, objective, features, records=waiting[count])
            del batch  # or two tiles would be alive at once
            count, is_last = count + 1, columns is column_spans[-1]
            if is_last or count == len(waiting):
                has_every_class = is_last and tiles.group is None
                own_results = results if has_every_class else None
                backend.merge(waiting[:count], targets, objective, features, None, found.records, own_results)
                waiting[0], count = found.records, 1
        if tiles.group is not None:
            shards.merge_records(found.records, targets, self.call, features, results=results)

    def buffer_for_gradient(self, logits: Tensor, may_overwrite: bool) -> Tensor:
        """The logits themselves if they may be overwritten and have the gradient's dtype, or else a new tile."""
        dtype = self.tiles.dtype
        return logits if may_overwrite and logits.dtype == dtype else self.tiles.new_tile(dtype, *logits.shape)

    def gradient_of(self, batch: Batch, found: RowStatistics, upstream: Upstream, out: Tensor) -> TileGradient:
        """From logits whose statistics are known."""
        factor = None
        if fp16.needs_row_factors(self.call):
            factor = fp16.row_factors(found.records, self.tiles.features)
            dloss = required(upstream.dreduced if upstream.dloss is None else upstream.dloss)
            upstream = Upstream(dloss=dloss / factor)
        self.write(Gradients(logits=out), batch, found, upstream)
        return TileGradient(out, factor)

    def write(self, gradients: Gradients, batch: Batch, found: RowStatistics, upstream: Upstream) -> None:
        backend_for(required(batch.logits)).row_pass(
            batch, self.call.objective, self.tiles.features, known=found.records, upstream=upstream, gradients=gradients
        )

    @classmethod
    def has_factor(cls, problem: Problem, from_stored: bool) -> bool:
        return problem.row_factors

    @classmethod
    def has_factor_in_forward(cls, problem: Problem) -> bool:
        return problem.row_factors

    @classmethod
    def forward_columns(cls, problem: Problem, rows: int, casts_once: bool, whole_rows: bool) -> ColumnLimit | None:
        return None if whole_rows or problem.needs_whole_rows else ColumnLimit(ample_columns(rows), SMALLEST_SIDE)

    @classmethod
    def statistics_bytes(cls, problem: Problem, tile: Tile, stores: bool) -> int:
        logits = 0 if stores else tile.rows * padded(tile.columns) * bytes_a_logit(problem)
        return logits + costs.row_maths_bytes(problem, tile)

    @classmethod
    def gradient_bytes(cls, problem: Problem, tile: Tile, from_stored: bool) -> int:
        overwrites_logits = not from_stored and problem.itemsize == problem.logits_itemsize
        gradient = 0 if overwrites_logits else tile.rows * padded(tile.columns) * problem.itemsize
        return gradient + cls.statistics_bytes(problem, tile, from_stored)

    @classmethod
    def statistics_and_gradient_bytes(cls, problem: Problem, tile: Tile) -> int:
        return cls.gradient_bytes(problem, tile, from_stored=False)

    @classmethod
    def statistics_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, stores: bool) -> float:
        logits = tile.rows * tile.columns * bytes_a_logit(problem)
        reading = costs.stream_seconds(problem.card, logits)
        return costs.forward_matmul_seconds(problem, tile, casts_once, logits) + reading

    @classmethod
    def gradient_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, from_stored: bool) -> float:
        entries = tile.rows * tile.columns
        writing = costs.stream_seconds(problem.card, entries * problem.itemsize)
        if from_stored:
            return writing + costs.stream_seconds(problem.card, entries * problem.logits_itemsize)
        return writing + cls.statistics_seconds(problem, tile, casts_once, stores=False)

    @classmethod
    def statistics_and_gradient_seconds(cls, problem: Problem, tile: Tile, casts_once: bool) -> float:
        return cls.gradient_seconds(problem, tile, casts_once, from_stored=False)


def bytes_a_logit(problem: Problem) -> int:
    """The student's, and the teacher's if those are made too."""
    return problem.logits_itemsize * (2 if problem.teacher_hidden_size else 1)
