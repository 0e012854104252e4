"""Being a good citizen of PyTorch: compilation, transforms, autocast, meta tensors, streams and graphs."""

import re
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils._python_dispatch import TorchDispatchMode

import crossent_triton as ct

from .. import oracle
from ..oracle import DEVICE, labels, leaf, randn, tensor

V, H = 1101, 16


def near(target):
    return torch.arange(3, device=target.device)


# Each takes hidden states, a head and labels.
LOSSES = {
    "cross_entropy": lambda h, w, t: ct.cross_entropy(h @ w.t(), t, softcap=30.0, label_smoothing=0.1),
    "narrow": lambda h, w, t: ct.cross_entropy(h @ w[:9].t(), t.clamp(max=8), reduction="none").sum(),
    "inplace": lambda h, w, t: ct.cross_entropy(h @ w.t(), t, inplace=True, normalizer=5),
    "return_stats": lambda h, w, t: (
        (out := ct.cross_entropy(h @ w.t(), t, return_stats=True))[0] * out[1].entropy.sum()
    ),
    "probabilities": lambda h, w, t: ct.cross_entropy(h @ w.t(), (h.flip(0) @ w.t()).softmax(1)),
    "token_stats": lambda h, w, t: sum(ct.token_stats(h @ w.t(), t, entropy=True)[:3]).sum(),
    "binary": lambda h, w, t: ct.binary_cross_entropy_with_logits(h @ w.t(), (h.detach() @ w.detach().t()).cos().abs()),
    "linear": lambda h, w, t: ct.linear_cross_entropy(h, w, t, linear_bias=w[:, 0], shift=True),
    "linear_none": lambda h, w, t: ct.linear_cross_entropy(h, w, t, reduction="none").square().sum(),
    "linear_frozen": lambda h, w, t: ct.linear_token_stats(h, w.detach(), t).log_probs.square().sum() + w.sum(),
    "support": lambda h, w, t: ct.token_stats(
        h @ w.t(), t, support=t[:, None].clamp(min=0) % 9 + near(t)
    ).log_probs.sum(),
    "divergence": lambda h, w, t: ct.divergence(h @ w.t(), h.flip(0) @ w.t(), beta=0.5, target=t, target_weight=0.5),
    "linear_divergence": lambda h, w, t: ct.linear_divergence(h, w, h.flip(0), w, mask=t >= 0, temperature=2.0),
    "linear_stored": lambda h, w, t: ct.linear_divergence(h, w, h.flip(0) @ w.t(), mask=t >= 0, beta=1.0),
    "linear_topk": lambda h, w, t: ct.linear_topk(h, w, 3, mask=t >= 0).log_probs.exp().sum(),
    "linear_budget": lambda h, w, t: ct.linear_cross_entropy(h, w, t, max_workspace_bytes=150_000),
}
each_loss = pytest.mark.parametrize("loss_of", LOSSES.values(), ids=LOSSES)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def inputs(tokens=8):
    return randn(tokens, H, scale=0.5), randn(V, H, scale=0.5), labels(tokens, V, 0.25)


def step(loss_of, hidden, head, *rest, upstream=1.0):
    hidden, head = leaf(hidden), leaf(head)
    loss = loss_of(hidden, head, *rest)
    (loss * upstream).backward()
    return loss.detach(), hidden.grad, head.grad


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-5)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "crossent_triton":
            self.ours.append((function, arguments))
        return function(*arguments, **(options or {}))


@pytest.mark.host
@each_loss
def test_opcheck(loss_of, launches):
    with Calls() as calls:
        step(loss_of, *inputs(4))
    assert len(calls.ours) == 2
    for (function, arguments), forward in zip(calls.ours, (True, False), strict=True):
        fresh = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x, forward=forward: x.detach().requires_grad_(forward and x.requires_grad), arguments
        )
        torch.library.opcheck(function, fresh)


