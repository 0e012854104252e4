"""Checks of DTensor arguments, DDP, FSDP2 and tensor parallelism."""

import itertools

import pytest
import torch
from torch import nn

import crossent_triton as ct

from .. import oracle
from ..oracle import DEVICE, labels, leaf, randn, relative_error
from .shard_checks import OPTIONS
from .training import check_training, colwise, fsdp, full, mesh_of


def spread(tensor, mesh, *dims):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return distribute_tensor(tensor.detach(), mesh, placements).requires_grad_(tensor.is_floating_point())


def check_dtensor_logits(mesh, *dims, reduction="mean"):
    whole, target, weight = randn(7, 23, 4), labels((7, 4), 23), randn(23).abs()
    target[:3] = -100  # so that a rank has no counted tokens
    ours, exact = spread(whole, mesh, *dims), oracle.double(whole)
    given = spread(target, mesh, *(0 if dim == 0 else None for dim in dims)) if reduction == "mean" else target
    loss = ct.cross_entropy(ours, given, weight, reduction=reduction, **OPTIONS)
    expected = oracle.cross_entropy(exact, target, weight, reduction=reduction, **OPTIONS)
    stats = ct.token_stats(ours.transpose(1, 2), target, entropy=True)
    entropy = oracle.token_stats(exact.transpose(1, 2), target)[2]
    oracle.assert_value(loss.full_tensor(), expected)
    (loss.full_tensor().sum() + stats.entropy.full_tensor().sum()).backward()
    (expected.sum() + entropy.sum()).backward()
    assert relative_error(ours.grad.full_tensor(), exact.grad) < 1e-5


def check_dtensor_binary(mesh, dim, reduction):
    """The shards are uneven, and on three ranks one is empty. Only the logits are a DTensor."""
    whole, target, weight, pos_weight = randn(7, 2), leaf(randn(7, 2).sigmoid()), randn(7, 1).abs(), randn(2).abs()
    ours, exact, exact_target = spread(whole, mesh, dim), oracle.double(whole), oracle.double(target)
    loss = ct.binary_cross_entropy_with_logits(ours, target, weight, reduction=reduction, pos_weight=pos_weight)
    expected = nn.functional.binary_cross_entropy_with_logits(
        exact, exact_target, weight.double(), reduction=reduction, pos_weight=pos_weight.double()
    )
    oracle.assert_value(loss.full_tensor(), expected)
    (loss.full_tensor().sum() + expected.sum()).backward()
    assert relative_error(ours.grad.full_tensor(), exact.grad) < 1e-5
    assert relative_error(target.grad, exact_target.grad) < 1e-5


def dtensor_logits():
    from torch.distributed.tensor import DTensor, Partial

    mesh = mesh_of()
    for dim in (0, 1, None):
        check_dtensor_logits(mesh, dim)
        check_dtensor_logits(mesh, dim, reduction="none")
    whole, soft = randn(7, 5), randn(7, 5).softmax(1)
    oracle.assert_value(
        ct.cross_entropy(spread(whole, mesh, 0), soft).full_tensor(), oracle.cross_entropy(whole.double(), soft)
    )
    for dim, reduction in itertools.product((0, 1, None), ("mean", "none")):
        check_dtensor_binary(mesh, dim, reduction)
    infinite = whole.index_fill(1, torch.tensor([0], device=DEVICE), -torch.inf)
    nothing = ct.cross_entropy(spread(infinite, mesh, 0), torch.zeros_like(labels(7, 5)), normalizer=0)
    assert nothing.full_tensor() == 0
    with pytest.raises(ValueError, match="redistribute"):
        ct.cross_entropy(DTensor.from_local(whole, mesh, [Partial()]), labels(7, 5))
    with pytest.raises(ValueError, match=r"target must have shape \[7\]"):
        ct.cross_entropy(spread(whole, mesh, 0), labels(2, 5))
    if DEVICE == "cpu":  # among the first rank's tokens alone
        with pytest.raises(IndexError, match="out of bounds"):
            ct.cross_entropy(spread(whole, mesh, 0), spread(torch.tensor([9, 0, 0, 0, 0, 0, 0]), mesh, 0))
    weights, target, several, teacher = randn(7), labels(7, 5), labels((7, 2), 5), randn(7, 5)
    for dim in (0, 1):
        ours, exact = spread(whole, mesh, dim), whole.double()
        loss = ct.cross_entropy(ours, target, token_weight=weights)
        oracle.assert_value(loss.full_tensor(), oracle.cross_entropy(exact, target, token_weight=weights))
        oracle.assert_value(
            ct.token_stats(ours, several).log_probs.full_tensor(), oracle.picked_log_probs(exact, several)
        )
        loss = ct.divergence(ours, teacher, beta=0.5, mask=weights > 0)
        oracle.assert_value(loss.full_tensor(), oracle.divergence(exact, teacher.double(), beta=0.5, mask=weights > 0))


