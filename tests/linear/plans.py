"""Schedules that cut even a small head into several ragged tiles."""

import torch

from crossent_triton.linear import cards, planner, routes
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
        whole = chosen.needs_whole_rows or problem.mixture
        backward = Tile(max(problem.tokens, 1) if chosen.holds_all_logits else rows, columns)
        return Schedule(chosen, Tile(rows, max(problem.classes, 1) if whole else columns), backward)

    monkeypatch.setattr(planner, "choose", choose)
