"""The linear head as a differentiable operator: planning a call, and what passes from forward to backward."""

from typing import Any, cast

import torch
from torch import Tensor

from .. import sharding, stateless
from ..backend import uses_kernels
from ..checks import check_label_range
from ..kernels.arguments import PerToken, Upstream
from ..layout import token_count
from ..modes import Outputs, operator, refuse_second_derivative, save_for_backward
from ..request import Request, accumulator_dtype, new_records, new_results, unpacked
from . import planner, strategies
from .planner import Plan, Problem
from .strategies import Three
from .tiles import Tiles
from .tokens import Tokens

# Shards may differ in width, and ranks must agree without talking. So all plan for a shard of this width.
NOMINAL_SHARD = 32768


def problem_of(
    hidden: Tensor, weight: Tensor, request: Request, dtype: torch.dtype, logits_dtype: torch.dtype, needed: list[bool]
) -> Problem:
    tokens = token_count(hidden)
    upstream = (
        "scalar" if request.reduced else "per_token" if request.reduction else "any" if request.entropy else "log_probs"
    )
    return Problem(
        tokens, tokens, weight.shape[1], weight.shape[0] if request.group is None else NOMINAL_SHARD,
        dtype.itemsize, logits_dtype.itemsize, needed[0], needed[1], needed[2], upstream,
        casts_weight=weight.dtype != dtype, rescales=dtype == torch.float16, plain=not uses_kernels(hidden),
    )  # fmt: skip


def plan_of(
    problem: Problem, tokens: Tokens, classes: int, group: str | None, budget: int | None, strategy: str | None
) -> Plan:
    problem = problem._replace(tokens=planner.rounded_up(tokens.count), ranks=sharding.ranks_in(group))
    if group is not None and budget is not None:
        # Only this strategy's memory is independent of a shard's width.
        strategy, problem = "recompute", problem._replace(may_cast_once=False)
    plan = planner.choose_plan(problem, budget, strategy)
    whole_rows = plan.strategy != "recompute" and plan.class_chunk == problem.classes
    return plan._replace(class_chunk=max(classes, 1)) if whole_rows else plan


def new_sums(hidden: Tensor, weight: Tensor, tokens: int, needed: list[bool]) -> Three:
    """The first chunk overwrites the weight's."""
    dtype = accumulator_dtype(hidden)
    return Three(
        hidden.new_zeros((tokens, weight.shape[1]), dtype=dtype) if needed[0] else None,
        hidden.new_empty(weight.shape, dtype=dtype) if needed[1] else None,
        hidden.new_zeros(weight.shape[0], dtype=dtype) if needed[2] else None,
    )


def linear_score(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weights: Tensor | None,
    first_class: Tensor | None,
    normalizer: Tensor | None,
    integers: list[int],
    floats: list[float],
    group: str | None,
    dtype: torch.dtype,
    logits_dtype: torch.dtype,
    needed: list[bool],
    budget: int | None,
    strategy: str | None,
) -> Outputs:
    """`strategy` is given when tracing, where it fixes the shapes of the outputs before the labels are known.

    Returns the six of `stateless.reduced_outputs`. Then, for backward: the records, the two of `Tokens.saved`, the
    three sums of "ahead" and the upstream gradient that they were made at, and the logits of "keep".
    """
    request = unpacked(integers, floats, group)
    if group is None:
        check_label_range(labels, weight.shape[0], request.objective.ignore_index)
    tokens = Tokens.counted(labels, request.objective.ignore_index)
    problem = problem_of(hidden, weight, request, dtype, logits_dtype, needed)
    plan = plan_of(problem, tokens, weight.shape[0], group, budget, strategy)
    tiles = Tiles(hidden, weight, bias, class_weights, first_class, tokens, request, plan, dtype, logits_dtype)

    results, records = new_results(hidden, tokens.count, request), new_records(hidden, len(labels)).zero_()
    sums, scale, kept = Three(None, None, None), None, None
    if plan.strategy == "ahead":
        sums, scale = (
            new_sums(hidden, weight, len(labels) if strategy else tokens.count, needed),
            strategies.headroom(tiles),
        )
        strategies.forward_ahead(tiles, records[: tokens.count], results, sums, scale)
    else:
        kept = strategies.forward_statistics(tiles, records[: tokens.count], results)

    loss, weights = (results.loss, results.weight) if request.reduced else (tokens.put_back(results.loss), None)
    results = PerToken._make([loss, weights, *map(tokens.put_back, results[2:5]), tokens.put_back(results.argmax, -1)])
    return (
        *stateless.reduced_outputs(results, normalizer, request, hidden),
        records,
        *tokens.saved(),
        *sums,
        scale,
        kept,
    )


