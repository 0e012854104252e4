"""Statistics in forward, gradient in backward: three passes over memory, and right in every mode of PyTorch."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import selection
from ..core.backend import backend_for
from ..core.call import (
    Call,
    Logits,
    Scores,
    Tensors,
    accumulator_dtype,
    batch_of,
    fake_scores,
    new_records,
    new_results,
    new_total,
    required,
    scores_of,
    upstream_of,
)
from ..core.checks import check_values
from ..core.definition import Step, Traced
from ..core.layout import gradient_like, token_count
from ..kernels.arguments import Batch, Gradients
from ..kernels.tiling import NARROW_CLASSES
from ..parallel import shards
from .passes import row_statistics


class SavedStatistics(NamedTuple):
    denominator: Tensor | None = None
    records: Tensor | None = None
    # Of a vocabulary shard, as 0-d tensors:
    first_class: Tensor | None = None
    vocabulary: Tensor | None = None
    selected_logits: Tensor | None = None


def saves_records(call: Call[Logits]) -> bool:
    """For narrow rows, backward gathers the statistics again, which moves fewer bytes than saving them."""
    request = call.request
    if request.process_group is not None or request.divergence == "mixture" or call.targets.selected is not None:
        return True
    return call.student.logits.shape[-1] > NARROW_CLASSES and len(call.needs) > 0


def saves_denominator(call: Call[Logits]) -> bool:
    return len(call.needs) > 0 or call.request.process_group is not None


def whole_batch(call: Call[Logits], first_class: Tensor | None = None, vocabulary: Tensor | None = None) -> Batch:
    teacher_logits = None if call.teacher is None else call.teacher.logits
    return batch_of(call.targets, call.student.logits, teacher_logits, first_class, vocabulary)


class TwoStep(Step[Logits]):
    """With `overwrites_logits`, the gradient takes the logits' place. With `may_offset`, it may start inside its
    storage, so as to be aligned as they are. A custom operator is allowed neither.
    """

    def __init__(self, overwrites_logits: bool = False, may_offset: bool = True) -> None:
        self.overwrites_logits, self.may_offset = overwrites_logits, may_offset

    def forward(self, call: Call[Logits]) -> tuple[Scores, SavedStatistics]:
        logits, targets, group = call.student.logits, call.targets, call.request.process_group
        tokens, first_class, vocabulary = token_count(logits), None, None
        if group is not None:
            first_class, vocabulary = shards.locate_without_waiting(call, logits)
        check_values(targets, logits.shape[-1] if vocabulary is None else vocabulary, call.objective.ignore_index)

        results = new_results(logits, tokens, call.request, share=call.normalizer is None)
        total = new_total(results, call, saves_denominator(call))
        records = new_records(logits, call.features, tokens) if saves_records(call) else None
        batch = whole_batch(call, first_class, vocabulary)
        row_statistics(batch, call, records, results, total)

        scores, selected_logits = scores_of(results, total.loss), None
        if targets.selected is not None:
            selected_logits = selection.logits_of(logits, targets.selected, first_class)
            shards.all_reduce(selected_logits, group)
            centred, lse = selection.centred_scores(
                selected_logits, targets.selected, required(records), batch_of(targets, None, None), call
            )
            scores = scores._replace(selected_centred=centred, centred_lse=lse)
        return scores, SavedStatistics(total.denominator, records, first_class, vocabulary, selected_logits)

    def backward(self, call: Call[Logits], saved: Tensors, dscores: Scores) -> Gradients:
        found = SavedStatistics(*saved)
        lacks_records = found.records is None and saves_records(call)
        if lacks_records or (found.denominator is None and call.request.reduced):
            # Forward was speculative, or was traced when no gradient was needed.
            _, found = self.forward(call)
        batch = whole_batch(call, found.first_class, found.vocabulary)
        upstream, gradients = upstream_of(dscores, found.denominator, call.request), self.new_gradients(call)
        backend_for(call.student.logits).row_pass(
            batch, call.objective, call.features, known=found.records, upstream=upstream, gradients=gradients
        )
        if dscores.selected_centred is not None:
            logits, classes = required(found.selected_logits), required(call.targets.selected)
            entries = selection.gradient_entries(
                logits, classes, dscores.selected_centred, required(found.records), upstream, batch, call
            )
            selection.overwrite(required(gradients.logits), entries, found.first_class)
        return gradients

    def new_gradients(self, call: Call[Logits]) -> Gradients:
        logits, dlogits, dprobabilities = call.student.logits, None, None
        if "logits" in call.needs and self.overwrites_logits:
            torch.autograd.graph.increment_version(logits)
            dlogits = logits.detach()
        elif "logits" in call.needs:
            dlogits = gradient_like(logits, self.may_offset)
        if "probabilities" in call.needs:
            dprobabilities = gradient_like(required(call.targets.probabilities), self.may_offset)
        return Gradients(dlogits, dprobabilities)


def fake_forward(call: Call[Logits]) -> tuple[Scores, SavedStatistics]:
    logits, selected = call.student.logits, call.targets.selected
    scores, denominator = fake_scores(call, logits, saves_denominator(call))
    records = new_records(logits, call.features, token_count(logits)) if saves_records(call) else None
    saved = SavedStatistics(denominator, records)
    if call.request.process_group is not None:
        first_class, vocabulary = (logits.new_empty((), dtype=torch.int64) for _ in range(2))
        saved = saved._replace(first_class=first_class, vocabulary=vocabulary)
    if selected is not None:
        saved = saved._replace(selected_logits=torch.empty_like(selected, dtype=accumulator_dtype(logits)))
    return scores, saved


IN_CUSTOM_OPERATOR = TwoStep(may_offset=False)
TRACED = Traced(
    saved=SavedStatistics._fields,
    forward=IN_CUSTOM_OPERATOR.forward,
    backward=IN_CUSTOM_OPERATOR.backward,
    fake_forward=fake_forward,
    fake_backward=IN_CUSTOM_OPERATOR.new_gradients,
    from_eager=lambda step, call, saved: SavedStatistics(*saved),
)
