"""The records that pass from a public function to a route, and back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import Batch, Normalizer, Objective, PerToken, Total, Upstream
from ..kernels.features import Features, features_of
from .options import Request


class TokenStats(NamedTuple):
    """Statistics of each token's distribution. Ignored tokens hold 0, and -1 in `argmax`."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


class Logits(NamedTuple):
    """One side of a call: the student, or the teacher."""

    logits: Any = None


class Head(NamedTuple):
    """A side whose logits are `hidden @ weight.T + bias + adapter_hidden @ adapter_weight.T`."""

    hidden: Any = None
    weight: Any = None
    bias: Any = None
    adapter_hidden: Any = None
    adapter_weight: Any = None


class Targets(NamedTuple):
    """What the logits are scored against, with the tokens flattened. Only the first can have a gradient."""

    probabilities: Any = None
    labels: Any = None
    class_weights: Any = None
    token_weights: Any = None
    temperatures: Any = None
    selected: Any = None  # [tokens, P]: more classes whose logits are wanted, or -1
    normalizer: Any = None


class Call(NamedTuple):
    student: Any  # Logits or Head
    targets: Targets
    teacher: Any
    objective: Objective
    request: Request

    @property
    def normalizer(self) -> Normalizer:
        """What the summed losses are divided by, or None for the total weight of the counted tokens."""
        if self.request.reduction == "sum":
            return 1.0
        return self.objective.normalizer if self.targets.normalizer is None else self.targets.normalizer

    @property
    def features(self) -> Features:
        targets, objective, request = self.targets, self.objective, self.request
        return features_of(
            targets.labels is not None and (request.divergence is None or objective.target_weight is not None),
            targets.probabilities is not None, targets.class_weights is not None, objective.smoothing is not None,
            request.entropy, request.argmax, request.mean_logit, request.log_sum_sq_probs, request.divergence,
        )  # fmt: skip


class Scores(NamedTuple):
    """What a call returns, with None for what was not asked for. Backward gets their gradients in the same record."""

    loss: Any = None
    log_probs: Any = None
    logsumexp: Any = None
    entropy: Any = None
    selected_centred: Any = None  # the selected' scaled logits, less a constant of the row
    centred_lse: Any = None  # less the same constant
    argmax: Any = None
    mean_logit: Any = None
    log_sum_sq_probs: Any = None

    @property
    def stats(self) -> TokenStats:
        return TokenStats(self.log_probs, self.logsumexp, self.entropy, self.argmax)


def differentiable_fields(request: Request) -> range:
    """Of `Scores`. Beside a loss, the statistics are detached."""
    return range(1, Scores._fields.index("argmax")) if request.reduction is None else range(1)


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def batch_of(targets: Targets, logits: Any, teacher: Any, first_class: Any = None, vocabulary: Any = None) -> Batch:
    return Batch(
        logits, targets.labels, targets.probabilities, teacher, targets.class_weights, targets.token_weights,
        targets.temperatures, first_class, vocabulary,
    )  # fmt: skip


def new_results(like: Tensor, tokens: int, request: Request, loss: bool = True, share: bool = True) -> PerToken:
    """`share` is false where the denominator is known without it."""
    dtype = accumulator_dtype(like)
    losses = like.new_empty(tokens, dtype=dtype) if loss and request.reduction is not None else None
    shares = like.new_empty(tokens, dtype=dtype) if share and request.reduction == "mean" else None
    if not request.stats:
        return PerToken(losses, shares)

    def new(wanted: bool, dtype: torch.dtype = dtype) -> Tensor | None:
        return like.new_empty(tokens, dtype=dtype) if wanted else None

    return PerToken(
        losses, shares, new(True), new(True), new(request.entropy), new(request.argmax, torch.int64),
        new(request.mean_logit), new(request.log_sum_sq_probs),
    )  # fmt: skip


def new_total(results: PerToken, call: Call, for_backward: bool) -> Total:
    if not call.request.reduced:
        return Total()
    return Total(results.loss.new_empty(()), results.loss.new_empty(()) if for_backward else None, call.normalizer)


def new_records(like: Tensor, features: Features, *tokens: int) -> Tensor:
    """Integers, which a saved-tensor hook that stores half precision leaves alone."""
    dtype = torch.int64 if like.dtype == torch.float64 else torch.int32
    return like.new_empty((*tokens, 2 * features.recorded_pairs), dtype=dtype)


def scores_of(results: PerToken, loss: Tensor | None, selected_centred: Any = None, centred_lse: Any = None) -> Scores:
    """`loss` is the reduced one, if any."""
    return Scores(
        results.loss if loss is None else loss, results.log_probs, results.lse, results.entropy, selected_centred, centred_lse,
        results.argmax, results.mean_logit, results.log_sum_sq_probs,
    )  # fmt: skip


def upstream_of(dscores: Scores, denominator: Tensor | None, request: Request) -> Upstream:
    if request.reduction is not None:
        if request.reduced:
            return Upstream(dscores.loss, denominator)
        return Upstream(None, None, dscores.loss.contiguous())
    # The two log-sum-exps differ by a constant.
    dlse = [each for each in (dscores.logsumexp, dscores.centred_lse) if each is not None]
    per_token = dscores.log_probs, sum(dlse[1:], dlse[0]) if dlse else None, dscores.entropy
    return Upstream(None, None, None, *(None if each is None else each.contiguous() for each in per_token))
