"""The launch table covers every row, and keeps its promises at every width."""

import pytest

from crossent_triton.kernels import tiling
from crossent_triton.kernels.tiling import CLUSTERED, SINGLE_BLOCK, STREAMING, Machine, narrow_tiling, wide_tiling

pytestmark = pytest.mark.host
WIDTHS = sorted({*range(513, 300000, 997), *(2**n + d for n in range(10, 21) for d in (-8, -1, 0, 1, 7, 8, 15))})


@pytest.mark.parametrize("tuning", [CLUSTERED, SINGLE_BLOCK, STREAMING])
@pytest.mark.parametrize(("itemsize", "operands", "warp_size"), [(2, 1, 32), (4, 3, 32), (2, 2, 64)])
def test_wide_rows_are_covered_and_unmasked_runs_are_inside(tuning, itemsize, operands, warp_size):
    for classes in WIDTHS:
        t = wide_tiling(classes, itemsize, operands, tuning, warp_size)
        bodies = [(classes - head) // t.vector * t.vector for head in range(t.vector)]
        assert (t.streamed + t.held) * t.stride >= max(bodies) and t.streamed % t.step == 0
        assert (t.streamed + t.whole) * t.stride <= min(bodies)
        assert t.lanes >= 3 * t.vector  # the edge block's three parts


def test_narrow_rows_are_covered():
    for classes in range(tiling.NARROW_CLASSES + 1):
        for t in (narrow_tiling(classes, 2, True, 32), narrow_tiling(classes, 4, False, 32)):
            assert (t.streamed + t.whole) * t.stride <= classes <= (t.streamed + t.held) * t.stride


def test_second_reading_is_small_in_a_cluster_and_fits_l2_without():
    for classes in [*range(32000, 262144, 101), 152064, 262144]:
        t = wide_tiling(classes, 2, 1, CLUSTERED, 32)
        assert t.streamed * t.stride <= (0 if classes <= 152064 else 0.49 * classes)
        t = wide_tiling(classes, 2, 1, SINGLE_BLOCK, 32)
        for machine in (Machine(32, 108, 40 << 20, False), Machine(32, 132, 50 << 20, False)):
            reread = t.streamed * t.stride * 2
            assert (
                reread * (tiling.programs_within_l2(t, reread, machine) or machine.multiprocessors) <= machine.l2_bytes
            )
