"""hf.patch on tiny models: the same loss and gradients, its options, and the outputs of a fused call."""

import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch.utils import _pytree

from crossent_triton import hf

from ..oracle import DEVICE
from .tiny_models import (
    BUDGET,
    CAUSAL,
    LENGTH,
    MASKED,
    ROWS,
    SEQ2SEQ,
    SPEECH,
    VOCABULARY,
    assert_fused_step,
    assert_same_step,
    batch,
    inputs_for,
    no_logits,
    step,
    tiny_model,
)

pytestmark = pytest.mark.host


def check_patched(model, inputs=None, tolerance=1e-4, **extra):
    inputs = inputs or inputs_for(model)
    expected = step(model, inputs, **extra)
    actual = step(hf.patch(model), inputs, **extra)
    assert actual[0].logits is None
    assert_same_step(actual, expected, tolerance)
    return actual[0]


@pytest.mark.parametrize(("family", "auto"), [("gemma2", CAUSAL), ("bart", SEQ2SEQ), ("bert", MASKED)])
def test_on_the_kernels(family, auto, launches, heads):
    check_patched(tiny_model(family, auto))


@pytest.mark.parametrize(
    ("family", "auto"),
    [
        *[(family, CAUSAL) for family in ("llama", "gemma3_text", "cohere", "granite", "mixtral", "gpt2")],
        *[("t5", SEQ2SEQ), ("bart", SEQ2SEQ), ("whisper", SPEECH)],
        *[(family, MASKED) for family in ("bert", "xlm-roberta", "modernbert")],
    ],
)
def test_families_make_no_logits(family, auto, heads):
    model = tiny_model(family, auto)
    inputs = inputs_for(model, ROWS, LENGTH)
    expected = step(model, inputs)
    assert_fused_step(hf.patch(model, max_workspace_bytes=BUDGET), inputs, expected)


def test_the_check_for_logits_sees_them():
    with pytest.raises(AssertionError, match="allocated at once"), no_logits(ROWS * LENGTH):
        step(tiny_model("llama").bfloat16(), batch(ROWS, LENGTH))


def test_vision_language_model(heads):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = tiny_model("llama").config.to_dict()
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=5, image_seq_length=4)
    inputs = {**batch(), "pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    inputs["input_ids"][:, :4], inputs["labels"][:, :4] = 5, -100
    check_patched(transformers.LlavaForConditionalGeneration(config).to(DEVICE), inputs)


def test_loss_arguments(heads):
    inputs = batch()
    check_patched(tiny_model("llama"), num_items_in_batch=torch.tensor(40))
    check_patched(tiny_model("llama"), shift_labels=batch()["labels"], num_items_in_batch=7)
    check_patched(tiny_model("llama"), {**inputs, "labels": inputs["labels"][:, -4:]}, logits_to_keep=4)
    check_patched(tiny_model("modernbert", MASKED, sparse_prediction=True), num_items_in_batch=7)
    assert check_patched(tiny_model("mixtral", router_aux_loss_coef=0.5), output_router_logits=True).aux_loss > 0
    with pytest.raises(ValueError, match=r"labels of shape \[2, 4\] do not fit"):
        hf.patch(tiny_model("llama"))(inputs["input_ids"], labels=inputs["labels"][:, :4])


def test_tied_resized_and_checkpointed(heads):
    model = hf.patch(tiny_model("llama", tie_word_embeddings=True))
    model.resize_token_embeddings(VOCABULARY + 9, mean_resizing=False)
    model.gradient_checkpointing_enable()
    inputs = batch()
    inputs["labels"][0, 1] = VOCABULARY + 8
    actual = step(model, inputs)
    assert actual[0].logits is None
    assert_same_step(actual, step(hf.unpatch(model), inputs))


def test_bfloat16_model(heads):
    check_patched(tiny_model("gemma2").bfloat16(), tolerance=0.05)


def test_logits_are_real_without_labels_in_eval_and_in_generate(heads):
    model, inputs = tiny_model("gemma2").eval(), batch()
    moved = {**inputs, "shift_labels": batch()["labels"]}
    expected, generated = model(**moved), model.generate(inputs["input_ids"], max_new_tokens=3)
    hf.patch(model)
    torch.testing.assert_close(model(**moved)[:2], expected[:2])
    assert model(inputs["input_ids"], shift_labels=moved["shift_labels"]).loss is None
    assert torch.equal(model.generate(inputs["input_ids"], max_new_tokens=3), generated)
    assert torch.equal(model.train()(inputs["input_ids"]).logits, expected.logits)
    assert not heads
    outputs = hf.patch(model, loss_only_eval=True).eval()(**moved)
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, expected.loss)


