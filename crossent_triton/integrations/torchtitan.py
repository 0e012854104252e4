"""For torchtitan: `loss=FusedLoss.Config(...)`, in place of `ChunkedLossWrapper.Config(...)`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torchtitan.components.loss import ChunkedLossWrapper, CrossEntropyLoss
from torchtitan.distributed.spmd_types import spmd_mesh_group
from torchtitan.models.common.linear import Linear

from ..core.call import Scores, required
from ..core.options import check_options
from ..linear.functional import Head, score_head
from ..parallel.head_call import empty_output_from
from ..parallel.overrides import overriding

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]


class FusedLoss(ChunkedLossWrapper):
    """Its parent calls the head, runs backward and tends to FSDP, for one chunk of all the tokens.

    In that call the head computes the loss. Its output is empty, and only takes backward through FSDP's hooks.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(ChunkedLossWrapper.Config):
        """`loss_fn` must be a `CrossEntropyLoss`, and `num_chunks` is not used."""

        gradient_tolerance: float | None = None
        max_workspace_bytes: int | None = None

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        inner = config.loss_fn.build()
        if type(inner) is not CrossEntropyLoss:
            raise TypeError(f"FusedLoss takes a CrossEntropyLoss as its loss_fn, got a {type(inner).__name__}")
        self.options: dict[str, Any] = {
            "z_loss": inner.z_loss_weight or 0.0,
            "return_stats": inner.z_loss_weight is not None,
            "gradient_tolerance": config.gradient_tolerance,
            "max_workspace_bytes": config.max_workspace_bytes,
        }
        check_options(**self.options)
        self.num_chunks, self.loss_fn = 1, self.loss_and_metrics
        self.scores: list[Scores] = []  # from the head's call to that of `loss_fn`

    def set_lm_head(self, lm_head: nn.Module) -> None:
        # FSDP gives a module a class of its own making, which adds no method of this kind.
        if not isinstance(lm_head, Linear) or any(
            getattr(type(lm_head), name) is not getattr(Linear, name) for name in ("forward", "_linear")
        ):
            raise TypeError(f"FusedLoss needs a plain Linear as lm_head, got a {type(lm_head).__name__}")
        super().set_lm_head(lm_head)

    def __call__(
        self, pred: Tensor, labels: Tensor, global_loss_token_counts: Tensor | None = None, **loss_inputs: object
    ) -> LossAndMetrics:
        layer, group = self.lm_head, spmd_mesh_group("tp")

        def forward(replaced: object, hidden: Tensor) -> Tensor:
            # The decoder has gathered its output for the ranks of tensor parallelism, and sums their gradients.
            options = {"reduction": "sum", "process_group": group, "sum_input_grad": False, **self.options}
            self.scores = [score_head(Head(hidden, layer.weight, layer.bias), labels, None, **options)]
            return empty_output_from(self.scores[0].loss)

        with overriding(layer, "forward", forward):
            return super().__call__(pred, labels, global_loss_token_counts)

    def loss_and_metrics(self, empty_output: Tensor, labels: Tensor, token_count: Tensor | None) -> LossAndMetrics:
        scores, divisor, metrics = self.scores.pop(), 1 if token_count is None else token_count, {}
        if self.options["return_stats"]:
            sums = {"ce_loss/mean": -scores.stats.log_probs.sum(), "z_loss/mean": scores.stats.logsumexp.square().sum()}
            metrics = {name: total / divisor for name, total in sums.items()}
        return (required(scores.loss) + empty_output.sum()) / divisor, metrics
