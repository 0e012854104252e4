"""The loops over tiles, forward and backward, of the three strategies in `plans.py`."""

from typing import Any

import torch
from torch import Tensor

from ..core import selection
from ..core.call import Head, accumulator_dtype
from ..kernels.arguments import PerToken, Upstream
from ..parallel import shards
from .precision import common_factor, fitted_to_fp16
from .routes import Epilogue, ForTarget, Library, Rows
from .tiles import Tiles, of_rows

BY_TOKEN, BY_CLASS = ("hidden", "adapter_hidden"), ("weight", "bias", "adapter_weight")
EVERY_TOKEN = slice(None)


def new_sums(head: Head, tokens: int, classes: int, needed: Head) -> Head:
    """The first tile that reaches each part sets it."""
    dtype = accumulator_dtype(head.hidden)
    shapes: dict[str, Any] = {
        name: (tokens, each.shape[-1]) for name in BY_TOKEN if (each := getattr(head, name)) is not None
    }
    shapes |= {name: (classes, *each.shape[1:]) for name in BY_CLASS if (each := getattr(head, name)) is not None}
    return Head(
        **{name: head.hidden.new_empty(shape, dtype=dtype) for name, shape in shapes.items() if getattr(needed, name)}
    )


def sliced(sums: Head, names: tuple[str, ...], index: slice) -> Head:
    return sums._replace(**{name: each[index] for name in names if (each := getattr(sums, name)) is not None})


def present(sums: Head, names: tuple[str, ...]) -> list[str]:
    return [name for name in names if getattr(sums, name) is not None]


def forward_statistics(route: Library | Epilogue, found: Rows, results: PerToken, kept: Tensor | None) -> None:
    """The forward pass of "keep" and "recompute"."""
    for rows in route.tiles.row_spans():
        route.statistics(
            route.tiles.chunk(rows), found.of(rows), of_rows(results, rows), None if kept is None else kept[rows]
        )


def forward_ahead(route: Library | Epilogue, found: Rows, results: PerToken, sums: Head, made_at: Tensor) -> None:
    """Also sums the gradients, as if every token's loss had the upstream gradient `made_at`."""
    tiles = route.tiles
    for name in present(sums, BY_TOKEN):
        getattr(sums, name)[tiles.tokens.count :] = 0  # a traced call has rows for ignored tokens too
    sums = sliced(sliced(sums, BY_CLASS, columns := slice(0, tiles.classes)), BY_TOKEN, slice(0, tiles.tokens.count))
    for rows in tiles.row_spans():
        chunk = tiles.chunk(rows)
        gradient = route.both(chunk, found.of(rows), of_rows(results, rows), made_at)
        factor: Any = gradient.factor
        tiles.backpropagate(gradient, chunk, columns, sums, None)
        for name in present(sums, BY_TOKEN) if factor is not None else ():
            getattr(sums, name)[rows].mul_(factor[:, None])
        del chunk, gradient
    for name in present(sums, BY_TOKEN):
        shards.all_reduce(getattr(sums, name), route.group)


def store_by_token(tiles: Tiles, out: Head, sums: Head, scale: Tensor | None) -> None:
    """Scale and round the counted tokens' gradients, and put them back among the zeros of the ignored."""
    for name in present(out, BY_TOKEN):
        gradient = getattr(out, name).flatten(0, -2)
        if tiles.tokens.order is not None:
            gradient.zero_()
        tiles.matrices.scale_rows(gradient, getattr(sums, name)[: tiles.tokens.count], scale, tiles.tokens.order)


def store_by_class(tiles: Tiles, out: Tensor, total: Tensor, scale: Tensor | None) -> None:
    tiles.matrices.scale_rows(*(each if each.dim() == 2 else each[None] for each in (out, total)), scale)


def backward_ahead(tiles: Tiles, upstream: Upstream, sums: Head, made_at: Tensor, out: Head) -> None:
    counted = tiles.tokens.counted
    if upstream.dreduced is not None:
        scale = common_factor(upstream, counted) / made_at
    else:
        scale = (upstream.dloss if upstream.dloss is not None else -upstream.dlog_probs) / made_at
        scale = scale if counted is None else torch.where(counted, scale, 0)
    store_by_token(tiles, out, sums, scale)
    for name in present(out, BY_CLASS):
        store_by_class(tiles, getattr(out, name)[: tiles.classes], getattr(sums, name)[: tiles.classes], scale)


def backward_from_tiles(
    route: Library | Epilogue,
    found: Rows,
    upstream: Upstream,
    dselected: Tensor | None,
    kept: Tensor | None,
    staged: bool,
    out: Head,
    dprobabilities: Tensor | None,
) -> None:
    """The backward pass of "keep" and "recompute". If `staged`, the weights' gradients are summed in fp32 first."""
    tiles, call, count = route.tiles, route.call, route.tiles.tokens.count
    if dselected is None and found.selected_logits is not None:  # an earlier backward's entries may be in the kept tile
        dselected = torch.zeros_like(found.selected_logits)
    unfitted = upstream
    upstream, dselected, scale = fitted_to_fp16(call, upstream, dselected, tiles.tokens.counted)
    entries: Any = None
    if dselected is not None:
        selected_centred = found.selected_logits, tiles.tokens.targets.selected, dselected
        entries = selection.gradient_entries(*selected_centred, found.records, upstream, tiles.batch(EVERY_TOKEN), call)
    summed = Head(
        *[
            each is not None and (staged or name not in ("weight", "adapter_weight"))
            for name, each in out._asdict().items()
        ]
    )
    sums, factors, chunk = new_sums(call.student, count, min(tiles.tile.columns, tiles.classes), summed), None, None
    for columns in tiles.column_spans():
        own = sliced(sums, BY_CLASS, slice(0, columns.stop - columns.start))
        into = own._replace(
            **{name: getattr(out, name)[columns] for name in present(out, BY_CLASS) if not getattr(summed, name)}
        )
        for rows in tiles.row_spans():
            if chunk is None or chunk.rows != rows:
                chunk = None
                chunk = tiles.chunk(rows)
            values = None if entries is None else entries.values[rows]
            gradient = route.gradient(
                chunk,
                columns,
                found.of(rows),
                of_rows(upstream, rows),
                None if kept is None else kept[rows, columns],
                None if values is None else values.abs().amax(1),
                None if dprobabilities is None else ForTarget(dprobabilities[rows, columns], of_rows(unfitted, rows)),
            )
            if gradient.factor is not None:
                factors = gradient.factor.new_empty(count) if factors is None else factors
                factors[rows] = gradient.factor
            if values is not None:
                if gradient.factor is not None:
                    values = torch.where(gradient.factor[:, None] == 0, 0, values / gradient.factor[:, None])
                selection.overwrite(
                    gradient.matrix,
                    selection.Entries(entries.classes[rows], values),
                    tiles.place.first_class + columns.start,
                )
            tiles.backpropagate(gradient, chunk, columns, into, None if entries is None else entries.classes[rows])
            if gradient.restore is not None:
                gradient.restore()
            del gradient
        for name in present(own, BY_CLASS):
            store_by_class(tiles, getattr(out, name)[columns], getattr(own, name), scale)
    del chunk
    if route.group is not None:  # each shard has factors of its own
        for name in present(sums, BY_TOKEN):
            shards.all_reduce(
                getattr(sums, name) if factors is None else getattr(sums, name).mul_(factors[:, None]), route.group
            )
    elif factors is not None:
        scale = factors if scale is None else factors.mul_(scale)
    store_by_token(tiles, out, sums, scale)
