"""Sweep the constants of `kernels/tiling.py`, one at a time, and print the fastest value of each."""

import argparse
import contextlib
import functools
import math
import statistics
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from unittest import mock

from tqdm import tqdm

from crossent_triton.core import backend
from crossent_triton.kernels import tiling, triton_internals
from crossent_triton.kernels.tiling import Matmul, Part
from crossent_triton.linear import planner

from . import workers
from .case import Case, Measurement
from .measure import ON_GPU, release_memory
from .report import REHEARSAL, markdown, median
from .run import attempt
from .suites import heads, logits

Setting = dict[str, Any]  # values for some of the constants in `tiling`, by name
CONSTANTS = ("PART", "STREAMING", "LAG_BYTES", "BINARY_BLOCK", "MATMULS", "MATMUL_GROUP")
# These packages copy BINARY_BLOCK and MATMUL_GROUP as they are imported, so each setting imports them again.
FAMILIES = ("crossent_triton.kernels.binary", "crossent_triton.kernels.head")
# The candidates for a card that has tensor descriptors, and for one that loads through pointers.
WITH_DESCRIPTORS = [
    Matmul(rows=rows, columns=columns, depth=64, stores=stores, warps=warps, stages=stages, resident=resident,
           descriptors=True)
    for rows, columns, warps, resident, stages, stores in [
        *((128, 256, 8, 1, *staging) for staging in [(3, 1), (3, 2), (4, 2), (4, 4)]),
        *((256, 128, 8, 1, *staging) for staging in [(3, 1), (4, 2)]),
        *((128, 128, 4, 2, *staging) for staging in [(3, 2), (3, 4)]),
    ]
]  # fmt: skip
WITH_POINTERS = [  # each fits 99 KB of shared memory
    Matmul(rows=rows, columns=columns, depth=depth, stores=4, warps=warps, stages=stages, resident=0, descriptors=False)
    for rows, columns, warps, depth, stages in [
        *((128, 128, 4, *staging) for staging in [(32, 3), (32, 4), (32, 5), (64, 3), (64, 4)]),
        (128, 128, 8, 64, 3),
        *((*sides, 8, *staging) for sides in [(256, 128), (128, 256)] for staging in [(32, 3), (32, 4), (64, 3)]),
    ]
]
# For a rehearsal: rows that are wide enough to be cut into parts.
TINY_ROWS = logits.LogitsShape(4, 9001)


class Sweep(NamedTuple):
    """The settings to try for one constant, and the cases to time each on."""

    constant: str
    settings: list[Setting]  # the first is the present one
    cases: list[Case]


def sweep(constant: str, settings: list[Setting], cases: list[Case]) -> Sweep:
    """A sweep of these settings, with the present values of their constants put first."""
    present = {name: getattr(tiling, name) for name in settings[0]}
    return Sweep(constant, [present, *(each for each in settings if each != present)], cases)


def sweeps(tiny: bool) -> list[Sweep]:
    """Every sweep, with the candidates for its constant."""

    def of_logits(*scenarios: logits.LogitsScenario) -> list[Case]:
        return [each.at(shape) for each in scenarios for shape in ([TINY_ROWS] if tiny else logits.SHAPES[:3])]

    def of_heads(shapes: list[heads.HeadShape]) -> list[Case]:
        scenario = heads.HeadScenario("", {"ours": heads.on_route("epilogue")})  # also where that is not the default
        return [scenario.at(shape) for shape in ([heads.TINY] if tiny else shapes)]

    def values(constant: str, candidates: Iterable[object], cases: list[Case]) -> Sweep:
        return sweep(constant, [{constant: value} for value in candidates], cases)

    def matmuls(least: int) -> Sweep:
        """The sweep of this card's tiling for hidden sizes from `least`, on the shapes that use that tiling."""
        users = [each for each in heads.SHAPES if max(h for h in tilings if h <= each.hidden) == least]
        candidates = WITH_DESCRIPTORS if tilings[least].descriptors else WITH_POINTERS
        cards = [tiling.MATMULS[arch]._replace(tilings={**tilings, least: each}) for each in candidates]
        return values("MATMULS", [{**tiling.MATMULS, arch: card} for card in cards], of_heads(users))

    arch = heads.this_arch()
    tilings = tiling.MATMULS[arch].tilings if arch in tiling.MATMULS else {}  # other cards never run our matmul
    parts = [Part(warps, runs) for warps in (2, 4, 8, 16) for runs in (2, 4, 8)]
    # A lag is also limited to a share of L2, which has to grow for the longer ones to take effect.
    lags = [{"LAG_BYTES": mb * 2**20, "LAG_SHARE_OF_L2": 1 / 8 if mb <= 6 else 1 / 4} for mb in (1, 2, 3, 4, 6, 8, 12)]
    binary = logits.BINARY.at(logits.TINY if tiny else logits.LogitsShape(4096, 128256))
    return [
        values("PART", parts, of_logits(logits.PLAIN)),
        values("STREAMING", parts, of_logits(logits.NO_GRADIENT)),
        sweep("LAG_BYTES", lags, of_logits(logits.PLAIN)),
        values("BINARY_BLOCK", (1024, 2048, 4096, 8192), [binary]),
        *map(matmuls, tilings),
        *([values("MATMUL_GROUP", (4, 8, 16, 32, 64), of_heads([heads.LARGE, heads.SMALL]))] if tilings else []),
    ]


