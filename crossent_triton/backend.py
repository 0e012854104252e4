"""Which implementation of the row maths a tensor gets: the Triton kernels or plain PyTorch."""

import functools
import importlib.util
import os
from types import ModuleType

import torch
from torch import Tensor

from . import plain_rows
from .modes import constant_when_compiling

HAS_TRITON = importlib.util.find_spec("triton") is not None


@constant_when_compiling
def device_uses_kernels(device_type: str) -> bool:
    choice = os.environ.get("CROSSENT_BACKEND") or "auto"
    if choice not in ("auto", "triton", "torch"):
        raise ValueError(f"CROSSENT_BACKEND must be 'auto', 'triton' or 'torch', got {choice!r}")
    if choice == "triton" and not HAS_TRITON:
        raise ImportError("CROSSENT_BACKEND is 'triton', but Triton is not installed")
    if choice != "auto":
        return choice == "triton"
    interpreted = device_type == "cpu" and os.environ.get("TRITON_INTERPRET") == "1"
    return HAS_TRITON and (device_type == "cuda" or interpreted)


def uses_kernels(tensor: Tensor) -> bool:
    """The kernels compute in fp32, so float64 is left to PyTorch."""
    return device_uses_kernels(tensor.device.type) and tensor.dtype != torch.float64


@functools.cache
def kernels() -> ModuleType:
    """Imported on first use: Triton may be absent, and it reads TRITON_INTERPRET as each kernel is defined."""
    return importlib.import_module(".kernels.launch", __package__)


def rows_for(tensor: Tensor) -> ModuleType:
    """A module with `sweep`, `merge` and `reduce`."""
    return kernels() if uses_kernels(tensor) else plain_rows
