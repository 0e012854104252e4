"""What the launches over some rows have in common from call to call, worked out once."""

import math
from typing import Any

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

IN_STEP = {answer: tl.constexpr(answer) for answer in (False, True)}
# The records that a program merges. The interpreter pays by the operation, not by the element.
MERGED_RECORDS = 2**16 if INTERPRETED.value else 256


def row_starts(tensor: Tensor) -> tuple[int, int, int]:
    """The first row's address, in elements past a 16-byte boundary, then the outer and the inner stride."""
    outer, inner, *_ = (*tensor.stride()[:-1], 0, 0)
    return tensor.data_ptr() % 16 // tensor.itemsize, outer, inner


def strides_of(tensor: Tensor | None, logits: Tensor, vector: int) -> Strides | None:
    if tensor is None:
        return None
    starts = row_starts(tensor)
    boundary = min(vector, 16 // tensor.itemsize)
    in_step = all((own - theirs) % boundary == 0 for own, theirs in zip(starts, row_starts(logits), strict=True))
    return Strides(*starts[1:], tensor.stride(-1), IN_STEP[in_step and tensor.stride(-1) == 1])


def is_bare_pair(objective: Objective, features: Features) -> bool:
    """Whether the loss is a KL or one against probabilities, with no option that takes registers."""
    bare = features_of(divergence="forward"), features_of(divergence="reverse"), features_of(soft=True)
    return features in bare and objective.tanh_scale is None and objective.teacher_tanh_scale is None


class Plan:
    """`jobs` is "statistics", "gradient" or "both". The count of tokens may change from call to call."""

    def __init__(
        self,
        batch: Batch,
        objective: Objective,
        gradients: Gradients,
        features: Features,
        jobs: str,
        summed: bool,
        tokens: int,
    ) -> None:
        logits, paired = batch.logits, batch.probabilities if batch.teacher is None else batch.teacher
        classes, device, starts = logits.shape[-1], logits.device, row_starts(logits)
        self.machine = machine = machine_of(device)
        self.bytes_a_logit = logits.itemsize + (0 if paired is None else paired.itemsize)
        ragged = bool(starts[0] or math.gcd(table.LINE, *starts) < table.LINE or classes * logits.itemsize % 16)
        whole_rows = jobs == "statistics"
        if INTERPRETED.value:
            tiling = table.interpreter_tiling(classes, logits.itemsize, tokens, ragged, whole_rows, summed)
        elif classes > table.NARROW_CLASSES:
            part = table.STREAMING if whole_rows else table.PART
            tiling = table.wide_tiling(classes, logits.itemsize, ragged, whole_rows, part, machine.warp_size)
        else:
            adjacent = logits.stride(-1) == 1
            vector = math.gcd(16 // logits.itemsize, classes, *starts) if adjacent else 1
            operands = 1 + (paired is not None)
            tiling = table.narrow_tiling(classes, vector, adjacent, operands, not whole_rows, summed, machine.warp_size)
        self.tiling = tiling

        matrices = {"logits": logits, "paired": paired, "class_weights": batch.class_weights}
        matrices |= {"dlogits": gradients.logits, "dprobabilities": gradients.probabilities}
        strides: Any = {name: strides_of(each, logits, tiling.vector) for name, each in matrices.items()}
        self.layout = Layout(**strides, skew=starts[0])
        if tiling.wide:
            limited = jobs == "both" and is_bare_pair(objective, features)
            limit = register_limit(device, table.PAIRED_REGISTERS if limited else None)
            self.rows = Launcher(row_kernel, device, tiling.warps, **limit)
            self.verify = Launcher(verify_kernel, device, tiling.warps)
            self.lag = table.lag_of(tiling, self.bytes_a_logit, machine)
            self.shape = table.merging_shape(tiling.parts, tiling.vector, True, MERGED_RECORDS)
        else:
            self.rows = Launcher(narrow_kernel, device, tiling.warps, fused=True)
        self.reduce = Launcher(reduce_kernel, device, 16)
        self.prepare = Launcher(prepare_kernel, device, 16)
        self.finish = Launcher(board_kernel, device)
