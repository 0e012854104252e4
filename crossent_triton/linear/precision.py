"""The dtypes of the head's matmuls, and what it takes for each to be summed in fp32 and rounded once."""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..core.call import Call, Head, accumulator_dtype
from ..core.options import Request
from ..core.plain.divergence import usual_kl
from ..core.plain.statistics import load_records
from ..core.torch_internals import constant_when_compiling, scaled_matmul
from ..kernels.arguments import Upstream
from ..kernels.features import Features
from ..parallel import shards
from .plans import WIDENING_BLOCK

FP16_ROOM = 2.0**14
MODEST_KL = 8
# By default cuBLAS may sum the pieces of a split matmul in half precision, and it can be told to sum all of it so.
LOOSENING_FLAGS = (
    "allow_bf16_reduced_precision_reduction", "allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation",
)  # fmt: skip


def matmul_dtype(head: Head, names: str) -> torch.dtype:
    """That of `F.linear`. Autocast's casts are left to the tiles, which spares a copy of the head."""
    dtypes, device = [each.dtype for each in head if each is not None], head.hidden.device.type
    if torch.float64 not in dtypes and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if any(dtype != dtypes[0] for dtype in dtypes[: 2 + (head.bias is not None)]):
        raise TypeError(f"outside autocast, {names} must have one dtype, got {dtypes}")
    return dtypes[0]


@constant_when_compiling
def has_fp8(device: torch.device) -> bool:
    """A CPU has its rounding simulated."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return device.type in ("cpu", "meta", "cuda")
    return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 9)


def with_dtypes(request: Request, head: Head, teacher: Head) -> Request:
    dtype = matmul_dtype(head, "input, linear_weight and linear_bias")
    unrounded = torch.float64 if dtype == torch.float64 else torch.float32
    if request.logits_dtype not in (None, dtype, unrounded):
        raise ValueError(f"logits_dtype must be None, {unrounded} or the operands' {dtype}; got {request.logits_dtype}")
    if request.backward_dtype is not None and (dtype == torch.float64 or not has_fp8(head.hidden.device)):
        raise ValueError(
            f"backward_dtype={request.backward_dtype} needs an NVIDIA GPU of compute capability 8.9 or later, and "
            f"operands that are not float64; these are {dtype} on {head.hidden.device}. Leave it as None"
        )
    teacher_dtype = None
    if teacher.hidden is not None:
        teacher_dtype = matmul_dtype(teacher, "teacher_input, teacher_weight and teacher_bias")
        if (teacher_dtype == torch.float64) != (dtype == torch.float64):
            raise TypeError("teacher_input and input must both be float64, or neither")
    return request._replace(dtype=dtype, teacher_dtype=teacher_dtype, logits_dtype=request.logits_dtype or unrounded)


class StrictSums(contextlib.ContextDecorator):
    """Clears the loosening flags, which are the whole process's, for as long as any thread is inside."""

    def __init__(self) -> None:
        self.lock, self.inside, self.before = threading.Lock(), 0, dict[str, Any]()

    def __enter__(self) -> None:
        with self.lock:
            if self.inside == 0:
                self.before = {name: True for name in LOOSENING_FLAGS if getattr(torch.backends.cuda.matmul, name)}
                for name in self.before:
                    setattr(torch.backends.cuda.matmul, name, False)
            self.inside += 1

    def __exit__(self, *error: Any) -> None:
        with self.lock:
            self.inside -= 1
            for name in self.before if self.inside == 0 else ():
                setattr(torch.backends.cuda.matmul, name, True)


strict_sums = StrictSums()


