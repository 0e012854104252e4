"""Bad arguments, refused by name before any work starts."""

import math
import numbers
import operator

import torch
from torch import Tensor

from .kernels.arguments import Normalizer, Objective
from .request import REDUCTIONS

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
LABEL_DTYPES = (torch.int64, torch.int32, torch.uint8)


def number(name: str, value: float) -> float:
    if isinstance(value, Tensor) and (value.requires_grad or not value.is_cpu):
        raise TypeError(f"{name} must be a number: it gets no gradient, and is not read from a device")
    return float(value)


def positive(name: str, value: float) -> float:
    if not 0 < (value := number(name, value)) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return value


def objective_of(
    ignore_index: int,
    logit_scale: float,
    softcap: float | None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    temperature: float = 1.0,
) -> Objective:
    label_smoothing, z_loss = number("label_smoothing", label_smoothing), number("z_loss", z_loss)
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, got {label_smoothing}")
    if not 0 <= z_loss < math.inf:
        raise ValueError(f"z_loss must be zero or positive, and finite, got {z_loss}")
    if isinstance(ignore_index, float) or ignore_index is None:
        raise TypeError(f"ignore_index must be an integer, got {ignore_index!r}")
    gain, squash = positive("logit_scale", logit_scale), None
    if softcap is not None:
        cap = positive("softcap", softcap)
        gain, squash = cap, gain / cap
    gain /= positive("temperature", temperature)
    return Objective(operator.index(ignore_index), gain, squash, label_smoothing or None, z_loss)


def reduction_of(reduction: str, size_average: bool | None = None, reduce: bool | None = None) -> str:
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', got {reduction!r}")
    return reduction


def normalizer_of(normalizer: Normalizer, reduction: str, device: torch.device) -> Normalizer:
    if normalizer is None:
        return None
    if reduction != "mean":
        raise ValueError(f"normalizer replaces the denominator of reduction='mean', got reduction={reduction!r}")
    if isinstance(normalizer, Tensor):
        if normalizer.dim() != 0 or normalizer.requires_grad:
            raise ValueError("a tensor normalizer must have no dimensions and must not require a gradient")
        normalizer = normalizer.full_tensor() if hasattr(normalizer, "full_tensor") else normalizer
        return normalizer.to(device, non_blocking=device.type == "cuda")
    if not isinstance(normalizer, numbers.Real) or not 0 <= normalizer < math.inf:
        raise ValueError(f"normalizer must be a 0-d tensor or a finite number that is not negative, got {normalizer}")
    return float(normalizer)


def check_tensor(
    name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be one of {', '.join(str(dtype) for dtype in dtypes)}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, but is on {tensor.device}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, {meaning}, got {list(tensor.shape)}")


def check_labels(target: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    check_tensor("a target of class indices", target, LABEL_DTYPES, device)
    check_shape("target", target, shape, "one class index a token")


def check_class_weights(weight: Tensor | None, classes: int, device: torch.device, soft: bool = False) -> None:
    if weight is not None:
        check_tensor("weight", weight, FLOAT_DTYPES, device)
        check_shape("weight", weight, (classes,), "one value a class")
        if not soft and weight.requires_grad and torch.is_grad_enabled():
            raise ValueError("with class indices as the target, the loss is not differentiable in weight")


def check_label_range(labels: Tensor, classes: int, ignore_index: int) -> None:
    """Only on the CPU. On a GPU the kernel asserts it, so that the host need not wait."""
    if labels.is_cpu:
        values = labels.numpy().astype("int64", copy=False)
        wrong = values[((values < 0) | (values >= classes)) & (values != ignore_index)]
        if wrong.size:
            raise IndexError(f"target {wrong[0]} is out of bounds for {classes} classes, and is not ignore_index")
