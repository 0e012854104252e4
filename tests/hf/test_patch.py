"""hf.patch on tiny models: the same loss and gradients, and everything else as it was."""

import copy
import inspect
import pickle
import random

import pytest
import torch

transformers = pytest.importorskip("transformers")

from crossent_triton import hf  # noqa: E402

from ..oracle import DEVICE  # noqa: E402
from .tiny_models import VOCABULARY, assert_same_step, batch, step, tiny_model  # noqa: E402

pytestmark = pytest.mark.host
FAMILIES = ["llama", "qwen3", "gemma2", "gemma3_text", "cohere", "granite", "mixtral", "gpt2"]


def check_patched(model, inputs=None, fused=True, tolerance=1e-4, **extra):
    inputs = inputs or batch()
    expected = step(model, inputs, **extra)
    actual = step(hf.patch(model), inputs, **extra)
    assert (actual[0].logits is None) == fused
    assert_same_step(actual, expected, tolerance)
    return actual[0]


@pytest.mark.parametrize("family", FAMILIES)
def test_families(family, launches):
    outputs = check_patched(tiny_model(family))
    assert "logits" not in outputs and outputs[0] is outputs.loss


def test_vision_language_model(launches):
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    text = tiny_model("llama").config.to_dict()
    config = transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=5, image_seq_length=4)
    inputs = {**batch(), "pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE)}
    inputs["input_ids"][:, :4], inputs["labels"][:, :4] = 5, -100
    check_patched(transformers.LlavaForConditionalGeneration(config).to(DEVICE), inputs)


def test_loss_arguments(launches):
    inputs = batch()
    check_patched(tiny_model("llama"), num_items_in_batch=torch.tensor(40))
    check_patched(tiny_model("llama"), shift_labels=batch()["labels"], num_items_in_batch=7)
    check_patched(tiny_model("llama"), {**inputs, "labels": inputs["labels"][:, -4:]}, logits_to_keep=4)
    assert check_patched(tiny_model("mixtral", router_aux_loss_coef=0.5), output_router_logits=True).aux_loss > 0
    loss, logits, *_ = hf.patch(tiny_model("gemma2"))(**inputs, return_dict=False) + (None,)
    assert loss.requires_grad and not isinstance(logits, torch.Tensor)


def test_tied_resized_and_checkpointed(launches):
    model = hf.patch(tiny_model("llama", tie_word_embeddings=True))
    model.resize_token_embeddings(VOCABULARY + 9, mean_resizing=False)
    model.gradient_checkpointing_enable()
    inputs = batch()
    inputs["labels"][0, 1] = VOCABULARY + 8
    actual = step(model, inputs)
    assert actual[0].logits is None
    assert_same_step(actual, step(hf.unpatch(model), inputs))


def test_bfloat16_model(launches):
    check_patched(tiny_model("gemma2").bfloat16(), tolerance=0.05)


def test_logits_are_real_without_labels_in_eval_and_in_generate(launches):
    model, inputs = tiny_model("gemma2").eval(), batch()
    moved = {**inputs, "shift_labels": batch()["labels"]}
    expected, generated = model(**moved), model.generate(inputs["input_ids"], max_new_tokens=3)
    hf.patch(model)
    torch.testing.assert_close(model(**moved)[:2], expected[:2])
    assert model(inputs["input_ids"], shift_labels=moved["shift_labels"]).loss is None
    assert torch.equal(model.generate(inputs["input_ids"], max_new_tokens=3), generated)
    assert torch.equal(model.train()(inputs["input_ids"]).logits, expected.logits)
    outputs = hf.patch(model, loss_only_eval=True).eval()(**moved)
    assert outputs.logits is None
    torch.testing.assert_close(outputs.loss, expected.loss)


@pytest.mark.parametrize("family", ["gpt2", "big_bird"])
def test_patch_disturbs_nothing_and_unpatch_restores(family):
    model = tiny_model(family).eval()
    next(model.children()).train()

    def state():
        modules = [(id(each), each.training, sorted(vars(each))) for each in model.modules()]
        weights = [each.sum().item() for each in model.state_dict().values()]
        return modules, weights, torch.get_rng_state().tolist(), random.getstate(), inspect.signature(model.forward)

    before = state()
    hf.patch(hf.patch(model))
    assert state()[1:] == before[1:] and all(each.grad is None for each in model.parameters())
    hf.unpatch(model)
    assert state() == before


def test_deepcopy_and_save_pretrained(tmp_path, launches):
    model, inputs = hf.patch(tiny_model("cohere")), batch()
    twin = copy.deepcopy(model)
    actual = step(twin, inputs)
    assert actual[0].logits is None and all(each.grad is None for each in model.parameters())
    twin.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train()
    assert_same_step(actual, step(loaded, inputs))


def test_torch_compile(launches):
    model, inputs = tiny_model("gemma2"), batch()
    expected = step(model, inputs)
    hf.patch(model).compile(backend="aot_eager", fullgraph=True)
    for _ in range(2):
        launches.clear()
        actual = step(model, inputs)
        assert actual[0].logits is None
        assert_same_step(actual, expected)
    assert "forward" not in vars(model.lm_head)


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("on_head", [False, True])
def test_lora(patch_first, on_head, launches):
    peft = pytest.importorskip("peft")
    model, inputs = tiny_model("granite"), batch()
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"] + ["lm_head"] * on_head, init_lora_weights=False
    )
    model = (
        peft.get_peft_model(hf.patch(model), config) if patch_first else hf.patch(peft.get_peft_model(model, config))
    )
    launches.clear()
    actual = step(model, inputs)
    assert (actual[0].logits is None) != on_head and any("lm_head" in name for name in actual[1]) == on_head
    assert_same_step(actual, step(hf.unpatch(model), inputs))


