"""The row maths on Triton. `crossent_triton.plain_rows` has the same functions in plain PyTorch."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from . import tiling as table
from .arguments import Batch, Broadcast, Check, Extras, Gradients, Guess, Normalizer, Objective, PerToken, Upstream
from .binary_kernel import binary_kernel
from .blocks import Destinations, Matrix, Sources
from .device import launch, machine_of
from .numerics import INTERPRETED
from .row_kernel import row_kernel
from .tiling import Machine, Tiling, ceil_div
from .token_kernels import merge_kernel, prepare_kernel, reduce_kernel

IN_STEP = {answer: tl.constexpr(answer) for answer in (False, True)}
# One program sums this many numbers in about the time of a second launch.
ONE_PROGRAM_SUM = 2**17


def matrix(tensor: Tensor | None, logits: Tensor, tiling: Tiling) -> Matrix | None:
    if tensor is None:
        return None
    strides = tensor.stride()
    outer, inner = strides[0] if len(strides) > 1 else 0, strides[1] if len(strides) > 2 else 0
    in_step = tiling.wide and strides[-1] == 1
    if in_step and tensor is not logits:
        theirs, vector = logits.stride(), tiling.vector
        start = tensor.data_ptr() // tensor.itemsize - logits.data_ptr() // logits.itemsize
        in_step = not (
            start % vector or (outer - theirs[0]) % vector or (len(theirs) > 2 and (inner - theirs[1]) % vector)
        )
    return Matrix(tensor, outer, inner, strides[-1], IN_STEP[in_step])


def choose_tiling(batch: Batch, objective: Objective, tokens: int, holding: bool, machine: Machine) -> Tiling:
    classes, itemsize = batch.logits.shape[-1], batch.logits.itemsize
    if INTERPRETED.value:
        return table.interpreter_tiling(classes, itemsize, tokens)
    if classes <= table.NARROW_CLASSES:
        return table.narrow_tiling(classes, itemsize, batch.logits.stride(-1) == 1, machine.warp_size)
    soft = batch.probabilities is not None
    operands = 1 + soft + (batch.class_weights is not None and (soft or objective.smoothing is not None))
    tuning = table.STREAMING if not holding else table.CLUSTERED if machine.clusters else table.SINGLE_BLOCK
    return table.wide_tiling(classes, itemsize, operands, tuning, machine.warp_size)


def launch_checkable(
    kernel: Any, device: torch.device, programs: int, upstream: Upstream, *rest: Any, warps: int = 4, ctas: int = 1
) -> Check:
    """For the kernels that can guess, whose arguments begin with `upstream` and `checking`."""
    compiled = launch(kernel, device, programs, upstream, 0, *rest, warps=warps, ctas=ctas)

    def check(actual: Tensor) -> None:
        few = min(programs, table.checking_programs(warps * ctas, machine_of(device)))
        arriving = Upstream(actual, upstream.denominator)
        launch(kernel, device, few, arriving, 1, *rest, warps=warps, ctas=ctas, compiled=compiled)

    return check


def sweep(
    batch: Batch,
    objective: Objective,
    *,
    extras: Extras,
    known: Tensor | None = None,
    records: Tensor | None = None,
    results: PerToken = PerToken(),
    upstream: Upstream = Upstream(),
    gradients: Gradients = Gradients(),
    guess: Guess = Guess(),
) -> Check:
    """One pass over the rows. Their statistics are `known`, or are gathered and saved in `records`.

    Rows wider than `NARROW_CLASSES` must have adjacent classes. `gradients.logits` may be the logits.
    """
    logits, labels, probabilities, class_weights, first_class = batch
    shape, device = logits.shape, logits.device
    inner = shape[1] if len(shape) == 3 else None
    tokens, machine = shape[0] if inner is None else shape[0] * inner, machine_of(device)
    holding = known is None and (gradients.logits is not None or gradients.probabilities is not None)
    tiling = choose_tiling(batch, objective, tokens, holding, machine)

    programs = tokens if tiling.wide else ceil_div(tokens, tiling.lanes)
    if holding and tiling.streamed:
        reread = tiling.streamed * tiling.stride * logits.itemsize
        programs = min(programs, table.programs_within_l2(tiling, reread, machine) or programs)
    logits_matrix, *others = [
        matrix(each, logits, tiling) for each in (logits, probabilities, class_weights, *gradients)
    ]
    return launch_checkable(
        row_kernel, device, programs, upstream,
        Sources(logits_matrix, labels, others[0], others[1], first_class), objective, known, records, results,
        Destinations(others[2], others[3]), guess, tokens, inner, shape[-1], extras, tiling,
        warps=tiling.warps, ctas=tiling.ctas,
    )  # fmt: skip


def binary_sweep(
    logits: Tensor,
    targets: Tensor,
    weight: Broadcast,
    pos_weight: Broadcast,
    *,
    losses: Tensor | None = None,
    summed: bool = False,
    upstream: Upstream = Upstream(),
    gradients: Gradients = Gradients(),
    guess: Guess = Guess(),
) -> tuple[Tensor | None, Check]:
    """One pass of binary cross-entropy over contiguous tensors. If `summed`, returns partial sums of the loss."""
    block = 2**16 if INTERPRETED.value else table.BINARY_BLOCK
    tiles = ceil_div(logits.numel(), block)
    sums = logits.new_empty(tiles, dtype=torch.float32) if summed else None
    return sums, launch_checkable(
        binary_kernel, logits.device, tiles, upstream, logits, targets, weight, pos_weight, losses, sums,
        gradients, guess, tiles, logits.numel() - (tiles - 1) * block, block,
    )  # fmt: skip


def merge(partial: Tensor, records: Tensor, labels: Tensor, objective: Objective, results: PerToken | None) -> None:
    """Merge [parts, tokens] records. With `results`, they span the vocabulary and every label must be in one."""
    parts, tokens = partial.shape[:2]
    block = 4096 if INTERPRETED.value else 128
    arguments = partial, records, results or PerToken(), labels, objective, tokens, parts, results is not None, block
    launch(merge_kernel, partial.device, ceil_div(tokens, block), *arguments)


def kind_of(normalizer: Normalizer) -> str | None:
    return None if normalizer is None else "tensor" if isinstance(normalizer, Tensor) else "number"


def prepare(
    denominator: Tensor, guess: Guess, normalizer: Normalizer, batch: Batch | None = None, ignore_index: int = 0
) -> None:
    """Write the denominator, from the normalizer or else the batch's labels, and take this call's guess."""
    labels, weights, tokens, classes = None, None, 0, 0
    if normalizer is None and batch is not None:
        labels, weights, tokens, classes = (
            batch.labels,
            batch.class_weights,
            batch.labels.numel(),
            batch.logits.shape[-1],
        )
    arguments = (
        denominator,
        guess,
        labels,
        weights,
        normalizer,
        ignore_index,
        tokens,
        classes,
        kind_of(normalizer),
        4096,
    )
    launch(prepare_kernel, denominator.device, 1, *arguments, warps=16)


def reduce(
    loss: Tensor,
    losses: Tensor,
    normalizer: Normalizer,
    weights: Tensor | None = None,
    denominator: Tensor | None = None,
) -> None:
    """Write `sum(losses) / denominator`, where that is the normalizer or else the sum of `weights`.

    Without a `denominator` to write, `normalizer` is taken as it is: zero then gives NaN, not zero.
    """
    if losses.numel() > ONE_PROGRAM_SUM:
        losses, weights = losses.sum(0, keepdim=True), None if weights is None else weights.sum(0, keepdim=True)
    arguments = loss, denominator, losses, weights, normalizer, losses.numel(), kind_of(normalizer), 8192
    launch(reduce_kernel, loss.device, 1, *arguments, warps=16)
