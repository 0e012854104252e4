"""Fine-tune distilgpt2 on real text, patched and unpatched, and compare the loss curves and the peak memory."""

import argparse
import sys
from pathlib import Path
from pydoc_data.topics import topics

import torch
from matplotlib.figure import Figure
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer

from crossent_triton import hf

from .measure import DEVICE, peak_bytes

NAME = "distilbert/distilgpt2"
AGREEMENT = 1e-3


def train(patched: bool, steps: int, tokens: int, memory_tokens: int) -> tuple[list[float], int]:
    """The losses, and the peak of one more forward and backward pass beyond the weights and optimiser state."""
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    model.to(DEVICE).train()
    ids = (
        tokenizer(" ".join(" ".join(topics.values()).split()), return_tensors="pt", verbose=False)
        .input_ids[0]
        .to(DEVICE)
    )
    if patched:
        hf.patch(model)
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=5e-5), []

    def loss_and_gradients(rows: torch.Tensor) -> float:
        loss = model(input_ids=rows, labels=rows, use_cache=False).loss
        loss.backward()
        return float(loss.item())

    torch.manual_seed(0)
    for batch in tqdm(ids.split(tokens)[:steps], "patched" if patched else "unpatched"):
        losses.append(loss_and_gradients(batch.view(2, -1)))
        optimizer.step()
        optimizer.zero_grad()
    model.gradient_checkpointing_enable()
    return losses, peak_bytes(lambda: loss_and_gradients(ids[:memory_tokens].view(-1, 128)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fine_tune", description=__doc__)
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    parser.add_argument("--memory-tokens", type=int, default=4096, help="in the step whose memory is measured")
    parser.add_argument("--plot", type=Path, default=Path("bench/out/fine-tune.png"))
    arguments = parser.parse_args()
    (theirs, their_peak), (ours, our_peak) = (
        train(patched, arguments.steps, arguments.tokens, arguments.memory_tokens) for patched in (False, True)
    )
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]

    figure = Figure((9, 3.2), layout="constrained")
    curves, differences = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    curves.plot(theirs, label="unpatched", linewidth=3, alpha=0.5)
    curves.plot(ours, label="patched", linewidth=1, color="black")
    curves.set(xlabel="step", ylabel="loss", title=f"{NAME}, fp32")
    curves.legend()
    differences.plot(gaps, ".")
    differences.set(xlabel="step", title="absolute difference")
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=100)
    print(f"largest difference in loss: {max(gaps):.1e}")
    print(
        f"peak, {arguments.memory_tokens} tokens: {their_peak / 1e6:.0f} MB unpatched, {our_peak / 1e6:.0f} MB patched"
    )
    return int(max(gaps) > AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
