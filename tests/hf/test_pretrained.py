"""A pretrained model, whose logits are unlike random ones."""

import os
import pydoc_data.topics

import pytest
import torch
import transformers

from ..oracle import DEVICE, check_cross_entropy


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
    from bench.fine_tune import FineTune

    theirs, ours = FineTune(patched=False), FineTune(patched=True)
    assert ours.train(steps=2, tokens=32) == pytest.approx(theirs.train(steps=2, tokens=32), abs=1e-3)
    assert ours.peak(tokens=128) > 0
