"""Every use of PyTorch's private names, each with its reason. `tests/core/test_torch_internals.py` watches them."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# A tensor with one of these keys is not simply the numbers that its memory holds.
NOT_PLAIN = ("Python", "Negative", "ZeroTensor", "Batched", "FuncTorchBatched", "Functionalize")
plain_key_sets: dict[int, bool] = {}


def is_transformed() -> bool:
    """Inside `torch.func` or forward-mode differentiation. There is no public way to ask."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether nothing records the operators that are called, and a kernel can be pointed at each tensor."""
    return are_plain(tensors) and not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Only the dispatch keys tell of all lazy flags, batching and wrapper subclasses at once."""
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None:
            keys = torch._C._dispatch_keys(tensor)
            if (plain := plain_key_sets.get(keys.raw_repr())) is None:
                unusual = tensor.is_meta or any(keys.has(name) for name in NOT_PLAIN)
                plain = plain_key_sets[keys.raw_repr()] = not unusual
            if not plain:
                return False
    return True


def is_open(number: float) -> bool:
    """Whether the compiler is tracing it as a symbol. Only an experimental module can tell."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not has_static_value(number)


def has_saved_tensor_hooks() -> bool:
    """Checkpointing, for one. Hooks cannot free what is kept on `ctx`, and they switch off version checks."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def version_of(tensor: Tensor) -> int:
    """To make those checks ourselves."""
    return tensor._version


def constant_when_compiling[Function: Callable[..., Any]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler, which is slow and imports Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def assert_on_device(condition: Tensor, message: str) -> None:
    """The only assert for which the host does not wait."""
    torch._assert_async(condition, message)


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """PyTorch's own reading of its deprecated arguments, with its own warning."""
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


def group_named(name: str) -> Any:
    """A custom operator can take a process group only by its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def scaled_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """Of fp8 operands, summed in fp32. The public form of this call is not the same in every supported release."""
    one = a.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(a, b, one, one, out_dtype=dtype, use_fast_accum=False)


def flop_counters() -> list[Any]:
    """The active `FlopCounterMode`s. Registering a formula for all would import Triton, and each has a copy."""
    if torch.compiler.is_compiling() or "torch.utils.flop_counter" not in sys.modules:
        return []
    counters = [
        getattr(mode, "counter", None) for mode in torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    ]
    return [each for each in counters if isinstance(each, torch.utils.flop_counter.FlopCounterMode)]


# What `Module.__call__` goes on to: the one place from which a call can be put off together with its hooks.
CALL_WITH_HOOKS = "_call_impl"
# How DataParallel copies a module. There is no hook for it.
MAKE_REPLICA = "_replicate_for_data_parallel"


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    """Those on its output. PyTorch can register a hook, but not list them."""
    return list(module._forward_hooks.values())


def forward_pre_hooks(module: torch.nn.Module) -> list[Callable[..., Any]]:
    return list(module._forward_pre_hooks.values())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """The module's own dictionary, which unlike `setattr` takes something that is no module."""
    return module._modules


def is_inside_autograd_function() -> bool:
    """Its `forward` runs without gradients, as code under `no_grad` does, but also without forward-mode ones."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
