"""A benchmark case: the inputs, the contenders, and how each is checked and then timed."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from .measure import milliseconds, peak_bytes

Row = dict[str, Any]
CHECKED_LOGITS = 2**26  # at a time, in float64
# Of the loss and of each gradient. Working in bf16 costs up to a third of it, and a wrong formula far more.
WORST_ERROR = 0.03


class Benchmark(Protocol):
    suite: str
    name: str

    def measurements(self) -> Iterator[tuple[str, Callable[[], Row]]]:
        """Each contender's name, and the function that measures it."""


@dataclass
class Case:
    """Each contender takes the tensors from `make`, and returns a mean over tokens. The first has one row a token."""

    suite: str
    name: str
    make: Callable[[], tuple[Tensor, ...]]
    contenders: dict[str, Callable[..., Tensor]]
    exact: Callable[..., Tensor]  # the same in any dtype, unfused
    shared: tuple[int, ...] = ()  # the tensors that do not have one row a token
    upstream: float = 1.0
    timed: bool = True
    work: dict[str, float] = field(default_factory=dict)  # the "bytes" or "flops" that a step cannot do without

    def reference(self, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        """The loss and the gradients in float64, a few tokens at a time. Of per-token gradients, only the first few."""

        def widened(tensor: Tensor) -> Tensor:
            return (
                tensor.detach().double().requires_grad_(tensor.requires_grad) if tensor.is_floating_point() else tensor
            )

        def counted(chunk: Any) -> int:
            return len(chunk[0]) if chunk[-1].is_floating_point() else int((chunk[-1] != -100).sum())

        shared, loss, first = {i: widened(tensors[i]) for i in self.shared}, torch.zeros(()), None
        widest = max(tensors[0][0].numel(), *(len(each) for each in shared.values()), 1)
        total, tokens = counted(tensors), max(CHECKED_LOGITS // widest, 1)
        for start in range(0, len(tensors[0]), tokens):
            chunk = [shared[i] if i in shared else widened(x[start : start + tokens]) for i, x in enumerate(tensors)]
            first = first or chunk
            part = self.exact(*chunk) * (counted(chunk) / total)
            if start == 0 or shared:
                (part * self.upstream).backward()
            loss = loss + part.detach()
        return [loss, *(each.grad for each in first or () if each.grad is not None)]

    def measure(self, contender: Callable[..., Tensor], originals: tuple[Tensor, ...], exact: list[Tensor]) -> Row:
        # Copies, because some contenders overwrite their logits.
        tensors = [each.detach().clone().requires_grad_(each.requires_grad) for each in originals]
        wanted = [each for each in tensors if each.requires_grad]
        upstream = torch.tensor(self.upstream, device=tensors[0].device)

        def step() -> list[Tensor]:
            loss = contender(*tensors)
            return [loss, *torch.autograd.grad(loss, wanted, upstream)]

        start = time.perf_counter()
        errors = [relative_error(a[: len(b)] if b.dim() else a, b) for a, b in zip(step(), exact, strict=True)]
        row: Row = {"loss_error": errors[0], "gradient_error": max(errors[1:])}
        if not all(error <= WORST_ERROR for error in errors):
            row["failure"] = "disagrees with float64"  # timed all the same: some peers approximate on purpose
        if not self.timed:
            return row
        row |= {
            "first_call_s": time.perf_counter() - start,
            "step_ms": milliseconds(step),
            "peak_bytes": peak_bytes(step),
        }
        if self.suite == "logits":
            row["forward_ms"] = milliseconds(torch.no_grad()(lambda: contender(*tensors)))
        return {**row, **self.work}

    def measurements(self) -> Iterator[tuple[str, Callable[[], Row]]]:
        torch.manual_seed(0)
        tensors = self.make()
        exact = self.reference(tensors)
        for name, contender in self.contenders.items():
            yield name, lambda contender=contender: self.measure(contender, tensors, exact)  # type: ignore[misc]


def relative_error(actual: Tensor, exact: Tensor) -> float:
    """Summed, not squared: the square of one target's entry would hide the whole rest of its row."""
    return float(((actual.detach().double() - exact).abs().sum() / exact.abs().sum()).item())
