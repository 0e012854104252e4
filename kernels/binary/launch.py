"""Launching the binary kernel, over contiguous tensors."""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import tiling as table
from ..arguments import Broadcast, Gradients, PerToken, Total, Upstream, Verify
from ..finish import reduce_kernel
from ..maths.numerics import INTERPRETED
from ..row.launch import BLOCK, NO_GRADIENTS, NO_SPECULATION, NO_TOTAL, NO_UPSTREAM, STATE, sum_losses
from ..speculation import Speculation, prepare_kernel
from ..triton_internals import Launcher, launchers, register_limit, remember, signature
from .kernel import binary_kernel

TILE = 2**16 if INTERPRETED.value else table.BINARY_BLOCK


class Plan(NamedTuple):
    tiling: table.Elements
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
    """One pass. With `latest`, the gradient is speculative, as in `row.launch.speculate`."""
    device, tiles = logits.device, table.ceil_div(logits.numel(), TILE)
    key = device, signature(logits, targets, *weight, *pos_weight, losses, *total, *upstream, *gradients, latest)
    if (plan := launchers.get(key)) is None:
        elements = Launcher(binary_kernel, device, fused=True, **register_limit(device, table.BINARY_REGISTERS))
        prepare, reduce = Launcher(prepare_kernel, device, 16), Launcher(reduce_kernel, device, 16)
        plan = remember(key, Plan(table.binary_tiling(TILE, weight, pos_weight), prepare, elements, reduce))
    speculation = NO_SPECULATION
    if latest is not None:
        speculation = Speculation(latest.new_empty(STATE), latest)
        plan.prepare(1, speculation, None, None, None, total.normalizer, 0, 0, 0, 0, BLOCK)
    sums = None if total.loss is None else logits.new_empty(tiles, dtype=torch.float32)
    last = logits.numel() - (tiles - 1) * TILE
    rest = speculation, logits, targets, weight, pos_weight, losses, sums, upstream, gradients, tiles, last, plan.tiling
    plan.elements(tiles, total.loss, 0, *rest)
    if sums is not None:
        sum_losses(plan.reduce, total, PerToken(sums), tiles)
    return lambda actual: plan.elements.in_one_wave(tiles, actual, 1, *rest)
