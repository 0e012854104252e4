"""What TRL does not tell its head about the model: the options of its patch, and what it does to its logits.

TRL calls a model's backbone, and guesses the scale and the cap from a list of names in the configuration.
"""

import contextlib
import math
import sys
import warnings
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..core.torch_internals import CALL_WITH_HOOKS, never_traced
from ..core.watch import LIBRARIES
from ..lazy.source import Source
from ..lazy.tensor import LazyLogits, lazy_output
from ..linear.functional import Head
from ..parallel.overrides import overriding
from .heads import output_layer
from .options import Options, options_of


class Transform(NamedTuple):
    """The keywords of the linear functions that lead from a backbone's output to the logits."""

    logit_scale: float
    softcap: float | None
    vocab_size: int | None


# What was found for each model. None if nothing could be.
TRANSFORMS: weakref.WeakKeyDictionary[nn.Module, Transform | None] = weakref.WeakKeyDictionary()


@never_traced
def calling_object() -> Any:
    """The `self` of the method of TRL that has called us, which passes only tensors: a model, a trainer or None."""
    frame = sys._getframe()
    while (frame := frame.f_back) is not None:  # type: ignore[assignment]
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package == "trl" and "self" in frame.f_locals:
            return frame.f_locals["self"]
        if package not in ("trl", "torch", "crossent_triton"):
            break
    return None


def with_patch(options: Options, model: nn.Module | None) -> Options:
    """The options of `patch_trl`, overridden by any that the model's own patch has for its head."""
    if model is None:
        return options
    chosen = {name: value for name, value in options_of(model).head_keywords.items() if value is not None}
    chosen.pop("logits_dtype", None)  # TRL chooses the precision of its logits
    if chosen.keys() & {"backward_dtype", "gradient_tolerance"}:  # which exclude each other
        options = options._replace(backward_dtype=None, gradient_tolerance=None)
    return options._replace(**chosen)  # type: ignore[arg-type]


class BackboneOutput:
    """Stands for a backbone's output. It has the hidden states, and None for any other field."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: int) -> Tensor | None:
        return self.last_hidden_state if index == 0 else None

    def __getattr__(self, name: str) -> None:
        return None


class ProbeEnded(Exception):
    """The model went on to something that is not a scale or a cap of its logits."""


@torch.no_grad()
def probed_transform(model: PreTrainedModel) -> Transform:
    """Run the model's `forward` on one token, with stand-ins for its backbone and its head. It needs no weights."""
    layer: Any = output_layer(model)
    # Powers of two, which a model may cast to half precision without a change.
    hidden, inputs = 2.0 ** (torch.arange(layer.in_features, device="cpu") % 3).view(1, 1, -1), []
    backbones = {model.base_model, model.get_decoder(), getattr(model, "model", model)} - {model, layer}

    def head(replaced: object, input: Tensor) -> Tensor:
        inputs.append(input)
        return lazy_output(
            ProbeSource(Head(input, input.new_zeros(()).expand(layer.out_features, len(hidden[0, 0]))), {}, None)
        )

    with overriding(layer, CALL_WITH_HOOKS, head), contextlib.ExitStack() as stack:
        for backbone in backbones:
            stack.enter_context(overriding(backbone, CALL_WITH_HOOKS, lambda *args, **kwargs: BackboneOutput(hidden)))
        logits = type(model).forward(model, input_ids=torch.zeros((1, 1), dtype=torch.int64, device="cpu")).logits
    transform = logits.transform if isinstance(logits, LazyLogits) else None
    ratios = inputs[0].double() / hidden  # some models scale the head's input
    if transform is None or transform.bias is not None or not torch.allclose(ratios, ratios.mean(), rtol=1e-5):
        raise ProbeEnded
    classes = None if transform.shape[-1] == layer.out_features else transform.shape[-1]
    return Transform(transform.logit_scale * float(ratios.mean()), transform.softcap, classes)


class ProbeSource(Source):
    def build(self, purpose: str) -> None:
        raise ProbeEnded


@never_traced
def own_transform(model: PreTrainedModel | None, guess: Transform) -> Transform:
    """The model's own. If that cannot be found, or is the same, it is TRL's `guess`."""
    if model is not None and model not in TRANSFORMS:
        TRANSFORMS[model] = None
        try:
            TRANSFORMS[model] = probed_transform(model)
        except Exception as error:  # a model's `forward` may fail in any way on the stand-ins
            warnings.warn(
                f"{type(model).__name__} may do more between its backbone and its logits than TRL's trainers do, who "
                f"only scale and cap its head's output. Compare their loss with the model's own ({error!r})",
                skip_file_prefixes=LIBRARIES,
            )
    own = None if model is None else TRANSFORMS[model]
    if own is None:
        return guess
    is_same_scale = math.isclose(own.logit_scale, guess.logit_scale, rel_tol=1e-5)
    return Transform((guess if is_same_scale else own).logit_scale, own.softcap, own.vocab_size or guess.vocab_size)
