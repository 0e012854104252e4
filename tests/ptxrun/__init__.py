"""Run Triton kernels, as compiled for an NVIDIA GPU, on CPU tensors. See README.md."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterator

import triton

from .driver import Driver, Launch, recorders
from .errors import KernelFault, Unsupported

__all__ = ["ARCH", "KernelFault", "Launch", "Unsupported", "install", "record", "summarise", "table"]
ARCH = int(os.environ.get("PTXRUN_ARCH") or 90)


def install() -> None:
    """Send every Triton launch of this process through the compiler and the PTX runner."""
    driver = Driver(ARCH)
    triton.runtime.driver.set_active(driver)
    triton.knobs.runtime.kernel_load_start_hook.add(driver.note_ptx)


@contextlib.contextmanager
def record() -> Iterator[list[Launch]]:
    """Collect the launches made inside the block."""
    launches: list[Launch] = []
    recorders.append(launches)
    try:
        yield launches
    finally:
        recorders.pop()


def summarise(launches: list[Launch], elements: int, element_size: int) -> dict[str, float]:
    """Costs of some launches, per element or in passes over a tensor of `elements`."""
    size, opcodes = elements * element_size, Counter()
    for launch in launches:
        opcodes.update(launch.opcodes)
    requested = sum(launch.loaded + launch.stored for launch in launches)
    return {
        "launches": len(launches),
        "passes_distinct": sum(x.distinct_loaded + x.distinct_stored for x in launches) / size,
        "passes_requested": requested / size,
        "wide_share": sum(launch.wide for launch in launches) / max(requested, 1),
        "instr_per_element": opcodes.total() / elements,
        "mufu_per_element": opcodes["MUFU"] / elements,
        "registers": max((launch.kernel.resources[0] for launch in launches), default=0),
        "blocks_per_sm": max(launches, key=lambda x: x.loaded + x.stored).blocks_per_sm if launches else 0,
        "spill_bytes": max((launch.kernel.resources[1] for launch in launches), default=0),
    }


def table(rows: dict[str, dict[str, float]]) -> str:
    """Named `summarise` results as a Markdown table."""
    columns = list(next(iter(rows.values())))
    lines = [["", *columns], ["---"] * (len(columns) + 1)]
    lines += [[name, *(f"{row[column]:.3g}" for column in columns)] for name, row in rows.items()]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
