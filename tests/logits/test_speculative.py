"""Whatever the upstream gradient is, and whatever it was before: the guess must never show."""

import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from crossent_triton import cross_entropy, divergence
from crossent_triton.core.backend import kernels
from crossent_triton.kernels import speculation, tiling, triton_internals
from crossent_triton.kernels.row import board

from .. import oracle
from ..conftest import INTERPRETED
from ..oracle import check_cross_entropy, labels, leaf, randn

pytestmark = pytest.mark.usefixtures("launches")
V = 1101


def gradient_at(upstream, logits, target, **options):
    logits = leaf(logits)
    loss = cross_entropy(logits, target, **options)
    (loss * upstream).backward()
    return loss.detach(), logits.grad


@pytest.mark.headline
def test_any_order_of_upstream_gradients():
    logits, target = randn(3, V), labels(3, V)
    for upstream in (0.0, 2.0, -0.5, -0.5, -0.5, 1.0, 2.0, 2.0, 0.0):
        check_cross_entropy(logits, target, upstream=upstream)


@pytest.mark.parametrize("classes", [V, 200019])
def test_same_bits_after_a_hit_a_miss_and_a_skip(classes):
    logits, target = randn(2, classes), labels(2, classes)
    (loss, gradient), *later = (gradient_at(0.3, logits, target) for _ in range(3))
    for other_loss, other_gradient in later:
        assert torch.equal(loss, other_loss) and torch.equal(gradient, other_gradient)


def test_the_denominator_leaves_out_an_ignored_class():
    check_cross_entropy(randn(4, V), oracle.tensor([7, 3, 7, 5]), ignore_index=7)


def test_two_losses_in_one_graph_after_another_upstream():
    a, b, target = leaf(randn(3, V)), leaf(randn(3, V)), labels(3, V)
    exact_a, exact_b = oracle.double(a), oracle.double(b)
    gradient_at(1.0, a, target)
    for weights in [(0.25, 0.25)] * 2 + [(1.0, 0.25)] * 3:
        for loss_of, x, y in ((cross_entropy, a, b), (F.cross_entropy, exact_a, exact_b)):
            x.grad = y.grad = None
            (loss_of(x, target) * weights[0] + loss_of(y, target) * weights[1]).backward()
        oracle.assert_gradient(a.grad, exact_a.grad)
        oracle.assert_gradient(b.grad, exact_b.grad)


@pytest.mark.parametrize(("tokens", "classes"), [(19, 600), (5, V), (2, 20003)])
def test_a_missed_guess_redoes_every_row(tokens, classes, gpu_tilings, monkeypatch):
    """Two programs have to share the work of five or more."""
    monkeypatch.setattr("crossent_triton.kernels.triton_internals.Launcher.resident", 2)
    check_cross_entropy(randn(tokens, classes), labels(tokens, classes), upstream=0.3)


@pytest.fixture
def reversed_programs(monkeypatch):
    """Every program that waits does so for one that has not started. An emulator is told so by its environment."""
    monkeypatch.setenv("PTXRUN_ORDER", "reverse")
    if INTERPRETED:
        from triton.runtime.interpreter import interpreter_builder as builder

        forwards = builder.set_grid_idx
        monkeypatch.setattr(builder, "set_grid_idx", lambda x, y, z: forwards(builder.grid_dim[0] - 1 - x, y, z))


def step_and_state(monkeypatch, loss_of, logits):
    """With a right guess. Also returns whether forward marked its speculation as failed, and what it had written."""
    launches, seen = kernels(), []
    monkeypatch.setattr(
        launches, "Speculation", lambda *fields: seen.append(fields[0]) or speculation.Speculation(*fields)
    )
    loss = loss_of(logits := leaf(logits))
    failed, written = seen[-1][speculation.FAILED.value].item() != 0, loss.grad_fn.step.unverified[0].clone()
    return (loss.detach(), *torch.autograd.grad(loss, logits)), failed, written


