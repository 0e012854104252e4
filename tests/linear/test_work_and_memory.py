"""What PyTorch's profiler can count on any machine: matmul flops, peak memory, copies and host reads."""

import functools
import gc
import re

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from torch.utils.flop_counter import FlopCounterMode

import crossent_triton as ct
from bench.measure import peak_bytes
from crossent_triton.linear import planner

from ..conftest import INTERPRETED
from ..oracle import DEVICE, labels, leaf, randn
from .plans import has_epilogue

pytestmark = pytest.mark.host
H, V = 64, 1003


@pytest.fixture(autouse=True)
def without_the_interpreters_garbage(monkeypatch):
    """The interpreter leaves a launch's tensors in reference cycles, which add to a peak until collected."""
    if INTERPRETED:
        from triton.runtime.interpreter import GridExecutor

        launch = GridExecutor.__call__

        def launch_and_collect(*arguments, **options):
            gc.disable()  # so that the cycles stay in the youngest generation, which is quick to collect
            try:
                launch(*arguments, **options)
            finally:
                gc.collect(0)
                gc.enable()

        monkeypatch.setattr(GridExecutor, "__call__", launch_and_collect)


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
    top=0,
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
        if options.pop("stored", False):
            arguments = (randn(tokens, classes, dtype=dtype),)
    if top:
        function, arguments = lambda *given, **keywords: ct.linear_topk(*given, **keywords).log_probs, (top,)
    if teacher or top:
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
        states.nbytes
        + trainable * head.nbytes
        + 4 * states.numel()
        + (8 + 12 * top) * tokens
        + 16384 * (DEVICE == "cuda")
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
        ({"top": 4, "ignored": 0.75}, 1.5),
        ({"teacher": 1, "stored": True, "ignored": 0.75}, 1.5),
    ],
    ids=str,
)
def test_matmul_flops(tokens, case, expected, backend):
    assert matmul_flops(linear_step(tokens, **case)) == expected * tokens * H * V


def test_no_grad_and_tight_budgets(backend):
    assert matmul_flops(torch.no_grad()(linear_step(600))) == 2 * 600 * H * V
    assert matmul_flops(torch.no_grad()(linear_step(600, top=64))) == 2 * 600 * H * V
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


def minimum_in_the_error(step):
    with pytest.raises(ValueError, match="at least") as error:
        step()
    return int(re.search(r"at least (\d+)", str(error.value))[1])


def least_budget(**case):
    return minimum_in_the_error(linear_step(**case, max_workspace_bytes=1))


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
        {"dtype": torch.bfloat16, "teacher": 1, "stored": True, "ignored": 0.1},
        {"dtype": torch.bfloat16, "top": 100, "tokens": 24, "classes": 5003},
    ],
    ids=["bf16", "fp16", "stats", "autocast", "entropy", "several", "fp8", "mixture", "stored", "top"],
)
def test_the_budget_is_held(case, multiple, backend):
    case = {"tokens": 40 if "teacher" in case else 200, "classes": 403 if multiple == 1 else 1003, **case}
    with torch.autocast(DEVICE, torch.bfloat16, enabled=case.pop("autocast", False)):
        budget = least_budget(**case) * multiple
        step = linear_step(**case, max_workspace_bytes=budget)
        if DEVICE == "cuda":
            step()  # cuBLAS takes its own workspace once
        assert peak_bytes(step) <= budget + step.allowance


@pytest.mark.parametrize("case", [{"top": 8}, {"teacher": 1, "stored": True, "ignored": 0.1}], ids=["top", "stored"])
def test_the_budget_is_held_by_tiles_too_large_for_any_slack_to_cover(case, monkeypatch):
    """Which are the temporaries of the plain path's selection, and the copy of a teacher's rows."""
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    for module in ("core.plain", "linear.costs"):
        monkeypatch.setattr(f"crossent_triton.{module}.SLAB", 2**14)
    step = torch.no_grad()(linear_step(601, hidden=8, classes=4001, max_workspace_bytes=12_000_000, **case))
    step()  # cuBLAS takes its own workspace once
    assert peak_bytes(step) <= 12_000_000 + 601 * 128


