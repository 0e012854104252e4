"""The head inside custom operators, as it runs under `torch.compile` or a dispatch mode.

An operator's outputs need shapes that are known while tracing, when the labels are not. So the strategy is chosen
then, and what it saves is given a row for every token. The rest of the plan is made when the operator runs, as in
eager mode, and goes to backward beside the saved tensors.
"""

import operator
from typing import cast

import torch

from ..core.call import Call, Scores, Tensors, new_results, new_total, required, scores_of
from ..core.definition import Step, Traced
from ..core.layout import token_count
from ..core.torch_internals import are_plain, constant_when_compiling, flop_counters
from ..parallel import shards
from . import planner
from .distributed import Place
from .head import Head
from .matmul import widening_block
from .plan import Plan
from .planning import in_any_layout, make_plan, plan_for, problem_of
from .problem import Problem, Schedule, Tile
from .routes import GENERAL_ROUTE, preferred_route
from .serialised import deserialised, fake_serialised, serialised
from .strategies import GENERAL_STRATEGY, STRATEGIES, Strategy, strategy_named
from .strategies.base import Saved, new_row_statistics, unflattened
from .strategies.gradients import new_gradients
from .tiles import RowStatistics
from .tokens import TakenTokens

# A compiled graph that takes any number of tokens has the strategy that suits this many.
MANY_TOKENS = 2**17
# While tracing, ranks cannot see each other's widths and must agree all the same. So all take a shard of this width.
NOMINAL_SHARD = 32768
# The operator has room for the tensors of whichever strategy saves the most.
OWN_SLOTS = max(strategy.own_tensor_count for strategy in STRATEGIES)
SAVED = ("plan", "token_indices", "denominator", *RowStatistics._fields, *(f"own_{i}" for i in range(OWN_SLOTS)))


def with_traced_strategy(call: Call[Head]) -> Call[Head]:
    if flop_counters() and are_plain(call.tensors):  # a counter is to see the very call that would run without it
        return call
    return call._replace(request=call.request._replace(traced_strategy=choose_strategy(call)))


def choose_strategy(call: Call[Head]) -> str:
    """The name of the strategy to trace for. It may not depend on any number that the compiler has left symbolic."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    problem, budget, group = problem_of(call), call.request.max_workspace_bytes, call.request.process_group
    if budget is not None and group is not None:
        return GENERAL_STRATEGY.name
    if has_static_value(problem.tokens):
        tokens = planner.rounded_up(operator.index(problem.tokens))
    elif budget is None or problem.tokens <= MANY_TOKENS:
        tokens = MANY_TOKENS
    else:
        return GENERAL_STRATEGY.name
    classes = problem.classes if has_static_value(problem.classes) else call.student.weight.shape[0]
    problem = problem._replace(tokens=tokens, all_tokens=tokens, classes=classes, traced=True)
    if budget is None:
        return default_strategy(group, *constants_of(problem))
    # It has to fit on whichever route is taken, however the operands lie.
    problem = problem._replace(route=GENERAL_ROUTE, widening_block=widening_block(call.student.hidden.is_cpu))
    name, enough = better_strategy(*constants_of(in_any_layout(call, problem)))
    return name if budget >= enough else GENERAL_STRATEGY.name


def constants_of(problem: Problem) -> list[object]:
    """Its fields as plain values, which ties a compiled graph to them. Even a flag may be symbolic."""
    flags = [(1 if each else 0) if isinstance(each, bool | torch.SymBool) else each for each in problem]
    return [each if isinstance(each, str | type) else operator.index(each) for each in flags]


@constant_when_compiling
def default_strategy(group: str | None, *fields: object) -> str:
    problem = Problem._make(fields)._replace(ranks=shards.ranks_in(group))
    return planner.choose(problem._replace(classes=NOMINAL_SHARD) if group else problem, None).strategy.name


@constant_when_compiling
def better_strategy(*fields: object) -> tuple[str, int]:
    """The name of the strategy to take with an ample budget, and how many bytes are ample."""
    strategy, budget = planner.first_better_strategy(Problem._make(fields)) or (GENERAL_STRATEGY, 0)
    return strategy.name, budget


def most_classes(call: Call[Head]) -> int:
    """A bound on this rank's classes that needs no word from the other ranks."""
    rows, vocab_size = call.student.weight.shape[0], call.request.vocab_size
    return rows if vocab_size is None else cast(int, torch.sym_min(rows, vocab_size))


