"""Unbiased sampling of the terms of a sum, to a stated error.

A term whose norm is its `score` is taken with a chance of `min(1, score / level)`, and divided by that chance. The sum
then has no bias. If the terms are drawn independently, its expected squared error is the sum of
`score * (level - score)` over those below the level.
"""

from typing import NamedTuple

import torch
from torch import Tensor

# Chances are whole numbers of this unit's parts, so that their sums are exact, and the same on every run.
CERTAIN = 2**16
# No one term that is drawn may be more than this share of the allowed error. With fewer and larger terms, a draw's
# error would often be far from the expected one.
LARGEST_TERM = 1 / 8


class Sample(NamedTuple):
    indices: Tensor  # in ascending order
    weights: Tensor  # one over the chance of each


def highest_level(ascending: Tensor, allowed: Tensor) -> Tensor:
    """For scores that are sorted along their last dimension: the level at which the expected error is `allowed`."""
    # The squared error is the greatest of these straight lines in the level, one for each count of terms below it.
    level = ((allowed.square() + ascending.square().cumsum(-1)) / ascending.cumsum(-1)).amin(-1, keepdim=True)
    return torch.minimum(level, allowed * LARGEST_TERM)


def chances_at(scores: Tensor, level: Tensor, least: float) -> Tensor:
    """In parts of `CERTAIN`, as floats, so that NaN shows in their sum. The floor `least` bounds the weights."""
    return (scores / level).clamp_(least, 1).mul_(CERTAIN).ceil_()


def drawn_before(total_chance: float, offset: int) -> int:
    """How many of the first terms `draw` takes, given the sum of their chances."""
    return -((offset - int(total_chance)) // CERTAIN)


def draw(chances: Tensor, offset: int, count: int) -> Sample:
    """Lay the chances end to end, and take the terms under points that are `CERTAIN` apart, from `offset` on.

    With a uniform `offset` each is taken with its own chance, and yet their `count` is known beforehand.
    """
    points = torch.arange(offset, offset + count * CERTAIN, CERTAIN, device=chances.device)
    indices = torch.searchsorted(chances.long().cumsum(0), points, right=True)
    return Sample(indices, CERTAIN / chances[indices])
