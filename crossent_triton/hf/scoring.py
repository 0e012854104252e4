"""`token_stats` and `divergence`: functions of a model's logits, computed inside its call without them."""

import inspect
import itertools
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import crossent_triton as on_logits

from .. import TokenStats
from ..core.options import check_options
from ..linear.functional import Head, score_head
from ..parallel.head_call import Result, in_place_of_forward, map_tensors
from .deferred import DeferredLogits, tensors
from .heads import language_model
from .interception import Interception, intercept, next_labels
from .options import Options, options_of
from .refusals import UnsupportedModelError

# Heads are padded to a multiple of at most this. Two that differ by more cannot have one vocabulary.
MOST_PADDING = 1024


class ThisThread(threading.local):
    def __init__(self) -> None:
        self.scored: nn.Module | None = None


THIS_THREAD = ThisThread()


def is_being_scored(model: nn.Module) -> bool:
    return THIS_THREAD.scored is model


class WithoutLoss(Interception):
    """An encoder-decoder model is given labels, from which it makes its decoder's input. Its loss is not wanted."""

    def loss(self, logits: Any, target: Tensor, normalizer: Tensor | int | None = None, **arguments: Any) -> Tensor:
        return torch.zeros(target.shape if arguments.get("reduction") == "none" else (), device=logits.device)


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(model.config, "is_encoder_decoder", False))


def is_causal(model: Any) -> bool:
    """A class that can generate is, unless its configuration makes it a masked model, as XLM's and XLNet's can."""
    predicts_next = model.can_generate() or "CausalLM" in type(model).__name__
    sees_ahead = not getattr(model.config, "causal", True) or getattr(model.config, "attn_type", None) == "bi"
    return predicts_next and not sees_ahead and not is_encoder_decoder(model)


def target_of(model: Any, labels: Tensor) -> Tensor:
    """What each position predicts."""
    if not isinstance(labels, Tensor) or labels.is_floating_point():
        raise TypeError(f"labels must be a tensor of class indices, got {getattr(labels, 'dtype', type(labels))}")
    return next_labels(labels) if is_causal(model) else labels.long()


def without_virtual_tokens(model: nn.Module, inner: Any, inputs: dict[str, Any]) -> dict[str, Any]:
    """PEFT's prompt learning puts tokens of its own before the input, and they have no labels."""
    wrappers = itertools.takewhile(lambda each: each is not inner, model.modules())
    if not any(getattr(getattr(each, "active_peft_config", None), "is_prompt_learning", False) for each in wrappers):
        return inputs
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    can_drop = "logits_to_keep" in inspect.signature(type(inner).forward).parameters
    return {"logits_to_keep": tokens.shape[1], **inputs} if tokens is not None and can_drop else inputs


