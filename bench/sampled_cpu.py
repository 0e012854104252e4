"""The time of a step on a CPU: with `gradient_tolerance`, without it, and in PyTorch. Run it on an idle machine."""

import argparse
import collections
import os
import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode

from .inputs import Tensors, like_a_language_model
from .measure import ON_GPU, milliseconds
from .suites.sampled import OURS, STEEPNESS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def in_pytorch(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    """In fp32, since most CPUs are far slower at bf16 matmuls."""
    return F.cross_entropy(F.linear(hidden.float(), head.float()), target)


def step(loss: Callable[..., Tensor], given: Tensors) -> None:
    torch.autograd.grad(loss(*given), [each for each in given if each.requires_grad])


def compare(given: Tensors, rounds: int) -> str:
    """The contenders take turns, so that a change in the machine's speed hits them all."""
    with FlopCounterMode(display=False) as counter:
        step(OURS["ours"], given)
    matmuls = counter.get_total_flops() / (2 * len(given[0]) * given[1].numel())
    seconds = collections.defaultdict(list)
    for _ in range(rounds):
        for name, loss in (OURS | {"PyTorch": in_pytorch}).items():
            seconds[name].append(milliseconds(partial(step, loss, given))["median"] / 1e3)
    times = [
        f"{name} {statistics.median(each):.1f} s ({min(each):.1f} to {max(each):.1f})" for name, each in seconds.items()
    ]
    return f"{matmuls:.2f} matmuls; {'; '.join(times)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sampled_cpu", description=__doc__)
    parser.add_argument("--shape", nargs=3, type=int, default=[1024, 2048, 128256], metavar=("N", "H", "V"))
    parser.add_argument("--dtypes", nargs="+", choices=list(DTYPES), default=list(DTYPES))
    parser.add_argument("--data", choices=list(STEEPNESS), default="like gpt2")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if ON_GPU:
        parser.error("hide the GPU with CUDA_VISIBLE_DEVICES=")
    os.environ["CROSSENT_BACKEND"] = "torch"
    torch.manual_seed(0)
    tokens, hidden_size, classes = arguments.shape
    hidden, head, target = like_a_language_model(
        tokens, hidden_size, classes, STEEPNESS[arguments.data], dtype=torch.float32
    )
    for name in arguments.dtypes:
        states, weight = (each.detach().to(DTYPES[name]).requires_grad_() for each in (hidden, head))
        for trains_head in (False, True):
            found = compare((states, weight.requires_grad_(trains_head), target), arguments.rounds)
            print(f"{name}, {'trained' if trains_head else 'frozen'}: {found}", flush=True)


if __name__ == "__main__":
    main()
