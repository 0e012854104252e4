"""A benchmark case: its inputs, its ceiling, and how each contender is checked and then timed."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Protocol

import torch
from torch import Tensor

from .ceilings import Ceiling
from .inputs import Tensors
from .measure import ON_GPU, WARM_UP, milliseconds, peak_bytes
from .reference import WORST_ERROR, Reference

Row = dict[str, Any]
Loss = Callable[..., Tensor]
Contenders = dict[str, Loss]
Measurements = Iterator[tuple[str, Callable[[], Row]]]


class Rank(IntEnum):
    """The order of a run, so that one that is cut short has the most telling figures."""

    FIRST = 0
    MAIN = 1
    VARIANT = 2
    NOT_HEADLINE = 3


def is_ours(contender: str) -> bool:
    return contender.startswith("ours")


def compiles(contender: str) -> bool:
    return not contender.startswith("PyTorch")


def judged(errors: dict[str, float]) -> Row:
    """One that disagrees is timed all the same: some peers approximate on purpose."""
    agrees = all(error <= WORST_ERROR for error in errors.values())
    return dict(errors) if agrees else {**errors, "failure": "disagrees with float64"}


class Benchmark(Protocol):
    suite: str
    name: str
    rank: Rank
    footprint: int
    contenders: dict[str, Callable[..., Any]]

    def compile(self, contender: str) -> None:
        """Runs a contender, only so that its kernels reach the disk caches."""

    def measurements(self) -> Measurements:
        """The ceiling and then each contender: its name, and the function that measures it."""


@dataclass
class Case:
    """Each contender takes the tensors from `make`, and returns a mean over tokens."""

    suite: str
    name: str
    make: Callable[[], Tensors]
    contenders: Contenders
    exact: Loss  # the same, unfused and in any dtype
    ceiling: Ceiling | None = None  # without one, contenders are checked and not timed
    rank: Rank = Rank.MAIN
    footprint: int = 0  # about the bytes of device memory that a contender which compiles will need
    shared: tuple[int, ...] = ()  # the places of the tensors that do not have one row a token
    upstream: float = 1.0

    def step_of(self, contender: str, tensors: Tensors) -> Callable[[], Tensors]:
        """Returns the loss, and the gradients of the tensors that require one."""
        loss_of, wanted = self.contenders[contender], [each for each in tensors if each.requires_grad]
        upstream = torch.tensor(self.upstream, device=tensors[0].device)

        def step() -> Tensors:
            loss = loss_of(*tensors)
            return loss, *torch.autograd.grad(loss, wanted, upstream)

        return step if wanted else torch.no_grad()(lambda: (loss_of(*tensors),))

    def compile(self, contender: str) -> None:
        step = self.step_of(contender, self.make())
        for _ in range(WARM_UP + 1 if ON_GPU else 1):
            step()

    def measure(self, contender: str, originals: Tensors, reference: Reference) -> Row:
        tensors = tuple(each.detach().clone().requires_grad_(each.requires_grad) for each in originals)
        step = self.step_of(contender, tensors)
        # The step that is checked must be of the kind that is timed, which a first step is not.
        for _ in range(WARM_UP if ON_GPU or self.ceiling is None else 0):
            step()
            tensors[0].detach().copy_(originals[0].detach())  # some contenders overwrite their logits
        row = judged(reference.errors(*step()))
        return row if self.ceiling is None else {**row, "step_ms": milliseconds(step), "peak_bytes": peak_bytes(step)}

    def measurements(self) -> Measurements:
        torch.manual_seed(0)
        tensors = self.make()
        reference = Reference(self.exact, tensors, self.shared, self.upstream)
        if (ceiling := self.ceiling) is not None:
            yield ceiling.name, lambda: {"ceiling": True, "step_ms": milliseconds(ceiling.step_on(tensors))}
        for contender in self.contenders:
            yield contender, functools.partial(self.measure, contender, tensors, reference)
