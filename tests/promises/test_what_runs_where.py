"""Which calls get the kernels, and what is copied for them, as docs/reference.md says."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import crossent_triton as ct
from crossent_triton.core import backend

from .. import oracle
from ..conftest import record_launches
from ..linear.test_work_and_memory import events_of
from ..oracle import labels, leaf, randn
from .calls import CASES, exact_step, step

pytestmark = pytest.mark.host


@pytest.mark.parametrize(
    ("choice", "has_triton", "interpreted", "expected"),
    [
        ("", True, "0", ["cuda"]),
        ("auto", True, "0", ["cuda"]),
        ("auto", True, "1", ["cuda", "cpu"]),
        ("auto", False, "1", []),
        ("triton", True, "0", ["cuda", "cpu"]),
        ("torch", True, "1", []),
    ],
)
def test_the_devices_that_get_the_kernels(choice, has_triton, interpreted, expected, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", choice)
    monkeypatch.setenv("TRITON_INTERPRET", interpreted)
    monkeypatch.setattr(backend, "HAS_TRITON", has_triton)
    assert [name for name in ("cuda", "cpu") if backend.device_uses_kernels(torch.device(name))] == expected


def test_by_default_other_devices_go_to_pytorch(monkeypatch):
    monkeypatch.delenv("CROSSENT_BACKEND", raising=False)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert not any(backend.device_uses_kernels(torch.device(name)) for name in ("mps", "xpu"))


def test_every_function_runs_without_triton():
    script = f"""
import sys
sys.modules["triton"] = None
from {__package__}.calls import CASES, assert_step, exact_step, step
for name, case in CASES.items():
    assert_step(step(case.ours, tensors := case.tensors()), exact_step(name, tensors))
"""
    environment = {**os.environ, "CROSSENT_BACKEND": "auto"}
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], env=environment, check=True)


def test_any_card_of_amds_gets_the_kernels(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (6, 0))
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert backend.triton_supports.__wrapped__(torch.device("cuda"))


@pytest.mark.parametrize("name", CASES)
def test_float64_goes_to_pytorch_and_stays_float64(name, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "triton")
    launched, tensors = record_launches(monkeypatch), CASES[name].tensors(dtype=torch.float64)
    torch.testing.assert_close(step(CASES[name].ours, tensors), exact_step(name, tensors), rtol=1e-12, atol=1e-12)
    assert launched == []


def test_class_weights_that_need_a_gradient_go_to_pytorch(monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "triton")
    launched, logits, target = record_launches(monkeypatch), randn(4, 9), randn(4, 9).softmax(1)
    weight = leaf(randn(9).abs())
    exact = oracle.double(weight)
    ct.cross_entropy(logits, target, weight).backward()
    F.cross_entropy(logits.double(), target.double(), exact).backward()
    oracle.assert_gradient(weight.grad, exact.grad)
    assert launched == []


@pytest.mark.parametrize(
    ("make", "copied"),
    [
        (lambda: randn(3, 1200)[:, 3:1104], False),
        (lambda: randn(2, 1024, 2, 2), False),
        (lambda: randn(2, 1025, 2, 2), True),
        (lambda: randn(2, 3, 3, 40)[:, 1:, 1:].movedim(-1, 1), True),
    ],
    ids=["offset rows", "image", "wide image", "three strides"],
)
def test_logits_are_copied_only_where_the_kernels_cannot_read_them(make, copied, launches):
    logits = make()
    target, losses = labels(logits[:, 0].shape, 40), []
    events = events_of(lambda: losses.append(ct.cross_entropy(logits, target)), record_shapes=True)
    sizes = [torch.Size(event.input_shapes[0]).numel() for event in events if event.name == "aten::clone"]
    assert (logits.numel() in sizes) == copied
    oracle.assert_value(losses[0], F.cross_entropy(logits.double(), target))
