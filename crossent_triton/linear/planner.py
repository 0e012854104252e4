"""How to cut the logits into tiles: a pure function of shapes, dtypes, needed gradients and the budget.

keep       All the logits, or their exponentials, are kept until backward turns them into the gradient.
ahead      Tiles of whole rows. Forward makes the gradients, and backward only scales them.
recompute  Forward stores nothing, and backward makes tiles of many tokens by a few classes.
"""

import bisect
import functools
from collections.abc import Callable
from typing import NamedTuple

from ..core.plain import SLAB, SLAB_COPIES
from ..kernels.tiling import ceil_div, ceil_power_of_2, matmul_tiling

STRATEGIES = ("keep", "ahead", "recompute")
SMALLEST_CHUNK = 64
# The default budget has room for this many tokens' logits in half precision: enough for one tile at the matmul limit.
DEFAULT_TOKENS = 8192
# From this many tokens on, the default plan is always the same.
PLATEAU_TOKENS = 32768
# By default, memory is saved for as long as that costs no more than this share of the estimated speed.
TOLERATED_SLOWDOWN = 1.02
# But not less than this share of it, or this many bytes.
WORTH_SAVING = (0.1, 2**26)
# A tile that need not have whole rows gains nothing from more logits than this, once it has these many classes.
AMPLE_LOGITS, AMPLE_CLASSES = 2**26, 16384
# Classes at a time wherever a slice of the head is cast.
SLICE_CLASSES = 8192
# The side of the blocks in which a matmul is widened where the library cannot do it: on a GPU, and on a CPU.
WIDENING_BLOCK = (4096, 512)

# The roofline, as measured on an H200. Only ratios matter.
FLOPS_PER_SECOND = {1: 1.3e15, 2: 6.9e14, 4: 5e13, 8: 5e13}  # by bytes an element
BYTES_PER_SECOND = 4.2e12
SECONDS_PER_CALL = 5e-6
HOST_SECONDS_PER_TILE = 3e-4  # in each of forward and backward
EXPOSED = 0.25  # the share of the shorter of arithmetic and memory traffic that the longer fails to hide
EXPOSED_WHEN_ADDING = 0.5  # the same for a matmul that adds to a large fp32 sum, which it does in its epilogue


class Problem(NamedTuple):
    tokens: int  # that reach the matmuls
    all_tokens: int
    hidden: int  # with an adapter's rank
    classes: int
    itemsize: int = 2  # of the matmuls' operands
    logits_itemsize: int = 4
    epilogue: bool = True  # or else the library route
    needs_hidden: bool = True
    trained: int = 0  # columns of the head that need a gradient
    needs_bias: bool = False
    # "scalar"; "per_token", which scales rows; "log_probs", which probably does; "any"; or "entropy", which also
    # may need the library route.
    upstream: str = "scalar"
    teacher_hidden: int = 0
    whole_rows: bool = False  # whether statistics need all of a row's logits at once
    copied: int = 0  # bytes that gathering and casting take for each element of the hidden states
    cast: int = 0  # columns of the heads that are stored in another dtype
    stages: bool = False  # no matmul can write the weights' gradient: it is rescaled for fp16, or of a third dtype
    fp8: bool = False
    record_words: int = 8
    picks: int = 0
    may_keep: bool = True
    plain: bool = False  # the row maths is PyTorch's, with temporaries
    widening: int = 0  # the largest block that a matmul is widened in, if any is
    ranks: int = 1


class Tile(NamedTuple):
    rows: int
    columns: int


class Plan(NamedTuple):
    strategy: str
    forward: Tile  # with the epilogue always of whole rows, and `columns` only bounds a slice that is cast
    backward: Tile | None  # None if no gradient will need one
    casts_once: bool = False  # cast the whole head, not a slice at a time for every chunk of tokens


def padded(size: int, unit: int = SMALLEST_CHUNK) -> int:
    return ceil_div(size, unit) * unit


def needs_any(p: Problem) -> bool:
    return p.needs_hidden or p.trained > 0 or p.needs_bias


def matmuls(p: Problem, strategy: str) -> int:
    """Of the student, of 2 N H V flops each."""
    return 1 + p.needs_hidden + (p.trained > 0) + (strategy == "recompute" and needs_any(p))


def stages_weight_gradient(p: Problem, tile: Tile) -> bool:
    """Whether backward sums a tile's weight gradient in fp32, instead of writing it where it belongs."""
    return p.trained > 0 and (p.stages or tile.rows < p.tokens)


def word(p: Problem) -> int:
    return max(p.itemsize, 4)


def held_bytes(p: Problem, strategy: str, casts_once: bool) -> int:
    """What lasts from forward to the end of backward."""
    # Labels, indices, records, results and upstream gradients; the copies of a collective; PyTorch's temporaries.
    words = 32 + 2 * p.record_words * (1 + p.ranks * (p.ranks > 1)) + 32 * p.picks + 64 * (p.plain or p.picks > 0)
    total = 8192 + p.all_tokens * word(p) * words + casts_once * p.classes * p.cast * p.itemsize
    if strategy == "keep":
        total += p.tokens * padded(p.classes) * (p.itemsize if p.epilogue else p.logits_itemsize)
    if strategy == "ahead":
        total += p.classes * (p.trained + p.needs_bias) * word(p)
        # Should the log-sum-exp be differentiated after all, backward starts again in a second buffer.
        total += (p.upstream == "log_probs") * p.all_tokens * p.hidden * word(p)
    return total


