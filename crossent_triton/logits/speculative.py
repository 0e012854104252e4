"""The gradient written in forward, for the upstream gradient last seen: two passes instead of three.

The upstream gradient is rarely 1, but it rarely changes. Backward compares it with the guess on the device,
and makes the gradient again if they differ. All of that is on the device, so a CUDA graph can replay it.
`kernels/speculation.py` is the other half.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import saving
from ..core.backend import kernels
from ..core.call import Call, Scores, batch_of, new_records, new_results, scores_of
from ..core.checks import check_values
from ..core.layout import gradient_like, token_count
from ..core.operators import Flat, Operator, differentiable_outputs
from ..core.torch_internals import is_plain_eager
from ..kernels.arguments import Verify
from ..kernels.features import mixing

Speculate = Callable[[Call], tuple[Scores, Tensor, Verify]]
ONLY_THE_LOGITS = (True, False)
# By device and kind of loss, so that a model's different heads do not spoil each other's guess.
latest_upstream: dict[tuple[Any, ...], Tensor] = {}


def latest_for(device: torch.device, *kind: Any) -> Tensor:
    if (latest := latest_upstream.get((device, kind))) is None:
        latest = latest_upstream[device, kind] = torch.ones(2, dtype=torch.float32, device=device)
    return latest


def speculate_rows(call: Call) -> tuple[Scores, Tensor, Verify]:
    rows, targets, objective, features = call.student.logits, call.targets, call.objective, call.features
    classes, tokens, normalizer, known = rows.shape[-1], token_count(rows), call.normalizer, None
    check_values(targets, classes, objective.ignore_index)
    batch, launches = batch_of(targets, rows, call.teacher.logits), kernels()
    if normalizer is None and targets.labels is None:
        normalizer = float(tokens)
    if features.mixture:
        known = new_records(rows, features, tokens)
        launches.row_pass(batch, objective, features, records=known)
        features = mixing(features)
    latest, gradient = latest_for(rows.device, classes, call.request.divergence), gradient_like(rows, True)
    results = new_results(rows, tokens, call.request, False, False)
    loss, verify = launches.speculate(batch, objective, features, latest, normalizer, gradient, known, None, results)
    return scores_of(results, loss), gradient, verify


class Speculative(torch.autograd.Function):
    """A scalar loss, of logits that alone need a gradient. `operator` is the same loss in two steps."""

    @staticmethod
    def forward(ctx: Any, speculate: Speculate, operator: Operator, call: Call, logits: Tensor) -> Flat:
        scores, *ctx.unverified = speculate(call)
        ctx.speculate, ctx.operator, ctx.objective, ctx.request = speculate, operator, call.objective, call.request
        saving.save(ctx, (*call.student, *call.targets, *call.teacher))
        return differentiable_outputs(ctx, scores, call.request)

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None, *detached: None) -> Flat:
        # Autograd takes over a buffer without a copy only if nothing else refers to it.
        tensors, unverified, ctx.unverified = saving.restore(ctx), ctx.unverified, None
        if dloss is None:
            return None, None, None, None
        ordinary = not torch.is_grad_enabled() and is_plain_eager((dloss,))
        if unverified is None or not ordinary:
            call = ctx.operator.call_of(tensors, ctx.objective, ctx.request)
            if not ordinary:
                state = ctx.operator.definition.state()
                return None, None, None, ctx.operator.gradients(call, state, Scores(dloss), ONLY_THE_LOGITS, False)[0]
            _, *unverified = ctx.speculate(call)  # a second backward
        gradient, verify = unverified
        verify(dloss)
        return None, None, None, gradient
