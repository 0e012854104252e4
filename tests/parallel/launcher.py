"""Real ranks for the tests: NCCL if there is a GPU for each, else gloo on loopback.

A check is a function that every rank runs, named as "module:function". Starting ranks is slow, so one world runs many.
"""

import datetime
import functools
import importlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from .. import conftest
from ..oracle import DEVICE


@functools.cache
def outputs_of(world, checks):
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder) / f"{rank}.log" for rank in range(world)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        processes = [
            subprocess.Popen(
                [sys.executable, "-m", __name__, f"{folder}/store", str(rank), str(world), *checks],
                env=environment, stdout=log.open("w"), stderr=subprocess.STDOUT, cwd=Path(__file__).parents[2],
            )
            for rank, log in enumerate(logs)
        ]  # fmt: skip
        try:
            for process in processes:
                process.wait(timeout=3600)  # where kernels are compiled, a first run is mostly that
        finally:
            for process in processes:
                process.kill()
        return [log.read_text() for log in logs]


def assert_passes(world, check, together):
    """Runs all the checks of `together` on `world` ranks, once, and looks at the outcome of one."""
    if 0 < torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    for output in outputs_of(world, tuple(together)):
        if f"skipped: {check}\n" in output:
            pytest.skip("on a GPU this is a device-side assert")
        assert f"passed: {check}\n" in output, output[-6000:]


def main(store, rank, world, *checks):
    """A check must launch a kernel, unless it returns "plain" or "skipped"."""
    if DEVICE == "cuda":
        torch.cuda.set_device(int(rank))
    conftest.pytest_configure()
    launches, timeout = conftest.record_launches(pytest.MonkeyPatch()), datetime.timedelta(seconds=300)
    dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", f"file://{store}", timeout, int(world), int(rank))
    for check in checks:
        module, name = check.split(":")
        torch.manual_seed(0)
        launches.clear()
        outcome = getattr(importlib.import_module(module), name)()
        assert launches or outcome in ("plain", "skipped"), "no kernel ran"
        print(f"{'skipped' if outcome == 'skipped' else 'passed'}: {check}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
