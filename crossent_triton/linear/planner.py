"""How to cut the logits into tiles: a pure function of shapes, dtypes, needed gradients and the budget.

keep       One tile of all the logits, kept until backward turns it into its gradient.
ahead      Tiles of whole rows. Forward makes the gradients, and backward only scales them.
recompute  Tiles of any size. Forward merges their statistics, and backward makes them again.
"""

import functools
from typing import NamedTuple

from ..kernels.tiling import ceil_div, ceil_power_of_2
from ..plain_rows import SLAB, SLAB_COPIES

SMALLEST_CHUNK = 64
# The default budget is what "ahead" needs for this many tokens at a time, which is at the matmul limit.
DEFAULT_TOKEN_CHUNK = 4096
# From this many tokens on, the default plan is always the same.
PLATEAU_TOKENS = 32768
# By default, memory is saved for as long as that costs no more than this share of the estimated speed.
TOLERATED_SLOWDOWN = 1.03
# Classes at a time wherever a slice of the head is cast, or its gradient is staged in fp32.
SLICE_CLASSES = 8192
# The side of the blocks in which a matmul is widened to fp32 where the library cannot do it.
WIDENING_BLOCK = 512

# The roofline, of an H100. Only ratios matter.
FLOPS_PER_SECOND = {2: 7e14, 4: 5e13, 8: 5e13}  # by bytes an element
BYTES_PER_SECOND = 3e12
SECONDS_PER_CALL = 1e-5
EXPOSED = 0.25  # the share of the shorter of arithmetic and memory traffic that the longer fails to hide
EXPOSED_WHEN_ADDING = 0.5  # the same for a matmul that adds to a large fp32 sum, which it does in its epilogue


class Problem(NamedTuple):
    tokens: int  # that reach the matmuls
    all_tokens: int
    hidden: int
    classes: int
    itemsize: int  # of the matmuls' operands
    logits_itemsize: int
    needs_hidden: bool  # which gradients are needed
    needs_weight: bool
    needs_bias: bool
    upstream: str  # "scalar", "per_token" (it scales rows), "log_probs" (it probably does) or "any"
    casts_weight: bool = False  # the head is stored in another dtype
    rescales: bool = False  # the gradient of the logits is scaled to fit fp16
    may_keep: bool = True
    may_cast_once: bool = True
    plain: bool = False  # the row maths is PyTorch's, with temporaries
    ranks: int = 1


class Plan(NamedTuple):
    strategy: str
    token_chunk: int
    class_chunk: int
    casts_once: bool = False  # cast the whole head, not a slice at a time for every token chunk


def padded(size: int) -> int:
    return ceil_div(size, SMALLEST_CHUNK) * SMALLEST_CHUNK


def needs_any(problem: Problem) -> bool:
    return problem.needs_hidden or problem.needs_weight or problem.needs_bias


def matmuls(problem: Problem, strategy: str) -> int:
    """Of 2 N H V flops each."""
    return 1 + problem.needs_hidden + problem.needs_weight + (strategy == "recompute" and needs_any(problem))


def stages_weight_gradient(problem: Problem, plan: Plan) -> bool:
    """Whether backward sums a tile's weight gradient in fp32, instead of writing it where it belongs."""
    return problem.needs_weight and (problem.rescales or plan.token_chunk < problem.tokens)


def workspace_bytes(problem: Problem, plan: Plan) -> int:
    """An upper bound on what is allocated beyond the results and one fp32 [N, H] buffer."""
    p, word = problem, max(problem.itemsize, 4)
    rows, columns = plan.token_chunk, padded(plan.class_chunk)
    stored = padded(p.classes) if plan.strategy == "keep" else columns
    # Labels, indices, records, results and upstream gradients; the copies of a collective; PyTorch's temporaries.
    total = 4096 + p.all_tokens * word * (48 + 24 * (p.ranks > 1) * p.ranks + 64 * p.plain) + rows * word * 60
    total += rows * stored * p.logits_itemsize
    if p.logits_itemsize != p.itemsize and needs_any(p):
        total += rows * columns * p.itemsize
    total += rows * p.hidden * (p.itemsize + word)  # a chunk of hidden states, gathered and cast
    total += columns * (32 + 4 * word)  # the bias, its gradient, and the offsets of the class chunks
    if p.casts_weight:
        total += (p.classes if plan.casts_once else 2 * min(columns, SLICE_CLASSES)) * p.hidden * p.itemsize
    if plan.strategy == "ahead":
        total += p.needs_weight * p.classes * p.hidden * word
        # Should the log-sum-exp be differentiated after all, backward starts again in a second buffer.
        total += (p.upstream == "log_probs" and p.needs_hidden) * p.all_tokens * p.hidden * word
    elif stages_weight_gradient(p, plan):
        total += columns * p.hidden * word
    total += 4 * 4 * min(WIDENING_BLOCK, max(min(rows, columns), SMALLEST_CHUNK)) ** 2
    if p.plain:
        total += SLAB_COPIES * word * min(rows * columns, max(SLAB, columns))
    return total