def test_outputs_keep_their_places_and_say_why_there_are_no_logits(heads):
    model, inputs = tiny_model("llama"), {**batch(), "use_cache": True, "output_hidden_states": True}
    expected = model(**inputs)
    outputs = hf.patch(model)(**inputs)
    rebuilt = type(outputs)(dict(outputs)), _pytree.tree_map(lambda each: each, outputs)  # as accelerate and DDP do
    for each in (outputs, *rebuilt):
        assert isinstance(each, type(expected)) and list(each) == list(expected) and each.logits is None
        assert each[0] is outputs.loss and isinstance(each[2], transformers.Cache)
    as_tuple = model(**inputs, return_dict=False)
    assert len(as_tuple) == len(expected)
    for logits in (outputs["logits"], outputs[1], as_tuple[1]):
        for use in (lambda x: x.argmax(-1), lambda x: x[:, :-1], lambda x: F.softmax(x, -1), torch.exp):
            with pytest.raises((AttributeError, TypeError, RuntimeError), match=r"no logits, because hf\.patch"):
                use(logits)
    with torch.no_grad():
        outputs = model(**batch())
    loaded = pickle.loads(pickle.dumps(outputs))
    assert loaded.logits is None and list(loaded) == ["loss", "logits"] and loaded.loss == outputs.loss


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(("family", "auto"), [("gemma2", CAUSAL), ("bart", SEQ2SEQ)])
def test_smoothing_z_loss_and_stats_whether_fused_or_not(family, auto, training):
    model = tiny_model(family, auto).train(training)
    inputs = inputs_for(model)
    target = F.pad(inputs["labels"][:, 1:], (0, 1), value=-100) if auto is CAUSAL else inputs["labels"]
    counted = target != -100

    def with_options(**inputs):
        outputs = model(**inputs)
        logits = outputs.logits[counted]
        outputs.loss = F.cross_entropy(logits, target[counted], label_smoothing=0.2)
        outputs.loss = outputs.loss + 0.01 * logits.logsumexp(-1).square().mean()
        return outputs

    expected = step(model, inputs, call=with_options)
    actual = step(hf.patch(model, label_smoothing=0.2, z_loss=0.01, return_stats=True), inputs)
    assert_same_step(actual, expected)
    logits, stats = expected[0].logits, actual[0].stats
    assert actual[0].logits is None if training else torch.equal(actual[0].logits, logits)
    assert torch.equal(stats.argmax, logits.argmax(-1).where(counted, -1))
    torch.testing.assert_close(stats.entropy, torch.distributions.Categorical(logits=logits).entropy() * counted)


def test_backward_dtype_changes_the_gradient_a_little_and_the_loss_not_at_all(heads):
    model, inputs = tiny_model("llama").bfloat16(), batch(4, 16)
    expected = step(hf.patch(model), inputs)
    actual = step(hf.patch(model, backward_dtype=torch.float8_e4m3fn), inputs)
    torch.testing.assert_close(actual[0].loss, expected[0].loss, rtol=1e-6, atol=0)
    assert not torch.equal(actual[1]["lm_head.weight"], expected[1]["lm_head.weight"])
    assert_same_step(actual, expected, 0.1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("label_smoothing", None), ("label_smoothing", 1.5), ("z_loss", None), ("z_loss", -1.0)],
        *[("max_workspace_bytes", "1GB"), ("max_workspace_bytes", float("inf")), ("logits_dtype", "float32")],
        *[("backward_dtype", torch.int8), ("return_stats", "yes"), ("loss_only_eval", "no")],
    ],
)
def test_bad_options_are_refused_at_once_by_name(name, value):
    model = tiny_model("llama")
    before = set(vars(model))
    with pytest.raises((TypeError, ValueError), match=name):
        hf.patch(model, **{name: value})
    assert set(vars(model)) == before


def test_models_without_a_head_are_refused():
    with pytest.raises(hf.UnsupportedModelError, match="not a transformers model"):
        hf.patch(torch.nn.Linear(2, 2))
    with pytest.raises(hf.UnsupportedModelError, match="has no output layer"):
        hf.patch(tiny_model("llama").model)


@pytest.mark.parametrize(("family", "auto", "whole"), [("gemma2", CAUSAL, True), ("bart", SEQ2SEQ, False)])
def test_torch_compile(family, auto, whole):
    """PyTorch's compiler takes only tensors into an `nn.CrossEntropyLoss`, so BART's graph breaks there."""
    model = tiny_model(family, auto, dropout=0.0, num_hidden_layers=1)
    inputs, graphs = inputs_for(model), []
    expected = step(model, inputs)

    def backend(graph, example):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    hf.patch(model).compile(backend=backend, fullgraph=whole)
    counts = []
    for _ in range(2):
        actual = step(model, inputs)
        assert actual[0].logits is None
        assert_same_step(actual, expected)
        counts.append(len(graphs))
    assert counts[0] == counts[1] > 0, "the second step compiled again"
    assert type(model.lm_head) is torch.nn.Linear and "forward" not in vars(model.lm_head)
