"""What real models hand to their heads, which is far from the zero-centred noise of the other tests."""

import os
from pydoc_data.topics import topics

import pytest
import torch

from .oracle import DEVICE


def last_hidden_states(name, tokens):
    """With the head and the next tokens, in bf16."""
    transformers = pytest.importorskip("transformers")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    ids = torch.tensor(tokenizer(" ".join(topics["execmodel"].split()), verbose=False).input_ids[: tokens + 1])
    with torch.no_grad():
        hidden = model.base_model(ids[None, :-1]).last_hidden_state[0]
    head = model.get_output_embeddings().weight.detach()
    return hidden.to(DEVICE, torch.bfloat16), head.to(DEVICE, torch.bfloat16), ids[1:].to(DEVICE)
