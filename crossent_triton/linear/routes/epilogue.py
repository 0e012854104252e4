"""Our own matmul, whose epilogue turns logits into exponentials and their sums before they leave the accumulator.

There is no pass over the logits. `docs/kernel.md` has the maths, and `kernels/head/` the kernels.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ...core.backend import kernels
from ...core.call import Call, Scores, required
from ...core.layout import spans
from ...kernels.arguments import PerToken, Upstream
from ...kernels.tiling import ceil_div, matmul_tiling
from ...parallel import shards
from .. import costs
from ..backward import TileGradient
from ..head import Head
from ..operands import student_of
from ..problem import CAST_CLASSES, Problem, Tile, padded
from ..tiles import Chunk, RowStatistics, tile_columns
from .base import ColumnLimit, GradientRequest, Route
from .library import LibraryRoute

if TYPE_CHECKING:
    from ...kernels.head.launch import HeadKernels

# With more selected classes a token, gathering the head's rows for them would cost more than a pass over the logits.
MOST_SELECTED = 512


class EpilogueRoute(Route):
    reuses_stored_tile = True
    takes_any_strides = False
    bits_depend_on_tiles = False

    @classmethod
    def suits(cls, call: Call[Head]) -> bool:
        targets, request, student = call.targets, call.request, student_of(call)
        weight = student.main.weight
        is_bf16 = request.dtype == torch.bfloat16 and request.logits_dtype == torch.float32
        is_one_product = request.divergence is None and student.adapter is None
        is_against_labels = targets.probabilities is None and request.top_k is None and call.objective.smoothing is None
        selects_few = targets.selected is None or targets.selected.shape[1] <= MOST_SELECTED
        is_readable = weight.is_floats and weight.hidden_size % 8 == 0 and weight.hidden_size > 0
        return is_bf16 and is_one_product and is_against_labels and selects_few and is_readable

    @classmethod
    def can_read(cls, call: Call[Head]) -> bool:
        return student_of(call).main.weight.for_kernels() is not None

    @classmethod
    def for_backward(cls, dscores: Scores) -> type[Route]:
        return cls if dscores.entropy is None else LibraryRoute  # that gradient is not the exponentials times a factor

    def kernels_for(self, chunk: Chunk) -> HeadKernels:
        tiles, main = self.tiles, chunk.student.main
        batch = tiles.batch(chunk.rows, tiles.all_columns)
        return kernels("head").HeadKernels(
            main.hidden, chunk.student.bias, tiles.classes, batch, self.call.objective, tiles.features
        )

    def statistics(self, chunk: Chunk, found: RowStatistics, results: PerToken, stored: Tensor | None) -> None:
        tiles, weight, head = self.tiles, chunk.student.main.weight, self.kernels_for(chunk)
        whole_weight, assumed_max = required(weight.for_kernels()), required(found.assumed_max)
        # The label's logit stands in for the row's maximum, which is not known yet. Only one rank has that class.
        label_logits = head.label_logits(whole_weight, assumed_max)
        shards.all_reduce(assumed_max, tiles.group)
        if found.selected_logits is not None:
            classes = required(tiles.tokens.targets.selected)[chunk.rows]
            head.selected_logits(whole_weight, classes, found.selected_logits)
            shards.all_reduce(found.selected_logits, tiles.group)

        # One launch takes every class, unless the head has to be cast. Then each takes a multiple of `unit`.
        unit, partial = head.tiling.columns, head.new_partial_records()
        step = max(tiles.size.columns // unit, 1) * unit if weight.needs_cast else tiles.classes
        for span in spans(tiles.classes, step):
            out = None if stored is None else tile_columns(stored, span, tiles.all_columns)
            head.matmul(weight.operand(span), span, head.measured_from(assumed_max), out, partial)

        own_results = results if tiles.group is None else None
        head.finish(whole_weight, partial, label_logits, assumed_max, stored, found.records, own_results)
        if tiles.group is not None:
            shards.merge_records(found.records, head.batch, self.call, tiles.features, results=results)

    def gradient(self, chunk: Chunk, columns: slice, request: GradientRequest) -> TileGradient:
        head, found, weight = self.kernels_for(chunk), request.found, chunk.student.main.weight
        if request.stored is not None:
            assumed_max = required(found.assumed_max)
            factor, restore = head.make_gradient(
                request.stored, columns.start, found.records, assumed_max, request.upstream, request.largest_entry
            )
            return TileGradient(request.stored, factor, restore)
        coefficients = head.gradient_rows(found.records, request.upstream)
        matrix = self.tiles.new_tile(torch.bfloat16, len(found.records), columns.stop - columns.start)
        for span in self.tiles.matmul_spans(columns, weight.needs_cast, odd_apart=False):
            head.matmul(weight.operand(span), span, coefficients, tile_columns(matrix, span, columns), None)
        return TileGradient(matrix)

    def statistics_and_gradient(
        self, chunk: Chunk, found: RowStatistics, results: PerToken, upstream: Tensor
    ) -> TileGradient:
        stored = self.tiles.new_tile(torch.bfloat16, len(found.records), self.tiles.classes)
        self.statistics(chunk, found, results, stored)
        return self.gradient(chunk, self.tiles.all_columns, GradientRequest(found, Upstream(dreduced=upstream), stored))

    @classmethod
    def new_assumed_max(cls, records: Tensor) -> Tensor:
        return records.new_empty(records.shape[0], dtype=torch.float32)

    @classmethod
    def has_factor(cls, problem: Problem, from_stored: bool) -> bool:
        return from_stored

    @classmethod
    def has_factor_in_forward(cls, problem: Problem) -> bool:
        return True

    @classmethod
    def forward_columns(cls, problem: Problem, rows: int, casts_once: bool, whole_rows: bool) -> ColumnLimit | None:
        """Its launches fill in one stored tile together, so even whole rows can be made a slice at a time."""
        return ColumnLimit(CAST_CLASSES, 256) if problem.weight_copy.allocated and not casts_once else None

    @classmethod
    def forward_visit(cls, problem: Problem, tile: Tile) -> Tile:
        return Tile(tile.rows, max(problem.classes, 1))

    @classmethod
    def statistics_bytes(cls, problem: Problem, tile: Tile, stores: bool) -> int:
        """The partial records: one for each token and each of the kernel's tiles. They lack the target's four sums."""
        kernel_tiles = ceil_div(problem.classes, matmul_tiling(problem.card.arch, problem.hidden_size).columns)
        return tile.rows * kernel_tiles * max(problem.record_fields - 4, 2) * 4

    @classmethod
    def gradient_bytes(cls, problem: Problem, tile: Tile, from_stored: bool) -> int:
        if problem.arriving == "entropy":
            return LibraryRoute.gradient_bytes(problem, tile, from_stored=False)
        return 0 if from_stored else tile.rows * padded(tile.columns) * problem.itemsize

    @classmethod
    def statistics_and_gradient_bytes(cls, problem: Problem, tile: Tile) -> int:
        return cls.statistics_bytes(problem, tile, stores=True) + tile.rows * padded(problem.classes) * problem.itemsize

    @classmethod
    def statistics_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, stores: bool) -> float:
        visit = cls.forward_visit(problem, tile)
        slices = problem.classes / tile.columns if problem.weight_copy.allocated and not casts_once else 0
        stored = visit.rows * visit.columns * problem.itemsize if stores else 0
        return costs.forward_matmul_seconds(problem, visit, casts_once, stored) + slices * 4 * costs.SECONDS_PER_CALL

    @classmethod
    def gradient_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, from_stored: bool) -> float:
        """Unlike the bytes, this expects no gradient through the entropy, which trainers nearly always detach."""
        if from_stored:
            return 0
        return costs.forward_matmul_seconds(problem, tile, casts_once, tile.rows * tile.columns * problem.itemsize)

    @classmethod
    def statistics_and_gradient_seconds(cls, problem: Problem, tile: Tile, casts_once: bool) -> float:
        return cls.statistics_seconds(problem, tile, casts_once, stores=True)
