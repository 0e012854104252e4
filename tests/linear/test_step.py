"""The shape of a step: one plan, which goes from forward to backward however PyTorch runs each of them."""

import contextlib
import inspect
from pathlib import Path

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import crossent_triton as ct
from crossent_triton.kernels.triton_internals import Launcher
from crossent_triton.linear import planner, planning

from .. import oracle
from ..core.test_pytorch_modes import Calls
from ..oracle import labels, leaf, randn
from .plans import STRATEGY_NAMES, force, has_epilogue

pytestmark = pytest.mark.host
each_strategy = pytest.mark.parametrize("strategy", STRATEGY_NAMES)


def operands(dtype=torch.bfloat16):
    return leaf(randn(70, 16, dtype=dtype)), leaf(randn(300, 16, dtype=dtype)), labels(70, 300, ignored=0.2)


def counted(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(arguments) or function(*arguments))
    return calls


@each_strategy
@pytest.mark.parametrize("mode", [contextlib.nullcontext, Calls], ids=["eager", "custom operators"])
def test_backward_plans_nothing(strategy, mode, launches, monkeypatch):
    force(monkeypatch, strategy)
    problems, schedules = counted(monkeypatch, planning, "problem_of"), counted(monkeypatch, planner, "choose")
    with mode():
        loss = ct.linear_cross_entropy(*operands())
        after_forward = len(problems), len(schedules)
        loss.backward()
    # Tracing asks once more, for the strategy alone.
    assert (len(problems), len(schedules)) == after_forward == (1, 1 if mode is contextlib.nullcontext else 2)


def test_the_way_to_the_matmul_is_the_one_that_the_package_describes(launches, monkeypatch):
    if not has_epilogue():
        pytest.skip("this GPU takes the library route")
    package, ways, launch = Path(ct.__file__).parent, [], Launcher.__call__

    def noting(self, *arguments):
        if self.kernel.__name__ == "head_kernel":
            ours = [frame for frame in inspect.stack(0) if Path(frame.filename).is_relative_to(package)]
            ways.append([frame.function for frame in reversed(ours)])
        launch(self, *arguments)

    monkeypatch.setattr(Launcher, "__call__", noting)
    ct.linear_cross_entropy(*operands())
    assert ways == [
        ["linear_cross_entropy", "score_head", "run", "forward", "forward", "statistics", "matmul", "launch"]
    ]


@each_strategy
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_traced_backward_follows_the_plan_of_an_eager_forward(strategy, dtype, launches, monkeypatch):
    force(monkeypatch, strategy)
    hidden, head, target = operands(dtype)
    loss = ct.linear_cross_entropy(hidden, head, target)
    eager = torch.autograd.grad(loss, (hidden, head), retain_graph=True)
    with FlopCounterMode(display=False) as counter:
        traced = torch.autograd.grad(loss, (hidden, head))
    matmuls = {"keep": 2, "gradient_in_forward": 0, "recompute": 3}[strategy]
    assert counter.get_total_flops() == matmuls * 2 * int((target >= 0).sum()) * head.numel()
    assert all(map(torch.equal, eager, traced))


@each_strategy
@pytest.mark.parametrize("traced_for", [(False, False), (True, False), (True, True)], ids=str)
@pytest.mark.parametrize("run_for", [(False, True), (True, False), (True, True)], ids=str)
def test_a_graph_gives_other_gradients_than_it_was_traced_for(strategy, traced_for, run_for, launches, monkeypatch):
    force(monkeypatch, strategy)
    *matrices, target = operands()

    def needing(flags):
        return [each.detach().requires_grad_(flag) for each, flag in zip(matrices, flags, strict=True)]

    graph = make_fx(lambda *tensors: ct.linear_cross_entropy(*tensors))(*needing(traced_for), target)
    ours, exact = needing(run_for), [leaf(each.detach().double()) for each in matrices]
    loss = graph(*ours, target)
    with FlopCounterMode(display=False) as counter:
        loss.backward()
    if strategy == "keep" and any(traced_for):  # the logits are not made again
        assert counter.get_total_flops() == sum(run_for) * 2 * int((target >= 0).sum()) * matrices[1].numel()
    oracle.linear_cross_entropy(*exact, target).backward()
    for matrix, expected in zip(ours, exact, strict=True):
        assert not matrix.requires_grad or oracle.relative_error(matrix.grad, expected.grad) < 5e-3


@pytest.mark.compiled
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}], ids=str)
def test_a_second_step_launches_only_machine_code_that_is_bound(options, launches, monkeypatch):
    arguments = operands()
    ct.linear_cross_entropy(*arguments, **options).backward()
    unbound = counted(monkeypatch, Launcher, "unbound")
    ct.linear_cross_entropy(*arguments, **options).backward()
    assert [launcher.kernel.__name__ for launcher, *_ in unbound] == []
