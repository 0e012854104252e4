"""The guarantees in docs/reference.md and at the top of the README, for every function that they are about."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import crossent_triton as ct

from .. import oracle
from ..core.test_autograd_hazards import HOOKS
from ..linear.test_precision import watch_matmuls
from ..linear.test_work_and_memory import events_of
from ..oracle import leaf, randn, relative_error, tensor
from .calls import CASES, LINEAR, TOPK_AND_STORED, H, N, V, assert_step, exact_step, gradients_of, step, trainable

pytestmark = pytest.mark.host


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy", "linear_divergence", *TOPK_AND_STORED])
def test_gradients_are_closer_to_float64_than_pytorchs_in_bf16(name, launches):
    tensors = CASES[name].tensors(24, 200, torch.bfloat16)
    tensors |= {key: torch.randn_like(tensors[key]) for key in ("logits", "hidden") if key in tensors}
    steps = step(CASES[name].ours, tensors), step(CASES[name].exact, tensors), exact_step(name, tensors)
    for ours, pytorchs, exact in zip(*(each[1:] for each in steps), strict=True):
        assert relative_error(ours, exact) < relative_error(pytorchs, exact)


@pytest.mark.parametrize("name", LINEAR)
def test_no_fp32_logits_are_held_for_backward(name, backend):
    tokens, classes, sizes = 24, 600, []
    tensors = trainable(CASES[name].tensors(tokens, classes, torch.bfloat16, all_count=True))
    given = {each.untyped_storage().data_ptr() for each in tensors.values()}

    def note(saved):
        if saved.untyped_storage().data_ptr() not in given:
            sizes.append(saved.untyped_storage().nbytes())
        return saved

    with torch.autograd.graph.saved_tensors_hooks(note, lambda saved: saved):
        CASES[name].ours(*tensors.values())
    assert max(sizes) < 3 * tokens * classes


@pytest.mark.parametrize("name", CASES)
def test_the_tensors_are_untouched_and_the_bits_do_not_depend_on_what_ran_before(name, launches):
    """With enough classes for forward to guess the upstream gradient from earlier calls."""
    ours, tensors = CASES[name].ours, CASES[name].tensors(classes=520, dtype=torch.bfloat16)
    before, first = [each.clone() for each in tensors.values()], step(ours, tensors, 0.3)
    step(ours, CASES[name].tensors(N + 1, 520, torch.bfloat16), 0.3)
    assert all(map(torch.equal, step(ours, tensors, 0.3), first))
    assert all(map(torch.equal, tensors.values(), before))


@pytest.mark.parametrize("name", LINEAR)
def test_no_matmul_is_spent_on_ignored_tokens(name, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    flops = []
    for all_count in (False, True):
        call = functools.partial(step, CASES[name].ours, CASES[name].tensors(all_count=all_count))
        flops.append(sum(each.flops for each in events_of(call, with_flops=True) if each.name.endswith("mm")))
    assert 3 * flops[0] == 2 * flops[1] > 0


@pytest.mark.parametrize("name", [name for name in LINEAR if name != "linear_cross_entropy"])
def test_half_precision_sums_are_switched_off_and_back_on(name, monkeypatch):
    def flag():
        return torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction

    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    seen = []
    watch_matmuls(monkeypatch, lambda out: seen.append(flag()))
    step(CASES[name].ours, CASES[name].tensors(dtype=torch.bfloat16))
    assert len(seen) >= 3 and not any(seen) and flag()


def strided(values):
    """With the dimensions in reverse order, gaps, and off a boundary."""
    order = tuple(reversed(range(values.dim())))
    return torch.stack([values.permute(order)] * 2, -1)[..., 1].permute(order)


def made_under_inference_mode(values):
    with torch.inference_mode():
        return values.clone()


@pytest.mark.parametrize("name", TOPK_AND_STORED)
def test_any_strides_and_tensors_from_inference_mode(name, backend):
    tensors = CASES[name].tensors()
    expected = exact_step(name, tensors)
    assert_step(step(CASES[name].ours, {key: strided(each) for key, each in tensors.items()}), expected)
    tensors |= {key: made_under_inference_mode(tensors[key]) for key in ("teacher_logits", "mask") if key in tensors}
    assert_step(step(CASES[name].ours, tensors), expected)


def test_a_masked_token_may_have_any_temperature_and_nan_stays_in_its_token(backend):
    hidden, head, _, mask = CASES["linear_topk"].tensors().values()
    temperature = randn(N).abs() + 0.5
    expected = oracle.topk(F.linear(hidden.double(), head.double()), 5, mask, temperature=temperature)
    hidden[0, 3] = math.nan
    top = ct.linear_topk(hidden, head, 5, mask=mask, temperature=temperature.where(mask, math.nan))
    oracle.assert_value(top.log_probs[1:], expected[0][1:])
    assert torch.equal(top.indices[1:], expected[1][1:])
    assert top.log_probs[0].isnan().all() and len(set(top.indices[0].tolist()) & set(range(V))) == 5


SPOILERS = {
    "changed": (lambda x: x.detach().zero_(), "modified by an inplace operation"),
    # Under checkpointing, PyTorch is the first to notice.
    "freed": (lambda x: x.untyped_storage().resize_(0), "freed|storage of size 0"),
}


@pytest.mark.parametrize(("spoil", "message"), SPOILERS.values(), ids=SPOILERS)
@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    ("name", "spoiled"),
    [
        ("divergence", "teacher_logits"),
        ("linear_token_stats", "hidden"),
        ("linear_token_stats", "head"),
        ("linear_topk", "hidden"),
        ("linear_topk", "head"),
        ("linear_divergence", "teacher_hidden"),
        ("linear_divergence", "teacher_head"),
        ("linear_stored", "teacher_logits"),
    ],
)
def test_a_tensor_spoiled_before_backward_raises(name, spoiled, checkpointed, spoil, message, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    tensors, options = trainable(CASES[name].tensors()), {"reduction": "none"} if "teacher" in spoiled else {}

    def forward():
        copies = {key: each.clone() for key, each in tensors.items()}
        result = CASES[name].ours(*copies.values(), **options).exp()
        spoil(copies[spoiled])
        return result.exp()

    result = checkpoint(forward, use_reentrant=False) if checkpointed else forward()
    with pytest.raises(RuntimeError, match=message):
        gradients_of(result, tensors)


@pytest.mark.parametrize("name", [name for name in LINEAR if name != "linear_cross_entropy"])
def test_a_hook_that_stores_half_precision_loses_nothing(name, launches):
    tensors = {key: each / 3 if each.is_floating_point() else each for key, each in CASES[name].tensors().items()}
    options = {"reduction": "none"} if name in ("linear_divergence", "linear_stored") else {}
    expected = step(CASES[name].ours, tensors, **options)
    with torch.autograd.graph.saved_tensors_hooks(*HOOKS["bf16 floats"]):
        assert all(map(torch.equal, step(CASES[name].ours, tensors, **options), expected))


def test_a_class_below_1e_45_has_no_probability(backend):
    """So a student that rules it out is at a finite distance from the teacher."""
    student = tensor([[0.0, 1.0, -math.inf]])
    expected = oracle.divergence(student.double(), tensor([[0.0, 0.0, -math.inf]]).double())
    oracle.assert_value(ct.divergence(student, tensor([[0.0, 0.0, -105.0]])), expected)
    assert ct.divergence(student, tensor([[0.0, 0.0, -80.0]])) == math.inf


@pytest.mark.parametrize("name", CASES)
def test_only_the_linear_functions_read_the_device_and_only_once(name, launches, monkeypatch):
    """On a GPU each read is a wait."""
    tensors = CASES[name].tensors()
    monkeypatch.setattr(torch.Tensor, "tolist", lambda self: pytest.fail("read a tensor"))
    names = [event.name for event in events_of(lambda: step(CASES[name].ours, tensors))]
    assert names.count("aten::nonzero") == (name in LINEAR) and "aten::_local_scalar_dense" not in names


def test_a_bad_argument_of_linear_topk_is_named():
    hidden, head, _, mask = CASES["linear_topk"].tensors().values()
    for name, value in [
        ("input", hidden.long()),
        ("linear_weight", head[:, 1:]),
        ("linear_bias", randn(V + 1)),
        ("mask", mask.float()),
        ("mask", mask[1:]),
        ("temperature", 0.0),
        ("temperature", randn(N + 1).abs()),
        ("logit_scale", -1.0),
        ("softcap", 0.0),
        ("vocab_size", V + 1),
        ("gradient_tolerance", 0.5),
        ("max_workspace_bytes", 1),
        ("process_group", "tp"),
        ("vocab_start", 0),
        ("weight_grad", randn(V, H + 1)),
        ("sum_input_grad", "no"),
    ]:
        with pytest.raises((TypeError, ValueError), match=name):
            ct.linear_topk(**{"input": hidden, "linear_weight": leaf(head), "k": 2, name: value})
