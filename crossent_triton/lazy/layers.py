"""Reading an output layer, with any PEFT adapters on it, as a `Head` whose tensors outlive the layer's call.

PEFT is never imported, so its layers are recognised by their modules' names, and have no types here.
"""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from ..core.call import required
from ..core.torch_internals import constant_when_compiling, forward_hooks, forward_pre_hooks, is_fsdp_managed
from ..linear.functional import Head
from ..parallel.dtensor import is_dtensor
from ..parallel.head_call import (
    call_for_empty_output,
    has_tensor_parallel_forward,
    is_wrapped,
    origin,
    placed_input,
    why_forward_is_replaced,
    why_not_linear,
    why_not_plain_linear,
    why_output_is_needed,
)
from .graph import EmptyOutput, anchored
from .recipe import with_bias

# The layers that PEFT puts around a head: LoRA, trainable tokens, and the wrapper of a module that is trained whole.
PeftKind = Literal["lora", "tokens", "wrapper"]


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


def why_not_a_head(layer: Any) -> str | None:
    """Why `read_head` cannot read the layer as a `Head`, or None if it can. It continues "its output layer ..."."""
    kind = peft_kind(layer)
    if kind is None:
        return why_not_linear(layer)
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
    inner = wrapped_layer(layer)
    return why_forward_is_replaced(layer) or why_output_is_needed(inner) or why_not_a_head(inner)


def is_fully_sharded(layer: Any) -> bool:
    """Whether FSDP manages one of PEFT's layers. Its weight is then a DTensor only until its own call gathers it."""
    hooks = forward_hooks(layer) + forward_hooks(layer.get_base_layer())
    return any(origin(hook).startswith("torch.distributed.fsdp") for hook in hooks)


def is_tensor_parallel(layer: nn.Module) -> bool:
    """Whether a hook or a wrapper expects the layer's output to be a DTensor, which lazy logits are not."""
    hooks = forward_hooks(layer)
    return has_tensor_parallel_forward(layer) or any(
        origin(each).startswith("torch.distributed.tensor") for each in hooks
    )


def with_adapter(head: Head, hidden: Tensor, weight: Tensor) -> Head:
    """The head with `hidden @ weight.T` added to its logits. Several adapters are joined along their rank."""
    # PEFT keeps adapters in fp32 beside a head in half precision.
    hidden, weight = hidden.to(head.hidden.dtype), weight.to(head.weight.dtype)
    if head.adapter_hidden is not None and head.adapter_weight is not None:
        hidden, weight = torch.cat([head.adapter_hidden, hidden], -1), torch.cat([head.adapter_weight, weight], -1)
    return head._replace(adapter_hidden=hidden, adapter_weight=weight)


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


def held(parameter: Tensor | None, layer: nn.Module, stays_gathered: bool) -> Tensor | None:
    """The layer's parameter, in a form that keeps its values once the layer's call has ended."""
    if parameter is None:
        return None
    if hasattr(parameter, "ds_id"):  # ZeRO-3 gives the parameter an empty tensor, and leaves the old one to its views
        return parameter.view_as(parameter)
    return parameter.clone() if is_fsdp_managed(layer) and not stays_gathered else parameter  # FSDP frees the memory


def read_head(layer: Any, hidden: Tensor, stays_gathered: bool) -> Head:
    """The layer and its input as a `Head`. This has to run inside the layer's call, where its parameters are fetched.

    `stays_gathered` says that the head will be used before FSDP frees any parameter.
    """
    kind = peft_kind(layer)
    if kind is None:
        return Head(
            hidden, required(held(layer.weight, layer, stays_gathered)), held(layer.bias, layer, stays_gathered)
        )
    head, names = fetch_head(wrapped_layer(layer), hidden, stays_gathered), active_adapters(layer)
    if kind == "tokens" and names:
        return with_token_rows(head, layer, names)
    for name in names:  # LoRA's dropout and down-projection run as usual. Its up-projection becomes part of the head
        down, scaling = layer.lora_A[name], layer.scaling[name]
        dropped = layer.lora_dropout[name](layer._cast_input_dtype(hidden, down.weight.dtype))
        up = fetch_head(layer.lora_B[name], down(dropped), stays_gathered)
        head = with_adapter(head, up.hidden * scaling, up.weight)
        head = head if up.bias is None else with_bias(head, up.bias * scaling)
    return head


def fetch_head(layer: nn.Module, hidden: Tensor, stays_gathered: bool) -> Head:
    """`read_head`, from outside the layer. It is called, if it has hooks, and they are given an empty output."""
    if not is_wrapped(layer):
        return read_head(layer, hidden, stays_gathered)
    heads = []

    def forward(replaced: object, hidden: Tensor) -> Tensor:
        heads.append(read_head(layer, placed_input(layer, hidden), stays_gathered))
        return EmptyOutput.apply(*heads[0])

    output = call_for_empty_output(layer, forward, lambda: layer(hidden))
    return Head._make(anchored(heads.pop(), output))
