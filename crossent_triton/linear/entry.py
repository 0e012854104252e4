"""From the arguments of a function of a head to its results: check them, pack them, and run the operator."""

import math
from typing import cast

import torch
from torch import Tensor

from ..core import checks
from ..core.call import Call, Scores
from ..core.layout import as_rows
from ..core.options import Request, cached_options
from ..core.targets import (
    PER_TOKEN,
    Given,
    check_given_tensors,
    shaped,
    shifted,
    targets_of,
    with_room_for_top_classes,
    with_tensor_options,
)
from ..core.torch_internals import is_tracing_whole_graph, never_traced
from ..kernels.arguments import Objective
from ..parallel import dtensor, shards
from .backward import backward_for
from .distributed import split_head
from .head import Head, check_head, check_teacher, class_count, with_dtypes
from .operator import OPERATOR
from .weight_grad import check_weight_grad, with_weight_grad


def score_head(head: Head, target: Tensor | None, teacher: Head | Tensor | None = None, **options: object) -> Scores:
    """The loss and the statistics of a head's logits. Every public function of a head comes here.

    `options` are their keywords. `reduction=None` asks for the statistics alone, which are then differentiable.
    `teacher` is a head, or its logits.
    With `casts_weights=True`, a head outside autocast may have other dtypes than its hidden states, as under autocast.
    Its weight is cast to theirs a slice at a time.
    """
    if options.get("weight_grad") is not None and torch.compiler.is_compiling():
        if is_tracing_whole_graph():
            raise ValueError("weight_grad needs a graph break, which `fullgraph=True` and export forbid")
        return score_head_eagerly(head, target, teacher, **options)
    group, weight_grad = options.get("process_group"), cast(Tensor | None, options.pop("weight_grad", None))
    try:
        given, objective, request = checked(head, target, teacher, options)
        if weight_grad is not None:
            check_weight_grad(weight_grad, head, request)
            head, request = with_weight_grad(weight_grad, head, request)
    except shards.ERRORS as error:
        shards.refuse(error, group, head.hidden)
    stored_logits = None
    if isinstance(teacher, Tensor):
        stored_logits, teacher = teacher.detach(), None
    elif teacher is not None:
        teacher = Head._make([None if each is None else each.detach() for each in teacher])
    split = None
    if dtensor.any_among(*head, *(teacher or ()), stored_logits, *given):
        head, teacher, stored_logits, split = split_head(head, teacher, stored_logits, given, objective, request)
        given, objective, request = split.given, split.objective, split.request

    token_shape = head.hidden.shape[:-1]
    targets = targets_of(given, token_shape, head.hidden, objective.ignore_index)
    if targets.probabilities is not None:
        targets = targets._replace(probabilities=rows_if_free(targets.probabilities))
    elif targets.labels is not None:
        targets = targets._replace(labels=targets.labels.long())
    if request.top_k is not None:
        targets = with_room_for_top_classes(targets, math.prod(token_shape), request.top_k, head.hidden)
    if stored_logits is not None:
        targets = targets._replace(stored_logits=rows_if_free(stored_logits))
    call = Call(with_rows(head), targets, None if teacher is None else with_rows(teacher), objective, request)
    scores = shaped(OPERATOR.run(call), token_shape, targets.selected, given, request)
    return scores if split is None else dtensor.assembled(scores, split)


score_head_eagerly = never_traced(score_head)


def checked(
    head: Head, target: Tensor | None, teacher: Head | Tensor | None, options: dict[str, object]
) -> tuple[Given, Objective, Request]:
    """Sort the options into tensors, numbers and the rest, refuse what is wrong, and apply any `shift`."""
    tensors = {name: options.pop(name, None) for name in ("weight", "token_weight", "support", "mask")}
    casts_weights = bool(options.pop("casts_weights", False))
    if teacher is not None:
        options = {"beta": 0.0, **options}
    given = with_tensor_options(Given(target, **tensors), options)  # type: ignore[arg-type]  # checked below
    if "reduction" in options and options["reduction"] is None:
        del options["reduction"]
        options["statistics_only"] = True
    objective, request = cached_options(options)

    check_head(head)
    if teacher is not None:
        check_teacher(teacher, head, request)
    if not request.sum_input_grad and dtensor.any_among(*head):
        raise ValueError("sum_input_grad=False does not work with DTensors, whose placements say what is summed")
    request = with_dtypes(request, head, teacher, casts_weights)
    token_shape, device = head.hidden.shape[:-1], head.hidden.device
    backward_for(request).check(request, device)
    check_given_tensors(given, token_shape, class_count(head, request), device, objective, request)
    if given.weight is not None:
        checks.check_constant("weight", given.weight)
    if request.shift:
        given = given._replace(**{name: dtensor.whole(getattr(given, name)) for name in PER_TOKEN})
        given = shifted(given, token_shape, request.shift, objective.ignore_index)
    return given, objective, request


def rows_if_free(tensor: Tensor) -> Tensor:
    """As [tokens, width], unless that could take a copy, which a budget has no room for. Then chunks are gathered."""
    return tensor if tensor.dim() > 2 and not tensor.is_contiguous() else as_rows(tensor)


def with_rows(head: Head) -> Head:
    adapter_hidden = None if head.adapter_hidden is None else rows_if_free(head.adapter_hidden)
    return head._replace(hidden=rows_if_free(head.hidden), adapter_hidden=adapter_hidden)
