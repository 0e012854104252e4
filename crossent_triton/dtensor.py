"""DTensor arguments, taken apart into this rank's tensors and a process group, and the results put together.

Neither the logits nor the head are ever gathered. `torch.distributed.tensor` is slow to import, and is not
touched unless the caller has imported it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import checks
from .kernels.arguments import Normalizer
from .plain_rows import divisor_of
from .request import Request, TokenStats
from .sharding import Group

Scored = tuple[Tensor, TokenStats | None]


def is_dtensor(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "placements")


def any_among(*tensors: Tensor | None) -> bool:
    return any(is_dtensor(tensor) for tensor in tensors)


def refuse_own_group(process_group: Group, vocab_start: int | None) -> None:
    if process_group is not None or vocab_start is not None:
        raise ValueError(
            "a DTensor says itself how it is split: drop process_group and vocab_start, or pass to_local()"
        )


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def sharded_dims(name: str, tensor: Any) -> list[int | None]:
    """For each dimension of the mesh, the tensor's dimension that is split over it."""
    api = torch.distributed.tensor
    if any(type(placement) not in (api.Shard, api.Replicate) for placement in tensor.placements):
        raise ValueError(f"{name} is placed as {tensor.placements}: redistribute it to Shard or Replicate first")
    return [p.dim % tensor.dim() if p.is_shard() else None for p in tensor.placements]


def placements(dims: list[int | None]) -> list[Any]:
    api = torch.distributed.tensor
    return [api.Replicate() if dim is None else api.Shard(dim) for dim in dims]


def placed(tensor: Any, mesh: Any, dims: list[int | None]) -> Any:
    """As a DTensor split on `dims`. A plain tensor counts as the whole, the same on every rank."""
    if not is_dtensor(tensor):
        tensor = torch.distributed.tensor.DTensor.from_local(tensor, mesh, placements([None] * mesh.ndim))
    if tensor.device_mesh != mesh:
        raise ValueError(f"all DTensor arguments must be on one mesh, got {mesh} and {tensor.device_mesh}")
    return tensor.redistribute(mesh, placements(dims))


def summed_over(token_dims: list[int | None], otherwise: list[int | None]) -> list[Any]:
    """The placements of something to which each rank's tokens add a part."""
    partial = torch.distributed.tensor.Partial()
    return [other if dim is None else partial for dim, other in zip(token_dims, placements(otherwise), strict=True)]


