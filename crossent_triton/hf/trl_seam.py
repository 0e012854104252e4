"""`patch_trl`, which makes TRL's trainers use our head.

Those trainers bypass a model's own loss. They reach its head through two private functions of TRL, the seam: one for
log-probabilities and one for a divergence. `patch_trl` replaces both with functions of the same signatures.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.call import required
from ..core.options import check_options
from ..lazy.source import autocast_dtype
from ..lazy.tensor import LazyLogits
from ..linear.functional import Head, score_head
from ..parallel.dtensor import whole
from ..parallel.overrides import Method, wrapped
from .heads import transformers_model
from .loss import as_normalizer
from .options import Options, options_of
from .smoothing import with_fused_smoothing
from .trl_checks import OUTPUTS, check_divergence, check_log_probs
from .trl_models import Transform, calling_object, own_transform, with_patch

if TYPE_CHECKING:
    from transformers import Trainer

# The two functions of the seam, and the modules that hold them.
LOG_PROBS_MODULE, LOG_PROBS = "trl.trainer.utils", "_ChunkedLogProbFunction"
DIVERGENCE_MODULE, DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"


class Replaced(NamedTuple):
    """An attribute of TRL that `patch_trl` has replaced, for `unpatch_trl` to put back."""

    owner: object  # a module or a class
    name: str
    original: object


REPLACED: list[Replaced] = []


def is_trl_patched() -> bool:
    return bool(REPLACED)


def uses_seam(trainer: Trainer) -> bool:
    """Whether this is one of TRL's trainers that go around the model's own loss."""
    modules = [sys.modules.get(kind.__module__) for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    return any(hasattr(each, "add_fused_lm_head") or hasattr(each, DIVERGENCE) for each in modules)


def keep_lazy_logits_from_trls_kernel() -> None:
    """On a GPU, TRL gives logits to a kernel, which would build them. Its other way is a gather, which is fused."""
    utils, name = sys.modules.get(LOG_PROBS_MODULE), "_supports_trl_loss_kernel"
    if hasattr(utils, name):
        setattr(utils, name, unless_lazy(inspect.unwrap(getattr(utils, name))))


@functools.cache
def unless_lazy(supports: Method) -> Method:
    def check(original: Method, logits: Tensor, *args: object, **kwargs: object) -> object:
        return not (isinstance(logits, LazyLogits) and not logits.source.is_built) and original(logits, *args, **kwargs)

    return wrapped(supports, check)


def head_of(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Head:
    """A `Head` of the tensors that TRL passes, gathered if they are sharded.

    TRL may pass hidden states of another dtype than the head's. The weight is left for `casts_weights`, since a copy of
    it would be outside any budget.
    """

    def gathered(parameter: Tensor) -> Tensor:
        # ZeRO-3 empties the parameter before backward. A view keeps the gathered values until then.
        return parameter.view_as(parameter) if hasattr(parameter, "ds_id") else required(whole(parameter))

    if bias is not None:
        bias = gathered(bias) if autocast_dtype(hidden) else gathered(bias).to(hidden.dtype)
    return Head(hidden, gathered(weight), bias)


class LogProbs(NamedTuple):
    """Takes the place of TRL's `ChunkedLogProbFunction`, an `autograd.Function` of which TRL only calls `apply`."""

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
        """The targets' log-probabilities, the four `OUTPUTS`, and the log-probabilities of `score_ids`.

        What was not asked for is None. `support_ids` restricts each token's softmax to those classes, and `score_ids`
        are more classes to score. Both are padded with negative numbers. `chunk_size` is not needed.
        """
        model = transformers_model(calling_object())
        guess = Transform(logit_scale, final_logit_softcapping, vocab_size)
        ids = targets
        if score_ids is not None:
            ids = torch.cat([targets[:, None], score_ids.masked_fill(score_ids < 0, -100)], 1)
        scores = score_head(
            head_of(hidden, weight, bias),
            ids,
            reduction=None,
            temperature=temperature,
            **own_transform(model, guess)._asdict(),
            support=support_ids,
            entropy="entropy" in outputs,
            argmax="is_top1" in outputs,
            mean_logit="mean_logits" in outputs,
            log_sum_sq_probs="log_sum_sq_probs" in outputs,
            casts_weights=True,
            **with_patch(self.options, model).head_keywords,
        )
        log_probs, of_score_ids = required(scores.log_probs), None
        if score_ids is not None:
            log_probs, of_score_ids = log_probs[:, 0], log_probs[:, 1:]
        if score_ids is not None and support_ids is not None:
            # TRL lets a target join its support for its own log-probability, and not for those of the score ids.
            # We scored all over the support alone. Adding a target of log-probability x makes that logsigmoid(x).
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
    """Takes the place of TRL's `_chunked_divergence_loss`, whose arguments follow `options`.

    Returns the loss, the sum of the student's entropies, and the count of tokens.
    """
    gathered = sys.modules[LOG_PROBS_MODULE].maybe_gather_lm_head_ctx
    with gathered(student_lm_head_weight, student_lm_head_bias), gathered(teacher_lm_head_weight, teacher_lm_head_bias):
        student = head_of(student_hidden_states, student_lm_head_weight, student_lm_head_bias)
        with torch.no_grad():
            teacher = head_of(teacher_hidden_states, teacher_lm_head_weight, teacher_lm_head_bias)
    trainer = calling_object()
    student_model, teacher_model = (
        transformers_model(getattr(trainer, name, None)) for name in ("model", "teacher_model")
    )
    own = own_transform(student_model, Transform(student_logit_scale, student_final_logit_softcapping, vocab_size))
    teachers = own_transform(teacher_model, Transform(teacher_logit_scale, teacher_final_logit_softcapping, vocab_size))
    options = with_patch(options, student_model)
    mask = completion_mask != 0
    count = mask.sum()
    normalizer = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    scores = score_head(
        student,
        target=None,
        teacher=teacher,
        mask=mask,
        entropy=True,
        beta=beta,
        normalizer=as_normalizer(normalizer),
        temperature=temperature,
        logit_scale=own.logit_scale,
        softcap=own.softcap,
        teacher_logit_scale=teachers.logit_scale,
        teacher_softcap=teachers.softcap,
        vocab_size=vocab_size,
        casts_weights=True,
        gradient_tolerance=options.gradient_tolerance,
        max_workspace_bytes=options.max_workspace_bytes,
    )
    return required(scores.loss), required(scores.entropy).sum(), count


