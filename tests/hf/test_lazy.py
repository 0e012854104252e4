"""`hf.patch(lazy=True)`: a loss of the caller's own, on `outputs.logits`."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

import crossent_triton as ct
from crossent_triton import hf

from ..oracle import DEVICE
from .tiny_models import (
    BUDGET,
    CAUSAL,
    LENGTH,
    MASKED,
    ROWS,
    SEQ2SEQ,
    assert_same_step,
    batch,
    inputs_for,
    no_logits,
    step,
    tiny_model,
)
from .trainers import arguments, assert_same_run, rows, trained

pytestmark = pytest.mark.host


def patch(model, **options):
    return hf.patch(model, lazy=True, max_workspace_bytes=BUDGET, **options)


def loss_of(logits, labels):
    return F.cross_entropy(logits[:, :-1].flatten(0, 1).float(), labels[:, 1:].flatten())


def with_own_loss(model):
    def call(labels, **inputs):
        if model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"]
        return SimpleNamespace(loss=loss_of(model(**inputs).logits, labels))

    return call


def assert_fused(model, inputs, expected, call, tolerance=1e-4):
    with ct.watch() as seen, no_logits(ROWS * LENGTH):
        assert_same_step(step(model, inputs, call), expected, tolerance)
    assert (seen.fused, seen.built) == (1, [])


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("family", "auto"), [("gemma2", CAUSAL), ("bart", SEQ2SEQ), ("bert", MASKED)])
def test_a_loss_of_the_callers_own(family, auto, training):
    model = tiny_model(family, auto).train(training)
    inputs = inputs_for(model, ROWS, LENGTH)
    expected = step(model, inputs, with_own_loss(model))
    assert_fused(patch(model), inputs, expected, with_own_loss(model))


def test_the_models_own_loss_and_then_metrics(heads):
    model, inputs = tiny_model("granite"), batch()
    expected = step(model, inputs)
    actual = step(patch(model), inputs)
    assert_same_step(actual, expected)
    counted = F.pad(inputs["labels"][:, 1:] != -100, (0, 1))
    assert torch.equal(actual[0].logits[counted].argmax(-1), expected[0].logits[counted].argmax(-1)) and len(heads) == 1
    with pytest.warns(hf.NotFusedWarning, match="GraniteForCausalLM is not fused"):
        assert torch.equal(actual[0].logits, expected[0].logits)


def test_the_options_of_the_patch_stay_with_the_models_own_loss():
    model, inputs = tiny_model("llama"), batch()
    expected = model(**inputs).loss
    outputs = patch(model, z_loss=0.1)(**inputs)
    assert outputs.loss > expected + 1
    torch.testing.assert_close(loss_of(outputs.logits, inputs["labels"]), expected)


@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_is_as_before(use_cache):
    model, ids = tiny_model("gemma2").eval(), batch()["input_ids"]
    expected = model.generate(ids, max_new_tokens=3, use_cache=use_cache)
    assert torch.equal(patch(model).generate(ids, max_new_tokens=3, use_cache=use_cache), expected)


@pytest.mark.parametrize(
    "prepare", [patch, lambda model: ct.fuse(model.get_output_embeddings(), max_workspace_bytes=BUDGET)]
)
def test_lora_on_the_head_with_dropout(prepare):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, lora_dropout=0.3)
    model, inputs = peft.get_peft_model(tiny_model("granite"), config).train(), batch(ROWS, LENGTH)
    expected, built = step(model, inputs, with_own_loss(model)), step(model, inputs, with_sines(model))
    prepare(model)
    assert_fused(model, inputs, expected, with_own_loss(model))
    with pytest.warns(hf.NotFusedWarning):
        assert_same_step(step(model, inputs, with_sines(model)), built)


def with_sines(model):
    return lambda labels, **inputs: SimpleNamespace(loss=loss_of(model(**inputs).logits.sin(), labels))


def test_under_accelerates_mixed_precision():
    accelerate = pytest.importorskip("accelerate")
    model, inputs = tiny_model("granite"), batch(ROWS, LENGTH)
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        model = accelerate.Accelerator(mixed_precision="bf16").prepare(model)
        expected = step(model, inputs, with_own_loss(model))
        assert_fused(patch(model), inputs, expected, with_own_loss(model), 0.05)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)


def test_torch_compile():
    model, inputs, graphs = tiny_model("gemma2", num_hidden_layers=1), batch(ROWS, LENGTH), []
    expected = step(model, inputs, with_own_loss(model))

    def backend(graph, example):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled, counts = torch.compile(patch(model), backend=backend), []
    for _ in range(2):
        assert_fused(model, inputs, expected, with_own_loss(compiled))
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0
    torch.compiler.reset()
    with pytest.warns(hf.NotFusedWarning, match="fullgraph"):
        whole = torch.compile(model, backend="eager", fullgraph=True)
        assert_same_step(step(model, inputs, with_own_loss(whole)), expected)


class WithoutLabels(transformers.Trainer if transformers.utils.is_accelerate_available() else object):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs.pop("labels")
        return loss_of(model(**inputs).logits, labels)


def trainer_of(model, folder):
    pytest.importorskip("accelerate")
    return WithoutLabels(model, arguments(transformers.TrainingArguments, folder), train_dataset=rows())


def test_a_trainer_that_takes_the_labels_away_is_fused_or_warns_or_refuses(tmp_path):
    expected = trained(trainer_of(tiny_model("llama"), tmp_path))
    assert_same_run(trained(trainer_of(patch(tiny_model("llama")), tmp_path), fused=True), expected)
    with pytest.warns(hf.NotFusedWarning, match="patch the model with lazy=True"), ct.watch() as seen:
        assert_same_run(trained(trainer_of(hf.patch(tiny_model("llama")), tmp_path)), expected)
    assert seen.fused == 0 and seen.built.count("it was called without labels") == 3
    with pytest.raises(hf.UnsupportedModelError, match=r"z_loss of hf\.patch cannot apply"):
        trainer_of(patch(tiny_model("llama"), z_loss=0.1), tmp_path).train()


@pytest.mark.parametrize("preprocess", [None, lambda logits, labels: logits.argmax(-1)])
def test_a_trainers_predictions(preprocess, tmp_path):
    pytest.importorskip("accelerate")

    def predictions(model):
        options = arguments(transformers.TrainingArguments, tmp_path)
        return (
            transformers.Trainer(model, options, preprocess_logits_for_metrics=preprocess).predict(rows(4)).predictions
        )

    torch.testing.assert_close(predictions(patch(tiny_model("llama"))), predictions(tiny_model("llama")))


def test_both_models_of_one_module_are_patched():
    pair = hf.patch(torch.nn.ModuleDict({"teacher": tiny_model("llama"), "student": tiny_model("gpt2")}).to(DEVICE))
    assert [each(**batch()).logits for each in pair.values()] == [None, None]


def test_an_old_transformers_is_refused(monkeypatch):
    monkeypatch.setattr(hf.patching.transformers, "__version__", "5.5.4")
    with pytest.raises(ImportError, match=r"needs transformers 5\.6 or later, not 5\.5\.4"):
        hf.patch(tiny_model("llama"))
