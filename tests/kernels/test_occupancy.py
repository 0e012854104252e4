"""How many programs fit a multiprocessor, and that the verifying launch is one wave of them."""

import pytest
import torch

from crossent_triton import binary_cross_entropy_with_logits, cross_entropy
from crossent_triton.kernels.occupancy import Capacity, resident_programs

from ..oracle import DEVICE, labels, leaf, randn

H100, RTX_4090, MI300 = Capacity(90, 64, 227 * 1024), Capacity(89, 48, 99 * 1024), Capacity("gfx942", 32, 64 * 1024)


@pytest.mark.host
@pytest.mark.parametrize(
    ("capacity", "warps", "registers", "shared_bytes", "expected"),
    [
        (H100, 4, 32, 0, 16),
        (H100, 4, 40, 16, 12),
        (H100, 4, 41, 16, 10),
        (H100, 4, 56, 16, 9),
        (H100, 4, 235, 0, 2),
        (H100, 1, 32, 0, 32),
        (H100, 1, 80, 0, 24),
        (H100, 4, 32, 113 * 1024, 2),
        (H100, 4, 32, 113 * 1024 + 128, 1),
        (RTX_4090, 4, 32, 0, 12),
        (RTX_4090, 1, 32, 0, 24),
        (MI300, 4, 48, 0, 8),
        (MI300, 4, 100, 0, 4),
        (MI300, 4, 48, 32 * 1024, 2),
    ],
)
def test_the_scarcest_resource_decides(capacity, warps, registers, shared_bytes, expected):
    assert resident_programs(capacity, warps, registers, shared_bytes) == expected


@pytest.mark.compiled
@pytest.mark.parametrize("binary", [False, True])
def test_the_verifying_launch_is_one_wave(binary, monkeypatch):
    from crossent_triton.kernels import triton_internals as internals

    one_multiprocessor = internals.machine_of(torch.device(DEVICE))._replace(multiprocessors=1)
    monkeypatch.setattr(internals, "machine_of", lambda device: one_multiprocessor)
    grids, launch = [], internals.Launcher.__call__

    def recording(launcher, programs, *arguments):
        launch(launcher, programs, *arguments)
        grids.append((programs, launcher.compiled))

    monkeypatch.setattr(internals.Launcher, "__call__", recording)
    logits = leaf(randn(4, 32000, dtype=torch.bfloat16))
    if binary:
        binary_cross_entropy_with_logits(logits, logits.detach().sigmoid()).backward()
    else:
        cross_entropy(logits, labels(4, 32000)).backward()
    programs, compiled = grids[-1]
    capacity = internals.capacity_of(logits.device)
    assert programs == resident_programs(capacity, 4, compiled.n_regs, compiled.metadata.shared)
    assert 1 < programs < 32 and capacity.warps >= 16 and capacity.shared_bytes >= 64 * 1024
