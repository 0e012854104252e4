"""How a tile's gradient is multiplied back into the gradients of the hidden states and the head."""

from ...core.options import Request
from .dense import DenseBackward, TileGradient
from .fp8 import Fp8Backward

__all__ = ["DenseBackward", "TileGradient", "backward_for"]


def backward_for(request: Request) -> type[DenseBackward]:
    return DenseBackward if request.backward_dtype is None else Fp8Backward
