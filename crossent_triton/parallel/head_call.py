"""Computing a loss inside a head's own call, where FSDP, ZeRO-3 or accelerate has fetched its parameters."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from ..core.torch_internals import forward_hooks, has_backward_hooks, has_forward_hooks
from .dtensor import is_dtensor, placements, whole
from .overrides import overriding, own_method

# Not a type parameter: torch 2.11 cannot compile a closure whose annotations refer to one.
Result = TypeVar("Result")
# The hooks of these packages move tensors between ranks, and leave the maths alone.
SHARDING_PACKAGES = ("torch.distributed.", "deepspeed.")


def origin(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def is_accelerates(hook: Any) -> bool:
    return type(hook).__module__ == "accelerate.hooks" and all(map(is_accelerates, getattr(hook, "hooks", ())))


def forward_name(module: nn.Module) -> str:
    """accelerate wraps `forward` to place the weights and the input, and keeps the original under another name."""
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def has_tensor_parallel_forward(module: nn.Module) -> bool:
    """transformers' plans wrap `forward`, to make a DTensor of the input and to gather the output."""
    return origin(own_method(module, "forward")) == "transformers.distributed.tensor_parallel"


def why_output_is_needed(module: nn.Module) -> str | None:
    """What, apart from its class's `forward`, may read or change the module's output."""
    if has_backward_hooks(module):
        return "has backward hooks"
    if not all(origin(hook).startswith(SHARDING_PACKAGES) for hook in forward_hooks(module)):
        return "has a hook on its output"
    if "_hf_hook" in module.__dict__ and not is_accelerates(module._hf_hook):
        return "has a hook on its output"
    own = own_method(module, forward_name(module))
    if own is None or getattr(own, "__func__", None) is type(module).forward or has_tensor_parallel_forward(module):
        return None
    return "has had its `forward` replaced"


def why_not_plain_linear(head: Any) -> str | None:
    if type(head).forward is not nn.Linear.forward:
        return f"is a {type(head).__module__}.{type(head).__name__}, not a Linear"
    weight = head.weight
    # Quantisers swap in tensor subclasses.
    if type(weight).__name__ not in ("Parameter", "Tensor", "DTensor", "FakeTensor") or not weight.is_floating_point():
        return "is quantised"
    if is_dtensor(weight) and any(getattr(each, "dim", None) in (1, -1) for each in weight.placements):
        return "is split along its hidden dimension"
    return why_output_is_needed(head)


def is_plain_linear(head: Any) -> bool:
    """Whether the head's output is `F.linear` of its input, weight and bias, and nothing else depends on it."""
    return why_not_plain_linear(head) is None


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Over a tensor, or over tuples of them."""
    if isinstance(value, tuple):
        fields = [map_tensors(function, each) for each in value]
        return type(value)(*fields) if hasattr(value, "_fields") else tuple(fields)
    return function(value) if isinstance(value, Tensor) else value


def gate_of(result: Any) -> Tensor:
    """Logits of no tokens, which backward has to pass before it reaches whatever computed the result."""
    tensors: list[Tensor] = []
    map_tensors(tensors.append, result)
    # The first alone: a gradient for the entropy, even of zero, would take a slower route.
    return tensors[0].flatten()[:0, None].clone()  # FSDP warns of a view


def in_place_of_forward(module: Any, compute: Callable[..., Result], call: Callable[[], Any]) -> Result:  # noqa: UP047
    """Make `call()`, during which `compute(forward, *arguments)` runs in place of the module's `forward`.

    FSDP and ZeRO-3 gather parameters for backward when the gradient of a module's output arrives. So the module
    returns a gate, and each result is made to depend on what its hooks and wrappers turn that into.
    """
    found: list[Result] = []

    def forward(replaced: Callable[..., Any], *args: Any, **kwargs: Any) -> Tensor:
        found.append(map_tensors(whole, compute(replaced, *args, **kwargs)))
        gate = gate_of(found[0])
        weight = getattr(module, "weight", None) if isinstance(module, nn.Linear) else None
        if weight is None or not is_dtensor(weight) or has_tensor_parallel_forward(module):
            return gate
        mesh = weight.device_mesh
        return torch.distributed.tensor.DTensor.from_local(gate, mesh, placements([1] * mesh.ndim))

    with overriding(module, forward_name(module), forward):
        gate = call()
    zero = (gate.to_local() if is_dtensor(gate) else gate).sum()
    return map_tensors(lambda each: each + zero.to(each.device) if each.requires_grad else each, found.pop())


def inside_call(head: Any, hidden: Tensor, score: Callable[[Tensor], Result]) -> Result:  # noqa: UP047
    """`score(hidden)`, which returns a tensor or tuples of them, run where the head's `forward` would be."""
    is_split = has_tensor_parallel_forward(head)
    if not (is_split or has_forward_hooks(head) or forward_name(head) != "forward"):
        return score(hidden)

    def compute(forward: Callable[..., Any], hidden: Tensor) -> Result:
        if is_split and not is_dtensor(hidden):
            mesh = head.weight.device_mesh
            hidden = torch.distributed.tensor.DTensor.from_local(hidden, mesh, placements([None] * mesh.ndim))
        return score(hidden)

    return in_place_of_forward(head, compute, lambda: head(hidden))
