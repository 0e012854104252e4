"""`token_stats` and `divergence`: functions of a model's logits, computed inside its call without them."""

import inspect
import itertools
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

import crossent_triton as on_logits

from .. import TokenStats
from ..core.call import required
from ..core.options import check_options
from ..core.tree import map_leaves
from ..linear.functional import Head, score_head
from ..parallel.head_call import Result, in_place_of_forward
from .deferred import DeferredLogits, LogitsProxy, TransformKeywords, as_tensor
from .heads import language_model
from .interception import Interception, PyTorchKeywords, as_normalizer, intercept, next_labels
from .options import Options, options_of
from .refusals import UnsupportedModelError

# Heads are padded to a multiple of at most this. Two that differ by more cannot have one vocabulary.
MOST_PADDING = 1024


class ThisThread(threading.local):
    """The model that `score_model` is running in this thread, if any."""

    def __init__(self) -> None:
        self.scored: nn.Module | None = None


THIS_THREAD = ThisThread()


def is_being_scored(model: nn.Module) -> bool:
    """Whether `score_model` is intercepting the model's call already, so that its patch has to stand aside."""
    return THIS_THREAD.scored is model


class WithoutLoss(Interception):
    """An interception whose loss is a zero that costs nothing.

    An encoder-decoder model is given labels, from which it makes its decoder's input. Its loss is not wanted.
    """

    def loss(
        self,
        logits: Tensor | LogitsProxy,
        target: Tensor,
        normalizer: Tensor | int | None = None,
        **given: Unpack[PyTorchKeywords],
    ) -> Tensor:
        return torch.zeros(target.shape if given.get("reduction") == "none" else (), device=logits.device)


def is_encoder_decoder(model: PreTrainedModel) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def is_causal(model: PreTrainedModel) -> bool:
    """Whether each position of the model predicts the next token.

    That holds for a decoder that can generate, unless its configuration makes it a masked model, as XLM's and XLNet's
    can.
    """
    predicts_next = model.can_generate() or "CausalLM" in type(model).__name__
    sees_ahead = not getattr(model.config, "causal", True) or getattr(model.config, "attn_type", None) == "bi"
    return predicts_next and not sees_ahead and not is_encoder_decoder(model)


def target_of(model: PreTrainedModel, labels: Tensor) -> Tensor:
    """The class that each position predicts: the next label in a causal model, and otherwise its own."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise TypeError(f"labels must be a tensor of class indices, got {getattr(labels, 'dtype', type(labels))}")
    return next_labels(labels) if is_causal(model) else labels.long()


def without_virtual_tokens(model: nn.Module, inner: PreTrainedModel, inputs: dict[str, object]) -> dict[str, object]:
    """The inputs, with a `logits_to_keep` that drops the positions which PEFT's prompt learning puts before them.

    Those positions have no labels. The inputs of any other model are returned as they are.
    """
    wrappers = itertools.takewhile(lambda each: each is not inner, model.modules())
    if not any(getattr(getattr(each, "active_peft_config", None), "is_prompt_learning", False) for each in wrappers):
        return inputs
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    can_drop = "logits_to_keep" in inspect.signature(type(inner).forward).parameters
    return {"logits_to_keep": tokens.shape[1], **inputs} if isinstance(tokens, Tensor) and can_drop else inputs


def score_model(
    model: nn.Module, labels: Tensor, inputs: dict[str, object], score: Callable[[DeferredLogits | Tensor], Result]
) -> Result:
    """Call `model(**inputs)` and return `score` of its logits, which are deferred if they can be.

    `score` runs inside the call of every wrapper around the model, so that DDP and FSDP see its gradient.
    """
    inner = language_model(model)
    if isinstance(model, nn.DataParallel):
        raise UnsupportedModelError("DataParallel runs copies of the model: pass its `module`, or use DDP")
    if inner.can_generate():
        inputs = {"use_cache": False, **inputs}
    inputs = {**inputs, "labels": labels} if is_encoder_decoder(inner) else without_virtual_tokens(model, inner, inputs)

    def compute(forward: Callable[..., Mapping[str, Tensor | LogitsProxy]], *args: object, **kwargs: object) -> Result:
        def body(interception: Interception) -> Result:
            logits = interception.run(forward, args, {**kwargs, "return_dict": True})["logits"]
            if logits.shape[:-1] != labels.shape:
                raise ValueError(f"labels of shape {list(labels.shape)} do not fit logits of {list(logits.shape)}")
            if isinstance(logits, DeferredLogits) and logits.is_deferred() and logits.is_laid_out_as_head():
                return score(logits)
            return score(as_tensor(logits, "an output that is laid out unlike its head's"))

        earlier, THIS_THREAD.scored = THIS_THREAD.scored, inner
        try:
            return intercept(inner, Options(), defers=True, body=body, kind=WithoutLoss)
        finally:
            THIS_THREAD.scored = earlier

    return in_place_of_forward(inner, compute, lambda: model(**inputs))


def moved(arguments: Mapping[str, object], device: torch.device) -> dict[str, Any]:
    """The keywords, with their tensors on `device`."""
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in arguments.items()}


def token_stats(
    model: nn.Module,
    *,
    labels: Tensor,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    **inputs: object,
) -> TokenStats:
    """The `token_stats` of `model(**inputs).logits`, with the model's own scale, cap and bias. Differentiable.

    The model need not be patched. In a causal model, position i scores `labels[:, i + 1]` and the last is ignored.
    """
    inner = language_model(model)
    if not isinstance(temperature, Tensor):
        check_options(temperature=temperature)
    arguments = {"target": target_of(inner, labels), "temperature": temperature, "entropy": entropy, "argmax": argmax}

    def of_head(head: Head, transform: TransformKeywords) -> TokenStats:
        options = options_of(inner).head_keywords
        return score_head(head, reduction=None, **moved(arguments, head.hidden.device), **transform, **options).stats

    def score(logits: DeferredLogits | Tensor) -> TokenStats:
        if isinstance(logits, Tensor):
            return on_logits.token_stats(logits, **moved(arguments, logits.device))
        return logits.score(of_head)

    return map_leaves(Tensor, lambda each: each.to(labels.device), score_model(model, labels, inputs, score))


class Teacher(NamedTuple):
    """What is kept of the teacher's call: its head with its scale and cap or, if it was not deferred, its logits."""

    head: Head | None
    logits: Tensor | None
    classes: int
    logit_scale: float = 1.0
    softcap: float | None = None

    def raw_logits(self) -> Tensor:
        """The full logits, before `logit_scale` and `softcap`, for when the two models cannot both be fused."""
        head = self.head
        if head is None:
            return required(self.logits)
        with torch.autocast(head.hidden.device.type, enabled=False):
            logits = F.linear(head.hidden.to(head.weight.dtype), head.weight, head.bias)
            if head.adapter_hidden is not None and head.adapter_weight is not None:
                logits += F.linear(head.adapter_hidden.to(head.adapter_weight.dtype), head.adapter_weight)
        return logits


