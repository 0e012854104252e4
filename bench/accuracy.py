"""The errors of the head on real models' hidden states, and a fine-tune with the fp8 backward beside one without."""

import argparse
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from crossent_triton import hf, linear_token_stats

from .measure import DEVICE

MODELS = ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
FINE_TUNED = "distilbert/distilgpt2"
FP8: dict[str, Any] = {"backward_dtype": torch.float8_e4m3fn}
LogProbs = Callable[[Tensor, Tensor, Tensor], Tensor]


def unfused(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return -F.cross_entropy(F.linear(hidden, head).float(), target, reduction="none")


WAYS: dict[str, LogProbs] = {
    "PyTorch in bf16": unfused,
    "The default": lambda *tensors: linear_token_stats(*tensors).log_probs,
    "fp8 backward": lambda *tensors: linear_token_stats(*tensors, **FP8).log_probs,
}


def model_and_text(name: str) -> tuple[Any, Tensor]:
    text = " ".join(" ".join(topics.values()).split())
    ids = AutoTokenizer.from_pretrained(name)(text[:100_000], return_tensors="pt", verbose=False).input_ids[0]
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model.to(DEVICE), ids.to(DEVICE)


def head_inputs(name: str, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
    """The last hidden states and the head, in bf16, and the next tokens."""
    model, ids = model_and_text(name)
    with torch.no_grad():
        hidden = model.base_model(ids[None, :tokens]).last_hidden_state[0]
    return hidden.bfloat16(), model.get_output_embeddings().weight.detach().bfloat16(), ids[1 : tokens + 1]


def errors(way: LogProbs, hidden: Tensor, head: Tensor, target: Tensor) -> list[float]:
    """The largest of a log-probability, and the relative ones of both gradients, against fp32."""

    def step(way: LogProbs, dtype: torch.dtype) -> list[Tensor]:
        operands = [each.detach().to(dtype).requires_grad_() for each in (hidden, head)]
        log_probs = way(operands[0], operands[1], target)
        return [log_probs.detach(), *torch.autograd.grad(log_probs.mean(), operands)]

    (log_probs, *gradients), (exact, *wanted) = step(way, torch.bfloat16), step(unfused, torch.float32)
    relative = [float((a - b).norm() / b.norm()) for a, b in zip(gradients, wanted, strict=True)]
    return [float((log_probs - exact).abs().max()), *relative]


def fine_tune(steps: int, **options: Any) -> list[float]:
    model, ids = model_and_text(FINE_TUNED)
    optimizer, losses = torch.optim.AdamW(hf.patch(model.train(), **options).parameters(), lr=5e-5), []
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
            log_probs, hidden, head = errors(way, *tensors)
            print(f"{name}, {label}: log p {log_probs:.1e}, dX {hidden:.2%}, dW {head:.2%}", flush=True)
    if arguments.steps:
        bf16, fp8 = fine_tune(arguments.steps), fine_tune(arguments.steps, **FP8)
        gap = max(abs(a - b) for a, b in zip(bf16, fp8, strict=True))
        print(f"{FINE_TUNED}: over losses of {min(bf16):.1f} to {max(bf16):.1f}, fp8 differs by at most {gap:.1e}")


if __name__ == "__main__":
    main()
