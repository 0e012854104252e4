"""Making `gradient_tolerance` sample even where that saves no time, to see what it does to a small head's gradients."""

from contextlib import AbstractContextManager
from unittest import mock

from crossent_triton.linear.backward import DenseBackward, sampled_costs
from crossent_triton.linear.problem import Problem, Tile


def half_of_dense(problem: Problem, tile: Tile) -> float:
    return DenseBackward.seconds(problem, tile, casts_once=False, into_buffer=False) / 2


def forced_sampling() -> AbstractContextManager[object]:
    return mock.patch.multiple(sampled_costs, expected_saving=half_of_dense, break_even_share=lambda *unused: 0.95)
