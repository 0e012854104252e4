"""Which implementation of the row maths a tensor gets: the Triton kernels, or plain PyTorch in `plain/`.

The environment variable CROSSENT_BACKEND can force either, with "triton" or "torch".
"""

import functools
import importlib.util
import os
from types import ModuleType
from typing import Literal, overload

import torch
from torch import Tensor

from . import plain
from .torch_internals import constant_when_compiling

HAS_TRITON = importlib.util.find_spec("triton") is not None
OLDEST_CAPABILITY = (7, 5)


@functools.cache
def triton_supports(device: torch.device) -> bool:
    """Whether a device is a GPU that the kernels compile for: any of AMD's, or NVIDIA's from `OLDEST_CAPABILITY`."""
    if device.type != "cuda":
        return False
    # Fake tensors can be on a GPU that is not there, and so cannot be asked.
    is_real_nvidia = torch.cuda.is_available() and torch.version.hip is None
    return not is_real_nvidia or torch.cuda.get_device_capability(device) >= OLDEST_CAPABILITY


@constant_when_compiling
def device_uses_kernels(device: torch.device) -> bool:
    """What CROSSENT_BACKEND says. By default, whether Triton can run here: on a CPU, only in its interpreter."""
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
    """Whether a tensor goes to the Triton kernels. They compute in fp32, so float64 is left to PyTorch."""
    return device_uses_kernels(tensor.device) and tensor.dtype != torch.float64


@functools.cache
def kernels(family: Literal["row", "head", "binary", "matrix"] = "row") -> ModuleType:
    """The module that launches a family of kernels, `kernels/<family>/launch.py`.

    It is imported on first use, because Triton may be absent, and reads TRITON_INTERPRET as each kernel is defined.
    """
    return importlib.import_module(f"..kernels.{family}.launch", __package__)


class RowBackend:
    """For the type checker: the functions that `plain` and `kernels/row/launch.py` both have."""

    row_pass = staticmethod(plain.row_pass)
    merge = staticmethod(plain.merge)
    reduce = staticmethod(plain.reduce)


class MatrixBackend:
    """For the type checker: the functions that `plain.matrix` and `kernels/matrix/launch.py` both have."""

    scale_rows = staticmethod(plain.matrix.scale_rows)
    extremes = staticmethod(plain.matrix.extremes)
    cast = staticmethod(plain.matrix.cast)
    correct = staticmethod(plain.matrix.correct)
    moments = staticmethod(plain.matrix.moments)
    gather = staticmethod(plain.matrix.gather)
    group_maxima = staticmethod(plain.matrix.group_maxima)
    highest = staticmethod(plain.matrix.highest)


@overload
def backend_for(tensor: Tensor, family: Literal["row"] = "row") -> RowBackend: ...
@overload
def backend_for(tensor: Tensor, family: Literal["matrix"]) -> MatrixBackend: ...
def backend_for(tensor: Tensor, family: Literal["row", "matrix"] = "row") -> object:
    """The module that does the row maths for this tensor or, for "matrix", a head's passes over matrices."""
    if uses_kernels(tensor):
        return kernels(family)
    return plain if family == "row" else plain.matrix
