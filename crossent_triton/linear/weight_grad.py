"""`weight_grad`: the caller's own buffer, into which backward adds the head's gradient.

It does not travel with a call's tensors. Autograd would save it, and then refuse it in backward, since other
micro-batches change it meanwhile. So the request has only a number, by which backward finds it here.
"""

import weakref

import torch
from torch import Tensor

from ..core import checks
from ..core.options import Request
from ..parallel import dtensor
from .head import Head

BUFFERS: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


def check_weight_grad(buffer: Tensor, head: Head, request: Request) -> None:
    dtype = torch.float64 if request.dtype == torch.float64 else torch.float32
    checks.check_tensor("weight_grad", buffer, (dtype,), head.hidden.device)
    checks.check_shape("weight_grad", buffer, head.weight.shape, "that of linear_weight")
    if dtensor.any_among(buffer, *head):
        raise ValueError("weight_grad does not work with DTensors: pass local tensors and a process_group")
    if buffer.requires_grad or not buffer.is_contiguous():
        raise ValueError("weight_grad must be contiguous, and must not require a gradient")
    if not buffer.is_meta and buffer.numel() and buffer.data_ptr() == head.weight.data_ptr():
        raise ValueError("weight_grad must not be linear_weight itself")
    # These two make the head's gradient apart, and then scale it.
    if request.dtype == torch.float16:
        raise ValueError("weight_grad does not work with float16 operands: take bfloat16, or leave it out")
    if request.backward_dtype is not None:
        raise ValueError("weight_grad does not work with backward_dtype: pass only one")


def with_weight_grad(buffer: Tensor, head: Head, request: Request) -> tuple[Head, Request]:
    """The call with a weight that is cut off from the caller's, and asks for a gradient even if that one does not."""
    if not torch.is_grad_enabled():
        return head, request
    weight = head.weight.detach().requires_grad_()
    weight.__dict__["weight_grad"] = buffer  # so that it lives as long as the graph, which holds the weight
    BUFFERS[id(buffer)] = buffer
    return head._replace(weight=weight), request._replace(weight_grad=id(buffer))


def weight_grad_of(request: Request) -> Tensor | None:
    return None if request.weight_grad is None else BUFFERS[request.weight_grad]
