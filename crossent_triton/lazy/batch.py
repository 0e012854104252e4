"""Several uses of one head's logits, computed in one call of it.

A loop over slices would call the head for each, and each call would make a whole gradient of its weight. And a gather
and a log-sum-exp have to come from the same call, or their gradients, which nearly cancel, would be rounded apart. So
such a use only joins a batch, and returns a result that is itself lazy. The first to be read has them all computed.

The results are in autograd's graph before that call exists. So it gets a small graph of its own, which the batch's
node runs once every result has handed in its gradient.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.call import Scores, required
from ..core.torch_internals import (
    are_plain,
    current_checkpoint,
    excluded_dispatch_keys,
    excluding,
    keeps_graph,
)
from ..linear.functional import Head
from .graph import saving_as_usual
from .optimizers import step_counter
from .pending import pending
from .recipe import UNUSED, Findings, Recipe
from .source import versions_of


class Batch:
    """Throughout, a tensor has one entry for each of the head's tokens."""

    def __init__(self, recipe: Recipe) -> None:
        trains = recipe.needs_gradient
        self.leaves = Head._make(
            [
                None if each is None else each.detach().requires_grad_(trains and each.requires_grad)
                for each in recipe.head
            ]
        )
        # Its own findings, because those that hold the batch would be kept alive by its node, in a cycle.
        findings = Findings(required(recipe.findings).statistics)
        self.recipe: Recipe | None = recipe._replace(head=self.leaves, findings=findings)  # until it is evaluated
        self.target = torch.full(recipe.source.shape[:-1], UNUSED, device=recipe.source.device)
        self.needs_logsumexp = self.target != UNUSED
        self.scores = Scores()
        self.dlog_probs: Tensor | None = None
        self.dlogsumexp: Tensor | None = None
        self.versions = versions_of(self.leaves)
        self.excluded_keys, self.is_inference = excluded_dispatch_keys(), torch.is_inference_mode_enabled()
        self.lock, self.checkpoint = recipe.source.lock, current_checkpoint()
        step_counter().pending.add(self)

    def adds_target(self, target: Tensor) -> bool:
        """Returns False if it is too late for that, or if one of these tokens has a target already."""
        is_free = self.target == UNUSED
        if self.recipe is None or not (is_free | (target == UNUSED)).all():
            return False
        self.target = target.where(is_free, self.target)
        return True

    def adds_logsumexp(self, tokens: Tensor) -> bool:
        """For the tokens in this mask. Returns False if it was evaluated without one of them."""
        self.needs_logsumexp = self.needs_logsumexp | tokens
        return self.recipe is not None or not (tokens & (self.target == UNUSED)).any()

    def evaluate(self) -> Scores:
        with self.lock:
            if self.recipe is not None:
                if versions_of(self.leaves) != self.versions:
                    raise RuntimeError("a result of lazy logits was first read after their head or its input changed")
                self.target = self.target.masked_fill(self.needs_logsumexp & (self.target == UNUSED), 0)
                with self.as_when_begun():
                    self.scores = self.recipe.score_and_keep(self.target, reduction=None, ignore_index=UNUSED)
                self.recipe = None
        return self.scores

    @contextlib.contextmanager
    def as_when_begun(self) -> Iterator[None]:
        """A result may be first read anywhere: without gradients, inside an operator, or inside a checkpoint."""
        hooks = saving_as_usual(current_checkpoint() not in (None, self.checkpoint))  # which would not repeat this call
        with torch.inference_mode(self.is_inference), excluding(self.excluded_keys), torch.enable_grad(), hooks:
            yield

    def gradients(self) -> list[Tensor | None]:
        """Of the head's tensors, for all that the results have handed in."""
        scores, dlog_probs, dlogsumexp = self.evaluate(), self.dlog_probs, self.dlogsumexp
        self.dlog_probs = self.dlogsumexp = None
        # In a gather less a log-sum-exp, the two gradients of the latter cancel. Zeros could cost another matmul.
        if dlogsumexp is not None and dlog_probs is not None and are_plain((dlogsumexp,)) and not dlogsumexp.any():
            dlogsumexp = None
        pairs = [(scores.log_probs, dlog_probs), (scores.logsumexp, dlogsumexp)]
        arrived = [(required(result), upstream) for result, upstream in pairs if upstream is not None]
        if not arrived:
            return [None] * len(self.leaves)
        results, upstream = zip(*arrived, strict=True)
        trained = [each for each in self.leaves if each is not None and each.requires_grad]
        found = iter(torch.autograd.grad(results, trained, upstream, retain_graph=keeps_graph()))
        gradients = [next(found) if each is not None and each.requires_grad else None for each in self.leaves]
        if not keeps_graph():  # they may hold a copy of the weight
            self.leaves = Head._make([None] * len(self.leaves))
        return gradients


