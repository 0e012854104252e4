"""Whatever a model does to its logits, it gets the unpatched result: fused, or else with one warning that says why."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

from crossent_triton import hf

from ..oracle import DEVICE
from .tiny_configs import tiny_config
from .tiny_models import (
    BUDGET,
    LENGTH,
    MASKED,
    ROWS,
    VOCABULARY,
    assert_fused_step,
    assert_same_step,
    batch,
    step,
    tiny_model,
)

pytestmark = pytest.mark.host


class Custom(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels=None, ban=None, **unused):
        logits = self.lm_head(self.model(input_ids).last_hidden_state)
        if ban is not None:
            logits[..., ban:] = -1e4
        return transformers.modeling_outputs.CausalLMOutput(self.ending(self, logits, labels), logits)


def custom(ending):
    model = Custom(tiny_model("llama").config).to(DEVICE)
    model.lm_head.weight.data.normal_(std=0.5)
    model.ending = ending
    model.offsets = nn.Parameter(torch.randn(1, VOCABULARY, device=DEVICE))
    model.scale = nn.Parameter(torch.tensor(0.5, device=DEVICE), requires_grad=False)
    model.register_buffer("fixed", torch.rand(VOCABULARY, device=DEVICE))
    return model


def usual(model, logits, labels):
    return model.loss_function(logits, labels, logits.shape[-1])


def after(change):
    return lambda model, logits, labels: usual(model, change(model, logits), labels)


def flat(logits, labels, **options):
    return F.cross_entropy(logits.reshape(-1, logits.size(-1)), labels.flatten(), **options)


def in_place(model, logits):
    logits /= 4
    logits += model.fixed
    return logits.mul_(2).tanh_() * 3


def masked_tokens(model, logits, labels):
    kept = labels[:, 1:] % 3 == 1
    return nn.CrossEntropyLoss()(logits[..., :-1, :][kept].contiguous(), labels[:, 1:][kept])


def per_token(model, logits, labels):
    losses = flat(logits[:, 2:], labels[:, 2:], reduction="none")
    return (losses * torch.linspace(0, 0.01, len(losses), device=DEVICE)).sum()


def insists_on_a_tensor(model, logits):
    if not isinstance(logits, torch.Tensor):
        raise TypeError("not a tensor")
    return logits


FUSED = {
    "a trainable bias under a cap": after(lambda model, z: 3 * torch.tanh((z + model.offsets) / 2)),
    "a buffer as bias, after a scale": after(lambda model, z: model.fixed + z.float() * 0.3),
    "a frozen tensor as scale": after(lambda model, z: model.scale * z),
    "steps in place": after(in_place),
    "a padded head": after(lambda model, z: (z + model.offsets)[..., :-30]),
    "a shift of its own": lambda model, z, labels: flat(z[:, :-1].to(labels.device, torch.float32), labels[:, 1:]),
    "a mask of tokens": masked_tokens,
    "a weight for each token": per_token,
    "class weights and smoothing": lambda model, z, labels: flat(z, labels, weight=model.fixed, label_smoothing=0.1),
    "a check that they are a tensor": after(insists_on_a_tensor),
    "classes second": lambda model, z, labels: F.cross_entropy(z.transpose(1, 2), labels),
    "a z-loss of its own": lambda model, z, labels: usual(model, z, labels) + 0.1 * z.logsumexp(-1).mean(),
    "two losses": lambda model, z, labels: usual(model, z, labels) + flat(z[:, :-2] / 2, labels[:, 2:]),
}


@pytest.mark.parametrize("name", FUSED)
def test_fused(name, heads):
    model, inputs = custom(FUSED[name]), batch(ROWS, LENGTH)
    expected = step(model, inputs)
    assert_fused_step(hf.patch(model, max_workspace_bytes=BUDGET), inputs, expected)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits):
        return logits * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 2


def edited_through_a_view(model, logits, labels):
    rows = logits.view(-1, VOCABULARY)
    logits[..., 100:] = -30
    return F.cross_entropy(rows, labels.flatten())


def scaled_through_a_view(model, logits, labels):
    logits[:, :4].mul_(3)
    return usual(model, logits, labels)


def read_without_gradient(model, logits, labels):
    with torch.no_grad():
        highest = logits.max()
    return usual(model, logits, labels) / highest


NOT_FUSED = {
    "`clamp`": after(lambda model, z: z.clamp(-5, 5)),
    "for `mul`": after(lambda model, z: z * model.offsets),
    "`mul`": after(lambda model, z: -1.0 * z),
    "`add`": after(lambda model, z: z.tanh() + model.offsets),
    "`__getitem__`": after(lambda model, z: z[..., 1:]),
    "`__setitem__`": edited_through_a_view,
    "`cat`": after(lambda model, z: torch.cat([z, z], -1)),
    "`max`": read_without_gradient,
    "after a view": scaled_through_a_view,
    "class indices": lambda model, z, labels: F.cross_entropy(z[0], model.fixed.softmax(0).expand(9, -1)),
    "`square`": lambda model, z, labels: usual(model, z, labels) + Doubled.apply(z).square().mean(),
}


def check_warns_once(model, reason, inputs=None, **options):
    """For a model that is patched already."""
    inputs = inputs or batch()
    with pytest.warns(hf.NotFusedWarning, match=reason) as given:
        first, second = step(model, inputs, **options), step(model, inputs, **options)
    assert [each.category for each in given] == [hf.NotFusedWarning]
    expected = step(hf.unpatch(model), inputs, **options)
    for actual in (first, second):
        assert_same_step(actual, expected)
        assert type(actual[0].logits) is torch.Tensor and torch.equal(actual[0].logits, expected[0].logits)


@pytest.mark.parametrize("reason", NOT_FUSED)
def test_not_fused(reason):
    check_warns_once(hf.patch(custom(NOT_FUSED[reason])), reason)


def test_changes_after_patching_are_followed(heads):
    model, inputs = hf.patch(tiny_model("gemma2")), batch()
    step(model, inputs)
    model.config.final_logit_softcapping = 5.0
    assert_same_step(step(model, inputs), step(hf.unpatch(model), inputs))
    assert len(heads) == 2

    model = hf.patch(custom(FUSED["a frozen tensor as scale"]))
    assert model(**inputs).logits is None
    check_warns_once(model, "`__setitem__`", ban=95)
    assert hf.patch(model)(**inputs).logits is None
    model.scale.requires_grad_()
    check_warns_once(model, "`mul`")
    assert model.scale.grad != 0


class Quantised(nn.Parameter):
    pass


def test_heads_that_are_more_than_a_linear():
    model = hf.patch(tiny_model("llama"))
    model.lm_head.register_forward_hook(lambda module, inputs, logits: logits.abs())
    check_warns_once(model, "`abs`")
    model = hf.patch(tiny_model("llama"))
    model.lm_head.forward = lambda hidden: F.linear(hidden, model.lm_head.weight).abs()
    check_warns_once(model, "`forward` replaced")
    model = hf.patch(tiny_model("llama"))
    model.lm_head.weight = Quantised(model.lm_head.weight.data)
    check_warns_once(model, "is quantised")
    model = hf.patch(tiny_model("bert", MASKED))
    model.cls.register_forward_hook(lambda module, inputs, logits: logits.abs())
    check_warns_once(model, "`abs`")
    check_warns_once(hf.patch(tiny_model("mobilebert", MASKED)), "does not call the layer")


def test_a_head_for_each_codebook():
    config = tiny_config(transformers.MusicgenDecoderConfig, num_codebooks=2)
    inputs = {"input_ids": batch(4)["input_ids"], "labels": batch(4)["input_ids"].view(2, 2, 9).transpose(1, 2)}
    check_warns_once(hf.patch(transformers.MusicgenForCausalLM(config).to(DEVICE)), "ModuleList, not a Linear", inputs)


def test_a_hook_on_the_input_of_the_head_runs_once(heads):
    model, inputs, calls = tiny_model("llama"), batch(), []
    model.lm_head.register_forward_pre_hook(lambda module, args: calls.append(1) or (args[0] * 2,))
    expected = step(model, inputs)
    assert_same_step(step(hf.patch(model), inputs), expected)
    assert len(calls) == 2


def test_options_apply_to_edited_logits_or_raise():
    def banned(**options):
        return custom(lambda model, z, labels: flat(z.clamp(-5, 5), labels, **options))

    model, reference, inputs = banned(), banned(label_smoothing=0.3), batch()
    reference.load_state_dict(model.state_dict())
    with pytest.warns(hf.NotFusedWarning):
        assert_same_step(step(hf.patch(model, label_smoothing=0.3), inputs), step(reference, inputs))
    model = hf.patch(custom(lambda model, z, labels: -z.log_softmax(-1)[..., 0].mean()), z_loss=0.1)
    with (
        pytest.warns(hf.NotFusedWarning),
        pytest.raises(hf.UnsupportedModelError, match="z_loss and return_stats cannot apply"),
    ):
        model(**inputs)


def with_loss(loss):
    """A model whose loss is `loss(model, hidden, labels)`, and a term that needs no head."""

    def forward(self, input_ids, labels=None, **inputs):
        hidden = self.model(input_ids, **inputs).last_hidden_state
        own = hidden.square().mean() + loss(self, hidden, labels)
        return transformers.modeling_outputs.CausalLMOutput(loss=own)

    model = tiny_model("llama")
    model.__class__ = type("WithLoss", (type(model),), {"forward": forward})
    return model


def plain_loss(logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def check_right_and_warns(model, reason):
    inputs = batch()
    expected = step(model, inputs)
    with pytest.warns(hf.NotFusedWarning, match=reason):
        assert_same_step(step(hf.patch(model), inputs), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("part", ["head", "cross_entropy", "loss_function"])
def test_a_head_inside_a_checkpoint(part, reentrant):
    def loss(model, hidden, labels):
        def to_loss(hidden):
            logits = model.lm_head(hidden)
            if part == "cross_entropy":
                return plain_loss(logits, labels)
            return model.loss_function(logits, labels, logits.shape[-1])

        if part == "head":
            return plain_loss(checkpoint(model.lm_head, hidden, use_reentrant=reentrant), labels)
        return checkpoint(to_loss, hidden, use_reentrant=reentrant)

    check_right_and_warns(with_loss(loss), "inside a checkpoint")
    with pytest.warns(hf.NotFusedWarning), pytest.raises(hf.UnsupportedModelError, match="outside a checkpoint"):
        hf.patch(with_loss(loss), z_loss=0.1)(**batch())


def test_a_checkpoint_around_the_whole_model(heads):
    model, inputs = tiny_model("gemma2"), batch()
    expected = step(model, inputs)
    hf.patch(model)
    assert_same_step(step(model, inputs, lambda **given: checkpoint(model, use_reentrant=False, **given)), expected)


def changes_hidden(model, hidden, labels):
    hidden = hidden.clone()
    logits = model.lm_head.requires_grad_(False)(hidden)
    hidden *= 2
    return plain_loss(logits, labels)


def test_the_input_of_the_head_is_changed_before_the_loss():
    check_right_and_warns(with_loss(changes_hidden), "changed in place")


def test_a_call_with_a_cache_is_not_run_twice():
    model, cache, inputs = hf.patch(with_loss(changes_hidden)), transformers.DynamicCache(), batch()
    with pytest.raises(hf.UnsupportedModelError, match="cache"):
        model(**inputs, past_key_values=cache, use_cache=True)
    assert cache.get_seq_length() == inputs["labels"].shape[1]


def test_logits_that_a_hook_keeps_can_be_read_after_a_step():
    model, inputs, kept = tiny_model("gemma2"), batch(), []
    model.lm_head.register_forward_hook(lambda module, args, logits: kept.append(logits.detach()))
    model(**inputs)
    with pytest.warns(hf.NotFusedWarning, match="a hook that keeps them"):
        step(hf.patch(model), inputs)
    torch.optim.SGD(model.parameters(), 1.0).step()
    assert torch.equal(kept[1], kept[0])
