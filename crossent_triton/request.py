"""What a call asks for, apart from its tensors, and the buffers for what it gets back."""

from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.arguments import EXTRAS, RECORD_WORDS, Extras, Objective, PerToken
from .modes import Outputs

REDUCTIONS = ("none", "mean", "sum")


class TokenStats(NamedTuple):
    """Statistics of each token's distribution. Ignored tokens hold 0, and -1 in `argmax`."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


class Request(NamedTuple):
    objective: Objective
    reduction: str | None  # None if no loss is wanted
    stats: bool  # log_probs and logsumexp
    entropy: bool
    argmax: bool
    group: str | None = None  # the name of the process group that the vocabulary is split over

    @property
    def extras(self) -> Extras:
        return EXTRAS[self.entropy, self.argmax]

    @property
    def reduced(self) -> bool:
        return self.reduction in ("mean", "sum")


def packed(request: Request) -> tuple[list[int], list[float], str | None]:
    """The request in types that a custom operator's schema can hold."""
    objective = request.objective
    reduction = -1 if request.reduction is None else REDUCTIONS.index(request.reduction)
    integers = [objective.ignore_index, reduction, int(request.stats), int(request.entropy), int(request.argmax)]
    floats = [objective.gain, objective.squash or 0.0, objective.smoothing or 0.0, objective.z_loss]
    return integers, floats, request.group


def unpacked(integers: list[int], floats: list[float], group: str | None) -> Request:
    ignore_index, reduction, stats, entropy, argmax = integers
    gain, squash, smoothing, z_loss = floats
    objective = Objective(ignore_index, gain, squash or None, smoothing or None, z_loss)
    return Request(
        objective, None if reduction < 0 else REDUCTIONS[reduction], bool(stats), bool(entropy), bool(argmax), group
    )


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def new_results(like: Tensor, tokens: int, request: Request, weights: bool = True) -> PerToken:
    """`weights` is false where the denominator is known beforehand."""
    dtype = accumulator_dtype(like)
    floats = (
        request.reduction is not None,
        weights and request.reduction == "mean",
        request.stats,
        request.stats,
        request.entropy,
    )
    buffers = [like.new_empty(tokens, dtype=dtype) if wanted else None for wanted in floats]
    return PerToken._make([*buffers, like.new_empty(tokens, dtype=torch.int64) if request.argmax else None])


def new_records(like: Tensor, *tokens: int) -> Tensor:
    return like.new_empty((*tokens, RECORD_WORDS), dtype=accumulator_dtype(like))


def shaped(outputs: Outputs, shape: torch.Size, request: Request) -> tuple[Tensor, TokenStats | None]:
    """(loss, log_probs, logsumexp, entropy, argmax, ...) as the caller gets them. Next to a loss, detached."""

    def per_token(values: Tensor) -> Tensor:
        return values if len(shape) == 1 else values.view(shape)

    def field(index: int) -> Tensor:
        return per_token(outputs[index] if request.reduction is None else outputs[index].detach())

    loss = per_token(outputs[0]) if request.reduction == "none" else outputs[0]
    if not request.stats:
        return loss, None
    return loss, TokenStats(
        field(1), field(2), field(3) if request.entropy else None, field(4) if request.argmax else None
    )
