"""Losses of logits, each against a copy of the bytes that it has to move."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor

import crossent_triton as ct
from crossent_triton.core.call import required

from .. import ceilings, peers, unfused
from ..case import Case, Contenders, Loss, Priority
from ..inputs import Tensors, labels, logits_and_labels, randn


class LogitsShape(NamedTuple):
    tokens: int
    classes: int


USUAL = LogitsShape(8192, 128256)
ODD = LogitsShape(16384, 50257)
SHAPES = (USUAL, ODD, LogitsShape(16384, 32000), LogitsShape(8192, 151936), LogitsShape(4096, 262144))
TINY = LogitsShape(4, 601)
NARROW_LOGITS = 2**27  # about how many logits a case with few classes has


class LogitsScenario(NamedTuple):
    """One way of calling a loss of logits. `at` makes a case of it for a given shape.

    Unless it names its `peers`, they are `exact` in eager and compiled form.
    """

    name: str
    ours: Loss
    exact: Loss = unfused.cross_entropy
    make: Callable[[int, int], Tensors] = logits_and_labels
    passes: int = 2  # over the logits, in its ceiling
    peers: Contenders | None = None
    shared: tuple[int, ...] = ()
    bytes_a_logit: int = 4  # of the inputs and the gradient
    upstream: float = 0.25  # as under gradient accumulation

    def at(self, shape: LogitsShape, priority: Priority = Priority.VARIANT) -> Case:
        sizes = f"N={shape.tokens}, V={shape.classes}"
        contenders = {"ours": self.ours, **(peers.pytorch(self.exact) if self.peers is None else self.peers)}
        return Case(
            suite="logits",
            name=f"{sizes}, {self.name}" if self.name else sizes,
            make=partial(self.make, shape.tokens, shape.classes),
            contenders=contenders,
            exact=self.exact,
            ceiling=ceilings.copy(self.passes),
            priority=priority,
            footprint=self.bytes_a_logit * shape.tokens * shape.classes,
            shared=self.shared,
            upstream=self.upstream,
        )


def constant(tokens: int, classes: int) -> Tensors:
    """Logits that need no gradient, and labels."""
    return randn(tokens, classes, trainable=False), labels((tokens,), classes)


def probabilities(tokens: int, classes: int) -> Tensors:
    """Logits, and a distribution over the classes as each token's target."""
    return randn(tokens, classes), randn(tokens, classes, trainable=False).softmax(1)


def multi_label(tokens: int, classes: int) -> Tensors:
    """Logits, and targets of 0 or 1 for each class, of which few are 1."""
    return randn(tokens, classes), randn(tokens, classes, trainable=False).gt_(4)


