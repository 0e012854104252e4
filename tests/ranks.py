"""What each rank of `test_distributed.py` runs. All draw the same whole problem, and compare with one process."""

import contextlib
import copy
import datetime
import importlib.util
import os
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn

import crossent_triton as ct
from bench.measure import peak_bytes
from crossent_triton.linear import planner

from . import conftest, oracle
from .oracle import DEVICE, labels, leaf, randn, relative_error

COMMON = ["logits", "linear", "trouble_on_one_rank", "memory"]
TWO = [
    *COMMON,
    "plain_path",
    "collectives",
    "bad_labels",
    "compiled",
    "dtensor_logits",
    "dtensor_head",
    "data_parallel",
    "hf_models",
]
THREE = [*COMMON, "dtensor_logits", "dtensor_head", "empty_shard"]
FOUR = ["logits", "linear", "two_dimensions", "hf_two_dimensions"]
OPTIONS = {"label_smoothing": 0.1, "softcap": 8.0, "logit_scale": 1.5, "z_loss": 0.01}


def shard(widths):
    start = sum(widths[: dist.get_rank()])
    return slice(start, start + widths[dist.get_rank()])


def uneven(width):
    return [width + 5 * rank for rank in range(dist.get_world_size())]


def assert_same_on_every_rank(value):
    values = [torch.empty_like(value) for _ in range(dist.get_world_size())]
    dist.all_gather(values, value.detach().contiguous())
    assert all(torch.equal(each, value) for each in values)


def check_logits(widths, reduction="mean", known_start=True, **options):
    mine, classes = shard(widths), sum(widths)
    whole, target, weight = randn(5, classes), labels(5, classes, 0.2), randn(classes).abs()
    place = {"process_group": dist.group.WORLD, "vocab_start": mine.start if known_start else None}
    local, exact, upstream = leaf(whole[:, mine]), oracle.double(whole), randn(5)
    loss, stats = ct.cross_entropy(
        local, target, weight[mine], reduction=reduction, return_stats=True, **place, **options
    )
    expected = oracle.cross_entropy(exact, target, weight, reduction=reduction, **options)
    scored = ct.token_stats(local, target, entropy=True, temperature=0.7, **place)
    floats = oracle.token_stats(exact, target, temperature=0.7)[:3]
    oracle.assert_value(loss, expected)
    assert_same_on_every_rank(loss)
    assert torch.equal(stats.argmax, oracle.token_stats(exact, target)[3])
    oracle.assert_value(torch.stack(scored[:3]), torch.stack(floats))
    ((loss + sum(scored[:3])) * upstream).sum().backward()
    ((expected + sum(floats)) * upstream).sum().backward()
    oracle.assert_gradient(local.grad, exact.grad[:, mine], floor=2e-5)


