"""The losses that are handed to PyTorch's own operators, and the little it takes to keep our contract there.

They serve where there are no kernels, and for what only a composition of differentiable operators can do:
second derivatives, forward mode, `torch.func`, and a gradient for the class weights.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.call import Call, Logits, Scores, Targets, accumulator_dtype
from ..core.checks import check_values
from ..core.plain import divisor_of
from ..core.saving import savable
from ..core.torch_internals import is_open, is_plain_eager, is_transformed


def is_readable(*tensors: Tensor | None) -> bool:
    """Elsewhere than on the CPU, a look at the values would stall."""
    return tensors[0].is_cpu and not is_transformed() and is_plain_eager(tensors)  # type: ignore[union-attr]


def surely_finite(tensor: Tensor) -> bool:
    """One quick read can spare the passes that guard against NaN and -inf."""
    return is_readable(tensor) and math.isfinite(tensor.detach().sum())


def without_impossible_classes(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Make `0 * -inf` zero. Half the lowest number survives the subtraction of a log-sum-exp."""
    if surely_finite(logits):
        return logits
    return logits.masked_fill((logits == -math.inf) & (probabilities == 0), torch.finfo(logits.dtype).min / 2)


class Scaled(NamedTuple):
    """What the softmax sees, less an `offset` for each row where there is one."""

    logits: Tensor
    offset: Tensor | None = None

    def restored(self, logsumexp: Tensor) -> Tensor:
        return logsumexp if self.offset is None else logsumexp + self.offset.view(logsumexp.shape)


def scaled_logits(call: Call[Logits], counted: Tensor | None, finite: bool) -> Scaled:
    objective, z, softmax_scale = call.objective, call.student.logits, call.objective.softmax_scale
    z = z.to(accumulator_dtype(z))
    if counted is not None and not finite:
        z = z.masked_fill(~counted.view(*z.shape[:-1], 1), 0)
    if objective.tanh_scale is not None:
        z = torch.tanh(z * objective.tanh_scale)
    if call.targets.temperatures is not None:
        temperatures = call.targets.temperatures if counted is None else call.targets.temperatures.where(counted, 1)
        softmax_scale = softmax_scale / temperatures.view(*z.shape[:-1], 1)
    if z.shape[-1] == 0 or (isinstance(softmax_scale, float) and softmax_scale == 1):
        return Scaled(z)
    # The row_max comes off first. The product of a large logit would be rounded, by whole nats if the softmax_scale is large too.
    row_max = z.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    return Scaled((z - row_max) * softmax_scale, row_max * softmax_scale)


