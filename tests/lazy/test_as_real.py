"""Every operation that is not fused gives what it would have on real logits, with one warning."""

import copy
import ctypes
import gc
import io
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import crossent_triton as ct

from ..oracle import DEVICE, leaf
from .programs import B, T, V, check, check_built, labels, operands, outcome

pytestmark = pytest.mark.host
Y = labels()


def loss(logits):
    return F.cross_entropy(logits.reshape(-1, V), Y.flatten())


class Reversed(torch.autograd.Function):
    """It leaves the values alone, and so need not build them."""

    @staticmethod
    def forward(ctx, logits, alias):
        return alias(logits)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient, None


def edited_through_a_view(logits):
    rows, copied = logits.view(-1, V), logits.clone()
    logits[..., 45:] = -30
    return F.cross_entropy(rows, Y.flatten()), loss(copied)


def scaled_through_a_view(logits):
    logits[:, :4].mul_(3)
    return loss(logits)


def scaled_behind_autograds_back(logits):
    with torch.no_grad():
        logits.div_(2)
    return loss(logits)


def scaled_through_data(logits):
    logits.data.mul_(2)
    return loss(logits)


def with_other_data(logits):
    earlier = logits.clone()
    result = earlier.logsumexp(-1)
    logits.data, result.data = logits.data / 2, result.data * 2
    return loss(logits), loss(earlier), result


def with_a_hook(logits):
    shifted = logits[:, 1:]
    logits.register_hook(lambda gradient: gradient.clamp(-0.001, 0.001))
    return F.cross_entropy(shifted.reshape(-1, V), Y[:, 1:].flatten())


def with_its_gradient(logits):
    logits.retain_grad()
    loss(logits).backward()
    return logits.grad


def as_a_leaf(logits):
    logits = logits.detach().requires_grad_()
    loss(logits).backward()
    return logits.grad


def with_operands_that_change(logits):
    bias, mask = torch.ones(V, device=DEVICE).cumsum(0) / V, Y > 9
    kept = (logits + bias)[mask]
    bias.zero_()
    return kept.sin()


def reshaped_in_place(logits):
    logits.unsqueeze_(0).transpose_(1, 2)
    return logits.shape, logits.softmax(-1)


def with_a_trained_bias_after_detaching(logits):
    bias = torch.zeros(V, device=DEVICE, requires_grad=True)
    return torch.autograd.grad(loss(logits.detach() + bias), bias, retain_graph=True), loss(logits.detach() + bias)


BUILT = {
    "`softmax`": lambda z: (z.float() / 2).tanh()[:, 1:].softmax(-1),
    "`exp`": lambda z: [each.exp() for each in z.log_softmax(-1).chunk(2)],
    "`cat`": lambda z: loss(torch.cat(z.split(1))),
    "`add`": lambda z: loss(z + z),
    "`log_softmax`": lambda z: z.log_softmax(1),
    "`mul`": lambda z: loss(z.log_softmax(-1) * 2),
    "`sin`": lambda z: (loss(z), z.sin()),
    "`gather`": lambda z: z.gather(-1, Y[:2, :3, None].clamp(min=0)),
    "`argmax`": lambda z: z.argmax(),
    "`__setitem__`": edited_through_a_view,
    "`reshape`": scaled_through_a_view,
    "`div_`": scaled_behind_autograds_back,
    "`reshape` ": scaled_through_data,
    "a change of `data`": with_other_data,
    "`register_hook`": with_a_hook,
    "`retain_grad`": with_its_gradient,
    "`reshape`  ": as_a_leaf,
    "`sin` ": with_operands_that_change,
    "`unsqueeze_`": reshaped_in_place,
    "`add` ": with_a_trained_bias_after_detaching,
    "`tolist`": lambda z: z[0, 0].tolist(),
    "`numpy`": lambda z: z.detach().cpu().numpy() if DEVICE == "cpu" else z.detach().to("cpu").numpy(),
    "`__reduce_ex__`": lambda z: pickle.loads(pickle.dumps(z.detach())),
    "`deepcopy`": lambda z: copy.deepcopy([z.detach(), z[0].detach()]),
    "`reshape`   ": lambda z: checkpoint(loss, z, use_reentrant=False),
    "`reshape`    ": lambda z: checkpoint(loss, z, use_reentrant=True),
}


@pytest.mark.parametrize("reason", BUILT)
def test_built(reason):
    check_built(BUILT[reason], reason.strip())


@pytest.mark.parametrize("alias", [lambda z: z, torch.Tensor.detach, torch.Tensor.clone, lambda z: z * 2])
def test_an_autograd_function_gets_its_gradient(alias):
    check_built(lambda z: loss(Reversed.apply(z[:, :].float(), alias)), "`reshape`")


def test_a_second_derivative_of_built_logits():
    found = []
    for make in (F.linear, ct.lazy_logits):
        hidden, weight, bias = map(leaf, operands())
        with pytest.warns(ct.NotFusedWarning) if found else torch.enable_grad():
            (first,) = torch.autograd.grad(make(hidden, weight, bias).sin().sum(), hidden, create_graph=True)
        found.append(torch.autograd.grad(first.square().sum(), (hidden, weight)))
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-3)


def test_questions_build_nothing():
    def program(logits):
        part = logits[:, 1:]
        return [
            (each.shape, each.stride(), each.is_contiguous(), len(each), each.requires_grad) for each in (logits, part)
        ]

    check(program)
    logits = ct.lazy_logits(*map(leaf, operands()))
    assert isinstance(logits, torch.Tensor) and logits.grad_fn is not None and logits.dtype == torch.float32


