"""What `torch.save` wrote under release 0.1.0 still opens, and works."""

from pathlib import Path

import pytest
import torch

import crossent_triton as ct

pytestmark = pytest.mark.host


def stored(name):
    return torch.load(Path(__file__).parent / "data" / f"{name}-0.1.0.pt", weights_only=False)


def test_modules_and_token_stats():
    saved = stored("modules")
    assert isinstance(saved["result"][1], ct.TokenStats)
    torch.testing.assert_close(saved["loss"](*saved["inputs"]), saved["result"])
    torch.testing.assert_close(saved["head"](*saved["inputs"]), saved["head_loss"])


def test_the_record_on_a_patched_model():
    pytest.importorskip("transformers")
    from crossent_triton import hf

    from .hf.tiny_models import batch, tiny_model

    model = tiny_model("llama")
    vars(model).update(
        _crossent_patch=stored("patch"),
        forward=model.forward,
        _replicate_for_data_parallel=model._replicate_for_data_parallel,
    )
    assert model(**batch()).logits is not None and hf.patch(model)(**batch()).logits is None
