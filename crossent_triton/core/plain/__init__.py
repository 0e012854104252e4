"""The row maths in plain PyTorch, for other devices and float64. It mirrors `kernels/row/launch.py`."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...kernels.arguments import Batch, Gradients, Objective, PerToken, Total, Upstream
from ...kernels.features import Features
from ..call import accumulator_dtype
from . import matrix
from .objective import coefficients, gradients_of, write_results
from .statistics import Slab, Tokens, gather, load_records, merged, store_records

__all__ = ["matrix", "merge", "reduce", "row_pass"]

# Rows are taken about this many logits at a time, which bounds the temporaries and keeps them in cache.
SLAB = 2**20
# How many slab-sized temporaries are alive at once, without a teacher, for a KL, and for a mixture.
SLAB_COPIES, KL_SLAB_COPIES, MIXTURE_SLAB_COPIES = 6, 16, 20


def slabs(shape: torch.Size) -> Iterator[tuple[tuple[int | slice, ...], slice]]:
    """Indices into [tokens, classes] or [outer, inner, classes], each with the tokens that it covers."""
    rows = max(SLAB // max(shape[-1], 1), 1)
    inner = shape[1] if len(shape) == 3 else 1
    if inner <= rows:
        step = rows // max(inner, 1)
        for i in range(0, shape[0], step):
            yield (slice(i, i + step),), slice(i * inner, (i + step) * inner)
    else:
        for i in range(shape[0]):
            for j in range(0, inner, rows):
                yield (i, slice(j, j + rows)), slice(i * inner + j, i * inner + min(j + rows, inner))


def row_pass(
    batch: Batch,
    objective: Objective,
    features: Features,
    *,
    known: Tensor | None = None,
    records: Tensor | None = None,
    results: PerToken = PerToken(),
    total: Total = Total(),
    upstream: Upstream = Upstream(),
    gradients: Gradients = Gradients(),
) -> None:
    for index, rows in slabs(batch.logits.shape):
        slab = Slab(batch, index, objective, accumulator_dtype(batch.logits))
        tokens = Tokens(batch, rows, batch.logits.shape[-1], objective)
        s = None if known is None else load_records(known[rows], features)
        if s is None or features.mixing:
            s = gather(slab, tokens, s, objective, features)
        if records is not None:
            store_records(records[rows], s, features)
        if any(buffer is not None for buffer in results):
            write_results(results, rows, s, tokens, objective, features)
        if any(buffer is not None for buffer in gradients) and slab.logits.numel():
            k = coefficients(s, upstream, rows, tokens, objective, features)
            for buffer, value in zip(
                gradients, gradients_of(slab, s, k, tokens, objective, gradients, features), strict=True
            ):
                if buffer is not None:
                    buffer[index] = value.view(buffer[index].shape)
    if total.loss is not None:
        reduce(total, results)


def merge(
    parts: Tensor,
    batch: Batch,
    objective: Objective,
    features: Features,
    known: Tensor | None,
    records: Tensor,
    results: PerToken | None,
) -> None:
    tokens, s = Tokens(batch, slice(None), 0, objective), load_records(parts, features)
    if known is None:
        s = merged(s, tokens.softmax_scale, objective, features)
    else:
        sums = {name: getattr(s, name).sum(0) for name in ("mean_surplus", "student_to_mixture", "teacher_to_mixture")}
        s = load_records(known, features)._replace(**sums)
    store_records(records, s, features)
    if results is not None:
        write_results(results, slice(None), s, tokens, objective, features)


def divisor_of(normalizer: Tensor | float, like: Tensor) -> Tensor:
    """A normalizer of zero counts as infinite, which makes the loss and every gradient zero."""
    divisor = like.new_zeros(()) + normalizer
    return torch.where(divisor == 0, math.inf, divisor)


def reduce(total: Total, results: PerToken) -> None:
    divisor = results.share.sum() if total.normalizer is None else divisor_of(total.normalizer, results.loss)
    if total.denominator is not None:
        total.denominator.copy_(divisor)
    total.loss.copy_(torch.where(divisor == math.inf, 0, results.loss.sum() * (divisor != 0) / divisor))
