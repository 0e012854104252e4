"""The peers, each at its defaults and at the settings that favour it. Those that are not installed are left out.

The calls follow Liger 0.8.7, cut-cross-entropy 25.1.1, QuACK 0.6.5, TRL 1.21 and flash-linear-attention 0.6.2.
"""

import functools
import importlib.util
import pkgutil
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd import Function

from . import unfused
from .case import Contenders, Loss
from .inputs import IGNORED
from .measure import ON_GPU

LIGER = "liger_kernel.transformers.functional"
CUTE, CUTILE = "cutlass", "cuda.tile"
LARGE_CHUNK = 4096  # tokens
TRL_CHUNK = 32768  # classes, as its trainers have it

resolved = functools.cache(pkgutil.resolve_name)


def installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # of its parent
        return False


def peer(
    name: str, path: str, call: Callable[..., Tensor] | None = None, needs: str = "", cpu: bool = False
) -> Contenders:
    """One contender from another library, or none if that library is not installed or cannot run here.

    Args:
        path: What to import, as "module:name". It is imported on first use, so that a failure becomes a result.
        call: Takes the imported object and then a case's tensors. Without it, that object takes the tensors itself.
        needs: Other modules that have to be installed, with spaces between.
        cpu: Whether it also runs without a GPU.
    """
    packages = path.replace(":", ".").partition(".")[0], *needs.split()
    if not (ON_GPU or cpu) or not all(map(installed, packages)):
        return {}
    return {name: lambda *tensors: resolved(path)(*tensors) if call is None else call(resolved(path), *tensors)}


def compiled(loss: Loss, options: dict[str, str | int | Callable[..., object]] | None = None) -> Loss:
    """The loss under `torch.compile`. Without a GPU there is only a rehearsal, which traces and generates no code."""

    @functools.cache
    def on_first_use() -> Loss:
        if ON_GPU:
            return torch.compile(loss, dynamic=False, options=options)
        return torch.compile(loss, dynamic=False, backend="eager")

    return lambda *tensors: on_first_use()(*tensors)


def pytorch(loss: Loss) -> Contenders:
    """The unfused loss as two contenders: eager, and compiled."""
    return {"PyTorch": loss, "torch.compile": compiled(loss)}


def auto_chunked(loss: Loss) -> Contenders:
    return {"torch.compile, auto-chunker": compiled(loss, {"auto_chunker.enable": True})}


def first_output(function: type[Function], *tensors: Tensor | None) -> Tensor:
    """The loss from a peer's `autograd.Function` that returns other things after it."""
    return function.apply(*tensors)[0]


def mean_of_counted(losses: Tensor, target: Tensor) -> Tensor:
    return losses.sum() / (target != IGNORED).sum()


def liger_cross_entropy(**options: float) -> Contenders:
    return peer("Liger", f"{LIGER}:liger_cross_entropy", lambda f, x, t: f(x, t, **options))


def cross_entropy() -> Contenders:
    """The peers of `cross_entropy`, which take logits and labels."""

    def back_end(name: str, package: str, needs: str) -> Contenders:
        path = f"liger_kernel.ops.{package}.ops.cross_entropy:LigerCrossEntropyFunction"
        return peer(f"Liger, {name}", path, lambda f, x, t: first_output(f, x, t, None), needs)

    return {
        **pytorch(unfused.cross_entropy),
        "PyTorch, in bf16": F.cross_entropy,
        **liger_cross_entropy(),
        **back_end("CuTe", "cutedsl", CUTE),
        **back_end("cuTile", "cutile", CUTILE),
        **peer("QuACK", "quack.cross_entropy:cross_entropy"),
        **peer(
            "flash-linear-attention",
            "fla.modules:FusedCrossEntropyLoss",
            lambda module, x, t: module(inplace_backward=True)(x, t),
        ),
    }


def entropy_bonus() -> Contenders:
    """The peers of `token_stats` with the entropy, as a loss."""
    path = "trl.kernels.logprob_entropy:selective_log_softmax_and_entropy"
    return peer("TRL", path, lambda f, x, t: unfused.with_entropy_bonus(*f(x, t)))


