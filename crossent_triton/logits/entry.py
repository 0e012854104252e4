"""From the arguments of a function of logits to its results: check them, lay them out as rows, and run the operator."""

import torch
from torch import Tensor

from ..core import checks
from ..core.backend import uses_kernels
from ..core.call import Call, Logits, Scores
from ..core.layout import as_rows, with_adjacent_classes
from ..core.options import Request, cached_options
from ..core.targets import Given, check_given_tensors, shaped, targets_of, with_tensor_options
from ..parallel import dtensor, shards
from . import composite
from .of_lazy import is_lazy
from .operator import OPERATOR


def classes_last(
    name: str, logits: Tensor, teacher: Tensor | None, given: Given, class_dim: int
) -> tuple[Tensor, Given]:
    """Check the logits, and move their classes, and those of a probability target, to the last dimension."""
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


def is_left_to_pytorch(logits: Tensor, class_weights: Tensor | None, request: Request) -> bool:
    """Whether the call goes to `composite.py`, which builds the loss from PyTorch's own operators."""
    if request.process_group is not None or request.divergence is not None:
        return False
    learns_class_weights = class_weights is not None and class_weights.requires_grad and torch.is_grad_enabled()
    if learns_class_weights or logits.numel() == 0:
        return True
    # Without kernels, PyTorch's operators are faster than our maths. But for these two they need more memory.
    saves_memory = request.inplace or (request.stats and request.reduction is not None)
    return not (uses_kernels(logits) or saves_memory)


def score(
    name: str, logits: Tensor, teacher: Tensor | None, class_dim: int, given: Given, options: dict[str, object]
) -> Scores:
    """`name` is what errors call the logits, `class_dim` is 1 or -1, and `options` are the public keywords."""
    for side in (logits, teacher):
        if is_lazy(side):  # so that the warning names the call, and not an operator inside it
            side.materialise("a loss of logits, where one of the linear functions would do")  # type: ignore[union-attr]
    try:
        given = with_tensor_options(given, options)
        objective, request = cached_options(options)
        logits, given = classes_last(name, logits, teacher, given, class_dim)
        check_given_tensors(given, logits.shape[:-1], logits.shape[-1], logits.device, objective, request)
    except shards.ERRORS as error:
        shards.refuse(error, options.get("process_group"), logits)
    split = None
    if dtensor.any_among(logits, teacher, *given):
        logits, teacher, split = dtensor.split_logits(logits, teacher, given, objective, request)
        given, objective, request = split.given, split.objective, split.request
    if given.target is not None and given.target.dtype == torch.float64:
        logits = logits.double()

    token_shape, rows = logits.shape[:-1], as_rows(logits)
    targets = targets_of(given, token_shape, logits, objective.ignore_index)
    by_pytorch = is_left_to_pytorch(rows, given.weight, request)
    laid_out = (lambda tensor: tensor) if by_pytorch else with_adjacent_classes
    if targets.probabilities is not None:
        targets = targets._replace(probabilities=laid_out(targets.probabilities.reshape(rows.shape)))
    teacher_side = None if teacher is None else Logits(laid_out(teacher.detach().reshape(rows.shape)))
    call = Call(Logits(laid_out(rows)), targets, teacher_side, objective, request)
    scores = composite.score(call) if by_pytorch else OPERATOR.run(call)
    scores = shaped(scores, token_shape, targets.selected, given, request)
    return scores if split is None else dtensor.assembled(scores, split)