def loss_of(scaled: Scaled, counted: Tensor | None, call: Call[Logits]) -> Tensor:
    z = scaled.logits
    targets, objective, reduction = call.targets, call.objective, str(call.request.reduction)
    weight = None if targets.class_weights is None else targets.class_weights.to(z.dtype)
    if targets.probabilities is None:
        target = targets.labels.view(z.shape[:-1])
    else:
        z = without_impossible_classes(z, targets.probabilities) if objective.smoothing is None else z
        target = targets.probabilities.to(z.dtype).movedim(-1, 1)
    z, smoothing = z if z.dim() == 2 else z.movedim(-1, 1), 0.0 if objective.smoothing is None else objective.smoothing
    normalizer = call.normalizer if reduction == "mean" else None
    plain = objective.z_loss is None and normalizer is None and targets.token_weights is None

    def with_smoothing(share: float) -> Tensor:
        return F.cross_entropy(
            z, target, weight, None, objective.ignore_index, None, reduction if plain else "none", share
        )

    if is_open(smoothing):  # PyTorch would compile again for each value, and the loss is linear in it
        share = z.new_ones(()) * smoothing
        losses = (1 - share) * with_smoothing(0.0) + share * with_smoothing(1.0)
    else:
        losses = with_smoothing(smoothing)
    if plain:
        return losses.flatten() if reduction == "none" else losses
    if objective.z_loss is not None:
        losses = losses + objective.z_loss * scaled.restored(z.logsumexp(1)).square()
    losses = losses.flatten()
    if targets.token_weights is not None:  # an ignored token's NaN, times a zero gradient, would reach the logits
        losses = losses * (targets.token_weights if counted is None else targets.token_weights.where(counted, 0))
    losses = losses if counted is None else torch.where(counted, losses, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if normalizer is not None:
        divisor = divisor_of(normalizer, losses)
        return torch.where(divisor == math.inf, 0, losses.sum() / divisor)
    if targets.labels is None:
        return losses.mean()
    counted = targets.labels != objective.ignore_index
    return losses.sum() / (counted if weight is None else weight[targets.labels * counted] * counted).sum()


def statistics_of(scaled: Scaled, counted: Tensor | None, finite: bool, call: Call[Logits]) -> Any:
    """`finite` is a hope that spares the guards. Where it proves false, the result is None."""
    z = scaled.logits
    targets, request, shape = call.targets, call.request, (*z.shape[:-1], 1)
    log_p = z.log_softmax(-1)

    def kept(values: Tensor, ignored: int = 0) -> Tensor:
        return values.flatten() if counted is None else torch.where(counted, values.flatten(), ignored)

    if targets.labels is None:
        log_probs = (log_p.where(targets.probabilities != 0, 0) * targets.probabilities).sum(-1)
    else:
        labels = (targets.labels if counted is None else targets.labels * counted).view(shape)
        log_probs = log_p.gather(-1, labels)
    if finite and not surely_finite(log_probs):
        return None
    # Any class's logit less its log-probability is the log-sum-exp, for no further pass, if both are moderate.
    near = finite and targets.labels is not None and log_probs.numel() > 0 and float(log_probs.detach().min()) > -30
    lse = z.gather(-1, labels) - log_probs if near else z.logsumexp(-1)
    scores = Scores(None, kept(log_probs), kept(scaled.restored(lse)))
    if request.entropy:
        floored = log_p if finite else log_p.clamp(min=-1e4)  # where its exponential is zero anyway
        entropy = -(log_p.exp() * floored).sum(-1)
        if finite and not surely_finite(entropy):
            return None
        scores = scores._replace(entropy=kept(entropy))
    if request.argmax:
        scores = scores._replace(argmax=kept(call.student.logits.argmax(-1), -1))
    if targets.selected is not None:
        selected_centred = log_p.gather(-1, targets.selected.clamp(min=0).view(*shape[:-1], targets.selected.shape[1]))
        # Zero, but with the gradient of the log-sum-exp, as `selected_centred` has those of the logits.
        centred_lse = scores.logsumexp - scores.logsumexp.detach()
        scores = scores._replace(
            selected_centred=selected_centred.view(targets.selected.shape) + centred_lse[:, None],
            centred_lse=centred_lse,
        )
    return scores


def for_autograd(call: Call[Logits]) -> Call[Logits]:
    """With tensors that PyTorch's operators can save, and labels in which `ignore_index` does not wrap around."""
    targets = Targets(*savable(call.targets))
    if targets.labels is not None:
        targets = targets._replace(labels=targets.labels.long())
    return call._replace(student=Logits(*savable(call.student)), targets=targets)


def score(call: Call[Logits]) -> Scores:
    call = for_autograd(call)
    targets, request, rows = call.targets, call.request, call.student.logits
    if request.process_group is not None or request.divergence is not None:
        name = "a vocabulary-parallel loss" if request.divergence is None else "a divergence"
        raise NotImplementedError(
            f"{name} has no second derivative, and does not support torch.func or forward-mode AD"
        )
    readable, counted = is_readable(rows, *targets), None
    if readable:
        check_values(targets, rows.shape[-1], call.objective.ignore_index)
    if targets.labels is not None and not (readable and call.objective.ignore_index not in targets.labels.numpy()):
        counted = targets.labels != call.objective.ignore_index
    if request.reduction is None:
        hoped = statistics_of(scaled_logits(call, counted, True), counted, True, call) if readable else None
        return hoped or statistics_of(scaled_logits(call, counted, False), counted, False, call)
    scaled = scaled_logits(call, counted, counted is not None and surely_finite(rows))
    constant = scaled._replace(logits=scaled.logits.detach())
    stats = statistics_of(constant, counted, False, call) if request.stats else Scores()
    return stats._replace(loss=loss_of(scaled, counted, call))
