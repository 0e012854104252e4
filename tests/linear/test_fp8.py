"""The fp8 backward. Without such a GPU its rounding is simulated, so the accuracy is the same."""

import importlib
import os

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import linear_cross_entropy, linear_token_stats
from crossent_triton.linear.backward.fp8 import has_fp8

from .. import oracle
from ..oracle import DEVICE, labels, leaf, randn, relative_error
from .plans import STRATEGY_NAMES, force
from .test_linear import N, V, gradients, operands

pytestmark = pytest.mark.skipif(not has_fp8(torch.device(DEVICE)), reason="this GPU has no fp8")
FP8 = {"backward_dtype": torch.float8_e4m3fn}


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_loss_keeps_its_bits_and_an_offset_costs_nothing(backend, strategy, dtype, monkeypatch):
    """Without centring, the offsets would swamp e4m3."""
    force(monkeypatch, strategy)
    hidden, head, bias, target = operands(dtype=dtype)
    hidden[:, :2], head[:, 0], head[:, 1] = hidden[:, :2] / 8 + 5, head[:, 0] / 8 + 4, head[:, 1] / 8
    tensors, options = (hidden, head, bias), {"token_weight": randn(N), "softcap": 100.0}
    ours, plain_bf16 = (gradients(linear_cross_entropy, tensors, target, **options, **more) for more in (FP8, {}))
    exact = gradients(oracle.linear_cross_entropy, [each.double() for each in tensors], target, **options)
    assert torch.equal(ours[0], plain_bf16[0]) and not torch.equal(ours[2], plain_bf16[2])
    assert all(relative_error(a, b) < 0.02 for a, b in zip(ours[1:], exact[1:], strict=True))


@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize(("lead", "upstream"), [(20, 65536.0), (75, 65536.0), (75, 1e30), (20, 1e-18)])
def test_only_confident_tokens_under_a_loss_scale(backend, strategy, lead, upstream, monkeypatch):
    force(monkeypatch, strategy)
    hidden, head, bias, _ = operands(tokens=(40,), dtype=torch.bfloat16)
    bias[7] += lead
    bias[9] += 6  # a rival, with about half of what is left
    tensors, target = (hidden, head, bias), torch.full((40,), 7, device=DEVICE)
    ours = gradients(linear_cross_entropy, tensors, target, upstream=upstream, reduction="sum", **FP8)
    # Even float64 loses such a loss beside 1, so the label's class is kept out of the sum.
    exact = [oracle.double(each) for each in tensors]
    logits = F.linear(*exact)
    odds = (logits - logits[:, 7:8]).exp().index_fill(1, target[:1], 0).sum(1)
    wanted = torch.autograd.grad(odds.log1p().sum() * upstream, exact)
    assert all(relative_error(a, b) < 0.01 for a, b in zip(ours[1:], wanted, strict=True))


def test_several_targets_stay_exact_and_backward_repeats(backend):
    hidden, head, _, _ = operands(dtype=torch.bfloat16)
    target, upstream = labels((N, 8), V, 0.1), randn(N, 8)
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    log_probs = linear_token_stats(*ours, target, **FP8).log_probs
    first = torch.autograd.grad(log_probs, ours, upstream, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(log_probs, ours, upstream)))
    wanted = torch.autograd.grad(oracle.picked_log_probs(F.linear(*exact), target), exact, upstream.double())
    assert all(relative_error(a, b) < 0.02 for a, b in zip(first, wanted, strict=True))


@pytest.fixture
def accuracy(monkeypatch):
    pytest.importorskip("transformers")
    if DEVICE == "cpu":
        monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    return importlib.import_module("bench.accuracy")


def downloaded(function, *arguments, **options):
    try:
        return function(*arguments, **options)
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("the model cannot be downloaded")


@pytest.mark.host
@pytest.mark.parametrize("model", range(2))
def test_accuracy_on_real_models(model, accuracy):
    tensors = downloaded(accuracy.head_inputs, accuracy.MODELS[model], 256)
    for way, tolerance in (("The default", 0.004), ("fp8 backward", 0.02)):
        log_probs, *gradients = accuracy.errors(accuracy.WAYS[way], *tensors)
        assert log_probs < 1e-3 and max(gradients) < tolerance


@pytest.mark.host
def test_a_fine_tune_follows_the_bf16_curve(accuracy):
    bf16, fp8 = (downloaded(accuracy.fine_tune, 3, **options) for options in ({}, FP8))
    assert bf16[0] == fp8[0] and bf16 != fp8 and fp8 == pytest.approx(bf16, rel=5e-3)


def test_a_card_without_fp8_says_so(monkeypatch):
    monkeypatch.setattr("crossent_triton.linear.backward.fp8.has_fp8", lambda device: False)
    hidden, head, _, target = operands()
    with pytest.raises(ValueError, match=r"backward_dtype.*8\.9"):
        linear_cross_entropy(hidden, head, target, **FP8)
