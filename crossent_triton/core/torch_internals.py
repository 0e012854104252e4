"""Every use of PyTorch's private names, each with its reason. `tests/core/test_torch_internals.py` watches them."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup
    from torch.utils.flop_counter import FlopCounterMode

# A tensor with one of these dispatch keys is not simply the numbers that its memory holds.
NOT_PLAIN = ("Python", "Negative", "ZeroTensor", "Batched", "FuncTorchBatched", "Functionalize")
# What `are_plain` has found for each set of keys, by the set's bits.
plain_key_sets: dict[int, bool] = {}


def is_transformed() -> bool:
    """Whether we are inside `torch.func` or forward-mode differentiation. There is no public way to ask."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether nothing records the operators that are called, and a kernel can be pointed at each tensor."""
    return are_plain(tensors) and not (torch._C._len_torch_dispatch_stack() or torch._C._is_tracing())


def are_plain(tensors: Iterable[Tensor | None]) -> bool:
    """Whether each tensor is simply the numbers in its memory, so that a kernel can read them there.

    A lazily negated view, a tensor under `vmap` and a wrapper subclass are not. Only the dispatch keys show them all.
    """
    if torch.compiler.is_compiling():
        return False
    for tensor in tensors:
        if tensor is not None:
            keys = torch._C._dispatch_keys(tensor)
            plain = plain_key_sets.get(keys.raw_repr())
            if plain is None:
                unusual = tensor.is_meta or any(keys.has(name) for name in NOT_PLAIN)
                plain = plain_key_sets[keys.raw_repr()] = not unusual
            if not plain:
                return False
    return True


def is_symbolic(number: float) -> bool:
    """Whether the compiler has left a number symbolic, so that one graph serves every value. No public call says."""
    if not torch.compiler.is_compiling():
        return False
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    return not has_static_value(number)


def has_saved_tensor_hooks() -> bool:
    """Whether hooks handle the tensors that are saved for backward, as under checkpointing or offloading.

    They cannot free what is kept on `ctx`, and they switch off autograd's checks for in-place changes.
    """
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def version_of(tensor: Tensor) -> int:
    """The count of in-place changes to a tensor, for making autograd's check where hooks have switched it off."""
    return tensor._version


