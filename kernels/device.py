"""The GPU that a launch goes to, and the options that every launch has."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import numpy
import torch
import triton

from .numerics import INTERPRETED, TRITON_VERSION
from .tiling import L2_MIB, Machine

planner_lock = threading.Lock()
compiled_kernels: dict[tuple[Any, ...], Any] = {}


def entered(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current GPU, whichever one the tensors are on."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@functools.cache
def machine_of(device: torch.device) -> Machine:
    if INTERPRETED:
        return Machine(warp_size=32, multiprocessors=1, l2_bytes=0, clusters=False)
    driver = triton.runtime.driver.active
    with entered(device):
        target = driver.get_current_target()
        multiprocessors = driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]
    # Reductions across a cluster compile from Triton 3.8 on.
    clusters = target.backend == "cuda" and 90 <= target.arch < 120 and TRITON_VERSION >= (3, 8)
    return Machine(target.warp_size, multiprocessors, L2_MIB.get(target.arch, 0) << 20, clusters)


@contextlib.contextmanager
def without_cluster_planner() -> Iterator[None]:
    """Triton 3.8 aborts on a cluster kernel of this size, in a pass that 3.9 no longer has.

    The pass chooses how to split tensors over a cluster. Ours have an axis for that, which is the default.
    """
    passes = triton._C.libtriton.nvidia.passes.ttnvgpuir
    with planner_lock:
        planner, passes.add_plan_cta = passes.add_plan_cta, lambda manager: None
        try:
            yield
        finally:
            passes.add_plan_cta = planner


def compiled_for(kernel: Any, device: torch.device, arguments: tuple[Any, ...], warps: int, ctas: int) -> Any:
    """What `kernel[grid]` would run, without its checks that cannot fail here.

    Those take as long again as the launch, and with a small vocabulary four launches would outlast the step.
    The key is still Triton's own account of the arguments.
    """
    key = kernel.fn, device, warps, ctas, *kernel.device_caches[device.index or 0][-1](*arguments)[1]
    if (compiled := compiled_kernels.get(key)) is None:
        with without_cluster_planner() if ctas > 1 and TRITON_VERSION == (3, 8) else contextlib.nullcontext():
            # Without `debug`, tl.device_assert is compiled out.
            options = {"debug": True, "sanitize_overflow": False, "enable_fp_fusion": True}
            compiled = kernel.run(*arguments, grid=None, warmup=True, num_warps=warps, num_ctas=ctas, **options)
        compiled_kernels[key] = compiled
    return compiled


def launch(
    kernel: Any,
    device: torch.device,
    programs: int,
    *arguments: Any,
    warps: int = 4,
    ctas: int = 1,
    compiled: Any = None,
) -> Any:
    """Returns the machine code, which a launch with arguments of the same kinds can pass as `compiled`."""
    if INTERPRETED.value:
        with numpy.errstate(all="ignore"):  # or NumPy would warn about the infinities that padding is made of
            return kernel[(programs,)](*arguments)
    if device.type == "cuda" and device.index != torch.cuda.current_device():
        with entered(device):
            return launch(kernel, device, programs, *arguments, warps=warps, ctas=ctas, compiled=compiled)
    if compiled is None:
        compiled = compiled_for(kernel, device, arguments, warps, ctas)
    compiled[programs, 1, 1](*arguments)
    return compiled
