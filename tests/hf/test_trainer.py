"""transformers' Trainer on a patched model."""

import importlib.util
import os
from unittest import mock

import pytest
import torch
import transformers

from crossent_triton import hf

from .tiny_models import BUDGET, CAUSAL, LENGTH, MASKED, ROWS, SEQ2SEQ, batch, no_logits, tiny_model
from .trainers import arguments, assert_same_run, rows, trained

pytest.importorskip("accelerate")
pytestmark = pytest.mark.host


def mean_logit(prediction):
    logits = prediction.predictions
    return {"mean_logit": float(abs(logits[0] if isinstance(logits, tuple) else logits).mean())}


def trainer_of(model, directory, compute_metrics=mean_logit, compute_loss_func=None, **options):
    data = rows()
    if model.config.is_encoder_decoder:  # as its collator would, since label smoothing withholds the labels
        data = [{**row, "decoder_input_ids": [1, *row["input_ids"][:-1]]} for row in data]
    return transformers.Trainer(
        model, arguments(transformers.TrainingArguments, directory, **options), train_dataset=data,
        eval_dataset=data[:4], compute_metrics=compute_metrics, compute_loss_func=compute_loss_func,
    )  # fmt: skip


@pytest.mark.parametrize(
    ("family", "auto", "options"),
    [
        ("gemma2", CAUSAL, {"gradient_accumulation_steps": 2}),
        ("gemma2", CAUSAL, {"bf16": True}),
        ("gemma2", CAUSAL, {"label_smoothing_factor": 0.2, "gradient_accumulation_steps": 2}),
        ("gemma2", CAUSAL, {"label_smoothing_factor": 0.2, "bf16": True}),
        ("t5", SEQ2SEQ, {"label_smoothing_factor": 0.2}),
        ("bert", MASKED, {"label_smoothing_factor": 0.2}),
    ],
)
def test_the_same_curve_and_metrics(family, auto, options, tmp_path, heads):
    options = {**options, "eval_strategy": "steps", "eval_steps": 3}
    expected = trained(trainer_of(tiny_model(family, auto), tmp_path, **options))
    assert not heads and any("eval_mean_logit" in entry for entry in expected[0])
    model = hf.patch(tiny_model(family, auto), max_workspace_bytes=BUDGET, return_stats=True)
    actual = trained(trainer_of(model, tmp_path, **options), fused=True)
    assert len(heads) == 3 * options.get("gradient_accumulation_steps", 1)
    assert_same_run(actual, expected, 2e-2 if options.get("bf16") else 1e-4)


@pytest.mark.parametrize("wrapper", ["peft", "compiler"])
def test_label_smoothing_through_wrappers(wrapper, tmp_path, heads):
    def run(prepare):
        model, options = prepare(tiny_model("granite", num_hidden_layers=1)), {"label_smoothing_factor": 0.2}
        if wrapper == "peft":
            peft = pytest.importorskip("peft")
            model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"]))
        else:
            torch.compiler.reset()
            options |= {"torch_compile": True, "torch_compile_backend": "eager"}
        with mock.patch.dict(os.environ):  # where Trainer leaves its choice of compiler
            return trained(trainer_of(model, tmp_path, **options))

    assert_same_run(run(hf.patch), run(hf.unpatch))


