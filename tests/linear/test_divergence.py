"""Divergences between two heads, and targets of probabilities, which take the same path."""

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import linear_cross_entropy, linear_divergence
from crossent_triton.linear.functional import Head, score_head

from .. import oracle
from ..oracle import labels, leaf, randn, relative_error
from .plans import STRATEGY_NAMES, force
from .test_linear import N, V, operands

pytestmark = pytest.mark.usefixtures("backend")
each_kind = pytest.mark.parametrize("beta", [0.0, 1.0, 0.3])


@pytest.fixture(params=["gradient_in_forward", "recompute"])
def strategy(request, monkeypatch):
    force(monkeypatch, request.param)


def errors(student, teacher, classes=None, scale=1.0, **options):
    """Of the value and of each gradient."""
    ours, exact, teacher = (
        [leaf(each) for each in student],
        [oracle.double(each) for each in student],
        [leaf(each) for each in teacher],
    )
    loss = linear_divergence(
        *ours[:2], *teacher[:2], linear_bias=ours[2], teacher_bias=teacher[2], vocab_size=classes, **options
    )
    logits = F.linear(*exact)[..., :classes], F.linear(*(each.double() for each in teacher))[..., :classes]
    expected, upstream = oracle.divergence(*logits, **options), (torch.rand_like(loss) + 0.5) * scale
    loss.backward(upstream)
    expected.backward(upstream.double())
    assert all(each.grad is None for each in teacher)
    return [relative_error(loss, expected), *(relative_error(a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]


@pytest.mark.headline
@each_kind
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_every_option_with_heads_of_other_widths_and_padding(strategy, beta, reduction):
    options = {
        "temperature": 2.0,
        "logit_scale": 1.5,
        "softcap": 9.0,
        "teacher_logit_scale": 0.7,
        "teacher_softcap": 30.0,
    }
    options |= {"mask": labels((3, 50), 4) > 0, "target": labels((3, 50), V, 0.2), "target_weight": 0.4}
    student, teacher = (
        operands(tokens=(3, 50), classes=V + 5)[:3],
        operands(tokens=(3, 50), hidden=40, classes=V + 53)[:3],
    )
    assert max(errors(student, teacher, V, beta=beta, reduction=reduction, **options)) < 1e-5


@each_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_close_teacher_and_a_head_whose_rows_share_a_direction(strategy, beta, dtype):
    """What the logits' gradient fails to cancel within a row comes back times the head's mean row."""
    # Small integers over powers of two: the logits are exact in fp32, so float64 sees the same ones.
    hidden, head = (randn(8, 16, scale=4).round() / 4).to(dtype), (randn(V, 16).round() / 8 + 0.5).to(dtype)
    nudge = (randn(V, scale=4).round() / 2**18).to(dtype)
    assert max(errors((hidden, head, nudge * 0), (hidden, head, nudge), beta=beta)) < 0.01


@pytest.mark.parametrize(
    ("kind", "reduction"), [("gradient_in_forward", "mean"), ("recompute", "mean"), ("recompute", "none")]
)
def test_reverse_kl_in_fp16_neither_underflows_nor_overflows(kind, reduction, monkeypatch):
    force(monkeypatch, kind, columns=16384)
    hidden, head, bias, _ = operands(tokens=(2,), classes=32000, hidden=8, dtype=torch.float16)
    options = {"beta": 1.0, "reduction": reduction}
    near = randn(32000, scale=0.003, dtype=torch.float16)
    assert max(errors((hidden / 4, head, bias * 0), (hidden / 4, head, near), scale=32768, **options)) < 0.01
    far = randn(32000, scale=1000, dtype=torch.float16)
    assert max(errors((hidden, head, bias), (hidden, head, far), **options)) < 0.01


@each_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("tokens", "classes"), [(N, V), (5, 4099)])
def test_half_precision_late_in_training(strategy, beta, dtype, tokens, classes):
    hidden, head, bias, _ = operands(tokens=(tokens,), classes=classes, dtype=dtype)
    hidden[:, 1], head[:, 1], bias = 1, 0, bias + 25
    student = head.clone()
    student[:, 1] = randn(classes, scale=0.003)
    assert max(errors((hidden, student, bias), (hidden, head, bias), scale=4096, beta=beta)) < 0.01


@each_kind
@pytest.mark.parametrize(("tokens", "classes", "target_weight"), [(N, V, 0.0), (5, 4099, 0.5)])
def test_the_students_entropy_comes_from_the_same_pass(strategy, beta, tokens, classes, target_weight):
    *student, target = operands(tokens=(tokens,), classes=classes)
    options = {"beta": beta, "temperature": 2.0, "softcap": 9.0, "target_weight": target_weight}
    teacher = operands(tokens=(tokens,), classes=classes)[:3]
    scores = score_head(Head(*map(leaf, student)), target, Head(*teacher), entropy=True, **options)
    logits = [F.linear(*(each.double() for each in side)) for side in (student, teacher)]
    oracle.assert_value(scores.entropy, oracle.token_stats(logits[0], target, temperature=2.0, softcap=9.0)[2])
    oracle.assert_value(scores.loss, oracle.divergence(*logits, target=target, **options))


def test_a_teacher_in_another_dtype():
    assert max(errors(operands()[:3], operands(dtype=torch.bfloat16)[:3])) < 1e-5


@pytest.mark.parametrize("kind", STRATEGY_NAMES)
@pytest.mark.parametrize("target_gradient", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_probability_targets(kind, target_gradient, dtype, monkeypatch):
    force(monkeypatch, kind)
    tensors = *operands(tokens=(3, 50), dtype=dtype)[:2], randn(3, 50, V).softmax(-1) * 1.5
    ours, exact = [leaf(each) for each in tensors], [oracle.double(each) for each in tensors]
    ours[2].requires_grad_(target_gradient)
    options = {"weight": randn(V).abs(), "label_smoothing": 0.1, "softcap": 5.0}
    loss, expected = linear_cross_entropy(*ours, **options), oracle.linear_cross_entropy(*exact, **options)
    oracle.assert_value(loss, expected)
    (loss * 64).backward()
    (expected * 64).backward()
    tolerance = 1e-5 if dtype == torch.float32 else 1e-3
    assert all(
        relative_error(a.grad, b.grad) < tolerance for a, b in zip(ours[: 2 + target_gradient], exact, strict=False)
    )


def test_the_gradient_of_an_fp16_target_does_not_overflow():
    hidden, head, _, _ = operands(dtype=torch.float16)
    tensors = hidden * 16, head, randn(N, V).softmax(-1).half()
    ours, exact = [leaf(each) for each in tensors], [oracle.double(each) for each in tensors]
    linear_cross_entropy(*ours).backward()
    oracle.linear_cross_entropy(*exact).backward()
    assert relative_error(ours[2].grad, exact[2].grad) < 1e-3


def stored_errors(student, stored, **options):
    """As `errors`, against a teacher's logits."""
    ours, exact = [leaf(each) for each in student], [oracle.double(each) for each in student]
    loss = linear_divergence(*ours[:2], stored := leaf(stored), linear_bias=ours[2], **options)
    classes = options.pop("vocab_size", None)
    counted = torch.ones_like(stored[..., :1]) if "mask" not in options else options["mask"][..., None]
    teacher = stored.double().where(counted != 0, 0)
    expected = oracle.divergence(F.linear(*exact)[..., :classes], teacher[..., :classes], **options)
    upstream = torch.rand_like(loss) + 0.5
    loss.backward(upstream)
    expected.backward(upstream.double())
    assert stored.grad is None
    return [relative_error(loss, expected), *(relative_error(a.grad, b.grad) for a, b in zip(ours, exact, strict=True))]


@pytest.mark.headline
@each_kind
def test_stored_logits_with_every_option(strategy, beta):
    options = {"temperature": 2.0, "softcap": 9.0, "teacher_logit_scale": 0.7, "teacher_softcap": 30.0}
    options |= {"mask": labels((3, 20), 4) > 0, "target": labels((3, 20), V, 0.2), "target_weight": 0.4}
    stored = randn(3, 21, V + 53, dtype=torch.bfloat16)[:, :-1]
    stored[~options["mask"]] = torch.nan
    student = operands(tokens=(3, 20), classes=V + 5)[:3]
    assert max(stored_errors(student, stored, vocab_size=V, beta=beta, **options)) < 1e-5


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "stored_dtype"),
    [(torch.bfloat16, torch.float32), (torch.float16, torch.float64), (torch.float64, torch.float16)],
    ids=str,
)
def test_stored_logits_of_any_dtype_and_strides(dtype, stored_dtype, transposed, backend):
    stored = randn(2051, 5, dtype=stored_dtype).t() if transposed else randn(5, 2051, dtype=stored_dtype)
    stored[:, ::3] = -torch.inf
    for each in {dtype, torch.float32}:
        student = operands(tokens=(5,), classes=2051, dtype=each)[:3]
        assert max(stored_errors(student, stored, reduction="none")) < max(torch.finfo(each).eps, 1e-5)


def test_stored_logits_follow_their_tokens_past_a_mask():
    assert max(stored_errors(operands()[:3], randn(N, V), mask=labels(N, 3) > 0)) < 1e-5


def test_stored_logits_that_do_not_fit_are_refused():
    hidden, head, bias, _ = operands()
    linear_divergence(hidden, head, randn(N, V))
    with pytest.raises(ValueError, match="teacher_input has 7 logits a token"):
        linear_divergence(hidden, head, randn(N, 7))
    with pytest.raises(ValueError, match="with the tokens of input"):
        linear_divergence(hidden, head, randn(N + 1, V))
    with pytest.raises(ValueError, match="teacher_bias needs a teacher_weight"):
        linear_divergence(hidden, head, randn(N, V), teacher_bias=bias)
    with pytest.raises(TypeError, match="teacher_input must be a tensor"):
        linear_divergence(hidden, head, None)
