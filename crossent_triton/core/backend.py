"""Which implementation of the row maths a tensor gets: the Triton kernels or plain PyTorch."""

import functools
import importlib.util
import os
from typing import Any

import torch
from torch import Tensor

from . import plain
from .torch_internals import constant_when_compiling

HAS_TRITON = importlib.util.find_spec("triton") is not None
OLDEST_CAPABILITY = (7, 5)


@functools.cache
def triton_supports(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    # Fake tensors can be on a GPU that is not there.
    real = torch.cuda.is_available() and torch.version.hip is None
    return not real or torch.cuda.get_device_capability(device) >= OLDEST_CAPABILITY


@constant_when_compiling
def device_uses_kernels(device: torch.device) -> bool:
    choice = os.environ.get("CROSSENT_BACKEND") or "auto"
    if choice == "auto":
        return HAS_TRITON and (triton_supports(device) or (device.type == "cpu" and is_interpreted()))
    if choice not in ("triton", "torch"):
        raise ValueError(f"CROSSENT_BACKEND must be 'auto', 'triton' or 'torch', got {choice!r}")
    if choice == "triton" and not HAS_TRITON:
        raise ImportError("CROSSENT_BACKEND is 'triton', but Triton is not installed")
    return choice == "triton"


def is_interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def uses_kernels(tensor: Tensor) -> bool:
    """The kernels compute in fp32, so float64 is left to PyTorch."""
    return device_uses_kernels(tensor.device) and tensor.dtype != torch.float64


@functools.cache
def kernels(family: str = "row") -> Any:
    """Imported on first use: Triton may be absent, and it reads TRITON_INTERPRET as each kernel is defined."""
    return importlib.import_module(f"..kernels.{family}.launch", __package__)


def backend_for(tensor: Tensor, family: str = "row") -> Any:
    """A module with `row_pass`, `merge` and `reduce`, or for the family "matrix", a head's passes over matrices."""
    if uses_kernels(tensor):
        return kernels(family)
    return plain if family == "row" else plain.matrix
