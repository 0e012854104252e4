"""How the kernels cut up their work. Nothing is autotuned: `python -m bench.tune` sweeps these constants."""

import functools
from typing import NamedTuple

from .arguments import Broadcast, Constant

# Rows up to this width share a program.
NARROW_CLASSES = 1024
# Parts of a row start on multiples of this many logits, so that a warp reads whole cache lines.
LINE = 64
# How often a program polls before it gives up: a few milliseconds, where a usual wait is microseconds.
PATIENCE = 4096
# Elements of binary cross-entropy for four warps.
BINARY_BLOCK = 4096
# Left to itself, the compiler spends more on overlapping a tile's pieces, and fewer programs are resident.
BINARY_REGISTERS = 64


class Machine(NamedTuple):
    arch: int | str
    warp_size: int
    multiprocessors: int
    l2_bytes: int


class Part(NamedTuple):
    """What a program reads at once."""

    warps: int
    runs: int  # vectors a thread


PART = Part(warps=4, runs=4)
# For a part of two operands. With a few more, the compiler would leave room for one program fewer in eight.
PAIRED_REGISTERS = 64
# With no gradient behind them, statistics take a whole row to a program.
STREAMING = Part(warps=8, runs=4)
# How far the gradient is behind. On an H200 a lag of under a third of L2 was already 15% slower.
LAG_BYTES = 4 * 2**20
LAG_SHARE_OF_L2 = 1 / 8


class Tiling(Constant):
    """A compile-time constant of the row kernels. `maths/gathering.py` explains lanes."""

    wide: bool
    warps: int
    lanes: int
    vector: int  # logits in one access
    runs: int  # blocks that are loaded at once
    steps: int  # how many times a program does so
    # Of wide rows:
    parts: int
    ragged: bool  # whether they start or end off a boundary
    # Of narrow rows:
    width: int  # of a block
    classes: int
    summed: bool  # whether a program stores the sum of its losses


class Matmul(Constant):
    """The tiles of the head's forward matmul."""

    rows: int
    columns: int
    depth: int
    stores: int  # that write a tile: 1, 2 or 4. More need fewer registers and less shared memory
    warps: int
    stages: int
    resident: int  # persistent programs a multiprocessor


# By the least hidden size that each is for, as timed on an H200. With two resident programs, the epilogue of one hides
# behind the matmul of the other.
MATMULS = {
    3072: Matmul(rows=128, columns=256, depth=64, stores=1, warps=8, stages=3, resident=1),
    2048: Matmul(rows=128, columns=256, depth=64, stores=2, warps=8, stages=4, resident=1),
    0: Matmul(rows=128, columns=128, depth=64, stores=2, warps=4, stages=3, resident=2),
}
# Tiles of rows that go through the classes together, and so share them in L2.
MATMUL_GROUP = 16


class Shape(Constant):
    """A block of records to merge."""

    tokens: int
    parts: int
    part_count: int  # where the compiler knows it
    vector: int
    warps: int
    whole: bool  # whether the parts span the vocabulary, and so give results


