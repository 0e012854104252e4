"""Following real logits to their cross-entropy, so that it gets the options of a patched model even if not fused."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..core.torch_internals import never_traced, without_subclass_functions

Loss = Callable[..., Tensor]  # stands for `F.cross_entropy`, and takes its arguments


class FollowedLogits(Tensor):
    """An ordinary tensor, but that `F.cross_entropy` of it, or of what is computed from it, goes to `loss`."""

    loss: Loss

    @classmethod
    @never_traced
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> object:  # type: ignore[override]
        losses = [each.loss for each in args if isinstance(each, FollowedLogits) and "loss" in each.__dict__]
        with without_subclass_functions():
            if function is F.cross_entropy and losses:
                return losses[0](*args, **(kwargs or {}))
            result = function(*args, **(kwargs or {}))
            return followed(losses[0], result) if losses and function.__name__ != "__get__" else result


def could_be_logits(value: object) -> bool:
    return type(value) is Tensor and value.is_floating_point() and value.dim() > 1


def followed(loss: Loss | None, result: Any) -> object:
    """The result of an operation on logits, followed if it could still be logits."""
    if loss is None or not could_be_logits(result):
        return result
    logits = result.as_subclass(FollowedLogits)
    logits.loss = loss
    return logits
