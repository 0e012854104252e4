"""The tokens that reach the matmuls: ignored ones are dropped first, and put back in the results."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call, required
from ..core.layout import sliced, token_count
from ..kernels.arguments import Upstream
from .head import Head


def is_capturing(tensor: Tensor) -> bool:
    """Whether a CUDA graph is being captured, during which the host may not read the device."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def gathered_rows(tensor: Tensor, index: Tensor) -> Tensor:
    """`tensor.flatten(0, -2)[index]`, without the copy of the whole that flattening may need."""
    if tensor.dim() == 2:
        return tensor.index_select(0, index)
    # Not by `unravel_index`, which copies the shape to the device and so waits for it.
    coordinates: list[Tensor] = []
    for size in reversed(tensor.shape[1:-1]):
        coordinates.insert(0, index % size)
        index = index // size
    return tensor[(index, *coordinates)]


class TakenTokens(NamedTuple):
    """Which of a call's tokens reach the matmuls. This is what a plan holds of them."""

    size: int
    indices: Tensor | None = None  # None if all are taken
    masks_ignored: bool = False  # ignored tokens are taken too, because a CUDA graph cannot know how many they are


def take_tokens(call: Call[Head]) -> TakenTokens:
    labels, total = call.targets.labels, token_count(call.student.hidden)
    if labels is None:
        return TakenTokens(total)
    if is_capturing(labels):
        return TakenTokens(total, masks_ignored=True)
    counted = (labels != call.objective.ignore_index).nonzero()  # the one time that the host waits for the device
    count = counted.shape[0]
    return TakenTokens(count, None if count == total else counted.view(count))


def needs_copy(hidden: Tensor, dtype: torch.dtype, taken: TakenTokens) -> bool:
    """Whether a chunk of these hidden states has to be a copy, because a slice of them would be no operand."""
    # Not `is_contiguous`, which allows a single row any stride.
    is_operand = hidden.stride() == (hidden.shape[-1], 1) and hidden.dtype == dtype and hidden.data_ptr() % 16 == 0
    return not is_operand or taken.indices is not None or taken.masks_ignored


def has_readable_tiles(values: Tensor, taken: TakenTokens) -> bool:
    """Whether the row maths can read a tile of `values`, which are [..., classes], where it lies."""
    return values.dim() == 2 and values.stride(1) == 1 and taken.indices is None


class Tokens:
    """Moves tensors between all of a call's tokens and those that are taken. `targets` are those of the taken."""

    def __init__(self, call: Call[Head], taken: TakenTokens) -> None:
        self.taken, self.count, self.indices = taken, taken.size, taken.indices
        self.total, self.targets = token_count(call.student.hidden), call.targets
        if self.indices is not None:
            names = ("labels", "token_weights", "temperatures", "selected")
            self.targets = call.targets._replace(**{name: self.take(getattr(call.targets, name)) for name in names})
        # True where a token counts. None if all of the taken do.
        self.mask = required(self.targets.labels) != call.objective.ignore_index if taken.masks_ignored else None

    def select(self, top_classes: Tensor | None) -> None:
        """Make any classes that forward has found the targets. Such a call's `ignore_index` is their padding, -1."""
        if top_classes is not None:
            classes = sliced(top_classes, slice(0, self.count))
            self.targets = self.targets._replace(labels=classes[:, 0].contiguous(), selected=classes)

    def take(self, values: Tensor | None) -> Tensor | None:
        """The rows of the taken tokens. A 0-d tensor is for every token, and stays as it is."""
        if values is None or self.indices is None or values.dim() == 0:
            return values
        return values.index_select(0, self.indices)

    def put_back(self, values: Tensor | None, if_ignored: int = 0) -> Tensor | None:
        """The inverse of `take`."""
        if values is None or self.indices is None:
            return values
        return values.new_full((self.total, *values.shape[1:]), if_ignored).index_copy_(0, self.indices, values)

    def zero_if_ignored(self, values: Tensor, rows: slice = slice(None)) -> Tensor:
        """`values` has one for each of the taken tokens in `rows`."""
        return values if self.mask is None else torch.where(self.mask[rows], values, 0)

    def share_of(self, upstream: Upstream) -> Tensor:
        """Each token's share of a reduced loss's upstream gradient. If no token counts it is 0, and not 1 / 0."""
        share = required(upstream.dreduced) / required(upstream.denominator)
        return share if self.mask is None else torch.where(self.mask.any(), share, 0)

    def tile_of(self, values: Tensor, rows: slice, columns: slice) -> Tensor:
        """A tile of a probability target or of stored logits, copied only if the row maths could not read it."""
        if has_readable_tiles(values, self.taken):
            return values[rows, columns]
        index = (
            torch.arange(rows.start, rows.stop, device=values.device) if self.indices is None else self.indices[rows]
        )
        return gathered_rows(values[..., columns], index).contiguous()

    def hidden_rows(self, hidden: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        """Some of the taken tokens of [..., H], contiguous, aligned and in `dtype`. The whole is never copied."""
        if not needs_copy(hidden, dtype, self.taken):
            return sliced(hidden, rows)
        if self.indices is not None:
            chunk = gathered_rows(hidden, sliced(self.indices, rows))
        elif hidden.dim() > 2:
            chunk = gathered_rows(hidden, torch.arange(rows.start, rows.stop, device=hidden.device))
        else:
            chunk = hidden[rows].to(dtype, copy=True, memory_format=torch.contiguous_format)
        if self.mask is not None:  # an ignored token's NaN, times its zero gradient, would reach the weights
            chunk.masked_fill_(~self.mask[rows, None], 0)
        chunk = chunk.to(dtype).contiguous()
        # A contiguous tensor may still have any stride along a dimension of size 1.
        return chunk if chunk.stride() == (chunk.shape[1], 1) else chunk.flatten().view(chunk.shape)
