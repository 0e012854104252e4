"""From a logit to the exponential that the softmax sums: the softcap and the gain."""

import triton
import triton.language as tl

from .numerics import LOG2_E, has_ptx, number, reciprocal

# 1 / a and 1 / b from the reciprocal of their product. Special-function instructions are a softcap's limit.
TWO_RECIPROCALS = tl.constexpr(
    "{.reg .f32 r, a, b; mov.b32 a, $2; mov.b32 b, $3; mul.f32 r, a, b; rcp.approx.ftz.f32 r, r;"
    " mul.f32 $0, r, b; mul.f32 $1, r, a;}"
)
# Up to this gain, an error of 2e-7 in the squashed logit is that of fp32 in a logit of that size.
MODEST_GAIN = tl.constexpr(64.0)


@triton.jit
def squashed(x, squash):
    """`tanh(squash * x)` under a softcap, otherwise `x`."""
    if squash is not None:
        # Not tanh.approx: its 11 bits, times a cap of 30, would move a probability by 1.5%.
        y = x * (number(squash) * (2 * LOG2_E))
        far = 1.0 - 2.0 * reciprocal(1.0 + tl.exp2(y))
        # That form cancels near zero, where a large cap puts every logit. Below |squash * x| = 1/12 a cubic
        # is better: the series, with its second term fitted to leave a relative error of 1e-6 at most.
        unit: tl.constexpr = 0.5 / LOG2_E
        square = y * y
        near = y * (square * (-0.332566 * unit**3) + unit)
        x = tl.where(square < (1 / 12 / unit) ** 2, near, far)
    return x


@triton.jit
def squashed_in_pairs(x, squash, gain):
    """`squashed` in two thirds of the instructions. A NaN spoils its neighbour, which must be of the same row."""
    if squash is not None:
        if number(gain) <= MODEST_GAIN:
            # The limit keeps the product of a pair finite.
            y = tl.minimum(x * (number(squash) * (2 * LOG2_E)), 60.0, propagate_nan=tl.PropagateNan.ALL)
            if has_ptx():
                share = tl.inline_asm_elementwise(TWO_RECIPROCALS, "=r,=r,r,r", [1.0 + tl.exp2(y)], tl.float32, True, 2)
            else:
                share = reciprocal(1.0 + tl.exp2(y))
            x = tl.fma(share, -2.0, 1.0)
        else:
            x = squashed(x, squash)
    return x


@triton.jit
def steepest_slope(gain, squash):
    """The derivative of a scaled logit at zero. Without a softcap it is the same everywhere."""
    if squash is not None:
        gain = gain * number(squash)
    return gain


@triton.jit
def flattened(gradient, u, squash):
    """A gradient at the steepest slope, brought to the slope at the squashed logit `u`."""
    if squash is not None:
        gradient = gradient * tl.fma(u * -1.0, u, 1.0)  # Triton takes `-u` for `0 - u`, which is an instruction
    return gradient


@triton.jit
def exponential(centred, gain):
    return tl.exp2(centred * (gain * LOG2_E))


@triton.jit
def floored(centred, gain):
    """For multiplying by its exponential: unchanged until that is zero, and never so low that 0 * -inf arises."""
    return tl.maximum(centred, -128.0 / gain)
