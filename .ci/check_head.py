"""What the head does at real shapes, with no GPU and no memory: its sm_90 machine code, launches and peak memory."""

import re
import subprocess
import tempfile
import weakref
from collections import Counter
from collections.abc import Sequence

import pytest
from compile_targets import GPUTarget, Launcher, compile_only, ct, torch, triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.compiler import CompiledKernel

from crossent_triton.core.call import Call, Scores, Targets
from crossent_triton.core.options import check_options
from crossent_triton.linear import planning
from crossent_triton.linear.head import Head, with_dtypes
from crossent_triton.linear.operator import planned_strategy
from crossent_triton.linear.tokens import TakenTokens
from tests.linear.plans import force

# The hidden size and the classes of some well-known models.
SHAPES = [(4096, 128256), (2304, 256000), (2048, 128256), (896, 151936), (768, 50257), (640, 262144)]
OPTIONS: dict[str, dict[str, object]] = {
    "plain": {},
    "bias": {"linear_bias": torch.zeros(512, dtype=torch.bfloat16)},
    "softcap": {"softcap": 30.0},
    "temperatures": {"temperature": torch.ones(2)},
    "entropy": {"entropy": True},
    "argmax": {"argmax": True},
}
OPTIONS["all"] = {name: value for each in OPTIONS.values() for name, value in each.items()}
SHARED_MEMORY = 227 * 1024  # the bytes that one program may have on sm_90


def inspected(kernel: CompiledKernel, tool: triton.knobs.NvidiaTool, flag: str) -> str:
    """What one of CUDA's binary tools prints for the kernel's machine code."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.run([tool.path, flag, file.name], capture_output=True, text=True, check=True).stdout


def registers_and_stack(kernel: CompiledKernel) -> tuple[int, ...]:
    """The registers of each thread, and its bytes of stack, which is where registers spill to."""
    usage = inspected(kernel, triton.knobs.nvidia.cuobjdump, "-res-usage")
    return tuple(map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()))


def is_serialised(kernel: CompiledKernel) -> bool:
    """Whether ptxas has put a fence before each matmul instruction. It does so with only a note in its log."""
    return inspected(kernel, triton.knobs.nvidia.nvdisasm, "-c").count("WARPGROUP.ARRIVE") > 1


def check_machine_code(compiled: list[CompiledKernel]) -> None:
    """Check the head's kernel with each option: it has one loop, of asynchronous matmuls fed by TMA, and no spills.

    `compiled` is the list to which launches add their kernels. All the options at once may spill a little.
    """
    failures = []
    for hidden, (wgmmas, resident) in {4096: (4, 1), 2048: (4, 1), 896: (8, 2)}.items():
        for name, options in OPTIONS.items():
            compiled.clear()
            operands = [torch.zeros(rows, hidden, dtype=torch.bfloat16, requires_grad=True) for rows in (2, 512)]
            ct.linear_token_stats(*operands, torch.zeros(2).long(), **options).log_probs.sum().backward()
            if name in ("plain", "all"):  # forward stores nothing, and backward stores the gradient itself
                with pytest.MonkeyPatch.context() as patch:
                    force(patch, "recompute", columns=512)
                    ct.linear_token_stats(*operands, torch.zeros(2).long(), **options).log_probs.sum().backward()
            for kernel in {each.hash: each for each in compiled}.values():
                ptx, (registers, stack) = kernel.asm["ptx"], registers_and_stack(kernel)
                found = (
                    ptx.count("wgmma.mma_async"),
                    ptx.count("cp.async.bulk.tensor"),
                    kernel.asm["ttgir"].count("scf.for"),
                )
                print(
                    f"H={hidden} {name}: wgmma, TMA and loops {found}, {registers} registers, "
                    f"stack {stack}, shared {kernel.metadata.shared}"
                )
                fits = resident * (kernel.metadata.shared + 1024) <= SHARED_MEMORY + 1024
                failures += [(hidden, name)] * (
                    found[0] != wgmmas
                    or not found[1]
                    or found[2] != 1
                    or stack > 32 * (name == "all")
                    or not fits
                    or is_serialised(kernel)
                )
    assert not failures, failures


class Allocations(TorchDispatchMode):
    """The peak of the storages that operators have made, and how many library matmuls there were."""

    def __init__(self, *given: torch.Tensor) -> None:
        super().__init__()
        self.given, self.live, self.peak, self.matmuls = {id(each.untyped_storage()) for each in given}, {}, 0, 0

    def __torch_dispatch__(
        self,
        function: torch._ops.OpOverload,
        types: object,
        arguments: Sequence[object] = (),
        options: dict[str, object] | None = None,
    ) -> object:
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm):
            self.matmuls += 1
            return options["out"]
        result = function(*arguments, **(options or {}))
        if isinstance(result, torch.Tensor) and id(storage := result.untyped_storage()) not in self.given:
            self.live.setdefault(
                id(storage), (weakref.ref(storage, lambda _, key=id(storage): self.live.pop(key)), storage.nbytes())
            )
            self.peak = max(self.peak, sum(size for _, size in self.live.values()))
        return result


def count_step(hidden: int, classes: int, budget: int | None, trains: bool) -> tuple[Counter[str], int]:
    """Run one step on meta tensors. Returns its launches by name, and its peak bytes of workspace.

    The workspace leaves out the results and the one fp32 [N, H] buffer.
    """
    count, launches = 8192, Counter()
    Launcher.__call__ = lambda self, *arguments: launches.update([self.kernel.__name__])
    planning.take_tokens = lambda call: TakenTokens(count)  # meta tensors have no labels to read
    head = Head(*(torch.empty(rows, hidden, dtype=torch.bfloat16, device="meta") for rows in (count, classes)))
    labels, (objective, request) = (
        torch.empty(count, dtype=torch.int64, device="meta"),
        check_options(max_workspace_bytes=budget),
    )
    needs = ("hidden", "weight") if trains else ()
    call = Call(head, Targets(labels=labels), None, objective, with_dtypes(request, head, None), needs)
    with Allocations(head.hidden, head.weight, labels) as seen:
        strategy = planned_strategy(call)
        scores, saved = strategy.forward(call)
        if trains:
            strategy.backward(call, saved, Scores(scores.loss))
    launches["library matmuls"] = seen.matmuls
    return launches, seen.peak - trains * (head.weight.nbytes + 3 * head.hidden.nbytes)


def check_real_shapes() -> None:
    """Check that each shape stays within its memory budget, and is cut into few enough tiles."""
    for hidden, classes in SHAPES:
        for name, budget, trains in (
            ("default", None, True),
            ("128 MB", 128 * 10**6, True),
            ("no gradient", None, False),
        ):
            launches, peak = count_step(hidden, classes, budget, trains)
            print(
                f"H={hidden} V={classes} {name}: {launches['head_kernel']} tiles, "
                f"{launches.total()} launches, {peak / 1e6:.0f} MB"
            )
            assert peak <= (budget or (2.2 if trains else 0.1) * 8192 * classes)
            assert launches["head_kernel"] <= (1 if name == "default" else 42)


if __name__ == "__main__":
    check_machine_code(compile_only(GPUTarget("cuda", 90, 32), "head_kernel"))
    check_real_shapes()
