"""Choosing a strategy and the tiles' sizes: a pure function of a `Problem` and a budget, with no tensor in sight.

For each strategy and each height of tile, it takes the widest tile that fits, and then compares estimated times. The
strategies, the routes and the ways of multiplying back each say what they cost.
"""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..kernels.tiling import ceil_div, ceil_power_of_2
from . import costs
from .backward import DenseBackward, SampledBackward
from .problem import SMALLEST_SIDE, Problem, Schedule, Tile, ample_columns, padded
from .routes import ColumnLimit
from .strategies import GENERAL_STRATEGY, STRATEGIES, Strategy

# The ample budget has room for this many tokens' logits in half precision: enough for one tile at the matmul limit.
DEFAULT_TOKENS = 8192
# From this many tokens on, the default schedule is always the same, so that its memory stops growing.
PLATEAU_TOKENS = 32768
# By default, memory is saved for as long as the estimated time stays within this multiple of the best.
TOLERATED_SLOWDOWN = 1.02
# One estimate has to be this multiple of another to outweigh a matmul that it saves.
ESTIMATE_ERROR = 1.25
# A saving is not worth any time unless it is this share of the memory, and this many bytes.
SHARE_WORTH_SAVING, BYTES_WORTH_SAVING = 0.1, 2**26
# Where sampling has to keep the exact call's tiles, and those fill the default limit, it may take this share more.
ROOM_BESIDE_EXACT_TILES = 0.5
# Backward's tiles are a multiple of this many classes wide, wherever one such fits.
BACKWARD_UNIT = 256
# And all but the smallest tiles are a multiple of this many tokens tall.
ROW_UNIT = 128


def held_bytes(problem: Problem, strategy: type[Strategy], casts_once: bool) -> int:
    """What lasts from forward to the end of backward."""
    return costs.per_call_bytes(problem, casts_once) + strategy.held_bytes(problem)


def workspace_bytes(problem: Problem, schedule: Schedule) -> int:
    """An upper bound on what is allocated beyond the results and one fp32 [tokens, H] buffer."""
    strategy, casts_once = schedule.strategy, schedule.casts_once
    tile = schedule.forward_tile
    a_tile = costs.operand_bytes(problem, tile, casts_once) + strategy.forward_bytes(problem, tile)
    if schedule.backward_tile is not None:
        tile = schedule.backward_tile
        a_tile = max(a_tile, costs.operand_bytes(problem, tile, casts_once) + strategy.backward_bytes(problem, tile))
    return held_bytes(problem, strategy, casts_once) + a_tile


def even_height(tokens: int, most: int) -> int:
    """The height of the fewest tiles of at most `most` rows that divide the tokens about evenly."""
    return padded(ceil_div(tokens, ceil_div(tokens, most)), min(most, ROW_UNIT))


def chunk_sizes(tokens: int, smallest: int) -> list[int]:
    """Heights for a tile, from all the tokens down to `smallest`, halving."""
    sizes, limit = [max(tokens, 1)], ceil_power_of_2(tokens) // 2
    while limit >= smallest:
        sizes.append(even_height(tokens, limit))
        limit //= 2
    return sizes


def widest_tile(problem: Problem, rows: int, limit: ColumnLimit, fits: Callable[[Tile], bool]) -> Tile:
    """The widest tile of so many rows that fits, or the narrowest if none does. It divides the classes about evenly."""
    classes, unit = max(problem.classes, 1), limit.unit
    widths = range(unit, min(limit.most, classes) + unit, unit)
    fitting = bisect.bisect(widths, False, key=lambda width: not fits(Tile(rows, min(width, classes))))
    tiles_across = ceil_div(classes, max(fitting, 1) * unit)
    return Tile(rows, min(padded(ceil_div(classes, tiles_across), unit), classes))


def forward_tiles(problem: Problem, strategy: type[Strategy], casts_once: bool, room: float) -> list[Tile]:
    """For each height, the widest tile that forward can make within `room` bytes."""

    def fits(tile: Tile) -> bool:
        return costs.operand_bytes(problem, tile, casts_once) + strategy.forward_bytes(problem, tile) <= room

    def of_height(rows: int) -> Tile:
        limit = problem.route.forward_columns(problem, rows, casts_once, strategy.needs_whole_rows)
        return Tile(rows, max(problem.classes, 1)) if limit is None else widest_tile(problem, rows, limit, fits)

    # Where a tile can never be narrower than the vocabulary, only fewer rows make it small.
    tiles = [of_height(rows) for rows in chunk_sizes(problem.tokens, 8 if problem.needs_whole_rows else SMALLEST_SIDE)]
    if strategy.needs_whole_rows and not fits(tiles[0]):  # halving the height could leave half of the room unused
        heights = range(ROW_UNIT, problem.tokens, ROW_UNIT)
        if tallest := ROW_UNIT * bisect.bisect(heights, False, key=lambda rows: not fits(of_height(rows))):
            tiles.append(of_height(even_height(problem.tokens, tallest)))
    return tiles


