"""Bad input gets an error that names the cause, with nothing overwritten."""

import math
import subprocess
import sys

import pytest
import torch

import crossent_triton as ct
from crossent_triton.core import checks

from ..conftest import INTERPRETED
from ..oracle import DEVICE, labels, leaf, randn, tensor

on_cpu = pytest.mark.skipif(DEVICE != "cpu", reason="on a GPU this is a device-side assert")
BAD_LABELS = [8, -1, 2**32 + 1]


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"input": torch.zeros(4, 8, dtype=torch.int64)}, TypeError, "input"),
        ({"input": torch.zeros(())}, ValueError, "input"),
        ({"input": [[0.0]]}, TypeError, "input"),
        ({"target": torch.zeros(5, dtype=torch.int64)}, ValueError, r"target must have shape \[4\]"),
        ({"target": torch.zeros(4)}, ValueError, "target of probabilities"),
        ({"target": torch.zeros(4, dtype=torch.bool)}, TypeError, "target"),
        ({"target": torch.zeros(4, dtype=torch.int64, device="meta")}, ValueError, "device"),
        ({"target": torch.zeros(4, 8), "ignore_index": 0}, ValueError, "ignore_index"),
        ({"ignore_index": 0.5}, TypeError, "ignore_index"),
        ({"weight": torch.ones(7)}, ValueError, "weight"),
        ({"weight": torch.ones(8, requires_grad=True)}, ValueError, "weight"),
        ({"reduction": "avg"}, ValueError, "reduction"),
        ({"label_smoothing": -0.1}, ValueError, "label_smoothing"),
        ({"label_smoothing": 1.1}, ValueError, "label_smoothing"),
        ({"logit_scale": 0.0}, ValueError, "logit_scale"),
        ({"logit_scale": torch.ones((), requires_grad=True)}, TypeError, "logit_scale"),
        ({"softcap": 0.0}, ValueError, "softcap"),
        ({"softcap": math.inf}, ValueError, "softcap"),
        ({"z_loss": math.nan}, ValueError, "z_loss"),
        ({"normalizer": -1}, ValueError, "normalizer"),
        ({"normalizer": torch.ones(2)}, ValueError, "normalizer"),
        ({"normalizer": 3, "reduction": "sum"}, ValueError, "normalizer"),
        ({"vocab_start": 0}, ValueError, "process_group"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_cross_entropy_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ct.cross_entropy(**{"input": torch.zeros(4, 8), "target": torch.zeros(4, dtype=torch.int64), **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"linear_weight": torch.zeros(3, 8)}, ValueError, "linear_weight"),
        ({"linear_weight": torch.zeros(8, 3).half()}, TypeError, "one dtype"),
        ({"linear_bias": torch.zeros(3)}, ValueError, "linear_bias"),
        ({"target": torch.zeros(4, 7)}, ValueError, "target of probabilities"),
        ({"logits_dtype": torch.bfloat16}, ValueError, "logits_dtype"),
        ({"max_workspace_bytes": 100}, ValueError, r"at least \d+"),
    ],
)
def test_linear_arguments(change, error, message):
    arguments = {"input": torch.zeros(4, 3), "linear_weight": torch.zeros(8, 3), "target": torch.zeros(4).long()}
    with pytest.raises(error, match=message):
        ct.linear_cross_entropy(**{**arguments, **change})


def test_other_arguments(monkeypatch):
    with pytest.raises(ValueError, match="temperature"):
        ct.token_stats(randn(2, 3), labels(2, 3), temperature=0)
    with pytest.raises(ValueError, match="pos_weight"):
        ct.binary_cross_entropy_with_logits(randn(2, 3), randn(2, 3), pos_weight=randn(2))
    with pytest.raises(ValueError, match="target"):
        ct.binary_cross_entropy_with_logits(randn(2, 3), randn(3))
    with pytest.raises(ValueError, match="softcap"):
        ct.CrossEntropyLoss(softcap=-1.0)
    monkeypatch.setenv("CROSSENT_BACKEND", "cuda")
    with pytest.raises(ValueError, match="CROSSENT_BACKEND"):
        ct.cross_entropy(randn(2, 3), labels(2, 3))


@on_cpu
@pytest.mark.parametrize("label", BAD_LABELS)
@pytest.mark.parametrize("choice", ["", "torch"])
def test_bad_label_on_the_cpu(label, choice, monkeypatch):
    if choice:
        monkeypatch.setenv("CROSSENT_BACKEND", choice)
    logits, target = leaf(randn(2, 8)), tensor([0, label])
    before = logits.detach().clone()
    for call in (
        lambda: ct.cross_entropy(logits, target),
        lambda: ct.cross_entropy(logits, target, inplace=True),
        lambda: ct.token_stats(logits, target),
        lambda: ct.linear_cross_entropy(logits, randn(8, 8), target),
    ):
        with pytest.raises(IndexError, match=f"{label} is out of bounds"):
            call()
    assert torch.equal(logits, before)


@on_cpu
@pytest.mark.parametrize(("classes", "label"), [*((8, label) for label in BAD_LABELS), (1001, 1001), (1001, 2**32 + 1)])
def test_bad_label_inside_the_kernel(classes, label, monkeypatch, launches):
    """As on a GPU, where the host does not look. The interpreter skips asserts, which leaves the NaN behind them."""
    monkeypatch.setattr(checks, "check_label_range", lambda *arguments: None)
    logits, weight, target = leaf(randn(2, classes)), randn(classes).abs(), tensor([0, label])
    for call in (
        lambda: ct.cross_entropy(logits, target, weight),
        lambda: ct.linear_cross_entropy(randn(2, 8), randn(classes, 8), target),
    ):
        if INTERPRETED:
            assert call().isnan()
        else:
            with pytest.raises(RuntimeError, match="neither a class index nor ignore_index"):
                call()


@pytest.mark.gpu
def test_bad_label_on_a_gpu():
    """In a process of its own, because the assert ends the CUDA context."""
    script = (
        "import torch, crossent_triton as c; c.cross_entropy(torch.zeros(1, 8).cuda(), torch.tensor([8]).cuda()).item()"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode and "neither a class index" in result.stdout + result.stderr
