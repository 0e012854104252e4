"""What the sampled backward finds out about a tile before it samples, and the chances that follow from that.

It reads the tile twice, down its columns and then along its rows. Each reading multiplies the tile, and its squares,
by a few columns of *probes*. That gives sums, norms, and a *sketch* of each gradient: its product with a few fixed
directions, which has about the same norm. The host does not wait for any of it.

Throughout, G is the tile's true gradient, with its rows' factors. Squares are of G over `unit`, to stay in range.
"""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.backend import backend_for
from ...core.call import accumulator_dtype, required
from ...core.layout import spans
from ...kernels.tiling import ceil_div
from ...parallel import shards
from ..problem import Tile, padded
from .chances import chances_at, highest_level
from .dense import TileGradient

# The hidden states' gradient takes its own classes for each block of tokens, since a block needs about half of the
# classes that a batch does.
BLOCK_TOKENS, MOST_BLOCKS = 1024, 8
# Of a sketch. It misjudges a norm by about 1% for a gradient of high rank, and by 15% for one of rank one.
DIRECTIONS = 24
# The floors under the chances. That of the tokens keeps the rows of rare classes from resting on only a few.
LEAST_CLASS_CHANCE, LEAST_TOKEN_CHANCE = 2**-10, 2**-4
# The head's gradient is exact for the classes that have most of G. These are the shares of the classes that it tries.
EXACT_SHARES = [0.6 * 0.72**step for step in range(16)]
# A centre is the mean of about so many rows. Any centre leaves the gradients unbiased.
CENTRE_ROWS = 1024
# If even the largest of some norms is below this, the squares that they were summed from may have underflowed.
SMALLEST_NORM = 1e-12


class Spread(NamedTuple):
    """An operand of backward, the head or the hidden states, as a centre and each row's difference from that."""

    centre: Tensor
    norms: Tensor  # of the differences, in float64
    sketch: Tensor  # of the differences, [rows, DIRECTIONS]
    centre_sketch: Tensor


class ClassChances(NamedTuple):
    """For the hidden states' gradient."""

    chances: Tensor  # [blocks, classes]
    centre: Tensor  # of the head
    row_sums: Tensor  # of the tile's matrix, without the factors
    block_sums: Tensor  # of G down each block's tokens, [blocks, classes]
    # [tokens, blocks]: each token's share of its block's error, by the norm that it can expect, over its factor.
    error_shares: Tensor


class TokenChances(NamedTuple):
    """For the head's gradient, with one row for each count of exact classes that could be chosen."""

    chances: Tensor  # [counts, tokens]
    exact_counts: list[int]
    ranks: Tensor  # each class's place, from the one that has most of G
    centre: Tensor  # of the hidden states
    column_sums: Tensor  # of G


class Survey(NamedTuple):
    """Chances are NaN where a gradient cannot be sampled: it is zero, or not finite, or would overflow fp16."""

    classes: ClassChances | None
    tokens: TokenChances | None
    seed: Tensor  # an integer made of the tile's own bits


def token_blocks(tokens: int) -> list[slice]:
    count = min(ceil_div(tokens, BLOCK_TOKENS), MOST_BLOCKS)
    return spans(tokens, padded(ceil_div(tokens, count)))


def survey_flops(tile: Tile, needs_hidden: bool, needs_weight: bool) -> int:
    """Of a tile's products with its probes."""
    blocks = len(token_blocks(tile.rows))
    probes = 2 * blocks + 1 + needs_hidden * (DIRECTIONS + blocks) + needs_weight * (DIRECTIONS + len(EXACT_SHARES))
    return 2 * tile.rows * tile.columns * probes


def spread_flops(operand: Tensor) -> int:
    return 2 * operand.numel() * (DIRECTIONS + 1)


