"""Tensor cores, TMA and asynchronous copies, and the missing waits that the emulator must show."""

import contextlib
import re

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from .. import ptxrun
from . import ARCH
from .build import Kernel

pytestmark = pytest.mark.emulated
needs_dot = pytest.mark.skipif(ARCH == 100, reason="tcgen05 is not run")
needs_tma = pytest.mark.skipif(ARCH < 90, reason="needs TMA")
needs_wgmma = pytest.mark.skipif(ARCH != 90, reason="needs wgmma")


def whole_numbers(*shape, dtype=torch.bfloat16):
    """Which every format holds, and whose products sum exactly."""
    return torch.randint(-4, 5, shape).to(dtype)


@triton.jit
def matmul(a_ptr, b_ptr, c_ptr, K, a_strides, b_strides, M: tl.constexpr, N: tl.constexpr, DEPTH: tl.constexpr):
    i, j, k = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :], tl.arange(0, DEPTH)
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, K, DEPTH):
        a = tl.load(a_ptr + i * a_strides[0] + (start + k[None, :]) * a_strides[1])
        b = tl.load(b_ptr + (start + k[:, None]) * b_strides[0] + j * b_strides[1])
        total = tl.dot(a, b, total)
    tl.store(c_ptr + i * N + j, total)


def check_matmul(m=64, n=64, depth=32, dtype=torch.bfloat16, flips=(False, True), **options):
    a, b, c = whole_numbers(m, 256, dtype=dtype), whole_numbers(256, n, dtype=dtype), torch.empty(m, n)
    a, b = (x.t().contiguous().t() if flip else x for x, flip in zip((a, b), flips, strict=True))
    compiled = matmul[(1,)](a, b, c, 256, a.stride(), b.stride(), m, n, depth, **options)
    assert torch.equal(c, a.float() @ b.float())
    return compiled


@needs_dot
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2])
def test_pipelined_dot(dtype):
    if dtype.itemsize == 1 and ARCH < 89:
        pytest.skip("needs sm_89")
    ptx = check_matmul(dtype=dtype).asm["ptx"]
    assert "cp.async" in ptx and ("wgmma" if ARCH == 90 else "mma.sync") in ptx


@needs_dot
@pytest.mark.parametrize("flips", [(False, True), (True, False)])
@pytest.mark.parametrize(("m", "n", "depth", "warps"), [(64, 16, 16, 4), (64, 32, 32, 4), (128, 256, 64, 8)])
def test_dot_with_each_swizzle_and_transposed(m, n, depth, warps, flips):
    check_matmul(m, n, depth, flips=flips, num_warps=warps, num_stages=2)


@triton.jit
def chained_dots(a_ptr, b_ptr, c_ptr):
    at = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
    a, b = tl.load(a_ptr + at), tl.load(b_ptr + at)
    tl.store(c_ptr + at, tl.dot(tl.dot(a, b).to(a.dtype), b))


@needs_dot
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_dot_from_registers(dtype):
    a, b, c = whole_numbers(64, 64, dtype=dtype), whole_numbers(64, 64, dtype=dtype), torch.empty(64, 64)
    chained_dots[(1,)](a, b, c)
    assert torch.equal(c, (a.float() @ b.float()).to(dtype).float() @ b.float())


@needs_dot
def test_shared_memory_is_the_cards():
    for stages, cards in ((5, (80, 90)), (7, (90,)), (9, ())):  # of 32 KiB each; before sm_90, one fewer
        with contextlib.nullcontext() if ARCH in cards else pytest.raises(triton.OutOfResources, match="shared memory"):
            check_matmul(64, 64, 128, num_stages=stages)


@triton.jit
def described_matmul(a, b, c, K, tiles):
    for tile in tl.range(tiles, flatten=True):
        total = tl.zeros([64, 64], tl.float32)
        for start in range(0, K, 32):
            total = tl.dot(a.load([64 * tile, start]), b.load([0, start]).T, total)
        c.store([64 * tile, 0], total)


def check_described_matmul():
    a, b, c = whole_numbers(178, 136), whole_numbers(60, 136), torch.full((192, 64), 7.0)
    blocks = (a, [64, 32]), (b, [64, 32]), (c[:178, :60], [64, 64])
    compiled = described_matmul[(1,)](*(TensorDescriptor.from_tensor(*each) for each in blocks), 136, 3)
    assert torch.equal(c[:178, :60], a.float() @ b.float().t())
    assert (c[178:] == 7).all() and (c[:, 60:] == 7).all()
    return compiled


@needs_dot
@pytest.mark.parametrize("order", ["forward", "reverse", "random"])
def test_descriptors_clip_at_the_edges(order, monkeypatch):
    monkeypatch.setenv("PTXRUN_ORDER", order)
    with ptxrun.record() as launches:
        check_described_matmul()
    assert (launches[0].loaded, launches[0].stored) == ((178 + 3 * 60) * 136 * 2, 178 * 60 * 4)
    assert bool(launches[0].opcodes["UTMALDG"]) == (ARCH >= 90) and bool(launches[0].opcodes["HGMMA"]) == (ARCH == 90)


@triton.jit
def move_box(described, flat_ptr, corner, SIZE: tl.constexpr, STORES: tl.constexpr):
    if STORES:
        described.store(corner, tl.load(flat_ptr + tl.arange(0, SIZE)).reshape(described.block_shape))
    else:
        tl.store(flat_ptr + tl.arange(0, SIZE), described.load(corner).reshape(SIZE))