def test_accuracy_is_logged_from_stats_under_mixed_precision(tmp_path, heads):
    seen = []

    class WithAccuracy(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            seen.append((outputs.logits, outputs.stats.argmax[:, :-1] >= 0, inputs["labels"][:, 1:] != -100))
            return loss

    options = arguments(transformers.TrainingArguments, tmp_path, bf16=True, max_steps=1)
    WithAccuracy(hf.patch(tiny_model("llama"), return_stats=True), options, train_dataset=rows()).train()
    ((logits, predicted, counted),) = seen
    assert logits is None and torch.equal(predicted, counted)


def test_loss_only_eval_says_why_there_are_no_metrics(tmp_path, heads):
    expected = trainer_of(tiny_model("llama"), tmp_path, None).evaluate()["eval_loss"]
    model = hf.patch(tiny_model("llama"), loss_only_eval=True)
    assert trainer_of(model, tmp_path, None).evaluate()["eval_loss"] == pytest.approx(expected, 1e-5)
    with pytest.raises(ValueError, match=r"compute_metrics and predict need logits.*loss_only_eval"):
        trainer_of(model, tmp_path).evaluate()


def test_a_loss_function_of_the_trainers_own_warns(tmp_path):
    def loss(outputs, labels, num_items_in_batch):
        return outputs.logits.square().mean()

    expected = trained(trainer_of(tiny_model("llama"), tmp_path, compute_loss_func=loss))
    with pytest.warns(hf.NotFusedWarning, match="compute_loss_func"):
        actual = trained(trainer_of(hf.patch(tiny_model("llama")), tmp_path, compute_loss_func=loss))
    assert_same_run(actual, expected)


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_evaluating_for_the_loss_alone_builds_no_logits(smoothing, tmp_path, heads):
    def trainer(model):
        made = trainer_of(model, tmp_path, None, label_smoothing_factor=smoothing, per_device_eval_batch_size=ROWS)
        made.eval_dataset = rows(ROWS)
        return made

    expected = trainer(tiny_model("llama")).evaluate()["eval_loss"]
    model = hf.patch(tiny_model("llama"), max_workspace_bytes=BUDGET)
    with no_logits(ROWS * LENGTH):
        assert trainer(model).evaluate()["eval_loss"] == pytest.approx(expected, 1e-5)
    assert len(heads) == 1 and model(**batch()).logits is not None
    assert "eval_mean_logit" in trainer_of(model, tmp_path).evaluate()


def test_a_subclass_that_may_read_the_logits_in_evaluation_gets_them(tmp_path):
    seen = []

    class Reading(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            seen.append(outputs.logits)
            return loss, outputs

    Reading(hf.patch(tiny_model("llama")), arguments(transformers.TrainingArguments, tmp_path)).evaluate(rows(4))
    assert seen[0] is not None


def test_so_does_a_wrapper_of_the_users_own(tmp_path):
    class Wrapper(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, input_ids, labels):
            outputs = self.inner(input_ids=input_ids, labels=labels)
            return {"loss": outputs.loss + 0 * outputs.logits.mean()}

    options = arguments(transformers.TrainingArguments, tmp_path)
    assert transformers.Trainer(Wrapper(hf.patch(tiny_model("llama"))), options).evaluate(rows(4))["eval_loss"] > 0


@pytest.mark.parametrize("loss_only_eval", [False, True])
def test_a_seq2seq_trainer_that_generates_and_smooths(loss_only_eval, tmp_path):
    def evaluated(model):
        options = arguments(transformers.Seq2SeqTrainingArguments, tmp_path, label_smoothing_factor=0.2)
        options.predict_with_generate, options.generation_max_length = True, 3
        return transformers.Seq2SeqTrainer(model, options).predict(rows(4)).metrics["test_loss"]

    expected = evaluated(tiny_model("t5", SEQ2SEQ))
    assert evaluated(hf.patch(tiny_model("t5", SEQ2SEQ), loss_only_eval=loss_only_eval)) == pytest.approx(
        expected, 1e-5
    )
    assert evaluated(hf.patch(tiny_model("t5", SEQ2SEQ), loss_only_eval=loss_only_eval, z_loss=0.1)) > expected + 1


@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="needs liger_kernel")
def test_ligers_other_kernels_leave_the_loss_ours(tmp_path, heads):
    expected = trained(trainer_of(hf.patch(tiny_model("llama"), z_loss=0.1), tmp_path))
    config = dict.fromkeys(("rope", "rms_norm", "swiglu"), False)  # which would change transformers for good
    model = hf.patch(tiny_model("llama"), z_loss=0.1)
    assert_same_run(trained(trainer_of(model, tmp_path, use_liger_kernel=True, liger_kernel_config=config)), expected)
    assert len(heads) == 6
