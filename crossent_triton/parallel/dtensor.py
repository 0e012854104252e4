"""DTensor arguments, taken apart into this rank's tensors and a process group, and the results put together.

Neither the logits nor the head are ever gathered. `torch.distributed.tensor` is slow to import, and is not
touched unless the caller has imported it.
"""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ..core.call import Scores, required
from ..core.checks import check_values, require
from ..core.options import Request
from ..core.plain.formulas import divided, divisor_of, total_weight
from ..core.targets import PER_TOKEN, Given, targets_of
from ..core.torch_internals import is_plain_eager
from ..kernels.arguments import Objective

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Placement

# For each dimension of a mesh, the tensor's dimension that is split over it.
Dims = list[int | None]


class Split(NamedTuple):
    """The targets and options of this rank's part of a call, and what it takes to put the results together."""

    given: Given
    objective: Objective
    request: Request
    mesh: DeviceMesh
    token_dims: Dims
    token_shape: torch.Size  # of all ranks' tokens
    denominator: Tensor | int | None = None  # set where a mean is over several ranks' tokens, and each takes a sum
    returns_dtensors: bool = True


def is_dtensor(tensor: Tensor | None) -> TypeGuard[DTensor]:
    return hasattr(tensor, "placements")


def any_among(*tensors: Tensor | None) -> bool:
    if not torch.compiler.is_compiling() and "torch.distributed.tensor" not in sys.modules:
        return False
    return True in [hasattr(each, "placements") for each in tensors if each is not None]


def whole(tensor: Tensor | None) -> Tensor | None:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def sharded_dims(name: str, tensor: DTensor) -> Dims:
    api = torch.distributed.tensor
    if any(type(placement) not in (api.Shard, api.Replicate) for placement in tensor.placements):
        raise ValueError(f"{name} is placed as {tensor.placements}: redistribute it to Shard or Replicate first")
    return [each.dim % tensor.dim() if isinstance(each, api.Shard) else None for each in tensor.placements]


def placements(dims: Dims) -> list[Placement]:
    api = torch.distributed.tensor
    return [api.Replicate() if dim is None else api.Shard(dim) for dim in dims]


def placed(tensor: Tensor, mesh: DeviceMesh, dims: Dims) -> DTensor:
    """As a DTensor split on `dims`. A plain tensor counts as the whole, the same on every rank."""
    if is_dtensor(tensor):
        distributed = tensor
    else:
        distributed = torch.distributed.tensor.DTensor.from_local(tensor, mesh, placements([None] * mesh.ndim))
    if distributed.device_mesh != mesh:
        raise ValueError(f"all DTensor arguments must be on one mesh, got {mesh} and {distributed.device_mesh}")
    return distributed.redistribute(mesh, placements(dims))


def local_part(
    tensor: Tensor | None, mesh: DeviceMesh, dims: Dims, gradient: list[Placement] | None = None
) -> Tensor | None:
    """This rank's part of `tensor` once it is split on `dims`. `gradient` says how that part's gradient is placed."""
    return None if tensor is None else placed(tensor, mesh, dims).to_local(grad_placements=gradient)


def summed_over(token_dims: Dims, otherwise: Dims) -> list[Placement]:
    """The placements of something to which each rank's tokens add a part."""
    partial = torch.distributed.tensor.Partial()
    return [other if dim is None else partial for dim, other in zip(token_dims, placements(otherwise), strict=True)]


