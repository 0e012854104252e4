"""Finding a model's output layer, and reading it, with any PEFT adapters on it, as a `Head`.

PEFT is never imported, so its layers are recognised by their modules' names, and have no types here.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..core.torch_internals import children_of, constant_when_compiling, forward_hooks, forward_pre_hooks
from ..linear.functional import Head
from ..parallel.dtensor import is_dtensor
from ..parallel.head_call import Result, inside_call, origin, why_not_plain_linear, why_output_is_needed
from .refusals import UnsupportedModelError

# The layers that PEFT puts around a head: LoRA, trainable tokens, and the wrapper of a module that is trained whole.
PeftKind = Literal["lora", "tokens", "wrapper"]


def transformers_model(model: nn.Module | None) -> PreTrainedModel | None:
    """The transformers model itself, inside any PEFT, DDP, DeepSpeed or `torch.compile` wrapper. None if absent."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    return next((module for module in modules if isinstance(module, PreTrainedModel)), None)


def language_model(model: nn.Module) -> PreTrainedModel:
    """`transformers_model`, with an error unless there is one and it has an output layer."""
    found = transformers_model(model)
    if found is None:
        raise UnsupportedModelError(f"{type(model).__name__} is not a transformers model, and contains none")
    if found.get_output_embeddings() is None:
        raise UnsupportedModelError(f"{type(found).__name__} has no output layer: `get_output_embeddings()` is None")
    return found


def output_layer(model: PreTrainedModel) -> nn.Module:
    """The module that makes the model's logits.

    Some models name a small network as their output embeddings. Then it is the last Linear in that network.
    """
    layer = model.get_output_embeddings()
    while not (isinstance(layer, nn.Linear) or origin(type(layer).forward).startswith(("peft.", "torch."))):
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


def peft_kind(layer: nn.Module) -> PeftKind | None:
    """Which of PEFT's layers this is, or None for any other module."""
    return peft_kind_of_class(type(layer))


@constant_when_compiling
def peft_kind_of_class(kind: type[nn.Module]) -> PeftKind | None:
    """Judged by where its `forward` is defined, because a subclass with a `forward` of its own may compute anything."""
    forward = kind.forward
    if forward.__module__ == "peft.tuners.lora.layer" and forward.__qualname__ == "Linear.forward":
        return "lora"
    if forward.__module__ == "peft.tuners.trainable_tokens.layer":
        return "tokens"
    if forward.__module__ == "peft.utils.other":
        return "wrapper"
    return None


def wrapped_layer(layer: Any) -> nn.Module:
    """The layer to which one of PEFT's layers passes its input. For a wrapper, that depends on the active adapter."""
    if peft_kind(layer) != "wrapper":
        return layer.base_layer
    if hasattr(layer, "token_adapter"):
        return layer.token_adapter
    names = layer.active_adapters
    is_active = names and not layer.disable_adapters and all(name in layer.modules_to_save for name in names)
    return layer.modules_to_save[names[0]] if is_active else layer.original_module


def active_adapters(layer: Any) -> list[str]:
    """The names of the adapters that one of PEFT's layers adds to its output. Merged and disabled ones add nothing."""
    kind = peft_kind(layer)
    if kind == "wrapper" or layer.disable_adapters or layer.merged:
        return []
    adapters_here = layer.lora_A if kind == "lora" else layer.trainable_tokens_delta
    return [name for name in layer.active_adapters if name in adapters_here]


def base_linear(layer: Any) -> nn.Linear:
    """The Linear inside all of PEFT's layers, for a layer that `why_not_a_head` accepts."""
    return layer if peft_kind(layer) is None else base_linear(wrapped_layer(layer))


def why_not_a_head(layer: Any) -> str | None:
    """Why `with_head` cannot read the layer as a `Head`, or None if it can. It continues "its output layer ..."."""
    kind = peft_kind(layer)
    if kind is None:
        return why_not_plain_linear(layer)
    if any(origin(hook).startswith("peft.") for hook in forward_pre_hooks(layer)):
        return "has adapters that are chosen for each sample or token, as by `adapter_names`"
    if kind != "wrapper" and layer.disable_adapters and layer.merged:
        return "has adapters that are both merged and disabled"
    names = active_adapters(layer)
    if names and is_dtensor(layer.get_base_layer().weight) and not is_fully_sharded(layer):
        return "has an adapter and is split by tensor parallelism"
    for name in names if kind == "lora" else ():
        if name in layer.lora_variant:
            return f"has a variant of LoRA on it, {type(layer.lora_variant[name]).__name__}"
        if reason := why_not_plain_linear(layer.lora_B[name]):
            return f"has an adapter that {reason}"
    return why_output_is_needed(layer) or why_not_a_head(wrapped_layer(layer))


