"""The loops over tiles, forward and backward, of the three strategies in `planner.py`."""

from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from .. import sharding
from ..backend import rows_for
from ..kernels.arguments import PerToken, Upstream
from ..request import accumulator_dtype, new_records
from .tiles import Tiles

Fields = TypeVar("Fields", PerToken, Upstream)
FP16_ROOM = 2.0**14


class Three(NamedTuple):
    """Something for each input that can have a gradient."""

    hidden: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def of_rows(fields: Fields, rows: slice) -> Fields:
    return type(fields)._make(each[rows] if each is not None and each.dim() else each for each in fields)


def sum_over_shards(tiles: Tiles, tensor: Tensor | None, op: str = "SUM") -> None:
    if tiles.request.group is not None and tensor is not None:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group=sharding.group_named(tiles.request.group))


def headroom(tiles: Tiles) -> Tensor:
    """The upstream gradient at which the logits' gradient is stored.

    In fp16, most of a large softmax would underflow at 1, let alone at 1 / N. So it is as high as cannot overflow.
    """
    one = tiles.hidden.new_ones((), dtype=accumulator_dtype(tiles.hidden))
    if tiles.dtype != torch.float16:
        return one
    objective, heaviest = tiles.request.objective, one
    if tiles.class_weights is not None:
        heaviest = torch.linalg.vector_norm(tiles.class_weights, torch.inf).to(one.dtype) if tiles.classes else one * 0
        sum_over_shards(tiles, heaviest, "MAX")
    logsumexp = objective.gain * (torch.finfo(torch.float16).max if objective.squash is None else 1) + 32
    # What the z-loss can add, and the log-sum-exp and the entropy together.
    others = 2 * objective.z_loss * logsumexp + (32 if tiles.request.reduction is None else 1)
    return FP16_ROOM / (objective.gain * (objective.squash or 1) * (heaviest + others))


def forward_statistics(tiles: Tiles, records: Tensor, results: PerToken) -> Tensor | None:
    """The forward pass of "keep" and "recompute". Returns the logits if they are kept."""
    keeps = tiles.plan.strategy == "keep"
    column_spans = [slice(0, tiles.classes)] if keeps else tiles.column_spans()
    whole_rows = len(column_spans) == 1 and tiles.request.group is None
    buffer = tiles.new_tile(tiles.logits_dtype, tiles.classes if keeps else None)
    for rows in tiles.row_spans():
        chunk = tiles.hidden_chunk(rows)
        direct = of_rows(results, rows) if whole_rows else PerToken()
        # The classes so far and the latest tile's, merged into the other pair so that no record is overwritten in use.
        pair, spare = new_records(records, 2, len(chunk)), new_records(records, 2, len(chunk))
        for columns in column_spans:
            target = records[rows] if len(column_spans) == 1 else pair[min(columns.start, 1)]
            tiles.sweep(tiles.logits(buffer, chunk, columns), rows, columns, records=target, results=direct)
            if columns.start:
                target = records[rows] if columns.stop == tiles.classes else spare[0]
                rows_for(pair).merge(pair, target, tiles.tokens.labels[rows], tiles.request.objective, None)
                pair, spare = spare, pair
        del chunk, pair, spare, target
    if not whole_rows and tiles.tokens.count:
        sharding.complete(records, tiles.tokens.labels, tiles.request, results)
    return buffer if keeps else None


def forward_ahead(tiles: Tiles, records: Tensor, results: PerToken, sums: Three, scale: Tensor) -> None:
    """Also sums the gradients, as if every token's loss had the upstream gradient `scale`."""
    columns, upstream = slice(0, tiles.classes), Upstream(scale)
    buffer, gradient_buffer = tiles.new_tile(tiles.logits_dtype), tiles.new_gradient_tile()
    for rows in tiles.row_spans():
        chunk = tiles.hidden_chunk(rows)
        tile = tiles.logits(buffer, chunk, columns)
        if tiles.request.group is None:
            statistics = {"records": records[rows], "results": of_rows(results, rows)}
        else:
            tiles.sweep(tile, rows, columns, records=records[rows])
            sharding.complete(records[rows], tiles.tokens.labels[rows], tiles.request, of_rows(results, rows))
            statistics = {"known": records[rows]}
        gradient = tiles.gradient(gradient_buffer, tile, rows, columns, upstream=upstream, **statistics)
        tiles.backpropagate(gradient, chunk, rows, columns, *sums)
        del chunk
    sum_over_shards(tiles, sums.hidden)


