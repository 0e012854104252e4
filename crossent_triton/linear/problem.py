"""From a call's tensors to the planner's `Problem`, the same on every rank."""

import operator
from typing import Any

import torch

from ..core.backend import uses_kernels
from ..core.call import Call, Head, accumulator_dtype
from ..core.layout import token_count
from ..core.operators import Needed
from ..core.torch_internals import constant_when_compiling
from ..parallel import shards
from . import planner
from .plans import WIDENING_BLOCK, Plan, Problem
from .precision import library_widens
from .routes import is_addressable, suits_epilogue
from .tiles import Place, terms
from .tokens import Tokens, is_capturing

# A compiled graph that takes any number of tokens has the strategy that suits this many.
MANY_TOKENS = 2**17
# While tracing, ranks cannot see each other's widths and must agree all the same. So all take a shard of this width.
NOMINAL_SHARD = 32768


# A CUDA graph cannot read what the other ranks say, so it goes by what they said while it was warmed up.
latest_shards: dict[tuple[Any, ...], shards.Shard] = {}


def place_of(call: Call, needed: Needed) -> Place:
    head, request = call.student, call.request
    width, able = len(head.weight), suits_epilogue(call) and is_addressable(head.weight)
    shard = shards.Shard(0, width, width, width, able)
    if request.process_group is not None:
        key = request, head.weight.shape, able
        if not is_capturing(head.hidden):
            latest_shards[key] = shards.locate(call, width, token_count(head.hidden), head.hidden, True, needed, able)
        elif key not in latest_shards:
            raise RuntimeError("call a sharded head once before capturing it in a CUDA graph")
        shard = latest_shards[key]
    vocabulary = shard.vocabulary if request.vocab_size is None else request.vocab_size
    if vocabulary > shard.vocabulary:
        raise ValueError(f"vocab_size is {vocabulary}, but linear_weight has only {shard.vocabulary} rows")
    classes = min(max(vocabulary - shard.first_class, 0), width)
    # A shard that is all padding has no matmul for an epilogue.
    able = shard.able and (request.process_group is None or shard.vocabulary - vocabulary < shard.narrowest)
    return Place(shard.first_class, vocabulary, min(shard.widest, vocabulary), classes, able)


def problem_of(call: Call, needed: Needed) -> Problem:
    """As far as it is known before the labels and the other ranks are."""
    head, targets, request, needs = call.student, call.targets, call.request, Head(*needed[:-1])
    dtype, logits_dtype = request.dtype or head.hidden.dtype, request.logits_dtype or torch.float32
    upstream = "scalar" if request.reduced else "per_token" if request.reduction else "log_probs"
    if request.reduction is None and request.entropy:
        upstream = "entropy"
    elif needed[-1] or targets.picks is not None:
        upstream = "any"
    teacher = [] if call.teacher.hidden is None else terms(call.teacher)
    cast = [weight for _, weight in terms(head) if weight.dtype != dtype] + [
        w for _, w in teacher if w.dtype != request.teacher_dtype
    ]
    trained = zip(terms(head), (needs.weight, needs.adapter_weight), strict=False)
    tokens, summed = token_count(head.hidden), accumulator_dtype(head.hidden)
    return Problem(
        tokens=tokens,
        all_tokens=tokens,
        hidden=sum(weight.shape[1] for _, weight in terms(head)),
        classes=head.weight.shape[0] if request.vocab_size is None else request.vocab_size,
        itemsize=dtype.itemsize,
        logits_itemsize=logits_dtype.itemsize,
        epilogue=suits_epilogue(call),
        needs_hidden=needs.hidden or needs.adapter_hidden or needed[-1],
        trained=sum(weight.shape[1] for (_, weight), need in trained if need),
        needs_bias=needs.bias,
        upstream=upstream,
        teacher_hidden=sum(weight.shape[1] for _, weight in teacher),
        whole_rows=request.divergence == "mixture",
        copied=dtype.itemsize + head.hidden.dtype.itemsize * (head.hidden.dtype != dtype),
        cast=sum(weight.shape[1] for weight in cast),
        stages=dtype == torch.float16 or any(weight.dtype not in (dtype, summed) for _, weight in terms(head)),
        fp8=request.backward_dtype is not None,
        record_words=8
        + 2 * sum((request.entropy, request.argmax, request.log_sum_sq_probs))
        + 6 * (request.divergence is not None),
        picks=0 if targets.picks is None else targets.picks.shape[1],
        plain=not uses_kernels(head.hidden),
    )


def plan_of(call: Call, needed: Needed, tokens: Tokens, place: Place, strategy: str | None) -> Plan:
    request, problem, hidden = call.request, problem_of(call, needed), call.student.hidden
    sides = [(call.student, request.dtype), (call.teacher, request.teacher_dtype)][: 1 + (problem.teacher_hidden > 0)]
    operands = [(each, dtype) for side, dtype in sides for each, _ in terms(side)]
    copied = max(dtype.itemsize + (x.dtype != dtype or x.dim() > 2) * x.itemsize for x, dtype in operands)  # type: ignore[union-attr]
    if request.process_group is None and not any(tokens.is_copied(*each) for each in operands):  # type: ignore[arg-type]
        copied = 0
    widens = any(dtype.itemsize < 4 and not library_widens(hidden.device, dtype) for _, dtype in sides)  # type: ignore[union-attr]
    problem = problem._replace(
        tokens=planner.rounded_up(tokens.count), classes=place.widest, epilogue=bool(place.epilogue), copied=copied,
        widening=WIDENING_BLOCK[hidden.is_cpu] if widens or (problem.fp8 and hidden.is_cpu) else 0,
        ranks=shards.ranks_in(request.process_group),
    )  # fmt: skip
    if strategy == "keep" and request.strategy is not None and not place.epilogue:  # it was traced for the epilogue
        strategy = "recompute"
    return planner.choose_plan(problem, request.max_workspace_bytes, strategy)


@constant_when_compiling
def constant_strategy(budget: int | None, group: str | None, on_cpu: bool, *fields: Any) -> str:
    problem = Problem(*fields)._replace(ranks=shards.ranks_in(group))
    problem = problem._replace(tokens=planner.rounded_up(problem.tokens), may_keep=problem.epilogue and budget is None)
    if budget is None:
        return planner.choose_plan(problem._replace(classes=NOMINAL_SHARD) if group else problem, None).strategy
    # It has to fit on whichever route is taken, however the operands lie.
    worst = problem._replace(epilogue=False, copied=8, widening=WIDENING_BLOCK[on_cpu])
    if group is not None or budget < planner.least_workspace(worst):
        return "recompute"
    return planner.choose_plan(worst, budget).strategy


def traced_strategy(call: Call, needed: Needed) -> str:
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    problem, budget = problem_of(call, needed), call.request.max_workspace_bytes
    if has_static_value(problem.tokens):
        tokens = operator.index(problem.tokens)
    elif budget is None or problem.tokens <= MANY_TOKENS:
        tokens = MANY_TOKENS
    else:
        return "recompute"
    fields = [
        each if isinstance(each, str | bool) else operator.index(each)
        for each in problem._replace(tokens=tokens, all_tokens=tokens)
    ]
    return constant_strategy(budget, call.request.process_group, call.student.hidden.is_cpu, *fields)
