"""The host's side of the binary kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import tiling as table
from ..arguments import Broadcast, Gradients, PerToken, Total, Upstream, Verify
from ..finish import reduce_kernel
from ..maths.numerics import INTERPRETED
from ..row.launch import (
    BLOCK,
    FORWARD,
    NO_GRADIENTS,
    NO_SPECULATION,
    NO_TOTAL,
    NO_UPSTREAM,
    STATE_SIZE,
    VERIFYING,
    sum_losses,
)
from ..speculation import Speculation, prepare_kernel
from ..triton_internals import Launcher, launchers, register_limit, remember, signature
from .kernel import binary_kernel

# How many elements a program takes. The interpreter's time goes by operations, not elements, so it takes many.
ELEMENTS = 2**16 if INTERPRETED.value else table.BINARY_BLOCK


class BinaryPlan(NamedTuple):
    """The tiling and the launchers for one kind of call, which later calls of that kind reuse."""

    tiling: table.BinaryTiling
    prepare: Launcher
    elements: Launcher
    reduce: Launcher


def element_pass(
    logits: Tensor,
    targets: Tensor,
    weight: Broadcast,
    pos_weight: Broadcast,
    *,
    losses: Tensor | None = None,
    total: Total = NO_TOTAL,
    upstream: Upstream = NO_UPSTREAM,
    gradients: Gradients = NO_GRADIENTS,
    latest: Tensor | None = None,
) -> Verify:
    """One pass over contiguous `logits` and `targets`, for whichever of `losses`, `total` and `gradients` are given.

    The gradient is that for `upstream`. With `latest` it is speculative instead, as in `row.launch.speculate`, and the
    function returned must be given the true upstream gradient before it is used. Without `latest`, do not call that.
    """
    device, blocks = logits.device, table.ceil_div(logits.numel(), ELEMENTS)
    key = device, signature(logits, targets, *weight, *pos_weight, losses, *total, *upstream, *gradients, latest)
    if (plan := launchers.get(key)) is None:
        elements = Launcher(binary_kernel, device, fused=True, **register_limit(device, table.BINARY_REGISTERS))
        prepare, reduce = Launcher(prepare_kernel, device, warps=16), Launcher(reduce_kernel, device, warps=16)
        tiling = table.binary_tiling(ELEMENTS, weight, pos_weight)
        plan = remember(key, BinaryPlan(tiling, prepare, elements, reduce))
    speculation = NO_SPECULATION
    if latest is not None:
        speculation = Speculation(latest.new_empty(STATE_SIZE), latest)
        # There is no board to clear and no label to count: the denominator is the normalizer.
        plan.prepare(1, speculation, None, None, None, total.normalizer, 0, 0, 0, 0, BLOCK)
    sums = None if total.loss is None else logits.new_empty(blocks, dtype=torch.float32)
    last_size = logits.numel() - (blocks - 1) * ELEMENTS
    shared = (
        speculation, logits, targets, weight, pos_weight, losses, sums, upstream, gradients, blocks, last_size,
        plan.tiling,
    )  # fmt: skip
    plan.elements(blocks, total.loss, FORWARD, *shared)
    if sums is not None:
        sum_losses(plan.reduce, total, PerToken(loss=sums), blocks)
    return lambda true_upstream: plan.elements.in_one_wave(blocks, true_upstream, VERIFYING, *shared)
