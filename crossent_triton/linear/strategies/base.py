"""What a strategy has to supply, and the start and the end of forward, which are the same for all."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from ...core import selection
from ...core.backend import backend_for
from ...core.call import (
    Call,
    Scores,
    Tensors,
    accumulator_dtype,
    new_records,
    new_results,
    new_total,
    required,
    scores_of,
)
from ...core.definition import Step
from ...core.watch import note_fused
from ...kernels.arguments import PerToken
from .. import costs
from ..head import Head
from ..operands import all_terms
from ..plan import Plan
from ..problem import Problem, Schedule, Tile
from ..routes import Route
from ..tiles import RowStatistics, Tiles, of_rows


class Saved(NamedTuple):
    """What forward saves. Autograd takes it as one flat list."""

    denominator: Tensor | None  # of a reduced loss
    found: RowStatistics
    own: Tensors  # the strategy's, from its `new_own_tensors`

    def flat(self) -> Tensors:
        return (self.denominator, *self.found, *self.own)


def unflattened(saved: Tensors) -> Saved:
    denominator, records, assumed_max, selected_logits, top_classes, *own = saved
    return Saved(denominator, RowStatistics(required(records), assumed_max, selected_logits, top_classes), own)


def new_row_statistics(call: Call[Head], route: type[Route], tokens: int) -> RowStatistics:
    hidden, selected = call.student.hidden, call.targets.selected
    records = new_records(hidden, call.features, tokens)
    selected_logits = None
    if selected is not None:  # each tile adds those that it has
        selected_logits = hidden.new_zeros((tokens, selected.shape[1]), dtype=accumulator_dtype(hidden))
    top_classes = None
    if call.request.top_k is not None:
        top_classes = hidden.new_empty((tokens, call.request.top_k), dtype=torch.int64)
    return RowStatistics(records, route.new_assumed_max(records), selected_logits, top_classes)


def statistics_pass_seconds(problem: Problem, schedule: Schedule, stores: bool) -> float:
    """Of a forward that only has the route gather statistics and, if it `stores`, keep the tiles."""
    route, tile, casts_once = problem.route, schedule.forward_tile, schedule.casts_once
    each = route.statistics_seconds(problem, tile, casts_once, stores)
    return costs.pass_seconds(problem, route.forward_visit(problem, tile), each, casts_once, into_buffer=False)


class Strategy(Step[Head]):
    """An instance runs one call by its plan. The class methods tell the planner what a plan would cost."""

    name: ClassVar[str]
    own_tensor_count: ClassVar[int] = 0  # how many `new_own_tensors` returns
    needs_whole_rows: ClassVar[bool]  # whether forward needs all of a row's logits at once
    holds_all_logits: ClassVar[bool] = False  # so that its memory grows with the tokens, without a limit
    serves_any_needs: ClassVar[bool] = True  # whether what it saves also gives gradients that forward did not expect

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    @classmethod
    def new_own_tensors(cls, call: Call[Head], tokens: int, classes: int) -> Tensors:
        """Empty buffers for what this strategy saves beside the rows' statistics."""
        return ()

    @abstractmethod
    def flops(self, call: Call[Head], dscores: Scores | None) -> int:
        """Of forward's matmuls or, if given the results' gradients, of backward's."""

    def start_forward(self, call: Call[Head]) -> tuple[Route, Saved, PerToken]:
        """The route over forward's tiles, and empty buffers for what is saved and for the taken tokens' results."""
        note_fused()
        plan, count = self.plan, self.plan.tokens.size
        found = new_row_statistics(call, plan.route, plan.saved_tokens)
        if plan.saved_tokens > count:  # a traced call has rows to spare. Zeros keep these small outputs repeatable
            for each in found:
                if each is not None:
                    each[count:] = 0
        own = self.new_own_tensors(call, plan.saved_tokens, plan.saved_classes)
        results = new_results(call.student.hidden, count, call.request, share=call.normalizer is None)
        return plan.route(Tiles(call, plan, plan.schedule.forward_tile)), Saved(None, found, own), results

    def finish_forward(self, tiles: Tiles, saved: Saved, results: PerToken) -> tuple[Scores, Tensors]:
        """Reduce the loss, and put the ignored tokens back among the results."""
        call, tokens = tiles.call, tiles.tokens
        total = new_total(results, call, for_backward=True)
        if total.loss is not None:
            backend_for(call.student.hidden).reduce(total, results)
        scores = scores_of(results, total.loss)
        tokens.select(saved.found.top_classes)
        if tokens.targets.selected is not None:
            found, batch = of_rows(saved.found, tiles.all_rows), tiles.batch(tiles.all_rows, tiles.all_columns)
            logits = required(found.selected_logits)
            centred, lse = selection.centred_scores(logits, tokens.targets.selected, found.records, batch, call)
            scores = scores._replace(selected_centred=centred, centred_lse=lse)
            if found.top_classes is not None:  # a copy, since backward needs them whatever the caller does to these
                scores = scores._replace(top_classes=found.top_classes.clone())
        if tokens.indices is not None:
            per_token = {name: each for name, each in scores._asdict().items() if each is not None and each.dim()}
            scores = scores._replace(
                **{
                    name: tokens.put_back(each, 0 if each.is_floating_point() else -1)
                    for name, each in per_token.items()
                }
            )
        return scores, saved._replace(denominator=total.denominator).flat()

    def logits_flops(self, call: Call[Head]) -> int:
        """Of making every logit once, the student's and any teacher's."""
        return self.matmul_flops(sum(term.weight.hidden_size for term in all_terms(call)))

    def gradient_flops(self, call: Call[Head]) -> int:
        """Of multiplying the logits' gradient back."""
        matrices = [getattr(call.student, name) for name in call.needs if name not in ("bias", "probabilities")]
        return self.matmul_flops(sum(matrix.shape[-1] for matrix in matrices))

    def matmul_flops(self, hidden_size: int) -> int:
        return 2 * self.plan.tokens.size * self.plan.place.classes * hidden_size

    # What the planner asks:

    @classmethod
    @abstractmethod
    def is_possible(cls, problem: Problem) -> bool: ...

    @classmethod
    def matmuls(cls, problem: Problem) -> int:
        """How many the student needs, each of 2 * tokens * H * classes flops."""
        return 1 + problem.has_gradient_by_token + (problem.trained_hidden_size > 0)

    @classmethod
    def makes_tiles_in_backward(cls, problem: Problem) -> bool:
        """Whether it may, so that the plan needs a size for them."""
        return problem.needs_gradient

    @classmethod
    def multiplied_tile(cls, problem: Problem, schedule: Schedule) -> Tile:
        """The tiles whose gradient it expects to multiply back."""
        return schedule.backward_tile or schedule.forward_tile

    @classmethod
    def backward_tiles_are_free(cls, problem: Problem) -> bool:
        """Whether they are views of what forward saved, so that nothing is gained by making them narrow."""
        return False

    @classmethod
    def held_bytes(cls, problem: Problem) -> int:
        """Of its own tensors, which last from forward to the end of backward."""
        return 0

    @classmethod
    def held_beside_tiles(cls, problem: Problem) -> int:
        """The part of `held_bytes` that does not count against the card's default limit for tiles."""
        return 0

    @classmethod
    @abstractmethod
    def forward_bytes(cls, problem: Problem, tile: Tile) -> int:
        """What one tile needs beside its operands."""

    @classmethod
    @abstractmethod
    def backward_bytes(cls, problem: Problem, tile: Tile) -> int:
        """What one tile needs beside its operands."""

    @classmethod
    @abstractmethod
    def seconds(cls, problem: Problem, schedule: Schedule) -> float:
        """An estimate for forward and backward together."""
