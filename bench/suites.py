"""The cases, and the peers that run beside us where they are installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import crossent_triton as ct

from .case import Benchmark, Case
from .measure import DEVICE, ON_GPU

VOCABULARIES = (32000, 50257, 128256, 151936, 262144)
HEADS = ((4096, 128256), (2304, 256000), (896, 151936), (768, 50257))
Contenders = dict[str, Callable[..., Tensor]]


def randn(*shape: int, scale: float = 2.0, trainable: bool = True) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16).mul_(scale).requires_grad_(trainable)


def labels(shape: tuple[int, ...], classes: int, ignored: float = 0.0) -> Tensor:
    target = torch.randint(classes, shape, device=DEVICE)
    return target.masked_fill_(torch.rand(shape, device=DEVICE) < ignored, -100)


def class_inputs(tokens: int, classes: int) -> tuple[Tensor, ...]:
    return randn(tokens, classes), labels((tokens,), classes)


def wide(tensor: Tensor) -> Tensor:
    """The usual `.float()`, which leaves the float64 reference as it is."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def unfused(logits: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(wide(logits), target)


def peer(name: str, module: str, call: Callable[..., Tensor]) -> Contenders:
    """`call` takes the module first. It is imported inside the measurement, where a failure is recorded."""
    if not ON_GPU or importlib.util.find_spec(module.partition(".")[0]) is None:
        return {}
    return {name: lambda *tensors: call(importlib.import_module(module), *tensors)}


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False, backend="inductor" if ON_GPU else "aot_eager")


def agreement_cases() -> Iterator[Benchmark]:
    """What can be shown without a GPU: a few rows at full width."""
    for classes in VOCABULARIES:
        for upstream in (1.0, 0.25):
            contenders: Contenders = {"ours": ct.cross_entropy, "PyTorch, .float()": unfused}
            make = functools.partial(class_inputs, 4, classes)
            yield Case(
                "agreement", f"V={classes}, upstream {upstream:g}", make, contenders, unfused, (), upstream, False
            )


def logits_cases(tiny: bool, brief: bool) -> Iterator[Benchmark]:
    contenders: Contenders = {
        "ours": ct.cross_entropy,
        "ours, inplace": functools.partial(ct.cross_entropy, inplace=True),
        "PyTorch": F.cross_entropy,
        "PyTorch, .float()": unfused,
        "torch.compile": compiled(unfused),
        **peer("Liger", "liger_kernel.transformers.functional", lambda m, x, t: m.liger_cross_entropy(x, t)),
    }
    # The last shape is too small to keep a GPU busy, and so shows the host's time per call.
    shapes = [(2, 601)] if tiny else [*((4096, classes) for classes in VOCABULARIES), (16, 32000)]
    for tokens, classes in shapes:
        for upstream in (1.0, 0.25):
            name, make = (
                f"N={tokens}, V={classes}, upstream {upstream:g}",
                functools.partial(class_inputs, tokens, classes),
            )
            yield Case(
                "logits", name, make, contenders, unfused, upstream=upstream, work={"bytes": 4 * tokens * classes}
            )


def plain_token_stats(logits: Tensor, target: Tensor) -> Tensor:
    log_p = wide(logits).log_softmax(-1)
    return (-log_p.gather(-1, target[:, None])[:, 0] - 0.1 * (log_p.exp() * log_p).sum(-1)).mean()


def our_token_stats(logits: Tensor, target: Tensor) -> Tensor:
    stats: Any = ct.token_stats(logits, target, entropy=True)
    return (0.1 * stats.entropy - stats.log_probs).mean()


def plain_with_stats(logits: Tensor, target: Tensor) -> Tensor:
    log_p = wide(logits).log_softmax(-1)
    with torch.no_grad():
        logits.argmax(-1), (log_p.exp() * log_p).sum(-1)
    return F.nll_loss(log_p, target)


def plain_options(logits: Tensor, target: Tensor) -> Tensor:
    z = 30 * torch.tanh(wide(logits) / 30)
    return F.cross_entropy(z, target, label_smoothing=0.1) + 1e-4 * z.logsumexp(-1).square().mean()


