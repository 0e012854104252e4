"""The tokens that reach the matmuls: ignored ones are dropped first, and put back in the results."""

import torch
from torch import Tensor

from ..modes import is_capturing


class Tokens:
    """`order` lists the counted tokens, or is None if all are taken. `masked` says that some may be ignored."""

    def __init__(self, labels: Tensor, ignore_index: int, order: Tensor | None, masked: bool) -> None:
        self.all_labels, self.ignore_index, self.order, self.masked = labels, ignore_index, order, masked
        self.labels = self.taken(labels)
        self.count = len(self.labels)

    @classmethod
    def counted(cls, labels: Tensor, ignore_index: int) -> "Tokens":
        if is_capturing(labels):
            return cls(labels, ignore_index, None, masked=True)
        order = (labels != ignore_index).nonzero()[:, 0]  # the one time that the host waits for the device
        return cls(labels, ignore_index, order if len(order) < len(labels) else None, masked=False)

    def saved(self) -> tuple[Tensor, Tensor]:
        """For `restored`, in shapes that do not depend on the labels. The count stays on the host."""
        order = self.all_labels.new_zeros(len(self.all_labels))
        if self.order is not None:
            order[: self.count] = self.order
        return order, torch.tensor([self.count, self.masked], device="cpu")

    @classmethod
    def restored(cls, labels: Tensor, ignore_index: int, order: Tensor, on_host: Tensor) -> "Tokens":
        count, masked = on_host.numpy().tolist()
        return cls(labels, ignore_index, order[:count] if count < len(labels) else None, bool(masked))

    def taken(self, values: Tensor) -> Tensor:
        return values if self.order is None else values[self.order]

    def put_back(self, values: Tensor | None, ignored: int = 0) -> Tensor | None:
        if values is None or self.order is None:
            return values
        return values.new_full(self.all_labels.shape, ignored).index_copy_(0, self.order, values)

    def hidden_chunk(self, hidden: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
        """From [tokens, H] or [outer, inner, H], which is never copied whole."""
        if hidden.dim() == 2:
            chunk = hidden[rows if self.order is None else self.order[rows]]
        else:
            index = (
                torch.arange(rows.start, rows.stop, device=hidden.device) if self.order is None else self.order[rows]
            )
            chunk = hidden[index // hidden.shape[1], index % hidden.shape[1]]
        if self.masked:  # an ignored token's NaN, times its zero gradient, would reach the weights
            chunk = chunk.masked_fill((self.labels[rows] == self.ignore_index)[:, None], 0)
        return chunk.to(dtype).contiguous()