def estimated_seconds(problem: Problem, plan: Plan) -> float:
    p, rows, columns = problem, plan.token_chunk, plan.class_chunk
    tiles = max(p.tokens / rows, 1) * max(p.classes / columns, 1)
    tile, chunk, head = rows * columns, rows * p.hidden, columns * p.hidden

    def stream(moved: int) -> float:
        return moved / BYTES_PER_SECOND + SECONDS_PER_CALL

    def matmul(moved: int, exposed: float = EXPOSED) -> float:
        times = 2 * tile * p.hidden / FLOPS_PER_SECOND[p.itemsize], moved / BYTES_PER_SECOND
        return max(times) + exposed * min(times) + SECONDS_PER_CALL

    cast = stream(head * (4 + p.itemsize)) if p.casts_weight and not plan.casts_once else 0
    logits = cast + matmul((chunk + head) * p.itemsize + tile * p.logits_itemsize)
    seconds = logits + stream(tile * p.logits_itemsize)
    if columns < p.classes and plan.strategy != "keep":
        seconds += SECONDS_PER_CALL  # merging statistics
    if needs_any(p):
        seconds += stream(tile * p.itemsize)
        if plan.strategy != "ahead":
            seconds += (
                stream(tile * p.logits_itemsize + 2 * chunk * p.itemsize) + (plan.strategy == "recompute") * logits
            )
    if p.needs_hidden:
        seconds += cast + matmul((tile + head) * p.itemsize + 8 * chunk)
    accumulates = p.needs_weight and (plan.strategy == "ahead" or stages_weight_gradient(p, plan))
    if p.needs_weight:
        operands = (tile + chunk) * p.itemsize
        seconds += (
            matmul(operands + 8 * head, EXPOSED_WHEN_ADDING) if accumulates else matmul(operands + head * p.itemsize)
        )
    return tiles * seconds + accumulates * stream(p.classes * p.hidden * (4 + p.itemsize))


def chunk_sizes(size: int) -> list[int]:
    """From the whole down to the smallest, halving. Each divides the size about evenly."""
    sizes = [max(size, 1)]
    limit = ceil_power_of_2(size) // 2
    while limit >= SMALLEST_CHUNK:
        sizes.append(padded(ceil_div(size, ceil_div(size, limit))))
        limit //= 2
    return sizes


def candidates(problem: Problem) -> list[Plan]:
    p, whole = problem, max(problem.classes, 1)
    rows = chunk_sizes(p.tokens)
    plans = [Plan("recompute", r, c) for r in rows for c in chunk_sizes(p.classes)]
    if needs_any(p) and p.may_keep:
        staged = (p.rescales and p.needs_weight) or p.logits_itemsize != p.itemsize
        plans.append(Plan("keep", rows[0], min(whole, SLICE_CLASSES) if staged else whole))
    scales_rows = p.upstream in ("per_token", "log_probs") and not (p.needs_weight or p.needs_bias)
    if needs_any(p) and (p.upstream == "scalar" or scales_rows):
        plans += [Plan("ahead", r, whole) for r in rows]
    if p.casts_weight and p.needs_weight and p.may_cast_once:  # a frozen head gets nothing of its own size
        plans += [plan._replace(casts_once=True) for plan in plans if plan.token_chunk < p.tokens]
    return plans


def default_budget(problem: Problem) -> int:
    """It does not grow with the number of tokens, but for the few numbers that each one needs."""
    reference = Plan("ahead", DEFAULT_TOKEN_CHUNK, max(problem.classes, 1), problem.needs_weight)
    return workspace_bytes(problem, reference)


def least_workspace(problem: Problem) -> int:
    return min(workspace_bytes(problem, plan) for plan in candidates(problem))


@functools.lru_cache(maxsize=4096)
def choose_plan(problem: Problem, budget: int | None, strategy: str | None = None) -> Plan:
    """The fastest plan within `budget`. Without one, the smallest that is nearly as fast as the default allows."""
    limit = default_budget(problem) if budget is None else budget
    plateau = budget is None and problem.tokens >= PLATEAU_TOKENS
    problem = problem._replace(tokens=PLATEAU_TOKENS) if plateau else problem
    plans = [plan for plan in candidates(problem) if strategy in (None, plan.strategy)]
    plans = [plan for plan in plans if not plateau or plan.token_chunk < PLATEAU_TOKENS]
    sizes = {plan: workspace_bytes(problem, plan) for plan in plans}
    plans = [plan for plan in plans if sizes[plan] <= limit]
    if not plans:
        raise ValueError(f"max_workspace_bytes is {budget}, but these shapes need at least {min(sizes.values())}")
    if budget is None:
        fewest = min(matmuls(problem, plan.strategy) for plan in plans)
        plans = [plan for plan in plans if matmuls(problem, plan.strategy) == fewest]
    seconds = {plan: estimated_seconds(problem, plan) for plan in plans}
    slowest = min(seconds.values()) * (TOLERATED_SLOWDOWN if budget is None else 1)
    return min((plan for plan in plans if seconds[plan] <= slowest), key=sizes.__getitem__)


def rounded_up(tokens: int) -> int:
    """By at most 3%. The count of tokens changes with every batch, and this lets their plans be cached."""
    step = max(ceil_power_of_2(tokens) // 64, 1)
    return ceil_div(tokens, step) * step
