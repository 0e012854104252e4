"""What only a GPU's library does, as far as a stand-in can show it."""

from types import SimpleNamespace

import pytest
import torch

from crossent_triton import binary_cross_entropy_with_logits, linear_cross_entropy
from crossent_triton.core import backend
from crossent_triton.linear import matmul

from .. import oracle
from ..oracle import leaf, randn
from .test_linear import operands

pytestmark = pytest.mark.host


def watch_matmuls(monkeypatch, note):
    """Calls `note` with the output of each matmul, as it is about to run."""

    def watched(function):
        return lambda *arguments, **keywords: (
            note(keywords.get("out", arguments[0])) or function(*arguments, **keywords)
        )

    for module, name in ((torch, "mm"), (torch, "addmm"), (matmul, "matmul_in_fp32_blocks")):
        monkeypatch.setattr(module, name, watched(getattr(module, name)))


LOOSENING_FLAGS = {
    torch.bfloat16: ["allow_bf16_reduced_precision_reduction"],
    torch.float16: ["allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"],
}


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_matmul_is_asked_for_a_third_dtype(reduction, monkeypatch):
    """cuBLAS writes the operands' dtype or fp32."""
    seen = set()
    watch_matmuls(monkeypatch, lambda out: seen.add(out.dtype))
    hidden, head, _, target = operands(dtype=torch.float16)
    with torch.autocast(oracle.DEVICE, torch.bfloat16):
        loss = linear_cross_entropy(leaf(hidden), leaf(head), target, reduction=reduction)
    loss.sum().backward()
    assert seen and torch.float16 not in seen


@pytest.mark.parametrize("dtype", LOOSENING_FLAGS)
def test_no_matmul_runs_with_a_flag_that_sums_in_half_precision(dtype, monkeypatch, request):
    def flags():
        return [getattr(torch.backends.cuda.matmul, name) for name in LOOSENING_FLAGS[dtype]]

    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", False))
    seen = []
    watch_matmuls(monkeypatch, lambda out: seen.append(flags()))
    hidden, head, _, target = operands(dtype=dtype)
    loss = linear_cross_entropy(leaf(hidden), leaf(head), target)
    assert all(flags())
    loss.backward()
    assert len(seen) >= 3 and not any(map(any, seen)) and all(flags())


@pytest.mark.parametrize(
    ("message", "expected"), [(None, True), ("only supported for CUDA devices with compute capability 8.0", False)]
)
def test_the_library_is_asked_whether_it_has_an_fp32_result(message, expected, monkeypatch):
    def mm(*arguments):
        if message:
            raise RuntimeError(message)

    monkeypatch.setattr(matmul, "torch", SimpleNamespace(zeros=lambda *a, **k: None, mm=mm, float32=None))
    assert matmul.has_fp32_result.__wrapped__(torch.device("cuda"), torch.bfloat16) == expected


@pytest.mark.parametrize(
    ("capability", "expected"), [((6, 1), False), ((7, 0), False), ((7, 5), True), ((12, 0), True)]
)
def test_a_card_too_old_for_triton_gets_plain_pytorch(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.version, "hip", None)
    assert backend.triton_supports.__wrapped__(torch.device("cuda")) == expected


def test_half_precision_weights_are_widened_on_the_plain_path(monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    logits, target, small = randn(50), randn(50).sigmoid(), (randn(50).abs() / 100).bfloat16()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(
        logits.double(), target.double(), pos_weight=small.double()
    )
    oracle.assert_value(binary_cross_entropy_with_logits(logits, target, pos_weight=small), expected, 1e-6)
