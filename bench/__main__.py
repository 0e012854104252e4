"""Check each contender against float64, then time it. Without a GPU, check the kernels in the interpreter."""

import argparse
import datetime
import math
import sys
from pathlib import Path

from . import report, workers
from .run import COMPILED_BY, MEASURED_BY, ROOT, Run
from .suites import SUITES, Selection


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with this in their name")
    parser.add_argument("--headline", action="store_true", help="the main cases, within 8 minutes")
    parser.add_argument("--tiny", action="store_true", help="rehearse at tiny sizes, on any machine")
    parser.add_argument("--workers", type=int, help="processes that compile first; default: one a core; 0: none")
    parser.add_argument("--out", type=Path, help="default: bench/results with --headline on a GPU, else bench/out")
    arguments = parser.parse_args(argv)
    selection = Selection(tuple(arguments.suites), arguments.tiny, arguments.headline, arguments.only)
    if not (cases := selection.cases()):
        parser.error("no case matches")

    is_published = selection.headline and selection.timed and not selection.tiny
    folder = arguments.out or ROOT / "bench" / ("results" if is_published else "out")
    folder.mkdir(parents=True, exist_ok=True)
    run = Run(folder / f"{datetime.datetime.now():%Y-%m-%d-%H%M%S}.json", selection)
    count = workers.default_count() if arguments.workers is None else arguments.workers
    if selection.timed and count > 0:
        run.compile(cases, count, COMPILED_BY if selection.headline else math.inf)
    run.measure(cases, MEASURED_BY if selection.headline else math.inf)
    page = report.page(run.results)
    run.path.with_suffix(".md").write_text(page)
    print(page, f"Saved in {run.path} and beside it.", sep="\n")
    for row in run.failed_rows():
        print(f"FAILED {row['case']}, {row['contender']}: {row['failure']}", file=sys.stderr)
    return int(bool(run.failed_rows()))


if __name__ == "__main__":
    sys.exit(main())
