"""The host's side of the row kernels. `core.plain` has the same functions in PyTorch, except for `speculate`.

A small step can take longer here than on the GPU. So each kind of call is planned once and looked up by a key, and the
kernels' arguments are passed by position.
"""

import torch
from torch import Tensor

from .. import tiling as table
from ..arguments import Batch, Gradients, Normalizer, Objective, PerToken, Total, Upstream, Verify
from ..features import Features
from ..finish import merge_kernel, reduce_kernel
from ..speculation import PARTIAL_SUMS, Speculation
from ..triton_internals import Launcher, launch, launchers, remember, signature, size_key
from .plan import MERGED_RECORDS, Jobs, RowPlan

NO_RESULTS, NO_UPSTREAM, NO_GRADIENTS, NO_TOTAL = PerToken(), Upstream(), Gradients(), Total()
NO_SPECULATION = Speculation()
# The values of a kernel's `verifying`. Only a verifying launch reads `true_upstream`, but forward must pass a tensor
# of the same type there for the two to share their machine code. It passes the loss.
FORWARD, VERIFYING = 0, 1
# The size of a speculation's state, without any partial sums.
STATE_SIZE = PARTIAL_SUMS.value
# One program sums this many numbers in about the time of a second launch.
ONE_PROGRAM_SUM = 2**17
# How many numbers `prepare_kernel` and `reduce_kernel` take at a time.
BLOCK = 4096


def sum_losses(launcher: Launcher, total: Total, results: PerToken, count: int, state: Tensor | None = None) -> None:
    """Reduce the first `count` of `results.loss` into `total`, with a `launcher` of `reduce_kernel`.

    With a speculation's `state`, the denominator is the one in it.
    """
    losses, shares = results.loss, results.share
    if count > ONE_PROGRAM_SUM:
        assert losses is not None
        losses, shares, count = losses[:count].sum(), None if shares is None else shares[:count].sum(), 1
        launcher = Launcher(reduce_kernel, losses.device, warps=16)  # the caller's is bound to other tensors' code
    launcher(1, total.loss, total.denominator, losses, shares, total.normalizer, state, count, BLOCK)


