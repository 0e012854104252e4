"""The logits of a few classes of each token: its label, from which the matmul measures, and its other targets."""

import triton
import triton.language as tl

from ..maths.numerics import INF, load_or, number, unsigned
from ..maths.transform import capped
from .epilogue import gathered_product


@triton.jit(do_not_specialize=["total", "count", "classes"])
def selected_logit_kernel(logits, assumed_max, selected, hidden, weight, weight_stride, bias, first_class, objective, total, count,
                        classes, HIDDEN: tl.constexpr, SELECTED: tl.constexpr, DEPTH: tl.constexpr):  # fmt: skip
    """The logits of `count` classes a token, or zero for those of another shard. With `assumed_max`, they are the labels."""
    pick = tl.program_id(0) * SELECTED + tl.arange(0, SELECTED)
    given = tl.load(selected + pick, pick < total, 0).to(tl.int64)
    counted = given >= 0 if assumed_max is None else given != objective.ignore_index
    column = given - number(first_class, tl.int64)
    owned = (pick < total) & counted & (column >= 0) & (column < classes)
    hidden_rows = hidden + unsigned(pick // count)[:, None] * HIDDEN
    weight_rows = weight + column[:, None] * weight_stride
    # Only the diagonal is wanted. The rest is cheap beside gathering the rows.
    z = gathered_product(hidden_rows, owned[:, None], weight_rows, owned[:, None], HIDDEN, DEPTH)
    logit = tl.sum(tl.where(pick[:, None] == pick[None, :], z, 0.0), 1) + load_or(bias, column, owned, 0.0)
    tl.store(logits + pick, logit, pick < total)
    if assumed_max is not None:  # from an infinite row_max, an ignored token's exponentials are zero
        tl.store(assumed_max + pick, tl.where(counted, capped(logit, objective.tanh_scale), INF), pick < total)
