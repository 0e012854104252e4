"""How a tile's logits are made.

| Route              | Its matmul is        | It can leave for backward               | It serves                  |
|--------------------|----------------------|-----------------------------------------|----------------------------|
| `EpilogueRoute`    | Our own kernel       | Exponentials, in bf16                   | Most calls in bf16         |
| `HalfLibraryRoute` | PyTorch's, into fp32 | The logits' gradient, in half precision | Other half-precision calls |
| `LibraryRoute`     | PyTorch's            | The logits, in the operands' dtype      | All the rest               |

`MATMULS` in `kernels/tiling.py` says which cards have our kernel. The variable CROSSENT_ROUTE can force "library", or
"epilogue" wherever the card and the call allow it.
"""

import os

from ...core.backend import uses_kernels
from ...core.call import Call
from ...core.options import Request
from ...core.torch_internals import constant_when_compiling
from ...kernels import tiling
from ..cards import NO_LIMIT, Card
from ..head import Head
from .base import ColumnLimit, GradientRequest, Route
from .epilogue import EpilogueRoute
from .half_library import HalfLibraryRoute
from .library import LibraryRoute

__all__ = ["ROUTES", "ColumnLimit", "GradientRequest", "Route", "library_route", "preferred_route"]

ROUTES: tuple[type[Route], ...] = (EpilogueRoute, HalfLibraryRoute, LibraryRoute)


def library_route(request: Request) -> type[Route]:
    """The route that a call can take on any device, however its tensors lie."""
    return LibraryRoute if request.logits_dtype == request.dtype else HalfLibraryRoute


@constant_when_compiling
def epilogue_hidden_limit(arch: int) -> int:
    """The largest hidden size at which a card takes the epilogue, or 0 if it never does."""
    choice = os.environ.get("CROSSENT_ROUTE") or "auto"
    if choice not in ("auto", "epilogue", "library"):
        raise ValueError(f"CROSSENT_ROUTE must be 'auto', 'epilogue' or 'library', got {choice!r}")
    if choice == "library" or arch not in tiling.MATMULS:
        return 0
    return NO_LIMIT if choice == "epilogue" else int(min(tiling.MATMULS[arch].most_hidden, NO_LIMIT))


def preferred_route(call: Call[Head], card: Card) -> type[Route]:
    """The fastest route for the call, judged by the card, dtypes and shapes alone, so that it works while tracing."""
    hidden = call.student.hidden
    if hidden.shape[-1] <= epilogue_hidden_limit(card.arch) and uses_kernels(hidden) and EpilogueRoute.suits(call):
        return EpilogueRoute
    return library_route(call.request)
