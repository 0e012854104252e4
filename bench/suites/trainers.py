"""What the trainers of reinforcement learning and distillation ask of a head."""

from collections.abc import Iterator

import torch.nn.functional as F
from torch import Tensor

import crossent_triton as ct

from .. import peers, unfused
from ..case import Case, Priority
from ..ceilings import THREE_MATMULS, matmuls
from ..inputs import Tensors, hidden_and_head, randn
from .heads import LARGE, SMALL, TINY, HeadScenario, HeadShape


def weighted(log_probs: Tensor) -> Tensor:
    """A loss in which the last of the top classes count for little. Rounded logits would choose others for those."""
    return -(log_probs.softmax(-1).detach() * log_probs).sum(-1).mean()


def top_classes(shape: HeadShape, k: int, trains: bool, priority: Priority) -> Case:
    def ours(hidden: Tensor, head: Tensor) -> Tensor:
        return weighted(ct.linear_topk(hidden, head, k).log_probs)

    def exact(hidden: Tensor, head: Tensor) -> Tensor:
        return weighted(unfused.wide(hidden @ head.t()).log_softmax(-1).topk(k).values)

    return Case(
        suite="trainers",
        name=f"linear_topk, {shape}, k={k}{'' if trains else ', no gradient'}",
        make=lambda: hidden_and_head(*shape, trains_hidden=trains, trains_head=trains),
        contenders={"ours": ours, **peers.pytorch(exact)},
        exact=exact,
        ceiling=matmuls(*THREE_MATMULS[: 3 if trains else 1]),
        priority=priority,
        footprint=3 * shape.footprint,
        shared=(1,),
    )


def stored_teacher(shape: HeadShape, priority: Priority) -> Case:
    def make() -> Tensors:
        return *hidden_and_head(*shape), randn(shape.tokens, shape.classes, trainable=False)

    def exact(hidden: Tensor, head: Tensor, teacher_logits: Tensor) -> Tensor:
        return unfused.divergence(hidden @ head.t(), teacher_logits, beta=0.0)

    return Case(
        suite="trainers",
        name=f"forward KL from stored logits, {shape}",
        make=make,
        contenders={"ours": ct.linear_divergence, **peers.pytorch(exact)},
        exact=exact,
        ceiling=matmuls(*THREE_MATMULS),
        priority=priority,
        footprint=3 * shape.footprint,
        shared=(1,),
    )


def as_verl_calls_it(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    """The call that `integrations.verl` makes, which would need verl to import. The entropy is only logged."""
    return -ct.linear_token_stats(hidden, head, target, entropy=True).log_probs.mean()


def through_lazy_logits(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(ct.lazy_logits(hidden, head).float(), target)


def cases(tiny: bool) -> Iterator[Case]:
    for shape, priority in ((LARGE, Priority.FIRST), (SMALL, Priority.VARIANT)):
        sized = TINY if tiny else shape
        yield top_classes(sized, 64, False, priority)
        verl = HeadScenario(
            "verl's log-probabilities and entropy", {"ours": as_verl_calls_it, **peers.per_token_head()}
        )
        yield verl.at(sized, priority, suite="trainers")
        lazy = HeadScenario("lazy logits", {"ours": through_lazy_logits, "ours, directly": ct.linear_cross_entropy})
        yield lazy.at(sized, max(priority, Priority.MAIN), suite="trainers")
        yield stored_teacher(sized, max(priority, Priority.MAIN))
    yield top_classes(TINY if tiny else LARGE, 64, True, Priority.VARIANT)
    yield top_classes(TINY if tiny else LARGE, 512, False, Priority.NOT_HEADLINE)
