"""One small call of every public function, with its float64 counterpart, for the promises that are about them all."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

import crossent_triton as ct

from .. import oracle
from ..oracle import labels, leaf, randn

N, H, V, K = 6, 16, 40, 3
TRAINED = ("logits", "hidden", "head", "bias")


class Case(NamedTuple):
    """Both functions take the tensors that `takes` names, and then options."""

    takes: str
    ours: object
    exact: object

    def tensors(self, tokens=N, classes=V, dtype=torch.float32, all_count=False):
        """By default every third token is ignored. The logits are exact in fp32, so float64 ranks them alike."""

        def eighths(*shape):
            return (randn(*shape, scale=4).round() / 8).to(dtype)

        mask = (torch.arange(tokens, device=oracle.DEVICE) % 3 != 1) | all_count
        every = {
            "logits": eighths(tokens, classes),
            "hidden": eighths(tokens, H),
            "head": eighths(classes, H),
            "bias": eighths(classes),
            "teacher_logits": eighths(tokens, classes),
            "teacher_hidden": eighths(tokens, 8),
            "teacher_head": eighths(classes, 8),
            "probabilities": eighths(tokens, classes).abs().clamp(max=1),
            "target": labels(tokens, classes).where(mask, -100),
            "mask": mask,
        }
        return {name: every[name] for name in self.takes.split()}


CASES = {
    "cross_entropy": Case("logits target", ct.cross_entropy, oracle.cross_entropy),
    "token_stats": Case(
        "logits target",
        lambda x, t, **o: ct.token_stats(x, t, **o).log_probs,
        lambda x, t, **o: oracle.token_stats(x, t, **o)[0],
    ),
    "divergence": Case(
        "logits teacher_logits mask",
        lambda x, y, m, **o: ct.divergence(x, y, mask=m, **o),
        lambda x, y, m, **o: oracle.divergence(x, y, mask=m, **o),
    ),
    "binary": Case("logits probabilities", ct.binary_cross_entropy_with_logits, F.binary_cross_entropy_with_logits),
    "linear_cross_entropy": Case(
        "hidden head bias target",
        lambda h, w, b, t, **o: ct.linear_cross_entropy(h, w, t, linear_bias=b, **o),
        lambda h, w, b, t, **o: oracle.cross_entropy(F.linear(h, w, b), t, **o),
    ),
    "linear_token_stats": Case(
        "hidden head bias target",
        lambda h, w, b, t, **o: ct.linear_token_stats(h, w, t, linear_bias=b, **o).log_probs,
        lambda h, w, b, t, **o: oracle.token_stats(F.linear(h, w, b), t, **o)[0],
    ),
    "linear_topk": Case(
        "hidden head bias mask",
        lambda h, w, b, m, **o: ct.linear_topk(h, w, K, linear_bias=b, mask=m, **o).log_probs,
        lambda h, w, b, m, **o: oracle.topk(F.linear(h, w, b), K, m, **o)[0],
    ),
    "linear_divergence": Case(
        "hidden head teacher_hidden teacher_head mask",
        lambda h, w, g, u, m, **o: ct.linear_divergence(h, w, g, u, mask=m, **o),
        lambda h, w, g, u, m, **o: oracle.divergence(F.linear(h, w), F.linear(g, u), mask=m, **o),
    ),
    "linear_stored": Case(
        "hidden head teacher_logits mask",
        lambda h, w, y, m, **o: ct.linear_divergence(h, w, y, mask=m, **o),
        lambda h, w, y, m, **o: oracle.divergence(F.linear(h, w), y, mask=m, **o),
    ),
}
LINEAR = [name for name in CASES if name.startswith("linear")]
# The random calls and the tables of losses in tests/core have neither.
TOPK_AND_STORED = ["linear_topk", "linear_stored"]


def trainable(tensors):
    return {name: leaf(each) if name in TRAINED else each for name, each in tensors.items()}


def gradients_of(result, tensors, upstream=1.0):
    return torch.autograd.grad(result.sum() * upstream, [each for name, each in tensors.items() if name in TRAINED])


def step(function, tensors, upstream=1.0, **options):
    """The result, and then the gradient of each trained tensor."""
    tensors = trainable(tensors)
    result = function(*tensors.values(), **options)
    return result.detach(), *gradients_of(result, tensors, upstream)


def exact_step(name, tensors, upstream=1.0, **options):
    doubles = {key: each.double() if each.is_floating_point() else each for key, each in tensors.items()}
    return step(CASES[name].exact, doubles, upstream, **options)


def assert_step(found, expected, tolerance=1e-5):
    oracle.assert_value(found[0], expected[0])
    for ours, exact in zip(found[1:], expected[1:], strict=True):
        assert oracle.relative_error(ours, exact) < tolerance
