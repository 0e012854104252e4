"""Statistics in forward, gradient in backward: three passes, and right in every mode of PyTorch."""

from typing import Any, NamedTuple

import torch

from ..core import selection
from ..core.backend import backend_for
from ..core.call import (
    Call,
    Logits,
    Scores,
    accumulator_dtype,
    batch_of,
    new_records,
    new_results,
    new_total,
    scores_of,
    upstream_of,
)
from ..core.checks import check_values
from ..core.layout import gradient_like, token_count
from ..core.operators import Definition, Needed, Operator
from ..kernels.arguments import Gradients, PerToken
from ..kernels.features import mixing
from ..kernels.tiling import NARROW_CLASSES
from ..parallel import shards
from . import composite

NO_RESULTS = PerToken()


class State(NamedTuple):
    denominator: Any = None
    records: Any = None
    first_class: Any = None
    vocabulary: Any = None
    selected_logits: Any = None


def has_records(call: Call, needed: Needed) -> bool:
    """For narrow rows, gathering the statistics again moves fewer bytes than saving them."""
    request = call.request
    if request.process_group is not None or request.divergence == "mixture" or call.targets.selected is not None:
        return True
    return call.student.logits.shape[-1] > NARROW_CLASSES and True in needed


def sharded_forward(call: Call, needed: Needed) -> tuple[Scores, State]:
    rows, features, tokens = call.student.logits, call.features, token_count(call.student.logits)
    shard = shards.locate(call, rows.shape[-1], tokens, rows, wait=False)
    first_class, vocabulary = shard.first_class.clone(), shard.vocabulary
    check_values(call.targets, vocabulary, call.objective.ignore_index)
    batch, backend = batch_of(call.targets, rows, call.teacher.logits, first_class, vocabulary), backend_for(rows)
    results, known = new_results(rows, tokens, call.request, share=call.normalizer is None), None
    for sweep in (features, mixing(features)) if features.mixture else (features,):
        records, last = new_records(rows, features, tokens), sweep.mixing or not sweep.mixture
        backend.row_pass(batch, call.objective, sweep, known=known, records=records)
        shards.complete(records, batch, call, sweep, known, results if last else None)
        known = records
    total = new_total(results, call, True)
    if total.loss is not None:
        backend.reduce(total, results)
    return with_selected(
        call, scores_of(results, total.loss), State(total.denominator, records, first_class, vocabulary)
    )


def with_selected(call: Call, scores: Scores, state: State) -> tuple[Scores, State]:
    if (classes := call.targets.selected) is None:
        return scores, state
    logits = selection.gathered(call.student.logits, classes, state.first_class)
    shards.all_reduce(logits, call.request.process_group)
    selected_centred, centred_lse = selection.scaled(
        logits, classes, state.records, batch_of(call.targets, None, None), call
    )
    return scores._replace(selected_centred=selected_centred, centred_lse=centred_lse), state._replace(
        selected_logits=logits
    )


def forward(call: Call, needed: Needed) -> tuple[Scores, State]:
    if call.request.process_group is not None:
        return sharded_forward(call, needed)
    rows, targets, objective, features = call.student.logits, call.targets, call.objective, call.features
    check_values(targets, rows.shape[-1], objective.ignore_index)
    batch, backend, tokens, known = (
        batch_of(targets, rows, call.teacher.logits),
        backend_for(rows),
        token_count(rows),
        None,
    )
    results = new_results(rows, tokens, call.request, share=call.normalizer is None)
    total, records = new_total(results, call, True in needed), None
    if has_records(call, needed):
        records = new_records(rows, features, tokens)
    if features.mixture:
        known = new_records(rows, features, tokens)
        backend.row_pass(batch, objective, features, records=known)
        features = mixing(features)
    backend.row_pass(batch, objective, features, known=known, records=records, results=results, total=total)
    return with_selected(call, scores_of(results, total.loss), State(total.denominator, records))


def fake_forward(call: Call, needed: Needed) -> tuple[Scores, State]:
    rows, classes, tokens = call.student.logits, call.targets.selected, token_count(call.student.logits)
    results, dtype = new_results(rows, tokens, call.request), accumulator_dtype(rows)
    sharded = call.request.process_group is not None
    total = new_total(results, call, sharded or True in needed)
    records = new_records(rows, call.features, tokens) if has_records(call, needed) else None
    place = [rows.new_empty((), dtype=torch.int64) if sharded else None for _ in range(2)]
    if classes is None:
        return scores_of(results, total.loss), State(total.denominator, records, *place)
    selected_centred, logits = (torch.empty_like(classes, dtype=dtype) for _ in range(2))
    return scores_of(results, None, selected_centred, rows.new_empty(tokens, dtype=dtype)), State(
        None, records, *place, logits
    )  # type: ignore[call-arg]


def new_gradients(call: Call, needed: Needed, eager: bool = False) -> Gradients:
    rows, for_logits = call.student.logits, None
    if needed[0] and eager and call.request.inplace:
        torch.autograd.graph.increment_version(rows)
        for_logits = rows.detach()
    elif needed[0]:
        for_logits = gradient_like(rows, eager)
    return Gradients(for_logits, gradient_like(call.targets.probabilities, eager) if needed[1] else None)


def backward(call: Call, state: State, dscores: Scores, needed: Needed, eager: bool) -> Gradients:
    rows, targets, request = call.student.logits, call.targets, call.request
    if (state.records is None and has_records(call, needed)) or (state.denominator is None and request.reduced):
        _, state = forward(call, needed)  # traced when no gradient was needed
    batch = batch_of(targets, rows, call.teacher.logits, state.first_class, state.vocabulary)
    upstream, gradients = upstream_of(dscores, state.denominator, request), new_gradients(call, needed, eager)
    backend_for(rows).row_pass(
        batch, call.objective, call.features, known=state.records, upstream=upstream, gradients=gradients
    )
    if dscores.selected_centred is not None:
        entries = selection.gradient_entries(
            state.selected_logits, targets.selected, dscores.selected_centred, state.records, upstream, batch, call
        )
        selection.overwrite(gradients.logits, entries, state.first_class)
    return gradients


OPERATOR = Operator(
    Definition("logits", Logits, State, forward, backward, fake_forward, new_gradients, composite.score)
)
