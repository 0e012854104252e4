"""Checks of a vocabulary split over a process group. All ranks draw the same problem, and compare with one process."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist

import crossent_triton as ct
from bench.inputs import like_a_language_model
from bench.measure import peak_bytes
from crossent_triton.linear import cards, planner, planning, traced

from .. import oracle
from ..core.test_pytorch_modes import Calls
from ..linear.plans import STRATEGY_NAMES, always_sample, force
from ..linear.test_topk import exact_operands
from ..oracle import DEVICE, labels, leaf, randn, relative_error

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


def check_linear(
    widths, tokens=70, frozen=False, budget=None, dtype=torch.float32, tolerance=1e-5, far_behind=False, **options
):
    mine, classes = shard(widths), sum(widths)
    hidden, head, bias = (randn(*shape, scale=0.5, dtype=dtype) for shape in ((tokens, 8), (classes, 8), (classes,)))
    target, weight, upstream = labels(tokens, classes, 0.05), randn(classes).abs(), randn(tokens)
    weight[0] *= 100  # on one rank alone
    if far_behind:
        hidden[0], target[0] = head[1] * -200, 1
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


def linear():
    check_linear(uneven(37), **OPTIONS)
    check_linear(uneven(37), reduction="none")
    check_linear(uneven(150), budget=260_000, **OPTIONS)
    with pytest.MonkeyPatch.context() as patch:
        force(patch, "gradient_in_forward")
        check_linear(uneven(37), **OPTIONS)
        check_linear(uneven(37), frozen=True, reduction="none")
        check_linear(uneven(37), dtype=torch.float16, tolerance=2e-3)


def plain_path():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CROSSENT_BACKEND", "torch")
        check_logits(uneven(37), **OPTIONS)
        check_logits([9, 0], **OPTIONS)
        check_linear(uneven(37), **OPTIONS)
        check_picks(uneven(37), torch.float32)
        check_divergence(uneven(37), 0.3)
        top_classes()
    return "plain"


def epilogue():
    """In bf16. One token's label is so far behind that every shard overflows, and the owner's factor underflows."""
    options = {"dtype": torch.bfloat16, "tolerance": 5e-3, "softcap": 300.0, "z_loss": 0.01}
    for strategy in STRATEGY_NAMES:
        with pytest.MonkeyPatch.context() as patch:
            force(patch, strategy)
            check_linear(uneven(137), far_behind=True, **options)
    check_picks(uneven(137), torch.bfloat16)
    with pytest.MonkeyPatch.context() as patch:  # the library route keeps a gradient instead
        patch.setenv("CROSSENT_ROUTE", "library")
        force(patch, "keep")
        check_linear(uneven(137), far_behind=True, **options)
        check_picks(uneven(137), torch.bfloat16)


def check_picks(widths, dtype):
    mine, classes, place = shard(widths), sum(widths) - 7, {"process_group": dist.group.WORLD}
    hidden, head = randn(9, 8, dtype=dtype), randn(sum(widths), 8, dtype=dtype, scale=0.5)
    target, support, upstream = labels((9, 3), classes, 0.3), labels((9, 5), classes, 0.2, -1), randn(9, 3)
    support[:, :3] = target.clamp(min=-1)
    ours, exact = (leaf(hidden), leaf(head[mine])), (oracle.double(hidden), oracle.double(head))
    expected = oracle.picked_log_probs(exact[0] @ exact[1][:classes].t(), target, support)
    found = ct.linear_token_stats(*ours, target, support=support, vocab_size=classes, **place).log_probs
    oracle.assert_value(found, expected)
    found.backward(upstream)
    expected.backward(upstream.double())
    assert relative_error(ours[0].grad, exact[0].grad) < 5e-3
    assert (ours[1].grad - exact[1].grad[mine]).norm() < 5e-3 * exact[1].grad.norm()
    logits = hidden.float() @ head.float().t()
    found = ct.token_stats(logits[:, mine], target, **place).log_probs
    oracle.assert_value(found, oracle.picked_log_probs(logits.double(), target))


def check_topk(widths, k, dtype=torch.float32, reverse=False):
    """With `reverse`, the last rank has the first classes."""
    mine, classes = shard(widths), sum(widths)
    mine = slice(classes - mine.stop, classes - mine.start) if reverse else mine
    hidden, head, bias = exact_operands((20,), classes, dtype=dtype)
    bias[k // 2 :: 2 if classes > 2 * k else 1] = -torch.inf  # which must still come before a shard's padding
    ours, exact = (leaf(hidden), leaf(head[mine])), (oracle.double(hidden), oracle.double(head))
    mask, upstream = labels(20, 4) > 0, randn(20, k)
    place = {"process_group": dist.group.WORLD, "vocab_start": mine.start}
    top = ct.linear_topk(*ours, k, linear_bias=bias[mine], mask=mask, **place)
    log_probs, indices = oracle.topk(exact[0] @ exact[1].t() + bias, k, mask)
    assert torch.equal(top.indices, indices)
    oracle.assert_value(top.log_probs, log_probs)
    top.log_probs.backward(upstream := upstream * log_probs.isfinite())
    log_probs.backward(upstream.double())
    assert relative_error(ours[0].grad, exact[0].grad) < 5e-3
    assert (ours[1].grad - exact[1].grad[mine]).norm() < 5e-3 * exact[1].grad.norm()


def top_classes():
    check_topk(uneven(137), 9, torch.bfloat16, reverse=True)
    check_topk([3, *[0] * (dist.get_world_size() - 2), 9], 10)


def check_divergence(widths, beta, stored=False):
    mine, classes = shard(widths), sum(widths)
    hidden, head, teacher_hidden, teacher_head = (
        randn(70, 8),
        randn(classes, 8, scale=0.4),
        randn(70, 4),
        randn(classes, 4),
    )
    shared = {"beta": beta, "target": labels(70, classes, 0.2), "target_weight": 0.5, "temperature": 2.0}
    ours, exact = (leaf(hidden), leaf(head[mine])), (oracle.double(hidden), oracle.double(head))
    teacher_logits = teacher_hidden @ teacher_head.t()
    teacher = (teacher_logits[:, mine],) if stored else (teacher_hidden, teacher_head[mine])
    loss = ct.linear_divergence(*ours, *teacher, process_group=dist.group.WORLD, **shared)
    expected = oracle.divergence(exact[0] @ exact[1].t(), teacher_logits.double(), **shared)
    oracle.assert_value(loss, expected)
    loss.backward()
    expected.backward()
    assert (
        relative_error(ours[0].grad, exact[0].grad) < 1e-5 and relative_error(ours[1].grad, exact[1].grad[mine]) < 1e-5
    )


def divergences():
    check_divergence(uneven(137), 0.3, stored=True)
    for beta in (0.0, 1.0, 0.3):
        check_divergence(uneven(137), beta)
        with pytest.MonkeyPatch.context() as patch:
            force(patch, "recompute")
            check_divergence(uneven(137), beta)


def out_of_rank_order():
    whole, target, group = randn(5, 30), labels(5, 30), dist.group.WORLD
    whole[0, [3, 25]] = 20
    start = (20, 0)[dist.get_rank()]
    mine = whole[:, 20:] if start else whole[:, :20]
    loss, stats = ct.cross_entropy(mine, target, return_stats=True, process_group=group, vocab_start=start)
    oracle.assert_value(loss, oracle.cross_entropy(whole.double(), target))
    assert torch.equal(stats.argmax, whole.argmax(1))
    module = copy.deepcopy(ct.CrossEntropyLoss(process_group=group, vocab_start=start))
    assert module.process_group is group and module(mine, target) == loss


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
    greeting = 56
    for start in (mine.start, None):
        with recorded_collectives() as forward:
            loss = ct.cross_entropy(leaf(randn(130, 1201)[:, mine]), target, **{**place, "vocab_start": start})
        with recorded_collectives() as backward:
            loss.backward()
        assert (forward, backward) == ([greeting, 130 * 8], [])
    hidden, head = leaf(randn(130, 8)), leaf(randn(1201, 8)[mine])
    with pytest.MonkeyPatch.context() as patch, recorded_collectives() as sizes:
        force(patch, "gradient_in_forward")
        ct.linear_cross_entropy(hidden, head, target, **place).backward()
    assert sizes == [greeting, 64 * 8, 64 * 8, 2 * 8, 130 * 8]
    with recorded_collectives() as sizes:
        ct.linear_token_stats(hidden, head, target, **place).log_probs.sum().backward()
    assert sizes == [greeting, 130 * 8, 130 * 8]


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


def disagreements():
    """Every rank raises the same error, and the next collective still matches."""
    if DEVICE != "cpu":
        return "skipped"
    rank, hidden, head, good = dist.get_rank(), randn(2, 8), randn(5, 8), torch.tensor([0, 3])
    cases = [
        ({"target": torch.tensor([0, 10])}, IndexError, "out of bounds"),
        ({"target": torch.tensor([0, -1])}, IndexError, "out of bounds"),
        ({"target": torch.tensor([0, (3, 99)[rank]])}, ValueError, "same target"),
        ({"target": torch.tensor([0, (3, -100)[rank]])}, ValueError, "same target"),
        ({"target": torch.tensor(([3, 0], [0, 1])[rank])}, ValueError, "same target"),
        ({"token_weight": torch.tensor([1.0, 1 + rank])}, ValueError, "same token_weight"),
        ({"normalizer": torch.tensor(1 + rank)}, ValueError, "normalizer"),
        ({"vocab_start": 0}, ValueError, "overlap"),
        ({"vocab_start": 3 * rank}, ValueError, "overlap"),
        ({"vocab_start": 6 * rank}, ValueError, "gap"),
        ({"softcap": (None, 30.0)[rank]}, ValueError, "same options"),
        ({"softcap": (30.0, -1.0)[rank]}, ValueError, "on rank 1: softcap"),
        ({"weight": torch.ones(5 + rank)}, ValueError, "on rank 1: weight must have shape"),
        ({"target": (None, good)[rank]}, TypeError, "on rank 0: target"),
    ]
    for change, error, message in cases:
        arguments = {"target": good, "process_group": dist.group.WORLD, **change}
        with pytest.raises(error, match=message):
            ct.cross_entropy(hidden @ head.t(), **arguments)
        with pytest.raises(error, match=message):
            ct.linear_cross_entropy(hidden, head, **arguments)
    for change, error, message in [
        ({"target": torch.tensor([[0, 1], [3, (4, 99)[rank]]])}, ValueError, "same target"),
        ({"target": torch.tensor([[0, 1], [3, 99]])}, IndexError, "out of bounds"),
        ({"support": torch.tensor([[0, 1], [3, (4, -2)[rank]]])}, ValueError, "same target, mask and support"),
        ({"temperature": torch.tensor([1.0, rank])}, ValueError, "same token_weight, temperature"),
        ({"temperature": torch.tensor([1.0, 0.0])}, ValueError, "temperature must be positive"),
    ]:
        arguments = {"target": good, "process_group": dist.group.WORLD, **change}
        with pytest.raises(error, match=message):
            ct.token_stats(hidden @ head.t(), **arguments)
        with pytest.raises(error, match=message):
            ct.linear_token_stats(hidden, head, **arguments)
    with pytest.raises(ValueError, match="hidden sizes"):
        ct.linear_cross_entropy(hidden[:, rank:], head[:, rank:], good, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="dtypes"), torch.autocast(DEVICE, torch.bfloat16):
        ct.linear_cross_entropy(hidden, (head, head.bfloat16())[rank], good, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="freeze all shards or none"):
        ct.linear_cross_entropy(leaf(hidden), head.requires_grad_(rank == 0), good, process_group=dist.group.WORLD)
    with pytest.raises(ValueError, match="same tokens"):
        ct.cross_entropy(randn(1 + rank, 5), good[: 1 + rank], process_group=dist.group.WORLD)
    torch.manual_seed(0)
    check_logits([5, 5])


def harmless_differences():
    """Strides, integer dtypes and what ignored tokens hold may differ. The ranks cut the same tiles all the same."""
    mine, first = shard([40, 40]), dist.get_rank() == 0
    hidden, head, target, weights = randn(2, 129, 64, scale=0.3), randn(80, 64), labels((2, 128), 80), randn(2, 128)
    target[0, 0], weights[0, 0] = -100, dist.get_rank()
    hidden = hidden[:, 1:]
    expected = oracle.linear_cross_entropy(hidden.double(), head.double(), target, token_weight=weights)
    arguments = (
        (hidden.contiguous(), head[mine], target) if first else (hidden, head[mine].t().contiguous().t(), target.int())
    )
    choose, problems = planner.choose, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planner, "choose", lambda problem, *rest: problems.append(problem) or choose(problem, *rest))
        for budget in (None, 400_000):
            options = {"token_weight": weights, "max_workspace_bytes": budget, "process_group": dist.group.WORLD}
            oracle.assert_value(ct.linear_cross_entropy(*arguments, **options), expected)
    dist.all_gather_object(everyones := [None, None], problems)
    assert len(problems) == 2 and everyones[0] == everyones[1]


def sampled():
    """A label's rival is on the other rank and has nearly its row, so the ranks' gradients nearly cancel."""
    hidden, head, target = (each.detach() for each in like_a_language_model(200, 32, 500, 1.6))
    hidden, head = hidden.float(), torch.cat([head.float(), head + randn(500, 32, scale=0.01)])
    hidden[:, 1:] *= 3
    exact = [oracle.double(each) for each in (hidden, head)]
    target = (exact[0] @ exact[1].t()).argmax(1)
    oracle.linear_cross_entropy(*exact, target).backward()
    for widths in ([500, 500], [1000, 0]):
        mine = shard(widths)
        ours = leaf(hidden), leaf(head[mine])
        with pytest.MonkeyPatch.context() as patch:
            draws = always_sample(patch)
            ct.linear_cross_entropy(*ours, target, gradient_tolerance=0.03, process_group=dist.group.WORLD).backward()
        assert_same_on_every_rank(ours[0].grad)
        assert 0.005 < relative_error(ours[0].grad, exact[0].grad) < 0.0375
        assert mine.stop == mine.start or (
            relative_error(ours[1].grad, exact[1].grad[mine]) < 0.0375 and len(draws) == 2
        )


def different_cards():
    """One rank is short of memory and has no epilogue. Both plan for the lesser card, traced or not."""
    choose, problems, first = planner.choose, [], dist.get_rank() == 0
    small = cards.H200._replace(arch=100, tile_bytes=150_000, bandwidth=10**12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(planning, "card_of", lambda device: small if first else cards.H200)
        patch.setattr(planner, "choose", lambda problem, *rest: problems.append(problem) or choose(problem, *rest))
        check_linear(uneven(137), tokens=300, dtype=torch.bfloat16, tolerance=5e-3)
        patch.setattr(traced, "choose_strategy", lambda call: "keep" if first else "gradient_in_forward")
        with Calls():
            check_linear(uneven(137), dtype=torch.bfloat16, tolerance=5e-3)
    dist.all_gather_object(everyones := [None, None], problems)
    assert everyones[0] == everyones[1] and problems[0].card == small._replace(arch=90)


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


def gradient_contract():
    """Each rank keeps its share of the hidden states' gradient, and adds the head's into a buffer of its own."""
    mine, classes = shard(uneven(137)), sum(uneven(137))
    hidden, head = randn(70, 16, dtype=torch.bfloat16), randn(classes, 16, scale=0.2, dtype=torch.bfloat16)
    target, exact = labels(70, classes, 0.1), [oracle.double(each) for each in (hidden, head)]
    oracle.linear_cross_entropy(*exact, target).backward()
    for strategy, has_buffer in [(name, False) for name in STRATEGY_NAMES] + [("keep", True)]:
        ours, buffer = (leaf(hidden), leaf(head[mine])), torch.zeros_like(head[mine], dtype=torch.float32)
        options = {"process_group": dist.group.WORLD, "weight_grad": buffer if has_buffer else None}
        with pytest.MonkeyPatch.context() as patch:
            force(patch, strategy)
            ct.linear_cross_entropy(*ours, target, sum_input_grad=False, **options).backward()
        total = ours[0].grad.float()
        assert relative_error(total, exact[0].grad) > 0.1
        dist.all_reduce(total)
        assert relative_error(total, exact[0].grad) < 6e-3
        assert relative_error(buffer if has_buffer else ours[1].grad, exact[1].grad[mine]) < 6e-3
