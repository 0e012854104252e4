"""Forward keeps every logit, or its exponential, and backward turns those into the gradient.

No matmul is repeated, and it suits any gradient that may arrive. But its memory is tokens times classes.
"""

from torch import Tensor

from ...core.call import Call, Scores, Tensors, required
from ...core.layout import sliced
from ..head import Head, HeadGradients
from ..problem import Problem, Schedule, Tile, padded
from ..routes import GENERAL_ROUTE, Route
from ..tiles import of_rows
from .base import Saved, Strategy, statistics_pass_seconds, unflattened
from .tiled_backward import route_back, tiled_backward, tiled_backward_bytes, tiled_backward_seconds


class Keep(Strategy):
    name = "keep"
    own_tensor_count = 1
    needs_whole_rows = True
    holds_all_logits = True

    @classmethod
    def new_own_tensors(cls, call: Call[Head], route: type[Route], tokens: int, classes: int) -> Tensors:
        return (call.student.hidden.new_empty((tokens, padded(classes)), dtype=route.stored_dtype(call.request)),)

    def kept(self, saved: Saved) -> Tensor:
        """The part of the buffer that is in use: the taken tokens by this rank's classes."""
        (buffer,) = saved.own
        # Backward writes each label's entry, the same every time. Through `.data`, autograd does not count that.
        kept, classes = sliced(required(buffer).data, slice(0, self.plan.tokens.size)), self.plan.place.classes
        return kept if kept.shape[1] == classes else kept[:, :classes]

    def can_use_kept(self, dscores: Scores) -> bool:
        return route_back(self.plan, dscores) is self.plan.route

    def forward(self, call: Call[Head]) -> tuple[Scores, Tensors]:
        route, saved, results = self.start_forward(call)
        kept = self.kept(saved)
        for rows in route.tiles.row_spans():
            found = of_rows(saved.found, rows)
            route.statistics(route.tiles.chunk(rows), found, of_rows(results, rows), sliced(kept, rows))
        return self.finish_forward(route.tiles, saved, results)

    def backward(self, call: Call[Head], saved: Tensors, dscores: Scores) -> HeadGradients:
        from_forward = unflattened(saved)
        kept = self.kept(from_forward) if self.can_use_kept(dscores) else None
        return tiled_backward(call, self.plan, from_forward, dscores, kept)

    def flops(self, call: Call[Head], dscores: Scores | None) -> int:
        if dscores is None:
            return self.logits_flops(call)
        return self.gradient_flops(call) + (0 if self.can_use_kept(dscores) else self.logits_flops(call))

    @classmethod
    def is_possible(cls, problem: Problem) -> bool:
        # A traced call's buffer has the dtype of its preferred route, and is no use if it falls back to the general
        # one. Nor is it traced for that route: fp32 logits of every token are too much to fix in a graph.
        has_buffer = not problem.traced or problem.route is not GENERAL_ROUTE
        return problem.needs_gradient and has_buffer and not problem.teacher_hidden_size

    @classmethod
    def backward_tiles_are_free(cls, problem: Problem) -> bool:
        return problem.route.reuses_stored_tile and problem.arriving != "entropy"

    @classmethod
    def held_bytes(cls, problem: Problem) -> int:
        return problem.tokens * padded(problem.classes) * problem.route.stored_itemsize(problem)

    @classmethod
    def forward_bytes(cls, problem: Problem, tile: Tile) -> int:
        return problem.route.statistics_bytes(problem, tile, stores=True)

    @classmethod
    def backward_bytes(cls, problem: Problem, tile: Tile) -> int:
        return tiled_backward_bytes(problem, tile, from_stored=True)

    @classmethod
    def seconds(cls, problem: Problem, schedule: Schedule) -> float:
        forward = statistics_pass_seconds(problem, schedule, stores=True)
        return forward + tiled_backward_seconds(problem, schedule, from_stored=True)
