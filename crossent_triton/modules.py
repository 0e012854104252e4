"""The losses as modules, with the constructors of their namesakes in `torch.nn`."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any, Generic, Literal, Self, cast, overload

import torch
from torch import Tensor, nn
from typing_extensions import TypeVar

from .core import checks
from .core.call import TokenStats
from .core.options import check_options
from .linear.functional import check_pytorch_options, linear_cross_entropy
from .logits.functional import cross_entropy
from .parallel.head_call import inside_call, is_plain_linear

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# What a call returns, which `return_stats` decides.
Result = TypeVar("Result", default=Tensor)
WithStats = tuple[Tensor, TokenStats]
# Pickles hold each option as an attribute of its own name.
SHARED_OPTIONS = (
    "ignore_index", "reduction", "label_smoothing", "logit_scale", "softcap", "z_loss", "normalizer", "return_stats",
    "process_group", "vocab_start",
)  # fmt: skip


class LossModule(nn.Module):
    """The base of both modules. It stores the options named in `OPTIONS`, and passes them to each call as keywords."""

    OPTIONS: tuple[str, ...]

    def store_options(self, arguments: dict[str, object]) -> None:
        """Check those of the constructor's `arguments` that `OPTIONS` names, and make each an attribute."""
        options = {name: arguments[name] for name in self.OPTIONS}
        # A tensor is checked with each call. Here a number stands for it, to check that the reduction can take one.
        is_tensor = isinstance(options["normalizer"], Tensor)
        check_options(**{**options, "normalizer": 1} if is_tensor else options)
        for name, value in options.items():
            setattr(self, name, value)

    def keywords(self, normalizer: Tensor | float | None, token_weight: Tensor | None) -> dict[str, Any]:
        """The keywords for one call of the function. A `normalizer` given with the call replaces the module's."""
        keywords = {name: getattr(self, name) for name in ("weight", *self.OPTIONS)}
        keywords["token_weight"] = token_weight
        if normalizer is not None:
            keywords["normalizer"] = normalizer
        return keywords

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        """A deep copy that shares the process group, which cannot be copied."""
        memo[id(self.process_group)] = self.process_group
        memo[id(self)] = twin = object.__new__(type(self))
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


class CrossEntropyLoss(LossModule, nn.CrossEntropyLoss, Generic[Result]):
    """`cross_entropy` with its options fixed. `normalizer` may also be given with each call, as `token_weight` is."""

    OPTIONS = (*SHARED_OPTIONS, "inplace")

    @overload
    def __init__(
        self: CrossEntropyLoss[WithStats], *arguments: object, return_stats: Literal[True], **keywords: object
    ) -> None: ...
    @overload
    def __init__(
        self: CrossEntropyLoss[Tensor], *arguments: object, return_stats: Literal[False] = ..., **keywords: object
    ) -> None: ...
    @overload
    def __init__(
        self: CrossEntropyLoss[Tensor | WithStats], *arguments: object, return_stats: bool, **keywords: object
    ) -> None: ...
    def __init__(  # type: ignore[misc]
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
        normalizer: Tensor | float | None = None,
        inplace: bool = False,
        return_stats: bool = False,
        process_group: ProcessGroup | None = None,
        vocab_start: int | None = None,
    ) -> None:
        nn.CrossEntropyLoss.__init__(self, weight, size_average, ignore_index, reduce, reduction, label_smoothing)
        self.store_options({**locals(), "reduction": self.reduction})

    def forward(  # type: ignore[override]
        self,
        input: Tensor,
        target: Tensor,
        *,
        normalizer: Tensor | float | None = None,
        token_weight: Tensor | None = None,
    ) -> Result:
        return cast(Result, cross_entropy(input, target, **self.keywords(normalizer, token_weight)))

    if TYPE_CHECKING:  # `nn.Module.__call__` is untyped
        __call__ = forward


class LinearCrossEntropyLoss(LossModule, Generic[Result]):
    """An output layer, `self.linear`, and `linear_cross_entropy` on it.

    `normalizer` may also be given with each call, as `token_weight` is. Tie the layer with
    `loss.linear.weight = embedding.weight`, and call `loss.linear` where logits are wanted.
    """

    OPTIONS = (
        *SHARED_OPTIONS,
        "shift",
        "vocab_size",
        "logits_dtype",
        "backward_dtype",
        "gradient_tolerance",
        "max_workspace_bytes",
    )
    vocab_size = backward_dtype = gradient_tolerance = None  # for a module that was pickled without them

    @overload
    def __init__(
        self: LinearCrossEntropyLoss[WithStats],
        in_features: int,
        num_classes: int,
        *,
        return_stats: Literal[True],
        **keywords: object,
    ) -> None: ...
    @overload
    def __init__(
        self: LinearCrossEntropyLoss[Tensor],
        in_features: int,
        num_classes: int,
        *,
        return_stats: Literal[False] = ...,
        **keywords: object,
    ) -> None: ...
    @overload
    def __init__(
        self: LinearCrossEntropyLoss[Tensor | WithStats],
        in_features: int,
        num_classes: int,
        *,
        return_stats: bool,
        **keywords: object,
    ) -> None: ...
    def __init__(  # type: ignore[misc]
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        label_smoothing: float = 0.0,
        options: object = None,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        z_loss: float = 0.0,
        normalizer: Tensor | float | None = None,
        shift: int = 0,
        vocab_size: int | None = None,
        logits_dtype: torch.dtype | None = None,
        backward_dtype: torch.dtype | None = None,
        gradient_tolerance: float | None = None,
        max_workspace_bytes: int | None = None,
        return_stats: bool = False,
        process_group: ProcessGroup | None = None,
        vocab_start: int | None = None,
    ) -> None:
        super().__init__()
        check_pytorch_options(options)
        self.store_options({**locals(), "ignore_index": -100 if ignore_index is None else ignore_index})
        classes = num_classes if vocab_size is None or process_group is not None else vocab_size
        if classes > num_classes:
            raise ValueError(f"vocab_size is {vocab_size}, but num_classes is only {num_classes}")
        if weight is not None:
            checks.check_shape("weight", weight, (classes,), "one value a class")
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.register_buffer("weight", weight)

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        normalizer: Tensor | float | None = None,
        token_weight: Tensor | None = None,
    ) -> Result:
        if not is_plain_linear(self.linear):
            raise TypeError(
                "linear must be a plain Linear, without adapters or hooks on its output, which never exists"
            )

        def score(hidden: Tensor) -> object:
            keywords = self.keywords(normalizer, token_weight)
            return linear_cross_entropy(hidden, self.linear.weight, target, linear_bias=self.linear.bias, **keywords)

        return cast(Result, inside_call(self.linear, input, score))

    if TYPE_CHECKING:  # `nn.Module.__call__` is untyped
        __call__ = forward
