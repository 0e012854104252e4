"""The passes over a head's matrices agree with PyTorch, on matrices that span several of a GPU's blocks."""

import math

import pytest
import torch
import torch.nn.functional as F

from crossent_triton.core import plain
from crossent_triton.core.backend import kernels
from crossent_triton.kernels.arguments import Corrections
from crossent_triton.linear.backward.fp8 import has_fp8

from ..oracle import DEVICE, randn, relative_error

triton = pytest.importorskip("triton")


@pytest.fixture
def both(launches, monkeypatch):
    """The kernels, and the plain functions. The interpreter would otherwise take each matrix as one block."""
    ours = kernels("matrix")
    monkeypatch.setattr(ours, "INTERPRETED", triton.language.constexpr(False))
    monkeypatch.setattr(ours, "BLOCK", ours.GPU_BLOCK)
    monkeypatch.setattr(ours, "SIDE", ours.GPU_SIDE)
    return ours, plain.matrix


def test_scaling_rows_into_another_order(both):
    values, scale, order = randn(9, 600), randn(9), torch.randperm(12, device=DEVICE)[:9]
    outs = [values.new_zeros((12, 600), dtype=torch.bfloat16) for _ in both]
    for backend, out in zip(both, outs, strict=True):
        backend.scale_rows(out, values, scale, order)
    assert torch.equal(*outs)


def test_the_extremes_of_long_rows(both):
    matrix = randn(3, 9000, dtype=torch.bfloat16)
    matrix[[0, 1, 2], [0, 4096, 8999]], matrix[[0, 1, 2], [8999, 4095, 0]] = 50, -50
    assert both[0].extremes(matrix).tolist() == [[0, 8999], [4096, 4095], [8999, 0]]


@pytest.mark.skipif(not has_fp8(torch.device(DEVICE)), reason="this GPU has no fp8")
@pytest.mark.parametrize("dtype", [torch.float8_e5m2, torch.float8_e4m3fn])
def test_the_cast_rounds_as_pytorch_does(both, dtype):
    matrix = (randn(137, 300) * torch.logspace(-7, 1.5, 300, device=DEVICE)).bfloat16()
    scales = randn(137).abs().clamp(max=1), randn(137).clamp(-1, 1)
    ours, theirs = (backend.cast(matrix, dtype, *scales) for backend in both)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(ours[:2], theirs[:2], strict=True))
    torch.testing.assert_close(ours[2:], theirs[2:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("adds", [False, True])
def test_correcting_a_product(both, adds):
    """Some rows have several exact terms and some have none. The last term is past the last row."""
    rows, sources = (torch.tensor(each, device=DEVICE) for each in ([0, 3, 3, 3, 4, 8, 9], [1, 0, 2, 4, 4, 3, 0]))
    corrections = Corrections(randn(9), randn(600), randn(9), randn(600), rows, sources, randn(7), randn(5, 600))
    product, before = randn(16, 608), randn(9, 600)
    outs = [before.clone() for _ in both]
    for backend, out in zip(both, outs, strict=True):
        backend.correct(out, product, corrections, adds)
    torch.testing.assert_close(*outs, rtol=1e-5, atol=1e-4)


def ragged(rows, columns, dtype, layout):
    """A matrix whose storage has NaN between its rows, or is transposed."""
    if layout == "transposed":
        return randn(columns, rows, dtype=dtype).t()
    return F.pad(randn(rows, columns, dtype=dtype), (0, -columns % 64 * (layout == "padded")), value=math.nan)[
        :, :columns
    ]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    ("dtype", "layout", "centred"),
    [(torch.bfloat16, "padded", False), (torch.float16, "tight", False), (torch.float32, "transposed", True)],
    ids=str,
)
def test_moments(dtype, layout, centred, transposed, launches, monkeypatch):
    monkeypatch.setattr(kernels("matrix"), "MOMENTS_TERMS", 128)  # so that sums are split
    matrix, summed = ragged(150, 203, dtype, layout), 150 if transposed else 203
    first, second, scale = randn(summed, 25) * 1e-9, randn(summed, 3).abs(), randn(150) * 1e-8
    centre = randn(203) if centred else None
    found = kernels("matrix").moments(matrix, first, second, centre=centre, scale=scale, transposed=transposed)
    values = matrix.double() - (centre if centred else 0)
    sides = [each.t() if transposed else each for each in (values, (values * scale[:, None]).square())]
    assert all(relative_error(a, b @ c.double()) < 5e-3 for a, b, c in zip(found, sides, (first, second), strict=True))


@pytest.mark.parametrize("layout", ["padded", "transposed"])
@pytest.mark.parametrize("along", ["rows", "columns"])
def test_gather(along, layout, launches):
    matrix, index = ragged(150, 203, torch.bfloat16, layout), torch.randint(150, (70,), device=DEVICE)
    options = {"rows": index, "centre": randn(203), "scale": randn(70)} if along == "rows" else {"columns": index}
    found, expected = (torch.full((192, 256), math.nan, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    kernels("matrix").gather(found, matrix, **options)
    plain.matrix.gather(expected, matrix, **options)
    assert torch.equal(found, expected) and found[:70, :70].any()