def images(tokens: int, classes: int) -> Tensors:
    """Logits of `[images, classes, pixels]` as in segmentation, with a label for each pixel."""
    count = min(tokens, 16)
    return randn(count, classes, tokens // count), labels((count, tokens // count), classes)


def weighted(dim: int, tokens: int, classes: int) -> Tensors:
    """Logits, a weight for each token (`dim` 0) or for each class (`dim` 1), and labels."""
    logits, target = logits_and_labels(tokens, classes)
    return logits, torch.rand(logits.shape[dim], device=logits.device), target


class LossOptions(TypedDict, total=False):
    """The options that both `cross_entropy` and `unfused.with_options` take."""

    label_smoothing: float
    z_loss: float
    softcap: float


def with_options(name: str, liger: dict[str, float], **options: Unpack[LossOptions]) -> LogitsScenario:
    """The scenario of `cross_entropy` with these options. `liger` has the same options under Liger's names."""
    exact = partial(unfused.with_options, **options)
    others = peers.pytorch(exact) | peers.liger_cross_entropy(**liger)
    return LogitsScenario(name, partial(ct.cross_entropy, **options), exact, peers=others)


def plain_with_stats(logits: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """The unfused loss with the statistics of `return_stats`, which a compiler would drop unless they are returned."""
    log_probs, entropy = unfused.log_probs_and_entropy(logits, target)
    return -log_probs.mean(), entropy.detach(), logits.argmax(-1)


def options() -> Iterator[LogitsScenario]:
    """A scenario for each option of `cross_entropy` that changes the kernel's work."""
    yield with_options("softcap", {"softcap": 30.0}, softcap=30.0)
    yield with_options("label_smoothing", {"label_smoothing": 0.1}, label_smoothing=0.1)
    yield with_options("z_loss", {"lse_square_scale": 1e-4}, z_loss=1e-4)
    with_stats = peers.pytorch(plain_with_stats)  # type: ignore[arg-type]
    yield LogitsScenario(
        "return_stats",
        lambda x, t: ct.cross_entropy(x, t, return_stats=True)[0],
        peers={name: lambda x, t, call=call: call(x, t)[0] for name, call in with_stats.items()},
    )
    yield LogitsScenario(
        "class weights",
        lambda x, w, t: ct.cross_entropy(x, t, w, normalizer=len(t)),
        lambda x, w, t: F.cross_entropy(unfused.wide(x), t, w, reduction="sum") / len(t),
        partial(weighted, 1),
        shared=(1,),
    )
    yield LogitsScenario(
        "token_weight",
        lambda x, w, t: ct.cross_entropy(x, t, token_weight=w),
        lambda x, w, t: (w * F.cross_entropy(unfused.wide(x), t, reduction="none")).mean(),
        partial(weighted, 0),
    )
    yield LogitsScenario("probability targets", ct.cross_entropy, make=probabilities, bytes_a_logit=8)


def our_entropy_bonus(logits: Tensor, target: Tensor) -> Tensor:
    stats = ct.token_stats(logits, target, entropy=True)
    return unfused.with_entropy_bonus(stats.log_probs, required(stats.entropy))


def plain_entropy_bonus(logits: Tensor, target: Tensor) -> Tensor:
    return unfused.with_entropy_bonus(*unfused.log_probs_and_entropy(logits, target))


PLAIN = LogitsScenario("", ct.cross_entropy)
UNREDUCED = LogitsScenario(
    'reduction="none"', lambda x, t: ct.cross_entropy(x, t, reduction="none").mean(), passes=3, peers={}
)
NO_GRADIENT = LogitsScenario("no gradient", ct.cross_entropy, make=constant, passes=1, peers={})
BINARY = LogitsScenario("binary", ct.binary_cross_entropy_with_logits, unfused.binary, multi_label, bytes_a_logit=6)


def cases(tiny: bool) -> Iterator[Case]:
    """Every case of the suite. With `tiny`, all have tiny shapes."""

    def sized(shape: LogitsShape) -> LogitsShape:
        return TINY if tiny else shape

    def narrow(classes: int) -> LogitsShape:
        return LogitsShape(32 if tiny else NARROW_LOGITS // classes // 1024 * 1024, classes)

    plain = PLAIN._replace(peers=peers.cross_entropy())
    usual, odd = sized(USUAL), sized(ODD)
    for shape in SHAPES:
        yield plain.at(sized(shape), Priority.FIRST if shape == USUAL else Priority.MAIN)
        for scenario in (UNREDUCED, NO_GRADIENT):
            yield scenario.at(sized(shape), Priority.VARIANT if shape in (USUAL, ODD) else Priority.NOT_HEADLINE)
    # So small that the host sets the time.
    yield plain.at(sized(LogitsShape(1024, 32000)), Priority.MAIN)
    yield plain.at(sized(LogitsShape(16, 32000)), Priority.NOT_HEADLINE)
    # Here Liger skips two of its four passes.
    yield plain._replace(name="upstream 1", upstream=1.0, peers=peers.liger_cross_entropy()).at(usual)
    for scenario in options():
        yield scenario.at(usual)
        yield scenario.at(odd, Priority.NOT_HEADLINE)
    bonus_peers = peers.pytorch(plain_entropy_bonus) | peers.entropy_bonus()
    yield LogitsScenario(
        "token_stats with entropy", our_entropy_bonus, plain_entropy_bonus, passes=3, peers=bonus_peers
    ).at(usual)
    yield LogitsScenario("inplace", partial(ct.cross_entropy, inplace=True), passes=3, peers={}).at(usual)
    yield LogitsScenario("under torch.compile", peers.compiled(ct.cross_entropy), passes=3, peers={}).at(usual)
    half = sized(LogitsShape(4096, 128256))
    in_fp32 = partial(logits_and_labels, dtype=torch.float32)
    yield LogitsScenario("fp32", ct.cross_entropy, make=in_fp32, peers={}, bytes_a_logit=8).at(half)
    yield BINARY.at(half)
    yield PLAIN.at(narrow(1000))
    # Rows shorter than that take three passes.
    for classes in (10, 100):
        yield PLAIN._replace(passes=3).at(narrow(classes))
    yield LogitsScenario("images", ct.cross_entropy, make=images, passes=3).at(narrow(19))
