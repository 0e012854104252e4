"""The head on a card without tensor descriptors: its values, and the machine code that gave them.

PTXRUN_ARCH=86 make emulate ARGS=tests/linear/test_pointer_loads.py
"""

import re

import pytest
import torch
import torch.nn.functional as F
import triton

from crossent_triton import linear_token_stats
from crossent_triton.kernels import tiling as table

from .. import oracle
from ..oracle import DEVICE, leaf, relative_error
from .plans import force, this_arch
from .test_compiled_head import uneven_tiles
from .test_epilogue import ROUNDING, check

pytestmark = pytest.mark.emulated
# Long enough that the compiler leaves the matmul a loop, as for any real model. Its last step is ragged.
HIDDEN = 520


@pytest.fixture
def tiling():
    found = table.matmul_tiling(this_arch(), HIDDEN)
    if found.descriptors:
        pytest.skip("this card has tensor descriptors")
    return found


@pytest.fixture
def launched():
    from .. import ptxrun

    with ptxrun.record() as launches:
        yield launches


def assert_good_machine_code(launched, tiling, spilled_bytes=0):
    """The emulator itself refuses a kernel that needs more shared memory than the card has."""
    matmuls = [each for each in launched if each.name == "head_kernel"]
    assert matmuls and [each.name for each in launched if each.kernel.resources[1] > spilled_bytes] == []
    for launch in matmuls:
        ptx = launch.kernel.ptx
        assert set(re.findall(r"cp\.async\.c\S+ .*?\], (\w+)", ptx)) == {"0x10"}  # the bytes of each copy
        narrow_stores = [each for each in re.findall(r"st\.global\S*", ptx) if each != "st.global.v4.b32"]
        assert len(narrow_stores) <= 5  # one for each field of a record
        # A step waits only for its own operands, and leaves the loads of later steps under way.
        blocks = re.split(r"\n\$L__BB\w+:", ptx)
        (loop,) = (each for each in blocks if "mma.sync" in each)
        assert "cp.async.cg" in loop and int(re.search(r"cp\.async\.wait_group\s+(\d+)", loop)[1]) >= tiling.stages - 2
        assert launch.blocks_per_sm * launch.warps >= 8


def test_a_loss_whose_logits_are_made_again(tiling, launched, monkeypatch):
    force(monkeypatch, "recompute", rows=2 * tiling.rows, columns=5 * tiling.columns)
    check(*uneven_tiles(tiling, HIDDEN), reduction="none")
    assert_good_machine_code(launched, tiling)


def test_every_option_on_an_fp32_head_with_the_same_bits_in_any_batch(tiling, launched, monkeypatch):
    force(monkeypatch, "keep", rows=2 * tiling.rows, columns=2 * tiling.columns)
    *tensors, target = uneven_tiles(tiling, HIDDEN)
    ours, exact = [leaf(each.float()) for each in tensors], [oracle.double(each) for each in tensors]
    temperature = torch.linspace(0.5, 1, len(target), device=DEVICE)

    @torch.autocast(DEVICE, torch.bfloat16)
    def stats_of(rows, **wanted):
        options = {"linear_bias": ours[2], "softcap": 60.0, "temperature": temperature[rows], **wanted}
        return linear_token_stats(ours[0][rows], ours[1], target[rows], **options)

    found = stats_of(slice(None), entropy=True, argmax=True)
    *expected, argmax = oracle.token_stats(F.linear(*exact), target, softcap=60.0, temperature=temperature)
    oracle.assert_value(torch.stack(found[:3]), torch.stack(expected))
    assert torch.equal(found.argmax, argmax) and expected[0].min() < -45
    gradients = torch.autograd.grad(found.log_probs.sum(), ours), torch.autograd.grad(expected[0].sum(), exact)
    assert all(relative_error(a, b) < ROUNDING for a, b in zip(*gradients, strict=True))
    some = torch.tensor([len(target) - 1, 7, 50, 131], device=DEVICE)
    assert torch.equal(stats_of(some, entropy=True, argmax=True).log_probs, found.log_probs[some])
    is_known_to_spill = this_arch() == 120 and triton.__version__.startswith("3.6.")  # with all options at once
    assert_good_machine_code(launched, tiling, spilled_bytes=32 * is_known_to_spill)
