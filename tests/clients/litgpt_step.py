"""litgpt's model and its loss function, in the three ways that its scripts use them. Its environment runs this."""

import torch
from litgpt import GPT, Config
from litgpt.utils import chunked_cross_entropy

import crossent_triton as ct


def step(model, ids, head_chunk, loss_chunk):
    model.zero_grad()
    logits = model(ids, lm_head_chunk_size=head_chunk)
    if head_chunk:
        logits[-1] = logits[-1][..., :-1, :]
    loss = chunked_cross_entropy(logits if head_chunk else logits[..., :-1, :], ids[:, 1:], chunk_size=loss_chunk)
    loss.backward()
    return loss, [each.grad for each in model.parameters()]


torch.manual_seed(0)
model = GPT(Config(block_size=256, vocab_size=500, n_layer=1, n_head=2, n_embd=32, final_logit_softcapping=3.0))
ids = torch.randint(500, (4, 256))
for head_chunk, loss_chunk, calls in ((0, 128, 1), (0, 0, 1), (128, 128, 2)):
    expected = step(model, ids, head_chunk, loss_chunk)
    ct.fuse(model.lm_head)
    with ct.watch(strict=True) as seen:
        torch.testing.assert_close(step(model, ids, head_chunk, loss_chunk), expected, rtol=1e-4, atol=1e-6)
    assert seen.fused == calls, seen
    ct.unfuse(model.lm_head)
