"""Constants, and the loads and stores that cross between a tensor's dtype and fp32."""

import triton
import triton.language as tl
from triton.language import target_info

INF = tl.constexpr(float("inf"))
# Stands in for -inf wherever that would meet itself or a zero and make NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
TRITON_VERSION = tuple(int(part) for part in triton.__version__.split(".")[:2])
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def reciprocal(x):
    """`1 / x` to 1 ulp for x >= 1, without the three instructions that a division spends on extreme divisors."""
    if not INTERPRETED and target_info.is_cuda():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = 1.0 / x
    return result


@triton.jit
def as_mask(condition):
    """The interpreter gives a comparison of scalars their dtype, and then fails to broadcast it as a mask."""
    return tl.full([], 1, tl.int1) & condition


@triton.jit
def widened(x):
    if x.dtype == tl.bfloat16:  # as a shift, unpacking takes one instruction a value instead of one and a half
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def store_rounded(pointers, values, mask):
    """Round fp32 values to nearest and store them, marked as not needed again soon."""
    if INTERPRETED and pointers.dtype.element_ty == tl.bfloat16:
        # The interpreter's own cast truncates, which would bias every gradient toward zero.
        bits = values.to(tl.uint32, bitcast=True)
        rounded = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        values = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointers, values.to(pointers.dtype.element_ty), mask, cache_modifier=".cs")


@triton.jit
def load_or(pointer, index, mask, default: tl.constexpr):
    """Values of an optional tensor, or `default` where there is none."""
    if pointer is None:
        values = tl.cast(default, tl.float32)
    else:
        values = tl.load(pointer + index, mask).to(tl.float32)
    return values


@triton.jit
def store_if_wanted(pointer, index, values, mask):
    if pointer is not None:
        tl.store(pointer + index, values, mask)
