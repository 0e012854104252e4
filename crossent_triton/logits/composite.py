"""The loss of logits, built from PyTorch's differentiable operators.

It is the default where there are no kernels, because `F.cross_entropy` is faster there than `core/plain`. It also does
what only such a composition can: second derivatives, forward mode, `torch.func`, and a gradient for the class weights.

It shares the steps in `core/plain/formulas.py` with the plain back end, and cannot share the rest. That back end finds
its sums in place, writes them to buffers and has a hand-written gradient, none of which autograd can follow.

Some passes over the logits only guard against NaN and -inf. On a CPU, where looking at values costs no wait, they are
skipped if a quick look shows that they are not needed.
"""

import math
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.call import Call, Logits, Scores, Targets, accumulator_dtype, required
from ..core.checks import check_values
from ..core.plain.formulas import capped, divided, divisor_of, is_one, scale_of_each_token, total_weight, where_counted
from ..core.saving import savable
from ..core.torch_internals import is_plain_eager, is_symbolic, is_transformed

# Above this log-probability, a label's logit is near enough to its row's maximum to give the log-sum-exp.
MODERATE_LOG_PROB = -30
# Stands for a log-probability of -inf in the entropy. Its exponential is zero too.
LOWEST_LOG_PROB = -10_000


def score(call: Call[Logits]) -> Scores:
    """The results of a call, in a graph that autograd can differentiate any number of times."""
    call = for_autograd(call)
    logits, targets, request = call.student.logits, call.targets, call.request
    if request.process_group is not None or request.divergence is not None:
        name = "a vocabulary-parallel loss" if request.divergence is None else "a divergence"
        raise NotImplementedError(
            f"{name} has no second derivative, and does not support torch.func or forward-mode AD"
        )
    readable = is_readable(logits, *targets)
    if readable:
        check_values(targets, logits.shape[-1], call.objective.ignore_index)
    counted = counted_tokens(targets.labels, call.objective.ignore_index, readable)

    if request.reduction is None:
        scores = statistics_if_finite(call, counted) if readable else None
        return scores or statistics_of(scaled_logits(call, counted, clears_ignored_rows=True), call, counted)
    scaled = scaled_logits(call, counted, clears_ignored_rows=counted is not None and not surely_finite(logits))
    statistics = Scores()
    if request.stats:  # beside a loss, they have no gradient
        statistics = statistics_of(scaled._replace(logits=scaled.logits.detach()), call, counted)
    return statistics._replace(loss=loss_of(scaled, call, counted))


def for_autograd(call: Call[Logits]) -> Call[Logits]:
    """The call with tensors that autograd can save, and with int64 labels: in uint8, -100 would be class 156."""
    targets = Targets(*savable(call.targets))
    if targets.labels is not None:
        targets = targets._replace(labels=targets.labels.long())
    return call._replace(student=Logits(*savable(call.student)), targets=targets)


def is_readable(tensor: Tensor, *beside_it: Tensor | None) -> bool:
    """Whether the host can branch on these tensors' values: not while tracing, nor on a GPU, where it would wait."""
    return tensor.is_cpu and not is_transformed() and is_plain_eager((tensor, *beside_it))


def surely_finite(tensor: Tensor) -> bool:
    """Whether one quick read shows that a tensor has no NaN or infinity. False may only mean that it cannot tell."""
    return is_readable(tensor) and math.isfinite(tensor.detach().sum())


def counted_tokens(labels: Tensor | None, ignore_index: int, readable: bool) -> Tensor | None:
    """Which tokens are not ignored, as [tokens]. None if it is known that all count, which spares every mask."""
    if labels is None or (readable and ignore_index not in labels.numpy()):
        return None
    return labels != ignore_index


class Scaled(NamedTuple):
    """What the softmax sees. An `offset` may have been taken off each row, which changes no probability."""

    logits: Tensor
    offset: Tensor | None = None

    def with_offset(self, logsumexp: Tensor) -> Tensor:
        """The rows' true log-sum-exp, given that of `logits`."""
        return logsumexp if self.offset is None else logsumexp + self.offset.view(logsumexp.shape)


