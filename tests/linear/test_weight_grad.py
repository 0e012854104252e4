"""`weight_grad`: backward adds the head's gradient into the caller's buffer, and makes no other."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import crossent_triton as ct
from bench.inputs import like_a_language_model
from bench.measure import peak_bytes

from .. import oracle
from ..oracle import DEVICE, labels, leaf, randn, relative_error
from .plans import STRATEGY_NAMES, always_sample, force
from .test_work_and_memory import without_the_interpreters_garbage  # noqa: F401

N, H, V = 100, 32, 303


def operands(dtype=torch.bfloat16):
    return randn(N, H, scale=1, dtype=dtype), randn(V, H, scale=0.3, dtype=dtype), randn(V, dtype=dtype)


def check(loss, hidden, head, bias, tolerance=6e-3):
    """`loss` takes the three operands, and keywords. Two micro-batches are under way at once."""
    exact = [oracle.double(each) for each in (hidden, head, bias)]
    (loss(*exact).sum() * 3).backward()
    ours, before = [leaf(hidden), leaf(head), leaf(bias)], randn(*head.shape, scale=0.01)
    buffer = before.clone()
    first, second = (loss(*ours, weight_grad=buffer.view_as(buffer)).sum() for _ in range(2))
    assert torch.equal(buffer, before)
    first.backward()
    (second * 2).backward()
    assert ours[1].grad is None
    found = ours[0].grad, buffer - before, ours[2].grad
    assert all(relative_error(a, b.grad) < tolerance for a, b in zip(found, exact, strict=True))


def cross_entropy(target, **options):
    return lambda hidden, head, bias, **more: ct.linear_cross_entropy(
        hidden, head, target, linear_bias=bias, **options, **more
    )


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_each_strategy_in_several_tiles(strategy, dtype, backend, monkeypatch):
    force(monkeypatch, strategy)
    check(cross_entropy(labels(N, V - 9, 0.2), vocab_size=V - 9), *operands(dtype))


@pytest.mark.parametrize("kind", ["options", "statistics", "divergence", "checkpointed", "autocast"])
def test_each_kind_of_call(kind, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    target, teacher = labels(N, V, 0.2), operands()

    def statistics(hidden, head, bias, **more):
        stats = ct.linear_token_stats(
            hidden, head, torch.stack([target, target.roll(1)], 1), linear_bias=bias, entropy=True, **more
        )
        return stats.log_probs.sum(1) + stats.entropy

    def divergence(hidden, head, bias, **more):
        return ct.linear_divergence(
            hidden, head, *(each.to(head.dtype) for each in teacher[:2]), linear_bias=bias, beta=0.5, **more
        )

    loss = {
        "options": cross_entropy(target, label_smoothing=0.1, softcap=5.0, z_loss=0.01, reduction="none"),
        "statistics": statistics,
        "divergence": divergence,
        "checkpointed": lambda *given, **more: checkpoint(cross_entropy(target), *given, use_reentrant=False, **more),
        "autocast": torch.autocast(DEVICE, torch.bfloat16)(cross_entropy(target)),
    }[kind]
    check(loss, *(each.float() if kind == "autocast" else each for each in operands()))


def test_sampled(backend, monkeypatch):
    draws = always_sample(monkeypatch)
    hidden, head, target = (each.detach() for each in like_a_language_model(200, H, 1003, 1.6))

    def loss(hidden, head, bias, **more):
        return cross_entropy(target, gradient_tolerance=0.03 if more else None)(hidden, head, bias, **more)

    check(loss, hidden, head, head.new_zeros(1003), tolerance=0.038)
    assert draws.count("over_some_tokens") >= 2


def test_no_token_counts_or_there_is_no_gradient(backend):
    (hidden, head, _), buffer = operands(), torch.ones(V, H, device=DEVICE)
    ct.linear_cross_entropy(leaf(hidden), leaf(head), labels(N, V, 0).fill_(-100), weight_grad=buffer).backward()
    with torch.no_grad():
        assert not ct.linear_cross_entropy(hidden, head, labels(N, V, 0), weight_grad=buffer).requires_grad
    assert buffer.eq(1).all()


def test_three_matmuls_and_nothing_as_large_as_the_head(monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    hidden, head = (
        leaf(randn(64, 1024, dtype=torch.bfloat16)),
        leaf(randn(16384, 1024, scale=0.05, dtype=torch.bfloat16)),
    )
    target, buffer = labels(64, 16384, 0), torch.zeros(head.shape, device=DEVICE)

    def step():
        ct.linear_cross_entropy(hidden, head, target, weight_grad=buffer).backward()

    with FlopCounterMode(display=False) as counter:
        step()
    once = buffer.clone()
    assert counter.get_total_flops() == 3 * 2 * 64 * head.numel()
    assert peak_bytes(step) < head.nbytes * 0.75 and once.any()
    torch.testing.assert_close(buffer, 2 * once)


@pytest.mark.host
def test_torch_compile_breaks_the_graph_or_refuses(monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    loss = cross_entropy(labels(N, V, 0.2))
    torch.compiler.reset()
    compiled = torch.compile(loss, backend="aot_eager")
    check(lambda *given, **more: (compiled if more else loss)(*given, **more), *operands())
    torch.compiler.reset()
    with pytest.raises(Exception, match="weight_grad needs a graph break"):
        torch.compile(loss, backend="eager", fullgraph=True)(*operands(), weight_grad=torch.zeros(V, H, device=DEVICE))


@pytest.mark.parametrize(
    "trouble", ["shape", "dtype", "strides", "requires_grad", "float16", "backward_dtype", "the weight", "no tensor"]
)
def test_what_does_not_fit_is_refused_by_name(trouble):
    hidden, head, _ = operands({"float16": torch.float16, "the weight": torch.float32}.get(trouble, torch.bfloat16))
    buffer = torch.zeros(V, H, device=DEVICE)
    wrong = {"shape": buffer[1:], "dtype": buffer.bfloat16(), "strides": buffer.t().contiguous().t(), "no tensor": 1}
    buffer = (wrong | {"requires_grad": leaf(buffer), "the weight": head}).get(trouble, buffer)
    backward_dtype = torch.float8_e4m3fn if trouble == "backward_dtype" else None
    with pytest.raises((TypeError, ValueError), match="weight_grad"):
        ct.linear_cross_entropy(hidden, head, labels(N, V, 0), weight_grad=buffer, backward_dtype=backward_dtype)


def test_only_a_backward_that_is_for_the_weight_adds(backend):
    hidden, head, _ = map(leaf, operands())
    target, buffer = labels(N, V, 0), torch.zeros(V, H, device=DEVICE)
    ct.linear_cross_entropy(hidden, head.detach(), target, weight_grad=buffer).backward()
    loss = ct.linear_cross_entropy(hidden, head, target, weight_grad=buffer)
    torch.autograd.grad(loss, hidden, retain_graph=True)
    assert not buffer.any()
    loss.backward(inputs=[head])
    assert relative_error(buffer, torch.autograd.grad(ct.linear_cross_entropy(hidden, head, target), head)[0]) < 6e-3
    with pytest.raises(ValueError, match="weight_grad needs a linear_weight that is a leaf"):
        ct.linear_cross_entropy(hidden, head * 2, target, weight_grad=buffer)
