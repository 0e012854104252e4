"""The steps of the loss that the plain back end and `logits/composite.py` have in common.

Autograd differentiates the composite twice, so nothing here may overwrite a tensor that it needs.
"""

import math

import torch
from torch import Tensor

from ...kernels.arguments import Number


def capped(logits: Tensor, tanh_scale: Number | None) -> Tensor:
    """The tanh of a softcap, if there is one. The factor outside the tanh is part of `softmax_scale`."""
    if tanh_scale is None:
        return logits
    scaled = logits * tanh_scale
    return scaled.tanh() if scaled.requires_grad else scaled.tanh_()


def is_one(scale: Number) -> bool:
    """Whether multiplying by `scale` can be skipped. The value of a tensor is not looked at."""
    return isinstance(scale, float) and scale == 1


def where_counted(values: Tensor, counted: Tensor | None, when_ignored: int = 0) -> Tensor:
    """`values`, with `when_ignored` at each ignored token. `counted` is None if no token is ignored."""
    return values if counted is None else torch.where(counted, values, when_ignored)


def scale_of_each_token(softmax_scale: Number, temperatures: Tensor, counted: Tensor | None) -> Tensor:
    """`softmax_scale` over each token's temperature. An ignored token's may be zero or NaN, so it counts as 1."""
    return softmax_scale / where_counted(temperatures, counted, when_ignored=1)


def total_weight(labels: Tensor, class_weights: Tensor | None, ignore_index: int) -> Tensor:
    """What PyTorch's "mean" divides by: how many of the int64 `labels` count, or the sum of their class weights."""
    counted = labels != ignore_index
    return (counted if class_weights is None else class_weights[labels * counted] * counted).sum()


def divisor_of(normalizer: Number, like: Tensor) -> Tensor:
    """A normalizer as a 0-d tensor. Zero counts as infinite, which makes the loss and every gradient zero."""
    divisor = like.new_zeros(()) + normalizer
    return torch.where(divisor == 0, math.inf, divisor)


def divided(summed_losses: Tensor, divisor: Tensor) -> Tensor:
    """The reduced loss. An infinite divisor gives zero, even if the sum is infinite or NaN."""
    return torch.where(divisor == math.inf, 0, summed_losses / divisor)
