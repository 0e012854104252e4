"""Values and gradients for class targets: sizes, options, layouts, and the inputs that have broken other losses."""

import math

import numpy
import pytest
import torch
import torch.nn.functional as F

from crossent_triton import CrossEntropyLoss, cross_entropy

from .. import oracle
from ..oracle import DEVICE, DTYPES, HALVES, check_cross_entropy, labels, leaf, randn, tensor
from .tilings import logits_in_a_part, threads_of_a_part

pytestmark = pytest.mark.usefixtures("backend")
NARROW, WIDE = 37, 1101
both_widths = pytest.mark.parametrize("classes", [NARROW, WIDE])


@pytest.mark.parametrize(
    ("probabilities", "label", "expected"),
    [([0.8, 0.1, 0.1], 0, 0.223), ([0.4, 0.3, 0.3], 0, 0.916), ([0.2, 0.7, 0.1], 1, 0.357)],
)
def test_worked_examples(probabilities, label, expected):
    logits, target = tensor([probabilities]).log(), tensor([label])
    assert cross_entropy(logits, target).item() == pytest.approx(expected, abs=5e-4)
    assert cross_entropy(logits, F.one_hot(target, 3).float()).item() == pytest.approx(expected, abs=5e-4)


@pytest.mark.headline
@pytest.mark.parametrize(
    ("tokens", "classes", "dtype"),
    [
        (5, 1, torch.float32),  # nothing to choose between
        (300, 10, torch.bfloat16),  # a thread a row, and a ragged last program
        (70, 128, torch.float16),  # narrow, in vectors
        (9, 513, torch.bfloat16),  # the narrowest that speculate
        (9, 1024, torch.float32),  # the widest that share a program
        (9, 1025, torch.bfloat16),  # the narrowest that do not
        (3, 32000, torch.float16),  # aligned
        (9, 50257, torch.bfloat16),  # odd: the rows start at every offset from a boundary
        (3, 151936, torch.float32),
    ],
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_sizes(tokens, classes, dtype, reduction, gpu_tilings):
    target = labels(tokens, classes, ignored=0.2)
    check_cross_entropy(randn(tokens, classes, dtype=dtype), target, reduction=reduction, upstream=0.25)


@pytest.mark.headline
@pytest.mark.compiled
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_more_parts_than_a_poll_has_threads(reduction):
    """Each program then takes several steps."""
    classes = 2 * threads_of_a_part() * logits_in_a_part(torch.bfloat16) + 7
    logits = randn(2, classes, dtype=torch.bfloat16)
    check_cross_entropy(logits, labels(2, classes), reduction=reduction, upstream=0.25)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_label_on_either_side_of_where_two_parts_meet(reduction, gpu_tilings):
    part = logits_in_a_part(torch.bfloat16)
    target = tensor([part - 1, part, 2 * part - 1, 2 * part])
    check_cross_entropy(randn(4, 3 * part, dtype=torch.bfloat16), target, reduction=reduction)


@pytest.mark.parametrize("classes", [WIDE, 50257])
def test_label_at_each_seam(classes):
    """In the head, in the tail, and on either side of where they meet the body."""
    columns = [0, 1, 6, 7, 8, 9, 15, classes // 2, *(classes - back for back in (16, 15, 9, 8, 7, 3, 2, 1))]
    check_cross_entropy(randn(16, classes, dtype=torch.bfloat16), tensor(columns))
    check_cross_entropy(randn(16, classes, dtype=torch.bfloat16), tensor(columns[::-1]))


@both_widths
@pytest.mark.parametrize(
    "options",
    [
        {"reduction": "sum", "ignore_index": 3},
        {"label_smoothing": 0.1, "normalizer": 7},
        {"label_smoothing": 1.0, "reduction": "none"},
        {"logit_scale": 0.0625, "z_loss": 0.01},
        {"softcap": 2.0},
        {"softcap": 1e4, "logit_scale": 3.0},
        {"softcap": 30.0, "logit_scale": 4.0, "label_smoothing": 0.2, "z_loss": 1e-3},
    ],
    ids=str,
)
def test_options(classes, options):
    target = labels(8, classes, 0.25, options.get("ignore_index", -100))
    check_cross_entropy(randn(8, classes), target, **options)
    check_cross_entropy(randn(8, classes), target, randn(classes).abs(), **options)


@both_widths
def test_module_and_other_label_dtypes(classes):
    logits, target, weight = randn(6, classes), labels(6, 30), randn(classes).abs()
    module = CrossEntropyLoss(weight, label_smoothing=0.1, softcap=30.0)
    expected = oracle.cross_entropy(logits.double(), target, weight, label_smoothing=0.1, softcap=30.0)
    for dtype in (torch.int64, torch.int32, torch.uint8):
        oracle.assert_value(module(logits, target.to(dtype)), expected)
    oracle.assert_value(module(logits, target, normalizer=weight[target].sum() * 2), expected / 2)
    assert list(module.state_dict()) == ["weight"]


@both_widths
@pytest.mark.parametrize("options", [{}, {"reduction": "none", "z_loss": 0.01}, {"label_smoothing": 0.1}], ids=str)
def test_token_weights_of_either_sign(classes, options):
    target, weights = labels((2, 3), classes, 0.3), randn(2, 3)
    check_cross_entropy(randn(2, classes, 3), target, randn(classes).abs(), token_weight=weights, **options)
    check_cross_entropy(randn(2, classes, 3), randn(2, classes, 3).softmax(1), token_weight=weights > 0, **options)
    logits = randn(2, classes, 3)
    expected = oracle.cross_entropy(logits.double(), target, token_weight=weights)
    oracle.assert_value(CrossEntropyLoss()(logits, target, token_weight=weights), expected)


def test_numpy_numbers_as_options():
    check_cross_entropy(randn(2, WIDE), labels(2, WIDE), softcap=numpy.float32(4), normalizer=numpy.float32(3))


def test_legacy_reduction_arguments():
    logits, target = randn(4, NARROW), labels(4, NARROW)
    with pytest.warns(UserWarning, match="size_average"):
        assert cross_entropy(logits, target, None, False) == cross_entropy(logits, target, reduction="sum")


def test_confident_target_keeps_its_small_gradient():
    logits = torch.zeros(1, 1000, device=DEVICE, dtype=torch.bfloat16)
    logits[0, 5] = math.log(0.999 / 0.001 * 999)
    exact = logits.double().softmax(1)[0, 5].item() - 1
    cross_entropy(logits.requires_grad_(), tensor([5])).backward()
    assert exact == pytest.approx(-0.001, rel=0.01)
    assert logits.grad[0, 5].item() == pytest.approx(exact, rel=0.01)


@both_widths
def test_large_shared_offset(classes):
    assert cross_entropy(tensor([[1e8] * 4]), tensor([0])).item() == pytest.approx(math.log(4))
    check_cross_entropy(randn(4, classes) + 1e5, labels(4, classes), label_smoothing=0.1)
    check_cross_entropy(randn(4, classes) - 20, labels(4, classes))
    check_cross_entropy(torch.full((2, classes), 3e38, device=DEVICE), labels(2, classes), logit_scale=0.5)


def test_fp16_loss_scaling_loses_no_more_entries_than_pytorch():
    logits, target = randn(256, 32000, dtype=torch.float16), labels(256, 32000)
    ours, theirs = leaf(logits), leaf(logits)
    (cross_entropy(ours, target) * 1024).backward()
    (F.cross_entropy(theirs.float(), target) * 1024).backward()
    # An entry at the very threshold of underflow can round either way in fp32.
    assert (ours.grad == 0).sum() <= (theirs.grad == 0).sum() + 4


@pytest.mark.parametrize("classes", [5, WIDE])
def test_softcap_does_not_count_the_padding(classes):
    loss, _ = check_cross_entropy(torch.zeros(2, classes, device=DEVICE), labels(2, classes), softcap=1.0)
    assert loss.item() == pytest.approx(math.log(classes))


@pytest.mark.parametrize("masked", [-math.inf, torch.finfo(torch.float32).min])
def test_only_the_last_logit_is_finite(masked):
    logits = torch.full((2, 70001), masked, device=DEVICE)
    logits[:, -1] = 1.5
    loss, gradient = check_cross_entropy(logits, tensor([70000, 70000]))
    assert loss == 0 and not gradient.any()


@both_widths
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1}, {"softcap": 5.0}], ids=str)
def test_nan_and_infinities_stay_in_their_rows(classes, options):
    logits = randn(6, classes)
    logits[1, classes // 2], logits[2, 3], logits[3], logits[4, 7], logits[5, 9] = math.nan, math.inf, *[-math.inf] * 3
    loss, _ = check_cross_entropy(logits, tensor([0, 0, 0, 0, 0, 9]), reduction="none", **options)
    assert loss[0].isfinite() and loss[1].isnan()


@both_widths
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_nan_in_an_ignored_row_reaches_nothing(classes, reduction):
    clean, target = randn(3, classes), tensor([1, -100, 2])
    dirty = leaf(clean.index_fill(0, tensor([1]), math.nan))
    loss = cross_entropy(dirty, target, reduction=reduction, z_loss=0.1)
    loss.sum().backward()
    exact = oracle.double(clean)
    expected = oracle.cross_entropy(exact, target, reduction=reduction, z_loss=0.1)
    expected.sum().backward()
    oracle.assert_value(loss, expected)
    oracle.assert_gradient(dirty.grad, exact.grad)


@both_widths
@pytest.mark.parametrize(("options", "expected"), [({}, math.nan), ({"reduction": "sum"}, 0), ({"normalizer": 0}, 0)])
def test_every_label_ignored(classes, options, expected):
    logits = leaf(randn(4, classes))
    loss = cross_entropy(logits, labels(4, classes, ignored=1.0), **options)
    loss.backward()
    assert loss.item() == pytest.approx(expected, nan_ok=True)
    assert not logits.grad.any()


@both_widths
def test_zero_normalizer_with_counted_tokens(classes):
    logits = leaf(randn(4, classes))
    loss = cross_entropy(logits, labels(4, classes), normalizer=tensor(0))
    loss.backward()
    assert loss == 0 and not logits.grad.any()


@both_widths
def test_micro_batches_add_up_to_the_joint_batch(classes):
    logits, target = leaf(randn(16, classes)), torch.cat([labels(6, classes, 0.5), labels(10, classes, 0.1)])
    cross_entropy(logits[:6], target[:6], normalizer=12).backward()
    cross_entropy(logits[6:], target[6:], normalizer=tensor(12)).backward()
    exact = oracle.double(logits)
    F.cross_entropy(exact, target).backward()
    oracle.assert_gradient(logits.grad, exact.grad)


@both_widths
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    "view",
    [
        lambda x, v: x[:12, 0, :v],
        lambda x, v: x[:12, 0, 3 : v + 3],
        lambda x, v: x.flatten()[1 : 12 * v + 1].view(12, v),
        lambda x, v: x[:12, 0, : 2 * v : 2],
        lambda x, v: x[:12, 0, :v].t().contiguous().t(),
        lambda x, v: x[:1, 0, :v].expand(12, v),
    ],
    ids=["vocabulary slice", "offset slice", "past alignment", "every other class", "transposed", "expanded"],
)
def test_strides(classes, view, reduction):
    logits = view(randn(12, 3, 2 * classes + 5, dtype=torch.bfloat16), classes)
    check_cross_entropy(logits, labels(24, classes)[::2], reduction=reduction)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_row_offsets_past_32_bits(reduction):
    stride = 2**30 + 8
    logits = torch.empty(2 * stride + WIDE, dtype=torch.bfloat16, device=DEVICE).as_strided((3, WIDE), (stride, 1))
    logits.copy_(randn(3, WIDE))
    check_cross_entropy(logits, labels(3, WIDE), reduction=reduction)
    check_cross_entropy(logits[:, :NARROW], labels(3, NARROW), reduction=reduction)
    check_cross_entropy(logits[:, :NARROW].t(), labels(NARROW, 3), reduction=reduction)


