"""`gradient_tolerance`: the error that it promises, its lack of bias, and where it has to be exact instead."""

import itertools
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import crossent_triton as ct
from bench.inputs import like_a_language_model
from bench.measure import peak_bytes
from crossent_triton.linear import cards, planner, tokens
from crossent_triton.linear.backward import SampledBackward, sampled, sampled_costs
from crossent_triton.linear.functional import Head, score_head
from crossent_triton.linear.routes import EpilogueRoute, HalfLibraryRoute, LibraryRoute
from crossent_triton.linear.strategies import GradientInForward, Keep

from .. import oracle
from ..oracle import DEVICE, leaf, randn, relative_error
from .plans import STRATEGY_NAMES, always_sample, force
from .test_cards import CARDS
from .test_epilogue import ROUNDING
from .test_planner import HEADS, estimated_seconds, problem
from .test_work_and_memory import events_of, without_the_interpreters_garbage  # noqa: F401

N, H, V = 200, 32, 1003
TOLERANCE = 0.03
BOTH = {"over_some_classes", "over_some_tokens"}


@pytest.fixture
def draws(monkeypatch):
    """The gradients that were sampled, by the name of the method. At these sizes sampling would not pay."""
    return always_sample(monkeypatch)


@pytest.fixture
def plain(monkeypatch):
    monkeypatch.setenv("CROSSENT_BACKEND", "torch")


def operands(dtype=torch.bfloat16, count=N, steepness=1.6):
    hidden, head, target = like_a_language_model(count, H, V, steepness)
    return hidden.detach().to(dtype), head.detach().to(dtype), target


def gradients(function, hidden, head, *rest, upstream=1.0, **options):
    wanted = leaf(hidden), leaf(head)
    return torch.autograd.grad((function(*wanted, *rest, **options) * upstream).sum(), wanted)


def errors(hidden, head, target, tolerance=TOLERANCE, **options):
    found = gradients(ct.linear_cross_entropy, hidden, head, target, gradient_tolerance=tolerance, **options)
    exact = gradients(oracle.linear_cross_entropy, hidden.double(), head.double(), target, **options)
    return [relative_error(a, b) for a, b in zip(found, exact, strict=True)]


def assert_within(found, tolerance=TOLERANCE, rounding=ROUNDING):
    assert all(error <= math.hypot(1.25 * tolerance, rounding) for error in found), found


@pytest.mark.headline
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_strategy_in_several_tiles(strategy, dtype, draws, backend, monkeypatch):
    force(monkeypatch, strategy, rows=128, columns=V)
    hidden, head, target = operands(dtype)
    target[::9] = -100
    found = errors(hidden, head, target)
    assert_within(found)
    assert set(draws) == BOTH and found[0] > TOLERANCE / 3


