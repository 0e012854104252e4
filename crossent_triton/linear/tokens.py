"""The tokens that reach the matmuls: ignored ones are dropped first, and put back in the results."""

from typing import Any

import torch
from torch import Tensor

from ..core.call import Call
from ..core.layout import token_count


def is_capturing(tensor: Tensor) -> bool:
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


def has_readable_tiles(probabilities: Tensor) -> bool:
    """Whether the row maths can read a tile of a probability target where it lies."""
    return probabilities.dim() == 2 and probabilities.stride(1) == 1


def tile_of(probabilities: Tensor, rows: slice, columns: slice) -> Tensor:
    if has_readable_tiles(probabilities):
        return probabilities[rows, columns]
    index = torch.arange(rows.start, rows.stop, device=probabilities.device)
    return gathered_rows(probabilities[..., columns], index).contiguous()


class Tokens:
    """`order` lists the counted tokens, or is None if all are taken. `masked` says that some may be ignored."""

    def __init__(self, call: Call, order: Tensor | None, masked: bool) -> None:
        self.order, self.all = order, token_count(call.student.hidden)
        self.count = self.all if order is None else len(order)
        per_token = {
            name: self.taken(getattr(call.targets, name))
            for name in ("labels", "token_weights", "temperatures", "selected")
        }
        self.targets = call.targets._replace(**per_token)
        self.counted = self.targets.labels != call.objective.ignore_index if masked else None

    @classmethod
    def of(cls, call: Call) -> "Tokens":
        labels = call.targets.labels
        if labels is None or is_capturing(labels):
            return cls(call, None, masked=labels is not None)
        order = (labels != call.objective.ignore_index).nonzero()[
            :, 0
        ]  # the one time that the host waits for the device
        return cls(call, order if len(order) < len(labels) else None, masked=False)

    def taken(self, values: Tensor | None) -> Any:
        return values if values is None or self.order is None else values[self.order]

    def put_back(self, values: Tensor | None, ignored: int = 0) -> Any:
        if values is None or self.order is None:
            return values
        return values.new_full((self.all, *values.shape[1:]), ignored).index_copy_(0, self.order, values)

    def is_copied(self, hidden: Tensor, dtype: torch.dtype) -> bool:
        # Not `is_contiguous`, which allows a single row any stride.
        in_place = hidden.stride() == (hidden.shape[-1], 1) and hidden.dtype == dtype and hidden.data_ptr() % 16 == 0
        return not in_place or self.order is not None or self.counted is not None

    def chunk(self, hidden: Tensor | None, rows: slice, dtype: torch.dtype) -> Any:
        """Contiguous and aligned rows of [..., H], which is never copied whole."""
        if hidden is None or not self.is_copied(hidden, dtype):
            return None if hidden is None else hidden[rows]
        if self.order is not None:
            chunk = gathered_rows(hidden, self.order[rows])
        elif hidden.dim() > 2:
            chunk = gathered_rows(hidden, torch.arange(rows.start, rows.stop, device=hidden.device))
        else:
            chunk = hidden[rows].to(dtype, copy=True, memory_format=torch.contiguous_format)
        if self.counted is not None:  # an ignored token's NaN, times its zero gradient, would reach the weights
            chunk.masked_fill_(~self.counted[rows, None], 0)
        return chunk.to(dtype).contiguous().flatten().view(chunk.shape)
