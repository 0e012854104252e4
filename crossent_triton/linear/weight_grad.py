"""`weight_grad`: the caller's own buffer, into which backward adds the head's gradient.

It does not travel with a call's tensors. Autograd would save it, and then refuse it in backward, since other
micro-batches change it meanwhile. So the request has only a number, by which backward finds it here.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from ..core import checks
from ..core.options import Request
from ..core.torch_internals import are_plain, is_part_of_backward, is_transformed
from ..parallel import dtensor
from .head import Head

NODES: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class IntoBuffer(torch.autograd.Function):
    """Returns the weight, and gives it no gradient. Its node holds the buffer for as long as there is a graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, buffer: Tensor) -> Tensor:
        ctx.buffer = buffer
        ctx.set_materialize_grads(False)
        return weight

    @staticmethod
    def backward(ctx: Any, unused: None) -> tuple[None, None]:
        return None, None


def check_weight_grad(buffer: Tensor, head: Head, request: Request) -> None:
    dtype = torch.float64 if request.dtype == torch.float64 else torch.float32
    checks.check_tensor("weight_grad", buffer, (dtype,), head.hidden.device)
    checks.check_shape("weight_grad", buffer, head.weight.shape, "that of linear_weight")
    if dtensor.any_among(buffer, *head):
        raise ValueError("weight_grad does not work with DTensors: pass local tensors and a process_group")
    if buffer.requires_grad or not buffer.is_contiguous() or (buffer.is_inference() and torch.is_grad_enabled()):
        raise ValueError("weight_grad must be contiguous, need no gradient, and not be made under inference_mode")
    if not head.weight.is_leaf:
        raise ValueError(
            "weight_grad needs a linear_weight that is a leaf: what this was made of would get no gradient"
        )
    if are_plain((buffer, head.weight)) and buffer.numel() and buffer.data_ptr() == head.weight.data_ptr():
        raise ValueError("weight_grad must not be linear_weight itself")
    # These two make the head's gradient apart, and then scale it.
    if request.dtype == torch.float16:
        raise ValueError("weight_grad does not work with float16 operands: take bfloat16, or leave it out")
    if request.backward_dtype is not None:
        raise ValueError("weight_grad does not work with backward_dtype: pass only one")


def with_weight_grad(buffer: Tensor, head: Head, request: Request) -> tuple[Head, Request]:
    """The call as it is if its weight needs no gradient."""
    if not (torch.is_grad_enabled() and head.weight.requires_grad) or is_transformed():
        return head, request
    weight = IntoBuffer.apply(head.weight, buffer)
    NODES[id(weight.grad_fn)] = weight.grad_fn
    return head._replace(weight=weight), request._replace(weight_grad=id(weight.grad_fn))


def weight_grad_of(request: Request) -> Tensor | None:
    """Inside a backward: the buffer, unless there is none or this backward is only for other tensors."""
    node = None if request.weight_grad is None else NODES[request.weight_grad]
    return node.buffer if node is not None and is_part_of_backward(node) else None
