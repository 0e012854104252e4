"""`linear_topk`: the classes of a stable sort, and the log-probabilities and gradients of float64."""

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import linear_topk
from crossent_triton.linear import tokens
from crossent_triton.linear.top_classes import highest_columns

from .. import oracle
from ..oracle import DEVICE, labels, leaf, randn, relative_error
from .plans import always_sample, force

pytestmark = pytest.mark.usefixtures("backend")


def exact_operands(shape=(3, 30), classes=300, hidden=16, dtype=torch.float32):
    """Small integers over powers of two: the logits are exact in fp32, so float64 sees the same ones, and many tie."""
    sizes = (*shape, hidden), (classes, hidden), (classes,)
    return [(randn(*size, scale=3).round() / 4).to(dtype) for size in sizes]


def check(operands, k, tolerance=1e-5, function=linear_topk, mask=None, vocab_size=None, scaling=None, **options):
    ours, exact, scaling = [leaf(each) for each in operands], [oracle.double(each) for each in operands], scaling or {}
    top = function(*ours[:2], k, linear_bias=ours[2], mask=mask, vocab_size=vocab_size, **scaling, **options)
    logits = F.linear(exact[0].nan_to_num(), *exact[1:])[..., :vocab_size]
    expected = oracle.topk(logits, k, mask, **scaling)
    assert torch.equal(top.indices, expected[1])
    oracle.assert_value(top.log_probs, expected[0])
    top.indices.zero_()  # which backward must not notice
    upstream = torch.randn_like(top.log_probs)
    top.log_probs.backward(upstream)
    expected[0].backward(upstream.double())
    assert max(relative_error(a.grad, b.grad) for a, b in zip(ours, exact, strict=True)) < tolerance


@pytest.mark.headline
@pytest.mark.parametrize("strategy", ["keep", "recompute"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 5e-3), (torch.float16, 1e-3)])
def test_every_option(strategy, dtype, tolerance, monkeypatch):
    force(monkeypatch, strategy)
    operands, mask = exact_operands(classes=305, dtype=dtype), labels((3, 30), 5) > 0
    operands[0][~mask] = torch.nan
    scaling = {"temperature": randn(3, 1).abs() + 0.5, "logit_scale": 1.5, "softcap": 9.0}
    check(operands, 7, tolerance, mask=mask, vocab_size=300, scaling=scaling)


@pytest.mark.headline
@pytest.mark.parametrize(("classes", "k"), [(1, 1), (300, 300), (4097, 1), (50257, 64), (70001, 512)])
def test_sizes(classes, k):
    if classes > 1:
        check(exact_operands((3,), classes, dtype=torch.bfloat16), k, 5e-3)
    else:
        assert [each.tolist() for each in linear_topk(*exact_operands((), 1)[:2], k)] == [[0.0], [0]]


ROWS = {
    "all equal": lambda columns: torch.zeros(columns),
    "both zeros": lambda columns: torch.zeros(columns).copysign(torch.randn(columns)),
    "rising": lambda columns: torch.arange(columns) - columns / 2,
    "falling below zero": lambda columns: -torch.arange(columns) * 1e-42,
    "mostly impossible": lambda columns: torch.randn(columns).where(torch.rand(columns) < 10 / columns, -torch.inf),
    "one in each group": lambda columns: (torch.arange(columns) % 37 == 0) * torch.arange(columns, 0.0, -1),
    "one bit apart": lambda columns: 1 + torch.randint(3, (columns,)) * 2.0**-23,
}


@pytest.mark.parametrize(("columns", "k"), [(100, 30), (9001, 100), (40001, 300)])
def test_the_selection_on_hard_rows(columns, k):
    padded = torch.full((len(ROWS) + 1, columns + 63), torch.inf, device=DEVICE)
    matrix = padded[:, :columns].copy_(
        torch.stack([*[row(columns) for row in ROWS.values()], torch.zeros(columns) / 0])
    )
    found = highest_columns(matrix, k)
    assert torch.equal(
        found[:-1], matrix[:-1].cpu().argsort(descending=True, stable=True)[:, :k].sort().values.to(DEVICE)
    )
    # Of a row of NaN, any columns will do that exist.
    assert found[-1].diff().min() > 0 and found[-1].min() >= 0 and found[-1].max() < columns


def test_the_order_is_that_of_the_unrounded_logits():
    head = torch.stack([torch.full((40,), 64.0), torch.arange(40.0) / 1024], 1).to(DEVICE, torch.bfloat16)
    top = linear_topk(head.new_ones(1, 2), head, 3, softcap=1.0)  # which makes them all equal
    assert top.indices.tolist() == [[39, 38, 37]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_confident_token_keeps_its_digits(dtype):
    *operands, bias = exact_operands((4,), dtype=dtype)
    bias[123] = 40
    ours, exact = [leaf(each) for each in operands], [oracle.double(each) for each in operands]
    found = linear_topk(*ours, 5, linear_bias=bias).log_probs[:, 0]
    logits = F.linear(*exact, bias.double())
    expected = -(logits[:, torch.arange(300) != 123].logsumexp(1) - logits[:, 123]).exp().log1p()
    assert relative_error(found, expected) < 1e-4
    found.sum().backward()
    expected.sum().backward()
    assert max(relative_error(a.grad, b.grad) for a, b in zip(ours, exact, strict=True)) < 0.01


def test_while_a_cuda_graph_is_captured_masked_tokens_are_multiplied_too(monkeypatch):
    monkeypatch.setattr(tokens, "is_capturing", lambda tensor: True)
    operands, mask = exact_operands(dtype=torch.bfloat16), labels((3, 30), 3) > 0
    operands[0][~mask] = torch.nan
    check(operands, 4, 5e-3, mask=mask)


def test_no_token_counts():
    check(exact_operands(), 2)
    hidden, head = (leaf(each) for each in exact_operands()[:2])
    top = linear_topk(hidden, head, 2, mask=torch.zeros(3, 30, dtype=torch.bool, device=DEVICE))
    top.log_probs.sum().backward()
    assert (top.indices == -1).all() and not (top.log_probs.any() or hidden.grad.any() or head.grad.any())
    assert linear_topk(hidden[:0], head, 2).indices.shape == (0, 30, 2)


def test_compiled_once_for_any_count_of_tokens():
    torch.compiler.reset()
    compiled = torch.compile(linear_topk, backend="aot_eager", fullgraph=True, dynamic=True)
    for shape, stance in (((3, 30), "default"), ((5, 7), "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            check(exact_operands(shape, dtype=torch.bfloat16), 6, 5e-3, compiled, mask=labels(shape, 3) > 0)


def test_sampled_within_its_tolerance(monkeypatch):
    sampled = always_sample(monkeypatch)
    hidden, head, bias = exact_operands((256,), classes=2048, dtype=torch.bfloat16)
    check((hidden, head, (bias - 3 * torch.arange(1.0, 2049).log().round().to(bias))), 4, 0.03, gradient_tolerance=0.02)
    assert sampled


def test_a_k_that_cannot_be_is_refused():
    hidden, head, _ = exact_operands()
    linear_topk(hidden, head, 2)
    for k, error, message in [
        (0, ValueError, "k must be a count of classes, from 1 to 512"),
        (513, ValueError, "from 1 to 512"),
        (1.5, TypeError, "k must be"),
        (None, TypeError, "k must be"),
        (301, ValueError, "k is 301, but there are only 300 classes"),
    ]:
        with pytest.raises(error, match=message):
            linear_topk(hidden, head, k)
