"""The linear head as a differentiable operator: planning a call, and what passes from forward to backward."""

from typing import Any, NamedTuple

import torch

from ..core import selection
from ..core.backend import backend_for
from ..core.call import (
    Call,
    Head,
    Scores,
    accumulator_dtype,
    new_records,
    new_results,
    new_total,
    scores_of,
    upstream_of,
)
from ..core.checks import check_values
from ..core.layout import token_count
from ..core.operators import Definition, Flat, Needed, Operator
from ..core.torch_internals import are_plain
from ..kernels.arguments import PerToken, Upstream
from . import planner, strategies
from .plans import STRATEGIES, padded, stages_weight_gradient
from .precision import headroom, strict_sums
from .problem import most_classes, place_of, plan_of, problem_of
from .routes import Epilogue, Library, Rows, suits_epilogue
from .strategies import BY_CLASS, EVERY_TOKEN, new_sums, present
from .tiles import Place, Tiles, terms
from .tokens import Tokens


class Decisions(NamedTuple):
    """What forward has learnt or chosen, as integers that stay on the host."""

    tokens: int
    masked: int
    strategy: int
    needs: int  # a bit for each of `Needed`
    first_class: int
    vocabulary: int
    widest: int
    classes: int
    epilogue: int


class State(NamedTuple):
    """In shapes that do not depend on the labels, except where nothing is being traced."""

    denominator: Any
    decisions: Any
    order: Any
    records: Any
    assumed_max: Any
    selected_logits: Any
    kept: Any
    # Of "ahead": the upstream gradient that the sums were made at, and those sums.
    made_at: Any
    dhidden: Any
    dweight: Any
    dbias: Any
    dadapter_hidden: Any
    dadapter_weight: Any

    @property
    def sums(self) -> Head:
        return Head(self.dhidden, self.dweight, self.dbias, self.dadapter_hidden, self.dadapter_weight)

    def rows(self, count: int) -> Rows:
        return Rows(self.records, self.assumed_max, self.selected_logits).of(slice(0, count))


def new_state(call: Call, needed: Needed, strategy: str | None, tokens: int, kept: torch.dtype) -> State:
    """`tokens` is the length of the large buffers."""
    hidden, classes, every = call.student.hidden, most_classes(call), token_count(call.student.hidden)
    dtype, ahead, selected_centred = accumulator_dtype(hidden), strategy == "ahead", call.targets.selected
    return State(
        None, None, hidden.new_zeros(every, dtype=torch.int64), new_records(hidden, call.features, every).zero_(),
        hidden.new_zeros(every, dtype=dtype) if suits_epilogue(call) else None,
        None if selected_centred is None else torch.zeros_like(selected_centred, dtype=dtype),
        hidden.new_empty((tokens, padded(classes)), dtype=kept) if strategy == "keep" else None,
        hidden.new_empty((), dtype=dtype) if ahead else None,
        *(new_sums(call.student, tokens, classes, Head(*needed[:-1])) if ahead else Head()),
    )  # fmt: skip


@strict_sums
def forward(call: Call, needed: Needed) -> tuple[Scores, State]:
    request, hidden = call.request, call.student.hidden
    place = place_of(call, needed)
    check_values(call.targets, place.vocabulary, call.objective.ignore_index)
    tokens = Tokens.of(call)
    plan = plan_of(call, problem_of(call, needed), tokens, place, request.strategy)
    tiles = Tiles(call, tokens, place, plan, plan.forward)
    route = (Epilogue if place.epilogue else Library)(tiles)
    traced = request.strategy is not None
    kept_dtype: Any = torch.bfloat16 if traced or place.epilogue else request.logits_dtype
    state = new_state(
        call, needed, request.strategy or plan.strategy, tokens.all if traced else tokens.count, kept_dtype
    )
    results, found = new_results(hidden, tokens.count, request, share=call.normalizer is None), state.rows(tokens.count)
    if plan.strategy == "ahead":
        state = state._replace(made_at=headroom(call._replace(targets=tokens.targets), tokens.counted))
        strategies.forward_ahead(route, found, results, state.sums, state.made_at)
    else:
        kept = state.kept[: tokens.count, : place.classes] if plan.strategy == "keep" else None
        strategies.forward_statistics(route, found, results, kept)

    total, selected_centred = new_total(results, call, True), (None, None)
    if total.loss is not None:
        backend_for(hidden).reduce(total, results)
        results = results._replace(loss=None, share=None)
    if found.selected_logits is not None:
        selected_centred = selection.scaled(
            found.selected_logits, tokens.targets.selected, found.records, tiles.batch(EVERY_TOKEN), call
        )  # type: ignore[assignment]
    results = PerToken(**{name: tokens.put_back(each, -(name == "argmax")) for name, each in results._asdict().items()})
    if tokens.order is not None:
        state.order[: tokens.count] = tokens.order
    needs = sum(need << bit for bit, need in enumerate(needed))
    decisions = Decisions(tokens.count, tokens.counted is not None, STRATEGIES.index(plan.strategy), needs, *place)
    state = state._replace(denominator=total.denominator, decisions=torch.tensor(decisions, device="cpu"))
    return scores_of(results, total.loss, *map(tokens.put_back, selected_centred)), state


