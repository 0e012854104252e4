"""The head inside custom operators, as it runs under `torch.compile` or a dispatch mode.

An operator's outputs need shapes that are known while tracing, when the labels are not. So the strategy is chosen
then, and what it saves is given a row for every token. The rest of the plan is made when the operator runs, as in
eager mode, and goes to backward beside the saved tensors.
"""

import operator
from typing import cast

import torch

from ..core.call import Call, Scores, Tensors, fake_scores, required
from ..core.definition import Step, Traced
from ..core.layout import token_count
from ..core.torch_internals import are_plain, constant_when_compiling, flop_counters
from ..parallel import shards
from . import planner
from .backward import SAVINGS, DenseBackward
from .cards import Card
from .distributed import Place
from .head import Head
from .matmul import widening_block
from .plan import Plan
from .planning import in_any_layout, make_plan, plan_for, problem_of
from .problem import CopyCost, Problem, Schedule, Tile
from .routes import library_route
from .serialised import deserialised, fake_serialised, serialised
from .strategies import GENERAL_STRATEGY, STRATEGIES, Strategy, strategy_named
from .strategies.base import Saved, new_row_statistics, unflattened
from .strategies.gradients import new_gradients
from .tiles import RowStatistics
from .tokens import TakenTokens

# A compiled graph that takes any number of tokens has the strategy that suits this many.
MANY_TOKENS = 2**17
# The operator has room for the tensors of whichever strategy saves the most.
OWN_SLOTS = max(strategy.own_tensor_count for strategy in STRATEGIES)
SAVED = ("plan", "token_indices", "denominator", *RowStatistics._fields, *(f"own_{i}" for i in range(OWN_SLOTS)))


def with_traced_strategy(call: Call[Head]) -> Call[Head]:
    if flop_counters() and are_plain(call.tensors):  # a counter is to see the very call that would run without it
        return call
    return call._replace(request=call.request._replace(traced_strategy=choose_strategy(call)))


def choose_strategy(call: Call[Head]) -> str:
    """The name of the strategy to trace for.

    It must suit every value of a number that the compiler has left symbolic. So a symbolic count of tokens is taken to
    be `MANY_TOKENS`, and a symbolic `vocab_size` to be all of the head's rows. Comparing a symbolic number with a bound
    is allowed: the compiler guards on the answer, and traces again only if that changes.
    """
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    problem, budget, group = problem_of(call), call.request.max_workspace_bytes, call.request.process_group
    if budget is not None and group is not None:  # what fits depends on the widest shard, which is not known yet
        return GENERAL_STRATEGY.name
    if has_static_value(problem.tokens):
        tokens = planner.rounded_up(operator.index(problem.tokens))
    elif budget is None or problem.tokens <= MANY_TOKENS:
        tokens = MANY_TOKENS
    else:  # a strategy that fits the budget at `MANY_TOKENS` might not with more
        return GENERAL_STRATEGY.name
    classes = problem.classes if has_static_value(problem.classes) else call.student.weight.shape[0]
    problem = problem._replace(tokens=tokens, all_tokens=tokens, classes=classes, traced=True)
    if budget is None:
        return default_strategy(group, *constants_of(problem))
    # It has to fit on whichever route is taken, however the operands lie.
    problem = problem._replace(
        route=library_route(call.request), widening_block=widening_block(call.student.hidden.is_cpu)
    )
    name, enough = better_strategy(*constants_of(in_any_layout(call, problem)))
    return name if budget >= enough else GENERAL_STRATEGY.name


def constants_of(fields: tuple[object, ...]) -> tuple[object, ...]:
    """A `Problem` as Python constants, which ties a compiled graph to them. Even a flag may be symbolic."""
    values: list[object] = []
    for each in fields:
        if isinstance(each, bool | torch.SymBool):
            values.append(1 if each else 0)
        elif isinstance(each, int | torch.SymInt):
            values.append(operator.index(each))
        else:
            values.append(constants_of(each) if isinstance(each, tuple) else each)
    return tuple(values)


def problem_from(constants: tuple[object, ...]) -> Problem:
    problem = Problem._make(constants)
    return problem._replace(weight_copy=CopyCost(*problem.weight_copy), card=Card(*problem.card))


@constant_when_compiling
def default_strategy(group: str | None, *constants: object) -> str:
    """While tracing, ranks cannot ask each other. If they choose differently, all take the general strategy."""
    return planner.choose(problem_from(constants)._replace(ranks=shards.ranks_in(group)), None).strategy.name


@constant_when_compiling
def better_strategy(*constants: object) -> tuple[str, int]:
    """The name of the first strategy to beat the general one as the budget grows, and the budget at which it does."""
    strategy, budget = planner.first_better_strategy(problem_from(constants)) or (GENERAL_STRATEGY, 0)
    return strategy.name, budget


