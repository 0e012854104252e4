"""`cross_entropy`, `token_stats` and `divergence`: the functions of logits."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, TypedDict, Unpack, overload

from torch import Tensor

from ..core.call import TokenStats, required
from ..core.targets import Given
from ..core.torch_internals import legacy_reduction
from .entry import score
from .of_lazy import call_on_lazy, is_lazy

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class CrossEntropyKeywords(TypedDict, total=False):
    """Those of `cross_entropy` that do not change the type of its result."""

    logit_scale: float
    softcap: float | None
    z_loss: float
    normalizer: Tensor | float | None
    token_weight: Tensor | None
    inplace: bool
    process_group: ProcessGroup | None
    vocab_start: int | None


# fmt: off
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ..., label_smoothing: float = ...,
    *, return_stats: Literal[False] = ..., **keywords: Unpack[CrossEntropyKeywords],
) -> Tensor: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ..., label_smoothing: float = ...,
    *, return_stats: Literal[True], **keywords: Unpack[CrossEntropyKeywords],
) -> tuple[Tensor, TokenStats]: ...
@overload
def cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = ..., size_average: bool | None = ...,
    ignore_index: int = ..., reduce: bool | None = ..., reduction: str = ..., label_smoothing: float = ...,
    *, return_stats: bool, **keywords: Unpack[CrossEntropyKeywords],
) -> Tensor | tuple[Tensor, TokenStats]: ...
# fmt: on
def cross_entropy(  # type: ignore[misc]  # mypy takes the overloads' keywords to be open-ended
    input: Tensor,
    target: Tensor,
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
    token_weight: Tensor | None = None,
    inplace: bool = False,
    return_stats: bool = False,
    process_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
) -> Tensor | tuple[Tensor, TokenStats]:
    """`torch.nn.functional.cross_entropy`, with the values and gradients of `input.float()`.

    The positional arguments are PyTorch's: the classes are on dimension 1, and `target` holds class indices
    or probabilities. The softmax sees `softcap * tanh(logit_scale * input / softcap)`.

    Args:
        z_loss: Adds `z_loss * logsumexp**2` to each counted token's loss.
        normalizer: A number or 0-d tensor that replaces the denominator of "mean". Zero gives zero.
        token_weight: Multiplies each token's loss, and leaves the denominator alone.
        inplace: Lets backward write the gradient over `input`.
        return_stats: Returns `(loss, TokenStats)`, detached and from the same pass.
        process_group: The group over which the classes are split.
        vocab_start: This rank's first class. By default the shards are in rank order.
    """
    if size_average is not None or reduce is not None:
        reduction = legacy_reduction(size_average, reduce)
    if is_lazy(input):
        # Lazy logits can fuse it, if they know every option that is not at its default.
        ours = {
            "logit_scale": logit_scale, "softcap": softcap, "z_loss": z_loss, "normalizer": normalizer,
            "token_weight": token_weight, "inplace": inplace, "return_stats": return_stats,
            "process_group": process_group, "vocab_start": vocab_start,
        }  # fmt: skip
        defaults = required(cross_entropy.__kwdefaults__)
        given = {name: each for name, each in ours.items() if isinstance(each, Tensor) or each != defaults[name]}
        pytorchs = input, target, weight, None, ignore_index, None, reduction, label_smoothing
        return call_on_lazy(cross_entropy, *pytorchs, **given)
    options: dict[str, object] = {
        "reduction": reduction, "ignore_index": ignore_index, "label_smoothing": label_smoothing,
        "logit_scale": logit_scale, "softcap": softcap, "z_loss": z_loss, "normalizer": normalizer, "inplace": inplace,
        "return_stats": return_stats, "process_group": process_group, "vocab_start": vocab_start,
    }  # fmt: skip
    scores = score("input", input, None, 1, Given(target, weight, token_weight), options)
    loss = required(scores.loss)
    return (loss, scores.stats) if return_stats else loss


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: Tensor | float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    process_group: ProcessGroup | None = None,
    vocab_start: int | None = None,
) -> TokenStats:
    """Each target's log-probability and each row's log-sum-exp, from `[..., V]` logits, in one pass.

    The softmax sees `softcap * tanh(logit_scale * logits / softcap) / temperature`. `entropy` and `argmax`
    add those fields, which are otherwise None. The three float fields are differentiable.

    Args:
        target: `[...]`, or `[..., K]` for K log-probabilities a token.
        temperature: A number, or a tensor with one for each token.
        support: `[..., S]` classes, padded with -1, over which alone `log_probs` is normalised.
            A single target counts as one of them.
    """
    options: dict[str, object] = {
        "statistics_only": True, "temperature": temperature, "logit_scale": logit_scale, "softcap": softcap,
        "ignore_index": ignore_index, "entropy": entropy, "argmax": argmax, "process_group": process_group,
        "vocab_start": vocab_start,
    }  # fmt: skip
    return score("logits", logits, None, -1, Given(target, support=support), options).stats


def divergence(
    logits: Tensor,
    teacher_logits: Tensor,
    *,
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
) -> Tensor:
    """The divergence between a student's and a teacher's `[..., V]` logits. The teacher gets no gradient.

    Args:
        beta: 0 is KL(teacher || student) and 1 is KL(student || teacher). Between them it is
            `beta KL(teacher || m) + (1 - beta) KL(student || m)`, with `m = beta teacher + (1 - beta) student`.
        temperature: Divides both sides' logits. The result is not multiplied by its square.
        mask: True where a token counts.
        target: Class indices. Tokens whose target is -100 do not count.
        target_weight: Adds this many times the cross-entropy of `target`, at temperature 1.
    """
    if teacher_logits is None:
        raise TypeError("teacher_logits must be a tensor, got None")
    options: dict[str, object] = {
        "beta": beta, "temperature": temperature, "reduction": reduction, "normalizer": normalizer,
        "target_weight": target_weight, "logit_scale": logit_scale, "softcap": softcap,
        "teacher_logit_scale": teacher_logit_scale, "teacher_softcap": teacher_softcap,
    }  # fmt: skip
    return required(score("logits", logits, teacher_logits, -1, Given(target, mask=mask), options).loss)
