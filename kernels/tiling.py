"""How the kernels cut up their work: the tuned constants, and the choice of block sizes for each shape.

Nothing is autotuned at run time. `python -m bench.tune` times other values of the constants.
"""

import functools
import math
from typing import NamedTuple

from .arguments import Broadcast, Constant

# Rows of up to this many classes are "narrow", and share a program. Longer ones are "wide", and are cut into parts.
NARROW_CLASSES = 1024
# Parts of a row start on multiples of this many logits, so that a warp reads whole cache lines.
LINE = 64
# How often a program polls the board before it gives up: a few milliseconds, where a usual wait is microseconds.
PATIENCE = 4096
# The elements that a program of the binary kernel takes, with its four warps.
BINARY_BLOCK = 4096
# That kernel's limit on registers. Without one the compiler overlaps a block's pieces, and fewer programs fit.
BINARY_REGISTERS = 64


class Machine(NamedTuple):
    """What the tilings need to know of the GPU."""

    arch: int | str  # the compute capability, or on AMD a name such as "gfx942"
    warp_size: int
    multiprocessors: int
    l2_bytes: int


class Part(NamedTuple):
    """How much of a wide row a program reads at once."""

    warps: int
    vectors: int  # of 16 bytes, for each thread


# For a launch that writes a gradient.
PART = Part(warps=4, vectors=4)
# The limit on registers where a teacher or probabilities are read too. With a few more, 7 programs would fit, not 8.
TWO_OPERAND_REGISTERS = 64
# For a launch of statistics alone, in which one program reads a whole row, this much at a time.
STREAMING = Part(warps=8, vectors=4)
# How far the row kernel's gradient trails its statistics: the lesser of these. The logits must stay in L2 meanwhile,
# and on an H200 a lag of just under a third of L2 was already 15% slower.
LAG_BYTES = 4 * 2**20
LAG_SHARE_OF_L2 = 1 / 8


class RowTiling(Constant):
    """How the row kernels cut up rows of logits. They take it as `TILING`.

    A program reads in `steps`. In each it loads several blocks, `[lanes, width]`, as `maths/accumulation.py` describes.
    """

    wide: bool  # whether it is for `row_kernel`, or else for `narrow_kernel`
    warps: int
    lanes: int  # wide rows: the program's threads. Narrow rows: its rows
    vector: int  # how many logits one memory access takes
    blocks: int  # how many are loaded in one step
    steps: int
    # Only for wide rows, whose blocks are one vector wide:
    parts: int  # how many programs share a row
    ragged: bool  # whether a row may start or end off an aligned address
    # Only for narrow rows:
    width: int  # of a block
    classes: int
    summed: bool  # whether a program stores the sum of its rows' losses, in place of each


class Matmul(Constant):
    """How the head's forward matmul is cut into tiles, and how it is launched."""

    rows: int  # tokens
    columns: int  # classes
    depth: int  # how much of the hidden dimension one step multiplies
    stores: int  # how many stores write a tile: 1, 2 or 4. More need fewer registers and less shared memory
    warps: int
    stages: int  # of the pipeline of loads
    resident: int  # persistent programs for each multiprocessor. With 0, each tile has a program of its own
    descriptors: bool  # whether it loads and stores through tensor descriptors, or else through pointers


class CardMatmuls(NamedTuple):
    """The head's matmul on one kind of card."""

    tilings: dict[int, Matmul]  # each under the least hidden size that it is for, from the largest down
    most_hidden: float = math.inf  # with a larger hidden size, the library's matmul is the default


# Timed on an H200. With two resident programs, the epilogue of one hides behind the matmul of the other.
SM_90 = {
    3072: Matmul(rows=128, columns=256, depth=64, stores=1, warps=8, stages=3, resident=1, descriptors=True),
    2048: Matmul(rows=128, columns=256, depth=64, stores=2, warps=8, stages=4, resident=1, descriptors=True),
    0: Matmul(rows=128, columns=128, depth=64, stores=2, warps=4, stages=3, resident=2, descriptors=True),
}
# Neither of these has been timed. Two programs of the second fit 100 KB of shared memory, to the same end.
SM_80 = {0: Matmul(rows=256, columns=128, depth=32, stores=4, warps=8, stages=3, resident=0, descriptors=False)}
SM_86 = {0: Matmul(rows=128, columns=128, depth=32, stores=4, warps=4, stages=4, resident=0, descriptors=False)}
# The cards that run the head's matmul, by compute capability. All others take the library's. `docs/kernel.md` says why.
MATMULS: dict[int | str, CardMatmuls] = {
    80: CardMatmuls(SM_80, most_hidden=2048),
    86: CardMatmuls(SM_86),
    89: CardMatmuls(SM_86),
    90: CardMatmuls(SM_90),
    120: CardMatmuls(SM_86),
}
# How many rows of tiles go through the classes together, so that they find the head's weights in L2.
MATMUL_GROUP = 16


