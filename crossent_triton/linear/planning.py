"""From a call's tensors to its `Plan`: describe them as a `Problem`, ask the planner, and add which tokens count."""

import torch
from torch import Tensor

from ..core.backend import uses_kernels
from ..core.call import Call, accumulator_dtype, required
from ..core.checks import check_values
from ..core.layout import token_count
from ..parallel import shards
from . import fp16, planner
from .agreement import Proposal, agreed
from .backward import DenseBackward, backward_for
from .cards import H200, card_of
from .distributed import Place, unsharded_place
from .head import Head, class_count
from .matmul import has_fp32_result, widening_block
from .operands import all_terms, student_of, teacher_of, total_copy_cost
from .plan import Plan
from .problem import Arriving, Problem, Tile, buffers_weight_gradient
from .routes import Route, library_route, preferred_route
from .strategies import GENERAL_STRATEGY, Strategy
from .tokens import TakenTokens, has_readable_tiles, needs_copy, take_tokens


def make_plan(call: Call[Head], strategy: type[Strategy] | None = None) -> Plan:
    """Decide all about a call. `strategy` is the one that a traced graph has the buffers for."""
    problem = problem_of(call)
    can_read = problem.route.can_read(call)
    if call.request.process_group is None:
        place = unsharded_place(call)
    else:
        # Ranks whose problems differ could cut different tiles, and their collectives would not match.
        shared = problem._replace(classes=0, route=library_route(call.request), card=H200)
        must_match = shared, in_any_layout(call, shared)
        place, common = agreed(call, Proposal(problem.card, problem.route, can_read, strategy), must_match)
        problem = problem._replace(card=common.card, route=common.route)
        can_read, strategy = common.can_read, common.strategy
    if (call.request.top_k or 0) > place.vocabulary:
        raise ValueError(f"k is {call.request.top_k}, but there are only {place.vocabulary} classes")
    check_values(call.targets, place.vocabulary, call.objective.ignore_index)
    route = problem.route if can_read else library_route(call.request)
    return plan_for(call, problem, route, place, take_tokens(call), strategy)


def problem_of(call: Call[Head]) -> Problem:
    """As far as shapes and dtypes tell, before the labels or the other ranks are asked. It works while tracing."""
    request, needs, hidden, selected = call.request, call.needs, call.student.hidden, call.targets.selected
    student, teacher, dtype = student_of(call), teacher_of(call), required(request.dtype)
    weights = [term.weight for term in student.terms]
    teacher_weights = [] if teacher is None else [term.weight for term in teacher.terms]
    trained_hidden_size = student.main.weight.hidden_size if "weight" in needs else 0
    if student.adapter is not None and "adapter_weight" in needs:
        trained_hidden_size += student.adapter.weight.hidden_size
    matmul_results = (dtype, accumulator_dtype(hidden))  # the dtypes that a matmul can write
    tokens, card = token_count(hidden), card_of(hidden.device)
    return Problem(
        tokens=tokens,
        all_tokens=tokens,
        hidden_size=sum([weight.hidden_size for weight in weights]),
        classes=class_count(call.student, request),
        route=preferred_route(call, card),
        backward=backward_for(request),
        itemsize=dtype.itemsize,
        is_fp16=dtype == torch.float16,
        logits_itemsize=required(request.logits_dtype).itemsize,
        has_stored_teacher=call.targets.stored_logits is not None,
        teacher_hidden_size=sum([weight.hidden_size for weight in teacher_weights]),
        arriving=arriving_in(call),
        needs_hidden="hidden" in needs or "adapter_hidden" in needs,
        trained_hidden_size=trained_hidden_size,
        needs_bias="bias" in needs,
        needs_probabilities="probabilities" in needs,
        always_buffers=dtype == torch.float16 or any([each.gradient_dtype not in matmul_results for each in weights]),
        has_weight_grad=request.weight_grad is not None,
        row_factors=fp16.needs_row_factors(call),
        mixture=request.divergence == "mixture",
        record_fields=record_fields(call),
        selected=0 if selected is None else selected.shape[1],
        finds_selected=request.top_k is not None,
        hidden_copy_bytes=dtype.itemsize + (0 if hidden.dtype == dtype else hidden.dtype.itemsize),
        weight_copy=total_copy_cost([weight for weight in weights + teacher_weights if weight.needs_cast]),
        card=card,
        without_kernels=not uses_kernels(hidden),
    )


def arriving_in(call: Call[Head]) -> Arriving:
    request = call.request
    if request.reduction is None and request.entropy:
        return "entropy"
    if "probabilities" in call.needs or call.targets.selected is not None:
        return "any"
    if request.reduction is None:
        return "log_probs"
    return "scalar" if request.reduced else "per_token"


def record_fields(call: Call[Head]) -> int:
    """A bound on the numbers in a token's record. `Features` has the exact count, but cannot be made while tracing."""
    request = call.request
    fields = 8 + 2 * (request.entropy + request.argmax + request.log_sum_sq_probs)
    if request.divergence is not None:
        fields += 10 if request.divergence == "mixture" else 6
    return fields