def backward_tiles(problem: Problem, strategy: type[Strategy], casts_once: bool, room: float) -> list[Tile]:
    """For each height, the widest tile that backward can make within `room` bytes."""

    def fits(tile: Tile) -> bool:
        return costs.operand_bytes(problem, tile, casts_once) + strategy.backward_bytes(problem, tile) <= room

    tiles = []
    for rows in chunk_sizes(problem.tokens, SMALLEST_SIDE):
        is_free = rows >= problem.tokens and strategy.backward_tiles_are_free(problem)
        most = problem.classes if is_free or problem.backward.prefers_whole_rows else ample_columns(rows)
        tile = widest_tile(problem, rows, ColumnLimit(most, BACKWARD_UNIT), fits)
        if not fits(tile):
            tile = widest_tile(problem, rows, ColumnLimit(BACKWARD_UNIT, SMALLEST_SIDE), fits)
        tiles.append(tile)
    return tiles


def may_cast_once(problem: Problem) -> bool:
    """Whether the heads may be cast whole, a teacher's too. Only a step that makes a gradient of that size may."""
    return problem.trained_hidden_size >= problem.hidden_size


def candidates(
    problem: Problem, budget: float, strategy: type[Strategy], like: Schedule | None = None
) -> list[Schedule]:
    """Every pair of a forward and a backward tile, whether or not it is within the budget.

    With a schedule to be `like`, forward has that one's tile.
    """
    schedules = []
    for casts_once in (False, True) if problem.weight_copy.allocated and may_cast_once(problem) else (False,):
        room = budget - held_bytes(problem, strategy, casts_once)
        forward = forward_tiles(problem, strategy, casts_once, room) if like is None else [like.forward_tile]
        backward: Sequence[Tile | None] = [None]
        if strategy.makes_tiles_in_backward(problem):
            backward = backward_tiles(problem, strategy, casts_once, room)
        if like is None or casts_once == like.casts_once:
            schedules += [Schedule(strategy, first, second, casts_once) for first in forward for second in backward]
    return schedules


def ample_budget(problem: Problem) -> int:
    """Room for one tile of `DEFAULT_TOKENS` whole rows. It grows with the tokens only by a few numbers for each."""
    tile = Tile(DEFAULT_TOKENS, problem.classes)
    logits = tile.rows * padded(problem.classes) * problem.itemsize * 5 // 4  # and a quarter more, for their records
    beside = costs.operand_bytes(problem, tile, casts_once=False) + costs.row_maths_bytes(problem, tile)
    beside += problem.backward.workspace_bytes(problem, tile, has_factor=True)
    bounded = [strategy for strategy in STRATEGIES if not strategy.holds_all_logits]
    return logits + beside + max(held_bytes(problem, strategy, may_cast_once(problem)) for strategy in bounded)


def default_budget(problem: Problem, strategy: type[Strategy]) -> int:
    """The ample budget, but with no more for tiles than the card allows. Kept logits and a cast head count as tiles."""
    card = problem.card
    tiles = card.frozen_tile_bytes if problem.is_frozen_with_one_target else card.tile_bytes
    beside_tiles = costs.per_call_bytes(problem, casts_once=False) + strategy.held_beside_tiles(problem)
    return min(ample_budget(problem), tiles + beside_tiles)


@functools.lru_cache(maxsize=4096)
def least_workspace(problem: Problem) -> int:
    """The smallest budget for which there is a schedule. Fewer tokens never need more."""
    return min(workspace_bytes(problem, schedule) for schedule in candidates(problem, 0, GENERAL_STRATEGY))


def check_budget(budget: int, least: int) -> None:
    if budget < least:
        raise ValueError(f"max_workspace_bytes is {budget}, but these shapes need at least {least}")


def first_better_strategy(problem: Problem) -> tuple[type[Strategy], int] | None:
    """The first strategy to displace the general one as the budget grows, and from about which budget on."""
    budgets = [int(least_workspace(problem) * 2 ** (step / 8)) for step in range(256)]
    index = bisect.bisect(budgets, False, key=lambda each: choose(problem, each).strategy is not GENERAL_STRATEGY)
    return (choose(problem, budgets[index]).strategy, budgets[index]) if index < len(budgets) else None


class Estimate(NamedTuple):
    seconds: float
    size: int  # of the workspace
    fits: bool


def estimates(
    problem: Problem, budget: int | None, strategies: Sequence[type[Strategy]], like: Schedule | None = None
) -> dict[Schedule, Estimate]:
    """Of every candidate of these strategies."""
    most_rows = math.inf
    if budget is None and problem.tokens >= PLATEAU_TOKENS:
        problem, most_rows = problem._replace(tokens=PLATEAU_TOKENS, all_tokens=0), PLATEAU_TOKENS
    found = {}
    for strategy in strategies:
        limit = default_budget(problem, strategy) if budget is None else budget
        is_as_exact = budget is None and like is not None and strategy is like.strategy
        most = limit + problem.card.tile_bytes * ROOM_BESIDE_EXACT_TILES * is_as_exact
        for schedule in candidates(problem, limit, strategy, like):
            if max(schedule.forward_tile.rows, (schedule.backward_tile or schedule.forward_tile).rows) < most_rows:
                size = workspace_bytes(problem, schedule)
                # Rounded, so that equal times tie whatever the order of their sums, and the smaller schedule wins.
                found[schedule] = Estimate(round(strategy.seconds(problem, schedule), 13), size, size <= most)
    return found


