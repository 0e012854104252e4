"""The names, signatures and modules in docs/reference.md are the real ones."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import crossent_triton as ct

from .. import oracle
from ..oracle import DEVICE, labels, randn

pytestmark = pytest.mark.host
REFERENCE = (Path(__file__).parents[2] / "docs" / "reference.md").read_text()
BLOCK = re.search(r"```text\n(.*?)```", REFERENCE, re.DOTALL)[1]
PRINTED = dict(re.findall(r"(\w+)\((.*?)\)", BLOCK, re.DOTALL))


def parameters(function):
    return [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]


def names(function):
    return list(inspect.signature(function).parameters)


def printed_parameters(text):
    keywords = PRINTED["divergence"].partition("*,")[2]
    return parameters(eval(f"lambda {' '.join(text.replace('<the keywords of divergence>', keywords).split())}: 0"))


@pytest.mark.parametrize("name", PRINTED)
def test_a_printed_signature_is_the_real_one(name):
    assert printed_parameters(PRINTED[name]) == parameters(getattr(ct, name))


def test_every_public_name_is_described():
    classes = {name for name in ct.__all__ if inspect.isclass(getattr(ct, name))}
    assert set(PRINTED) == set(ct.__all__) - classes
    assert [name for name in classes if not re.search(rf"(`|## ){name}\b", REFERENCE)] == []


def test_the_fields_of_the_named_tuples():
    table = REFERENCE.partition("## TokenStats")[2].partition("## TopK")[0]
    assert ct.TokenStats._fields == tuple(re.findall(r"^\| `(\w+)`", table, re.MULTILINE))
    assert ct.TopK._fields == ("log_probs", "indices")


def test_the_modules_take_the_options_of_their_functions():
    assert issubclass(ct.CrossEntropyLoss, torch.nn.CrossEntropyLoss)
    options = [each for each in parameters(ct.cross_entropy)[2:] if each[0] != "token_weight"]
    assert parameters(ct.CrossEntropyLoss) == options

    layer = printed_parameters(re.search(r"`LinearCrossEntropyLoss\((.*?), \.\.\.\)`", REFERENCE)[1])
    found, given_otherwise = parameters(ct.LinearCrossEntropyLoss), ("linear_bias", "token_weight")
    options = {each for each in parameters(ct.linear_cross_entropy)[3:-2] if each[0] not in given_otherwise}
    assert found[: len(layer)] == layer and set(found[len(layer) :]) == options


@pytest.mark.parametrize("module", [ct.CrossEntropyLoss, ct.LinearCrossEntropyLoss])
def test_a_module_passes_on_each_option(module):
    not_passed = {"size_average", "reduce", "in_features", "num_classes", "bias", "device", "dtype", "options"}
    assert {"weight", *module.OPTIONS} == set(names(module)) - not_passed


def test_the_linear_module_takes_a_normalizer_with_each_call(launches):
    module = ct.LinearCrossEntropyLoss(8, 20, bias=True, device=DEVICE, normalizer=3)
    hidden, target, weights = randn(5, 8), labels(5, 20), randn(5)
    logits = torch.nn.functional.linear(hidden.double(), module.linear.weight.double(), module.linear.bias.double())
    total = oracle.cross_entropy(logits, target, token_weight=weights, reduction="sum")
    oracle.assert_value(module(hidden, target, token_weight=weights, normalizer=16), total / 16)
    oracle.assert_value(module(hidden, target, token_weight=weights), total / 3)


def test_the_linear_module_refuses_an_adapter():
    class Adapted(torch.nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden) + hidden[..., :1]

    module = ct.LinearCrossEntropyLoss(8, 20)
    for adapted in (Adapted(8, 20), torch.nn.Sequential(torch.nn.Linear(8, 20), torch.nn.Linear(20, 20))):
        module.linear = adapted
        with pytest.raises(TypeError, match="plain Linear"):
            module(torch.zeros(5, 8), torch.zeros(5, dtype=torch.int64))
