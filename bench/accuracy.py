"""The errors of the head on real models' hidden states, and a fine-tune with the fp8 backward beside one without."""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel

from crossent_triton import hf, linear_token_stats

from .measure import DEVICE

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
FINE_TUNED = "distilbert/distilgpt2"
FP8 = torch.float8_e4m3fn
# From hidden states, a head's weight and targets, to each target's log-probability.
Way = Callable[[Tensor, Tensor, Tensor], Tensor]


class HeadErrors(NamedTuple):
    log_probs: float  # the largest absolute error
    hidden_gradient: float  # these two are relative, in the L2 norm
    head_gradient: float


def unfused(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(hidden, head).float(), target, reduction="none")


WAYS: dict[str, Way] = {
    "PyTorch in bf16": unfused,
    "The default": lambda *tensors: linear_token_stats(*tensors).log_probs,
    "fp8 backward": lambda *tensors: linear_token_stats(*tensors, backward_dtype=FP8).log_probs,
}


def model_and_text(name: str) -> tuple[PreTrainedModel, Tensor]:
    """A pretrained model in fp32, and the token ids of some of Python's own documentation."""
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(name)(text[:100_000], return_tensors="pt", verbose=False).input_ids[0]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model.to(DEVICE)
    return model, ids.to(DEVICE)


def head_inputs(name: str, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last hidden states and the head, in bf16, and the next tokens."""
    model, ids = model_and_text(name)
    with torch.no_grad():
        hidden = model.base_model(ids[None, :tokens]).last_hidden_state[0]
    return hidden.bfloat16(), model.get_output_embeddings().weight.detach().bfloat16(), ids[1 : tokens + 1]


def errors(way: Way, hidden: Tensor, head: Tensor, target: Tensor) -> HeadErrors:
    """The errors of `way` on bf16 operands, against unfused PyTorch on the same operands in fp32."""

    def step(way: Way, dtype: torch.dtype) -> list[Tensor]:
        states, weight = (each.detach().to(dtype).requires_grad_() for each in (hidden, head))
        log_probs = way(states, weight, target)
        return [log_probs.detach(), *torch.autograd.grad(log_probs.mean(), (states, weight))]

    log_probs, dhidden, dhead = step(way, torch.bfloat16)
    exact_log_probs, exact_dhidden, exact_dhead = step(unfused, torch.float32)
    return HeadErrors(
        log_probs=float((log_probs - exact_log_probs).abs().max()),
        hidden_gradient=float((dhidden - exact_dhidden).norm() / exact_dhidden.norm()),
        head_gradient=float((dhead - exact_dhead).norm() / exact_dhead.norm()),
    )


def fine_tune(steps: int, backward_dtype: torch.dtype | None = None) -> list[float]:
    """The loss of each step of a short fine-tune of the patched model, under bf16 autocast."""
    model, ids = model_and_text(FINE_TUNED)
    hf.patch(model.train(), backward_dtype=backward_dtype)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []
    torch.manual_seed(0)
    for batch in ids.split(128)[:steps]:
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = model(input_ids=batch[None], labels=batch[None], use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.accuracy", description=__doc__)
    parser.add_argument("--tokens", type=int, default=1024, help="for the errors; 0 skips them")
    parser.add_argument("--steps", type=int, default=30, help="of the fine-tune; 0 skips it")
    arguments = parser.parse_args()
    for name in MODELS if arguments.tokens else ():
        tensors = head_inputs(name, arguments.tokens)
        for label, way in WAYS.items():
            found = errors(way, *tensors)
            gradients = f"dX {found.hidden_gradient:.2%}, dW {found.head_gradient:.2%}"
            print(f"{name}, {label}: log p {found.log_probs:.1e}, {gradients}", flush=True)
    if arguments.steps:
        bf16, fp8 = fine_tune(arguments.steps), fine_tune(arguments.steps, backward_dtype=FP8)
        gap = max(abs(a - b) for a, b in zip(bf16, fp8, strict=True))
        print(f"{FINE_TUNED}: over losses of {min(bf16):.1f} to {max(bf16):.1f}, fp8 differs by at most {gap:.1e}")


if __name__ == "__main__":
    main()
