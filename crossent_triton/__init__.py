"""Cross-entropy for large vocabularies, at the limit of the memory or of the matmuls."""

import sys

import torch

from .core import call
from .core.call import TokenStats, TopK
from .core.watch import NotFusedWarning, watch
from .lazy.fusing import fuse, lazy_logits, unfuse
from .linear.functional import linear_cross_entropy, linear_divergence, linear_token_stats, linear_topk
from .logits.binary import binary_cross_entropy_with_logits
from .logits.functional import cross_entropy, divergence, token_stats
from .modules import CrossEntropyLoss, LinearCrossEntropyLoss

__version__ = "0.3.0"

__all__ = [
    "CrossEntropyLoss",
    "LinearCrossEntropyLoss",
    "NotFusedWarning",
    "TokenStats",
    "TopK",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "divergence",
    "fuse",
    "lazy_logits",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_token_stats",
    "linear_topk",
    "token_stats",
    "unfuse",
    "watch",
]

# A pickle names a class by its module. Naming the public one lets the class move without breaking stored results.
TokenStats.__module__ = TopK.__module__ = __name__
torch.serialization.add_safe_globals([TokenStats, TopK])  # so that `torch.load` opens them by default
# Pickles of 0.1.0 look for it in `crossent_triton.request`.
sys.modules[f"{__name__}.request"] = call