def operand_bytes(p: Problem, tile: Tile, casts_once: bool) -> int:
    """What any tile needs beside its logits."""
    total = tile.rows * ((p.hidden + p.teacher_hidden) * p.copied + 32 * word(p))
    total += 0 if casts_once else min(tile.columns, SLICE_CLASSES) * p.cast * p.itemsize
    return total + 4 * 4 * min(p.widening, max(min(tile), SMALLEST_CHUNK)) ** 2


def library_bytes(p: Problem, tile: Tile, logits: bool, gradient: bool) -> int:
    rows, columns = tile.rows, padded(tile.columns)
    each = logits * p.logits_itemsize * (1 + (p.teacher_hidden > 0))
    each += gradient * p.itemsize * (p.itemsize != p.logits_itemsize or not logits)
    # The board, or the records of tiles that wait to be merged; the bias.
    total = rows * columns * each + rows * (columns // 1024 + 18) * p.record_words * word(p) + columns * 2 * word(p)
    return total + p.plain * SLAB_COPIES[p.teacher_hidden > 0] * word(p) * min(rows * columns, max(SLAB, columns))


def backpropagation_bytes(p: Problem, tile: Tile, has_factor: bool) -> int:
    rows, columns = padded(tile.rows), padded(tile.columns)
    total = has_factor * rows * p.trained * p.itemsize + p.needs_bias * columns * 16 * word(p)
    if p.plain:  # scaling rows, in pieces
        total += 3 * word(p) * max(2**12, p.hidden, max(p.tokens, p.classes) // 64 * p.hidden)
    if p.fp8:  # both layouts and their sums, the operands, the products, and the exact terms
        total += rows * columns * 17 // 8 + (rows + columns) * (padded(p.hidden) * 5 + 64) + rows * (2 + p.picks) * 128
        total += p.plain * 12 * (rows * columns + (rows * (3 + p.picks) + columns) * padded(p.hidden))
    return total


def forward_bytes(p: Problem, strategy: str, casts_once: bool, tile: Tile) -> int:
    whole, total = Tile(tile.rows, p.classes), operand_bytes(p, tile, casts_once)
    if p.epilogue:
        total += tile.rows * ceil_div(p.classes, matmul_tiling(p.hidden).columns) * max(p.record_words - 4, 2) * 4
        total += (strategy == "ahead") * tile.rows * padded(p.classes) * p.itemsize
    else:
        total += library_bytes(p, tile, strategy != "keep", strategy == "ahead")
    return total + (backpropagation_bytes(p, whole, p.epilogue) if strategy == "ahead" else 0)


def backward_bytes(p: Problem, strategy: str, casts_once: bool, tile: Tile) -> int:
    total = operand_bytes(p, tile, casts_once) + backpropagation_bytes(p, tile, p.epilogue and strategy == "keep")
    if not p.epilogue or p.upstream == "entropy":
        total += library_bytes(p, tile, p.epilogue or strategy != "keep", True)
    elif strategy != "keep":
        total += tile.rows * padded(tile.columns) * p.itemsize
    return total + stages_weight_gradient(p, tile) * tile.columns * p.trained * word(p)


def workspace_bytes(p: Problem, plan: Plan) -> int:
    """An upper bound on what is allocated beyond the results and one fp32 [N, H] buffer."""
    way = p, plan.strategy, plan.casts_once
    backward = 0 if plan.backward is None else backward_bytes(*way, plan.backward)
    return held_bytes(*way) + max(forward_bytes(*way, plan.forward), backward)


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


def chunk_sizes(tokens: int, smallest: int) -> list[int]:
    """From all the tokens down to the smallest, halving. Each divides them about evenly."""
    sizes, limit = [max(tokens, 1)], ceil_power_of_2(tokens) // 2
    while limit >= smallest:
        sizes.append(padded(ceil_div(tokens, ceil_div(tokens, limit)), min(limit, 128)))
        limit //= 2
    return sizes


def widest_tile(p: Problem, rows: int, most: int, unit: int, fits: Callable[[Tile], bool]) -> Tile:
    """Or else the narrowest. Its width divides the classes about evenly."""
    classes = max(p.classes, 1)
    units = bisect.bisect(
        range(1, ceil_div(min(most, classes), unit) + 1),
        False,
        key=lambda n: not fits(Tile(rows, min(n * unit, classes))),
    )
    return Tile(rows, min(padded(ceil_div(classes, ceil_div(classes, max(units, 1) * unit)), unit), classes))


def forward_tiles(p: Problem, strategy: str, casts_once: bool, room: float) -> list[Tile]:
    whole = p.whole_rows or strategy != "recompute"
    tiles = []
    for rows in chunk_sizes(p.tokens, 8 if p.whole_rows else SMALLEST_CHUNK):

        def fits(tile: Tile) -> bool:
            return forward_bytes(p, strategy, casts_once, tile) <= room

        if p.epilogue and p.cast and not casts_once:
            tiles.append(widest_tile(p, rows, SLICE_CLASSES, 256, fits))
        elif p.epilogue or whole:
            tiles.append(Tile(rows, max(p.classes, 1)))
        else:
            tiles.append(widest_tile(p, rows, max(AMPLE_CLASSES, AMPLE_LOGITS // rows), SMALLEST_CHUNK, fits))
    return tiles


def backward_tiles(p: Problem, strategy: str, casts_once: bool, room: float) -> list[Tile]:
    def fits(tile: Tile) -> bool:
        return backward_bytes(p, strategy, casts_once, tile) <= room

    tiles = []
    for rows in chunk_sizes(p.tokens, SMALLEST_CHUNK):
        stored = p.epilogue and strategy == "keep" and p.upstream != "entropy" and rows >= p.tokens
        most = p.classes if stored or p.fp8 else max(AMPLE_CLASSES, AMPLE_LOGITS // rows)
        tile = widest_tile(p, rows, most, 256, fits)
        tiles.append(tile if fits(tile) else widest_tile(p, rows, 256, SMALLEST_CHUNK, fits))
    return tiles


def possible_strategies(p: Problem) -> list[str]:
    scales_rows = p.upstream in ("per_token", "log_probs") and not (p.trained or p.needs_bias)
    possible = {"keep": p.may_keep and not p.teacher_hidden, "ahead": p.upstream == "scalar" or scales_rows}
    return [name for name in STRATEGIES if name == "recompute" or (needs_any(p) and possible[name])]


def candidates(p: Problem, limit: float, strategies: list[str], most_rows: float) -> list[Plan]:
    """For each strategy and height of tile, the widest that fits, whether or not any does."""
    plans = []
    for strategy in strategies:
        for casts_once in (False, True) if p.cast and p.trained >= p.hidden else (False,):  # never for a frozen head
            way = p, strategy, casts_once
            room = limit - held_bytes(*way)
            forward = [tile for tile in forward_tiles(*way, room) if tile.rows < most_rows]
            backward: list[Tile | None] = [None]
            if needs_any(p) and (strategy != "ahead" or p.upstream == "log_probs"):
                backward = [tile for tile in backward_tiles(*way, room) if tile.rows < most_rows]
            plans += [Plan(strategy, first, second, casts_once) for first in forward for second in backward]
    return plans


def default_budget(p: Problem) -> int:
    """It does not grow with the number of tokens, but for the few numbers that each one needs."""
    tile = Tile(DEFAULT_TOKENS, p.classes)
    logits = tile.rows * padded(p.classes) * p.itemsize * 5 // 4
    beside = operand_bytes(p, tile, False) + backpropagation_bytes(p, tile, True) + library_bytes(p, tile, False, False)
    return held_bytes(p, "ahead", p.trained >= p.hidden) + logits + beside


def least_workspace(p: Problem) -> int:
    return min(workspace_bytes(p, plan) for plan in candidates(p, 0, possible_strategies(p), float("inf")))


@functools.lru_cache(maxsize=4096)
def choose_plan(p: Problem, budget: int | None, strategy: str | None = None) -> Plan:
    """The fastest plan within `budget`. Without one, the smallest that is nearly as fast as the default allows."""
    strategies = [strategy] if strategy else possible_strategies(p)
    if plateau := budget is None and p.tokens >= PLATEAU_TOKENS:
        p, strategies = p._replace(tokens=PLATEAU_TOKENS, all_tokens=0), [name for name in strategies if name != "keep"]
    limit = default_budget(p) if budget is None else budget
    sizes = {
        plan: workspace_bytes(p, plan)
        for plan in candidates(p, limit, strategies, PLATEAU_TOKENS if plateau else float("inf"))
    }
    plans = [plan for plan, size in sizes.items() if size <= limit]
    if not plans and budget is None:  # a strategy that was fixed for other shapes
        plans = [min(sizes, key=sizes.__getitem__)]
    if not plans:
        raise ValueError(f"max_workspace_bytes is {budget}, but these shapes need at least {min(sizes.values())}")
    if budget is None:
        fewest = min(matmuls(p, plan.strategy) for plan in plans)
        plans = [plan for plan in plans if matmuls(p, plan.strategy) == fewest]
    seconds = {plan: estimated_seconds(p, plan) for plan in plans}
    slowest = min(seconds.values()) * (TOLERATED_SLOWDOWN if budget is None else 1)
    least = min(sizes[plan] for plan in plans if seconds[plan] <= slowest)
    most = least + max(WORTH_SAVING[0] * least, WORTH_SAVING[1])
    return min((plan for plan in plans if sizes[plan] <= most), key=lambda plan: (seconds[plan], sizes[plan]))


def rounded_up(tokens: int) -> int:
    """By at most 3%. The count of tokens changes with every batch, and this lets their plans be cached."""
    return padded(tokens, max(ceil_power_of_2(tokens) // 64, 1))