def check_dtensor_head(mesh, hidden_dims, head_dims):
    hidden, head, bias, target = randn(4, 6, 8), randn(23, 8, scale=0.3), randn(23), labels((4, 6), 23, 0.3)
    ours = leaf(hidden) if hidden_dims is None else spread(hidden, mesh, *hidden_dims)
    ours = ours, spread(head, mesh, *head_dims), spread(bias, mesh, *head_dims)
    exact = [oracle.double(each) for each in (hidden, head, bias)]
    loss = ct.linear_cross_entropy(ours[0], ours[1], target, linear_bias=ours[2], shift=True, **OPTIONS)
    expected = oracle.linear_cross_entropy(exact[0][:, :-1], exact[1], target[:, 1:], linear_bias=exact[2], **OPTIONS)
    oracle.assert_value(full(loss), expected)
    loss.backward()
    expected.backward()
    assert all(relative_error(full(a.grad), b.grad) < 1e-5 for a, b in zip(ours, exact, strict=True))
    with torch.no_grad():
        logits, teacher, mask = exact[0] @ exact[1].t(), randn(4, 6, 23), target >= 0
        top, (log_probs, indices) = ct.linear_topk(*ours[:2], 3, mask=mask), oracle.topk(logits, 3, mask)
        assert torch.equal(full(top.indices), indices)
        oracle.assert_value(full(top.log_probs), log_probs)
        loss = ct.linear_divergence(*ours[:2], teacher, mask=mask)
        oracle.assert_value(full(loss), oracle.divergence(logits, teacher.double(), mask=mask))


def dtensor_head():
    mesh = mesh_of()
    for hidden_dim, head_dim in ((None, 0), (1, 0), (0, None), (1, None)):
        check_dtensor_head(mesh, [hidden_dim], [head_dim])
    check_dtensor_head(mesh_of(names=("tp",)), None, [0])
    with pytest.raises(ValueError, match=r"same tokens.*FSDP"):
        check_dtensor_head(mesh, None, [0])
    with pytest.raises(ValueError, match="hidden dimension is split"):
        ct.linear_cross_entropy(spread(randn(4, 6), mesh, None), spread(randn(9, 6), mesh, 1), labels(4, 9))
    check_training(TinyLanguageModel(), lambda model: colwise(model, "loss.linear", mesh))


class TinyLanguageModel(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.embedding, self.layer = nn.Embedding(92, 8, device=DEVICE), nn.Linear(8, 8, device=DEVICE)
        self.loss = ct.LinearCrossEntropyLoss(8, 92, bias=True, shift=True, device=DEVICE)
        if tied:
            self.loss.linear.weight = self.embedding.weight

    def forward(self, input_ids, labels, num_items_in_batch):
        return (self.loss(self.layer(self.embedding(input_ids)).tanh(), labels, normalizer=num_items_in_batch),)


def data_parallel():
    mesh = mesh_of()
    check_training(TinyLanguageModel(tied=True), nn.parallel.DistributedDataParallel, mesh)
    for tied, units in ((True, ["layer"]), (False, []), (False, ["loss"]), (False, ["loss.linear"])):
        check_training(TinyLanguageModel(tied), lambda model, units=units: fsdp(model, mesh, *units), mesh)


def two_dimensions():
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    check_dtensor_logits(mesh, 0, 1)
    check_dtensor_head(mesh, [0, None], [None, 0])
    with pytest.raises(ValueError, match="more than one mesh dimension"):
        check_dtensor_head(mesh, [0, None], [0, 0])
    for units in ([], ["loss.linear"]):

        def distribute(model, units=units):
            return fsdp(colwise(model, "loss.linear", mesh["tp"]), mesh["dp"], *units)

        check_training(TinyLanguageModel(), distribute, mesh["dp"])
