"""The Python in the README and the docs runs, a page at a time, and so do the examples."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from .conftest import EMULATED

pytestmark = pytest.mark.host
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_of(page):
    return "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


def run(script, folder, ranks):
    if EMULATED:
        pytest.skip("runs in a process of its own, which has no emulator")
    source, command = script.read_text(), [sys.executable]
    for package in ("transformers", "peft"):
        if package in source:
            pytest.importorskip(package)
    if "device_mesh" in source:
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        command += ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
    # As a user would run them: on the plain PyTorch path where there is no GPU.
    environment = {**os.environ, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo", "TRITON_INTERPRET": "0"}
    result = subprocess.run([*command, script], cwd=folder, env=environment, capture_output=True, text=True)
    if "OSError" in result.stderr and "huggingface" in result.stderr and not os.environ.get("CI"):
        pytest.skip("the model cannot be downloaded")
    assert result.returncode == 0, result.stderr[-4000:]
    assert not re.search(r"crossent_triton/\S+: \w*Warning", result.stderr)


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda page: page.name)
def test_code_blocks(page, tmp_path):
    (script := tmp_path / "page.py").write_text(code_of(page))
    run(script, tmp_path, ranks=2)


@pytest.mark.parametrize("name", ["training_loop", "trainer_lora", "dpo", "distil", "parallel"])
def test_examples(name, tmp_path):
    run(ROOT / "examples" / f"{name}.py", tmp_path, ranks=4)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_to_headings(page):
    def anchors(path):
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}

    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]+)\)", page.read_text())
    assert [(path, name) for path, name in links if name not in anchors(page.parent / path if path else page)] == []
