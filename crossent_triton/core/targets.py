"""The tensors that logits are scored against: from what the caller gave to flat `Targets`, and results back again."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.arguments import Objective
from .call import Scores, Targets
from .checks import FLOAT_DTYPES, LABEL_DTYPES, check_constant, check_shape, check_tensor
from .options import Request, check_has_denominator

TARGET_DTYPES = LABEL_DTYPES + FLOAT_DTYPES
NUMERIC_DTYPES = (*TARGET_DTYPES, torch.bool)


class Given(NamedTuple):
    """The public arguments of these names, where they are tensors. Any dimension of classes is the last."""

    target: Any = None
    weight: Any = None
    token_weight: Any = None
    temperature: Any = None
    support: Any = None
    mask: Any = None
    normalizer: Any = None


PER_TOKEN = ("target", "token_weight", "temperature", "support", "mask")


def with_tensor_options(given: Given, options: dict[str, Any]) -> Given:
    """Moves the options that may be either a number or a tensor to `given`, where they are tensors."""
    if isinstance(options.get("normalizer"), Tensor):
        given = given._replace(normalizer=options.pop("normalizer"))
    temperature = options.get("temperature")
    if (
        isinstance(temperature, Tensor)
        and "beta" not in options
        and not (temperature.dim() == 0 and temperature.is_cpu)
    ):
        given = given._replace(temperature=options.pop("temperature"))
    return given


def check_target(target: Tensor, shape: torch.Size, classes: int, objective: Objective, request: Request) -> None:
    if target.is_floating_point():
        if request.reduction is None or request.divergence is not None:
            raise TypeError(f"target must hold class indices here, got {target.dtype}")
        if target.shape != (*shape, classes):
            raise ValueError("a target of probabilities must have the shape of the logits, one value a class")
        if objective.ignore_index >= 0:
            raise ValueError("ignore_index does not apply to a target of probabilities")
        if request.process_group is not None:
            raise ValueError("a vocabulary-parallel loss takes class indices as its target, not probabilities")
        if request.shift:
            raise ValueError("shift needs class indices as the target: slice the input and the probabilities instead")
    elif request.reduction is None and target.dim() == len(shape) + 1 and target.shape[-1] > 0:
        check_shape("target", target, (*shape, target.shape[-1]), "some class indices for each token")
    elif target.shape != shape:
        check_shape("target", target, shape, "one class index a token")


def check_given(
    given: Given, shape: torch.Size, classes: int, device: torch.device, objective: Objective, request: Request
) -> None:
    """`shape` is that of the tokens."""
    target, weight, token_weight, temperature, support, mask, normalizer = given
    if target is not None or request.divergence is None:
        check_tensor("target", target, TARGET_DTYPES, device)
        check_target(target, shape, classes, objective, request)
    elif objective.target_weight is not None:
        raise ValueError("target_weight needs a target")
    if weight is not None:
        check_tensor("weight", weight, FLOAT_DTYPES, device)
        check_shape("weight", weight, (classes,), "one value a class")
        if weight.requires_grad and torch.is_grad_enabled() and not target.is_floating_point():
            raise ValueError("with class indices as the target, the loss is not differentiable in weight")
    if token_weight is not None:
        check_tensor("token_weight", token_weight, NUMERIC_DTYPES, device)
        check_shape("token_weight", token_weight, shape, "one value a token")
        check_constant("token_weight", token_weight)
    if temperature is not None:
        check_tensor("temperature", temperature, FLOAT_DTYPES, device)
        sizes = zip(temperature.shape, shape, strict=False)
        if temperature.dim() not in (0, len(shape)) or not all(own == 1 or own == size for own, size in sizes):
            check_shape("temperature", temperature, shape, "or 1 in place of any size")
        check_constant("temperature", temperature)
    if support is not None:
        check_tensor("support", support, LABEL_DTYPES[:2], device)
        if support.dim() != len(shape) + 1 or support.shape[:-1] != shape:
            raise ValueError(f"support must have shape {[*shape, 'S']}, padded with -1, got {list(support.shape)}")
    if mask is not None:
        check_tensor("mask", mask, (torch.bool,), device)
        check_shape("mask", mask, shape, "one flag a token")
    if normalizer is not None:
        check_has_denominator(request.reduction)
        if normalizer.dim() != 0 or normalizer.requires_grad or normalizer.is_complex():
            raise ValueError("a tensor normalizer must be real, have no dimensions and not require a gradient")


def shifted(given: Given, shape: torch.Size, count: int, ignore_index: int) -> Given:
    """Position t gets the target of position t + count, with all that describes that target."""
    if len(shape) == 0:
        raise ValueError("shift needs a dimension of positions, got a single token")

    dim, positions = len(shape) - 1, shape[-1]
    count = min(count, positions)

    def moved(tensor: Tensor | None, padding: int) -> Tensor | None:
        if tensor is None:
            return None
        if torch.compiler.is_compiling():  # a size that depends on the count would compile again for some counts
            past_the_end = torch.arange(positions, device=tensor.device) >= positions - count
            past_the_end = past_the_end[:, None] if tensor.dim() > len(shape) else past_the_end
            return tensor.roll(-count, dim).masked_fill(past_the_end, padding)
        rolled = tensor.roll(-count, dim)
        rolled.narrow(dim, positions - count, count).fill_(padding)
        return rolled

    temperature = None if given.temperature is None else given.temperature.expand(shape)
    return given._replace(
        target=moved(given.target.long(), ignore_index), token_weight=moved(given.token_weight, 0),
        temperature=moved(temperature, 1), support=moved(given.support, -1),
    )  # fmt: skip


def flat(tensor: Tensor | None, dtype: torch.dtype | None = None) -> Tensor | None:
    if tensor is None:
        return None
    tensor = tensor if tensor.dim() == 1 else tensor.flatten()
    return (tensor if dtype is None else tensor.detach().to(dtype)).contiguous()


def labels_and_selected(given: Given, shape: torch.Size, ignore_index: int) -> tuple[Tensor, Tensor]:
    """Each token's first target as its label, and as its selected all its targets followed by its support."""
    tokens = math.prod(shape)
    targets = given.target.long().reshape(tokens, 1 if given.target.dim() == len(shape) else given.target.shape[-1])
    counted = targets != ignore_index
    labels = targets.gather(1, counted.to(torch.uint8).argmax(1, keepdim=True))
    # A target of -1 is out of bounds, and must not pass for padding.
    selected = torch.where(counted, torch.where(targets == -1, -2, targets), -1)
    if given.support is not None:
        support = given.support.long().reshape(tokens, given.support.shape[-1]).sort(1).values
        repeated = F.pad(support[:, 1:] == support[:, :-1], (1, 0))[:, : support.shape[1]]
        selected = torch.cat([selected, torch.where(repeated | (labels == ignore_index), -1, support)], 1)
    # `where` and `cat` keep the layout of a transposed target, and the kernels read selected by rows.
    return labels[:, 0].contiguous(), selected.contiguous()


