"""How many programs of a compiled kernel one multiprocessor runs at once, to size a launch that just fills the GPU."""

from typing import NamedTuple

from .tiling import ceil_div

# NVIDIA's multiprocessors and AMD's CDNA compute units both have four schedulers, each with 512 registers a thread,
# which are handed out in eights. RDNA has more, so there the count errs low.
SCHEDULERS, REGISTERS_A_THREAD, REGISTER_STEP = 4, 512, 8
# NVIDIA's driver adds this to the shared memory of each program.
RESERVED_SHARED_BYTES = 1024
# The hardware's limit on the programs of a multiprocessor, by compute capability, where that limit is not 32.
MOST_PROGRAMS: dict[int | str, int] = {75: 16, 86: 16, 87: 16, 89: 24, 120: 24, 121: 24}


class Capacity(NamedTuple):
    """What one multiprocessor has room for."""

    arch: int | str  # a string on AMD
    warps: int
    shared_bytes: int  # the most that one program may ask for


def resident_programs(capacity: Capacity, warps: int, registers: int, shared_bytes: int) -> int:
    """How many programs fit, if each has `warps` warps, `registers` a thread and `shared_bytes`. At least one."""
    allocated = max(ceil_div(registers, REGISTER_STEP), 1) * REGISTER_STEP
    fitting_warps = min(capacity.warps, SCHEDULERS * (REGISTERS_A_THREAD // allocated))
    reserved = RESERVED_SHARED_BYTES if isinstance(capacity.arch, int) else 0
    by_shared_memory = (capacity.shared_bytes + reserved) // max(shared_bytes + reserved, 1)
    return max(min(fitting_warps // warps, by_shared_memory, MOST_PROGRAMS.get(capacity.arch, 32)), 1)
