"""The plain PyTorch path on one core of a CPU, as a multiple of the time of the same loss as PyTorch users write it."""

import argparse
import math
import os
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import crossent_triton as ct

from . import unfused
from .case import Loss
from .inputs import Tensors
from .report import markdown

# Tokens by classes, for each column of the table.
SHAPES = {
    "4 million logits": ((33, 128256), (4100, 1000)),
    "1 million": ((21, 50257), (10000, 100)),
    "64,000": ((2, 32000), (64, 1000)),
}
HIDDEN = 256


def logits_and_labels(tokens: int, classes: int) -> Tensors:
    return 2 * torch.randn(tokens, classes), torch.randint(classes, (tokens,))


def two_sides(apart: float, tokens: int, classes: int) -> Tensors:
    teacher = 2 * torch.randn(tokens, classes)
    return teacher + apart * torch.randn(tokens, classes), teacher


def head_and_labels(tokens: int, classes: int) -> Tensors:
    head = torch.randn(classes, HIDDEN).div_(8).requires_grad_()
    return torch.randn(tokens, HIDDEN), head, torch.randint(classes, (tokens,))


def with_entropy(logits: Tensor, target: Tensor) -> Tensor:
    stats = ct.token_stats(logits, target, entropy=True)
    assert stats.entropy is not None
    return unfused.with_entropy_bonus(stats.log_probs, stats.entropy)


# For each row of the table: what makes its inputs, our loss, and PyTorch's.
CALLS: dict[str, tuple[Callable[[int, int], Tensors], Loss, Loss]] = {
    "`cross_entropy`": (logits_and_labels, ct.cross_entropy, unfused.cross_entropy),
    "`token_stats`, with the entropy": (
        logits_and_labels,
        with_entropy,
        lambda *tensors: unfused.with_entropy_bonus(*unfused.log_probs_and_entropy(*tensors)),
    ),
    "`binary_cross_entropy_with_logits`": (
        lambda *shape: (torch.randn(shape), torch.rand(shape)),
        ct.binary_cross_entropy_with_logits,
        unfused.binary,
    ),
    **{
        f"`divergence`, {kind}{how}": (
            partial(two_sides, apart),
            partial(ct.divergence, beta=beta),
            partial(unfused.divergence, beta=beta),
        )
        for kind, beta in (("forward KL", 0.0), ("reverse KL", 1.0), ("Jensen-Shannon", 0.5))
        for how, apart in (("", 2.0), (", close sides", 1e-3))
    },
    "`linear_cross_entropy`": (head_and_labels, ct.linear_cross_entropy, unfused.linear_cross_entropy),
    "`linear_topk`, k=16": (
        lambda *shape: head_and_labels(*shape)[:2],
        lambda hidden, head: ct.linear_topk(hidden, head, 16).log_probs.mean(),
        lambda hidden, head: (hidden @ head.t()).log_softmax(-1).topk(16).values.mean(),
    ),
    "`linear_divergence`, from stored logits": (
        lambda *shape: (*head_and_labels(*shape)[:2], 2 * torch.randn(shape)),
        ct.linear_divergence,
        lambda hidden, head, teacher_logits: unfused.divergence(hidden @ head.t(), teacher_logits, beta=0.0),
    ),
    "`F.cross_entropy` of `lazy_logits`": (
        head_and_labels,
        lambda hidden, head, target: F.cross_entropy(ct.lazy_logits(hidden, head), target),
        unfused.linear_cross_entropy,
    ),
}


def time_ratio(tensors: Tensors, ours: Loss, pytorchs: Loss, runs: int) -> float:
    """Of the least processor time of a step. The two take turns, so that they share the machine's quiet moments."""
    leaves, least = [each for each in (tensors[0].requires_grad_(), *tensors[1:]) if each.requires_grad], [math.inf] * 2
    for _ in range(runs):
        for index, loss_of in enumerate((ours, pytorchs)):
            start = time.process_time()
            torch.autograd.grad(loss_of(*tensors), leaves)
            least[index] = min(least[index], time.process_time() - start)
    return least[0] / least[1]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plain", description=__doc__)
    parser.add_argument("--runs", type=int, default=7)
    parser.add_argument("--only", default="", metavar="TEXT", help="the calls with this in their name")
    arguments = parser.parse_args(argv)
    os.environ["CROSSENT_BACKEND"] = "torch"
    torch.set_num_threads(1)
    lines = [["Call", *SHAPES]]
    for name, (make, ours, theirs) in CALLS.items():
        if arguments.only in name:
            ratios = [[time_ratio(make(*at), ours, theirs, arguments.runs) for at in two] for two in SHAPES.values()]
            lines.append([name, *(" and ".join(f"{each:.1f}" for each in two) for two in ratios)])
    print(markdown(lines))


if __name__ == "__main__":
    main()
