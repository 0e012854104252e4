"""What a case cannot do without, timed alone on the same card: a copy of its bytes, or its bare matmuls."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .inputs import Tensors
from .reference import counted_tokens

# At a vocabulary that is no multiple of this, cuBLAS leaves its fast kernels, and would be no ceiling.
ALIGNMENT = 8


class Ceiling(NamedTuple):
    name: str
    step_on: Callable[[Tensors], Callable[[], object]]  # given a case's inputs, makes the function to time


def copy(passes: int) -> Ceiling:
    """The ceiling of a loss of logits: a copy that moves as many bytes as the loss has to.

    That is `passes` passes over the logits, counting reads and writes alike, and one over each other input.
    """

    def step_on(tensors: Tensors) -> Callable[[], object]:
        logits, *others = tensors
        moved = passes * logits.nbytes + sum(each.nbytes for each in others)
        source = logits.new_empty(moved // 2 // logits.itemsize).normal_()
        return functools.partial(torch.empty_like(source).copy_, source)

    return Ceiling({1: "copy, one pass", 2: "copy", 3: "copy, three passes"}[passes], step_on)


def aligned(head: Tensor) -> Tensor:
    """The head's weight, padded with rows of zeros to a multiple of `ALIGNMENT` classes."""
    return F.pad(head.detach(), (0, 0, 0, -len(head) % ALIGNMENT))


def matmuls(*products: str) -> Ceiling:
    """The ceiling of a loss of a head: its bare matmuls, each named by what it produces.

    The names are "logits", "teacher's logits", "input gradient" and "head gradient". A card at its power limit
    multiplies zeros faster than random numbers. So these take the case's own operands, and their softmax as the
    gradient.
    """

    def step_on(tensors: Tensors) -> Callable[[], object]:
        hidden, head = tensors[0].detach()[: counted_tokens(tensors)], aligned(tensors[1])
        logits = hidden @ head.t()
        gradient = logits.softmax(-1).div_(len(hidden))
        operands = {
            "logits": (hidden, head.t(), logits),
            "input gradient": (gradient, head, torch.empty_like(hidden)),
            "head gradient": (gradient.t(), hidden, torch.empty_like(head)),
        }
        if "teacher's logits" in products:
            operands["teacher's logits"] = tensors[2], aligned(tensors[3]).t(), logits
        return lambda: [torch.mm(a, b, out=out) for a, b, out in map(operands.__getitem__, products)]

    return Ceiling(f"{len(products)} bare matmul" + "s" * (len(products) > 1), step_on)


THREE_MATMULS = ("logits", "input gradient", "head gradient")
