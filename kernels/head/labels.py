"""The logits of a few selected classes of each token: its label, which the matmul needs first, or other targets."""

import triton
import triton.language as tl

from ..maths.numerics import INF, load_or, number
from ..maths.transform import capped
from .product import product, rows_at


@triton.jit(do_not_specialize=["total", "per_token", "classes"])
def selected_logit_kernel(logits, assumed_max, selected, hidden, weight, weight_stride, bias, first_class, objective,
                          total, per_token, classes, HIDDEN: tl.constexpr, BLOCK: tl.constexpr,
                          DEPTH: tl.constexpr):  # fmt: skip
    """Fill in `logits`, one for each of the `total` classes in `selected`, of which a token has `per_token`.

    A class that is skipped, or is on another shard, gets zero. Each program takes `BLOCK` entries. There are two uses:

    - With `assumed_max`, the classes are the labels, and `ignore_index` is skipped. Their capped logits are stored
      there.
    - Without it, they are other targets or a support, and any negative class is skipped.
    """
    ARE_LABELS: tl.constexpr = assumed_max is not None
    entry = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(selected + entry, entry < total, 0).to(tl.int64)
    counted = given != objective.ignore_index if ARE_LABELS else given >= 0
    column = given - number(first_class, tl.int64)
    owned = (entry < total) & counted & (column >= 0) & (column < classes)
    hidden_rows = rows_at(hidden, HIDDEN, (entry // per_token)[:, None], owned[:, None])
    weight_rows = rows_at(weight, weight_stride, column[:, None], owned[:, None])
    # Only the diagonal of this product is wanted. The rest costs little beside loading the rows.
    z = product(hidden_rows, weight_rows, BLOCK, BLOCK, HIDDEN, DEPTH)
    logit = tl.sum(tl.where(entry[:, None] == entry[None, :], z, 0.0), 1) + load_or(bias, column, owned, 0.0)
    tl.store(logits + entry, logit, entry < total)
    if ARE_LABELS:  # measured from infinity, an ignored token's exponentials are zero
        tl.store(assumed_max + entry, tl.where(counted, capped(logit, objective.tanh_scale), INF), entry < total)
