"""How a tile's gradient is multiplied back into the gradients of the hidden states and the head."""

from ...core.options import Request
from .dense import DenseBackward, TileGradient
from .fp8 import Fp8Backward
from .sampled import SAVINGS, SampledBackward

__all__ = ["BACKWARDS", "SAVINGS", "DenseBackward", "SampledBackward", "TileGradient", "backward_for"]

BACKWARDS: tuple[type[DenseBackward], ...] = (DenseBackward, Fp8Backward, SampledBackward)


def backward_for(request: Request) -> type[DenseBackward]:
    """The way that the call asks for."""
    if request.gradient_tolerance is not None:
        return SampledBackward
    return DenseBackward if request.backward_dtype is None else Fp8Backward
