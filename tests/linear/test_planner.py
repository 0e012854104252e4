"""The planner, on the shapes of real models."""

import re

import pytest

from crossent_triton.linear import planner
from crossent_triton.linear.planner import Problem, choose_plan, estimated_seconds, workspace_bytes

pytestmark = pytest.mark.host
HEADS = [(4096, 128256), (2304, 256000), (896, 151936), (768, 50257)]
each_head = pytest.mark.parametrize("head", HEADS, ids=str)


def problem(tokens, head, trainable=True, upstream="scalar", **rest):
    return Problem(tokens, tokens, *head, 2, 2, True, trainable, False, upstream, **rest)


def flops_over_nhv(problem, budget=None):
    return 2 * planner.matmuls(problem, choose_plan(problem, budget).strategy)


@each_head
@pytest.mark.parametrize("tokens", [1, 100, 4096, 32768, 327680])
def test_default_does_no_spare_matmul(head, tokens):
    assert flops_over_nhv(problem(tokens, head)) == 6
    assert flops_over_nhv(problem(tokens, head, casts_weight=True, rescales=True)) == 6
    for upstream in ("scalar", "per_token", "log_probs"):
        assert flops_over_nhv(problem(tokens, head, trainable=False, upstream=upstream)) == 4


@each_head
@pytest.mark.parametrize("upstream", ["scalar", "per_token", "any"])
def test_default_stops_growing(head, upstream):
    def beyond_per_token_arrays(tokens):
        sized = problem(tokens, head, upstream=upstream)
        return workspace_bytes(sized._replace(all_tokens=0), choose_plan(sized, None))

    assert beyond_per_token_arrays(3276800) <= beyond_per_token_arrays(327680) <= beyond_per_token_arrays(32768)
    assert beyond_per_token_arrays(32768) < 0.6 * 32768 * head[1] * 2


@each_head
def test_default_is_the_smallest_of_the_nearly_fastest(head):
    sized = problem(32768, head)
    chosen, allowed = choose_plan(sized, None), planner.default_budget(sized)
    fastest = estimated_seconds(sized, choose_plan(sized, allowed))
    assert estimated_seconds(sized, chosen) <= 1.03 * fastest
    smaller = choose_plan(sized, workspace_bytes(sized, chosen) - 1)
    assert estimated_seconds(sized, smaller) > 1.03 * fastest


@each_head
def test_budgets_are_held_and_more_is_never_slower(head):
    sized, times = problem(8192, head), []
    for budget in (2**power for power in range(23, 36)):
        plan = choose_plan(sized, budget)
        assert workspace_bytes(sized, plan) <= budget and flops_over_nhv(sized, budget) <= 8
        times.append(estimated_seconds(sized, plan))
    assert times == sorted(times, reverse=True) and flops_over_nhv(sized, 2**35) == 6


def test_gemma_2_fits_in_128_megabytes_with_large_tiles():
    plan = choose_plan(problem(8192, (2304, 256000)), 128 * 10**6)
    assert min(plan.token_chunk, plan.class_chunk) >= 2048


def test_a_frozen_head_is_never_cast_whole():
    assert not choose_plan(problem(32768, HEADS[0], trainable=False, casts_weight=True), None).casts_once


def test_the_error_gives_the_exact_minimum():
    sized = problem(8192, HEADS[0])
    with pytest.raises(ValueError, match="at least") as error:
        choose_plan(sized, 1000)
    least = int(re.search(r"at least (\d+)", str(error.value))[1])
    assert choose_plan(sized, least)[1:3] == (64, 64)
    with pytest.raises(ValueError, match=str(least)):
        choose_plan(sized, least - 1)
