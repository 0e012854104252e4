"""The benchmark of the host's time."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")
pytestmark = pytest.mark.host


def test_it_times_the_chosen_steps_without_a_gpu():
    command = [sys.executable, "-m", "bench.host", "--runs", "1", "--only", "library route"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-4000:]
    assert re.findall(r"^\| (.*) \| \d+ \| [\d.]+ \|$", result.stdout, re.MULTILINE) == [
        "linear_cross_entropy, library route"
    ]
