"""Short runs of real trainers, and what they logged."""

import contextlib

import tokenizers
import torch
import transformers

from ..oracle import DEVICE
from .tiny_models import LENGTH, ROWS, VOCABULARY, batch, no_logits

NOT_RESULTS = ("time", "per_second", "flos", "memory", "mfu")


def arguments(kind, directory, **extra):
    usual = {
        "max_steps": 3, "per_device_train_batch_size": ROWS, "learning_rate": 0.05, "optim": "sgd", "bf16": False,
        "logging_steps": 1, "save_strategy": "no", "report_to": [], "use_cpu": DEVICE == "cpu", "disable_tqdm": True,
        "gradient_checkpointing": False,
    }  # fmt: skip
    return kind(str(directory), **{**usual, **extra})


def rows(count=4 * ROWS):
    torch.manual_seed(3)
    inputs = batch(count, LENGTH)
    return [{name: values[i].tolist() for name, values in inputs.items()} for i in range(count)]


def tokenizer():
    """The words are the numbers of the tokens."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, unk_token="3"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    made = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    made.pad_token, made.bos_token, made.eos_token = "0", "1", "2"
    return made


def trained(trainer, fused=False):
    """Every number that was logged, and the weights. If `fused`, the first step must make no logits."""
    training_step = trainer.training_step

    def first_step(*args, **kwargs):
        del trainer.training_step
        with no_logits(ROWS * LENGTH) if fused else contextlib.nullcontext():
            return training_step(*args, **kwargs)

    trainer.training_step = first_step
    trainer.train()
    logged = [
        {name: float(value) for name, value in entry.items() if not any(word in name for word in NOT_RESULTS)}
        for entry in trainer.state.log_history
    ]
    assert len(logged) > 2 and all(entry["grad_norm"] > 0 for entry in logged if "grad_norm" in entry)
    return logged, dict(trainer.model.named_parameters())


def assert_same_run(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance / 10)
