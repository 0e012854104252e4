"""The host's time for a step: Python's and PyTorch's, with nothing left for a device to do. It needs no GPU.

The kernels are compiled for an H100, and go the whole way to the driver, which is a stand-in that launches nothing.
The head's PyTorch matmuls are skipped too. What other operators remain run on CPU tensors too small to matter.
"""

import argparse
import functools
import importlib
import math
import os
import time
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

import crossent_triton as ct
from crossent_triton.core.backend import kernels

TOKENS, WIDTH, CLASSES = 32, 64, 2048
STEPS_A_RUN = 10


def use_idle_driver() -> None:
    # Triton reads its variable when it is first imported.
    os.environ.update(TRITON_INTERPRET="0", CROSSENT_BACKEND="triton")
    import triton
    from triton.backends.compiler import GPUTarget

    properties = {"multiprocessor_count": 132, "max_shared_mem": 227 * 1024}
    registers, spills, most_threads = 64, 0, 1024
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            launcher_cls=lambda source, metadata: lambda *arguments: None,
            utils=SimpleNamespace(
                get_device_properties=lambda device: properties,
                load_binary=lambda *binary: (object(), object(), registers, spills, most_threads),
                unload_module=lambda module: None,
            ),
        )
    )


class Nothing(torch.autograd.Function):
    """What autograd itself takes, for comparison."""

    @staticmethod
    def forward(ctx: object, logits: Tensor) -> Tensor:
        return logits.new_empty(())

    @staticmethod
    def backward(ctx: object, upstream: Tensor) -> Tensor:
        return upstream.new_empty((TOKENS, CLASSES))


class Call(NamedTuple):
    loss_of: Callable[[], Tensor]
    leaves: tuple[Tensor, ...] = ()  # with none, there is only a forward
    prepare: Callable[[], object] = lambda: None  # before anything is timed


def step_of(call: Call, compiles: bool) -> Callable[[], object]:
    call.prepare()
    loss_of, ones = torch.compile(call.loss_of) if compiles else call.loss_of, functools.cache(torch.ones)
    if not call.leaves:
        return torch.no_grad()(loss_of)

    def step() -> object:
        loss = loss_of()
        return torch.autograd.grad(loss, call.leaves, ones(loss.shape, dtype=loss.dtype))

    return step


def shifted_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """As a trainer computes it."""
    return F.cross_entropy(logits.float()[:, :-1].contiguous().view(-1, CLASSES), labels[1:])


def patched_model(hidden: Tensor, labels: Tensor, lazy: bool) -> Call:
    """A Llama with no layers, under the patch. With `lazy`, it is as the launcher leaves it."""

    models = []

    def prepare() -> None:
        transformers, hf = map(importlib.import_module, ("transformers", "crossent_triton.hf"))
        config = transformers.LlamaConfig(vocab_size=CLASSES, hidden_size=WIDTH, num_hidden_layers=0, use_cache=False)
        models.append(hf.patch(transformers.LlamaForCausalLM(config).bfloat16(), lazy=lazy))

    return Call(lambda: models[0](inputs_embeds=hidden[None], labels=labels[None]).loss, (hidden,), prepare)