class Elements(Constant):
    """How the binary kernel cuts up its elements."""

    tile: int  # for one program
    piece: int  # of that, at a time
    vector: int  # so many neighbours always have neighbouring factors
    wraps_once: bool  # at most, within a tile, as the factors of many labels do


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.cache
def wide_tiling(classes: int, itemsize: int, ragged: bool, whole_rows: bool, part: Part, warp_size: int) -> Tiling:
    vector = 16 // itemsize
    vectors = ceil_div(classes + (LINE - 1 if ragged else 0), vector)
    # Each thread pays once for the reductions. So a short row gets few threads, and no part that is nearly empty.
    fitting = max(vectors // (part.runs * warp_size * (4 if whole_rows else 1)), 1)
    warps = min(part.warps, 1 << fitting.bit_length() - 1)
    lanes = warps * warp_size
    loads = ceil_div(vectors, lanes * part.runs)
    if whole_rows:  # one more vector a step may end nearer the end of the row
        other = ceil_div(vectors, lanes * (part.runs + 1))
        loads = other if other * ceil_div(vectors, lanes * other) < 0.95 * loads * part.runs else loads
    elif 1 < loads <= 4 and vectors % (lanes * part.runs):
        loads -= 1
    # A poll has one thread for each part.
    steps = loads if whole_rows else ceil_div(loads, lanes)
    return Tiling(
        wide=True, warps=warps, lanes=lanes, vector=vector, runs=ceil_div(vectors, lanes * loads), steps=steps,
        parts=ceil_div(loads, steps), ragged=ragged,
    )  # fmt: skip


def lag_of(tiling: Tiling, bytes_a_logit: int, machine: Machine) -> int:
    """In parts. At least two rows, so that a program waits only for programs that started well before it."""
    part_bytes = tiling.steps * tiling.runs * tiling.lanes * tiling.vector * bytes_a_logit
    lag_bytes = min(LAG_BYTES, int(machine.l2_bytes * LAG_SHARE_OF_L2))
    return max(lag_bytes // part_bytes, 2 * tiling.parts)


def narrow(classes: int, lanes: int, width: int, vector: int, most_runs: int, summed: bool) -> Tiling:
    blocks = max(ceil_div(classes, width), 1)
    steps = ceil_div(blocks, most_runs)
    return Tiling(
        wide=False, warps=4, lanes=lanes, vector=vector, runs=ceil_div(blocks, steps), steps=steps, width=width,
        classes=classes, summed=summed,
    )  # fmt: skip


@functools.cache
def narrow_tiling(
    classes: int, vector: int, adjacent: bool, operands: int, stores: bool, summed: bool, warp_size: int
) -> Tiling:
    """`adjacent` is false for image layouts, where it is neighbouring rows that lie side by side."""
    # Every thread of a row repeats its results and coefficients, so a row gets few.
    held = 32 if operands == 1 else 16
    # But single logits, stored a row apart, each take a sector of L2 to themselves.
    most = min(16 * vector, held) if stores else held
    threads = min(ceil_power_of_2(ceil_div(classes, most)), 32) if adjacent else 1
    each = ceil_div(classes, threads)
    # Where threads share a row, a second row for each would take its label through shared memory.
    rows_a_thread = min(max(held // ceil_power_of_2(each), 1), 4) if threads == 1 else 1
    most_runs = held // vector if each <= held else max(8 // vector, 2)
    return narrow(classes, 4 * warp_size // threads * rows_a_thread, threads * vector, vector, most_runs, summed)


def binary_tiling(tile: int, *factors: Broadcast) -> Elements:
    """Factors take registers, and more so if each has an address of its own. Smaller pieces make up for that."""
    given = [factor for factor in factors if factor.tensor is not None]
    repeating = [(factor.period, factor.repeat) for factor in given if factor.period is not None]
    in_vectors = all(period % 8 == 0 and repeat == 1 for period, repeat in repeating)
    pieces = 2 if not given else 4 if in_vectors else 8
    wraps_once = all(period >= tile for period, _ in repeating)
    return Elements(tile=tile, piece=tile // pieces, vector=8 if in_vectors else 1, wraps_once=wraps_once)


def interpreter_tiling(
    classes: int, itemsize: int, tokens: int, ragged: bool, whole_rows: bool, summed: bool
) -> Tiling:
    """The interpreter pays by the operation, not by the element, so it gets few and large blocks."""
    if classes > NARROW_CLASSES and tokens <= 16:
        part = Part(warps=ceil_power_of_2(ceil_div(classes * itemsize, 3 * 1024)), runs=2)
        return wide_tiling(classes, itemsize, ragged, whole_rows, part, 32)
    width = min(ceil_power_of_2(classes), 2**16)
    return narrow(classes, min(ceil_power_of_2(tokens), 2**19 // width), width, 1, 1, summed)


@functools.cache
def merging_shape(parts: int, vector: int, whole: bool, records: int) -> Shape:
    """For about so many `records` a program."""
    width = ceil_power_of_2(parts)
    tokens, warps = max(records // width, 1), min(max(width // 256, 4), 16)
    return Shape(tokens=tokens, parts=width, part_count=parts, vector=vector, warps=warps, whole=whole)


def matmul_tiling(hidden: int) -> Matmul:
    """Of the head alone: a token's bits must not depend on how many others there are."""
    return next(tiling for least, tiling in MATMULS.items() if hidden >= least)


def in_quarters(tiling: Matmul) -> Matmul:
    """For an epilogue with so much to do that it would spill."""
    return Matmul(**{**vars(tiling), "stores": 4})


def interpreter_matmul(hidden: int, classes: int) -> Matmul:
    columns, depth = 128 if classes <= 1024 else 4096, min(max(ceil_power_of_2(hidden) // 2, 16), 256)
    return Matmul(
        rows=128, columns=columns, depth=depth, stores=2 if classes <= 1024 else 1, warps=4, stages=1, resident=0
    )
