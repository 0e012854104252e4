"""`patch_trl`: TRL's trainers reach their heads through two functions, and these take their places."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled

from ..core.options import check_options
from ..linear.functional import Head, score_head
from ..parallel.dtensor import whole
from .deferred import autocast_dtype
from .heads import transformers_model
from .options import Options
from .smoothing import Method, with_fused_smoothing, wrapped

LOG_PROBS = "trl.trainer.utils", "_ChunkedLogProbFunction"
DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"
OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


class Replaced(NamedTuple):
    owner: Any
    name: str
    original: Any


REPLACED: list[Replaced] = []


def uses_seam(trainer: Any) -> bool:
    """Whether this is one of TRL's trainers that go around the model's own loss."""
    modules = [sys.modules.get(kind.__module__) for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    return any(hasattr(each, "add_fused_lm_head") or hasattr(each, DIVERGENCE[1]) for each in modules)


def head_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    def usable(parameter: Tensor) -> Tensor:
        # ZeRO-3 empties the parameter before backward. A view keeps the gathered values until then.
        parameter = parameter.view_as(parameter) if hasattr(parameter, "ds_id") else whole(parameter)
        return parameter if autocast_dtype(hidden) else parameter.to(hidden.dtype)

    return Head(hidden, usable(weight), None if bias is None else usable(bias))


class LogProbs(NamedTuple):
    """Stands for TRL's `ChunkedLogProbFunction`, whose arguments and results `apply` has."""

    options: Options

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: tuple[str, ...] = OUTPUTS,
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
        vocab_size: int | None = None,
    ) -> tuple[Tensor | None, ...]:
        ids = targets
        if score_ids is not None:
            ids = torch.cat([targets[:, None], score_ids.masked_fill(score_ids < 0, -100)], 1)
        scores = score_head(
            head_of(hidden, weight, bias),
            ids,
            reduction=None,
            temperature=temperature,
            logit_scale=logit_scale,
            softcap=final_logit_softcapping,
            support=support_ids,
            vocab_size=vocab_size,
            entropy="entropy" in outputs,
            argmax="is_top1" in outputs,
            mean_logit="mean_logits" in outputs,
            log_sum_sq_probs="log_sum_sq_probs" in outputs,
            **self.options.of_head,
        )
        log_probs, of_score_ids = scores.log_probs, None
        if score_ids is not None:
            log_probs, of_score_ids = log_probs[:, 0], log_probs[:, 1:]
        if score_ids is not None and support_ids is not None:
            # TRL lets a target join its support for its own log-probability, and not for those of the score ids.
            is_missing = (support_ids != targets[:, None]).all(1) & (support_ids >= 0).any(1) & (targets >= 0)
            log_probs = torch.where(is_missing, F.logsigmoid(log_probs), log_probs)
        is_top1 = None if scores.argmax is None else scores.argmax == targets
        return log_probs, scores.entropy, scores.log_sum_sq_probs, scores.mean_logit, is_top1, of_score_ids


