"""The device's side of a speculative gradient: one written in forward, before its upstream gradient is known."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import Array
from .maths.numerics import INF, as_mask, load_or, number
from .records import NOT_POSTED
from .tokens import reduced_upstream

# The numbers of a call's state. The first two are also those of `latest`.
GUESS, TRUSTED, GUESSED_DLOSS, DENOMINATOR, FAILED, FINISHED, PARTIAL_SUMS = map(tl.constexpr, range(7))


class Speculation(NamedTuple):
    state: Array = None  # fp32, of this call
    latest: Array = None  # the last upstream gradient, and 1 if it had been guessed; the next call copies it


@triton.jit
def guessed(speculation, upstream):
    """For forward: whether to write the gradient, and for which upstream gradient. It does if guessing has paid."""
    if speculation.state is None:
        writing, dreduced = tl.full([], 1, tl.int1), reduced_upstream(upstream)
    else:
        state = speculation.state
        writing, dreduced = as_mask(tl.load(state + TRUSTED) != 0.0), tl.load(state + GUESSED_DLOSS)
    return writing, dreduced


@triton.jit
def verified(speculation, actual):
    """For backward: whether the gradient must be made again, and for which upstream gradient. Notes the next guess."""
    state, arriving = speculation.state, tl.load(actual)
    # Against this call's copy: another loss's backward may have changed `latest` since.
    right = arriving.to(tl.int32, bitcast=True) == tl.load(state + GUESS).to(tl.int32, bitcast=True)
    written = (tl.load(state + TRUSTED) != 0.0) & (tl.load(state + FAILED) == 0.0)
    tl.store(speculation.latest + GUESS, arriving, tl.program_id(0) == 0)
    tl.store(speculation.latest + TRUSTED, right.to(tl.float32), tl.program_id(0) == 0)
    return ~(as_mask(right) & as_mask(written)), tl.div_rn(arriving, tl.load(state + DENOMINATOR))


@triton.jit
def consult(speculation, actual, verifying, upstream):
    """For a kernel that serves both: whether this launch has work, whether it writes, and its upstream gradient."""
    working = tl.full([], 1, tl.int1)
    writing, dreduced = guessed(speculation, upstream)
    if speculation.state is not None:
        if verifying != 0:
            writing = working
            working, dreduced = verified(speculation, actual)
    return working, writing, dreduced


@triton.jit
def divisor_of(normalizer):
    """A normalizer of zero counts as infinite, which makes the loss and every gradient zero."""
    divisor = number(normalizer)
    return tl.where(divisor == 0.0, INF, divisor)


@triton.jit(do_not_specialize=["tokens", "classes", "words"])
def prepare_kernel(speculation, board, labels, class_weights, normalizer, ignore_index, tokens, classes, words,
                   BLOCK: tl.constexpr):  # fmt: skip
    """Clear the board, copy the guess, and work out the denominator, which the gradient must know first."""
    if board is not None:
        word = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
        tl.store(board + word, NOT_POSTED, word < words)
    if tl.program_id(0) == 0:
        if normalizer is not None:
            denominator = divisor_of(normalizer)
        else:
            shares, start = tl.zeros([BLOCK], tl.float32), 0
            while start < tokens:
                token = start + tl.arange(0, BLOCK)
                label = tl.load(labels + token, token < tokens).to(tl.int64)
                counted = (token < tokens) & (label != ignore_index) & (label >= 0) & (label < classes)
                shares += tl.where(counted, load_or(class_weights, label, counted, 1.0), 0.0)
                start += BLOCK
            denominator = tl.sum(shares)
        # One thread makes all the stores of scalars, so it has one guess even if another stream is changing it.
        state, guess = speculation.state, tl.load(speculation.latest + GUESS)
        tl.store(state + GUESS, guess)
        tl.store(state + TRUSTED, tl.load(speculation.latest + TRUSTED))
        tl.store(state + GUESSED_DLOSS, tl.div_rn(guess, denominator))
        tl.store(state + DENOMINATOR, denominator)
        tl.store(state + FAILED, 0.0)
        tl.store(state + FINISHED, 0.0)