def scaled_logits(call: Call[Logits], counted: Tensor | None, *, clears_ignored_rows: bool) -> Scaled:
    """The logits in the accumulator's dtype, after the softcap, the scale and the temperature.

    `clears_ignored_rows` puts zeros in those, so that a NaN or an infinity there cannot reach the gradient.
    """
    logits, softmax_scale, temperatures = call.student.logits, call.objective.softmax_scale, call.targets.temperatures
    logits = logits.to(accumulator_dtype(logits))
    if clears_ignored_rows and counted is not None:
        logits = logits.masked_fill(~counted.view(*logits.shape[:-1], 1), 0)
    logits = capped(logits, call.objective.tanh_scale)
    if temperatures is not None:
        softmax_scale = scale_of_each_token(softmax_scale, temperatures, counted).view(*logits.shape[:-1], 1)
    if logits.shape[-1] == 0 or is_one(softmax_scale):
        return Scaled(logits)
    # The maximum comes off first. A large logit times the scale would be rounded, by whole nats if both are large.
    row_max = logits.detach().amax(-1, keepdim=True).nan_to_num(0, 0, 0)
    return Scaled((logits - row_max) * softmax_scale, offset=row_max * softmax_scale)


def without_impossible_classes(logits: Tensor, probabilities: Tensor) -> Tensor:
    """Logits for which PyTorch's `probability * log-probability` is zero, and not NaN, where it is `0 * -inf`.

    Each such -inf becomes half the lowest number, which stays finite when a log-sum-exp is subtracted.
    """
    if surely_finite(logits):
        return logits
    return logits.masked_fill((logits == -math.inf) & (probabilities == 0), torch.finfo(logits.dtype).min / 2)


def loss_of(scaled: Scaled, call: Call[Logits], counted: Tensor | None) -> Tensor:
    """PyTorch's cross-entropy, with the options that it lacks: a z-loss, token weights and a normalizer."""
    targets, objective, reduction = call.targets, call.objective, required(call.request.reduction)
    logits, target, class_weights = operands_for_pytorch(scaled.logits, call)
    has_normalizer = reduction == "mean" and call.normalizer is not None
    if objective.z_loss is None and targets.token_weights is None and not has_normalizer:
        loss = pytorch_cross_entropy(logits, target, class_weights, call, reduction)
        return loss.flatten() if reduction == "none" else loss

    losses = pytorch_cross_entropy(logits, target, class_weights, call, "none")
    if objective.z_loss is not None:
        losses = losses + objective.z_loss * scaled.with_offset(logits.logsumexp(1)).square()
    losses = losses.flatten()
    if targets.token_weights is not None:
        # An ignored token's weight may be NaN, and even times a zero gradient that would reach the logits.
        losses = losses * where_counted(targets.token_weights, counted)
    return reduced(where_counted(losses, counted), class_weights, call)


def operands_for_pytorch(logits: Tensor, call: Call[Logits]) -> tuple[Tensor, Tensor, Tensor | None]:
    """The input, target and weight of `F.cross_entropy`, which takes one dtype, and the classes in dimension 1."""
    targets = call.targets
    class_weights = None if targets.class_weights is None else targets.class_weights.to(logits.dtype)
    if targets.probabilities is None:
        target = required(targets.labels).view(logits.shape[:-1])
    else:
        if call.objective.smoothing is None:  # smoothing gives every class some probability
            logits = without_impossible_classes(logits, targets.probabilities)
        target = targets.probabilities.to(logits.dtype).movedim(-1, 1)
    return logits if logits.dim() == 2 else logits.movedim(-1, 1), target, class_weights


def pytorch_cross_entropy(
    logits: Tensor, target: Tensor, class_weights: Tensor | None, call: Call[Logits], reduction: str
) -> Tensor:
    """`F.cross_entropy` with the call's `ignore_index` and label smoothing."""
    objective = call.objective

    def smoothed_by(share: float) -> Tensor:
        return F.cross_entropy(
            logits,
            target,
            class_weights,
            ignore_index=objective.ignore_index,
            reduction=reduction,
            label_smoothing=share,
        )

    if objective.smoothing is None:
        return smoothed_by(0.0)
    smoothing = cast(float, objective.smoothing)
    if not is_symbolic(smoothing):
        return smoothed_by(smoothing)
    # PyTorch would compile again for each value. The loss is linear in it, so its two ends give every other.
    share = logits.new_ones(()) * smoothing
    return (1 - share) * smoothed_by(0.0) + share * smoothed_by(1.0)


