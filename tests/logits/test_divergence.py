"""Divergences between two sets of logits."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import divergence

from .. import oracle
from ..conftest import EMULATED
from ..oracle import labels, leaf, randn, relative_error

each_kind = pytest.mark.parametrize("beta", [0.0, 1.0, 0.3])
both_widths = pytest.mark.parametrize("classes", [37, 5003])


@pytest.fixture(autouse=True, params=["kernels"] if EMULATED else ["kernels", "plain", "plain, without float64"])
def backend(request, monkeypatch):
    if request.param == "kernels":
        request.getfixturevalue("launches")
    else:
        monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    if request.param.endswith("without float64"):
        monkeypatch.setattr("crossent_triton.logits.operator.suits_float64", lambda call: False)
    return request.param


def both(logits, teacher, **options):
    """Our value and gradient, and the exact ones."""
    results = []
    for function, x, t in (
        (divergence, leaf(logits), leaf(teacher)),
        (oracle.divergence, oracle.double(logits), teacher.double()),
    ):
        loss = function(x, t, **options)
        loss.backward(torch.linspace(0.25, 1, loss.numel()).to(loss).view(loss.shape))
        assert t.grad is None
        results.append((loss.detach(), x.grad))
    return results


def check(logits, teacher, **options):
    (loss, gradient), (expected, exact) = both(logits, teacher, **options)
    oracle.assert_value(loss, expected)
    # The terms that cancel are as large as the gradient or, where the student is certain, as the divergence.
    oracle.assert_gradient(gradient, exact, floor=3e-6 * max(exact.abs().max().item(), expected.max().item() / 10))


@pytest.mark.headline
@each_kind
@pytest.mark.parametrize(
    ("shape", "dtype"), [((40, 10), torch.float32), ((2, 3, 600), torch.float16), ((3, 50257), torch.bfloat16)], ids=str
)
def test_sizes(beta, shape, dtype):
    check(randn(*shape, dtype=dtype), randn(*shape, dtype=dtype), beta=beta)


def test_threads_may_share_a_graph(backend):
    logits = leaf(randn(16, 2000))
    loss = divergence(logits, randn(16, 2000))
    expected, threads = torch.autograd.grad(loss, logits, retain_graph=True)[0], 4 if backend == "plain" else 1
    with ThreadPoolExecutor(threads) as pool:
        found = pool.map(lambda _: torch.autograd.grad(loss * 2, logits, retain_graph=True)[0], range(threads**3))
        assert all(torch.equal(each, 2 * expected) for each in found)


def test_the_oracle_is_pytorchs_kl():
    logits, teacher = randn(4, 37), randn(4, 37)
    expected = F.kl_div(logits.log_softmax(1), teacher.softmax(1), reduction="batchmean")
    oracle.assert_value(divergence(logits, teacher), expected.double())


@each_kind
@both_widths
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_option(beta, classes, reduction):
    options = {
        "temperature": 2.0,
        "logit_scale": 1.5,
        "softcap": 6.0,
        "teacher_logit_scale": 0.7,
        "teacher_softcap": 100.0,
    }
    options |= {"mask": labels((2, 3), 4) > 0, "target": labels((2, 3), classes, 0.2), "target_weight": 0.4}
    teacher = randn(2, 3, classes + 3, dtype=torch.bfloat16)[..., 3:]
    check(randn(2, 4, classes)[:, 1:], teacher, beta=beta, reduction=reduction, **options)


@each_kind
@both_widths
def test_nan_in_masked_tokens_reaches_nothing(beta, classes):
    logits, teacher, mask = randn(3, classes), randn(3, classes), oracle.tensor([True, False, True])
    dirty = [leaf(each.masked_fill(~mask[:, None], math.nan)) for each in (logits, teacher)]
    (loss := divergence(*dirty, mask=mask, beta=beta, normalizer=5)).backward()
    expected = oracle.divergence(exact := oracle.double(logits), teacher.double(), mask=mask, beta=beta, normalizer=5)
    oracle.assert_value(loss, expected)
    assert relative_error(dirty[0].grad, torch.autograd.grad(expected, exact)[0]) < 1e-5
    assert divergence(*dirty, beta=beta).isnan() and divergence(logits, dirty[1], beta=beta).isnan()


@pytest.mark.parametrize("beta", [0.0, 1.0, 0.5, 0.01, 0.99])
@pytest.mark.parametrize("classes", [37, 50257])
@pytest.mark.parametrize("scale", [0.1, 4.0])
def test_late_in_training(beta, classes, scale):
    teacher = randn(4, classes, scale=scale) + 30
    (loss, gradient), (expected, exact) = both(
        teacher + randn(4, classes, scale=0.003), teacher, beta=beta, reduction="none"
    )
    assert (loss / expected - 1).abs().max() < 0.01 and relative_error(gradient, exact) < 0.01
    assert divergence(teacher, teacher, beta=beta) < 1e-12


def assert_digits(logits, teacher, **options):
    """Each token's value and gradient is within 1% of float64's, however small."""
    (loss, gradient), (expected, exact) = both(logits, teacher, reduction="none", **options)
    assert (loss / expected - 1).abs().max() < 0.01
    assert max(map(relative_error, gradient, exact)) < 0.01


@each_kind
@both_widths
def test_both_sides_sure_of_one_class(beta, classes):
    logits, teacher = randn(3, classes, scale=1), randn(3, classes, scale=1)
    logits[:, 5], teacher[:, 5] = logits.logsumexp(1) + 20, teacher.logsumexp(1) + 20.5
    assert_digits(logits, teacher, beta=beta)


@each_kind
def test_both_sides_too_sure_for_the_usual_formula_in_float64(beta):
    logits, teacher = randn(2, 37, scale=1), randn(2, 37, scale=1)
    logits[:, 5], teacher[:, 5] = 25, 25.5
    near = divergence(logits, teacher, beta=beta)
    logits[:, 5], teacher[:, 5] = 45, 45.5  # which makes every other class less likely by the same factor
    assert (divergence(logits, teacher, beta=beta) / near * math.exp(20) - 1).abs() < 0.01


@each_kind
@both_widths
def test_one_side_far_surer_than_the_other(beta, classes):
    logits, teacher = randn(4, classes, scale=1), randn(4, classes, scale=1)
    logits[:, 5] = logits.logsumexp(1) + oracle.tensor([22.0, 20, 7, 16])
    teacher[:, 5] = teacher.logsumexp(1) + oracle.tensor([10.0, 4, 20, 7])
    assert_digits(logits, teacher, beta=beta)


@both_widths
@pytest.mark.parametrize("masked", [-math.inf, -1e9])
def test_a_student_that_rules_out_what_the_teacher_finds_unlikely(classes, masked):
    teacher = randn(3, classes, scale=1)
    logits = teacher + randn(3, classes, scale=1e-4)
    logits[:, : classes // 2], teacher[:, : classes // 2] = masked, teacher[:, : classes // 2] - 18
    assert_digits(logits, teacher, beta=0.3)


@both_widths
@pytest.mark.parametrize("beta", [0.0, 1.0])
def test_a_mask_of_the_lowest_number_does_not_overflow(beta, classes):
    """It is huge, and finite."""
    open_side, masked_side = randn(3, classes), randn(3, classes)
    open_side[:, 3], masked_side[:, 3] = -25, torch.finfo(torch.float32).min
    assert_digits(*((open_side, masked_side) if beta else (masked_side, open_side)), beta=beta)


@each_kind
@both_widths
@pytest.mark.parametrize(("shared", "own"), [(0, 0), (-9, 0), (30, 0), (0, 13), (0, 3000)])
def test_sides_that_differ_in_their_last_digits(beta, classes, shared, own):
    teacher = randn(3, classes) + shared
    assert_digits(teacher + own + randn(3, classes, scale=1e-5), teacher, beta=beta, temperature=0.7)


@each_kind
@both_widths
def test_close_sides_under_a_softcap(beta, classes):
    teacher = randn(3, classes, scale=4)
    logits = teacher + randn(3, classes, scale=1e-5)
    # The first row differs everywhere, but one class leads by over 15 nats on both sides.
    logits[0], teacher[0] = randn(2, classes, scale=1)
    logits[0, 5], teacher[0, 5] = 60, 55
    assert_digits(logits, teacher, beta=beta, softcap=30.0, teacher_softcap=30.0)


@each_kind
@both_widths
def test_each_degree_of_closeness(beta, classes):
    """On both sides of each KL under which more care is taken, in one batch."""
    teacher, noise = randn(8, classes), oracle.tensor([1e-4, 3e-3, 0.03, 0.035, 0.05, 0.13, 0.15, 1])[:, None]
    assert_digits(teacher + noise * randn(8, classes, scale=1), teacher, beta=beta)


@both_widths
@pytest.mark.parametrize("beta", [1e-9, 1e-4, 0.003, 0.997, 1 - 1e-7, 1 - 1e-10])
@pytest.mark.parametrize("top_classes_only", [False, True])
def test_beta_near_its_ends(beta, classes, top_classes_only):
    logits, teacher = randn(3, classes), randn(3, classes)
    if top_classes_only:
        teacher = teacher.masked_fill(teacher < teacher.topk(5).values[:, -1:], -math.inf)
    assert_digits(logits, teacher, beta=beta)


@each_kind
@both_widths
def test_far_from_agreement(beta, classes):
    check(randn(3, classes, scale=40), randn(3, classes, scale=40), beta=beta, reduction="none")
    check(torch.zeros_like(peaked := randn(3, classes, scale=20)), peaked, beta=beta, reduction="none")


@both_widths
@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_a_teacher_with_only_its_top_classes(classes, masked):
    logits, teacher = randn(3, classes), randn(3, classes)
    teacher = teacher.masked_fill(teacher < teacher.topk(5).values[:, -1:], masked)
    check(logits, teacher)
    check(logits, teacher, beta=0.5)
    if masked == -math.inf:
        assert divergence(logits, teacher, beta=1.0) == math.inf
    check(logits.masked_fill(teacher == masked, masked), teacher, beta=1.0)


@each_kind
def test_a_second_backward_and_a_mask_with_no_token(beta, backend, monkeypatch):
    if backend == "plain" and oracle.DEVICE == "cpu":  # which proves that float64 serves it
        monkeypatch.delattr("crossent_triton.core.plain.row_pass")
    logits, teacher = leaf(randn(3, 37)), randn(3, 37)
    loss = divergence(logits, teacher, beta=beta)
    first, second = (torch.autograd.grad(loss * scale, logits, retain_graph=True)[0] for scale in (1, 2))
    assert torch.equal(2 * first, second)
    nothing = divergence(logits, teacher, beta=beta, mask=oracle.tensor([False] * 3))
    assert nothing.isnan() and not torch.autograd.grad(nothing, logits)[0].any()
