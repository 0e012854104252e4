"""Keeping a tile's gradient within the range of fp16, when that is the dtype of the matmuls.

At an upstream gradient of 1, let alone of 1 / tokens, most of a large softmax would underflow. So the tile is made for
as large an upstream gradient as cannot overflow, and the products are scaled back in fp32.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call, accumulator_dtype, required
from ..core.plain.divergence import usual_kl
from ..core.plain.statistics import load_records
from ..kernels.arguments import Number, Upstream
from ..kernels.features import Features
from ..parallel import shards
from .head import Head
from .tokens import Tokens

# What the largest entry of a tile may come to: a quarter of fp16's largest number.
LARGEST_ENTRY = 2.0**14
# A token whose reverse KL is more than this, in nats, gets a factor of its own.
MODEST_KL = 8
# A bound in nats on the entropy, and on how far the log-sum-exp is above the largest logit.
MOST_NATS = 32


class Rescaled(NamedTuple):
    """Gradients of the results at which a tile is safe to store."""

    upstream: Upstream
    dselected: Tensor | None
    undo: Tensor | None = None  # multiplies the matmuls' products, to give the true gradients


def largest(values: Tensor | None, one: Tensor) -> Tensor | float:
    """The largest magnitude among factors that may be absent, in the dtype of `one`."""
    if values is None:
        return 1.0
    return torch.linalg.vector_norm(values, torch.inf).to(one.dtype) if values.numel() else one * 0


def gradient_bound(call: Call[Head], tokens: Tokens, one: Tensor) -> Tensor:
    """A bound on every entry of the logits' gradient, for an upstream gradient of 1 at each token."""
    targets, objective, request = tokens.targets, call.objective, call.request
    target_mass = one * largest(targets.class_weights, one)
    if targets.class_weights is not None:
        shards.all_reduce(target_mass, request.process_group, "MAX")
    if targets.probabilities is not None:
        target_mass = target_mass * (1 + largest(torch.linalg.vector_norm(targets.probabilities, 1, -1), one))

    sharpness = None if targets.temperatures is None else tokens.zero_if_ignored(1 / targets.temperatures)
    scale = objective.softmax_scale * largest(sharpness, one)
    lse = scale * (torch.finfo(torch.float16).max if objective.tanh_scale is None else 1) + MOST_NATS
    of_z_loss: Number = 0 if objective.z_loss is None else 2 * objective.z_loss * lse
    of_statistics = 1 if request.reduction else MOST_NATS  # gradients through the log-sum-exp and the entropy
    bound = scale * (target_mass + of_z_loss + of_statistics)
    if request.divergence is not None:
        of_divergence = 2 * (MODEST_KL + 1) if request.divergence == "reverse" else 2
        bound = bound * (0 if objective.target_weight is None else objective.target_weight)
        bound = bound + required(objective.student_scale) * of_divergence
    token_weights = None if targets.token_weights is None else tokens.zero_if_ignored(targets.token_weights)
    return bound * (1 if objective.tanh_scale is None else objective.tanh_scale) * largest(token_weights, one)


def safe_upstream(call: Call[Head], tokens: Tokens) -> Tensor:
    """The upstream gradient to make a tile for, as a 0-d tensor. It is 1 for every dtype but fp16."""
    one = call.student.hidden.new_ones((), dtype=accumulator_dtype(call.student.hidden))
    if call.request.dtype != torch.float16:
        return one
    return LARGEST_ENTRY / gradient_bound(call, tokens, one).clamp(min=1e-20)


def needs_row_factors(call: Call[Head]) -> bool:
    """The gradient of a reverse KL is as large as 2 * (KL + 1), so in fp16 no one scale suits every token."""
    return call.request.dtype == torch.float16 and call.request.divergence == "reverse"


def row_factors(records: Tensor, features: Features) -> Tensor:
    """Powers of two, dividing by which brings each token's reverse KL down to `MODEST_KL`."""
    kl = usual_kl(load_records(records, features), features)[:, 0].nan_to_num(0, 0, 0)
    return (kl / MODEST_KL).clamp_(min=1).log2_().ceil_().exp2_()


def rescaled(call: Call[Head], tokens: Tokens, upstream: Upstream, dselected: Tensor | None) -> Rescaled:
    """The gradients that arrived in backward, scaled so that the largest is `safe_upstream`."""
    if call.request.dtype != torch.float16:
        return Rescaled(upstream, dselected)
    safe = safe_upstream(call, tokens)
    if upstream.dreduced is not None:
        return Rescaled(Upstream(dreduced=safe), None, tokens.share_of(upstream) / safe)
    sizes = [each.abs() for each in upstream if each is not None]
    if dselected is not None:
        sizes.append(dselected.abs().sum(1))
    size = tokens.zero_if_ignored(torch.stack(sizes).amax(0)).max().clamp(min=1e-30)
    *scaled, dselected = (None if each is None else each / size * safe for each in (*upstream, dselected))
    return Rescaled(Upstream(*scaled), dselected, size / safe)
