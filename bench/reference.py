"""The loss and the gradients in float64, a few tokens at a time, and a contender's error against them."""

from collections.abc import Callable, Sequence
from typing import TypedDict

import torch
from torch import Tensor

from .inputs import IGNORED, Tensors

LOGITS_AT_ONCE = 2**26
# The relative error allowed in the loss and in each gradient. bf16 costs up to a third of it, a wrong formula far more.
WORST_ERROR = 0.03


class Errors(TypedDict, total=False):
    """A contender's relative errors against float64."""

    loss_error: float
    gradient_error: float  # the largest among its gradients


def relative_error(actual: Tensor, exact: Tensor, norm: int = 1) -> float:
    """By default in the L1 norm. In L2, the square of one target's entry would hide the rest of its row."""
    return float(
        torch.linalg.vector_norm(actual.detach().double() - exact, norm) / torch.linalg.vector_norm(exact, norm)
    )


def counted_tokens(tensors: Sequence[Tensor]) -> int:
    """How many tokens of a case's inputs are not ignored. Labels, where there are any, are the last input."""
    return len(tensors[0]) if tensors[-1].is_floating_point() else int((tensors[-1] != IGNORED).sum())


def widened(tensor: Tensor) -> Tensor:
    """A float64 copy that is a leaf of its own. Labels are returned as they are."""
    return tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor


class Reference:
    """The loss `mean_loss(*tensors)` in float64, and the gradients of `upstream` times it, to check contenders by.

    The tensors have one row for each token and are taken in chunks, apart from those whose index is in `shared`.
    Of the first tensor's gradient, only evenly spaced rows are kept: in float64, all of them can outgrow the card.
    """

    def __init__(
        self, mean_loss: Callable[..., Tensor], tensors: Tensors, shared: tuple[int, ...] = (), upstream: float = 1.0
    ) -> None:
        whole = {place: widened(tensors[place]) for place in shared}
        width = max([tensors[0][0].numel(), *map(len, whole.values())])
        rows, total = len(tensors[0]), counted_tokens(tensors)
        tokens = max(LOGITS_AT_ONCE // width, 1)  # in one chunk
        self.every = -(-rows // tokens)  # one row in so many is sampled, which makes about one chunk in all
        self.loss, sampled = torch.zeros(()), []
        for start in range(0, rows, tokens):
            chunk = [whole[i] if i in whole else widened(x[start : start + tokens]) for i, x in enumerate(tensors)]
            part = (mean_loss(*chunk) * (counted_tokens(chunk) / total)).nan_to_num()  # the mean of no tokens is NaN
            self.loss = self.loss + part.detach()
            if part.requires_grad:
                (part * upstream).backward()
            if chunk[0].grad is not None:
                sampled.append(chunk[0].grad[-start % self.every :: self.every].clone())
        self.gradients = [torch.cat(sampled)] if sampled else []
        self.gradients += [each.grad for each in whole.values() if each.grad is not None]

    def errors(self, loss: Tensor, *gradients: Tensor, norm: int = 1) -> Errors:
        """The errors of a contender's loss and, if it gives any, of its gradients, in the order of the inputs."""
        errors = Errors(loss_error=relative_error(loss, self.loss))
        if gradients:
            pairs = zip((gradients[0][:: self.every], *gradients[1:]), self.gradients, strict=True)
            # Unlike Python's, this maximum keeps a NaN.
            errors["gradient_error"] = float(torch.tensor([relative_error(*pair, norm) for pair in pairs]).max())
        return errors
