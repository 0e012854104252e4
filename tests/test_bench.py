"""The benchmarks at tiny sizes, so that their first run is not the one on a GPU."""

import json
import os
import subprocess
import sys

import pytest

from bench import run
from bench.case import Case
from bench.suites import class_inputs, unfused

from .oracle import DEVICE

pytestmark = pytest.mark.host


def command(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    line = [sys.executable, "-m", *map(str, arguments)]
    result = subprocess.run(line, cwd=run.ROOT, env=environment, capture_output=True, text=True)
    return result.returncode, result.stdout + result.stderr


@pytest.mark.skipif(DEVICE != "cpu", reason="about machines without a GPU")
def test_without_a_gpu_it_checks_and_does_not_time(tmp_path):
    status, output = command("bench", "--out", tmp_path)
    assert status == 0 and "nothing was timed" in output and "V=262144" in output, output
    (results,) = tmp_path.glob("*.json")
    assert all(
        row["gradient_error"] < 0.004 and "step_ms" not in row for row in json.loads(results.read_text())["rows"]
    )
    assert list(tmp_path.glob("*.png"))


def test_headline_rehearsal(tmp_path):
    status, output = command("bench", "--headline", "--tiny", "--out", tmp_path)
    assert status == 0, output
    (path,) = tmp_path.glob("*.json")
    results = json.loads(path.read_text())
    assert "passed" in results["tests"] and "failed" not in results["tests"]
    assert {"card", "commit", "torch"} <= set(results["machine"]) and len(results["ceilings"]) == 2
    assert {"logits", "features", "linear"} <= {row["suite"] for row in results["rows"]}
    assert all(row["step_ms"]["median"] > 0 for row in results["rows"] if row["contender"] == "ours")
    assert command("bench.report", path)[0] == 0
    assert "only a full-size run" in command("bench.report", path, "--docs")[1]


def test_failures_are_recorded_and_the_run_goes_on(tmp_path):
    def out_of_memory(*tensors):
        raise MemoryError("no room")

    contenders = {"fails": out_of_memory, "wrong": lambda x, t: unfused(x * 2, t), "right": unfused}
    cases = [Case("logits", "a", make, contenders, unfused) for make in (out_of_memory, lambda: class_inputs(4, 9))]
    current = run.Run(tmp_path / "results.json", tiny=True)
    current.measure("logits", cases)
    current.measure("logits", cases[1:], deadline=0)
    failures = [row.get("failure") for row in json.loads(current.path.read_text())["rows"]]
    assert failures == ["MemoryError: no room"] * 2 + ["disagrees with float64", None, "out of time"]


def test_tuning_rehearsal():
    status, output = command("bench.tune", "--tiny")
    assert status == 0 and "SINGLE_BLOCK = Tuning(warps=" in output and "inf" not in output, output