def common_factor(tiles: Tiles, upstream: Upstream) -> Tensor:
    """A reduced loss's upstream gradient at each token. With no token counted it is 0, not 1 / 0."""
    counted = (tiles.tokens.labels != tiles.tokens.ignore_index).any()
    return torch.where(counted, upstream.reduced / upstream.denominator, 0)


def store_hidden_gradient(tiles: Tiles, out: Tensor, total: Tensor, scale: Tensor | None) -> None:
    """Scale and round the counted tokens' gradients, and put them back among the zeros of the ignored."""
    order = tiles.tokens.order
    if order is not None:
        out.zero_()
    for rows in tiles.row_spans():
        chunk = out[rows] if order is None else torch.empty_like(total[rows], dtype=out.dtype)
        tiles.arithmetic.store_scaled(
            chunk, total[rows], scale[rows, None] if scale is not None and scale.dim() else scale
        )
        if order is not None:
            out.index_copy_(0, order[rows], chunk)
        del chunk


def backward_ahead(tiles: Tiles, upstream: Upstream, sums: Three, made_at: Tensor, out: Three) -> None:
    if upstream.reduced is not None:
        scale = common_factor(tiles, upstream) / made_at
    else:
        scale = (upstream.loss if upstream.loss is not None else -upstream.log_probs) / made_at
        scale = torch.where(tiles.tokens.labels != tiles.tokens.ignore_index, scale, 0)
    if out.hidden is not None and sums.hidden is not None:
        store_hidden_gradient(tiles, out.hidden, sums.hidden, scale)
    if out.weight is not None and sums.weight is not None:
        tiles.arithmetic.store_scaled(out.weight, sums.weight, scale)
    if out.bias is not None and sums.bias is not None:
        tiles.arithmetic.store_scaled(out.bias[None], sums.bias[None], scale)


def fitted_to_fp16(tiles: Tiles, upstream: Upstream) -> tuple[Upstream, Tensor | None]:
    """An upstream gradient that is safe to store at, and the factor that undoes it after the matmuls."""
    if tiles.dtype != torch.float16:
        return upstream, None
    room = headroom(tiles)
    if upstream.reduced is not None:
        return Upstream(room), common_factor(tiles, upstream) / room
    counted = tiles.tokens.labels != tiles.tokens.ignore_index
    peaks = [torch.where(counted, each, 0).abs().max() for each in upstream if each is not None]
    largest = torch.stack(peaks).max().clamp(min=1e-30)
    return Upstream._make(None if each is None else each / largest * room for each in upstream), largest / room


def backward_from_logits(
    tiles: Tiles, upstream: Upstream, records: Tensor, kept: Tensor | None, staged: bool, out: Three
) -> None:
    """The backward pass of "keep" and "recompute". It destroys `kept`, and `staged` is the planner's."""
    upstream, scale = fitted_to_fp16(tiles, upstream)
    buffer, gradient_buffer = tiles.new_tile(tiles.logits_dtype) if kept is None else kept, tiles.new_gradient_tile()
    width = min(tiles.plan.class_chunk, tiles.classes)
    for_hidden = None if out.hidden is None else records.new_zeros(tiles.tokens.count, out.hidden.shape[1])
    staging = records.new_empty(width, out.weight.shape[1]) if out.weight is not None and staged else None
    for columns in tiles.column_spans():
        width = columns.stop - columns.start
        for_weight = staging[:width] if staging is not None else None if out.weight is None else out.weight[columns]
        for_bias = None if out.bias is None else records.new_zeros(width)
        for rows in tiles.row_spans():
            chunk = tiles.hidden_chunk(rows)
            tile = tiles.logits(buffer, chunk, columns) if kept is None else kept[:, columns]
            gradient = tiles.gradient(
                gradient_buffer, tile, rows, columns, known=records[rows], upstream=of_rows(upstream, rows)
            )
            tiles.backpropagate(gradient, chunk, rows, columns, for_hidden, for_weight, for_bias)
            del chunk
        if out.weight is not None and staging is not None:
            tiles.arithmetic.store_scaled(out.weight[columns], staging[:width], scale)
        if out.bias is not None and for_bias is not None:
            tiles.arithmetic.store_scaled(out.bias[None, columns], for_bias[None], scale)
    if out.hidden is not None and for_hidden is not None:
        sum_over_shards(tiles, for_hidden)
        store_hidden_gradient(tiles, out.hidden, for_hidden, scale)
