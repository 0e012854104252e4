"""Finding the transformers model inside any wrappers, and its output layer."""

from torch import nn
from transformers import PreTrainedModel

from ..core.torch_internals import children_of, forward_hooks, is_fsdp_managed
from ..parallel.head_call import origin


class UnsupportedModelError(ValueError):
    """The model cannot do what was asked of it."""


def transformers_model(model: nn.Module | None) -> PreTrainedModel | None:
    """The transformers model itself, inside any PEFT, DDP, DeepSpeed or `torch.compile` wrapper. None if absent."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), None)


def outermost_models(model: nn.Module) -> list[PreTrainedModel]:
    """The transformers models in a module that are not part of another, such as a teacher and a student."""
    if isinstance(model, PreTrainedModel):
        return [model]
    children = model.children() if isinstance(model, nn.Module) else ()
    return list(dict.fromkeys([each for child in children for each in outermost_models(child)]))


def language_models(model: nn.Module) -> list[PreTrainedModel]:
    """Those of `outermost_models` that have an output layer, with an error if there is none."""
    found = outermost_models(model)
    if not found:
        raise UnsupportedModelError(f"{type(model).__name__} is not a transformers model, and contains none")
    with_heads = [each for each in found if each.get_output_embeddings() is not None]
    if not with_heads:
        raise UnsupportedModelError(f"{type(found[0]).__name__} has no output layer: `get_output_embeddings()` is None")
    return with_heads


def language_model(model: nn.Module) -> PreTrainedModel:
    return language_models(model)[0]


def is_fsdp1_unit(module: nn.Module) -> bool:
    return origin(type(module).forward).startswith("torch.distributed.fsdp")


def output_layer(model: PreTrainedModel) -> nn.Module:
    """The module that makes the model's logits.

    Some models name a small network as their output embeddings. Then it is the last Linear in that network.
    """
    layer = model.get_output_embeddings()
    while is_fsdp1_unit(layer) or not (
        isinstance(layer, nn.Linear) or origin(type(layer).forward).startswith(("peft.", "torch."))
    ):
        linears = [child for child in layer.children() if hasattr(child, "out_features")]
        if not linears:
            break
        layer = linears[-1]
    return layer


def ancestors(model: nn.Module, layer: nn.Module) -> list[nn.Module]:
    """The modules from `model` down to the layer's parent, or none if the layer is not in the model."""
    # An output layer lies near the top and is made last, so this looks at all children first, from the last one back.
    children = [child for child in children_of(model).values() if child is not None][::-1]
    for child in children:
        if child is layer:
            return [model]
    for child in children:
        if path := ancestors(child, layer):
            return [model, *path]
    return []


def is_freed_early(model: nn.Module, layer: nn.Module) -> bool:
    """Whether FSDP may free a parameter of the output layer before the model's `forward` has returned."""
    if not is_fsdp_managed(layer):
        return False
    modules = [*ancestors(model, layer)[1:], *layer.modules()]
    return any(is_fsdp1_unit(each) or forward_hooks(each) for each in modules)