@pytest.mark.parametrize(
    "shape", [(NARROW,), (WIDE,), (2, NARROW, 5), (2, 3, 17, 9), (2, 150, 3, 2), (2, 1100, 3), (2, 4, 3, 2, 5)], ids=str
)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_shapes(shape, reduction):
    classes = shape[min(1, len(shape) - 1)]
    target = labels(shape[:1] + shape[2:], classes, 0.2) if len(shape) > 1 else tensor(2)
    check_cross_entropy(randn(*shape), target, reduction=reduction)


@both_widths
@pytest.mark.parametrize("dtype", HALVES)
def test_shifted_sequence_view(classes, dtype):
    logits, target = randn(2, 5, classes, dtype=dtype), labels((2, 5), classes)
    check_cross_entropy(logits[:, :-1].transpose(1, 2), target[:, 1:])


def test_many_narrow_rows():
    """More than one program sums."""
    check_cross_entropy(randn(140000, 3), labels(140000, 3, 0.1))


def test_more_tokens_than_one_block_of_the_count():
    check_cross_entropy(randn(8200, 513), labels(8200, 513, 0.99), randn(513).abs())


@pytest.mark.parametrize("dtype", DTYPES)
def test_result_is_fp32_and_may_be_changed_in_place(dtype):
    logits, target = leaf(randn(4, WIDE, dtype=dtype)), labels(4, WIDE)
    before, loss = logits.detach().clone(), cross_entropy(logits, target)
    assert loss.dtype == torch.float32
    loss *= 3
    loss.backward()
    exact = oracle.double(logits)
    (F.cross_entropy(exact, target) * 3).backward()
    oracle.assert_gradient(logits.grad, exact.grad)
    assert torch.equal(logits, before)
