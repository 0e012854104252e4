"""Each private call of PyTorch still does what `core/torch_internals.py` relies on."""

import re
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from crossent_triton.core import torch_internals as internals

pytestmark = pytest.mark.host


def test_no_other_file_uses_a_private_name_of_torch():
    own = Path(internals.__file__)
    files = [*own.parents[1].rglob("*.py"), *(own.parents[1] / "kernels").resolve().rglob("*.py")]
    private = re.compile(r"\b(torch|dist|forward_ad)(\.\w+)*\._[a-zA-Z]|\._version\b|from torch[\w.]*\._")
    assert len(files) > 40 and [each.name for each in files if each != own and private.search(each.read_text())] == []


def test_is_transformed():
    seen = []
    torch.vmap(lambda x: seen.append(internals.is_transformed()) or x)(torch.ones(1))
    with forward_ad.dual_level():
        seen.append(internals.is_transformed())
    assert seen == [True, True] and not internals.is_transformed()


def test_is_plain_eager():
    plain = torch.ones(2)
    assert internals.is_plain_eager((plain, None, torch.nn.Parameter(plain)))
    unusual = [
        torch._neg_view(plain),
        torch._efficientzerotensor(2),
        plain.to("meta"),
        FakeTensorMode().from_tensor(plain),
    ]
    assert not any(internals.are_plain((each,)) for each in unusual)
    with FlopCounterMode(display=False):
        assert internals.are_plain((plain,)) and not internals.is_plain_eager((plain,))


def test_saved_tensor_hooks_and_versions():
    with torch.autograd.graph.save_on_cpu():
        assert internals.has_saved_tensor_hooks()
    assert not internals.has_saved_tensor_hooks()
    assert internals.version_of(torch.ones(1).add_(1)) == 1


def test_constant_when_compiling():
    @internals.constant_when_compiling
    def untraceable():
        return len(Path(__file__).read_bytes()[:3])

    assert torch.compile(lambda x: x * untraceable(), backend="eager", fullgraph=True)(torch.ones(())) == 3


def test_assert_on_device_and_legacy_reduction():
    with pytest.raises(RuntimeError, match="the message"):
        internals.assert_on_device(torch.tensor(False), "the message")
    with pytest.warns(UserWarning, match="size_average"):
        assert internals.legacy_reduction(False, None) == "sum"


def test_group_named():
    with pytest.raises(RuntimeError, match="process group"):
        internals.group_named("no such group")


def test_scaled_matmul():
    a, b = (torch.empty(16, 32, dtype=dtype, device="meta") for dtype in (torch.float8_e5m2, torch.float8_e4m3fn))
    product = internals.scaled_matmul(a, b.t(), torch.float32)
    assert product.shape == (16, 16) and product.dtype == torch.float32


def test_flop_counters():
    with FlopCounterMode(display=False) as counter:
        assert internals.flop_counters() == [counter]
        counter.flop_registry[torch.ops.aten.sin] = lambda *arguments, out_val: 7
        torch.ones(1).sin()
    assert counter.get_total_flops() == 7 and internals.flop_counters() == []


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_hooks_are_found(kind):
    module = torch.nn.Identity()
    getattr(module, f"register_{kind}_hook")(print)
    assert internals.has_forward_hooks(module) == ("forward" in kind) != internals.has_backward_hooks(module)
    assert internals.forward_hooks(module) == [print] * (kind == "forward")


def test_a_call_can_be_replaced_with_its_hooks_and_so_can_a_child():
    parent = torch.nn.Sequential(child := torch.nn.Identity())
    child.register_forward_hook(lambda *arguments: "hooked")
    setattr(child, internals.CALL_WITH_HOOKS, lambda value: "replaced")
    assert parent(1) == "replaced"
    internals.children_of(parent)["0"] = str
    assert parent(1) == "1"


def test_data_parallel_makes_its_replicas_by_that_name():
    assert callable(getattr(torch.nn.Module, internals.MAKE_REPLICA))
    assert internals.MAKE_REPLICA in torch.nn.parallel.replicate.__code__.co_names


def test_is_inside_autograd_function():
    class Asking(torch.autograd.Function):
        @staticmethod
        def forward(ctx, tensor):
            return tensor + internals.is_inside_autograd_function()

    assert Asking.apply(torch.zeros((), requires_grad=True)) == 1
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            assert not internals.is_inside_autograd_function()


def test_current_checkpoint_and_keeps_graph():
    seen, start = [], torch.ones((), requires_grad=True)
    with torch.autograd.graph.save_on_cpu():
        assert internals.current_checkpoint() is None
    result = checkpoint(lambda x: seen.append(internals.current_checkpoint()) or x * 2, start, use_reentrant=False)
    assert seen.pop() is not None
    result.register_hook(lambda gradient: seen.append(internals.keeps_graph()))
    result.backward(retain_graph=True)
    result.backward()
    assert [each for each in seen if isinstance(each, bool)] == [True, False]


def test_zeros_without_memory_become_a_gradient_as_they_are():
    class Placeholder(torch.autograd.Function):
        forward = staticmethod(lambda ctx, weight: weight.sum())
        backward = staticmethod(lambda ctx, gradient: internals.zeros_without_memory(weight))

    weight = torch.ones(1000, requires_grad=True)
    Placeholder.apply(weight).backward()
    assert weight.grad._is_zerotensor()