class BatchNode(torch.autograd.Function):
    """Its output is empty, and only makes each result's node come before this one in backward."""

    @staticmethod
    def forward(ctx: Any, batch: Batch, *tensors: Tensor | None) -> Tensor:
        ctx.batch = batch
        ctx.set_materialize_grads(False)
        return batch.target.new_empty(0, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, unused: None) -> tuple[Tensor | None, ...]:
        return None, *ctx.batch.gradients()


class OpenBatch(NamedTuple):
    batch: Batch
    link: Tensor  # the output of its node


class Request(NamedTuple):
    """One use: for the tokens that it `counts`, so much of the target's log-probability and of the log-sum-exp."""

    recipe: Recipe  # without a head or findings: only to lay out tokens
    batch: Batch
    counts: Tensor
    log_probs: int
    logsumexp: int

    def value(self) -> Tensor:
        stats = self.batch.evaluate().stats
        terms = [(stats.log_probs, self.log_probs), (stats.logsumexp, self.logsumexp)]
        with torch.no_grad():
            total = sum(statistic * factor for statistic, factor in terms if factor)
            return self.recipe.for_own_tokens(torch.where(self.counts, total, 0))

    def hand_in(self, gradient: Tensor) -> None:
        batch = self.batch
        gradient = self.recipe.for_head_tokens(gradient.to(required(batch.evaluate().log_probs).dtype), fill=0)
        gradient = gradient.where(self.counts, 0)

        def plus(total: Tensor | None, factor: int) -> Tensor | None:
            return total if not factor else gradient * factor if total is None else total.add(gradient, alpha=factor)

        batch.dlog_probs, batch.dlogsumexp = (
            plus(batch.dlog_probs, self.log_probs),
            plus(batch.dlogsumexp, self.logsumexp),
        )


class ResultNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, link: Tensor, request: Request, shape: tuple[int, ...], waits: bool) -> Tensor:
        ctx.request = request
        if not waits:
            return request.value().view(shape).clone()
        transform = request.recipe.transform
        dtype = torch.promote_types(torch.promote_types(transform.dtype, request.recipe.source.dtype), torch.float32)
        return pending(lambda: request.value().view(shape), torch.empty(shape, device="meta"), dtype, transform.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if torch.is_grad_enabled():
            raise NotImplementedError("a fused use of lazy logits has no second derivative")
        ctx.request.hand_in(gradient.reshape(ctx.request.recipe.transform.shape[:-1]))
        return None, None, None, None


def batch_key(recipe: Recipe) -> object:
    return recipe.transform.key, recipe.needs_gradient


def is_waiting(recipe: Recipe) -> bool:
    """Whether there is a batch that a use of these logits could still join."""
    found = None if recipe.findings is None else recipe.findings.batches.get(batch_key(recipe))
    return found is not None and found.batch.recipe is not None


def join(
    recipe: Recipe, target: Tensor | None, shape: tuple[int, ...], log_probs: int, logsumexp: int, waits: bool
) -> Tensor | None:
    """The result of a `Request`, in `shape`. Unless it `waits`, that is a plain tensor, and the batch is evaluated now.

    `target` has one class for each token, or `UNUSED`. Returns None if this would be one tiny call too many.
    """
    if target is None:
        counts = recipe.for_head_tokens(torch.ones(recipe.transform.shape[:-1], dtype=torch.bool), fill=False)
    else:
        target = recipe.for_head_tokens(target.reshape(recipe.transform.shape[:-1]), UNUSED)
        counts = target != UNUSED

    def is_added_to(batch: Batch) -> bool:
        return batch.adds_logsumexp(counts) if target is None else batch.adds_target(target)

    batches = required(recipe.findings).batches
    found = batches.get(batch_key(recipe))
    if found is None or not is_added_to(found.batch):
        if not recipe.allows_another_call():
            return None
        batch = Batch(recipe)
        found = batches[batch_key(recipe)] = OpenBatch(batch, BatchNode.apply(batch, *recipe.head))
        is_added_to(batch)
    request = Request(recipe._replace(head=None, findings=None), found.batch, counts, log_probs, logsumexp)  # type: ignore[arg-type]
    return ResultNode.apply(found.link, request, shape, waits)


def evaluate_all(recipe: Recipe) -> None:
    """Of the batches that are waiting on these logits' head, so that their statistics are known."""
    for found in required(recipe.findings).batches.values():
        found.batch.evaluate()
