"""The sweep of the kernels' constants."""

import importlib
import math

import pytest

from bench import tune
from crossent_triton.core.backend import kernels
from crossent_triton.kernels import tiling

pytestmark = pytest.mark.host


def test_rehearsal(capsys, launches):
    tune.main(["--tiny", "--workers", "0"])
    output = capsys.readouterr().out
    assert all(f"Fastest: {constant}" in output for constant in tune.CONSTANTS) and "failed" not in output


def test_a_setting_reaches_what_was_imported_before_it_and_is_then_undone():
    def group():
        kernels("head")
        return importlib.import_module("crossent_triton.kernels.head.matmul").GROUP.value

    before = group()
    with tune.applied({"MATMUL_GROUP": before + 1}):
        assert group() == before + 1
    assert group() == before == tiling.MATMUL_GROUP


def test_every_sweep_has_cases_and_starts_from_the_present_value():
    for sweep in tune.sweeps(tiny=False):
        assert sweep.cases and sweep.settings[0][sweep.constant] == getattr(tiling, sweep.constant)
        assert sweep.settings.count(sweep.settings[0]) == 1


def test_a_setting_that_fails_is_never_the_fastest():
    sweep = tune.sweep("BINARY_BLOCK", [{"BINARY_BLOCK": 1}, {"BINARY_BLOCK": 2}], tune.sweeps(tiny=False)[0].cases[:2])
    assert "Fastest: BINARY_BLOCK = 2" in tune.summary(sweep, [(3.0, 3.0), (0.1, math.inf), (1.0, 4.0)])
