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
from typing import Any

import torch
from tqdm import tqdm

import crossent_triton as ct

from . import workers
from .case import Benchmark, Row, compiles, is_ours
from .measure import ON_GPU, release_memory
from .suites import Selection

ROOT = Path(__file__).parent.parent
PACKAGES = (
    "torch", "triton", "transformers", "liger_kernel", "cut_cross_entropy", "quack_kernels", "trl", "fla_core",
    "nvidia_cutlass_dsl", "cuda_tile",
)  # fmt: skip
# With --headline, in seconds from the start: when compiling stops, and when the last measurement may start.
COMPILED_BY, MEASURED_BY = 150, 445
# Kept back from the peers for each case still to come, so that its ceiling and ours are measured.
SECONDS_A_CASE = 2
OUT_OF_TIME = "out of time"


def machine() -> dict[str, str]:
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


def attempt(measure: Callable[[], Row]) -> Row:
    try:
        return measure()
    except Exception as error:
        return {"failure": workers.described(error)}


def compile_one(selection: Selection, index: int, contender: str) -> None:
    selection.cases()[index].compile(contender)


class Run:
    """Its file is saved after every result."""

    def __init__(self, path: Path, selection: Selection) -> None:
        self.path, self.selection, self.start = path, selection, time.monotonic()
        self.results: dict[str, Any] = {"machine": machine(), "tiny": selection.tiny, "rows": []}
        # Peers that failed in a worker, by suite, case and name. Here they could hang or spoil the CUDA context.
        self.withdrawn: dict[tuple[str, str, str], str] = {}

    def record(self, case: Benchmark, contender: str, row: Row) -> None:
        self.results["rows"].append({"suite": case.suite, "case": case.name, "contender": contender, **row})
        self.results["seconds"] = round(time.monotonic() - self.start)
        unfinished = self.path.with_suffix(".part")
        unfinished.write_text(json.dumps(self.results, indent=1))
        unfinished.replace(self.path)

    def compile(self, cases: Sequence[Benchmark], count: int, seconds: float = math.inf) -> None:
        """Ours go first, and then the peers in the order of the cases."""
        pairs = [(index, name) for index, case in enumerate(cases) for name in case.contenders if compiles(name)]
        pairs.sort(key=lambda pair: not is_ours(pair[1]))
        jobs = [
            workers.Job(functools.partial(compile_one, self.selection, index, name), cases[index].footprint)
            for index, name in pairs
        ]
        for (index, name), failure in zip(pairs, workers.run_all(jobs, count, self.start + seconds), strict=True):
            if failure is not None and not is_ours(name):
                self.withdrawn[cases[index].suite, cases[index].name, name] = failure
        self.results["compile_seconds"] = round(time.monotonic() - self.start)

    def measure_case(self, case: Benchmark, deadline: float, peers_deadline: float) -> Row:
        if time.monotonic() > deadline:
            return {"failure": OUT_OF_TIME}
        torch.compiler.reset()  # or the ninth shape would fall back to eager
        release_memory()
        for contender, measure in case.measurements():
            is_peer = contender in case.contenders and not is_ours(contender)
            failure = self.withdrawn.get((case.suite, case.name, contender))
            if time.monotonic() > (peers_deadline if is_peer else deadline):
                failure = failure or OUT_OF_TIME
            self.record(case, contender, attempt(measure) if failure is None else {"failure": failure})
        return {}

    def measure(self, cases: Sequence[Benchmark], seconds: float = math.inf) -> None:
        deadline = self.start + seconds
        for index, case in enumerate(tqdm(cases, "measuring")):
            peers_deadline = deadline - SECONDS_A_CASE * (len(cases) - index - 1)
            if failure := attempt(functools.partial(self.measure_case, case, deadline, peers_deadline)):
                self.record(case, "all", failure)

    def we_failed(self) -> bool:
        ours = (row for row in self.results["rows"] if is_ours(row["contender"]) or row["contender"] == "all")
        return any(row.get("failure", OUT_OF_TIME) != OUT_OF_TIME for row in ours)
