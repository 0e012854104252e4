"""A vocabulary split over a process group: where this rank's part starts, and the merging of statistics."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .backend import rows_for
from .kernels.arguments import PerToken
from .plain_rows import load_records
from .request import Request

# torch.distributed.ProcessGroup, which builds without distributed support lack.
Group = Any


def group_named(name: str) -> Group:
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def ranks_in(name: str | None) -> int:
    return 1 if name is None else int(group_named(name).size())


def gathered(tensor: Tensor, group: Group) -> Tensor:
    parts = tensor.new_empty((group.size(), *tensor.shape))
    dist.all_gather(list(parts.unbind()), tensor, group=group)
    return parts


def locate_shard(group: Group, vocab_start: int | None, classes: int, like: Tensor) -> tuple[str | None, Tensor | None]:
    """The group's name, and this rank's first class as a tensor, which the host never reads."""
    if group is None:
        if vocab_start is not None:
            raise ValueError("vocab_start needs the process_group that the vocabulary is split over")
        return None, None
    if vocab_start is not None:
        return group.group_name, torch.full((), vocab_start, dtype=torch.int64, device=like.device)
    widths = gathered(torch.full((1,), classes, dtype=torch.int64, device=like.device), group)
    return group.group_name, widths[: group.rank()].sum()


def complete(records: Tensor, labels: Tensor, request: Request, results: PerToken) -> None:
    """Turn this rank's records into those of whole rows, and write the results.

    Every rank merges the same numbers in the same order. So all get the same bits, and all refuse a bad
    label, after the collective and not before it, where one would leave the others waiting.
    """
    parts = records[None] if request.group is None else gathered(records, group_named(request.group))
    if labels.is_cpu:
        owners = load_records(parts).picked_mass.numpy().sum(0)
        values = labels.numpy().astype("int64", copy=False)
        # Among all labels, counted or not: a rank that saw different tokens would otherwise not object.
        wrong = values[owners != (values != request.objective.ignore_index)]
        if wrong.size:
            raise IndexError(
                f"target {wrong[0]} is out of bounds: it is not in exactly one shard of the vocabulary. "
                "Every rank must pass the same global labels, and its own first class as vocab_start"
            )
    rows_for(records).merge(parts, records, labels, request.objective, results)
