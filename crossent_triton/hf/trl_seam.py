"""`patch_trl`, which makes TRL's trainers use our head.

Those trainers bypass a model's own loss. They reach its head through two private functions of TRL, the seam: one for
log-probabilities and one for a divergence. `patch_trl` replaces both with functions of the same signatures.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.integrations import is_deepspeed_zero3_enabled

from ..core.call import required
from ..core.options import check_options
from ..linear.functional import Head, score_head
from ..parallel.dtensor import is_dtensor, whole
from ..parallel.overrides import Method
from .deferred import autocast_dtype
from .heads import output_layer, transformers_model
from .interception import as_normalizer
from .options import PATCHED_MODELS, Options, options_of, patch_of
from .smoothing import with_fused_smoothing, wrapped

if TYPE_CHECKING:
    from transformers import Trainer

# The two functions of the seam, and the modules that hold them.
LOG_PROBS_MODULE, LOG_PROBS = "trl.trainer.utils", "_ChunkedLogProbFunction"
DIVERGENCE_MODULE, DIVERGENCE = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"
# TRL's names for the statistics that it can ask for beside the log-probabilities.
OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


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


def with_patch(options: Options, model: nn.Module) -> Options:
    """The options of `patch_trl`, overridden by any that the model's own patch has for its head."""
    chosen = {name: value for name, value in options_of(model).head_keywords.items() if value is not None}
    chosen.pop("logits_dtype", None)  # TRL chooses the precision of its logits
    if chosen.keys() & {"backward_dtype", "gradient_tolerance"}:  # which exclude each other
        options = options._replace(backward_dtype=None, gradient_tolerance=None)
    return options._replace(**chosen)  # type: ignore[arg-type]


def with_patch_of_head(options: Options, weight: Tensor) -> Options:
    """`with_patch`, for the patched model whose head has this weight, if there is one.

    The seam is told nothing else of the model. TRL gathers a sharded head first, and then only its shape is left.
    """
    heads = {model: getattr(output_layer(model), "weight", None) for model in list(PATCHED_MODELS) if patch_of(model)}
    owners = [model for model, own in heads.items() if own is weight]
    if not owners and not isinstance(weight, nn.Parameter):
        owners = [model for model, own in heads.items() if is_dtensor(own) and own.shape == weight.shape]
    return with_patch(options, owners[0]) if owners else options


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
            casts_weights=True,
            **with_patch_of_head(self.options, weight).head_keywords,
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
    options = with_patch_of_head(options, student_lm_head_weight)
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
        logit_scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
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
    options = with_patch(options, inner)._replace(loss_only_eval=options_of(inner).loss_only_eval)
    shifts = True  # its models are all causal
    return with_fused_smoothing(original, inner, options, shifts, trainer, *args, **kwargs)


def check_same(
    name: str,
    ours: Callable[..., Sequence[Tensor | None]],
    theirs: Callable[..., Sequence[Tensor]],
    their_parameters: list[str],
    example: dict[str, object],
) -> None:
    """Raise a LookupError unless our function has the same parameters as TRL's, and the same results on `example`."""
    our_parameters = list(inspect.signature(ours).parameters)
    if their_parameters != our_parameters:
        raise LookupError(f"its {name} takes {their_parameters}, and ours {our_parameters}")
    args = [example[parameter] for parameter in our_parameters]  # `Function.apply` takes no keywords
    for mine, other in zip(map(required, ours(*args)), theirs(*args), strict=True):
        if mine.shape != other.shape or not torch.allclose(mine.float(), other.float(), 1e-3, 1e-4):
            raise LookupError(f"its {name} gives {other.tolist()} on a test input, and ours {mine.tolist()}")


def check_seam(log_probs: type[torch.autograd.Function], divergence: Callable[..., Sequence[Tensor]]) -> None:
    """Check that TRL's two functions agree with ours, on tiny inputs that use every argument.

    They are private, so any release of TRL may change them.
    """
    values = torch.arange(96, dtype=torch.float32, device="cpu").square().sin()
    hidden, weight, bias = values[:16].view(2, 8), values[16:88].view(9, 8), values[:9]
    ids, mask = torch.tensor([[1, 4, 6], [3, 0, -1]], device="cpu"), torch.tensor([[1, 0]], device="cpu")
    if is_deepspeed_zero3_enabled():  # TRL then asks each parameter whether it has to be gathered
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        weight.ds_status = bias.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    log_probs_example = {
        "hidden": hidden,
        "weight": weight,
        "bias": bias,
        "targets": ids[:, 0],
        "temperature": 0.7,
        "chunk_size": 8,
        "final_logit_softcapping": 3.0,
        "logit_scale": 0.5,
        "outputs": OUTPUTS,
        "support_ids": ids,
        "score_ids": ids[:, 1:],
        "vocab_size": 8,
    }
    divergence_example = {
        "student_hidden_states": hidden[None],
        "teacher_hidden_states": hidden[None].flip(-1),
        "student_lm_head_weight": weight,
        "teacher_lm_head_weight": weight,
        "completion_mask": mask,
        "beta": 0.3,
        "num_items_in_batch": 2,
        "student_lm_head_bias": bias,
        "teacher_lm_head_bias": None,
        "student_logit_scale": 0.5,
        "teacher_logit_scale": 2,
        "student_final_logit_softcapping": 3,
        "teacher_final_logit_softcapping": 4,
        "temperature": 0.7,
        "vocab_size": 8,
    }
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        parameters = list(inspect.signature(log_probs.forward).parameters)[1:]  # after `ctx`
        check_same(LOG_PROBS, LogProbs(Options()).apply, log_probs.apply, parameters, log_probs_example)
        parameters = list(inspect.signature(divergence).parameters)
        ours = functools.partial(divergence_loss, Options())
        check_same(DIVERGENCE, ours, divergence, parameters, divergence_example)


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
        check_seam(getattr(utils, LOG_PROBS), getattr(distillation, DIVERGENCE))
    except (ImportError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise ImportError(f"hf.patch_trl does not fit TRL {trl.__version__}: {error}. It fits TRL 1.21") from error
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
