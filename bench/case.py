"""A benchmark case: its inputs, its ceiling, and how each contender is checked and then timed.

A contender is one implementation of the case's loss: ours, or a peer's. The ceiling is the fastest that any could be.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import torch
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from .ceilings import Ceiling
from .inputs import Tensors
from .measure import ON_GPU, WARM_UP, Timing, milliseconds, peak_bytes
from .reference import WORST_ERROR, Errors, Reference


class Measurement(Errors, total=False):
    """One row of a results file: what was found for one contender, or for the ceiling, in one case."""

    suite: str
    case: str
    contender: str
    ceiling: bool  # true in the row of the case's ceiling
    peer: bool  # and in that of another library's contender
    step_ms: Timing
    peak_bytes: int
    matmuls: float  # the flops that ran, over those of one dense matmul
    failure: str


Loss = Callable[..., Tensor]
Contenders = dict[str, Loss]
Measurements = Iterator[tuple[str, Callable[[], Measurement]]]


class Priority(IntEnum):
    """The order of a run, so that one that is cut short has the most telling figures."""

    FIRST = 0
    MAIN = 1
    VARIANT = 2
    NOT_HEADLINE = 3


def is_ours(contender: str) -> bool:
    return contender.startswith("ours")


def compiles(contender: str) -> bool:
    """Whether the contender has kernels to compile first, as all but eager PyTorch do."""
    return not contender.startswith("PyTorch")


def judged(errors: Errors) -> Measurement:
    """The errors as a measurement, marked as a failure if they are too large.

    Such a contender is timed all the same, because some peers approximate on purpose.
    """
    agrees = errors["loss_error"] <= WORST_ERROR and errors.get("gradient_error", 0.0) <= WORST_ERROR
    return {**errors} if agrees else {**errors, "failure": "disagrees with float64"}


class Benchmark(Protocol):
    """What a run needs of a case. `Case` is the usual kind, and a model's whole training step is the other."""

    suite: str
    name: str
    priority: Priority
    footprint: int

    @property
    def contenders(self) -> Collection[str]:
        """Their names."""

    def compile(self, contender: str) -> None:
        """Runs a contender, only so that its kernels reach the disk caches."""

    def measurements(self) -> Measurements:
        """The ceiling and then each contender: its name, and the function that measures it."""


@dataclass
class Case:
    """One loss on one set of inputs. Each contender takes the tensors from `make`, and returns a mean over tokens."""

    suite: str
    name: str
    make: Callable[[], Tensors]
    contenders: Contenders
    exact: Loss  # the same loss, unfused and for any dtype, from which the float64 reference is made
    ceiling: Ceiling
    priority: Priority = Priority.MAIN
    footprint: int = 0  # about the bytes of device memory that a contender which compiles will need
    shared: tuple[int, ...] = ()  # the indices of the tensors that do not have a row for each token
    upstream: float = 1.0  # the gradient that backward starts from
    timed: bool = True  # if not, the contenders are only checked
    sampled: bool = False  # if so, errors are in the L2 norm, as a tolerance is, and our matmuls are counted

    def step_of(self, contender: str, tensors: Tensors) -> Callable[[], Tensors]:
        """A function that runs the contender once, and returns the loss and the gradients that the tensors require."""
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

    def measure(self, contender: str, originals: Tensors, reference: Reference) -> Measurement:
        """Check one contender against the reference and then time it, on its own copy of the inputs."""
        tensors = tuple(each.detach().clone().requires_grad_(each.requires_grad) for each in originals)
        step = self.step_of(contender, tensors)
        # The step that is checked must be of the kind that is timed, which a first step is not.
        for _ in range(WARM_UP if ON_GPU or not self.timed else 0):
            step()
            tensors[0].detach().copy_(originals[0].detach())  # some contenders overwrite their logits
        row = judged(reference.errors(*step(), norm=2 if self.sampled else 1))
        if self.sampled and is_ours(contender):
            with FlopCounterMode(display=False) as counter:
                step()
            row["matmuls"] = counter.get_total_flops() / (2 * len(tensors[0]) * tensors[1].numel())
        return {**row, "step_ms": milliseconds(step), "peak_bytes": peak_bytes(step)} if self.timed else row

    def measurements(self) -> Measurements:
        torch.manual_seed(0)
        tensors = self.make()
        reference = Reference(self.exact, tensors, self.shared, self.upstream)
        if self.timed:
            yield self.ceiling.name, lambda: {"ceiling": True, "step_ms": milliseconds(self.ceiling.step_on(tensors))}
        for contender in self.contenders:
            yield contender, functools.partial(self.measure, contender, tensors, reference)
