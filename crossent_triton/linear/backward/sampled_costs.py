"""What the sampled backward costs, and so whether a tile is worth sampling. `costs.py` says what these figures are."""

from ...core.plain.matrix import BLOCK_COLUMNS, BLOCK_ROWS
from ...kernels.tiling import ceil_power_of_2
from .. import costs
from ..cards import Card
from ..problem import Problem, Tile, padded
from .survey import DIRECTIONS, EXACT_SHARES, MOST_BLOCKS, token_blocks

# Before it has seen a tile, the planner expects these shares of each dense matmul to be needed, as for gpt2 at 1%.
HIDDEN_SHARE, WEIGHT_SHARE = 0.2, 0.35
# How many small operations the survey and the samples take.
CALLS = 150
# The most classes that are gathered for one matmul. Without kernels, a CPU would take fresh pages for each large one.
MOST_GATHERED, MOST_GATHERED_PLAINLY = 16384, 1024
# And the most elements of the head's gradient that one matmul makes apart from it, to be scattered.
MOST_SCATTERED = 2**24


def piece_of(classes: int, without_kernels: bool) -> int:
    """How many of a tile's classes are gathered at once."""
    return min(padded(classes // 4 + 1), MOST_GATHERED_PLAINLY if without_kernels else MOST_GATHERED)


def exact_piece_of(classes: int, hidden_size: int, without_kernels: bool) -> int:
    """The same for the classes whose rows of the head's gradient are exact."""
    return min(piece_of(classes, without_kernels), padded(MOST_SCATTERED // hidden_size))


def seconds_an_entry(card: Card, hidden_size: int, itemsize: int) -> tuple[float, float]:
    """For each entry of a tile: of one dense matmul, and of reading it once."""
    return 2 * hidden_size / costs.flops_per_second(card, itemsize), itemsize / card.bandwidth


def break_even_share(card: Card, hidden_size: int, itemsize: int) -> float:
    """The share of a dense matmul at which gathering a sample and multiplying that takes just as long."""
    dense, reading = seconds_an_entry(card, hidden_size, itemsize)
    # A gather reads the whole tile. It writes its share of that, and of the head for each block of tokens.
    return (dense - reading) / (dense + reading * (1 + 2 * hidden_size / 1024))


def expected_saving(problem: Problem, tile: Tile) -> float:
    """In seconds, against the dense matmuls. It is negative where the survey costs more than sampling can save."""
    dense, reading = seconds_an_entry(problem.card, problem.hidden_size, problem.itemsize)
    most_share = break_even_share(problem.card, problem.hidden_size, problem.itemsize)
    if most_share <= 0:
        return 0
    shares = [HIDDEN_SHARE] * problem.needs_hidden + [WEIGHT_SHARE] * (
        problem.trained_hidden_size >= problem.hidden_size
    )
    saved = tile.rows * sum((dense - reading) * max(1 - share / most_share, 0) for share in shares)
    head_readings = problem.needs_hidden * (1 + min(tile.rows / max(problem.tokens, 1), 1))  # one is for all tiles
    survey = reading * (2 * tile.rows + head_readings * problem.hidden_size)
    return tile.columns * (saved - survey) - CALLS * costs.SECONDS_PER_CALL


def can_pay(problem: Problem, tile: Tile) -> bool:
    """Only whole rows are sampled. The parts of a row can nearly cancel, so a part does not show the error allowed."""
    return tile.columns >= problem.classes and expected_saving(problem, tile) > 0


def head_spread_bytes(problem: Problem) -> int:
    """A norm and a sketch for each class. The kernel pads the sketch to a power of two."""
    by_class = padded(problem.classes) * (8 + ceil_power_of_2(DIRECTIONS) * problem.sum_itemsize)
    return problem.needs_hidden * (by_class + (problem.hidden_size + DIRECTIONS) * problem.sum_itemsize)


def workspace_bytes(problem: Problem, tile: Tile) -> int:
    """The vectors of the survey, and then the largest of its probes or of the gathered operands."""
    rows, classes, hidden_size, wide = (
        padded(tile.rows + 1),
        padded(tile.columns),
        problem.hidden_size,
        problem.sum_itemsize,
    )
    blocks, counts, piece = (
        len(token_blocks(tile.rows)),
        len(EXACT_SHARES),
        piece_of(tile.columns, problem.without_kernels),
    )
    vectors = classes * (blocks * 64 + 64) + rows * (counts * 64 + 64) + hidden_size * DIRECTIONS * 8 * wide
    probes = (classes + rows + hidden_size) * (MOST_BLOCKS + DIRECTIONS + counts) * 3 * wide
    if problem.without_kernels:  # which widens a block at a time
        vectors += 3 * wide * min(BLOCK_ROWS * BLOCK_COLUMNS, classes * max(rows, hidden_size))
    else:  # whose probes and products are padded, and have a part for each split of their sums
        probes = 2 * probes + 64 * wide * (classes + rows + hidden_size)
        probes += (classes * rows + (classes + rows) * hidden_size) // 32
    gathered = (token_blocks(tile.rows)[0].stop + hidden_size) * piece * problem.itemsize
    if problem.trained_hidden_size:
        scattered = 2 * exact_piece_of(tile.columns, hidden_size, problem.without_kernels) * hidden_size * wide
        gathered = max(gathered, (piece + hidden_size) * rows * problem.itemsize + scattered)
    return head_spread_bytes(problem) + vectors + max(probes, gathered)
