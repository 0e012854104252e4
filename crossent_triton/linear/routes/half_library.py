"""The library route for half-precision operands, whose fp32 logits are too large to keep until backward.

What it stores instead is their gradient for an upstream gradient of 1 at each token, in the operands' dtype. For class
indices those are the probabilities. As with the epilogue's exponentials, backward only has to find a factor a row.
fp16 lacks the range for such factors, so there it stores only for a reduced loss, whose tokens all share one.
"""

import torch
from torch import Tensor

from ...core import selection
from ...core.call import Scores, required
from ...kernels.arguments import PerToken
from .. import fp16
from ..backward import TileGradient
from ..problem import Problem, Tile
from ..tiles import Chunk, RowStatistics
from .base import GradientRequest, Route
from .library import LibraryRoute

# Single entries are stored divided by their row's factor, which may be zero. So it is raised to this share of them.
SMALLEST_SHARE = 2.0**-40
# And towards this, or the hidden states that it multiplies could underflow, but never past a harmless share.
SMALLEST_FACTOR, HARMLESS_SHARE = 2.0**-110, 2.0**-10
# A bound on the numbers that PyTorch holds for each token while it works out the factors.
FACTOR_TEMPORARIES = 64


class HalfLibraryRoute(LibraryRoute):
    reuses_stored_tile = True

    def statistics(self, chunk: Chunk, found: RowStatistics, results: PerToken, stored: Tensor | None) -> None:
        if stored is None:
            super().statistics(chunk, found, results, None)
        else:
            assumed = fp16.safe_upstream(self.call, self.tiles.tokens)
            self.statistics_and_gradient(chunk, found, results, assumed, out=stored)

    def gradient(self, chunk: Chunk, columns: slice, request: GradientRequest) -> TileGradient:
        stored, upstream, tokens = request.stored, request.upstream, self.tiles.tokens
        if stored is None:
            return super().gradient(chunk, columns, request)
        if stored.dtype == torch.float16:  # the caller has rescaled the upstream gradient to the one that was assumed
            return TileGradient(stored)
        if upstream.dlse is not None or request.largest_entry is not None:
            return self.with_new_entries(chunk, columns, request)
        if upstream.dreduced is not None:
            dloss = tokens.share_of(upstream).expand(len(stored))
        else:  # where only statistics were asked for, forward took the loss to be minus the log-probability
            dloss = upstream.dloss if upstream.dloss is not None else -required(upstream.dlog_probs)
        return TileGradient(stored, tokens.zero_if_ignored(dloss.contiguous(), chunk.rows))

    def with_new_entries(self, chunk: Chunk, columns: slice, request: GradientRequest) -> TileGradient:
        """For gradients through the log-sum-exp or selected classes. Only single entries do not scale."""
        stored, upstream, batch = required(request.stored), request.upstream, self.tiles.batch(chunk.rows, columns)
        label, largest = (
            None,
            request.largest_entry,
        )  # the label is one of any selected classes, which the caller writes
        if largest is None:
            label = selection.label_entries(request.found.records, upstream, batch, self.call)
            largest = label.values[:, 0].abs()
        # The stored rows have the slope in them already.
        largest = (largest[:, None] / selection.slopes_of(batch, self.call))[:, 0]
        least = torch.maximum(largest * SMALLEST_SHARE, (largest * HARMLESS_SHARE).clamp_(max=SMALLEST_FACTOR))

        factor = torch.zeros_like(least) if upstream.dlse is None else upstream.dlse
        if upstream.dlog_probs is not None:
            factor = factor - upstream.dlog_probs
        factor = self.tiles.tokens.zero_if_ignored(torch.where(factor.abs() < least, least, factor), chunk.rows)
        if label is None:
            return TileGradient(stored, factor)
        before = label._replace(values=selection.logits_of(stored, label.classes, batch.first_class))
        selection.overwrite(stored, selection.divided(label, factor), batch.first_class)
        return TileGradient(stored, factor, lambda: selection.overwrite(stored, before, batch.first_class))

    @classmethod
    def for_backward(cls, dscores: Scores) -> type[Route]:
        return cls if dscores.entropy is None else LibraryRoute

    @classmethod
    def can_store(cls, problem: Problem) -> bool:
        """Not for a probability target's own gradient, which needs the logits."""
        return not problem.needs_probabilities and (problem.arriving == "scalar" or not problem.is_fp16)

    @classmethod
    def has_factor(cls, problem: Problem, from_stored: bool) -> bool:
        return from_stored or problem.row_factors

    @classmethod
    def statistics_bytes(cls, problem: Problem, tile: Tile, stores: bool) -> int:
        return LibraryRoute.statistics_bytes(problem, tile, stores=False)

    @classmethod
    def gradient_bytes(cls, problem: Problem, tile: Tile, from_stored: bool) -> int:
        if from_stored and problem.arriving != "entropy":
            return tile.rows * FACTOR_TEMPORARIES * problem.sum_itemsize
        return LibraryRoute.gradient_bytes(problem, tile, from_stored=False)

    @classmethod
    def statistics_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, stores: bool) -> float:
        if stores:
            return LibraryRoute.statistics_and_gradient_seconds(problem, tile, casts_once)
        return LibraryRoute.statistics_seconds(problem, tile, casts_once, stores=False)

    @classmethod
    def gradient_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, from_stored: bool) -> float:
        return 0 if from_stored else LibraryRoute.gradient_seconds(problem, tile, casts_once, from_stored=False)
