"""bf16 heads: the matmul's epilogue where there are kernels, and the same answers from the library route elsewhere."""

import math

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import linear_cross_entropy, linear_token_stats
from crossent_triton.kernels import tiling
from crossent_triton.linear import tokens

from .. import oracle
from ..oracle import DEVICE, labels, leaf, randn, relative_error, tensor
from .plans import STRATEGY_NAMES, force, has_epilogue, this_arch
from .test_linear import N, V, gradients, operands

ROUNDING = 5e-3  # of the stored tile, of the scaled hidden states, and of the result


@pytest.fixture(autouse=True)
def takes_the_epilogue(backend, request, monkeypatch):
    monkeypatch.setenv("CROSSENT_ROUTE", "epilogue")  # at every hidden size
    if backend == "kernels" and not has_epilogue():
        request.getfixturevalue("launches").append("none: skipped")
        pytest.skip("this GPU has no epilogue")
    yield
    assert backend == "plain" or "head_kernel" in request.getfixturevalue("launches")


@pytest.fixture(params=STRATEGY_NAMES)
def strategy(request, monkeypatch):
    force(monkeypatch, request.param)


def bf16(**sizes):
    return operands(dtype=torch.bfloat16, **sizes)


def check(hidden, head, bias, target, tolerance=1e-5, **options):
    ours = gradients(linear_cross_entropy, (hidden, head, bias), target, **options)
    exact = gradients(oracle.linear_cross_entropy, [each.double() for each in (hidden, head, bias)], target, **options)
    oracle.assert_value(ours[0], exact[0], tolerance)
    assert all(a is b or relative_error(a, b) < ROUNDING for a, b in zip(ours[1:], exact[1:], strict=True))
    return ours, exact


@pytest.mark.headline
@pytest.mark.parametrize(
    ("count", "hidden", "classes"), [(1, 8, 1), (130, 72, 1031), (3, 2048, 300), (2, 3072, 257)], ids=str
)
def test_sizes_of_each_tiling(count, hidden, classes, gpu_tilings):
    states, head, bias, target = bf16(tokens=(count,), hidden=hidden, classes=classes, ignored=0)
    if classes == 1:
        assert gradients(linear_cross_entropy, (states, head, bias), target)[0] == 0
    else:
        check(states, head / math.sqrt(hidden / 24), bias, target)


@pytest.mark.parametrize("arch", [80, 86])
def test_another_cards_tiling_which_loads_through_pointers(strategy, arch, monkeypatch):
    """The head's rows are 8 elements further apart than they are long, and a token's label is far behind."""
    pointers = tiling.matmul_tiling(arch, 72)
    monkeypatch.setattr(tiling, "interpreter_matmul", lambda hidden, classes: pointers)
    monkeypatch.setattr(tiling, "MATMULS", {this_arch(): tiling.CardMatmuls({0: pointers})})
    hidden, head, bias, target = bf16(tokens=(70,), hidden=72)
    hidden[8], target[8] = head[3] * -9, 3
    check(hidden, F.pad(head, (0, 8), value=math.nan)[:, :72], bias, target, reduction="none")


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("needed", [(True, True, True), (True, False, False)], ids=str)
def test_every_option(strategy, reduction, needed):
    options = {"weight": randn(V).abs(), "logit_scale": 0.7, "softcap": 8.0, "z_loss": 0.01, "token_weight": randn(N)}
    check(*bf16(), reduction=reduction, needed=needed, **options)


def test_without_gradients_and_with_every_statistic():
    hidden, head, bias, target = bf16()
    head[[7, 130]], bias[[7, 130]] = head[7].clone(), 9  # a tie across two tiles
    logits = F.linear(hidden.double(), head.double(), bias.double())
    loss, stats = linear_cross_entropy(hidden, head, target, linear_bias=bias, return_stats=True)
    *floats, argmax = oracle.token_stats(logits, target)
    oracle.assert_value(loss, oracle.cross_entropy(logits, target))
    oracle.assert_value(torch.stack(stats[:3]), torch.stack(floats))
    assert torch.equal(stats.argmax, argmax) and (argmax == 7).any()


