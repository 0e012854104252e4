"""The linear head: values and gradients, under every strategy."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import LinearCrossEntropyLoss, linear_cross_entropy, linear_token_stats
from crossent_triton.linear import planner, tokens
from crossent_triton.linear.functional import Head, score_head

from .. import oracle
from ..oracle import DEVICE, HALVES, labels, leaf, randn, relative_error
from .plans import STRATEGY_NAMES, force

pytestmark = pytest.mark.usefixtures("backend")
N, H, V = 150, 24, 203  # three token chunks and two class chunks, the last of each ragged and odd


@pytest.fixture(params=STRATEGY_NAMES)
def strategy(request, monkeypatch):
    force(monkeypatch, request.param)
    return request.param


def operands(tokens=(N,), hidden=H, classes=V, dtype=torch.float32, ignored=0.2):
    head, bias = randn(classes, hidden, dtype=dtype, scale=0.4), randn(classes, dtype=dtype, scale=1) + 5
    return randn(*tokens, hidden, dtype=dtype, scale=1), head, bias, labels(tokens, classes, ignored)


def gradients(function, tensors, target, needed=(True,) * 3, upstream=0.25, **options):
    hidden, head, bias = (each.detach().requires_grad_(need) for each, need in zip(tensors, needed, strict=True))
    loss = function(hidden, head, target, linear_bias=bias, **options)
    weights = torch.arange(loss.numel(), device=DEVICE).view(loss.shape) % 6 if loss.dim() else 1
    if any(needed):
        (loss * weights * upstream).sum().backward()
    return loss.detach(), hidden.grad, head.grad, bias.grad


def assert_matches(actual, expected):
    oracle.assert_value(actual[0], expected[0])
    for ours, exact in zip(actual[1:], expected[1:], strict=True):
        assert (ours is None) == (exact is None)
        if ours is not None:
            oracle.assert_gradient(ours, exact, floor=1e-5 * exact.abs().max().item())


def check(hidden, head, bias, target, **options):
    ours = gradients(linear_cross_entropy, (hidden, head, bias), target, **options)
    doubles = [each.double() for each in (hidden, head, bias)]
    assert_matches(ours, gradients(oracle.linear_cross_entropy, doubles, target, **options))


@pytest.mark.headline
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("needed", list(itertools.product([True, False], repeat=3)), ids=str)
def test_every_subset_of_trainable_inputs(strategy, needed, reduction):
    check(*operands(), needed=needed, reduction=reduction)


OPTIONS = {"weight": None, "label_smoothing": 0.1, "logit_scale": 0.5, "softcap": 4.0, "z_loss": 0.01, "normalizer": 9}


@pytest.mark.parametrize("pair", list(itertools.combinations(OPTIONS, 2)), ids="+".join)
def test_every_pair_of_options(strategy, pair):
    options = {name: randn(V).abs() if name == "weight" else OPTIONS[name] for name in pair}
    check(*operands(tokens=(90,)), **options)


@pytest.mark.parametrize("ignored", [0.0, 0.3])
def test_wide_rows(strategy, monkeypatch, ignored):
    """The row kernel, with the gradient written over the logits."""
    force(monkeypatch, strategy, columns=20032)
    check(*operands(tokens=(7,), classes=40003, ignored=ignored), reduction="sum")


@pytest.mark.parametrize("ignored", [0.0, 0.3])
def test_sliced_hidden_states_and_shift(strategy, ignored):
    hidden, head, bias, target = operands(tokens=(2, 5), hidden=8, ignored=ignored)
    check(hidden[:, :-1], head, bias, target[:, 1:], reduction="none")
    shifted = gradients(linear_cross_entropy, (hidden, head, bias), target, shift=True, reduction="none")
    moved = F.pad(target[:, 1:], (0, 1), value=-100)
    doubles = [each.double() for each in (hidden, head, bias)]
    assert_matches(shifted, gradients(oracle.linear_cross_entropy, doubles, moved, reduction="none"))


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_ignored_hidden_states(strategy, capturing, reduction, monkeypatch):
    monkeypatch.setattr(tokens, "is_capturing", lambda tensor: capturing)
    hidden, head, bias, target = operands()
    dirty = hidden.masked_fill((target == -100)[:, None], math.nan)
    ours = gradients(linear_cross_entropy, (dirty, head, bias), target, reduction=reduction)
    doubles = [each.double() for each in (hidden, head, bias)]
    assert_matches(ours, gradients(oracle.linear_cross_entropy, doubles, target, reduction=reduction))


@pytest.mark.parametrize("capturing", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(("options", "expected"), [({}, math.nan), ({"reduction": "sum"}, 0), ({"normalizer": 0}, 0)])
def test_no_counted_tokens(strategy, capturing, dtype, options, expected, monkeypatch):
    monkeypatch.setattr(tokens, "is_capturing", lambda tensor: capturing)
    for count in (5, 0):
        *tensors, target = operands(tokens=(count,), dtype=dtype, ignored=1.0)
        loss, *found = gradients(linear_cross_entropy, tensors, target, **options)
        assert loss.item() == pytest.approx(expected, nan_ok=True)
        assert not any(each.any() for each in found)


def test_backward_twice(strategy):
    hidden, head, _, target = operands()
    wanted = leaf(hidden), leaf(head)
    loss = linear_cross_entropy(*wanted, target) * 3
    first = torch.autograd.grad(loss, wanted, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(loss, wanted)))


def test_second_derivative_raises():
    hidden, head, _, target = operands(tokens=(4,))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(linear_cross_entropy(hidden.requires_grad_(), head, target), hidden, create_graph=True)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("fields", [(0,), (0, 1), (0, 1, 2)], ids=str)
def test_token_stats(strategy, frozen, fields):
    hidden, head, bias, target = operands()
    options, results = {"temperature": 0.8, "softcap": 20.0}, []
    upstream = [randn(N) for _ in fields]
    for dtype in (torch.float32, torch.float64):
        h, w, b = leaf(hidden.to(dtype)), *(each.to(dtype).clone().requires_grad_(not frozen) for each in (head, bias))
        if dtype == torch.float32:
            stats = linear_token_stats(h, w, target, linear_bias=b, entropy=2 in fields, argmax=True, **options)
        else:
            stats = oracle.token_stats(F.linear(h, w, b), target, **options)
        torch.autograd.backward([stats[field] for field in fields], [each.to(dtype) for each in upstream])
        results.append((torch.stack([stats[field] for field in (*fields, 3)]), h.grad, w.grad, b.grad))
    assert_matches(*results)


def test_return_stats(strategy):
    hidden, head, _, target = operands(tokens=(3, 50))
    loss, stats = linear_cross_entropy(leaf(hidden), leaf(head), target, return_stats=True)
    *floats, argmax = oracle.token_stats(hidden.double() @ head.double().t(), target)
    oracle.assert_value(torch.stack(stats[:3]), torch.stack(floats))
    assert torch.equal(stats.argmax, argmax) and loss.requires_grad and not stats.entropy.requires_grad


@pytest.mark.headline
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("reduction", "upstream"), [("mean", 1.0), ("mean", 1024.0), ("none", 0.01)])
def test_half_precision_is_as_accurate_as_unfused_pytorch(strategy, dtype, reduction, upstream):
    """With 32 token chunks: an error that grew with their number would show."""
    *tensors, target = operands(tokens=(2048,), hidden=32, classes=512, dtype=dtype, ignored=0.0)
    options = {"reduction": reduction, "upstream": upstream}
    exact = gradients(oracle.linear_cross_entropy, [each.double() for each in tensors], target, **options)
    unfused = gradients(oracle.linear_cross_entropy, tensors, target, **options)
    ours = gradients(linear_cross_entropy, tensors, target, **options)
    for actual, theirs, expected in zip(ours[1:], unfused[1:], exact[1:], strict=True):
        assert actual.dtype == dtype
        assert relative_error(actual, expected) <= 1.5 * relative_error(theirs, expected)


def test_fp16_neither_overflows_nor_underflows(strategy):
    *tensors, target = operands(dtype=torch.float16)
    options = {"weight": randn(V).abs() * 1000, "logit_scale": 4.0, "z_loss": 1.0, "logits_dtype": torch.float32}
    ours = gradients(linear_cross_entropy, tensors, target, **options)
    del options["logits_dtype"]
    exact = gradients(oracle.linear_cross_entropy, [each.double() for each in tensors], target, **options)
    assert all(relative_error(a, b) < 1e-3 for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize("dtype", HALVES)
def test_logits_are_rounded_only_on_request(strategy, dtype):
    hidden, head, bias, target = operands(dtype=dtype)
    logits = F.linear(hidden.double(), head.double(), bias.double())
    for logits_dtype, tolerance in ((None, 1e-5), (torch.float32, 1e-5), (dtype, 1e-3)):
        stats = linear_token_stats(leaf(hidden), head, target, linear_bias=bias, logits_dtype=logits_dtype)
        expected = oracle.token_stats(logits.to(logits_dtype or torch.float64).double(), target)[0]
        assert relative_error(stats.log_probs, expected) < tolerance / 10


def test_a_confident_token_on_the_library_route(strategy):
    hidden, head, bias, _ = operands(tokens=(2,))
    bias[7] = F.linear(hidden, head, bias)[0].logsumexp(0) - hidden[0] @ head[7] + 11.5
    ours = gradients(linear_cross_entropy, (hidden[:1], head, bias), target := oracle.tensor([7]))
    exact = gradients(oracle.linear_cross_entropy, [each.double() for each in (hidden[:1], head, bias)], target)
    assert exact[0] < 2e-5 and all(relative_error(a, b) < 1e-3 for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_vocab_size_never_reads_the_padding(strategy, dtype):
    hidden, head, bias, target = operands(dtype=dtype)
    padded = hidden, F.pad(head, (0, 0, 0, 53), value=math.nan), F.pad(bias, (0, 53), value=math.nan)
    options = {"weight": randn(V).abs()}
    ours, expected = (
        gradients(linear_cross_entropy, padded, target, vocab_size=V, **options),
        gradients(linear_cross_entropy, (hidden, head, bias), target, **options),
    )
    assert all(torch.equal(a[: len(b)] if b.dim() else a, b) for a, b in zip(ours, expected, strict=True))
    assert not ours[2][V:].any() and not ours[3][V:].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_transposed_targets(dtype):
    hidden, head, _, _ = operands(tokens=(9,), dtype=dtype)
    target = labels((3, 9), V).t()
    expected = oracle.picked_log_probs(F.linear(hidden.double(), head.double()), target)
    oracle.assert_value(linear_token_stats(hidden, head, target).log_probs, expected)


@pytest.mark.parametrize("count", [2, 4])
def test_shift_counts_positions_and_moves_what_describes_the_target(count):
    hidden, head, _, target = operands(tokens=(2, 5), ignored=0)
    weights, temperature, support = randn(2, 5), randn(2, 5).abs() + 0.5, torch.stack([target, target * 0], -1)
    logits, padding = F.linear(hidden.double(), head.double())[:, :-count], (0, count)
    loss = linear_cross_entropy(hidden, head, target, shift=count, token_weight=weights, reduction="none")
    expected = -oracle.token_stats(logits, target[:, count:])[0] * weights[:, count:]
    oracle.assert_value(loss, F.pad(expected, padding))
    stats = linear_token_stats(hidden, head, target, shift=count, temperature=temperature, support=support)
    expected = oracle.picked_log_probs(
        logits, target[:, count:, None], support[:, count:], temperature=temperature[:, count:]
    )
    oracle.assert_value(stats.log_probs, F.pad(expected[..., 0], padding))
    assert not linear_cross_entropy(hidden, head, target, shift=count + 5, reduction="none").any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_several_targets_on_the_library_route(strategy, dtype):
    hidden, head, _, _ = operands(dtype=dtype)
    target, temperature, upstream = labels((N, 4), V, 0.4), randn(N).abs() / 4 + 0.2, randn(N, 4)
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    log_probs = linear_token_stats(*ours, target, temperature=temperature).log_probs
    oracle.assert_value(
        log_probs, expected := oracle.picked_log_probs(F.linear(*exact), target, temperature=temperature)
    )
    found = zip(
        torch.autograd.grad(log_probs, ours, upstream),
        torch.autograd.grad(expected, exact, upstream.double()),
        strict=True,
    )
    assert all(relative_error(a, b) < (1e-5 if dtype == torch.float32 else 1e-3) for a, b in found)


def test_an_adapter_on_a_frozen_head_and_trls_statistics(strategy):
    hidden, head, _, target = operands()
    tensors = hidden, randn(N, 4), randn(V, 4, scale=0.3)
    ours, exact = [leaf(each) for each in tensors], [oracle.double(each) for each in tensors]
    scores = score_head(
        Head(ours[0], head, None, *ours[1:]),
        target,
        softcap=9.0,
        return_stats=True,
        mean_logit=True,
        log_sum_sq_probs=True,
    )
    z = oracle.scaled(exact[0] @ head.double().t() + exact[1] @ exact[2].t(), softcap=9.0)
    oracle.assert_value(scores.mean_logit, z.mean(1) * (target >= 0))
    oracle.assert_value(scores.log_sum_sq_probs, z.softmax(1).square().sum(1).log() * (target >= 0))
    found = zip(
        torch.autograd.grad(scores.loss, ours), torch.autograd.grad(F.cross_entropy(z, target), exact), strict=True
    )
    assert all(relative_error(a, b) < 1e-5 for a, b in found)


def test_pytorchs_own_spelling_of_the_defaults():
    hidden, head, _, target = operands()
    options = torch.nn.LinearCrossEntropyOptions() if hasattr(torch.nn, "LinearCrossEntropyOptions") else None
    expected = oracle.linear_cross_entropy(hidden.double(), head.double(), target)
    oracle.assert_value(linear_cross_entropy(hidden, head, target, ignore_index=None, options=options), expected)
    module = LinearCrossEntropyLoss(H, V + 5, ignore_index=None, options=options, vocab_size=V, device=DEVICE)
    module.linear.weight.data[:V] = head
    oracle.assert_value(module(hidden, target, token_weight=torch.full_like(target, 2)), 2 * expected)


def test_more_tiles_than_are_merged_at_once(monkeypatch):
    force(monkeypatch, "recompute", columns=64)
    check(*operands(tokens=(9,), classes=64 * 33 + 1), label_smoothing=0.1)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_head_cast_once(strategy, smoothing, monkeypatch):
    hidden, head, bias, target = operands()
    results, choose = [], planner.choose
    for casts_once in (False, True):
        monkeypatch.setattr(planner, "choose", lambda *given, once=casts_once: choose(*given)._replace(casts_once=once))
        with torch.autocast(DEVICE, torch.bfloat16), torch.profiler.profile(record_shapes=True) as recorded:
            results.append(gradients(linear_cross_entropy, (hidden, head, bias), target, label_smoothing=smoothing))
        cast = [event.input_shapes[0] for event in recorded.events() if event.name == "aten::_to_copy"]
        assert not casts_once or [V, H] in cast
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize("with_bias", [False, True])
def test_autocast_with_fp32_master_weights(strategy, with_bias):
    hidden, head, bias, target = operands()
    results = []
    for function, dtype in (
        (linear_cross_entropy, None),
        (oracle.linear_cross_entropy, None),
        (oracle.linear_cross_entropy, torch.float64),
    ):
        h, w, b = (leaf(each.to(dtype)) for each in (hidden, head, bias))
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = function(h, w, target, linear_bias=b if with_bias else None)
        results.append(torch.autograd.grad(loss, (h, w, b)[: 2 + with_bias]))
    for ours, unfused, exact in zip(*results, strict=True):
        assert ours.dtype == torch.float32
        assert relative_error(ours, exact) <= 1.5 * relative_error(unfused, exact)


def test_module_with_tied_weights_and_hooks():
    embedding = torch.nn.Embedding(V, H, device=DEVICE)
    loss_of = LinearCrossEntropyLoss(H, V, shift=True, label_smoothing=0.1, logit_scale=0.1, device=DEVICE)
    loss_of.linear.weight, ids = embedding.weight, labels((2, 9), V)
    exact = oracle.double(embedding.weight)
    oracle.linear_cross_entropy(exact[ids[:, :-1]], exact, ids[:, 1:], label_smoothing=0.1, logit_scale=0.1).backward()
    calls = []
    for _ in range(2):
        embedding.weight.grad = None
        loss_of(embedding(ids), ids).backward()
        assert relative_error(embedding.weight.grad, exact.grad) < 1e-5
        loss_of.linear.register_forward_pre_hook(lambda *arguments: calls.append(1))
    assert calls == [1] and list(loss_of.state_dict()) == ["linear.weight"]
    loss_of.linear.register_forward_hook(lambda module, inputs, logits: logits * 10)
    with pytest.raises(TypeError, match="plain Linear"):
        loss_of(embedding(ids), ids)
