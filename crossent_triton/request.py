"""What a call asks for, apart from its tensors, and the buffers for what it gets back."""

from typing import NamedTuple

import torch
from torch import Tensor

from .kernels.arguments import RECORD_WORDS, Extras, Objective, PerToken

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
        return Extras(self.entropy, self.argmax)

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
    return Request(objective, None if reduction < 0 else REDUCTIONS[reduction], bool(stats), bool(entropy), bool(argmax), group)


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def new_results(like: Tensor, tokens: int, request: Request) -> PerToken:
    def buffer(wanted: bool, dtype: torch.dtype = accumulator_dtype(like)) -> Tensor | None:
        return like.new_empty(tokens, dtype=dtype) if wanted else None

    return PerToken(
        loss=buffer(request.reduction is not None),
        weight=buffer(request.reduction == "mean"),
        log_probs=buffer(request.stats),
        logsumexp=buffer(request.stats),
        entropy=buffer(request.entropy),
        argmax=buffer(request.argmax, torch.int64),
    )


def new_records(like: Tensor, *tokens: int) -> Tensor:
    return like.new_empty((*tokens, RECORD_WORDS), dtype=accumulator_dtype(like))


def or_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    """A custom operator cannot return None."""
    return like.new_empty(0) if tensor is None else tensor


def shaped(outputs: tuple[Tensor, ...], shape: torch.Size, request: Request) -> tuple[Tensor, TokenStats | None]:
    """(loss, log_probs, logsumexp, entropy, argmax, ...) as the caller gets them. Next to a loss, detached."""
    loss = outputs[0].view(shape) if request.reduction == "none" else outputs[0]
    if not request.stats:
        return loss, None

    def field(tensor: Tensor) -> Tensor:
        return (tensor if request.reduction is None else tensor.detach()).view(shape)

    entropy, argmax = field(outputs[3]) if request.entropy else None, field(outputs[4]) if request.argmax else None
    return loss, TokenStats(field(outputs[1]), field(outputs[2]), entropy, argmax)
