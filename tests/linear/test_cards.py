"""The default plan on real cards, described as `torch.cuda.get_device_properties` would."""

import itertools
from types import SimpleNamespace

import pytest
import torch

from crossent_triton import linear_cross_entropy
from crossent_triton.linear import cards, costs, planner, planning
from crossent_triton.linear.backward import DenseBackward, Fp8Backward
from crossent_triton.linear.cards import GB, card_from
from crossent_triton.linear.routes import EpilogueRoute, HalfLibraryRoute, epilogue_hidden_limit
from crossent_triton.linear.strategies import GradientInForward, Keep, Recompute

from .test_linear import operands
from .test_planner import HEADS, cast_from_fp32, each_route, estimated_seconds, problem

pytestmark = pytest.mark.host


def card(name, capability, multiprocessors, clock_mhz, memory_mib, memory_mhz, bus_bits):
    properties = SimpleNamespace(
        name=name, major=capability // 10, minor=capability % 10, multi_processor_count=multiprocessors,
        clock_rate=clock_mhz * 1000, total_memory=memory_mib * 2**20, memory_clock_rate=memory_mhz * 1000,
        memory_bus_width=bus_bits,
    )  # fmt: skip
    return card_from(properties)


CARDS = {
    "RTX 4080": card("NVIDIA GeForce RTX 4080", 89, 76, 2505, 16076, 11201, 256),
    "RTX 3090": card("NVIDIA GeForce RTX 3090", 86, 82, 1695, 24253, 9751, 384),
    "RTX 4090": card("NVIDIA GeForce RTX 4090", 89, 128, 2520, 24210, 10501, 384),
    "L4": card("NVIDIA L4", 89, 58, 2040, 22563, 6251, 192),
    "A100": card("NVIDIA A100-SXM4-80GB", 80, 108, 1410, 81153, 1593, 5120),
    "H100": card("NVIDIA H100 80GB HBM3", 90, 132, 1980, 81079, 2619, 5120),
    "H200": card("NVIDIA H200", 90, 132, 1980, 143156, 3201, 6016),
}
LARGEST_HEAD = (5376, 262144)
TOKENS = (1, 1000, 8192, 20000, 131072)


def tile_bytes(sized):
    """All of the default workspace but each token's few numbers, and the fp32 sums of gradients made in forward."""
    schedule = planner.choose(sized, None)
    sums = GradientInForward.held_bytes(sized) if schedule.strategy is GradientInForward else 0
    sized = sized._replace(backward=DenseBackward) if schedule.is_exact else sized
    return planner.workspace_bytes(sized, schedule) - sums - costs.per_call_bytes(sized, casts_once=False)


def test_rates_and_limits_come_from_the_properties():
    assert CARDS["H200"][:4] == cards.H200[:4] and CARDS["H200"][4:] == pytest.approx(cards.H200[4:], rel=0.01)
    assert CARDS["RTX 4090"][:4] == CARDS["RTX 3090"]._replace(arch=89)[:4] == (89, 1.5 * GB, 0.5 * GB, 3 * GB)
    assert CARDS["RTX 4090"].half_flops == pytest.approx(165e12, rel=0.05)
    assert CARDS["A100"].tile_bytes <= 5 * GB
    assert card("NVIDIA H100 MIG 1g.10gb", 90, 16, 1980, 9984, 2619, 640).tile_bytes == 10 * GB / 16


@each_route
@pytest.mark.parametrize("head", [*HEADS, LARGEST_HEAD], ids=str)
def test_tiles_on_24_gigabytes(head, route):
    variants = {}, {"weight_copy": cast_from_fp32(head), "hidden_copy_bytes": 6}, {"backward": Fp8Backward}
    for tokens, arriving, more in itertools.product(TOKENS, ("scalar", "per_token", "entropy"), variants):
        options = {"route": route, "arriving": arriving, "card": CARDS["RTX 4090"], **more}
        assert tile_bytes(problem(tokens, head, **options)) <= 1.5 * GB
        frozen = problem(tokens, head, trainable=False, **options)
        assert tile_bytes(frozen) <= 0.5 * GB and planner.choose(frozen, None).strategy is not Keep
    for tokens, more in itertools.product(TOKENS, ({"selected": 64}, {"teacher_hidden_size": 4096, "mixture": True})):
        options = {"route": HalfLibraryRoute, "arriving": "any" if "selected" in more else "scalar", **more}
        assert tile_bytes(problem(tokens, head, card=CARDS["RTX 4090"], **options)) <= 1.5 * GB