def targets_of(given: Given, shape: torch.Size, like: Tensor, ignore_index: int) -> Targets:
    """Probabilities keep their shape."""
    target, weight, token_weight, temperature, support, mask, normalizer = given
    probabilities = selected = None
    if mask is not None:  # the labels of a divergence without a target only say which tokens count
        target = torch.where(mask, 0 if target is None else target.long(), ignore_index)
    elif target is not None and target.is_floating_point():
        probabilities, target = target, None
    elif support is not None or (target is not None and target.dim() > len(shape)):
        target, selected = labels_and_selected(given, shape, ignore_index)
    if weight is None and token_weight is None and temperature is None and normalizer is None:
        return Targets(probabilities, flat(target), None, None, None, selected)
    dtype = torch.float64 if like.dtype == torch.float64 else torch.float32
    if normalizer is not None:
        normalizer = normalizer.to(like.device, non_blocking=like.is_cuda)
    temperature = None if temperature is None else temperature.expand(shape)
    return Targets(
        probabilities,
        flat(target),
        flat(weight),
        flat(token_weight, dtype),
        flat(temperature, dtype),
        selected,
        normalizer,
    )


def selected_log_probs(scores: Scores, shape: torch.Size, selected: Tensor, given: Given) -> Tensor:
    """Of the targets among the selected, normalised over the rest of them if those are a support."""
    count = selected.shape[1] - (0 if given.support is None else given.support.shape[-1])
    normaliser = scores.centred_lse
    if count < selected.shape[1]:
        classes, logits = selected[:, count:], scores.selected_centred[:, count:]
        inside = classes >= 0
        has_support = inside.any(1)
        if given.target.dim() == len(shape):  # a single target joins its support, so that it has a probability
            is_missing = (classes != selected[:, :1]).all(1, keepdim=True)
            inside, logits = torch.cat([is_missing, inside], 1), scores.selected_centred
        # A row without a support is not used. Zeros keep its gradient finite, whatever its logits are.
        logits = torch.where(has_support[:, None], logits.masked_fill(~inside, -math.inf), 0)
        normaliser = torch.where(has_support, logits.logsumexp(1), normaliser)
    log_probs = torch.where(selected[:, :count] >= 0, scores.selected_centred[:, :count] - normaliser[:, None], 0)
    return log_probs.view(given.target.shape)


def shaped(scores: Scores, shape: torch.Size, selected: Tensor | None, given: Given, request: Request) -> Scores:
    """As the caller gets them."""
    if selected is None and (len(shape) == 1 or (request.reduced and not request.stats)):
        return scores
    log_probs = None if selected is None else selected_log_probs(scores, shape, selected, given)
    scores = scores._replace(selected_centred=None, centred_lse=None)
    scores = Scores(*[each if each is None or each.dim() == 0 else each.view(shape) for each in scores])
    return scores if selected is None else scores._replace(log_probs=log_probs)
