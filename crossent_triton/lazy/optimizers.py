"""Noticing an optimiser's step, after which a head would give other logits.

A tensor's version does not show it: a fused optimiser, or one that steps through `.data`, leaves that as it is.
"""

import functools
import weakref
from typing import Protocol

from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..core.torch_internals import never_traced


class Pending(Protocol):
    def evaluate(self) -> object: ...


class StepCounter:
    """A hook for every optimiser in the process."""

    def __init__(self) -> None:
        self.count = 0
        self.pending: weakref.WeakSet[Pending] = weakref.WeakSet()  # work that has to be done before the next step

    @never_traced
    def __call__(self, *unused: object) -> None:
        if self.pending:
            for each in list(self.pending):
                each.evaluate()
        self.count += 1


@functools.cache
def step_counter() -> StepCounter:
    counter = StepCounter()
    register_optimizer_step_pre_hook(counter)
    return counter


def steps_taken() -> int:
    return step_counter().count
