"""The head as machine code, at each of this card's tilings. The interpreter has no pipeline and no tensor cores."""

import pytest
import torch
import torch.nn.functional as F

from crossent_triton import linear_cross_entropy, linear_token_stats
from crossent_triton.core.backend import kernels
from crossent_triton.kernels import tiling as table

from .. import oracle
from ..oracle import DEVICE, leaf, relative_error
from .plans import force, has_epilogue, this_arch
from .test_epilogue import ROUNDING, bf16, check

pytestmark = pytest.mark.compiled
# More steps than any tiling has stages, so that each buffer is used again. The last step is ragged.
TILINGS = table.MATMULS.get(this_arch(), table.MATMULS[90]).tilings
HIDDEN = max(each.depth * (each.stages + 1) for each in TILINGS.values()) + 8
MULTIPROCESSORS = 2


@pytest.fixture(autouse=True)
def matmuls(monkeypatch):
    """The tiling and the count of programs of each launch of the matmul, on a card so small that they take turns."""
    if not has_epilogue():
        pytest.skip("this GPU has no epilogue")
    head, found = kernels("head"), []
    launch, machine = head.launch, head.machine_of(torch.device(DEVICE))._replace(multiprocessors=MULTIPROCESSORS)

    def recording(kernel, device, programs, *arguments, **options):
        if kernel is head.head_kernel:
            found.append((next(each for each in arguments if isinstance(each, table.Matmul)), programs))
        launch(kernel, device, programs, *arguments, **options)

    monkeypatch.setattr(head, "machine_of", lambda device: machine)
    monkeypatch.setattr(head, "launch", recording)
    yield found
    assert found, "the matmul did not run"


@pytest.fixture(params=TILINGS, ids="from {}".format)
def tiling(request, monkeypatch):
    """Each row of the table, for a hidden size that is quick to emulate."""
    chosen = TILINGS[request.param]
    monkeypatch.setattr(table, "MATMULS", {this_arch(): table.CardMatmuls({0: chosen})})
    return chosen


def programs_for(tiling):
    """Of `uneven_tiles`."""
    return MULTIPROCESSORS * tiling.resident or 10


def head_of(tokens, classes, far_behind=(), hidden_size=HIDDEN):
    """The labels of the tokens that are `far_behind` are so by 100 nats, which the guard must see to."""
    hidden, head, bias, target = bf16(tokens=(tokens,), hidden=hidden_size, classes=classes, ignored=0)
    head, far_behind = head / 4, list(far_behind)
    hidden[:, 0], head[:, 0] = 0, 0
    hidden[far_behind, 0], head[17, 0], target[far_behind] = 100, -1, 17
    return hidden, head, bias, target


def uneven_tiles(tiling, hidden_size=HIDDEN):
    """Two tiles of rows by five of classes, the last of each ragged. Labels are on both sides of every quarter."""
    tokens, classes = tiling.rows + 40, 4 * tiling.columns + 9
    hidden, head, bias, target = head_of(tokens, classes, far_behind=(50, tokens - 1), hidden_size=hidden_size)
    seams = torch.arange(tiling.columns // 4, classes, tiling.columns // 4, device=DEVICE)
    edges = torch.cat([seams - 1, seams, seams.new_tensor([0, classes - 1, -100])])
    target[: len(edges)] = edges
    return hidden, head, bias, target


@pytest.mark.parametrize("strategy", ["keep", "recompute"])
def test_several_tiles_to_a_program(tiling, strategy, matmuls, monkeypatch):
    """To recompute, forward stores no tile, and backward stores the gradient itself."""
    force(monkeypatch, strategy, rows=2 * tiling.rows, columns=5 * tiling.columns)
    check(*uneven_tiles(tiling), reduction="none")
    assert matmuls == [(tiling, programs_for(tiling))] * (1 if strategy == "keep" else 2)


def test_in_quarters_with_every_statistic(tiling, matmuls, monkeypatch):
    force(monkeypatch, "keep", rows=2 * tiling.rows, columns=5 * tiling.columns)
    *tensors, target = uneven_tiles(tiling)
    ours, exact = [leaf(each) for each in tensors], [oracle.double(each) for each in tensors]
    options = {"softcap": 60.0, "temperature": torch.linspace(0.5, 1, len(target), device=DEVICE)}
    found = linear_token_stats(*ours[:2], target, linear_bias=ours[2], entropy=True, argmax=True, **options)
    *expected, argmax = oracle.token_stats(F.linear(*exact), target, **options)
    oracle.assert_value(torch.stack(found[:3]), torch.stack(expected))
    assert torch.equal(found.argmax, argmax) and expected[0].min() < -45
    gradients = torch.autograd.grad(found.log_probs.sum(), ours), torch.autograd.grad(expected[0].sum(), exact)
    assert all(relative_error(a, b) < ROUNDING for a, b in zip(*gradients, strict=True))
    assert matmuls == [(table.in_quarters(tiling), programs_for(tiling))]


def test_more_tiles_of_rows_than_share_the_classes(monkeypatch):
    """The last group of rows is short."""
    tiling = table.matmul_tiling(this_arch(), HIDDEN)
    tokens = (table.MATMUL_GROUP + 1) * tiling.rows + 1
    force(monkeypatch, "keep", rows=tokens, columns=2 * tiling.columns)
    check(*head_of(tokens, tiling.columns + 1), reduction="none")


@pytest.mark.emulated
def test_the_guards_work_grows_with_the_count_of_flagged_rows():
    from .. import ptxrun

    tokens, classes, together = 512, 256, kernels("head").GATHERED_ROWS

    def readings_of_the_head(far_behind):
        hidden, head, bias, target = head_of(tokens, classes, far_behind)
        with ptxrun.record() as launches:
            losses = linear_cross_entropy(hidden, head, target, linear_bias=bias, reduction="none")
        logits = F.linear(hidden.double(), head.double(), bias.double())
        oracle.assert_value(losses, F.cross_entropy(logits, target, reduction="none"))
        return sum(each.loaded for each in launches if each.name == "redo_kernel") / head.nbytes

    assert readings_of_the_head([]) < 0.001
    # Once for the peaks and once for the exponentials. The fraction is the bias and the hidden states.
    assert 2 <= readings_of_the_head([300]) < 3
    assert 2 <= readings_of_the_head(range(0, tokens, 32)) < 3
    assert 4 <= readings_of_the_head(range(0, 7 * (together + 1), 7)) < 6