@pytest.mark.parametrize("tolerance", [0.003, 0.01, 0.1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_each_tolerance(tolerance, dtype, draws, plain):
    assert_within(errors(*operands(dtype, steepness=2.5), tolerance), tolerance, rounding=0)
    assert set(draws) == BOTH


def with_near_equal_rows(hidden, head, target):
    """Two groups of rows that differ little within each. A token's mass is all in one, so its terms nearly cancel."""
    side = torch.arange(V, device=DEVICE) % 2 * 2 - 1
    head[:, 1], hidden[:, 1] = side * 8, side[target] * 1.5
    return hidden, head, target


HARD = {
    "near-equal rows": (with_near_equal_rows, {}),
    "a large common row": (lambda hidden, head, target: (hidden, head + 4, target), {"z_loss": 1e-4}),
    "a few tokens": (lambda hidden, head, target: (hidden[:3], head, target[:3]), {}),
    "a tiny upstream gradient": (lambda *given: given, {"upstream": 1e-25}),
    "a huge upstream gradient": (lambda *given: given, {"upstream": 1e25}),
    "every option": (
        lambda *given: given,
        {"softcap": 30.0, "logit_scale": 1.2, "label_smoothing": 0.1, "z_loss": 0.01},
    ),
}


@pytest.mark.parametrize("case", HARD)
def test_hard_cases(case, draws, backend):
    changed, options = HARD[case]
    hidden, head, target = changed(*operands())
    rounding = errors(hidden, head, target, None, **options)
    for error, exact_error in zip(errors(hidden, head, target, **options), rounding, strict=True):
        assert_within([error], rounding=2 * exact_error)
    assert "over_some_classes" in draws


@pytest.mark.parametrize("through", ["log_probs", "logsumexp", "softcap"])
def test_the_heads_common_row_counts_only_where_it_should(through, draws, backend):
    """It drops out of a log-probability. There the exact backward would leave its rounding times that row."""
    hidden, head, target = operands()
    hidden[:, 1], head[:, 1] = 0, 200

    def statistic(hidden, head, **options):
        options["softcap"] = 50.0 if through == "softcap" else None
        return ct.linear_token_stats(hidden, head, target, **options)[through == "logsumexp"]

    found = gradients(statistic, hidden, head, gradient_tolerance=0.01)
    reference = torch.bfloat16 if through == "softcap" else torch.float64  # there it has the exact one's rounding
    assert_within([relative_error(found[0], gradients(statistic, hidden.to(reference), head.to(reference))[0])], 0.01)
    assert "over_some_classes" in draws


@pytest.mark.parametrize("source", ["token_weight", "upstream"])
def test_uneven_and_signed_weights_of_a_frozen_head_too(source, draws, backend):
    hidden, head, target = operands()
    weights = randn(N, scale=1).mul(2).exp() * randn(N).sign()
    options = {source: weights, "reduction": "none"}
    assert_within(errors(hidden, head, target, **options))

    def frozen(hidden, head, target, **options):
        return ct.linear_cross_entropy(hidden, head.detach(), target, **options) + 0 * head.sum()

    found = gradients(frozen, hidden, head, target, gradient_tolerance=TOLERANCE, **options)
    exact = gradients(oracle.linear_cross_entropy, hidden.double(), head.double(), target, **options)
    assert_within([relative_error(found[0], exact[0])])
    assert draws.count("over_some_classes") == 2


def test_banned_classes_do_not_stop_the_sampling(draws, plain):
    hidden, head, target = operands(torch.float32)
    bias = torch.zeros(V, device=DEVICE)
    bias[::16] = -math.inf  # the very columns that the survey takes its unit from
    found, exact = (
        gradients(
            ct.linear_cross_entropy,
            hidden,
            head,
            (target | 1).clamp(max=V - 2),
            linear_bias=bias,
            gradient_tolerance=tolerance,
        )
        for tolerance in (TOLERANCE, None)
    )
    assert_within([relative_error(a, b) for a, b in zip(found, exact, strict=True)])
    assert set(draws) == BOTH


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_operands_whose_squares_are_out_of_range(scale, draws, plain):
    hidden, head, target = operands(torch.float32)
    assert_within(errors(hidden * scale, head / scale, target))


@pytest.mark.parametrize("head_scale", [0.0, 0.002])
def test_a_head_of_zeros_and_a_fresh_one(head_scale, draws, backend):
    hidden, _, target = operands()
    head, options = randn(V, H, scale=head_scale, dtype=torch.bfloat16), {"gradient_tolerance": 0.005}
    found = gradients(ct.linear_cross_entropy, hidden, head, target, **options)
    exact = gradients(oracle.linear_cross_entropy, hidden.double(), head.double(), target)
    assert_within([relative_error(found[1], exact[1])], 0.005)
    assert relative_error(found[0], exact[0]) < 0.008 if head_scale else not found[0].any()
    assert "over_some_classes" not in draws or head_scale


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
def test_a_student_close_to_its_teacher(beta, draws, backend):
    hidden, head, _ = operands(torch.float32)
    teacher = hidden + randn(N, H, scale=0.01), head
    found = gradients(ct.linear_divergence, hidden, head, *teacher, beta=beta, gradient_tolerance=TOLERANCE)
    exact = gradients(ct.linear_divergence, *(each.double() for each in (hidden, head, *teacher)), beta=beta)
    assert_within([relative_error(a, b) for a, b in zip(found, exact, strict=True)])
    assert set(draws) == BOTH


def test_statistics_keep_their_bits_and_an_adapter_and_a_bias_stay_exact(draws, backend):
    hidden, head, target = operands(torch.float32)
    tensors = [leaf(each) for each in (hidden, head, randn(V), randn(N, 4), randn(V, 4, scale=0.1))]
    target, results = torch.stack([target, target.roll(1)], 1), []
    for tolerance in (None, TOLERANCE):
        scores = score_head(Head(*tensors), target, reduction=None, entropy=True, gradient_tolerance=tolerance)
        results.append((scores.stats[:3], torch.autograd.grad(scores.log_probs.sum() + scores.entropy.sum(), tensors)))
    (stats, exact), (same_stats, found) = results
    assert all(map(torch.equal, stats, same_stats)) and set(draws) == BOTH
    assert_within([relative_error(a, b) for a, b in zip(found[:2], exact[:2], strict=True)])
    assert all(relative_error(a, b) < 1e-5 for a, b in zip(found[2:], exact[2:], strict=True))


def test_there_is_no_bias_and_no_row_is_left_at_zero(draws, plain, monkeypatch):
    hidden, head, target = operands(torch.float32)
    exact, found = gradients(oracle.linear_cross_entropy, hidden.double(), head.double(), target), []
    for seed in range(64):
        offsets = sampled.random.Random(seed).choices(range(sampled.CERTAIN), k=2)
        monkeypatch.setattr(sampled, "offsets_from", lambda seed, offsets=offsets: offsets)
        found.append(gradients(ct.linear_cross_entropy, hidden, head, target, gradient_tolerance=0.1))
    for each, expected in zip(zip(*found, strict=True), exact, strict=True):
        one = sum(relative_error(draw, expected) for draw in each) / 64
        assert one > 0.01 and relative_error(torch.stack(each).mean(0), expected) < one / 6
        assert all(draw.any(1).all() for draw in each)


def test_each_blocks_sum_of_the_hidden_states_gradient_is_exact(draws, backend):
    hidden, head, target = operands(torch.float32)
    found = gradients(ct.linear_cross_entropy, hidden, head, target, gradient_tolerance=0.1)[0]
    exact = gradients(oracle.linear_cross_entropy, hidden.double(), head.double(), target)[0]
    assert relative_error(found, exact) > 0.03 and relative_error(found[:128].sum(0), exact[:128].sum(0)) < 1e-3


def test_the_same_call_draws_the_same_and_leaves_the_generator_alone(draws, backend, monkeypatch):
    hidden, head, target = operands()
    seeds, offsets_from, state = [], sampled.offsets_from, torch.get_rng_state()
    monkeypatch.setattr(sampled, "offsets_from", lambda seed: seeds.append(seed) or offsets_from(seed))
    first, _, again = (
        gradients(ct.linear_cross_entropy, hidden, head, labels, gradient_tolerance=TOLERANCE)
        for labels in (target, target.roll(1), target)
    )
    assert all(map(torch.equal, first, again)) and seeds[0] == seeds[2] != seeds[1]
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("trouble", ["NaN", "infinite upstream", "zero upstream", "capturing", "too large for fp16"])
def test_where_it_has_to_be_exact(trouble, draws, backend, monkeypatch):
    hidden, head, target = operands(torch.float16)
    options = {"upstream": {"infinite upstream": math.inf, "zero upstream": 0.0}.get(trouble, 1.0), "reduction": "none"}
    if trouble == "NaN":  # which has to reach a GradScaler
        hidden[3, 3] = math.nan
    elif trouble == "too large for fp16":
        hidden[:, 1], head[:, 1], head[:, 2], hidden[:, 2] = 0, randn(V, scale=300), 0, randn(N, scale=5000)
    for module in (tokens, sampled):
        monkeypatch.setattr(module, "is_capturing", lambda tensor: trouble == "capturing")
    found = gradients(ct.linear_cross_entropy, hidden, head, target, gradient_tolerance=TOLERANCE, **options)
    exact = gradients(ct.linear_cross_entropy, hidden, head, target, **options)
    torch.testing.assert_close(found, exact, rtol=0, atol=0, equal_nan=True)
    assert draws == []


@pytest.mark.host
@pytest.mark.parametrize("mode", ["compiled", "checkpointed", "module"])
def test_pytorchs_modes_under_autocast_give_the_eager_bits(mode, draws, launches):
    hidden, head, target = operands(torch.float32)
    module = ct.LinearCrossEntropyLoss(H, V, gradient_tolerance=TOLERANCE, device=DEVICE)

    def eager(hidden, head, target, tolerance=TOLERANCE):
        return ct.linear_cross_entropy(hidden, head, target, gradient_tolerance=tolerance)

    torch.compiler.reset()
    function = {
        "compiled": torch.compile(eager, fullgraph=True, backend="aot_eager"),
        "checkpointed": lambda *given: checkpoint(eager, *given, use_reentrant=False),
        "module": lambda hidden, head, target: torch.func.functional_call(
            module, {"linear.weight": head}, (hidden, target)
        ),
    }[mode]
    with torch.autocast(DEVICE, torch.bfloat16):
        found, expected = gradients(function, hidden, head, target), gradients(eager, hidden, head, target)
    assert all(map(torch.equal, found, expected)) and len(draws) == 4


@pytest.mark.host
def test_a_compiled_graph_for_any_size_takes_each_tolerance(draws, plain):
    torch.compiler.reset()
    compiled = torch.compile(ct.linear_cross_entropy, fullgraph=True, dynamic=True, backend="aot_eager")
    hidden, head, target = operands(torch.float32)
    exact = gradients(oracle.linear_cross_entropy, hidden.double(), head.double(), target)
    for tolerance in (0.1, 0.02):
        error = relative_error(gradients(compiled, hidden, head, target, gradient_tolerance=tolerance)[0], exact[0])
        assert tolerance / 2 < error < tolerance * 1.25


@pytest.mark.host
@pytest.mark.parametrize("strategy", STRATEGY_NAMES)
def test_the_flop_counter_is_told_what_ran(strategy, draws, plain, monkeypatch):
    force(monkeypatch, strategy, rows=128, columns=V)
    given, ran = operands(torch.float32), []

    def step():
        gradients(ct.linear_cross_entropy, *given, gradient_tolerance=TOLERANCE)

    for event in events_of(step, record_shapes=True):
        if event.name in ("aten::mm", "aten::addmm", "aten::addmm_"):
            (rows, depth), (_, columns) = event.input_shapes[event.name != "aten::mm" :][:2]
            ran.append(2 * rows * depth * columns)
    with FlopCounterMode(display=False) as counter:
        step()
    assert counter.get_total_flops() == sum(ran)


def test_the_host_waits_once_more_for_a_tile(draws, launches, monkeypatch):
    given, reads, tolist = operands(), [], torch.Tensor.tolist
    monkeypatch.setattr(torch.Tensor, "tolist", lambda tensor: reads.append(1) or tolist(tensor))
    events = events_of(lambda: gradients(ct.linear_cross_entropy, *given, gradient_tolerance=TOLERANCE))
    names = [event.name for event in events if event.cpu_parent is None or "Backward" in event.cpu_parent.name]
    assert len(reads) == 1 and "aten::item" not in names and set(draws) == BOTH
    assert sum(event.name == "aten::nonzero" for event in events) == 1


@pytest.mark.host
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("shape", [(600, 64, 6000), (130, 520, 1500)], ids=str)
def test_the_workspace_is_within_what_the_planner_counts(shape, frozen, draws, backend, monkeypatch):
    hidden, head, target = like_a_language_model(*shape, 1.6, trains_head=not frozen)
    choose, counted = planner.choose, []

    def counting(sized, budget, strategy):
        schedule = choose(sized, None, strategy)
        counted.append(planner.workspace_bytes(sized, schedule))
        return schedule

    def step():
        loss = ct.linear_cross_entropy(hidden, head, target, gradient_tolerance=TOLERANCE, max_workspace_bytes=2**30)
        torch.autograd.grad(loss, (hidden, head)[: 2 - frozen])

    monkeypatch.setattr(planner, "choose", counting)
    if DEVICE == "cuda":
        step()  # cuBLAS takes its own workspace once
    workspace = peak_bytes(step) - 3 * hidden.nbytes - head.nbytes * (not frozen)
    assert workspace <= counted[-1] and "over_some_classes" in draws


@pytest.mark.parametrize(
    ("value", "error"), [(0, ValueError), (0.5, ValueError), (math.nan, ValueError), ("1%", TypeError)]
)
def test_a_bad_value_is_refused(value, error):
    with pytest.raises(error, match=r"gradient_tolerance must be from 0\.003 to 0\.1"):
        ct.linear_cross_entropy(*operands(), gradient_tolerance=value)
    with pytest.raises(ValueError, match="pass only one"):
        ct.LinearCrossEntropyLoss(H, V, gradient_tolerance=0.01, backward_dtype=torch.float8_e4m3fn)


def test_the_planner_samples_only_where_that_can_pay():
    def plan(tokens, head, budget=None, **more):
        sized = problem(tokens, head, backward=SampledBackward, **more)
        schedule = planner.choose(sized, budget)
        return schedule.strategy, not schedule.is_exact

    assert plan(8192, HEADS[0]) == plan(8192, HEADS[0], trainable=False, arriving="log_probs") == (Keep, True)
    assert plan(8192, HEADS[0], trainable=False) == (GradientInForward, True)
    assert not any(plan(*given)[1] for given in [(64, HEADS[0]), (8192, (128, 50257)), (8192, HEADS[0], 2**25)])
    exact, sampling = problem(8192, HEADS[0]), problem(8192, HEADS[0], backward=SampledBackward)
    assert estimated_seconds(sampling, planner.choose(sampling, None)) < 0.8 * estimated_seconds(
        exact, planner.choose(exact, None)
    )


@pytest.mark.parametrize("card", [cards.CPU, CARDS["RTX 4090"], CARDS["A100"]], ids=["CPU", "RTX 4090", "A100"])
@pytest.mark.parametrize("route", [EpilogueRoute, HalfLibraryRoute])
def test_a_tolerance_never_gives_a_slower_plan_or_a_loss_with_other_bits(route, card):
    card = card._replace(arch=89)
    for head, trainable, arriving, budget in itertools.product(
        HEADS, (True, False), ("scalar", "per_token"), (None, 2**30)
    ):
        exact = problem(8192, head, trainable, route, arriving=arriving, card=card)
        sampling = exact._replace(backward=SampledBackward)
        before, after = planner.choose(exact, budget), planner.choose(sampling, budget)
        if after.is_exact:
            assert after == before._replace(is_exact=True)
            continue
        assert estimated_seconds(sampling, after) < estimated_seconds(exact, before)
        assert budget is None or planner.workspace_bytes(sampling, after) <= budget
        assert route is EpilogueRoute or after.forward_tile == before.forward_tile


@pytest.mark.compiled
@pytest.mark.emulated
def test_the_passes_read_the_tile_three_times_and_once_more_for_the_head(draws, monkeypatch):
    from .. import ptxrun

    monkeypatch.setattr(sampled_costs, "piece_of", lambda *unused: 2048)
    hidden, head, target = like_a_language_model(256, 64, 2001, 1.6)
    with ptxrun.record() as launches:
        assert_within(errors(hidden, head, target))
    passes = [each for each in launches if each.name in ("moments_kernel", "gather_kernel")]
    assert set(draws) == BOTH and not any(each.kernel.resources[1] for each in passes)

    # Two launches survey the operands, and the third and fourth the tile. Gathers of its columns load single entries.
    surveys = [each for each in passes if each.name == "moments_kernel"]
    assert len(surveys) == 5 and all("cp.async.cg" in each.kernel.ptx for each in surveys)
    assert all(each.wide > 0.95 * each.loaded for each in surveys[2:4])
    gathers = [each for each in passes if each.name == "gather_kernel"]
    assert all(each.wide >= each.stored for each in gathers)
    assert sum(each.distinct_loaded for each in gathers) < 2.5 * 256 * 2048 * 2  # with the operands' rows


def test_exact_tiles_that_fill_the_default_limit_are_sampled_all_the_same():
    exact = problem(4096, (2048, 128256), True, LibraryRoute, itemsize=4, card=cards.CPU, without_kernels=True)
    sampling = exact._replace(backward=SampledBackward)
    before, after = planner.choose(exact, None), planner.choose(sampling, None)
    limit = planner.default_budget(exact, before.strategy)
    assert not after.is_exact and after.forward_tile == before.forward_tile
    assert limit < planner.workspace_bytes(sampling, after) < limit + cards.CPU.tile_bytes / 2


def test_a_frozen_head_whose_logits_fit_is_never_sampled_before_its_upstream_is_known():
    for tokens_, hidden_size in itertools.product((1024, 2048), (512, 4096)):
        given = {"itemsize": 4, "card": cards.CPU, "without_kernels": True, "arriving": "per_token"}
        schedule = planner.choose(
            problem(tokens_, (hidden_size, 32000), False, LibraryRoute, backward=SampledBackward, **given), None
        )
        assert schedule.is_exact or schedule.strategy is Keep


def test_each_batch_draws_from_another_offset(draws, plain, monkeypatch):
    """From one fixed offset, the errors of different steps would not average out."""
    offsets, draw = set(), sampled.draw
    monkeypatch.setattr(sampled, "draw", lambda chances, at, count: offsets.add(at) or draw(chances, at, count))
    for _ in range(3):
        gradients(ct.linear_cross_entropy, *operands(), gradient_tolerance=TOLERANCE)
    assert len(offsets) == 6
