"""A divergence on a CPU, by the textbook formulas in float64, with its gradient made in the same pass.

In fp32 those formulas lose their digits where the sides are close. `core/plain/divergence.py` makes up for that with
further sums, which on a CPU take several times as long as float64 does. It still serves the calls that this cannot.
"""

import math

import torch
from torch import Tensor

from ..core.backend import uses_kernels
from ..core.call import Call, Logits, Scores, Tensors, new_total, required, scores_of, upstream_of
from ..core.checks import check_values
from ..core.definition import Step
from ..core.layout import spans
from ..core.plain import reduce
from ..core.plain.divergence import product_or_zero
from ..core.plain.formulas import capped, is_one, where_counted
from ..core.plain.objective import softcap_backward_, steepest_slope
from ..core.torch_internals import has_saved_tensor_hooks
from ..kernels.arguments import Gradients, Number, PerToken
from .two_step import TwoStep

# How many logits are widened at once, so that they stay in the processor's cache.
LOGITS_AT_ONCE = 2**16
# Under this many nats, even float64 is short of digits.
SMALLEST_DIVERGENCE = 1e-12


def suits_float64(call: Call[Logits]) -> bool:
    """Saved-tensor hooks rule it out: they are there to save memory, and could not free the gradient that we hold."""
    logits = call.student.logits
    if call.teacher is None or not logits.is_cpu or uses_kernels(logits) or has_saved_tensor_hooks():
        return False
    is_alone = call.objective.target_weight is None and not call.request.stats and call.request.process_group is None
    return is_alone and logits.dtype != torch.float64 and logits.numel() > 0


class Softmax:
    """Of some rows. Its log-probabilities are `centred - log_total`, which a KL can take apart to spare a pass."""

    def __init__(self, capped_logits: Tensor, scale: Number) -> None:
        """It overwrites `capped_logits`."""
        self.centred = capped_logits.sub_(capped_logits.amax(1, keepdim=True))
        exps = self.centred.exp() if is_one(scale) else self.centred.mul_(scale).exp()
        total = exps.sum(1, keepdim=True)
        self.probabilities, self.log_total = exps.mul_(total.reciprocal()), total.log()


def mean_and_gradient(q: Tensor, log_ratio: Tensor) -> tuple[Tensor, Tensor]:
    """The mean of `log(q / other)` under the student's `q`, and its gradient. An offset changes only the mean."""
    terms = product_or_zero(q, log_ratio)
    mean = terms.sum(1, keepdim=True)
    return mean, terms.addcmul_(q, mean, value=-1)


def divergence_and_gradient(logits: Tensor, teacher_logits: Tensor, call: Call[Logits]) -> tuple[Tensor, Tensor]:
    """Of some rows in float64, which it overwrites. The gradient lacks its factor of `steepest_slope`."""
    objective, capped_logits = call.objective, capped(logits, call.objective.tanh_scale)
    for_student = capped_logits if objective.tanh_scale is None else capped_logits.clone()  # for the cap's slope
    student = Softmax(for_student, required(objective.student_scale))
    teacher = Softmax(capped(teacher_logits, objective.teacher_tanh_scale), required(objective.teacher_scale))
    q, p = student.probabilities, teacher.probabilities
    # Each `nansum` drops 0 * -inf. A NaN among the logits still reaches the value, through the totals.
    if call.request.divergence == "forward":
        value = teacher.centred.sub_(student.centred).mul_(p).nansum(1, keepdim=True)
        value, gradient = value + (student.log_total - teacher.log_total), q.sub_(p)
    elif call.request.divergence == "reverse":
        value, gradient = mean_and_gradient(q, student.centred.sub_(teacher.centred))
        value = value + (teacher.log_total - student.log_total)
    else:
        teacher_share, student_share = float(required(objective.beta)), float(required(objective.beta_complement))
        log_mixture = (p * teacher_share).add_(q, alpha=student_share).clamp_(min=1e-300).log_()
        of_student, gradient = mean_and_gradient(q, student.centred.sub_(student.log_total).sub_(log_mixture))
        of_teacher = teacher.centred.sub_(teacher.log_total).sub_(log_mixture).mul_(p).nansum(1, keepdim=True)
        value, gradient = teacher_share * of_teacher + student_share * of_student, gradient.mul_(student_share)
    return value[:, 0], softcap_backward_(gradient, capped_logits, objective.tanh_scale)


def counted_tokens(call: Call[Logits]) -> Tensor | None:
    labels = call.targets.labels
    return None if labels is None else labels.long() != call.objective.ignore_index


def losses_and_gradient(call: Call[Logits]) -> tuple[Tensor, Tensor | None]:
    """In fp32: each token's divergence and, if it is needed, their gradient. Tokens that do not count get zeros."""
    logits, teacher_logits = (side.logits.flatten(0, -2) for side in (call.student, required(call.teacher)))
    losses, counted = logits.new_empty(len(logits), dtype=torch.float32), counted_tokens(call)
    gradient = logits.new_empty(logits.shape, dtype=torch.float32) if call.needs else None
    for rows in spans(len(logits), max(LOGITS_AT_ONCE // logits.shape[1], 1)):
        widened = [each[rows].to(torch.float64, copy=True) for each in (logits, teacher_logits)]
        losses[rows], of_rows = divergence_and_gradient(widened[0], widened[1], call)
        if gradient is not None:
            gradient[rows] = of_rows
    if gradient is not None and counted is not None:
        gradient.index_fill_(0, (~counted).nonzero()[:, 0], 0)  # such a row may hold NaN
    return where_counted(losses, counted), gradient


class InFloat64(Step[Logits]):
    """Where a row's divergence is not finite, or is too small even for float64, the call goes to `TwoStep` instead."""

    def __init__(self) -> None:
        self.instead: TwoStep | None = None
        # Until the first backward takes it. Threads may share a graph, and only one can pop it.
        self.held: dict[str, Tensor | None] = {}

    def forward(self, call: Call[Logits]) -> tuple[Scores, Tensors]:
        check_values(call.targets, call.student.logits.shape[-1], call.objective.ignore_index)
        (losses, gradient), counted = losses_and_gradient(call), counted_tokens(call)
        to_check = losses.numpy() if counted is None else losses.numpy()[counted.numpy()]
        if not ((to_check > SMALLEST_DIVERGENCE) & (to_check < math.inf)).all():
            self.instead = TwoStep()
            return self.instead.forward(call)
        self.held["gradient"] = gradient
        results = PerToken(loss=losses, share=torch.ones_like(losses) if counted is None else counted.float())
        total = new_total(results, call, for_backward=True)
        if total.loss is not None:
            reduce(total, results)
        return scores_of(results, total.loss), (total.denominator,)

    def backward(self, call: Call[Logits], saved: Tensors, dscores: Scores) -> Gradients:
        if self.instead is not None:
            return self.instead.backward(call, saved, dscores)
        gradient = self.held.pop("gradient", None)
        if gradient is None:
            gradient = required(losses_and_gradient(call)[1])
        (denominator,), logits, objective = saved, call.student.logits, call.objective
        upstream = upstream_of(dscores, denominator, call.request)
        scale = required(upstream.dreduced) / required(denominator) if upstream.dloss is None else upstream.dloss
        scale = where_counted(scale, counted_tokens(call))  # with no token counted, it is infinite
        gradient.mul_(scale[..., None] * steepest_slope(required(objective.student_scale), objective.tanh_scale))
        return Gradients(logits=gradient.to(logits.dtype).view(logits.shape))

    def release(self) -> None:
        self.held.clear()
