"""Losses of a linear head, each against its bare matmuls."""

import os
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor

import crossent_triton as ct
from crossent_triton.kernels import tiling
from crossent_triton.linear.cards import card_of
from crossent_triton.linear.routes import epilogue_hidden_limit

from .. import peers, unfused
from ..case import Case, Contenders, Loss, Priority
from ..ceilings import THREE_MATMULS, matmuls
from ..inputs import Tensors, hidden_and_head, labels
from ..measure import DEVICE


class HeadShape(NamedTuple):
    tokens: int
    hidden: int
    classes: int

    def __str__(self) -> str:
        return f"N={self.tokens}, H={self.hidden}, V={self.classes}"

    @property
    def footprint(self) -> int:
        """The bytes of the logits in bf16 and half as much again, and of the head, its gradient and an fp32 sum."""
        return (3 * self.tokens + 8 * self.hidden) * self.classes


LARGE, SMALL = HeadShape(8192, 4096, 128256), HeadShape(8192, 896, 151936)
SHAPES = (
    LARGE,
    SMALL,
    *(HeadShape(8192, *head) for head in ((2048, 128256), (2304, 256000), (768, 50257), (640, 262144))),
)
TINY = HeadShape(24, 16, 601)
BUDGET = 128 * 10**6


class HeadScenario(NamedTuple):
    """One way of calling a head's loss. `at` makes a case of it for a given shape."""

    name: str
    contenders: Contenders
    products: tuple[str, ...] = THREE_MATMULS  # the matmuls of its ceiling
    trains_hidden: bool = True
    trains_head: bool = True
    ignored: float = 0.0  # the fraction of the tokens that are

    def at(self, shape: HeadShape, priority: Priority = Priority.VARIANT, suite: str = "heads") -> Case:
        def make() -> Tensors:
            operands = hidden_and_head(*shape, trains_hidden=self.trains_hidden, trains_head=self.trains_head)
            return *operands, labels((shape.tokens,), shape.classes, self.ignored)

        return Case(
            suite=suite,
            name=f"{shape}, {self.name}" if self.name else str(shape),
            make=make,
            contenders=self.contenders,
            exact=unfused.linear_cross_entropy,
            ceiling=matmuls(*self.products),
            priority=priority,
            footprint=shape.footprint,
            shared=(1,),
        )


def this_arch() -> int:
    return card_of(torch.device(DEVICE)).arch


def on_route(route: str) -> Loss:
    """Our loss, with its route forced. Backward follows the plan that forward made."""

    def loss(*tensors: Tensor) -> Tensor:
        with mock.patch.dict(os.environ, CROSSENT_ROUTE=route):
            return ct.linear_cross_entropy(*tensors)

    return loss


def other_route(shape: HeadShape) -> Contenders:
    """The route that is not this card's default for the shape, if the card has two."""
    if this_arch() not in tiling.MATMULS:
        return {}
    route = "library" if shape.hidden <= epilogue_hidden_limit(this_arch()) else "epilogue"
    return {f"ours, {route} route": on_route(route)}


OURS: Contenders = {"ours": ct.linear_cross_entropy}
FP8: Contenders = {"ours, fp8 backward": partial(ct.linear_cross_entropy, backward_dtype=torch.float8_e4m3fn)}
BOUNDED = HeadScenario(
    "within 128 MB", {"ours": partial(ct.linear_cross_entropy, max_workspace_bytes=BUDGET)}, ("logits", *THREE_MATMULS)
)
NO_GRADIENT = HeadScenario("no gradient", OURS, ("logits",), trains_hidden=False, trains_head=False)
FROZEN = HeadScenario("frozen", OURS, ("logits", "input gradient"), trains_head=False)
LOG_PROBS = HeadScenario(
    "linear_token_stats", {"ours": lambda *tensors: -ct.linear_token_stats(*tensors).log_probs.mean()}
)


def cases(tiny: bool) -> Iterator[Case]:
    """Every case of the suite. With `tiny`, all have the shape `TINY`."""

    def sized(shape: HeadShape) -> HeadShape:
        return TINY if tiny else shape

    others = peers.linear_cross_entropy()
    has_fp8 = not torch.cuda.is_available() or torch.cuda.get_device_capability() >= (8, 9)
    plain = HeadScenario("", OURS | (FP8 if has_fp8 else {}) | others)
    for shape in SHAPES:
        is_main_shape = shape in (LARGE, SMALL)
        with_both_routes = plain._replace(contenders=OURS | other_route(sized(shape)) | plain.contenders)
        yield with_both_routes.at(sized(shape), Priority.FIRST if is_main_shape else Priority.MAIN)
        yield from (scenario.at(sized(shape)) for scenario in (BOUNDED, NO_GRADIENT))
        yield from (
            scenario.at(sized(shape), Priority.VARIANT if is_main_shape else Priority.NOT_HEADLINE)
            for scenario in (FROZEN, LOG_PROBS)
        )
    for shape in (LARGE, SMALL):
        yield plain.at(sized(shape._replace(tokens=1024)), Priority.MAIN if shape == LARGE else Priority.NOT_HEADLINE)
        for scenario in (FROZEN, NO_GRADIENT):
            beside_peers = scenario._replace(name=f"{scenario.name}, beside the peers", contenders=OURS | others)
            yield beside_peers.at(sized(shape), Priority.NOT_HEADLINE)
        long = sized(shape._replace(tokens=32768))
        yield plain.at(long, Priority.NOT_HEADLINE)
        yield HeadScenario("70% ignored", OURS | others, ignored=0.7).at(long, Priority.NOT_HEADLINE)
