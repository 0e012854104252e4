"""How to cut the logits into tiles: a pure function of shapes, dtypes, needed gradients and the budget."""

import bisect
import functools
from collections.abc import Callable

from ..kernels.tiling import ceil_div, ceil_power_of_2
from .plans import SLICE_CLASSES, SMALLEST_CHUNK, STRATEGIES, Plan, Problem, Tile, matmuls, needs_any, padded
from .roofline import estimated_seconds
from .workspace import (
    backpropagation_bytes,
    backward_bytes,
    forward_bytes,
    held_bytes,
    library_bytes,
    operand_bytes,
    workspace_bytes,
)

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


@functools.lru_cache(maxsize=4096)
def least_workspace(p: Problem) -> int:
    """Of "recompute", the one strategy that every call can take. Fewer tokens never need more."""
    return min(workspace_bytes(p, plan) for plan in candidates(p, 0, ["recompute"], float("inf")))


def check_budget(budget: int, least: int) -> None:
    if budget < least:
        raise ValueError(f"max_workspace_bytes is {budget}, but these shapes need at least {least}")


def budget_for_ahead(p: Problem) -> int | None:
    """From about which budget on "ahead" is chosen, if it ever is."""
    budgets = [int(least_workspace(p) * 2 ** (step / 8)) for step in range(256)]
    index = bisect.bisect(budgets, False, key=lambda budget: choose_plan(p, budget).strategy == "ahead")
    return budgets[index] if index < len(budgets) else None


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
    if budget is not None:
        check_budget(budget, min(sizes.values()))
    plans = [plan for plan, size in sizes.items() if size <= limit]
    if not plans:  # a strategy that was fixed for other shapes
        plans = [min(sizes, key=sizes.__getitem__)]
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
