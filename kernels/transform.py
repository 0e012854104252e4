"""The softcap: from a logit to the value that the softmax sees, short of the gain."""

import triton
import triton.language as tl

from .numerics import LOG2_E, reciprocal


@triton.jit
def squashed(x, objective):
    """`tanh(squash * x)` under a softcap, otherwise `x`."""
    if objective.squash is not None:
        # Not tanh.approx: its 11 bits, times a cap of 30, would move a probability by 1.5%.
        y = x * (objective.squash * (2 * LOG2_E))
        far = 1.0 - 2.0 * reciprocal(1.0 + tl.exp2(y))
        # That form cancels near zero, where a large cap puts every logit. Below |squash * x| = 1/12 a cubic
        # is better: the series, with its second term fitted to leave a relative error of 1e-6 at most.
        unit: tl.constexpr = 0.5 / LOG2_E
        square = y * y
        near = y * (square * (-0.332566 * unit**3) + unit)
        x = tl.where(square < (1 / 12 / unit) ** 2, near, far)
    return x


@triton.jit
def steepest_slope(objective):
    """The derivative of a scaled logit at zero. Without a softcap it is the same everywhere."""
    slope = objective.gain
    if objective.squash is not None:
        slope = slope * objective.squash
    return slope


@triton.jit
def flattened(gradient, u, objective):
    """A gradient at the steepest slope, brought to the slope at the squashed logit `u`."""
    if objective.squash is not None:
        gradient = gradient * (1.0 - u * u)
    return gradient


@triton.jit
def exponential(centred, objective):
    return tl.exp2(centred * (objective.gain * LOG2_E))


@triton.jit
def softened(u, peak, objective):
    """`exponential(u - peak)` for a block."""
    if objective.squash is None:
        e = exponential(u - peak, objective)
    else:  # a capped logit has no large offset to lose digits to, so one multiply-add will do
        rate = objective.gain * LOG2_E
        e = tl.exp2(u * rate - peak * rate)
    return e


@triton.jit
def floored(centred, objective):
    """For multiplying by its exponential: unchanged until that is zero, and never so low that 0 * -inf arises."""
    return tl.maximum(centred, -128.0 / objective.gain) if objective.squash is None else centred
