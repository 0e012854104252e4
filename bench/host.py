"""The host's time for a step: Python's and PyTorch's, with nothing left for a device to do. It needs no GPU.

The kernels are compiled for an H100, and go the whole way to the driver, which is a stand-in that launches nothing.
The head's PyTorch matmuls are skipped too. What other operators remain run on CPU tensors too small to matter.
"""

import argparse
import functools
import math
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import crossent_triton as ct

TOKENS, WIDTH, CLASSES = 32, 64, 2048
STEPS_A_RUN = 10


def use_idle_driver() -> None:
    # Triton reads its variable when it is first imported.
    os.environ.update(TRITON_INTERPRET="0", CROSSENT_BACKEND="triton")
    import triton
    from triton.backends.compiler import GPUTarget

    properties = {"multiprocessor_count": 132, "max_shared_mem": 227 * 1024}
    registers, spills, most_threads = 64, 0, 1024
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            launcher_cls=lambda source, metadata: lambda *arguments: None,
            utils=SimpleNamespace(
                get_device_properties=lambda device: properties,
                load_binary=lambda *binary: (object(), object(), registers, spills, most_threads),
                unload_module=lambda module: None,
            ),
        )
    )


class Nothing(torch.autograd.Function):
    """What autograd itself takes, for comparison."""

    @staticmethod
    def forward(ctx: object, logits: Tensor) -> Tensor:
        return logits.new_empty(())

    @staticmethod
    def backward(ctx: object, upstream: Tensor) -> Tensor:
        return upstream.new_empty((TOKENS, CLASSES))


def step_of(loss_of: Callable[[], Tensor], *leaves: Tensor) -> Callable[[], object]:
    """Forward and backward for these leaves, or forward alone if there are none."""
    if not leaves:
        return torch.no_grad()(loss_of)
    ones = functools.cache(torch.ones)

    def step() -> object:
        loss = loss_of()
        return torch.autograd.grad(loss, leaves, ones(loss.shape, dtype=loss.dtype))

    return step


def shifted_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """As a trainer computes it."""
    return F.cross_entropy(logits.float()[:, :-1].contiguous().view(-1, CLASSES), labels[1:])


def every_step() -> dict[str, Callable[[], object]]:
    shapes = (TOKENS, CLASSES), (TOKENS, WIDTH), (CLASSES, WIDTH)
    logits, hidden, head = (torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    labels, frozen = torch.arange(TOKENS), head.detach()
    padded = labels.where(labels % 4 > 0, -100)
    return {
        "an autograd function that does nothing": step_of(lambda: Nothing.apply(logits), logits),
        "cross_entropy": step_of(lambda: ct.cross_entropy(logits, labels), logits),
        'cross_entropy, "none"': step_of(lambda: ct.cross_entropy(logits, labels, reduction="none"), logits),
        "cross_entropy, no gradient": step_of(lambda: ct.cross_entropy(logits, labels)),
        "linear_cross_entropy": step_of(lambda: ct.linear_cross_entropy(hidden, head, labels), hidden, head),
        "linear_cross_entropy, ignored tokens": step_of(
            lambda: ct.linear_cross_entropy(hidden, head, padded), hidden, head
        ),
        "linear_cross_entropy, library route": step_of(
            lambda: ct.linear_cross_entropy(hidden, head, labels, label_smoothing=0.1), hidden, head
        ),
        "linear_cross_entropy, no gradient": step_of(lambda: ct.linear_cross_entropy(hidden, head, labels)),
        "linear_token_stats, frozen head": step_of(
            lambda: ct.linear_token_stats(hidden, frozen, labels).log_probs, hidden
        ),
        "lazy_logits and F.cross_entropy": step_of(
            lambda: F.cross_entropy(ct.lazy_logits(hidden, head), labels), hidden, head
        ),
        "lazy_logits, cast, shifted and flattened": step_of(
            lambda: shifted_loss(ct.lazy_logits(hidden[None], head), labels), hidden, head
        ),
        "linear_cross_entropy, shifted": step_of(
            lambda: ct.linear_cross_entropy(hidden[None], head, labels[None], shift=1), hidden, head
        ),
        "lazy_logits, log_softmax and gather, frozen head": step_of(
            lambda: ct.lazy_logits(hidden, frozen).log_softmax(-1).gather(-1, labels[:, None]), hidden
        ),
        "linear_divergence": step_of(lambda: ct.linear_divergence(hidden, head, hidden, frozen), hidden, head),
    }


def microseconds(steps: dict[str, Callable[[], object]], runs: int) -> dict[str, float]:
    """Each step's time in its fastest run. The steps take turns, so that all share the machine's quiet moments."""
    least = dict.fromkeys(steps, math.inf)
    for step in steps.values():
        step()  # compiles
    for _ in range(runs):
        for name, step in steps.items():
            start = time.perf_counter()
            for _ in range(STEPS_A_RUN):
                step()
            least[name] = min(least[name], 1e6 * (time.perf_counter() - start) / STEPS_A_RUN)
    return least


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host", description=__doc__)
    parser.add_argument("--runs", type=int, default=300, help=f"of {STEPS_A_RUN} steps each")
    parser.add_argument("--only", default="", metavar="TEXT", help="the steps with this in their name")
    arguments = parser.parse_args(argv)
    use_idle_driver()
    torch.set_num_threads(1)
    # A CPU's bf16 matmuls all go through this function.
    with mock.patch("crossent_triton.linear.matmul.matmul_in_fp32_blocks", lambda *operands: None):
        times = microseconds(
            {name: step for name, step in every_step().items() if arguments.only in name}, arguments.runs
        )
    print("| Step | Host time, µs |\n|---|---|")
    for name, each in times.items():
        print(f"| {name} | {each:.0f} |")


if __name__ == "__main__":
    main()
