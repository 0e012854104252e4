"""Constants, elementary functions, and the loads and stores that cross between a tensor's dtype and fp32."""

import triton
import triton.language as tl
from triton.language import target_info

INF = tl.constexpr(float("inf"))
# Stands in for -inf wherever that would meet itself or a zero and make NaN.
LOWEST = tl.constexpr(-3.4028234663852886e38)
LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
# Within this distance of 1, a logarithm is taken from its series.
NEAR_ONE = tl.constexpr(1 / 16)
# Whether the kernels run on the CPU, in Triton's interpreter.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.constexpr_function
def has_ptx():
    """Whether the kernel is being compiled for NVIDIA, and so may use inline PTX."""
    return not INTERPRETED.value and target_info.is_cuda()


@triton.constexpr_function
def is_pointer(value):
    return hasattr(value, "dtype") and value.dtype.is_ptr()


@triton.constexpr_function
def is_column(values):
    return len(values.shape) == 2 and values.shape[1] == 1


@triton.jit
def number(value, DTYPE: tl.constexpr = tl.float32):
    """An `arguments.Number` as a value: loaded if it was given as a 0-d tensor, and cast to `DTYPE`."""
    if is_pointer(value):
        value = tl.load(value)
    return tl.cast(value, DTYPE)


@triton.jit
def unsigned(count):
    """A count or an index in 64 bits, for address arithmetic.

    Widening it as unsigned tells the compiler that it is not negative, so its products take one instruction, not three.
    """
    count += tl.full([], 0, tl.int32)  # in case it is a compile-time constant, which has no dtype
    if count.dtype == tl.int32:
        count = count.to(tl.uint32)
    return count.to(tl.int64)


@triton.jit
def reciprocal(x):
    """`1 / x` to 1 ulp, without the three instructions that a division spends on divisors beyond 2**126."""
    if has_ptx():
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = 1.0 / x
    return result


@triton.jit
def exp(x):
    return tl.exp2(x * LOG2_E)


@triton.jit
def log2(x):
    """The hardware's approximation: right to 2 ulp, or to 2e-7 near 1. `tl.log2` takes twenty more instructions."""
    if has_ptx():
        result = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1)
    else:
        result = tl.log2(x)
    return result


@triton.jit
def log(x):
    return log2(x) * LN_2


@triton.jit
def log1p_series(x):
    """`log(1 + x)`, for `abs(x) < NEAR_ONE`."""
    return x * tl.fma(x, tl.fma(x, tl.fma(x, tl.fma(x, 1 / 5, -1 / 4), 1 / 3), -1 / 2), 1.0)


@triton.jit
def log_near_one(x, x_minus_one):
    """`log(x)`, accurate also near 1, where it is taken from `x_minus_one`: the digits that `x` has rounded away."""
    return tl.where(tl.abs(x_minus_one) < NEAR_ONE, log1p_series(x_minus_one), log(x))


@triton.jit
def maximum_or_nan(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.constexpr_function
def packs(values):
    """Whether `packed_maximum` can take this block: half precision, several columns, and sm_80 or later."""
    in_pairs = values.dtype.primitive_bitwidth == 16 and values.shape[1] > 1
    return in_pairs and has_ptx() and target_info.cuda_capability_geq(8, 0)


@triton.jit
def packed_maximum(a, b):
    """`maximum_or_nan` of half-precision blocks, two values to an instruction and without converting them to fp32."""
    MAX: tl.constexpr = "max.NaN.bf16x2 $0, $1, $2;" if a.dtype == tl.bfloat16 else "max.NaN.f16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(MAX, "=r,r,r", [a, b], a.dtype, True, 2)


@triton.jit
def halves_of(block):
    """The left half of a 2-D block's columns, and the right half."""
    return tl.split(tl.permute(tl.reshape(block, [block.shape[0], 2, block.shape[1] // 2]), [0, 2, 1]))


@triton.jit
def as_mask(condition):
    """`condition` as a true boolean.

    The interpreter gives a comparison of scalars the dtype of its operands, and then fails to broadcast it as a mask.
    """
    return tl.full([], 1, tl.int1) & condition


@triton.jit
def widened(x):
    """`x` in fp32."""
    if x.dtype == tl.bfloat16:  # as a shift, unpacking takes one instruction a value instead of one and a half
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def rounded(values, DTYPE: tl.constexpr):
    """fp32 `values` rounded to the nearest `DTYPE`."""
    if INTERPRETED and DTYPE == tl.bfloat16:  # noqa: SIM300
        # The interpreter's own cast truncates, which would bias every gradient toward zero.
        bits = values.to(tl.uint32, bitcast=True)
        nearest = tl.where(values == values, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        values = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values.to(DTYPE)


@triton.jit
def store_rounded(pointers, values, mask):
    """Store fp32 `values` in the tensor's dtype, with a hint to the caches that they will not be read again soon."""
    tl.store(pointers, rounded(values, pointers.dtype.element_ty), mask, cache_modifier=".cs")


@triton.jit
def load_each(pointers, mask, other):
    """`tl.load`, but cheaper for a column of pointers, `[rows, 1]`, such as one to each token's label.

    Loaded in the layout of the logits beside it, a thread would fetch its value once for each logit that it holds.
    """
    if has_ptx() and is_column(pointers):  # AMD's compiler cannot reshape pointers
        values = tl.load(tl.ravel(pointers), tl.ravel(tl.broadcast_to(mask, pointers.shape)), other)[:, None]
    else:
        values = tl.load(pointers, mask, other)
    return values


@triton.jit
def load_or(pointer, index, mask, default: tl.constexpr):
    """`pointer[index]` in fp32. Gives `default` where `mask` is false, and everywhere if `pointer` is None."""
    if pointer is None:
        values = tl.cast(default, tl.float32)
    else:
        values = widened(load_each(pointer + index, mask, default))
    return values


@triton.jit
def store_if_wanted(pointer, index, values, mask):
    """`pointer[index] = values`, unless `pointer` is None."""
    if pointer is not None:
        tl.store(pointer + index, values, mask)
