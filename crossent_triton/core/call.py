"""The named tuples that pass from a public function to the code that computes it, and back."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from ..kernels.arguments import Batch, Normalizer, Objective, PerToken, Total, Upstream
from ..kernels.features import Features, features_of
from .layout import token_count
from .options import Request

Tensors = Sequence[Tensor | None]
# A named tuple of the tensors that make up one model's logits: `Logits`, or a head. A call has the student's, and for a
# divergence also the teacher's.
Side = tuple[Tensor | None, ...]
# Spelt out, because mypy would not infer that any `Call` is a `Call[Side]`.
AnySide = TypeVar("AnySide", bound=Side, covariant=True)


class TokenStats(NamedTuple):
    """Statistics of each token's distribution. Ignored tokens hold 0, and -1 in `argmax`."""

    log_probs: Tensor
    logsumexp: Tensor
    entropy: Tensor | None
    argmax: Tensor | None


class TopK(NamedTuple):
    """Each token's `k` most likely classes, the most likely first. Tokens outside the mask hold 0 and -1."""

    log_probs: Tensor
    indices: Tensor


class Logits(NamedTuple):
    """A side whose logits are given as they are."""

    logits: Tensor  # [tokens, classes] or [outer, inner, classes]


class Targets(NamedTuple):
    """What the logits are scored against, with the tokens flattened. Only `probabilities` can have a gradient."""

    probabilities: Tensor | None = None
    labels: Tensor | None = None
    class_weights: Tensor | None = None
    token_weights: Tensor | None = None
    temperatures: Tensor | None = None
    selected: Tensor | None = None  # [tokens, P]: more classes whose logits are wanted, or -1. See `selection.py`
    normalizer: Tensor | None = None
    stored_logits: Tensor | None = None  # a teacher's, for a head that is given those in place of a teacher's head


class Call(NamedTuple, Generic[AnySide]):  # noqa: UP046
    """One call of a public function, with its arguments checked."""

    student: AnySide
    targets: Targets
    teacher: AnySide | None
    objective: Objective
    request: Request
    needs: tuple[str, ...] = ()  # the names of the tensors that need a gradient, which `Operator.run` fills in

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """All of them, always as many: None stands for each tensor of a teacher that is absent."""
        teacher = (None,) * len(self.student) if self.teacher is None else self.teacher
        return (*self.student, *self.targets, *teacher)

    @property
    def normalizer(self) -> Normalizer:
        """What the summed losses are divided by, or None for the total weight of the counted tokens."""
        if self.request.reduction == "sum":
            return 1.0
        return self.objective.normalizer if self.targets.normalizer is None else self.targets.normalizer

    @property
    def features(self) -> Features:
        """Which statistics of a row the call needs."""
        targets, objective, request = self.targets, self.objective, self.request
        # Beside a teacher, labels without a `target_weight` only say which tokens count.
        scores_labels = request.divergence is None or objective.target_weight is not None
        return features_of(
            labels=targets.labels is not None and scores_labels,
            soft=targets.probabilities is not None,
            weighted=targets.class_weights is not None,
            smoothing=objective.smoothing is not None,
            entropy=request.entropy,
            argmax=request.argmax,
            mean_logit=request.mean_logit,
            sumsq=request.log_sum_sq_probs,
            divergence=request.divergence,
        )


class Scores(NamedTuple):
    """What a call returns, with None for what was not asked for. Backward gets their gradients in the same form."""

    loss: Tensor | None = None
    log_probs: Tensor | None = None
    logsumexp: Tensor | None = None
    entropy: Tensor | None = None
    # For selected classes: their scaled logits and the row's log-sum-exp, both less the row's scaled maximum. A
    # log-probability is the difference of the two, which loses no digits to a large offset of the whole row.
    selected_centred: Tensor | None = None
    centred_lse: Tensor | None = None
    argmax: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None
    top_classes: Tensor | None = None  # the selected classes, where the call has found them itself

    @property
    def stats(self) -> TokenStats:
        return TokenStats(required(self.log_probs), required(self.logsumexp), self.entropy, self.argmax)


DIFFERENTIABLE_STATISTICS = ("log_probs", "logsumexp", "entropy", "selected_centred", "centred_lse")


def required[Value](value: Value | None) -> Value:
    """An optional field, at a place where the call's options guarantee that it is set."""
    assert value is not None
    return value


def differentiable_scores(request: Request) -> tuple[str, ...]:
    """The fields of `Scores` that have a gradient. Beside a loss, the statistics are detached."""
    return DIFFERENTIABLE_STATISTICS if request.reduction is None else ("loss",)


