"""Direct preference optimisation on `hf.token_stats`: prefer a sentence to the same words shuffled."""

import copy

import torch
import torch.nn.functional as F
from text import token_rows
from transformers import AutoModelForCausalLM, AutoTokenizer

from crossent_triton import hf

NAME, PROMPT, BETA = "distilbert/distilgpt2", 8, 0.1
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
policy = AutoModelForCausalLM.from_pretrained(NAME).to(device)
reference = copy.deepcopy(policy).requires_grad_(False)
optimizer = torch.optim.AdamW(policy.parameters(), lr=1e-5)


def answer_log_probability(model, ids):
    labels = ids.clone()
    labels[:, :PROMPT] = -100
    return hf.token_stats(model, input_ids=ids, labels=labels).log_probs.sum(-1)


for step, chosen in enumerate(token_rows(AutoTokenizer.from_pretrained(NAME), 24).to(device).split(4)[:8]):
    rejected = torch.cat([chosen[:, :PROMPT], chosen[:, PROMPT + torch.randperm(24 - PROMPT)]], 1)
    pairs = torch.cat([chosen, rejected])
    good, bad = (answer_log_probability(policy, pairs) - answer_log_probability(reference, pairs)).chunk(2)
    loss = -F.logsigmoid(BETA * (good - bad)).mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss:.3f}")
assert loss < 0.69
