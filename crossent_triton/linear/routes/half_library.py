"""The library route for half-precision operands, whose fp32 logits are too large to keep until backward.

What it stores instead is their gradient for an upstream gradient of 1 at each token, in the operands' dtype. For class
indices those are the probabilities. As with the epilogue's exponentials, backward only has to find a factor a row.
"""

import functools

import torch
from torch import Tensor

from ...core import selection
from ...core.call import Scores, required
from ...core.options import Request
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

    @functools.cached_property
    def assumed_upstream(self) -> Tensor:
        """For which the stored gradient is made: 1, or in fp16 as much as is safe."""
        return fp16.safe_upstream(self.call, self.tiles.tokens)

    def statistics(self, chunk: Chunk, found: RowStatistics, results: PerToken, stored: Tensor | None) -> None:
        if stored is None:
            super().statistics(chunk, found, results, None)
        else:
            self.statistics_and_gradient(chunk, found, results, self.assumed_upstream, out=stored)

    def gradient(self, chunk: Chunk, columns: slice, request: GradientRequest) -> TileGradient:
        stored, upstream, tokens = request.stored, request.upstream, self.tiles.tokens
        if stored is None:
            return super().gradient(chunk, columns, request)
        if upstream.dlse is not None or request.largest_entry is not None:
            return self.with_new_entries(chunk, columns, request)
        if upstream.dreduced is not None:
            if stored.dtype == torch.float16:  # the caller has rescaled it to the very gradient that was assumed
                return TileGradient(stored)
            dloss = tokens.share_of(upstream).expand(len(stored))
        else:  # where only statistics were asked for, forward took the loss to be minus the log-probability
            dloss = upstream.dloss if upstream.dloss is not None else -required(upstream.dlog_probs)
        return TileGradient(stored, tokens.zero_if_ignored(dloss / self.assumed_upstream, chunk.rows))

    def with_new_entries(self, chunk: Chunk, columns: slice, request: GradientRequest) -> TileGradient:
        """For gradients through the log-sum-exp or selected classes, in bf16. Only single entries do not scale."""
        stored, upstream, batch = required(request.stored), request.upstream, self.tiles.batch(chunk.rows, columns)
        label, slope = selection.label_entries(request.found.records, upstream, batch, self.call)
        largest = label.values.abs()
        if request.largest_entry is not None:
            largest = torch.maximum(largest, request.largest_entry[:, None])
        largest = (largest / slope)[:, 0]  # the stored rows have the slope in them already
        least = torch.maximum(largest * SMALLEST_SHARE, (largest * HARMLESS_SHARE).clamp_(max=SMALLEST_FACTOR))

        factor = torch.zeros_like(least) if upstream.dlse is None else upstream.dlse
        if upstream.dlog_probs is not None:
            factor = factor - upstream.dlog_probs
        factor = self.tiles.tokens.zero_if_ignored(torch.where(factor.abs() < least, least, factor), chunk.rows)

        before = label._replace(values=selection.logits_of(stored, label.classes, batch.first_class))
        selection.overwrite(stored, selection.divided(label, factor), batch.first_class)
        return TileGradient(stored, factor, lambda: selection.overwrite(stored, before, batch.first_class))

    @classmethod
    def for_backward(cls, request: Request, dscores: Scores) -> type[Route]:
        # fp16 lacks the range for an entry that is divided by a factor near zero.
        overflows = request.dtype == torch.float16 and dscores.logsumexp is not None
        return LibraryRoute if overflows or dscores.entropy is not None else cls

    @classmethod
    def can_store(cls, problem: Problem) -> bool:
        """A probability target's own gradient needs the logits, and selected classes need the range of bf16."""
        return not problem.needs_probabilities and not (problem.is_fp16 and problem.selected > 0)

    @classmethod
    def has_factor(cls, problem: Problem, from_stored: bool) -> bool:
        return from_stored or problem.row_factors

    @classmethod
    def statistics_bytes(cls, problem: Problem, tile: Tile, stores: bool) -> int:
        return LibraryRoute.statistics_bytes(problem, tile, stores=False)

    @classmethod
    def gradient_bytes(cls, problem: Problem, tile: Tile, from_stored: bool) -> int:
        may_recompute = problem.arriving == "entropy" or (problem.arriving == "log_probs" and problem.is_fp16)
        if from_stored and not may_recompute:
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