@pytest.mark.parametrize(
    ("box", "padding"), [([64], "zero"), ([8, 4], "nan"), ([16, 8], "zero"), ([8, 16], "zero"), ([2, 16, 64], "nan")]
)
def test_boxes_of_each_swizzle_and_rank(box, padding):
    x, found = torch.randn(*(side + 4 for side in box)), torch.empty(box)
    described = TensorDescriptor.from_tensor(x, box, padding)
    padded = torch.nn.functional.pad(x, [8] * 2 * len(box), value=0.0 if padding == "zero" else torch.nan)
    for start in (-4, 8):
        move_box[(1,)](described, found, (start,) * len(box), found.numel(), False)
        expected = padded[tuple(slice(8 + start, 8 + start + side) for side in box)]
        torch.testing.assert_close(found, expected, atol=0, rtol=0, equal_nan=True)
    move_box[(1,)](described, found.normal_(), (4,) * len(box), found.numel(), True)
    assert torch.equal(x[(slice(4, None),) * len(box)], found)


@needs_tma
def test_a_tma_store_spoils_the_rest_of_its_last_16_bytes():
    x = torch.zeros(8, 16)
    move_box[(1,)](TensorDescriptor.from_tensor(x[:, :5], [8, 16]), torch.ones(128), (0, 0), 128, True)
    assert (x[:, :5] == 1).all() and x[:, 5:8].isnan().all() and (x[:, 8:] == 0).all()


@needs_tma
@pytest.mark.parametrize(
    ("changes", "corner", "message"),
    [
        ({"strides": [2**38, 1]}, (0, 0), "refuses.*stride"),
        ({"strides": [18, 1]}, (0, 0), "refuses.*stride"),
        ({"shape": [0, 16]}, (0, 0), "refuses.*size"),
        ({"base": torch.zeros(129)[1:]}, (0, 0), "refuses.*address"),
        ({"base": torch.zeros(128, dtype=torch.int32), "padding": "nan"}, (0, 0), "refuses.*NaN"),
        ({"shape": [16, 16]}, (8, 0), "outside"),
        ({}, (0, 2), "multiple of 16 bytes"),
        ({}, (-4, 0), "negative"),
    ],
)
def test_bad_descriptor_is_caught(changes, corner, message):
    described = TensorDescriptor.from_tensor(torch.zeros(8, 16), [8, 16])
    vars(described).update(changes)  # past the checks of its constructor
    with pytest.raises(ptxrun.KernelFault, match=message):
        move_box[(1,)](described, torch.zeros(128, dtype=described.base.dtype), corner, 128, True)


def plant(monkeypatch, compiled, pattern, replacement):
    """From now on, the kernel runs with its PTX edited."""
    ptx, edits = re.subn(pattern, replacement, compiled.asm["ptx"])
    assert edits
    monkeypatch.setattr(compiled, "function", Kernel(ptx, compiled.asm["cubin"]))


@needs_dot
@pytest.mark.parametrize("replacement", ["", "cp.async.wait_group 3;"])
def test_missing_wait_for_a_copy_shows(replacement, monkeypatch):
    plant(monkeypatch, check_matmul(), r"cp\.async\.wait_group\s+2;", replacement)
    with pytest.raises((AssertionError, ptxrun.KernelFault)):
        check_matmul()


@needs_wgmma
@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"mbarrier\.try_wait.*;", "mov.pred complete, 1;", "more arrivals"),
        (r"(expect_tx.*), 8192;", r"\1, 8208;", "never completes"),
        (r"(expect_tx.*), 8192;", r"\1, 4096;", "ends with a TMA load"),
        (r"@\S+ mbarrier\.init.*;", "", "not initialised"),
        (r"(wgmma\.wait_group\S+) 1;", r"\1 2;", "while a wgmma was reading"),
        (r"wgmma\.wait_group\S+ 0;", "", "nan"),
        (r"cp\.async\.bulk\.wait_group.*;", "", "ends before a TMA store"),
        (r"(cp\.async\.bulk\.wait_group\S*)\s+0;", r"\1 1;", "while a TMA store was reading"),
        (r"fence\.proxy\.async.*;", "", "no fence"),
        (r"(fence\.proxy\.async[^;]*;[^;]*)bar\.sync\s+0;", r"\1", "while a TMA store was reading"),
    ],
)
def test_missing_wait_on_hopper_shows(pattern, replacement, message, monkeypatch):
    monkeypatch.setenv("PTXRUN_ORDER", "forward")
    plant(monkeypatch, check_described_matmul(), pattern, replacement)
    with pytest.raises((AssertionError, ptxrun.KernelFault), match=message):
        check_described_matmul()


@needs_wgmma
def test_sums_in_flight_can_be_moved(monkeypatch):
    compiled = check_matmul()
    name = re.search(r"wgmma\.mma_async\S+ \{(%\w+)", compiled.asm["ptx"])[1]
    moved = rf"{{.reg .b32 %away; mov.b32 %away, {name}; mov.b32 {name}, 0; \g<0> mov.b32 {name}, %away;}}"
    plant(monkeypatch, compiled, r"wgmma\.wait_group.*;", moved)
    check_matmul()
