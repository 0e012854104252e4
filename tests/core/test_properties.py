"""What must not change the results of any function: where its tensors lie, its back end, and ignored tokens."""

import math

import pytest
import torch
import torch.nn.functional as F

from ..linear.plans import STRATEGY_NAMES, force, has_epilogue
from ..oracle import DEVICE
from .random_calls import KINDS, SEEDS, Draw, assert_same_results, random_call, results_of, with_each_tensor

each_kind = pytest.mark.parametrize("kind", KINDS)
each_seed = pytest.mark.parametrize("seed", SEEDS)


@pytest.fixture
def draw(kind, seed, monkeypatch, launches):
    """Also cuts a head into several tiles, by a random strategy."""
    draw = Draw(f"{kind} {seed}")
    force(monkeypatch, draw.choice(STRATEGY_NAMES), rows=8)
    yield draw
    if kind.endswith("epilogue") and has_epilogue():
        assert "head_kernel" in launches


def in_a_narrower_dtype(draw, name, tensor):
    """Any integer dtype that the argument takes, and that holds its values."""
    if tensor.dtype != torch.int64:
        return tensor
    dtypes = [torch.int64, torch.int32] + [torch.uint8] * (name != "support")
    return tensor.to(draw.choice([dtype for dtype in dtypes if (tensor.to(dtype).long() == tensor).all()][-2:]))


def in_other_strides(draw, tensor, aligned=False):
    """The same values in a random order of dimensions, off a boundary, with junk in the gaps.

    If `aligned`, the rows stay whole and start on boundaries.
    """
    order, strides = list(reversed(range(tensor.dim()))), [0] * tensor.dim()
    if not aligned and draw.maybe(0.7):
        draw.shuffle(order)
    extent = 1 if aligned else draw.choice([1, 1, 1, 2])
    for dim in order:
        strides[dim] = extent
        extent = extent * tensor.shape[dim] + draw.choice([0, 8] if aligned else [0, 0, 1, 8])
    offset = draw.choice([0, 8] if aligned else [0, 1, 3, 8])
    storage = tensor.new_full((offset + extent,), math.nan if tensor.is_floating_point() else 99)
    return storage.as_strided(tensor.shape, strides, offset).copy_(tensor)


@each_seed
@each_kind
def test_any_strides_offset_and_integer_dtype_give_what_contiguous_copies_give(kind, draw, monkeypatch):
    def laid_out(name, tensor):
        tensor = in_a_narrower_dtype(draw, name, tensor)
        tensor = in_other_strides(draw, tensor, aligned=name == "linear_weight" and kind.endswith("epilogue"))
        if tensor.dim() > 1 and name != "linear_weight" and draw.maybe(0.1):
            return tensor[-1:].expand_as(tensor)
        return tensor

    def copied(name, tensor):
        dtype = tensor.dtype if tensor.is_floating_point() or name == "mask" else torch.int64
        return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)

    drawn = random_call(draw, kind, ignores=draw.maybe())
    for backend in ("torch", "triton"):
        monkeypatch.setenv("CROSSENT_BACKEND", backend)
        call = with_each_tensor(drawn, laid_out)
        expected = results_of(with_each_tensor(call, copied))
        assert_same_results(results_of(call, lambda upstream: in_other_strides(draw, upstream)), expected, call)


def junk_like(draw, tensor):
    values = [math.nan, math.inf, -math.inf, 0, -3e4] if tensor.is_floating_point() else [-7, 2**40, -1, 10**6]
    choices = torch.tensor(values, dtype=tensor.dtype, device=DEVICE)
    return choices[torch.randint(len(values), tensor.shape)] if draw.maybe() else choices[draw.randrange(3)]


def with_junk(draw, tensor, ignored):
    trailing = (1,) * (tensor.dim() - ignored.dim())
    return torch.where(ignored.view(*ignored.shape, *trailing), junk_like(draw, tensor), tensor)


@each_seed
@each_kind
def test_the_back_ends_agree_whatever_ignored_tokens_hold(kind, draw, monkeypatch):
    call = random_call(draw, kind, ignores=not kind.startswith("binary"))
    shift = call.arguments.get("shift", 0)
    # The positions whose target, `shift` further on, is ignored or past the end.
    unscored = F.pad(call.ignored, (0, shift), value=True)[..., shift:]

    def spoiled(name, tensor):
        if name in ("input", "logits", "teacher_input", "teacher_logits"):
            return with_junk(draw, tensor, unscored)
        if name in ("token_weight", "temperature", "support") or (name == "target" and "mask" in call.arguments):
            return with_junk(draw, tensor, call.ignored)
        return tensor.clone()

    monkeypatch.setenv("CROSSENT_BACKEND", "torch")
    expected = results_of(with_each_tensor(call, lambda name, tensor: tensor.clone()))
    for backend in ("torch", "triton"):
        monkeypatch.setenv("CROSSENT_BACKEND", backend)
        found = results_of(
            with_each_tensor(call, spoiled),
            lambda upstream: with_junk(draw, upstream, unscored) if upstream.dim() else upstream,
        )
        assert_same_results(found, expected, call)


@pytest.mark.parametrize("seed", SEEDS[:2])
@each_kind
def test_tensors_made_under_inference_mode(kind, draw, monkeypatch):
    def made_under_inference_mode(name, tensor):
        with torch.inference_mode(not call.arguments[name].requires_grad):
            return tensor.clone()

    call = random_call(draw, kind, ignores=True)
    for backend in ("torch", "triton"):
        monkeypatch.setenv("CROSSENT_BACKEND", backend)
        expected = results_of(with_each_tensor(call, lambda name, tensor: tensor.clone()))
        assert_same_results(results_of(with_each_tensor(call, made_under_inference_mode)), expected, call)
