"""Log-probabilities, log-sum-exp, entropy and argmax, on their own and beside a loss."""

import math

import pytest
import torch

from crossent_triton import cross_entropy, token_stats

from .. import oracle
from ..oracle import DEVICE, labels, leaf, randn, tensor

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
@pytest.mark.parametrize("shape", [(2, 9, 37), (2, 3, 1101), (3, 70001)], ids=str)
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "logit_scale": 2.0, "softcap": 5.0}], ids=str)
def test_values_and_gradients(shape, options):
    check(randn(*shape, dtype=torch.bfloat16), labels(shape[:-1], shape[-1], 0.3), **options)


@pytest.mark.parametrize("field", range(3))
def test_each_field_differentiated_alone(field):
    check(randn(2, 4, 1101)[:, :-1], labels((2, 3), 1101), (field,))


def test_fields_not_asked_for_are_none():
    stats = token_stats(randn(1101), tensor(3))
    assert stats.entropy is None and stats.argmax is None and stats.log_probs.shape == ()


@pytest.mark.parametrize("classes", [4, 1101])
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


def test_second_derivative_is_right():
    logits, target = leaf(randn(3, 37)), labels(3, 37, 0.3)
    exact = oracle.double(logits)
    for x, stats in ((logits, token_stats(logits, target, entropy=True)), (exact, oracle.token_stats(exact, target))):
        torch.autograd.grad(sum(stats[:3]).sum(), x, create_graph=True)[0].square().sum().backward()
    oracle.assert_gradient(logits.grad, exact.grad, floor=1e-5)


def several_targets(tokens, classes):
    """With repeats, padding, class 0, a token that is all padding, and one whose first entry is."""
    target = labels((*tokens, 4), classes, 0.2)
    rows = target.view(-1, 4)
    rows[0], rows[1], rows[2] = tensor([5, 0, 5, 5]), -100, tensor([-100, 7, 0, -100])
    return target


@pytest.mark.parametrize("classes", [37, 2003])
@pytest.mark.parametrize("with_support", [False, True])
@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "logit_scale": 1.5}], ids=str)
def test_several_targets_a_support_and_a_temperature_for_each_token(classes, with_support, options):
    logits, target = leaf(randn(2, 4, classes, dtype=torch.bfloat16)[:, 1:]), several_targets((2, 3), classes)
    support = torch.cat([target.clamp(min=-1), labels((2, 3, 6), 30, 0.3, -1)], -1) if with_support else None
    if with_support:
        support[1, 2] = -1
    exact, temperature = oracle.double(logits), randn(2, 3).abs() + 0.3
    stats = token_stats(logits, target, support=support, temperature=temperature, entropy=True, **options)
    options = {**options, "temperature": temperature}
    rest = oracle.token_stats(exact, target.amax(-1), **options)[1:3]
    expected = oracle.picked_log_probs(exact, target, support, **options), *rest
    upstream = [torch.randn_like(each) for each in stats[:3]]
    for actual, wanted in zip(stats, expected, strict=False):
        oracle.assert_value(actual, wanted)
    torch.autograd.backward(stats[:3], upstream)
    torch.autograd.backward(expected, [each.double() for each in upstream])
    oracle.assert_gradient(logits.grad, exact.grad, floor=1e-5)


def test_a_support_gives_no_gradient_to_other_classes_and_a_temperature_broadcasts():
    logits, target, support = leaf(randn(2, 2, 37)), tensor([[3, 4]] * 2), tensor([[[3, 9, 9], [4, -1, -1]]] * 2)
    stats = token_stats(logits, target, support=support, temperature=tensor([[0.5], [2.0]]))
    pair = logits.detach().double()[:, 0, [3, 9]] / tensor([[0.5], [2.0]])
    oracle.assert_value(stats.log_probs, torch.stack([pair.log_softmax(1)[:, 0], pair[:, 0] * 0], 1))
    stats.log_probs.sum().backward()
    assert (logits.grad.abs() > 1e-6).nonzero().tolist() == [[0, 0, 3], [0, 0, 9], [1, 0, 3], [1, 0, 9]]


def test_a_single_target_joins_its_support_and_a_column_of_targets_does_not():
    logits, target = leaf(randn(3, 37)), tensor([3, 4, 5])
    support, exact = tensor([[8, 9], [9, 4], [-1, -1]]), oracle.double(logits)
    joined = tensor([[8, 9, 3], [9, 4, -1], [-1, -1, -1]])
    for given, classes in ((target, joined), (target[:, None], support)):
        found = token_stats(logits, given, support=support).log_probs
        expected = oracle.picked_log_probs(exact, target[:, None], classes).view(given.shape)
        oracle.assert_value(found, expected)
        (gradient,), (wanted,) = torch.autograd.grad(found.sum(), logits), torch.autograd.grad(expected.sum(), exact)
        oracle.assert_gradient(gradient, wanted)


@pytest.mark.parametrize("several", [False, True])
def test_padding_does_not_read_an_impossible_first_class(several):
    logits, support = randn(3, 37), tensor([[-1, -1], [4, -1], [-1, -1]])
    logits[:, 0] = -math.inf
    target = tensor([[3, -100], [4, 4], [-100, -100]])[:, : 1 + several]
    ours, exact = leaf(logits), oracle.double(logits)
    found = token_stats(ours, target if several else target[:, 0], support=support).log_probs
    expected = oracle.picked_log_probs(exact, target, support).view(found.shape)
    oracle.assert_value(found, expected)
    torch.autograd.backward([found.sum(), expected.sum()])
    assert ours.grad.isfinite().all()
    oracle.assert_gradient(ours.grad, exact.grad)


@pytest.mark.parametrize(("dtype", "ignore_index"), [(torch.uint8, -100), (torch.int32, 2**32 + 156)], ids=str)
def test_ignore_index_does_not_wrap_around_in_narrow_labels(dtype, ignore_index):
    logits, target = randn(3, 200), tensor([156, 3, 156], dtype)
    loss = cross_entropy(logits, target, z_loss=0.01, ignore_index=ignore_index)
    oracle.assert_value(loss, oracle.cross_entropy(logits.double(), target, z_loss=0.01))
    if DEVICE == "cpu":
        with pytest.raises(ValueError, match="temperature"):
            token_stats(logits, target, temperature=tensor([0.0, 1, 1]), ignore_index=ignore_index)


@pytest.mark.parametrize("support", [[0, 1, 2], [2, 1, -1]])
def test_a_confident_target_keeps_its_digits_within_a_support(support):
    logits = leaf(oracle.tensor([[20.0, 0, 0, 5]]))
    log_prob = token_stats(logits, oracle.tensor([0]), support=oracle.tensor([support])).log_probs
    log_prob.sum().backward()
    small = math.exp(-20)
    torch.testing.assert_close(log_prob / small, oracle.tensor([-2.0]))
    torch.testing.assert_close(logits.grad / small, oracle.tensor([[2.0, -1, -1, 0]]))
