"""An estimate of the time that a plan takes, from figures measured on an H200. Only ratios matter."""

from .plans import Plan, Problem, Tile, stages_weight_gradient

FLOPS_PER_SECOND = {1: 1.3e15, 2: 6.9e14, 4: 5e13, 8: 5e13}  # by bytes an element
BYTES_PER_SECOND = 4.2e12
SECONDS_PER_CALL = 5e-6
HOST_SECONDS_PER_TILE = 3e-4  # in each of forward and backward
EXPOSED = 0.25  # the share of the shorter of arithmetic and memory traffic that the longer fails to hide
EXPOSED_WHEN_ADDING = 0.5  # the same for a matmul that adds to a large fp32 sum, which it does in its epilogue


def stream_seconds(moved: float) -> float:
    return moved / BYTES_PER_SECOND + SECONDS_PER_CALL


def matmul_seconds(tile: Tile, depth: int, itemsize: int, moved: float, exposed: float = EXPOSED) -> float:
    times = 2 * tile.rows * tile.columns * depth / FLOPS_PER_SECOND[itemsize], moved / BYTES_PER_SECOND
    return max(times) + exposed * min(times) + SECONDS_PER_CALL


def cast_seconds(p: Problem, tile: Tile, casts_once: bool) -> float:
    return stream_seconds(tile.columns * p.cast * (4 + p.itemsize)) if p.cast and not casts_once else 0


def logits_seconds(p: Problem, tile: Tile, casts_once: bool, stores: bool) -> float:
    """A tile's forward matmuls, and one reading of what they leave."""
    depth, sides = p.hidden + p.teacher_hidden, 1 + (p.teacher_hidden > 0)
    stored = tile.rows * tile.columns * (stores * p.itemsize if p.epilogue else sides * p.logits_itemsize)
    seconds = matmul_seconds(tile, depth, p.itemsize, sum(tile) * depth * p.itemsize + stored)
    return seconds + cast_seconds(p, tile, casts_once) + (0 if p.epilogue else stream_seconds(stored))


def backpropagation_seconds(p: Problem, tile: Tile, casts_once: bool, accumulates: bool) -> float:
    size, itemsize = tile.rows * tile.columns, 1 if p.fp8 else p.itemsize
    seconds = (not p.epilogue) * stream_seconds(size * p.itemsize) + p.fp8 * stream_seconds(
        6 * size + 16 * sum(tile) * p.hidden
    )
    if p.needs_hidden:
        moved = (size + tile.columns * p.hidden) * itemsize + 8 * tile.rows * p.hidden
        seconds += cast_seconds(p, tile, casts_once) + matmul_seconds(tile, p.hidden, itemsize, moved)
    if p.trained:
        moved = (size + tile.rows * p.trained) * itemsize + tile.columns * p.trained * (
            8 if accumulates else p.itemsize
        )
        seconds += matmul_seconds(tile, p.trained, itemsize, moved, EXPOSED_WHEN_ADDING if accumulates else EXPOSED)
    return seconds


def over_all_tiles(p: Problem, tile: Tile, seconds: float, accumulates: bool) -> float:
    tiles = max(p.tokens / tile.rows, 1) * max(p.classes / tile.columns, 1)
    rounding = accumulates * stream_seconds(p.classes * p.trained * (4 + p.itemsize))
    return max(tiles * seconds, (tiles - 1) * HOST_SECONDS_PER_TILE) + rounding


def forward_seconds(p: Problem, strategy: str, casts_once: bool, tile: Tile) -> float:
    slices = p.classes / tile.columns if p.epilogue and p.cast and not casts_once else 0
    tile = Tile(tile.rows, max(p.classes, 1)) if p.epilogue else tile
    seconds = logits_seconds(p, tile, casts_once, strategy != "recompute") + slices * 4 * SECONDS_PER_CALL
    if strategy == "ahead":
        seconds += backpropagation_seconds(p, tile, casts_once, True)
    return over_all_tiles(p, tile, seconds, strategy == "ahead")


def backward_seconds(p: Problem, strategy: str, casts_once: bool, tile: Tile) -> float:
    accumulates = stages_weight_gradient(p, tile)
    seconds = backpropagation_seconds(p, tile, casts_once, accumulates)
    if strategy != "keep":
        seconds += logits_seconds(p, tile, casts_once, True)
    elif not p.epilogue:
        seconds += stream_seconds(tile.rows * tile.columns * p.logits_itemsize)
    return over_all_tiles(p, tile, seconds, accumulates)


def estimated_seconds(p: Problem, plan: Plan) -> float:
    way = p, plan.strategy, plan.casts_once
    expected = plan.backward is not None and plan.strategy != "ahead"
    casts = plan.casts_once * (1 + expected) * cast_seconds(p, Tile(1, p.classes), False)
    return casts + forward_seconds(*way, plan.forward) + (backward_seconds(*way, plan.backward) if expected else 0)  # type: ignore[arg-type]
