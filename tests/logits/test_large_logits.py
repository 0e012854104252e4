"""A large logit times a scale. Rounding that product before the peak's is taken off would cost whole nats.

Only compiled code would fuse the two steps, so the kernels' half of these says most under the emulator or on a GPU.
"""

import math

import pytest
import torch

from crossent_triton import cross_entropy, divergence, token_stats

from .. import oracle
from ..oracle import labels, leaf, randn

pytestmark = [pytest.mark.headline, pytest.mark.usefixtures("backend")]
both_widths = pytest.mark.parametrize("classes", [37, 5003])


@both_widths
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_entropy_at_tiny_temperatures(classes, softcap):
    logits, target = randn(4, classes), labels(4, classes)
    logits[:, [3, 30]] = 11.3  # a tie, so that the entropy is log 2 at any temperature
    for temperature in (1e-4, 1e-6):
        stats = token_stats(logits, target, temperature=temperature, softcap=softcap, entropy=True)
        oracle.assert_value(stats.entropy, torch.full_like(stats.entropy, math.log(2), dtype=torch.float64))


@both_widths
@pytest.mark.parametrize("options", [{}, {"softcap": 3e8}], ids=str)
def test_equal_logits_of_any_size(classes, options):
    logits = leaf(oracle.tensor([[1e3], [1e8], [-1e8]]).repeat(1, classes))
    (loss := cross_entropy(logits, labels(3, classes), logit_scale=1.7, **options)).backward()
    assert loss.item() == pytest.approx(math.log(classes))
    assert logits.grad.sum(1).abs().max() < 1e-5


@both_widths
def test_large_logits_that_differ(classes):
    logits, target = randn(3, classes, scale=8) + 1e8, labels(3, classes)
    oracle.check_cross_entropy(logits, target, logit_scale=0.3)
    found, expected = (
        stats(x, target, temperature=7.0) for stats, x in [(token_stats, logits), (oracle.token_stats, logits.double())]
    )
    oracle.assert_value(found.log_probs, expected[0])
    oracle.assert_value(found.logsumexp, expected[1])


@both_widths
def test_a_divergence_between_large_offsets(classes):
    logits, teacher = randn(3, classes, scale=16) + 1e7, randn(3, classes, scale=16) - 3e7
    expected = oracle.divergence(logits.double(), teacher.double(), temperature=9.0)
    oracle.assert_value(divergence(logits, teacher, temperature=9.0), expected)
