"""The device's side of writing a gradient in forward, before its upstream gradient is known."""

import triton
import triton.language as tl

from .numerics import as_mask


@triton.jit
def consult(guess, upstream, checking, tiles):
    """How many tiles this launch visits, and whether it writes their gradient.

    Forward writes if the guess has been worth it. Backward (`checking`) is the same compiled code, so
    the gradient has the same bits either way, and visits nothing if forward has already done the work.
    """
    writing = tl.full([], 1, tl.int1)
    if guess.used is not None:
        trusted = as_mask(tl.load(guess.used + 1) != 0.0)
        if checking != 0:
            # Against this call's copy: another loss's backward may have changed `latest` since.
            actual = tl.load(upstream.reduced)
            right = actual.to(tl.int32, bitcast=True) == tl.load(guess.used).to(tl.int32, bitcast=True)
            first = tl.program_id(0) == 0
            tl.store(guess.latest, actual, first)
            tl.store(guess.latest + 1, right.to(tl.float32), first)
            tiles = tl.where(right & trusted, 0, tiles)
        else:
            writing = trusted
    return tiles, writing
