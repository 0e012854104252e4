"""The tensors of a head and of its gradient, and the rules for their shapes and dtypes."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core import checks
from ..core.call import required
from ..core.options import Request


class Head(NamedTuple):
    """A side whose logits are `hidden @ weight.T + bias + adapter_hidden @ adapter_weight.T`.

    The last term is a low-rank adapter's, such as LoRA on the output layer.
    """

    hidden: Tensor  # [..., H]
    weight: Tensor  # [classes, H]
    bias: Tensor | None = None  # [classes]
    adapter_hidden: Tensor | None = None  # [..., rank]
    adapter_weight: Tensor | None = None  # [classes, rank]


# The fields with a row for each token. All others have one for each class.
BY_TOKEN = ("hidden", "adapter_hidden")


class HeadGradients(NamedTuple):
    """A gradient, or a sum that will become one, for each tensor that needs it."""

    hidden: Tensor | None = None
    weight: Tensor | None = None
    bias: Tensor | None = None
    adapter_hidden: Tensor | None = None
    adapter_weight: Tensor | None = None
    probabilities: Tensor | None = None  # of a probability target

    def by_token(self) -> dict[str, Tensor]:
        """Those of the hidden states that are set, by name."""
        return {name: each for name in BY_TOKEN if (each := getattr(self, name)) is not None}

    def by_class(self) -> dict[str, Tensor]:
        """Those of the parameters that are set, by name."""
        return {name: each for name in PARAMETERS if (each := getattr(self, name)) is not None}


PARAMETERS = tuple(name for name in HeadGradients._fields if name in Head._fields and name not in BY_TOKEN)


def without_padding(head: Head, classes: int) -> Head:
    """With only the first `classes` rows of each tensor that has a row for each class."""
    if head.weight.shape[0] == classes:
        return head
    by_class = {name: each for name, each in head._asdict().items() if each is not None and name not in BY_TOKEN}
    return head._replace(**{name: each[:classes] for name, each in by_class.items()})


# What errors call each field: the public argument, where there is one.
STUDENT_NAMES = {name: name for name in Head._fields} | {
    "hidden": "input",
    "weight": "linear_weight",
    "bias": "linear_bias",
}
TEACHER_NAMES = {name: f"teacher_{name}" for name in Head._fields} | {"hidden": "teacher_input"}


def check_head(head: Head, names: dict[str, str] = STUDENT_NAMES, device: torch.device | None = None) -> None:
    """Refuse tensors that do not fit together, or are not on `device`."""
    hidden, weight = head.hidden, head.weight
    checks.check_tensor(names["hidden"], hidden, checks.FLOAT_DTYPES, device)
    checks.check_tensor(names["weight"], weight, checks.FLOAT_DTYPES, hidden.device)
    for field in ("bias", "adapter_hidden", "adapter_weight"):
        if (tensor := getattr(head, field)) is not None:
            checks.check_tensor(names[field], tensor, checks.FLOAT_DTYPES, hidden.device)
    if weight.dim() == 1:
        raise ValueError(
            f"{names['weight']} has shape {list(weight.shape)}, as it does while ZeRO-3 or FSDP has it sharded. "
            "Compute the loss where it is gathered, inside the head's own call, "
            "as LinearCrossEntropyLoss and hf.patch do"
        )
    if hidden.dim() == 0 or weight.dim() != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{names['hidden']} must be [..., H] and {names['weight']} [V, H], "
            f"got {list(hidden.shape)} and {list(weight.shape)}"
        )
    if head.bias is not None:
        checks.check_shape(names["bias"], head.bias, weight.shape[:1], "one value a class")
    if (head.adapter_hidden is None) != (head.adapter_weight is None):
        raise ValueError(f"{names['adapter_hidden']} and {names['adapter_weight']} must be given together")
    if head.adapter_weight is not None:
        rank, adapter_hidden = head.adapter_weight.shape[-1], required(head.adapter_hidden)
        checks.check_shape(names["adapter_weight"], head.adapter_weight, (weight.shape[0], rank), "one row a class")
        checks.check_shape(names["adapter_hidden"], adapter_hidden, (*hidden.shape[:-1], rank), "one row a token")


def check_teacher(teacher: Head | Tensor, head: Head, request: Request) -> None:
    """A teacher is a head, or its stored logits."""
    if isinstance(teacher, Head):
        check_head(teacher, TEACHER_NAMES, head.hidden.device)
        given, classes, name, unit = teacher.hidden, teacher.weight.shape[0], "teacher_weight", "rows"
    else:
        checks.check_tensor("teacher_input", teacher, checks.FLOAT_DTYPES, head.hidden.device)
        given, classes, name, unit = (
            teacher,
            teacher.shape[-1] if teacher.dim() else 0,
            "teacher_input",
            "logits a token",
        )
    if given.dim() == 0 or (given.shape[-1] == 0 and isinstance(teacher, Head)):
        raise ValueError("teacher_input must have at least one feature")
    checks.check_shape("teacher_input", given, (*head.hidden.shape[:-1], given.shape[-1]), "with the tokens of input")
    if request.vocab_size is None or request.process_group is not None:
        if classes != head.weight.shape[0]:
            remedy = "pass vocab_size if the rest is padding" if request.process_group is None else "split both alike"
            remedy += "" if isinstance(teacher, Head) else ", or pass teacher_weight if these are hidden states"
            raise ValueError(f"{name} has {classes} {unit} and linear_weight {head.weight.shape[0]} rows: {remedy}")
    elif classes < request.vocab_size:
        raise ValueError(f"vocab_size is {request.vocab_size}, but {name} has only {classes} {unit}")


def class_count(head: Head, request: Request) -> int:
    """How many of the head's rows are classes. A shard counts all of its own, since it does not yet know its place."""
    rows = head.weight.shape[0]
    if request.vocab_size is None or request.process_group is not None:
        return rows
    if request.vocab_size > rows:
        raise ValueError(f"vocab_size is {request.vocab_size}, but linear_weight has only {rows} rows")
    return request.vocab_size


def matmul_dtype(head: Head, names: dict[str, str], casts_weight: bool) -> torch.dtype:
    """The dtype in which `F.linear` would multiply. Autocast's casts are left to the tiles, which spares a copy."""
    dtypes, device = [each.dtype for each in head if each is not None], head.hidden.device.type
    if torch.float64 not in dtypes and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    dtype = head.hidden.dtype
    if not casts_weight and any([each is not None and each.dtype != dtype for each in (head.weight, head.bias)]):
        operands = f"{names['hidden']}, {names['weight']} and {names['bias']}"
        raise TypeError(f"outside autocast, {operands} must have one dtype, got {dtypes}")
    return dtype


def with_dtypes(request: Request, head: Head, teacher: Head | Tensor | None, casts_weights: bool = False) -> Request:
    """The request, with the dtypes of the matmuls and of the logits filled in."""
    dtype = matmul_dtype(head, STUDENT_NAMES, casts_weights)
    unrounded = torch.float64 if dtype == torch.float64 else torch.float32
    if request.logits_dtype not in (None, dtype, unrounded):
        raise ValueError(f"logits_dtype must be None, {unrounded} or the operands' {dtype}; got {request.logits_dtype}")
    teacher_dtype = None
    if isinstance(teacher, Head):
        teacher_dtype = matmul_dtype(teacher, TEACHER_NAMES, casts_weights)
        if (teacher_dtype == torch.float64) != (dtype == torch.float64):
            raise TypeError("teacher_input and input must both be float64, or neither")
    return request._replace(dtype=dtype, teacher_dtype=teacher_dtype, logits_dtype=request.logits_dtype or unrounded)
