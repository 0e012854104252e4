"""H(p, q) for any q: distillation and mixup."""

import math

import pytest
import torch

from crossent_triton import cross_entropy

from .. import oracle
from ..oracle import check_cross_entropy, leaf, randn

pytestmark = pytest.mark.usefixtures("backend")


def teacher(*shape, dtype=torch.float32):
    return randn(*shape).softmax(min(1, len(shape) - 1)).to(dtype)


@pytest.mark.headline
@pytest.mark.parametrize("shape", [(7,), (5, 37), (2, 5, 3, 4), (9, 1101), (2, 128256)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sizes(shape, dtype):
    check_cross_entropy(randn(*shape, dtype=dtype), teacher(*shape, dtype=dtype))


@pytest.mark.parametrize("classes", [37, 1101])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.2, "softcap": 4.0, "z_loss": 0.01, "reduction": "none"}])
@pytest.mark.parametrize("target_gradient", [False, True])
def test_weights_options_and_the_gradient_of_the_target(classes, options, target_gradient):
    target = (teacher(4, classes) * 1.5).requires_grad_(target_gradient)  # PyTorch does not ask that it sum to 1
    check_cross_entropy(randn(4, classes), target, randn(classes).abs(), **options)


def test_only_the_target_needs_a_gradient():
    logits, target = randn(3, 1101), leaf(teacher(3, 1101))
    cross_entropy(logits, target, reduction="sum").backward()
    oracle.assert_gradient(target.grad, -logits.double().log_softmax(1))


def test_target_in_another_dtype_and_alignment():
    check_cross_entropy(randn(5, 1101, dtype=torch.bfloat16), teacher(5, 1101))
    check_cross_entropy(randn(5, 1101, dtype=torch.bfloat16), teacher(5, 1104, dtype=torch.bfloat16)[:, 3:])


@pytest.mark.parametrize("classes", [37, 1101])
def test_impossible_class_with_no_probability_adds_nothing(classes):
    logits, target = randn(2, classes), teacher(2, classes)
    logits[:, 0], target[0, 0] = -math.inf, 0
    loss = cross_entropy(logits.requires_grad_(), target, reduction="none")
    oracle.assert_value(loss[0], oracle.cross_entropy(logits[:1, 1:].double(), target[:1, 1:]))
    assert loss[1] == math.inf
    loss[0].backward()
    assert logits.grad.isfinite().all()
    assert cross_entropy(logits, target, label_smoothing=1.0) == math.inf


@pytest.mark.parametrize("classes", [37, 1101])
def test_stats_give_the_expected_log_probability(classes):
    logits, target = randn(3, classes), teacher(3, classes)
    _, stats = cross_entropy(logits, target, randn(classes).abs(), return_stats=True)
    oracle.assert_value(stats.log_probs, (logits.double().log_softmax(1) * target).sum(1))
    assert torch.equal(stats.argmax, logits.argmax(1))
