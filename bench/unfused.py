"""The losses as plain PyTorch writes them. On bf16 inputs they are peers, and on float64 inputs the reference."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def wide(tensor: Tensor) -> Tensor:
    """The usual `.float()`, which leaves float64 as it is."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(wide(logits), wide(target) if target.is_floating_point() else target)


def with_options(
    logits: Tensor, target: Tensor, label_smoothing: float = 0.0, z_loss: float = 0.0, softcap: float | None = None
) -> Tensor:
    """Cross-entropy with label smoothing, a z-loss or a soft cap."""
    z = wide(logits) if softcap is None else softcap * torch.tanh(wide(logits) / softcap)
    loss = F.cross_entropy(z, target, label_smoothing=label_smoothing)
    return loss + z_loss * z.logsumexp(-1).square().mean() if z_loss else loss


def log_probs_and_entropy(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    log_p = wide(logits).log_softmax(-1)
    return log_p.gather(-1, target[:, None])[:, 0], -(log_p.exp() * log_p).sum(-1)


def with_entropy_bonus(log_probs: Tensor, entropy: Tensor) -> Tensor:
    """A loss as in reinforcement learning, which sends a gradient to both statistics."""
    return -(log_probs + 0.1 * entropy).mean()


def binary(logits: Tensor, target: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(wide(logits), wide(target))


def linear_cross_entropy(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return cross_entropy(hidden @ head.t(), target)


def divergence(logits: Tensor, teacher_logits: Tensor, beta: float) -> Tensor:
    """The forward KL at `beta` 0, the reverse KL at 1, and the generalised Jensen-Shannon divergence between."""
    student, teacher = wide(logits).log_softmax(-1), wide(teacher_logits).log_softmax(-1)

    def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
        return F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log1p(-beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def linear_divergence(
    hidden: Tensor, head: Tensor, teacher_hidden: Tensor, teacher_head: Tensor, beta: float
) -> Tensor:
    return divergence(hidden @ head.t(), teacher_hidden @ teacher_head.t(), beta)
