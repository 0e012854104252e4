"""The uses of lazy logits that are fused: computed from the head, by the linear functions.

Each function in `USES` takes a `Recipe` in place of the logits, and then the arguments of PyTorch's operation. It
returns None for a form that it does not serve, which includes every call that PyTorch would refuse.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..core.call import accumulator_dtype, required
from ..core.options import MOST_TOP_CLASSES
from ..linear.functional import Head
from ..parallel.dtensor import whole
from . import batch
from .recipe import UNUSED, Recipe
from .source import autocast_to
from .transform import LogitTransform

# A use waits for others to share a call of the head with, if it has no more tokens than this, and than this share.
WAITING_TOKENS, WAITING_SHARE = 4096, 1 / 2
# The most classes of each token that a gather is fused for.
MOST_GATHERED = 512

Dims = int | Sequence[int] | None


def should_wait(recipe: Recipe) -> bool:
    """A result without a gradient never does: nothing would have it read before the head is next changed."""
    return recipe.findings is not None and recipe.needs_gradient and recipe.is_small(WAITING_TOKENS, WAITING_SHARE)


def is_on(tensor: object, transform: LogitTransform) -> bool:
    return isinstance(tensor, Tensor) and tensor.device == transform.device


def is_over_classes(transform: LogitTransform, dim: Dims) -> bool:
    dims = dim if isinstance(dim, (tuple, list)) else [dim]
    return len(dims) == 1 and transform.is_class_dim(dims[0]) and not transform.has_classes_second


def reduced_shape(transform: LogitTransform, keepdim: bool) -> tuple[int, ...]:
    return (*transform.shape[:-1], 1) if keepdim else transform.shape[:-1]


def cross_entropy(
    recipe: Recipe,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    normalizer: Tensor | float | None = None,
) -> Tensor | None:
    """PyTorch's, or ours, which has the last two options."""
    transform = recipe.transform
    if z_loss and transform.is_normalised:
        return None
    is_usual = size_average is None and reduce is None and reduction in ("none", "mean", "sum")
    if not (is_usual and is_on(target, transform) and (len(transform.shape) == 2 or transform.has_classes_second)):
        return None
    if weight is not None and (weight.requires_grad or weight.device != recipe.source.device):
        return None
    options: dict[str, object] = {"weight": weight, "reduction": reduction, "label_smoothing": label_smoothing}
    options |= {"z_loss": z_loss, "normalizer": normalizer}
    if target.is_floating_point():
        if target.shape != transform.shape or transform.has_classes_second or transform.tokens is not None:
            return None
        loss = required(recipe.score(recipe.for_head_tokens(target, fill=0), **options).loss)
        return recipe.for_own_tokens(loss) if reduction == "none" else recipe.as_result(loss)
    if target.shape != transform.shape[:-1] or target.dtype != torch.int64:
        return None
    is_plain = weight is None and normalizer is None and not (label_smoothing or z_loss)
    if reduction == "none" and is_plain and should_wait(recipe):
        target = target.masked_fill(target == ignore_index, UNUSED)
        return batch.join(recipe, target, transform.shape[:-1], log_probs=-1, logsumexp=0, waits=True)
    return recipe.loss(target, ignore_index=ignore_index, **options)[0] if recipe.allows_another_call() else None


