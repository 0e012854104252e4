"""A head split by vocabulary, under data parallelism: `torchrun --nproc-per-node 4 examples/parallel.py`."""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

from crossent_triton import LinearCrossEntropyLoss

VOCABULARY, HIDDEN, TENSOR_PARALLEL = 1000, 32, 2


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, HIDDEN)
        self.loss = LinearCrossEntropyLoss(HIDDEN, VOCABULARY)

    def forward(self, ids, labels, normalizer):
        return self.loss(self.embedding(ids), labels, normalizer=normalizer)


ranks = int(os.environ["WORLD_SIZE"])
device = "cuda" if torch.cuda.device_count() >= ranks else "cpu"
mesh = init_device_mesh(device, (ranks // TENSOR_PARALLEL, TENSOR_PARALLEL), mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = Model().to(device)
parallelize_module(model, mesh["tp"], {"loss.linear": ColwiseParallel()})
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.03, foreach=False)

# Ranks that share out the vocabulary see the same tokens. Data-parallel ranks see different ones.
torch.manual_seed(mesh["dp"].get_local_rank())
for step in range(21):
    ids = torch.randint(100, (4, 32), device=device)
    labels = (ids * 7 + 1).masked_fill(torch.rand(ids.shape, device=device) < 0.3, -100)
    # A mean of the ranks' means would favour tokens on ranks that have few. So each divides by the global
    # count, over the number of ranks, because FSDP averages their gradients.
    count = (labels != -100).sum()
    dist.all_reduce(count, group=mesh["dp"].get_group())
    loss = model(ids, labels, count / mesh["dp"].size())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    logged = loss.detach() / mesh["dp"].size()
    dist.all_reduce(logged, group=mesh["dp"].get_group())
    if step % 10 == 0 and dist.get_rank() == 0:
        print(f"step {step}: loss {logged:.3f}")
assert logged < 1
dist.destroy_process_group()
