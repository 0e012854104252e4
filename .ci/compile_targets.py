"""Compile every kind of launch for one GPU, without running any: `python .ci/compile_targets.py cuda 90`."""

import os
import sys
from types import SimpleNamespace
from typing import Any

os.environ["CROSSENT_BACKEND"] = "triton"

import torch
import triton
from triton.backends.compiler import GPUTarget

import crossent_triton as ct
from crossent_triton.backend import kernels
from crossent_triton.kernels.arguments import Objective
from crossent_triton.request import Request, new_records, new_results


def compile_only(target: GPUTarget, compiled: set[str]) -> None:
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 128}),
        )
    )
    triton.compiler.CompiledKernel.__getitem__ = lambda kernel, grid: lambda *arguments: compiled.add(kernel.hash)


def main(backend: str, arch: str) -> None:
    compiled: set[str] = set()
    compile_only(GPUTarget(backend, int(arch), 32) if backend == "cuda" else GPUTarget(backend, arch, 64), compiled)
    labels = torch.zeros(2, dtype=torch.int64)

    def logits(classes: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.zeros(2, classes, dtype=dtype, requires_grad=True)

    options: dict[str, Any] = {"softcap": 30.0, "label_smoothing": 0.1, "return_stats": True}
    ct.cross_entropy(logits(262144), labels).backward()
    ct.cross_entropy(logits(32001, torch.float16), labels, torch.ones(32001), **options)[0].backward()
    ct.cross_entropy(logits(10, torch.float32), logits(10)).backward()
    ct.token_stats(logits(50257), labels, entropy=True).entropy.sum().backward()
    ct.binary_cross_entropy_with_logits(logits(9), torch.zeros(2, 9), pos_weight=torch.ones(9)).backward()
    request, like = Request(Objective(-100, 1.0, None, None, 0.0), "mean", True, True, True), torch.zeros(())
    kernels().merge(
        new_records(like, 3, 2), new_records(like, 2), labels, request.objective, new_results(like, 2, request)
    )
    assert len(compiled) >= 10
    print(f"{len(compiled)} kernels compiled for {backend} {arch} by Triton {triton.__version__}")


if __name__ == "__main__":
    main(*sys.argv[1:])
