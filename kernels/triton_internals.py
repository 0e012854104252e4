"""Launching a kernel with little host time. Every use of Triton's internals is here, and has a test of its own."""

import functools
from typing import Any

import numpy
import torch
import triton

from .maths.numerics import INTERPRETED
from .occupancy import Capacity, resident_programs
from .tiling import Machine


def entered(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current GPU, whichever one the tensors are on."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@functools.cache
def machine_of(device: torch.device) -> Machine:
    if INTERPRETED:
        return Machine(arch=90, warp_size=32, multiprocessors=2, l2_bytes=0)
    driver = triton.runtime.driver.active  # the only one that knows of an emulator
    with entered(device):
        target = driver.get_current_target()
        multiprocessors = driver.utils.get_device_properties(driver.get_current_device())["multiprocessor_count"]
    l2_bytes = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 50 * 2**20
    return Machine(target.arch, target.warp_size, multiprocessors, l2_bytes)


def register_limit(device: torch.device, registers: int | None) -> dict[str, Any]:
    """As an option of a `Launcher`. Only NVIDIA's compiler takes one."""
    return {"maxnreg": registers} if registers is not None and isinstance(machine_of(device).arch, int) else {}


@functools.cache
def capacity_of(device: torch.device) -> Capacity:
    machine, driver = machine_of(device), triton.runtime.driver.active
    with entered(device):
        shared_bytes = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
    threads = 2048  # an H100's, for an emulator
    if device.type == "cuda":
        threads = torch.cuda.get_device_properties(device).max_threads_per_multi_processor
    return Capacity(machine.arch, threads // machine.warp_size, shared_bytes)


class Launcher:
    """A kernel on a device. It binds to machine code at its first launch, and keeps to that.

    `kernel[grid]` works out at every launch what its arguments are, which takes longer than a small step's kernels
    do. So whoever keeps a launcher must key it by everything that Triton specialises on.
    """

    def __init__(self, kernel: Any, device: torch.device, warps: int = 4, fused: bool = False, **options: Any) -> None:
        """Unless `fused`, only `tl.fma` makes a multiply-add, so that variants of a kernel round alike."""
        self.kernel, self.device, self.index = kernel, device, device.index or 0
        # Without `debug`, tl.device_assert is compiled out.
        self.options = {"num_warps": warps, "debug": True, "sanitize_overflow": False, "enable_fp_fusion": fused}
        self.options |= options
        self.on_gpu, self.compiled = device.type == "cuda", None

    @functools.cached_property
    def resident(self) -> int:
        """How many programs the whole card runs at once. Ask after a launch: it depends on the machine code."""
        multiprocessors, compiled = machine_of(self.device).multiprocessors, self.compiled
        if compiled is None:  # in the interpreter
            return multiprocessors
        needs = compiled.metadata.num_warps, compiled.n_regs, compiled.metadata.shared
        return multiprocessors * resident_programs(capacity_of(self.device), *needs)

    def in_one_wave(self, tiles: int, *arguments: Any) -> None:
        """For a kernel that loops over `tiles`, and usually has no work: even programs that only exit take time."""
        if self.compiled is None and not INTERPRETED.value:
            self.compiled = self.unbound(0, *arguments)  # an empty grid only compiles and loads it
        self(min(tiles, self.resident), *arguments)

    def unbound(self, programs: int, *arguments: Any) -> Any:
        """Triton's own launch."""
        if INTERPRETED.value:
            with numpy.errstate(all="ignore"):  # or NumPy would warn about the infinities that padding is made of
                self.kernel[(programs,)](*arguments)
            return None
        with entered(self.device):
            return self.kernel[(programs,)](*arguments, **self.options)

    def __call__(self, programs: int, *arguments: Any) -> None:
        compiled = self.compiled
        if compiled is None or (self.on_gpu and self.index != torch.cuda.current_device()) or HOOKS.calls:
            self.compiled = self.unbound(programs, *arguments)
        else:
            stream = triton.runtime.driver.active.get_current_stream(self.index)
            compiled.run(
                programs, 1, 1, stream, compiled.function, compiled.packed_metadata, None, None, None, *arguments
            )


# A profiler that has hooked Triton's launches must see ours too.
HOOKS = triton.knobs.runtime.launch_enter_hook


def launch(kernel: Any, device: torch.device, programs: int, *arguments: Any, **options: Any) -> None:
    """For the launches that are small beside the work around them."""
    Launcher(kernel, device, **options)(programs, *arguments)


def signature(*values: Any) -> tuple[Any, ...]:
    """At least what Triton specialises on in these arguments, and a tensor's strides, in a fraction of its time.

    On AMD, a storage of under 2 GiB gets 32-bit offsets, however small the view of it.
    """
    return tuple(
        [
            value if value is None or type(value) is int
            else float if type(value) is float
            else (value.dtype, value.stride(), value.data_ptr() & 15, value.untyped_storage().nbytes() < 2**31)
            for value in values
        ]
    )  # fmt: skip


def size_key(shape: torch.Size) -> torch.Size | None:
    """The part of a key that stands for the counts and scratch buffers that follow from the logits' shape.

    Those are at most half a byte a logit, or four bytes a token. Until one could reach 2**31, Triton treats all alike.
    """
    logits = shape.numel()
    return shape if logits >= 2**32 or logits >= 2**29 * shape[-1] else None


launchers: dict[tuple[Any, ...], Any] = {}


def remember(key: tuple[Any, ...], launcher: Any) -> Any:
    """Keep a launcher, or a plan that holds some, in `launchers`."""
    if len(launchers) >= 4096:
        launchers.clear()
    if not INTERPRETED.value:  # whose tilings depend on the count of tokens
        launchers[key] = launcher
    return launcher
