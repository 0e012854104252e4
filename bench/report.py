"""Print the tables of a results file, and with --plot draw its main cases."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .case import Row

Results = dict[str, Any]
NOT_TIMED = "There is no GPU here, so the kernels ran in Triton's interpreter and nothing was timed."
REHEARSAL = "A rehearsal at tiny sizes: these times say nothing about speed."


def grouped(rows: list[Row], key: str) -> dict[str, list[Row]]:
    return {value: [row for row in rows if row[key] == value] for value in dict.fromkeys(row[key] for row in rows)}


def median(row: Row) -> float:
    return float(row["step_ms"]["median"])


def markdown(lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def table(rows: list[Row]) -> str:
    ours = {row["case"]: row for row in rows if row["contender"] == "ours"}
    ceilings = {row["case"]: row for row in rows if row.get("ceiling")}
    columns: dict[str, Callable[[Row], str]] = {
        "Case": lambda row: row["case"],
        "Contender": lambda row: row["contender"],
        "Step, ms": lambda row: f"{median(row):.3f}",
        "Quartiles": lambda row: "{low:.3f} to {high:.3f}".format(**row["step_ms"]),
        "Of ceiling": lambda row: f"{median(ceilings[row['case']]) / median(row):.0%}",
        "Time / ours": lambda row: f"{median(row) / median(ours[row['case']]):.2f}",
        "Loss error": lambda row: f"{row['loss_error']:.0e}",
        "Gradient error": lambda row: f"{row['gradient_error']:.1e}",
        "Peak, MB": lambda row: f"{row['peak_bytes'] / 1e6:.0f}",
        "Failure": lambda row: row["failure"].replace("|", "/"),
    }

    def cell(column: str, row: Row) -> str:
        try:
            return columns[column](row)
        except KeyError:  # not measured
            return ""

    shown = [column for column in columns if any(cell(column, row) for row in rows)]
    return markdown([shown, *([cell(column, row) for column in shown] for row in rows)])


def page(results: Results) -> str:
    parts = ["# Benchmark results", ", ".join(f"{name}: {value}" for name, value in results["machine"].items())]
    if results["tiny"]:
        parts.append(REHEARSAL)
    elif results["machine"]["card"] == "none":
        parts.append(NOT_TIMED)
    parts += [results["method"]] if "method" in results else []
    for suite, rows in grouped(results["rows"], "suite").items():
        parts += [f"## {suite}", table(rows)]
    return "\n\n".join(parts) + "\n"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.report", description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--plot", type=Path, metavar="PNG")
    arguments = parser.parse_args(argv)
    results = json.loads(arguments.file.read_text())
    if arguments.plot:
        if results["tiny"] or results["machine"]["card"] == "none":
            parser.error("only a full-size run on a GPU is plotted")
        from .plot import figure  # only this needs matplotlib

        figure(results).savefig(arguments.plot, dpi=120)
    print(page(results))


if __name__ == "__main__":
    main()
