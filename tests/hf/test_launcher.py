"""`python -m crossent_triton`, in processes of its own."""

import os
import subprocess
import sys

import pytest

from ..clients.files import fused_calls, save_model, save_rows

pytestmark = pytest.mark.host
TRAIN = """
import os, sys
os.environ["HF_HUB_OFFLINE"] = "1"
import huggingface_hub, torch, transformers
assert huggingface_hub.constants.HF_HUB_OFFLINE  # so nothing imported it before this script did

model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
ids = torch.arange(18).view(2, 9)
logits = model(ids).logits
torch.nn.functional.cross_entropy(logits.transpose(1, 2), ids).backward()
if "--sample" in sys.argv:
    logits.softmax(-1)
"""


def python(folder, *arguments):
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HOME": str(folder)}
    environment.pop("HF_HUB_OFFLINE", None)
    return subprocess.run(
        [sys.executable, *map(str, arguments)], cwd=folder, env=environment, capture_output=True, text=True
    )


def launched(folder, *arguments):
    return python(folder, "-m", "crossent_triton", *arguments)


@pytest.fixture
def training(tmp_path):
    (tmp_path / "train.py").write_text(TRAIN)
    return "train.py", save_model(tmp_path / "model")


def test_arguments_and_the_exit_status_are_passed_on(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code" / "beside.py").write_text("STATUS = 7")
    (tmp_path / "code" / "main.py").write_text("import sys, beside; print(__name__, sys.argv); sys.exit(beside.STATUS)")
    done = launched(tmp_path, "--gradient-tolerance", 0.01, "code/main.py", "--strict", "-m", "--", "x")
    assert (done.returncode, done.stdout) == (7, "__main__ ['code/main.py', '--strict', '-m', '--', 'x']\n")
    assert "no transformers language model ran" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name a script"), (["none.py"], "no file"), (["--gradient-tolerance=2", "-m", "x"], "from 0.003 to 0.1")],
)
def test_bad_arguments(arguments, message, capsys):
    from crossent_triton.__main__ import parse

    with pytest.raises(SystemExit):
        parse(arguments)
    assert message in capsys.readouterr().err


def test_strict_makes_building_an_error(training, tmp_path):
    done = launched(tmp_path, "--strict", *training, "--sample")
    *_, error, last = done.stderr.splitlines()
    assert done.returncode == 1 and error.startswith("RuntimeError: LlamaForCausalLM is not fused")
    assert last == "crossent_triton: fused calls: 1; logits built: 1; 1 because it needs its logits for `softmax`"


@pytest.mark.parametrize("starter", ["torchrun", "accelerate"])
def test_under_other_launchers(starter, training, tmp_path):
    command = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1", "--nproc-per-node", 2]
    if starter == "accelerate":
        pytest.importorskip("accelerate")
        command = ["-m", "accelerate.commands.launch", "--cpu"]
    done = python(tmp_path, *command, "-m", "crossent_triton", "--strict", *training)
    assert done.returncode == 0 and fused_calls(done.stderr) == 1, done.stderr


def test_trls_own_script(training, tmp_path):
    pytest.importorskip("trl")
    (tmp_path / "data").mkdir()
    save_rows(tmp_path / "data" / "train.jsonl", lambda *texts: {"text": " ".join(texts)})
    options = "--dataset_name data --output_dir out --max_steps 2 --use_cpu --bf16 false --report_to none".split()  # noqa: SIM905
    done = launched(tmp_path, "--strict", "-m", "trl.scripts.sft", "--model_name_or_path", training[1], *options)
    assert done.returncode == 0 and fused_calls(done.stderr) >= 2, done.stderr
