"""The commands at tiny sizes, so that their first run is not the one on a GPU."""

import json

import pytest

from bench import report, run
from bench.__main__ import main
from bench.case import is_ours
from bench.suites import SUITES, Selection

from ..oracle import DEVICE

pytestmark = pytest.mark.host
RELEASED = run.ROOT / "bench" / "results" / "h100.json"


def rows_of(folder):
    (path,) = folder.glob("*.json")
    return json.loads(path.read_text())["rows"]


@pytest.mark.skipif(DEVICE != "cpu", reason="about machines without a GPU")
def test_without_a_gpu_it_checks_and_does_not_time(tmp_path, capsys, launches):
    assert main(["--only", "V=50257", "--out", str(tmp_path)]) == 0
    assert "nothing was timed" in capsys.readouterr().out
    rows = rows_of(tmp_path)
    assert {row["suite"] for row in rows} == {"logits", "heads", "divergences"}
    assert all(row["gradient_error"] < 0.004 for row in rows if is_ours(row["contender"]))
    assert not any("step_ms" in row for row in rows)


@pytest.mark.parametrize("suite", SUITES)
def test_headline_rehearsal(suite, tmp_path, launches):
    if suite == "model":
        pytest.importorskip("transformers")
    status = main(["--headline", "--tiny", "--suites", suite, "--workers", "0", "--out", str(tmp_path)])
    rows = rows_of(tmp_path)
    assert [row for row in rows if "failure" in row and row["contender"].startswith(("ours", "all", "PyTorch"))] == []
    assert status == 0
    for ceiling, ours, *_ in report.grouped(rows, "case").values():
        assert ceiling["ceiling"] and "step_ms" in ceiling
        assert ours["contender"] == "ours" and {"loss_error", "step_ms", "peak_bytes"} <= set(ours)
    (page,) = tmp_path.glob("*.md")
    assert "Of ceiling" in page.read_text() and report.REHEARSAL in page.read_text()
    with pytest.raises(SystemExit):
        report.main([str(page.with_suffix(".json")), "--plot", str(tmp_path / "rehearsal.png")])


def test_the_headline_starts_with_one_case_of_each_suite_and_has_every_released_shape(monkeypatch):
    monkeypatch.setattr(Selection, "timed", True)
    suites = ("logits", "heads", "divergences")
    cases = Selection(suites, headline=True).cases()
    assert {case.suite for case in cases[:5]} == set(suites)
    released = {row["case"] for row in json.loads(RELEASED.read_text())["rows"] if row["suite"] in suites}
    assert released <= {case.name for case in cases}
    assert len(cases) * run.SECONDS_A_CASE < run.MEASURED_BY - run.COMPILED_BY


def test_the_published_plot_can_be_remade(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    report.main([str(RELEASED), "--plot", str(tmp_path / "plot.png")])
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "card: NVIDIA H100" in capsys.readouterr().out


def test_both_routes_are_timed(launches):
    from bench.suites import heads

    case = next(iter(heads.cases(tiny=True)))
    ran = []
    for name in (each for each in case.contenders if each == "ours" or each.endswith(" route")):
        launches.clear()
        case.contenders[name](*case.make())
        ran.append("head_kernel" in launches)
    assert ran == ([True, False] if heads.this_arch() in heads.tiling.MATMULS else [False])


def test_the_readmes_pictures_can_be_remade(tmp_path):
    pytest.importorskip("matplotlib")
    from bench import pictures

    pictures.main(["--out", str(tmp_path)])
    assert all((tmp_path / name).read_bytes().startswith(b"\x89PNG") for name in ("memory.png", "matmuls.png"))
    models = pictures.matmuls_in((run.ROOT / "docs" / "sampling.md").read_text())
    assert [len(rows) for rows in models.values()] == [3, 3, 3]
