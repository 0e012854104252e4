"""The passes over whole rows of logits that give their statistics. The head's library route takes them too."""

import torch
from torch import Tensor

from ..core.backend import backend_for, kernels
from ..core.call import Call, Side, new_records, required
from ..core.layout import token_count
from ..kernels.arguments import Batch, Normalizer, PerToken, Total, Verify
from ..kernels.features import Features, mixing
from ..parallel import shards

NO_TOTAL = Total()


def first_pass_if_any(batch: Batch, call: Call[Side]) -> tuple[Features, Tensor | None]:
    """Make any pass that has to come before the last. Returns the last one's features, and the records it starts from.

    Most losses need one pass. Jensen-Shannon compares each side with their mixture, which is not known until
    both sides' log-sum-exps are. So here it gets a first pass, which finds those.
    """
    features = call.features
    if not features.mixture:
        return features, None
    logits = required(batch.logits)
    first = new_records(logits, features, token_count(logits))
    backend_for(logits).row_pass(batch, call.objective, features, records=first)
    if call.request.process_group is not None:
        shards.merge_records(first, batch, call, features)
    return mixing(features), first


def row_statistics(
    batch: Batch, call: Call[Side], records: Tensor | None, results: PerToken, total: Total = NO_TOTAL
) -> None:
    """Fill in `records`, `results` and `total`. With a vocabulary shard, they are those of all ranks' classes."""
    backend = backend_for(required(batch.logits))
    features, known = first_pass_if_any(batch, call)
    if call.request.process_group is None:
        backend.row_pass(batch, call.objective, features, known=known, records=records, results=results, total=total)
        return
    backend.row_pass(batch, call.objective, features, known=known, records=records)
    shards.merge_records(required(records), batch, call, features, known, results)
    if total.loss is not None:
        backend.reduce(total, results)


def trusted_guess(upstream: Tensor) -> Tensor:
    """A guess for `statistics_and_gradient`: a 0-d upstream gradient, and the flag that says to act on it."""
    return torch.stack([upstream, torch.ones_like(upstream)])


def statistics_and_gradient(
    batch: Batch,
    call: Call[Side],
    guess: Tensor,
    normalizer: Normalizer,
    gradient: Tensor,
    records: Tensor | None,
    results: PerToken,
) -> tuple[Tensor, Verify]:
    """As `row_statistics`, while the same pass writes `gradient` for the upstream gradient in `guess`.

    It needs the kernels, and every class on this rank. Returns the reduced loss, and a function that must be given
    the true upstream gradient before `gradient` is used.
    """
    features, known = first_pass_if_any(batch, call)
    return kernels().speculate(batch, call.objective, features, guess, normalizer, gradient, known, records, results)
