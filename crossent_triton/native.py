"""The losses that are handed to PyTorch's own operators, and the little it takes to keep our contract there.

They serve where there are no kernels, and for what only a composition of differentiable operators can do:
second derivatives, forward mode, `torch.func`, and a gradient for the class weights.
"""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .kernels.arguments import Normalizer, Objective
from .modes import is_plain_eager
from .plain_rows import divisor_of
from .request import accumulator_dtype


def surely_finite(tensor: Tensor) -> bool:
    """On the CPU one quick read can spare the passes that guard against NaN and -inf. Elsewhere it would stall."""
    return tensor.is_cpu and is_plain_eager(tensor) and math.isfinite(tensor.detach().sum())


def without_impossible_classes(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Make `0 * -inf` zero. Half the lowest number survives the subtraction of a log-sum-exp."""
    if surely_finite(logits):
        return logits
    return logits.masked_fill((logits == -math.inf) & (probabilities == 0), torch.finfo(logits.dtype).min / 2)


def cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, objective: Objective, reduction: str, normalizer: Normalizer
) -> Tensor:
    """For logits of two or more dimensions, with the classes on the second."""
    z, soft = logits.to(accumulator_dtype(logits)), target.is_floating_point()
    target = target.to(z.dtype) if soft else target.long()
    weight = None if weight is None else weight.to(z.dtype)
    if not soft and not surely_finite(z):
        z = z.masked_fill((target == objective.ignore_index).unsqueeze(1), 0)
    if objective.squash is not None:
        z = torch.tanh(z * objective.squash)
    if objective.gain != 1:
        z = z * objective.gain
    if soft and objective.smoothing is None:
        z = without_impossible_classes(z, target)

    def loss(reduction: str) -> Tensor:
        return F.cross_entropy(
            z, target, weight, None, objective.ignore_index, None, reduction, objective.smoothing or 0.0
        )

    if not objective.z_loss and normalizer is None:
        return loss(reduction)
    losses = loss("none")
    counted = torch.ones_like(losses, dtype=torch.bool) if soft else target != objective.ignore_index
    if objective.z_loss:
        losses = losses + objective.z_loss * z.logsumexp(1).square()
    losses = torch.where(counted, losses, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if normalizer is not None:
        divisor = divisor_of(normalizer, losses)
        return torch.where(divisor == math.inf, 0, losses.sum() / divisor)
    return losses.sum() / (counted if soft or weight is None else weight[target * counted] * counted).sum()


def binary_cross_entropy(
    logits: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str
) -> Tensor:
    dtype = torch.promote_types(accumulator_dtype(logits), target.dtype)
    logits = without_impossible_classes(logits.to(dtype), target)
    return F.binary_cross_entropy_with_logits(logits, target.to(dtype), weight, None, None, reduction, pos_weight)


def differentiable_gradients(
    loss_of: Callable[[], Tensor], inputs: Sequence[Tensor], needed: Sequence[bool], upstream: Tensor
) -> list[Tensor | None]:
    """What a backward pass returns under `create_graph=True`."""
    wanted = [tensor for tensor, need in zip(inputs, needed, strict=False) if need]
    loss = loss_of()
    gradients = iter(torch.autograd.grad(loss, wanted, upstream.reshape(loss.shape), create_graph=True))
    return [next(gradients) if need else None for need in needed]