class MergeTiling(Constant):
    """The block of records, `[tokens, parts]`, that one program merges."""

    tokens: int
    parts: int  # a power of two
    part_count: int  # how many of those exist, for kernels that are not told at run time
    vector: int  # a partial record's argmax is the first of so many columns, of which one is the true argmax
    warps: int
    spans_vocabulary: bool  # whether the parts cover all classes, so that their merge gives results


class BinaryTiling(Constant):
    """How the binary kernel cuts up its flat elements."""

    block: int  # how many a program takes
    piece: int  # how many of those it holds at a time
    vector: int  # so many neighbouring elements always have neighbouring weights, which one access can load
    wraps_once: bool  # whether each weight's period is at least a block, so that a subtraction can replace a modulo


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power_of_2(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.cache
def wide_tiling(classes: int, itemsize: int, ragged: bool, whole_rows: bool, part: Part, warp_size: int) -> RowTiling:
    """The tiling for wide rows of `classes` logits of `itemsize` bytes, read about a `part` at a time.

    With `whole_rows`, one program takes a row in as many steps as it needs. Otherwise the row is shared among programs.
    `ragged` rows may begin up to a `LINE` into their first part, so they need that much more room.
    """
    vector = 16 // itemsize
    vectors = ceil_div(classes + (LINE - 1 if ragged else 0), vector)
    # The reductions at the end of a part cost each thread the same, however little it read. So a short row gets few
    # threads, and the count of loads is adjusted below so that the last is not nearly empty.
    warps_filled = max(vectors // (part.vectors * warp_size * (4 if whole_rows else 1)), 1)
    warps = min(part.warps, 1 << warps_filled.bit_length() - 1)
    lanes = warps * warp_size
    loads = ceil_div(vectors, lanes * part.vectors)
    if whole_rows:  # one more vector a step may end nearer the end of the row
        fewer_loads = ceil_div(vectors, lanes * (part.vectors + 1))
        if fewer_loads * ceil_div(vectors, lanes * fewer_loads) < 0.95 * loads * part.vectors:
            loads = fewer_loads
    elif 1 < loads <= 4 and vectors % (lanes * part.vectors):
        loads -= 1
    # A poll of the board has one thread for each part, so a row can have no more parts than there are lanes.
    steps = loads if whole_rows else ceil_div(loads, lanes)
    return RowTiling(
        wide=True, warps=warps, lanes=lanes, vector=vector, blocks=ceil_div(vectors, lanes * loads), steps=steps,
        parts=ceil_div(loads, steps), ragged=ragged,
    )  # fmt: skip


def lag_of(tiling: RowTiling, bytes_a_logit: int, machine: Machine) -> int:
    """By how many parts the row kernel's gradient trails its statistics. `bytes_a_logit` includes a second operand's.

    It is at least two rows, so that a program waits only for programs that started well before it.
    """
    part_bytes = tiling.steps * tiling.blocks * tiling.lanes * tiling.vector * bytes_a_logit
    lag_bytes = min(LAG_BYTES, int(machine.l2_bytes * LAG_SHARE_OF_L2))
    return max(lag_bytes // part_bytes, 2 * tiling.parts)


def narrow_in_blocks(classes: int, lanes: int, width: int, vector: int, most_blocks: int, summed: bool) -> RowTiling:
    """The tiling that covers narrow rows with blocks of `[lanes, width]`, at most `most_blocks` of them in a step."""
    row_blocks = max(ceil_div(classes, width), 1)
    steps = ceil_div(row_blocks, most_blocks)
    return RowTiling(
        wide=False, warps=4, lanes=lanes, vector=vector, blocks=ceil_div(row_blocks, steps), steps=steps, width=width,
        classes=classes, summed=summed,
    )  # fmt: skip


@functools.cache
def narrow_tiling(
    classes: int, vector: int, adjacent: bool, operands: int, stores: bool, summed: bool, warp_size: int
) -> RowTiling:
    """The tiling for narrow rows: how many threads share a row, and so how many rows a program of four warps takes.

    `adjacent` says that a row's classes lie side by side in memory. In an image layout it is the rows that do.
    `operands` is 2 with a teacher or probabilities, and otherwise 1. `stores` says that a gradient is written.
    """
    # Every thread of a row works out that row's results and coefficients. So a row gets few threads, and each holds
    # as many logits as its registers allow.
    most_held = 32 if operands == 1 else 16
    # But a thread that stores single logits takes fewer: with the threads a row apart, each store is a sector of L2.
    wanted_a_thread = min(16 * vector, most_held) if stores else most_held
    threads = min(ceil_power_of_2(ceil_div(classes, wanted_a_thread)), 32) if adjacent else 1
    classes_a_thread = ceil_div(classes, threads)
    # Where threads share a row, a second row for each would take its label through shared memory.
    rows_a_thread = min(max(most_held // ceil_power_of_2(classes_a_thread), 1), 4) if threads == 1 else 1
    most_blocks = most_held // vector if classes_a_thread <= most_held else max(8 // vector, 2)
    rows, width = 4 * warp_size // threads * rows_a_thread, threads * vector
    return narrow_in_blocks(classes, rows, width, vector, most_blocks, summed)


def binary_tiling(block: int, *weights: Broadcast) -> BinaryTiling:
    """The tiling of the binary kernel, for a `block` of elements a program and these `weights`, given or not.

    Weights take registers, and more if they cannot be loaded in vectors. Smaller pieces make up for that.
    """
    given = [weight for weight in weights if weight.tensor is not None]
    repeating = [(weight.period, weight.repeat) for weight in given if weight.period is not None]
    in_vectors = all(period % 8 == 0 and repeat == 1 for period, repeat in repeating)
    pieces = 2 if not given else 4 if in_vectors else 8
    wraps_once = all(period >= block for period, _ in repeating)
    return BinaryTiling(block=block, piece=block // pieces, vector=8 if in_vectors else 1, wraps_once=wraps_once)


def interpreter_tiling(
    classes: int, itemsize: int, tokens: int, ragged: bool, whole_rows: bool, summed: bool
) -> RowTiling:
    """A row tiling for Triton's interpreter. Its time goes by operations, not elements, so blocks are few and large."""
    if classes > NARROW_CLASSES and tokens <= 16:
        part = Part(warps=ceil_power_of_2(ceil_div(classes * itemsize, 3 * 1024)), vectors=2)
        return wide_tiling(classes, itemsize, ragged, whole_rows, part, 32)
    width = min(ceil_power_of_2(classes), 2**16)
    return narrow_in_blocks(classes, min(ceil_power_of_2(tokens), 2**19 // width), width, 1, 1, summed)


@functools.cache
def merge_tiling(parts: int, vector: int, spans_vocabulary: bool, records: int) -> MergeTiling:
    """The tiling for merging `parts` records a token, with about `records` of them in each program."""
    width = ceil_power_of_2(parts)
    tokens, warps = max(records // width, 1), min(max(width // 256, 4), 16)
    return MergeTiling(
        tokens=tokens, parts=width, part_count=parts, vector=vector, warps=warps, spans_vocabulary=spans_vocabulary
    )


def matmul_tiling(arch: int | str, hidden: int) -> Matmul:
    """The tiling of the head's matmul. It ignores the count of tokens, so that a token's bits do not depend on that."""
    return next(tiling for least, tiling in MATMULS[arch].tilings.items() if hidden >= least)


@functools.cache
def in_quarters(tiling: Matmul) -> Matmul:
    """`tiling`, with each tile stored in four pieces, for an epilogue that would otherwise spill registers."""
    return Matmul(**{**vars(tiling), "stores": 4})


def interpreter_matmul(hidden: int, classes: int) -> Matmul:
    """A matmul tiling for Triton's interpreter: large tiles for speed, but small ones if the head is small."""
    columns, depth = 128 if classes <= 1024 else 4096, min(max(ceil_power_of_2(hidden) // 2, 16), 256)
    stores = 2 if classes <= 1024 else 1
    return Matmul(
        rows=128, columns=columns, depth=depth, stores=stores, warps=4, stages=1, resident=0, descriptors=True
    )
