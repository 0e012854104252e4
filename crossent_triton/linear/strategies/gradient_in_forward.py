"""Forward makes the gradients too, a chunk of whole rows at a time, and backward only scales them.

No matmul is repeated, and no logit outlives its chunk. It works where the gradient that arrives later is only a scale:
one number for a reduced loss, or one for each token if the head is frozen, since then no sum runs over tokens.
"""

from torch import Tensor

from ...core.call import Call, Scores, Tensors, accumulator_dtype, required, upstream_of
from ...core.layout import sliced
from ...parallel import shards
from .. import costs, fp16
from ..head import Head, HeadGradients
from ..problem import Problem, Schedule, Tile, padded
from ..tiles import Tiles, of_rows
from ..tokens import Tokens
from .base import Strategy, unflattened
from .gradients import gradients_to_fill, new_sums, store_by_class, store_by_token, zero_gradients
from .tiled_backward import tiled_backward, tiled_backward_bytes


def only_scales(dscores: Scores) -> bool:
    """Whether the gradients that have arrived are of the kind that forward prepared for."""
    return dscores.logsumexp is None and dscores.entropy is None


class GradientInForward(Strategy):
    name = "gradient_in_forward"
    own_tensor_count = 1 + len(HeadGradients._fields)
    needs_whole_rows = True
    serves_any_needs = False

    @classmethod
    def new_own_tensors(cls, call: Call[Head], tokens: int, classes: int) -> Tensors:
        """The upstream gradient that forward assumes for every token's loss, and the gradients' sums for it."""
        hidden = call.student.hidden
        assumed = hidden.new_empty((), dtype=accumulator_dtype(hidden))
        return assumed, *new_sums(call.student, call.needs, tokens, classes)

    def forward(self, call: Call[Head]) -> tuple[Scores, Tensors]:
        route, saved, results = self.start_forward(call)
        tiles, backward = route.tiles, self.plan.multiplier_in_forward(route.tiles)
        assumed = fp16.safe_upstream(call, tiles.tokens)
        _, *buffers = saved.own  # the first only gives a traced graph the shape of `assumed`
        sums = self.part_in_use(HeadGradients(*buffers), tiles)

        for rows in tiles.row_spans():
            chunk = tiles.chunk(rows)
            gradient = route.statistics_and_gradient(chunk, of_rows(saved.found, rows), of_rows(results, rows), assumed)
            backward.multiply(gradient, chunk, tiles.all_columns, sums)
            if gradient.factor is not None:
                for total in sums.by_token().values():
                    sliced(total, rows).mul_(gradient.factor[:, None])
            del chunk, gradient  # or two would be alive at once
        for total in sums.by_token().values() if call.request.sum_input_grad else ():
            shards.all_reduce(total, tiles.group)
        return self.finish_forward(tiles, saved._replace(own=(assumed, *buffers)), results)

    def part_in_use(self, sums: HeadGradients, tiles: Tiles) -> HeadGradients:
        """A traced call's sums also have rows for ignored tokens, which are zeroed here, and for padding."""
        if self.plan.saved_tokens > tiles.tokens.count:
            for total in sums.by_token().values():
                total[tiles.tokens.count :] = 0
        by_token = {name: sliced(total, tiles.all_rows) for name, total in sums.by_token().items()}
        by_class = {name: sliced(total, tiles.all_columns) for name, total in sums.by_class().items()}
        return HeadGradients(**by_token, **by_class)

    def backward(self, call: Call[Head], saved: Tensors, dscores: Scores) -> HeadGradients:
        plan, from_forward = self.plan, unflattened(saved)
        if not only_scales(dscores):
            return tiled_backward(call, plan, from_forward, dscores)
        if plan.tokens.size == 0:
            return zero_gradients(call)
        assumed, *buffers = from_forward.own
        tokens, out = Tokens(call, plan.tokens), gradients_to_fill(call, plan.place.classes)
        # A traced graph may be run for fewer gradients than forward has summed.
        summed = HeadGradients(*buffers)
        sums = HeadGradients(**{name: getattr(summed, name) for name in call.needs})
        scale = self.scale(call, tokens, dscores, from_forward.denominator, required(assumed))
        store_by_token(out, sums, scale, tokens)
        store_by_class(out, slice(0, plan.place.classes), sums, scale)
        return out

    @staticmethod
    def scale(call: Call[Head], tokens: Tokens, dscores: Scores, denominator: Tensor | None, assumed: Tensor) -> Tensor:
        """The true upstream gradient over the assumed one: a 0-d tensor, or one number for each taken token."""
        upstream = upstream_of(dscores, denominator, call.request)
        if upstream.dreduced is not None:
            return tokens.share_of(upstream) / assumed
        # Where only statistics were asked for, forward took the loss to be minus the log-probability.
        dloss = upstream.dloss if upstream.dloss is not None else -required(upstream.dlog_probs)
        return tokens.zero_if_ignored(required(tokens.take(dloss)) / assumed)

    def flops(self, call: Call[Head], dscores: Scores | None) -> int:
        if dscores is not None and only_scales(dscores):
            return 0
        return self.logits_flops(call) + self.gradient_flops(call)

    @classmethod
    def is_possible(cls, problem: Problem) -> bool:
        if problem.has_weight_grad:  # whose point is that there is no other sum
            return False
        if problem.arriving == "scalar":
            return problem.needs_gradient
        # Trainers nearly always detach the entropy. If a gradient does arrive through it, backward recomputes.
        scales_rows = problem.arriving != "any" and problem.selected == 0
        return problem.needs_gradient and problem.is_frozen and scales_rows

    @classmethod
    def makes_tiles_in_backward(cls, problem: Problem) -> bool:
        """Should the log-sum-exp or the entropy get a gradient."""
        return problem.needs_gradient and problem.arriving in ("log_probs", "entropy")

    @classmethod
    def multiplied_tile(cls, problem: Problem, schedule: Schedule) -> Tile:
        return Tile(schedule.forward_tile.rows, problem.classes)

    @classmethod
    def held_bytes(cls, problem: Problem) -> int:
        return cls.parameter_sum_bytes(problem) + cls.token_sum_bytes(problem)

    @classmethod
    def held_beside_tiles(cls, problem: Problem) -> int:
        parameters = cls.parameter_sum_bytes(problem)
        return cls.token_sum_bytes(problem) + (parameters if parameters <= problem.card.sum_bytes else 0)

    @staticmethod
    def parameter_sum_bytes(problem: Problem) -> int:
        return problem.classes * (problem.trained_hidden_size + problem.needs_bias) * problem.sum_itemsize

    @classmethod
    def token_sum_bytes(cls, problem: Problem) -> int:
        """The hidden states' sum is the one buffer that a budget leaves out. A backward in tiles needs a second."""
        buffers = cls.makes_tiles_in_backward(problem)
        return buffers * problem.all_tokens * problem.hidden_size * problem.sum_itemsize

    @classmethod
    def forward_bytes(cls, problem: Problem, tile: Tile) -> int:
        route, whole_rows = problem.route, Tile(tile.rows, problem.classes)
        multiplying = problem.backward.workspace_bytes(problem, whole_rows, route.has_factor_in_forward(problem))
        gradient = tile.rows * padded(problem.classes) * problem.itemsize  # all of the route's that outlives its call
        making = route.statistics_and_gradient_bytes(problem, tile)
        return max(making + problem.backward.bytes_between_tiles(problem, whole_rows), gradient + multiplying)

    @classmethod
    def backward_bytes(cls, problem: Problem, tile: Tile) -> int:
        return tiled_backward_bytes(problem, tile, from_stored=False)

    @classmethod
    def seconds(cls, problem: Problem, schedule: Schedule) -> float:
        """Backward is taken to find what forward prepared for."""
        visit, casts_once = problem.route.forward_visit(problem, schedule.forward_tile), schedule.casts_once
        each = problem.route.statistics_and_gradient_seconds(problem, schedule.forward_tile, casts_once)
        each += problem.backward.seconds(problem, visit, casts_once, into_buffer=True)
        return costs.pass_seconds(problem, visit, each, casts_once, into_buffer=True)
