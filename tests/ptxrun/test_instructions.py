"""The emulator against PyTorch, and the addresses and instructions that it must refuse."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from .. import ptxrun
from . import ARCH

pytestmark = pytest.mark.emulated


@triton.jit
def softmax(x_ptr, y_ptr, best_ptr, n, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at = tl.program_id(0).to(tl.int64) * n + columns
    x = tl.load(x_ptr + at, columns < n, -float("inf")).to(tl.float32)
    e = tl.exp(x - tl.max(x))
    tl.store(y_ptr + at, e / tl.sum(e), columns < n)
    tl.store(best_ptr + tl.program_id(0), tl.argmax(x, 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "warps"), [(5, 1), (1000, 4), (4096, 16)])
def test_softmax_and_argmax(dtype, n, warps):
    x = torch.randn(3, n).to(dtype)
    y, best = torch.empty_like(x), torch.empty(3, dtype=torch.int64)
    with ptxrun.record() as launches:
        softmax[(3,)](x, y, best, n, triton.next_power_of_2(n), num_warps=warps)
    torch.testing.assert_close(y, x.double().softmax(-1).to(dtype))
    assert torch.equal(best, x.argmax(-1))
    if n == 4096:
        assert launches[0].loaded == launches[0].distinct_loaded == x.nbytes


@triton.jit
def apply(x_ptr, y_ptr, FUNCTION: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 512))
    if FUNCTION == "tanh":
        y = libdevice.tanh(x)
    elif FUNCTION == "log1p":
        y = libdevice.log1p(x)
    elif FUNCTION == "expm1":
        y = libdevice.expm1(x)
    elif FUNCTION == "exp":
        y = libdevice.exp(x)
    elif FUNCTION == "log":
        y = tl.log(x)
    elif FUNCTION == "sigmoid":
        y = tl.sigmoid(x)
    elif FUNCTION == "rsqrt":
        y = tl.rsqrt(x)
    elif FUNCTION == "sin":
        y = tl.sin(x)
    elif FUNCTION == "lgamma":
        y = libdevice.lgamma(x)
    elif FUNCTION == "clamp":
        y = tl.clamp(x, -2.0, 2.0)
    elif FUNCTION == "peak":
        y = tl.maximum(x, x + x)
    elif FUNCTION == "histogram":
        y = tl.histogram(x, 512)
    elif FUNCTION == "cast":
        y = x.to(y_ptr.dtype.element_ty)
    else:
        y = tl.cumsum(x, 0)
    tl.store(y_ptr + tl.arange(0, 512), y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", ["tanh", "log1p", "expm1", "exp", "log", "sigmoid", "lgamma", "cumsum"])
def test_maths(name, dtype):
    x = torch.rand(512, dtype=dtype) * 6 + 1e-3
    y = torch.empty_like(x)
    apply[(1,)](x, y, name)
    torch.testing.assert_close(y, x.cumsum(0) if name == "cumsum" else getattr(torch, name)(x))


@pytest.mark.parametrize(
    ("name", "x", "expected"),
    [
        ("clamp", torch.randn(512) * 3, lambda x: x.clamp(-2, 2)),  # min.xorsign.abs
        ("clamp", torch.randn(512).half() * 3, lambda x: x.clamp(-2, 2)),
        ("rsqrt", torch.logspace(-200, 200, 512, dtype=torch.float64), torch.rsqrt),  # .ftz on f64
        ("sin", torch.logspace(0, 30, 512), torch.sin),  # local memory, carries, constant tables
        ("sin", torch.logspace(0, 30, 512, dtype=torch.float64), torch.sin),  # and a call
        ("peak", torch.randint(-999, 999, [512], dtype=torch.int16), lambda x: x.maximum(x + x)),  # s16x2
        ("histogram", torch.randint(512, [512], dtype=torch.int32), lambda x: x.bincount(minlength=512).int()),
    ],
)
def test_rarer_instructions(name, x, expected):
    y = torch.empty_like(x)
    apply[(1,)](x, y, name)
    torch.testing.assert_close(y, expected(x))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8(dtype):
    if ARCH < 89:
        pytest.skip("needs sm_89")
    x = (torch.randn(512) * torch.logspace(-4, 1.5, 512)).half()
    narrow, wide = torch.empty(512, dtype=dtype), torch.empty(512)
    apply[(1,)](x, narrow, "cast")
    apply[(1,)](narrow, wide, "cast")
    assert torch.equal(wide, x.to(dtype).float())


@triton.jit
def assembly(x_ptr, y_ptr, TEXT: tl.constexpr):
    x = tl.load(x_ptr + tl.arange(0, 512))
    tl.store(y_ptr + tl.arange(0, 512), tl.inline_asm_elementwise(TEXT, "=r,r", [x], tl.float16, True, 2))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("{.reg .b32 t<1>; mov.b32 t0, 0; /* ; */ fma.rn.relu.f16x2 $0, $1, $1, $1;}", lambda x: (x * x + x).relu()),
        ("{.reg .b32 zero; mov.b32 zero, 0; set.gt.f16x2.f16x2 $0, $1, zero;}", lambda x: x > 0),
        ("{neg.f16x2 $0, $1; bra END; mov.b32 $0, 0; END: }", torch.neg),
    ],
)
def test_inline_assembly(text, expected):
    x = torch.randn(512).half()
    y = torch.empty_like(x)
    assembly[(1,)](x, y, text)
    torch.testing.assert_close(y, expected(x.double()).half())


@pytest.mark.parametrize("text", ["prmt.b32.rc8 $0, $1, $1, 1;", "mov.u32 $0, %lanemask_lt;"])
def test_unknown_modifier_or_register_is_refused(text):
    with pytest.raises(NotImplementedError, match="PTX line"):
        assembly[(1,)](torch.zeros(512).half(), torch.zeros(512).half(), text)


@triton.jit(noinline=True)
def both(a, b):
    return a + b, a * b


@triton.jit
def choose(x_ptr, case):
    x = tl.load(x_ptr)
    if case == 0:
        x += tl.load(x_ptr + 1)
    elif case == 2:
        x -= tl.load(x_ptr + 2)
    elif case == 3:
        x *= tl.load(x_ptr + 3)
    elif case == 4:
        x ^= tl.load(x_ptr + 4)
    elif case == 5:
        x |= tl.load(x_ptr + 5)
    total, product = both(x, case)
    total, product = both(total, product)
    tl.device_print("product", product.to(tl.float32))


def test_jump_table_call_and_print(capfd):
    choose[(1,)](torch.arange(2, 8), 3, num_warps=1)
    assert "product: 390.0" in capfd.readouterr().out


@triton.jit
def scalars(y_ptr, huge, narrow: tl.bfloat16):
    tl.store(y_ptr, huge)
    tl.store(y_ptr + 1, narrow)


def test_scalar_arguments_and_empty_grid():
    y = torch.zeros(2)
    with ptxrun.record() as launches:
        scalars[(0,)](y, 1e300, 1.5)
    assert ptxrun.summarise(launches, 2, 4)["launches"] == 0
    scalars[(1,)](y, 1e300, 1.5)
    assert y.tolist() == [float("inf"), 1.5]


def test_launches_from_threads():
    xs = torch.randn(4, 200, 100)
    ys, best = torch.empty_like(xs), torch.empty(4, 200, dtype=torch.int64)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda i: softmax[(200,)](xs[i], ys[i], best[i], 100, 128), range(4)))
    torch.testing.assert_close(ys, xs.softmax(-1))


def test_occupancy_follows_the_arch():
    with ptxrun.record() as launches:
        scalars[(1,)](torch.zeros(2), 2.0, 2.0, num_warps=8)
    assert launches[0].blocks_per_sm == (6 if ARCH in (86, 89, 120) else 8)


def test_cluster_reduction():
    if ARCH < 90 or triton.__version__ < "3.8":
        pytest.skip("needs sm_90 and Triton 3.8")
    x = torch.randn(2, 16000)
    y, best = torch.empty_like(x), torch.empty(2, dtype=torch.int64)
    softmax[(2,)](x, y, best, 16000, 16384, num_ctas=4)
    torch.testing.assert_close(y, x.softmax(-1))


@triton.jit
def count(total_ptr, sum_ptr):
    tl.atomic_add(sum_ptr, tl.atomic_add(total_ptr, 1).to(tl.float32))


def test_atomics():
    total, tickets = torch.zeros(1, dtype=torch.int32), torch.zeros(1)
    count[(10,)](total, tickets)
    assert (total.item(), tickets.item()) == (10, 45)


@triton.jit
def copy(x_ptr, y_ptr, start):
    at = tl.multiple_of(start + 0 * tl.program_id(0), 4) + tl.arange(0, 512)
    tl.store(y_ptr + tl.arange(0, 512), tl.load(x_ptr + tl.multiple_of(at, 4)))


@pytest.mark.parametrize(("start", "message"), [(3, "misaligned"), (516, "outside")])
def test_bad_address_is_caught(start, message):
    with pytest.raises(ptxrun.KernelFault, match=message):
        copy[(1,)](torch.zeros(1024), torch.zeros(512), start)


@triton.jit(debug=True)
def checked(x_ptr):
    tl.device_assert(tl.load(x_ptr) >= 0, "negative value")


def test_device_assert():
    checked[(1,)](torch.ones(1))
    with pytest.raises(ptxrun.KernelFault, match="negative value"):
        checked[(1,)](-torch.ones(1))
