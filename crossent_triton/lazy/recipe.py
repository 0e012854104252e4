"""How to compute something of lazy logits from their head."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.call import Scores, accumulator_dtype, required
from ..core.tree import map_leaves
from ..linear.functional import Head, score_head
from ..parallel.dtensor import is_dtensor, whole
from .source import Source, autocast_to
from .transform import LogitTransform

if TYPE_CHECKING:
    from .batch import OpenBatch

# The `ignore_index` for tokens that a use does not need. No one gathers this by mistake, as they might -100.
UNUSED = -(2**62)

# Writing and adding up a gradient of the weight takes about as long as the matmuls of 300 tokens. So a loop that reads
# the result of each tiny slice before it goes on to the next is better served by building the logits.
TINY_TOKENS, TINY_SHARE, MOST_TINY_CALLS = 2048, 1 / 16, 2


class Findings:
    """What the fused uses of one head call leave for each other. The keys are those of `LogitTransform.key`."""

    def __init__(self, statistics: dict[object, tuple[Tensor, Tensor]] | None = None) -> None:
        # For each of the head's tokens, without gradients: the log-sum-exp, and the argmax or -1 if neither is known.
        self.statistics = {} if statistics is None else statistics
        self.batches: dict[object, OpenBatch] = {}
        self.tiny_calls = 0  # of the head, for few tokens and yet with a whole gradient of its weight


def with_bias(head: Head, bias: Tensor) -> Head:
    """The head with `bias` added to any that it has."""
    bias = bias.to(head.weight.device, accumulator_dtype(head.hidden))  # half precision would round it, or overflow
    if is_dtensor(head.bias):
        bias = torch.distributed.tensor.DTensor.from_local(bias, head.bias.device_mesh)  # type: ignore[union-attr]
    return head._replace(bias=bias if head.bias is None else head.bias + bias)


def head_after(head: Head, transform: LogitTransform) -> Head:
    """The head with the transform's bias."""
    if transform.bias is None:
        return head
    dropped = head.weight.shape[0] - transform.shape[-1]
    return with_bias(head, F.pad(transform.bias, (0, dropped)) if dropped else transform.bias)


class Recipe(NamedTuple):
    """Some logits, as what `transform` makes of the output of `head`. The head has all its tokens, and all bias."""

    head: Head
    transform: LogitTransform
    source: Source
    findings: Findings | None  # None in a trace

    @property
    def needs_gradient(self) -> bool:
        return torch.is_grad_enabled() and any([each is not None and each.requires_grad for each in self.head])

    def is_small(self, most_tokens: int, most_share: float) -> bool:
        """Whether these logits have no more than so many tokens, and than this share of the head's."""
        return math.prod(self.transform.shape[:-1]) <= min(most_tokens, most_share * math.prod(self.source.shape[:-1]))

    def allows_another_call(self) -> bool:
        """Count a call of the head for these logits, and say whether that is still faster than building them."""
        trains_weight = torch.is_grad_enabled() and self.head.weight.requires_grad
        if self.findings is None or not (trains_weight and self.is_small(TINY_TOKENS, TINY_SHARE)):
            return True
        self.findings.tiny_calls += 1
        return self.findings.tiny_calls <= MOST_TINY_CALLS

    def is_laid_out_as_head(self) -> bool:
        """Whether these are logits for all the head's tokens, in the shape that the head had them."""
        transform = self.transform
        is_plain = not (transform.is_normalised or transform.has_classes_second)
        return is_plain and transform.tokens is None and transform.shape[:-1] == self.source.shape[:-1]

    def detached(self) -> "Recipe":
        return self._replace(head=map_leaves(Tensor, Tensor.detach, self.head))

    def for_head_tokens(self, values: Tensor, fill: int) -> Tensor:
        """Lay out `values`, which have these logits' tokens first, as the head's tokens are. The rest get `fill`."""
        shape, tokens = self.source.shape[:-1], self.transform.tokens
        values, rest = values.to(self.source.device), values.shape[len(self.transform.shape) - 1 :]
        if tokens is not None:
            everywhere = values.new_full((math.prod(shape), *rest), fill)
            values = everywhere.index_copy(0, tokens.flatten().to(values.device), values.reshape(tokens.numel(), *rest))
        return values.reshape((*shape, *rest))

    def for_own_tokens(self, values: Tensor) -> Tensor:
        """The reverse, for a result."""
        tokens, rest = self.transform.tokens, values.shape[len(self.source.shape) - 1 :]
        if tokens is not None:
            values = values.reshape(math.prod(self.source.shape[:-1]), *rest)[tokens.flatten().to(values.device)]
        return self.as_result(values.reshape((*self.transform.shape[:-1], *rest)))

    def as_result(self, values: Tensor) -> Tensor:
        """On these logits' device, and in float64 if they are. Otherwise a statistic is in fp32."""
        widens = self.transform.dtype == torch.float64 and values.is_floating_point()
        return values.to(self.transform.device, torch.float64 if widens else None)

    def score(self, target: Tensor | None, **options: Any) -> Scores:
        """`score_head`, for a target and with results that are laid out as the head's tokens."""
        head, transform, source = self.head, self.transform, self.source
        source.note_use(self.needs_gradient)
        keywords = {
            "logit_scale": transform.logit_scale,
            "softcap": transform.softcap,
            "vocab_size": None if transform.shape[-1] == source.shape[-1] else transform.shape[-1],
            "casts_weights": True,
            **source.keywords,
            **options,
        }
        with autocast_to(source.autocast, head.hidden):  # as it was when the head was called
            scores = score_head(head, target, **keywords)
        return map_leaves(Tensor, whole, scores) if is_dtensor(head.hidden) else scores

    def score_and_keep(self, target: Tensor, **options: Any) -> Scores:
        """`score` against class indices. It notes the statistics that a later use may ask for."""
        if self.findings is None or not (self.source.keeps_statistics or options.get("argmax")):
            return self.score(target, **options)
        scores = self.score(target, **{**options, "argmax": True})
        logsumexp, argmax = required(scores.logsumexp).detach(), required(scores.argmax)
        if earlier := self.findings.statistics.get(self.transform.key):
            logsumexp, argmax = logsumexp.where(argmax >= 0, earlier[0]), argmax.where(argmax >= 0, earlier[1])
        self.findings.statistics[self.transform.key] = logsumexp, argmax
        return scores

    def loss(self, target: Tensor, **options: Any) -> tuple[Tensor, Scores]:
        """The cross-entropy against one class index for each token, and the `Scores` that it came with."""
        target = self.for_head_tokens(
            target.long().reshape(self.transform.shape[:-1]), options.get("ignore_index", -100)
        )
        scores = self.score_and_keep(target, **options)
        loss = required(scores.loss)
        return self.for_own_tokens(loss) if options.get("reduction") == "none" else self.as_result(loss), scores
