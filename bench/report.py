"""Print the tables of a results file, and with --plot draw its main cases."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NotRequired, TypedDict

from .case import Measurement

NOT_TIMED = "There is no GPU here, so the kernels ran in Triton's interpreter and nothing was timed."
REHEARSAL = "A rehearsal at tiny sizes: these times say nothing about speed."


class Results(TypedDict):
    """The contents of a results file."""

    machine: dict[str, str]  # the card, the date and the versions
    tiny: bool
    rows: list[Measurement]
    seconds: NotRequired[int]  # from the start of the run to its last row
    compile_seconds: NotRequired[int]
    method: NotRequired[str]  # a note on how the figures were taken, which is printed above the tables


def grouped(rows: list[Measurement], key: Literal["suite", "case", "contender"]) -> dict[str, list[Measurement]]:
    """The rows for each value of `key`, in the order in which the values first appear."""
    return {value: [row for row in rows if row[key] == value] for value in dict.fromkeys(row[key] for row in rows)}


def median(row: Measurement) -> float:
    return float(row["step_ms"]["median"])


def markdown(lines: list[list[str]]) -> str:
    """A Markdown table of these cells. The first line is its heading."""
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines = [lines[0], ["-" * width for width in widths], *lines[1:]]
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def table(rows: list[Measurement]) -> str:
    """The table of one suite. A column that would be empty is left out."""
    ours = {row["case"]: row for row in rows if row["contender"] == "ours"}
    ceilings = {row["case"]: row for row in rows if row.get("ceiling")}
    columns: dict[str, Callable[[Measurement], str]] = {
        "Case": lambda row: row["case"],
        "Contender": lambda row: row["contender"],
        "Step, ms": lambda row: f"{median(row):.3f}",
        "Quartiles": lambda row: "{low:.3f} to {high:.3f}".format(**row["step_ms"]),
        "Of ceiling": lambda row: f"{median(ceilings[row['case']]) / median(row):.0%}",
        "Time / ours": lambda row: f"{median(row) / median(ours[row['case']]):.2f}",
        "Matmuls": lambda row: f"{row['matmuls']:.2f}",
        "Loss error": lambda row: f"{row['loss_error']:.0e}",
        "Gradient error": lambda row: f"{row['gradient_error']:.1e}",
        "Peak, MB": lambda row: f"{row['peak_bytes'] / 1e6:.0f}",
        "Failure": lambda row: row["failure"].replace("|", "/"),
    }

    def cell(column: str, row: Measurement) -> str:
        try:
            return columns[column](row)
        except KeyError:  # not measured
            return ""

    shown = [column for column in columns if any(cell(column, row) for row in rows)]
    return markdown([shown, *([cell(column, row) for column in shown] for row in rows)])


def page(results: Results) -> str:
    """A results file as a Markdown page, with a table for each suite."""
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
