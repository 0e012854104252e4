"""DTensor arguments, taken apart into this rank's tensors and a process group, and the results put together.

Neither the logits nor the head are ever gathered. `torch.distributed.tensor` is slow to import, and is not
touched unless the caller has imported it.
"""

import math
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.call import Head, Scores
from ..core.checks import check_values, require
from ..core.options import Request
from ..core.plain import divisor_of
from ..core.targets import PER_TOKEN, Given, targets_of
from ..core.torch_internals import is_plain_eager
from ..kernels.arguments import Objective

# For each dimension of a mesh, the tensor's dimension that is split over it.
Dims = list[int | None]


class Local(NamedTuple):
    """The arguments of this rank's call."""

    student: Any
    teacher: Any
    given: Given
    objective: Objective
    request: Request


class Split(NamedTuple):
    local: Local
    mesh: Any
    token_dims: Dims
    shape: torch.Size  # of all ranks' tokens
    denominator: Any  # where a mean is over several ranks' tokens, and each has taken a sum
    plain: bool = False  # whether the results are to be ordinary tensors


def is_dtensor(tensor: Tensor | None) -> bool:
    return hasattr(tensor, "placements")


def any_among(*tensors: Tensor | None) -> bool:
    if not torch.compiler.is_compiling() and "torch.distributed.tensor" not in sys.modules:
        return False
    return True in [hasattr(each, "placements") for each in tensors if each is not None]


def whole(tensor: Any) -> Any:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def sharded_dims(name: str, tensor: Any) -> Dims:
    api = torch.distributed.tensor
    if any(type(placement) not in (api.Shard, api.Replicate) for placement in tensor.placements):
        raise ValueError(f"{name} is placed as {tensor.placements}: redistribute it to Shard or Replicate first")
    return [p.dim % tensor.dim() if p.is_shard() else None for p in tensor.placements]


def placements(dims: Dims) -> list[Any]:
    api = torch.distributed.tensor
    return [api.Replicate() if dim is None else api.Shard(dim) for dim in dims]


def placed(tensor: Any, mesh: Any, dims: Dims) -> Any:
    """As a DTensor split on `dims`. A plain tensor counts as the whole, the same on every rank."""
    if not is_dtensor(tensor):
        tensor = torch.distributed.tensor.DTensor.from_local(tensor, mesh, placements([None] * mesh.ndim))
    if tensor.device_mesh != mesh:
        raise ValueError(f"all DTensor arguments must be on one mesh, got {mesh} and {tensor.device_mesh}")
    return tensor.redistribute(mesh, placements(dims))


def local_part(tensor: Any, mesh: Any, dims: Dims, gradient: list[Any] | None = None) -> Any:
    return None if tensor is None else placed(tensor, mesh, dims).to_local(grad_placements=gradient)


def summed_over(token_dims: Dims, otherwise: Dims) -> list[Any]:
    """The placements of something to which each rank's tokens add a part."""
    partial = torch.distributed.tensor.Partial()
    return [other if dim is None else partial for dim, other in zip(token_dims, placements(otherwise), strict=True)]


def on_vocabulary_shard(
    name: str, mesh: Any, is_split: list[bool], classes: int, request: Request
) -> tuple[Request, slice]:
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


def global_denominator(given: Given, shape: torch.Size, like: Tensor, objective: Objective) -> Any:
    normalizer = objective.normalizer if given.normalizer is None else given.normalizer
    if normalizer is not None:
        return divisor_of(normalizer, like)
    labels = targets_of(given, shape, like, objective.ignore_index).labels
    if labels is None:
        return math.prod(shape)
    counted = labels.long() != objective.ignore_index
    return (counted if given.weight is None else given.weight.to(like.dtype)[labels.long() * counted] * counted).sum()


def split_tokens(
    local: Local, mesh: Any, token_dims: Dims, shape: torch.Size, classes: int, own: slice, like: Tensor
) -> Split:
    """`local` has this rank's sides already. `like` is a tensor of this rank in the accumulator's dtype."""
    given, objective, request = local.given, local.objective, local.request
    soft = given.target is not None and given.target.is_floating_point()
    if soft and request.process_group is not None:
        raise ValueError("a vocabulary-parallel loss takes class indices as its target, not probabilities")
    given = Given(*[each if soft and each is given.target else whole(each) for each in given])
    if given.temperature is not None:
        given = given._replace(temperature=given.temperature.expand(shape))
    denominator = None
    if any(dim is not None for dim in token_dims):
        # Every rank looks at every token, or one that met a bad label alone would leave the others waiting.
        if not soft and (targets := targets_of(given, shape, like, objective.ignore_index)).labels is not None:
            labels = targets.labels.long() + 0  # a collective's result, waited for
            if is_plain_eager((labels,)):
                check_values(targets._replace(labels=labels), classes, objective.ignore_index)
                known = ((labels >= 0) & (labels < classes)) | (labels == objective.ignore_index)
                require(known, IndexError, "a target is neither a class index nor ignore_index")
        if request.reduction == "mean":
            denominator = global_denominator(given, shape, like, objective)
            given, objective = given._replace(normalizer=None), objective._replace(normalizer=None)
            request = request._replace(reduction="sum")
    parts = {name: local_part(getattr(given, name), mesh, token_dims) for name in PER_TOKEN}
    given = given._replace(**parts, weight=None if given.weight is None else given.weight[own])
    return Split(
        local._replace(given=given, objective=objective, request=request), mesh, token_dims, shape, denominator
    )


