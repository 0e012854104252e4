"""The losses as modules, with the constructors of their namesakes in `torch.nn`."""

from typing import Any

import torch
from torch import Tensor, nn

from . import checks
from .functional import cross_entropy
from .head_call import inside_call, is_plain_linear
from .kernels.arguments import Normalizer
from .linear.functional import linear_cross_entropy
from .sharding import Group

SHARED_OPTIONS = (
    "weight", "ignore_index", "reduction", "label_smoothing", "logit_scale", "softcap", "z_loss", "return_stats",
    "process_group", "vocab_start",
)  # fmt: skip


def shared_options(module: nn.Module, normalizer: Normalizer) -> dict[str, Any]:
    options = {name: getattr(module, name) for name in SHARED_OPTIONS}
    return {**options, "normalizer": module.normalizer if normalizer is None else normalizer}


class CrossEntropyLoss(nn.CrossEntropyLoss):
    """`cross_entropy` with its options fixed. `normalizer` may also be given with each call."""

    def __init__(
        self,
        weight: Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        *,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        normalizer: Normalizer = None,
        inplace: bool = False,
        return_stats: bool = False,
        process_group: Group = None,
        vocab_start: int | None = None,
    ) -> None:
        super().__init__(weight, size_average, ignore_index, reduce, checks.reduction_of(reduction), label_smoothing)
        checks.objective_of(ignore_index, logit_scale, softcap, label_smoothing, z_loss)
        self.logit_scale, self.softcap, self.z_loss, self.normalizer = logit_scale, softcap, z_loss, normalizer
        self.inplace, self.return_stats = inplace, return_stats
        self.process_group, self.vocab_start = process_group, vocab_start

    def forward(self, input: Tensor, target: Tensor, *, normalizer: Normalizer = None) -> Any:
        return cross_entropy(input, target, inplace=self.inplace, **shared_options(self, normalizer))


class LinearCrossEntropyLoss(nn.Module):
    """An output layer, `self.linear`, and `linear_cross_entropy` on it. `normalizer` may also be given with each call.

    Tie it with `loss.linear.weight = embedding.weight`, and call `loss.linear` where logits are wanted.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        normalizer: Normalizer = None,
        shift: bool = False,
        logits_dtype: torch.dtype | None = None,
        max_workspace_bytes: int | None = None,
        return_stats: bool = False,
        process_group: Group = None,
        vocab_start: int | None = None,
    ) -> None:
        super().__init__()
        checks.objective_of(ignore_index, logit_scale, softcap, label_smoothing, z_loss)
        if weight is not None:
            checks.check_shape("weight", weight, (num_classes,), "one value a class")
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)
        self.reduction, self.ignore_index, self.label_smoothing = (
            checks.reduction_of(reduction),
            ignore_index,
            label_smoothing,
        )
        self.logit_scale, self.softcap, self.z_loss, self.normalizer = logit_scale, softcap, z_loss, normalizer
        self.shift, self.logits_dtype, self.max_workspace_bytes = shift, logits_dtype, max_workspace_bytes
        self.return_stats, self.process_group, self.vocab_start = return_stats, process_group, vocab_start

    def forward(self, input: Tensor, target: Tensor, *, normalizer: Normalizer = None) -> Any:
        if not is_plain_linear(self.linear):
            raise TypeError(
                "linear must be a plain Linear, without adapters or hooks on its output, which never exists"
            )

        def score(hidden: Tensor) -> Any:
            return linear_cross_entropy(
                hidden, self.linear.weight, target, linear_bias=self.linear.bias, shift=self.shift,
                logits_dtype=self.logits_dtype, max_workspace_bytes=self.max_workspace_bytes,
                **shared_options(self, normalizer),
            )  # fmt: skip

        return inside_call(self.linear, input, score)
