"""Launching a kernel with little host time. Every use of Triton's internals is here, and has a test of its own."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy
import torch
import triton
from triton.compiler import CompiledKernel

from .maths.numerics import INTERPRETED
from .occupancy import Capacity, resident_programs
from .tiling import Machine


def entered(device: torch.device) -> torch.cuda.device:
    """Triton launches on the current GPU, whichever one the tensors are on."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)


@functools.cache
def machine_of(device: torch.device) -> Machine:
    """What the tilings need to know of the card. The interpreter and the emulator stand for an H100."""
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
    """What one multiprocessor of the card can hold."""
    machine, driver = machine_of(device), triton.runtime.driver.active
    with entered(device):
        shared_bytes = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
    threads = 2048  # an H100's, for an emulator
    if device.type == "cuda":
        threads = torch.cuda.get_device_properties(device).max_threads_per_multi_processor
    return Capacity(machine.arch, threads // machine.warp_size, shared_bytes)


class Launcher:
    """A kernel on a device. It binds to machine code at its first launch, and keeps to that.

    `kernel[grid]` works out at every launch which machine code its arguments need, and checks every global that the
    kernel reads, which takes longer than a small step's kernels do. A launcher does neither. So whoever keeps one must
    key it by everything that Triton specialises on: `launch` does that, and `signature` helps to do it faster.
    """

    def __init__(
        self, kernel: triton.JITFunction, device: torch.device, warps: int = 4, fused: bool = False, **options: int
    ) -> None:
        """Unless `fused`, only `tl.fma` makes a multiply-add, so that variants of a kernel round alike."""
        self.kernel, self.device, self.index = kernel, device, device.index or 0
        # Without `debug`, tl.device_assert is compiled out.
        self.options = {"num_warps": warps, "debug": True, "sanitize_overflow": False, "enable_fp_fusion": fused}
        self.options |= options
        self.on_gpu = device.type == "cuda"
        self.compiled: CompiledKernel | None = None

    @functools.cached_property
    def resident(self) -> int:
        """How many programs the whole card runs at once. Ask after a launch: it depends on the machine code."""
        multiprocessors, compiled = machine_of(self.device).multiprocessors, self.compiled
        if compiled is None:  # in the interpreter
            return multiprocessors
        needs = compiled.metadata.num_warps, compiled.n_regs, compiled.metadata.shared
        return multiprocessors * resident_programs(capacity_of(self.device), *needs)

    def in_one_wave(self, blocks: int, *arguments: object) -> None:
        """Launch no more programs than run at once, for a kernel that loops over its `blocks`.

        It suits one that usually has no work, since even programs that only exit take time.
        """
        if self.compiled is None and not INTERPRETED.value:
            self.compiled = self.unbound(0, *arguments)  # an empty grid only compiles and loads it
        self(min(blocks, self.resident), *arguments)

    def unbound(self, programs: int, *arguments: object) -> CompiledKernel | None:
        """Launch as Triton does, and return the machine code that it chose."""
        if INTERPRETED.value:
            with numpy.errstate(all="ignore"):  # or NumPy would warn about the infinities that padding is made of
                self.kernel[(programs,)](*arguments)
            return None
        with entered(self.device):
            return self.kernel[(programs,)](*arguments, **self.options)

    def __call__(self, programs: int, *arguments: object) -> None:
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


binders: dict[Hashable, Callable[..., tuple[object, list[Hashable], object]]] = {}


def specialisation(kernel: triton.JITFunction, device: torch.device, arguments: tuple[object, ...]) -> list[Hashable]:
    """All about the arguments that decides which machine code Triton chooses, by its own compiled function."""
    if (bind := binders.get((kernel.fn, device))) is None:
        with entered(device):
            *_, bind = kernel.create_binder()
        binders[kernel.fn, device] = bind
    _, found, _ = bind(*arguments)
    return found


def launch(kernel: triton.JITFunction, device: torch.device, programs: int, *arguments: object, **options: Any) -> None:
    """Launch through a launcher that is keyed by Triton's own reading of the arguments."""
    key: Hashable = None
    if not INTERPRETED.value:
        key = kernel.fn, device, *options.items(), *specialisation(kernel, device, arguments)
    launcher = launchers.get(key) or remember(key, Launcher(kernel, device, **options))
    launcher(programs, *arguments)


def signature(*values: Any) -> tuple[Hashable, ...]:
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


# Launchers, and plans that hold several, each under a key of its owner's making.
launchers: dict[Hashable, Any] = {}


def remember[Kept](key: Hashable, launcher: Kept) -> Kept:
    """Keep a launcher, or a plan that holds several, in `launchers`."""
    if len(launchers) >= 4096:
        launchers.clear()
    if not INTERPRETED.value:  # whose tilings depend on the count of tokens
        launchers[key] = launcher
    return launcher