def every_call() -> dict[str, Call]:
    shapes = (TOKENS, CLASSES), (TOKENS, WIDTH), (CLASSES, WIDTH)
    logits, hidden, head = (torch.zeros(shape, dtype=torch.bfloat16, requires_grad=True) for shape in shapes)
    labels, frozen, teacher = torch.arange(TOKENS), head.detach(), logits.detach()
    padded, both = labels.where(labels % 4 > 0, -100), (hidden, head)
    layer = ct.fuse(torch.nn.Linear(WIDTH, CLASSES, bias=False, dtype=torch.bfloat16))
    of_logits = {
        "an autograd function that does nothing": lambda: Nothing.apply(logits),
        "cross_entropy": lambda: ct.cross_entropy(logits, labels),
        'cross_entropy, "none"': lambda: ct.cross_entropy(logits, labels, reduction="none"),
        "token_stats": lambda: ct.token_stats(logits, labels, entropy=True).log_probs,
        "divergence": lambda: ct.divergence(logits, teacher),
        "binary_cross_entropy_with_logits": lambda: ct.binary_cross_entropy_with_logits(logits, teacher),
    }
    of_head = {
        "linear_cross_entropy": lambda: ct.linear_cross_entropy(hidden, head, labels),
        "linear_cross_entropy, ignored tokens": lambda: ct.linear_cross_entropy(hidden, head, padded),
        "linear_cross_entropy, shifted": lambda: ct.linear_cross_entropy(hidden[None], head, labels[None], shift=1),
        "linear_cross_entropy, library route": lambda: ct.linear_cross_entropy(*both, labels, label_smoothing=0.1),
        "linear_token_stats": lambda: ct.linear_token_stats(hidden, head, labels).log_probs,
        "linear_token_stats, 8 targets": lambda: ct.linear_token_stats(*both, labels[:, None].expand(-1, 8)).log_probs,
        "linear_topk": lambda: ct.linear_topk(hidden, head, 8).log_probs,
        "linear_divergence": lambda: ct.linear_divergence(hidden, head, hidden, frozen),
        "linear_divergence, stored logits": lambda: ct.linear_divergence(hidden, head, teacher),
        "lazy_logits and F.cross_entropy": lambda: F.cross_entropy(ct.lazy_logits(hidden, head), labels),
        "lazy_logits, cast, shifted and flattened": lambda: shifted_loss(ct.lazy_logits(hidden[None], head), labels),
    }
    of_frozen_head = {
        "linear_token_stats, frozen head": lambda: ct.linear_token_stats(hidden, frozen, labels).log_probs,
        "lazy_logits, log_softmax and gather, frozen head": lambda: (
            ct.lazy_logits(hidden, frozen).log_softmax(-1).gather(-1, labels[:, None])
        ),
    }
    return {
        **{name: Call(each, (logits,)) for name, each in of_logits.items()},
        **{name: Call(each, both) for name, each in of_head.items()},
        **{name: Call(each, (hidden,)) for name, each in of_frozen_head.items()},
        "fuse and F.cross_entropy": Call(lambda: F.cross_entropy(layer(hidden), labels), (hidden, layer.weight)),
        "hf.patch, with the model's own forward": patched_model(hidden, labels, lazy=False),
        "the same under the launcher": patched_model(hidden, labels, lazy=True),
        "cross_entropy, no gradient": Call(lambda: ct.cross_entropy(logits, labels)),
        "linear_cross_entropy, no gradient": Call(lambda: ct.linear_cross_entropy(hidden, head, labels)),
        "linear_topk, no gradient": Call(lambda: ct.linear_topk(hidden, head, 8).log_probs),
    }


def first_call_seconds(step: Callable[[], object]) -> float:
    """The processor's time, that of the compilers' own processes included."""
    start = sum(os.times()[:4])
    step()
    return sum(os.times()[:4]) - start


def microseconds(steps: dict[str, Callable[[], object]], runs: int) -> dict[str, float]:
    """Each step's time in its fastest run. The steps take turns, so that all share the machine's quiet moments."""
    least = dict.fromkeys(steps, math.inf)
    for _ in range(runs):
        for name, step in steps.items():
            start = time.process_time()
            for _ in range(STEPS_A_RUN):
                step()
            least[name] = min(least[name], 1e6 * (time.process_time() - start) / STEPS_A_RUN)
    return least


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.host", description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help=f"of {STEPS_A_RUN} steps each")
    parser.add_argument("--only", default="", metavar="TEXT", help="the steps with this in their name")
    parser.add_argument("--compiled", action="store_true", help="each step under torch.compile")
    arguments = parser.parse_args(argv)
    use_idle_driver()
    torch.set_num_threads(1)
    steps = {name: step_of(call, arguments.compiled) for name, call in every_call().items() if arguments.only in name}
    highest = kernels("matrix").highest
    with (
        # A CPU's bf16 matmuls all go through this function.
        mock.patch("crossent_triton.linear.matmul.matmul_in_fp32_blocks", lambda *operands: None),
        # No kernel fills in these indices, and PyTorch goes on to use them.
        mock.patch.object(kernels("matrix"), "highest", lambda *given: highest(*given).zero_()),
    ):
        first_calls = {name: first_call_seconds(step) for name, step in steps.items()}
        times = microseconds(steps, arguments.runs)
    print("| Step | Host time, µs | First call, s |\n|---|---|---|")
    for name, each in times.items():
        print(f"| {name} | {each:.0f} | {first_calls[name]:.1f} |")


if __name__ == "__main__":
    main()
