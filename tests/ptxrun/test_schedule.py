"""Random order, and the races between programs that it must show."""

import pytest
import torch
import triton
import triton.language as tl

from .. import ptxrun

pytestmark = pytest.mark.emulated


@pytest.fixture
def seeds(monkeypatch):
    """Each turn of a loop over this has another random order."""
    monkeypatch.setenv("PTXRUN_ORDER", "random")
    monkeypatch.setenv("PTXRUN_RESIDENT", "8")
    return (monkeypatch.setenv("PTXRUN_SEED", str(seed)) for seed in range(20))


@triton.jit
def take_tickets(counter_ptr, tickets_ptr, ATOMIC: tl.constexpr):
    if ATOMIC:
        ticket = tl.atomic_add(counter_ptr, 1)
    else:
        ticket = tl.load(counter_ptr)
        tl.store(counter_ptr, ticket + 1)
    tl.store(tickets_ptr + tl.program_id(0), ticket)


def tickets_of(atomic):
    tickets = torch.empty(50, dtype=torch.int32)
    take_tickets[(50,)](torch.zeros(1, dtype=torch.int32), tickets, atomic)
    return tuple(tickets.tolist())


def test_the_seed_decides_the_order(seeds):
    orders = [(tickets_of(True), tickets_of(True)) for _ in seeds]
    assert len(set(orders)) == 20 and all(first == again for first, again in orders)
    assert all(sorted(order) == list(range(50)) for order, _ in orders)
    assert max(program - ticket for order, _ in orders for program, ticket in enumerate(order)) == 7  # 8 are resident


def test_an_update_that_is_not_atomic_gets_lost(seeds):
    assert all(len(set(tickets_of(False))) < 50 for _ in seeds)


@triton.jit
def meet(arrived_ptr):
    tl.atomic_add(arrived_ptr, 1)
    while tl.load(arrived_ptr, volatile=True) < tl.num_programs(0):
        pass


def test_only_resident_programs_can_wait_for_each_other(seeds, monkeypatch):
    for _ in seeds:
        meet[(8,)](torch.zeros(1, dtype=torch.int32))
    monkeypatch.setenv("PTXRUN_RESIDENT", "2")
    with pytest.raises(ptxrun.KernelFault, match="has not started"):
        meet[(3,)](torch.zeros(1, dtype=torch.int32), num_warps=1)


@triton.jit
def glance(flag_ptr, seen_ptr):
    tl.store(flag_ptr, 1, tl.program_id(0) == 7)
    tl.store(seen_ptr + tl.program_id(0) * 128 + tl.arange(0, 128), tl.load(flag_ptr, volatile=True))


def test_copies_of_a_volatile_load_differ_between_warps(seeds):
    seen = torch.empty(20, 8, 4, 32)
    for _, each in zip(seeds, seen, strict=True):
        glance[(8,)](torch.zeros(1), each)
    assert (seen == seen[..., :1]).all() and (seen[:, :7] != seen[:, :7, :1]).any()


@triton.jit
def sum_when_posted(board_ptr, sums_ptr, WIDTH: tl.constexpr):
    """With a WIDTH below the block's, several warps load each word, and either's copy may enter a reduction."""
    part = tl.arange(0, WIDTH)
    tl.store(board_ptr + tl.program_id(0) * 8 + part, 1, part < 8)
    words = tl.load(board_ptr + part, part < 64, 1, volatile=True)
    while tl.min(words) == 0:
        words = tl.load(board_ptr + part, part < 64, 1, volatile=True)
    tl.store(sums_ptr + tl.program_id(0), tl.sum(tl.where(part < 64, words, 0)))


@pytest.mark.parametrize(("width", "is_safe"), [(64, False), (128, True)])
def test_a_poll_must_be_as_wide_as_the_block(width, is_safe, seeds):
    if not is_safe and triton.__version__ < "3.8":
        pytest.skip("always reduces the same warp's copy")
    sums = torch.zeros(20, 8, dtype=torch.int32)
    for _, row in zip(seeds, sums, strict=True):
        sum_when_posted[(8,)](torch.zeros(65, dtype=torch.int32)[1:], row, width)  # unaligned: a word to a thread
    assert (sums == 64).all() == is_safe


@triton.jit
def branch_on_a_flag(flag_ptr, x_ptr):
    x = tl.load(x_ptr + tl.arange(0, 128))
    tl.store(flag_ptr, 1, tl.program_id(0) == 7)
    if tl.load(flag_ptr, volatile=True) == 0:
        x -= tl.max(x)
    tl.store(flag_ptr + 1, tl.sum(x))


def test_a_branch_that_splits_a_block_is_caught(seeds):
    with pytest.raises(ptxrun.KernelFault, match="different barriers"):
        for _ in seeds:
            branch_on_a_flag[(8,)](torch.zeros(2), torch.zeros(128))


def test_a_misspelt_order_is_refused(monkeypatch):
    monkeypatch.setenv("PTXRUN_ORDER", "radnom")
    with pytest.raises(ValueError, match="PTXRUN_ORDER"):
        tickets_of(True)