def fake_forward(call: Call, needed: Needed) -> tuple[Scores, State]:
    hidden, tokens = call.student.hidden, token_count(call.student.hidden)
    results, state = (
        new_results(hidden, tokens, call.request),
        new_state(call, needed, call.request.strategy, tokens, torch.bfloat16),
    )
    total = new_total(results, call, True)
    selected_centred = (
        ()
        if state.selected_logits is None
        else (torch.empty_like(state.selected_logits), torch.empty_like(results.lse))
    )
    decisions = torch.empty(
        len(Decisions._fields), dtype=torch.int64, device="meta" if hidden.device.type == "meta" else "cpu"
    )
    return scores_of(results, total.loss, *selected_centred), state._replace(
        denominator=total.denominator, decisions=decisions
    )


def new_gradients(call: Call, needed: Needed) -> Flat:
    tensors = zip((*call.student, call.targets.probabilities), needed, strict=True)
    return [each.new_empty(each.shape) if need else None for each, need in tensors]


def way_back(decisions: Decisions, dscores: Scores, needed: Needed) -> str:
    """The strategy of forward, or "recompute" if what arrives is not what that prepared for."""
    strategy = STRATEGIES[decisions.strategy]
    prepared = all(decisions.needs >> bit & 1 for bit, need in enumerate(needed) if need)
    only_scales = prepared and dscores.logsumexp is None and dscores.entropy is None
    if (strategy == "ahead" and not only_scales) or (decisions.epilogue and dscores.entropy is not None):
        return "recompute"
    return strategy


@strict_sums
def backward(call: Call, state: State, dscores: Scores, needed: Needed, eager: bool) -> Flat:
    decisions, gradients = Decisions(*state.decisions.tolist()), new_gradients(call, needed)
    if decisions.tokens == 0:
        return [None if each is None else each.zero_() for each in gradients]
    out, place = Head(*gradients[:-1]), Place(**{name: getattr(decisions, name) for name in Place._fields})
    for name in present(out, BY_CLASS) if place.classes < len(call.student.weight) else ():
        getattr(out, name)[place.classes :] = 0
    tokens = Tokens(
        call, state.order[: decisions.tokens] if decisions.tokens < len(state.order) else None, bool(decisions.masked)
    )
    upstream = Upstream(
        *[
            tokens.taken(each) if each is not None and each.dim() else each
            for each in upstream_of(dscores, state.denominator, call.request)
        ]
    )
    strategy, planned = way_back(decisions, dscores, needed), STRATEGIES[decisions.strategy]
    problem = problem_of(call, needed)
    plan = plan_of(
        call, problem, tokens, place, planned if planned in planner.possible_strategies(problem) else "recompute"
    )
    if strategy == "ahead":
        tiles = Tiles(call, tokens, place, plan._replace(casts_once=False), plan.forward)
        strategies.backward_ahead(tiles, upstream, state.sums, state.made_at, out)
        return gradients
    if plan.backward is None:  # traced when other gradients were needed
        plan = plan_of(call, problem, tokens, place, "recompute")
    assert plan.backward is not None
    tiles = Tiles(call._replace(targets=tokens.targets), tokens, place, plan, plan.backward)
    route = (Epilogue if place.epilogue and dscores.entropy is None else Library)(tiles)
    # `.data`, so that autograd does not take the writing of a label's entry, the same each time, for an error.
    kept = state.kept.data[: tokens.count, : place.classes] if strategy == "keep" else None
    staged = stages_weight_gradient(problem._replace(tokens=tokens.count), plan.backward)
    dprobabilities = None if gradients[-1] is None else gradients[-1].flatten(0, -2)
    strategies.backward_from_tiles(
        route,
        state.rows(tokens.count),
        upstream,
        tokens.taken(dscores.selected_centred),
        kept,
        staged,
        out,
        dprobabilities,
    )
    return gradients


def flops(call: Call, state: State, needed: Needed, dscores: Scores | None) -> int:
    """Of forward, or of backward if given what arrives there."""
    if are_plain((state.decisions,)):
        decisions = Decisions(*state.decisions.numpy().tolist())
    else:  # fake tensors: every token counts
        classes = most_classes(call)
        strategy = STRATEGIES.index(call.request.strategy or "recompute")
        decisions = Decisions(
            token_count(call.student.hidden), 0, strategy, -1, 0, classes, classes, classes, suits_epilogue(call)
        )
    sides = (call.student,) if call.teacher.hidden is None else (call.student, call.teacher)
    logits = sum(weight.shape[1] for side in sides for _, weight in terms(side))
    both = sum(each.shape[-1] for each, need in zip(call.student, needed, strict=False) if need and each.dim() > 1)
    if dscores is None:
        depth = logits + both * (STRATEGIES[decisions.strategy] == "ahead")
    else:
        depth = {"ahead": 0, "keep": both, "recompute": logits + both}[way_back(decisions, dscores, needed)]
    return 2 * decisions.tokens * decisions.classes * depth


def no_composite(call: Call) -> Scores:
    raise NotImplementedError(
        "the linear head has no second derivative, and does not support torch.func or forward-mode AD"
    )


OPERATOR = Operator(
    Definition("linear", Head, State, forward, backward, fake_forward, new_gradients, no_composite, flops)
)
