"""The public functions of hidden states and a head: a loss, statistics, the top classes, and a divergence."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, overload

import torch
from torch import Tensor

from ..core.call import Scores, TokenStats, TopK, required
from ..parallel import shards
from .entry import score_head
from .head import Head

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

__all__ = [
    "Head",
    "Scores",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_stats",
    "linear_topk",
    "score_head",
]


class LinearKeywords(TypedDict, total=False):
    """Those of `linear_cross_entropy` that do not change the type of its result."""

    linear_bias: Tensor | None
    weight: Tensor | None
    reduction: str
    ignore_index: int | None
    label_smoothing: float
    options: object
    logit_scale: float
    softcap: float | None
    z_loss: float
    normalizer: Tensor | float | None
    token_weight: Tensor | None
    shift: int
    vocab_size: int | None
    logits_dtype: torch.dtype | None
    backward_dtype: torch.dtype | None
    gradient_tolerance: float | None
    max_workspace_bytes: int | None
    process_group: ProcessGroup | None
    vocab_start: int | None
    weight_grad: Tensor | None
    sum_input_grad: bool


# fmt: off
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal[False] = ...,
    **keywords: Unpack[LinearKeywords]
) -> Tensor: ...
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: Literal[True],
    **keywords: Unpack[LinearKeywords]
) -> tuple[Tensor, TokenStats]: ...
@overload
def linear_cross_entropy(
    input: Tensor, linear_weight: Tensor, target: Tensor, *, return_stats: bool, **keywords: Unpack[LinearKeywords]
) -> Tensor | tuple[Tensor, TokenStats]: ...
# fmt: on
def linear_cross_entropy(  # type: ignore[misc]  # mypy takes the overloads' keywords to be open-ended
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    options: object = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: Tensor | float | None = None,
    token_weight: Tensor | None = None,
    shift: int = 0,
    vocab_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    gradient_tolerance: float | None = None,
    max_workspace_bytes: int | None = None,
    return_stats: bool = False,
    process_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    weight_grad: Tensor | None = None,
    sum_input_grad: bool = True,
) -> Tensor | tuple[Tensor, TokenStats]:
    """The `cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, a tile of logits at a time.

    `input` is `[..., H]` and `linear_weight` is `[V, H]`. `target` is `[...]`, or probabilities of `[..., V]`.
    Ignored tokens cost no matmul.

    Args:
        options: PyTorch's choice of chunks and precision, which this function does not need.
        shift: Scores position t against `target[..., t + shift]`, and ignores the last positions. True is 1.
        vocab_size: Only this many of the head's first rows are classes.
        logits_dtype: The operands' dtype rounds the logits, as `F.linear` does. By default they are not rounded.
        backward_dtype: `torch.float8_e4m3fn` approximates the two backward matmuls in fp8.
        gradient_tolerance: Samples those two matmuls instead, without bias, to this expected error over each
            gradient's norm: from 0.003 to 0.1. The loss keeps its bits.
        max_workspace_bytes: Bounds what is allocated beyond the results and one fp32 `[N, H]` buffer.
        weight_grad: An fp32 `[V, H]` tensor into which backward adds the head's gradient, in place of returning it.
        sum_input_grad: With a `process_group`, False leaves `input` this rank's share of its gradient.
    """
    check_pytorch_options(options)
    scores = score_head(
        Head(input, linear_weight, linear_bias),
        target,
        weight=weight,
        reduction=str(reduction),
        ignore_index=-100 if ignore_index is None else ignore_index,
        label_smoothing=label_smoothing,
        logit_scale=logit_scale,
        softcap=softcap,
        z_loss=z_loss,
        normalizer=normalizer,
        token_weight=token_weight,
        shift=shift,
        vocab_size=vocab_size,
        logits_dtype=logits_dtype,
        backward_dtype=backward_dtype,
        gradient_tolerance=gradient_tolerance,
        max_workspace_bytes=max_workspace_bytes,
        return_stats=return_stats,
        process_group=process_group,
        vocab_start=vocab_start,
        weight_grad=weight_grad,
        sum_input_grad=sum_input_grad,
    )
    loss = required(scores.loss)
    return (loss, scores.stats) if return_stats else loss


def check_pytorch_options(options: object) -> None:
    if options is not None and not isinstance(options, getattr(torch.nn, "LinearCrossEntropyOptions", ())):
        raise TypeError(f"options must be None or a torch.nn.LinearCrossEntropyOptions, got {options!r}")


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: Tensor | float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    shift: int = 0,
    vocab_size: int | None = None,
    logits_dtype: torch.dtype | None = None,
    backward_dtype: torch.dtype | None = None,
    gradient_tolerance: float | None = None,
    max_workspace_bytes: int | None = None,
    process_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    weight_grad: Tensor | None = None,
    sum_input_grad: bool = True,
) -> TokenStats:
    """The `token_stats` of `F.linear(input, linear_weight, linear_bias)`. See `linear_cross_entropy`."""
    return score_head(
        Head(input, linear_weight, linear_bias),
        target,
        reduction=None,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        ignore_index=ignore_index,
        entropy=entropy,
        argmax=argmax,
        support=support,
        shift=shift,
        vocab_size=vocab_size,
        logits_dtype=logits_dtype,
        backward_dtype=backward_dtype,
        gradient_tolerance=gradient_tolerance,
        max_workspace_bytes=max_workspace_bytes,
        process_group=process_group,
        vocab_start=vocab_start,
        weight_grad=weight_grad,
        sum_input_grad=sum_input_grad,
    ).stats


def linear_topk(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    mask: Tensor | None = None,
    temperature: Tensor | float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    vocab_size: int | None = None,
    gradient_tolerance: float | None = None,
    max_workspace_bytes: int | None = None,
    process_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    weight_grad: Tensor | None = None,
    sum_input_grad: bool = True,
) -> TopK:
    """The `k` most likely classes of `F.linear(input, linear_weight, linear_bias)`, and their log-probabilities.

    Both are `[..., k]`, in the order of the unrounded logits, with ties to the lower class. The log-probabilities are
    over the whole vocabulary, and differentiable. Tokens where `mask` is false cost no matmul, and hold 0 and -1.
    See `linear_cross_entropy`.
    """
    scores = score_head(
        Head(input, linear_weight, linear_bias),
        None,
        reduction=None,
        top_k=k,
        mask=mask,
        ignore_index=-1,
        temperature=temperature,
        logit_scale=logit_scale,
        softcap=softcap,
        vocab_size=vocab_size,
        gradient_tolerance=gradient_tolerance,
        max_workspace_bytes=max_workspace_bytes,
        process_group=process_group,
        vocab_start=vocab_start,
        weight_grad=weight_grad,
        sum_input_grad=sum_input_grad,
    )
    return TopK(required(scores.log_probs), required(scores.top_classes))


def linear_divergence(
    input: Tensor,
    linear_weight: Tensor,
    teacher_input: Tensor,
    teacher_weight: Tensor | None = None,
    *,
    linear_bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    mask: Tensor | None = None,
    reduction: str = "mean",
    normalizer: Tensor | float | None = None,
    target: Tensor | None = None,
    target_weight: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    vocab_size: int | None = None,
    gradient_tolerance: float | None = None,
    max_workspace_bytes: int | None = None,
    process_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
    weight_grad: Tensor | None = None,
    sum_input_grad: bool = True,
) -> Tensor:
    """The `divergence` of two heads' logits, a tile at a time. Tokens that do not count cost no matmul.

    The heads may differ in hidden size and, given `vocab_size`, in padding. Without a `teacher_weight`,
    `teacher_input` is the teacher's logits, `[..., V]`. See `linear_cross_entropy`.
    """
    if teacher_weight is None:
        check_stored_logits(teacher_input, teacher_bias, process_group, input)
    scores = score_head(
        Head(input, linear_weight, linear_bias),
        target,
        teacher_input if teacher_weight is None else Head(teacher_input, teacher_weight, teacher_bias),
        beta=beta,
        temperature=temperature,
        mask=mask,
        reduction=str(reduction),
        normalizer=normalizer,
        target_weight=target_weight,
        logit_scale=logit_scale,
        softcap=softcap,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        vocab_size=vocab_size,
        gradient_tolerance=gradient_tolerance,
        max_workspace_bytes=max_workspace_bytes,
        process_group=process_group,
        vocab_start=vocab_start,
        weight_grad=weight_grad,
        sum_input_grad=sum_input_grad,
    )
    return required(scores.loss)


def check_stored_logits(logits: object, bias: object, group: object, like: object) -> None:
    if not isinstance(logits, Tensor):
        shards.refuse(TypeError(f"teacher_input must be a tensor, got {type(logits).__name__}"), group, like)
    if bias is not None:
        shards.refuse(ValueError("teacher_bias needs a teacher_weight: stored logits have theirs already"), group, like)