def best_of(found: dict[Schedule, Estimate], saves_memory: bool) -> Schedule:
    """The fastest or, if it `saves_memory`, the smallest that is nearly as fast."""
    slowest = min(each.seconds for each in found.values()) * (TOLERATED_SLOWDOWN if saves_memory else 1)
    least = min(each.size for each in found.values() if each.seconds <= slowest)
    most = least + max(SHARE_WORTH_SAVING * least, BYTES_WORTH_SAVING)
    return min((schedule for schedule, each in found.items() if each.size <= most), key=found.__getitem__)


def with_fewest_matmuls(problem: Problem, found: dict[Schedule, Estimate]) -> dict[Schedule, Estimate]:
    """But not where the limit leaves them such small tiles that recomputing is faster."""
    general = min((found[each].seconds for each in found if each.strategy is GENERAL_STRATEGY), default=math.inf)

    def is_too_slow(schedule: Schedule) -> bool:
        if schedule.strategy.holds_all_logits:  # which is the most memory, and so has to win outright
            return found[schedule].seconds > general
        return schedule.forward_tile.rows < problem.tokens and found[schedule].seconds > general * ESTIMATE_ERROR

    schedules = [each for each in found if not is_too_slow(each)]
    fewest = min(each.strategy.matmuls(problem) for each in schedules)
    return {each: found[each] for each in schedules if each.strategy.matmuls(problem) == fewest}


def offered(problem: Problem, budget: int | None, keeps_if_frozen: bool = False) -> list[type[Strategy]]:
    """The strategies that are possible, less those that would hold all logits where that is not wanted."""
    holds_too_much = budget is None and problem.tokens >= PLATEAU_TOKENS
    holds_too_much |= problem.is_frozen_with_one_target and not keeps_if_frozen
    return [each for each in STRATEGIES if each.is_possible(problem) and not (each.holds_all_logits and holds_too_much)]


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem, budget: int | None, strategy: type[Strategy] | None = None) -> Schedule:
    """The fastest schedule within `budget`, of this `strategy` if one is given.

    Without a budget it takes the fewest matmuls that fit the default one, and then the smallest schedule that is
    nearly as fast as any.
    """
    if problem.backward is SampledBackward:
        return choose_sampled(problem, budget, strategy)
    found = estimates(problem, budget, [strategy] if strategy else offered(problem, budget))
    smallest = min(found, key=lambda schedule: found[schedule].size)
    if budget is not None:
        check_budget(budget, found[smallest].size)
    fitting = {schedule: each for schedule, each in found.items() if each.fits}
    if not fitting:  # a strategy that was traced for other shapes
        return smallest
    if budget is not None:
        return best_of(fitting, saves_memory=False)
    best = best_of(with_fewest_matmuls(problem, fitting), saves_memory=True)
    if problem.backward is not DenseBackward:  # an approximation's workspace is not worth another matmul
        exact = choose(problem._replace(backward=DenseBackward), budget, strategy)
        if exact.strategy.matmuls(problem) < best.strategy.matmuls(problem):
            return exact._replace(is_exact=True)
    return best


def choose_sampled(problem: Problem, budget: int | None, strategy: type[Strategy] | None) -> Schedule:
    """The best schedule that samples its tiles, or the exact one if none fits or would be faster.

    The loss has to keep the exact call's bits. Where those depend on the tiles, forward's stay as they are.
    """
    exact_problem = problem._replace(backward=DenseBackward)
    exact = choose(exact_problem, budget, strategy)
    # A sample that is drawn in forward has to treat all tokens alike, whatever gradient then arrives for each.
    wants_to_keep = problem.arriving != "scalar"
    strategies, like = [strategy] if strategy else offered(problem, budget, keeps_if_frozen=wants_to_keep), None
    if problem.route.bits_depend_on_tiles:
        strategies, like = (
            [each for each in strategies if each.needs_whole_rows == exact.strategy.needs_whole_rows],
            exact,
        )
    slowest = estimates(exact_problem, budget, [exact.strategy], like=exact)[exact].seconds
    fitting = {schedule: each for schedule, each in estimates(problem, budget, strategies, like).items() if each.fits}
    kept = {
        schedule: each for schedule, each in fitting.items() if schedule.strategy.holds_all_logits and wants_to_keep
    }
    found = {
        schedule: each
        for schedule, each in (kept or fitting).items()
        if each.seconds < slowest
        if SampledBackward.for_tile(problem, schedule.strategy.multiplied_tile(problem, schedule)) is SampledBackward
    }
    return best_of(found, saves_memory=budget is None) if found else exact._replace(is_exact=True)


def rounded_up(tokens: int) -> int:
    """A count of tokens, raised by at most 3%. It changes with every batch, and this lets schedules be cached."""
    return padded(tokens, max(ceil_power_of_2(tokens) // 64, 1))
