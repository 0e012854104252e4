"""Log-probabilities, log-sum-exp, entropy and argmax, on their own and beside a loss."""

import math

import pytest
import torch

from crossent_triton import cross_entropy, token_stats

from . import oracle
from .oracle import DEVICE, labels, leaf, randn, tensor

pytestmark = pytest.mark.usefixtures("backend")


def check(logits, target, differentiated=(0, 1, 2), **options):
    ours, exact = leaf(logits), oracle.double(logits)
    stats = token_stats(ours, target, entropy=True, argmax=True, **options)
    expected = oracle.token_stats(exact, target, **options)
    assert torch.equal(stats.argmax, expected[3])
    for field in range(3):
        oracle.assert_value(stats[field], expected[field])
    upstream = [randn(*target.shape) for _ in differentiated]
    torch.autograd.backward([stats[field] for field in differentiated], upstream)
    torch.autograd.backward([expected[field] for field in differentiated], [each.double() for each in upstream])
    oracle.assert_gradient(ours.grad, exact.grad, floor=1e-5)
    return stats, ours.grad


@pytest.mark.headline
@pytest.mark.parametrize("shape", [(2, 9, 37), (2, 3, 1001), (3, 70001)], ids=str)
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "logit_scale": 2.0, "softcap": 5.0}], ids=str)
def test_values_and_gradients(shape, options):
    check(randn(*shape, dtype=torch.bfloat16), labels(shape[:-1], shape[-1], 0.3), **options)


@pytest.mark.parametrize("field", range(3))
def test_each_field_differentiated_alone(field):
    check(randn(2, 4, 1001)[:, :-1], labels((2, 3), 1001), (field,))


def test_fields_not_asked_for_are_none():
    stats = token_stats(randn(1001), tensor(3))
    assert stats.entropy is None and stats.argmax is None and stats.log_probs.shape == ()


@pytest.mark.parametrize("classes", [4, 1001])
def test_entropy_with_impossible_classes(classes):
    logits = torch.full((1, classes), -math.inf, device=DEVICE)
    logits[0, :3] = 2.0
    stats, gradient = check(logits, tensor([1]))
    assert stats.entropy.item() == pytest.approx(math.log(3)) and gradient.isfinite().all()


@pytest.mark.parametrize("classes", [37, 70001])
@pytest.mark.parametrize("softcap", [None, 1.0])
def test_argmax_ties_nan_and_saturation(classes, softcap):
    logits = randn(7, classes, dtype=torch.bfloat16)
    logits[0], logits[1] = 1.0, -math.inf
    logits[2, [classes - 1, 20, 21]], logits[3, [classes // 2, classes - 1]] = 50, 50
    logits[4, 5], logits[4, 30] = 50, 60  # both are 1 after a softcap of 1
    logits[5, 3], logits[5, [17, 33]] = 50, math.nan
    logits[6, -1] = 50
    stats = token_stats(logits, labels(7, classes), argmax=True, softcap=softcap)
    assert stats.argmax.tolist() == logits.argmax(1).tolist() == [0, 0, 20, classes // 2, 30, 17, classes - 1]


@pytest.mark.parametrize("classes", [37, 50257])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_return_stats(classes, reduction):
    logits, target = leaf(randn(2, 3, classes)), labels((2, 3), classes, 0.3)
    options = {"reduction": reduction, "softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-3}
    loss, stats = cross_entropy(logits.transpose(1, 2), target, return_stats=True, **options)
    exact = oracle.double(logits)
    expected = oracle.cross_entropy(exact.transpose(1, 2), target, **options)
    oracle.assert_value(loss, expected)
    *floats, argmax = oracle.token_stats(exact, target, softcap=30.0)
    for actual, wanted in zip(stats, floats, strict=False):
        assert not actual.requires_grad
        oracle.assert_value(actual, wanted)
    assert torch.equal(stats.argmax, argmax)
    stats.entropy.fill_(7)
    (loss.sum() / 3).backward()
    (expected.sum() / 3).backward()
    oracle.assert_gradient(logits.grad, exact.grad)
    assert (stats.entropy == 7).all()


def test_second_derivative_raises():
    logits = leaf(randn(2, 37))
    with pytest.raises(NotImplementedError, match="second derivative"):
        torch.autograd.grad(token_stats(logits, labels(2, 37)).log_probs.sum(), logits, create_graph=True)
