"""Running a function of logits on lazy ones and on real ones, with gradients."""

import warnings

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import crossent_triton as ct

from ..oracle import DEVICE, leaf, randn

B, T, H, V = 4, 16, 8, 50


def operands(dtype=torch.float32):
    torch.manual_seed(0)
    return [randn(*shape, scale=scale).to(dtype) for shape, scale in (((B, T, H), 1), ((V, H), 0.7), ((V,), 1))]


def labels(ignored=True):
    target = torch.randint(V - 10, (B, T), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    return target.masked_fill(target % 5 == 0, -100) if ignored else target


def outcome(program, make, given, trains_head=True):
    """The program's results, and the gradients of a random sum of them."""
    hidden, *head = given
    tensors = [leaf(hidden), *[leaf(each).requires_grad_(trains_head) for each in head]]
    results = tree_map_only(torch.Tensor, lambda each: each * 1, program(make(*tensors)))
    torch.manual_seed(2)
    trained = [each for each in tree_leaves(results) if isinstance(each, torch.Tensor) and each.requires_grad]
    if trained:
        sum((each * torch.randn(each.shape, device=each.device)).sum() for each in trained).backward()
    return results, [each.grad for each in tensors]


def check(program, trains_head=True):
    """Compare with real logits. Returns what a watch has seen, and the count of matmuls."""
    expected = outcome(program, F.linear, operands(), trains_head)
    with ct.watch() as seen, FlopCounterMode(display=False) as counter:
        actual = outcome(program, ct.lazy_logits, operands(), trains_head)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    return seen, counter.get_total_flops() / (2 * B * T * H * V)


def check_built(program, reason):
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        seen, _ = check(program)
    (message,) = (str(each.message) for each in given if each.category is ct.NotFusedWarning)
    assert reason in message and len(seen.built) == 1 and seen.built[0] in message, (message, seen)