@each_route
@pytest.mark.parametrize("name", ["RTX 3090", "RTX 4090", "L4", "A100"])
def test_the_fewest_matmuls_are_still_taken(name, route):
    for head, tokens, trainable in itertools.product(HEADS, TOKENS, (True, False)):
        sized = problem(tokens, head, trainable, route, DenseBackward, card=CARDS[name])
        assert planner.choose(sized, None).strategy is not Recompute
    assert planner.choose(problem(2048, HEADS[0], True, route, arriving="per_token", card=CARDS[name]), None)[0] is Keep


def test_nothing_is_taken_that_the_limit_makes_far_slower():
    head, options = LARGEST_HEAD, {"card": CARDS["L4"], "route": HalfLibraryRoute}
    cast = problem(8192, head, trainable=False, weight_copy=cast_from_fp32(head), **options)
    assert planner.choose(cast, None).strategy is Recompute
    for trainable in (True, False):
        fp8 = planner.choose(problem(8192, HEADS[0], trainable, backward=Fp8Backward, card=CARDS["RTX 4090"]), None)
        assert fp8.is_exact and fp8.strategy is GradientInForward


def test_a_sum_of_over_an_eighth_of_the_card_is_not_made():
    def strategy(head):
        return planner.choose(problem(8192, head, card=CARDS["RTX 4080"]), None).strategy

    assert (strategy((2048, 128256)), strategy((4096, 128256))) == (GradientInForward, Recompute)


def test_a_slower_card_takes_smaller_tiles_for_the_same_share_of_its_time():
    slow = cards.H200._replace(half_flops=cards.H200.half_flops // 16, bandwidth=cards.H200.bandwidth // 4)
    fast_rows, slow_rows = (
        planner.choose(problem(32768, HEADS[4], False, card=each), None).forward_tile.rows
        for each in (cards.H200, slow)
    )
    assert slow_rows <= fast_rows / 4


@pytest.mark.parametrize("head", HEADS, ids=str)
def test_a_limit_that_binds_is_used(head):
    """Tiles that are shorter than they could be would read the head more often."""
    sized = problem(32768, head, card=CARDS["RTX 4090"])
    unlimited = sized._replace(card=CARDS["RTX 4090"]._replace(tile_bytes=cards.NO_LIMIT))
    limited, free = (estimated_seconds(each, planner.choose(each, None)) for each in (sized, unlimited))
    assert limited <= 1.08 * free


def test_a_cpu_has_512_megabytes_for_tiles():
    for head, tokens, arriving in itertools.product(HEADS, TOKENS, ("scalar", "per_token")):
        sized = problem(tokens, head, route=HalfLibraryRoute, arriving=arriving, card=cards.CPU, without_kernels=True)
        assert tile_bytes(sized) <= 512e6


@pytest.mark.parametrize(
    ("setting", "expected"),
    [("auto", [2048, cards.NO_LIMIT, 0]), ("library", [0, 0, 0]), ("epilogue", [cards.NO_LIMIT, cards.NO_LIMIT, 0])],
)
def test_which_cards_take_the_epilogue(setting, expected, monkeypatch):
    monkeypatch.setenv("CROSSENT_ROUTE", setting)
    for archs, limit in zip(([80], [86, 89, 90, 120], [0, 75, 100]), expected, strict=True):
        assert {epilogue_hidden_limit(arch) for arch in archs} == {limit}


@pytest.mark.parametrize(("hidden", "route"), [(2048, EpilogueRoute), (2056, HalfLibraryRoute)])
def test_a_call_is_planned_for_its_card(hidden, route, monkeypatch):
    class Planned(Exception):
        pass

    def choose(sized, *rest):
        raise Planned(sized)

    monkeypatch.setenv("CROSSENT_BACKEND", "triton")
    monkeypatch.setattr(planning, "card_of", lambda device: CARDS["A100"])
    monkeypatch.setattr(planner, "choose", choose)
    states, head, _, target = operands(hidden=hidden, dtype=torch.bfloat16)
    with pytest.raises(Planned) as planned:
        linear_cross_entropy(states, head, target)
    assert (planned.value.args[0].card, planned.value.args[0].route) == (CARDS["A100"], route)


def test_a_misspelt_route_is_refused(monkeypatch):
    monkeypatch.setenv("CROSSENT_ROUTE", "cublas")
    states, head, _, target = operands()
    with pytest.raises(ValueError, match="CROSSENT_ROUTE must be"):
        linear_cross_entropy(states, head, target)
