"""Cross-entropy for large vocabularies, at the limit of the memory or of the matmuls."""

import sys

from .core import call
from .core.call import TokenStats
from .linear.functional import linear_cross_entropy, linear_divergence, linear_token_stats
from .logits.binary import binary_cross_entropy_with_logits
from .logits.functional import cross_entropy, divergence, token_stats
from .modules import CrossEntropyLoss, LinearCrossEntropyLoss

__version__ = "0.2.0"

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "TokenStats",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "divergence",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_stats",
    "token_stats",
]

# Pickles name a class by its module: the public one from now on, and this one in those of 0.1.0.
TokenStats.__module__ = __name__
sys.modules[f"{__name__}.request"] = call