def constant_when_compiling[Function: Callable[..., object]](function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler, which is slow and imports Triton."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def assert_on_device(condition: Tensor, message: str) -> None:
    """Assert a one-element `condition`. This is the only assert for which the host does not wait."""
    torch._assert_async(condition, message)


def legacy_reduction(size_average: bool | None, reduce: bool | None) -> str:
    """The `reduction` that PyTorch's two deprecated arguments stand for, with its own warning."""
    return torch.nn._reduction.legacy_get_string(size_average, reduce)


def group_named(name: str) -> "ProcessGroup":
    """The process group of this name. A custom operator can take a group only by its name."""
    return torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def scaled_matmul(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """`a @ b` of fp8 operands, summed in fp32. The public form of this call differs between supported releases."""
    one = a.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(a, b, one, one, out_dtype=dtype, use_fast_accum=False)


def flop_counters() -> "list[FlopCounterMode]":
    """The `FlopCounterMode`s that are active, so that each can be given our operators' formulas.

    Registering a formula globally would import Triton, and miss a counter that has already copied the registry.
    """
    if torch.compiler.is_compiling() or "torch.utils.flop_counter" not in sys.modules:
        return []
    modes = torch.utils._python_dispatch._get_current_dispatch_mode_stack()
    counters = [getattr(mode, "counter", None) for mode in modes]
    return [each for each in counters if isinstance(each, torch.utils.flop_counter.FlopCounterMode)]


# The method to which `Module.__call__` delegates. Replacing it is the only way to defer a call along with its hooks.
CALL_WITH_HOOKS = "_call_impl"
# The method by which DataParallel copies a module. There is no hook for it.
MAKE_REPLICA = "_replicate_for_data_parallel"


def forward_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    """The hooks on a module's output. PyTorch can register a hook, but not list them."""
    return list(module._forward_hooks.values())


def forward_pre_hooks(module: torch.nn.Module) -> list[Callable[..., object]]:
    return list(module._forward_pre_hooks.values())


def has_forward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_pre_hooks or module._forward_hooks)


def has_backward_hooks(module: torch.nn.Module) -> bool:
    return bool(module._backward_hooks or module._backward_pre_hooks)


def children_of(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own dictionary of its children. Unlike `setattr`, it accepts a child that is not a module."""
    return module._modules


def is_inside_autograd_function() -> bool:
    """Whether the caller is inside the `forward` of an `autograd.Function`.

    Gradients are off there, as under `no_grad`. What tells the two apart is that forward-mode gradients are off too.
    """
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def current_checkpoint() -> object | None:
    """Something that identifies the non-reentrant checkpoint which the caller is directly inside, if there is one."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    return hooks[0] if hooks and getattr(hooks[0], "__module__", None) == "torch.utils.checkpoint" else None


def keeps_graph() -> bool:
    """Inside a backward: its `retain_graph`, which a backward within it has to follow."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def never_traced[Function: Callable[..., object]](function: Function) -> Function:
    """`torch.compiler.disable`, but the compiler is imported at the first call, and not with this package."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


@constant_when_compiling
def is_tracing_whole_graph() -> bool:
    """While tracing: whether a graph break would be an error, as under `fullgraph=True`."""
    from torch._dynamo.symbolic_convert import tls

    translator = getattr(tls, "current_tx", None)  # there is none under `torch.export`, which also needs one graph
    return translator is None or translator.one_graph


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Whether FSDP, of either kind, may free the module's gathered parameters. It marks modules so for the compiler."""
    return "_is_fsdp_managed_module" in module.__dict__


# What a subclass of `Tensor` without memory of its own needs. PyTorch documents these, under their private names.
without_subclass_functions = torch._C.DisableTorchFunctionSubclass
without_dispatch_modes = torch.utils._python_dispatch._disable_current_modes
NO_TORCH_FUNCTION = torch._C._disabled_torch_function_impl


def without_memory[Subclass: Tensor](
    kind: type[Subclass], layout: Tensor, dtype: torch.dtype, device: torch.device
) -> Subclass:
    """A tensor with the sizes and strides of `layout`. C++ code that asks for its memory gets an error."""
    tensor = Tensor._make_wrapper_subclass(
        kind, layout.shape, layout.stride(), layout.storage_offset(), dtype=dtype, device=device
    )
    torch._C._set_throw_on_mutable_data_ptr(tensor)
    return tensor  # type: ignore[return-value]


def changes_an_argument(operator: Any) -> bool:
    """Of an ATen operator, as `__torch_dispatch__` is given it."""
    return operator._schema.is_mutable


def copy_layout(tensor: Tensor, of: Tensor) -> None:
    """Give a tensor without memory the sizes and strides that its values now have, as after `squeeze_`."""
    with torch._C._DisableTorchDispatch(), without_subclass_functions(), torch.no_grad():
        included = torch._C._meta_in_tls_dispatch_include()
        torch._C._set_meta_in_tls_dispatch_include(True)  # whose `set_` touches no memory
        try:
            storage = of.untyped_storage()
            torch.ops.aten.set_.source_Storage_storage_offset(
                tensor, storage, of.storage_offset(), of.shape, of.stride()
            )
        finally:
            torch._C._set_meta_in_tls_dispatch_include(included)


def excluded_dispatch_keys() -> object:
    """Those that are switched off now. Inside `__torch_dispatch__`, autograd's are among them."""
    return torch._C._dispatch_tls_local_exclude_set()


def excluding(keys: Any) -> AbstractContextManager[None]:
    """Within the block, only these dispatch keys are switched off."""
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), keys)


def zeros_without_memory(like: Tensor) -> Tensor:
    """Zeros that autograd can make a parameter's `.grad`. It would copy an expanded zero into a whole tensor."""
    return torch._efficientzerotensor(like.shape, dtype=like.dtype, device=like.device)


def is_part_of_backward(node: Any) -> bool:
    """Inside a backward: whether it will reach this node. One that was given `inputs` goes only where those are."""
    return torch._C._will_engine_execute_node(node)