@pytest.mark.headline
@pytest.mark.parametrize("behind", [30, 45, 300, 30000])
def test_a_label_far_behind_among_ordinary_ones(strategy, behind):
    hidden, head, bias, target = bf16(ignored=0)
    hidden[:, 0], head[:, 0] = 0, 0
    hidden[[3, 140], 0], head[17, 0], target[[3, 140]] = behind, -1, 17
    ours, exact = check(hidden, head, bias, target, reduction="none", z_loss=1e-4)
    assert exact[0][3] > 0.99 * behind - 10 and all(
        relative_error(ours[1][row], exact[1][row]) < ROUNDING for row in (3, 140)
    )
    check(hidden, head, bias, target)


def test_many_labels_far_behind(strategy):
    """More of them than the guard takes at once, scattered among ordinary and ignored tokens."""
    hidden, head, bias, target = bf16()
    far = torch.randperm(N, device=DEVICE)[:90]
    hidden[:, 0], head[:, 0] = 0, 0
    hidden[far, 0], head[17, 0], target[far] = 100, -1, 17
    ours, exact = check(hidden, head, bias, target, reduction="none")
    assert (exact[0] > 80).sum() == 90
    again = gradients(linear_cross_entropy, (hidden, head, bias), target, reduction="none")
    assert all(map(torch.equal, ours, again))


def equal_logits(size, exact_sums):
    """Four classes have the same large logit, and the rest have none. Half of the labels are among the four."""
    hidden, head, _, _ = bf16(tokens=(8,), hidden=72)
    row = torch.eye(72, device=DEVICE)[0] if exact_sums else randn(72).abs() / 72
    hidden, head = hidden.abs() + 0.5, head * 0
    head[[3, 70, 130, 202]] = (row * size).bfloat16()
    return hidden, head, tensor([3, 70, 130, 202, 0, 1, 2, 4])


@pytest.mark.compiled  # the interpreter neither fuses a multiply-add nor sums as tensor cores do
@pytest.mark.parametrize("exact_sums", [True, False])
@pytest.mark.parametrize("size", [1e3, 1e8, 1e20])
def test_equal_large_logits(strategy, size, exact_sums):
    hidden, head, target = equal_logits(size, exact_sums)
    bias = head.new_zeros(V)
    ours = gradients(linear_cross_entropy, (hidden, head, bias), target, reduction="none")
    exact = gradients(oracle.linear_cross_entropy, [x.double() for x in (hidden, head, bias)], target, reduction="none")
    oracle.assert_value(ours[0], exact[0])
    assert ours[0][:4].tolist() == pytest.approx([math.log(4)] * 4, rel=1e-6)
    assert all(relative_error(a, b) < ROUNDING for a, b in zip(ours[1:], exact[1:], strict=True))


@pytest.mark.compiled
def test_several_targets_among_equal_large_logits():
    hidden, head, _ = equal_logits(1e8, exact_sums=False)
    log_probs = linear_token_stats(hidden, head, tensor([[3, 70, 202]] * 8)).log_probs
    assert log_probs.flatten().tolist() == pytest.approx([-math.log(4)] * 24, rel=1e-6)


@pytest.mark.compiled
@pytest.mark.parametrize("softcap", [None, 30.0])
@pytest.mark.parametrize("temperature", [1e-4, 1e-6])
def test_entropy_at_a_low_temperature(temperature, softcap):
    hidden, head, _, target = bf16(tokens=(32,), ignored=0)
    hidden, head = (hidden * 4).round() / 4, (head * 4).round() / 4  # so that the logits are exact, and some tie
    logits, options = F.linear(hidden.double(), head.double()), {"temperature": temperature, "softcap": softcap}
    target[:16] = logits[:16].argmax(1)
    found = linear_token_stats(hidden, head, target, entropy=True, **options)
    log_probs, _, entropy, _ = oracle.token_stats(logits, target, **options)
    assert entropy.max() > 0.69 and (found.entropy - entropy).abs().max() < 1e-5
    assert (found.log_probs - log_probs)[:16].abs().max() < 1e-5


def with_high_losses():
    """Of up to 45 nats, so that rows on both sides of the guard have exponentials far above 1."""
    hidden, head, bias, target = bf16(tokens=(70,))
    hidden[:, 0], head[:, 0] = torch.linspace(0, 38, 70), 0
    head[17, 0], target[target >= 0] = -1, 17
    return hidden, head, bias, target


def assert_within_1_percent(ours, exact):
    """Of the hidden states, the head and the bias. Each token must be, since only a few have the highest losses."""
    assert ((ours[0] - exact[0]).norm(dim=1) <= 0.01 * exact[0].norm(dim=1)).all()
    assert all(relative_error(a, b) < 0.01 for a, b in zip(ours, exact, strict=True))


