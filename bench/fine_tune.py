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
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# This model's logits lie near -100, where the unpatched model's bf16 rounds them to a multiple of 0.5.
AGREEMENT = {torch.float32: 1e-3, torch.bfloat16: 0.1}


class FineTune:
    """The model, with its weights in `dtype`, and Python's own documentation as the text."""

    def __init__(self, patched: bool, dtype: torch.dtype = torch.float32) -> None:
        self.name = "patched" if patched else "unpatched"
        self.model = AutoModelForCausalLM.from_pretrained(NAME, dtype=dtype)
        self.model.to(DEVICE).train()
        if patched:
            hf.patch(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=5e-5)
        text = " ".join(" ".join(topics.values()).split())
        tokenizer = AutoTokenizer.from_pretrained(NAME)
        self.ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].to(DEVICE)

    def loss_and_gradients(self, rows: torch.Tensor) -> float:
        loss = self.model(input_ids=rows, labels=rows, use_cache=False).loss
        loss.backward()
        return float(loss.item())

    def train(self, steps: int, tokens: int) -> list[float]:
        """The loss of each step."""
        losses = []
        torch.manual_seed(0)  # for the same dropout in each run
        for batch in tqdm(self.ids.split(tokens)[:steps], self.name):
            losses.append(self.loss_and_gradients(batch.view(2, -1)))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return losses

    def peak(self, tokens: int) -> int:
        """The bytes that a checkpointed training step takes, beyond the weights and the optimiser's state."""
        self.model.gradient_checkpointing_enable()
        return peak_bytes(lambda: self.loss_and_gradients(self.ids[:tokens].view(-1, 128)))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.fine_tune", description=__doc__)
    parser.add_argument("--dtype", choices=DTYPES, default="fp32", help="of the weights")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--tokens", type=int, default=128, help="in each step")
    parser.add_argument("--memory-tokens", type=int, default=4096, help="in the step whose memory is measured")
    parser.add_argument("--plot", type=Path, default=Path("bench/out/fine-tune.png"))
    arguments = parser.parse_args()
    dtype = DTYPES[arguments.dtype]

    def losses_and_peak(patched: bool) -> tuple[list[float], int]:
        run = FineTune(patched, dtype)
        return run.train(arguments.steps, arguments.tokens), run.peak(arguments.memory_tokens)

    theirs, their_peak = losses_and_peak(patched=False)
    ours, our_peak = losses_and_peak(patched=True)
    gaps = [abs(a - b) for a, b in zip(ours, theirs, strict=True)]

    figure = Figure((9, 3.2), layout="constrained")
    curves, differences = figure.add_subplot(1, 2, 1), figure.add_subplot(1, 2, 2)
    curves.plot(theirs, label="unpatched", linewidth=3, alpha=0.5)
    curves.plot(ours, label="patched", linewidth=1, color="black")
    curves.set(xlabel="step", ylabel="loss", title=f"{NAME}, {arguments.dtype}")
    curves.legend()
    differences.plot(gaps, ".")
    differences.set(xlabel="step", title="absolute difference")
    arguments.plot.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(arguments.plot, dpi=100)
    print(f"largest difference in loss: {max(gaps):.1e}")
    print(
        f"peak, {arguments.memory_tokens} tokens: {their_peak / 1e6:.0f} MB unpatched, {our_peak / 1e6:.0f} MB patched"
    )
    return int(max(gaps) > AGREEMENT[dtype])


if __name__ == "__main__":
    sys.exit(main())