def most_classes(call: Call[Head]) -> int:
    """A bound on this rank's classes that needs no word from the other ranks."""
    rows, vocab_size = call.student.weight.shape[0], call.request.vocab_size
    return rows if vocab_size is None else cast(int, torch.sym_min(rows, vocab_size))


def traced_own_tensors(call: Call[Head]) -> Tensors:
    """Empty tensors of the shapes that the graph expects its strategy to save."""
    strategy = strategy_named(required(call.request.traced_strategy))
    return strategy.new_own_tensors(call, token_count(call.student.hidden), most_classes(call))


def for_any_route(found: RowStatistics) -> RowStatistics:
    """With every tensor that some route saves. Which route is taken is known only when the graph runs."""
    if found.assumed_max is not None:
        return found
    return found._replace(assumed_max=found.records.new_zeros(found.records.shape[0], dtype=torch.float32))


def in_slots(plan_tensors: Tensors, saved: Tensors) -> Tensors:
    """As the operator returns them: a tensor or None for each of `SAVED`."""
    return *plan_tensors, *saved, *[None] * (len(SAVED) - len(plan_tensors) - len(saved))


def forward(call: Call[Head]) -> tuple[Scores, Tensors]:
    name = call.request.traced_strategy
    traced = None if name is None else strategy_named(name)
    plan = make_plan(call, traced)
    if traced is not None:
        plan = plan._replace(saved_tokens=token_count(call.student.hidden), saved_classes=most_classes(call))
    SAVINGS.flops = 0
    scores, flat = plan.schedule.strategy(plan).forward(call)
    if traced is not None:
        saved = unflattened(flat)
        own = saved.own if plan.schedule.strategy is traced else traced_own_tensors(call)  # the graph expects them
        flat = Saved(saved.denominator, for_any_route(saved.found), own).flat()
    return scores, in_slots(serialised(plan, call), flat)


def fake_forward(call: Call[Head]) -> tuple[Scores, Tensors]:
    hidden = call.student.hidden
    scores, denominator = fake_scores(call, hidden, for_backward=True)
    found = for_any_route(new_row_statistics(call, library_route(call.request), token_count(hidden)))
    return scores, in_slots(fake_serialised(call), Saved(denominator, found, traced_own_tensors(call)).flat())


def strategy_and_saved(call: Call[Head], slots: Tensors) -> tuple[Strategy, Tensors]:
    """From what the operator saved: the strategy with its plan, and the tensors that its `forward` returned."""
    numbers, indices, *flat = slots
    plan, covers_needs = deserialised(required(numbers), required(indices), call)
    if not covers_needs:  # the graph was traced for other gradients, or for none
        usable = plan.schedule.strategy if plan.schedule.strategy.serves_any_needs else GENERAL_STRATEGY
        plan = plan_for(call, problem_of(call), plan.route, plan.place, plan.tokens, usable)
    saved, strategy = unflattened(flat), plan.schedule.strategy
    return strategy(plan), saved._replace(own=saved.own[: strategy.own_tensor_count]).flat()


def from_eager(step: Step[Head], call: Call[Head], saved: Tensors) -> Tensors:
    """What `forward` would have saved, from what an eager step did."""
    assert isinstance(step, Strategy)
    return in_slots(serialised(step.plan, call), saved)


def backward(call: Call[Head], slots: Tensors, dscores: Scores) -> Tensors:
    strategy, saved = strategy_and_saved(call, slots)
    SAVINGS.flops = 0
    return strategy.backward(call, saved, dscores)


def flops(call: Call[Head], slots: Tensors, dscores: Scores | None) -> int:
    if are_plain(slots):
        strategy, _ = strategy_and_saved(call, slots)
        return strategy.flops(call, dscores) - SAVINGS.flops  # the counter asks just after the operator has run
    # Fake tensors have no labels and no plan. So every token counts, and the tiles' sizes do not matter.
    tokens, classes = token_count(call.student.hidden), most_classes(call)
    schedule = Schedule(strategy_named(call.request.traced_strategy or GENERAL_STRATEGY.name), Tile(0, 0), None)
    place = Place(first_class=0, classes=classes, vocabulary=classes, widest=classes)
    route, taken = library_route(call.request), TakenTokens(tokens)
    plan = Plan(schedule, route, DenseBackward, DenseBackward, place, taken, False, tokens, classes)
    return schedule.strategy(plan).flops(call, dscores)


TRACED = Traced(
    saved=SAVED,
    forward=forward,
    backward=backward,
    fake_forward=fake_forward,
    fake_backward=new_gradients,
    from_eager=from_eager,
    prepare=with_traced_strategy,
    flops=flops,
    waits_for_device=True,  # to count the tokens
)
