"""Sweep the launch constants, with and without clusters, and print the lines to put in `kernels/tiling.py`."""

import argparse
import itertools
import statistics
from typing import Any
from unittest import mock

from tqdm import tqdm

import crossent_triton as ct
from crossent_triton.backend import kernels
from crossent_triton.kernels import tiling
from crossent_triton.kernels.tiling import Tuning

from .case import Case
from .measure import ON_GPU
from .report import REHEARSAL, markdown
from .run import attempt
from .suites import class_inputs, unfused

# Warps, blocks in a cluster, values held, values a step.
GRIDS = {
    "CLUSTERED": ((2, 4, 8), (8,), (88, 128, 152), (96,)),
    "SINGLE_BLOCK": ((4, 8, 16), (1,), (64, 96, 160), (32, 96)),
    "STREAMING": ((4, 8, 16), (1,), (32,), (32, 64)),
}


def fits_registers(tuning: Tuning) -> bool:
    return max(tuning.held_values, tuning.step_values) + 32 <= 65536 // (32 * tuning.warps)


def step_time(name: str, tuning: Tuning, tokens: int, classes: int, machine: Any) -> float:
    """Infinite for constants that fail or give a wrong answer."""
    reduction = "none" if name == "STREAMING" else "mean"
    contenders = {"ours": lambda x, t: ct.cross_entropy(x, t, reduction=reduction).mean()}
    case = Case("tune", name, lambda: class_inputs(tokens, classes), contenders, unfused)
    pretended = machine._replace(clusters=name == "CLUSTERED")
    with mock.patch.object(tiling, name, tuning), mock.patch.object(kernels(), "machine_of", lambda device: pretended):
        row = attempt(lambda: next(case.measurements())[1]())
    return float(row["step_ms"]["median"]) if "failure" not in row else float("inf")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.tune", description=__doc__)
    parser.add_argument("--vocabularies", nargs="+", type=int, default=[50257, 128256, 262144])
    parser.add_argument("--tiny", action="store_true", help="rehearse at a tiny size, on any machine")
    arguments = parser.parse_args()
    if not ON_GPU and not arguments.tiny:
        parser.error("there is no GPU to tune for; --tiny rehearses the sweep")
    tokens, vocabularies = (2, [601]) if arguments.tiny else (4096, arguments.vocabularies)
    machine = kernels().machine_of(class_inputs(1, 1)[0].device)

    lines, best = [["Table", *Tuning._fields, *(f"V={classes}, ms" for classes in vocabularies)]], []
    for name, grid in GRIDS.items():
        if name == "CLUSTERED" and not machine.clusters:
            print("No clusters: they need sm_90 or sm_100, and Triton 3.8 or later.")
            continue
        tunings = dict.fromkeys(
            [getattr(tiling, name), *filter(fits_registers, map(Tuning._make, itertools.product(*grid)))]
        )
        times = {
            tuning: [step_time(name, tuning, tokens, classes, machine) for classes in vocabularies]
            for tuning in tqdm(list(tunings)[: 2 if arguments.tiny else None], name)
        }
        lines += [[name, *map(str, tuning), *(f"{each:.3f}" for each in own)] for tuning, own in times.items()]
        best.append(f"{name} = {min(times, key=lambda tuning: statistics.geometric_mean(times[tuning]))}")
    print(markdown(lines), "", *best, *[REHEARSAL] * arguments.tiny, sep="\n")


if __name__ == "__main__":
    main()