def vocabulary_shard(name: str, mesh: Any, is_split: list[bool], classes: int) -> tuple[Group, slice]:
    if sum(is_split) > 1:
        raise ValueError(
            f"the classes of {name} are split over more than one mesh dimension. Flatten those into one; "
            "or, if one is FSDP's, compute the loss inside the sharded module's forward"
        )
    if not any(is_split):
        return None, slice(0, classes)
    axis = is_split.index(True)
    width = -(-classes // mesh.size(axis))
    start = min(mesh.get_local_rank(axis) * width, classes)
    return mesh.get_group(axis), slice(start, start + width)


def over_tokens(
    local: Callable[..., Scored],
    mesh: Any,
    token_dims: list[int | None],
    shape: torch.Size,
    shard: tuple[Group, slice],
    target: Tensor,
    request: Request,
    weight: Tensor | None,
    normalizer: Normalizer,
    soft_dims: list[int | None] | None = None,
) -> Scored:
    """Call `local(target, request, weight, normalizer, group, vocab_start)` and make DTensors of its results."""
    DTensor = torch.distributed.tensor.DTensor
    (group, classes), weight = shard, whole(weight)
    if soft_dims is None:
        checks.check_shape("target", target, shape, "the global shape: make a rank's own part a DTensor")
    local_target = placed(target, mesh, soft_dims or token_dims).to_local()
    split_mean = request.reduction == "mean" and any(dim is not None for dim in token_dims)
    loss, stats = local(
        local_target,
        request._replace(reduction="sum") if split_mean else request,
        None if weight is None else weight[classes],
        None if split_mean else normalizer,
        group,
        None if group is None else classes.start,
    )

    def per_token(values: Tensor | None) -> Any:
        strides = torch.empty(shape, device="meta").stride()
        return (
            None
            if values is None
            else DTensor.from_local(values, mesh, placements(token_dims), shape=shape, stride=strides)
        )

    if request.reduced:
        everywhere: list[int | None] = [None] * mesh.ndim
        loss = DTensor.from_local(loss, mesh, summed_over(token_dims, everywhere)).full_tensor()
        if split_mean:
            loss = loss / global_denominator(target, shape, weight, normalizer, request, loss)
        loss = placed(loss, mesh, everywhere)
    elif request.reduction == "none":
        loss = per_token(loss)
    return loss, None if stats is None else TokenStats(*map(per_token, stats))


def global_denominator(
    target: Tensor, shape: torch.Size, weight: Tensor | None, normalizer: Normalizer, request: Request, like: Tensor
) -> Any:
    if normalizer is not None:
        return divisor_of(normalizer, like)
    if target.is_floating_point():
        return math.prod(shape)
    labels = whole(target).long()
    counted = labels != request.objective.ignore_index
    return (counted if weight is None else weight.to(like.dtype)[labels * counted] * counted).sum()


def of_logits(
    local: Callable[..., Scored],
    logits: Any,
    class_dim: int,
    target: Tensor,
    request: Request,
    weight: Tensor | None,
    normalizer: Normalizer,
) -> Scored:
    """`local` takes this rank's logits, then what `over_tokens` passes."""
    if not is_dtensor(logits):
        raise ValueError("the target or weight is a DTensor but the logits are not: pass all as DTensors, or none")
    mesh, dims = logits.device_mesh, sharded_dims("the logits", logits)
    shard = vocabulary_shard("the logits", mesh, [dim == class_dim for dim in dims], logits.shape[class_dim])
    token_dims = [None if dim is None or dim == class_dim else dim - (dim > class_dim) for dim in dims]
    shape = logits.shape[:class_dim] + logits.shape[class_dim + 1 :]
    checks.check_class_weights(weight, logits.shape[class_dim], logits.device)
    return over_tokens(
        lambda *rest: local(logits.to_local(), *rest),
        mesh, token_dims, shape, shard, target, request, weight, normalizer,
        soft_dims=dims if target.is_floating_point() else None,
    )  # fmt: skip


def of_head(
    local: Callable[..., Scored],
    hidden: Any,
    head: Any,
    bias: Any,
    target: Tensor,
    request: Request,
    weight: Tensor | None,
    normalizer: Normalizer,
) -> Scored:
    """`local` takes this rank's hidden states, head and bias, then what `over_tokens` passes."""
    if not any_among(hidden, head):
        raise ValueError("some arguments are DTensors but neither input nor linear_weight is: pass plain tensors")
    mesh = (hidden if is_dtensor(hidden) else head).device_mesh
    if not is_dtensor(hidden) and mesh.mesh_dim_names != ("tp",):
        raise ValueError(
            "linear_weight is a DTensor and input is not, so the ranks may have the same tokens (tensor parallel) or "
            "different ones (FSDP). For tensor parallel, pass DTensor.from_local(input, mesh, [Replicate()]) or name "
            "the mesh dimension 'tp'. For FSDP, compute the loss inside the sharded module's forward, as "
            "LinearCrossEntropyLoss does"
        )
    nowhere: list[int | None] = [None] * mesh.ndim
    head_dims = sharded_dims("linear_weight", head) if is_dtensor(head) else nowhere
    hidden_dims = sharded_dims("input", hidden) if is_dtensor(hidden) else nowhere
    if 1 in head_dims or hidden.dim() - 1 in hidden_dims:
        raise ValueError("the hidden dimension is split: split the head by class instead, as ColwiseParallel does")
    shard = vocabulary_shard("linear_weight", mesh, [dim == 0 for dim in head_dims], head.shape[0])
    # Ranks that share out the classes all need the same tokens, so sequence parallelism ends here.
    token_dims = [tokens if classes is None else None for tokens, classes in zip(hidden_dims, head_dims, strict=True)]
    checks.check_class_weights(weight, head.shape[0], hidden.device)

    def parameter(tensor: Any) -> Any:
        gradient = summed_over(token_dims, head_dims)
        return None if tensor is None else placed(tensor, mesh, head_dims).to_local(grad_placements=gradient)

    tensors = placed(hidden, mesh, token_dims).to_local(), parameter(head), parameter(bias)
    loss, stats = over_tokens(
        lambda *rest: local(*tensors, *rest),
        mesh,
        token_dims,
        hidden.shape[:-1],
        shard,
        target,
        request,
        weight,
        normalizer,
    )
    if is_dtensor(hidden):
        return loss, stats
    return whole(loss), None if stats is None else TokenStats(*map(whole, stats))
