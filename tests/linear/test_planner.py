"""The planner, on the shapes of real models."""

import re

import pytest

from crossent_triton.kernels.tiling import ceil_div
from crossent_triton.linear import planner
from crossent_triton.linear.planner import choose_plan
from crossent_triton.linear.plans import STRATEGIES, Problem, matmuls
from crossent_triton.linear.roofline import estimated_seconds
from crossent_triton.linear.workspace import workspace_bytes

pytestmark = pytest.mark.host
HEADS = [(4096, 128256), (2304, 256000), (2048, 128256), (896, 151936), (768, 50257), (640, 262144)]
each_head = pytest.mark.parametrize("head", HEADS, ids=str)
each_route = pytest.mark.parametrize("epilogue", [True, False])


def problem(tokens, head, trainable=True, **rest):
    return Problem(tokens, tokens, *head, trained=head[0] * trainable, **rest)


def flops_over_nhv(problem, budget=None):
    return 2 * matmuls(problem, choose_plan(problem, budget).strategy)


@each_head
@each_route
@pytest.mark.parametrize("tokens", [1, 100, 4096, 32768, 327680])
def test_default_does_no_spare_matmul(head, tokens, epilogue):
    for more in ({}, {"cast": head[0], "copied": 6}, {"fp8": True}):
        assert flops_over_nhv(problem(tokens, head, epilogue=epilogue, **more)) == 6
    assert flops_over_nhv(problem(tokens, head, epilogue=False, teacher_hidden=4096, whole_rows=True)) == 6
    for upstream in ("scalar", "per_token", "log_probs"):
        assert flops_over_nhv(problem(tokens, head, trainable=False, upstream=upstream, epilogue=epilogue)) == 4


@each_head
@pytest.mark.parametrize("upstream", ["scalar", "per_token", "log_probs"])
def test_8192_tokens_are_one_tile(head, upstream):
    assert choose_plan(problem(8192, head, upstream=upstream), None)[:3] == ("keep", (8192, head[1]), (8192, head[1]))


@each_head
@each_route
@pytest.mark.parametrize("upstream", ["scalar", "per_token", "entropy"])
def test_default_stops_growing(head, upstream, epilogue):
    def beyond_per_token_arrays(tokens):
        sized = problem(tokens, head, upstream=upstream, epilogue=epilogue)
        return workspace_bytes(sized._replace(all_tokens=0), choose_plan(sized, None))

    assert beyond_per_token_arrays(3276800) <= beyond_per_token_arrays(327680) <= beyond_per_token_arrays(32768)
    assert beyond_per_token_arrays(32768) < 0.6 * 32768 * head[1] * 2


@each_head
def test_default_is_nearly_the_fastest_and_much_less_memory_is_slower(head):
    sized = problem(16384, head)
    chosen = choose_plan(sized, None)
    fastest = estimated_seconds(sized, choose_plan(sized, planner.default_budget(sized)))
    assert estimated_seconds(sized, chosen) <= 1.02 * fastest
    assert estimated_seconds(sized, choose_plan(sized, workspace_bytes(sized, chosen) * 4 // 5)) > 1.02 * fastest


@each_head
@each_route
def test_budgets_are_held_and_more_is_never_slower(head, epilogue):
    sized, times = problem(8192, head, epilogue=epilogue), []
    for budget in (2**power for power in range(23, 36)):
        plan = choose_plan(sized, budget)
        assert workspace_bytes(sized, plan) <= budget and flops_over_nhv(sized, budget) <= 8
        times.append(estimated_seconds(sized, plan))
    assert times == sorted(times, reverse=True) and flops_over_nhv(sized, 2**35) == 6


@each_head
def test_128_megabytes_give_few_large_tiles(head):
    plan = choose_plan(problem(8192, head), 128 * 10**6)
    assert plan.backward.rows == 8192 and plan.backward.columns >= 7000 and ceil_div(8192, plan.forward.rows) <= 4


def test_every_strategy_wins_somewhere_and_so_does_casting_once():
    plans = [
        choose_plan(problem(tokens, HEADS[0], cast=4096), budget)
        for tokens in (8192, 32768)
        for budget in (None, 2**27)
    ]
    assert {plan.strategy for plan in plans} == set(STRATEGIES) and plans[2].casts_once


def test_a_frozen_head_is_never_cast_whole():
    assert not choose_plan(problem(32768, HEADS[0], trainable=False, cast=4096), None).casts_once


@each_route
def test_the_error_gives_the_exact_minimum(epilogue):
    sized = problem(8192, HEADS[0], epilogue=epilogue)
    with pytest.raises(ValueError, match="at least") as error:
        choose_plan(sized, 1000)
    least = int(re.search(r"at least (\d+)", str(error.value))[1])
    assert choose_plan(sized, least).backward == (64, 64)
    with pytest.raises(ValueError, match=str(least)):
        choose_plan(sized, least - 1)
