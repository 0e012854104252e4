"""`gradient_tolerance` on real models, where it is most likely to fail: hard inputs, and the mean of many draws."""

import argparse
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from crossent_triton import linear_cross_entropy, linear_divergence
from crossent_triton.linear.backward import chances, sampled

from .forced_sampling import forced_sampling
from .sampled_errors import MODELS, RealModel
from .text import add_text_argument

DRAWS = 64


class Case(NamedTuple):
    hidden: Tensor
    weight: Tensor
    target: Tensor
    bias: Tensor | None
    upstream: float = 1.0
    token_weight: Tensor | None = None
    teacher_hidden: Tensor | None = None  # for the same head. With it the loss is the KL divergence

    def gradients(self, tolerance: float | None) -> tuple[Tensor, ...]:
        wanted = self.hidden.detach().requires_grad_(), self.weight.detach().requires_grad_()
        loss: Callable[..., Tensor] = partial(
            linear_cross_entropy, *wanted, self.target, token_weight=self.token_weight
        )
        if self.teacher_hidden is not None:
            loss = partial(linear_divergence, *wanted, self.teacher_hidden, self.weight, teacher_bias=self.bias)
        return torch.autograd.grad(loss(linear_bias=self.bias, gradient_tolerance=tolerance) * self.upstream, wanted)

    def in_float64(self) -> tuple[Tensor, Tensor]:
        """Both gradients by their formula, for a loss that is a mean over the tokens."""
        hidden, weight = self.hidden.double(), self.weight.double()
        head = partial(F.linear, weight=weight, bias=None if self.bias is None else self.bias.double())
        dlogits = head(hidden).softmax(1)
        if self.teacher_hidden is None:
            dlogits[torch.arange(len(hidden)), self.target] -= 1
        else:
            dlogits -= head(self.teacher_hidden.double()).softmax(1)
        if self.token_weight is not None:
            dlogits *= self.token_weight[:, None]
        dlogits *= self.upstream / len(hidden)
        return dlogits @ weight, dlogits.t() @ hidden


def hard_cases(usual: Case) -> Iterator[tuple[str, Case]]:
    hidden, weight, target, bias = usual[:4]
    yield "a fresh head", Case(hidden, torch.randn_like(weight) * 0.02, target, None)
    yield "a head of zeros", Case(hidden, torch.zeros_like(weight), target, None)
    yield "three tokens", Case(hidden[5:8], weight, target[5:8], bias)
    yield "fp16", Case(hidden.half(), weight.half(), target, None if bias is None else bias.half(), upstream=1024.0)
    yield "an upstream gradient of 1e-20", usual._replace(upstream=1e-20)
    first, second = torch.randn(2, len(target), device=target.device)
    yield "uneven and signed token_weight", usual._replace(token_weight=(2 * first).exp() * second.sign())
    # Each odd class becomes a near copy of the one before it.
    twins = weight.clone()
    twins[1::2] = weight[:-1:2] + 0.01 * weight[1::2]
    yield "near-equal rows", usual._replace(weight=twins)
    yield (
        "a student close to its teacher",
        usual._replace(teacher_hidden=hidden * (1 + 0.02 * torch.randn_like(hidden))),
    )


def errors(found: tuple[Tensor, ...], exact: tuple[Tensor, ...]) -> list[float]:
    """Each gradient's, over its norm. One that should be zero has to be zero."""
    return [float((a - b).norm() / b.norm().clamp(min=1e-300)) for a, b in zip(found, exact, strict=True)]


def as_text(found: list[float]) -> str:
    return "dX {:.2%}, dW {:.2%}".format(*found)


def report_hard_cases(usual: Case, tolerances: list[float]) -> None:
    for name, case in hard_cases(usual):
        exact = case.in_float64()
        rounding = errors(case.gradients(None), exact)
        print(f"  {name}. Without a tolerance: {as_text(rounding)}", flush=True)
        for tolerance in tolerances:
            found = errors(case.gradients(tolerance), exact)
            beyond = max(math.sqrt(max(a**2 - b**2, 0)) for a, b in zip(found, rounding, strict=True)) / tolerance
            print(f"    at {tolerance:.1%}: {as_text(found)}. Beyond rounding, {beyond:.2f} tolerances", flush=True)


def report_bias(case: Case, tolerance: float) -> None:
    exact, generator = case.in_float64(), random.Random(0)
    sums, one_draw, zero_rows = [torch.zeros_like(each) for each in exact], torch.zeros(2), 0
    with mock.patch.object(sampled, "offsets_from", lambda seed: generator.choices(range(chances.CERTAIN), k=2)):
        for _ in range(DRAWS):
            found = case.gradients(tolerance)
            for total, each in zip(sums, found, strict=True):
                total.add_(each)
            one_draw += torch.tensor(errors(found, exact)) / DRAWS
            zero_rows += int((~found[1].any(1) & exact[1].to(found[1].dtype).any(1)).sum())
    mean = errors(tuple(total / DRAWS for total in sums), exact)
    print(f"  at {tolerance:.1%}, one draw: {as_text(one_draw.tolist())}. The mean of {DRAWS}: {as_text(mean)}")
    print(f"  rows of dW that were wrongly zero: {zero_rows}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sampled_stress", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--tolerances", nargs="+", type=float, default=[0.005, 0.01, 0.03])
    parser.add_argument("--tokens", type=int, default=1024)
    add_text_argument(parser)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for name in (MODELS[each] for each in arguments.models):
        print(name, flush=True)
        real = RealModel(name)
        hidden, target = real.first_tokens(arguments.text, arguments.tokens)
        usual = Case(hidden.bfloat16(), real.weight, target, real.bias)
        with forced_sampling():
            report_hard_cases(usual, arguments.tolerances)
            report_bias(usual, max(arguments.tolerances))


if __name__ == "__main__":
    main()
