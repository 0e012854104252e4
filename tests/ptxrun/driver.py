"""A Triton driver that compiles for an NVIDIA GPU and runs the result on CPU tensors."""

import ctypes
import os
import struct
import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from triton.backends.compiler import GPUTarget
from triton.backends.driver import DriverBase
from triton.backends.nvidia.driver import make_tensordesc_arg

from . import tensor_map
from .build import Kernel, runtime
from .errors import KernelFault, Unsupported

FLOAT_WORDS = {
    "fp64": lambda value: bytes(ctypes.c_double(value)), "fp32": lambda value: bytes(ctypes.c_float(value)),
    "bf16": lambda value: bytes(ctypes.c_float(value))[2:], "fp16": lambda value: struct.pack("<e", value),
}  # fmt: skip
SM_LIMITS = {80: (32, 64, 164), 86: (16, 48, 100), 89: (24, 48, 100), 120: (24, 48, 100)}  # blocks, warps, KiB shared
ORDERS = ["forward", "reverse", "random"]
running = threading.Lock()  # the runtime holds one launch's state
recorders: list[list["Launch"]] = []


def sm_limits(arch: int) -> tuple[int, int, int]:
    return SM_LIMITS.get(arch, (32, 64, 228))


def schedule(programs: int) -> tuple[str, int, int]:
    """The order, how many programs are resident, and the seed. Read at each launch, so that a test can set them."""
    order, resident = os.environ.get("PTXRUN_ORDER") or "forward", int(os.environ.get("PTXRUN_RESIDENT") or 16)
    if order not in ORDERS or resident < 1:
        raise ValueError(f"PTXRUN_ORDER must be one of {ORDERS}, and PTXRUN_RESIDENT at least 1")
    return order, min(resident, programs) if order == "random" else 1, int(os.environ.get("PTXRUN_SEED") or 0)


class Region(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("start", "size", "loaded", "stored", "distinct_loaded", "distinct_stored", "wide", "seen")
    ]