def accumulator_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(0, dtype=torch.promote_types(tensor.dtype, torch.float32))


def split_logits(logits: Any, teacher: Any, given: Given, objective: Objective, request: Request) -> Split:
    if not is_dtensor(logits):
        raise ValueError("another argument is a DTensor but the logits are not: pass all as DTensors, or none")
    mesh, dims, last, classes = (
        logits.device_mesh,
        sharded_dims("the logits", logits),
        logits.dim() - 1,
        logits.shape[-1],
    )
    request, own = on_vocabulary_shard("the logits", mesh, [dim == last for dim in dims], classes, request)
    local = Local(logits.to_local(), local_part(teacher, mesh, dims), given, objective, request)
    token_dims = [None if dim == last else dim for dim in dims]
    return split_tokens(local, mesh, token_dims, logits.shape[:-1], classes, own, accumulator_like(local.student))


def split_head(head: Head, teacher: Head, given: Given, objective: Objective, request: Request) -> Split:
    hidden, weight = head.hidden, head.weight
    if not any_among(hidden, weight):
        raise ValueError("some arguments are DTensors but neither input nor linear_weight is: pass plain tensors")
    mesh = (hidden if is_dtensor(hidden) else weight).device_mesh
    if not is_dtensor(hidden) and mesh.mesh_dim_names != ("tp",):
        raise ValueError(
            "linear_weight is a DTensor and input is not, so the ranks may have the same tokens (tensor parallel) or "
            "different ones (FSDP). For tensor parallel, pass DTensor.from_local(input, mesh, [Replicate()]) or name "
            "the mesh dimension 'tp'. For FSDP, compute the loss inside the sharded module's forward, as "
            "LinearCrossEntropyLoss does"
        )
    nowhere: Dims = [None] * mesh.ndim
    class_dims = sharded_dims("linear_weight", weight) if is_dtensor(weight) else nowhere
    hidden_dims = sharded_dims("input", hidden) if is_dtensor(hidden) else nowhere
    if 1 in class_dims or hidden.dim() - 1 in hidden_dims:
        raise ValueError("the hidden dimension is split: split the head by class instead, as ColwiseParallel does")
    request, own = on_vocabulary_shard("linear_weight", mesh, [dim == 0 for dim in class_dims], len(weight), request)
    if request.process_group is not None and teacher.weight is not None and len(teacher.weight) != len(weight):
        raise ValueError("teacher_weight must have as many rows as a linear_weight that is a DTensor split by class")
    # Ranks that share out the classes all need the same tokens, so sequence parallelism ends here.
    token_dims = [tokens if classes is None else None for tokens, classes in zip(hidden_dims, class_dims, strict=True)]

    def local_head(side: Head) -> Head:
        by_token = (local_part(each, mesh, token_dims) for each in (side.hidden, side.adapter_hidden))
        gradient = summed_over(token_dims, class_dims)
        by_class = (
            local_part(each, mesh, class_dims, gradient) for each in (side.weight, side.bias, side.adapter_weight)
        )
        return Head(next(by_token), next(by_class), next(by_class), next(by_token), next(by_class))

    local = Local(local_head(head), local_head(teacher), given, objective, request)
    classes, like = request.vocab_size or len(weight), accumulator_like(local.student.hidden)
    split = split_tokens(local, mesh, token_dims, hidden.shape[:-1], classes, own, like)
    return split._replace(plain=not is_dtensor(hidden))


def assembled(scores: Scores, split: Split) -> Scores:
    mesh, DTensor = split.mesh, torch.distributed.tensor.DTensor
    everywhere: Dims = [None] * mesh.ndim

    def per_token(values: Tensor) -> Any:
        shape = split.shape + values.shape[len(split.shape) :]
        strides = torch.empty(shape, device="meta").stride()
        return DTensor.from_local(values, mesh, placements(split.token_dims), shape=shape, stride=strides)

    def reduced(loss: Tensor) -> Any:
        loss = DTensor.from_local(loss, mesh, summed_over(split.token_dims, everywhere)).full_tensor()
        return placed(loss if split.denominator is None else loss / split.denominator, mesh, everywhere)

    loss = reduced(scores.loss) if split.local.request.reduced else None
    rest = [None if each is None or (each is scores.loss and loss is not None) else per_token(each) for each in scores]
    scores = Scores(*rest) if loss is None else Scores(*rest)._replace(loss=loss)
    return Scores(*map(whole, scores)) if split.plain else scores
