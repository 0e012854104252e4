"""PyTorch's matmul, made to sum in fp32 and round once on every device and release."""

import contextlib
import functools
import itertools
import threading

import torch
from torch import Tensor

from ..core.layout import spans


class StrictSums:
    """Clears some flags of `torch.backends.cuda.matmul`, which the process shares, while any thread is inside."""

    def __init__(self, *flags: str) -> None:
        self.flags, self.lock, self.threads_inside = flags, threading.Lock(), 0
        self.cleared: list[str] = []

    def __enter__(self) -> None:
        with self.lock:
            if self.threads_inside == 0:
                self.cleared = [name for name in self.flags if getattr(torch.backends.cuda.matmul, name)]
                for name in self.cleared:
                    setattr(torch.backends.cuda.matmul, name, False)
            self.threads_inside += 1

    def __exit__(self, *error: object) -> None:
        with self.lock:
            self.threads_inside -= 1
            if self.threads_inside == 0:
                for name in self.cleared:
                    setattr(torch.backends.cuda.matmul, name, True)


# By default cuBLAS may sum the pieces of a split matmul in half precision, and it can be told to sum all of it so.
STRICT_SUMS = {
    torch.bfloat16: StrictSums("allow_bf16_reduced_precision_reduction"),
    torch.float16: StrictSums("allow_fp16_reduced_precision_reduction", "allow_fp16_accumulation"),
}


@functools.cache
def has_fp32_result(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether PyTorch has a matmul of `dtype` with an fp32 result. On a GPU that depends on card and build."""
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


def widening_block(is_cpu: bool) -> int:
    """The side of the largest blocks in which `matmul` widens its operands to fp32."""
    return 512 if is_cpu else 4096


def matmul(out: Tensor, a: Tensor, b: Tensor, plus: Tensor | None, block: int) -> None:
    """`out = a @ b + plus`, where `plus` is None, a row in the dtype of `out`, or `out` itself.

    `out` may be fp32 where the operands are not. If PyTorch has no such matmul, they are widened in square blocks
    whose side is at most `block`. Writing to `out` keeps autocast out of all this.
    """
    widens = out.dtype != a.dtype
    is_slow = a.is_cpu and a.itemsize < 4  # as half-precision matmuls are on most CPUs
    with STRICT_SUMS.get(a.dtype) or contextlib.nullcontext():
        if is_slow or (widens and not has_fp32_result(a.device, a.dtype)):
            matmul_in_fp32_blocks(out, a, b, plus, min(block, widening_block(a.is_cpu)))
        elif widens and plus is None:
            torch.mm(a, b, out.dtype, out=out)
        elif plus is None:
            torch.mm(a, b, out=out)
        elif widens:
            # With `out_dtype`, cuBLASLt adds a row wrongly in some releases. Accumulating is right in all.
            torch.addmm(out if plus is out else out.copy_(plus), a, b, out.dtype, out=out)
        else:
            torch.addmm(plus, a, b, out=out)


def matmul_in_fp32_blocks(out: Tensor, a: Tensor, b: Tensor, plus: Tensor | None, block: int) -> None:
    for i, j in itertools.product(spans(out.shape[0], block), spans(out.shape[1], block)):
        total = torch.zeros_like(out[i, j], dtype=torch.float32, memory_format=torch.contiguous_format)
        for k in spans(a.shape[1], block):
            torch.addmm(total, a[i, k].float(), b[k, j].float(), out=total)
        out[i, j] = total if plus is None else total.add_(plus.expand_as(out)[i, j])
