"""The reference, the ceilings, and what a run does when something fails or time is short."""

import functools
import json
import os
import sys

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from bench import ceilings, reference, run, unfused, workers
from bench.case import Case
from bench.inputs import hidden_and_head, labels, logits_and_labels
from bench.suites import Selection, divergences, heads, logits

from ..conftest import EMULATED

pytestmark = pytest.mark.host


def test_the_reference_in_chunks_is_the_reference_at_once(monkeypatch):
    monkeypatch.setattr(reference, "LOGITS_AT_ONCE", 4 * 9)
    target = labels((19,), 9)
    target[3:9] = -100  # a whole chunk among them
    operands = hidden_and_head(19, 8, 9)
    chunked = reference.Reference(unfused.linear_cross_entropy, (*operands, target), shared=(1,), upstream=0.25)
    wide = [each.double() for each in operands]
    loss = unfused.linear_cross_entropy(*wide, target)
    input_gradient, head_gradient = torch.autograd.grad(loss / 4, wide)
    assert chunked.every == 5 and max(chunked.errors(loss, input_gradient, head_gradient).values()) < 1e-12
    assert chunked.errors(loss, input_gradient, 1.5 * head_gradient)["gradient_error"] == pytest.approx(0.5)
    assert not chunked.errors(loss, input_gradient, head_gradient * torch.nan)["gradient_error"] <= 1


@pytest.mark.parametrize(
    ("case", "hidden_sizes"),
    [
        (heads.HeadScenario("", heads.OURS).at(heads.TINY), 3 * 16),
        (heads.BOUNDED.at(heads.TINY), 4 * 16),
        (heads.FROZEN.at(heads.TINY), 2 * 16),
        (heads.NO_GRADIENT.at(heads.TINY), 16),
        (divergences.of_heads(heads.TINY, 32, beta=0.0), 3 * 16 + 32),
    ],
)
def test_the_work_of_bare_matmuls(case, hidden_sizes):
    step = case.ceiling.step_on(case.make())
    with FlopCounterMode(display=False) as counter:
        step()
    assert counter.get_total_flops() == 2 * 24 * 608 * hidden_sizes


@pytest.mark.parametrize(
    ("case", "moved"),
    [
        (logits.PLAIN.at(logits.TINY), 2 * 4808 + 32),
        (logits.UNREDUCED.at(logits.TINY), 3 * 4808 + 32),
        (logits.NO_GRADIENT.at(logits.TINY), 4808 + 32),
        (divergences.of_logits(logits.TINY, beta=0.0), 3 * 4808),
    ],
)
def test_the_bytes_of_a_copy(case, moved):
    assert 2 * case.ceiling.step_on(case.make())().nbytes == moved


def failures(current):
    return {(row["case"], row["contender"]): row.get("failure") for row in json.loads(current.path.read_text())["rows"]}


def case_of(name, contenders, make=functools.partial(logits_and_labels, 4, 9)):
    return Case("logits", name, make, contenders, unfused.cross_entropy, ceilings.copy(2))


def test_failures_are_recorded_and_the_run_goes_on(tmp_path):
    def no_room(*tensors):
        raise MemoryError("no room")

    def overwriting(x, t):
        loss = unfused.cross_entropy(x, t)
        x.data.zero_()
        return loss

    peers = {"fails": no_room, "wrong": lambda x, t: unfused.cross_entropy(2 * x, t), "overwrites": overwriting}
    current = run.Run(tmp_path / "results.json", Selection(tiny=True))
    current.measure([case_of("a", peers | {"ours": unfused.cross_entropy})])
    assert not current.failed_rows()
    current.measure([case_of("b", peers, no_room)])
    assert current.failed_rows()
    assert failures(current) == {
        ("a", "copy"): None,
        ("a", "fails"): "MemoryError: no room",
        ("a", "wrong"): "disagrees with float64",
        ("a", "overwrites"): None,
        ("a", "ours"): None,
        ("b", "all"): "MemoryError: no room",
    }


def test_when_time_is_short_the_peers_give_way(tmp_path, monkeypatch):
    monkeypatch.setattr(run, "SECONDS_A_CASE", 10**7)
    both = dict.fromkeys(("ours", "peer"), unfused.cross_entropy)
    current = run.Run(tmp_path / "results.json", Selection(tiny=True))
    current.measure([case_of("a", both), case_of("b", both)], seconds=10**6)
    current.measure([case_of("c", both)], seconds=-1)
    assert {key for key, failure in failures(current).items() if failure} == {("a", "peer"), ("c", "all")}
    assert [row["case"] for row in current.failed_rows()] == ["c"]


def test_a_ceiling_that_fails_fails_the_run(tmp_path):
    current, case = (
        run.Run(tmp_path / "results.json", Selection(tiny=True)),
        case_of("a", {"ours": unfused.cross_entropy}),
    )
    case.ceiling = ceilings.Ceiling("broken", lambda tensors: 1 / 0)
    current.measure([case])
    assert [row["contender"] for row in current.failed_rows()] == ["broken"]


def test_a_peer_that_fails_in_a_worker_is_withdrawn_and_ours_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(workers, "run_all", lambda jobs, *limits: [workers.UNFINISHED] * len(jobs))
    cases = [case_of("a", dict.fromkeys(("ours", "PyTorch", "peer"), unfused.cross_entropy))]
    current = run.Run(tmp_path / "results.json", Selection(tiny=True))
    current.compile(cases, 1)
    current.measure(cases)
    assert {key: failure for key, failure in failures(current).items() if failure} == {
        ("a", "peer"): workers.UNFINISHED
    }


@pytest.mark.skipif(EMULATED, reason="the workers are processes of their own, which have no emulator")
def test_workers_outlive_failures_and_share_the_room(tmp_path, monkeypatch):
    started, start = [], workers.Worker
    monkeypatch.setattr(workers, "Worker", lambda: started.append(start()) or started[-1])
    calls = [
        functools.partial(run.compile_one, Selection(("logits",), tiny=True, only="binary"), 0, "ours"),
        functools.partial(int, "a word"),
        functools.partial(sys.exit, 1),
        functools.partial(os.mkdir, tmp_path / "last"),
    ]
    first, second, third, last = workers.run_all([workers.Job(call, footprint=2) for call in calls], count=4, room=3)
    assert (first, third, last) == (None, "crashed its process", None) and second.startswith("ValueError")
    assert (tmp_path / "last").is_dir()
    assert len(started) == 2 and not any(worker.process.is_alive() for worker in started)
    assert workers.run_all([workers.Job(int)], count=1, deadline=0) == [workers.UNFINISHED]
