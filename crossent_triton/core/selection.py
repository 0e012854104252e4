"""Selected classes: a few for each token whose logits are wanted, for several targets or a support.

The row maths does not know of them. Forward gathers their logits. Backward works out their entries of the gradient from
those, in fp32, and writes them over what the row maths has stored. Adding to that would round twice, and lose a
confident token's small gradient.

Throughout, `classes` is [tokens, P] with -1 as padding. `first_class` is the class of a matrix's first column, if the
matrix holds only a part of the vocabulary.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import Batch, Number, Upstream
from .call import Call, Side, accumulator_dtype, required
from .plain.formulas import capped, where_counted
from .plain.objective import coefficients, softcap_backward_, softmax_gradient, steepest_slope, totals_of
from .plain.statistics import EVERY_ROW, TokenColumns, load_records


class Entries(NamedTuple):
    """Some entries of each row of a matrix."""

    classes: Tensor  # [tokens, P]; -1 for none, and otherwise distinct within a row
    values: Tensor


def columns_of(classes: Tensor, first_class: Tensor | int | None, width: int) -> tuple[Tensor, Tensor]:
    """Each class's column in a matrix of this `width`, and whether the matrix has it. If not, the column is 0."""
    columns = classes if first_class is None else classes - first_class
    inside = (classes >= 0) & (columns >= 0) & (columns < width)
    return torch.where(inside, columns, 0), inside


def logits_of(logits: Tensor, classes: Tensor, first_class: Tensor | int | None) -> Tensor:
    """The logits of `classes`. One that is not among these logits gets zero, so that tiles and ranks can be summed."""
    dtype = accumulator_dtype(logits)
    if logits.shape[-1] == 0:
        return torch.zeros_like(classes, dtype=dtype)
    columns, inside = columns_of(classes, first_class, logits.shape[-1])
    values = logits.gather(-1, columns.view(*logits.shape[:-1], classes.shape[1])).view(classes.shape)
    return torch.where(inside, values.to(dtype), 0)


def centred_scores(
    logits: Tensor, classes: Tensor, records: Tensor, batch: Batch, call: Call[Side]
) -> tuple[Tensor, Tensor]:
    """The `selected_centred` and `centred_lse` of `Scores`, from the classes' `logits` and whole rows' records."""
    objective, features = call.objective, call.features
    s, tokens = load_records(records, features), TokenColumns(batch, objective, EVERY_ROW, classes=0)
    # The label's comes from the record: a second tanh would differ from the first by more than a confident loss.
    is_label = classes == required(batch.labels)[:, None]
    centred = torch.where(is_label, s.target_sum, capped(logits, objective.tanh_scale) - s.row_max)
    selected_centred = torch.where(classes >= 0, centred * tokens.softmax_scale, 0)
    centred_lse = where_counted(totals_of(s, tokens.softmax_scale, features).log_total, tokens.counted)
    return selected_centred, centred_lse[:, 0].contiguous()


def summed_by_class(classes: Tensor, values: Tensor) -> tuple[Entries, Tensor]:
    """Sum the values of a class that a row has more than once. Also returns the order that sorts each row's classes.

    The entries are in that order. A class's sum is in the last of its places, and the others become padding.
    """
    classes, order = classes.sort(dim=1, stable=True)
    values = values.gather(1, order)
    # A prefix sum within each run of equal classes. Unlike `scatter_add`, it is deterministic on a GPU.
    step = 1
    while step < classes.shape[1]:
        values[:, step:] += torch.where(classes[:, step:] == classes[:, :-step], values[:, :-step], 0)
        step *= 2
    classes[:, :-1].masked_fill_(classes[:, :-1] == classes[:, 1:], -1)
    return Entries(classes, values), order


def gradient_entries(
    logits: Tensor,
    classes: Tensor,
    dselected: Tensor,
    records: Tensor,
    upstream: Upstream,
    batch: Batch,
    call: Call[Side],
) -> Entries:
    """The whole gradient of the logits at the selected classes, for `overwrite`.

    `logits` are theirs, from `logits_of`. `dselected` is the gradient that arrives at `selected_centred`, and
    `upstream` has those that arrive at the other results.
    """
    objective, features = call.objective, call.features
    s, tokens = load_records(records, features), TokenColumns(batch, objective, EVERY_ROW, classes=0)
    arriving, order = summed_by_class(classes, dselected)
    is_class = arriving.classes >= 0
    capped_logits = capped(logits.gather(1, order), objective.tanh_scale)

    # The label's logit is its log-probability plus the log-sum-exp, and in those terms nothing cancels.
    is_label = (arriving.classes == required(batch.labels)[:, None]) & is_class
    dlabel = torch.where(is_label, arriving.values, 0).sum(1)
    upstream = upstream._replace(dlog_probs=dlabel, dlse=dlabel if upstream.dlse is None else upstream.dlse + dlabel)
    k = coefficients(s, upstream, tokens, objective, features)

    through_softmax = softmax_gradient(capped_logits - s.row_max, k, tokens.softmax_scale)
    direct = arriving.values * steepest_slope(tokens.softmax_scale, objective.tanh_scale)
    values = torch.where(is_label, k.at_label, through_softmax + direct)
    values = softcap_backward_(values, capped_logits, objective.tanh_scale)
    return Entries(arriving.classes, torch.where(is_class, values, 0))


def label_entries(records: Tensor, upstream: Upstream, batch: Batch, call: Call[Side]) -> Entries:
    """The gradient of the logits at each token's label."""
    objective, features = call.objective, call.features
    s, tokens = load_records(records, features), TokenColumns(batch, objective, EVERY_ROW, classes=0)
    at_label = coefficients(s, upstream, tokens, objective, features).at_label
    values = softcap_backward_(at_label, s.row_max + s.target_sum, objective.tanh_scale)
    classes = where_counted(required(batch.labels)[:, None], tokens.counted, -1)
    return Entries(classes, where_counted(values, tokens.counted))


def slopes_of(batch: Batch, call: Call[Side]) -> Number:
    """The rows' `steepest_slope`, which is in every entry of their gradient: one number, or a column."""
    tokens = TokenColumns(batch, call.objective, EVERY_ROW, classes=0)
    return steepest_slope(tokens.softmax_scale, call.objective.tanh_scale)


def divided(entries: Entries, factor: Tensor) -> Entries:
    """What stands for these entries in a matrix whose rows will be multiplied by `factor`."""
    return entries._replace(values=torch.where(factor[:, None] == 0, 0, entries.values / factor[:, None]))


def overwrite(matrix: Tensor, entries: Entries, first_class: Tensor | int | None) -> None:
    """Write those of `entries` whose classes `matrix` has into it, without making the host wait to learn which."""
    if matrix.numel() == 0:
        return
    columns, inside = columns_of(entries.classes, first_class, matrix.shape[-1])
    # `scatter_` cannot skip an entry. So each of the others writes column 0, with the value that belongs there anyway.
    is_in_column_0 = inside & (columns == 0)
    entry_in_column_0 = torch.where(is_in_column_0, entries.values, 0).sum(1, keepdim=True).to(matrix.dtype)
    column_0 = torch.where(is_in_column_0.any(1, keepdim=True), entry_in_column_0, matrix[..., 0].reshape(-1, 1))
    values = torch.where(inside, entries.values.to(matrix.dtype), column_0)
    shape = *matrix.shape[:-1], -1
    matrix.scatter_(-1, columns.view(shape), values.view(shape))