@pytest.mark.parametrize("size", [1e-28, 1e-18, 1e30])
@pytest.mark.parametrize("source", ["upstream", "token_weight"])
def test_an_extreme_upstream_gradient_with_high_losses(strategy, size, source):
    *tensors, target = with_high_losses()
    options = {source: size if source == "upstream" else torch.full((70,), size, device=DEVICE)}
    ours = gradients(linear_cross_entropy, tensors, target, **options)
    exact = gradients(oracle.linear_cross_entropy, [each.double() for each in tensors], target, **options)
    assert_within_1_percent(ours[1:], exact[1:])


@pytest.mark.parametrize("size", [1e-18, 1e30])
@pytest.mark.parametrize("entropy", [False, True])
def test_an_extreme_upstream_gradient_through_statistics(size, entropy, monkeypatch):
    """Several targets, and a gradient through the entropy, each read the records by another way."""
    force(monkeypatch, "keep")
    *tensors, target = with_high_losses()
    ours, exact = [leaf(each) for each in tensors], [oracle.double(each) for each in tensors]
    if entropy:
        found = linear_token_stats(*ours[:2], target, linear_bias=ours[2], entropy=True)
        log_probs, _, entropies, _ = oracle.token_stats(F.linear(*exact), target)
        found, expected = found.log_probs + found.entropy, log_probs + entropies
    else:
        target = torch.stack([target, labels(70, V)], 1)
        found = linear_token_stats(*ours[:2], target, linear_bias=ours[2]).log_probs
        expected = oracle.picked_log_probs(F.linear(*exact), target)
    wanted = torch.autograd.grad(expected.sum() * size, exact)
    assert_within_1_percent(torch.autograd.grad(found.sum() * size, ours), wanted)


def test_a_tiny_upstream_gradient_leaves_the_next_backward_its_bits(monkeypatch):
    force(monkeypatch, "keep")
    *tensors, target = with_high_losses()
    tensors = [leaf(each) for each in tensors]
    loss = linear_cross_entropy(*tensors[:2], target, linear_bias=tensors[2])
    first, _, last = (torch.autograd.grad(loss * size, tensors, retain_graph=True) for size in (1, 1e-18, 1))
    assert all(map(torch.equal, first, last))


def test_ties_go_to_the_first_class():
    hidden, head, _, target = bf16(classes=700, ignored=0)
    hidden, head = hidden.round(), head[:1].round().repeat(700, 1)  # whole numbers, so that the ties are exact
    assert (linear_token_stats(hidden, head, target, argmax=True).argmax == 0).all()


def test_argmax_takes_nan_for_the_highest_and_never_the_padding():
    hidden, head, bias, target = bf16(tokens=(4,), ignored=0)

    def argmax(bias):
        return linear_token_stats(hidden, head, target, linear_bias=bias, argmax=True).argmax

    logits = F.linear(hidden.double(), head.double(), (bias - 64).double())
    assert logits.max() < 0 and torch.equal(argmax(bias - 64), logits.argmax(1))
    assert (argmax(bias.index_fill(0, tensor([140, 190]), math.nan)) == 140).all()
    assert (argmax(torch.full_like(bias, -math.inf)) == 0).all()


def test_a_banned_label_and_nan_stay_in_their_rows():
    hidden, head, bias, _ = bf16(tokens=(4,))
    hidden[1, 2], bias[9] = math.nan, -math.inf
    target = tensor([0, 1, 9, 2])
    losses = linear_cross_entropy(hidden, head, target, linear_bias=bias, reduction="none")
    expected = F.cross_entropy(F.linear(hidden.double(), head.double(), bias.double()), target, reduction="none")
    oracle.assert_value(losses, expected)
    assert losses[2] == math.inf


def test_a_confident_token(strategy):
    hidden, head, bias, target = bf16(ignored=0)
    logits = F.linear(hidden.double(), head.double(), bias.double())
    hidden[:, 0], head[:, 0] = 0, 0
    hidden[5, 0], head[target[5], 0] = 1, logits[5].logsumexp(0) - logits[5, target[5]] + 11.5
    ours, exact = check(hidden, head, bias, target, reduction="none")
    assert exact[0][5] < 3e-5 and ours[0][5].item() == pytest.approx(exact[0][5].item(), rel=0.01)
    assert relative_error(ours[1][5], exact[1][5]) < 0.01


