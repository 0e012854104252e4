"""A large logit times a scale. Rounding that product before the peak's is taken off would cost whole nats.

Only compiled code fuses the two steps, so the interpreter could not show it.
"""

import math

import pytest
import torch

from crossent_triton import cross_entropy, divergence, token_stats

from .. import oracle
from ..oracle import labels, leaf, randn

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("launches")]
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
def test_a_divergence_between_large_offsets(classes):
    logits, teacher = randn(3, classes, scale=16) + 1e7, randn(3, classes, scale=16) - 3e7
    expected = oracle.divergence(logits.double(), teacher.double(), temperature=9.0)
    oracle.assert_value(divergence(logits, teacher, temperature=9.0), expected)
