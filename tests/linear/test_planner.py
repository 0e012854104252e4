"""The planner, on the shapes of real models."""

import re

import pytest

from crossent_triton.kernels.tiling import ceil_div
from crossent_triton.linear import planner
from crossent_triton.linear.backward import DenseBackward, Fp8Backward
from crossent_triton.linear.planner import choose, workspace_bytes
from crossent_triton.linear.problem import CopyCost, Problem
from crossent_triton.linear.routes import EpilogueRoute, HalfLibraryRoute
from crossent_triton.linear.strategies import GENERAL_STRATEGY, STRATEGIES, Keep

pytestmark = pytest.mark.host
HEADS = [(4096, 128256), (2304, 256000), (2048, 128256), (896, 151936), (768, 50257), (640, 262144)]
each_head = pytest.mark.parametrize("head", HEADS, ids=str)
each_route = pytest.mark.parametrize("route", [EpilogueRoute, HalfLibraryRoute])


def problem(tokens, head, trainable=True, route=EpilogueRoute, backward=DenseBackward, **rest):
    return Problem(tokens, tokens, *head, route, backward, trained_hidden_size=head[0] * trainable, **rest)


def cast_from_fp32(head):
    return CopyCost(allocated=2 * head[0], moved=6 * head[0])


def estimated_seconds(problem, schedule):
    return schedule.strategy.seconds(problem, schedule)


def flops_over_nhv(problem, budget=None):
    return 2 * choose(problem, budget).strategy.matmuls(problem)


@each_head
@each_route
@pytest.mark.parametrize("tokens", [1, 100, 4096, 32768, 327680])
def test_default_does_no_spare_matmul(head, tokens, route):
    for more in ({}, {"weight_copy": cast_from_fp32(head), "hidden_copy_bytes": 6}, {"backward": Fp8Backward}):
        assert flops_over_nhv(problem(tokens, head, route=route, **more)) == 6
    assert flops_over_nhv(problem(tokens, head, route=HalfLibraryRoute, teacher_hidden_size=4096, mixture=True)) == 6
    for arriving in ("scalar", "per_token", "log_probs", "entropy"):
        assert flops_over_nhv(problem(tokens, head, trainable=False, arriving=arriving, route=route)) == 4


@each_head
@pytest.mark.parametrize("arriving", ["scalar", "per_token", "log_probs"])
def test_8192_tokens_are_one_tile(head, arriving):
    assert choose(problem(8192, head, arriving=arriving), None)[:3] == (Keep, (8192, head[1]), (8192, head[1]))


@each_head
@each_route
@pytest.mark.parametrize("arriving", ["scalar", "per_token", "entropy"])
def test_default_stops_growing(head, arriving, route):
    def beyond_per_token_arrays(tokens):
        sized = problem(tokens, head, arriving=arriving, route=route)
        return workspace_bytes(sized._replace(all_tokens=0), choose(sized, None))

    assert beyond_per_token_arrays(3276800) <= beyond_per_token_arrays(327680) <= beyond_per_token_arrays(32768)
    assert beyond_per_token_arrays(32768) < 0.6 * 32768 * head[1] * 2


@each_head
def test_default_is_nearly_the_fastest_and_much_less_memory_is_slower(head):
    sized = problem(16384, head)
    chosen = choose(sized, None)
    fastest = estimated_seconds(sized, choose(sized, planner.ample_budget(sized)))
    assert estimated_seconds(sized, chosen) <= 1.02 * fastest
    assert estimated_seconds(sized, choose(sized, workspace_bytes(sized, chosen) // 2)) > 1.02 * fastest


@each_head
@each_route
def test_budgets_are_held_and_more_is_never_slower(head, route):
    sized, times = problem(8192, head, route=route), []
    for budget in (2**power for power in range(23, 36)):
        plan = choose(sized, budget)
        assert workspace_bytes(sized, plan) <= budget and flops_over_nhv(sized, budget) <= 8
        times.append(estimated_seconds(sized, plan))
    assert times == sorted(times, reverse=True) and flops_over_nhv(sized, 2**35) == 6


@each_head
def test_128_megabytes_give_few_large_tiles(head):
    plan = choose(problem(8192, head), 128 * 10**6)
    assert (
        plan.backward_tile.rows == 8192
        and plan.backward_tile.columns >= 7000
        and ceil_div(8192, plan.forward_tile.rows) <= 4
    )


def test_every_strategy_wins_somewhere_and_so_does_casting_once():
    plans = [
        choose(problem(tokens, HEADS[0], weight_copy=cast_from_fp32(HEADS[0])), budget)
        for tokens in (8192, 32768)
        for budget in (None, 2**27)
    ]
    assert {plan.strategy for plan in plans} == set(STRATEGIES) and plans[2].casts_once


@pytest.mark.parametrize("arriving", ["scalar", "per_token"])
def test_the_hidden_states_that_row_factors_scale_are_counted(arriving):
    sized = problem(8192, (4096, 64), route=HalfLibraryRoute, teacher_hidden_size=1024, arriving=arriving)
    schedule = choose(sized, None)
    rows = (schedule.backward_tile or schedule.forward_tile).rows
    scaled = workspace_bytes(sized._replace(row_factors=True), schedule) - workspace_bytes(sized, schedule)
    assert 0.75 * rows * 4096 * 2 < scaled <= rows * 4096 * 2  # in forward they take the room of the logits too


def test_a_frozen_head_is_never_cast_whole():
    assert not choose(problem(32768, HEADS[0], trainable=False, weight_copy=cast_from_fp32(HEADS[0])), None).casts_once


@each_route
def test_the_error_gives_the_exact_minimum(route):
    sized = problem(8192, HEADS[0], route=route)
    with pytest.raises(ValueError, match="at least") as error:
        choose(sized, 1000)
    least = int(re.search(r"at least (\d+)", str(error.value))[1])
    assert choose(sized, least).backward_tile == (64, 64)
    with pytest.raises(ValueError, match=str(least)):
        choose(sized, least - 1)


@pytest.mark.parametrize("arriving", ["per_token", "entropy"])
@each_route
def test_logits_are_not_kept_where_they_would_leave_room_only_for_slow_tiles(arriving, route):
    for tokens in range(10240, 14336, 256):
        sized = problem(tokens, HEADS[4], route=route, arriving=arriving)
        recomputing = estimated_seconds(sized, choose(sized, None, GENERAL_STRATEGY))
        assert estimated_seconds(sized, choose(sized, None)) <= 1.02 * recomputing