def forget_derived() -> None:
    """Drop the modules, plans and launchers that were worked out from the constants."""
    for name in [each for each in sys.modules if each.startswith(FAMILIES)]:
        del sys.modules[name]
    backend.kernels.cache_clear()
    planner.choose.cache_clear()
    triton_internals.launchers.clear()


@contextlib.contextmanager
def applied(setting: Setting) -> Iterator[None]:
    """Within the block, the kernels run with this setting."""
    try:
        with mock.patch.multiple(tiling, **setting):
            forget_derived()
            yield
    finally:
        forget_derived()


def compile_one(tiny: bool, index: int, setting: int, case: int) -> None:
    """A worker's job: compile one case under one setting, both given by their index in the sweep at `index`."""
    chosen = sweeps(tiny)[index]
    with applied(chosen.settings[setting]):
        chosen.cases[case].compile("ours")


def results_of(case: Case, settings: list[Setting]) -> list[Measurement]:
    """Our measurement under each setting, with a "failure" where it crashed or gave a wrong answer."""
    release_memory()
    measure, rows = dict(case.measurements())["ours"], []
    for setting in tqdm(settings, case.name):
        with applied(setting):
            rows.append(attempt(measure))
    return rows


def spelt(setting: Setting) -> str:
    """The setting as the assignments to make in `tiling.py`. Of `MATMULS`, only the entries that differ are given."""
    if "MATMULS" not in setting:
        return "; ".join(f"{name} = {value}" for name, value in setting.items())
    lines = [
        f"MATMULS[{arch}].tilings[{least}] = Matmul({each.replace(' ', ', ')})"
        for arch, card in setting["MATMULS"].items()
        for least, each in card.tilings.items()
        if each != tiling.MATMULS[arch].tilings[least]
    ]
    return "; ".join(lines) or "MATMULS as it is"


def summary(swept: Sweep, results: list[tuple[Measurement, ...]]) -> str:
    """The table of a sweep, with its failures and its fastest setting by geometric mean over the cases.

    `results` has, for each setting, a measurement for each case.
    """
    times = [[math.inf if "failure" in row else median(row) for row in rows] for rows in results]
    means = [statistics.geometric_mean(each) for each in times]
    lines = [["Setting", *(f"{case.name}, ms" for case in swept.cases), "Time / present"]]
    for setting, own, mean in zip(swept.settings, times, means, strict=True):
        cells = (f"{each:.3f}" if math.isfinite(each) else "failed" for each in (*own, mean / means[0]))
        lines.append([spelt(setting), *cells])
    notes = [
        f"Failed: {spelt(setting)}, at {case.name}: {row['failure']}"
        for setting, rows in zip(swept.settings, results, strict=True)
        for case, row in zip(swept.cases, rows, strict=True)
        if "failure" in row
    ]
    if sum(map(math.isfinite, means)) > 1:  # a setting is only the fastest if another one worked too
        notes.append(f"Fastest: {spelt(swept.settings[means.index(min(means))])}")
    return "\n".join([markdown(lines), "", *notes, ""])


def main(argv: list[str] | None = None) -> int:
    """The exit status is 1 if any setting failed."""
    parser = argparse.ArgumentParser(prog="python -m bench.tune", description=__doc__)
    parser.add_argument("--constants", nargs="+", choices=CONSTANTS, default=CONSTANTS)
    parser.add_argument("--workers", type=int, help="processes that compile first; default: one a core; 0: none")
    parser.add_argument("--tiny", action="store_true", help="rehearse two settings of each, on any machine")
    arguments = parser.parse_args(argv)
    if not ON_GPU and not arguments.tiny:
        parser.error("there is no GPU to tune for; --tiny rehearses the sweep")
    chosen = {
        index: each._replace(settings=each.settings[: 2 if arguments.tiny else None])
        for index, each in enumerate(sweeps(arguments.tiny))
        if each.constant in arguments.constants
    }
    count = workers.default_count() if arguments.workers is None else arguments.workers
    if count > 0:
        jobs = [
            workers.Job(functools.partial(compile_one, arguments.tiny, index, setting, place), case.footprint)
            for index, each in chosen.items()
            for place, case in enumerate(each.cases)
            for setting in range(len(each.settings))
        ]
        workers.run_all(jobs, count)
    failed = False
    for each in chosen.values():
        by_case = [results_of(case, each.settings) for case in each.cases]
        print(summary(each, list(zip(*by_case, strict=True))), flush=True)
        failed |= any("failure" in row for rows in by_case for row in rows)
    if arguments.tiny:
        print(REHEARSAL)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