def on_vocabulary_shard(
    name: str, mesh: DeviceMesh, is_split: list[bool], classes: int, request: Request
) -> tuple[Request, slice]:
    """The request with the process group that the classes are split over, if any, and this rank's classes."""
    if request.process_group is not None:
        raise ValueError(
            "a DTensor says itself how it is split: drop process_group and vocab_start, or pass to_local()"
        )
    if sum(is_split) > 1:
        raise ValueError(
            f"the classes of {name} are split over more than one mesh dimension. Flatten those into one; "
            "or, if one is FSDP's, compute the loss inside the sharded module's forward"
        )
    if not any(is_split):
        return request, slice(0, classes)
    axis = is_split.index(True)
    width = -(-classes // mesh.size(axis))
    start = min(mesh.get_local_rank(axis) * width, classes)
    return request._replace(process_group=mesh.get_group(axis).group_name), slice(start, start + width)


def global_denominator(split: Split, like: Tensor) -> Tensor | int:
    """What "mean" divides by, from the targets of all ranks' tokens, which `split` must already hold whole."""
    given, objective = split.given, split.objective
    normalizer = objective.normalizer if given.normalizer is None else given.normalizer
    if normalizer is not None:
        return divisor_of(normalizer, like)
    labels = targets_of(given, split.token_shape, like, objective.ignore_index).labels
    if labels is None:
        return math.prod(split.token_shape)
    class_weights = None if given.weight is None else given.weight.to(like.dtype)
    return total_weight(labels.long(), class_weights, objective.ignore_index)


def check_every_label(split: Split, classes: int, like: Tensor) -> None:
    """Each rank looks at all ranks' tokens. Otherwise one that met a bad label would leave the others waiting."""
    ignore_index = split.objective.ignore_index
    targets = targets_of(split.given, split.token_shape, like, ignore_index)
    if targets.labels is None:
        return
    labels = targets.labels.long() + 0  # which waits for the collective that gathered them
    if is_plain_eager((labels,)):
        check_values(targets._replace(labels=labels), classes, ignore_index)
        known = ((labels >= 0) & (labels < classes)) | (labels == ignore_index)
        require(known, IndexError, "a target is neither a class index nor ignore_index")


def with_local_targets(split: Split, classes: int, own_classes: slice, local: Tensor) -> Split:
    """Replace the targets as they were given by this rank's part. `local` is its logits or its hidden states."""
    given, like = split.given, local.new_empty(0, dtype=torch.promote_types(local.dtype, torch.float32))
    has_probabilities = given.target is not None and given.target.is_floating_point()
    if has_probabilities and split.request.process_group is not None:
        raise ValueError("a vocabulary-parallel loss takes class indices as its target, not probabilities")
    # All but probabilities are small enough to gather.
    given = Given(*[each if has_probabilities and each is given.target else whole(each) for each in given])
    if given.temperature is not None:
        given = given._replace(temperature=given.temperature.expand(split.token_shape))
    split = split._replace(given=given)
    splits_tokens = any(dim is not None for dim in split.token_dims)
    if splits_tokens and not has_probabilities:
        check_every_label(split, classes, like)
    if splits_tokens and split.request.reduction == "mean":
        given = given._replace(normalizer=None)
        split = split._replace(
            denominator=global_denominator(split, like),
            objective=split.objective._replace(normalizer=None),
            request=split.request._replace(reduction="sum"),
        )
    per_token = {name: local_part(getattr(given, name), split.mesh, split.token_dims) for name in PER_TOKEN}
    class_weights = None if given.weight is None else given.weight[own_classes]
    return split._replace(given=given._replace(**per_token, weight=class_weights))


def split_logits(
    logits: Tensor, teacher: Tensor | None, given: Given, objective: Objective, request: Request
) -> tuple[Tensor, Tensor | None, Split]:
    """This rank's logits, its teacher's, and the rest of its call."""
    if not is_dtensor(logits):
        raise ValueError("another argument is a DTensor but the logits are not: pass all as DTensors, or none")
    mesh, dims = logits.device_mesh, sharded_dims("the logits", logits)
    class_dim, classes = logits.dim() - 1, logits.shape[-1]
    request, own_classes = on_vocabulary_shard("the logits", mesh, [dim == class_dim for dim in dims], classes, request)
    local, local_teacher = logits.to_local(), local_part(teacher, mesh, dims)
    token_dims = [None if dim == class_dim else dim for dim in dims]
    split = Split(given, objective, request, mesh, token_dims, logits.shape[:-1])
    return local, local_teacher, with_local_targets(split, classes, own_classes, local)


def split_elements(logits: Tensor, objective: Objective, request: Request) -> Split:
    """For a loss in which each element stands alone, and so counts as a token."""
    if not is_dtensor(logits):
        raise ValueError("another argument is a DTensor but the input is not: pass all as DTensors, or none")
    split = Split(Given(), objective, request, logits.device_mesh, sharded_dims("input", logits), logits.shape)
    if request.reduction != "mean":
        return split
    return split._replace(request=request._replace(reduction="sum"), denominator=logits.numel())


def local_elements(tensor: Tensor | None, split: Split) -> Tensor | None:
    """This rank's part of a tensor that broadcasts to the logits of `split_elements`."""
    if tensor is None:
        return None
    shape = split.token_shape
    tensor = tensor[(None,) * (len(shape) - tensor.dim())]
    dims = [dim if dim is not None and tensor.shape[dim] == shape[dim] else None for dim in split.token_dims]
    # Along a split dimension that it broadcasts over, each rank has all of it, and adds a part to its gradient.
    broadcast_dims = [dim if own is None else None for dim, own in zip(split.token_dims, dims, strict=True)]
    return local_part(tensor, split.mesh, dims, summed_over(broadcast_dims, dims))


def assembled(scores: Scores, split: Split) -> Scores:
    """The results of all ranks' tokens, from those of this rank's."""
    mesh, from_local = split.mesh, torch.distributed.tensor.DTensor.from_local
    everywhere: Dims = [None] * mesh.ndim

    def per_token(values: Tensor | None) -> Tensor | None:
        if values is None:
            return None
        shape = split.token_shape + values.shape[len(split.token_shape) :]
        strides = torch.empty(shape, device="meta").stride()
        return from_local(values, mesh, placements(split.token_dims), shape=shape, stride=strides)

    def reduced(loss: Tensor) -> Tensor:
        loss = from_local(loss, mesh, summed_over(split.token_dims, everywhere)).full_tensor()
        if isinstance(split.denominator, Tensor):
            loss = divided(loss, split.denominator)
        elif split.denominator is not None:
            loss = loss / split.denominator
        return placed(loss, mesh, everywhere)

    loss = reduced(required(scores.loss)) if split.request.reduced else per_token(scores.loss)
    scores = Scores(*map(per_token, scores._replace(loss=None)))._replace(loss=loss)
    return scores if split.returns_dtensors else Scores(*map(whole, scores))
