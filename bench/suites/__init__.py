"""The cases of a run, in the order in which they are measured."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from ..case import Benchmark, Rank
from ..measure import ON_GPU
from . import agreement, divergences, heads, logits, model

SUITES: dict[str, Callable[[bool], Iterable[Benchmark]]] = {
    "logits": logits.cases,
    "heads": heads.cases,
    "divergences": divergences.cases,
    "model": model.cases,
}


class Selection(NamedTuple):
    """All that another process needs to list the same cases."""

    suites: tuple[str, ...] = tuple(SUITES)
    tiny: bool = False
    headline: bool = False
    only: str = ""

    @property
    def timed(self) -> bool:
        return ON_GPU or self.tiny

    def cases(self) -> list[Benchmark]:
        timed = (case for suite in self.suites for case in SUITES[suite](self.tiny))
        every: Iterable[Benchmark] = timed if self.timed else agreement.cases()
        distinct: dict[tuple[str, str], Benchmark] = {}  # at tiny sizes, shapes coincide
        for case in sorted(every, key=lambda case: case.rank):
            if (
                self.only in case.name
                and case.suite in self.suites
                and not (self.headline and case.rank == Rank.NOT_HEADLINE)
            ):
                distinct.setdefault((case.suite, case.name), case)
        return list(distinct.values())
