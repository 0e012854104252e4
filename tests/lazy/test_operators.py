"""PyTorch's own sample inputs for its operators, with lazy logits for the first argument, against real ones."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

import crossent_triton as ct

from ..oracle import DEVICE

pytestmark = pytest.mark.host
SAMPLES_EACH = 2
# Their results are whatever memory held.
UNINITIALISED = ("empty", "resize_", "resize_as_")


def outcome(function, make, sample):
    """Of a head that gives exactly the sample's input. Returns None if PyTorch refuses the call."""
    values = sample.input.detach()
    hidden, weight = values.clone().requires_grad_(), torch.eye(values.shape[-1], device=DEVICE, requires_grad=True)
    args, kwargs = tree_map_only(torch.Tensor, lambda each: each.detach().clone(), (sample.args, sample.kwargs))
    torch.manual_seed(0)
    results = function(make(hidden, weight), *args, **kwargs)
    results = [each.to_dense().clone() if isinstance(each, torch.Tensor) else each for each in tree_leaves(results)]
    trained = [each for each in results if isinstance(each, torch.Tensor) and each.requires_grad]
    if trained:
        sum((each * torch.randn(each.shape, device=each.device)).real.sum() for each in trained).backward()
    return results, hidden.grad, weight.grad


def samples_of(operator):
    if not operator.supports_dtype(torch.float32, DEVICE) or any(word in operator.name for word in UNINITIALISED):
        return []
    usable = [
        sample
        for sample in operator.sample_inputs(DEVICE, torch.float32)
        if isinstance(sample.input, torch.Tensor) and sample.input.dtype == torch.float32
        if sample.input.layout == torch.strided and sample.input.dim() and sample.input.numel()
        if sample.input.isfinite().all()
    ]
    return usable[:: max(len(usable) // SAMPLES_EACH, 1)][:SAMPLES_EACH]


def test_hundreds_of_operators():
    from torch.testing._internal.common_methods_invocations import op_db

    warnings.simplefilter("ignore")
    compared, failures = set(), []
    for operator in op_db:
        for sample in samples_of(operator):
            for function in filter(None, (operator.op, operator.method_variant, operator.inplace_variant)):
                try:
                    expected = outcome(function, lambda *given: F.linear(*given).clone(), sample)
                except Exception:  # it has no derivative, or the sample does not suit this variant
                    continue
                try:
                    actual = outcome(function, ct.lazy_logits, sample)
                    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4, equal_nan=True)
                except Exception as error:
                    failures.append(f"{operator.full_name}: {' '.join(str(error).split())[:150]}")
                compared.add(operator.full_name)
    assert not failures, "\n".join(dict.fromkeys(failures))
    assert len(compared) > 500
