"""PEFT on the head: fused, and without a gradient for a frozen weight."""

import copy

import pytest
import torch

from crossent_triton import hf

from .test_model_code import check_warns_once
from .tiny_models import BUDGET, LENGTH, ROWS, assert_fused_step, assert_same_step, batch, step, tiny_model

peft = pytest.importorskip("peft")
pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore::UserWarning:peft")]
SET_UPS = {
    "below the head": {},
    "LoRA on the head": {"target_modules": ["q_proj", "lm_head"], "lora_dropout": 0.2, "lora_alpha": 3},
    "LoRA with a bias": {"target_modules": ["lm_head"], "lora_bias": True, "use_rslora": True},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "trainable tokens": {"trainable_token_indices": {"lm_head": [11, 13, 50]}},
    "tied trainable tokens": {"trainable_token_indices": [11, 13, 50]},
    "more trainable tokens than dimensions": {"trainable_token_indices": {"lm_head": list(range(70))}},
}


def lora(**options):
    return peft.LoraConfig(
        **{"task_type": "CAUSAL_LM", "target_modules": ["q_proj"], "init_lora_weights": False, **options}
    )


def adapted(model, **options):
    torch.manual_seed(2)
    model = peft.get_peft_model(model, lora(**options))
    for name, parameter in model.named_parameters():
        if "trainable_tokens_delta" in name or "modules_to_save" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.train()


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("name", SET_UPS)
def test_fused(name, patch_first, heads):
    model, inputs = tiny_model("granite", tie_word_embeddings="tied" in name), batch(ROWS, LENGTH)
    expected = step(adapted(copy.deepcopy(model), **SET_UPS[name]), inputs)
    if patch_first:
        model = adapted(hf.patch(model, max_workspace_bytes=BUDGET), **SET_UPS[name])
    else:
        model = hf.patch(adapted(model, **SET_UPS[name]), max_workspace_bytes=BUDGET)
    assert_fused_step(model, inputs, expected)
    assert heads[0].weight.requires_grad == name.startswith(("modules_to_save", "more"))


def test_adapters_switched_combined_and_merged(heads):
    model = adapted(tiny_model("granite"), target_modules=["lm_head"])
    model.add_adapter("second", lora(target_modules=["lm_head"], r=3))
    model.get_input_embeddings().requires_grad_()
    inputs, losses = batch(ROWS, LENGTH), set()

    def check():
        expected = step(hf.unpatch(model), inputs)
        assert_fused_step(hf.patch(model, max_workspace_bytes=BUDGET), inputs, expected)
        losses.add(round(expected[0].loss.item(), 3))

    with model.disable_adapter():
        check()
    for names in (["default"], ["second"], ["default", "second"]):
        model.base_model.set_adapter(names)
        check()
    model.merge_adapter()
    check()
    assert len(losses) == 4
    assert [None if each.adapter_weight is None else each.adapter_weight.shape[1] for each in heads] == [
        *(None, 8, 3, 11, None)
    ]


def test_fp32_lora_on_a_bfloat16_head(launches, heads):
    model, inputs = adapted(tiny_model("granite").bfloat16(), target_modules=["lm_head"]), batch()
    expected = step(model, inputs)
    assert {each.dtype for each in expected[1].values()} == {torch.float32}
    actual = step(hf.patch(model), inputs)
    assert_same_step(actual, expected, 0.05)


def test_lora_on_the_head_compiles_whole():
    model, inputs = adapted(tiny_model("granite", num_hidden_layers=1), target_modules=["lm_head"]), batch()
    expected = step(model, inputs)
    torch.compiler.reset()
    hf.patch(model).get_base_model().compile(backend="eager", fullgraph=True)
    actual = step(model, inputs)
    assert actual[0].logits is None
    assert_same_step(actual, expected)


def test_prompt_tuning(heads):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model, inputs = peft.get_peft_model(tiny_model("granite"), config), batch(ROWS, LENGTH)
    expected = step(model, inputs)
    assert_fused_step(hf.patch(model, max_workspace_bytes=BUDGET), inputs, expected)


def test_dora_on_the_head_is_right_and_warns():
    model = adapted(tiny_model("granite"), target_modules=["lm_head"], use_dora=True)
    check_warns_once(hf.patch(model), "a variant of LoRA")


def test_a_trainable_token_that_is_named_twice(heads):
    model, inputs = adapted(tiny_model("granite"), trainable_token_indices={"lm_head": [11, 11, 50]}), batch()
    expected = step(model, inputs)
    assert_same_step(step(hf.patch(model), inputs), expected)


@pytest.mark.parametrize("name", ["LoRA on the head", "modules_to_save"])
def test_adapters_for_each_sample_leave_later_calls_fused(name, heads):
    model = hf.patch(adapted(tiny_model("granite"), **SET_UPS[name]).eval(), loss_only_eval=True)
    inputs, names = batch(), ["default", "__base__"]
    with pytest.warns(hf.NotFusedWarning, match="adapter_names"):
        actual = step(model, inputs, adapter_names=names)
    assert step(model, inputs)[0].logits is None
    assert_same_step(actual, step(hf.unpatch(model), inputs, adapter_names=names))
