"""The loss and the gradients in float64, a few tokens at a time, and a contender's error against them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .inputs import IGNORED, Tensors

LOGITS_AT_ONCE = 2**26
# Of the loss and of each gradient. Working in bf16 costs up to a third of it, and a wrong formula far more.
WORST_ERROR = 0.03


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """Summed, not squared: the square of one target's entry would hide the whole rest of its row."""
    return float((actual.detach().double() - exact).abs_().sum() / exact.abs().sum())


def counted(tensors: Sequence[Tensor]) -> int:
    """Labels, where there are any, come last."""
    return len(tensors[0]) if tensors[-1].is_floating_point() else int((tensors[-1] != IGNORED).sum())


def widened(tensor: Tensor) -> Tensor:
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


class Reference:
    """`mean_loss` takes `tensors`, which have one row a token unless their place is in `shared`.

    Of the first one's gradient it keeps an even sample of rows: in float64, all of them can outgrow the card.
    """

    def __init__(
        self, mean_loss: Callable[..., Tensor], tensors: Tensors, shared: tuple[int, ...] = (), upstream: float = 1.0
    ) -> None:
        whole = {place: widened(tensors[place]) for place in shared}
        width = max([tensors[0][0].numel(), *map(len, whole.values())])
        rows, total, tokens = len(tensors[0]), counted(tensors), max(LOGITS_AT_ONCE // width, 1)
        self.every, self.loss, sampled = -(-rows // tokens), torch.zeros(()), []
        for start in range(0, rows, tokens):
            chunk = [whole[i] if i in whole else widened(x[start : start + tokens]) for i, x in enumerate(tensors)]
            part = (mean_loss(*chunk) * (counted(chunk) / total)).nan_to_num()  # the mean of no tokens is NaN
            self.loss = self.loss + part.detach()
            if part.requires_grad:
                (part * upstream).backward()
            if chunk[0].grad is not None:
                sampled.append(chunk[0].grad[-start % self.every :: self.every].clone())
        self.gradients = [torch.cat(sampled)] if sampled else []
        self.gradients += [each.grad for each in whole.values() if each.grad is not None]

    def errors(self, loss: Tensor, *gradients: Tensor) -> dict[str, float]:
        errors = {"loss_error": relative_error(loss, self.loss)}
        if gradients:
            pairs = zip((gradients[0][:: self.every], *gradients[1:]), self.gradients, strict=True)
            # Unlike Python's, this maximum keeps a NaN.
            errors["gradient_error"] = float(torch.tensor([relative_error(*pair) for pair in pairs]).max())
        return errors
