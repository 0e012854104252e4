"""Whether `gradient_tolerance` harms training: held-out loss after exact and sampled runs, from the same seeds."""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from crossent_triton import hf

from .forced_sampling import forced_sampling
from .measure import DEVICE
from .text import add_text_argument, documents

PRETRAINED = "distilbert/distilgpt2"
LENGTH = 128
HELD_OUT_ROWS = 64
SCRATCH_CLASSES = 8192  # the text's commonest tokens. All others become the last of those
RARE_SHARE = 0.1  # of the held-out tokens: those that are least common in the training text


class Setup(NamedTuple):
    make: Callable[[], nn.Module]
    learning_rate: float
    rows: int  # of a batch
    steps: int
    classes: int | None = None  # if the vocabulary is cut down


def pretrained() -> nn.Module:
    return AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)


def with_lora() -> nn.Module:
    import peft

    return peft.get_peft_model(pretrained(), peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))


def from_scratch() -> nn.Module:
    sizes = {"n_embd": 128, "n_layer": 1, "n_head": 4, "n_positions": LENGTH, "vocab_size": SCRATCH_CLASSES}
    return GPT2LMHeadModel(
        GPT2Config.from_dict({**sizes, "tie_word_embeddings": False, "bos_token_id": 0, "eos_token_id": 0})
    )


SETUPS = {
    "lora": Setup(with_lora, learning_rate=2e-3, rows=4, steps=30),
    "full": Setup(pretrained, learning_rate=1e-4, rows=4, steps=30),
    "scratch": Setup(from_scratch, learning_rate=3e-3, rows=8, steps=400, classes=SCRATCH_CLASSES),
}


def split(ids: Tensor, classes: int | None) -> tuple[Tensor, Tensor]:
    """Rows to train on, and rows that are held out."""
    if classes is not None:
        ids = ids.bincount().argsort(descending=True, stable=True).argsort()[ids].clamp(max=classes - 1)
    rows = ids[: len(ids) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE)
    return rows[HELD_OUT_ROWS:], rows[:HELD_OUT_ROWS]


@torch.no_grad()
def held_out_losses(model: nn.Module, training: Tensor, held_out: Tensor) -> str:
    """The mean of all tokens' losses, and that of the rare tokens'."""
    model.eval()
    losses = torch.cat(
        [-hf.token_stats(model, input_ids=each, labels=each).log_probs[:, :-1] for each in held_out.split(8)]
    )
    counts = training.flatten().bincount(minlength=int(held_out.max()) + 1)[held_out[:, 1:]].float()
    return f"{losses.mean():.4f}, rare {losses[counts <= counts.quantile(RARE_SHARE)].mean():.4f}"


def trained(setup: Setup, training: Tensor, seed: int, tolerance: float | None) -> nn.Module:
    torch.manual_seed(seed)
    model = hf.patch(setup.make().to(DEVICE).train(), gradient_tolerance=tolerance)
    optimizer = torch.optim.AdamW(model.parameters(), setup.learning_rate, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, setup.steps)
    for batch in torch.randint(len(training), (setup.steps, setup.rows)):
        model(input_ids=training[batch], labels=training[batch], use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return model


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.sampled_training", description=__doc__)
    parser.add_argument("--setups", nargs="+", choices=list(SETUPS), default=list(SETUPS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--tolerance", type=float, default=0.01)
    parser.add_argument("--steps", type=int, help="default: 30 for a fine-tune, and 400 from scratch")
    add_text_argument(parser)
    arguments = parser.parse_args()
    ids = torch.cat(documents(PRETRAINED, arguments.text, LENGTH))
    # These heads are too small for sampling to save time, so it would otherwise be left out.
    with forced_sampling():
        for name in arguments.setups:
            setup = SETUPS[name]._replace(steps=arguments.steps or SETUPS[name].steps)
            training, held_out = split(ids, setup.classes)
            print(f"{name}, before: {held_out_losses(setup.make().to(DEVICE), training, held_out)}", flush=True)
            for seed in range(arguments.seeds):
                for tolerance in (None, arguments.tolerance):
                    losses = held_out_losses(trained(setup, training, seed, tolerance), training, held_out)
                    print(f"{name}, seed {seed}, {'sampled' if tolerance else 'exact'}: {losses}", flush=True)


if __name__ == "__main__":
    main()
