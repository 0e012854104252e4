"""Compile every kind of launch for one GPU, without running any: `python .ci/compile_targets.py cuda 90`."""

import os
import re
import sys
from types import SimpleNamespace

os.environ["CROSSENT_BACKEND"] = "triton"

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import crossent_triton as ct
from crossent_triton.kernels.triton_internals import Launcher
from crossent_triton.linear import top_classes
from crossent_triton.linear.backward import fp8


def compile_only(target: GPUTarget, name: str | None = None) -> list[CompiledKernel]:
    """Make every later launch compile its kernel for `target` and add it to the returned list, without running it.

    With a `name`, launches of other kernels do nothing.
    """
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            utils=SimpleNamespace(get_device_properties=lambda device: {"multiprocessor_count": 132}),
        )
    )
    compiled: list[CompiledKernel] = []

    def compile_launch(self: Launcher, programs: int, *arguments: object) -> None:
        if name in (None, self.kernel.__name__):
            compiled.append(self.kernel.warmup(*arguments, grid=(programs,), **self.options))

    Launcher.__call__ = Launcher.in_one_wave = compile_launch
    return compiled


def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype, requires_grad=True)


def check_polls_and_posts(assembly: str) -> None:
    """Check that each load and store by which a row's programs exchange statistics has the flags `sc0` and `sc1`.

    On gfx942, only an access with both gets past the caches of its own die.
    """
    source, accesses = "", []
    for line in assembly.splitlines():
        if place := re.match(r"\s+\.loc\s.*?(\w+\.py)", line):
            source = place[1]
        elif source in ("records.py", "board.py") and re.match(r"\s+(global|buffer|flat)_(load|store)", line):
            accesses.append(line)
    assert any("_load" in each for each in accesses) and any("_store" in each for each in accesses), accesses
    assert all("sc0 sc1" in each for each in accesses), accesses


def main(backend: str, arch: str) -> None:
    """Call each loss so that every kind of kernel is compiled for this GPU."""
    compiled = compile_only(GPUTarget(backend, int(arch), 32) if backend == "cuda" else GPUTarget(backend, arch, 64))
    labels = torch.zeros(2, dtype=torch.int64)
    options = {"softcap": 30.0, "label_smoothing": 0.1, "return_stats": True}
    ct.cross_entropy(zeros(2, 262144), labels).backward()
    speculative = next(kernel for kernel in compiled if kernel.name == "row_kernel")
    ct.cross_entropy(zeros(2, 32001, dtype=torch.float16), labels, torch.ones(32001), **options)[0].backward()
    ct.cross_entropy(zeros(2, 10, dtype=torch.float32), zeros(2, 10)).backward()
    ct.cross_entropy(zeros(2, 1000), labels).backward()
    ct.token_stats(zeros(2, 50257), labels, entropy=True).entropy.sum().backward()
    ct.divergence(zeros(2, 50257), zeros(2, 50257), beta=1.0).backward()
    ct.binary_cross_entropy_with_logits(zeros(2, 9), torch.zeros(2, 9), pos_weight=torch.ones(9)).backward()
    head = zeros(2, 64), zeros(3000, 64), labels
    ct.linear_cross_entropy(*head, softcap=30.0).backward()
    ct.linear_cross_entropy(*head, label_smoothing=0.1, max_workspace_bytes=90_000).backward()
    if backend == "cuda" and int(arch) >= 89:
        fp8.exact_entries = lambda matrix, *rest: compile_extremes(matrix)
        ct.linear_cross_entropy(*head, backward_dtype=torch.float8_e4m3fn).backward()
    compile_matrix_passes()
    if arch == "gfx942":
        check_polls_and_posts(speculative.asm["amdgcn"])
    names = sorted({kernel.name for kernel in compiled})
    assert len(names) >= 8
    print(f"Triton {triton.__version__} compiled for {backend} {arch}: {', '.join(names)}")


def compile_matrix_passes() -> None:
    """They are called directly, because a sampled backward and `linear_topk` would go on to use their results."""
    tile, probes, index = zeros(64, 64).detach(), torch.zeros(64, 32), torch.zeros(64, dtype=torch.int64)
    backend = fp8.backend_for(tile, "matrix")
    for transposed in (False, True):
        backend.moments(tile, probes, probes, scale=probes[:, 0], transposed=transposed)
    backend.gather(tile, tile, columns=index)
    top_classes.highest_columns(torch.zeros(2, 128256), 64)


def compile_extremes(matrix: torch.Tensor) -> fp8.selection.Entries:
    """Stands in for `fp8.exact_entries`, and compiles its kernel.

    That kernel does not run here, so its output holds no valid indices, and is zeroed.
    """
    columns = fp8.backend_for(matrix, "matrix").extremes(matrix).zero_()
    return fp8.selection.Entries(columns, columns.float())


if __name__ == "__main__":
    main(*sys.argv[1:])
