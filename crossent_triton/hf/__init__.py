"""Hugging Face models and TRL's trainers, with their losses computed from the head and never from its logits.

To follow a fused call, read `patching.py`, then `interception.py`, `deferred.py` and `heads.py`.
"""

from .patching import patch, unpatch
from .refusals import NotFusedWarning, UnsupportedModelError
from .scoring import divergence, token_stats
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
