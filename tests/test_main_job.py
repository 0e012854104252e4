"""What the project is for, from end to end on compiled kernels: the README's example, and a fine-tune in bf16."""

import pytest
import torch
import torch.nn.functional as F
import triton

from . import oracle
from .test_docs import ROOT, code_of

pytestmark = pytest.mark.compiled
STEPS = 10


def test_readme_example(launches):
    names = {}
    exec(code_of(ROOT / "README.md"), names)
    hidden, weight = names["hidden"], names["head"].weight
    exact_hidden, exact_weight = oracle.double(hidden), oracle.double(weight)
    (2 * oracle.linear_cross_entropy(exact_hidden, exact_weight, names["target"])).backward()  # it calls backward twice
    assert oracle.relative_error(hidden.grad, exact_hidden.grad) < 1e-5
    assert oracle.relative_error(weight.grad, exact_weight.grad) < 1e-5
    assert "row_kernel" in launches


def test_fine_tune_in_bf16_follows_pytorchs_curve(launches):
    pytest.importorskip("transformers")
    if triton.runtime.driver.active.get_current_target().arch != 90:
        pytest.skip("the head's kernel needs sm_90")
    from bench.fine_tune import FineTune

    theirs, ours = FineTune(patched=False, dtype=torch.bfloat16), FineTune(patched=True, dtype=torch.bfloat16)
    # This model's logits lie near -100. Rounding them to bf16 would move PyTorch's curve more than a fault of ours.
    head = theirs.model.lm_head
    head.forward = lambda hidden: F.linear(hidden.float(), head.weight.float())
    expected, found = theirs.train(STEPS, tokens=16), ours.train(STEPS, tokens=16)
    print(f"PyTorch: {expected}\nours: {found}")
    assert launches.count("head_kernel") >= STEPS
    assert found[0] == pytest.approx(expected[0], abs=1e-4)
    assert found == pytest.approx(expected, abs=0.03)
