"""The tensors that logits are scored against, on their way from the caller to the loss, and the results on theirs back.

An entry point collects them as `Given`, checks them with `check_given_tensors`, flattens them with `targets_of`, and
gives the results the caller's shapes with `shaped`. Throughout, `token_shape` is the shape of the logits without their
classes.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..kernels.arguments import Objective
from .call import Scores, Targets, accumulator_dtype, required
from .checks import FLOAT_DTYPES, LABEL_DTYPES, check_constant, check_shape, check_tensor
from .options import Request, check_has_denominator

TARGET_DTYPES = LABEL_DTYPES + FLOAT_DTYPES
NUMERIC_DTYPES = (*TARGET_DTYPES, torch.bool)
SUPPORT_DTYPES = (torch.int64, torch.int32)  # signed, because its padding is -1
# Stands for a class that is absent. A log-sum-exp of nothing but -inf would have a NaN gradient.
NO_LOGIT = -1e38


class Given(NamedTuple):
    """The public arguments of these names, where they are tensors. Any dimension of classes is the last.

    Until `check_given_tensors` has passed, a field holds whatever the caller gave.
    """

    target: Tensor | None = None  # a class index for each token, several of them, or a probability for each class
    weight: Tensor | None = None  # of each class
    token_weight: Tensor | None = None
    temperature: Tensor | None = None  # broadcasts to the tokens
    support: Tensor | None = None  # [..., S]: the classes that each token's softmax is restricted to, padded with -1
    mask: Tensor | None = None  # which tokens count, in a call that may have no target
    normalizer: Tensor | None = None


# The fields of `Given` that have the tokens' dimensions.
PER_TOKEN = ("target", "token_weight", "temperature", "support", "mask")


def with_tensor_options(given: Given, options: dict[str, object]) -> Given:
    """`given` with the normalizer and the temperature, if they are tensors. Those are removed from `options`.

    A temperature stays an option, to be checked as a number, if it is 0-d and on the CPU, or belongs to a divergence.
    """
    normalizer, temperature = options.get("normalizer"), options.get("temperature")
    if isinstance(normalizer, Tensor):
        del options["normalizer"]
        given = given._replace(normalizer=normalizer)
    if isinstance(temperature, Tensor):
        is_number = "beta" in options or (temperature.dim() == 0 and temperature.is_cpu)
        if not is_number:
            del options["temperature"]
            given = given._replace(temperature=temperature)
    return given


def check_target(target: Tensor, token_shape: torch.Size, classes: int, objective: Objective, request: Request) -> None:
    """Refuse a target of the wrong shape, or of a kind that this call does not take.

    Only a cross-entropy takes probabilities, and only a call for statistics takes several class indices a token.
    """
    if target.is_floating_point():
        if request.reduction is None or request.divergence is not None:
            raise TypeError(f"target must hold class indices here, got {target.dtype}")
        if target.shape != (*token_shape, classes):
            raise ValueError("a target of probabilities must have the shape of the logits, one value a class")
        if objective.ignore_index >= 0:
            raise ValueError("ignore_index does not apply to a target of probabilities")
        if request.process_group is not None:
            raise ValueError("a vocabulary-parallel loss takes class indices as its target, not probabilities")
        if request.shift:
            raise ValueError("shift needs class indices as the target: slice the input and the probabilities instead")
    elif request.reduction is None and target.dim() == len(token_shape) + 1 and target.shape[-1] > 0:
        check_shape("target", target, (*token_shape, target.shape[-1]), "some class indices for each token")
    elif target.shape != token_shape:
        check_shape("target", target, token_shape, "one class index a token")


def check_given_tensors(
    given: Given, token_shape: torch.Size, classes: int, device: torch.device, objective: Objective, request: Request
) -> None:
    """Refuse a tensor of the wrong type, shape or device, or one that expects a gradient and would get none.

    Their values are checked later, by `check_values`.
    """
    if given.target is not None or (request.divergence is None and request.top_k is None):  # those need no target
        check_tensor("target", given.target, TARGET_DTYPES, device)
        check_target(required(given.target), token_shape, classes, objective, request)
    elif objective.target_weight is not None:
        raise ValueError("target_weight needs a target")
    if given.weight is not None:
        check_tensor("weight", given.weight, FLOAT_DTYPES, device)
        check_shape("weight", given.weight, (classes,), "one value a class")
        if given.weight.requires_grad and torch.is_grad_enabled() and not required(given.target).is_floating_point():
            raise ValueError("with class indices as the target, the loss is not differentiable in weight")
    if given.token_weight is not None:
        check_tensor("token_weight", given.token_weight, NUMERIC_DTYPES, device)
        check_shape("token_weight", given.token_weight, token_shape, "one value a token")
        check_constant("token_weight", given.token_weight)
    if given.temperature is not None:
        check_temperature(given.temperature, token_shape, device)
    if given.support is not None:
        check_support(given.support, token_shape, device)
    if given.mask is not None:
        check_tensor("mask", given.mask, (torch.bool,), device)
        check_shape("mask", given.mask, token_shape, "one flag a token")
    if given.normalizer is not None:
        check_has_denominator(request.reduction)
        if given.normalizer.dim() != 0 or given.normalizer.requires_grad or given.normalizer.is_complex():
            raise ValueError("a tensor normalizer must be real, have no dimensions and not require a gradient")


def check_temperature(temperature: Tensor, token_shape: torch.Size, device: torch.device) -> None:
    """It must be 0-d or have every dimension of the tokens, so that it cannot broadcast along the wrong one."""
    check_tensor("temperature", temperature, FLOAT_DTYPES, device)
    sizes = zip(temperature.shape, token_shape, strict=False)
    if temperature.dim() not in (0, len(token_shape)) or not all(own == 1 or own == size for own, size in sizes):
        check_shape("temperature", temperature, token_shape, "or 1 in place of any size")
    check_constant("temperature", temperature)


def check_support(support: Tensor, token_shape: torch.Size, device: torch.device) -> None:
    check_tensor("support", support, SUPPORT_DTYPES, device)
    if support.dim() != len(token_shape) + 1 or support.shape[:-1] != token_shape:
        raise ValueError(f"support must have shape {[*token_shape, 'S']}, padded with -1, got {list(support.shape)}")


def shifted(given: Given, token_shape: torch.Size, count: int, ignore_index: int) -> Given:
    """For next-token prediction: position t gets the target of position t + `count`, and the last ones are ignored.

    Positions are the last dimension of the tokens. A target's weight, temperature and support move with it.
    """
    if len(token_shape) == 0:
        raise ValueError("shift needs a dimension of positions, got a single token")

    dim, positions = len(token_shape) - 1, token_shape[-1]
    count = min(count, positions)

    def moved(tensor: Tensor | None, padding: int) -> Tensor | None:
        if tensor is None:
            return None
        if torch.compiler.is_compiling():  # a size that depends on the count would compile again for some counts
            past_the_end = torch.arange(positions, device=tensor.device) >= positions - count
            past_the_end = past_the_end[:, None] if tensor.dim() > len(token_shape) else past_the_end
            return tensor.roll(-count, dim).masked_fill(past_the_end, padding)
        rolled = tensor.roll(-count, dim)
        rolled.narrow(dim, positions - count, count).fill_(padding)
        return rolled

    temperature = None if given.temperature is None else given.temperature.expand(token_shape)
    return given._replace(
        target=moved(required(given.target).long(), padding=ignore_index),
        token_weight=moved(given.token_weight, padding=0),
        temperature=moved(temperature, padding=1),
        support=moved(given.support, padding=-1),
    )


def flat(tensor: Tensor | None) -> Tensor | None:
    """A tensor as one contiguous dimension."""
    if tensor is None:
        return None
    return (tensor if tensor.dim() == 1 else tensor.flatten()).contiguous()


def flat_constant(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """As `flat`, but detached and in `dtype`."""
    return None if tensor is None else flat(tensor.detach().to(dtype))


def labels_and_selected(given: Given, token_shape: torch.Size, ignore_index: int) -> tuple[Tensor, Tensor]:
    """`Targets.labels` and `Targets.selected`, for a call with several targets a token or with a support.

    A token's label is the first of its targets that is not ignored. Its selected classes are all of its targets and
    then its support, with -1 in place of an ignored target, a repeat in the support, or an ignored token's support.
    """
    target, tokens = required(given.target), math.prod(token_shape)
    targets = target.long().reshape(tokens, 1 if target.dim() == len(token_shape) else target.shape[-1])
    counted = targets != ignore_index
    first_counted = counted.to(torch.uint8).argmax(1, keepdim=True)
    labels = targets.gather(1, first_counted)
    # A target of -1 is out of bounds and must not pass for padding. As -2, `check_values` refuses it.
    selected = torch.where(counted, torch.where(targets == -1, -2, targets), -1)
    if given.support is not None:
        support = given.support.long().reshape(tokens, given.support.shape[-1]).sort(1).values
        repeated = F.pad(support[:, 1:] == support[:, :-1], (1, 0))[:, : support.shape[1]]
        selected = torch.cat([selected, torch.where(repeated | (labels == ignore_index), -1, support)], 1)
    # `where` and `cat` keep the layout of a transposed target, but the kernels read the selected classes by rows.
    return labels[:, 0].contiguous(), selected.contiguous()


def targets_of(given: Given, token_shape: torch.Size, like: Tensor, ignore_index: int) -> Targets:
    """The checked tensors as the loss takes them: flat and contiguous, except that probabilities keep their shape.

    `like` is the logits or the hidden states. It decides the device, and the dtype of what multiplies them.
    """
    labels, probabilities, selected = given.target, None, None
    if given.mask is not None:  # without a target, the labels only say which tokens count
        labels = torch.where(given.mask, 0 if labels is None else labels.long(), ignore_index)
    elif labels is not None and labels.is_floating_point():
        labels, probabilities = None, given.target
    elif given.support is not None or (labels is not None and labels.dim() > len(token_shape)):
        labels, selected = labels_and_selected(given, token_shape, ignore_index)
    temperature, normalizer = given.temperature, given.normalizer
    if given.weight is None and given.token_weight is None and temperature is None and normalizer is None:
        return Targets(probabilities, flat(labels), selected=selected)  # the usual call, for less host time

    dtype = accumulator_dtype(like)
    return Targets(
        probabilities=probabilities,
        labels=flat(labels),
        class_weights=flat(given.weight),
        token_weights=flat_constant(given.token_weight, dtype),
        temperatures=None if temperature is None else flat_constant(temperature.expand(token_shape), dtype),
        selected=selected,
        normalizer=None if normalizer is None else normalizer.to(like.device, non_blocking=like.is_cuda),
    )


def with_room_for_top_classes(targets: Targets, tokens: int, k: int, like: Tensor) -> Targets:
    """With zeros in place of the `k` selected classes, and of any labels: the call will find those itself."""
    zero = like.new_zeros((), dtype=torch.int64)
    labels = zero.new_zeros(tokens) if targets.labels is None else targets.labels
    return targets._replace(labels=labels, selected=zero.expand(tokens, k))


def selected_log_probs(scores: Scores, token_shape: torch.Size, selected: Tensor, given: Given) -> Tensor:
    """The log-probability of every target, in the target's shape. Under a support, it is normalised over that alone.

    `selected` is from `labels_and_selected`: each token's targets, and then its support.
    """
    target, logits, lse = required(given.target), required(scores.selected_centred), required(scores.centred_lse)
    support_size = 0 if given.support is None else given.support.shape[-1]
    target_count = selected.shape[1] - support_size
    log_probs = logits[:, :target_count] - lse[:, None]
    if support_size > 0:
        support, support_logits = selected[:, target_count:], logits[:, target_count:]
        has_support = (support >= 0).any(1, keepdim=True)  # a token with an empty one keeps the whole softmax
        if target.dim() == len(token_shape):
            # A single target joins its support. It stays out of the sum, where a confident loss would be rounded away.
            is_other = (support >= 0) & (support != selected[:, :1])
            others = F.pad(support_logits.masked_fill(~is_other, NO_LOGIT), (0, 1), value=NO_LOGIT)
            within = -F.softplus(others.logsumexp(1, keepdim=True) - logits[:, :1], threshold=40)
        else:
            members = torch.where(
                has_support, support_logits.masked_fill(support < 0, -math.inf), 0
            )  # or a NaN gradient
            within = logits[:, :target_count] - members.logsumexp(1, keepdim=True)
        log_probs = torch.where(has_support, within, log_probs)
    log_probs = torch.where(selected[:, :target_count] >= 0, log_probs, 0)
    return log_probs.view(target.shape)


def shaped(scores: Scores, token_shape: torch.Size, selected: Tensor | None, given: Given, request: Request) -> Scores:
    """Flat results as the caller gets them: in the shape of the tokens, and with a log-probability for every target."""
    if selected is None and (len(token_shape) == 1 or (request.reduced and not request.stats)):
        return scores  # they have their shapes already
    if scores.top_classes is not None:
        shape = *token_shape, scores.top_classes.shape[1]
        top_log_probs = required(scores.selected_centred) - required(scores.centred_lse)[:, None]
        return Scores(log_probs=top_log_probs.view(shape), top_classes=scores.top_classes.view(shape))
    log_probs = None if selected is None else selected_log_probs(scores, token_shape, selected, given)
    scores = scores._replace(selected_centred=None, centred_lse=None)
    scores = Scores(*[each if each is None or each.dim() == 0 else each.view(token_shape) for each in scores])
    return scores if selected is None else scores._replace(log_probs=log_probs)
