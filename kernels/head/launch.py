"""Launching the head's kernels. `hidden` is always contiguous bf16, and `batch` has only what each token has once."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import tiling as table
from ..arguments import Batch, Objective, PerToken, Upstream
from ..features import Features
from ..maths.numerics import INTERPRETED
from ..row.blocks import Layout, Strides
from ..row.plan import MERGED_RECORDS
from ..tiling import Matmul, ceil_div
from ..triton_internals import launch, machine_of
from .epilogue import Rows
from .factors import factor_kernel, recomputing_kernel, unscale_kernel
from .guard import Flagged, finish_kernel, redo_kernel
from .labels import selected_logit_kernel
from .matmul import head_kernel

# One logit a token, which stands for whichever class is asked for.
LABEL_LOGITS = Layout(Strides(1, 0, 0, tl.constexpr(False)))

# Rows that are gathered for one product: the fewest for which Triton uses wgmma, as it does in the head's matmul.
GATHERED_ROWS = 64
# How much of each is loaded at once, and how many such loads are under way. A head in fp32 must fit shared memory too.
SELECTED_DEPTH, REDONE_DEPTH, GATHERING_STAGES = 128, 32, 3
# Rows whose factors a program works out. The interpreter pays by the operation, not by the element.
FACTOR_ROWS = 4096 if INTERPRETED.value else 128


def supports(device: torch.device) -> bool:
    """On other cards the descriptors spill or the tiles outgrow shared memory, or it has not been timed."""
    return machine_of(device).arch == 90


def tiling_of(hidden: int, classes: int) -> Matmul:
    return table.interpreter_matmul(hidden, classes) if INTERPRETED.value else table.matmul_tiling(hidden)


def selected_logits(
    logits: Tensor,
    assumed_max: Tensor | None,
    selected: Tensor,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    first_class: int,
    objective: Objective,
) -> None:
    size, count = hidden.shape[1], 1 if selected.dim() == 1 else selected.shape[1]
    together = 256 if INTERPRETED.value else GATHERED_ROWS
    launch(
        selected_logit_kernel, hidden.device, ceil_div(selected.numel(), together), logits, assumed_max, selected, hidden, weight,
        weight.stride(0), bias, first_class, objective, selected.numel(), count, len(weight), size, together,
        SELECTED_DEPTH, num_stages=GATHERING_STAGES,
    )  # fmt: skip


def matmul(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    offset: int,
    classes: int,
    rows: Rows,
    out: Tensor | None,
    parts: Tensor | None,
    batch: Batch,
    objective: Objective,
    features: Features,
) -> None:
    """`weight`, `bias` and `out` are of the classes from `offset` on, among this shard's `classes`."""
    (tokens, size), width = hidden.shape, len(weight)
    tiling = tiling_of(size, classes)
    if objective.tanh_scale is not None or features.entropy or features.argmax or features.mean_logit or features.sumsq:
        tiling = table.in_quarters(tiling)
    # 64-bit labels take the last shared memory that a second program needs. They are checked whole, when finishing.
    batch = batch._replace(labels=batch.labels.int())
    tiles = ceil_div(tokens, tiling.rows) * ceil_div(width, tiling.columns)
    persistent = tiling.resident * machine_of(hidden.device).multiprocessors

    def described(tensor: Tensor | None, *block: int) -> Any:
        return None if tensor is None else TensorDescriptor.from_tensor(tensor, list(block))

    launch(
        head_kernel, hidden.device, min(persistent or tiles, tiles), described(hidden, tiling.rows, tiling.depth),
        described(weight, tiling.columns, tiling.depth), described(out, tiling.rows, tiling.columns // tiling.stores),
        bias, rows, parts, batch, objective, tokens, classes, offset, width, size, persistent, features, tiling,
        warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip


def statistics(
    hidden: Tensor,
    weight: Tensor,
    slices: Iterable[tuple[slice, Tensor]],
    bias: Tensor | None,
    label_logits: Tensor,
    assumed_max: Tensor,
    out: Tensor | None,
    batch: Batch,
    objective: Objective,
    features: Features,
    records: Tensor,
    results: PerToken | None,
) -> None:
    """The records of whole rows, and their exponentials in `out`. `slices` are those of `weight`, in bf16.

    The guard raises `assumed_max` where they are too low.
    """
    (tokens, size), classes, device, rows = hidden.shape, len(weight), hidden.device, Rows(assumed_max)
    tiling = tiling_of(size, classes)
    count = ceil_div(classes, tiling.columns)
    parts = hidden.new_empty((tokens, count, features.gathered_pairs), dtype=torch.int64)
    for span, operand in slices:
        part = None if bias is None else bias[span], span.start, classes, rows, None if out is None else out[:, span]
        matmul(hidden, operand, *part, parts, batch, objective, features)
        del operand

    flagged = Flagged(hidden.new_zeros((), dtype=torch.int32), hidden.new_empty(tokens, dtype=torch.int32))
    shape = table.merging_shape(count, 1, results is not None, MERGED_RECORDS)

    def finish(again: int) -> None:
        launch(
            finish_kernel,
            device,
            ceil_div(tokens, shape.tokens),
            again,
            flagged,
            parts,
            batch._replace(logits=label_logits),
            objective,
            records,
            results or PerToken(),
            LABEL_LOGITS,
            tokens,
            classes,
            features,
            shape,
            warps=shape.warps,
        )

    def redo(out: Tensor | None, parts: Tensor | None) -> None:
        programs = min(count * ceil_div(tokens, GATHERED_ROWS), 2 * machine_of(device).multiprocessors)
        launch(
            redo_kernel, device, programs, flagged, hidden, weight, weight.stride(0), out,
            0 if out is None else out.stride(0), bias, rows, parts, batch, objective, tokens, classes, size,
            GATHERED_ROWS, tiling.columns, REDONE_DEPTH, features, warps=8, num_stages=GATHERING_STAGES,
        )  # fmt: skip

    finish(0)
    redo(None, None)
    redo(out, parts)
    finish(1)


def recomputing_rows(
    records: Tensor, upstream: Upstream, batch: Batch, objective: Objective, features: Features, classes: int
) -> Rows:
    """With these, `matmul` stores the gradient itself."""
    tokens = len(records)
    rows = Rows(*(records.new_empty(tokens, dtype=torch.float32) for _ in Rows._fields))
    launch(
        recomputing_kernel, records.device, ceil_div(tokens, FACTOR_ROWS), rows, records, upstream, batch, objective,
        tokens, classes, features, FACTOR_ROWS,
    )  # fmt: skip
    return rows


def factors(
    tile: Tensor,
    offset: int,
    assumed_max: Tensor,
    largest: Tensor | None,
    records: Tensor,
    upstream: Upstream,
    batch: Batch,
    objective: Objective,
    features: Features,
    classes: int,
) -> tuple[Tensor, Callable[[], None]]:
    """Make a stored `tile` of the classes from `offset` on the gradient, but for a factor for each row.

    Returns those, and a function that makes the tile fit for another backward.
    """
    (tokens, width), found, scales = tile.shape, torch.empty_like(assumed_max), torch.empty_like(assumed_max)
    programs = ceil_div(tokens, FACTOR_ROWS)
    launch(
        factor_kernel, tile.device, programs, found, scales, assumed_max, tile, tile.stride(0), largest, records, upstream,
        batch, objective, tokens, classes, offset, width, features, FACTOR_ROWS,
    )  # fmt: skip

    def restore() -> None:
        launch(unscale_kernel, tile.device, programs, scales, tile, tile.stride(0), tokens, width, FACTOR_ROWS)

    return found, restore
