"""What PyTorch's profiler can count on any machine: matmul flops, peak memory, copies and host reads."""

import re

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import crossent_triton as ct
from bench.measure import peak_bytes

from ..oracle import DEVICE, labels, leaf, randn

pytestmark = pytest.mark.host
H, V = 64, 1003


def events_of(call, **options):
    with profile(activities=[ProfilerActivity.CPU], **options) as recorded:
        call()
    return recorded.events()


def linear_step(tokens, ignored=0.0, trainable=True, dtype=torch.float32, hidden=H, classes=V, stats=False, **options):
    states, head = (
        leaf(randn(tokens, hidden, dtype=dtype)),
        randn(classes, hidden, dtype=dtype).requires_grad_(trainable),
    )
    target = labels(tokens, classes, ignored)

    def step():
        function = ct.linear_token_stats if stats else ct.linear_cross_entropy
        result = function(states, head, target, **options)
        if torch.is_grad_enabled():
            torch.autograd.grad((result.log_probs if stats else result).sum(), [states, head][: 1 + trainable])

    # The results, the one fp32 [N, H] buffer, and the allocator's rounding of small tensors on a GPU.
    step.allowance = (
        states.nbytes + trainable * head.nbytes + 4 * states.numel() + 8 * tokens + 16384 * (DEVICE == "cuda")
    )
    return step


def matmul_flops(step):
    return sum(event.flops for event in events_of(step, with_flops=True) if event.name in ("aten::mm", "aten::addmm"))


@pytest.mark.parametrize("tokens", [600, 6000])
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, 6),
        ({"reduction": "sum", "ignored": 0.75}, 1.5),
        ({"trainable": False}, 4),
        ({"trainable": False, "reduction": "none", "ignored": 0.5}, 2),
        ({"trainable": False, "stats": True}, 4),
    ],
    ids=str,
)
def test_matmul_flops(tokens, case, expected, backend):
    assert matmul_flops(linear_step(tokens, **case)) == expected * tokens * H * V


def test_no_grad_and_tight_budgets(backend):
    assert matmul_flops(torch.no_grad()(linear_step(600))) == 2 * 600 * H * V
    assert matmul_flops(linear_step(600, max_workspace_bytes=least_budget(tokens=600) * 3 // 2)) == 8 * 600 * H * V


def least_budget(**case):
    with pytest.raises(ValueError, match="at least") as error:
        linear_step(**case, max_workspace_bytes=1)()
    return int(re.search(r"at least (\d+)", str(error.value))[1])


@pytest.mark.parametrize("multiple", [1, 3, 10, 40])
@pytest.mark.parametrize(
    "case",
    [
        {"dtype": torch.bfloat16, "ignored": 0.1},
        {"dtype": torch.float16, "reduction": "none", "logits_dtype": torch.float32, "softcap": 30.0},
        {"stats": True, "entropy": True, "argmax": True},
        {"autocast": True, "label_smoothing": 0.1},
    ],
    ids=["bf16", "fp16", "stats", "autocast"],
)
def test_the_budget_is_held(case, multiple, backend):
    case = {"tokens": 200, "classes": 403 if multiple == 1 else 2003, **case}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=case.pop("autocast", False)):
        budget = least_budget(**case) * multiple
        step = linear_step(**case, max_workspace_bytes=budget)
        if DEVICE == "cuda":
            step()  # cuBLAS takes its own workspace once
        assert peak_bytes(step) <= budget + step.allowance


@pytest.mark.parametrize("autocast", [False, True])
def test_a_frozen_head_and_no_grad_allocate_nothing_of_its_size(autocast, launches):
    hidden, classes = 256, 100_003
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        for step in (
            linear_step(8, trainable=False, hidden=hidden, classes=classes),
            torch.no_grad()(linear_step(8, hidden=hidden, classes=classes)),
        ):
            if DEVICE == "cuda":
                step()  # cuBLAS takes its own workspace once
            assert peak_bytes(step) < hidden * classes


@pytest.mark.parametrize(("options", "buffers"), [({}, 1), ({"reduction": "none"}, 1), ({"inplace": True}, 0)], ids=str)
def test_logits_step_allocates_the_gradient_at_most_and_leaves_the_rest_to_the_kernels(options, buffers, launches):
    logits, target = randn(2, 5, 50257, dtype=torch.bfloat16)[:, :-1].transpose(1, 2), labels((2, 4), 50257)

    def step():
        x = leaf(logits)
        torch.autograd.grad(ct.cross_entropy(x, target, **options).sum() / 4, x)

    slack = 16384
    assert peak_bytes(step) <= buffers * logits.nbytes + slack
    assert peak_bytes(torch.no_grad()(lambda: ct.cross_entropy(logits, target, **options))) <= slack
    launches.clear()
    names = {event.name for event in events_of(step)}
    assert len(launches) <= 4
    assert not {"aten::item", "aten::_local_scalar_dense", "aten::nonzero"} & names


def test_a_leaf_takes_the_gradient_without_a_copy(launches):
    logits, target = leaf(randn(4, 50257)), labels(4, 50257)
    assert peak_bytes(lambda: ct.cross_entropy(logits, target).backward()) <= logits.nbytes + 16384


def test_the_linear_head_reads_the_device_once(launches):
    names = [event.name for event in events_of(linear_step(100, ignored=0.5))]
    assert names.count("aten::nonzero") == 1 and "aten::_local_scalar_dense" not in names
