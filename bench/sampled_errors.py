"""What `gradient_tolerance` does on real models: the matmuls that run, and each gradient's error against float64."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer

from crossent_triton import linear_cross_entropy

from .measure import DEVICE
from .text import add_text_argument, documents

MODELS = {
    "gpt2": "openai-community/gpt2",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "xlm-r": "FacebookAI/xlm-roberta-base",
}
LENGTH, MASKED = 512, 128  # the tokens of a document that a model sees, and that a masked model predicts
BACKBONE_DOCUMENTS = 2
REFERENCE_TOKENS = 256


class Scored(NamedTuple):
    hidden: Tensor  # the head's input
    target: Tensor


class RealModel:
    """A pretrained model in fp32 that stops short of its head. The head's weight and bias are taken in bf16."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.mask_token = AutoTokenizer.from_pretrained(name).mask_token_id
        kind = AutoModelForCausalLM if self.mask_token is None else AutoModelForMaskedLM
        self.model = kind.from_pretrained(name, dtype=torch.float32).to(DEVICE)
        head = self.model.get_output_embeddings()
        self.weight = head.weight.detach().bfloat16()
        self.bias = None if head.bias is None else head.bias.detach().bfloat16()
        head.forward = lambda hidden: hidden

    def scored(self, documents: list[Tensor]) -> Scored:
        hidden, target, generator = [], [], torch.Generator().manual_seed(0)
        for ids in (each.to(DEVICE) for each in documents):
            inputs, places, labels = ids[:LENGTH], torch.arange(LENGTH), ids[1 : LENGTH + 1]
            if self.mask_token is not None:
                places = (torch.randperm(LENGTH - 1, generator=generator)[:MASKED] + 1).sort().values
                inputs, labels = inputs.index_fill(0, places.to(DEVICE), self.mask_token), inputs[places]
            hidden.append(self.model(inputs[None]).logits[0, places])
            target.append(labels)
        return Scored(torch.cat(hidden), torch.cat(target))

    @torch.no_grad()
    def first_tokens(self, text: Path | None, count: int) -> Scored:
        """Of as many of the text's documents as have `count` tokens to score."""
        texts = documents(self.name, text, LENGTH + 1)
        return self.scored(texts[: count // (LENGTH if self.mask_token is None else MASKED)])

    def unfused(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        """PyTorch's loss, with its rounding. The matmul is widened by hand, since most CPUs are slow at bf16."""
        wide = torch.promote_types(weight.dtype, torch.float32)
        logits = F.linear(hidden.to(wide), weight.to(wide), None if self.bias is None else self.bias.to(wide))
        return F.cross_entropy(logits.to(weight.dtype).to(wide), target)

    def in_float64(self, scored: Scored) -> tuple[Tensor, Tensor]:
        """Both gradients, from the same bf16 operands."""
        hidden, weight = (each.detach().bfloat16().double().requires_grad_() for each in (scored.hidden, self.weight))
        for part, target in zip(hidden.split(REFERENCE_TOKENS), scored.target.split(REFERENCE_TOKENS), strict=True):
            (self.unfused(part, weight, target) * len(part) / len(hidden)).backward()
        assert hidden.grad is not None and weight.grad is not None
        return hidden.grad, weight.grad

    def gradients(self, loss: Callable[..., Tensor], scored: Scored, trains_head: bool) -> tuple[Tensor, ...]:
        hidden = scored.hidden.detach().bfloat16().requires_grad_()
        weight = self.weight.detach().requires_grad_(trains_head)
        return torch.autograd.grad(loss(hidden, weight, scored.target), (hidden, weight)[: 1 + trains_head])

    def of_backbone(self, scored: Scored, dhidden: Tensor) -> Tensor:
        """The gradient of all the parameters below the head, as one vector."""
        parameters = list(self.model.parameters())
        found = torch.autograd.grad(scored.hidden, parameters, dhidden.float(), retain_graph=True, allow_unused=True)
        return torch.cat([each.flatten() for each in found if each is not None])


def error(found: Tensor, exact: Tensor) -> str:
    return f"{float((found - exact).norm(dtype=torch.float64) / exact.norm(dtype=torch.float64)):.2%}"


def report_head(real: RealModel, scored: Scored, losses: dict[str, Callable[..., Tensor]]) -> None:
    exact = real.in_float64(scored)
    for name, loss in losses.items():
        for trains_head in (False, True):
            with FlopCounterMode(display=False) as counter:
                found = real.gradients(loss, scored, trains_head)
            matmuls = counter.get_total_flops() / (2 * len(scored.target) * real.weight.numel())
            errors = ", ".join(
                f"{label} {error(a, b)}" for label, a, b in zip(("dX", "dW"), found, exact, strict=False)
            )
            print(f"  {name}, {'trained' if trains_head else 'frozen'}: {matmuls:.2f} matmuls, {errors}", flush=True)


def report_backbone(real: RealModel, scored: Scored, losses: dict[str, Callable[..., Tensor]]) -> None:
    exact = real.of_backbone(scored, real.in_float64(scored)[0])
    dense = partial(linear_cross_entropy, linear_bias=real.bias)
    losses = {"PyTorch in bf16": real.unfused, "without a tolerance": dense, **losses}
    for name, loss in losses.items():
        found = real.of_backbone(scored, real.gradients(loss, scored, trains_head=False)[0])
        print(f"  {name}: backbone {error(found, exact)}, on {len(scored.target)} tokens", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sampled_errors", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--tolerances", nargs="+", type=float, default=[0.005, 0.01, 0.03])
    parser.add_argument("--tokens", type=int, default=8192, help="0 measures only the backbone's error")
    add_text_argument(parser)
    arguments = parser.parse_args()
    for name in (MODELS[each] for each in arguments.models):
        print(name, flush=True)
        real, texts = RealModel(name), documents(name, arguments.text, LENGTH + 1)
        losses: dict[str, Callable[..., Tensor]] = {
            f"at {each:.1%}": partial(linear_cross_entropy, linear_bias=real.bias, gradient_tolerance=each)
            for each in arguments.tolerances
        }
        report_backbone(real, real.scored(texts[:BACKBONE_DOCUMENTS]), losses)
        if arguments.tokens:
            scored = real.first_tokens(arguments.text, arguments.tokens)
            print(f"  {len(scored.target)} tokens")
            report_head(real, scored, losses)


if __name__ == "__main__":
    main()
