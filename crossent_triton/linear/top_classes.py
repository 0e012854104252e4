"""Finding each token's `k` most likely classes in a tile of whole rows, for `linear_topk`.

Once they are found, the call goes on as if they had been given as `k` targets a token.

Sorting the logits would take longer than making them. So one pass finds the highest in each group of neighbouring
columns. The `k` highest logits must lie in the `k` groups with the highest maxima, and only those are read again.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.backend import backend_for
from ..core.torch_internals import group_named
from ..kernels.tiling import ceil_div, ceil_power_of_2
from ..parallel import shards

# The most entries of a row that are compared at once. A program holds them in its registers.
MOST_COMPARED = 4096
# Bounds on what PyTorch's sort allocates for each entry, and on all that is held for each of a rank's k classes.
SORTING_BYTES, CANDIDATE_BYTES = 64, 128


def group_size(columns: int, k: int) -> int:
    """Enough to leave about half of `MOST_COMPARED` maxima, unless `k` such groups would be too many to compare."""
    return min(ceil_power_of_2(ceil_div(2 * columns, MOST_COMPARED)), MOST_COMPARED // ceil_power_of_2(k))


def highest_columns(matrix: Tensor, k: int) -> Tensor:
    """Those of each row's `k` highest entries, from left to right. Of equal entries, the first count."""
    backend, columns = backend_for(matrix, "matrix"), matrix.shape[1]
    if columns <= MOST_COMPARED:
        return backend.highest(matrix, k)
    size = group_size(columns, k)
    return backend.highest(matrix, k, highest_columns(backend.group_maxima(matrix, size), k), size)


def top_classes(logits: Tensor, k: int, first_class: int, group: str | None) -> Tensor:
    """Among the classes of all ranks, as [tokens, k]: the most likely first, with ties to the lower class."""
    own = min(k, logits.shape[1])
    columns = highest_columns(logits, own) if own else logits.new_empty((len(logits), 0), dtype=torch.int64)
    values, classes = logits.gather(1, columns), columns + first_class
    if group is not None:
        values, classes = of_all_ranks(values, classes, k, group)
    return classes.gather(1, values.argsort(dim=1, descending=True, stable=True)[:, :k])


def of_all_ranks(values: Tensor, classes: Tensor, k: int, group: str) -> tuple[Tensor, Tensor]:
    """Every rank's highest logits and their classes, side by side and in the order of the classes."""
    # A shard with too few classes pads with ones that lose every comparison. float64 holds both kinds of number.
    padding = 0, k - classes.shape[1]
    own = F.pad(values.double(), padding, value=-torch.inf), F.pad(classes.double(), padding, value=2.0**53)
    values, classes = shards.all_gather(torch.stack(own), group_named(group)).permute(1, 2, 0, 3).flatten(2)
    classes, order = classes.sort(dim=1)
    return values.gather(1, order), classes.long()


def bytes_a_token(classes: int, k: int, itemsize: int, ranks: int, without_kernels: bool) -> int:
    """A bound on what `top_classes` allocates. The maxima of all levels are fewer than twice those of the first."""
    maxima = 0 if classes <= MOST_COMPARED else 2 * ceil_div(classes, group_size(classes, k)) * itemsize
    sorting = min(classes, MOST_COMPARED) * SORTING_BYTES if without_kernels else 0
    return 2 * maxima + sorting + ranks * k * CANDIDATE_BYTES
