"""Hugging Face models and TRL's trainers, with their losses computed from the head and never from its logits."""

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
