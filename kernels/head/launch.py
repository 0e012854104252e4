"""Launching the head's kernels."""

from collections.abc import Callable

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
from ..tiling import ceil_div
from ..triton_internals import launch, machine_of
from .epilogue import EpilogueRows
from .factors import factor_kernel, recomputing_kernel, unscale_kernel
from .guard import Flagged, finish_kernel, redo_kernel
from .labels import selected_logit_kernel
from .matmul import head_kernel

# One logit a token, which stands for whichever class is asked for.
LABEL_LOGITS = Layout(Strides(1, 0, 0, tl.constexpr(False)))

# Rows that are gathered for one product: the fewest for which Triton uses wgmma, as it does in the head's matmul.
GATHERED_ROWS = 64
# How much of each is loaded at once, and how many such loads are under way. A head in fp32 must fit shared memory too,
# which can be under 100 KB, so its selected rows are loaded half as deep.
SELECTED_DEPTH, REDONE_DEPTH, GATHERING_STAGES = 128, 32, 3
# Rows whose factors a program works out. The interpreter pays by the operation, not by the element.
FACTOR_ROWS = 4096 if INTERPRETED.value else 128


def addressed(
    matrix: Tensor | None, tiling: table.Matmul, *block: int
) -> tuple[TensorDescriptor | Tensor | None, int | None]:
    """A matrix and its rows' stride as the matmul takes them, to load or store a `block` at a time."""
    if matrix is None:
        return None, None
    if tiling.descriptors:
        return TensorDescriptor.from_tensor(matrix, list(block)), None
    return matrix, matrix.stride(0)


