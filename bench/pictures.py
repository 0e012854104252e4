"""Draw the README's two pictures, from `bench/results/memory.json` and from the table in `docs/sampling.md`."""

import argparse
import json
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .plot import OTHERS, OURS
from .run import ROOT

STYLES = ("-", "--", ":")
# Where the picture of memory is cut off. PyTorch's line goes on to 50 GB.
MOST_GB = 14


def new_axes(title: str, x_label: str, y_label: str) -> tuple[Figure, Axes]:
    figure = Figure((8, 3.8), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", fontsize=10)
    axes.set(xlabel=x_label, ylabel=y_label, xscale="log")
    axes.spines[["top", "right"]].set_visible(False)
    axes.minorticks_off()
    return figure, axes


def memory(peaks: dict[str, dict[str, int]]) -> Figure:
    title = "Peak memory of the head and its loss, gradients included: bf16, H=4096, V=128256"
    figure, axes = new_axes(title, "tokens in the batch", "GB")
    styles, colours = iter(STYLES), iter(OTHERS)
    for name, row in peaks.items():
        colour, style, width = (OURS, next(styles), 2.4) if name.startswith("ours") else (next(colours), "-", 1.4)
        gigabytes = [peak / 1e9 for peak in row.values()]
        axes.plot(list(map(int, row)), gigabytes, color=colour, linestyle=style, linewidth=width, label=name)
        axes.set_xticks(list(map(int, row)), list(row))
    axes.set_ylim(0, MOST_GB)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    return figure


def matmuls_in(page: str) -> dict[str, list[tuple[float, ...]]]:
    """For each model in the page's table: its tolerances in percent, each with the matmuls frozen and trained."""
    table = page.partition("## On real models")[2].partition("\n## ")[0]
    found: dict[str, list[tuple[float, ...]]] = {}
    model = ""
    for line in table.splitlines():
        if line.startswith("| "):
            name, tolerance, frozen, trained = (cell.strip() for cell in line.split("|")[1:5])
            model = name or model
            if tolerance.endswith("%"):
                found.setdefault(model, []).append((float(tolerance[:-1]), float(frozen), float(trained)))
    return found


def matmuls(models: dict[str, list[tuple[float, ...]]]) -> Figure:
    title = "Flops of a step of the head on real models: a count, not a time"
    figure, axes = new_axes(title, "gradient_tolerance", "matmuls")
    for (model, rows), colour in zip(models.items(), (OURS, *OTHERS), strict=False):
        tolerances, frozen, trained = zip(*rows, strict=True)
        axes.plot(tolerances, trained, color=colour, marker="o", label=f"{model}, trained head")
        axes.plot(tolerances, frozen, color=colour, marker="o", linestyle="--", label=f"{model}, frozen head")
        axes.set_xticks(tolerances, [f"{each / 100:g}" for each in tolerances])
    for count, style, label in ((3, "-", "exact, trained head"), (2, "--", "exact, frozen head")):
        axes.axhline(count, color="black", linestyle=style, linewidth=0.8)
        axes.annotate(label, (0.01, count + 0.04), xycoords=("axes fraction", "data"), fontsize=9)
    axes.set_ylim(0, 3.3)
    axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=9)
    return figure


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.pictures", description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "docs")
    folder = parser.parse_args(argv).out
    peaks = json.loads((ROOT / "bench" / "results" / "memory.json").read_text())
    memory(peaks).savefig(folder / "memory.png", dpi=110)
    matmuls(matmuls_in((ROOT / "docs" / "sampling.md").read_text())).savefig(folder / "matmuls.png", dpi=110)


if __name__ == "__main__":
    main()