@functools.cache
def library_widens(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the library has a matmul of `dtype` with an fp32 result. On a GPU that depends on card and build."""
    if device.type != "cuda":
        return device.type == "meta"
    try:
        operand = torch.zeros((16, 16), dtype=dtype, device=device)
        torch.mm(operand, operand, torch.float32)
    except RuntimeError as error:
        if "supported" not in str(error):
            raise
        return False
    return True


def spans(size: int, step: int, start: int = 0) -> Iterator[slice]:
    return (slice(at, min(at + step, size)) for at in range(start, size, step))


def matmul(out: Tensor, a: Tensor, b: Tensor, plus: Tensor | None, side: int) -> None:
    """`out = a @ b + plus`, where `plus` is a row of `out`'s dtype, or `out`. Passing `out` keeps autocast out of it.

    Where the library cannot, the operands are widened in blocks of at most `side`.
    """
    widens = out.dtype != a.dtype
    # Half-precision matmuls are slow on most CPUs.
    if (widens and not library_widens(a.device, a.dtype)) or (a.is_cpu and a.itemsize < 4):
        side = min(side, WIDENING_BLOCK[a.is_cpu])
        for i, j in itertools.product(spans(out.shape[0], side), spans(out.shape[1], side)):
            total = torch.zeros_like(out[i, j], dtype=torch.float32, memory_format=torch.contiguous_format)
            for k in spans(a.shape[1], side):
                torch.addmm(total, a[i, k].float(), b[k, j].float(), out=total)
            out[i, j] = total if plus is None else total.add_(plus.expand_as(out)[i, j])
    elif plus is None:
        torch.mm(a, b, out.dtype, out=out) if widens else torch.mm(a, b, out=out)
    elif widens:
        # With `out_dtype`, cuBLASLt adds a row wrongly in some releases. Accumulating is right in all.
        torch.addmm(out if plus is out else out.copy_(plus), a, b, out.dtype, out=out)
    else:
        torch.addmm(plus, a, b, out=out)


def fp8_matmul(a: Tensor, b: Tensor, dtype: torch.dtype, side: int) -> Tensor:
    if not a.is_cpu:
        return scaled_matmul(a, b, dtype)
    matmul(out := a.new_empty((len(a), b.shape[1]), dtype=dtype), a, b, None, side)
    return out


def largest(values: Tensor | None, like: Tensor) -> Tensor | float:
    if values is None:
        return 1.0
    return torch.linalg.vector_norm(values, torch.inf).to(like.dtype) if values.numel() else like * 0


def headroom(call: Call, counted: Tensor | None) -> Tensor:
    """The upstream gradient at which the logits' gradient is stored.

    In fp16, most of a large softmax would underflow at 1, let alone at 1 / N. So it is as high as cannot overflow.
    """
    targets, objective, request = call.targets, call.objective, call.request
    one = call.student.hidden.new_ones((), dtype=accumulator_dtype(call.student.hidden))
    if request.dtype != torch.float16:
        return one

    def of_counted(values: Tensor | None) -> Tensor | None:
        return values if values is None or counted is None else torch.where(counted, values, 0)

    mass = one * largest(targets.class_weights, one)
    if targets.class_weights is not None:
        shards.all_reduce(mass, request.process_group, "MAX")
    if targets.probabilities is not None:
        mass = mass * (1 + largest(torch.linalg.vector_norm(targets.probabilities, 1, -1), one))
    softmax_scale = objective.softmax_scale * largest(
        of_counted(None if targets.temperatures is None else 1 / targets.temperatures), one
    )
    lse = softmax_scale * (torch.finfo(torch.float16).max if objective.tanh_scale is None else 1) + 32
    # What the z-loss can add, and the log-sum-exp and the entropy together.
    bound = softmax_scale * (
        mass + (0 if objective.z_loss is None else 2 * objective.z_loss * lse) + (1 if request.reduction else 32)
    )
    if request.divergence is not None:
        bound = bound * (0 if objective.target_weight is None else objective.target_weight)
        bound = bound + objective.student_scale * (2 * (MODEST_KL + 1) if request.divergence == "reverse" else 2)
    bound = (
        bound
        * (1 if objective.tanh_scale is None else objective.tanh_scale)
        * largest(of_counted(targets.token_weights), one)
    )
    return FP16_ROOM / bound.clamp(min=1e-20)


def is_unbounded_in_fp16(call: Call) -> bool:
    """The gradient of a reverse KL is as large as 2 * (KL + 1), so no one headroom suits every token."""
    return call.request.dtype == torch.float16 and call.request.divergence == "reverse"


def row_factors(records: Tensor, features: Features) -> Tensor:
    """Powers of two, which bring each token's reverse KL down to `MODEST_KL`."""
    kl = usual_kl(load_records(records, features), features)[:, 0].nan_to_num(0, 0, 0)
    return (kl / MODEST_KL).clamp_(min=1).log2_().ceil_().exp2_()


def common_factor(upstream: Upstream, counted: Tensor | None) -> Tensor:
    """A reduced loss's upstream gradient at each token. With no token counted it is 0, not 1 / 0."""
    factor = upstream.dreduced / upstream.denominator
    return factor if counted is None else torch.where(counted.any(), factor, 0)


def fitted_to_fp16(
    call: Call, upstream: Upstream, dselected: Tensor | None, counted: Tensor | None
) -> tuple[Upstream, Tensor | None, Tensor | None]:
    """Upstream gradients that are safe to store at, and the factor that undoes them after the matmuls."""
    if call.request.dtype != torch.float16:
        return upstream, dselected, None
    room = headroom(call, counted)
    if upstream.dreduced is not None:
        return Upstream(room), None, common_factor(upstream, counted) / room
    sizes = [each.abs() for each in upstream if each is not None] + (
        [] if dselected is None else [dselected.abs().sum(1)]
    )
    size = torch.stack(sizes).amax(0)
    size = (size if counted is None else torch.where(counted, size, 0)).max().clamp(min=1e-30)
    *fitted, dselected = (None if each is None else each / size * room for each in (*upstream, dselected))
    return Upstream(*fitted), dselected, size / room
