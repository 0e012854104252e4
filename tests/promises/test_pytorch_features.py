"""The table of PyTorch features in docs/reference.md, for the functions that tests/core leaves out."""

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import crossent_triton as ct

from .. import oracle
from ..oracle import DEVICE, labels, leaf
from .calls import CASES, LINEAR, TOPK_AND_STORED, TRAINED, V, assert_step, exact_step, step, trainable

pytestmark = pytest.mark.host
SCALING = {"logit_scale": 0.7, "softcap": 6.0}
LOSS = SCALING | {"z_loss": 0.1, "label_smoothing": 0.2, "normalizer": 5.0}
STATISTICS = SCALING | {"temperature": 0.8}
TEACHER = {"teacher_logit_scale": 0.6, "teacher_softcap": 9.0}
DIVERGENCE = STATISTICS | TEACHER | {"beta": 0.3, "normalizer": 4.0, "target_weight": 0.4}


@pytest.mark.parametrize(
    ("name", "numbers", "choice"),
    [
        ("cross_entropy", LOSS, "triton"),
        ("linear_topk", STATISTICS, "torch"),
        ("linear_stored", DIVERGENCE, "torch"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_tokens_upstream_and_every_number_change_without_recompiling(name, numbers, choice, monkeypatch, request):
    """A head is traced as one operator, with or without kernels."""
    monkeypatch.setenv("CROSSENT_BACKEND", choice)
    if choice == "triton":
        request.getfixturevalue("launches")
    torch.compiler.reset()
    compiled = torch.compile(CASES[name].ours, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens, factor, stance in ((5, 1.0, "default"), (7, 0.9, "fail_on_recompile")):
        tensors, options = CASES[name].tensors(tokens), {key: value * factor for key, value in numbers.items()}
        if "target_weight" in options:
            options["target"] = labels(tokens, V)
        with torch.compiler.set_stance(stance):
            assert_step(step(compiled, tensors, factor, **options), exact_step(name, tensors, factor, **options))


@pytest.mark.parametrize("name", CASES)
def test_autocast_and_grad_scaler(name, launches):
    tensors = CASES[name].tensors()
    given, scaler = trainable(tensors), torch.amp.GradScaler(DEVICE, init_scale=256.0)
    trained = [each for key, each in given.items() if key in TRAINED]
    with torch.autocast(DEVICE, torch.float16):
        result = CASES[name].ours(*given.values())
    scaler.scale(result.sum()).backward()
    scaler.unscale_(torch.optim.SGD(trained))
    tolerance = 1e-3 if name in LINEAR else 1e-5
    assert_step((result, *(each.grad for each in trained)), exact_step(name, tensors), tolerance)


@pytest.mark.parametrize("name", TOPK_AND_STORED)
def test_inference_mode_and_checkpointing(name, launches):
    ours, tensors = CASES[name].ours, CASES[name].tensors()
    expected = exact_step(name, tensors)
    with torch.inference_mode():
        oracle.assert_value(ours(*(each.clone() for each in tensors.values())), expected[0])
    for reentrant in (False, True):
        given = trainable(tensors)
        (result := checkpoint(ours, *given.values(), use_reentrant=reentrant)).sum().backward()
        assert_step((result, *(each.grad for key, each in given.items() if key in TRAINED)), expected)


@pytest.mark.parametrize("name", TOPK_AND_STORED)
def test_meta_and_fake_tensors(name):
    ours, tensors = CASES[name].ours, CASES[name].tensors()
    shapes = [each.shape for each in exact_step(name, tensors)]
    assert [each.shape for each in step(ours, {key: each.to("meta") for key, each in tensors.items()})] == shapes
    with FakeTensorMode() as mode:
        assert [each.shape for each in step(ours, {key: mode.from_tensor(x) for key, x in tensors.items()})] == shapes


@pytest.mark.parametrize("name", [name for name in LINEAR if name != "linear_cross_entropy"])
def test_export(name, launches):
    class Loss(torch.nn.Module):
        def forward(self, *tensors):
            return CASES[name].ours(*tensors)

    exported = torch.export.export(Loss(), tuple(CASES[name].tensors().values())).module()
    tensors = CASES[name].tensors()
    tensors |= {key: tensors[key].roll(1) for key in ("target", "mask") if key in tensors}
    assert_step(step(exported, tensors), exact_step(name, tensors))


def second_derivative(function, x):
    (first,) = torch.autograd.grad(function(x := leaf(x)), x, create_graph=True)
    return torch.autograd.grad(first.square().sum(), x)[0]


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


TRANSFORMS = {
    "second derivative": second_derivative,
    "forward mode": forward_mode,
    "func.grad": lambda function, x: torch.func.grad(function)(x),
    "func.jvp": lambda function, x: torch.func.jvp(function, (x,), (x.cos(),))[1],
    "func.vmap": lambda function, x: torch.func.vmap(function)(torch.stack([x, -x])),
}
each_transform = pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)


@each_transform
@pytest.mark.parametrize("name", ["cross_entropy", "token_stats", "binary"])
def test_three_functions_take_every_transform(name, transform):
    logits, target = CASES[name].tensors().values()
    exact_target = target.double() if target.is_floating_point() else target
    found = transform(lambda x: CASES[name].ours(x, target).sum(), logits)
    expected = transform(lambda x: CASES[name].exact(x, exact_target).sum(), logits.double())
    assert oracle.relative_error(found, expected) < 1e-5


@each_transform
@pytest.mark.parametrize("name", ["divergence", *LINEAR])
def test_the_others_raise(name, transform, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    first, *rest = CASES[name].tensors().values()
    with pytest.raises(NotImplementedError, match="no second derivative"):
        transform(lambda x: CASES[name].ours(x, *rest).sum(), first)


@pytest.fixture(scope="module")
def group_of_one():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), world_size=1, rank=0)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


@each_transform
@pytest.mark.parametrize("name", ["cross_entropy", "token_stats"])
def test_a_shard_raises_too(name, transform, group_of_one, monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    logits, target = (each.cpu() for each in CASES[name].tensors().values())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        transform(lambda x: CASES[name].ours(x, target, process_group=group_of_one).sum(), logits)


def test_inplace_has_no_effect_when_compiled(launches):
    torch.compiler.reset()
    compiled = torch.compile(ct.cross_entropy, backend="aot_eager", fullgraph=True)
    tensors = CASES["cross_entropy"].tensors()
    before = tensors["logits"].clone()
    assert_step(step(compiled, tensors, inplace=True), exact_step("cross_entropy", tensors))
    assert torch.equal(tensors["logits"], before)