WAITING = {
    "labels": lambda x: cross_entropy(x, torch.tensor([5, -100, 39000, 7], device=x.device), label_smoothing=0.1),
    "probabilities": lambda x: cross_entropy(x, x.detach().flip(0).softmax(1)),
    # Of the four rows, the outer two have a teacher that is close.
    "reverse KL": lambda x: divergence(x, x[[0, 2, 1, 3]] * 1.0001, beta=1.0, softcap=30.0, teacher_softcap=30.0),
    "mixture": lambda x: divergence(x, x.flip(0), beta=0.5),
}


@pytest.mark.parametrize("loss_of", WAITING.values(), ids=WAITING)
@pytest.mark.parametrize("trouble", ["no patience and no lag", "reverse order"])
def test_a_wait_that_gives_up_changes_no_bit(loss_of, trouble, monkeypatch, request):
    logits = randn(4, 40003)
    expected, failed, written = step_and_state(monkeypatch, loss_of, logits)
    assert torch.equal(written, expected[1]) != failed and (not failed or "PTXRUN_ORDER" in os.environ)
    if trouble == "reverse order":
        request.getfixturevalue("reversed_programs")
    else:
        monkeypatch.setattr(tiling, "lag_of", lambda *arguments: 0)
    monkeypatch.setattr(tiling, "PATIENCE", 3 if trouble == "reverse order" else 0)
    triton_internals.launchers.clear()
    found, failed, written = step_and_state(monkeypatch, loss_of, logits)
    assert all(map(torch.equal, found, expected))
    assert oracle.DEVICE == "cuda" or (failed and not torch.equal(written, expected[1]))


@pytest.mark.skipif(not INTERPRETED, reason="counts the interpreter's calls")
def test_after_one_program_gives_up_no_other_waits(reversed_programs, monkeypatch):
    polls, poll = [], board.poll
    monkeypatch.setattr(board, "poll", lambda *arguments: polls.append(1) or poll(*arguments))
    monkeypatch.setattr(tiling, "PATIENCE", 200)
    cross_entropy(leaf(randn(8, 40003)), labels(8, 40003))
    assert 200 < len(polls) < 300


def test_a_board_never_shows_an_earlier_call(reversed_programs, monkeypatch):
    """The allocator hands out the same memory again."""
    monkeypatch.setattr(tiling, "PATIENCE", 3)
    board_memory, empty = {}, torch.Tensor.new_empty

    def reused(tensor, size, **options):
        return (
            board_memory.setdefault(size, empty(tensor, size, **options).zero_())
            if options.get("dtype") == torch.int64
            else empty(tensor, size, **options)
        )

    monkeypatch.setattr(torch.Tensor, "new_empty", reused)
    for _ in range(2):
        check_cross_entropy(randn(4, 40003), labels(4, 40003))
    assert board_memory


@pytest.mark.skipif(INTERPRETED, reason="the interpreter is not thread-safe")
def test_threads_with_different_upstream_gradients():
    logits, target, upstreams = randn(3, V), labels(3, V), [0.5, 2.0, 0.5, 3.0] * 4
    expected = {upstream: gradient_at(upstream, logits, target)[1] for upstream in set(upstreams)}
    with ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda upstream: gradient_at(upstream, logits, target)[1], upstreams)
    assert all(torch.equal(each, expected[upstream]) for each, upstream in zip(found, upstreams, strict=True))


def test_upstream_gradient_off_alignment():
    logits, target = leaf(randn(3, V)), labels(3, V)
    losses = torch.stack([cross_entropy(logits, target) for _ in range(2)])
    losses.backward(oracle.tensor([0.0, 0.3]))
    assert torch.equal(logits.grad, gradient_at(0.3, logits, target)[1])


@pytest.mark.parametrize("reduce", [torch.sum, lambda x: (x * torch.arange(6, device=x.device)).sum()])
def test_per_token_upstream(reduce):
    logits, target = leaf(randn(6, V)), labels(6, V)
    target[0], exact = -100, oracle.double(logits)
    reduce(cross_entropy(logits, target, reduction="none")).backward()
    reduce(F.cross_entropy(exact, target, reduction="none")).backward()
    oracle.assert_gradient(logits.grad, exact.grad)


