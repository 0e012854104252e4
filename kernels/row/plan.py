"""What a launch of the row kernels needs besides its tensors. It is worked out once, to save host time in each step."""

import math
from typing import Literal, NamedTuple

import triton.language as tl
from torch import Tensor

from .. import tiling as table
from ..arguments import Batch, Gradients, Objective
from ..features import Features, features_of
from ..finish import board_kernel, reduce_kernel
from ..maths.numerics import INTERPRETED
from ..speculation import prepare_kernel
from ..triton_internals import Launcher, machine_of, register_limit
from .blocks import Layout, Strides
from .narrow import narrow_kernel
from .wide import row_kernel, verify_kernel

# What a pass over the rows computes.
Jobs = Literal["statistics", "gradient", "both"]
# A plain bool in a kernel's argument would be tested at run time.
AS_CONSTANT = {answer: tl.constexpr(answer) for answer in (False, True)}
# How many records a program merges. The interpreter's time goes by operations, not elements, so it takes many.
MERGED_RECORDS = 2**16 if INTERPRETED.value else 256


class RowStarts(NamedTuple):
    """Where a tensor's rows start, in elements. All are aligned to any number that divides these three."""

    misalignment: int  # of the first row, past a 16-byte boundary
    outer: int  # the strides of the dimensions of tokens, or 0 for one that the tensor lacks
    inner: int


def row_starts(tensor: Tensor) -> RowStarts:
    outer, inner, *_ = (*tensor.stride()[:-1], 0, 0)
    return RowStarts(tensor.data_ptr() % 16 // tensor.itemsize, outer, inner)


def strides_of(tensor: Tensor | None, logits: Tensor, vector: int) -> Strides | None:
    """The `Strides` of an optional tensor that is read or written beside `logits`, in vectors of `vector` elements."""
    if tensor is None:
        return None
    starts = row_starts(tensor)
    boundary = min(vector, 16 // tensor.itemsize)
    aligned = all((own - theirs) % boundary == 0 for own, theirs in zip(starts, row_starts(logits), strict=True))
    return Strides(starts.outer, starts.inner, tensor.stride(-1), AS_CONSTANT[aligned and tensor.stride(-1) == 1])


def is_plain_with_two_operands(objective: Objective, features: Features) -> bool:
    """Whether the loss reads two operands and has no option that takes registers, so that it fits a limit on them.

    That is a KL, or a cross-entropy against probabilities, with no softcap, weights or further statistics.
    """
    bare = features_of(divergence="forward"), features_of(divergence="reverse"), features_of(soft=True)
    return features in bare and objective.tanh_scale is None and objective.teacher_tanh_scale is None


def tiling_for(logits: Tensor, operands: int, whole_rows: bool, summed: bool, tokens: int) -> table.RowTiling:
    """The wide or the narrow tiling, as suits these logits. `RowPlan` and `tiling.py` describe the arguments."""
    classes, itemsize, starts = logits.shape[-1], logits.itemsize, row_starts(logits)
    warp_size = machine_of(logits.device).warp_size
    ragged = bool(starts.misalignment or math.gcd(table.LINE, *starts) < table.LINE or classes * itemsize % 16)
    if INTERPRETED.value:
        return table.interpreter_tiling(classes, itemsize, tokens, ragged, whole_rows, summed)
    if classes > table.NARROW_CLASSES:
        part = table.STREAMING if whole_rows else table.PART
        return table.wide_tiling(classes, itemsize, ragged, whole_rows, part, warp_size)
    adjacent = logits.stride(-1) == 1
    vector = math.gcd(16 // itemsize, classes, *starts) if adjacent else 1
    return table.narrow_tiling(classes, vector, adjacent, operands, not whole_rows, summed, warp_size)


class RowPlan:
    """The tiling, the strides and the launchers for one kind of call, which later calls of that kind reuse.

    `jobs` says what the pass computes. `summed` says that only the sum of the losses is wanted. The count of `tokens`
    matters only to the interpreter, so on a GPU it may change from call to call.
    """

    def __init__(
        self,
        batch: Batch,
        objective: Objective,
        gradients: Gradients,
        features: Features,
        jobs: Jobs,
        summed: bool,
        tokens: int,
    ) -> None:
        logits = batch.logits
        assert logits is not None
        reference = batch.probabilities if batch.teacher is None else batch.teacher
        operands, device = [logits] if reference is None else [logits, reference], logits.device
        self.tiling = tiling = tiling_for(logits, len(operands), jobs == "statistics", summed, tokens)
        self.layout = Layout(
            logits=strides_of(logits, logits, tiling.vector),
            reference=strides_of(reference, logits, tiling.vector),
            class_weights=strides_of(batch.class_weights, logits, tiling.vector),
            dlogits=strides_of(gradients.logits, logits, tiling.vector),
            dprobabilities=strides_of(gradients.probabilities, logits, tiling.vector),
            misalignment=row_starts(logits).misalignment,
        )
        if tiling.wide:
            limited = jobs == "both" and is_plain_with_two_operands(objective, features)
            limit = register_limit(device, table.TWO_OPERAND_REGISTERS if limited else None)
            self.rows = Launcher(row_kernel, device, tiling.warps, **limit)
            self.verify = Launcher(verify_kernel, device, tiling.warps)
            self.lag = table.lag_of(tiling, sum(each.itemsize for each in operands), machine_of(device))
            self.merge_tiling = table.merge_tiling(tiling.parts, tiling.vector, True, MERGED_RECORDS)
        else:
            self.rows = Launcher(narrow_kernel, device, tiling.warps, fused=True)
        self.reduce = Launcher(reduce_kernel, device, warps=16)
        self.prepare = Launcher(prepare_kernel, device, warps=16)
        self.finish = Launcher(board_kernel, device)
