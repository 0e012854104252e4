"""Real ranks, started here: NCCL if there is a GPU for each, else gloo on loopback. The checks are in `ranks.py`."""

import os
import subprocess
import sys

import pytest
import torch

from . import ranks

RUNS = [(2, ranks.TWO), (3, ranks.THREE), (4, ranks.FOUR)]


@pytest.fixture(scope="module")
def outputs(tmp_path_factory):
    """Starting ranks is slow, so each world runs all its checks at once, the first time that one is asked for."""
    found = {}

    def of(world, names):
        if world not in found:
            store = tmp_path_factory.mktemp("ranks") / "store"
            environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            processes = [
                subprocess.Popen(
                    [sys.executable, "-m", "tests.ranks", str(store), str(rank), str(world), *names],
                    env=environment, stdout=open(f"{store}.{rank}", "w"), stderr=subprocess.STDOUT,  # noqa: SIM115
                )
                for rank in range(world)
            ]  # fmt: skip
            try:
                for process in processes:
                    process.wait(timeout=900)
            finally:
                for process in processes:
                    process.kill()
            found[world] = [store.with_suffix(f".{rank}").read_text() for rank in range(world)]
        return found[world]

    return of


@pytest.mark.xdist_group("ranks")
@pytest.mark.parametrize(("world", "name"), [(world, name) for world, names in RUNS for name in names])
def test_ranks(world, name, outputs):
    if 0 < torch.cuda.device_count() < world:
        pytest.skip(f"needs {world} GPUs")
    if "hf" in name:
        pytest.importorskip("transformers")
    for output in outputs(world, dict(RUNS)[world]):
        assert f"passed: {name}\n" in output or f"skipped: {name}\n" in output, output[-6000:]
        if f"skipped: {name}\n" in output:
            pytest.skip("on a GPU this is a device-side assert")
