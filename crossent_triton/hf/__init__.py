"""Any Hugging Face causal language model, with its loss computed by `linear_cross_entropy`."""

from .patching import patch, unpatch
from .probe import UnsupportedModelError

__all__ = ["UnsupportedModelError", "patch", "unpatch"]
