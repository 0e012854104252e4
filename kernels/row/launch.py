"""The row maths on Triton. `crossent_triton.core.plain` has the same functions in PyTorch, but for `speculate`."""

from typing import Any

import torch
from torch import Tensor

from .. import tiling as table
from ..arguments import Batch, Gradients, Normalizer, Objective, PerToken, Total, Upstream, Verify
from ..features import Features
from ..finish import merge_kernel, reduce_kernel
from ..speculation import PARTIAL_SUMS, Speculation
from ..triton_internals import Launcher, launch, launchers, remember, signature, size_key
from .plan import MERGED_RECORDS, Plan

NO_RESULTS, NO_UPSTREAM, NO_GRADIENTS, NO_TOTAL = PerToken(), Upstream(), Gradients(), Total()
NO_SPECULATION = Speculation()
STATE = PARTIAL_SUMS.value
# One program sums this many numbers in about the time of a second launch.
ONE_PROGRAM_SUM = 2**17
BLOCK = 4096


def sum_losses(launcher: Launcher, total: Total, results: PerToken, count: int, state: Tensor | None = None) -> None:
    losses, shares = results.loss, results.share
    if count > ONE_PROGRAM_SUM:
        losses, shares, count = losses[:count].sum(), None if shares is None else shares[:count].sum(), 1
        launcher = Launcher(reduce_kernel, losses.device, 16)  # the other's key does not describe these tensors
    launcher(1, total.loss, total.denominator, losses, shares, total.normalizer, state, count, BLOCK)


def reduce(total: Total, results: PerToken) -> None:
    sum_losses(Launcher(reduce_kernel, total.loss.device, 16), total, results, len(results.loss))


def row_pass(
    batch: Batch,
    objective: Objective,
    features: Features,
    *,
    known: Tensor | None = None,
    records: Tensor | None = None,
    results: PerToken = NO_RESULTS,
    total: Total = NO_TOTAL,
    upstream: Upstream = NO_UPSTREAM,
    gradients: Gradients = NO_GRADIENTS,
) -> None:
    """One pass over the rows, for their statistics or, if `gradients` are given, for those.

    A gradient of wide rows needs `known` statistics, and `gradients.logits` may be the logits. With a `total`, the
    losses and shares among the `results` are only scratch. Wide rows must have adjacent classes.
    """
    logits = batch.logits
    shape = logits.shape
    inner = shape[1] if len(shape) == 3 else None
    tokens, classes = shape[0] if inner is None else shape[0] * inner, shape[-1]
    written = (*results, *total, records) if gradients is NO_GRADIENTS else (*upstream, *gradients)
    key = features, logits.device, classes, size_key(shape), signature(*batch, *objective, known, *written)
    if (plan := launchers.get(key)) is None:
        jobs = "statistics" if gradients is NO_GRADIENTS else "gradient"
        plan = remember(key, Plan(batch, objective, gradients, features, jobs, total.loss is not None, tokens))
    tiling = plan.tiling
    if tiling.wide:
        programs = tokens * tiling.parts
        plan.rows(
            programs, 0, 0, records, results, upstream, NO_SPECULATION, None, batch, objective, known, gradients,
            plan.layout, tokens, inner, classes, features, tiling,
        )  # fmt: skip
    else:
        programs = -(-tokens // tiling.lanes)
        plan.rows(
            programs, None, 0, NO_SPECULATION, batch, objective, known, records, results, upstream, gradients,
            plan.layout, tokens, inner, features, tiling,
        )  # fmt: skip
    if total.loss is not None:
        sum_losses(plan.reduce, total, results, programs)


def speculate(
    batch: Batch,
    objective: Objective,
    features: Features,
    latest: Tensor,
    normalizer: Normalizer,
    gradient: Tensor,
    known: Tensor | None = None,
    records: Tensor | None = None,
    results: PerToken = NO_RESULTS,
) -> tuple[Tensor, Verify]:
    """The reduced loss and, in the same pass, its gradient for the upstream gradient in `latest`.

    The gradient is not to be used until it has been verified, and cannot replace the logits.
    """
    logits, gradients = batch.logits, Gradients(gradient)
    shape = logits.shape
    inner = shape[1] if len(shape) == 3 else None
    tokens, classes = shape[0] if inner is None else shape[0] * inner, shape[-1]
    arguments = *batch, *objective, *results, gradient, normalizer, known, records, latest
    key = features, logits.device, classes, size_key(shape), None, signature(*arguments)
    if (plan := launchers.get(key)) is None:
        plan = remember(key, Plan(batch, objective, gradients, features, "both", results.loss is None, tokens))
    tiling, layout, loss = plan.tiling, plan.layout, latest.new_empty(())
    rest: tuple[Any, ...]
    counting = batch.labels, batch.class_weights, normalizer, objective.ignore_index, tokens
    if tiling.wide:
        programs, finishing = tokens * tiling.parts, -(-tokens // plan.shape.tokens)
        words, lag = programs * features.gathered_pairs, min(plan.lag, programs)
        state, board = latest.new_empty(STATE + finishing), latest.new_empty(words, dtype=torch.int64)
        speculation = Speculation(state, latest)
        rest = speculation, board, batch, objective, known, gradients, layout, tokens, inner, classes, features, tiling
        plan.prepare(-(-words // BLOCK), speculation, board, *counting, classes, words, BLOCK)
        plan.rows(programs + lag, lag, table.PATIENCE, None, NO_RESULTS, NO_UPSTREAM, *rest)
        plan.finish(
            finishing, loss, state, board, batch, objective, known, records, results, layout, tokens, inner, classes,
            features, plan.shape,
        )  # fmt: skip
        return loss, lambda actual: plan.verify.in_one_wave(programs, actual, NO_UPSTREAM, *rest)
    programs, state = -(-tokens // tiling.lanes), latest.new_empty(STATE)
    speculation = Speculation(state, latest)
    results = results._replace(loss=latest.new_empty(programs)) if tiling.summed else results
    rest = (
        speculation, batch, objective, known, records, results, NO_UPSTREAM, gradients, layout, tokens, inner,
        features, tiling,
    )  # fmt: skip
    plan.prepare(1, speculation, None, *counting, classes, 0, BLOCK)
    plan.rows(programs, loss, 0, *rest)
    sum_losses(plan.reduce, Total(loss), results, programs if tiling.summed else tokens, state)
    # Most verifying launches find nothing to do, and even programs that only exit take time: launch one wave.
    return loss, lambda actual: plan.rows.in_one_wave(programs, actual, 1, *rest)


def merge(
    parts: Tensor,
    batch: Batch,
    objective: Objective,
    features: Features,
    known: Tensor | None,
    records: Tensor,
    results: PerToken | None,
) -> None:
    """Merge [parts, tokens] records. With `results`, they span the vocabulary and every label must be in one."""
    count, tokens = parts.shape[:2]
    shape = table.merging_shape(table.ceil_power_of_2(count), 1, results is not None, MERGED_RECORDS)
    arguments = batch._replace(logits=None), objective, known, records, results or NO_RESULTS, tokens, features, shape
    launch(
        merge_kernel, parts.device, table.ceil_div(tokens, shape.tokens), parts, count, *arguments, warps=shape.warps
    )