def sft_compute_loss(options: Options, original: Method, trainer: Trainer, *args: Any, **kwargs: Any) -> object:
    """Wraps `SFTTrainer.compute_loss`, which bypasses the seam and builds the full logits when it smooths labels."""
    if trainer.label_smoother is None and trainer.compute_loss_func is None:
        return original(trainer, *args, **kwargs)
    inner = required(transformers_model(trainer.model))
    own = options_of(inner)
    options = with_patch(options, inner)._replace(loss_only_eval=own.loss_only_eval, lazy=own.lazy)
    shifts = True  # its models are all causal
    return with_fused_smoothing(original, inner, options, shifts, trainer, *args, **kwargs)


def patch_trl(
    *,
    backward_dtype: torch.dtype | None = None,
    gradient_tolerance: float | None = None,
    max_workspace_bytes: int | None = None,
) -> None:
    """Make TRL's trainers compute their log-probabilities and divergences on our head, in this process.

    It covers trainers that exist already, and their models need no `patch`. The options are `linear_cross_entropy`'s.

    Raises:
        ImportError: TRL is not installed, or this version of it does not fit. It is left as it was.
    """
    options = Options(
        backward_dtype=backward_dtype, gradient_tolerance=gradient_tolerance, max_workspace_bytes=max_workspace_bytes
    )
    check_options(**options.head_keywords)
    trl = importlib.import_module("trl")
    unpatch_trl()
    try:
        utils, distillation = importlib.import_module(LOG_PROBS_MODULE), importlib.import_module(DIVERGENCE_MODULE)
        check_log_probs(LogProbs(Options()).apply, getattr(utils, LOG_PROBS))
        check_divergence(functools.partial(divergence_loss, Options()), getattr(distillation, DIVERGENCE))
    except (ImportError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ImportError(
            f"hf.patch_trl does not fit TRL {trl.__version__}: {error}. It fits TRL 1.17 to 1.21"
        ) from error
    compute_loss = wrapped(trl.SFTTrainer.compute_loss, functools.partial(sft_compute_loss, options))
    for owner, name, replacement in (
        (utils, LOG_PROBS, LogProbs(options)),
        (distillation, DIVERGENCE, functools.partial(divergence_loss, options)),
        (trl.SFTTrainer, "compute_loss", compute_loss),
    ):
        REPLACED.append(Replaced(owner, name, getattr(owner, name)))
        setattr(owner, name, replacement)


def unpatch_trl() -> None:
    """Undo `patch_trl`, which need not have been called."""
    while REPLACED:
        replaced = REPLACED.pop()
        setattr(replaced.owner, replaced.name, replaced.original)
