"""Cross-entropy for large vocabularies, in one read and one write of the logits."""

from .binary import binary_cross_entropy_with_logits
from .functional import cross_entropy, token_stats
from .linear.functional import linear_cross_entropy, linear_token_stats
from .modules import CrossEntropyLoss, LinearCrossEntropyLoss
from .request import TokenStats

__version__ = "0.1.0"

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "TokenStats",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "linear_cross_entropy",
    "linear_token_stats",
    "token_stats",
]
