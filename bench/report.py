"""Tables and plots from a results file: `python -m bench.report FILE`, or with `--docs` to publish them."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

Results = dict[str, Any]
DOCS = Path(__file__).parent.parent / "docs"
NOT_TIMED = "There is no GPU here, so the kernel ran in Triton's interpreter and nothing was timed."
REHEARSAL = "A rehearsal at tiny sizes: these times say nothing about speed."


def spread(times: dict[str, float]) -> str:
    return f"{times['median']:.3f} ({times['low']:.3f} to {times['high']:.3f})"


def rate(row: Results, work: str, unit: float) -> float:
    return float(row[work] / row["step_ms"]["median"] * 1e3 / unit)


def table(rows: list[Results], ceilings: dict[str, float]) -> str:
    ours = {row["case"]: row for row in rows if row["contender"] == "ours"}
    columns: dict[str, Callable[[Results], str]] = {
        "Case": lambda row: row["case"],
        "Contender": lambda row: row["contender"],
        "Loss error": lambda row: f"{row['loss_error']:.0e}",
        "Gradient error": lambda row: f"{row['gradient_error']:.1e}",
        "Forward, ms": lambda row: f"{row['forward_ms']['median']:.3f}",
        "Step, ms (quartiles)": lambda row: spread(row["step_ms"]),
        "Time / ours": lambda row: f"{row['step_ms']['median'] / ours[row['case']]['step_ms']['median']:.2f}",
        "GB/s": lambda row: f"{rate(row, 'bytes', 1e9):.0f}",
        "Of copy": lambda row: f"{rate(row, 'bytes', 1e9) / ceilings['copy_gb_per_s']:.0%}",
        "Of matmul": lambda row: f"{rate(row, 'flops', 1e12) / ceilings['matmul_tflops']:.0%}",
        "Tokens/s": lambda row: f"{rate(row, 'tokens', 1):.0f}",
        "Peak, MB": lambda row: f"{row['peak_bytes'] / 1e6:.0f}",
        "Failure": lambda row: row["failure"],
    }

    def cell(column: str, row: Results) -> str:
        try:
            return columns[column](row)
        except KeyError:  # not measured for this contender
            return ""

    shown = [column for column in columns if any(cell(column, row) for row in rows)]
    return markdown([shown, *([cell(column, row) for column in shown] for row in rows)])


def markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def grouped(rows: list[Results], key: str) -> dict[str, list[Results]]:
    return {value: [row for row in rows if row[key] == value] for value in dict.fromkeys(row[key] for row in rows)}


def bar_chart(rows: list[Results], height: Callable[[Results], float], label: str) -> Figure:
    cases, contenders = list(grouped(rows, "case")), grouped(rows, "contender")
    figure = Figure((9, 1.5 + 0.17 * len(rows)), layout="constrained")
    axes, thickness = figure.subplots(), 0.8 / len(contenders)
    for index, (name, own) in enumerate(contenders.items()):
        places = [cases.index(row["case"]) - 0.4 + (index + 0.5) * thickness for row in own]
        axes.barh(places, [height(row) for row in own], thickness, label=name)
    axes.set_yticks(range(len(cases)), cases)
    axes.invert_yaxis()
    axes.set_xlabel(label)
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def time_against_memory(rows: list[Results]) -> Figure:
    cases, names = grouped(rows, "case"), list(grouped(rows, "contender"))
    across = min(len(cases), 4)
    down = -(-len(cases) // across)
    figure, marks = Figure((max(3.6 * across, 7), 3 * down + 0.8), layout="constrained"), {}
    for index, (case, own) in enumerate(cases.items()):
        axes = figure.add_subplot(down, across, index + 1, xlabel="peak memory, GB", ylabel="step, ms")
        for row in own:
            colour = f"C{names.index(row['contender'])}"
            marks[row["contender"]] = axes.scatter(row["peak_bytes"] / 1e9, row["step_ms"]["median"], color=colour)
        axes.set_title(case, fontsize=9)
        axes.set(xlim=(0, None), ylim=(0, None))
    figure.legend(marks.values(), marks.keys(), loc="outside upper center", ncols=4)
    return figure


def plot(suite: str, rows: list[Results]) -> Figure:
    if suite == "agreement":
        return bar_chart(rows, lambda row: row["gradient_error"], "relative error of the bf16 gradient against float64")
    if suite in ("linear", "model"):
        return time_against_memory(rows)
    return bar_chart(rows, lambda row: row["step_ms"]["median"], "forward and backward, ms")


def write(results: Results, page: Path) -> str:
    """Write the Markdown page and, beside it, its plots. Returns the page's text."""
    ceilings = results["ceilings"]
    parts = ["# Benchmark results", ", ".join(f"{name}: {value}" for name, value in results["machine"].items())]
    parts += [REHEARSAL] * results["tiny"]
    if ceilings:
        parts.append(
            "Measured in the same run: copy {copy_gb_per_s:.0f} GB/s, matmul {matmul_tflops:.0f} TFLOP/s.".format(
                **ceilings
            )
        )
    parts += [f"Tests: {results['tests']}"] if "tests" in results else []
    for suite, rows in grouped(results["rows"], "suite").items():
        parts += [f"## {suite}", table(rows, ceilings)]
        if measured := [row for row in rows if "step_ms" in row or "failure" not in row]:
            image = page.with_name(f"{page.stem}-{suite}.png")
            plot(suite, measured).savefig(image, dpi=110)
            parts.append(f"![{suite}]({image.name})")
    parts += [NOT_TIMED] * (not ceilings)
    page.write_text(text := "\n\n".join(parts) + "\n")
    return text


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--docs", action="store_true", help="write docs/results.md")
    arguments = parser.parse_args()
    results = json.loads(arguments.file.read_text())
    if arguments.docs and (results["tiny"] or not results["ceilings"]):
        parser.error("only a full-size run on a GPU belongs in the docs")
    print(write(results, DOCS / "results.md" if arguments.docs else arguments.file.with_suffix(".md")))


if __name__ == "__main__":
    main()