def is_fully_sharded(layer: Any) -> bool:
    """Whether FSDP manages one of PEFT's layers. Its weight is then a DTensor only until its own call gathers it."""
    hooks = forward_hooks(layer) + forward_hooks(layer.get_base_layer())
    return any(origin(hook).startswith("torch.distributed.fsdp") for hook in hooks)


def why_not_fusable(model: nn.Module, layer: nn.Module) -> str | None:
    """Why the call of the model's output layer cannot be deferred, or None if it can."""
    if reason := why_not_a_head(layer):
        return f"its output layer {reason}"
    for module in ancestors(model, layer)[1:]:
        # ZeRO-3 fetches each parameter in its owner's call. FSDP would free the head's when this module returns.
        hooks = [hook for hook in forward_hooks(module) if not origin(hook).startswith("deepspeed.")]
        if hooks or origin(type(module).forward).startswith("torch.distributed."):
            return f"the {type(module).__name__} around its output layer has hooks, or is an FSDP unit"
    return None


def with_adapter(head: Head, hidden: Tensor, weight: Tensor) -> Head:
    """The head with `hidden @ weight.T` added to its logits. Several adapters are joined along their rank."""
    # PEFT keeps adapters in fp32 beside a head in half precision.
    hidden, weight = hidden.to(head.hidden.dtype), weight.to(head.weight.dtype)
    if head.adapter_hidden is not None and head.adapter_weight is not None:
        hidden, weight = torch.cat([head.adapter_hidden, hidden], -1), torch.cat([head.adapter_weight, weight], -1)
    return head._replace(adapter_hidden=hidden, adapter_weight=weight)


def with_bias(head: Head, bias: Tensor) -> Head:
    """The head with `bias` added to any that it has."""
    bias = bias.to(head.weight.device, head.weight.dtype)
    if is_dtensor(head.bias):
        bias = torch.distributed.tensor.DTensor.from_local(bias, head.bias.device_mesh)  # type: ignore[union-attr]
    return head._replace(bias=bias if head.bias is None else head.bias + bias)


def with_token_rows(head: Head, layer: Any, names: list[str]) -> Head:
    """The head with the rows of its weight that PEFT's trainable tokens replace.

    To spare a copy of the weight, the change in those tokens' logits is added as an adapter whose weight is one-hot.
    """
    indices = [row for name in names for row in layer.token_indices[name]]
    rows = torch.tensor(indices, device=head.weight.device)
    values = torch.cat([layer.trainable_tokens_delta[name].to(head.weight) for name in names])
    # Copy the weight instead where the one-hot matrix would be larger than it, or would change a repeated row twice.
    if len(rows) > head.weight.shape[1] or len(set(indices)) < len(indices):
        return head._replace(weight=head.weight.index_copy(0, rows, values))
    one_hot = head.weight.new_zeros(len(head.weight), len(rows)).scatter_(0, rows[None], 1)
    change = head.hidden @ values.T - head.hidden @ head.weight[rows].T
    return with_adapter(head, change, one_hot)


def with_lora(head: Head, layer: Any, names: list[str], hidden: Tensor, score: Callable[[Head], Result]) -> Result:
    """`score` of the head with the LoRA adapters `names` added, one after the other.

    Each adapter's dropout and down-projection run as usual. Its up-projection becomes part of the head, and the rest
    of the work runs inside that module's call, where its weight has been fetched.
    """
    if not names:
        return score(head)
    name, later_names = names[0], names[1:]
    down, up, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]

    def inside_up(low_rank: Tensor) -> Result:
        adapted = with_adapter(head, low_rank * scaling, up.weight)
        adapted = adapted if up.bias is None else with_bias(adapted, up.bias * scaling)
        return with_lora(adapted, layer, later_names, hidden, score)

    dropped = layer.lora_dropout[name](layer._cast_input_dtype(hidden, down.weight.dtype))
    return inside_call(up, down(dropped), inside_up)


def with_head(layer: Any, hidden: Tensor, score: Callable[[Head], Result]) -> Result:
    """Read the layer and its input as a `Head`, and return `score` of that.

    This takes a callback because sharded or offloaded parameters exist only during their module's call. `score` runs
    inside the calls of all the modules whose parameters the head holds.
    """
    kind = peft_kind(layer)

    def inside(hidden: Tensor) -> Result:
        if kind is None:
            return score(Head(hidden, layer.weight, layer.bias))
        names = active_adapters(layer)

        def adapted(head: Head) -> Result:
            if kind == "tokens" and names:
                return score(with_token_rows(head, layer, names))
            return with_lora(head, layer, names, hidden, score)

        return with_head(wrapped_layer(layer), hidden, adapted)

    return inside_call(layer, hidden, inside)