def sliced_tokens(*shape):
    """Of which no two dimensions of tokens can be flattened without a copy."""
    return randn(*[size + 1 for size in shape[:-1]], shape[-1])[(slice(1, None),) * (len(shape) - 1)]


# Each is several times the budget, or would make something that is.
LARGE_ARGUMENTS = {
    "padded head": lambda: {"linear_weight": randn(128000, H), "vocab_size": V},
    "sliced probabilities": lambda: {"target": sliced_tokens(4, 6, 30, V).abs_()},
    "transposed probabilities": lambda: {
        "target": randn(2000, 4, 6, 30).abs_().movedim(0, -1),
        "linear_weight": randn(2000, H),
    },
    "sliced hidden states": lambda: {"input": sliced_tokens(4, 6, 30, 2048), "linear_weight": randn(8, 2048)},
    "strided head": lambda: {"input": randn(8, 256), "linear_weight": randn(8000, 512)[:, ::2]},
    "strided vectors": lambda: {
        "input": randn(1, 1),
        "linear_weight": randn(200_000, 1),
        "linear_bias": randn(400_000)[::2],
        "weight": randn(400_000)[::2],
    },
}


@pytest.mark.parametrize("case", LARGE_ARGUMENTS)
def test_the_budget_is_held_however_the_arguments_lie(case, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch" if INTERPRETED else "triton")  # it would take many small tiles
    arguments = {"input": randn(4, 6, 30, H), "linear_weight": randn(V, H), **LARGE_ARGUMENTS[case]()}
    hidden, head = arguments["input"].requires_grad_(), arguments["linear_weight"].requires_grad_()
    arguments.setdefault("target", labels(hidden.shape[:-1], 8))

    def step(budget):
        torch.autograd.grad(ct.linear_cross_entropy(**arguments, max_workspace_bytes=budget), (hidden, head))

    least = minimum_in_the_error(lambda: step(1))
    for budget in (least * 5 // 4, least * 3, 2**24):  # the last has room for another strategy
        step(budget)  # cuBLAS takes its own workspace once
        allowance = 2 * hidden.nbytes + head.nbytes + 16384 * (DEVICE == "cuda")
        assert peak_bytes(lambda budget=budget: step(budget)) <= budget + allowance


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("tokens", [3, 100])
def test_the_minimum_depends_on_shapes_and_options_alone(tokens, dtype, backend):
    def loss_of(hidden, head, target, budget):
        return ct.linear_cross_entropy(hidden, head, target, max_workspace_bytes=budget)

    torch.compiler.reset()
    compiled = torch.compile(loss_of, backend="aot_eager", fullgraph=True)
    hidden, head, target = leaf(randn(tokens, H, dtype=dtype)), leaf(randn(70, H, dtype=dtype)), labels(tokens, 70)
    least = minimum_in_the_error(lambda: loss_of(hidden, head, target, 1))
    for function, *arguments in (
        (loss_of, hidden, head, labels(tokens, 70, ignored=1 / tokens)),
        (loss_of, hidden, head, labels(tokens, 70, ignored=0.7)),
        (loss_of, hidden.t().contiguous().t(), head.t().contiguous().t(), target),
        (compiled, hidden, head, target),
    ):
        function(*arguments, least).backward()
        assert minimum_in_the_error(functools.partial(function, *arguments, least - 1)) == least


@pytest.mark.parametrize("budget", [None, 2**24])
def test_a_new_batch_length_finds_its_plan_in_the_cache(budget, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    misses = []
    for tokens in range(2050, 2060):
        linear_step(tokens, ignored=0.25, hidden=8, classes=16, max_workspace_bytes=budget)()
        misses.append((planner.choose.cache_info().misses, planner.least_workspace.cache_info().misses))
    assert misses[0] == misses[-1]


def test_a_shift_past_the_end_allocates_nothing_of_its_size(monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    assert peak_bytes(linear_step(16, shift=50_000_000)) == peak_bytes(linear_step(16, shift=16))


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
    assert not has_epilogue() or peak_bytes(step) < 256 * 20000 / 8


def test_the_linear_head_reads_the_device_once(launches):
    names = [event.name for event in events_of(linear_step(100, ignored=0.5))]
    assert names.count("aten::nonzero") == 1 and "aten::_local_scalar_dense" not in names
