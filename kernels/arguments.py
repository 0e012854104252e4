"""The records that the kernels take and fill in. The host passes each as one argument, and a kernel reads it by name.

The types are the host's. Inside a kernel, a `Tensor` field is a pointer, or values that were loaded or computed. `None`
always means off: the compiler drops the code behind it. This file does not import Triton, because the plain PyTorch
back end shares it.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

# A Python number, or a 0-d tensor for one that the host does not know.
Number = Tensor | float
# What "mean" divides by. None stands for the total weight of the counted tokens.
Normalizer = Tensor | float | None
# Takes the true upstream gradient, and makes a speculative gradient again unless that was the value guessed.
Verify = Callable[[Tensor], None]


class Objective(NamedTuple):
    """The numbers that define a row's loss.

    The softmax sees `softmax_scale * u`, where the "capped logits" `u` are `tanh(tanh_scale * logits)` under a softcap,
    and otherwise the logits. So the two scales hold `logit_scale`, `softcap` and `temperature` between them.
    """

    ignore_index: int = -100
    softmax_scale: Number = 1.0
    tanh_scale: Number | None = None
    smoothing: Number | None = None
    z_loss: Number | None = None
    # In a divergence, these take the place of `softmax_scale` for each side. They include its temperature.
    student_scale: Number | None = None
    teacher_scale: Number | None = None
    teacher_tanh_scale: Number | None = None
    beta: Number | None = None  # the teacher's share of a mixture: strictly between 0 and 1
    beta_complement: Number | None = None  # 1 - beta, which fp32 cannot work out from a beta near 1
    target_weight: Number | None = None  # of a cross-entropy that is added to a divergence
    normalizer: Number | None = None  # what "mean" divides by, where the caller gave it as a Python number


class Batch(NamedTuple):
    """Rows of logits, and what they are scored against. Each tensor with one value a token is contiguous."""

    logits: Tensor | None = None  # [tokens, classes] or [outer, inner, classes]
    labels: Tensor | None = None  # [tokens]
    probabilities: Tensor | None = None  # shaped like the logits
    teacher: Tensor | None = None  # the teacher's logits, shaped like the student's
    class_weights: Tensor | None = None  # [classes]
    token_weights: Tensor | None = None  # [tokens]
    temperatures: Tensor | None = None  # [tokens]
    first_class: Tensor | int | None = None  # the class of column 0, if the logits are a slice of the vocabulary
    vocabulary: Tensor | int | None = None  # the size of the whole vocabulary, in that case


class Statistics(NamedTuple):
    """The maxima and sums of some classes of a row, which merge with those of any other classes of it.

    Below, `u` is the capped logits, `c = u - row_max`, `w` the class weights and `t` the target's probabilities. Every
    sum is of terms in `c`, so that an offset shared by the whole row costs no digits. `p` and `q` are the exponentials
    of the two sides of KL(p || q); for a mixture, p is the teacher's.

    The order matters: a record in memory packs each two neighbours into a word, and what a gradient needs comes first.
    """

    row_max: Tensor  # the highest u, or any other value from which no exponential overflows
    # Sum of exp(softmax_scale * c). It leaves out a label's term, beside which a confident row's others would vanish.
    sumexp: Tensor
    weighted_mass: Tensor  # sum of w * t
    class_mass: Tensor  # sum of w
    teacher_max: Tensor  # the teacher's `row_max`
    teacher_sumexp: Tensor
    student_sumexp: Tensor  # sum of exp(student_scale * c), the label's term included
    kl: Tensor  # sum of p * log(p / q)
    # The two "close sums", which keep their digits where the sides are close.
    excess: Tensor  # sum of q - p
    close_kl: Tensor  # `kl + excess`, of which no term is negative
    overlap: Tensor  # sum of sqrt(p * q), which tells a mixture whether its sides are close
    # The three sums of a mixture's second pass. `maths.divergence.mixture_terms` gives their terms.
    mean_surplus: Tensor  # the student's mean of log(student / mixture), less a constant of the row
    student_to_mixture: Tensor  # KL(student || mixture)
    teacher_to_mixture: Tensor  # KL(teacher || mixture)
    target_sum: Tensor  # sum of t * c
    target_mass: Tensor  # sum of t
    weighted_sum: Tensor  # sum of w * t * c
    class_sum: Tensor  # sum of w * c
    moment: Tensor  # sum of c times its exponential, for the entropy
    sumsq: Tensor  # sum of exp(softmax_scale * c) ** 2
    argmax_logit: Tensor  # the logit at `argmax`, before any softcap, which can round two logits to one value
    argmax: Tensor  # an integer


class Pair(NamedTuple):
    """The same classes of a divergence's student and teacher: their capped logits, then their logits as given."""

    student: Tensor
    teacher: Tensor
    student_logits: Tensor
    teacher_logits: Tensor


