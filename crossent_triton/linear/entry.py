"""From the arguments of a function of a head to its results."""

from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.call import Call, Head, Scores
from ..core.layout import as_rows
from ..core.operators import Eager, needs_of
from ..core.options import Request, settings_of
from ..core.targets import PER_TOKEN, Given, check_given, shaped, shifted, targets_of, with_tensor_options
from ..core.torch_internals import are_plain, flop_counters, is_plain_eager, is_transformed
from ..parallel import dtensor, shards
from .operator import OPERATOR
from .precision import with_dtypes
from .problem import traced_strategy

STUDENT = Head("input", "linear_weight", "linear_bias", "adapter_hidden", "adapter_weight")
TEACHER = Head("teacher_input", "teacher_weight", "teacher_bias", "teacher_adapter_hidden", "teacher_adapter_weight")


def check_head(head: Head, names: Head, device: torch.device | None) -> None:
    checks.check_tensor(names.hidden, head.hidden, checks.FLOAT_DTYPES, device)
    for name, tensor in zip(names, head, strict=True):
        if tensor is not None or name == names.weight:
            checks.check_tensor(name, tensor, checks.FLOAT_DTYPES, head.hidden.device)
    hidden, weight = head.hidden, head.weight
    if weight.dim() == 1:
        raise ValueError(
            f"{names.weight} has shape {list(weight.shape)}, as it does while ZeRO-3 or FSDP has it sharded. "
            "Compute the loss where it is gathered, inside the head's own call, "
            "as LinearCrossEntropyLoss and hf.patch do"
        )
    if hidden.dim() == 0 or weight.dim() != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{names.hidden} must be [..., H] and {names.weight} [V, H], "
            f"got {list(hidden.shape)} and {list(weight.shape)}"
        )
    if head.bias is not None:
        checks.check_shape(names.bias, head.bias, weight.shape[:1], "one value a class")
    if head.adapter_weight is not None:
        rank = head.adapter_weight.shape[-1]
        checks.check_shape(names.adapter_weight, head.adapter_weight, (weight.shape[0], rank), "one row a class")
        checks.check_shape(names.adapter_hidden, head.adapter_hidden, (*hidden.shape[:-1], rank), "one row a token")


def check_teacher(teacher: Head, head: Head, request: Request) -> None:
    check_head(teacher, TEACHER, head.hidden.device)
    tokens, classes = head.hidden.shape[:-1], head.weight.shape[0]
    if teacher.hidden.shape[-1] == 0:
        raise ValueError("teacher_input must have at least one feature")
    checks.check_shape(TEACHER.hidden, teacher.hidden, (*tokens, teacher.hidden.shape[-1]), "with the tokens of input")
    if request.vocab_size is None or request.process_group is not None:
        if teacher.weight.shape[0] != classes:
            remedy = "pass vocab_size if the rest is padding" if request.process_group is None else "split both alike"
            raise ValueError(f"teacher_weight has {teacher.weight.shape[0]} rows and linear_weight {classes}: {remedy}")
    elif teacher.weight.shape[0] < request.vocab_size:
        raise ValueError(
            f"vocab_size is {request.vocab_size}, but teacher_weight has only {teacher.weight.shape[0]} rows"
        )


def class_count(head: Head, request: Request) -> int:
    """On this rank, as far as it can tell."""
    rows = head.weight.shape[0]
    if request.vocab_size is None or request.process_group is not None:
        return rows
    if request.vocab_size > rows:
        raise ValueError(f"vocab_size is {request.vocab_size}, but linear_weight has only {rows} rows")
    return request.vocab_size


def rows_if_free(tensor: Tensor | None) -> Tensor | None:
    """As [tokens, width], unless that could take a copy, which a budget has no room for. The tiles gather the rest."""
    return tensor if tensor is None or (tensor.dim() > 2 and not tensor.is_contiguous()) else as_rows(tensor)


def with_rows(head: Head) -> Head:
    return head._replace(hidden=rows_if_free(head.hidden), adapter_hidden=rows_if_free(head.adapter_hidden))


def score_head(head: Head, target: Tensor | None, teacher: Head | None = None, **options: Any) -> Scores:
    """`options` are the public keywords, and `reduction=None` asks for statistics alone, which are differentiable."""
    try:
        given = Given(
            target, **{name: options.pop(name, None) for name in ("weight", "token_weight", "support", "mask")}
        )
        given = with_tensor_options(given, options if teacher is None else (options := {"beta": 0.0, **options}))
        if options.get("reduction", "") is None:
            options["statistics_only"] = options.pop("reduction") is None
        objective, request = settings_of(options)
        check_head(head, STUDENT, None)
        if teacher is not None:
            check_teacher(teacher, head, request)
        other = Head(*[None if each is None else each.detach() for each in teacher or Head()])
        request, shape = with_dtypes(request, head, other), head.hidden.shape[:-1]
        check_given(given, shape, class_count(head, request), head.hidden.device, objective, request)
        if given.weight is not None:
            checks.check_constant("weight", given.weight)
        if request.shift:
            given = given._replace(**{name: dtensor.whole(getattr(given, name)) for name in PER_TOKEN})
            given = shifted(given, shape, request.shift, objective.ignore_index)
    except shards.ERRORS as error:
        shards.refuse(error, options.get("process_group"), head.hidden)
    split = None
    if dtensor.any_among(*head, *other, *given):
        split = dtensor.split_head(head, other, given, objective, request)
        head, other, given, objective, request = split.local
        shape = head.hidden.shape[:-1]

    targets = targets_of(given, shape, head.hidden, objective.ignore_index)
    if targets.probabilities is not None:
        targets = targets._replace(probabilities=rows_if_free(targets.probabilities))
    elif targets.labels is not None:
        targets = targets._replace(labels=targets.labels.long())
    call = Call(with_rows(head), targets, with_rows(other), objective, request)
    scores = shaped(run(call), shape, targets.selected, given, request)
    return scores if split is None else dtensor.assembled(scores, split)


def run(call: Call) -> Scores:
    tensors, needed = (*call.student, *call.targets, *call.teacher), needs_of(call)
    if is_transformed() or not is_plain_eager(tensors):
        if not (flop_counters() and are_plain(tensors)):  # which are to see the very call that runs without them
            call = call._replace(request=call.request._replace(strategy=traced_strategy(call, needed)))
        return OPERATOR.traced(call, needed)
    if True not in needed:
        return OPERATOR.definition.forward(call, needed)[0]
    return Scores(*Eager.apply(OPERATOR, call, needed, *call.student, call.targets.probabilities))
