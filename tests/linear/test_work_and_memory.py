"""What PyTorch's profiler can count on any machine: matmul flops, peak memory, copies and host reads."""

import re

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import crossent_triton as ct
from bench.measure import peak_bytes
from crossent_triton.linear import routes

from ..oracle import DEVICE, labels, leaf, randn

pytestmark = pytest.mark.host
H, V = 64, 1003


def events_of(call, **options):
    with profile(activities=[ProfilerActivity.CPU], **options) as recorded:
        call()
    return recorded.events()


def linear_step(
    tokens,
    ignored=0.0,
    trainable=True,
    dtype=torch.float32,
    hidden=H,
    classes=V,
    stats=False,
    teacher=0,
    several=0,
    **options,
):
    states, head = (
        leaf(randn(tokens, hidden, dtype=dtype)),
        randn(classes, hidden, dtype=dtype).requires_grad_(trainable),
    )
    target = labels((tokens, several) if several else tokens, classes, ignored)
    function, arguments = ct.linear_token_stats if stats else ct.linear_cross_entropy, (target,)
    if teacher:
        function, arguments = (
            ct.linear_divergence,
            (randn(tokens, teacher, dtype=dtype), randn(classes, teacher, dtype=dtype)),
        )
        options["mask"] = target >= 0

    def step():
        result = function(states, head, *arguments, **options)
        if torch.is_grad_enabled():
            torch.autograd.grad(
                sum(each.sum() for each in result[:3:2] if each is not None) if stats else result.sum(),
                [states, head][: 1 + trainable],
            )

    # The results, the one fp32 [N, H] buffer, and the allocator's rounding of small tensors on a GPU.
    step.allowance = (
        states.nbytes + trainable * head.nbytes + 4 * states.numel() + 8 * tokens + 16384 * (DEVICE == "cuda")
    )
    return step


def matmul_flops(step):
    """As the library ran them, which must be what `FlopCounterMode` is told."""
    ran = sum(event.flops for event in events_of(step, with_flops=True) if event.name in ("aten::mm", "aten::addmm"))
    with FlopCounterMode(display=False) as counter:
        step()
    assert counter.get_total_flops() == ran
    return ran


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


@pytest.mark.parametrize(
    ("case", "student"),
    [({}, 3), ({"trainable": False}, 2), ({"beta": 0.5, "ignored": 0.5}, 3), ({"reduction": "none"}, 4)],
    ids=str,
)
def test_divergence_flops(case, student, backend):
    teachers = 2 if student == 4 else 1
    expected = 2 * 600 * V * (student * H + teachers * 24) * (1 - case.get("ignored", 0))
    assert matmul_flops(linear_step(600, teacher=24, **case)) == expected


def test_the_epilogues_flops_are_counted_also_on_fake_tensors(launches):
    step = linear_step(100, ignored=0.5, dtype=torch.bfloat16)
    with FlopCounterMode(display=False) as counter:
        step()
    assert counter.get_total_flops() == 6 * 50 * H * V
    hidden, head = (
        torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta", requires_grad=True) for rows in (8192, 128256)
    )
    with FlopCounterMode(display=False) as counter:
        ct.linear_cross_entropy(hidden, head, torch.empty(8192, dtype=torch.int64, device="meta")).backward()
    assert counter.get_total_flops() == 6 * 8192 * 4096 * 128256


def least_budget(**case):
    with pytest.raises(ValueError, match="at least") as error:
        linear_step(**case, max_workspace_bytes=1)()
    return int(re.search(r"at least (\d+)", str(error.value))[1])


@pytest.mark.parametrize("multiple", [1, 4, 30])
@pytest.mark.parametrize(
    "case",
    [
        {"dtype": torch.bfloat16, "ignored": 0.1},
        {"dtype": torch.float16, "reduction": "none", "logits_dtype": torch.float32, "softcap": 30.0},
        {"stats": True, "entropy": True, "argmax": True},
        {"autocast": True, "label_smoothing": 0.1},
        {"autocast": True, "stats": True, "entropy": True},
        {"dtype": torch.bfloat16, "stats": True, "several": 8},
        {"dtype": torch.bfloat16, "backward_dtype": torch.float8_e4m3fn},
        {"dtype": torch.bfloat16, "teacher": 40, "beta": 0.5, "ignored": 0.1},
    ],
    ids=["bf16", "fp16", "stats", "autocast", "entropy", "several", "fp8", "mixture"],
)
def test_the_budget_is_held(case, multiple, backend):
    case = {"tokens": 40 if "teacher" in case else 200, "classes": 403 if multiple == 1 else 1003, **case}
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


def test_without_gradients_the_epilogue_stores_no_logits(launches):
    step = torch.no_grad()(linear_step(256, dtype=torch.bfloat16, classes=20000))
    assert not routes.has_epilogue(torch.device(DEVICE)) or peak_bytes(step) < 256 * 20000 / 8


def test_the_linear_head_reads_the_device_once(launches):
    names = [event.name for event in events_of(linear_step(100, ignored=0.5))]
    assert names.count("aten::nonzero") == 1 and "aten::_local_scalar_dense" not in names
