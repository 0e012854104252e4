"""What a user's mypy sees."""

import re

import pytest

api = pytest.importorskip("mypy.api")
PROGRAM = """
import torch
import crossent_triton as ct

x = torch.zeros(1, 1)
reveal_type(ct.cross_entropy(x, x, softcap=30.0))
reveal_type(ct.linear_cross_entropy(x, x, x, shift=2))
reveal_type(ct.divergence(x, x))
reveal_type(ct.linear_divergence(x, x, x, x))
reveal_type(ct.binary_cross_entropy_with_logits(x, x))
reveal_type(ct.CrossEntropyLoss()(x, x))
reveal_type(ct.LinearCrossEntropyLoss(1, 1)(x, x))
reveal_type(ct.token_stats(x, x).log_probs)
reveal_type(ct.linear_token_stats(x, x, x).logsumexp)
reveal_type(ct.cross_entropy(x, x, return_stats=True)[1].log_probs)
reveal_type(ct.linear_cross_entropy(x, x, x, return_stats=True)[1].log_probs)
reveal_type(ct.CrossEntropyLoss(return_stats=True)(x, x)[1].log_probs)
reveal_type(ct.LinearCrossEntropyLoss(1, 1, return_stats=True)(x, x)[0])
ct.cross_entropy(x, x, soft_cap=30.0)
"""


@pytest.mark.host
def test_results_are_tensors_or_token_stats():
    output = api.run(["--config-file=", "--follow-imports=silent", "--ignore-missing-imports", "-c", PROGRAM])[0]
    assert re.findall(r'Revealed type is "(.*)"', output) == ["torch._tensor.Tensor"] * 13, output
    refused = {line.split(":")[1] for line in output.splitlines() if ": error:" in line}
    assert len(refused) == 1 and "soft_cap" in output, output
