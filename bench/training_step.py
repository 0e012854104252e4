"""A whole training step of a randomly initialised 1B-class model with a large vocabulary."""

import importlib.util
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .case import WORST_ERROR, Benchmark, Row
from .measure import DEVICE, ON_GPU, milliseconds, peak_bytes

# The shape of Llama 3.2 1B.
FULL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
FULL |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 4096}
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 601}


def with_liger_loss(model: Any) -> None:
    model.forward = types.MethodType(
        importlib.import_module("liger_kernel.transformers.model.llama").lce_forward, model
    )


def with_our_loss(model: Any) -> None:
    importlib.import_module("crossent_triton.hf").patch(model)


class TrainingStep:
    suite = "model"

    def __init__(self, tiny: bool) -> None:
        self.config: Any = TINY if tiny else FULL
        self.shape = (2, 12) if tiny else (4, 4096)
        self.name = f"{self.shape[0] * self.shape[1]} tokens, V={self.config['vocab_size']}, bf16, checkpointing"
        self.first_loss: float | None = None

    def measure(self, prepare: Callable[[Any], None]) -> Row:
        transformers = importlib.import_module("transformers")
        torch.manual_seed(0)
        with torch.device(DEVICE):
            config = transformers.LlamaConfig(**self.config, tie_word_embeddings=True, use_cache=False)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
            ids = torch.randint(config.vocab_size, self.shape)
        model.gradient_checkpointing_enable()
        prepare(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)

        def step() -> Any:
            loss = model(input_ids=ids, labels=ids).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        loss = step().item()
        self.first_loss = self.first_loss or loss
        row: Row = {"loss_error": abs(loss / self.first_loss - 1)}
        if not row["loss_error"] <= WORST_ERROR:
            return {**row, "failure": "disagrees with the first contender"}
        # The weights and AdamW's two moments are there before the step, and belong to its peak all the same.
        resident = 3 * sum(parameter.nbytes for parameter in model.parameters())
        return {**row, "step_ms": milliseconds(step), "peak_bytes": resident + peak_bytes(step), "tokens": ids.numel()}

    def measurements(self) -> Iterator[tuple[str, Callable[[], Row]]]:
        yield "unpatched", lambda: self.measure(lambda model: None)
        yield "ours", lambda: self.measure(with_our_loss)
        if ON_GPU and importlib.util.find_spec("liger_kernel"):
            yield "Liger", lambda: self.measure(with_liger_loss)


def model_cases(tiny: bool, brief: bool) -> Iterator[Benchmark]:
    if importlib.util.find_spec("transformers"):
        yield TrainingStep(tiny)