@dataclass
class Launch:
    name: str
    programs: int
    warps: int
    shared: int  # bytes per block
    arch: int
    kernel: Kernel
    block_counts: list[int]
    loaded: int  # bytes requested; L1, L2 or device memory serves them
    stored: int
    distinct_loaded: int  # distinct 32-byte sectors, in bytes: device memory moves at least these
    distinct_stored: int
    wide: int  # bytes requested by accesses of 16 bytes or more

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks fit on one multiprocessor, by registers, threads and shared memory."""
        registers = -(-self.kernel.resources[0] // 8) * 8
        blocks, warps, kib = sm_limits(self.arch)
        return min(
            blocks, warps // self.warps, 65536 // (registers * 32 * self.warps), kib * 1024 // (self.shared + 1024)
        )

    @property
    def opcodes(self) -> Counter[str]:
        """Estimated SASS instructions run, summed over threads."""
        total: Counter[str] = Counter()
        for block, opcodes in self.kernel.opcodes_by_block.items():
            total.update({op: count * self.block_counts[block] for op, count in opcodes.items()})
        return total


def runtime_arguments(kinds, values, layouts: Iterator[dict]) -> Iterator[tuple[str, object]]:
    """`layouts` are those of the tensor maps. Before sm_90 there are none: a descriptor is a pointer and integers."""
    for kind, value in zip(kinds, values, strict=True):
        if isinstance(kind, tuple):
            yield from runtime_arguments(kind, value, layouts)
        elif kind.startswith("tensordesc"):
            unused = [None] * (make_tensordesc_arg.__code__.co_argcount - 2)
            first, *integers = make_tensordesc_arg(value, next(layouts, None), *unused)
            yield ("map", (first, value.base)) if isinstance(first, tensor_map.TensorMap) else ("*", first)
            yield from (("i64", integer) for integer in integers)
        elif kind != "constexpr":
            yield kind, value


class Launcher:
    def __init__(self, src, metadata) -> None:
        if metadata.global_scratch_size:
            raise Unsupported("device-side tensor descriptors")
        self.kinds, self.metadata = list(src.signature.values()), metadata

    def __call__(self, x, y, z, stream, kernel: Kernel, packed, launch_metadata, enter, leave, *values) -> None:
        if x * y * z > 0:  # as on a GPU, an empty grid launches nothing
            with running:
                self.run(x, y, z, kernel, values)

    def run(self, x: int, y: int, z: int, kernel: Kernel, values) -> None:
        arguments = list(runtime_arguments(self.kinds, values, iter(self.metadata.tensordesc_meta or ())))
        words, tensors = [], []
        for kind, value in arguments:  # which keep the tensor maps alive
            if kind.startswith("*"):
                words.append(value.data_ptr())
                tensors.append(value)
            elif kind == "map":
                words.append(ctypes.addressof(value[0]))
                tensors.append(value[1])
            elif kind in FLOAT_WORDS:
                words.append(int.from_bytes(FLOAT_WORDS[kind](value), "little"))
            else:
                words.append(int(value) % 2**64)
        storages = [getattr(tensor, "base", tensor).untyped_storage() for tensor in tensors]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        regions = (Region * len(sizes))(*sorted(sizes.items(), key=lambda item: -item[1]))
        counts = (ctypes.c_uint64 * len(kernel.program.accesses_in_block))()
        if x >= 2**31 or y > 65535 or z > 65535:
            raise KernelFault(f"{self.metadata.name}: grid {(x, y, z)} is past CUDA's limit")
        order, resident, seed = schedule(x * y * z)
        failed = runtime().launch(
            kernel.pausing_step if order == "random" else kernel.step, kernel.program.registers,
            (ctypes.c_uint32 * 3)(x, y, z), 32 * self.metadata.num_warps, self.metadata.num_ctas,
            ctypes.c_uint64(self.metadata.shared), (ctypes.c_uint64 * len(kernel.program.params))(*words),
            regions, len(regions), counts, ORDERS.index(order), resident, ctypes.c_uint64(seed),
        )  # fmt: skip
        if failed:
            message = (ctypes.c_char * 400).in_dll(runtime(), "error").value.decode()
            line = ctypes.c_int.in_dll(runtime(), "error_line").value
            raise KernelFault(f"{self.metadata.name}, {kernel.source_line(line)}: {message}")
        totals = {name: sum(getattr(r, name) for r in regions) for name, _ in Region._fields_[2:-1]}
        shape = x * y * z, self.metadata.num_warps, self.metadata.shared, self.metadata.target.arch
        for launches in recorders:
            launches.append(Launch(self.metadata.name, *shape, kernel, list(counts), **totals))


class Driver(DriverBase):
    def __init__(self, arch: int) -> None:
        self.arch = arch
        self.launcher_cls = Launcher
        self.loading = threading.local()
        shared = (sm_limits(arch)[2] - 1) * 1024
        properties = {"max_shared_mem": shared, "multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32}
        self.utils = SimpleNamespace(
            load_binary=self.load_binary, unload_module=lambda module: None,
            get_device_properties=lambda device: properties,
            fill_tma_descriptor_tiled=tensor_map.encode, fill_tma_descriptor=tensor_map.encode,  # the second is 3.6's
        )  # fmt: skip

    def note_ptx(self, module, function, name, files, digest) -> None:
        """Triton's load hook: the driver itself is handed only the cubin."""
        with open(files[f"{name}.ptx"]) as file:
            self.loading.ptx = file.read()

    def load_binary(self, name, cubin, shared, device):
        kernel = Kernel(self.loading.ptx, cubin)
        registers, stack = kernel.resources
        return kernel, kernel, registers, stack // 4, min(1024, 65536 // registers // 32 * 32)

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.arch, 32)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device) -> int:
        return 0

    def get_benchmarker(self):
        return lambda call, quantiles, **options: [1.0] * len(quantiles)  # autotuning keeps its first config

    def map_python_to_cpp_type(self, kind: str) -> str:
        raise NotImplementedError

    @classmethod
    def is_active(cls) -> bool:
        return True
