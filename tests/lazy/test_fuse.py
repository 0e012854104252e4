"""`fuse` on a model of any kind, and `watch`."""

import copy
import gc
import io
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import crossent_triton as ct

from ..oracle import DEVICE
from .programs import B, H, T, V, labels

pytestmark = pytest.mark.host
Y = labels()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(V, H), nn.Linear(H, V)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return 5 * torch.tanh(self.head(self.embedding(ids).sin()) / 5)


def loss_of(model):
    return F.cross_entropy(model(Y.clamp(min=0).flip(1)).view(-1, V), Y.flatten())


def step(model, loss=loss_of):
    model.zero_grad()
    (found := loss(model)).backward()
    return found, [each.grad for each in model.parameters()]


@pytest.fixture
def case():
    """A fused model, and its step without that."""
    model = Model().to(DEVICE)
    expected = step(model)
    assert ct.fuse(model.head) is model.head
    return model, expected


def assert_fused(model, expected, loss=loss_of, calls=1):
    with ct.watch() as seen:
        torch.testing.assert_close(step(model, loss), expected)
    assert (seen.fused, seen.built) == (calls, [])


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_copies_are_fused_and_their_own(duplicate, case, launches):
    model, expected = case
    twin = duplicate(model)
    nn.init.zeros_(model.head.weight)
    assert_fused(twin, expected)
    assert set(vars(ct.unfuse(twin.head))) == set(vars(nn.Linear(1, 1))) and type(twin(Y.clamp(min=0))) is torch.Tensor


def test_the_options_reach_the_head_and_bad_ones_are_refused(case):
    model, _ = case
    ct.fuse(model.head, max_workspace_bytes=100)
    with pytest.raises(ValueError, match="max_workspace_bytes is 100"):
        loss_of(model)
    with pytest.raises(ValueError, match="gradient_tolerance"):
        ct.fuse(model.head, gradient_tolerance=3)
    for wrong in (model, model.embedding, model.head.weight):
        with pytest.raises(TypeError, match="fuse takes a model's output layer"):
            ct.fuse(wrong)
    with pytest.raises(ValueError, match="linear_weight"):
        ct.lazy_logits(torch.ones(2, 3), torch.ones(4, 5))


def test_del_frees_the_layer_at_once():
    gc.disable()
    try:
        reference = weakref.ref(ct.fuse(nn.Linear(2, 2)))
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_head_and_loss(reentrant, case):
    model, expected = case
    start = torch.zeros((), requires_grad=True)
    assert_fused(model, expected, lambda model: checkpoint(lambda _: loss_of(model), start, use_reentrant=reentrant), 2)


def test_a_flop_counter_leaves_it_fused(case):
    model, expected = case
    with FlopCounterMode(display=False) as counter:
        assert_fused(model, expected)
    assert counter.get_total_flops() == 3 * 2 * int((Y != -100).sum()) * H * V < 3 * 2 * B * T * H * V


@pytest.mark.parametrize("part", ["model", "step"])
def test_torch_compile(part, case):
    model, expected = case
    graphs = []

    def backend(graph, example):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    compiled = torch.compile(model if part == "model" else loss_of, backend=backend)
    counts = []
    for _ in range(3):
        assert_fused(model, expected, (lambda _: loss_of(compiled)) if part == "model" else compiled)
        counts.append(len(graphs))
    assert counts[0] == counts[2] > 0


def test_where_lazy_logits_are_impossible_they_are_real_with_a_warning(case):
    model, expected = case
    torch.compiler.reset()
    with pytest.warns(ct.NotFusedWarning, match="fullgraph"):
        torch.testing.assert_close(step(model, torch.compile(loss_of, backend="eager", fullgraph=True)), expected)
    with pytest.warns(ct.NotFusedWarning, match=r"torch\.func"):
        assert torch.vmap(model)(Y.clamp(min=0)).shape == (B, T, V)


def test_a_watch_lists_every_build_and_the_warning_comes_once(case):
    model, _ = case
    with pytest.warns(ct.NotFusedWarning) as given, ct.watch() as outer:
        for _ in range(2):
            with ct.watch() as inner:
                model(Y.clamp(min=0)).softmax(-1)
        ct.linear_cross_entropy(model.embedding(Y.clamp(min=0)), model.head.weight, Y)
    (warning,) = given
    assert warning.filename == __file__
    assert outer.built == 2 * inner.built == 2 * ["it needs its logits for `softmax`"] and (
        outer.fused,
        inner.fused,
    ) == (1, 0)


def test_a_strict_watch_raises_only_for_logits_with_a_gradient(case):
    model, _ = case
    with ct.watch(strict=True):
        with pytest.raises(RuntimeError, match="Linear is not fused, because it needs its logits for `exp`"):
            model(Y.clamp(min=0)).exp()
        with torch.no_grad(), pytest.warns(ct.NotFusedWarning):
            model(Y.clamp(min=0)).sin()
