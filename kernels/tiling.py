"""The launch table: how the row kernel cuts up a row, by GPU, dtype and width. Nothing is autotuned."""

import functools
from typing import NamedTuple

from .arguments import Constant

# Rows up to this width share a program.
NARROW_CLASSES = 512
# Elements of binary cross-entropy for four warps.
BINARY_BLOCK = 2048


class Machine(NamedTuple):
    warp_size: int
    multiprocessors: int
    l2_bytes: int
    clusters: bool


class Tuning(NamedTuple):
    """The constants that `python -m bench.tune` sweeps."""

    warps: int  # in a block, at most
    ctas: int  # in a cluster, at most
    held_values: int  # fp32 values that a thread can keep between statistics and gradient
    step_values: int  # values that a thread loads at once from the part it does not keep


# Four warps at up to 255 registers leave room for a second block, which loads while the first stores.
# Eight blocks are the largest portable cluster.
CLUSTERED = Tuning(warps=4, ctas=8, held_values=152, step_values=96)
# One block takes the whole register file: the more it holds, the less L2 has to.
SINGLE_BLOCK = Tuning(warps=8, ctas=1, held_values=160, step_values=96)
# With nothing to keep, few registers and many resident blocks hide the latency.
STREAMING = Tuning(warps=8, ctas=1, held_values=32, step_values=32)

# The smallest L2 in MiB among the training cards of each architecture.
L2_MIB = {80: 40, 86: 6, 89: 48, 90: 50, 100: 126, 103: 126, 120: 64}


class Tiling(Constant):
    """A compile-time constant of the row kernel. `blocks.py` explains lanes and runs."""

    wide: bool
    warps: int
    ctas: int
    lanes: int  # in each block of the cluster
    vector: int
    step: int  # runs in each trip over the streamed part
    streamed: int  # runs that each lane reads first, and again for the gradient
    held: int  # runs that each lane reads last, and once
    whole: int  # held runs that need no mask; negative if some streamed ones do
    stride: int  # columns from one of a lane's runs to its next


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


def split_runs(runs: int, most_held: int, longest_step: int) -> tuple[int, int, int]:
    """(step, streamed, held): as much held as will fit, and the rest in a few long steps.

    The kernel has a copy of its code for each set bit of `step` and `held`. At most two and three
    keep the first call's compilation short.
    """
    splits = []
    for held in (n for n in range(1, most_held + 1) if n.bit_count() <= 3):
        for step in (n for n in range(1, longest_step + 1) if n.bit_count() <= 2):
            steps = ceil_div(max(runs - held, 0), step)
            # A streamed run is read twice, a run past the row's end is wasted, and a step waits for memory.
            cost = 2 * steps * step + held + steps
            # One long step is no loop, so the compiler would overlap it with the held runs, and spill.
            if steps != 1 or step <= 4:
                splits.append((cost, step, steps * step, held))
    return min(splits)[1:]


def tiled(classes: int, wide: bool, warps: int, ctas: int, lanes: int, vector: int, *limits: int) -> Tiling:
    stride = ctas * lanes * vector if wide else vector
    longest_body, shortest_body = (classes // vector * vector, classes - vector + 1) if wide else (classes, classes)
    step, streamed, held = split_runs(ceil_div(longest_body, stride), *limits)
    return Tiling(
        wide=wide, warps=warps, ctas=ctas, lanes=lanes, vector=vector, step=step, streamed=streamed, held=held,
        whole=shortest_body // stride - streamed, stride=stride,
    )  # fmt: skip


@functools.cache
def wide_tiling(classes: int, itemsize: int, operands: int, tuning: Tuning, warp_size: int) -> Tiling:
    """`operands` is how many values each logit brings: itself, its probability, its class weight."""
    vector = 16 // itemsize
    most_held, longest_step = (max(n // (vector * operands), 1) for n in (tuning.held_values, tuning.step_values))
    # The fewest threads that will do, because each pays once for the row's reductions and results.
    per_thread = max(most_held * vector, 128 // operands)
    all_warps = min(ceil_power_of_2(ceil_div(classes, per_thread * warp_size)), tuning.warps * tuning.ctas)
    warps = min(all_warps, tuning.warps)
    return tiled(classes, True, warps, all_warps // warps, warps * warp_size, vector, most_held, longest_step)


@functools.cache
def narrow_tiling(classes: int, itemsize: int, adjacent: bool, warp_size: int) -> Tiling:
    """`adjacent` is false for image layouts, where it is neighbouring rows that lie side by side."""
    per_access = 16 // itemsize if adjacent and classes % 16 == 0 else 1
    # Every thread of a row repeats its results and coefficients, so a row gets few.
    threads = min(ceil_power_of_2(ceil_div(classes, 16 * min(per_access, 2))), 32) if adjacent else 1
    return tiled(classes, False, 4, 1, 4 * warp_size // threads, threads * per_access, 24, 8)


def interpreter_tiling(classes: int, itemsize: int, tokens: int) -> Tiling:
    """The interpreter pays by the operation, not by the element, so it gets few and large blocks."""
    if classes > NARROW_CLASSES and tokens <= 16:
        return wide_tiling(classes, itemsize, 1, Tuning(warps=32, ctas=1, held_values=48, step_values=32), 32)
    vector = min(ceil_power_of_2(classes), 2**16)
    return tiled(classes, False, 4, 1, min(ceil_power_of_2(tokens), 2**18 // vector), vector, 1, 1)


def programs_within_l2(tiling: Tiling, reread_bytes: int, machine: Machine) -> int | None:
    """A cap on the rows in flight that keeps their second reading in L2, if one is needed and worth it."""
    if tiling.ctas > 1 or not tiling.wide or reread_bytes == 0:
        return None
    rows = machine.l2_bytes // reread_bytes
    # With more than a quarter of the GPU idle, the misses would cost less than the cap.
    return rows if 0.75 * machine.multiprocessors <= rows < machine.multiprocessors else None


def checking_programs(warps: int, machine: Machine) -> int:
    """Most checks of a guess find nothing to do, and even blocks that only exit take time: launch a few waves."""
    return max(machine.multiprocessors * 32 // warps, 1)
