"""What can happen between forward and backward, for every function that saves tensors."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import crossent_triton as ct

from .. import oracle
from ..oracle import labels, leaf, randn, relative_error

pytestmark = pytest.mark.usefixtures("launches")
N, V = 6, 1104
HEAD, TEACHER, TARGET = randn(V, V, scale=0.03), randn(N, V), labels(N, V, 0.2)


def soft(x):
    return TEACHER.sigmoid().to(x.dtype)


# Ours and the oracle's, of an [N, V] tensor.
LOSSES = {
    "speculative": (lambda x: ct.cross_entropy(x, TARGET), lambda x: F.cross_entropy(x, TARGET)),
    "two steps": (
        lambda x: ct.cross_entropy(x, TARGET, reduction="none").sum(),
        lambda x: F.cross_entropy(x, TARGET, reduction="sum"),
    ),
    "token_stats": (
        lambda x: ct.token_stats(x, TARGET).log_probs.sum(),
        lambda x: oracle.token_stats(x, TARGET)[0].sum(),
    ),
    "divergence": (lambda x: ct.divergence(x, TEACHER), lambda x: oracle.divergence(x, TEACHER.double())),
    "binary": (
        lambda x: ct.binary_cross_entropy_with_logits(x, soft(x)),
        lambda x: F.binary_cross_entropy_with_logits(x, soft(x)),
    ),
    "linear": (
        lambda x: ct.linear_cross_entropy(x, HEAD, TARGET, max_workspace_bytes=360_000),
        lambda x: F.cross_entropy(x @ HEAD.double().t(), TARGET),
    ),
}
each_loss = pytest.mark.parametrize(("ours", "exact"), LOSSES.values(), ids=LOSSES)


def expected_gradient(exact, x):
    return torch.autograd.grad(exact(x := oracle.double(x)), x)[0]


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("name", ["cross_entropy", "binary_cross_entropy_with_logits"])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_create_graph_with_a_target_made_from_the_logits(name, reduction, checkpointed):
    source, results = randn(3, 700), []
    for module, x in ((ct, leaf(source)), (F, oracle.double(source))):
        logits, fired = x * 2, []
        logits.register_hook(fired.append)

        def loss_of(logits, module=module):
            return getattr(module, name)(logits, logits.softmax(1), reduction=reduction).sum()

        loss = checkpoint(loss_of, logits, use_reentrant=False) if checkpointed else loss_of(logits)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        assert len(fired) == 1
        results.append((first, *torch.autograd.grad(first.square().sum(), x)))
    assert all(relative_error(*pair) < 1e-4 for pair in zip(*results, strict=True))


def test_create_graph_retains_a_single_gradient():
    logits = leaf(randn(N, V)) * 1
    logits.retain_grad()
    with pytest.warns(UserWarning, match="create_graph"):
        ct.cross_entropy(logits, TARGET).backward(create_graph=True)
    oracle.assert_gradient(logits.grad.detach(), expected_gradient(LOSSES["speculative"][1], logits))


@each_loss
def test_an_input_changed_inside_a_checkpoint_raises(ours, exact):
    def two_losses(x):
        z = x * 1
        first = ours(z)
        z /= 2
        return first + ours(z)

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        checkpoint(two_losses, leaf(randn(N, V)), use_reentrant=False).backward()


@each_loss
@pytest.mark.parametrize(
    "free", [lambda z: setattr(z, "data", z.new_empty(0)), lambda z: z.untyped_storage().resize_(0)]
)
def test_an_input_freed_before_backward_raises(ours, exact, free):
    loss = ours(z := leaf(randn(N, V)) * 1) * 0.3
    free(z)
    with pytest.raises(RuntimeError, match="freed"):
        loss.backward()


def reversed_strides(tensor):
    order = tuple(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


HOOKS = {
    "bf16 floats": (
        lambda x: (x.dtype, x.bfloat16() if x.is_floating_point() else x),
        lambda pair: pair[1].to(pair[0]),
    ),
    "bf16 everything": (lambda x: (x.dtype, x.bfloat16()), lambda pair: pair[1].to(pair[0])),
    "bf16, not restored": (lambda x: x.bfloat16() if x.is_floating_point() else x, lambda x: x),
    "other strides": (lambda x: x, reversed_strides),
}


@each_loss
@pytest.mark.parametrize("hooks", HOOKS.values(), ids=HOOKS)
def test_saved_tensor_hooks(ours, exact, hooks):
    x = leaf(randn(N, V) + 10)
    with torch.autograd.graph.saved_tensors_hooks(*hooks):
        loss = ours(x)
    loss.backward()
    assert relative_error(x.grad, expected_gradient(exact, x)) < 1e-5


@each_loss
def test_lazy_flags(ours, exact):
    x = leaf(randn(N, V))
    expected, minus_one = expected_gradient(exact, x), torch._neg_view(oracle.tensor(1.0))
    assert relative_error(torch.autograd.grad(ours(x), x, minus_one)[0], -expected) < 1e-5
    assert relative_error(torch.autograd.grad(ours(torch._neg_view(-x)), x)[0], expected) < 1e-5
    assert not torch.autograd.grad(ours(x), x, torch._efficientzerotensor((), device=x.device))[0].any()


@pytest.mark.host
@each_loss
def test_vectorized_jacobian(ours, exact):
    x, scales = randn(N, V), oracle.tensor([1.0, -2.0])
    jacobian = torch.autograd.functional.jacobian(lambda x: ours(x) * scales, x, vectorize=True)
    assert relative_error(jacobian, scales[:, None, None] * expected_gradient(exact, x)) < 1e-5


@pytest.mark.host
@each_loss
def test_exported_without_gradients_and_then_trained(ours, exact):
    module = type("Loss", (torch.nn.Module,), {"forward": lambda self, x: ours(x)})()
    with torch.no_grad():
        exported = torch.export.export(module, (x := randn(N, V),)).module()
    exported(x := leaf(x)).backward()
    assert relative_error(x.grad, expected_gradient(exact, x)) < 1e-5


@pytest.mark.host
@pytest.mark.parametrize(
    ("loss_of", "name"),
    [
        (lambda x, **option: ct.token_stats(x, TARGET, **option).log_probs.sum(), "temperature"),
        (lambda x, **option: ct.linear_token_stats(x, HEAD, TARGET, **option).log_probs.sum(), "temperature"),
        (lambda x, **option: ct.divergence(x, TEACHER, **option), "beta"),
        (lambda x, **option: ct.divergence(x, TEACHER, **option), "temperature"),
        *[
            (lambda x, **option: ct.cross_entropy(x, TARGET, **option), name)
            for name in ("label_smoothing", "normalizer")
        ],
    ],
)
def test_a_schedule_of_values_compiles_a_few_times(loss_of, name):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, value: loss_of(x, **{name: value}), fullgraph=True, backend="aot_eager")
    for step in range(1, 5):
        x, value = leaf(randn(N, V)), step / 12
        with torch.compiler.set_stance("default" if step < 3 else "fail_on_recompile"):
            found = (loss := compiled(x, value)), torch.autograd.grad(loss, x)
        torch.testing.assert_close(found, (loss := loss_of(x, **{name: value}), torch.autograd.grad(loss, x)))
