"""What passes from forward to backward. Each strategy is one class, with its loops over the tiles and their costs.

| Strategy            | Forward leaves                  | Matmuls for a trained head | It holds until backward       |
|---------------------|---------------------------------|----------------------------|-------------------------------|
| `Keep`              | A number for every logit        | 3                          | [tokens, classes]             |
| `GradientInForward` | The gradients, short of a scale | 3                          | [tokens, H] and [classes, H]  |
| `Recompute`         | A few numbers a token           | 4                          | Nothing more                  |

To add one, write its file and list it here. The planner then considers it.
"""

from .base import Strategy
from .gradient_in_forward import GradientInForward
from .keep import Keep
from .recompute import Recompute

__all__ = ["GENERAL_STRATEGY", "STRATEGIES", "Strategy", "strategy_named"]

STRATEGIES: tuple[type[Strategy], ...] = (Keep, GradientInForward, Recompute)
# The one that every call can take, and that needs the least memory.
GENERAL_STRATEGY: type[Strategy] = Recompute


def strategy_named(name: str) -> type[Strategy]:
    return next(strategy for strategy in STRATEGIES if strategy.name == name)