def traced_buffers(call: Call[Head]) -> Saved:
    """Empty tensors of the shapes that the graph expects forward to save, but for the denominator."""
    route, tokens = preferred_route(call), token_count(call.student.hidden)
    own = strategy_named(required(call.request.traced_strategy)).new_own_tensors(
        call, route, tokens, most_classes(call)
    )
    return Saved(None, new_row_statistics(call, route, tokens), own)


def in_slots(plan_tensors: Tensors, saved: Tensors) -> Tensors:
    """As the operator returns them: a tensor or None for each of `SAVED`."""
    return *plan_tensors, *saved, *[None] * (len(SAVED) - len(plan_tensors) - len(saved))


def forward(call: Call[Head]) -> tuple[Scores, Tensors]:
    name = call.request.traced_strategy
    traced = None if name is None else strategy_named(name)
    plan = make_plan(call, traced)
    if traced is not None:
        plan = plan._replace(saved_tokens=token_count(call.student.hidden), saved_classes=most_classes(call))
    scores, flat = plan.schedule.strategy(plan).forward(call)
    if traced is not None and plan.route is not preferred_route(call):
        flat = with_unused_buffers(call, unflattened(flat), plan.schedule.strategy is traced).flat()
    return scores, in_slots(serialised(plan, call), flat)


def with_unused_buffers(call: Call[Head], saved: Saved, kept_strategy: bool) -> Saved:
    """Where the head's address ruled out the traced route, the graph still expects the tensors that it would save."""
    route, records = preferred_route(call), saved.found.records
    assumed_max = route.new_assumed_max(records)
    found = saved.found._replace(assumed_max=None if assumed_max is None else assumed_max.zero_())
    return Saved(saved.denominator, found, saved.own if kept_strategy else traced_buffers(call).own)


def fake_forward(call: Call[Head]) -> tuple[Scores, Tensors]:
    hidden, buffers = call.student.hidden, traced_buffers(call)
    results = new_results(hidden, token_count(hidden), call.request)
    total = new_total(results, call, for_backward=True)
    scores = scores_of(results, total.loss)
    if buffers.found.selected_logits is not None:
        centred, lse = torch.empty_like(buffers.found.selected_logits), torch.empty_like(required(results.lse))
        scores = scores._replace(selected_centred=centred, centred_lse=lse)
    return scores, in_slots(fake_serialised(call), buffers._replace(denominator=total.denominator).flat())


def strategy_and_saved(call: Call[Head], slots: Tensors) -> tuple[Strategy, Tensors]:
    """The inverse of `serialise`."""
    numbers, indices, *flat = slots
    plan, covers_needs = deserialised(required(numbers), required(indices), call)
    if not covers_needs:  # the graph was traced for other gradients, or for none
        plan = plan_for(call, problem_of(call), plan.route, plan.place, plan.tokens, GENERAL_STRATEGY)
    saved, strategy = unflattened(flat), plan.schedule.strategy
    return strategy(plan), saved._replace(own=saved.own[: strategy.own_tensor_count]).flat()


def serialise(step: Step[Head], call: Call[Head], saved: Tensors) -> Tensors:
    assert isinstance(step, Strategy)
    return in_slots(serialised(step.plan, call), saved)


def backward(call: Call[Head], slots: Tensors, dscores: Scores) -> Tensors:
    strategy, saved = strategy_and_saved(call, slots)
    return strategy.backward(call, saved, dscores)


def flops(call: Call[Head], slots: Tensors, dscores: Scores | None) -> int:
    if are_plain(slots):
        strategy, _ = strategy_and_saved(call, slots)
        return strategy.flops(call, dscores)
    # Fake tensors have no labels and no plan. So every token counts, and the tiles' sizes do not matter.
    tokens, classes = token_count(call.student.hidden), most_classes(call)
    schedule = Schedule(strategy_named(call.request.traced_strategy or GENERAL_STRATEGY.name), Tile(0, 0), None)
    place = Place(first_class=0, classes=classes, vocabulary=classes, widest=classes)
    plan = Plan(schedule, preferred_route(call), place, TakenTokens(tokens), False, tokens, classes)
    return schedule.strategy(plan).flops(call, dscores)


TRACED = Traced(
    saved=SAVED,
    forward=forward,
    backward=backward,
    fake_forward=fake_forward,
    fake_backward=new_gradients,
    serialise=serialise,
    prepare=with_traced_strategy,
    flops=flops,
    waits_for_device=True,  # to count the tokens
)