def of_logits(
    model: nn.Module, labels: Tensor, inputs: dict[str, Any], score: Callable[[DeferredLogits | Tensor], Result]
) -> Result:
    """`score` of the model's logits, deferred if they can be, inside the call of every wrapper around the model."""
    inner = language_model(model)
    if isinstance(model, nn.DataParallel):
        raise UnsupportedModelError("DataParallel runs copies of the model: pass its `module`, or use DDP")
    inputs = {"use_cache": False, **inputs} if inner.can_generate() else inputs
    inputs = {**inputs, "labels": labels} if is_encoder_decoder(inner) else without_virtual_tokens(model, inner, inputs)

    def compute(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Result:
        def body(interception: Interception) -> Result:
            logits = interception.run(forward, args, {**kwargs, "return_dict": True})["logits"]
            if logits.shape[:-1] != labels.shape:
                raise ValueError(f"labels of shape {list(labels.shape)} do not fit logits of {list(logits.shape)}")
            is_whole = isinstance(logits, DeferredLogits) and logits.is_deferred() and logits.is_laid_out_as_head()
            return score(logits if is_whole else tensors(logits, "an output that is laid out unlike its head's"))

        earlier, THIS_THREAD.scored = THIS_THREAD.scored, inner
        try:
            return intercept(inner, Options(), True, body, WithoutLoss)
        finally:
            THIS_THREAD.scored = earlier

    return in_place_of_forward(inner, compute, lambda: model(**inputs))


def moved(arguments: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in arguments.items()}


def token_stats(
    model: nn.Module,
    *,
    labels: Tensor,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    **inputs: Any,
) -> TokenStats:
    """The `token_stats` of `model(**inputs).logits`, with the model's own scale, cap and bias. Differentiable.

    The model need not be patched. In a causal model, position i scores `labels[:, i + 1]` and the last is ignored.
    """
    inner = language_model(model)
    if not isinstance(temperature, Tensor):
        check_options(temperature=temperature)
    arguments = {"target": target_of(inner, labels), "temperature": temperature, "entropy": entropy, "argmax": argmax}

    def of_head(head: Head, **epilogue: Any) -> TokenStats:
        options = options_of(inner).of_head
        return score_head(head, reduction=None, **moved(arguments, head.hidden.device), **epilogue, **options).stats

    def score(logits: DeferredLogits | Tensor) -> TokenStats:
        if isinstance(logits, Tensor):
            return on_logits.token_stats(logits, **moved(arguments, logits.device))
        return logits.score(of_head)

    return map_tensors(lambda each: each.to(labels.device), of_logits(model, labels, inputs, score))


class Teacher(NamedTuple):
    """Either its head, with what follows it, or its logits."""

    head: Head | None
    logits: Tensor | None
    classes: int
    logit_scale: float = 1.0
    softcap: float | None = None

    def raw_logits(self) -> Tensor:
        if self.head is None:
            assert self.logits is not None
            return self.logits
        hidden, weight, bias, adapter_hidden, adapter_weight = self.head
        with torch.autocast(hidden.device.type, enabled=False):
            logits = F.linear(hidden.to(weight.dtype), weight, bias)
            if adapter_hidden is not None and adapter_weight is not None:
                logits += F.linear(adapter_hidden.to(adapter_weight.dtype), adapter_weight)
        return logits


def teacher_of(logits: DeferredLogits | Tensor) -> Teacher:
    def kept(tensor: Tensor) -> Tensor:
        # FSDP frees the very memory of a gathered weight when the teacher's call ends.
        is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
        return tensor.detach().clone() if is_distributed else tensor.detach()

    def of_head(head: Head, logit_scale: float, softcap: float | None, vocab_size: int | None) -> Teacher:
        return Teacher(map_tensors(kept, head), None, logits.shape[-1], logit_scale, softcap)

    return Teacher(None, logits, logits.shape[-1]) if isinstance(logits, Tensor) else logits.score(of_head)


def shared_classes(student: int, teacher: int) -> int:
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
    **inputs: Any,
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
        taught = of_logits(teacher, labels, inputs, teacher_of)
    arguments = {
        "mask": target != -100,
        "target": target if target_weight else None,
        "beta": beta,
        "temperature": temperature,
        "target_weight": target_weight,
        "normalizer": num_items_in_batch.reshape(()) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch,
        "teacher_logit_scale": taught.logit_scale,
        "teacher_softcap": taught.softcap,
    }

    def score(logits: DeferredLogits | Tensor) -> Tensor:
        classes = shared_classes(logits.shape[-1], taught.classes)

        def of_heads(head: Head, **epilogue: Any) -> Tensor:
            device = head.hidden.device
            other = map_tensors(lambda each: each.to(device), taught.head)
            epilogue.update(vocab_size=classes, max_workspace_bytes=options_of(inner).max_workspace_bytes)
            return score_head(head, teacher=other, **moved(arguments, device), **epilogue).loss

        if isinstance(logits, DeferredLogits) and taught.head is not None:
            return logits.score(of_heads)
        own = tensors(logits, "a teacher that is not fused")
        other = taught.raw_logits().to(own.device)
        return on_logits.divergence(own[..., :classes], other[..., :classes], **moved(arguments, own.device))

    return of_logits(student, labels, inputs, score).to(labels.device)
