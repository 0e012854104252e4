"""`gradient_tolerance` reaches the head from each way into the Hugging Face layer."""

import pickle

import pytest
import torch

from crossent_triton import hf

from ..linear.plans import always_sample
from ..oracle import relative_error
from .tiny_models import batch, tiny_model

pytestmark = pytest.mark.host


def through_trl(model, inputs):
    trl = pytest.importorskip("trl")
    trl.trainer.utils.add_fused_lm_head(model)
    return model(**inputs, fused_lm_head=True).loss


LOSSES = {
    "patch": lambda model, inputs: model(**inputs).loss,
    "token_stats": lambda model, inputs: hf.token_stats(model, **inputs).log_probs.sum(),
    "divergence": lambda model, inputs: hf.divergence(model, tiny_model("granite").eval(), **inputs),
    "patch under patch_trl": through_trl,
    "patch_trl": through_trl,
}


@pytest.mark.parametrize("way", LOSSES)
def test_the_loss_keeps_its_bits_and_the_head_is_sampled(way, monkeypatch, request):
    draws, inputs, results = always_sample(monkeypatch), batch(8, 32), []
    request.addfinalizer(hf.unpatch_trl)
    for tolerance in (None, 0.05):
        model = tiny_model("llama", num_hidden_layers=1)
        model.lm_head.weight.data.mul_(4)  # so that its softmax is concentrated
        if "trl" in way:
            pytest.importorskip("trl")
            hf.patch_trl(gradient_tolerance=tolerance if way == "patch_trl" else None)
        if way != "patch_trl":
            model = pickle.loads(pickle.dumps(hf.patch(model, gradient_tolerance=tolerance)))
        assert draws == []
        loss = LOSSES[way](model, inputs)
        results.append((loss, *torch.autograd.grad(loss, model.lm_head.weight)))
    (loss, exact), (same_loss, found) = results
    assert torch.equal(loss, same_loss) and len(draws) == 2 and 0 < relative_error(found, exact) < 0.0625
