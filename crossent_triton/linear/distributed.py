"""A head whose classes are split over ranks: this rank's part of a DTensor, and its place in the vocabulary."""

from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

from ..core.call import Call
from ..core.options import Request
from ..core.targets import Given
from ..kernels.arguments import Objective
from ..parallel import dtensor, shards
from .head import BY_TOKEN, Head, class_count
from .tokens import is_capturing

# A CUDA graph cannot read what the other ranks say, so it goes by what they said while it was warmed up.
latest_shards: dict[Hashable, shards.Shard] = {}


class Place(NamedTuple):
    """This rank's classes among all of them. Rows of the head past `vocab_size` are padding, and are not counted."""

    first_class: int
    classes: int
    vocabulary: int
    widest: int  # the most classes that a rank has. All plan for that many, so that they cut the same tiles


def unsharded_place(call: Call[Head]) -> Place:
    classes = class_count(call.student, call.request)
    return Place(first_class=0, classes=classes, vocabulary=classes, widest=classes)


def sharded_place(
    call: Call[Head], proposal: tuple[int, ...], must_match: tuple[object, ...]
) -> tuple[Place, shards.Shard]:
    """Shake hands with the other ranks."""
    head, request, rows = call.student, call.request, call.student.weight.shape[0]
    key = request._replace(max_workspace_bytes=None, weight_grad=None), head.weight.shape, proposal
    if not is_capturing(head.hidden):
        latest_shards[key] = shards.locate(call, head.hidden, rows, proposal, must_match)
    elif key not in latest_shards:
        raise RuntimeError("call a sharded head once before capturing it in a CUDA graph")
    shard = latest_shards[key]
    vocabulary = shard.vocabulary if request.vocab_size is None else request.vocab_size
    if vocabulary > shard.vocabulary:
        raise ValueError(f"vocab_size is {vocabulary}, but linear_weight has only {shard.vocabulary} rows")
    classes = min(max(vocabulary - shard.first_class, 0), rows)
    return Place(shard.first_class, classes, vocabulary, min(shard.widest, vocabulary)), shard


def split_head(
    head: Head, teacher: Head | None, stored_logits: Tensor | None, given: Given, objective: Objective, request: Request
) -> tuple[Head, Head | None, Tensor | None, dtensor.Split]:
    """From arguments among which are DTensors: this rank's head, its part of the teacher, and the rest of its call."""
    hidden, weight = head.hidden, head.weight
    if dtensor.is_dtensor(hidden):
        mesh = hidden.device_mesh
    elif dtensor.is_dtensor(weight):
        mesh = weight.device_mesh
    else:
        raise ValueError("some arguments are DTensors but neither input nor linear_weight is: pass plain tensors")
    if not dtensor.is_dtensor(hidden) and mesh.mesh_dim_names != ("tp",):
        raise ValueError(
            "linear_weight is a DTensor and input is not, so the ranks may have the same tokens (tensor parallel) or "
            "different ones (FSDP). For tensor parallel, pass DTensor.from_local(input, mesh, [Replicate()]) or name "
            "the mesh dimension 'tp'. For FSDP, compute the loss inside the sharded module's forward, as "
            "LinearCrossEntropyLoss does"
        )
    nowhere: dtensor.Dims = [None] * mesh.ndim
    class_dims = dtensor.sharded_dims("linear_weight", weight) if dtensor.is_dtensor(weight) else nowhere
    hidden_dims = dtensor.sharded_dims("input", hidden) if dtensor.is_dtensor(hidden) else nowhere
    if 1 in class_dims or hidden.dim() - 1 in hidden_dims:
        raise ValueError("the hidden dimension is split: split the head by class instead, as ColwiseParallel does")
    rows, is_split = len(weight), [dim == 0 for dim in class_dims]
    request, own_classes = dtensor.on_vocabulary_shard("linear_weight", mesh, is_split, rows, request)
    teacher_classes = rows if teacher is None else len(teacher.weight)
    if stored_logits is not None:
        teacher_classes = stored_logits.shape[-1]
    if request.process_group is not None and teacher_classes != rows:
        raise ValueError("the teacher must have as many classes as a linear_weight that is a DTensor split by class")
    # Ranks that share out the classes all need the same tokens, so sequence parallelism ends here.
    token_dims = [tokens if classes is None else None for tokens, classes in zip(hidden_dims, class_dims, strict=True)]

    def local_part(name: str, tensor: Tensor | None) -> Tensor | None:
        if name in BY_TOKEN:
            return dtensor.local_part(tensor, mesh, token_dims)
        return dtensor.local_part(tensor, mesh, class_dims, dtensor.summed_over(token_dims, class_dims))

    def local_head(side: Head) -> Head:
        return Head._make([local_part(name, tensor) for name, tensor in zip(Head._fields, side, strict=True)])

    local, local_teacher = local_head(head), None if teacher is None else local_head(teacher)
    split = dtensor.Split(
        given, objective, request, mesh, token_dims, hidden.shape[:-1], returns_dtensors=dtensor.is_dtensor(hidden)
    )
    split = dtensor.with_local_targets(split, request.vocab_size or rows, own_classes, local.hidden)
    logits_dims = [hidden.dim() - 1 if by_class else dim for by_class, dim in zip(is_split, token_dims, strict=True)]
    return local, local_teacher, dtensor.local_part(stored_logits, mesh, logits_dims), split
