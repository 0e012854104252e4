"""`lazy_logits`, and `fuse`, which makes a layer return them. `FusedForward` is pickled with the layer."""

import types

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.options import cached_options, check_options
from ..core.torch_internals import MAKE_REPLICA, is_tracing_whole_graph, is_transformed, never_traced
from ..core.watch import report_not_fused
from ..linear.head import STUDENT_NAMES, Head, check_head, matmul_dtype
from ..parallel.head_call import forward_name
from ..parallel.overrides import WeakMethod, make_replica
from .layers import is_tensor_parallel, read_head, why_not_a_head
from .source import HeadKeywords, Source
from .tensor import lazy_output


def why_impossible_here() -> str | None:
    """Why no lazy logits can be made at this place in the program, or None if they can."""
    if torch.compiler.is_compiling():
        return (
            "lazy logits need a graph break, which `fullgraph=True` and export forbid"
            if is_tracing_whole_graph()
            else None
        )
    return "it runs under `torch.func` or forward-mode differentiation" if is_transformed() else None


@never_traced
def lazy_output_of(head: Head, keywords: HeadKeywords, owner: nn.Module | None) -> Tensor:
    check_head(head)
    matmul_dtype(head, STUDENT_NAMES, casts_weight=False)
    return lazy_output(Source(head, keywords, owner))


def lazy_logits(
    input: Tensor,
    linear_weight: Tensor,
    linear_bias: Tensor | None = None,
    *,
    gradient_tolerance: float | None = None,
    max_workspace_bytes: int | None = None,
) -> Tensor:
    """`F.linear(input, linear_weight, linear_bias)`, as a tensor that is computed only if its values are needed.

    `F.cross_entropy`, `log_softmax` and `gather`, `logsumexp`, `argmax` and `mean` of it run on the linear functions,
    with these options. Any other operation builds it, and gives a `NotFusedWarning`.
    """
    keywords: HeadKeywords = {"gradient_tolerance": gradient_tolerance, "max_workspace_bytes": max_workspace_bytes}
    cached_options(dict(keywords))
    if reason := why_impossible_here():
        report_not_fused(None, reason, torch.is_grad_enabled())
        return F.linear(input, linear_weight, linear_bias)
    return lazy_output_of(Head(input, linear_weight, linear_bias), keywords, owner=None)


class FusedForward:
    """The function behind a fused layer's `forward`."""

    __name__ = "forward"

    def __init__(self, keywords: HeadKeywords) -> None:
        self.keywords = keywords

    def __call__(self, layer: nn.Module, input: Tensor, *args: object, **kwargs: object) -> Tensor:
        problem = why_not_a_head(layer)
        if is_tensor_parallel(layer):
            problem = "is split by tensor parallelism, whose hooks need a DTensor"
        elif args or kwargs:
            problem = "is given more than its input"
        if reason := f"it {problem}" if problem else why_impossible_here():
            report_not_fused(layer, reason, torch.is_grad_enabled())
            return type(layer).forward(layer, input, *args, **kwargs)
        return lazy_output_of(read_head(layer, input, stays_gathered=False), self.keywords, layer)


def fuse[Layer: nn.Module](
    linear: Layer, *, gradient_tolerance: float | None = None, max_workspace_bytes: int | None = None
) -> Layer:
    """Make an `nn.Linear`, or one of PEFT's layers around one, return `lazy_logits` with these options. Returns it.

    Raises:
        TypeError: Its weight and bias cannot stand for it, as when it is quantised.
    """
    keywords: HeadKeywords = {"gradient_tolerance": gradient_tolerance, "max_workspace_bytes": max_workspace_bytes}
    check_options(**keywords)
    if problem := why_not_a_head(linear) if isinstance(linear, nn.Module) else f"is a {type(linear).__name__}":
        raise TypeError(f"fuse takes a model's output layer, an nn.Linear, but this one {problem}")
    linear.__dict__[forward_name(linear)] = WeakMethod(FusedForward(keywords), linear)
    linear.__dict__[MAKE_REPLICA] = WeakMethod(make_replica, linear)
    return linear


def unfuse[Layer: nn.Module](linear: Layer) -> Layer:
    """Undo `fuse`. Returns `linear`, which need not have been fused."""
    attributes, name = linear.__dict__, forward_name(linear)
    if isinstance(getattr(attributes.get(name), "__func__", None), FusedForward):
        del attributes[name], attributes[MAKE_REPLICA]
        if name != "forward":  # accelerate's wrapper calls this one
            attributes[name] = types.MethodType(type(linear).forward, linear)
    return linear
