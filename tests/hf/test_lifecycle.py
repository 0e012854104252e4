"""The patch goes on at any moment, survives what is done to the model, and leaves no trace."""

import copy
import gc
import inspect
import io
import random
import threading
import weakref

import pytest
import torch
import transformers

from crossent_triton import hf

from ..oracle import DEVICE
from .tiny_models import BUDGET, LENGTH, ROWS, assert_fused_step, assert_same_step, batch, step, tiny_model

pytestmark = pytest.mark.host


def patch(model):
    return hf.patch(model, max_workspace_bytes=BUDGET)


@pytest.fixture
def case():
    """A model, a batch, and the unpatched step."""
    model, inputs = tiny_model("granite"), batch(ROWS, LENGTH)
    return model, inputs, step(model, inputs)


def test_patch_runs_nothing_and_unpatch_restores(heads):
    model = tiny_model("gpt2")

    def state():
        modules = [(id(each), each.training, sorted(vars(each))) for each in model.modules()]
        return modules, torch.get_rng_state().tolist(), random.getstate(), inspect.signature(model.forward)

    before = state()
    hf.patch(hf.patch(model))
    assert state()[1:] == before[1:]
    model(**batch())
    assert len(heads) == 1 and state()[0][1:] == before[0][1:]
    assert state()[0] != before[0] == (hf.unpatch(model) and state()[0])


def test_patched_on_the_meta_device_then_loaded(case, heads):
    model, inputs, expected = case
    empty = patch(copy.deepcopy(model).to("meta")).to_empty(device=DEVICE)
    empty.load_state_dict(model.state_dict())
    empty.model.rotary_emb = model.model.rotary_emb
    assert_fused_step(empty, inputs, expected)


def test_patched_with_an_attention_that_cannot_train_here(case, heads):
    model, inputs, expected = case
    model.set_attn_implementation("flex_attention")
    patch(model).set_attn_implementation("sdpa")
    assert_fused_step(model, inputs, expected)


def test_patched_under_inference_mode_with_bfloat16_as_default(case, heads):
    model, inputs, expected = case
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.inference_mode():
            loss = patch(model)(**inputs).loss
        assert_fused_step(model, inputs, expected)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(loss, expected[0].loss)


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_patched_and_their_own(duplicate, case, heads):
    model, inputs, expected = case
    model.zero_grad()
    twin = duplicate(patch(model))
    assert_fused_step(twin, inputs, expected)
    assert all(each.grad is None for each in model.parameters())
    assert hf.unpatch(twin)(**inputs).logits is not None and model(**inputs).logits is None


def test_save_pretrained_saves_nothing_of_the_patch(case, tmp_path):
    model, inputs, expected = case
    patch(model).save_pretrained(tmp_path)
    actual = step(transformers.AutoModelForCausalLM.from_pretrained(tmp_path).to(DEVICE).train(), inputs)
    assert actual[0].logits is not None
    assert_same_step(actual, expected)


def test_patched_again_under_the_wrapper_of_another_library(case, heads):
    model, inputs, expected = case
    forward = hf.patch(model, z_loss=1.0).forward
    model.forward = lambda **inputs: forward(**inputs)
    assert_fused_step(patch(model), inputs, expected)
    assert len(heads) == 1 and hf.unpatch(model)(**inputs).logits is not None


def test_data_parallel_replicas_run_their_own_forward():
    model = patch(tiny_model("llama"))
    replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica and model.forward.__self__ is model


def test_del_frees_the_model_at_once(heads):
    model = hf.patch(tiny_model("gemma2"))
    gc.disable()
    try:
        step(model, batch())
        hidden = weakref.ref(heads[0].hidden)
        heads[0] = None
        assert hidden() is None
        references = [weakref.ref(each) for each in (model, model.lm_head.weight)]
        del model
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("with_labels", [False, True])
def test_another_thread_calls_the_model_in_the_middle_of_a_step(with_labels, case, heads):
    model, inputs, expected = case
    others, found = batch(), []
    reference = model(**others)

    def meanwhile(module, args):
        if threading.current_thread() is threading.main_thread():
            labels = others["labels"] if with_labels else None
            thread = threading.Thread(target=lambda: found.append(model(others["input_ids"], labels=labels)))
            thread.start()
            thread.join()

    model.model.norm.register_forward_pre_hook(meanwhile)
    assert_fused_step(patch(model), inputs, expected)
    name = "loss" if with_labels else "logits"
    torch.testing.assert_close(found[0][name], reference[name])
    assert len(heads) == 1 + with_labels and "forward" not in vars(model.lm_head)


@pytest.mark.parametrize("patch_first", [False, True])
def test_prepared_by_accelerate_then_unwrapped(patch_first, case, heads):
    accelerate = pytest.importorskip("accelerate")
    model, inputs, expected = case
    with torch.autocast(DEVICE, torch.bfloat16):
        in_bfloat16 = step(model, inputs)
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        accelerator = accelerate.Accelerator(mixed_precision="bf16")
        model = accelerator.prepare(patch(model)) if patch_first else patch(accelerator.prepare(model))
        assert_fused_step(model, inputs, in_bfloat16, 0.05)
        model.zero_grad()
        assert_fused_step(copy.deepcopy(model), inputs, in_bfloat16, 0.05)
        assert all(each.grad is None for each in model.parameters())
        model = accelerator.unwrap_model(model, keep_fp32_wrapper=False)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert_fused_step(saved_and_loaded(model), inputs, expected)
    assert hf.unpatch(model)(**inputs).logits is not None


@pytest.mark.parametrize("patch_first", [False, True])
@pytest.mark.parametrize("place", [0 if DEVICE == "cuda" else "cpu", "disk"])
def test_device_map(place, patch_first, tmp_path, heads):
    accelerate = pytest.importorskip("accelerate")
    inputs, device_map = batch(ROWS, LENGTH), {"model": 0 if DEVICE == "cuda" else "cpu", "lm_head": place}

    def dispatched(model):
        return accelerate.dispatch_model(model, device_map, offload_dir=tmp_path, force_hooks=True)

    expected = step(dispatched(tiny_model("granite")), inputs)
    model = dispatched(patch(tiny_model("granite"))) if patch_first else patch(dispatched(tiny_model("granite")))
    assert_fused_step(model, inputs, expected)
    assert model.lm_head.weight.is_meta == (place == "disk")
    accelerate.hooks.remove_hook_from_module(model)
    assert model(**inputs).logits is None and hf.unpatch(model)(**inputs).logits is not None


@pytest.mark.parametrize("scores", [False, True])
def test_copied_in_the_middle_of_a_call(scores, case, heads):
    model, inputs, expected = case
    copies, saved = [], io.BytesIO()

    def meanwhile(module, args):
        handle.remove()
        copies.append(copy.deepcopy(model))
        torch.save(model, saved)

    handle = patch(model).model.norm.register_forward_pre_hook(meanwhile)
    hf.token_stats(model, **inputs) if scores else model(**inputs)
    copies.append(torch.load(io.BytesIO(saved.getvalue()), weights_only=False))
    model.lm_head.weight.data.zero_()
    for each in copies:
        assert_fused_step(each, inputs, expected)
        assert_same_step(step(hf.unpatch(each), inputs), expected)
