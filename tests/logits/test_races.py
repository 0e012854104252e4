"""Programs that wait for each other at the same time. The emulator shuffles their warps; on a GPU this is a stress.

Each test here stands for a rule of `kernels/row/board.py`, and fails in the emulator when that rule is broken.
"""

import pytest
import torch

from crossent_triton import cross_entropy
from crossent_triton.kernels import tiling, triton_internals

from ..oracle import check_cross_entropy, labels, leaf, randn
from .tilings import logits_in_a_part

pytestmark = [pytest.mark.compiled, pytest.mark.usefixtures("launches")]
# More words than a warp polls, and few enough that a poll of just these would be narrower than the block.
PARTS = 38
SEEDS = range(8)


def check_shuffled(monkeypatch, patience):
    """With no lag, every program waits for its own row. Whatever comes of the waits, no bit may change."""
    classes = PARTS * logits_in_a_part(torch.float32)
    logits, target = randn(3, classes), labels(3, classes)
    expected_loss, expected_gradient = check_cross_entropy(logits, target)

    tilings = []
    monkeypatch.setattr(tiling, "lag_of", lambda chosen, *rest: tilings.append(chosen) or 0)
    monkeypatch.setattr(tiling, "PATIENCE", patience)
    triton_internals.launchers.clear()
    monkeypatch.setenv("PTXRUN_ORDER", "random")
    monkeypatch.setenv("PTXRUN_RESIDENT", str(PARTS + 2))  # a whole row, so that waits can succeed
    for seed in SEEDS:
        monkeypatch.setenv("PTXRUN_SEED", str(seed))
        loss = cross_entropy(ours := leaf(logits), target)
        loss.backward()
        assert torch.equal(loss, expected_loss) and torch.equal(ours.grad, expected_gradient), f"seed {seed}"
    assert tilings and all(each.parts == PARTS for each in tilings), "the row is not cut as intended"


def test_every_warp_merges_the_same_copy_of_a_word(monkeypatch):
    """If two warps each loaded a word, one could see it posted and end the wait, and the other merge a stale copy."""
    check_shuffled(monkeypatch, patience=tiling.PATIENCE)


def test_the_warps_of_a_program_give_up_together(monkeypatch):
    """If each warp read FAILED for itself, some would leave the loop while the others waited at its barriers."""
    check_shuffled(monkeypatch, patience=20)
