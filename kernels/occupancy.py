"""How many programs of a compiled kernel a multiprocessor holds at once."""

from typing import NamedTuple

from .tiling import ceil_div

# NVIDIA's multiprocessors and AMD's CDNA compute units both have four schedulers, each with 512 registers a lane, which
# are handed out in eights. RDNA has more, so there the count errs low.
SCHEDULERS, REGISTERS_A_LANE, REGISTER_STEP = 4, 512, 8
# NVIDIA's driver adds this to the shared memory of each program.
RESERVED_SHARED_BYTES = 1024
# By compute capability, where it is not 32.
MOST_PROGRAMS: dict[int | str, int] = {75: 16, 86: 16, 87: 16, 89: 24, 120: 24, 121: 24}


class Capacity(NamedTuple):
    """Of one multiprocessor."""

    arch: int | str  # a string on AMD
    warps: int
    shared_bytes: int  # the most that one program may ask for


def resident_programs(capacity: Capacity, warps: int, registers: int, shared_bytes: int) -> int:
    """For programs of so many `warps`, `registers` a thread and `shared_bytes`."""
    allocated = max(ceil_div(registers, REGISTER_STEP), 1) * REGISTER_STEP
    fitting_warps = min(capacity.warps, SCHEDULERS * (REGISTERS_A_LANE // allocated))
    reserved = RESERVED_SHARED_BYTES if isinstance(capacity.arch, int) else 0
    by_shared_memory = (capacity.shared_bytes + reserved) // max(shared_bytes + reserved, 1)
    return max(min(fitting_warps // warps, by_shared_memory, MOST_PROGRAMS.get(capacity.arch, 32)), 1)