def teacher_of(logits: DeferredLogits | Tensor) -> Teacher:
    """Keep what is needed of the teacher's logits, in a form that outlives the teacher's call."""

    def kept(tensor: Tensor) -> Tensor:
        # FSDP frees the storage of a gathered weight when the teacher's call ends, so a reference would not keep it.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return tensor.detach().clone() if is_distributed else tensor.detach()

    def of_head(head: Head, transform: TransformKeywords) -> Teacher:
        return Teacher(
            head=map_leaves(Tensor, kept, head),
            logits=None,
            classes=logits.shape[-1],
            logit_scale=transform["logit_scale"],
            softcap=transform["softcap"],
        )

    if isinstance(logits, Tensor):
        return Teacher(head=None, logits=logits, classes=logits.shape[-1])
    return logits.score(of_head)


def shared_classes(student: int, teacher: int) -> int:
    """How many classes two heads of these sizes have in common. The rest of the larger one is taken for padding."""
    if abs(student - teacher) > MOST_PADDING:
        raise ValueError(f"student and teacher must have one vocabulary, but have {student} and {teacher} classes")
    return min(student, teacher)


def divergence(
    student: nn.Module,
    teacher: nn.Module,
    *,
    labels: Tensor,
    beta: float = 0.0,
    temperature: float = 1.0,
    target_weight: float = 0.0,
    num_items_in_batch: Tensor | int | None = None,
    **inputs: object,
) -> Tensor:
    """The mean `divergence` of two models' logits on `inputs`, over the tokens whose label is not -100.

    Neither model need be patched. Labels are shifted as in `token_stats`. The teacher runs in the mode it is in, and
    gets no gradient. Where one head is padded further than the other, the extra classes are left out.

    Args:
        target_weight: Adds this much of the student's cross-entropy on the labels.
        num_items_in_batch: Divides the sum, in place of the count of tokens.
    """
    inner = language_model(student)
    check_options(beta=beta, temperature=temperature, target_weight=target_weight)
    target = target_of(inner, labels)
    with torch.no_grad():
        teacher_side = score_model(teacher, labels, inputs, teacher_of)
    arguments = {
        "mask": target != -100,
        "target": target if target_weight else None,
        "beta": beta,
        "temperature": temperature,
        "target_weight": target_weight,
        "normalizer": as_normalizer(num_items_in_batch),
        "teacher_logit_scale": teacher_side.logit_scale,
        "teacher_softcap": teacher_side.softcap,
    }

    def score(logits: DeferredLogits | Tensor) -> Tensor:
        classes = shared_classes(logits.shape[-1], teacher_side.classes)

        def of_heads(head: Head, transform: TransformKeywords) -> Tensor:
            device = head.hidden.device
            scores = score_head(
                head,
                teacher=map_leaves(Tensor, lambda each: each.to(device), teacher_side.head),
                logit_scale=transform["logit_scale"],
                softcap=transform["softcap"],
                vocab_size=classes,
                gradient_tolerance=options_of(inner).gradient_tolerance,
                max_workspace_bytes=options_of(inner).max_workspace_bytes,
                **moved(arguments, device),
            )
            return required(scores.loss)

        if isinstance(logits, DeferredLogits) and teacher_side.head is not None:
            return logits.score(of_heads)
        own = as_tensor(logits, "a teacher that is not fused")
        other = teacher_side.raw_logits().to(own.device)
        return on_logits.divergence(own[..., :classes], other[..., :classes], **moved(arguments, own.device))

    return score_model(student, labels, inputs, score).to(labels.device)
