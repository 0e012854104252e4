"""A backward pass that makes the logits' gradient a tile at a time, and what it costs.

The outer loop is over classes, so that each slice of the head's gradient is finished, and rounded once, before the
next begins. Only the hidden states' gradient needs an fp32 sum of its full size.
"""

import torch
from torch import Tensor

from ...core import selection
from ...core.call import Call, Scores, required, upstream_of
from ...core.layout import sliced
from ...kernels.arguments import Upstream
from ...parallel import shards
from .. import costs, fp16
from ..backward import TileGradient
from ..head import Head, HeadGradients
from ..plan import Plan
from ..problem import Problem, Schedule, Tile, buffers_weight_gradient
from ..routes import GradientRequest, Route
from ..tiles import Chunk, Tiles, of_rows, tile_columns
from ..weight_grad import weight_grad_of
from .base import Saved
from .gradients import gradients_to_fill, new_sums, store_by_class, store_by_token, zero_gradients


def tiled_backward(
    call: Call[Head], plan: Plan, saved: Saved, dscores: Scores, stored: Tensor | None = None
) -> HeadGradients:
    """The call's gradients. `stored` is what the route stored in forward; without it, the logits are made again."""
    if plan.tokens.size == 0:
        return zero_gradients(call)
    out = gradients_to_fill(call, plan.place.classes)
    tiles = Tiles(call, plan, required(plan.schedule.backward_tile))
    tiles.tokens.select(saved.found.top_classes)
    route = plan.route.for_backward(dscores)(tiles)
    maker = TileGradients(route, saved, dscores, stored, out.probabilities)
    backward = plan.multiplier_in_backward(tiles, through_logsumexp=dscores.logsumexp is not None)
    scale = maker.undo_rescaling

    # A weight's gradient is written where it belongs, unless it takes several matmuls or a scale.
    parameters = out.by_class()
    direct = [] if plan.buffers_weight_gradient else [name for name in parameters if name != "bias"]
    if (weight_grad := weight_grad_of(call.request)) is not None:
        parameters, direct = parameters | {"weight": weight_grad}, [*direct, "weight"]
    summed = [name for name in (*out.by_token(), *parameters) if name not in direct]
    sums = new_sums(call.student, summed, plan.tokens.size, min(tiles.size.columns, tiles.classes))

    chunk, factors = None, {}
    for columns in tiles.column_spans():
        into = {name: sliced(each, slice(0, columns.stop - columns.start)) for name, each in sums.by_class().items()}
        into |= {name: sliced(parameters[name], columns) for name in direct}
        for rows in tiles.row_spans():
            if chunk is None or chunk.rows != rows:
                del chunk  # or two would be alive at once
                chunk = tiles.chunk(rows)
            gradient = maker.gradient(chunk, columns)
            backward.multiply(gradient, chunk, columns, sums._replace(**into))
            if gradient.restore is not None:
                gradient.restore()
            if gradient.factor is not None:
                factors[rows.start] = gradient.factor
            del gradient
        store_by_class(out, columns, sums, scale)
    del chunk

    factor = concatenated(list(factors.values()))
    if tiles.group is not None and call.request.sum_input_grad:
        # Each rank has factors of its own, so they go on before the ranks' sums are added.
        for total in sums.by_token().values():
            shards.all_reduce(total if factor is None else total.mul_(factor[:, None]), tiles.group)
    elif factor is not None:
        scale = factor if scale is None else factor * scale
    store_by_token(out, sums, scale, tiles.tokens)
    return out


def concatenated(chunks: list[Tensor]) -> Tensor | None:
    return None if not chunks else chunks[0] if len(chunks) == 1 else torch.cat(chunks)


class TileGradients:
    """Makes each tile's gradient, from the gradients that have arrived at the results."""

    def __init__(
        self, route: Route, saved: Saved, dscores: Scores, stored: Tensor | None, dprobabilities: Tensor | None
    ) -> None:
        tiles, call, tokens = route.tiles, route.call, route.tiles.tokens
        self.route, self.stored, self.found = route, stored, of_rows(saved.found, tiles.all_rows)
        self.dprobabilities = None if dprobabilities is None else dprobabilities.flatten(0, -2)
        self.true_upstream = Upstream(*map(tokens.take, upstream_of(dscores, saved.denominator, call.request)))
        selected_logits, dselected = self.found.selected_logits, tokens.take(dscores.selected_centred)
        if selected_logits is not None and dselected is None:
            dselected = torch.zeros_like(selected_logits)  # to overwrite any that an earlier backward left in `stored`
        self.upstream, dselected, self.undo_rescaling = fp16.rescaled(call, tokens, self.true_upstream, dselected)
        self.entries = None  # of the selected classes, which the route knows nothing of
        if selected_logits is not None:
            classes, batch = required(tokens.targets.selected), tiles.batch(tiles.all_rows, tiles.all_columns)
            self.entries = selection.gradient_entries(
                selected_logits, classes, required(dselected), self.found.records, self.upstream, batch, call
            )

    def gradient(self, chunk: Chunk, columns: slice) -> TileGradient:
        rows, tiles = chunk.rows, self.route.tiles
        request = GradientRequest(of_rows(self.found, rows), of_rows(self.upstream, rows))
        if self.stored is not None:
            request = request._replace(stored=tile_columns(sliced(self.stored, rows), columns, tiles.all_columns))
        if self.dprobabilities is not None:
            upstream = of_rows(self.true_upstream, rows)
            request = request._replace(dprobabilities=self.dprobabilities[rows, columns], true_upstream=upstream)
        if self.entries is None:
            return self.route.gradient(chunk, columns, request)

        entries = selection.Entries(self.entries.classes[rows], self.entries.values[rows])
        gradient = self.route.gradient(chunk, columns, request._replace(largest_entry=entries.values.abs().amax(1)))
        if gradient.factor is not None:
            entries = selection.divided(entries, gradient.factor)
        selection.overwrite(gradient.matrix, entries, tiles.place.first_class + columns.start)
        return gradient._replace(selected=entries.classes)


def tiled_backward_bytes(problem: Problem, tile: Tile, from_stored: bool) -> int:
    total = problem.route.gradient_bytes(problem, tile, from_stored)
    total += problem.backward.workspace_bytes(problem, tile, problem.route.has_factor(problem, from_stored))
    if buffers_weight_gradient(problem, tile, problem.tokens):
        total += tile.columns * problem.trained_hidden_size * problem.sum_itemsize
    return total


def tiled_backward_seconds(problem: Problem, schedule: Schedule, from_stored: bool) -> float:
    tile, casts_once = schedule.backward_tile, schedule.casts_once
    if tile is None:
        return 0
    into_buffer = buffers_weight_gradient(problem, tile, problem.tokens)
    each = problem.route.gradient_seconds(problem, tile, casts_once, from_stored)
    each += problem.backward.seconds(problem, tile, casts_once, into_buffer or problem.has_weight_grad)
    return costs.pass_seconds(problem, tile, each, casts_once, into_buffer)
