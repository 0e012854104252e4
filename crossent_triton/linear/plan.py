"""All that is decided about a call of a head. It is made once, before forward, and backward follows it.

In eager mode the strategy simply holds it. Between custom operators it travels as tensors: see `serialised.py`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .distributed import Place
from .problem import Schedule
from .tokens import TakenTokens

if TYPE_CHECKING:
    from .backward import DenseBackward
    from .routes import Route


class Plan(NamedTuple):
    schedule: Schedule  # the strategy and its tiles
    route: type[Route]
    # How a tile's gradient is multiplied back, if that is done in forward and if it is done in backward.
    multiplier_in_forward: type[DenseBackward]
    multiplier_in_backward: type[DenseBackward]
    place: Place
    tokens: TakenTokens
    buffers_weight_gradient: bool  # in fp32, when backward makes tiles
    # The size of what forward saves: the taken tokens and this rank's classes, or more if the call is traced.
    saved_tokens: int
    saved_classes: int
