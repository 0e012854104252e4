"""Reading and writing the tensors that have one value a token: labels, weights, results and upstream gradients."""

import triton
import triton.language as tl

from .arguments import Upstream
from .maths.numerics import as_mask, load_each, load_or, number, store_if_wanted, unsigned
from .maths.objective import Token


@triton.jit
def load_token(index, tokens, classes, batch, objective):
    """The `Token` at `index`, a scalar or a block, out of `tokens` rows of which this launch sees `classes` columns.

    `index` may run past the last token. A label that is ignored, on another shard or out of range becomes -1.
    """
    present = as_mask(index < tokens)
    counted, label = present, tl.full(index.shape, -1, tl.int32)
    if batch.labels is not None:
        # Compared in 64 bits: narrowed first, 2**32 + 1 would pass for class 1.
        label64 = load_each(batch.labels + unsigned(index), present, 0).to(tl.int64)
        counted = present & (label64 != objective.ignore_index)
        if batch.first_class is not None:
            label64 -= number(batch.first_class, tl.int64)
        in_range = label64.to(tl.uint64, bitcast=True) < unsigned(classes).to(tl.uint64)  # a negative one is huge
        label = tl.where(counted & in_range, label64.to(tl.int32), -1)
    softmax_scale = number(objective.softmax_scale)
    if batch.temperatures is not None:
        softmax_scale /= load_or(batch.temperatures, index, counted, 1.0)
    vocabulary = number(classes if batch.vocabulary is None else batch.vocabulary)
    weight = load_or(batch.token_weights, index, counted, 1.0)
    return Token(index, present, counted, label, softmax_scale, weight, vocabulary)


@triton.jit
def store_results(results, values, token, mask, SUMMED: tl.constexpr = False):
    """Store `values` in those tensors of `results` that are given, unless the scalar `mask` is false.

    With `SUMMED`, `results.loss` and `results.share` get one sum for each program, in place of one value for each
    token.
    """
    index, present = token.index, token.present & mask
    if SUMMED:
        store_if_wanted(results.loss, tl.program_id(0), tl.sum(values.loss), mask)
        store_if_wanted(results.share, tl.program_id(0), tl.sum(values.share), mask)
    else:
        store_if_wanted(results.loss, index, values.loss, present)
        store_if_wanted(results.share, index, values.share, present)
    store_if_wanted(results.log_probs, index, values.log_probs, present)
    store_if_wanted(results.lse, index, values.lse, present)
    store_if_wanted(results.entropy, index, values.entropy, present)
    store_if_wanted(results.argmax, index, values.argmax, present)
    store_if_wanted(results.mean_logit, index, values.mean_logit, present)
    store_if_wanted(results.log_sum_sq_probs, index, values.log_sum_sq_probs, present)


@triton.jit
def reduced_upstream(upstream):
    """The gradient that a reduced loss passes on to each token's loss, or zero if there is no reduced loss."""
    dloss = tl.full([], 0.0, tl.float32)
    if upstream.dreduced is not None:
        dloss = tl.load(upstream.dreduced) / load_or(upstream.denominator, 0, True, 1.0)
    return dloss


@triton.jit
def load_upstream(upstream, dreduced, token):
    """`upstream` with each token's values in place of pointers, and zeros for the gradients that are not given.

    `dreduced` is what a reduced loss passes on to each token. It becomes `dloss`, unless there is one for each token.
    """
    index, counted = token.index, token.counted
    return Upstream(
        dreduced=dreduced, denominator=1.0,
        dloss=dreduced if upstream.dloss is None else load_or(upstream.dloss, index, counted, 0.0),
        dlog_probs=load_or(upstream.dlog_probs, index, counted, 0.0),
        dlse=load_or(upstream.dlse, index, counted, 0.0), dentropy=load_or(upstream.dentropy, index, counted, 0.0),
    )  # fmt: skip