def reduce(total: Total, results: PerToken) -> None:
    """Reduce the tokens' losses in `results` into `total`."""
    assert total.loss is not None and results.loss is not None
    device = total.loss.device
    key = "reduce", device, signature(*total, results.loss, results.share)
    launcher = launchers.get(key) or remember(key, Launcher(reduce_kernel, device, warps=16))
    sum_losses(launcher, total, results, results.loss.shape[0])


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
    """One pass over the rows of `batch`: for their statistics or, if `gradients` are given, for those.

    Statistics go into whichever of `records`, `results` and `total` are given. With a `total`, `results.loss` and
    `results.share` are only scratch space.

    The gradient is that for `upstream`, and `gradients.logits` may be the logits themselves. For wide rows it needs
    `known`: the records of an earlier pass. So does a mixture's second pass. A wide row's classes must be adjacent in
    memory.
    """
    logits = batch.logits
    assert logits is not None
    shape = logits.shape
    inner_tokens = shape[1] if len(shape) == 3 else None
    tokens, classes = shape[0] if inner_tokens is None else shape[0] * inner_tokens, shape[-1]
    written = (*results, *total, records) if gradients is NO_GRADIENTS else (*upstream, *gradients)
    key = features, logits.device, classes, size_key(shape), signature(*batch, *objective, known, *written)
    if (plan := launchers.get(key)) is None:
        jobs: Jobs = "statistics" if gradients is NO_GRADIENTS else "gradient"
        plan = RowPlan(batch, objective, gradients, features, jobs, summed=total.loss is not None, tokens=tokens)
        remember(key, plan)
    tiling = plan.tiling
    if tiling.wide:
        programs = tokens * tiling.parts
        lag, patience, board = 0, 0, None  # no program waits for another
        plan.rows(
            programs, lag, patience, records, results, upstream, NO_SPECULATION, board, batch, objective, known,
            gradients, plan.layout, tokens, inner_tokens, classes, features, tiling,
        )  # fmt: skip
    else:
        programs = -(-tokens // tiling.lanes)
        true_upstream = None
        plan.rows(
            programs, true_upstream, FORWARD, NO_SPECULATION, batch, objective, known, records, results, upstream,
            gradients, plan.layout, tokens, inner_tokens, features, tiling,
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
    """Compute the reduced loss and, in the same pass, write its `gradient` for the upstream gradient in `latest`.

    Returns the loss, and a function that must be given the true upstream gradient before `gradient` is used. That may
    read the logits again, so `gradient` cannot replace them. `latest` is as in a `Speculation`, and `known`, `records`
    and `results` are as for `row_pass`.
    """
    logits, gradients = batch.logits, Gradients(gradient)
    assert logits is not None
    shape = logits.shape
    inner_tokens = shape[1] if len(shape) == 3 else None
    tokens, classes = shape[0] if inner_tokens is None else shape[0] * inner_tokens, shape[-1]
    arguments = *batch, *objective, *results, gradient, normalizer, known, records, latest
    key = features, logits.device, classes, size_key(shape), "speculate", signature(*arguments)
    if (plan := launchers.get(key)) is None:
        plan = RowPlan(batch, objective, gradients, features, "both", summed=results.loss is None, tokens=tokens)
        remember(key, plan)
    tiling, layout, loss = plan.tiling, plan.layout, latest.new_empty(())
    for_denominator = batch.labels, batch.class_weights, normalizer, objective.ignore_index, tokens, classes
    shared: tuple[object, ...]  # the arguments that forward's launch and backward's have in common
    if tiling.wide:
        programs, finishing_programs = tokens * tiling.parts, -(-tokens // plan.merge_tiling.tokens)
        words, lag = programs * features.partial_words, min(plan.lag, programs)
        state, board = latest.new_empty(STATE_SIZE + finishing_programs), latest.new_empty(words, dtype=torch.int64)
        speculation = Speculation(state, latest)
        shared = (
            speculation, board, batch, objective, known, gradients, layout, tokens, inner_tokens, classes, features,
            tiling,
        )  # fmt: skip
        # Clear the board, write the gradient, and make the results from the full board.
        plan.prepare(-(-words // BLOCK), speculation, board, *for_denominator, words, BLOCK)
        plan.rows(programs + lag, lag, table.PATIENCE, None, NO_RESULTS, NO_UPSTREAM, *shared)
        plan.finish(
            finishing_programs, loss, state, board, batch, objective, known, records, results, layout, tokens,
            inner_tokens, classes, features, plan.merge_tiling,
        )  # fmt: skip
        return loss, lambda true_upstream: plan.verify.in_one_wave(programs, true_upstream, NO_UPSTREAM, *shared)
    # Narrow rows need no board. One kernel makes the results and the gradient, and backward launches it again.
    programs, state = -(-tokens // tiling.lanes), latest.new_empty(STATE_SIZE)
    speculation = Speculation(state, latest)
    results = results._replace(loss=latest.new_empty(programs)) if tiling.summed else results
    shared = (
        speculation, batch, objective, known, records, results, NO_UPSTREAM, gradients, layout, tokens, inner_tokens,
        features, tiling,
    )  # fmt: skip
    plan.prepare(1, speculation, None, *for_denominator, 0, BLOCK)
    plan.rows(programs, loss, FORWARD, *shared)
    sum_losses(plan.reduce, Total(loss), results, programs if tiling.summed else tokens, state)
    # Most verifying launches find nothing to do, and even programs that only exit take time: launch one wave.
    return loss, lambda true_upstream: plan.rows.in_one_wave(programs, true_upstream, VERIFYING, *shared)


def merge(
    parts: Tensor,
    batch: Batch,
    objective: Objective,
    features: Features,
    known: Tensor | None,
    records: Tensor,
    results: PerToken | None,
) -> None:
    """Merge `parts`, the `[count, tokens]` records of slices of the vocabulary, into one of `records` for each token.

    With `results`, the slices must span the vocabulary, and those are filled in too. In a mixture's second pass,
    `known` is the merged records of the first.
    """
    count, tokens = parts.shape[:2]
    tiling = table.merge_tiling(table.ceil_power_of_2(count), 1, results is not None, MERGED_RECORDS)
    programs = table.ceil_div(tokens, tiling.tokens)
    inputs = parts, count, batch._replace(logits=None), objective, known
    outputs = records, results or NO_RESULTS
    launch(merge_kernel, parts.device, programs, *inputs, *outputs, tokens, features, tiling, warps=tiling.warps)
