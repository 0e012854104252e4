"""What the row maths is told and what it returns, on the host and inside the kernels alike.

`None` always means off: the compiler drops the code behind it. This file does not import Triton,
because the plain PyTorch path shares it.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

# A torch.Tensor on the host, a pointer or a block of values inside a kernel.
Array = Any
# What "mean" divides by: a number, a 0-d tensor, or None for the total weight of the counted tokens.
Normalizer = Tensor | float | None
# Takes the true upstream gradient, and launches a kernel again to check the one that it guessed.
Check = Callable[[Tensor], None]


class Objective(NamedTuple):
    """The loss of a row. Its scaled logits are `gain * x`, or `gain * tanh(squash * x)`."""

    ignore_index: int
    gain: float
    squash: float | None
    smoothing: float | None
    z_loss: float


class Batch(NamedTuple):
    """Rows of logits and what they are scored against: `labels` or `probabilities`."""

    logits: Array  # [tokens, classes] or [outer, inner, classes]
    labels: Array = None  # [tokens], contiguous
    probabilities: Array = None  # shaped like the logits
    class_weights: Array = None  # [classes]
    first_class: Array = None  # 0-d; set when the logits are one part of a wider vocabulary


class Statistics(NamedTuple):
    """A summary of part of a row, which merges with that of any other part.

    With `c` a logit's distance below `peak` (before the gain), `w` the class weights and `q` the
    target, each sum is of terms in `c`, so that an offset shared by the whole row costs no digits.
    In memory it is a record of 12 words, in this order, the last two holding integers.
    """

    peak: Array
    total: Array  # sum of exp(gain * c)
    moment: Array  # sum of exp(gain * c) * c, for the entropy
    picked: Array  # sum of q * c
    picked_mass: Array  # sum of q
    aimed: Array  # sum of w * q * c
    aimed_mass: Array  # sum of w * q
    spread: Array  # sum of w * c, for smoothing
    spread_mass: Array  # sum of w
    top: Array  # the logit at `argmax`, as given: a softcap can round two logits to one value
    argmax: Array
    classes: Array


RECORD_WORDS = len(Statistics._fields)


class Constant(str):
    """Named compile-time constants, as one kernel argument.

    A string, because Triton 3.6 mangles a tuple of constants, and a hook on compilation needs them as JSON.
    """

    def __new__(cls, **fields: int) -> "Constant":
        constant = super().__new__(cls, " ".join(f"{name}={value}" for name, value in fields.items()))
        vars(constant).update(fields)
        return constant


class Extras(Constant):
    """The optional statistics to gather."""

    entropy: bool
    argmax: bool


EXTRAS = {(e, a): Extras(entropy=e, argmax=a) for e in (False, True) for a in (False, True)}


class PerToken(NamedTuple):
    """The results that are wanted, each a contiguous [tokens]."""

    loss: Array = None
    weight: Array = None  # the token's share of the denominator of "mean"
    log_probs: Array = None
    logsumexp: Array = None
    entropy: Array = None
    argmax: Array = None


class Upstream(NamedTuple):
    """The gradients that arrive at the results, each a contiguous [tokens] unless noted."""

    reduced: Array = None  # 0-d: at the sum of the losses over `denominator`
    denominator: Array = None  # 0-d
    loss: Array = None
    log_probs: Array = None
    logsumexp: Array = None
    entropy: Array = None


class Gradients(NamedTuple):
    """Where the gradients go, each shaped like the logits."""

    logits: Array = None
    probabilities: Array = None


class Guess(NamedTuple):
    """A gradient written in forward, for an upstream gradient that is not known yet.

    `latest` and `used` each hold two numbers: an upstream gradient, and 1 if it is worth acting on.
    """

    latest: Array = None  # shared by all calls; backward writes it, the next forward copies it
    used: Array = None  # this call's copy


class Broadcast(NamedTuple):
    """A contiguous tensor whose element `(i % period) // repeat` belongs to element `i` of the logits."""

    tensor: Array = None
    period: int | None = None  # None if it has an element for each of the logits'
    repeat: int = 1
