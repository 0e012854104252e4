"""The sweep of the kernels' constants."""

import importlib

import pytest

from bench import tune
from crossent_triton.core.backend import kernels
from crossent_triton.kernels import tiling
from crossent_triton.kernels.triton_internals import Launcher

pytestmark = pytest.mark.host


@pytest.mark.parametrize("constant", tune.CONSTANTS)
def test_rehearsal(constant, capsys, launches, gpu_tilings):
    assert tune.main(["--tiny", "--workers", "0", "--constants", constant]) == 0
    assert f"Fastest: {constant}" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("constant", "kernel"), [("PART", "row_kernel"), ("STREAMING", "row_kernel"), ("MATMULS", "head_kernel")]
)
def test_each_candidate_reaches_its_kernel(constant, kernel, gpu_tilings, monkeypatch):
    """Nothing is launched, so all can be tried: a kernel's last argument is its tiling."""
    tilings = []
    monkeypatch.setattr(
        Launcher, "__call__", lambda self, *arguments: self.kernel.__name__ == kernel and tilings.append(arguments[-1])
    )
    monkeypatch.setattr(tune, "TINY_ROWS", tune.logits.LogitsShape(2, 2**19))
    sweep = [each for each in tune.sweeps(tiny=True) if each.constant == constant][-1]
    for setting in sweep.settings:
        with tune.applied(setting):
            sweep.cases[0].contenders["ours"](*sweep.cases[0].make())
    assert len(set(tilings)) == len(sweep.settings) > 5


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
    def row(ms):
        return {"step_ms": {"median": ms}}

    sweep = tune.sweep("BINARY_BLOCK", [{"BINARY_BLOCK": 1}, {"BINARY_BLOCK": 2}], tune.sweeps(tiny=False)[0].cases[:2])
    results = [(row(3.0), row(3.0)), (row(0.1), {**row(0.1), "failure": "wrong"}), (row(1.0), row(4.0))]
    assert "Fastest: BINARY_BLOCK = 2" in tune.summary(sweep, results)


def test_a_candidate_that_crashes_is_reported(capsys, monkeypatch, gpu_tilings):
    monkeypatch.setattr(tune, "WITH_DESCRIPTORS", [tiling.Matmul(rows=128)])
    monkeypatch.setattr(tune, "WITH_POINTERS", [tiling.Matmul(rows=128)])
    arch = tune.heads.this_arch()
    monkeypatch.setattr(tiling, "MATMULS", {arch: tiling.CardMatmuls({0: tiling.matmul_tiling(arch, 0)})})
    assert tune.main(["--tiny", "--workers", "0", "--constants", "MATMULS"]) == 1
    output = capsys.readouterr().out
    assert f"Failed: MATMULS[{arch}].tilings[0] = Matmul(rows=128)" in output
    assert "AttributeError" in output and "Fastest" not in output


@pytest.mark.parametrize(("arch", "descriptors"), [(80, [False]), (89, [False]), (90, [True] * 3), (100, [])])
def test_only_this_cards_tile_is_swept(arch, descriptors, monkeypatch):
    monkeypatch.setattr(tune.heads, "this_arch", lambda: arch)
    sweeps = [each for each in tune.sweeps(tiny=False) if each.constant == "MATMULS"]
    assert [each.settings[-1]["MATMULS"][arch].tilings[0].descriptors for each in sweeps] == descriptors
    for setting in (setting for each in sweeps for setting in each.settings):
        assert {**setting["MATMULS"], arch: None} == {**tiling.MATMULS, arch: None}
