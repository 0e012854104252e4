"""Real logits and real trainers."""

import os
import pydoc_data.topics

import pytest
import torch

transformers = pytest.importorskip("transformers")

from crossent_triton import hf  # noqa: E402

from ..oracle import DEVICE, check_cross_entropy  # noqa: E402
from .tiny_models import batch, tiny_model  # noqa: E402


@pytest.fixture(scope="module")
def distilgpt2():
    try:
        return tuple(
            auto.from_pretrained("distilbert/distilgpt2")
            for auto in (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
        )
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_real_logits(distilgpt2, dtype, launches):
    """They lie near -100, far from the zero-centred ones of the other tests."""
    tokenizer, model = distilgpt2
    ids = tokenizer(pydoc_data.topics.topics["assert"], return_tensors="pt").input_ids[:, :17]
    with torch.no_grad():
        logits = model(ids).logits.to(DEVICE, dtype)
    loss, _ = check_cross_entropy(logits[:, :-1].transpose(1, 2), ids[:, 1:].to(DEVICE), upstream=0.25)
    assert 1 < loss < 10


@pytest.mark.host
def test_fine_tune_benchmark(distilgpt2, launches):
    from bench.fine_tune import train

    (theirs, _), (ours, _) = (train(patched, steps=2, tokens=32, memory_tokens=128) for patched in (False, True))
    assert ours == pytest.approx(theirs, abs=1e-3)


def arguments(kind, directory, **extra):
    return kind(
        directory, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2, learning_rate=0.05,
        optim="sgd", logging_steps=1, save_strategy="no", report_to=[], use_cpu=DEVICE == "cpu", disable_tqdm=True,
        **extra,
    )  # fmt: skip


def losses(trainer):
    trainer.train()
    return torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry])


def rows():
    inputs = batch(12)
    return [{name: values[i].tolist() for name, values in inputs.items()} for i in range(12)]


@pytest.mark.host
@pytest.mark.parametrize("bf16", [False, True])
def test_trainer_with_accumulation_and_metrics(bf16, tmp_path, launches):
    pytest.importorskip("accelerate")
    data, results = rows(), []

    def metrics(prediction):
        return {"mean_logit": float(abs(prediction.predictions).mean())}

    for prepare in (lambda model: model, hf.patch):
        options = arguments(transformers.TrainingArguments, tmp_path, bf16=bf16)
        model = prepare(tiny_model("gemma2"))
        trainer = transformers.Trainer(
            model, options, train_dataset=data, eval_dataset=data[:4], compute_metrics=metrics
        )
        launches.clear()
        curve, trained_with = losses(trainer), set(launches)
        scores = trainer.evaluate()
        results.append((curve, scores["eval_loss"], scores["eval_mean_logit"]))
    assert "row_kernel" in trained_with
    torch.testing.assert_close(*results, rtol=5e-3 if bf16 else 1e-4, atol=0)
    assert hf.unpatch(model).train()(**batch()).logits is not None


@pytest.mark.host
def test_sft_trainer(distilgpt2, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    data, results = datasets.Dataset.from_list(rows()), []
    for prepare in (lambda model: model, hf.patch):
        model, tokenizer = prepare(tiny_model("gemma2", vocab_size=50257)), distilgpt2[0]
        options = arguments(trl.SFTConfig, str(tmp_path), bf16=False)
        curve = losses(trl.SFTTrainer(model, options, train_dataset=data, processing_class=tokenizer))
        results.append((curve, model.lm_head.weight.detach()))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)
