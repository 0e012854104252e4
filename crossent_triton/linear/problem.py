"""What the planner is asked, and what it answers. Both are plain values, so that answers can be cached."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, NamedTuple

from ..kernels.tiling import ceil_div
from .cards import H200, Card

if TYPE_CHECKING:
    from .backward import DenseBackward
    from .routes import Route
    from .strategies import Strategy

# The least side of a tile, and what its rows are padded to a multiple of.
SMALLEST_SIDE = 64
# The most classes in a slice of a head, where slices are cast.
CAST_CLASSES = 8192

# What backward will be given:
#   scalar     one number, from a reduced loss.
#   per_token  a number for each token, which scales its row of the logits' gradient.
#   log_probs  most likely the same. But the log-sum-exp is returned too, and may get a gradient.
#   any        gradients that do more than scale rows: of selected classes, or for a probability target.
#   entropy    the same, and one through the entropy, which not every route can make.
Arriving = Literal["scalar", "per_token", "log_probs", "any", "entropy"]


class CopyCost(NamedTuple):
    """The bytes that it takes to make a matmul's operand of one class's row of a weight."""

    allocated: int = 0  # with any temporaries
    moved: int = 0  # read and written


class Problem(NamedTuple):
    """All that the cost of a call depends on."""

    tokens: int  # that reach the matmuls
    all_tokens: int  # with the ignored
    hidden_size: int  # the student's, plus an adapter's rank
    classes: int
    route: type[Route]  # how a tile's logits are made
    backward: type[DenseBackward]  # how a tile's gradient is multiplied back
    itemsize: int = 2  # of the matmuls' operands
    is_fp16: bool = False  # whether the operands are fp16, which has the size of bf16 and less range
    logits_itemsize: int = 4
    teacher_hidden_size: int = 0
    has_stored_teacher: bool = False  # whose logits are given, in place of its head

    # The gradients:
    arriving: Arriving = "scalar"
    needs_hidden: bool = True
    trained_hidden_size: int = 0  # the part of `hidden_size` whose weights need a gradient
    needs_bias: bool = False
    needs_probabilities: bool = False
    # Whether the weights' gradient always goes through an fp32 buffer: it is rescaled for fp16, or has a third dtype.
    always_buffers: bool = False
    has_weight_grad: bool = False  # whether backward adds that gradient into the caller's own buffer instead
    row_factors: bool = False  # whether fp16 needs a scale for each token: see `fp16.needs_row_factors`

    # The statistics:
    mixture: bool = False  # Jensen-Shannon, whose two passes need all of a row's logits at once
    record_fields: int = 8  # a bound on the numbers in a token's record
    selected: int = 0  # classes a token
    finds_selected: bool = False  # whether those are the most likely ones, which also takes all of a row's logits

    # Copies that turn the arguments into operands:
    hidden_copy_bytes: int = 0  # for each element of the hidden states, to gather and cast them
    target_copy_bytes: int = 0  # for each probability, or stored logit of a teacher, in a tile
    class_copy_bytes: int = 0  # for each class, to make the biases and the class weights contiguous
    weight_copy: CopyCost = CopyCost()  # for each class, of all the weights whose slices are copied

    # Where it runs:
    card: Card = H200
    traced: bool = False  # what forward saves was shaped beforehand, and so has rows for the ignored tokens too
    without_kernels: bool = False  # the row maths is PyTorch's, which has temporaries
    widening_block: int = 0  # the side of the blocks in which matmuls are widened to fp32, if any are
    ranks: int = 1

    def __hash__(self) -> int:  # spelt out for mypy, which takes a tuple of classes to be unhashable
        return tuple.__hash__(self)  # type: ignore[arg-type]

    @property
    def needs_gradient(self) -> bool:
        return self.needs_hidden or self.trained_hidden_size > 0 or self.needs_bias or self.needs_probabilities

    @property
    def has_teacher(self) -> bool:
        return self.teacher_hidden_size > 0 or self.has_stored_teacher

    @property
    def needs_whole_rows(self) -> bool:
        """Whether forward's tiles must have every class, under any strategy."""
        return self.mixture or self.finds_selected

    @property
    def is_frozen(self) -> bool:
        """Whether no gradient is a sum over the tokens."""
        return not (self.trained_hidden_size or self.needs_bias)

    @property
    def is_frozen_with_one_target(self) -> bool:
        """Then forward can make each token's gradient, short of a scale, and nothing larger need outlast a tile."""
        return self.is_frozen and not (self.selected or self.needs_probabilities or self.has_teacher)

    @property
    def has_gradient_by_token(self) -> bool:
        """Whether backward is charged a matmul by the head. A target's gradient is taken to cost as much."""
        return self.needs_hidden or self.needs_probabilities

    @property
    def sum_itemsize(self) -> int:
        """The bytes of a sum or a statistic."""
        return max(self.itemsize, 4)


class Tile(NamedTuple):
    """The size of the tiles that a pass cuts the logits into. Those at the edges may be smaller."""

    rows: int  # tokens
    columns: int  # classes


class Schedule(NamedTuple):
    strategy: type[Strategy]
    forward_tile: Tile
    backward_tile: Tile | None  # None if backward will make no tile
    casts_once: bool = False  # cast the whole head, instead of a slice at a time for every chunk of tokens
    is_exact: bool = False  # although the call allows an approximation, because that would not be faster


def padded(size: int, unit: int = SMALLEST_SIDE) -> int:
    return ceil_div(size, unit) * unit


def ample_columns(rows: int) -> int:
    """A tile that need not have whole rows gains nothing from more than 2**26 logits, once it has 16384 classes."""
    return max(16384, 2**26 // rows)


def buffers_weight_gradient(problem: Problem, tile: Tile, tokens: int) -> bool:
    """Whether backward sums the weights' gradient in an fp32 buffer, instead of writing it where it belongs."""
    if problem.has_weight_grad:
        return False
    return problem.trained_hidden_size > 0 and (problem.always_buffers or tile.rows < tokens)