def plan_for(
    call: Call[Head],
    problem: Problem,
    route: type[Route],
    place: Place,
    tokens: TakenTokens,
    strategy: type[Strategy] | None,
) -> Plan:
    """Complete the problem with what is known only when the call runs, and have its schedule chosen."""
    request, budget, preferred = call.request, call.request.max_workspace_bytes, problem.route
    count = planner.rounded_up(tokens.size)
    problem = problem._replace(
        tokens=count,
        # Otherwise the ignored tokens' few bytes do not matter. Without them, more batches share a cached schedule.
        all_tokens=count if budget is None and strategy is None else planner.rounded_up(problem.all_tokens),
        classes=place.widest,
        route=route,
        traced=strategy is not None,
        widening_block=widening_block(call.student.hidden.is_cpu) if widens(call, problem) else 0,
        ranks=shards.ranks_in(request.process_group),
    )
    if budget is not None:
        planner.check_budget(budget, least_budget(call, problem, preferred))
    if request.process_group is None:
        problem = as_laid_out(call, problem, tokens)
    elif budget is not None:  # strides may differ between ranks, and schedules must not
        problem = in_any_layout(call, problem)
    if strategy is not None and not strategy.is_possible(problem):  # it was traced for other gradients
        strategy = GENERAL_STRATEGY
    schedule = planner.choose(problem, budget, strategy)
    buffers = schedule.backward_tile is not None and buffers_weight_gradient(
        problem, schedule.backward_tile, tokens.size
    )
    backward = DenseBackward if schedule.is_exact else problem.backward
    return Plan(
        schedule=schedule,
        route=route,
        multiplier_in_forward=backward.for_tile(problem, Tile(schedule.forward_tile.rows, problem.classes)),
        multiplier_in_backward=backward.for_tile(problem, schedule.backward_tile or schedule.forward_tile),
        place=place,
        tokens=tokens,
        buffers_weight_gradient=buffers,
        saved_tokens=tokens.size,
        saved_classes=place.classes,
    )


def widens(call: Call[Head], problem: Problem) -> bool:
    """Whether any matmul will widen its operands to fp32 itself, for want of one in PyTorch that has such a result."""
    hidden, dtypes = call.student.hidden, (call.request.dtype, call.request.teacher_dtype)
    if hidden.is_cpu and problem.backward.always_widens_on_cpu:
        return True
    return any(each is not None and each.itemsize < 4 and not has_fp32_result(hidden.device, each) for each in dtypes)


def dense_target(call: Call[Head]) -> Tensor | None:
    """Whatever the call was given that has a number for every logit."""
    return call.targets.stored_logits if call.targets.probabilities is None else call.targets.probabilities


def in_any_layout(call: Call[Head], problem: Problem) -> Problem:
    """With every copy that the operands could need, whatever their strides are and whichever tokens are ignored."""
    dense, teacher_bias = dense_target(call), None if call.teacher is None else call.teacher.bias
    by_class = (call.student.bias, teacher_bias, call.targets.class_weights)
    terms = all_terms(call)
    if problem.route.takes_any_strides:
        problem = problem._replace(weight_copy=total_copy_cost([term.weight for term in terms]))
    return problem._replace(
        hidden_copy_bytes=max([term.weight.operand_dtype.itemsize + term.hidden.dtype.itemsize for term in terms]),
        target_copy_bytes=0 if dense is None else 2 * dense.dtype.itemsize,
        class_copy_bytes=sum([each.dtype.itemsize for each in by_class if each is not None]),
    )


def as_laid_out(call: Call[Head], problem: Problem, tokens: TakenTokens) -> Problem:
    """With only the copies that these very operands need."""
    terms, dense, hidden_copy_bytes = all_terms(call), dense_target(call), 0
    if any(needs_copy(hidden, weight.operand_dtype, tokens) for hidden, weight in terms):
        for hidden, weight in terms:
            is_copied_twice = (
                hidden.dtype != weight.operand_dtype or hidden.dim() > 2
            )  # gathered, and then made an operand
            copies = weight.operand_dtype.itemsize + (hidden.itemsize if is_copied_twice else 0)
            hidden_copy_bytes = max(hidden_copy_bytes, copies)
    copies_target = dense is not None and not has_readable_tiles(dense, tokens)
    target_copy_bytes = 2 * required(dense).itemsize if copies_target else 0
    if call.request.max_workspace_bytes is not None:  # the other copies matter only to a budget
        problem = in_any_layout(call, problem)
        if problem.route.takes_any_strides:
            copied = [weight for _, weight in terms if weight.needs_copy]
            problem = problem._replace(weight_copy=total_copy_cost(copied))
    return problem._replace(hidden_copy_bytes=hidden_copy_bytes, target_copy_bytes=target_copy_bytes)


def least_budget(call: Call[Head], problem: Problem, preferred: type[Route]) -> int:
    """What is enough for any call of these shapes and options: on either route, compiled or not, for any labels."""
    routes = {preferred, library_route(call.request)}
    problems = [problem._replace(tokens=problem.all_tokens, route=route) for route in routes]
    return max(planner.least_workspace(in_any_layout(call, each)) for each in problems)