def accumulator_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def batch_of(
    targets: Targets,
    logits: Tensor | None,
    teacher_logits: Tensor | None,
    first_class: Tensor | int | None = None,
    vocabulary: Tensor | int | None = None,
) -> Batch:
    """Logits and their targets, as the row maths takes them."""
    return Batch(
        logits=logits,
        labels=targets.labels,
        probabilities=targets.probabilities,
        teacher=teacher_logits,
        class_weights=targets.class_weights,
        token_weights=targets.token_weights,
        temperatures=targets.temperatures,
        first_class=first_class,
        vocabulary=vocabulary,
    )


def new_results(like: Tensor, tokens: int, request: Request, loss: bool = True, share: bool = True) -> PerToken:
    """Empty buffers for the results that `request` asks for, on the device of `like`.

    `loss` and `share` are false where the reduction needs no buffer of the losses, or of the denominator's terms.
    """
    dtype = accumulator_dtype(like)
    losses = like.new_empty(tokens, dtype=dtype) if loss and request.reduction is not None else None
    shares = like.new_empty(tokens, dtype=dtype) if share and request.reduction == "mean" else None
    if not request.stats:
        return PerToken(loss=losses, share=shares)

    def new(wanted: bool, dtype: torch.dtype = dtype) -> Tensor | None:
        return like.new_empty(tokens, dtype=dtype) if wanted else None

    return PerToken(
        loss=losses,
        share=shares,
        log_probs=new(True),
        lse=new(True),
        entropy=new(request.entropy),
        argmax=new(request.argmax, torch.int64),
        mean_logit=new(request.mean_logit),
        log_sum_sq_probs=new(request.log_sum_sq_probs),
    )


def new_total(results: PerToken, call: Call[Side], for_backward: bool) -> Total:
    """Empty buffers for a reduced loss and, if backward will divide by it, its denominator."""
    if not call.request.reduced:
        return Total()
    losses = required(results.loss)
    return Total(losses.new_empty(()), losses.new_empty(()) if for_backward else None, call.normalizer)


def new_records(like: Tensor, features: Features, *tokens: int) -> Tensor:
    """An empty record of statistics for each token.

    They are stored as integers, which a saved-tensor hook that stores half precision leaves alone.
    """
    dtype = torch.int64 if like.dtype == torch.float64 else torch.int32
    return like.new_empty((*tokens, 2 * features.recorded_words), dtype=dtype)


def scores_of(results: PerToken, reduced_loss: Tensor | None) -> Scores:
    return Scores(
        loss=results.loss if reduced_loss is None else reduced_loss,
        log_probs=results.log_probs,
        logsumexp=results.lse,
        entropy=results.entropy,
        argmax=results.argmax,
        mean_logit=results.mean_logit,
        log_sum_sq_probs=results.log_sum_sq_probs,
    )


def fake_scores(call: Call[Side], rows: Tensor, for_backward: bool) -> tuple[Scores, Tensor | None]:
    """Empty results, and any denominator, for the compiler. `rows` are the logits or the hidden states."""
    tokens, selected, dtype = token_count(rows), call.targets.selected, accumulator_dtype(rows)
    results = new_results(rows, tokens, call.request)
    total = new_total(results, call, for_backward)
    scores = scores_of(results, total.loss)
    if selected is not None:
        centred, lse = rows.new_empty(selected.shape, dtype=dtype), rows.new_empty(tokens, dtype=dtype)
        scores = scores._replace(selected_centred=centred, centred_lse=lse)
        if call.request.top_k is not None:
            scores = scores._replace(top_classes=selected.new_empty(selected.shape))
    return scores, total.denominator


def upstream_of(dscores: Scores, denominator: Tensor | None, request: Request) -> Upstream:
    """The gradients that autograd has sent, as the row maths takes them."""
    if request.reduced:
        return Upstream(dreduced=dscores.loss, denominator=denominator)
    if request.reduction is not None:
        return Upstream(dloss=required(dscores.loss).contiguous())
    # The two log-sum-exps differ by a constant, so their gradients add.
    dlse = dscores.logsumexp
    if dscores.centred_lse is not None:
        dlse = dscores.centred_lse if dlse is None else dlse + dscores.centred_lse
    arriving = dscores.log_probs, dlse, dscores.entropy
    dlog_probs, dlse, dentropy = (None if each is None else each.contiguous() for each in arriving)
    return Upstream(dlog_probs=dlog_probs, dlse=dlse, dentropy=dentropy)
