"""The costs that strategies, routes and ways of multiplying back have in common.

Bytes are upper bounds: a budget is held by them. Seconds are estimates from the rates of `cards.py` and the figures
below, which were measured on an H200. Only their ratios matter.
"""

from ..core.plain import KL_SLAB_COPIES, MIXTURE_SLAB_COPIES, SLAB, SLAB_COPIES
from .cards import Card
from .problem import CAST_CLASSES, SMALLEST_SIDE, Problem, Tile, padded
from .top_classes import bytes_a_token

FP8_SPEEDUP = 1.88  # of a matmul, over half precision
SECONDS_PER_CALL = 5e-6
HOST_SECONDS_PER_TILE = 3e-4  # in each of forward and backward
EXPOSED = 0.25  # the share of the shorter of arithmetic and memory traffic that the longer fails to hide
EXPOSED_WHEN_ADDING = 0.5  # the same for a matmul that adds to a large fp32 sum, which it does in its epilogue


def per_call_bytes(problem: Problem, casts_once: bool) -> int:
    """What every strategy holds from forward to the end of backward."""
    gathered_records = problem.ranks if problem.ranks > 1 else 0
    numbers = 32  # a token's labels, indices, results and upstream gradients
    numbers += 2 * problem.record_fields * (1 + gathered_records) + 32 * problem.selected
    if problem.without_kernels or problem.selected > 0:
        numbers += 64  # PyTorch's temporaries
    by_class = problem.class_copy_bytes + (problem.weight_copy.allocated if casts_once else 0)
    return 8192 + problem.all_tokens * problem.sum_itemsize * numbers + problem.classes * by_class


def operand_bytes(problem: Problem, tile: Tile, casts_once: bool) -> int:
    """The copies of a tile's hidden states and of its slice of the head, and the blocks that are widened."""
    hidden = tile.rows * (
        (problem.hidden_size + problem.teacher_hidden_size) * problem.hidden_copy_bytes + 32 * problem.sum_itemsize
    )
    head = 0 if casts_once else min(tile.columns, CAST_CLASSES) * problem.weight_copy.allocated
    block = min(problem.widening_block, max(min(tile), SMALLEST_SIDE))
    return hidden + head + 4 * 4 * block**2  # four blocks of fp32


def row_maths_bytes(problem: Problem, tile: Tile) -> int:
    """What a pass over a tile of logits needs beside the tile and its gradient."""
    rows, columns, itemsize = tile.rows, padded(tile.columns), problem.sum_itemsize
    records = (
        rows * (columns // 1024 + 18) * problem.record_fields * itemsize
    )  # the board, or those waiting to be merged
    bias = columns * 2 * itemsize
    total = rows * columns * problem.target_copy_bytes + records + bias
    if problem.finds_selected:
        total += rows * bytes_a_token(columns, problem.selected, itemsize, problem.ranks, problem.without_kernels)
    if problem.without_kernels:
        copies = KL_SLAB_COPIES if problem.has_teacher else SLAB_COPIES
        copies = MIXTURE_SLAB_COPIES if problem.mixture else copies
        total += copies * itemsize * min(rows * columns, max(SLAB, columns))
    return total


def flops_per_second(card: Card, itemsize: int) -> float:
    return {1: FP8_SPEEDUP * card.half_flops, 2: card.half_flops}.get(itemsize, card.single_flops)


def stream_seconds(card: Card, moved_bytes: float) -> float:
    """Of a kernel that is bound by memory."""
    return moved_bytes / card.bandwidth + SECONDS_PER_CALL


def matmul_seconds(
    card: Card, tile: Tile, depth: int, itemsize: int, moved_bytes: float, exposed: float = EXPOSED
) -> float:
    """Of a matmul with one side of `depth`, whose other two are the tile's."""
    arithmetic = 2 * tile.rows * tile.columns * depth / flops_per_second(card, itemsize)
    traffic = moved_bytes / card.bandwidth
    return max(arithmetic, traffic) + exposed * min(arithmetic, traffic) + SECONDS_PER_CALL


def cast_seconds(problem: Problem, classes: int, casts_once: bool) -> float:
    """Of making operands of so many classes, for one tile."""
    if casts_once or not problem.weight_copy.moved:
        return 0
    return stream_seconds(problem.card, classes * problem.weight_copy.moved)


def forward_matmul_seconds(problem: Problem, tile: Tile, casts_once: bool, stored_bytes: int) -> float:
    """Of the matmuls for a tile's logits, the student's and any teacher's, which store so many bytes."""
    depth = problem.hidden_size + problem.teacher_hidden_size
    moved = (tile.rows + tile.columns) * depth * problem.itemsize + stored_bytes
    casting = cast_seconds(problem, tile.columns, casts_once)
    return matmul_seconds(problem.card, tile, depth, problem.itemsize, moved) + casting


def pass_seconds(problem: Problem, tile: Tile, seconds_a_tile: float, casts_once: bool, into_buffer: bool) -> float:
    """Of a pass over all tiles. `into_buffer` says that it sums the weights' gradient in fp32, to be rounded later."""
    tiles = max(problem.tokens / tile.rows, 1) * max(problem.classes / tile.columns, 1)
    seconds = max(tiles * seconds_a_tile, (tiles - 1) * HOST_SECONDS_PER_TILE)  # with small tiles the host is slower
    if casts_once:
        seconds += cast_seconds(problem, problem.classes, casts_once=False)
    if into_buffer and problem.trained_hidden_size:
        seconds += stream_seconds(problem.card, problem.classes * problem.trained_hidden_size * (4 + problem.itemsize))
    return seconds
