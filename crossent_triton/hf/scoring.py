"""`token_stats`, and what it shares with `divergence`: computing a function of a model's logits inside its call."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

import crossent_triton as on_logits

from .. import TokenStats
from ..core.options import check_options
from ..core.targets import Given, shifted
from ..core.tree import map_leaves
from ..lazy.recipe import Recipe
from ..lazy.source import HeadKeywords
from ..parallel.head_call import Result, in_place_of_forward
from .heads import UnsupportedModelError, language_model
from .interception import Interception
from .lazy_head import as_tensor, recipe_of
from .options import Options, options_of, standing_aside

LINEAR_FUNCTIONS = (on_logits.linear_cross_entropy, on_logits.linear_token_stats, on_logits.linear_divergence)
LINEAR_KEYWORDS = frozenset(name for each in LINEAR_FUNCTIONS for name in inspect.signature(each).parameters)


class Labels(NamedTuple):
    """The labels as given, and by how many positions they are ahead of the logits that predict them."""

    values: Tensor
    shift: int
    ignore_index: int = -100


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


def labels_of(model: PreTrainedModel, labels: object, shift_labels: object, ignore_index: int = -100) -> Labels:
    """As in transformers' own loss, `shift_labels` are shifted already, and win over `labels`."""
    given = labels if shift_labels is None else shift_labels
    if not isinstance(given, Tensor) or given.is_floating_point():
        raise TypeError(f"labels must be a tensor of class indices, got {getattr(given, 'dtype', type(given))}")
    return Labels(given.long(), int(shift_labels is None and is_causal(model)), ignore_index)


def head_keywords_among(inputs: dict[str, Any], model: PreTrainedModel, function: str) -> HeadKeywords:
    """Take the options for the head out of `inputs`. Those of the model's patch are the defaults.

    Any other keyword of the linear functions is refused, since the model's `**kwargs` would swallow it.
    """
    keywords: Any = dict(options_of(model).head_keywords)
    if inputs.keys() & {"backward_dtype", "gradient_tolerance"}:  # which exclude each other
        keywords.update(backward_dtype=None, gradient_tolerance=None)
    keywords.update({name: inputs.pop(name) for name in list(keywords) if name in inputs})
    check_options(**keywords)
    if unknown := [name for name in inputs.keys() & LINEAR_KEYWORDS if name not in parameters_of(type(model))]:
        raise TypeError(f"hf.{function} does not take {', '.join(sorted(unknown))}, and neither does the model")
    return keywords


def parameters_of(kind: Any) -> frozenset[str]:
    return frozenset(inspect.signature(kind.forward).parameters)


def without_virtual_tokens(model: nn.Module, inner: PreTrainedModel, inputs: dict[str, object]) -> dict[str, object]:
    """The inputs, with a `logits_to_keep` that drops the positions which PEFT's prompt learning puts before them.

    Those positions have no labels. The inputs of any other model are returned as they are.
    """
    wrappers = itertools.takewhile(lambda each: each is not inner, model.modules())
    if not any(getattr(getattr(each, "active_peft_config", None), "is_prompt_learning", False) for each in wrappers):
        return inputs
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    can_drop = "logits_to_keep" in parameters_of(type(inner))
    return {"logits_to_keep": tokens.shape[1], **inputs} if isinstance(tokens, Tensor) and can_drop else inputs


def for_decoder(labels: Labels) -> Tensor:
    """The labels from which an encoder-decoder model makes its decoder's input. Of several for a token, the first."""
    values = labels.values[..., 0] if labels.values.dim() > 2 else labels.values
    return values.masked_fill(values == labels.ignore_index, -100)


def score_model(
    model: nn.Module,
    labels: Labels,
    inputs: dict[str, object],
    score: Callable[[Recipe | Tensor], Result],
    keeps_head: bool = False,
) -> Result:
    """Call `model(**inputs)` and return `score` of its logits: of their recipe, unless they have to be built.

    `score` runs inside the call of every wrapper around the model, so that DDP and FSDP see its gradient. If its result
    holds the head's tensors, it `keeps_head`.
    """
    inner = language_model(model)
    if isinstance(model, nn.DataParallel):
        raise UnsupportedModelError("DataParallel runs copies of the model: pass its `module`, or use DDP")
    if inner.can_generate():
        inputs = {"use_cache": False, **inputs}
    if is_encoder_decoder(inner):
        inputs = {**inputs, "labels": for_decoder(labels)}
    else:
        inputs = without_virtual_tokens(model, inner, inputs)

    def compute(forward: Callable[..., object], *args: object, **kwargs: object) -> Result:
        interception = Interception(inner, Options(), defers=True, wants_loss=False, outlives_call=keeps_head)
        with standing_aside(inner):
            logits = interception.run(forward, args, {**kwargs, "return_dict": True})["logits"]
        if logits.shape[:-1] not in (labels.values.shape, labels.values.shape[:-1]):
            raise ValueError(f"labels of shape {list(labels.values.shape)} do not fit logits of {list(logits.shape)}")
        recipe = recipe_of(logits)
        if recipe is not None and recipe.is_laid_out_as_head():
            return score(recipe)
        return score(as_tensor(logits, "an output that is laid out unlike its head's"))

    return in_place_of_forward(inner, compute, lambda: model(**inputs))


def moved(arguments: Mapping[str, object], device: torch.device) -> dict[str, Any]:
    """The keywords, with their tensors on `device`."""
    return {name: value.to(device) if isinstance(value, Tensor) else value for name, value in arguments.items()}


def token_stats(
    model: nn.Module,
    *,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    temperature: float | Tensor = 1.0,
    entropy: bool = False,
    argmax: bool = False,
    support: Tensor | None = None,
    ignore_index: int = -100,
    **inputs: object,
) -> TokenStats:
    """The `token_stats` of `model(**inputs).logits`, with the model's own scale, cap and bias. Differentiable.

    The model need not be patched. In a causal model, position i scores `labels[:, i + 1]` and the last is ignored.
    `support` and a tensor `temperature` describe the labels, and move with them.

    Args:
        labels: Class indices, `[batch, positions]`, or with a last dimension of several for each token.
        shift_labels: In place of `labels`, if they are shifted already.
        inputs: The model's. `max_workspace_bytes` and the other options of `patch` for the head may be among them.
    """
    inner = language_model(model)
    check_options(
        ignore_index=ignore_index, **({} if isinstance(temperature, Tensor) else {"temperature": temperature})
    )
    given, keywords = (
        labels_of(inner, labels, shift_labels, ignore_index),
        head_keywords_among(inputs, inner, "token_stats"),
    )
    tensors = {"target": given.values, "temperature": temperature, "support": support}
    options: dict[str, Any] = {"entropy": entropy, "argmax": argmax, "ignore_index": ignore_index}

    def score(logits: Recipe | Tensor) -> TokenStats:
        if isinstance(logits, Recipe):
            arguments = moved(tensors, logits.source.device)
            return logits.score(reduction=None, shift=given.shift, **arguments, **options, **keywords).stats
        arguments = moved(tensors, logits.device)
        if given.shift:
            by_token = Given(**{name: each for name, each in arguments.items() if isinstance(each, Tensor)})
            by_token = shifted(by_token, logits.shape[:-1], given.shift, ignore_index)
            arguments |= {name: each for name, each in by_token._asdict().items() if each is not None}
        return on_logits.token_stats(logits, **arguments, **options)

    return map_leaves(Tensor, lambda each: each.to(given.values.device), score_model(model, given, inputs, score))