@pytest.mark.host
@each_loss
def test_compiled_equals_eager_and_does_not_recompile(loss_of, launches):
    compiled = torch.compile(loss_of, fullgraph=True, dynamic=True)
    for tokens, upstream in ((8, 1.0), (13, 0.25), (20, 3.0)):
        arguments = inputs(tokens)
        expected = step(loss_of, *arguments, upstream=upstream)
        launches.clear()
        with torch.compiler.set_stance("default" if tokens == 8 else "fail_on_recompile"):
            assert_same(step(compiled, *arguments, upstream=upstream), expected)


@pytest.mark.host
@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("shift", [2, 1, 3, 7, 50_000_000]),
        ("vocab_size", [200, 128, V]),
        ("ignore_index", [-100, 0, 1, 2**40]),
        ("max_workspace_bytes", [300_000, 2**20, 2**23]),
    ],
)
def test_an_integer_option_changes_without_recompiling(name, values, launches):
    def loss_of(hidden, head, target, value):
        return ct.linear_cross_entropy(hidden, head, target, reduction="sum", **{name: value})

    arguments, compiled = (*inputs()[:2], labels(8, 3)), torch.compile(loss_of, fullgraph=True, dynamic=True)
    for value in values:
        with torch.compiler.set_stance("default" if value == values[0] else "fail_on_recompile"):
            assert_same(step(compiled, *arguments, value), step(loss_of, *arguments, value))


@pytest.mark.host
def test_a_schedule_of_smoothing_compiles_once_on_the_plain_path(monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    compiled = torch.compile(ct.cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    logits, target, weight = oracle.randn(6, 37), labels(6, 37, ignored=0.3), oracle.randn(37).abs()
    for index, smoothing in enumerate((0.1, 0.2, 0.3, 0.4)):
        with torch.compiler.set_stance("default" if index == 0 else "fail_on_recompile"):
            loss = compiled(logits, target, weight, label_smoothing=smoothing)
        oracle.assert_value(loss, oracle.cross_entropy(logits.double(), target, weight, label_smoothing=smoothing))


@pytest.mark.host
def test_a_compiled_head_with_an_ample_budget_does_no_spare_matmul(launches):
    def loss_of(hidden, head, target, budget):
        return ct.linear_cross_entropy(hidden, head, target, max_workspace_bytes=budget)

    compiled, matmuls = torch.compile(loss_of, backend="aot_eager", fullgraph=True, dynamic=True), []
    for budget in (2**22, 2**33):
        step(compiled, *inputs(), budget)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], with_flops=True) as profile:
            step(compiled, *inputs(), budget)
        flops = sum(event.flops for event in profile.events() if event.name in ("aten::mm", "aten::addmm"))
        matmuls.append(flops / (2 * 6 * H * V))
    assert matmuls == [4, 3]


@pytest.mark.host
def test_a_compiled_bf16_head_whose_width_is_not_aligned(launches):
    arguments = randn(8, 12, dtype=torch.bfloat16), randn(V, 12, dtype=torch.bfloat16), labels(8, V, 0.25)
    compiled = torch.compile(ct.linear_cross_entropy, backend="aot_eager", fullgraph=True, dynamic=True)
    exact = step(oracle.linear_cross_entropy, arguments[0].double(), arguments[1].double(), arguments[2])
    assert all(oracle.relative_error(*pair) < 5e-3 for pair in zip(step(compiled, *arguments), exact, strict=True))


@pytest.mark.host
@pytest.mark.parametrize("name", ["divergence", "linear_divergence"])
def test_a_teacher_from_inference_mode_under_checkpointing_and_dispatch_modes(name, launches):
    def loss_of(hidden, head, teacher):
        if name == "divergence":
            return ct.divergence(hidden @ head.t(), teacher)
        return ct.linear_divergence(hidden, head, teacher[:, :H], teacher.t()[:, :1].expand(V, H))

    hidden, head, teacher = *inputs()[:2], randn(8, V)
    expected = step(loss_of, hidden, head, teacher)
    with torch.inference_mode():
        teacher = teacher.clone()
    with Calls():
        assert_same(step(loss_of, hidden, head, teacher), expected)

    def checkpointed(hidden, head):
        return torch.utils.checkpoint.checkpoint(lambda h, w: loss_of(h, w, teacher), hidden, head, use_reentrant=False)

    assert_same(step(checkpointed, hidden, head), expected)


