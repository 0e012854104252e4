"""The gradient of one block."""

import triton
import triton.language as tl

from .blocks import block_at, label_vector, store_block
from .objective import Coefficients
from .transform import exponential, flattened, floored, softened, squashed


@triton.jit
def measured_from(k, peak, objective):
    """Coefficients for exponentials that were taken from a lane's own `peak`. Needs `b` to be unused."""
    return Coefficients(peak, k.a * exponential(peak - k.peak, objective), k.b, k.c, k.d, k.pull, k.log_total)


@triton.jit
def write_block(gradients, row, block, k, objective, SOFT: tl.constexpr, ENTROPY: tl.constexpr, TILING: tl.constexpr):
    span = block.span
    u = squashed(block.logits, objective)
    centred = u - k.peak
    if gradients.probabilities is not None:
        values = block.weights * k.pull * (objective.gain * centred - k.log_total)
        store_block(gradients.probabilities, row, span, values, span.inside)

    if gradients.logits is not None:
        mask = span.inside
        values = softened(u, k.peak, objective) * (k.a + k.b * floored(centred, objective) if ENTROPY else k.a)
        if SOFT:
            values += block.weights * (k.c + k.d * block.probabilities)
        else:
            if objective.smoothing is not None:
                values += block.weights * k.c
            if TILING.wide and span.within.shape[3] > 1:
                # The edge block writes the label's vector, which spares the body a test per element.
                # Storing the label's element a second time instead would race across a cluster.
                mask &= span.runs != label_vector(row, TILING) - span.origin - span.lane
            else:
                values = tl.where(span.within == row.label - span.origin - span.lane, values + k.d, values)
        store_block(gradients.logits, row, span, flattened(values, u, objective), mask)


@triton.jit
def write_blocks(gradients, row, blocks, k, objective, SOFT: tl.constexpr, ENTROPY: tl.constexpr, TILING: tl.constexpr):
    for i in tl.static_range(len(blocks)):
        write_block(gradients, row, block_at(blocks, i), k, objective, SOFT, ENTROPY, TILING)
