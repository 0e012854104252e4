"""What the row maths is told and what it returns, on the host and inside the kernels alike.

`None` always means off: the compiler drops the code behind it. This file does not import Triton,
because the plain PyTorch back end shares it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

# A torch.Tensor on the host, a pointer or a block of values inside a kernel.
Array = Any
# A Python number, or a 0-d tensor for one that the host does not know.
Number = Tensor | float
# What "mean" divides by. None stands for the total weight of the counted tokens.
Normalizer = Tensor | float | None
# Takes the true upstream gradient, and redoes a speculative gradient that was made for another.
Verify = Callable[[Tensor], None]


class Objective(NamedTuple):
    """The loss of a row. With `u` the logits or else `tanh(tanh_scale * logits)`, the softmax sees `softmax_scale * u`."""

    ignore_index: int = -100
    softmax_scale: Number = 1.0
    tanh_scale: Number | None = None
    smoothing: Number | None = None
    z_loss: Number | None = None
    # A divergence has a softmax_scale of its own for each side. Beside it, the cross-entropy is off without a `target_weight`.
    student_scale: Number | None = None
    teacher_scale: Number | None = None
    teacher_tanh_scale: Number | None = None
    beta: Number | None = None  # only for a mixture: neither 0 nor 1
    beta_complement: Number | None = None  # 1 - beta, which fp32 cannot work out from a beta near 1
    target_weight: Number | None = None
    normalizer: Number | None = None  # for the reduction, where it was not given as a tensor


class Batch(NamedTuple):
    """Rows of logits, and what they are scored against. All that has one value a token is contiguous."""

    logits: Tensor | None = None  # [tokens, classes] or [outer, inner, classes]
    labels: Tensor | None = None  # [tokens]
    probabilities: Tensor | None = None  # shaped like the logits
    teacher: Tensor | None = None  # logits, shaped like the logits
    class_weights: Tensor | None = None  # [classes]
    token_weights: Tensor | None = None  # [tokens]
    temperatures: Tensor | None = None  # [tokens]
    first_class: Tensor | int | None = None  # set when the logits are one part of a wider vocabulary
    vocabulary: Tensor | int | None = None  # and this is its size


class Statistics(NamedTuple):
    """A summary of part of a row, which merges with that of any other part.

    With `c = u - row_max`, `w` the class weights and `q` the target, each sum is of terms in `c`, so that an offset
    shared by the whole row costs no digits. A record in memory holds those pairs of fields that are in use.
    """

    row_max: Tensor  # the highest u, or any other value from which no exponential overflows
    sumexp: Tensor  # sum of exp(softmax_scale * c), without the label's: beside it, the rest of a confident row would be lost
    weighted_mass: Tensor  # sum of w * q
    class_mass: Tensor  # sum of w
    teacher_max: Tensor
    teacher_sumexp: Tensor
    student_sumexp: Tensor  # at the divergence's softmax_scale, and of every class
    # With p and q the exponentials of the two sides of KL(p || q). For a mixture, p is the teacher's.
    kl: Tensor  # sum of p * log(p / q)
    excess: Tensor  # sum of q - p. This and the next keep their digits where the sides are close
    close_kl: Tensor  # `kl + excess`, of which no term is negative
    overlap: Tensor  # sum of sqrt(p * q), which tells a mixture whether its sides are close
    mean_surplus: Tensor  # this part's share of the student's mean of `divergence.mixture_terms`' surplus
    student_to_mixture: Tensor  # this part's share of KL(student || mixture)
    teacher_to_mixture: Tensor
    target_sum: Tensor  # sum of q * c
    target_mass: Tensor  # sum of q
    weighted_sum: Tensor  # sum of w * q * c
    class_sum: Tensor  # sum of w * c
    moment: Tensor  # sum of exp(softmax_scale * c) * c
    sumsq: Tensor  # sum of exp(softmax_scale * c) ** 2
    argmax_logit: Tensor  # the logit at `argmax`, as given: a softcap can round two logits to one value
    argmax: Tensor  # an integer


class Pair(NamedTuple):
    """Some classes of the two sides of a divergence: after any softcap, and as given."""

    student: Tensor
    teacher: Tensor
    student_logits: Tensor
    teacher_logits: Tensor


class PerToken(NamedTuple):
    """The results that are wanted, each a contiguous [tokens]."""

    loss: Tensor | None = None
    share: Tensor | None = None  # of the denominator of "mean"
    log_probs: Tensor | None = None
    lse: Tensor | None = None
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None


class Upstream(NamedTuple):
    """The gradients that arrive at the results, each a contiguous [tokens] unless noted."""

    dreduced: Tensor | None = None  # 0-d: at the sum of the losses over `denominator`
    denominator: Tensor | None = None  # 0-d
    dloss: Tensor | None = None
    dlog_probs: Tensor | None = None
    dlse: Tensor | None = None
    dentropy: Tensor | None = None


class Gradients(NamedTuple):
    """Where the gradients go, each shaped like the logits."""

    logits: Tensor | None = None
    probabilities: Tensor | None = None


class Total(NamedTuple):
    """Where a reduced loss goes, and what it is divided by."""

    loss: Tensor | None = None  # 0-d
    denominator: Tensor | None = None  # 0-d, if it is wanted
    normalizer: Number | None = None


class Broadcast(NamedTuple):
    """A contiguous tensor whose element `(i % period) // repeat` belongs to element `i` of the logits."""

    tensor: Tensor | None = None
    period: int | None = None  # None if it has an element for each of the logits'
    repeat: int = 1


class Constant(str):
    """Named compile-time constants, as one kernel argument.

    A string, because Triton 3.6 mangles a tuple of constants, and a hook on compilation needs them as JSON.
    """

    def __new__(cls, **fields: int) -> "Constant":
        constant = super().__new__(cls, " ".join(f"{name}={int(value)}" for name, value in fields.items()))
        vars(constant).update(fields)
        return constant


class Fp8(NamedTuple):
    """A matrix in fp8, padded with zeros to multiples of 16, and the sums of what was rounded."""

    as_is: Tensor | None = None
    transposed: Tensor | None = None  # Hopper's fp8 matmul cannot transpose
    row_sums: Tensor | None = None
    column_sums: Tensor | None = None


class Corrections(NamedTuple):
    """From a product of fp8 operands to `row_unit * (product * column_unit + sums * centre)`, plus exact terms.

    Term k adds `coefficients[k] * operand[sources[k]]` to row `rows[k]`. Those are sorted, and may be past the last.
    """

    row_unit: Tensor  # one a row, or 0-d
    column_unit: Tensor
    sums: Tensor
    centre: Tensor
    rows: Tensor
    sources: Tensor
    coefficients: Tensor
    operand: Tensor
