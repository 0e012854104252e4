"""Statistics in forward, gradient in backward: three passes, and right in every mode of PyTorch."""

from typing import Any

import torch
from torch import Tensor

from . import native, sharding
from .backend import rows_for
from .checks import check_label_range
from .kernels.arguments import Batch, Gradients, PerToken, Upstream
from .kernels.tiling import NARROW_CLASSES
from .layout import gradient_like, token_count
from .modes import Outputs, is_plain_eager, operator, refuse_second_derivative, save_for_backward, unwrapped
from .request import Request, new_records, new_results, unpacked


def batch_of(logits: Tensor, target: Tensor, weight: Tensor | None, first_class: Tensor | None = None) -> Batch:
    soft = target.is_floating_point()
    return Batch(logits, None if soft else target, target if soft else None, weight, first_class)


def reduced_outputs(
    results: PerToken, normalizer: Tensor | None, request: Request, like: Tensor, fake: bool = False
) -> Outputs:
    """The loss, log_probs, logsumexp, entropy and argmax, then the denominator."""
    loss, denominator = results.loss, None
    if request.reduced:
        loss, denominator = results.loss.new_empty(()), results.loss.new_empty(())
        if not fake:
            divisor = 1.0 if request.reduction == "sum" else normalizer
            rows_for(like).reduce(loss, results.loss, divisor, results.weight, denominator)
    return loss, *results[2:], denominator


def upstream_of(gradients: tuple[Tensor | None, ...], denominator: Tensor, request: Request) -> Upstream:
    """From the gradients of the first four of `reduced_outputs`."""
    # A tracing compiler may send gradients for outputs that were not asked for, or that are detached.
    wanted = (
        request.reduction is not None,
        *[request.reduction is None] * 2,
        request.reduction is None and request.entropy,
    )
    loss, *stats = (
        unwrapped(g).contiguous() if g is not None and w else None for g, w in zip(gradients, wanted, strict=False)
    )
    return Upstream(loss, denominator, None, *stats) if request.reduced else Upstream(None, None, loss, *stats)


def saves_records(logits: Tensor, request: Request) -> bool:
    """For narrow rows, gathering the statistics again moves fewer bytes than saving them."""
    return logits.shape[-1] > NARROW_CLASSES or request.group is not None


def records_for(logits: Tensor, request: Request) -> Tensor | None:
    return new_records(logits, token_count(logits)) if saves_records(logits, request) else None


def score(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    first_class: Tensor | None,
    integers: list[int],
    floats: list[float],
    group: str | None,
    inplace: bool,
) -> Outputs:
    request, batch = unpacked(integers, floats, group), batch_of(logits, target, weight, first_class)
    results, records = new_results(logits, token_count(logits), request), records_for(logits, request)
    if group is None and batch.labels is not None:
        check_label_range(target, logits.shape[-1], request.objective.ignore_index)
    direct = results if group is None else PerToken()
    rows_for(logits).sweep(batch, request.objective, extras=request.extras, records=records, results=direct)
    if group is not None and records is not None:
        sharding.complete(records, target, request, results)
    return *reduced_outputs(results, normalizer, request, logits), records


def fake_score(
    logits: Tensor, target: Tensor, weight: Any, normalizer: Any, first_class: Any, *settings: Any
) -> Outputs:
    request = unpacked(*settings[:3])
    results = new_results(logits, token_count(logits), request)
    return *reduced_outputs(results, None, request, logits, fake=True), records_for(logits, request)


def new_gradients(logits: Tensor, target: Tensor, needed: list[bool], placement: str) -> Gradients:
    """`placement` is "inplace", "eager" or "traced"."""
    for_logits = None
    if needed[0]:
        for_logits = logits.detach() if placement == "inplace" else gradient_like(logits, placement == "eager")
    return Gradients(for_logits, gradient_like(target, placement != "traced") if needed[1] else None)


def score_backward(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    first_class: Tensor | None,
    records: Tensor | None,
    upstream: list[Tensor | None],
    integers: list[int],
    floats: list[float],
    group: str | None,
    needed: list[bool],
    placement: str,
) -> Outputs:
    request, gradients = unpacked(integers, floats, group), new_gradients(logits, target, needed, placement)
    if placement == "inplace" and needed[0]:
        torch.autograd.graph.increment_version(logits)
    rows_for(logits).sweep(
        batch_of(logits, target, weight, first_class),
        request.objective,
        extras=request.extras,
        known=records if saves_records(logits, request) else None,
        upstream=Upstream(*upstream),
        gradients=gradients,
    )
    return tuple(gradients)


def fake_score_backward(logits: Tensor, target: Tensor, *rest: Any) -> Outputs:
    return tuple(new_gradients(logits, target, *rest[-2:]))


def native_loss(logits: Tensor, target: Tensor, weight: Tensor | None, normalizer: Any, request: Request) -> Tensor:
    """The loss of these rows from differentiable operators."""
    target = target.movedim(-1, 1) if target.is_floating_point() else target.view(logits.shape[:-1])
    return native.cross_entropy(
        logits.movedim(-1, 1), target, weight, request.objective, str(request.reduction), normalizer
    )


def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Outputs) -> None:
    save_for_backward(ctx, *inputs[:5], *output[5:], constant=output[4:])
    ctx.settings = inputs[5:]


def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
    logits, target, weight, normalizer, first_class, denominator, records = ctx.saved_tensors
    integers, floats, group, inplace = ctx.settings
    request, needed = unpacked(integers, floats, group), list(ctx.needs_input_grad[:2])
    if request.reduction is None or group is not None:
        refuse_second_derivative("token_stats" if group is None else "a vocabulary-parallel loss")
    if torch.is_grad_enabled() and gradients[0] is not None:
        found = native.differentiable_gradients(
            lambda: native_loss(logits, target, weight, normalizer, request), (logits, target), needed, gradients[0]
        )
    else:
        placement = "traced" if not is_plain_eager(logits, target, weight) else "inplace" if inplace else "eager"
        upstream = list(upstream_of(gradients, denominator, request))
        found = run_backward(
            logits, target, weight, first_class, records, upstream, integers, floats, group, needed, placement
        )
    return *(each if need else None for each, need in zip(found, needed, strict=True)), *[None] * 7


run = operator("score", score, fake_score, 7, setup_context=setup_context, backward=backward)
run_backward = operator("score_backward", score_backward, fake_score_backward, 2)
