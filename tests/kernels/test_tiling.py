"""The tilings cover every row, and keep the shape that was timed."""

import pytest

from crossent_triton.kernels import tiling
from crossent_triton.kernels.tiling import LINE, PART, STREAMING, Machine, lag_of, narrow_tiling, wide_tiling

pytestmark = pytest.mark.host
WIDTHS = sorted({*range(1025, 300000, 997), *(2**n + d for n in range(11, 23) for d in (-64, -8, -1, 0, 1, 7, 8))})


@pytest.mark.parametrize(("itemsize", "warp_size"), [(2, 32), (4, 32), (2, 64)])
@pytest.mark.parametrize(("whole_rows", "part"), [(False, PART), (True, STREAMING)])
def test_wide_rows_are_covered(itemsize, warp_size, whole_rows, part):
    for classes in WIDTHS:
        for ragged in {True, classes % LINE > 0}:
            t = wide_tiling(classes, itemsize, ragged, whole_rows, part, warp_size)
            assert t.parts * t.steps * t.blocks * t.lanes * t.vector >= classes + (LINE - 1) * ragged
            assert t.lanes >= max(3 * t.vector, t.parts)  # the edge block's three vectors, and a thread for each word
            assert (t.parts == 1 or not whole_rows) and t.blocks <= 8


def test_vocabularies_get_four_warps_of_four_vectors():
    for classes in range(32000, 262145, 101):
        t = wide_tiling(classes, 2, True, False, PART, 32)
        assert (t.warps, t.blocks, t.steps) == (4, 4, 1)


@pytest.mark.parametrize("l2_mib", [4, 6, 40, 50, 126])
def test_the_lag_is_two_rows_or_more_and_fits_l2(l2_mib):
    for classes in (32000, 128256, 262144):
        t = wide_tiling(classes, 2, False, False, PART, 32)
        lag = lag_of(t, 2, Machine(90, 32, 132, l2_mib << 20))
        assert lag >= 2 * t.parts and lag * 8192 <= min(4, l2_mib / 4) * 2**20
        assert l2_mib < 40 or lag * 8192 == 4 * 2**20


def test_narrow_rows_are_covered_and_share_a_program():
    for classes in range(tiling.NARROW_CLASSES + 1):
        for adjacent, operands, stores in ((True, 1, True), (True, 2, False), (False, 1, True)):
            t = narrow_tiling(classes, 2 if adjacent and classes % 2 == 0 else 1, adjacent, operands, stores, False, 32)
            assert t.steps * t.blocks * t.width >= classes and t.lanes >= 4
