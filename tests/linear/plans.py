"""Schedules that cut even a small head into several ragged tiles."""

import torch

from crossent_triton.linear import cards, planner, routes
from crossent_triton.linear.backward import DenseBackward, SampledBackward, sampled_costs, survey
from crossent_triton.linear.problem import Schedule, Tile
from crossent_triton.linear.strategies import GENERAL_STRATEGY, STRATEGIES, strategy_named

from ..oracle import DEVICE

STRATEGY_NAMES = [strategy.name for strategy in STRATEGIES]


def this_arch():
    return cards.card_of(torch.device(DEVICE)).arch


def has_epilogue():
    return routes.epilogue_hidden_limit(this_arch()) > 0


def force(monkeypatch, name, rows=64, columns=128):
    """Where the strategy is impossible, the logits are recomputed."""

    def choose(problem, budget, fixed=None):
        chosen = fixed or (strategy_named(name) if strategy_named(name).is_possible(problem) else GENERAL_STRATEGY)
        whole = chosen.needs_whole_rows or problem.needs_whole_rows
        backward = Tile(max(problem.tokens, 1) if chosen.holds_all_logits else rows, columns)
        return Schedule(chosen, Tile(rows, max(problem.classes, 1) if whole else columns), backward)

    monkeypatch.setattr(planner, "choose", choose)


def always_sample(monkeypatch):
    """Have `gradient_tolerance` sample even small tiles, in small blocks. Returns a list of the methods that did."""
    calls = []

    def noting(method):
        return lambda *arguments: calls.append(method.__name__) or method(*arguments)

    monkeypatch.setattr(
        sampled_costs, "expected_saving", lambda *given: DenseBackward.seconds(*given, False, False) / 2
    )
    monkeypatch.setattr(sampled_costs, "break_even_share", lambda *unused: 0.95)
    monkeypatch.setattr(survey, "BLOCK_TOKENS", 128)
    monkeypatch.setattr(planner, "choose", getattr(planner.choose, "__wrapped__", planner.choose))  # without its cache
    for method in (SampledBackward.over_some_classes, SampledBackward.over_some_tokens):
        monkeypatch.setattr(SampledBackward, method.__name__, noting(method))
    return calls
