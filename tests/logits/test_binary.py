"""binary_cross_entropy_with_logits."""

import math

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import binary_cross_entropy_with_logits

from .. import oracle
from ..oracle import DEVICE, DTYPES, leaf, randn, tensor


def check(logits, target, weight=None, pos_weight=None, reduction="mean", upstream=0.25):
    ours, exact, exact_target = leaf(logits), oracle.double(logits), oracle.double(target)
    weights = [None if each is None else each.double() for each in (weight, pos_weight)]
    loss = binary_cross_entropy_with_logits(ours, target, weight, reduction=reduction, pos_weight=pos_weight)
    expected = F.binary_cross_entropy_with_logits(
        exact, exact_target, weights[0], reduction=reduction, pos_weight=weights[1]
    )
    oracle.assert_value(loss, expected)
    upstream = upstream * (torch.randn_like(loss) if loss.dim() else torch.ones_like(loss))
    loss.backward(upstream)
    expected.backward(upstream.double())
    oracle.assert_gradient(ours.grad, exact.grad)
    if target.requires_grad:
        oracle.assert_gradient(target.grad, exact_target.grad)


def uniform(*shape, dtype=torch.float32):
    return torch.rand(shape).to(DEVICE, dtype)


@pytest.mark.headline
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_sizes(backend, dtype, reduction):
    for shape in [(), (5, 3), (2, 2048), (3, 50257)]:
        check(uniform(*shape, dtype=dtype) * 16 - 8, uniform(*shape, dtype=dtype), reduction=reduction)


@pytest.mark.parametrize("shape", [(), (1001,), (3, 1, 1), (4, 1), (3, 1, 1001), (3, 4, 1001)], ids=str)
def test_broadcast_weights(backend, shape):
    check(randn(3, 4, 1001), uniform(3, 4, 1001).round(), uniform(*shape), uniform(*shape) * 5)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_gradient_of_the_target_and_strided_inputs(backend, reduction):
    check(randn(9, 70).t(), leaf(uniform(70, 18)[:, ::2]), uniform(9), uniform(9) * 3, reduction)


def test_steady_and_changing_upstream(launches):
    for upstream in (1.0, 0.5, 0.5, 0.5, 2.0):
        check(randn(3, 1001), uniform(3, 1001), upstream=upstream)


def test_a_missed_guess_redoes_every_tile(launches, monkeypatch):
    monkeypatch.setattr("crossent_triton.kernels.triton_internals.Launcher.resident", 2)
    check(randn(3, 70001), uniform(3, 70001))


def test_expanded_upstream(backend):
    logits, target = leaf(randn(3, 5)), uniform(3, 5)
    binary_cross_entropy_with_logits(logits, target, reduction="none").sum().backward()
    oracle.assert_gradient(logits.grad, logits.detach().double().sigmoid() - target)


def test_confident_negatives_keep_their_digits(launches):
    logits = torch.linspace(-60, -5, 100, device=DEVICE)
    loss = binary_cross_entropy_with_logits(logits, torch.zeros_like(logits), reduction="none")
    torch.testing.assert_close(loss.double(), logits.double().exp().log1p(), rtol=1e-5, atol=0)


def test_infinite_and_nan_logits(backend):
    logits, target = tensor([-math.inf, math.inf, math.nan] * 3), tensor([0.0] * 3 + [0.5] * 3 + [1.0] * 3)
    expected = F.binary_cross_entropy_with_logits(logits.double(), target.double(), reduction="none")
    expected[0] = 0  # a class with no probability adds nothing
    oracle.assert_value(binary_cross_entropy_with_logits(logits, target, reduction="none"), expected)


def test_second_derivative_is_right(backend):
    logits, target = leaf(randn(3, 5)), uniform(3, 5)
    loss = binary_cross_entropy_with_logits(logits, target, reduction="sum")
    torch.autograd.grad(loss, logits, create_graph=True)[0].sum().backward()
    p = logits.detach().double().sigmoid()
    oracle.assert_gradient(logits.grad, p * (1 - p))
