"""Checking that TRL's two functions agree with ours, on tiny inputs that use every argument.

They are private, so any release of TRL may change them.
"""

import inspect
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from transformers.integrations import is_deepspeed_zero3_enabled

from ..core.call import required

# TRL's names for the statistics that it can ask for beside the log-probabilities.
OUTPUTS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")
Ours = Callable[..., Sequence[Tensor | None]]


def check_same(
    name: str,
    ours: Ours,
    theirs: Callable[..., Sequence[Tensor]],
    their_parameters: list[str],
    example: dict[str, object],
) -> None:
    """Raise a LookupError unless our function takes TRL's parameters, and has the same results on `example`."""
    our_parameters = list(inspect.signature(ours).parameters)
    if their_parameters != our_parameters[: len(their_parameters)]:  # an older release lacks the last few
        raise LookupError(f"its {name} takes {their_parameters}, and ours {our_parameters}")
    args = [example[parameter] for parameter in their_parameters]  # `Function.apply` takes no keywords
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        pairs = list(zip(map(required, ours(*args)), theirs(*args), strict=True))
    for mine, other in pairs:
        if mine.shape != other.shape or not torch.allclose(mine.float(), other.float(), 1e-3, 1e-4):
            raise LookupError(f"its {name} gives {other.tolist()} on a test input, and ours {mine.tolist()}")


def tiny_head() -> tuple[Tensor, Tensor, Tensor]:
    values = torch.arange(96, dtype=torch.float32, device="cpu").square().sin()
    hidden, weight, bias = values[:16].view(2, 8), values[16:88].view(9, 8), values[:9]
    if is_deepspeed_zero3_enabled():  # TRL then asks each parameter whether it has to be gathered
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        weight.ds_status = bias.ds_status = ZeroParamStatus.AVAILABLE  # type: ignore[attr-defined]
    return hidden, weight, bias


def check_log_probs(ours: Ours, theirs: type[torch.autograd.Function]) -> None:
    (hidden, weight, bias), ids = tiny_head(), torch.tensor([[1, 4, 6], [3, 0, -1]], device="cpu")
    example = {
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
    parameters = list(inspect.signature(theirs.forward).parameters)[1:]  # after `ctx`
    check_same("log-probability function", ours, theirs.apply, parameters, example)


def check_divergence(ours: Ours, theirs: Callable[..., Sequence[Tensor]]) -> None:
    (hidden, weight, bias), mask = tiny_head(), torch.tensor([[1, 0]], device="cpu")
    example = {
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
    check_same("divergence", ours, theirs, list(inspect.signature(theirs).parameters), example)
