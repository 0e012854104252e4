"""How a tile's logits are made, and which card makes them how.

| Route           | The forward matmul is | Which leaves                                                             |
|-----------------|-----------------------|--------------------------------------------------------------------------|
| `EpilogueRoute` | Our own kernel        | Each row's statistics, and the exponentials if they are wanted           |
| `LibraryRoute`  | PyTorch's             | Logits in fp32, for the row kernel to read. It serves every call         |
"""

import functools

import torch

from ...core.backend import kernels, uses_kernels
from ...core.call import Call
from ...core.torch_internals import constant_when_compiling
from ..head import Head
from .base import ColumnLimit, GradientRequest, Route
from .epilogue import EpilogueRoute
from .library import LibraryRoute

__all__ = ["GENERAL_ROUTE", "ROUTES", "ColumnLimit", "GradientRequest", "Route", "preferred_route"]

ROUTES: tuple[type[Route], ...] = (EpilogueRoute, LibraryRoute)
# The route that any call can take on any device.
GENERAL_ROUTE: type[Route] = LibraryRoute
# The cards that have a faster one, by compute capability. On others the epilogue's descriptors spill, or its tiles
# outgrow shared memory, or it has not been timed.
ROUTE_BY_CARD: dict[int, type[Route]] = {90: EpilogueRoute}


@functools.cache
def capability_of(device: torch.device) -> int | None:
    """As in `ROUTE_BY_CARD`. None for a GPU that is not NVIDIA's, or that only a fake tensor is on."""
    if device.type == "meta":
        return 90
    if device.type == "cuda" and not torch.cuda.is_available():
        return None
    arch = kernels("head").machine_of(device).arch  # on a CPU, that of the interpreter or the emulator
    return arch if isinstance(arch, int) else None


@constant_when_compiling
def card_of(device: torch.device) -> int | None:
    """`capability_of`, as a function that the compiler calls instead of tracing it."""
    return capability_of(device)


def preferred_route(call: Call[Head]) -> type[Route]:
    """The fastest route for the call, judged by the card, dtypes and shapes alone, so that it works while tracing."""
    hidden = call.student.hidden
    card = card_of(hidden.device) if uses_kernels(hidden) else None
    route = GENERAL_ROUTE if card is None else ROUTE_BY_CARD.get(card, GENERAL_ROUTE)
    return route if route.suits(call) else GENERAL_ROUTE
