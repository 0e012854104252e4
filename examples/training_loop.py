"""A byte-level language model in plain PyTorch, with gradient accumulation and accuracy from the loss's own pass."""

import torch
from text import passages
from torch import nn

from crossent_triton import LinearCrossEntropyLoss

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
data = torch.tensor(list(" ".join(paragraph for _, paragraph in passages()).encode()), device=device)

embedding, recurrent = nn.Embedding(256, 96), nn.GRU(96, 96, batch_first=True)
head = LinearCrossEntropyLoss(96, 256, shift=True, z_loss=1e-4, return_stats=True)
optimizer = torch.optim.AdamW(nn.ModuleList([embedding, recurrent, head]).to(device).parameters(), lr=1e-2)

for step in range(61):
    micro_batches = data.unfold(0, 64, 1)[torch.randint(len(data) - 64, (2, 16))]
    # Each micro-batch divides by the tokens of the whole step, so that their gradients add up to its mean.
    tokens = micro_batches[..., 1:].numel()
    total = correct = 0
    for ids in micro_batches:
        loss, stats = head(recurrent(embedding(ids))[0], ids, normalizer=tokens)
        loss.backward()
        total += loss.detach()
        correct += (stats.argmax[:, :-1] == ids[:, 1:]).sum()
    optimizer.step()
    optimizer.zero_grad()
    if step % 20 == 0:
        print(f"step {step}: loss {total:.3f}, accuracy {correct / tokens:.0%}")
assert total < 2.5
