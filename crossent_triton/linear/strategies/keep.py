"""Forward keeps a number for every logit, and backward turns those into the gradient.

The route says which number: it always has the operands' dtype. No matmul is repeated, and it suits nearly any gradient
that may arrive. But its memory is tokens times classes.
"""

from torch import Tensor

from ...core.call import Call, Scores, Tensors, required
from ...core.layout import sliced
from ..head import Head, HeadGradients
from ..problem import Problem, Schedule, Tile, padded
from ..tiles import of_rows
from .base import Saved, Strategy, statistics_pass_seconds, unflattened
from .tiled_backward import tiled_backward, tiled_backward_bytes, tiled_backward_seconds


class Keep(Strategy):
    name = "keep"
    own_tensor_count = 1
    needs_whole_rows = True
    holds_all_logits = True

    @classmethod
    def new_own_tensors(cls, call: Call[Head], tokens: int, classes: int) -> Tensors:
        return (call.student.hidden.new_empty((tokens, padded(classes)), dtype=call.request.dtype),)

    def kept(self, saved: Saved) -> Tensor:
        """The part of the buffer that is in use: the taken tokens by this rank's classes."""
        (buffer,) = saved.own
        # Backward writes each label's entry, the same every time. Through `.data`, autograd does not count that.
        kept, classes = sliced(required(buffer).data, slice(0, self.plan.tokens.size)), self.plan.place.classes
        return kept if kept.shape[1] == classes else kept[:, :classes]

    def can_use_kept(self, dscores: Scores) -> bool:
        return self.plan.route.for_backward(dscores) is self.plan.route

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
        # A traced call's buffer has rows for the ignored tokens too. In fp32 that is too much to fix in a graph.
        has_buffer = problem.route.can_store(problem) and not (problem.traced and problem.itemsize > 2)
        return problem.needs_gradient and has_buffer and not problem.has_teacher

    @classmethod
    def backward_tiles_are_free(cls, problem: Problem) -> bool:
        return problem.route.reuses_stored_tile and problem.arriving != "entropy"

    @classmethod
    def held_bytes(cls, problem: Problem) -> int:
        rows = problem.all_tokens if problem.traced else problem.tokens
        return rows * padded(problem.classes) * problem.itemsize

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
