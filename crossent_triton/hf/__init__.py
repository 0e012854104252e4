"""Hugging Face models and TRL's trainers, with their losses computed from the head and never from its logits.

To follow a fused call, read `patching.py`, then `interception.py`, `lazy_head.py` and `loss.py`.
"""

from ..core.watch import NotFusedWarning
from .distillation import divergence
from .heads import UnsupportedModelError
from .patching import patch, unpatch
from .scoring import token_stats
from .trl_seam import patch_trl, unpatch_trl

__all__ = [
    "NotFusedWarning",
    "UnsupportedModelError",
    "divergence",
    "patch",
    "patch_trl",
    "token_stats",
    "unpatch",
    "unpatch_trl",
]
