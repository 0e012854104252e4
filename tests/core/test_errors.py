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
        ({"process_group": "tp"}, TypeError, "process_group must be a ProcessGroup"),
        *[({name: None}, TypeError, name) for name in ("z_loss", "label_smoothing", "logit_scale", "ignore_index")],
        ({"softcap": 1e39}, ValueError, "softcap"),
        ({"softcap": 1e25, "logit_scale": 1e-25}, ValueError, "logit_scale, softcap"),
        ({"softcap": [30.0]}, TypeError, "softcap"),
        ({"reduction": None}, ValueError, "reduction"),
        ({"inplace": "no"}, TypeError, "inplace"),
        ({"input": torch.zeros(4, 8).to_sparse()}, TypeError, "input must be a dense"),
        ({"token_weight": torch.ones(3)}, ValueError, "token_weight"),
        ({"token_weight": torch.ones(4, requires_grad=True)}, ValueError, "token_weight gets no gradient"),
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
        *[({"max_workspace_bytes": each}, TypeError, "max_workspace_bytes") for each in (math.inf, math.nan, "1GB")],
        ({"shift": -1}, ValueError, "shift"),
        ({"shift": 1.5}, TypeError, "shift"),
        ({"shift": 1, "target": torch.zeros(4, 8)}, ValueError, "shift"),
        ({"linear_weight": torch.zeros(0)}, ValueError, "ZeRO-3.*LinearCrossEntropyLoss"),
        ({"vocab_size": 9}, ValueError, "vocab_size"),
        ({"vocab_size": 0}, ValueError, "vocab_size"),
        ({"vocab_size": 5, "weight": torch.ones(8)}, ValueError, r"weight must have shape \[5\]"),
        ({"backward_dtype": torch.bfloat16}, ValueError, "backward_dtype"),
        ({"options": {"chunk": 4}}, TypeError, "options"),
        ({"reduction": None}, ValueError, "reduction"),
    ],
)
def test_linear_arguments(change, error, message):
    arguments = {"input": torch.zeros(4, 3), "linear_weight": torch.zeros(8, 3), "target": torch.zeros(4).long()}
    with pytest.raises(error, match=message):
        ct.linear_cross_entropy(**{**arguments, **change})


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"beta": 1.5}, ValueError, "beta"),
        ({"beta": -0.1}, ValueError, "beta"),
        ({"temperature": torch.ones(4)}, TypeError, "temperature"),
        ({"mask": torch.ones(4)}, TypeError, "mask"),
        ({"mask": torch.ones(3, dtype=torch.bool)}, ValueError, "mask"),
        ({"target_weight": 0.5}, ValueError, "target_weight needs a target"),
        ({"target": torch.zeros(4, 8)}, TypeError, "class indices"),
        ({"target": torch.full((4,), 8)}, IndexError, "out of bounds"),
        ({"teacher_softcap": 0}, ValueError, "teacher_softcap"),
    ],
)
def test_divergence_arguments(change, error, message):
    with pytest.raises(error, match=message):
        ct.divergence(torch.zeros(4, 8), torch.zeros(4, 8), **change)
    with pytest.raises(error, match=message):
        ct.linear_divergence(torch.zeros(4, 3), torch.zeros(8, 3), torch.zeros(4, 5), torch.zeros(8, 5), **change)


def test_teachers_of_the_wrong_shape():
    hidden, head = torch.zeros(4, 3), torch.zeros(8, 3)
    with pytest.raises(ValueError, match="teacher_logits"):
        ct.divergence(torch.zeros(4, 8), torch.zeros(4, 9))
    with pytest.raises(ValueError, match="pass vocab_size"):
        ct.linear_divergence(hidden, head, hidden, torch.zeros(9, 3))
    with pytest.raises(ValueError, match="teacher_weight has only 6"):
        ct.linear_divergence(hidden, head, hidden, head[:6], vocab_size=7)
    with pytest.raises(ValueError, match="teacher_input"):
        ct.linear_divergence(hidden, head, hidden[:3], head)


@on_cpu
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"target": torch.tensor([[0, -1]] * 2)}, IndexError, "out of bounds"),
        ({"target": torch.tensor([[0, 8]] * 2)}, IndexError, "out of bounds"),
        ({"support": torch.tensor([[0, -2]] * 2)}, IndexError, "support"),
        ({"support": torch.zeros(2, dtype=torch.int64)}, ValueError, "support"),
        ({"temperature": torch.tensor([1.0, 0.0])}, ValueError, "temperature"),
        ({"temperature": torch.ones(3)}, ValueError, "temperature"),
        ({"temperature": torch.ones(2, requires_grad=True)}, ValueError, "temperature gets no gradient"),
    ],
)
def test_token_stats_arguments(change, error, message):
    arguments = {"target": torch.zeros(2, dtype=torch.int64), **change}
    with pytest.raises(error, match=message):
        ct.token_stats(torch.zeros(2, 8), **arguments)
    with pytest.raises(error, match=message):
        ct.linear_token_stats(torch.zeros(2, 3), torch.zeros(8, 3), **arguments)


def test_modules_refuse_when_they_are_made():
    for change in (
        {"shift": -1},
        {"max_workspace_bytes": "1GB"},
        {"process_group": "tp"},
        {"z_loss": None},
        {"vocab_size": 9},
    ):
        with pytest.raises((TypeError, ValueError), match=next(iter(change))):
            ct.LinearCrossEntropyLoss(3, 8, **change)
    with pytest.raises(ValueError, match="normalizer"):
        ct.CrossEntropyLoss(reduction="sum", normalizer=torch.ones(()))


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
@pytest.mark.parametrize(("classes", "label"), [*((8, label) for label in BAD_LABELS), (1101, 1101), (1101, 2**32 + 1)])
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
    assert result.returncode and 1 <= (result.stdout + result.stderr).count("neither a class index") <= 3
