"""`cross_entropy` and `token_stats`: the functions of logits."""

from typing import Any

import torch
from torch import Tensor

from . import checks, dtensor, native
from .backend import uses_kernels
from .kernels.arguments import Normalizer
from .modes import is_transformed
from .request import Request, TokenStats
from .routes import score_rows
from .sharding import Group, locate_shard


def cross_entropy(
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
    normalizer: Normalizer = None,
    inplace: bool = False,
    return_stats: bool = False,
    process_group: Group = None,
    vocab_start: int | None = None,
) -> Any:
    """`torch.nn.functional.cross_entropy`, with the values and gradients of `input.float()`.

    The positional arguments are PyTorch's: the classes are on dimension 1, and `target` holds class indices
    or probabilities. The softmax sees `softcap * tanh(logit_scale * input / softcap)`.

    Args:
        z_loss: Adds `z_loss * logsumexp**2` to each counted token's loss.
        normalizer: A number or 0-d tensor that replaces the denominator of "mean". Zero gives zero.
        inplace: Lets backward write the gradient over `input`.
        return_stats: Returns `(loss, TokenStats)`, detached and from the same pass.
        process_group: The group over which the classes are split, in rank order.
        vocab_start: This rank's first class, which saves a small collective.
    """
    objective = checks.objective_of(ignore_index, logit_scale, softcap, label_smoothing, z_loss)
    reduction = checks.reduction_of(reduction, size_average, reduce)
    checks.check_tensor("input", input, checks.FLOAT_DTYPES)
    checks.check_tensor("target", target, checks.LABEL_DTYPES + checks.FLOAT_DTYPES, input.device)
    if input.dim() == 0:
        raise ValueError("input must have a dimension of classes, got a 0-d tensor")
    class_dim, soft = min(input.dim() - 1, 1), target.is_floating_point()
    normalizer = checks.normalizer_of(normalizer, reduction, input.device)
    if soft:
        checks.check_shape("a target of probabilities", target, input.shape, "that of the input")
        if ignore_index >= 0:
            raise ValueError("ignore_index does not apply to a target of probabilities")
    elif input.dim() == 1 and target.shape == (1,):
        target = target[0]
    request = Request(objective, reduction, return_stats, return_stats, return_stats)

    if not dtensor.any_among(input, target, weight):
        shard = process_group, vocab_start
        loss, stats = local_cross_entropy(input, target, request, weight, normalizer, *shard, class_dim, inplace)
    else:

        def local(*arguments: Any) -> tuple[Tensor, TokenStats | None]:
            return local_cross_entropy(*arguments, class_dim, inplace)  # type: ignore[call-arg]

        dtensor.refuse_own_group(process_group, vocab_start)
        loss, stats = dtensor.of_logits(local, input, class_dim, target, request, weight, normalizer)
    return (loss, stats) if return_stats else loss


def local_cross_entropy(
    input: Tensor,
    target: Tensor,
    request: Request,
    weight: Tensor | None,
    normalizer: Normalizer,
    process_group: Group,
    vocab_start: int | None,
    class_dim: int = -1,
    inplace: bool = False,
) -> tuple[Tensor, TokenStats | None]:
    """The work of both functions, on tensors that are wholly on this rank."""
    soft = target.is_floating_point()
    logits = input if class_dim in (-1, input.dim() - 1) else input.movedim(class_dim, -1)
    checks.check_class_weights(weight, logits.shape[-1], input.device, soft)
    if not soft:
        checks.check_labels(target, logits.shape[:-1], input.device)
    elif process_group is not None:
        raise ValueError("a vocabulary-parallel loss takes class indices as its target, not probabilities")
    elif target.dtype == torch.float64:
        input, logits = input.double(), logits.double()
    group, first_class = locate_shard(process_group, vocab_start, logits.shape[-1], input)

    weight_gradient = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    if not request.stats and group is None:
        pytorch_is_faster = not inplace and not uses_kernels(input)
        if pytorch_is_faster or weight_gradient or is_transformed() or input.numel() == 0:
            batched = (input[None], target[None]) if input.dim() == 1 else (input, target)
            loss = native.cross_entropy(*batched, weight, request.objective, str(request.reduction), normalizer)
            return (loss.view(()) if input.dim() == 1 else loss), None
    if weight_gradient:
        raise ValueError("weight cannot have a gradient together with return_stats")
    target = target.movedim(class_dim, -1) if soft else target
    return score_rows(logits, target, request._replace(group=group), first_class, weight, normalizer, inplace)


def token_stats(
    logits: Tensor,
    target: Tensor,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    argmax: bool = False,
    process_group: Group = None,
    vocab_start: int | None = None,
) -> TokenStats:
    """Each target's log-probability and each row's log-sum-exp, from `[..., V]` logits, in one pass.

    The softmax sees `softcap * tanh(logit_scale * logits / softcap) / temperature`. `entropy` and `argmax`
    add those fields, which are otherwise None. The three float fields are differentiable.
    """
    objective = checks.objective_of(ignore_index, logit_scale, softcap, temperature=temperature)
    checks.check_tensor("logits", logits, checks.FLOAT_DTYPES)
    checks.check_tensor("target", target, checks.LABEL_DTYPES)
    if logits.dim() == 0:
        raise ValueError("logits must have a dimension of classes, got a 0-d tensor")
    request = Request(objective, None, True, entropy, argmax)
    if dtensor.any_among(logits, target):
        dtensor.refuse_own_group(process_group, vocab_start)
        _, stats = dtensor.of_logits(local_cross_entropy, logits, logits.dim() - 1, target, request, None, None)
    else:
        _, stats = local_cross_entropy(logits, target, request, None, None, process_group, vocab_start)
    assert stats is not None
    return stats
