"""A run: compile everything, then time one case at a time. A failure is recorded, and the run goes on."""

import datetime
import functools
import importlib.metadata
import json
import math
import platform
import subprocess
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from tqdm import tqdm

import crossent_triton as ct

from . import workers
from .case import Benchmark, Measurement, compiles, is_ours
from .measure import ON_GPU, release_memory
from .report import Results
from .suites import Selection

ROOT = Path(__file__).parent.parent
PACKAGES = (
    "torch", "triton", "transformers", "liger_kernel", "cut_cross_entropy", "quack_kernels", "trl", "fla_core",
    "nvidia_cutlass_dsl", "cuda_tile",
)  # fmt: skip
# With --headline, in seconds from the start: when compiling stops, and when the last measurement may start.
COMPILED_BY, MEASURED_BY = 150, 445
# The time kept back from the peers for each case still to come, so that its ceiling and ours can be measured.
SECONDS_A_CASE = 2
OUT_OF_TIME = "out of time"


def machine() -> dict[str, str]:
    """What the results were measured on: the card, the date, and the version of each package."""
    versions = {
        (each.name or "").lower().replace("-", "_"): each.version for each in importlib.metadata.distributions()
    }
    commit = subprocess.getoutput(f'git -C "{ROOT}" describe --always --dirty')
    return {
        "card": torch.cuda.get_device_name() if ON_GPU else "none",
        "date": datetime.date.today().isoformat(),
        "crossent_triton": ct.__version__,
        "commit": "unknown" if " " in commit else commit,
        "python": platform.python_version(),
        **{name: versions[name] for name in PACKAGES if name in versions},
    }


def attempt(measure: Callable[[], Measurement]) -> Measurement:
    """The measurement, or the failure that it raised."""
    try:
        return measure()
    except Exception as error:
        return {"failure": workers.described(error)}


def compile_one(selection: Selection, index: int, contender: str) -> None:
    """A worker's job. Cases do not pickle, so the worker lists them again and takes the one at `index`."""
    selection.cases()[index].compile(contender)


class Run:
    """The results of one run, which are saved to `path` after every measurement."""

    def __init__(self, path: Path, selection: Selection) -> None:
        self.path, self.selection, self.start = path, selection, time.monotonic()
        self.results: Results = {"machine": machine(), "tiny": selection.tiny, "rows": []}
        # Peers that failed in a worker, by suite, case and name. In this process they could hang or break CUDA.
        self.withdrawn: dict[tuple[str, str, str], str] = {}

    def record(self, case: Benchmark, contender: str, row: Measurement) -> None:
        """Add a row and save the file, by way of a rename so that a run that is killed leaves it whole."""
        self.results["rows"].append({"suite": case.suite, "case": case.name, "contender": contender, **row})
        self.results["seconds"] = round(time.monotonic() - self.start)
        unfinished = self.path.with_suffix(".part")
        unfinished.write_text(json.dumps(self.results, indent=1))
        unfinished.replace(self.path)

    def compile(self, cases: Sequence[Benchmark], count: int, seconds: float = math.inf) -> None:
        """Compile in `count` workers until `seconds` from the start: ours first, then the peers in the cases' order.

        A peer that fails or is not reached is withdrawn from the run.
        """
        pairs = [(index, name) for index, case in enumerate(cases) for name in case.contenders if compiles(name)]
        ours = [(index, name) for index, name in pairs if is_ours(name)]
        pairs = ours + [pair for pair in pairs if pair not in ours]
        jobs = [
            workers.Job(functools.partial(compile_one, self.selection, index, name), cases[index].footprint)
            for index, name in pairs
        ]
        for (index, name), failure in zip(pairs, workers.run_all(jobs, count, self.start + seconds), strict=True):
            if failure is not None and not is_ours(name):
                self.withdrawn[cases[index].suite, cases[index].name, name] = failure
        self.results["compile_seconds"] = round(time.monotonic() - self.start)

    def measure_case(self, case: Benchmark, deadline: float, peers_deadline: float) -> Measurement:
        """Measure and record the ceiling and each contender. Returns the failure of the case as a whole, or nothing."""
        if time.monotonic() > deadline:
            return {"failure": OUT_OF_TIME}
        torch.compiler.reset()  # the compiler falls back to eager once a function has seen eight shapes
        release_memory()
        for contender, measure in case.measurements():
            is_peer = contender in case.contenders and not is_ours(contender)
            failure = self.withdrawn.get((case.suite, case.name, contender))
            if time.monotonic() > (peers_deadline if is_peer else deadline):
                failure = failure or OUT_OF_TIME
            row: Measurement = attempt(measure) if failure is None else {"failure": failure}
            self.record(case, contender, {**row, "peer": True} if is_peer else row)
        return {}

    def measure(self, cases: Sequence[Benchmark], seconds: float = math.inf) -> None:
        """Measure the cases in order. No measurement begins later than `seconds` from the start of the run."""
        deadline = self.start + seconds
        for index, case in enumerate(tqdm(cases, "measuring")):
            peers_deadline = deadline - SECONDS_A_CASE * (len(cases) - index - 1)
            failure = attempt(functools.partial(self.measure_case, case, deadline, peers_deadline))
            if failure:
                self.record(case, "all", failure)

    def failed_rows(self) -> list[Measurement]:
        """Where one of our contenders, a ceiling or a whole case has failed, or was not reached in time."""
        return [row for row in self.results["rows"] if "failure" in row and not row.get("peer")]
