"""Losses of logits, each against a copy of the bytes that its route must move."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import crossent_triton as ct

from .. import ceilings, peers, unfused
from ..case import Case, Contenders, Loss, Rank
from ..inputs import Tensors, labels, logits_and_labels, randn


class Shape(NamedTuple):
    tokens: int
    classes: int


USUAL = Shape(8192, 128256)
ODD = Shape(16384, 50257)
SHAPES = (USUAL, ODD, Shape(16384, 32000), Shape(8192, 151936), Shape(4096, 262144))
TINY = Shape(4, 601)
NARROW_LOGITS = 2**27


class Call(NamedTuple):
    """Unless it names its `peers`, they are `exact` in eager and compiled form."""

    name: str
    ours: Loss
    exact: Loss = unfused.cross_entropy
    make: Callable[[int, int], Tensors] = logits_and_labels
    passes: int = 2
    peers: Contenders | None = None
    shared: tuple[int, ...] = ()
    bytes_a_logit: int = 4  # of the inputs and the gradient
    upstream: float = 0.25  # as under gradient accumulation

    def at(self, shape: Shape, rank: Rank = Rank.VARIANT) -> Case:
        name = f"N={shape.tokens}, V={shape.classes}" + f", {self.name}" * bool(self.name)
        contenders = {"ours": self.ours, **(peers.pytorch(self.exact) if self.peers is None else self.peers)}
        return Case(
            "logits", name, partial(self.make, *shape), contenders, self.exact, ceilings.copy(self.passes), rank,
            footprint=self.bytes_a_logit * shape.tokens * shape.classes, shared=self.shared, upstream=self.upstream,
        )  # fmt: skip


def constant(tokens: int, classes: int) -> Tensors:
    return randn(tokens, classes, trainable=False), labels((tokens,), classes)


def probabilities(tokens: int, classes: int) -> Tensors:
    return randn(tokens, classes), randn(tokens, classes, trainable=False).softmax(1)


def multi_label(tokens: int, classes: int) -> Tensors:
    return randn(tokens, classes), randn(tokens, classes, trainable=False).gt_(4)


def images(tokens: int, classes: int) -> Tensors:
    count = min(tokens, 16)
    return randn(count, classes, tokens // count), labels((count, tokens // count), classes)


def weighted(dim: int, tokens: int, classes: int) -> Tensors:
    logits, target = logits_and_labels(tokens, classes)
    return logits, torch.rand(logits.shape[dim], device=logits.device), target


def with_options(name: str, liger: dict[str, float], **options: Any) -> Call:
    exact = partial(unfused.with_options, **options)
    others = peers.pytorch(exact) | peers.liger_cross_entropy(**liger)
    return Call(name, partial(ct.cross_entropy, **options), exact, peers=others)


def plain_with_stats(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """Returns the statistics too, or a compiler would drop them."""
    log_probs, entropy = unfused.log_probs_and_entropy(logits, target)
    return -log_probs.mean(), entropy.detach(), logits.argmax(-1)


def options() -> Iterator[Call]:
    yield with_options("softcap", {"softcap": 30.0}, softcap=30.0)
    yield with_options("label_smoothing", {"label_smoothing": 0.1}, label_smoothing=0.1)
    yield with_options("z_loss", {"lse_square_scale": 1e-4}, z_loss=1e-4)
    with_stats = peers.pytorch(plain_with_stats)  # type: ignore[arg-type]
    yield Call(
        "return_stats",
        lambda x, t: ct.cross_entropy(x, t, return_stats=True)[0],
        peers={name: lambda x, t, call=call: call(x, t)[0] for name, call in with_stats.items()},
    )
    yield Call(
        "class weights",
        lambda x, w, t: ct.cross_entropy(x, t, w, normalizer=len(t)),
        lambda x, w, t: F.cross_entropy(unfused.wide(x), t, w, reduction="sum") / len(t),
        partial(weighted, 1),
        shared=(1,),
    )
    yield Call(
        "token_weight",
        lambda x, w, t: ct.cross_entropy(x, t, token_weight=w),
        lambda x, w, t: (w * F.cross_entropy(unfused.wide(x), t, reduction="none")).mean(),
        partial(weighted, 0),
    )
    yield Call("probability targets", ct.cross_entropy, make=probabilities, bytes_a_logit=8)


def our_entropy_bonus(logits: Tensor, target: Tensor) -> Tensor:
    stats: Any = ct.token_stats(logits, target, entropy=True)
    return unfused.with_entropy_bonus(stats.log_probs, stats.entropy)


def plain_entropy_bonus(logits: Tensor, target: Tensor) -> Tensor:
    return unfused.with_entropy_bonus(*unfused.log_probs_and_entropy(logits, target))


PLAIN = Call("", ct.cross_entropy)
UNREDUCED = Call('reduction="none"', lambda x, t: ct.cross_entropy(x, t, reduction="none").mean(), passes=3, peers={})
NO_GRADIENT = Call("no gradient", ct.cross_entropy, make=constant, passes=1, peers={})
BINARY = Call("binary", ct.binary_cross_entropy_with_logits, unfused.binary, multi_label, bytes_a_logit=6)


def cases(tiny: bool) -> Iterator[Case]:
    def sized(shape: Shape) -> Shape:
        return TINY if tiny else shape

    def narrow(classes: int) -> Shape:
        return Shape(32 if tiny else NARROW_LOGITS // classes // 1024 * 1024, classes)

    plain = PLAIN._replace(peers=peers.cross_entropy())
    usual, odd = sized(USUAL), sized(ODD)
    for shape in SHAPES:
        yield plain.at(sized(shape), Rank.FIRST if shape == USUAL else Rank.MAIN)
        for call in (UNREDUCED, NO_GRADIENT):
            yield call.at(sized(shape), Rank.VARIANT if shape in (USUAL, ODD) else Rank.NOT_HEADLINE)
    # So small that the host sets the time.
    yield plain.at(sized(Shape(1024, 32000)), Rank.MAIN)
    yield plain.at(sized(Shape(16, 32000)), Rank.NOT_HEADLINE)
    # Here Liger skips two of its four passes.
    yield plain._replace(name="upstream 1", upstream=1.0, peers=peers.liger_cross_entropy()).at(usual)
    for call in options():
        yield call.at(usual)
        yield call.at(odd, Rank.NOT_HEADLINE)
    bonus_peers = peers.pytorch(plain_entropy_bonus) | peers.entropy_bonus()
    yield Call("token_stats with entropy", our_entropy_bonus, plain_entropy_bonus, passes=3, peers=bonus_peers).at(
        usual
    )
    yield Call("inplace", partial(ct.cross_entropy, inplace=True), passes=3, peers={}).at(usual)
    yield Call("under torch.compile", peers.compiled(ct.cross_entropy), passes=3, peers={}).at(usual)
    half = sized(Shape(4096, 128256))
    in_fp32 = partial(logits_and_labels, dtype=torch.float32)
    yield Call("fp32", ct.cross_entropy, make=in_fp32, peers={}, bytes_a_logit=8).at(half)
    yield BINARY.at(half)
    yield PLAIN.at(narrow(1000))
    # Shorter rows take the route of three passes.
    for classes in (10, 100):
        yield PLAIN._replace(passes=3).at(narrow(classes))
    yield Call("images", ct.cross_entropy, make=images, passes=3).at(narrow(19))