@pytest.mark.parametrize("upstream", [1.0, 3.0])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_backward_twice(upstream, reduction):
    logits, target = leaf(randn(3, V)), labels(3, V)
    loss = cross_entropy(logits, target, reduction=reduction).sum() * upstream
    (first,) = torch.autograd.grad(loss, logits, retain_graph=True)
    kept = first.clone()
    first.fill_(7)
    (second,) = torch.autograd.grad(loss, logits)
    assert torch.equal(kept, second) and (first == 7).all()


def test_logits_are_untouched_and_usable_by_a_second_loss():
    x, target = leaf(randn(3, V)), labels(3, V)
    exact = oracle.double(x)
    for loss_of, source in ((cross_entropy, x), (F.cross_entropy, exact)):
        logits = source.tanh()
        (loss_of(logits, target) + logits.square().mean()).backward()
        assert torch.equal(logits, source.tanh())
    oracle.assert_gradient(x.grad, exact.grad)


def test_changing_the_logits_before_backward_raises():
    logits = leaf(randn(3, V)) * 1
    loss = cross_entropy(logits, labels(3, V))
    logits.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("classes", [37, V, 70001])
def test_inplace_writes_the_gradient_over_the_logits_in_backward(classes):
    x, target = leaf(randn(4, classes, dtype=torch.bfloat16)), labels(4, classes, 0.25)
    logits, exact = x.clone(), oracle.double(x)
    loss = cross_entropy(logits, target, inplace=True)
    assert torch.equal(logits, x)
    (gradient,) = torch.autograd.grad(loss * 0.5, logits)
    (F.cross_entropy(exact, target) * 0.5).backward()
    assert gradient.data_ptr() == logits.data_ptr()
    oracle.assert_gradient(gradient, exact.grad)


def test_inplace_on_a_view_leaves_the_rest_alone():
    whole, target = randn(2, 4, V + 3), labels((2, 3), V)
    before = whole.clone()
    check_cross_entropy(whole[:, :-1, 1:-2].transpose(1, 2), target, inplace=True)
    whole[:, :-1, 1:-2] = before[:, :-1, 1:-2]
    assert torch.equal(whole, before)


def test_inplace_raises_where_the_logits_are_needed_later():
    loss = cross_entropy(leaf(randn(3, V)).tanh(), labels(3, V), inplace=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inplace_is_declined_where_it_could_go_wrong_unseen():
    x, target = leaf(randn(3, V)), labels(3, V)
    exact = oracle.double(x)
    checkpoint(lambda x: cross_entropy(x.tanh(), target, inplace=True), x, use_reentrant=False).backward()
    F.cross_entropy(exact.tanh(), target).backward()
    oracle.assert_gradient(x.grad, exact.grad)
    check_cross_entropy(randn(1, V).expand(3, V), target, inplace=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_frees_each_chunk(reentrant, monkeypatch):
    from crossent_triton.logits import speculative

    hidden, head, target = leaf(randn(16, 8, scale=0.5)), leaf(randn(V, 8)), labels(16, V)
    storages, allocate = [], speculative.gradient_like

    def watched(tensor):
        storages.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(speculative, "gradient_like", lambda *args, **kwargs: watched(allocate(*args, **kwargs)))

    def chunk_loss(hidden, head, target):
        return cross_entropy(watched(hidden @ head.t()), target, reduction="sum")

    chunks = zip(hidden.chunk(8), target.chunk(8), strict=True)
    loss = sum(checkpoint(chunk_loss, h, head, t, use_reentrant=reentrant) for h, t in chunks)
    gc.collect()
    assert len(storages) == 8 and not any(storage() for storage in storages)
    loss.backward()
    exact = oracle.double(head)
    F.cross_entropy(hidden.detach().double() @ exact.t(), target, reduction="sum").backward()
    assert oracle.relative_error(head.grad, exact.grad) < 1e-5


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_second_derivative_is_right(reduction):
    logits, target = leaf(randn(3, V)), labels(3, V)
    exact = oracle.double(logits)
    for loss_of, x in ((cross_entropy, logits), (F.cross_entropy, exact)):
        loss = loss_of(x, target, reduction=reduction).sum()
        (gradient,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + gradient.square().sum()).backward()
    oracle.assert_gradient(logits.grad, exact.grad)
