"""A head's peak memory against the number of tokens, beside the peers. It needs no GPU, and computes nothing.

Each contender allocates its tensors at full size on the CPU, as it would on a card. Its kernels are compiled and go to
a driver that launches nothing, and PyTorch's operators on large tensors only allocate their results.
It needs liger-kernel, trl and cut-cross-entropy.
"""

import argparse
import contextlib
import gc
import importlib
import inspect
import json
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.fx.experimental._config
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import crossent_triton as ct
from crossent_triton.linear import cards

from . import unfused
from .host import use_idle_driver
from .measure import peak_bytes

Loss = Callable[..., Tensor]
HIDDEN, CLASSES = 4096, 128256
TOKENS = (1024, 2048, 4096, 8192, 16384, 32768)
# An operator is run if none of its tensors has more elements than this. Those work on labels, and decide sizes.
SMALL = 2**16
GB = cards.GB
RTX_4090 = cards.Card(89, 24 * GB // 16, 24 * GB // 48, 24 * GB // 8, 161 * 10**12, 55 * 10**12, 882 * GB)


class OnlyAllocating(TorchDispatchMode):
    def __torch_dispatch__(
        self, operator: Any, types: object, args: Sequence[object] = (), kwargs: dict[str, object] | None = None
    ) -> object:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        if operator.is_view or all(each.numel() <= SMALL for each in tensors):
            return operator(*args, **kwargs)
        if operator._schema.is_mutable:
            return kwargs.get("out", args[0])
        meta_args, meta_kwargs = tree_map_only(
            Tensor, lambda each: torch.empty_like(each, device="meta"), (args, kwargs)
        )
        shapes = operator(*meta_args, **{**meta_kwargs, "device": "meta"} if "device" in kwargs else meta_kwargs)
        return tree_map_only(Tensor, lambda each: torch.empty_like(each, device="cpu"), shapes)


@contextlib.contextmanager
def as_on(card: cards.Card) -> Iterator[None]:
    """For ours, which would take a dispatch mode for a trace: it plans for this card, and skips its matmuls."""
    with (
        mock.patch("crossent_triton.linear.planning.card_of", lambda device: card),
        mock.patch("crossent_triton.linear.planning.widens", lambda *unused: False),
        mock.patch("crossent_triton.linear.matmul.matmul_in_fp32_blocks", lambda *operands: None),
    ):
        yield


@contextlib.contextmanager
def as_a_peer() -> Iterator[None]:
    with (
        mock.patch("triton.JITFunction.run"),
        mock.patch("torch.cuda.get_device_capability", lambda *device: (9, 0)),
        torch.compiler.set_stance("force_eager"),
        OnlyAllocating(),
    ):
        yield


def as_for_a_gpu(name: str) -> Any:
    """A peer's module, made to take its branches for a GPU here. Those for a CPU need more memory."""
    module = importlib.import_module(name)
    exec(compile(inspect.getsource(module).replace('"cuda"', '"cpu"'), inspect.getfile(module), "exec"), vars(module))
    return module


def contenders() -> dict[str, tuple[Loss, Callable[[], contextlib.AbstractContextManager[object]]]]:
    from . import peers  # which imports Triton, and so must follow `use_idle_driver`

    as_for_a_gpu("liger_kernel.ops.fused_linear_cross_entropy")
    liger = peers.resolved(f"{peers.LIGER}:liger_fused_linear_cross_entropy")
    trl = as_for_a_gpu("trl.kernels.chunked_logprob").ChunkedLogProbFunction
    return {
        "PyTorch": (unfused.linear_cross_entropy, as_a_peer),
        "TRL": (partial(peers.trl_linear_cross_entropy, trl), as_a_peer),
        "Liger, chunk_mem_const=64": (partial(liger, chunk_mem_const=64), as_a_peer),
        "Liger": (liger, as_a_peer),
        "Cut Cross-Entropy": (peers.resolved("cut_cross_entropy:linear_cross_entropy"), as_a_peer),
        "ours, on an H200": (ct.linear_cross_entropy, partial(as_on, cards.H200)),
        "ours, on a 24 GB card": (ct.linear_cross_entropy, partial(as_on, RTX_4090)),
        "ours, within 128 MB": (
            partial(ct.linear_cross_entropy, max_workspace_bytes=128 * 10**6),
            partial(as_on, cards.H200),
        ),
    }


def peak_of(loss: Loss, context: Callable[[], contextlib.AbstractContextManager[object]], tokens: int) -> int:
    """Of forward and backward, with both gradients and without the inputs."""
    leaves = [torch.empty(rows, HIDDEN, dtype=torch.bfloat16, requires_grad=True) for rows in (tokens, CLASSES)]
    target = torch.zeros(tokens, dtype=torch.int64)
    gc.collect()  # or what the contender before has left would count as freed by this one
    with context():
        return peak_bytes(lambda: torch.autograd.grad(loss(*leaves, target), leaves))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.memory", description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS)
    parser.add_argument("--out", type=Path, help="a JSON file, for `bench.pictures`")
    arguments = parser.parse_args(argv)
    use_idle_driver()
    torch.fx.experimental._config.meta_nonzero_assume_all_nonzero = True  # no token is ignored here
    peaks = {
        name: {tokens: peak_of(*contender, tokens) for tokens in arguments.tokens}
        for name, contender in contenders().items()
    }
    for name, row in peaks.items():
        print(f"{name}: " + ", ".join(f"{peak / 1e6:.0f} MB at N={tokens}" for tokens, peak in row.items()))
    if arguments.out:
        arguments.out.write_text(json.dumps(peaks, indent=1) + "\n")


if __name__ == "__main__":
    main()