def trl_linear_cross_entropy(function: type[Function], hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
    kept = target != IGNORED  # its function takes no ignored tokens
    log_probs: Tensor = function.apply(hidden[kept], head, None, target[kept], 1.0, TRL_CHUNK, None, 1.0, ())[0]
    return -log_probs.mean()


def pytorch_linear_cross_entropy() -> Contenders:
    """PyTorch's own function, in the releases that have it. It is given `options`, without which it is not fused."""
    options = getattr(torch.nn, "LinearCrossEntropyOptions", None)
    if options is None:
        return {}
    chunked = options(batch_chunk_size=LARGE_CHUNK, chunking_method=None)
    return {"PyTorch, linear_cross_entropy": functools.partial(vars(F)["linear_cross_entropy"], options=chunked)}


def linear_cross_entropy() -> Contenders:
    """The peers of `linear_cross_entropy`, which take hidden states, a head's weight and labels."""
    liger = f"{LIGER}:liger_fused_linear_cross_entropy"
    scaled = "fused_linear_scaled_cross_entropy:LigerFusedLinearScaledCrossEntropyFunction"

    def per_token(function: type[Function], hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        return mean_of_counted(function.apply(hidden, head, target), target)

    return {
        **pytorch(unfused.linear_cross_entropy),
        **auto_chunked(unfused.linear_cross_entropy),
        **pytorch_linear_cross_entropy(),
        **peer("Liger", liger),
        **peer("Liger, chunk_mem_const=64", liger, lambda f, *tensors: f(*tensors, chunk_mem_const=64)),
        # This front end picks the CuTe kernel that fits the card.
        **peer("Liger, CuTe", f"liger_kernel.ops.{scaled}", per_token, CUTE),
        **peer(
            "Liger, cuTile",
            "liger_kernel.ops.cutile.ops.fused_linear_cross_entropy:LigerFusedLinearCrossEntropyFunction",
            first_output,
            CUTILE,
        ),
        **peer("Liger, cuTile, scaled", f"liger_kernel.ops.cutile.ops.{scaled}", per_token, CUTILE),
        **peer("QuACK", "quack.linear_cross_entropy:chunked_linear_cross_entropy"),
        **peer("TRL", "trl.kernels.chunked_logprob:ChunkedLogProbFunction", trl_linear_cross_entropy, cpu=True),
        **peer(
            "flash-linear-attention",
            "fla.modules:FusedLinearCrossEntropyLoss",
            lambda module, x, w, t: module(num_chunks=-(-len(x) // LARGE_CHUNK))(x[None], t[None], w),
        ),
        **peer("Cut Cross-Entropy", "cut_cross_entropy:linear_cross_entropy"),
    }


def per_token_head() -> Contenders:
    """The heads that verl can take, which give each token's loss and entropy. Only the loss has a gradient here."""

    def loss(function: type[Function], hidden: Tensor, head: Tensor, target: Tensor) -> Tensor:
        temperature, tiles_a_cluster, with_entropy = 1.0, 1, True
        return function.apply(hidden, head, target, temperature, IGNORED, tiles_a_cluster, with_entropy)[0].mean()

    path = "ops.fused_linear_scaled_cross_entropy:LigerFusedLinearScaledCrossEntropyFunction"
    return {
        **peer("Liger, CuTe", f"liger_kernel.{path}", loss, CUTE),
        **peer("Liger, cuTile", f"liger_kernel.ops.cutile.{path}", loss, CUTILE),
        # What its front end takes on a card that it has no kernel for.
        **peer(
            "Liger, in chunks",
            "liger_kernel.ops.fused_linear_scaled_cross_entropy:_FusedLinearPPOFallbackFunction",
            lambda f, *tensors: f.apply(*tensors, 1.0, IGNORED, True)[0].mean(),
            cpu=True,
        ),
    }


def divergence(beta: float) -> Contenders:
    """The peers of `divergence`, which take the student's logits and the teacher's."""

    def liger(function: Loss, *sides: Tensor) -> Tensor:
        return function(*(each.log_softmax(-1, dtype=torch.float32) for each in sides), beta=beta)

    return {**pytorch(functools.partial(unfused.divergence, beta=beta)), **peer("Liger", f"{LIGER}:liger_jsd", liger)}


def linear_divergence(beta: float) -> Contenders:
    """The peers of `linear_divergence`, which take the student's hidden states and weight, and then the teacher's."""

    def liger_chunked(module: type[nn.Module], *tensors: Tensor) -> Tensor:
        every_token = tensors[0].new_zeros(len(tensors[0]), dtype=torch.long)
        return module(weight_hard_loss=0.0, weight_soft_loss=1.0, beta=beta, chunk_size=2048)(*tensors, every_token)

    plain = functools.partial(unfused.linear_divergence, beta=beta)
    forward_kl_only = peer(
        "flash-linear-attention",
        "fla.modules.fused_kl_div:fused_kl_div_loss",
        lambda f, x, w, tx, tw: f(x, tx, w, tw, accumulate_grad_in_fp32=False),
    )
    return {
        **peer(
            "TRL",
            "trl.kernels.chunked_divergence:ChunkedDivergenceFunction",
            lambda f, x, w, tx, tw: f.apply(x, w, None, tx, tw, None, beta)[0].mean(),
            cpu=True,
        ),
        **pytorch(plain),
        **auto_chunked(plain),
        **peer("Liger", f"{LIGER}:liger_fused_linear_jsd", lambda f, *tensors: f(*tensors, jsd_beta=beta)),
        **peer("Liger, chunked", "liger_kernel.chunked_loss:LigerFusedLinearJSDLoss", liger_chunked),
        **peer(
            "Liger, cuTile",
            "liger_kernel.ops.cutile.ops.fused_linear_jsd:LigerFusedLinearJSDFunction",
            lambda f, *tensors: f.apply(*tensors, None, beta),
            CUTILE,
        ),
        **(forward_kl_only if beta == 0 else {}),
    }
