"""A tile's two backward matmuls on a sample of their terms: without bias, and to the error that the user allows.

A softmax is concentrated, so most of `G @ weight` and `G.T @ hidden` is spent on entries too small to matter.

1. `survey.py` reads the tile, and works out the chance that each term needs. The host waits once, for their totals.
2. The hidden states' gradient is a dense matmul over a sample of the classes, drawn for each block of tokens.
3. The head's gradient is exact for the classes that have most of G. For the others it is a dense matmul over a sample
   of the tokens.

Only the operands' differences from their centres are sampled: the centres' parts are exact. A gradient for which
sampling would not pay, or which is zero or not finite, is made exactly. `docs/maths.md` has the formulas.
"""

import functools
import itertools
import random
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from ...core.backend import backend_for, uses_kernels
from ...core.call import accumulator_dtype, required
from ...core.layout import spans
from ...parallel import shards
from ..cards import card_of
from ..head import HeadGradients
from ..matmul import matmul
from ..operands import Term
from ..problem import Problem, Tile, padded
from ..tiles import Chunk, aligned_spans
from ..tokens import is_capturing
from . import sampled_costs
from .chances import CERTAIN, Sample, draw, drawn_before
from .dense import DenseBackward, TileGradient
from .survey import (
    DIRECTIONS,
    LEAST_TOKEN_CHANCE,
    ClassChances,
    Spread,
    Surveyor,
    TokenChances,
    spread_flops,
    spread_of,
    survey_flops,
    token_blocks,
)

# cuBLAS has its fast kernels for sizes that are a multiple of this.
ALIGNED = 8


class Savings(threading.local):
    """The flops that this thread's sampling has saved since someone last set this to zero, for `FlopCounterMode`."""

    flops = 0


SAVINGS = Savings()


def counted_spread_of(operand: Tensor) -> Spread:
    SAVINGS.flops -= spread_flops(operand)
    return spread_of(operand)


def offsets_from(seed: int) -> tuple[int, int]:
    """Where the samples of classes and of tokens start. So the same call draws the same, and any other does not."""
    generator = random.Random(seed)
    return generator.randrange(CERTAIN), generator.randrange(CERTAIN)


class ClassSample(NamedTuple):
    found: ClassChances
    sample: Sample  # of all blocks' classes, end to end
    ends: list[int]  # of each block's part of it


class TokenSample(NamedTuple):
    found: TokenChances
    sample: Sample
    exact_count: int  # of the classes


def class_sample(found: ClassChances, totals: list[float], offset: int, most_share: float) -> ClassSample | None:
    """`totals` has the sum of each block's chances. Returns None if they are NaN, or would take too many classes."""
    if not sum(totals) / CERTAIN / found.chances.numel() < most_share:
        return None
    ends = [drawn_before(total, offset) for total in itertools.accumulate(totals)]
    return ClassSample(found, draw(found.chances.flatten(), offset, ends[-1]), ends)


def token_sample(found: TokenChances, totals: list[float], offset: int, most_share: float) -> TokenSample | None:
    """For whichever count of exact classes leaves the least work. `totals` has the sum of the chances for each."""
    classes, tokens = len(found.ranks), found.chances.shape[1]
    shares = [
        exact / classes + total / CERTAIN / tokens for exact, total in zip(found.exact_counts, totals, strict=True)
    ]
    paying = [index for index, share in enumerate(shares) if share < most_share]  # which NaN is not
    if not paying:
        return None
    best = min(paying, key=shares.__getitem__)
    sample = draw(found.chances[best], offset, drawn_before(totals[best], offset))
    return TokenSample(found, sample, found.exact_counts[best])


