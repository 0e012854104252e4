"""For verl: `actor_rollout_ref.model.external_lib=crossent_triton.integrations.verl`, with `use_fused_kernels=True`.

Importing this, as each of verl's workers then does, puts our head in place of its `linear_cross_entropy`.
"""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING

from torch import Tensor

from ..core.call import required
from ..core.options import check_options
from ..linear.functional import linear_token_stats

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    temperature: float | None = 1.0,
    reduction: str | None = "none",
    dist_process_group: ProcessGroup | None = None,
    *,
    impl_backend: str = "triton",
) -> tuple[Tensor, Tensor]:
    """The labels' log-probabilities, and each token's entropy.

    With a process group, verl sums the ranks' gradients of `hidden` itself, unless it thinks that it has called Liger.
    That is all that `impl_backend` decides here.
    """
    reduction = (reduction or "none").lower()
    check_options(reduction=reduction)
    is_flat = labels.dim() == 1 and hidden.dim() > 2
    stats = linear_token_stats(
        hidden,
        weight,
        labels.view(hidden.shape[:-1]) if is_flat else labels,
        temperature=1.0 if temperature is None else float(temperature),
        entropy=True,
        process_group=dist_process_group,
        sum_input_grad=impl_backend.lower() == "liger",
    )
    log_probs = stats.log_probs.reshape(labels.shape) if reduction == "none" else getattr(stats.log_probs, reduction)()
    return log_probs, required(stats.entropy)


importlib.import_module("verl.utils.kernel.linear_cross_entropy").linear_cross_entropy = linear_cross_entropy  # type: ignore[attr-defined]
if module := sys.modules.get("verl.models.mcore.model_forward_fused"):  # which has imported that function by name
    module.linear_cross_entropy = linear_cross_entropy  # type: ignore[attr-defined]
