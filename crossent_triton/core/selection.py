"""Picks: a few classes of each token whose logits are wanted, for several targets or a support.

The row maths does not know of them. Their entries of the gradient are worked out here, from their logits in fp32, and
written over what it has stored: adding to that would round twice, and lose a confident token's small gradient.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import Batch, Upstream
from .call import Call, accumulator_dtype
from .plain.objective import coefficients, flattened, softmax_gradient, steepest_slope, totals
from .plain.statistics import Tokens, capped, load_records

EVERY_ROW = slice(None)


class Entries(NamedTuple):
    """Some entries of each row of a matrix."""

    classes: Tensor  # [tokens, P]; -1 for none, and otherwise distinct
    values: Tensor


def columns_of(classes: Tensor, first_class: Any, width: int) -> tuple[Tensor, Tensor]:
    """Where classes are in a tile, and whether they are."""
    columns = classes if first_class is None else classes - first_class
    inside = (classes >= 0) & (columns >= 0) & (columns < width)
    return torch.where(inside, columns, 0), inside


def gathered(logits: Tensor, classes: Tensor, first_class: Any) -> Tensor:
    """Zero for a class that is not among these logits."""
    dtype = accumulator_dtype(logits)
    if logits.shape[-1] == 0:
        return torch.zeros_like(classes, dtype=dtype)
    columns, inside = columns_of(classes, first_class, logits.shape[-1])
    values = logits.gather(-1, columns.view(*logits.shape[:-1], classes.shape[1])).view(classes.shape)
    return torch.where(inside, values.to(dtype), 0)


def scaled(logits: Tensor, classes: Tensor, records: Tensor, batch: Batch, call: Call) -> tuple[Tensor, Tensor]:
    """The `selected_centred` and `centred_lse` of `Scores`."""
    s, tokens = load_records(records, call.features), Tokens(batch, EVERY_ROW, 0, call.objective)
    # The label's comes from the record: a second tanh would differ from the first by more than a confident loss.
    centred = torch.where(
        classes == batch.labels[:, None], s.target_sum, capped(logits, call.objective.tanh_scale) - s.row_max
    )
    selected_centred = torch.where(classes >= 0, centred * tokens.softmax_scale, 0)
    return selected_centred, torch.where(tokens.counted, totals(s, tokens.softmax_scale, call.features).log_total, 0)[
        :, 0
    ].contiguous()


def summed_by_class(classes: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Sorts each row, and sums the values of equal classes into the last, in a fixed order. Also returns the order."""
    classes, order = classes.sort(dim=1, stable=True)
    values, step = values.gather(1, order), 1
    while step < classes.shape[1]:
        values[:, step:] += torch.where(classes[:, step:] == classes[:, :-step], values[:, :-step], 0)
        step *= 2
    classes[:, :-1].masked_fill_(classes[:, :-1] == classes[:, 1:], -1)
    return classes, values, order


def gradient_entries(
    logits: Tensor, classes: Tensor, dselected: Tensor, records: Tensor, upstream: Upstream, batch: Batch, call: Call
) -> Entries:
    objective, features = call.objective, call.features
    s, tokens = load_records(records, features), Tokens(batch, EVERY_ROW, 0, objective)
    classes, dselected, order = summed_by_class(classes, dselected)
    u = capped(logits.gather(1, order), objective.tanh_scale)
    # The label's logit is its log-probability plus the log-sum-exp, and in those terms nothing cancels.
    is_label = (classes == batch.labels[:, None]) & (classes >= 0)
    dlabel = torch.where(is_label, dselected, 0).sum(1)
    upstream = upstream._replace(dlog_probs=dlabel, dlse=dlabel if upstream.dlse is None else upstream.dlse + dlabel)
    k = coefficients(s, upstream, EVERY_ROW, tokens, objective, features)
    values = softmax_gradient(u - s.row_max, k, tokens.softmax_scale) + dselected * steepest_slope(
        tokens.softmax_scale, objective.tanh_scale
    )
    values = torch.where(is_label, k.at_label, values)
    return Entries(classes, torch.where(classes >= 0, flattened(values, u, objective.tanh_scale), 0))


def overwrite(matrix: Tensor, entries: Entries, first_class: Any) -> None:
    if matrix.numel() == 0:
        return
    columns, inside = columns_of(entries.classes, first_class, matrix.shape[-1])
    shape = *matrix.shape[:-1], -1
    # An entry that is not in this tile writes column 0, with the value that is to be there anyway.
    at_zero = inside & (columns == 0)
    first = torch.where(at_zero, entries.values, 0).sum(1, keepdim=True).to(matrix.dtype)
    first = torch.where(at_zero.any(1, keepdim=True), first, matrix[..., 0].reshape(-1, 1))
    matrix.scatter_(-1, columns.view(shape), torch.where(inside, entries.values.to(matrix.dtype), first).view(shape))