def logits():
    check_logits([10 // dist.get_world_size()] * dist.get_world_size(), label_smoothing=0.1)
    check_logits(uneven(37), "none", known_start=False, **OPTIONS)
    check_logits(uneven(510), normalizer=3, **OPTIONS)


def check_linear(widths, tokens=70, frozen=False, budget=None, dtype=torch.float32, tolerance=1e-5, **options):
    mine, classes = shard(widths), sum(widths)
    hidden, head, bias = (randn(*shape, scale=0.5, dtype=dtype) for shape in ((tokens, 8), (classes, 8), (classes,)))
    target, weight, upstream = labels(tokens, classes, 0.05), randn(classes).abs(), randn(tokens)
    weight[0] *= 100  # on one rank alone
    ours = leaf(hidden), head[mine].clone().requires_grad_(not frozen), bias[mine].clone().requires_grad_(not frozen)
    exact = [oracle.double(each) for each in (hidden, head, bias)]
    loss = ct.linear_cross_entropy(
        ours[0], ours[1], target, linear_bias=ours[2], weight=weight[mine], max_workspace_bytes=budget,
        process_group=dist.group.WORLD, **options,
    )  # fmt: skip
    expected = oracle.linear_cross_entropy(exact[0], exact[1], target, linear_bias=exact[2], weight=weight, **options)
    assert_same_on_every_rank(loss)
    assert relative_error(loss, expected) < tolerance
    (loss * upstream).sum().backward()
    (expected * upstream).sum().backward()
    assert relative_error(ours[0].grad, exact[0].grad) < tolerance
    if not frozen and mine.stop > mine.start:
        assert all(relative_error(ours[i].grad, exact[i].grad[mine]) < tolerance for i in (1, 2))


def in_chunks_of_64(patch):
    patch.setattr(planner, "choose_plan", lambda problem, *rest: planner.Plan("ahead", 64, problem.classes))


def linear():
    check_linear(uneven(37), **OPTIONS)
    check_linear(uneven(37), reduction="none")
    check_linear(uneven(150), budget=230_000, **OPTIONS)
    with pytest.MonkeyPatch.context() as patch:
        in_chunks_of_64(patch)
        check_linear(uneven(37), **OPTIONS)
        check_linear(uneven(37), frozen=True, reduction="none")
        check_linear(uneven(37), dtype=torch.float16, tolerance=2e-3)


def plain_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSENT_BACKEND", "torch")
        check_logits(uneven(37), **OPTIONS)
        check_logits([9, 0], **OPTIONS)
        check_linear(uneven(37), **OPTIONS)


def empty_shard():
    check_logits([4, 0, 6], **OPTIONS)
    check_linear([4, 6, 0], **OPTIONS)


@contextlib.contextmanager
def recorded_collectives():
    """Fills a list with the number of elements that each collective sent."""
    sizes = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        yield sizes
    events = (event for event in profile.events() if event.name.startswith(("gloo:", "nccl:")))
    sizes += [torch.Size(event.input_shapes[0]).numel() for event in sorted(events, key=lambda e: e.time_range.start)]


def collectives():
    mine, target = shard([600, 601]), labels(130, 1201)
    place = {"process_group": dist.group.WORLD, "vocab_start": mine.start}
    for start, expected in ((mine.start, [130 * 12]), (None, [1, 130 * 12])):
        with recorded_collectives() as forward:
            loss = ct.cross_entropy(leaf(randn(130, 1201)[:, mine]), target, **{**place, "vocab_start": start})
        with recorded_collectives() as backward:
            loss.backward()
        assert (forward, backward) == (expected, [])
    hidden, head = leaf(randn(130, 8)), leaf(randn(1201, 8)[mine])
    with pytest.MonkeyPatch.context() as patch, recorded_collectives() as sizes:
        in_chunks_of_64(patch)
        ct.linear_cross_entropy(hidden, head, target, **place).backward()
    assert sizes == [64 * 12, 64 * 12, 2 * 12, 130 * 8]
    with recorded_collectives() as sizes:
        ct.linear_token_stats(hidden, head, target, **place).log_probs.sum().backward()
    assert sizes == [130 * 12, 130 * 8]


def memory():
    world = dist.get_world_size()
    hidden, head, target = leaf(randn(32, 16)), randn(30000, 16), labels(32, 30000)

    def peak(head, **place):
        def step():
            torch.autograd.grad(ct.linear_cross_entropy(hidden, head, target, **place), (hidden, head))

        step()  # the libraries take their own memory once
        return peak_bytes(step)

    mine = leaf(head[shard([30000 // world] * world)])
    assert peak(mine, process_group=dist.group.WORLD) < 1.1 * peak(leaf(head)) / world


def trouble_on_one_rank():
    """No counted tokens at all, and then labels that all belong to the first rank."""
    mine = shard(uneven(37))
    for target in (labels(4, 37, ignored=1.0), labels(4, 37)):
        hidden, head = leaf(randn(4, 8)), randn(sum(uneven(37)), 8, scale=0.3)
        expected = oracle.cross_entropy(hidden.double() @ head.double().t(), target)
        for loss in (
            ct.linear_cross_entropy(hidden, leaf(head[mine]), target, process_group=dist.group.WORLD),
            ct.cross_entropy(hidden @ head[mine].t(), target, process_group=dist.group.WORLD),
        ):
            oracle.assert_value(loss, expected)
            loss.backward()
            assert hidden.grad.isfinite().all()


def bad_labels():
    if DEVICE != "cpu":
        return "skipped"
    group, hidden, head = dist.group.WORLD, randn(2, 8), randn(5, 8)
    for target, start in (([0, 10], None), ([0, -1], None), ([0, 3], 0), ([0, 5], 6 * dist.get_rank())):
        with pytest.raises(IndexError, match="exactly one shard"):
            ct.cross_entropy(hidden @ head.t(), torch.tensor(target), process_group=group, vocab_start=start)
        with pytest.raises(IndexError, match="exactly one shard"):
            ct.linear_cross_entropy(hidden, head, torch.tensor(target), process_group=group, vocab_start=start)


def compiled():
    mine, hidden, head, target = shard([20, 23]), randn(6, 8), randn(43, 8), labels(6, 43, 0.2)

    def loss_of(hidden, head):
        place = {"process_group": dist.group.WORLD}
        return ct.linear_cross_entropy(hidden, head, target, **place) + ct.cross_entropy(
            hidden @ head.t(), target, **place
        )

    results = []
    for function in (loss_of, torch.compile(loss_of, backend="aot_eager", fullgraph=True)):
        tensors = leaf(hidden), leaf(head[mine])
        results.append(torch.autograd.grad(function(*tensors), tensors))
    torch.testing.assert_close(*results)


def mesh_of(*shape, names=None):
    return dist.device_mesh.init_device_mesh(DEVICE, shape or (dist.get_world_size(),), mesh_dim_names=names)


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
    with pytest.raises(ValueError, match="redistribute"):
        ct.cross_entropy(DTensor.from_local(whole, mesh, [Partial()]), labels(7, 5))
    with pytest.raises(ValueError, match="global shape"):
        ct.cross_entropy(spread(whole, mesh, 0), labels(2, 5))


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


def full(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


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


def check_hf(distribute, data_mesh, tied=False):
    from crossent_triton import hf

    from .hf.tiny_models import tiny_model

    model = tiny_model("granite", tie_word_embeddings=tied, vocab_size=600)
    check_training(model, lambda model: distribute(hf.patch(model)), data_mesh)
    return model


def hf_models():
    from torch.distributed.tensor import Replicate

    from crossent_triton import hf

    mesh = mesh_of()
    check_hf(nn.parallel.DistributedDataParallel, mesh, tied=True)
    check_hf(lambda model: colwise(model, "lm_head", mesh, output_layouts=Replicate()), None)
    for tied, units in ((True, ["model.layers.0"]), (False, ["model.norm lm_head"]), (False, ["lm_head"])):
        model = check_hf(lambda model, units=units: fsdp(model, mesh, *units), mesh, tied)
    with pytest.raises(hf.UnsupportedModelError, match="before FSDP"):
        hf.patch(model)


def hf_two_dimensions():
    mesh = mesh_of(2, 2, names=("dp", "tp"))
    check_hf(lambda model: fsdp(colwise(model, "lm_head", mesh["tp"]), mesh["dp"], "lm_head"), mesh["dp"])


def main(store, rank, world, *names):
    if DEVICE == "cuda":
        torch.cuda.set_device(int(rank))
    elif os.environ.get("CROSSENT_BACKEND") == "triton":
        for plugin in os.environ.get("PYTEST_PLUGINS", "").split(","):  # whichever runs compiled kernels on the CPU
            importlib.import_module(plugin).pytest_configure()
    conftest.pytest_configure()
    from crossent_triton.kernels import launch as module

    launches, launch = [], module.launch
    module.launch = lambda *arguments, **options: launches.append(1) or launch(*arguments, **options)
    dist.init_process_group(
        "nccl" if DEVICE == "cuda" else "gloo",
        f"file://{store}",
        datetime.timedelta(seconds=300),
        int(world),
        int(rank),
    )
    for name in names:
        if "hf" not in name or importlib.util.find_spec("transformers"):
            torch.manual_seed(0)
            launches.clear()
            outcome = globals()[name]() or "passed"
            assert launches or name == "plain_path" or outcome == "skipped", "no kernel ran"
            print(f"{outcome}: {name}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
