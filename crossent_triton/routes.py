"""From checked arguments to results: rows of logits take the guessing route or the stateless one."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import stateless
from .backend import kernels
from .checks import check_label_range
from .guessing import Guessed, can_guess
from .kernels.arguments import Check, Gradients, Guess, Normalizer, Upstream
from .kernels.tiling import NARROW_CLASSES
from .layout import as_rows, gradient_like, overlaps_itself, token_count, with_adjacent_classes
from .modes import has_saved_tensor_hooks, is_plain_eager
from .request import Request, TokenStats, accumulator_dtype, new_results, packed, shaped


class RowLoss(NamedTuple):
    """The reduced cross-entropy of (logits, target, weight, tensor normalizer), as `guessing.Loss`."""

    request: Request
    number: float | None  # the normalizer, if it is not a tensor

    def normalizer(self, tensors: Any) -> Normalizer:
        return self.number if tensors[3] is None else tensors[3]

    def run(self, tensors: Any, upstream: Upstream, guess: Guess) -> tuple[tuple[Tensor, ...], Tensor, Check]:
        request, batch, launches = self.request, stateless.batch_of(*tensors[:3]), kernels()
        logits, tokens, ignore_index = batch.logits, token_count(batch.logits), request.objective.ignore_index
        normalizer = 1.0 if request.reduction == "sum" else self.normalizer(tensors)
        if batch.labels is not None:
            check_label_range(batch.labels, logits.shape[-1], ignore_index)
        elif normalizer is None:
            normalizer = float(tokens)
        launches.prepare(upstream.denominator, guess, normalizer, batch, ignore_index)
        results, gradient = new_results(logits, tokens, request, weights=False), gradient_like(logits, same_offset=True)
        check = launches.sweep(
            batch, request.objective, extras=request.extras, results=results, upstream=upstream,
            gradients=Gradients(gradient), guess=guess,
        )  # fmt: skip
        loss = torch.empty_like(upstream.denominator)
        launches.reduce(loss, results.loss, upstream.denominator)
        return (loss, *results[2:]) if request.stats else (loss,), gradient, check

    def native(self, tensors: Any) -> Tensor:
        return stateless.native_loss(*tensors[:3], self.normalizer(tensors), self.request)  # type: ignore[call-arg]


def normalizer_tensor(normalizer: Normalizer, like: Tensor) -> Tensor | None:
    if normalizer is None or isinstance(normalizer, Tensor):
        return normalizer
    return torch.scalar_tensor(normalizer, dtype=accumulator_dtype(like), device=like.device)


def score_rows(
    logits: Tensor,
    target: Tensor,
    request: Request,
    first_class: Tensor | None,
    weight: Tensor | None = None,
    normalizer: Normalizer = None,
    inplace: bool = False,
) -> tuple[Tensor, TokenStats | None]:
    """The classes are on the last dimension of `logits`, and of a target of probabilities."""
    rows = with_adjacent_classes(as_rows(logits))
    if target.is_floating_point():
        target = with_adjacent_classes(target.reshape(rows.shape))
    else:
        target = target.flatten().contiguous()
    weight = None if weight is None else weight.contiguous()
    # Wherever overwriting would not be safe, or could not be seen, the gradient gets a buffer of its own.
    inplace = inplace and is_plain_eager(rows) and not has_saved_tensor_hooks() and not overlaps_itself(rows)

    # Narrow rows come by the million, too many for one program to count before the sweep.
    scalar = request.reduced and request.group is None and not inplace
    if scalar and can_guess(rows, target, weight, normalizer) and rows.shape[-1] > NARROW_CLASSES and rows.numel():
        number, tensor = (None, normalizer) if isinstance(normalizer, Tensor) else (normalizer, None)
        outputs = Guessed.apply(RowLoss(request, number), rows.shape[-1], rows, target, weight, tensor)
    else:
        normalizer = normalizer_tensor(normalizer, rows)
        outputs = stateless.run(rows, target, weight, normalizer, first_class, *packed(request), inplace)
    return shaped(outputs, logits.shape[:-1], request)
