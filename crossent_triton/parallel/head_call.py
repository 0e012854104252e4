"""Computing a loss inside the call of a head (an output layer), without running the head's `forward`.

FSDP, ZeRO-3 and accelerate fetch a module's parameters only for the duration of its call. So the head is called as
usual, with all its hooks, and our loss runs in place of its `forward`. The checks here say when that is safe: nothing
may depend on the head's real output, which never exists.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar, cast

import torch
from torch import Tensor, nn

from ..core.torch_internals import forward_hooks, has_backward_hooks, has_forward_hooks
from ..core.tree import map_leaves
from .dtensor import is_dtensor, placements, whole
from .overrides import overriding, own_method

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

# Not a type parameter: torch 2.11 cannot compile a closure whose annotations refer to one.
Result = TypeVar("Result")
# The hooks of these packages move tensors between ranks, and leave the maths alone.
SHARDING_PACKAGES = ("torch.distributed.", "deepspeed.")


def origin(function: object) -> str:
    """The name of the Python module that defines a function, looking through a `functools.partial`, or ""."""
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def is_accelerate_hook(hook: object) -> bool:
    """Whether the hook, and each one that it chains, is accelerate's own. Those only move tensors between devices."""
    return type(hook).__module__ == "accelerate.hooks" and all(map(is_accelerate_hook, getattr(hook, "hooks", ())))


def forward_name(module: nn.Module) -> str:
    """The attribute that holds the module's real `forward`.

    accelerate wraps `forward` to place the weights and the input, and keeps the original under another name.
    """
    return "_old_forward" if "_hf_hook" in module.__dict__ else "forward"


def has_tensor_parallel_forward(module: nn.Module) -> bool:
    """Whether transformers' tensor parallelism wraps `forward`, to make the input a DTensor and gather the output."""
    return origin(own_method(module, "forward")) == "transformers.distributed.tensor_parallel"


def why_output_is_needed(module: nn.Module) -> str | None:
    """What may read or change the module's output, apart from its class's `forward`. None if nothing does.

    The answer continues a sentence about the module, such as "its output layer ...".
    """
    if has_backward_hooks(module):
        return "has backward hooks"
    if not all(origin(hook).startswith(SHARDING_PACKAGES) for hook in forward_hooks(module)):
        return "has a hook on its output"
    if "_hf_hook" in module.__dict__ and not is_accelerate_hook(module._hf_hook):
        return "has a hook on its output"
    return why_forward_is_replaced(module)


def why_forward_is_replaced(module: nn.Module) -> str | None:
    """Worded as above. None if the module's `forward` still computes what its class's does."""
    own = own_method(module, forward_name(module))
    if own is None or getattr(own, "__func__", None) is type(module).forward or has_tensor_parallel_forward(module):
        return None
    if origin(getattr(own, "__func__", None)) == "crossent_triton.lazy.fusing":
        return None
    return "has had its `forward` replaced"


def why_not_linear(head: nn.Module) -> str | None:
    """Why the head's weight and bias cannot stand for its `forward`, or None if they can. Worded as above."""
    if type(head).forward is not nn.Linear.forward:
        return f"is a {type(head).__module__}.{type(head).__name__}, not a Linear"
    weight = cast(Tensor, head.weight)
    # Quantisers swap in tensor subclasses.
    if type(weight).__name__ not in ("Parameter", "Tensor", "DTensor", "FakeTensor") or not weight.is_floating_point():
        return "is quantised"
    if is_dtensor(weight) and any(getattr(each, "dim", None) in (1, -1) for each in weight.placements):
        return "is split along its hidden dimension"
    return why_forward_is_replaced(head)


def why_not_plain_linear(head: nn.Module) -> str | None:
    """The same for a whole call of it, with its hooks."""
    return why_not_linear(head) or why_output_is_needed(head)


def is_plain_linear(head: nn.Module) -> bool:
    """Whether the head's output is `F.linear` of its input, weight and bias, and nothing else depends on it."""
    return why_not_plain_linear(head) is None


def empty_output_from(result: object) -> Tensor:
    """A `[0, 1]` tensor, like the logits of no tokens, that autograd sees as computed from `result`."""
    tensors: list[Tensor] = []
    map_leaves(Tensor, tensors.append, result)
    # Only the first is used: a gradient for the entropy, even of zero, would make backward slower.
    return tensors[0].flatten()[:0, None].clone()  # cloned, because FSDP warns of an output that is a view


def is_wrapped(head: nn.Module) -> bool:
    """Whether a call of the head does more than run its `forward`."""
    return has_forward_hooks(head) or forward_name(head) != "forward" or has_tensor_parallel_forward(head)


def placed_input(head: nn.Module, hidden: Tensor) -> Tensor:
    """The head's input as a DTensor, if a wrapper of the `forward` that we replace would have made it one."""
    if is_dtensor(hidden) or not has_tensor_parallel_forward(head):
        return hidden
    mesh = cast("DTensor", head.weight).device_mesh
    return torch.distributed.tensor.DTensor.from_local(hidden, mesh, placements([None] * mesh.ndim))


def call_for_empty_output(module: nn.Module, forward: Callable[..., Tensor], call: Callable[[], Tensor]) -> Tensor:
    """Run `call()`, which calls `module`, with `forward(replaced, *arguments)` in place of the module's own.

    FSDP and ZeRO-3 gather parameters for backward when the gradient of a module's output arrives. So `forward` still
    returns an output, an empty one. This returns what the hooks make of it, for backward to pass through.
    """

    def as_hooks_expect(*args: object, **kwargs: object) -> Tensor:
        output = forward(*args, **kwargs)
        weight = getattr(module, "weight", None) if isinstance(module, nn.Linear) else None
        if weight is None or not is_dtensor(weight) or has_tensor_parallel_forward(module):
            return output
        # The hooks of PyTorch's tensor parallelism expect a DTensor that is split by class.
        mesh = weight.device_mesh
        return torch.distributed.tensor.DTensor.from_local(output, mesh, placements([1] * mesh.ndim))

    with overriding(module, forward_name(module), as_hooks_expect):
        output = call()
    return output.to_local() if is_dtensor(output) else output


def in_place_of_forward(module: nn.Module, compute: Callable[..., Result], call: Callable[[], Tensor]) -> Result:  # noqa: UP047
    """Run `call()`, which calls `module`, with `compute(forward, *arguments)` in place of the module's `forward`.

    Returns the result of `compute`, with any DTensors in it gathered. The sum of the module's empty output (zero) is
    added to each differentiable tensor in it, so that backward passes the hooks before it needs the parameters.
    """
    results: list[Result] = []

    def forward(*args: object, **kwargs: object) -> Tensor:
        results.append(map_leaves(Tensor, whole, compute(*args, **kwargs)))
        return empty_output_from(results[0])

    zero = call_for_empty_output(module, forward, call).sum()
    return map_leaves(Tensor, lambda each: each + zero.to(each.device) if each.requires_grad else each, results.pop())


def inside_call(head: nn.Module, hidden: Tensor, score: Callable[[Tensor], Result]) -> Result:  # noqa: UP047
    """Run `score(hidden)` where the head's `forward` would run: with its parameters fetched and its input placed.

    `score` returns a tensor or tuples of them. A head without hooks or wrappers does not have to be called.
    """
    if not is_wrapped(head):
        return score(hidden)
    return in_place_of_forward(head, lambda forward, hidden: score(placed_input(head, hidden)), lambda: head(hidden))
