"""Running the suites: a failure is recorded and the run goes on, and the file is saved after every result."""

import datetime
import gc
import importlib.metadata
import json
import math
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from .case import Benchmark, Row
from .measure import ON_GPU, ceilings
from .suites import agreement_cases, feature_cases, linear_cases, logits_cases
from .training_step import model_cases

ROOT = Path(__file__).parent.parent
SUITES = {"logits": logits_cases, "model": model_cases, "linear": linear_cases, "features": feature_cases}
# With --headline, when each stage must stop, in seconds from the start. Time that one saves passes to the next.
DEADLINES = {"tests": 110, "logits": 210, "model": 260, "linear": 380, "features": 440}
PACKAGES = ("torch", "triton", "transformers", "liger_kernel", "cut_cross_entropy")


def machine() -> dict[str, str]:
    installed = {each.name.lower().replace("-", "_"): each.version for each in importlib.metadata.distributions()}
    commit = subprocess.getoutput(f'git -C "{ROOT}" describe --always --dirty')
    return {
        "card": torch.cuda.get_device_name() if ON_GPU else "none",
        "date": datetime.date.today().isoformat(),
        "commit": "unknown" if " " in commit else commit,
        "python": platform.python_version(),
        **{name: installed[name] for name in PACKAGES if name in installed},
    }


def run_tests(tiny: bool) -> str:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "headline", "-k", "upstream" if tiny else "not plain"]
    try:
        output = subprocess.run(command, cwd=ROOT, capture_output=True, timeout=DEADLINES["tests"])
    except subprocess.TimeoutExpired as expired:
        return f"out of time, having got this far: {(expired.stdout or b'').decode().strip()}"
    lines = (output.stdout or output.stderr).decode().splitlines()
    return "; ".join([line for line in lines if line.startswith(("FAILED", "ERROR"))] + lines[-1:])


def attempt(measure: Callable[[], Row]) -> Row:
    try:
        return measure()
    except Exception as error:
        return {"failure": f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"}


class Run:
    def __init__(self, path: Path, tiny: bool) -> None:
        self.path, self.start = path, time.monotonic()
        self.results: dict[str, Any] = {"machine": machine(), "tiny": tiny, "ceilings": {}, "rows": []}

    def save(self) -> None:
        unfinished = self.path.with_suffix(".part")
        unfinished.write_text(json.dumps(self.results, indent=1))
        unfinished.replace(self.path)

    def record(self, case: Benchmark, contender: str, row: Row) -> None:
        self.results["rows"].append({"suite": case.suite, "case": case.name, "contender": contender, **row})
        self.save()

    def measure_case(self, case: Benchmark, deadline: float) -> Row:
        if time.monotonic() - self.start > deadline:
            return {"failure": "out of time"}
        for contender, measure in case.measurements():
            in_time = time.monotonic() - self.start <= deadline
            self.record(case, contender, attempt(measure) if in_time else {"failure": "out of time"})
            if ON_GPU:
                gc.collect()
                torch.cuda.empty_cache()
        return {}

    def measure(self, name: str, cases: Iterable[Benchmark], deadline: float = math.inf) -> None:
        for case in tqdm(list(cases), name):
            torch.compiler.reset()  # or the eighth shape would fall back to eager
            if failure := attempt(lambda case=case: self.measure_case(case, deadline)):  # type: ignore[misc]
                self.record(case, "all", failure)


def run(path: Path, suites: list[str], tiny: bool, headline: bool) -> dict[str, Any]:
    current = Run(path, tiny)
    if headline:
        current.results["tests"] = run_tests(tiny)
        current.save()
    if ON_GPU or tiny:
        current.results["ceilings"] = ceilings(tiny)
        for name in suites:
            current.measure(name, SUITES[name](tiny, headline), DEADLINES[name] if headline else math.inf)
    else:
        current.measure("agreement", agreement_cases())
    return current.results