@pytest.mark.headline
def test_log_probs_have_the_same_bits_in_any_batch(backend, monkeypatch):
    if backend == "plain":
        pytest.skip("the library picks its kernels by shape")
    hidden, head, bias, target = bf16(classes=700, ignored=0)
    hidden[8] = head[target[8]] * -60  # the guard makes this row again

    def log_probs(rows, gradient=False, **options):
        states = hidden[rows].requires_grad_(gradient)
        return linear_token_stats(states, head, target[rows], linear_bias=bias, temperature=0.7, **options).log_probs

    every, order = log_probs(slice(None)), torch.randperm(N, device=DEVICE)
    assert every[8] < -45 and torch.equal(log_probs(order[:37], gradient=True), every[order[:37]])
    assert torch.equal(log_probs(slice(9, 10)), every[9:10]) and torch.equal(log_probs(slice(8, 9)), every[8:9])
    assert torch.equal(log_probs(slice(None), entropy=True), every)
    force(monkeypatch, "recompute")
    assert torch.equal(log_probs(order, gradient=True), every[order])


@pytest.mark.parametrize("fields", [(0,), (1,), (0, 1), (0, 1, 2)], ids=str)
@pytest.mark.parametrize("frozen", [False, True])
def test_token_stats(strategy, fields, frozen):
    """With the same upstream gradient at `log_probs` and `logsumexp`, a row's factor is zero."""
    hidden, head, bias, target = bf16()
    options, upstream = {"temperature": randn(N).abs() + 0.5, "softcap": 20.0}, [randn(N)] * len(fields)
    ours, exact = (leaf(hidden), head.clone().requires_grad_(not frozen)), (oracle.double(hidden), oracle.double(head))
    stats = linear_token_stats(*ours, target, linear_bias=bias, entropy=2 in fields, **options)
    expected = oracle.token_stats(F.linear(*exact, bias.double()), target, **options)
    oracle.assert_value(torch.stack([stats[i] for i in fields]), torch.stack([expected[i] for i in fields]))
    torch.autograd.backward([stats[i] for i in fields], upstream)
    torch.autograd.backward([expected[i] for i in fields], [each.double() for each in upstream])
    assert all(a.grad is None or relative_error(a.grad, b.grad) < ROUNDING for a, b in zip(ours, exact, strict=True))
    assert (ours[1].grad is None) == frozen


@pytest.mark.parametrize("with_support", [False, True])
def test_several_targets_and_a_support(strategy, with_support):
    hidden, head, bias, _ = bf16()
    target, upstream = labels((N, 3), V, 0.3), randn(N, 3)
    target[0], target[1] = tensor([4, 4, 0]), -100
    support = torch.cat([target.clamp(min=-1), labels((N, 4), V, 0.3, -1)], 1) if with_support else None
    ours, exact = [leaf(each) for each in (hidden, head, bias)], [oracle.double(each) for each in (hidden, head, bias)]
    log_probs = linear_token_stats(*ours[:2], target, linear_bias=ours[2], support=support, softcap=20.0).log_probs
    expected = oracle.picked_log_probs(F.linear(*exact), target, support, softcap=20.0)
    oracle.assert_value(log_probs, expected)
    first = torch.autograd.grad(log_probs, ours, upstream, retain_graph=True)
    assert all(map(torch.equal, first, torch.autograd.grad(log_probs, ours, upstream)))
    wanted = torch.autograd.grad(expected, exact, upstream.double())
    assert all(relative_error(a, b) < ROUNDING for a, b in zip(first, wanted, strict=True))


def test_a_backward_through_several_targets_leaves_the_next_one_right(strategy):
    hidden, head, _, _ = bf16()
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    stats = linear_token_stats(*ours, labels((N, 3), V))
    torch.autograd.grad(stats.log_probs.sum(), ours, retain_graph=True)
    found = torch.autograd.grad(stats.logsumexp.sum(), ours)
    wanted = torch.autograd.grad(F.linear(*exact).logsumexp(1).sum(), exact)
    assert all(relative_error(a, b) < ROUNDING for a, b in zip(found, wanted, strict=True))


