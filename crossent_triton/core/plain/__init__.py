"""The row maths in plain PyTorch, for float64 and for devices that have no kernels.

`row_pass`, `merge` and `reduce` take the same arguments as those of `kernels/row/launch.py`, and `core/backend.py`
chooses between the two. A pass works on one *slab* at a time: a few whole rows of logits.

    statistics.py   from a slab to the sums that describe each of its rows
    objective.py    from those sums to the results and the gradient
    divergence.py   the terms that a teacher adds to both
    formulas.py     the steps that `logits/composite.py` shares
    matrix.py       a linear head's passes over matrices

`docs/maths.md` has the formulas. Throughout, `s` is the `Statistics` of some rows, with a [rows, 1] column a field.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...kernels.arguments import Batch, Gradients, Objective, PerToken, Total, Upstream
from ...kernels.features import Features
from ..call import required
from . import matrix
from .divergence import with_mixture_sums
from .formulas import divided, divisor_of
from .objective import coefficients, write_gradients, write_results
from .statistics import EVERY_ROW, Slab, SlabIndex, TokenColumns, load_records, merged, statistics_of, store_records

__all__ = ["divisor_of", "matrix", "merge", "reduce", "row_pass"]

# About how many logits a slab has. This bounds the temporaries and keeps them in cache.
SLAB = 2**20
# How many slab-sized temporaries are alive at once, without a teacher, for a KL, and for a mixture.
SLAB_COPIES, KL_SLAB_COPIES, MIXTURE_SLAB_COPIES = 6, 16, 20


def slabs(shape: torch.Size) -> Iterator[tuple[SlabIndex, slice]]:
    """Cut logits of [tokens, classes] or [outer, inner, classes] into slabs.

    Yields each slab's index into the logits, and its place among the flattened tokens.
    """
    most_rows = max(SLAB // max(shape[-1], 1), 1)
    outer, inner = shape[0], shape[1] if len(shape) == 3 else 1
    if inner <= most_rows:
        step = most_rows // max(inner, 1)
        for i in range(0, outer, step):
            yield (slice(i, i + step),), slice(i * inner, (i + step) * inner)
    else:
        for i in range(outer):
            for j in range(0, inner, most_rows):
                yield (i, slice(j, j + most_rows)), slice(i * inner + j, i * inner + min(j + most_rows, inner))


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
    """One pass over the rows of `batch`, which fills in each of the buffers that it is given.

    Those are `records` for the rows' statistics, `results` for each token's, `total` for the reduced loss, and
    `gradients`, given the `upstream` ones. `known` holds the records of an earlier pass, which are then not redone.
    """
    logits = required(batch.logits)
    wants_results = any(buffer is not None for buffer in results)
    wants_gradients = any(buffer is not None for buffer in gradients)
    for index, rows in slabs(logits.shape):
        slab = Slab(batch, index, objective)
        tokens = TokenColumns(batch, objective, rows, classes=logits.shape[-1])
        s = statistics_of(slab, tokens, objective, features) if known is None else load_records(known[rows], features)
        if features.mixing:
            s = with_mixture_sums(required(slab.pair), s, objective, features)
        if records is not None:
            store_records(records[rows], s, features)
        if wants_results:
            write_results(results, s, tokens, objective, features)
        if wants_gradients and slab.logits.numel():
            k = coefficients(s, upstream, tokens, objective, features)
            write_gradients(gradients, slab, s, k, tokens, objective, features)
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
    """Join the [parts, tokens] records of parts of each row, from several tiles or ranks, into `records`.

    `results` can be asked for if the parts span the vocabulary. `known` is for the second pass of a mixture: it holds
    the whole rows' records from the first, and the parts add only the mixture's sums.
    """
    tokens, of_parts = TokenColumns(batch, objective, EVERY_ROW, classes=0), load_records(parts, features)
    if known is None:
        s = merged(of_parts, tokens.softmax_scale, objective, features)
    else:
        s = load_records(known, features)._replace(
            mean_surplus=of_parts.mean_surplus.sum(0),
            student_to_mixture=of_parts.student_to_mixture.sum(0),
            teacher_to_mixture=of_parts.teacher_to_mixture.sum(0),
        )
    store_records(records, s, features)
    if results is not None:
        write_results(results, s, tokens, objective, features)


def reduce(total: Total, results: PerToken) -> None:
    """Fill in `total`: the sum of the tokens' losses, over the normalizer or else the sum of their shares."""
    losses = required(results.loss)
    divisor = required(results.share).sum() if total.normalizer is None else divisor_of(total.normalizer, losses)
    if total.denominator is not None:
        total.denominator.copy_(divisor)
    # If the shares sum to zero, the mean is NaN and not infinite, even if the losses do not sum to zero.
    required(total.loss).copy_(divided(losses.sum() * (divisor != 0), divisor))
