"""Distil gpt2 into distilgpt2 with `hf.divergence`, and compare each step's loss with the one from full logits."""

import torch
import torch.nn.functional as F
from text import token_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

from crossent_triton import hf

STUDENT, TEACHER, TEMPERATURE = "distilbert/distilgpt2", "openai-community/gpt2", 2.0
device = "cuda" if torch.cuda.is_available() else "cpu"
# Both stay in eval mode: without dropout, the two losses see the same activations.
student, teacher = (AutoModelForCausalLM.from_pretrained(name).to(device) for name in (STUDENT, TEACHER))
optimizer = torch.optim.AdamW(student.parameters(), lr=2e-5)
ids = token_rows(AutoTokenizer.from_pretrained(STUDENT), 32)[:2].to(device)


@torch.no_grad()
def unfused_loss():
    own, other = (
        (model(ids).logits[:, :-1].flatten(0, 1) / TEMPERATURE).log_softmax(-1) for model in (student, teacher)
    )
    return F.kl_div(own, other, reduction="batchmean", log_target=True)


losses = []
for step in range(4):
    loss = hf.divergence(student, teacher, input_ids=ids, labels=ids, temperature=TEMPERATURE)
    unfused = unfused_loss()
    print(f"step {step}: fused {loss:.5f}, unfused {unfused:.5f}")
    assert abs(loss - unfused) < 1e-3 * unfused
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0]