@pytest.mark.filterwarnings("ignore::crossent_triton.NotFusedWarning")
def test_printing_saving_and_reading_memory(recwarn):
    real, file = F.linear(*operands()), io.BytesIO()
    assert str(ct.lazy_logits(*operands())) == str(real)
    torch.save(ct.lazy_logits(*operands()), file)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), real)
    if DEVICE == "cpu":
        part = ct.lazy_logits(*operands())[2, 3:]
        assert list((ctypes.c_float * V).from_address(part.data_ptr())) == real[2, 3].tolist()


@pytest.mark.parametrize("ask", [torch.Tensor.retain_grad, lambda z: z.register_hook(print), "grad"])
def test_the_gradient_that_a_fused_loss_went_around_is_refused(ask):
    logits = ct.lazy_logits(*map(leaf, operands()))
    fused = loss(logits)
    with pytest.raises(RuntimeError, match="already gone around"):
        torch.autograd.grad(fused, logits, allow_unused=True) if ask == "grad" else ask(logits)


class ThroughData(torch.optim.Optimizer):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data.sub_(parameter.grad)


@pytest.mark.parametrize(
    "make", [lambda each: torch.optim.AdamW(each, fused=True), lambda each: ThroughData(each, {}), None]
)
def test_use_after_a_step_raises(make):
    hidden, weight, bias = map(leaf, operands())
    logits, frozen = ct.lazy_logits(hidden, weight, bias), ct.lazy_logits(hidden.detach(), weight.detach().clone())
    loss(logits).backward()
    expected, waiting = F.linear(hidden, weight, bias)[0].logsumexp(-1), (logits * 2)[0].div(2).logsumexp(-1)
    with torch.no_grad():
        read_at_once = logits[0].logsumexp(-1)
        make([weight]).step() if make else weight.sub_(1)
    for use in (loss, torch.sin, lambda z: z.argmax(-1), str):
        with pytest.raises(RuntimeError, match="their head has changed since"):
            use(logits)
    assert loss(frozen) > 0
    torch.testing.assert_close(read_at_once, expected)
    if make:
        torch.testing.assert_close(waiting * 1, expected)


def test_a_changed_input_raises():
    hidden, weight, _ = operands()
    logits = ct.lazy_logits(hidden, weight)
    hidden.mul_(2)
    with pytest.raises(RuntimeError, match="changed in place"):
        loss(logits)


@pytest.mark.filterwarnings("ignore::crossent_triton.NotFusedWarning")
@pytest.mark.parametrize(
    "use", [loss, lambda z: z[0].logsumexp(-1), lambda z: z.logsumexp(-1).sum(), lambda z: z.tanh().sin()]
)
def test_nothing_waits_for_the_garbage_collector(use, recwarn):
    hidden, weight, bias = map(leaf, operands())
    use(ct.lazy_logits(hidden, weight, bias))  # a first call imports, and that keeps frames
    gc.disable()
    try:
        hidden = hidden * 2
        reference = weakref.ref(hidden.untyped_storage())
        result = use(ct.lazy_logits(hidden, weight, bias))
        del hidden, result
        assert reference() is None
    finally:
        gc.enable()


def test_empty_logits():
    hidden, weight, _ = operands()
    with pytest.warns(ct.NotFusedWarning):
        assert ct.lazy_logits(hidden[:0], weight).argmax(-1).shape == (0, T)
    assert ct.lazy_logits(hidden, weight).shape == (B, T, V)


@pytest.mark.filterwarnings("ignore::crossent_triton.NotFusedWarning")
@pytest.mark.parametrize("change", ["frozen", "thawed", "no_grad", "detached bias"])
def test_gradients_go_to_what_needed_one_when_the_head_was_called(change, recwarn):
    found = []
    for make in (F.linear, ct.lazy_logits):
        hidden, weight, first, second = tensors = [leaf(each) for each in (*operands(), operands()[2])]
        weight.requires_grad_(change in ("frozen", "no_grad"))
        with torch.set_grad_enabled(change not in ("no_grad", "detached bias")):
            logits = make(hidden, weight)
        weight.requires_grad_(change != "frozen")
        total = loss(((logits + first).detach() if change == "detached bias" else logits) + second)
        weight.requires_grad_()
        total.backward()
        found.append([each.grad for each in tensors])
    torch.testing.assert_close(found[1], found[0])


def test_an_input_that_is_changed_under_inference_mode():
    with torch.inference_mode():
        hidden, weight, _ = operands()
        logits, expected = ct.lazy_logits(hidden, weight), loss(F.linear(hidden, weight))
        hidden.zero_()
        torch.testing.assert_close(loss(logits), expected)


def test_built_logits_may_enter_a_compiled_graph():
    torch.compiler.reset()
    compiled = torch.compile(lambda rows: rows.sin() * 2, backend="aot_eager", fullgraph=True)
    with pytest.warns(ct.NotFusedWarning):
        found = outcome(lambda z: compiled(z[..., 1:]), ct.lazy_logits, operands())
    torch.testing.assert_close(found, outcome(lambda z: compiled(z[..., 1:]), F.linear, operands()))


def test_a_hook_that_offloads_activations_builds_nothing_and_misses_nothing():
    def offloaded(use):
        def program(logits):
            with torch.autograd.graph.saved_tensors_hooks(lambda each: each.detach() + 0, lambda each: each):
                return use((logits / 2).tanh())

        return program

    check(offloaded(loss))
    check_built(offloaded(torch.sin), "`sin`")