def features(tokens: int, classes: int) -> Iterator[tuple[str, Callable[[], tuple[Tensor, ...]], Any, Any, int]]:
    """Name, inputs, ours, PyTorch's, and the passes over the logits that ours needs."""
    plain = functools.partial(class_inputs, tokens, classes)
    rows = max(tokens * classes // 4 // 10, 2)

    def soft() -> tuple[Tensor, ...]:
        return randn(tokens, classes), randn(tokens, classes, trainable=False).softmax(1)

    def multi_label() -> tuple[Tensor, ...]:
        return randn(tokens, classes), (randn(tokens, classes, trainable=False) > 4).bfloat16()

    def sequences() -> tuple[Tensor, ...]:
        return randn(2, tokens // 2, classes), labels((2, tokens // 2), classes)

    def shifted(loss_of: Callable[..., Tensor]) -> Callable[..., Tensor]:
        return lambda x, t: loss_of(x[:, :-1].transpose(1, 2), t[:, 1:])

    def images() -> tuple[Tensor, ...]:
        return randn(2, 19, rows // 4 + 1), labels((2, rows // 4 + 1), 19)

    options = functools.partial(ct.cross_entropy, softcap=30.0, label_smoothing=0.1, z_loss=1e-4)
    binary = F.binary_cross_entropy_with_logits
    yield "probability targets", soft, ct.cross_entropy, lambda x, q: unfused(x, wide(q)), 3
    yield "token_stats with entropy", plain, our_token_stats, plain_token_stats, 3
    yield "return_stats", plain, lambda x, t: ct.cross_entropy(x, t, return_stats=True)[0], plain_with_stats, 2
    yield "softcap, smoothing and z-loss", plain, options, plain_options, 2
    yield "binary", multi_label, ct.binary_cross_entropy_with_logits, lambda x, y: binary(wide(x), wide(y)), 3
    yield "under torch.compile", plain, compiled(ct.cross_entropy), unfused, 3
    yield "shifted [B, T, V] view", sequences, shifted(ct.cross_entropy), shifted(unfused), 0
    yield f"{rows} rows of 10 classes", functools.partial(class_inputs, rows, 10), ct.cross_entropy, unfused, 0
    yield f"{rows // 4 * 2 + 2} pixels of 19 classes", images, ct.cross_entropy, unfused, 0


def feature_cases(tiny: bool, brief: bool) -> Iterator[Benchmark]:
    for tokens, classes in [(4, 601)] if tiny else [(4096, 128256), (320, 128256)]:
        for name, make, ours, theirs, passes in features(tokens, classes):
            work = {"bytes": 2.0 * passes * tokens * classes} if passes else {}
            label = name if name[0].isdigit() else f"{name}, N={tokens}, V={classes}"
            yield Case("features", label, make, {"ours": ours, "PyTorch": theirs}, theirs, work=work)


def unfused_head(hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    return unfused(hidden @ head.t(), target)


def linear_contenders() -> Contenders:
    contenders: Contenders = {
        "ours": ct.linear_cross_entropy,
        "ours, 128 MB": functools.partial(ct.linear_cross_entropy, max_workspace_bytes=128 * 10**6),
        "PyTorch": unfused_head,
        "torch.compile": compiled(unfused_head),
        **peer("Liger", "liger_kernel.transformers.functional", lambda m, *x: m.liger_fused_linear_cross_entropy(*x)),
        **peer("Cut Cross-Entropy", "cut_cross_entropy", lambda m, *x: m.linear_cross_entropy(*x)),
    }
    if (chunked := getattr(torch.nn, "LinearCrossEntropyOptions", None)) is not None:
        contenders["F.linear_cross_entropy"] = functools.partial(vars(F)["linear_cross_entropy"], options=chunked())
    return contenders


def head_inputs(tokens: int, hidden: int, classes: int, ignored: float, frozen: bool) -> tuple[Tensor, ...]:
    head = randn(classes, hidden, scale=2 / hidden**0.5, trainable=not frozen)
    return randn(tokens, hidden, scale=1), head, labels((tokens,), classes, ignored)


def linear_cases(tiny: bool, brief: bool) -> Iterator[Benchmark]:
    # The most telling first, should time run out.
    variants = [(4096, 0.0, False), (32768, 0.0, False), (32768, 0.7, False)]
    variants += [] if brief else [(8192, 0.0, False), (16384, 0.0, False), (16384, 0.7, False), (8192, 0.0, True)]
    contenders = linear_contenders()
    for tokens, ignored, frozen in [(24, 0.0, False), (24, 0.7, True)] if tiny else variants:
        for hidden, classes in [(16, 601)] if tiny else HEADS:
            name = f"N={tokens}, H={hidden}, V={classes}" + ", 70% ignored" * bool(ignored) + ", frozen" * frozen
            make = functools.partial(head_inputs, tokens, hidden, classes, ignored, frozen)
            work = {"flops": (4 if frozen else 6) * (1 - ignored) * tokens * hidden * classes}
            yield Case("linear", name, make, contenders, unfused_head, shared=(1,), work=work)
