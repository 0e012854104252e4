"""What `torch.save` wrote under each release still opens, and works. `data/make.py` writes such files.

A pickle names classes and functions by module and name, and an object's attributes by name. So these cannot be renamed:

- `TokenStats`, `TopK`, and the two modules with their attributes;
- in `hf.options`, `Options` with the order of its fields, and `Patch`;
- in `hf.patching`, `WeakMethod`, `BoundForward`, `PatchedForward` with its attributes, and `make_replica`;
- `lazy.fusing.FusedForward` with its attribute, and `WeakMethod` and `make_replica` in `parallel.overrides` too;
- in `hf.outputs`, `NoLogits` and `rebuilt`;
- for 0.1.0, `request.TokenStats`, `hf.patching.Patch` and `hf.interception.Epilogue`.
"""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import crossent_triton as ct

from .oracle import DEVICE

pytestmark = pytest.mark.host
each_release = pytest.mark.parametrize("release", ["0.2.0", "0.3.0"])


def stored(name, device="cpu"):
    return torch.load(Path(__file__).parent / "data" / f"{name}.pt", device, weights_only=False)


def test_modules_and_token_stats():
    saved = stored("modules-0.1.0")
    assert isinstance(saved["result"][1], ct.TokenStats)
    torch.testing.assert_close(saved["loss"](*saved["inputs"]), saved["result"])
    torch.testing.assert_close(saved["head"](*saved["inputs"]), saved["head_loss"])


@each_release
@pytest.mark.parametrize("name", ["loss", "head"])
def test_modules_keep_their_options_and_give_the_same_results_and_gradients(name, release, launches):
    saved = stored(f"modules-{release}", DEVICE)[name]
    module, (input, target) = saved["module"], saved["inputs"]
    loss, stats = module(input, target)
    torch.testing.assert_close((loss, stats), saved["result"])
    torch.testing.assert_close(torch.autograd.grad(loss, [input, *module.parameters()]), saved["gradients"])


def test_the_record_on_a_patched_model():
    pytest.importorskip("transformers")
    from crossent_triton import hf

    from .hf.tiny_models import batch, tiny_model

    model = tiny_model("llama")
    vars(model).update(
        _crossent_patch=stored("patch-0.1.0"),
        forward=model.forward,
        _replicate_for_data_parallel=model._replicate_for_data_parallel,
    )
    assert model(**batch()).logits is not None and hf.patch(model)(**batch()).logits is None


@each_release
@pytest.mark.parametrize("training", [True, False])
def test_a_patched_model_comes_back_patched_with_its_options(training, release, monkeypatch, launches):
    pytest.importorskip("transformers")
    from crossent_triton import hf

    from .hf.tiny_models import assert_same_step, batch, step, watch_heads

    model, inputs = stored(f"patched-{release}")["model"].to(DEVICE).train(training), batch()
    heads = watch_heads(monkeypatch)
    actual = step(model, inputs)
    assert len(heads) == 1 and actual[0].logits is None and isinstance(actual[0].stats, ct.TokenStats)
    options = model._crossent_patch.options
    assert (options.logits_dtype, options.backward_dtype, options.max_workspace_bytes) == (torch.float32, None, 2**20)

    def with_options(**inputs):
        outputs, target = model(**inputs), inputs["labels"][:, 1:]
        logits = outputs.logits[:, :-1][target != -100]
        z_loss = 0.01 * logits.logsumexp(-1).square().mean()
        outputs.loss = F.cross_entropy(logits, target[target != -100], label_smoothing=0.2) + z_loss
        return outputs

    assert_same_step(actual, step(hf.unpatch(model), inputs, call=with_options))


@each_release
def test_the_outputs_of_a_fused_call(release):
    pytest.importorskip("transformers")
    outputs = stored(f"patched-{release}")["outputs"]
    assert list(outputs) == ["loss", "logits", "stats"]
    assert outputs.logits is None and isinstance(outputs.stats, ct.TokenStats)


def test_a_fused_layer_a_lazy_model_and_top_classes():
    pytest.importorskip("transformers")
    saved, target = stored("fused-0.3.0"), torch.arange(4)
    layer, model, hidden = saved["layer"], saved["model"], saved["hidden"]
    with ct.watch() as seen:
        loss = F.cross_entropy(layer(hidden), target)
        F.cross_entropy(model(input_ids=target[None]).logits[0], target)
    assert (seen.fused, seen.built) == (2, [])
    torch.testing.assert_close(loss, F.cross_entropy(F.linear(hidden, layer.weight, layer.bias), target))
    assert layer(hidden).source.keywords["max_workspace_bytes"] == 2**20
    assert model._crossent_patch.options.gradient_tolerance == 0.02
    assert isinstance(saved["top"], ct.TopK)
    torch.testing.assert_close(saved["top"], ct.linear_topk(hidden, layer.weight, 3))
