"""All that is decided about a call of a head. It is made once, before forward, and backward follows it.

In eager mode the strategy simply holds it. Between custom operators it travels as tensors: see `serialised.py`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from .distributed import Place
from .problem import Schedule
from .tokens import TakenTokens

if TYPE_CHECKING:
    from .routes import Route


class Plan(NamedTuple):
    schedule: Schedule  # the strategy and its tiles
    route: type[Route]
    place: Place
    tokens: TakenTokens
    buffers_weight_gradient: bool  # in fp32, when backward makes tiles
    # The size of what forward saves: the taken tokens and this rank's classes, or more if the call is traced.
    saved_tokens: int
    saved_classes: int
