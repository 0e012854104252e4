"""A whole training step of a randomly initialised model with the shape of Llama 3.2 1B."""

import functools
import importlib
from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import peers, unfused
from ..case import Loss, Measurement, Measurements, Priority, judged
from ..ceilings import THREE_MATMULS, matmuls
from ..inputs import IGNORED, Tensors, labels
from ..measure import DEVICE, milliseconds, peak_bytes, release_memory
from ..reference import Reference

FULL = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
FULL |= {"num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 4096}
TINY = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 601}
PEERS = ("torch.compile", "Liger", "Liger, chunk_mem_const=64", "QuACK", "TRL")


class Training:
    """A model, its optimiser and one batch."""

    def __init__(self, config: dict[str, int], batch: tuple[int, int]) -> None:
        transformers = importlib.import_module("transformers")
        torch.manual_seed(0)
        with torch.device(DEVICE):
            llama = transformers.LlamaConfig(**config, tie_word_embeddings=True, use_cache=False)
            self.model = transformers.AutoModelForCausalLM.from_config(llama, dtype=torch.bfloat16).train()
        # Later versions of transformers rename it.
        (getattr(self.model, "activation_checkpointing_enable", None) or self.model.gradient_checkpointing_enable)()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self.ids = labels(batch, config["vocab_size"])
        self.next_ids = F.pad(self.ids[:, 1:], (0, 1), value=IGNORED).flatten()

    def head_inputs(self) -> Tensors:
        """Run the model's body, and return the hidden states, the head's weight and the labels."""
        hidden = self.model.model(input_ids=self.ids).last_hidden_state
        return hidden.flatten(0, 1), self.model.lm_head.weight, self.next_ids

    def constant_head_inputs(self) -> Tensors:
        with torch.no_grad():
            return tuple(each.detach() for each in self.head_inputs())

    def own_loss(self) -> Tensor:
        return self.model(input_ids=self.ids, labels=self.ids).loss

    def step(self, loss_of: Callable[[], Tensor]) -> Tensor:
        """One step of the optimiser on the loss that `loss_of` computes, which is returned."""
        loss = loss_of()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()


def patched(training: Training) -> Callable[[], Tensor]:
    """Our contender: the model's own loss, after `hf.patch`."""
    importlib.import_module("crossent_triton.hf").patch(training.model)
    return training.own_loss


def with_head_loss(loss: Loss, training: Training) -> Callable[[], Tensor]:
    """A peer's contender: its loss of a head, on the model's last hidden states."""
    return lambda: loss(*training.head_inputs())


class TrainingStep:
    """The case of a whole step. Each contender takes a `Training`, and returns the function that gives its loss."""

    suite, priority = "model", Priority.FIRST

    def __init__(self, tiny: bool) -> None:
        self.config, self.batch = (TINY, (2, 12)) if tiny else (FULL, (4, 4096))
        tokens, classes = self.batch[0] * self.batch[1], self.config["vocab_size"]
        self.name, self.footprint = f"N={tokens}, H={self.config['hidden_size']}, V={classes}", 6 * tokens * classes
        heads = peers.linear_cross_entropy()
        self.contenders: dict[str, Callable[[Training], Callable[[], Tensor]]] = {
            "ours": patched,
            "PyTorch": lambda training: training.own_loss,
            **{name: functools.partial(with_head_loss, heads[name]) for name in PEERS if name in heads},
        }

    def compile(self, contender: str) -> None:
        training = Training({**self.config, "num_hidden_layers": 1}, self.batch)  # the loss compiles the same
        training.step(self.contenders[contender](training))

    def measure_ceiling(self) -> Measurement:
        """Time a step in which three bare matmuls and a trivial loss take the place of the head and its loss."""
        training = Training(self.config, self.batch)
        hidden, head, _ = training.constant_head_inputs()
        bare, gradient = matmuls(*THREE_MATMULS).step_on((hidden, head)), torch.randn_like(hidden) / len(hidden)

        def stand_in() -> Tensor:
            bare()
            return torch.dot(training.head_inputs()[0].flatten(), gradient.flatten())

        return {"ceiling": True, "step_ms": milliseconds(lambda: training.step(stand_in))}

    def measure(self, contender: str) -> Measurement:
        """Check the loss of the contender's first step against float64, and then time its steps, on a new model."""
        release_memory()  # the model before this one
        training = Training(self.config, self.batch)
        reference = Reference(unfused.linear_cross_entropy, training.constant_head_inputs(), shared=(1,))
        step = functools.partial(training.step, self.contenders[contender](training))
        row = judged(reference.errors(step()))
        # The weights and AdamW's two moments are there before the step, and belong to its peak all the same.
        resident = 3 * sum(parameter.nbytes for parameter in training.model.parameters())
        return {**row, "step_ms": milliseconds(step), "peak_bytes": resident + peak_bytes(step)}

    def measurements(self) -> Measurements:
        yield "the body and 3 bare matmuls", self.measure_ceiling
        for contender in self.contenders:
            yield contender, functools.partial(self.measure, contender)


def cases(tiny: bool) -> Iterator[TrainingStep]:
    yield TrainingStep(tiny)