@pytest.mark.host
@pytest.mark.parametrize("name", ["cross_entropy", "token_stats", "binary", "linear"])
def test_compiled_plain_path(name, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    arguments, compiled = inputs(), torch.compile(LOSSES[name], backend="aot_eager", fullgraph=True)
    assert_same(step(compiled, *arguments), step(LOSSES[name], *arguments))


@pytest.mark.host
def test_compiled_code_has_no_copy_and_takes_any_normalizer(launches):
    def loss_of(logits, target, count):
        return ct.cross_entropy(logits.transpose(1, 2), target, normalizer=count)

    compiled = torch.compile(loss_of, fullgraph=True, dynamic=True)

    def run(positions, count):
        logits, target = leaf(randn(2, positions + 1, V)[:, :-1]), labels((2, positions), V)
        (gradient,) = torch.autograd.grad(compiled(logits, target, tensor(count)), logits)
        oracle.assert_gradient(gradient, (logits.double().softmax(2) - F.one_hot(target, V)) / count)

    _, sources = run_and_get_code(run, 3, 5)
    assert len(sources) == 2 and not any(re.search(r"empty_strided_\w+\(\([^)]", source) for source in sources)
    with torch.compiler.set_stance("fail_on_recompile"):
        run(4, 9)


@each_loss
def test_results_do_not_depend_on_what_memory_held(loss_of, launches):
    arguments = inputs()
    expected = step(loss_of, *arguments)
    torch.use_deterministic_algorithms(True, warn_only=True)  # fills every new tensor with NaN
    try:
        assert_same(step(loss_of, *arguments), expected)
        assert_same(step(torch.compile(loss_of, backend="aot_eager", fullgraph=True), *arguments), expected)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.host
@each_loss
def test_inference_mode_checkpointing_meta_and_fake_tensors(loss_of, launches):
    arguments = inputs(4)
    expected = step(loss_of, *arguments)
    with torch.inference_mode():
        assert_same(loss_of(*(each.clone() for each in arguments)), expected[0])
    for reentrant in (False, True):

        def checkpointed(*tensors, reentrant=reentrant):
            return torch.utils.checkpoint.checkpoint(loss_of, *tensors, use_reentrant=reentrant)

        assert_same(step(checkpointed, *arguments), expected)
    shapes = [each.shape for each in expected]
    assert [each.shape for each in step(loss_of, *(each.to("meta") for each in arguments))] == shapes
    with FakeTensorMode() as mode:
        assert [each.shape for each in step(loss_of, *map(mode.from_tensor, arguments))] == shapes


@pytest.mark.parametrize("name", ["cross_entropy", "linear"])
def test_autocast_and_grad_scaler(name, backend):
    hidden, head, target = inputs()
    _, _, expected = step(LOSSES[name], hidden.double(), head.double(), target)
    head, scaler = leaf(head), torch.amp.GradScaler(DEVICE, init_scale=2.0**24, backoff_factor=2.0**-10)
    optimizer = torch.optim.SGD([head], lr=0.0)
    for overflows in (True, False):
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.float16):
            loss = LOSSES[name](leaf(hidden).half(), head, target)
        scaler.scale(loss * (1e38 if overflows else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
    assert loss.dtype == head.grad.dtype == torch.float32 and scaler.get_scale() == 2.0**14
    assert oracle.relative_error(head.grad, expected) < 2e-3


@pytest.mark.parametrize(
    "function", [lambda h, w, t, **o: ct.cross_entropy(h @ w.t(), t, **o), ct.linear_cross_entropy]
)
def test_results_of_functional_collectives_as_arguments(function, launches):
    """Such wrappers have no memory of their own for a kernel to read."""
    hidden, head, target = inputs()
    expected = step(lambda *tensors: function(*tensors, normalizer=3), hidden, head, target, upstream=0.5)
    for labels_given, count in (
        (AsyncCollectiveTensor(target), 3),
        (target, AsyncCollectiveTensor(tensor(3))),
        (target, 3),
    ):
        h, w = leaf(hidden), leaf(head)
        loss = function(h, w, labels_given, normalizer=count)
        assert_same((loss, *torch.autograd.grad(loss, (h, w), AsyncCollectiveTensor(tensor(0.5)))), expected)


@pytest.mark.host
def test_import_is_light():
    script = "import sys, crossent_triton; assert not {'triton', 'torch._dynamo', 'transformers'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.host
def test_float64_passes_gradcheck():
    logits, target = leaf(randn(3, 5, dtype=torch.float64)), tensor([1, -100, 4])
    soft, weight = leaf(logits.softmax(1)), leaf(logits[0].abs())
    options = {"softcap": 3.0, "z_loss": 0.1, "label_smoothing": 0.1}
    for function, arguments in [
        (lambda x: ct.cross_entropy(x, target, **options), (logits,)),
        (lambda x, q: ct.cross_entropy(x, q, **options), (logits, soft)),
        (lambda x, q, w: ct.cross_entropy(x, q, w, **options), (logits, soft, weight)),
        (ct.binary_cross_entropy_with_logits, (logits, soft)),
    ]:
        assert torch.autograd.gradcheck(function, arguments) and torch.autograd.gradgradcheck(function, arguments)
    assert torch.autograd.gradcheck(lambda x: ct.token_stats(x, target, entropy=True, softcap=3.0)[:3], (logits,))
    head = leaf(randn(6, 5, dtype=torch.float64))
    assert torch.autograd.gradcheck(lambda h, w: ct.linear_cross_entropy(h, w, target, **options), (logits, head))
    assert torch.autograd.gradcheck(lambda h, w: ct.linear_token_stats(h, w, target, entropy=True)[:3], (logits, head))


@pytest.mark.host
def test_transforms_are_right_or_raise():
    logits, target, tangent = randn(4, V), labels(4, V), randn(4, V)
    per_sample = [torch.func.vmap(torch.func.grad(f))(logits, target) for f in (ct.cross_entropy, F.cross_entropy)]
    torch.testing.assert_close(*per_sample)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(logits, tangent)
        torch.testing.assert_close(
            *(forward_ad.unpack_dual(f(dual, target)) for f in (ct.cross_entropy, F.cross_entropy))
        )
        tangents = [forward_ad.unpack_dual(f(dual, target)[1]).tangent for f in (ct.token_stats, oracle.token_stats)]
        torch.testing.assert_close(*tangents)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            ct.divergence(dual, tangent)
        with pytest.raises(NotImplementedError, match="forward-mode"):
            ct.linear_cross_entropy(dual, randn(V, V), target)


@pytest.mark.gpu
@pytest.mark.headline
@each_loss
def test_cuda_graph_capture(loss_of, launches):
    static, stream = inputs(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(loss_of, *static[:2], static[2].clamp(min=0))
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step(loss_of, *static)
    for _ in range(2):
        fresh = inputs()
        for buffer, values in zip(static, fresh, strict=True):
            buffer.copy_(values)
        graph.replay()
        assert_same(results, step(loss_of, *fresh))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cross_entropy", "linear", "linear_none"])
def test_compiled_with_cuda_graphs(name, launches):
    compiled = torch.compile(LOSSES[name], mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        arguments = inputs()
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(step(compiled, *arguments), step(LOSSES[name], *arguments))


@pytest.mark.gpu
@each_loss
def test_side_stream(loss_of, launches):
    arguments, stream = inputs(), torch.cuda.Stream()
    expected = step(loss_of, *arguments)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)  # work sent to the wrong stream would run ahead of these copies
        results = step(loss_of, *(each.clone() for each in arguments))
    stream.synchronize()
    assert_same(results, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@each_loss
def test_a_gpu_that_is_not_the_current_one(loss_of, launches):
    arguments = inputs()
    results = step(loss_of, *(each.to("cuda:1") for each in arguments))
    assert_same([each.to("cuda:0") for each in results], step(loss_of, *arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in LOSSES if not name.startswith("linear")])
def test_host_never_waits(name, launches):
    arguments = inputs()
    step(LOSSES[name], *arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(LOSSES[name], *arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