def divergence_loss(
    options: Options,
    student_hidden_states: Tensor,
    teacher_hidden_states: Tensor,
    student_lm_head_weight: Tensor,
    teacher_lm_head_weight: Tensor,
    completion_mask: Tensor,
    beta: float,
    num_items_in_batch: Tensor | int | None = None,
    student_lm_head_bias: Tensor | None = None,
    teacher_lm_head_bias: Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the sum of the student's entropies, and the count of tokens."""
    gathered = sys.modules[LOG_PROBS[0]].maybe_gather_lm_head_ctx
    with gathered(student_lm_head_weight, student_lm_head_bias), gathered(teacher_lm_head_weight, teacher_lm_head_bias):
        student = head_of(student_hidden_states, student_lm_head_weight, student_lm_head_bias)
        with torch.no_grad():
            teacher = head_of(teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias)
    mask = completion_mask != 0
    count = mask.sum()
    normalizer = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    shared: dict[str, Any] = {
        "temperature": temperature,
        "logit_scale": student_logit_scale,
        "softcap": student_final_logit_softcapping,
        "vocab_size": vocab_size,
        "max_workspace_bytes": options.max_workspace_bytes,
    }
    scores = score_head(
        student,
        None,
        teacher,
        mask=mask,
        entropy=True,
        beta=beta,
        normalizer=normalizer.reshape(()) if isinstance(normalizer, Tensor) else normalizer,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
        **shared,
    )
    return scores.loss, scores.entropy.sum(), count


def sft_compute_loss(options: Options, original: Method, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """`SFTTrainer` leaves its head for the full logits when it smooths labels."""
    if trainer.label_smoother is None and trainer.compute_loss_func is None:
        return original(trainer, *args, **kwargs)
    return with_fused_smoothing(original, transformers_model(trainer.model), options, True, trainer, *args, **kwargs)


def check_same(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], names: list[str], *args: Any) -> None:
    if names != (served := list(inspect.signature(ours).parameters)):
        raise LookupError(f"its {name} takes {names}, and ours {served}")
    for mine, other in zip(ours(*args), theirs(*args), strict=True):
        if mine.shape != other.shape or not torch.allclose(mine.float(), other.float(), 1e-3, 1e-4):
            raise LookupError(f"its {name} gives {other.tolist()} on a test input, and ours {mine.tolist()}")


def check_seam(log_probs: Any, divergence: Callable[..., Any]) -> None:
    """That TRL's two functions take the arguments that ours do, and give the same results with all of them in use."""
    values = torch.arange(96, dtype=torch.float32, device="cpu").square().sin()
    hidden, weight, bias = values[:16].view(2, 8), values[16:88].view(9, 8), values[:9]
    ids, mask = torch.tensor([[1, 4, 6], [3, 0, -1]], device="cpu"), torch.tensor([[1, 0]], device="cpu")
    if is_deepspeed_zero3_enabled():  # TRL then asks each parameter whether it has to be gathered
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        weight.ds_status = bias.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        names = list(inspect.signature(log_probs.forward).parameters)[1:]
        arguments = hidden, weight, bias, ids[:, 0], 0.7, 8, 3.0, 0.5, OUTPUTS, ids, ids[:, 1:], 8
        check_same(LOG_PROBS[1], LogProbs(Options()).apply, log_probs.apply, names, *arguments)
        names = list(inspect.signature(divergence).parameters)
        ours = functools.partial(divergence_loss, Options())
        heads = hidden[None], hidden[None].flip(-1), weight, weight
        check_same(DIVERGENCE[1], ours, divergence, names, *heads, mask, 0.3, 2, bias, None, 0.5, 2, 3, 4, 0.7, 8)


def patch_trl(*, backward_dtype: torch.dtype | None = None, max_workspace_bytes: int | None = None) -> None:
    """Make TRL's trainers compute their log-probabilities and divergences on our head, in this process.

    It covers trainers that exist already, and their models need no `patch`. The options are `linear_cross_entropy`'s.

    Raises:
        ImportError: TRL is not installed, or this version of it does not fit. It is left as it was.
    """
    check_options(backward_dtype=backward_dtype, max_workspace_bytes=max_workspace_bytes)
    options = Options(backward_dtype=backward_dtype, max_workspace_bytes=max_workspace_bytes)
    trl = importlib.import_module("trl")
    unpatch_trl()
    try:
        utils, distillation = (importlib.import_module(module) for module, _ in (LOG_PROBS, DIVERGENCE))
        check_seam(getattr(utils, LOG_PROBS[1]), getattr(distillation, DIVERGENCE[1]))
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ImportError(f"hf.patch_trl does not fit TRL {trl.__version__}: {error}. It fits TRL 1.21") from error
    compute_loss = wrapped(trl.SFTTrainer.compute_loss, functools.partial(sft_compute_loss, options))
    for owner, name, replacement in (
        (utils, LOG_PROBS[1], LogProbs(options)),
        (distillation, DIVERGENCE[1], functools.partial(divergence_loss, options)),
        (trl.SFTTrainer, "compute_loss", compute_loss),
    ):
        REPLACED.append(Replaced(owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)


def unpatch_trl() -> None:
    """Undo `patch_trl`, which need not have been called."""
    while REPLACED:
        setattr(*REPLACED.pop())
