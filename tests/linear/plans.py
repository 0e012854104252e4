"""Plans that cut even a small head into several ragged tiles."""

from crossent_triton.linear import planner
from crossent_triton.linear.plans import Plan, Tile


def force(monkeypatch, strategy, rows=64, columns=128):
    """Where the strategy is impossible, the logits are recomputed."""

    def choose(problem, budget, fixed=None):
        chosen = strategy if strategy in planner.possible_strategies(problem) else "recompute"
        whole = chosen != "recompute" or problem.whole_rows
        backward = Tile(max(problem.tokens, 1) if chosen == "keep" else rows, columns)
        return Plan(chosen, Tile(rows, max(problem.classes, 1) if whole else columns), backward)

    monkeypatch.setattr(planner, "choose_plan", choose)
