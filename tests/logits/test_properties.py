"""Seeded searches of the argument space for any difference from PyTorch, and PyTorch's own sample inputs."""

import math
import os

import pytest
import torch
import torch.nn.functional as F

import crossent_triton as ct

from .. import oracle
from ..conftest import INTERPRETED
from ..oracle import DEVICE, DTYPES, labels, randn
from .test_binary import check as check_binary

hypothesis = pytest.importorskip("hypothesis")
given, st = hypothesis.given, hypothesis.strategies
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
    # Compiled, nearly every example is a new kernel.
    max_examples=int(os.environ.get("CROSSENT_EXAMPLES", 60 if INTERPRETED else 8)),
)
hypothesis.settings.load_profile("seeded")
pytestmark = pytest.mark.usefixtures("backend")

OPTIONS = st.fixed_dictionaries(
    {"reduction": st.sampled_from(["mean", "sum", "none"])},
    optional={
        "label_smoothing": st.sampled_from([0.1, 1.0]),
        "logit_scale": st.sampled_from([0.1, 2.5]),
        "softcap": st.sampled_from([1.0, 30.0]),
        "z_loss": st.just(0.01),
    },
)
CLASSES = st.one_of(st.integers(1, 40), st.integers(500, 1040), st.integers(1025, 9000), st.integers(9000, 80000))


@st.composite
def laid_out(draw, shape, dtype):
    """Random values in a random order of dimensions, with gaps between rows, off a boundary."""
    order = draw(st.permutations(range(len(shape))))
    strides, extent = [0] * len(shape), 1
    for dim in order:
        strides[dim] = extent
        extent = extent * max(shape[dim], 1) + draw(st.sampled_from([0, 0, 1, 8]))
    offset = draw(st.integers(0, 9))
    return randn(offset + extent, dtype=dtype).as_strided(shape, strides, offset)


@given(data=st.data(), classes=CLASSES, dtype=st.sampled_from(DTYPES), options=OPTIONS, seed=st.integers(0, 99))
def test_cross_entropy(data, classes, dtype, options, seed):
    torch.manual_seed(seed)
    tokens = data.draw(
        st.lists(st.sampled_from([2, 3, 1, 2, 1, 0]), max_size=3 if classes < 600 else 2), label="tokens"
    )
    shape = (*tokens[:1], classes, *tokens[1:])
    logits = data.draw(laid_out(shape, dtype))
    weight = randn(classes).abs() + 0.1 if data.draw(st.booleans(), label="weighted") else None
    if options["reduction"] == "mean" and data.draw(st.booleans(), label="normalized"):
        options["normalizer"] = 3.5
    if data.draw(st.integers(0, 2), label="probabilities") == 2:
        target = data.draw(laid_out(shape, dtype)).abs_().div_(classes).requires_grad_(data.draw(st.booleans()))
    else:
        options["ignore_index"] = data.draw(st.sampled_from([-100, 0, classes]), label="ignore_index")
        target = labels(tuple(tokens), classes, data.draw(st.sampled_from([0, 0.4, 1])), options["ignore_index"])
    upstream, inplace = data.draw(st.sampled_from([1.0, 0.25, -3.0])), data.draw(st.integers(0, 3)) == 3
    # The terms that cancel are the upstream gradient's size times the steepest slope and the heaviest class.
    floor = 1e-6 * abs(upstream) * max(options.get("logit_scale", 1), 1) * 8
    oracle.check_cross_entropy(logits, target, weight, upstream=upstream, inplace=inplace, floor=floor, **options)


@given(data=st.data(), classes=st.sampled_from([3, 1200]), smoothing=st.sampled_from([0.0, 0.1]))
def test_special_values(data, classes, smoothing):
    logits, weight = randn(3, classes), oracle.tensor([0.0, 1.0, 2.0] * (classes // 3))
    places = st.tuples(
        st.integers(0, 2), st.integers(0, 2), st.sampled_from([-math.inf, math.inf, math.nan, -1e30, 80])
    )
    for row, column, value in data.draw(st.lists(places, max_size=4)):
        logits[row, column] = value
    options = {"label_smoothing": smoothing, "reduction": data.draw(st.sampled_from(["mean", "none"]))}
    target = oracle.tensor(data.draw(st.lists(st.integers(0, 2), min_size=3, max_size=3)))
    loss = ct.cross_entropy(logits, target, weight, **options)
    oracle.assert_value(loss, oracle.cross_entropy(logits.double(), target, weight, **options))


@given(data=st.data(), dtype=st.sampled_from(DTYPES), reduction=st.sampled_from(["mean", "sum", "none"]))
def test_binary(data, dtype, reduction):
    shape = tuple(data.draw(st.lists(st.sampled_from([3, 1, 50, 2, 0]), max_size=3)))

    def factor():
        dims = [size if data.draw(st.booleans()) else 1 for size in shape][data.draw(st.integers(0, len(shape))) :]
        return torch.rand(dims).to(DEVICE) * 3 if data.draw(st.booleans()) else None

    target = data.draw(laid_out(shape, dtype)).sigmoid_().requires_grad_(data.draw(st.booleans()))
    check_binary(data.draw(laid_out(shape, dtype)), target, factor(), factor(), reduction)


@pytest.mark.host
@pytest.mark.parametrize("name", ["cross_entropy", "binary_cross_entropy_with_logits"])
def test_pytorch_sample_inputs(name):
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    samples = list(info.sample_inputs(DEVICE, torch.float32, requires_grad=True))
    assert len(samples) > 10
    for sample in samples:
        results = []
        for function in (getattr(ct, name), getattr(F, name)):
            loss = function(sample.input, *sample.args, **sample.kwargs)
            wanted = [each for each in (sample.input, *sample.args) if each.requires_grad]
            results.append((loss, *torch.autograd.grad(loss.sum(), wanted)))
        torch.testing.assert_close(*results, rtol=1e-5, atol=1e-5, equal_nan=True)