@functools.cache
def random_directions(size: int, device: torch.device) -> Tensor:
    """They come from a generator of their own, so they never change, and the user's is untouched."""
    signs = torch.randint(2, (size, DIRECTIONS - 1), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return signs.to(device, torch.int8)


def spread_of(operand: Tensor) -> Spread:
    dtype, hidden_size = accumulator_dtype(operand), operand.shape[1]
    centre = operand[:: ceil_div(len(operand), CENTRE_ROWS)].mean(0, dtype=dtype)
    # One direction is the centre's own, which can be most of a gradient. The others are at right angles to it.
    along = F.normalize(centre, dim=0, eps=1e-30)[:, None]
    others = random_directions(hidden_size, operand.device).to(dtype) / (DIRECTIONS - 1) ** 0.5
    directions = torch.cat([along, others - along * (along * others).sum(0)], 1)
    ones = centre.new_ones((hidden_size, 1))
    sketch, squares = backend_for(operand, "matrix").moments(operand, directions, ones, centre=centre)
    return Spread(centre, required(squares)[:, 0].double().sqrt(), sketch, (centre[:, None] * directions).sum(0))


def norm_of(sketch: Tensor) -> Tensor:
    return torch.linalg.vector_norm(sketch, dtype=torch.float64)


def unless_too_large(allowed: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    """The `allowed` error, or NaN if that is not a positive number, or an operand as `largest` would not fit."""
    return torch.where((allowed > 0) & allowed.isfinite() & (largest < torch.finfo(dtype).max), allowed, torch.nan)


def unless_underflowed(allowed: Tensor, block_squares: Tensor, operand: Spread) -> Tensor:
    is_in_range = (block_squares.amax() > SMALLEST_NORM**2) & (operand.norms.amax() > SMALLEST_NORM)
    return torch.where(is_in_range, allowed, torch.nan)


class Surveyor:
    """`weight` is given if the hidden states need a gradient, and `hidden` if the head does."""

    def __init__(self, gradient: TileGradient, weight: Spread | None, hidden: Spread | None) -> None:
        self.weight, self.hidden = weight, hidden
        matrix = self.matrix = gradient.matrix
        self.moments = backend_for(matrix, "matrix").moments
        ones = matrix.new_ones(len(matrix), dtype=accumulator_dtype(matrix))
        self.factor = ones if gradient.factor is None else gradient.factor
        # The unit only has to keep the squares in range, so a few columns are enough to find one, unless they are zero.
        unit = (matrix[:, :: ceil_div(matrix.shape[1], 64)].abs().amax(1) * self.factor.abs()).amax()
        self.unit = torch.where(unit > 0, unit, self.factor.abs().amax())
        self.scale = self.factor / self.unit
        blocks = token_blocks(len(matrix))
        block_of_token = torch.arange(len(matrix), device=matrix.device) // blocks[0].stop
        self.in_block = (block_of_token[:, None] == torch.arange(len(blocks), device=matrix.device)).to(ones.dtype)

    def survey(self, tolerance: float, group: str | None, rows_sum_to_zero: bool) -> Survey:
        weight, hidden, blocks = self.weight, self.hidden, self.in_block.shape[1]

        # Down the columns: each block's sums and squares, and the sketch of the head's gradient.
        probes = self.in_block if hidden is None else torch.cat([self.in_block, hidden.sketch], 1)
        sums, squares = self.moments(
            self.matrix, probes * self.factor[:, None], self.in_block, scale=self.scale, transposed=True
        )
        block_sums, block_squares = sums[:, :blocks].t().contiguous(), required(squares).t().contiguous()

        # Along the rows: their sums, the sketch of the hidden states' gradient, and what each row would lose.
        first_probes, second_probes = [block_sums.new_ones((self.matrix.shape[1], 1))], []
        if weight is not None:
            scores = block_squares.double().sqrt() * weight.norms
            ascending = scores.flatten().sort().values
            first_probes.append(weight.sketch)
            second_probes.append(self.error_probes(scores, ascending))
        if hidden is not None:
            ranks, exact_counts, is_inexact = self.inexact_classes(block_squares.sum(0))
            second_probes.append(is_inexact)
        by_row, row_squares = self.moments(
            self.matrix, torch.cat(first_probes, 1), torch.cat(second_probes, 1), scale=self.scale
        )
        row_squares = required(row_squares)

        classes = tokens = None
        if weight is not None:
            row_sums = by_row[:, 0] * (not rows_sum_to_zero)  # a product, so that NaN stays
            sketch = (by_row[:, 1:] + row_sums[:, None] * weight.centre_sketch) * self.factor[:, None]
            shards.all_reduce(sketch, group)  # the shards' parts may nearly cancel, so only their sum has the norm
            allowed = tolerance * norm_of(sketch) / self.unit / shards.ranks_in(group) ** 0.5
            allowed = unless_too_large(allowed, weight.norms.amax() / LEAST_CLASS_CHANCE, self.matrix.dtype)
            allowed = unless_underflowed(allowed, block_squares, weight)
            chances = chances_at(scores, highest_level(ascending, allowed), LEAST_CLASS_CHANCE)
            norms = row_squares[:, :blocks].sqrt() * self.in_block
            error_shares = torch.where(norms > 0, norms / norms.sum(0) / self.factor[:, None], 0)
            classes = ClassChances(chances, weight.centre, row_sums, block_sums, error_shares)
        if hidden is not None:
            column_sums = block_sums.sum(0)
            allowed = tolerance * norm_of(sums[:, blocks:] + column_sums[:, None] * hidden.centre_sketch) / self.unit
            operands = [(hidden.norms * self.factor.abs()).amax(), hidden.centre.abs().amax()]
            allowed = unless_too_large(allowed, torch.maximum(*operands) / LEAST_TOKEN_CHANCE, self.matrix.dtype)
            allowed = unless_underflowed(allowed, block_squares, hidden)
            scores = row_squares[:, -len(exact_counts) :].t().double().sqrt().contiguous() * hidden.norms
            chances = chances_at(scores, highest_level(scores.sort().values, allowed), LEAST_TOKEN_CHANCE)
            largest_sums = (column_sums.abs()[:, None] * is_inexact).amax(0) * LEAST_TOKEN_CHANCE
            chances = torch.where(largest_sums[:, None] < torch.finfo(self.matrix.dtype).max, chances, torch.nan)
            tokens = TokenChances(chances, exact_counts, ranks, hidden.centre, column_sums)
        return Survey(classes, tokens, block_sums.float().view(torch.int32).sum())

    def error_probes(self, scores: Tensor, ascending: Tensor) -> Tensor:
        """For each class and block, what a squared entry adds to its token's error, up to a common factor.

        The level is not known yet, so this is for one at which a sixteenth of the classes are certain.
        """
        norms = required(self.weight).norms
        level = ascending[len(ascending) * 15 // 16].clamp(min=1e-300)
        odds_against = 1 / (scores / level).clamp_(LEAST_CLASS_CHANCE, 1) - 1
        return (odds_against * LEAST_CLASS_CHANCE * (norms / norms.amax()).square()).t().to(self.factor.dtype)

    def inexact_classes(self, squares: Tensor) -> tuple[Tensor, list[int], Tensor]:
        """Each class's rank by its `squares`, the counts of exact classes to try, and who is left out by each."""
        classes = len(squares)
        order = squares.argsort(descending=True, stable=True)
        ranks = torch.empty_like(order).scatter_(0, order, torch.arange(classes, device=order.device))
        counts = [int(classes * share) for share in EXACT_SHARES]
        is_inexact = torch.stack([ranks >= count for count in counts], 1)
        return ranks, counts, is_inexact.to(squares.dtype)