class SampledBackward(DenseBackward):
    prefers_whole_rows = True

    def multiply(self, gradient: TileGradient, chunk: Chunk, columns: slice, sums: HeadGradients) -> None:
        matrix = gradient.matrix
        if columns.stop == columns.start and sums.hidden is not None and not is_capturing(matrix):
            # A shard without classes still takes part in the sum of the sketches.
            zeros = matrix.new_zeros((len(matrix), DIRECTIONS), dtype=accumulator_dtype(matrix))
            shards.all_reduce(zeros, self.tiles.group)
        super().multiply(gradient, chunk, columns, sums)

    def multiply_main(
        self,
        gradient: TileGradient,
        term: Term,
        columns: slice,
        dhidden: Tensor | None,
        dweight: Tensor | None,
        adds: bool,
    ) -> None:
        # A CUDA graph cannot wait for the survey, and Apple's GPUs lack the float64 that it needs.
        can_survey = not (is_capturing(gradient.matrix) or gradient.matrix.is_mps)
        if can_survey and (dhidden is not None or dweight is not None):
            weight = term.weight.unrounded(columns)
            with torch.autocast(weight.device.type, enabled=False):
                of_classes, of_tokens = self.samples(
                    gradient,
                    None if dhidden is None else self.head_spread,
                    None if dweight is None else counted_spread_of(term.hidden),
                )
                if of_classes is not None:
                    self.over_some_classes(required(dhidden), gradient, weight, of_classes)
                    dhidden = None
                if of_tokens is not None:
                    self.over_some_tokens(required(dweight), gradient, term.hidden, of_tokens, adds)
                    dweight = None
        self.multiply_exactly(gradient, term, columns, dhidden, dweight, adds)

    @functools.cached_property
    def head_spread(self) -> Spread:
        """The same for every tile, since a sampled one has whole rows."""
        return counted_spread_of(self.tiles.student.main.weight.unrounded(self.tiles.all_columns))

    @property
    def rows_sum_to_zero(self) -> bool:
        """Whether adding a constant to a row of a tile's logits would change nothing that has a gradient.

        Rounded, such a row does not quite sum to zero. Times a head whose rows have much in common, that can be most of
        the error which reaches the layers below.
        """
        objective = self.tiles.call.objective
        is_free_of_offset = objective.tanh_scale is None and objective.z_loss is None and not self.through_logsumexp
        return is_free_of_offset and self.tiles.group is None

    def samples(
        self, gradient: TileGradient, weight: Spread | None, hidden: Spread | None
    ) -> tuple[ClassSample | None, TokenSample | None]:
        """One for the hidden states' gradient if `weight` is given, and one for the head's if `hidden` is.

        Either is None where sampling would not pay.
        """
        call, tile = self.tiles.call, Tile(*gradient.matrix.shape)
        hidden_size, tolerance = call.student.hidden.shape[-1], required(call.request.gradient_tolerance)
        classes, tokens, seed = Surveyor(gradient, weight, hidden).survey(
            tolerance, self.tiles.group, self.rows_sum_to_zero
        )
        SAVINGS.flops -= survey_flops(tile, classes is not None, tokens is not None)

        on_device = [each.chances.sum(1) for each in (classes, tokens) if each is not None]
        *totals, bits = torch.cat([*on_device, seed.double()[None]]).tolist()  # the one time that the host waits
        blocks, (class_offset, token_offset) = 0 if classes is None else len(classes.chances), offsets_from(int(bits))
        most_share = sampled_costs.break_even_share(card_of(seed.device), hidden_size, self.tiles.dtype.itemsize)
        return (
            None if classes is None else class_sample(classes, totals[:blocks], class_offset, most_share),
            None if tokens is None else token_sample(tokens, totals[blocks:], token_offset, most_share),
        )

    def over_some_classes(self, out: Tensor, gradient: TileGradient, weight: Tensor, drawn: ClassSample) -> None:
        """`out = matrix @ weight`, but for the rows' factors."""
        matrix, backend = gradient.matrix, backend_for(gradient.matrix, "matrix")
        (tokens, classes), hidden_size, (found, sample, ends) = matrix.shape, weight.shape[1], drawn
        indices, weights = sample.indices % classes, sample.weights.to(out.dtype)

        # A block's tokens share a sample, so their errors would add up in the layers below. So find what the sample
        # misses of each block's sum, and give that back to its tokens.
        missed = found.block_sums.flatten()
        missed[sample.indices] *= 1 - weights
        block_errors, _ = backend.moments(weight, missed.view(-1, classes).t(), centre=found.centre, transposed=True)
        # That and the centre's part are one thin product, to which the samples' are then added.
        by_token = torch.cat([found.row_sums[:, None], found.error_shares], 1)
        torch.mm(by_token, torch.cat([found.centre[None], block_errors.t()]), out=out)
        SAVINGS.flops -= 2 * (len(missed) + by_token.numel()) * hidden_size

        for block, (start, end) in zip(token_blocks(tokens), itertools.pairwise([0, *ends]), strict=True):
            total = out[block]
            for piece in spans(end, sampled_costs.piece_of(classes, not uses_kernels(matrix)), start):
                size = padded(piece.stop - piece.start)
                left, right = matrix.new_empty((len(total), size)), matrix.new_empty((size, hidden_size))
                backend.gather(left, matrix[block], columns=indices[piece])
                backend.gather(right, weight, rows=indices[piece], centre=found.centre, scale=weights[piece])
                matmul(total, left, right, total, self.tiles.block)
                SAVINGS.flops -= 2 * left.numel() * hidden_size
                del left, right  # or two of each would be alive at once
        SAVINGS.flops += 2 * matrix.numel() * hidden_size

    def over_some_tokens(
        self, out: Tensor, gradient: TileGradient, hidden: Tensor, drawn: TokenSample, adds: bool
    ) -> None:
        """`G.T @ hidden`, written or added to `out`."""
        matrix, backend, block = gradient.matrix, backend_for(gradient.matrix, "matrix"), self.tiles.block
        (tokens, classes), hidden_size, (found, sample, exact_count) = matrix.shape, hidden.shape[1], drawn
        count, step = len(sample.indices), sampled_costs.piece_of(classes, not uses_kernels(matrix))
        is_exact = found.ranks < exact_count

        # The centre's part goes in as one more token, which shares its size between the sides as a sampled one does.
        weights = sample.weights.to(found.centre.dtype)
        if gradient.factor is not None:
            weights = weights * gradient.factor[sample.indices]
        right = matrix.new_empty((padded(count + 1, ALIGNED), hidden_size))
        backend.gather(right, hidden, rows=sample.indices, centre=found.centre, scale=weights)
        right[count] = found.centre / LEAST_TOKEN_CHANCE
        column_sums = found.column_sums * LEAST_TOKEN_CHANCE
        for piece in aligned_spans(slice(0, classes), step):
            width, total = piece.stop - piece.start, out[piece]
            left = matrix.new_empty((len(right), padded(width)))
            backend.gather(left, matrix[:, piece], rows=sample.indices)
            left[count, :width] = column_sums[piece]
            if adds:  # otherwise the exact classes' rows are overwritten below
                left[:, :width].masked_fill_(is_exact[piece], 0)
            matmul(total, left[:, :width].t(), right, total if adds else None, block)
            del left
        SAVINGS.flops += 2 * (tokens - len(right)) * classes * hidden_size
        del right

        exact, scaled = torch.nonzero_static(is_exact, size=exact_count)[:, 0], self.times_factors(hidden, gradient)
        for indices in exact.split(sampled_costs.exact_piece_of(classes, hidden_size, not uses_kernels(matrix))):
            left = matrix.new_empty((tokens, padded(len(indices))))
            backend.gather(left, matrix, columns=indices)
            product = out.new_empty((left.shape[1], hidden_size))
            matmul(product, left.t(), scaled, None, block)
            rows = product[: len(indices)]
            out.index_copy_(0, indices, rows.add_(out[indices]) if adds else rows)
            SAVINGS.flops -= 2 * left.numel() * hidden_size
            del left, product, rows

    # What the planner asks:

    @classmethod
    def for_tile(cls, problem: Problem, tile: Tile) -> type[DenseBackward]:
        return cls if sampled_costs.can_pay(problem, tile) else DenseBackward

    @classmethod
    def workspace_bytes(cls, problem: Problem, tile: Tile, has_factor: bool) -> int:
        sampling = sampled_costs.workspace_bytes(problem, tile) if sampled_costs.can_pay(problem, tile) else 0
        return super().workspace_bytes(problem, tile, has_factor) + sampling

    @classmethod
    def bytes_between_tiles(cls, problem: Problem, tile: Tile) -> int:
        return sampled_costs.head_spread_bytes(problem) if sampled_costs.can_pay(problem, tile) else 0

    @classmethod
    def seconds(cls, problem: Problem, tile: Tile, casts_once: bool, into_buffer: bool) -> float:
        seconds = super().seconds(problem, tile, casts_once, into_buffer)
        if sampled_costs.can_pay(problem, tile):
            seconds -= sampled_costs.expected_saving(problem, tile)
        return seconds
