"""The ways in which PyTorch may be running us, and one way to define an operator that suits them all."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

# The tensors that an operator returns, with None for those that were not asked for.
Outputs = tuple[Any, ...]
Function = TypeVar("Function", bound=Callable[..., Any])
PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def is_transformed() -> bool:
    """Inside `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_eager(tensor: Tensor, *others: Any) -> bool:
    """Whether nothing is recording the operators that are called, and the tensors among the arguments have memory.

    A wrapper subclass, such as the result of a functional collective, has none of its own.
    """
    if torch.compiler.is_compiling() or tensor.is_meta or torch._C._len_torch_dispatch_stack() or is_transformed():
        return False
    return all(kind in PLAIN_TENSORS or not issubclass(kind, Tensor) for kind in set(map(type, (tensor, *others))))


def constant_when_compiling(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler, which is slow and imports Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_saved_tensor_hooks() -> bool:
    """Checkpointing, for one. Hooks cannot free what is kept on `ctx`, and they switch off version checks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def refuse_second_derivative(name: str) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{name} has no second derivative: do not pass create_graph=True through it")


def save_for_backward(ctx: Any, *tensors: Tensor | None, constant: Outputs) -> None:
    """`constant` are the outputs without a gradient. Gradients that never arrive stay None, and cost nothing."""
    ctx.save_for_backward(*tensors)
    ctx.mark_non_differentiable(*[each for each in constant if each is not None])
    ctx.set_materialize_grads(False)


def operator(
    name: str,
    function: Callable[..., Outputs],
    fake: Callable[..., Outputs],
    outputs: int,
    waits: bool = False,
    **autograd: Any,
) -> Callable[..., Any]:
    """`function` as the custom operator `crossent_triton::name`, with `setup_context` and `backward` if given.

    Plain eager calls go around the dispatcher, which would cost more host time than the launches do. Other
    calls get an empty tensor for each output that is None, which an operator cannot return. `waits` says that it
    reads the device, which keeps it out of the compiler's CUDA graphs.
    """

    def without_none(compute: Callable[..., Outputs]) -> Any:
        return lambda *inputs: tuple(inputs[0].new_empty(0) if each is None else each for each in compute(*inputs))

    implementation = without_none(function)
    implementation.__signature__ = inspect.signature(function).replace(return_annotation=tuple[(Tensor,) * outputs])  # type: ignore[misc]
    tags = [torch.Tag.cudagraph_unsafe] if waits else []
    registered = torch.library.custom_op(f"crossent_triton::{name}", implementation, mutates_args=(), tags=tags)
    registered.register_fake(without_none(fake))
    direct = function
    if autograd:
        registered.register_autograd(autograd["backward"], setup_context=autograd["setup_context"])

        def forward(ctx: Any, *inputs: Any) -> Outputs:
            output = function(*inputs)
            autograd["setup_context"](ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(autograd["backward"])}
        direct = type(name.title().replace("_", ""), (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def call(tensor: Tensor, *rest: Any) -> Any:
        if is_plain_eager(tensor, *rest):
            return direct(tensor, *rest)
        if is_transformed():  # a custom operator would drop forward-mode tangents without a word
            raise NotImplementedError(f"crossent_triton::{name} does not support torch.func or forward-mode AD")
        return registered(tensor, *rest)

    return call


def unwrapped(gradient: Tensor) -> Tensor:
    """An upstream gradient that a kernel can be pointed at, where it came as a wrapper subclass."""
    return gradient if type(gradient) in PLAIN_TENSORS else gradient.clone()
