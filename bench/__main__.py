"""Check each contender against float64, then time it. Without a GPU, check the kernel in the interpreter."""

import argparse
import datetime
import sys
from pathlib import Path

from . import report
from .run import ROOT, SUITES, run


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=list(SUITES), default=list(SUITES))
    parser.add_argument("--headline", action="store_true", help="the main tests and cases, in under 8 minutes")
    parser.add_argument("--tiny", action="store_true", help="rehearse every suite at tiny sizes, on any machine")
    parser.add_argument("--out", type=Path, help="default: bench/results with --headline, else bench/out")
    arguments = parser.parse_args()

    folder = arguments.out or ROOT / "bench" / ("results" if arguments.headline and not arguments.tiny else "out")
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{datetime.datetime.now():%Y-%m-%d-%H%M%S}.json"
    results = run(path, arguments.suites, arguments.tiny, arguments.headline)
    print(report.write(results, path.with_suffix(".md")))
    print(f"Results and plots: {path.with_suffix('')}*")
    ours = (row for row in results["rows"] if row["contender"].startswith(("ours", "all")))
    tests_failed = "FAILED" in results.get("tests", "")
    return int(tests_failed or any(row.get("failure", "out of time") != "out of time" for row in ours))


if __name__ == "__main__":
    sys.exit(main())
