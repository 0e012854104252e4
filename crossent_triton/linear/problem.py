"""From a call's tensors to the planner's `Problem`, the same on every rank."""

import operator
from typing import Any

import torch
from torch import Tensor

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
from .tiles import Place, needs_copy, terms
from .tokens import Tokens, has_readable_tiles, is_capturing

# A compiled graph that takes any number of tokens has the strategy that suits this many.
MANY_TOKENS = 2**17
# While tracing, ranks cannot see each other's widths and must agree all the same. So all take a shard of this width.
NOMINAL_SHARD = 32768


# A CUDA graph cannot read what the other ranks say, so it goes by what they said while it was warmed up.
latest_shards: dict[tuple[Any, ...], shards.Shard] = {}


def most_classes(call: Call) -> int:
    """A bound on this rank's classes that needs no word from the other ranks."""
    rows, vocab_size = call.student.weight.shape[0], call.request.vocab_size
    return rows if vocab_size is None else torch.sym_min(rows, vocab_size)


def place_of(call: Call, needed: Needed) -> Place:
    head, request = call.student, call.request
    width, able = len(head.weight), suits_epilogue(call) and is_addressable(head.weight)
    shard = shards.Shard(0, width, width, width, able)
    if request.process_group is not None:
        key = request, head.weight.shape, able
        if not is_capturing(head.hidden):
            # Ranks whose problems differ could cut different tiles, and their collectives would not match.
            problem = in_any_layout(call, problem_of(call, needed))._replace(classes=0, epilogue=False)
            latest_shards[key] = shards.locate(
                call, width, problem.tokens, head.hidden, wait=True, needs=needed, able=able, problem=problem
            )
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
    elif needed[-1] or targets.selected is not None:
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
        + 6 * (request.divergence is not None)
        + 4 * (request.divergence == "mixture"),
        selected=0 if targets.selected is None else targets.selected.shape[1],
        plain=not uses_kernels(head.hidden),
    )


def operands_of(call: Call) -> list[tuple[Tensor, Tensor, torch.dtype]]:
    """The hidden states and the weights of each forward matmul, and the dtype that it multiplies in."""
    sides = (call.student, call.request.dtype), (call.teacher, call.request.teacher_dtype)
    return [(*pair, dtype) for side, dtype in sides if dtype is not None for pair in terms(side)]


def in_any_layout(call: Call, problem: Problem) -> Problem:
    """With every copy that the operands could need, whatever their strides are and whichever tokens are ignored."""
    probabilities, by_class = (
        call.targets.probabilities,
        (call.student.bias, call.teacher.bias, call.targets.class_weights),
    )
    return problem._replace(
        copied=max([dtype.itemsize + hidden.dtype.itemsize for hidden, _, dtype in operands_of(call)]),
        cast=problem.cast if problem.epilogue else problem.hidden + problem.teacher_hidden,
        copied_target=0 if probabilities is None else 2 * probabilities.dtype.itemsize,
        copied_by_class=sum([each.dtype.itemsize for each in by_class if each is not None]),
    )


def as_laid_out(call: Call, problem: Problem, tokens: Tokens) -> Problem:
    """With the copies that these very operands need."""
    operands, probabilities, copied = operands_of(call), call.targets.probabilities, 0
    if any(tokens.is_copied(hidden, dtype) for hidden, _, dtype in operands):
        copied = max(dtype.itemsize + (x.dtype != dtype or x.dim() > 2) * x.itemsize for x, _, dtype in operands)
    if call.request.max_workspace_bytes is None:  # the other copies matter only to a bound
        return problem._replace(copied=copied)
    problem = in_any_layout(call, problem)._replace(copied=copied)
    if not problem.epilogue:
        problem = problem._replace(cast=sum(w.shape[1] for _, w, dtype in operands if needs_copy(w, dtype)))
    return problem._replace(copied_target=0) if probabilities is None or has_readable_tiles(probabilities) else problem


def least_budget(call: Call, problem: Problem) -> int:
    """What is enough for any call of these shapes and options: on either route, compiled or not, for any labels."""
    problem = problem._replace(tokens=problem.all_tokens)
    routes = [problem._replace(epilogue=epilogue) for epilogue in {False, suits_epilogue(call)}]
    return max(planner.least_workspace(in_any_layout(call, route)) for route in routes)


def plan_of(call: Call, problem: Problem, tokens: Tokens, place: Place, strategy: str | None) -> Plan:
    request, hidden = call.request, call.student.hidden
    budget, counted = request.max_workspace_bytes, planner.rounded_up(tokens.count)
    dtypes = request.dtype, request.teacher_dtype
    widens = any(dtype and dtype.itemsize < 4 and not library_widens(hidden.device, dtype) for dtype in dtypes)
    problem = problem._replace(
        tokens=counted,
        # Only a bound needs the ignored tokens' few bytes. Without them, more batches share a cached plan.
        all_tokens=counted if budget is None else planner.rounded_up(tokens.all),
        classes=place.widest,
        epilogue=bool(place.epilogue),
        widening=WIDENING_BLOCK[hidden.is_cpu] if widens or (problem.fp8 and hidden.is_cpu) else 0,
        ranks=shards.ranks_in(request.process_group),
    )
    if budget is not None:
        planner.check_budget(budget, least_budget(call, problem))
    # Strides may differ between ranks, and plans must not.
    if request.process_group is None:
        problem = as_laid_out(call, problem, tokens)
    elif budget is not None:
        problem = in_any_layout(call, problem)
    if strategy == "keep" and request.strategy is not None and not place.epilogue:  # it was traced for the epilogue
        strategy = "recompute"
    return planner.choose_plan(problem, budget, strategy)


@constant_when_compiling
def default_strategy(group: str | None, *fields: int | str) -> str:
    problem = Problem._make(fields)
    problem = problem._replace(may_keep=problem.epilogue, ranks=shards.ranks_in(group))
    return planner.choose_plan(problem._replace(classes=NOMINAL_SHARD) if group else problem, None).strategy


@constant_when_compiling
def budget_for_ahead(*fields: int | str) -> int | None:
    return planner.budget_for_ahead(Problem._make(fields))


def constants_of(problem: Problem) -> list[int | str]:
    """Ties a compiled graph to these values. A flag that was worked out from a shape may be symbolic too."""
    flags = [(1 if each else 0) if isinstance(each, bool | torch.SymBool) else each for each in problem]
    return [each if isinstance(each, str) else operator.index(each) for each in flags]


def traced_strategy(call: Call, needed: Needed) -> str:
    """The strategy fixes the shapes of what forward saves, so it is chosen without any number that is left open."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    problem, budget, group = problem_of(call, needed), call.request.max_workspace_bytes, call.request.process_group
    if budget is not None and group is not None:
        return "recompute"
    if has_static_value(problem.tokens):
        tokens = planner.rounded_up(operator.index(problem.tokens))
    elif budget is None or problem.tokens <= MANY_TOKENS:
        tokens = MANY_TOKENS
    else:
        return "recompute"
    classes = problem.classes if has_static_value(problem.classes) else call.student.weight.shape[0]
    problem = problem._replace(tokens=tokens, all_tokens=tokens, classes=classes)
    if budget is None:
        return default_strategy(group, *constants_of(problem))
    # It has to fit on whichever route is taken, however the operands lie.
    widening = WIDENING_BLOCK[int(call.student.hidden.is_cpu)]
    problem = problem._replace(epilogue=False, may_keep=False, widening=widening)
    enough = budget_for_ahead(*constants_of(in_any_layout(call, problem)))
    return "ahead" if enough is not None and budget >= enough else "recompute"
