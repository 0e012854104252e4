"""What a route does for the strategies, and what it tells the planner."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor

from ...core.call import Call, Scores
from ...kernels.arguments import PerToken, Upstream
from ..backward import TileGradient
from ..head import Head
from ..problem import Problem, Tile
from ..tiles import Chunk, RowStatistics, Tiles


class ColumnLimit(NamedTuple):
    """A tile may have at most so many columns, in multiples of `unit`."""

    most: int
    unit: int


class GradientRequest(NamedTuple):
    """What a tile's gradient is made from. Each tensor is of the tile's rows, and each matrix of its columns too."""

    found: RowStatistics
    upstream: Upstream
    stored: Tensor | None = None  # what `statistics` stored of the tile. Without it, the logits are made again
    # For each row, the size of any entries that the caller will write over the gradient. Its factor must suit those.
    largest_entry: Tensor | None = None
    # Where a probability target's gradient goes. No matmul follows, so its upstream is never rescaled for fp16.
    dprobabilities: Tensor | None = None
    true_upstream: Upstream | None = None


class Route(ABC):
    """An instance serves one pass over the tiles. The class methods need no tensors."""

    # Whether the tile that `statistics` stores becomes the gradient in place.
    reuses_stored_tile: ClassVar[bool]
    # Whether it takes a head of any strides, which it may then have to copy.
    takes_any_strides: ClassVar[bool]
    # Whether the last bits of a token's results can change with the size of forward's tiles.
    bits_depend_on_tiles: ClassVar[bool]

    def __init__(self, tiles: Tiles) -> None:
        self.tiles, self.call = tiles, tiles.call

    @abstractmethod
    def statistics(self, chunk: Chunk, found: RowStatistics, results: PerToken, stored: Tensor | None) -> None:
        """Fill in `found` and `results` for a chunk's whole rows, over the classes of all ranks.

        If `stored` is given, [rows, classes] in the operands' dtype, leave in it what `gradient` needs.
        """

    @abstractmethod
    def gradient(self, chunk: Chunk, columns: slice, request: GradientRequest) -> TileGradient:
        """The gradient of the chunk's logits in these `columns`."""

    @abstractmethod
    def statistics_and_gradient(
        self, chunk: Chunk, found: RowStatistics, results: PerToken, upstream: Tensor
    ) -> TileGradient:
        """Both at once for whole rows, as if each token's loss had this 0-d `upstream` gradient."""

    @classmethod
    def suits(cls, call: Call[Head]) -> bool:
        """Whether it has the call's options, judged by dtypes and shapes alone."""
        return True

    @classmethod
    def can_read(cls, call: Call[Head]) -> bool:
        """Whether it can also read the head where that lies in memory, which is not known while tracing."""
        return True

    @classmethod
    def for_backward(cls, dscores: Scores) -> type[Route]:
        """The route for a backward from these gradients. If that is another, what was stored is no use."""
        return cls

    @classmethod
    def new_assumed_max(cls, records: Tensor) -> Tensor | None:
        """A buffer for `RowStatistics.assumed_max`, if the route has such a thing."""
        return None

    # What the planner asks. Bytes are those that a method allocates, beside the operands and any stored tile.

    @classmethod
    def can_store(cls, problem: Problem) -> bool:
        """Whether `statistics` can store what backward will need."""
        return True

    @classmethod
    @abstractmethod
    def has_factor(cls, problem: Problem, from_stored: bool) -> bool:
        """Whether what `gradient` returns has a factor for each row."""

    @classmethod
    @abstractmethod
    def has_factor_in_forward(cls, problem: Problem) -> bool:
        """The same for `statistics_and_gradient`."""

    @classmethod
    @abstractmethod
    def forward_columns(cls, problem: Problem, rows: int, casts_once: bool, whole_rows: bool) -> ColumnLimit | None:
        """How wide a forward matmul of so many `rows` may be, or None if it takes every class.

        `whole_rows` says that the strategy needs all of a row's logits at once.
        """

    @classmethod
    def forward_visit(cls, problem: Problem, tile: Tile) -> Tile:
        """The logits that the host deals with in one turn of forward's loop, when its matmuls are of `tile`."""
        return tile

    @classmethod
    @abstractmethod
    def statistics_bytes(cls, problem: Problem, tile: Tile, stores: bool) -> int: ...

    @classmethod
    @abstractmethod
    def gradient_bytes(cls, problem: Problem, tile: Tile, from_stored: bool) -> int: ...

    @classmethod
    @abstractmethod
    def statistics_and_gradient_bytes(cls, problem: Problem, tile: Tile) -> int: ...

    @classmethod
    @abstractmethod
    def statistics_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, stores: bool) -> float:
        """For one `forward_visit`."""

    @classmethod
    @abstractmethod
    def gradient_seconds(cls, problem: Problem, tile: Tile, casts_once: bool, from_stored: bool) -> float: ...

    @classmethod
    @abstractmethod
    def statistics_and_gradient_seconds(cls, problem: Problem, tile: Tile, casts_once: bool) -> float:
        """For one `forward_visit`."""