def fake_linear_score(hidden: Tensor, weight: Tensor, bias: Any, labels: Tensor, *rest: Any) -> Outputs:
    request, needed, strategy = unpacked(*rest[3:6]), rest[8], rest[10]
    tokens, ahead = labels.shape[0], strategy == "ahead"
    sums = new_sums(hidden, weight, tokens, needed if ahead else [False] * 3)
    scale = hidden.new_empty((), dtype=accumulator_dtype(hidden)) if ahead else None
    return (
        *stateless.reduced_outputs(new_results(hidden, tokens, request), None, request, hidden, fake=True),
        new_records(hidden, tokens),
        torch.empty_like(labels),
        torch.empty(2, dtype=torch.int64, device="meta" if hidden.device.type == "meta" else "cpu"),
        *sums,
        scale,
        None,
    )


def new_gradients(hidden: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> Outputs:
    inputs = zip((hidden, weight, bias), rest[-3], strict=True)
    return tuple(each.new_empty(each.shape) if each is not None and needed else None for each, needed in inputs)


def linear_score_backward(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weights: Tensor | None,
    first_class: Tensor | None,
    state: list[Tensor | None],
    arriving: list[Tensor | None],
    spent: bool,
    integers: list[int],
    floats: list[float],
    group: str | None,
    dtype: torch.dtype,
    logits_dtype: torch.dtype,
    needed: list[bool],
    budget: int | None,
    strategy: str | None,
) -> Outputs:
    """`spent` says that an earlier backward has turned the kept logits into their gradient."""
    request = unpacked(integers, floats, group)
    records, order, on_host, *sums, scale, kept = cast(Outputs, state)
    tokens = Tokens.restored(labels, request.objective.ignore_index, order, on_host)
    problem = problem_of(hidden, weight, request, dtype, logits_dtype, needed)
    plan = plan_of(problem, tokens, weight.shape[0], group, budget, strategy)
    upstream = Upstream(*arriving[:2], *(None if each is None else tokens.taken(each) for each in arriving[2:]))
    scales_only = plan.strategy == "ahead" and upstream.logsumexp is None
    plan = plan._replace(casts_once=plan.casts_once and not scales_only)
    tiles = Tiles(hidden, weight, bias, class_weights, first_class, tokens, request, plan, dtype, logits_dtype)

    buffers = new_gradients(hidden, weight, bias, needed, budget, strategy)
    out = Three(buffers[0].flatten(0, -2) if needed[0] else None, buffers[1], buffers[2])
    if tokens.count == 0 or all(each is None for each in (upstream.reduced, *upstream[2:])):
        return tuple(None if each is None else each.zero_() for each in buffers)
    if scales_only:
        strategies.backward_ahead(tiles, upstream, Three(*sums), scale, out)
        return buffers
    if plan.strategy == "keep" and spent:
        rows = slice(0, tokens.count)
        tiles.logits(kept.data, tiles.hidden_chunk(rows), slice(0, tiles.classes))
    staged = planner.stages_weight_gradient(problem._replace(tokens=tokens.count), plan)
    # `.data`, so that autograd does not take the overwriting of our own buffer for an error.
    strategies.backward_from_logits(
        tiles, upstream, records, kept.data if plan.strategy == "keep" else None, staged, out
    )
    return buffers


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    save_for_backward(ctx, *inputs[:6], *output[5:], constant=output[4:])
    ctx.settings, ctx.spent = inputs[7:], False


def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    refuse_second_derivative("the linear head")
    saved, needed = ctx.saved_tensors, ctx.settings[5]
    upstream = stateless.upstream_of(gradients, saved[6], unpacked(*ctx.settings[:3]))
    spent, ctx.spent = ctx.spent, True
    found = run_backward(*saved[:6], list(saved[7:]), list(upstream), spent, *ctx.settings)
    return *(each if need else None for each, need in zip(found, needed, strict=True)), *[None] * 12


run = operator(
    "linear_score", linear_score, fake_linear_score, 14, waits=True, setup_context=setup_context, backward=backward
)
run_backward = operator("linear_score_backward", linear_score_backward, new_gradients, 3, waits=True)
