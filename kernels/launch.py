"""The row maths on Triton. `crossent_triton.plain_rows` has the same functions in plain PyTorch."""

import torch
import triton.language as tl
from torch import Tensor

from . import tiling as table
from .arguments import Batch, Broadcast, Extras, Gradients, Guess, Normalizer, Objective, PerToken, Upstream
from .binary_kernel import binary_kernel
from .blocks import Matrix
from .device import launch, machine_of
from .numerics import INTERPRETED
from .row_kernel import row_kernel
from .tiling import Tiling, ceil_div
from .token_kernels import merge_kernel, prepare_kernel, reduce_kernel

IN_STEP = {answer: tl.constexpr(answer) for answer in (False, True)}
# One program sums this many numbers in about the time of a second launch.
ONE_PROGRAM_SUM = 2**17


def row_strides(tensor: Tensor) -> tuple[int, int]:
    strides = tensor.stride()
    return (strides[0] if len(strides) > 1 else 0, strides[1] if len(strides) > 2 else 0)


def phase(tensor: Tensor, vector: int) -> tuple[int, int, int]:
    """Where the tensor's rows begin, in elements past a vector boundary."""
    outer, inner = row_strides(tensor)
    return tensor.data_ptr() // tensor.itemsize % vector, outer % vector, inner % vector


def choose_tiling(batch: Batch, objective: Objective, tokens: int, holding: bool) -> Tiling:
    logits = batch.logits
    classes, machine = logits.shape[-1], machine_of(logits.device)
    if INTERPRETED:
        return table.interpreter_tiling(classes, logits.itemsize, tokens)
    if classes <= table.NARROW_CLASSES:
        return table.narrow_tiling(classes, logits.itemsize, logits.stride(-1) == 1, machine.warp_size)
    soft = batch.probabilities is not None
    operands = 1 + soft + (batch.class_weights is not None and (soft or objective.smoothing is not None))
    tuning = table.STREAMING if not holding else table.CLUSTERED if machine.clusters else table.SINGLE_BLOCK
    return table.wide_tiling(classes, logits.itemsize, operands, tuning, machine.warp_size)


def sweep(
    batch: Batch,
    objective: Objective,
    *,
    extras: Extras = Extras(),
    known: Tensor | None = None,
    records: Tensor | None = None,
    results: PerToken = PerToken(),
    upstream: Upstream = Upstream(),
    gradients: Gradients = Gradients(),
    guess: Guess = Guess(),
    checking: bool = False,
) -> None:
    """One pass over the rows. Their statistics are `known`, or are gathered and saved in `records`.

    Rows wider than `NARROW_CLASSES` must have adjacent classes. `gradients.logits` may be the logits.
    """
    logits = batch.logits
    tokens, classes, device = logits.shape[:-1].numel(), logits.shape[-1], logits.device
    holding = known is None and (gradients.logits is not None or gradients.probabilities is not None)
    tiling = choose_tiling(batch, objective, tokens, holding)
    machine = machine_of(device)

    programs = tokens if tiling.wide else ceil_div(tokens, tiling.lanes)
    if holding:
        reread = tiling.streamed * tiling.stride * logits.itemsize
        programs = min(programs, table.programs_within_l2(tiling, reread, machine) or programs)
    if checking:
        programs = min(programs, table.checking_programs(tiling.warps * tiling.ctas, machine))

    logits_phase = phase(logits, tiling.vector)

    def matrix(tensor: Tensor | None) -> Matrix | None:
        if tensor is None:
            return None
        in_step = tiling.wide and (tensor is logits or phase(tensor, tiling.vector) == logits_phase)
        return Matrix(tensor, *row_strides(tensor), tensor.stride(-1), IN_STEP[in_step and tensor.stride(-1) == 1])

    launch(
        row_kernel, device, programs,
        Batch(matrix(logits), batch.labels, matrix(batch.probabilities), matrix(batch.class_weights), batch.first_class),
        objective, known, records, results, upstream,
        Gradients(matrix(gradients.logits), matrix(gradients.probabilities)),
        guess, tokens, logits.shape[1] if logits.dim() == 3 else None, classes, int(checking), extras, tiling,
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
    checking: bool = False,
) -> Tensor | None:
    """One pass of binary cross-entropy over contiguous tensors. If `summed`, returns partial sums of the loss."""
    block = 2**16 if INTERPRETED else table.BINARY_BLOCK
    tiles = ceil_div(logits.numel(), block)
    sums = logits.new_empty(tiles, dtype=torch.float32) if summed else None
    programs = min(tiles, table.checking_programs(4, machine_of(logits.device))) if checking else tiles
    launch(
        binary_kernel, logits.device, programs, logits, targets, weight, pos_weight, losses, sums,
        upstream, gradients, guess, tiles, logits.numel() - (tiles - 1) * block, int(checking), block,
    )  # fmt: skip
    return sums


def merge(partial: Tensor, records: Tensor, labels: Tensor, objective: Objective, results: PerToken | None) -> None:
    """Merge [parts, tokens] records. With `results`, they span the vocabulary and every label must be in one."""
    parts, tokens = partial.shape[:2]
    block = 4096 if INTERPRETED else 128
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
        labels, weights, tokens, classes = batch.labels, batch.class_weights, len(batch.labels), batch.logits.shape[-1]
    arguments = denominator, guess, labels, weights, normalizer, ignore_index, tokens, classes, kind_of(normalizer), 4096
    launch(prepare_kernel, denominator.device, 1, *arguments, warps=16)


def reduce(
    loss: Tensor, losses: Tensor, normalizer: Normalizer, weights: Tensor | None = None, denominator: Tensor | None = None
) -> None:
    """Write `sum(losses) / denominator`, where that is the normalizer or else the sum of `weights`.

    Without a `denominator` to write, `normalizer` is taken as it is: zero then gives NaN, not zero.
    """
    if len(losses) > ONE_PROGRAM_SUM:
        losses, weights = losses.sum(0, keepdim=True), None if weights is None else weights.sum(0, keepdim=True)
    arguments = loss, denominator, losses, weights, normalizer, len(losses), kind_of(normalizer), 8192
    launch(reduce_kernel, loss.device, 1, *arguments, warps=16)
