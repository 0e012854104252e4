"""From a logit to the exponential that the softmax sums, and the derivative of those steps.

The softmax sees `softmax_scale * u`. The capped logit `u` is `tanh(tanh_scale * logit)` under a softcap, and otherwise
the logit itself, for which `tanh_scale` is None. A logit is "centred" once the row's maximum is subtracted from `u`.
"""

import triton
import triton.language as tl

from .numerics import LOG2_E, has_ptx, number, reciprocal

# 1 / a and 1 / b from the reciprocal of their product. A softcap's speed is limited by its special-function
# instructions, of which this saves one.
TWO_RECIPROCALS = tl.constexpr(
    "{.reg .f32 r, a, b; mov.b32 a, $2; mov.b32 b, $3; mul.f32 r, a, b; rcp.approx.ftz.f32 r, r;"
    " mul.f32 $0, r, b; mul.f32 $1, r, a;}"
)
# Up to this `softmax_scale`, an error of 2e-7 in the capped logit is no worse than rounding the scaled one to fp32.
MODEST_SCALE = tl.constexpr(64.0)


@triton.jit
def capped(x, tanh_scale):
    """`tanh(tanh_scale * x)` under a softcap, otherwise `x`."""
    if tanh_scale is not None:
        # Not tanh.approx: its 11 bits, times a cap of 30, would move a probability by 1.5%.
        y = x * (number(tanh_scale) * (2 * LOG2_E))
        by_exp = 1.0 - 2.0 * reciprocal(1.0 + tl.exp2(y))
        # That form cancels near zero, where a large cap puts every logit. Below |tanh_scale * x| = 1/12 a cubic
        # is better: the series, with its second term fitted to leave a relative error of 1e-6 at most.
        unit: tl.constexpr = 0.5 / LOG2_E
        square = y * y
        by_series = y * (square * (-0.332566 * unit**3) + unit)
        x = tl.where(square < (1 / 12 / unit) ** 2, by_series, by_exp)
    return x


@triton.jit
def capped_in_pairs(x, tanh_scale, softmax_scale):
    """`capped` in two thirds of the instructions, by letting each two neighbouring logits share one reciprocal.

    A NaN spoils its neighbour, so the two must be of the same row. This form is less exact near zero, so it is used
    only while `softmax_scale`, which multiplies the error, is modest.
    """
    if tanh_scale is not None:
        if number(softmax_scale) <= MODEST_SCALE:
            # The limit keeps the product of a pair finite.
            y = tl.minimum(x * (number(tanh_scale) * (2 * LOG2_E)), 60.0, propagate_nan=tl.PropagateNan.ALL)
            divisor = 1.0 + tl.exp2(y)
            if has_ptx():
                inverse = tl.inline_asm_elementwise(TWO_RECIPROCALS, "=r,=r,r,r", [divisor], tl.float32, True, 2)
            else:
                inverse = reciprocal(divisor)
            x = tl.fma(inverse, -2.0, 1.0)
        else:
            x = capped(x, tanh_scale)
    return x


@triton.jit
def steepest_slope(softmax_scale, tanh_scale):
    """The derivative of `softmax_scale * u` by the logit, at a logit of zero. Without a softcap it is a constant."""
    if tanh_scale is not None:
        softmax_scale = softmax_scale * number(tanh_scale)
    return softmax_scale


@triton.jit
def softcap_backward(gradient, u, tanh_scale):
    """Multiply `gradient` by the derivative of tanh at the capped logit `u`, if there is a softcap.

    The constant part of the chain rule, `steepest_slope`, must be in `gradient` already.
    """
    if tanh_scale is not None:
        gradient = gradient * tl.fma(u * -1.0, u, 1.0)  # Triton takes `-u` for `0 - u`, which is an instruction
    return gradient


@triton.jit
def exponential(centred, softmax_scale):
    """`exp(softmax_scale * centred)`."""
    return tl.exp2(centred * (softmax_scale * LOG2_E))


@triton.jit
def floored(centred, softmax_scale):
    """`centred`, clamped from below where its exponential is zero anyway, so that their product is never 0 * -inf."""
    return tl.maximum(centred, -128.0 / softmax_scale)