def nll_loss(
    recipe: Recipe,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor | None:
    if not recipe.transform.is_normalised or target.is_floating_point():
        return None
    return cross_entropy(recipe, target, weight, size_average, ignore_index, reduce, reduction)


def gather(recipe: Recipe, dim: int, index: Tensor) -> Tensor | None:
    """A logit is its log-probability plus the log-sum-exp, which the user will most likely go on to subtract."""
    transform = recipe.transform
    if not (is_over_classes(transform, dim) and is_on(index, transform) and index.dtype in (torch.int64, torch.int32)):
        return None
    if index.dim() == 0 or index.shape[:-1] != transform.shape[:-1] or not 0 < index.shape[-1] <= MOST_GATHERED:
        return None
    index, is_raw = index.long(), not transform.is_normalised
    if is_raw and (recipe.findings is None or index.shape[-1] > 1):  # there is no batch to share with a log-sum-exp
        return None
    if index.shape[-1] == 1 and (is_raw or should_wait(recipe) or batch.is_waiting(recipe)):
        return batch.join(recipe, index, index.shape, log_probs=1, logsumexp=int(is_raw), waits=should_wait(recipe))
    if not recipe.allows_another_call():
        return None
    target = recipe.for_head_tokens(index, UNUSED).squeeze(-1)
    scores = recipe.score_and_keep(target, reduction=None, ignore_index=UNUSED)
    return recipe.for_own_tokens(required(scores.log_probs)).view(index.shape)


def take_along_dim(recipe: Recipe, indices: Tensor, dim: int | None = None) -> Tensor | None:
    if dim is None or indices.dtype != torch.int64:
        return None
    return gather(recipe, dim, indices.where(indices >= 0, indices + recipe.transform.shape[-1]))


def statistics(recipe: Recipe) -> tuple[Tensor, Tensor]:
    """The log-sum-exp and the argmax of the head's tokens. Only those that no earlier use has found cost a matmul."""
    recipe, transform = recipe.detached(), recipe.transform
    target = recipe.for_head_tokens(torch.zeros(transform.shape[:-1], dtype=torch.int64), UNUSED)
    if recipe.findings is None:
        scores = recipe.score(target, reduction=None, ignore_index=UNUSED, argmax=True)
        return required(scores.logsumexp), required(scores.argmax)
    batch.evaluate_all(recipe)
    known = recipe.findings.statistics.get(transform.key)
    if known is not None:
        target = target.masked_fill(known[1] >= 0, UNUSED)
    if known is None or (target != UNUSED).any():
        recipe.score_and_keep(target, reduction=None, ignore_index=UNUSED, argmax=True)
    return recipe.findings.statistics[transform.key]


def logsumexp(recipe: Recipe, dim: Dims, keepdim: bool = False) -> Tensor | None:
    transform = recipe.transform
    if not is_over_classes(transform, dim) or transform.is_normalised or recipe.findings is None:
        return None
    if not recipe.needs_gradient:
        return recipe.for_own_tokens(statistics(recipe)[0]).reshape(reduced_shape(transform, keepdim)).clone()
    return batch.join(recipe, None, reduced_shape(transform, keepdim), log_probs=0, logsumexp=1, waits=True)


def argmax(recipe: Recipe, dim: int | None = None, keepdim: bool = False) -> Tensor | None:
    transform = recipe.transform
    if not is_over_classes(transform, 0 if dim is None and len(transform.shape) == 1 else dim):
        return None
    return recipe.for_own_tokens(statistics(recipe)[1]).reshape(reduced_shape(transform, keepdim)).clone()


def topk(recipe: Recipe, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Tensor | None:
    """Only the indices, as a metric wants. `LazyLogits.with_top_values` adds the values."""
    transform = recipe.transform
    is_served = type(k) is int and 0 < k <= min(MOST_TOP_CLASSES, transform.shape[-1]) and largest is True
    if not (is_served and is_over_classes(transform, dim)) or recipe.needs_gradient or recipe.findings is None:
        return None
    mask = recipe.for_head_tokens(torch.ones(transform.shape[:-1], dtype=torch.bool), fill=False)
    scores = recipe.score(None, reduction=None, top_k=k, mask=mask, ignore_index=-1)
    return recipe.for_own_tokens(required(scores.top_classes))


def mean_logits(head: Head, classes: int) -> Tensor:
    """For each of the head's tokens. It needs only the mean of the weight's rows."""
    wide = accumulator_dtype(head.hidden)
    terms = [(head.hidden, head.weight), (head.adapter_hidden, head.adapter_weight)]
    with autocast_to(None, head.hidden):
        total = sum(
            hidden.to(wide) @ weight[:classes].mean(0, dtype=wide)
            for hidden, weight in terms
            if hidden is not None and weight is not None
        )
    return required(whole(total + (0 if head.bias is None else head.bias[:classes].mean(dtype=wide))))  # type: ignore[arg-type]


def mean(recipe: Recipe, dim: Dims = None, keepdim: bool = False) -> Tensor | None:
    transform = recipe.transform
    is_of_all = dim is None and not keepdim
    if not (is_of_all or is_over_classes(transform, dim)) or transform.is_normalised:
        return None
    if transform.softcap is None:
        means = mean_logits(recipe.head, transform.shape[-1]) * transform.scale
    elif not recipe.needs_gradient:
        target = recipe.for_head_tokens(torch.zeros(transform.shape[:-1], dtype=torch.int64), UNUSED)
        means = required(recipe.score(target, reduction=None, ignore_index=UNUSED, mean_logit=True).mean_logit)
    else:
        return None
    means = recipe.for_own_tokens(means)
    return means.mean() if is_of_all else means.reshape(reduced_shape(transform, keepdim))


USES: dict[str, Callable[..., Tensor | None]] = {
    use.__name__: use for use in (cross_entropy, nll_loss, gather, take_along_dim, logsumexp, argmax, topk, mean)
}
PARAMETERS = {name: use.__code__.co_varnames[1 : use.__code__.co_argcount] for name, use in USES.items()}


def fused_use(name: str, recipe: Recipe, args: Sequence[object], kwargs: dict[str, object]) -> Tensor | None:
    """The result of the operation `name`, which is in `USES`, or None if it has to be run on real logits."""
    fits = len(args) <= len(PARAMETERS[name]) and all(key in PARAMETERS[name][len(args) :] for key in kwargs)
    result = USES[name](recipe, *args, **kwargs) if fits and 0 not in recipe.transform.shape else None
    if result is not None:
        recipe.source.note_use(result.requires_grad)
    return result
