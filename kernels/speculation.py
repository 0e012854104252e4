"""The device's side of a speculative gradient: one that forward writes before its upstream gradient is known.

Forward guesses that the upstream gradient will be the last one seen. Backward then launches a kernel that compares the
true one with the guess, and makes the gradient again only if it has to. The host never waits for the answer.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .maths.numerics import INF, as_mask, load_or, number
from .records import NOT_POSTED
from .tokens import reduced_upstream

# Where each number is in `Speculation.state`. `Speculation.latest` has only the first two.
GUESS = tl.constexpr(0)  # the upstream gradient that the last backward saw
TRUSTED = tl.constexpr(1)  # 1 if that one had been guessed right. At 0, forward does not bother to write a gradient
GUESSED_DLOSS = tl.constexpr(2)  # the guess over the denominator: the gradient at each token's loss
DENOMINATOR = tl.constexpr(3)  # what the sum of the losses is divided by
FAILED = tl.constexpr(4)  # 1 once a program has given up waiting at the board, which spoils the gradient
FINISHED = tl.constexpr(5)  # an int32: how many programs of `board_kernel` are done
PARTIAL_SUMS = tl.constexpr(6)  # from here on, the sum of the losses of each of those programs


class Speculation(NamedTuple):
    """Two small fp32 tensors, or None in both for a launch that does not speculate."""

    state: Tensor | None = None  # belongs to one call, from its forward to its backward
    latest: Tensor | None = None  # lasts between calls: each backward writes it, and the next forward copies it


@triton.jit
def read_guess(speculation, upstream):
    """For forward: whether to write the gradient, and the gradient at each token's loss to write it for.

    A speculating launch uses the guess, and writes only if the last guess was right. Any other always writes, for
    `upstream`.
    """
    if speculation.state is None:
        writing, dreduced = tl.full([], 1, tl.int1), reduced_upstream(upstream)
    else:
        state = speculation.state
        writing, dreduced = as_mask(tl.load(state + TRUSTED) != 0.0), tl.load(state + GUESSED_DLOSS)
    return writing, dreduced


@triton.jit
def check_guess(speculation, true_upstream):
    """For backward: whether the gradient must be made again, and the true gradient at each token's loss.

    It must be unless forward wrote all of it, for the very bits at `true_upstream`. That value also becomes the next
    guess.
    """
    state, arriving = speculation.state, tl.load(true_upstream)
    # Against this call's copy: another loss's backward may have changed `latest` since.
    right = arriving.to(tl.int32, bitcast=True) == tl.load(state + GUESS).to(tl.int32, bitcast=True)
    written = (tl.load(state + TRUSTED) != 0.0) & (tl.load(state + FAILED) == 0.0)
    tl.store(speculation.latest + GUESS, arriving, tl.program_id(0) == 0)
    tl.store(speculation.latest + TRUSTED, right.to(tl.float32), tl.program_id(0) == 0)
    return ~(as_mask(right) & as_mask(written)), tl.div_rn(arriving, tl.load(state + DENOMINATOR))


@triton.jit
def launch_role(speculation, true_upstream, verifying, upstream):
    """What this launch is to do, for a kernel that serves both as forward and, if `verifying`, as backward's check.

    Returns whether there is any work, whether to write the gradient, and the gradient at each token's loss.
    `true_upstream` is read only if `verifying`. That flag is a run-time value, so that both launches run the same
    machine code and give the same bits. Verifying also leaves the next call's guess.
    """
    working = tl.full([], 1, tl.int1)
    writing, dreduced = read_guess(speculation, upstream)
    if speculation.state is not None:
        if verifying != 0:
            writing = working
            working, dreduced = check_guess(speculation, true_upstream)
    return working, writing, dreduced


@triton.jit
def divisor_of(normalizer):
    """What to divide the summed loss by. Zero becomes infinity, which makes the loss and its gradient zero."""
    divisor = number(normalizer)
    return tl.where(divisor == 0.0, INF, divisor)


@triton.jit(do_not_specialize=["tokens", "classes", "words"])
def prepare_kernel(speculation, board, labels, class_weights, normalizer, ignore_index, tokens, classes, words,
                   BLOCK: tl.constexpr):  # fmt: skip
    """The first launch of a speculating call: fill in `speculation.state`, and clear the `words` of any `board`.

    The gradient is written in the same pass as the losses, so the denominator of their mean must be known first. It is
    the `normalizer`, or without one the total class weight of the counted `labels`.
    """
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