def test_a_hook_added_to_the_head_is_honoured(launches):
    model, inputs = hf.patch(tiny_model("llama")), batch()
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.abs())
    assert_same_step(step(model, inputs), step(hf.unpatch(model), inputs))


class Custom(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, **unused):
        logits = self.after_head(self.lm_head(self.model(input_ids).last_hidden_state))
        loss = self.loss_function(logits, labels, logits.shape[-1]) + self.extra_loss(logits)
        return transformers.modeling_outputs.CausalLMOutput(loss, logits)


def custom(after_head=lambda logits: logits, extra_loss=lambda logits: 0):
    model = Custom(tiny_model("llama").config).to(DEVICE)
    model.after_head, model.extra_loss = after_head, extra_loss
    return model


@pytest.mark.parametrize("kind", [torch.nn.Parameter, torch.nn.Buffer])
def test_bias_after_the_head(kind, launches):
    model = custom(lambda logits: 3 * torch.tanh((logits + model.offsets) / 2))
    model.offsets = kind(torch.randn(1, VOCABULARY, device=DEVICE))
    check_patched(model)


def test_changes_after_the_probe_are_never_silent(launches):
    if DEVICE != "cpu":
        pytest.skip("on a GPU this is a device-side assert")
    model = hf.patch(tiny_model("gemma2"))
    model.config.final_logit_softcapping = 5.0
    with pytest.raises(RuntimeError, match=r"call hf\.patch again"):
        model(**batch())
    actual = step(hf.patch(model), inputs := batch())
    assert_same_step(actual, step(hf.unpatch(model), inputs))
    model = hf.patch(custom())
    model.extra_loss = lambda logits: logits.logsumexp(-1).mean()
    assert model(**batch()).loss.isnan()


def test_patching_again_after_the_wrapper_is_lost_and_data_parallel_replicas(launches):
    model = hf.patch(pickle.loads(pickle.dumps(hf.patch(tiny_model("llama")))))
    assert model(**batch()).logits is None
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica and replica.forward.__func__ is model.forward.__func__


def with_own_loss():
    model = tiny_model("llama")
    model.loss_function = lambda logits, labels, **unused: logits.mean()
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: custom(after_head=lambda logits: logits.clamp(-50, 50)), "not a bias, a scale and a softcap"),
        (lambda: custom(after_head=lambda logits: logits[..., :-1]), "cuts or reshapes"),
        (lambda: custom(extra_loss=lambda logits: 1e-9 * logits.logsumexp(-1).mean()), "more than cross-entropy"),
        (lambda: custom(extra_loss=lambda logits: logits.detach().max()), "its loss on a test input"),
        (lambda: tiny_model("bart"), "self.loss_function"),
        (lambda: tiny_model("llama").to("meta"), "once its weights are loaded"),
        (with_own_loss, "loss function is not"),
        (lambda: torch.nn.Linear(2, 2), "not a transformers model"),
    ],
)
def test_refusals_leave_the_model_untouched(build, reason):
    model = build()
    before = set(vars(model))
    with pytest.raises(hf.UnsupportedModelError, match=reason):
        hf.patch(model)
    assert set(vars(model)) == before
