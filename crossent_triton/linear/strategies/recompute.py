"""Forward saves only each token's statistics, and backward makes the logits again.

That costs one more matmul, and needs the least memory: a tile can be as small as the budget demands.
"""

from ...core.call import Call, Scores, Tensors
from ..head import Head, HeadGradients
from ..problem import Problem, Schedule, Tile
from ..tiles import of_rows
from .base import Strategy, statistics_pass_seconds, unflattened
from .tiled_backward import tiled_backward, tiled_backward_bytes, tiled_backward_seconds


class Recompute(Strategy):
    name = "recompute"
    needs_whole_rows = False

    def forward(self, call: Call[Head]) -> tuple[Scores, Tensors]:
        route, saved, results = self.start_forward(call)
        for rows in route.tiles.row_spans():
            route.statistics(route.tiles.chunk(rows), of_rows(saved.found, rows), of_rows(results, rows), None)
        return self.finish_forward(route.tiles, saved, results)

    def backward(self, call: Call[Head], saved: Tensors, dscores: Scores) -> HeadGradients:
        return tiled_backward(call, self.plan, unflattened(saved), dscores)

    def flops(self, call: Call[Head], dscores: Scores | None) -> int:
        return self.logits_flops(call) + (0 if dscores is None else self.gradient_flops(call))

    @classmethod
    def is_possible(cls, problem: Problem) -> bool:
        return True

    @classmethod
    def matmuls(cls, problem: Problem) -> int:
        return super().matmuls(problem) + problem.needs_gradient

    @classmethod
    def forward_bytes(cls, problem: Problem, tile: Tile) -> int:
        return problem.route.statistics_bytes(problem, tile, stores=False)

    @classmethod
    def backward_bytes(cls, problem: Problem, tile: Tile) -> int:
        return tiled_backward_bytes(problem, tile, from_stored=False)

    @classmethod
    def seconds(cls, problem: Problem, schedule: Schedule) -> float:
        forward = statistics_pass_seconds(problem, schedule, stores=False)
        return forward + tiled_backward_seconds(problem, schedule, from_stored=False)
