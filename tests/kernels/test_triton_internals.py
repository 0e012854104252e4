"""What `kernels/triton_internals.py` relies on is still there. The `launches` fixture checks every bound launch."""

import inspect
import re
from pathlib import Path

import pytest
import torch

triton = pytest.importorskip("triton")

from crossent_triton.kernels import triton_internals as internals  # noqa: E402

from ..conftest import INTERPRETED  # noqa: E402
from ..oracle import DEVICE, check_cross_entropy, labels, randn  # noqa: E402


def test_no_other_file_reaches_into_triton():
    own = Path(internals.__file__).resolve()
    inside = re.compile(r"triton\.(runtime|_C|compiler|backends)|device_caches|packed_metadata")
    assert [each.name for each in own.parent.rglob("*.py") if each != own and inside.search(each.read_text())] == []


def test_triton_launches_compiled_kernels_as_we_do():
    source = " ".join(inspect.getsource(triton.compiler.CompiledKernel.__getitem__).split())
    assert "self.run(grid[0], grid[1], grid[2], stream, self.function, self.packed_metadata, launch_metadata," in source
    assert "launch_enter_hook, knobs.runtime.launch_exit_hook, *args)" in source
    assert internals.HOOKS.calls == []


def test_a_signature_tells_apart_all_that_triton_does():
    memory = torch.zeros(64)
    values = [None, 0, 1, 16, 17, 2**31, 1.0, memory, memory[1:], memory[::2], memory.half()]
    assert len({internals.signature(each) for each in values}) == len(values)
    assert internals.signature(1.0, memory) == internals.signature(2.5, memory[4:])


@pytest.mark.skipif(INTERPRETED, reason="nothing is compiled")
def test_a_bound_launcher_serves_other_counts_and_never_another_layout(launches):
    memory = randn(40 * 2000 + 1, dtype=torch.bfloat16)
    for offset, tokens in ((0, 1), (0, 16), (1, 16), (1, 33), (0, 33)):
        check_cross_entropy(memory[offset : offset + tokens * 2000].view(tokens, 2000), labels(tokens, 2000))
    assert len(internals.launchers) == 2 and internals.machine_of(torch.device(DEVICE)).l2_bytes > 0
