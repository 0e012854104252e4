"""An upper bound on the bytes that a plan holds at once."""

from ..core.plain import KL_SLAB_COPIES, MIXTURE_SLAB_COPIES, SLAB, SLAB_COPIES
from ..kernels.tiling import ceil_div, matmul_tiling
from .plans import SLICE_CLASSES, SMALLEST_CHUNK, Plan, Problem, Tile, padded, stages_weight_gradient


def word(p: Problem) -> int:
    return max(p.itemsize, 4)


def held_bytes(p: Problem, strategy: str, casts_once: bool) -> int:
    """What lasts from forward to the end of backward."""
    # Labels, indices, records, results and upstream gradients; the copies of a collective; PyTorch's temporaries.
    words = 32 + 2 * p.record_words * (1 + p.ranks * (p.ranks > 1)) + 32 * p.selected + 64 * (p.plain or p.selected > 0)
    total = 8192 + p.all_tokens * word(p) * words + p.classes * (p.copied_by_class + casts_once * p.cast * p.itemsize)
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
    each = logits * p.logits_itemsize * (1 + (p.teacher_hidden > 0)) + p.copied_target
    each += gradient * p.itemsize * (p.itemsize != p.logits_itemsize or not logits)
    # The board, or the records of tiles that wait to be merged; the bias.
    total = rows * columns * each + rows * (columns // 1024 + 18) * p.record_words * word(p) + columns * 2 * word(p)
    copies = MIXTURE_SLAB_COPIES if p.whole_rows else KL_SLAB_COPIES if p.teacher_hidden else SLAB_COPIES
    return total + p.plain * copies * word(p) * min(rows * columns, max(SLAB, columns))


def backpropagation_bytes(p: Problem, tile: Tile, has_factor: bool) -> int:
    rows, columns = padded(tile.rows), padded(tile.columns)
    total = has_factor * rows * p.trained * p.itemsize + p.needs_bias * columns * 16 * word(p)
    if p.plain:  # scaling rows, in pieces
        total += 3 * word(p) * max(2**12, p.hidden, max(p.tokens, p.classes) // 64 * p.hidden)
    if p.fp8:  # both layouts and their sums, the operands, the products, and the exact terms
        total += (
            rows * columns * 17 // 8 + (rows + columns) * (padded(p.hidden) * 5 + 64) + rows * (2 + p.selected) * 128
        )
        total += p.plain * 12 * (rows * columns + (rows * (3 + p.selected) + columns) * padded(p.hidden))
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
