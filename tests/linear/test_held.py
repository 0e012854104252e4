"""What a head holds from forward until backward, and the half-precision gradient that the library route keeps."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

from crossent_triton import linear_cross_entropy, linear_token_stats

from .. import oracle
from ..oracle import HALVES, labels, leaf, randn, relative_error
from .plans import force
from .test_epilogue import ROUNDING
from .test_linear import operands

pytestmark = pytest.mark.usefixtures("backend")
N, H, V = 70, 16, 1100


def held_by(call, *given):
    """The call's result, and the bytes of the largest tensor that it saves, beside those that it was given."""
    known, sizes = {each.untyped_storage().data_ptr() for each in given}, []

    def note(tensor):
        if tensor.untyped_storage().data_ptr() not in known:
            sizes.append(tensor.untyped_storage().nbytes())
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        return call(), max(sizes)


def matmuls_of_backward(outputs, inputs, tokens, **options):
    with FlopCounterMode(display=False) as counter:
        gradients = torch.autograd.grad(outputs, inputs, **options)
    return gradients, counter.get_total_flops() / (2 * tokens * H * V)


def assert_close(found, expected):
    assert all(relative_error(a, b) < ROUNDING for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize("target", ["labels", "smoothed", "probabilities"])
@pytest.mark.parametrize(
    ("dtype", "reduction"), [(torch.bfloat16, "mean"), (torch.bfloat16, "none"), (torch.float16, "mean")], ids=str
)
def test_a_trained_head_keeps_two_bytes_a_logit_and_repeats_no_matmul(dtype, target, reduction, monkeypatch, request):
    monkeypatch.setenv("CROSSENT_ROUTE", "library")
    force(monkeypatch, "keep", columns=640)
    *tensors, given = operands((N,), H, V, dtype, ignored=0)
    given = randn(N, V).softmax(1) if target == "probabilities" else given
    options = {"reduction": reduction, "label_smoothing": 0.1 * (target == "smoothed"), "z_loss": 0.01, "softcap": 30.0}
    ours, exact = [leaf(each) for each in tensors], [oracle.double(each) for each in tensors]
    loss, held = held_by(lambda: linear_cross_entropy(*ours[:2], given, linear_bias=ours[2], **options), *ours, given)
    expected = oracle.linear_cross_entropy(*exact[:2], given, linear_bias=exact[2], **options)
    upstream = randn(*loss.shape) if loss.dim() else torch.full_like(loss, 30)
    found, matmuls = matmuls_of_backward(loss, ours, N, grad_outputs=upstream)
    assert_close(found, torch.autograd.grad(expected, exact, upstream.double()))
    assert 2 * N * V <= held < 2.2 * N * V and matmuls < 2.1
    assert request.getfixturevalue("backend") == "plain" or "head_kernel" not in request.getfixturevalue("launches")


@pytest.mark.parametrize("dtype", HALVES)
def test_each_backward_from_one_kept_gradient(dtype, monkeypatch):
    """Through the log-sum-exp, the label's entry is edited. With both gradients alike, each row's factor is zero."""
    monkeypatch.setenv("CROSSENT_ROUTE", "library")
    force(monkeypatch, "keep", columns=640)
    hidden, head, _, target = operands((N,), H, V, dtype, ignored=0)
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    options, upstream = {"temperature": randn(N).abs() + 0.5, "softcap": 20.0}, randn(N)
    stats = linear_token_stats(*ours, target, entropy=True, **options)
    expected = oracle.token_stats(F.linear(*exact), target, **options)
    for fields in [(1,), (0,), (0, 1), (2,), (0,)]:
        found, matmuls = matmuls_of_backward(
            sum(stats[i] for i in fields), ours, N, grad_outputs=upstream, retain_graph=True
        )
        wanted = torch.autograd.grad(sum(expected[i] for i in fields), exact, upstream.double(), retain_graph=True)
        assert_close(found, wanted)
        assert matmuls == (3 if 2 in fields or dtype == torch.float16 else 2)


@pytest.mark.parametrize(("dtype", "matmuls"), [(torch.bfloat16, 2), (torch.float16, 3)])
def test_several_targets(dtype, matmuls, monkeypatch):
    monkeypatch.setenv("CROSSENT_ROUTE", "library")
    hidden, head, _, _ = operands((N,), H, V, dtype)
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    target, upstream = labels((N, 3), V), randn(N, 3)
    log_probs, held = held_by(lambda: linear_token_stats(*ours, target).log_probs, *ours)
    found, counted = matmuls_of_backward(log_probs, ours, N, grad_outputs=upstream)
    expected = oracle.picked_log_probs(F.linear(*exact), target)
    assert_close(found, torch.autograd.grad(expected, exact, upstream.double()))
    assert held < 2.2 * N * V and counted == matmuls


def test_fp16_keeps_its_digits_beside_one_huge_upstream_gradient():
    hidden, head, _, target = operands((N,), H, V, torch.float16, ignored=0)
    ours, exact = (leaf(hidden / 100), leaf(head)), (oracle.double(hidden / 100), oracle.double(head))
    weights, upstream = torch.ones_like(target).float(), torch.ones_like(target).float()
    weights[0], upstream[0] = 0, 1e6
    options = {"reduction": "none", "token_weight": weights}
    found = torch.autograd.grad(linear_cross_entropy(*ours, target, **options), ours[1], upstream)
    assert_close(
        found, torch.autograd.grad(oracle.linear_cross_entropy(*exact, target, **options), exact[1], upstream.double())
    )


def test_a_learnt_probability_target_keeps_no_logits():
    hidden, head, _, _ = operands((N,), H, V, torch.bfloat16)
    given = leaf(hidden), leaf(head), leaf(randn(N, V).softmax(1))
    assert held_by(lambda: linear_cross_entropy(*given), *given)[1] < N * V / 2


@pytest.mark.parametrize("route", ["auto", "library"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("budget", [None, 2**30])
def test_a_frozen_head_holds_only_a_gradient_for_each_token(route, dtype, budget, monkeypatch):
    monkeypatch.setenv("CROSSENT_ROUTE", route)
    hidden, head, _, target = operands((N,), H, V, dtype, ignored=0)
    ours, exact, options = leaf(hidden), oracle.double(hidden), {"max_workspace_bytes": budget}
    assert held_by(lambda: linear_cross_entropy(ours, head, target, **options), ours, head)[1] == 4 * N * H
    stats, held = held_by(lambda: linear_token_stats(ours, head, target, entropy=True, **options), ours, head)
    log_probs, _, entropy, _ = oracle.token_stats(F.linear(exact, head.double()), target)
    assert held == 4 * N * H
    oracle.assert_value(stats.entropy, entropy)
    for found, expected, matmuls in ((stats.log_probs, log_probs, 0), (stats.entropy, entropy, 2)):
        gradients, counted = matmuls_of_backward(found.sum(), ours, N, retain_graph=True)
        assert_close(gradients, torch.autograd.grad(expected.sum(), exact, retain_graph=True))
        assert counted == matmuls


@pytest.mark.host
def test_a_compiled_graph_serves_whichever_route_is_set_when_it_runs(monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, backend="aot_eager")
    hidden, head, _, target = operands((N,), H, V, torch.bfloat16, ignored=0)
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    expected = torch.autograd.grad(oracle.linear_cross_entropy(*exact, target), exact)
    for route in ("library", "epilogue"):
        monkeypatch.setenv("CROSSENT_ROUTE", route)
        assert_close(torch.autograd.grad(compiled(*ours, target), ours), expected)