class PerToken(NamedTuple):
    """Where each token's results go: a contiguous [tokens], or None for one that is not wanted.

    The row kernels may skip all results unless `loss` or `log_probs` is among them.
    """

    loss: Tensor | None = None
    share: Tensor | None = None  # what the token adds to the denominator of "mean"
    log_probs: Tensor | None = None
    lse: Tensor | None = None  # logsumexp
    entropy: Tensor | None = None
    argmax: Tensor | None = None
    mean_logit: Tensor | None = None
    log_sum_sq_probs: Tensor | None = None


class Upstream(NamedTuple):
    """The gradients that arrive at the results, each a contiguous [tokens] unless noted."""

    dreduced: Tensor | None = None  # 0-d: at the reduced loss, which is the sum of the losses over `denominator`
    denominator: Tensor | None = None  # 0-d
    dloss: Tensor | None = None
    dlog_probs: Tensor | None = None
    dlse: Tensor | None = None
    dentropy: Tensor | None = None


class Gradients(NamedTuple):
    """Where the gradients go, each shaped like the logits."""

    logits: Tensor | None = None
    probabilities: Tensor | None = None  # of a target of probabilities


class Total(NamedTuple):
    """Where a reduced loss goes, and what it is divided by."""

    loss: Tensor | None = None  # 0-d
    denominator: Tensor | None = None  # 0-d, if it is wanted
    normalizer: Number | None = None  # without it, the denominator is the sum of the tokens' shares


class Broadcast(NamedTuple):
    """A weight of binary cross-entropy. Element `i` of the flat logits takes `tensor[(i % period) // repeat]`."""

    tensor: Tensor | None = None
    period: int | None = None  # None if it has an element for each of the logits'
    repeat: int = 1


class Constant(str):
    """Named compile-time constants, as one kernel argument. Each keyword becomes an attribute.

    It is a string because Triton 3.6 mangles a tuple of constants, and a hook on compilation needs them as JSON.
    """

    def __new__(cls, **fields: int) -> "Constant":
        constant = super().__new__(cls, " ".join(f"{name}={int(value)}" for name, value in fields.items()))
        vars(constant).update(fields)
        return constant


class Fp8(NamedTuple):
    """A matrix in fp8, padded with zeros to multiples of 16, and the sums of its entries before they were rounded."""

    as_is: Tensor | None = None  # not transposed
    transposed: Tensor | None = None  # Hopper's fp8 matmul cannot transpose
    row_sums: Tensor | None = None
    column_sums: Tensor | None = None


class Corrections(NamedTuple):
    """What turns a matmul of fp8 operands into the result: the scales to undo, and the terms that were kept out.

    The result is `row_unit * (product * column_unit + sums * centre)`, plus some exact terms: term k adds
    `coefficients[k] * operand[sources[k]]` to row `rows[k]`. `rows` is sorted, and a term past the last row is ignored.
    """

    row_unit: Tensor  # one a row, or 0-d
    column_unit: Tensor  # one a column
    sums: Tensor  # of each row of the left operand
    centre: Tensor  # the row that was subtracted from every row of the right operand
    rows: Tensor
    sources: Tensor
    coefficients: Tensor
    operand: Tensor
