"""Checks of the tensors that a caller passes, with errors that name the argument. They run before any work starts."""

import torch
from torch import Tensor

from .call import Targets, required
from .options import LARGEST, SMALLEST
from .torch_internals import assert_on_device

FLOAT_DTYPES = (torch.bfloat16, torch.float32, torch.float16, torch.float64)
LABEL_DTYPES = (torch.int64, torch.int32, torch.uint8)


def check_tensor(
    name: str, tensor: object, dtypes: tuple[torch.dtype, ...], device: torch.device | None = None
) -> None:
    """Refuse anything but a dense tensor of one of `dtypes`, on `device` if one is given."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be one of {', '.join(str(dtype) for dtype in dtypes)}, got {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor: pass to_dense() of a sparse one, or values() of a nested one")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on the input's device, {device}, but is on {tensor.device}")


def check_shape(name: str, tensor: Tensor, shape: tuple[int, ...], meaning: str) -> None:
    """Refuse any other shape. `meaning` explains the right one in the error, as in "one value a class"."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, {meaning}, got {list(tensor.shape)}")


def check_constant(name: str, tensor: Tensor) -> None:
    """Refuse a tensor that expects a gradient which the loss does not give it."""
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} gets no gradient: detach it")


def require(condition: Tensor, error: type[Exception], message: str) -> None:
    """Raise `error` unless all of `condition` holds. Off the CPU the device asserts it, so the host need not wait."""
    if not condition.is_cpu:
        assert_on_device(condition.all(), f"crossent_triton: {message}")
    elif not condition.numpy().all():
        raise error(message)


def check_label_range(labels: Tensor, classes: Tensor | int, ignore_index: int) -> None:
    """Refuse a label that is neither a class nor `ignore_index`, on a CPU. On a GPU the kernels assert it."""
    if labels.is_cpu:
        values = labels.numpy().astype("int64", copy=False)
        wrong = values[((values < 0) | (values >= int(classes))) & (values != ignore_index)]
        if wrong.size:
            raise IndexError(f"target {wrong[0]} is out of bounds for {classes} classes, and is not ignore_index")


def check_values(targets: Targets, classes: Tensor | int, ignore_index: int) -> None:
    """Refuse classes and temperatures that are out of range. `classes` is the size of the whole vocabulary."""
    if targets.labels is not None:
        check_label_range(targets.labels, classes, ignore_index)
    if targets.selected is not None:
        message = "a class in target or support is out of bounds: pad target with ignore_index, and support with -1"
        require((targets.selected >= -1) & (targets.selected < classes), IndexError, message)
    if targets.temperatures is not None:
        usable = (targets.temperatures >= SMALLEST) & (targets.temperatures <= LARGEST)
        ignored = required(targets.labels).long() == ignore_index  # as uint8, -100 would be class 156
        require(usable | ignored, ValueError, "temperature must be positive and finite")
