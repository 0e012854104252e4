"""From the arguments of a function of logits to its results. This is the one place that chooses a route.

| Route       | Passes | Taken                                                                                  |
|-------------|--------|----------------------------------------------------------------------------------------|
| composite   |        | Under torch.func, for a gradient of the class weights, without kernels, or when empty  |
| traced      | 3      | Two steps as custom operators: under the compiler or a mode, or for tensor subclasses  |
| inference   | 1      | When nothing needs a gradient                                                          |
| speculative | 2      | For a scalar loss of long rows, unsharded, not in place, and without saved-tensor hooks |
| two steps   | 3      | Otherwise                                                                              |
"""

from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.backend import uses_kernels
from ..core.call import Call, Logits, Scores
from ..core.layout import as_rows, overlaps_itself, with_adjacent_classes
from ..core.operators import Eager, Operator, needs_of
from ..core.options import settings_of
from ..core.targets import Given, check_given, shaped, targets_of, with_tensor_options
from ..core.torch_internals import has_saved_tensor_hooks, is_plain_eager, is_transformed
from ..parallel import dtensor, shards
from . import two_step
from .speculative import ONLY_THE_LOGITS, Speculate, Speculative, speculate_rows

# Shorter rows come by the million, too many for one program to count before the sweep.
SPECULATIVE_CLASSES = 512
NO_TEACHER = Logits()


def run(call: Call, operator: Operator, speculate: Speculate | None, by_pytorch: bool) -> Scores:
    if by_pytorch or is_transformed():
        return operator.definition.composite(call)
    needed, request = needs_of(call), call.request
    if not is_plain_eager((*call.student, *call.targets, *call.teacher)):
        return operator.traced(call, needed)
    if True not in needed:
        return operator.definition.forward(call, needed)[0]
    hooked = has_saved_tensor_hooks()
    if speculate is not None and needed == ONLY_THE_LOGITS and request.reduced and not (hooked or request.inplace):
        return Scores(*Speculative.apply(speculate, operator, call, call.student.logits))
    if request.inplace and (hooked or overlaps_itself(call.student.logits)):  # unsafe, or it could not be seen
        call = call._replace(request=request._replace(inplace=False))
    return Scores(*Eager.apply(operator, call, needed, call.student.logits, call.targets.probabilities))


def classes_last(
    name: str, logits: Tensor, teacher: Tensor | None, given: Given, class_dim: int
) -> tuple[Tensor, Given]:
    checks.check_tensor(name, logits, checks.FLOAT_DTYPES)
    dims, target = logits.dim(), given.target
    if dims == 0:
        raise ValueError(f"{name} must have a dimension of classes, got a 0-d tensor")
    if teacher is not None:
        checks.check_tensor("teacher_logits", teacher, checks.FLOAT_DTYPES, logits.device)
        checks.check_shape("teacher_logits", teacher, logits.shape, "that of the logits (slice off any padding)")
    if class_dim == 1 and dims != 2 and isinstance(target, Tensor):
        if target.is_floating_point():
            checks.check_shape("a target of probabilities", target, logits.shape, "that of the input")
            target = target.movedim(min(1, dims - 1), -1)
        elif dims == 1 and target.shape == (1,):
            target = target[0]
        return logits.movedim(min(1, dims - 1), -1), given._replace(target=target)
    return logits, given


def score(
    name: str, logits: Tensor, teacher: Tensor | None, class_dim: int, given: Given, options: dict[str, Any]
) -> Scores:
    """`name` is the caller's for the logits, and `class_dim` is 1 or -1."""
    try:
        given = with_tensor_options(given, options)
        objective, request = settings_of(options)
        logits, given = classes_last(name, logits, teacher, given, class_dim)
        shape, split = logits.shape[:-1], None
        check_given(given, shape, logits.shape[-1], logits.device, objective, request)
        learns_weight = given.weight is not None and given.weight.requires_grad and torch.is_grad_enabled()
    except shards.ERRORS as error:
        shards.refuse(error, options.get("process_group"), logits)
    if dtensor.any_among(logits, teacher, *given):
        split = dtensor.split_logits(logits, teacher, given, objective, request)
        logits, teacher, given, objective, request = split.local
        shape = logits.shape[:-1]
    if given.target is not None and given.target.dtype == torch.float64:
        logits = logits.double()

    targets, rows, fused = (
        targets_of(given, shape, logits, objective.ignore_index),
        as_rows(logits),
        uses_kernels(logits),
    )
    # Without kernels, PyTorch's own operators are faster than our maths, where they need no more memory.
    by_pytorch = (
        request.process_group is None
        and request.divergence is None
        and (
            learns_weight
            or rows.numel() == 0
            or not (fused or request.inplace or (request.stats and request.reduction))
        )
    )
    laid_out = (lambda tensor: tensor) if by_pytorch else with_adjacent_classes
    if targets.probabilities is not None:
        targets = targets._replace(probabilities=laid_out(targets.probabilities.reshape(rows.shape)))
    other = NO_TEACHER if teacher is None else Logits(laid_out(teacher.detach().reshape(rows.shape)))
    call = Call(Logits(laid_out(rows)), targets, other, objective, request)
    may_speculate = (
        fused and request.process_group is None and rows.shape[-1] > SPECULATIVE_CLASSES and rows.numel() > 0
    )
    scores = run(call, two_step.OPERATOR, speculate_rows if may_speculate else None, by_pytorch)
    scores = shaped(scores, shape, targets.selected, given, request)
    return scores if split is None else dtensor.assembled(scores, split)
