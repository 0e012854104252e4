"""Other projects' programs, unmodified, give their own numbers when fused. `make clients` installs and runs them."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

from .files import fused_calls, save_model, save_rows

ENVIRONMENTS = Path(__file__).parents[2] / ".venv-clients"
LAUNCHER = ["-m", "crossent_triton", "--strict"]
NOT_RESULTS = ("time", "per_second", "flos", "memory", "speed", "tokens/train_per_sec")
TRAINING = {
    "max_steps": 3, "learning_rate": 0.01, "logging_steps": 1, "gradient_accumulation_steps": 2,
    "per_device_train_batch_size": 2, "use_cpu": True, "report_to": "none",
}  # fmt: skip


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def run(client, folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTHONPATH")}
    environment |= {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "cache"), "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"MODELSCOPE_CACHE": str(folder / "cache"), "AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled"}
    command = [ENVIRONMENTS / client / "bin" / "python", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    return done.stderr


def logged(folder):
    """The numbers that a `Trainer` has logged at each step."""
    history = json.loads(next(folder.rglob("trainer_state.json")).read_text())["log_history"]
    steps = [entry for entry in history if "grad_norm" in entry]
    assert len(steps) == 3
    return [
        {name: value for name, value in each.items() if not any(word in name for word in NOT_RESULTS)} for each in steps
    ]


def check_training(client, folder, command):
    """`command(output)` gives the arguments of a run that saves into that folder."""
    run(client, folder, *command(folder / "own"))
    assert fused_calls(run(client, folder, *LAUNCHER, *command(folder / "fused"))) >= 6
    torch.testing.assert_close(logged(folder / "fused"), logged(folder / "own"), rtol=1e-3, atol=1e-4)


def as_flags(options):
    return [each for name, value in options.items() for each in (f"--{name}", value)]


@pytest.mark.parametrize(("stage", "tuning"), [("sft", "full"), ("dpo", "lora")])
def test_llama_factory(stage, tuning, model, tmp_path):
    save_rows(tmp_path / "rows.jsonl", lambda prompt, one, other: {"instruction": prompt, "one": one, "other": other})
    columns = {"response": "one"} if stage == "sft" else {"chosen": "one", "rejected": "other"}
    described = {"file_name": "rows.jsonl", "ranking": stage == "dpo", "columns": {"query": None, **columns}}
    (tmp_path / "dataset_info.json").write_text(json.dumps({"rows": described}))
    options = {"model_name_or_path": model, "stage": stage, "finetuning_type": tuning, "do_train": True, **TRAINING}
    options |= {"dataset": "rows", "dataset_dir": tmp_path, "template": "default"}
    check_training(
        "llamafactory",
        tmp_path,
        lambda output: ["-m", "llamafactory.cli", "train", *as_flags(options), "--output_dir", output],
    )


def test_swift_with_a_loss_scale(model, tmp_path):
    def conversation(prompt, one, other):
        answer = f"Thought: {one}\nAction: {other}\nAction Input: {prompt}"  # whose parts `react` weighs differently
        return {"messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]}

    options = {"model": model, "model_type": "llama", "template": "default", "loss_scale": "react", **TRAINING}
    options |= {"dataset": save_rows(tmp_path / "rows.jsonl", conversation), "torch_dtype": "float32"}
    options |= {"fp16": False, "bf16": False, "dataloader_num_workers": 0, "check_model": False}
    check_training(
        "swift", tmp_path, lambda output: ["-m", "swift.cli.sft", *as_flags(options), "--output_dir", output]
    )


def test_lm_evaluation_harness(model, tmp_path):
    rows = save_rows(tmp_path / "rows.jsonl", lambda prompt, *choices: {"prompt": prompt, "choices": choices})
    task = {"task": "local", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": rows}}}
    task |= {"test_split": "test", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    task |= {"doc_to_text": "prompt", "doc_to_choice": "choices", "doc_to_target": 0}
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    options = {"model": "hf", "model_args": f"pretrained={model}", "tasks": "local", "include_path": tmp_path}
    command = [
        "-m",
        "lm_eval",
        *as_flags(options | {"device": "cpu", "batch_size": 4}),
        "--log_samples",
        "--output_path",
    ]

    def log_likelihoods(folder):
        samples = map(json.loads, next(folder.rglob("samples_*.jsonl")).read_text().splitlines())
        return [(float(value), greedy == "True") for each in samples for value, greedy in each["filtered_resps"]]

    run("lm-eval", tmp_path, *command, tmp_path / "own")
    assert fused_calls(run("lm-eval", tmp_path, *LAUNCHER, *command, tmp_path / "fused")) >= 32
    assert len(log_likelihoods(tmp_path / "own")) == 32
    torch.testing.assert_close(
        log_likelihoods(tmp_path / "fused"), log_likelihoods(tmp_path / "own"), rtol=1e-5, atol=0
    )


def test_litgpt(tmp_path):
    run("litgpt", tmp_path, Path(__file__).with_name("litgpt_step.py"))


def test_axolotl(model, tmp_path):
    rows = save_rows(tmp_path / "rows.jsonl", lambda prompt, one, other: {"instruction": prompt, "output": one})
    config = {"base_model": model, "datasets": [{"path": rows, "ds_type": "json", "type": "alpaca"}], "bf16": False}
    config |= {"micro_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3, "learning_rate": 0.01}
    config |= {"sequence_len": 256, "logging_steps": 1, "save_steps": 3, "optimizer": "adamw_torch", "float32": True}
    plugin = {"plugins": ["crossent_triton.integrations.axolotl.Plugin"], "crossent_max_workspace_bytes": 2**21}
    watched = (
        "import runpy, crossent_triton\n"
        "with crossent_triton.watch(strict=True) as seen: runpy.run_module('axolotl.cli.train', run_name='__main__')\n"
        "assert seen.fused == 6 and not seen.built, seen"
    )
    for name, more, program in (("own", {}, ["-m", "axolotl.cli.train"]), ("fused", plugin, ["-c", watched])):
        (tmp_path / f"{name}.yaml").write_text(json.dumps(config | more | {"output_dir": str(tmp_path / name)}))
        run("axolotl", tmp_path, *program, f"{name}.yaml")
    torch.testing.assert_close(logged(tmp_path / "fused"), logged(tmp_path / "own"), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("client", ["megatron", "verl"])
def test_on_two_ranks(client, tmp_path):
    run(client, tmp_path, Path(__file__).with_name(f"{client}_step.py"))


@pytest.mark.parametrize("layout", ["fsdp", "tensor", "sequence"])
def test_torchtitan(layout, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYOUT", layout)
    run("torchtitan", tmp_path, Path(__file__).with_name("torchtitan_step.py"))
