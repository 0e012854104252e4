"""The ways in which PyTorch may be running us, and one way to define an operator that suits them all."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Inside `torch.func` or forward-mode differentiation."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_eager(tensor: Tensor) -> bool:
    """Whether the tensor has memory, and nothing is recording the operators that are called."""
    return (
        not torch.compiler.is_compiling()
        and type(tensor) in (Tensor, torch.nn.Parameter)
        and not tensor.is_meta
        and torch._C._len_torch_dispatch_stack() == 0
        and not is_transformed()
    )


def is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def has_saved_tensor_hooks() -> bool:
    """Checkpointing, for one. Hooks cannot free what is kept on `ctx`, and they switch off version checks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def refuse_second_derivative(name: str) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{name} has no second derivative: do not pass create_graph=True through it")


def operator(name: str, function: Callable[..., Any], fake: Callable[..., Any], **autograd: Any) -> Callable[..., Any]:
    """`function` as the custom operator `crossent_triton::name`, with `setup_context` and `backward` if given.

    Plain eager calls go around the dispatcher, which would cost more host time than the launches do.
    """
    registered = torch.library.custom_op(f"crossent_triton::{name}", function, mutates_args=())
    registered.register_fake(fake)
    direct = function
    if autograd:
        registered.register_autograd(autograd["backward"], setup_context=autograd["setup_context"])

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = function(*inputs)
            autograd["setup_context"](ctx, inputs, output)
            return output

        methods = {"forward": staticmethod(forward), "backward": staticmethod(autograd["backward"])}
        direct = type(name.title().replace("_", ""), (torch.autograd.Function,), methods).apply  # type: ignore[attr-defined]

    def call(tensor: Tensor, *rest: Any) -> Any:
        if is_transformed():  # a custom operator would drop forward-mode tangents without a word
            raise NotImplementedError(f"crossent_triton::{name} does not support torch.func or forward-mode AD")
        return direct(tensor, *rest) if is_plain_eager(tensor) else registered(tensor, *rest)

    return call