class HeadKernels:
    """The launches for one chunk of tokens, against this rank's `classes`.

    `hidden` is contiguous bf16, and `batch` has the tokens' targets but no logits. A `weight` is the whole head in any
    float dtype, of which a kernel gathers a few rows. An `operand` is a slice of it in bf16.
    """

    def __init__(
        self, hidden: Tensor, bias: Tensor | None, classes: int, batch: Batch, objective: Objective, features: Features
    ) -> None:
        self.hidden, self.bias, self.classes, self.device = hidden, bias, classes, hidden.device
        self.batch, self.objective, self.features = batch, objective, features
        self.tokens, self.hidden_size = hidden.shape
        if INTERPRETED.value:
            self.tiling = table.interpreter_matmul(self.hidden_size, classes)
        else:
            self.tiling = table.matmul_tiling(machine_of(self.device).arch, self.hidden_size)

    def label_logits(self, weight: Tensor, assumed_max: Tensor) -> Tensor:
        """Each token's logit for its label. The same after any softcap goes into `assumed_max`."""
        assert self.batch.labels is not None
        logits = torch.empty_like(assumed_max)
        self.selected_logits(weight, self.batch.labels, logits, assumed_max)
        return logits

    def selected_logits(self, weight: Tensor, selected: Tensor, logits: Tensor, capped: Tensor | None = None) -> None:
        """Fill in the `logits` of one class a token, or of several. A class that another rank has gets zero."""
        each, count = 1 if selected.dim() == 1 else selected.shape[1], selected.numel()
        together = 256 if INTERPRETED.value else GATHERED_ROWS
        depth = SELECTED_DEPTH * 2 // max(weight.itemsize, 2)
        launch(
            selected_logit_kernel, self.device, ceil_div(count, together), logits, capped, selected, self.hidden,
            weight, weight.stride(0), self.bias, self.batch.first_class, self.objective, count, each, self.classes,
            self.hidden_size, together, depth, num_stages=GATHERING_STAGES,
        )  # fmt: skip

    def new_partial_records(self) -> Tensor:
        """A record for each token and each tile of classes, for `matmul` to fill in and `finish` to merge."""
        shape = self.tokens, ceil_div(self.classes, self.tiling.columns), self.features.partial_words
        return self.hidden.new_empty(shape, dtype=torch.int64)

    @staticmethod
    def measured_from(assumed_max: Tensor) -> EpilogueRows:
        """With these rows, `matmul` stores `exp(logit - assumed_max)`, and zero for the label."""
        return EpilogueRows(assumed_max)

    def gradient_rows(self, records: Tensor, upstream: Upstream) -> EpilogueRows:
        """With these rows, `matmul` stores the logits' gradient."""
        rows = EpilogueRows(*[records.new_empty(self.tokens, dtype=torch.float32) for _ in EpilogueRows._fields])
        launch(
            recomputing_kernel, self.device, ceil_div(self.tokens, FACTOR_ROWS), rows, records, upstream, self.batch,
            self.objective, self.tokens, self.classes, self.features, FACTOR_ROWS,
        )  # fmt: skip
        return rows

    def matmul(
        self, operand: Tensor, span: slice, rows: EpilogueRows, out: Tensor | None, partial: Tensor | None
    ) -> None:
        """For the classes in `span`: store what `rows` say in `out`, their statistics in `partial`, or both."""
        tiling, features, columns = self.tiling, self.features, span.stop - span.start
        has_extras = features.entropy or features.argmax or features.mean_logit or features.sumsq
        if has_extras or self.objective.tanh_scale is not None:
            tiling = table.in_quarters(tiling)
        # 64-bit labels take the last shared memory that a second program needs. They are checked whole, in `finish`.
        assert self.batch.labels is not None
        batch = self.batch._replace(labels=self.batch.labels.int())
        tiles = ceil_div(self.tokens, tiling.rows) * ceil_div(columns, tiling.columns)
        persistent = tiling.resident * machine_of(self.device).multiprocessors
        hidden, _ = addressed(self.hidden, tiling, tiling.rows, tiling.depth)  # its stride is a constant of the kernel
        launch(
            head_kernel, self.device, min(persistent or tiles, tiles), hidden,
            *addressed(operand, tiling, tiling.columns, tiling.depth),
            *addressed(out, tiling, tiling.rows, tiling.columns // tiling.stores),
            None if self.bias is None else self.bias[span], rows, partial, batch, self.objective, self.tokens,
            self.classes, span.start, columns, self.hidden_size, persistent, features, tiling, warps=tiling.warps,
            num_stages=tiling.stages,
        )  # fmt: skip

    def finish(
        self,
        weight: Tensor,
        partial: Tensor,
        label_logits: Tensor,
        assumed_max: Tensor,
        stored: Tensor | None,
        records: Tensor,
        results: PerToken | None,
    ) -> None:
        """Merge the `partial` records into each token's record and results.

        A token whose `assumed_max` was so low that its exponentials are out of range is flagged. Its maximum is then
        found, its row of `stored` and its partial records are made again, and it is merged once more. With no token
        flagged, which is usual, those three launches exit at once.
        """
        tokens, tiles_across, hidden = self.tokens, partial.shape[1], self.hidden
        flagged = Flagged(hidden.new_zeros((), dtype=torch.int32), hidden.new_empty(tokens, dtype=torch.int32))
        block = table.merge_tiling(tiles_across, 1, results is not None, MERGED_RECORDS)
        with_label_logits, rows = self.batch._replace(logits=label_logits), EpilogueRows(assumed_max)
        one_wave = min(tiles_across * ceil_div(tokens, GATHERED_ROWS), 2 * machine_of(self.device).multiprocessors)

        def merge(only_flagged: bool) -> None:
            launch(
                finish_kernel, self.device, ceil_div(tokens, block.tokens), int(only_flagged), flagged, partial,
                with_label_logits, self.objective, records, results or PerToken(), LABEL_LOGITS, tokens, self.classes,
                self.features, block, warps=block.warps,
            )  # fmt: skip

        def redo(out: Tensor | None, partial: Tensor | None) -> None:
            launch(
                redo_kernel, self.device, one_wave, flagged, hidden, weight, weight.stride(0), out,
                0 if out is None else out.stride(0), self.bias, rows, partial, self.batch, self.objective, tokens,
                self.classes, self.hidden_size, GATHERED_ROWS, self.tiling.columns, REDONE_DEPTH, self.features,
                warps=8, num_stages=GATHERING_STAGES,
            )  # fmt: skip

        merge(only_flagged=False)
        redo(out=None, partial=None)  # which only raises `assumed_max`
        redo(stored, partial)
        merge(only_flagged=True)

    def make_gradient(
        self,
        stored: Tensor,
        first_column: int,
        records: Tensor,
        assumed_max: Tensor,
        upstream: Upstream,
        largest_entry: Tensor | None,
    ) -> tuple[Tensor, Callable[[], None]]:
        """Turn `stored` exponentials, of the classes from `first_column` on, into the gradient over a factor a row.

        Returns those factors, and a function that makes the tile fit for another backward.
        """
        tokens, columns, stride = self.tokens, stored.shape[1], stored.stride(0)
        factors, scales = torch.empty_like(assumed_max), torch.empty_like(assumed_max)
        programs = ceil_div(tokens, FACTOR_ROWS)
        launch(
            factor_kernel, self.device, programs, factors, scales, assumed_max, stored, stride, largest_entry, records,
            upstream, self.batch, self.objective, tokens, self.classes, first_column, columns, self.features,
            FACTOR_ROWS,
        )  # fmt: skip

        def restore() -> None:
            launch(unscale_kernel, self.device, programs, scales, stored, stride, tokens, columns, FACTOR_ROWS)

        return factors, restore