def reduced(losses: Tensor, class_weights: Tensor | None, call: Call[Logits]) -> Tensor:
    """The call's reduction of its [tokens] losses. Without a normalizer, "mean" divides by what PyTorch's does."""
    reduction, labels = call.request.reduction, call.targets.labels
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if call.normalizer is not None:
        return divided(losses.sum(), divisor_of(call.normalizer, losses))
    if labels is None:
        return losses.mean()
    return losses.sum() / total_weight(labels, class_weights, call.objective.ignore_index)


def statistics_of(scaled: Scaled, call: Call[Logits], counted: Tensor | None) -> Scores:
    """The statistics of each token, for logits that may include -inf."""
    log_p, probabilities = scaled.logits.log_softmax(-1), call.targets.probabilities
    if probabilities is None:
        log_probs = log_p.gather(-1, label_columns(call, counted))
    else:
        log_probs = (log_p.where(probabilities != 0, 0) * probabilities).sum(-1)
    lse = scaled.with_offset(scaled.logits.logsumexp(-1))
    entropy = None
    if call.request.entropy:
        finite_log_p = log_p.clamp(min=LOWEST_LOG_PROB)
        entropy = -(log_p.exp() * finite_log_p).sum(-1)
    return as_scores(call, counted, log_p, log_probs=log_probs, lse=lse, entropy=entropy)


def statistics_if_finite(call: Call[Logits], counted: Tensor | None) -> Scores | None:
    """`statistics_of` for labels and readable logits, in fewer passes because it has no guards.

    Returns None if a result shows that a guard was needed. The logits themselves are not checked, which would take a
    pass: a NaN in a row, ignored or not, makes the row's results NaN.
    """
    scaled = scaled_logits(call, counted, clears_ignored_rows=False)
    log_p, labels = scaled.logits.log_softmax(-1), label_columns(call, counted)
    log_probs = log_p.gather(-1, labels)
    if not surely_finite(log_probs):
        return None
    if log_probs.numel() > 0 and float(log_probs.detach().min()) > MODERATE_LOG_PROB:
        lse = scaled.logits.gather(-1, labels) - log_probs  # true of any class, and it takes no pass
    else:
        lse = scaled.logits.logsumexp(-1)
    lse = scaled.with_offset(lse)
    entropy = -(log_p.exp() * log_p).sum(-1) if call.request.entropy else None
    if entropy is not None and not surely_finite(entropy):
        return None
    return as_scores(call, counted, log_p, log_probs=log_probs, lse=lse, entropy=entropy)


def label_columns(call: Call[Logits], counted: Tensor | None) -> Tensor:
    """The labels as an index for `gather` along the classes. An ignored token reads class 0."""
    labels = required(call.targets.labels)
    return (labels if counted is None else labels * counted).view(*call.student.logits.shape[:-1], 1)


def as_scores(
    call: Call[Logits], counted: Tensor | None, log_p: Tensor, *, log_probs: Tensor, lse: Tensor, entropy: Tensor | None
) -> Scores:
    """Flatten these statistics, zero them at ignored tokens, and add the argmax and the selected classes if wanted.

    `log_p` has the log-probability of every class, and `log_probs` that of each token's target.
    """
    log_probs, lse = where_counted(log_probs.flatten(), counted), where_counted(lse.flatten(), counted)
    if entropy is not None:
        entropy = where_counted(entropy.flatten(), counted)
    argmax = None
    if call.request.argmax:
        argmax = where_counted(call.student.logits.argmax(-1).flatten(), counted, when_ignored=-1)
    scores = Scores(log_probs=log_probs, logsumexp=lse, entropy=entropy, argmax=argmax)
    selected = call.targets.selected
    if selected is None:
        return scores
    # `Scores` wants these two less the same constant of each row. Here that is the value of the log-sum-exp, so
    # `centred_lse` is zero with the gradient of the log-sum-exp, and `selected_centred` has that of the logits.
    columns = selected.clamp(min=0).view(*log_p.shape[:-1], selected.shape[1])
    selected_log_p = log_p.gather(-1, columns)
    centred_lse = lse - lse.detach()
    selected_centred = selected_log_p.view(selected.shape) + centred_lse[:, None]
    return scores._replace(selected_centred=selected_centred, centred_lse=centred_lse)
