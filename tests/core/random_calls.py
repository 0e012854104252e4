"""Seeded random calls of every public function, with random options, for tests that compare two ways to make one."""

import math
import os
import random
from typing import NamedTuple

import torch

import crossent_triton as ct

from ..conftest import INTERPRETED
from ..oracle import DEVICE, DTYPES, labels, randn

# Those that end in "epilogue" keep to what the head's own matmul takes.
KINDS = (
    "cross_entropy", "token_stats", "divergence", "binary_cross_entropy_with_logits", "linear_cross_entropy",
    "linear_token_stats", "linear_divergence", "linear_cross_entropy:epilogue", "linear_token_stats:epilogue",
)  # fmt: skip
# For each kind. Compiled, nearly every example is a new kernel.
SEEDS = range(max(int(os.environ.get("CROSSENT_EXAMPLES", 60 if INTERPRETED else 8)) // 10, 2))
DIFFERENTIABLE = ("input", "logits", "linear_weight", "linear_bias")
HIDDEN = 16


class RandomCall(NamedTuple):
    function: object
    arguments: dict
    dtype: torch.dtype
    shape: tuple  # of the tokens
    ignored: torch.Tensor  # which of them do not count, in line with the target


class Draw(random.Random):
    def maybe(self, chance=0.5):
        return self.random() < chance

    def some(self, **options):
        return {name: value for name, value in options.items() if self.maybe(0.4)}


def reduction_options(draw):
    reduction = draw.choice(["mean", "mean", "sum", "none"])
    normalizer = draw.choice([None, None, 3.5, torch.tensor(3, device=DEVICE)]) if reduction == "mean" else None
    return {"reduction": reduction, "normalizer": normalizer}


def class_indices(draw, shape, classes, ignored):
    """With class 156 where there is one, which is -100 in eight bits."""
    ignore_index = draw.choice([-100, -100, 255, 2**32 + 156])
    target = labels(shape, min(classes, 255) if ignore_index == 255 or draw.maybe() else classes).clamp_(min=1)
    target.view(-1)[-1] = min(156, classes - 1)
    target[ignored] = ignore_index
    return {"target": target, "ignore_index": ignore_index}


def loss_arguments(draw, shape, classes, ignored, epilogue):
    arguments = reduction_options(draw) | class_indices(draw, shape, classes, ignored)
    arguments |= draw.some(weight=randn(classes).abs() + 0.1, z_loss=0.01, return_stats=True)
    arguments |= draw.some(token_weight=draw.choice([randn(*shape), labels(shape, 4)]))
    if not epilogue:
        arguments |= draw.some(label_smoothing=0.1)
    if not epilogue and draw.maybe(0.3):
        ignored.fill_(False)
        probabilities = randn(*shape, classes).softmax(-1).to(draw.choice(DTYPES))
        arguments |= {"target": probabilities.requires_grad_(draw.maybe()), "ignore_index": -100}
    return arguments


def statistics_arguments(draw, shape, classes, ignored):
    several = draw.maybe()
    arguments = class_indices(draw, (*shape, 3) if several else shape, classes, ignored)
    if several and draw.maybe():
        arguments["target"].view(-1)[0] = arguments["ignore_index"]
    support = labels((*shape, 4), classes, 0.3, -1)
    support.view(-1, 4)[-1] = -1
    temperature = draw.choice([0.7, randn(*shape).abs() + 0.5])
    return arguments | draw.some(support=support, temperature=temperature, entropy=True, argmax=True)


def divergence_arguments(draw, shape, classes, ignored):
    arguments = reduction_options(draw) | {"beta": draw.choice([0.0, 0.3, 1.0])}
    arguments |= draw.some(temperature=2.0, teacher_logit_scale=0.5, teacher_softcap=10.0)
    if masked := draw.maybe():
        arguments["mask"] = ~ignored
    if not masked or draw.maybe():
        target = labels(shape, classes)
        arguments["target"] = target if masked else target.masked_fill(ignored, -100)
        arguments |= draw.some(target_weight=0.5)
    return arguments


def head_arguments(draw, name, shape, classes, dtype, soft):
    rows = classes + draw.choice([0, 0, 11])
    arguments = {
        "input": randn(*shape, HIDDEN, dtype=dtype, scale=1),
        "vocab_size": classes if rows > classes else None,
    }
    arguments["linear_weight"] = randn(rows, HIDDEN, dtype=dtype, scale=0.5)
    arguments |= draw.some(linear_bias=randn(rows, dtype=dtype))
    if name == "linear_divergence":
        arguments["teacher_input"] = randn(*shape, 8, dtype=dtype, scale=1)
        arguments["teacher_weight"] = randn(rows, 8, dtype=dtype, scale=0.5)
        return arguments | draw.some(teacher_bias=randn(rows, dtype=dtype))
    return arguments | (draw.some(shift=draw.choice([1, 2])) if shape and not soft else {})


def binary_arguments(draw, shape, dtype):
    def factor():
        sizes = [size if draw.maybe(0.7) else 1 for size in shape][draw.randrange(len(shape)) :]
        return draw.choice([randn(*sizes).abs(), labels(sizes, 4)])

    target = randn(*shape).sigmoid().to(dtype).requires_grad_(draw.maybe())
    arguments = {
        "input": randn(*shape, dtype=dtype),
        "target": target,
        "reduction": draw.choice(["mean", "sum", "none"]),
    }
    return arguments | draw.some(weight=factor(), pos_weight=factor())


def cross_entropy_of_last(input, target, **options):
    """With the classes last, as all the other functions have them."""
    dim = min(1, input.dim() - 1)
    return ct.cross_entropy(
        input.movedim(-1, dim), target.movedim(-1, dim) if target.is_floating_point() else target, **options
    )


def random_call(draw, kind, ignores):
    """`ignores` says whether about a third of the tokens do not count."""
    torch.manual_seed(draw.randrange(2**32))
    name, _, epilogue = kind.partition(":")
    dtype = torch.bfloat16 if epilogue else draw.choice(DTYPES)
    shape, classes = draw.choice([(11,), (3, 4), (2, 2, 3), (1, 5)]), draw.choice([37, 200, 1101])
    ignored = (torch.arange(math.prod(shape), device=DEVICE).view(shape) % 3 == 0) & ignores
    if name.startswith("binary"):
        arguments = binary_arguments(draw, (*shape, classes), dtype)
    elif name.endswith("cross_entropy"):
        arguments = loss_arguments(draw, shape, classes, ignored, epilogue)
    elif name.endswith("token_stats"):
        arguments = statistics_arguments(draw, shape, classes, ignored)
    else:
        arguments = divergence_arguments(draw, shape, classes, ignored)

    if name.startswith("linear"):
        soft = "target" in arguments and arguments["target"].is_floating_point()
        arguments |= head_arguments(draw, name, shape, classes, dtype, soft)
    elif name == "cross_entropy":
        arguments |= {"input": randn(*shape, classes, dtype=dtype), "inplace": draw.maybe(0.25)}
    elif name == "token_stats":
        arguments["logits"] = randn(*shape, classes, dtype=dtype)
    elif name == "divergence":
        arguments |= {side: randn(*shape, classes, dtype=dtype) for side in ("logits", "teacher_logits")}
    if not name.startswith("binary"):
        arguments |= draw.some(logit_scale=1.5, softcap=8.0)
    frozen = ("linear_weight", "linear_bias") if draw.maybe(0.25) else ()
    for each in DIFFERENTIABLE:
        if each in arguments and each not in frozen:
            arguments[each].requires_grad_()
    function = cross_entropy_of_last if name == "cross_entropy" else getattr(ct, name)
    return RandomCall(function, arguments, dtype, shape, ignored)


def with_each_tensor(call, change):
    """The call with `change(name, tensor)` in place of each tensor. Those that needed a gradient still do."""
    arguments = dict(call.arguments)
    for name, each in arguments.items():
        if torch.is_tensor(each):
            arguments[name] = change(name, each.detach())
            if each.requires_grad:
                arguments[name] = arguments[name].detach().requires_grad_()
    return call._replace(arguments=arguments)


def results_of(call, change_upstream=lambda upstream: upstream):
    """Everything that the call returns, and its gradients for a fixed upstream gradient, by name."""
    returned, results = call.function(**call.arguments), {}
    for each in returned if type(returned) is tuple else (returned,):
        results |= each._asdict() if isinstance(each, ct.TokenStats) else {"loss": each}
    results = {name: each for name, each in results.items() if each is not None}
    outputs = [each for each in results.values() if each.requires_grad]
    upstream = [
        change_upstream((torch.arange(each.numel(), device=DEVICE) + index).cos().view(each.shape))
        for index, each in enumerate(outputs)
    ]
    inputs = {name: each for name, each in call.arguments.items() if torch.is_tensor(each) and each.requires_grad}
    gradients = torch.autograd.grad(outputs, list(inputs.values()), upstream)
    return results | {f"gradient of {name}": each for name, each in zip(inputs, gradients, strict=True)}


def assert_same_results(actual, expected, call):
    """Gradients may differ by the roundings to the call's dtype, of which two routes make different ones."""
    assert actual.keys() == expected.keys()
    options = {name: getattr(each, "shape", each) for name, each in call.arguments.items()}
    for name, wanted in expected.items():
        found, context = actual[name], f"{name} of {options}"
        assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape), context
        if name.startswith("gradient"):
            rounding = max(torch.finfo(call.dtype).eps, torch.finfo(found.dtype).eps, 2e-5)
            assert (found.double() - wanted.double()).norm() <= rounding * wanted.double().norm(), context
        else:
            torch.testing.assert_close(found, wanted, rtol=2e-5, atol=2e-5, msg=lambda text, c=context: f"{c}: {text}")
