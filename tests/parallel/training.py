"""Meshes, wrappers, and a few steps of training that must equal those of one process."""

import copy

import torch
import torch.distributed as dist

from ..oracle import DEVICE, labels, relative_error


def mesh_of(*shape, names=None):
    return dist.device_mesh.init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=names)


def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def check_training(model, distribute, data_mesh=None, reference=None):
    """Three steps equal those of one process on the joint batch. In the second, one rank has no counted tokens."""
    reference = reference or copy.deepcopy(model)
    wrapped = distribute(model)
    replicas, replica = (1, 0) if data_mesh is None else (data_mesh.size(), data_mesh.get_local_rank())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.3, foreach=False) for each in (reference, model)]
    for step in range(3):
        ids = labels((4, 7), 80) + 10
        target = ids.masked_fill((ids % 5 == 0) | ((step == 1) & (torch.arange(4, device=DEVICE) < 2))[:, None], -100)
        count = (target[:, 1:] != -100).sum()
        reference(input_ids=ids, labels=target, num_items_in_batch=count)[0].backward()
        mine = {"input_ids": ids.chunk(replicas)[replica], "labels": target.chunk(replicas)[replica]}
        outputs = wrapped(**mine, num_items_in_batch=count / replicas)
        assert getattr(outputs, "logits", None) is None
        outputs[0].backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for (name, expected), actual in zip(reference.named_parameters(), model.parameters(), strict=True):
        assert relative_error(full(actual), expected.double()) < 1e-4, name


def colwise(model, head, mesh, **layouts):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    return parallelize_module(model, mesh, {head: ColwiseParallel(**layouts)})


def fsdp(model, mesh, *units):
    from torch.distributed.fsdp import fully_shard

    for unit in units:
        fully_shard([model.get_submodule(name) for name in unit.split()], mesh=mesh)
    return fully_shard(model, mesh=mesh)