@pytest.mark.parametrize("softcap", [None, 50.0])
def test_a_confident_token_with_a_list_of_targets(strategy, softcap):
    hidden, head, bias, _ = bf16()
    hidden, bias, target = hidden / 8, bias * 0, torch.full((N, 1), 7, device=DEVICE)
    bias[7] = 20
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    found = linear_token_stats(*ours, target, linear_bias=bias, softcap=softcap).log_probs
    expected = oracle.picked_log_probs(F.linear(*exact, bias.double()), target, softcap=softcap)
    assert expected.abs().max() < 1e-5 and relative_error(found, expected) < 1e-3
    pairs = zip(torch.autograd.grad(found.sum(), ours), torch.autograd.grad(expected.sum(), exact), strict=True)
    assert all(relative_error(a, b) < ROUNDING for a, b in pairs)


@pytest.mark.parametrize("lead", [50, 60, 70])
def test_a_target_far_ahead_of_its_support(strategy, lead):
    hidden, head, bias, _ = bf16()
    bias[3] += lead
    target = torch.full((N,), 3, device=DEVICE)
    support = torch.stack([target, target + 1], 1)
    ours, exact = (leaf(hidden), leaf(head)), (oracle.double(hidden), oracle.double(head))
    found = linear_token_stats(*ours, target, linear_bias=bias, support=support).log_probs
    expected = oracle.picked_log_probs(F.linear(*exact, bias.double()), target[:, None], support)
    (dhidden, dhead), wanted = torch.autograd.grad(found.mean(), ours), torch.autograd.grad(expected.mean(), exact)
    assert dhidden.isfinite().all() and dhead.isfinite().all()
    assert relative_error(dhead[4], wanted[1][4]) < ROUNDING


def test_a_single_token_with_any_row_stride():
    hidden, head, _, target = bf16(tokens=(1,))
    column = hidden.t().clone(memory_format=torch.contiguous_format)
    for strided, shape in ((column.t(), (1,)), (F.pad(hidden, (0, 3))[:, :-3], (1,)), (column[None].mT, (1, 1))):
        found = linear_cross_entropy(strided, head, target.view(shape).clamp(min=0))
        assert found == linear_cross_entropy(hidden, head, target.clamp(min=0))


def test_autocast_casts_the_head_in_slices(strategy):
    hidden, head, bias, target = operands(classes=700)
    hidden[8], target[8] = head[3] * -30, 3
    with torch.autocast(DEVICE, torch.bfloat16):
        ours = gradients(linear_cross_entropy, (hidden, head, bias), target)
    exact = gradients(
        oracle.linear_cross_entropy, [hidden.bfloat16().double(), head.bfloat16().double(), bias.double()], target
    )
    oracle.assert_value(ours[0], exact[0])
    assert all(
        a.dtype == torch.float32 and relative_error(a, b) < ROUNDING for a, b in zip(ours[1:], exact[1:], strict=True)
    )


def test_nan_in_ignored_tokens_while_capturing(strategy, monkeypatch):
    monkeypatch.setattr(tokens, "is_capturing", lambda tensor: True)
    hidden, head, bias, target = bf16()
    expected, _ = check(hidden, head, bias + 100, target)
    dirty = hidden.masked_fill((target == -100)[:, None], math.nan)
    assert all(map(torch.equal, gradients(linear_cross_entropy, (dirty, head, bias + 100), target), expected))


def test_heads_that_a_descriptor_cannot_address_take_the_library(backend, request):
    hidden, head, bias, target = bf16()
    for unusual in (head.t().contiguous().t(), F.pad(head, (1, 0))[:, 1:]):
        check(hidden, unusual, bias, target)
    check(hidden, head, bias, target, label_smoothing=0.1)
    assert backend == "plain" or "head_kernel" not in request.getfixturevalue("launches")
    check(F.pad(hidden, (1, 0))[:, 1:], F.pad(head, (0, 8))[:, :-8], bias, target)


@pytest.mark.host
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("addressable", [False, True])
def test_compiled(dynamic, addressable):
    torch.compiler.reset()
    hidden, head, bias, target = bf16()
    check(hidden, head, bias, target)
    compiled = torch.compile(linear_cross_entropy, fullgraph=True, dynamic=dynamic, backend="aot_eager")
    head = head if addressable else head.t().contiguous().t()
    for reduction in ("mean", "none"):
        ours = gradients(compiled, (hidden, head, bias), target, reduction=reduction)
        exact = gradients(
            oracle.linear_cross_entropy, [x.double() for x in (hidden, head, bias)], target, reduction=reduction
        )
        assert all(relative_error(a, b) < ROUNDING for a, b in zip(ours, exact, strict=True))
