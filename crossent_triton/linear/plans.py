"""What is planned for, and what a plan is: one of three strategies, and its tiles.

keep       All the logits, or their exponentials, are kept until backward turns them into the gradient.
ahead      Tiles of whole rows. Forward makes the gradients, and backward only scales them.
recompute  Forward stores nothing, and backward makes tiles of many tokens by a few classes.
"""

from typing import NamedTuple

from ..kernels.tiling import ceil_div

STRATEGIES = ("keep", "ahead", "recompute")
SMALLEST_CHUNK = 64
# Classes at a time wherever a slice of the head is cast.
SLICE_CLASSES = 8192
# The side of the blocks in which a matmul is widened where the library cannot do it: on a GPU, and on a CPU.
WIDENING_BLOCK = (4096, 512)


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
    copied_target: int = 0  # the same for each probability of a tile
    copied_by_class: int = 0  # and for each class, to make the biases and the class weights contiguous
    cast: int = 0  # columns of the heads that are stored in another dtype, or in strides that no matmul reads
    stages: bool = False  # no matmul can write the weights' gradient: it is rescaled for fp16, or of a third dtype
    fp8: bool = False
    record_words: int = 8
    selected: int = 0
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
