"""The cases of a run, in the order in which they are measured."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..case import Benchmark, Priority
from ..measure import ON_GPU
from . import agreement, divergences, heads, logits, model, sampled, trainers

SUITES: dict[str, Callable[[bool], Iterable[Benchmark]]] = {
    "logits": logits.cases,
    "heads": heads.cases,
    "sampled": sampled.cases,
    "divergences": divergences.cases,
    "trainers": trainers.cases,
    "model": model.cases,
}


class Selection(NamedTuple):
    """Which cases to run, as the command line chose them. It is all that a worker needs to list the same ones."""

    suites: tuple[str, ...] = tuple(SUITES)
    tiny: bool = False
    headline: bool = False
    only: str = ""  # text that a case's name has to contain

    @property
    def timed(self) -> bool:
        return ON_GPU or self.tiny

    def cases(self) -> list[Benchmark]:
        """The chosen cases, by priority. Where nothing can be timed, they come from `agreement`."""
        timed = (case for suite in self.suites for case in SUITES[suite](self.tiny))
        every: Iterable[Benchmark] = timed if self.timed else agreement.cases()
        distinct: dict[tuple[str, str], Benchmark] = {}  # at tiny sizes, shapes coincide
        for case in sorted(every, key=lambda case: case.priority):
            if (
                self.only in case.name
                and case.suite in self.suites
                and not (self.headline and case.priority == Priority.NOT_HEADLINE)
            ):
                distinct.setdefault((case.suite, case.name), case)
        return list(distinct.values())
