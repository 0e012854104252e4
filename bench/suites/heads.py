"""Losses of a linear head, each against its bare matmuls."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch

import crossent_triton as ct

from .. import peers, unfused
from ..case import Case, Contenders, Rank
from ..ceilings import THREE_MATMULS, matmuls
from ..inputs import Tensors, hidden_and_head, labels


class Shape(NamedTuple):
    tokens: int
    hidden: int
    classes: int

    def __str__(self) -> str:
        return f"N={self.tokens}, H={self.hidden}, V={self.classes}"

    @property
    def footprint(self) -> int:
        """The logits in bf16 and half as much again, and the head, its gradient and an fp32 sum of that."""
        return (3 * self.tokens + 8 * self.hidden) * self.classes


LARGE, SMALL = Shape(8192, 4096, 128256), Shape(8192, 896, 151936)
SHAPES = (LARGE, SMALL, *(Shape(8192, *head) for head in ((2048, 128256), (2304, 256000), (768, 50257), (640, 262144))))
TINY = Shape(24, 16, 601)
BUDGET = 128 * 10**6


class Call(NamedTuple):
    name: str
    contenders: Contenders
    products: tuple[str, ...] = THREE_MATMULS
    trainable: tuple[bool, bool] = (True, True)
    ignored: float = 0.0

    def at(self, shape: Shape, rank: Rank = Rank.VARIANT) -> Case:
        def make() -> Tensors:
            return *hidden_and_head(*shape, self.trainable), labels((shape.tokens,), shape.classes, self.ignored)

        return Case(
            "heads", str(shape) + f", {self.name}" * bool(self.name), make, self.contenders,
            unfused.linear_cross_entropy, matmuls(*self.products), rank, shape.footprint, shared=(1,),
        )  # fmt: skip


OURS: Contenders = {"ours": ct.linear_cross_entropy}
FP8: Contenders = {"ours, fp8 backward": partial(ct.linear_cross_entropy, backward_dtype=torch.float8_e4m3fn)}
BOUNDED = Call(
    "within 128 MB", {"ours": partial(ct.linear_cross_entropy, max_workspace_bytes=BUDGET)}, ("logits", *THREE_MATMULS)
)
NO_GRADIENT = Call("no gradient", OURS, ("logits",), trainable=(False, False))
FROZEN = Call("frozen", OURS, ("logits", "input gradient"), trainable=(True, False))
LOG_PROBS = Call("linear_token_stats", {"ours": lambda *tensors: -ct.linear_token_stats(*tensors).log_probs.mean()})


def cases(tiny: bool) -> Iterator[Case]:
    def sized(shape: Shape) -> Shape:
        return TINY if tiny else shape

    others = peers.linear_cross_entropy()
    has_fp8 = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9)
    plain = Call("", OURS | (FP8 if has_fp8 else {}) | others)
    for shape in SHAPES:
        chief = shape in (LARGE, SMALL)
        yield plain.at(sized(shape), Rank.FIRST if chief else Rank.MAIN)
        yield from (call.at(sized(shape)) for call in (BOUNDED, NO_GRADIENT))
        yield from (call.at(sized(shape), Rank.VARIANT if chief else Rank.NOT_HEADLINE) for call in (FROZEN, LOG_PROBS))
    for shape in (LARGE, SMALL):
        yield plain.at(sized(shape._replace(tokens=1024)), Rank.MAIN if shape == LARGE else Rank.NOT_HEADLINE)
        for call in (FROZEN, NO_GRADIENT):
            beside_peers = call._replace(name=f"{call.name}, beside the peers", contenders=OURS | others)
            yield beside_peers.at(sized(shape), Rank.NOT_HEADLINE)
        long = sized(shape._replace(tokens=32768))
        yield plain.at(long, Rank.NOT_HEADLINE)
        yield Call("70% ignored", OURS | others, ignored=0.7).at(long, Rank.NOT_HEADLINE)
