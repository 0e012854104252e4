"""What the compiled kernels cost, counted by running their PTX under ptxrun. These are counts, not times.

With `-s`, each count is printed.
"""

import os

import pytest
import torch
import triton

import crossent_triton as ct
from crossent_triton.logits.speculative import latest_upstream

from . import ptxrun

pytestmark = pytest.mark.emulated
two_vocabularies = pytest.mark.parametrize("classes", [50257, 128256])
ALL_OPTIONS = {"softcap": 30.0, "label_smoothing": 0.1, "z_loss": 1e-4, "return_stats": True}
TOKENS = 8


@pytest.fixture(autouse=True)
def no_guesses():
    latest_upstream.clear()


def inputs(classes, tokens=TOKENS):
    return torch.randn(tokens, classes).bfloat16(), torch.randint(classes, (tokens,))


def cost(logits, call):
    """The registers are those of the launch that moves the most bytes: they decide how many programs are resident."""
    with ptxrun.record() as launches:
        call()
    counts = ptxrun.summarise(launches, logits.numel(), logits.itemsize)
    counts["registers"], _ = max(launches, key=lambda launch: launch.loaded + launch.stored).kernel.resources
    print(os.environ["PYTEST_CURRENT_TEST"].split("::")[-1], {name: round(value, 3) for name, value in counts.items()})
    return counts


def step_cost(logits, target, upstreams=(1.0,), loss_of=ct.cross_entropy, **options):
    """Of the last of several steps."""

    def step(upstream):
        loss = loss_of(logits.detach().requires_grad_(), target, **options)
        ((loss[0] if isinstance(loss, tuple) else loss).sum() * upstream).backward()

    for upstream in upstreams[:-1]:
        step(upstream)
    return cost(logits, lambda: step(upstreams[-1]))


@pytest.mark.parametrize("classes", [32000, 39001, 50257, 128256, 151936, 200019, 262144])
def test_steady_step(classes):
    """The shape of the design that was timed, on 16M logits. Its guess has been right, as it is from the third step."""
    latest_upstream[torch.device("cpu"), (classes, None)] = torch.tensor([0.25, 1.0])
    counts = step_cost(*inputs(classes, -(-(2**24) // classes)), upstreams=(0.25,))
    assert counts["passes_distinct"] < 2.01 and counts["passes_requested"] <= 3.1
    # With 64 parts to a row, the 8-byte words that are polled come to 2.04% of the bytes.
    assert counts["wide_share"] >= (0.98 if classes < 250_000 else 0.978)
    assert counts["instr_per_element"] <= 27 and counts["registers"] <= 48
    assert counts["spill_bytes"] == 0 and counts["launches"] <= 4


def test_the_guess_is_acted_on_from_the_third_step():
    assert step_cost(*inputs(50257), upstreams=(0.25, 0.25, 0.25))["passes_distinct"] <= 2.05


@two_vocabularies
def test_no_grad_reads_once_with_few_instructions(classes):
    logits, target = inputs(classes)
    counts = cost(logits, lambda: ct.cross_entropy(logits, target))
    assert counts["passes_requested"] <= 1.01 and counts["instr_per_element"] <= 11 and counts["launches"] == 2


@pytest.mark.parametrize(
    ("shape", "most"),
    [((20000, 10), 40), ((2000, 100), 42), ((500, 500), 37), ((512, 1000), 24), ((2, 19, 5000), 52)],
    ids=str,
)
def test_narrow_rows(shape, most):
    counts = step_cost(torch.randn(shape).bfloat16(), torch.randint(shape[1], shape[:1] + shape[2:]))
    assert counts["instr_per_element"] <= most and counts["spill_bytes"] == 0


@pytest.mark.parametrize(
    ("beta", "classes", "instructions"), [(0.0, 128256, 48), (0.0, 50257, 51), (1.0, 128256, 50), (1.0, 50257, 54)]
)
def test_kl(beta, classes, instructions):
    """The aim is 45. In the way are ten reductions across threads and, at 50257, a last part that is not full."""
    logits = inputs(classes, 2**22 // classes)[0]
    counts = step_cost(logits, logits.flip(1), loss_of=ct.divergence, beta=beta)
    assert counts["passes_distinct"] <= 3.05 and counts["launches"] <= 4
    assert counts["wide_share"] >= 0.97 and counts["spill_bytes"] == 0
    assert counts["instr_per_element"] <= instructions and counts["registers"] <= 64


def test_close_sides_cost_no_more_device_memory():
    logits = inputs(128256)[0]
    assert step_cost(logits, logits.clone(), loss_of=ct.divergence)["passes_distinct"] <= 3.05


def test_jensen_shannon():
    logits = inputs(50257, 32)[0]
    counts = step_cost(logits, logits.flip(0), loss_of=ct.divergence, beta=0.5)
    assert counts["passes_distinct"] <= 5.05 and counts["launches"] <= 5 and counts["instr_per_element"] <= 105
    assert counts["wide_share"] >= 0.98 and counts["spill_bytes"] == 0


@two_vocabularies
@pytest.mark.parametrize("case", [{"upstreams": (0.5, 0.3, 0.2)}, {"reduction": "none"}, {"inplace": True}], ids=str)
def test_three_pass_routes(classes, case):
    counts = step_cost(*inputs(classes), **case)
    assert counts["passes_distinct"] <= 3.05 and counts["wide_share"] >= 0.98 and counts["spill_bytes"] == 0


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_views_keep_their_wide_accesses(reduction):
    whole = torch.randn(2, 5, 50260).bfloat16()
    counts = step_cost(whole[:, 1:, 1:-2].transpose(1, 2), torch.randint(50257, (2, 4)), reduction=reduction)
    assert counts["wide_share"] >= 0.98


@two_vocabularies
def test_probability_targets(classes):
    logits = inputs(classes)[0]
    counts = step_cost(logits, logits.softmax(1))
    assert counts["registers"] <= 64
    assert counts["passes_distinct"] <= 3.05 and counts["wide_share"] >= 0.98 and counts["spill_bytes"] == 0


@two_vocabularies
def test_token_stats(classes):
    logits, target = inputs(classes)
    found = []
    forward = cost(
        logits, lambda: found.extend(ct.token_stats(logits.requires_grad_(), target, entropy=True, argmax=True))
    )
    backward = cost(logits, lambda: sum(found[:3]).sum().backward())
    assert forward["passes_requested"] <= 1.05 and backward["passes_requested"] <= 2.05
    assert forward["spill_bytes"] == backward["spill_bytes"] == 0


@pytest.mark.parametrize("names", [*([name] for name in ALL_OPTIONS), list(ALL_OPTIONS)], ids="+".join)
def test_options(names):
    counts = step_cost(*inputs(128256, 64), **{name: ALL_OPTIONS[name] for name in names})
    assert counts["passes_distinct"] <= 2.05 and counts["spill_bytes"] == 0
    assert counts["instr_per_element"] <= (56 if len(names) > 1 else 43 if "softcap" in names else 34)
    assert counts["mufu_per_element"] <= (5.6 if "softcap" in names else 2.4)


ONE_OPTION = ALL_OPTIONS | {"logit_scale": 0.5, "normalizer": 7.0, "token_weight": torch.ones(2), "weight": None}


@two_vocabularies
@pytest.mark.parametrize("name", ONE_OPTION)
def test_any_one_option_keeps_the_programs_resident(classes, name):
    value = torch.rand(classes) if name == "weight" else ONE_OPTION[name]
    counts = step_cost(*inputs(classes, 2), **{name: value})
    assert counts["registers"] <= 56 and counts["spill_bytes"] == 0


@pytest.mark.parametrize("classes", [100, 50257, 262144])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_ignored_rows_are_never_read(classes, reduction):
    logits, target = inputs(classes)
    with ptxrun.record() as launches:
        ct.cross_entropy(logits.requires_grad_(), target.fill_(-100), reduction=reduction).sum().backward()
    assert sum(launch.distinct_loaded for launch in launches) < 0.3 * logits.nbytes * min(1, 1000 / classes)


def test_binary():
    logits = inputs(50257, 334)[0]
    counts = step_cost(logits, (logits > 1).bfloat16(), loss_of=ct.binary_cross_entropy_with_logits)
    assert counts["instr_per_element"] <= 31 and counts["registers"] <= 64
    assert counts["passes_requested"] <= 3.05 and counts["wide_share"] >= 0.98 and counts["spill_bytes"] == 0


@pytest.mark.parametrize("classes", [1000, 1001])
@pytest.mark.parametrize("everything", [False, True], ids=["mean", "unreduced, with a learnt target"])
def test_binary_with_every_option(classes, everything):
    logits, weights = inputs(classes, 64)[0], torch.rand(classes)
    options = {"weight": weights, "pos_weight": weights, "reduction": "none" if everything else "mean"}
    target = logits.sigmoid().requires_grad_(everything)
    with ptxrun.record() as launches:
        loss = ct.binary_cross_entropy_with_logits(logits.requires_grad_(), target, **options)
        loss.backward(torch.ones_like(loss))
    resources = [launch.kernel.resources for launch in launches if launch.name == "binary_kernel"]
    assert len(resources) == 2 and all(registers <= 64 and spilled == 0 for registers, spilled in resources)


def test_top_classes_read_their_logits_twice():
    """Once for the groups' maxima and once for the statistics. The library's matmul is not counted."""
    hidden, head, logits = (
        torch.randn(TOKENS, 8).bfloat16(),
        torch.randn(128256, 8).bfloat16(),
        torch.empty(TOKENS, 128256),
    )
    counts = cost(logits, lambda: ct.linear_topk(hidden, head, 64))
    assert counts["passes_requested"] <= 2.1 and counts["wide_share"] >= 0.97
    assert counts["spill_bytes"] == 0 and counts["launches"] == 4


def test_compiled_step():
    compiled = torch.compile(ct.cross_entropy, fullgraph=True, backend="aot_eager")
    assert step_cost(*inputs(50257), loss_of=compiled)["passes_requested"] <= 3.05


def test_a_shard(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    counts = step_cost(*inputs(32064), process_group=torch.distributed.group.WORLD, vocab_start=0)
    torch.distributed.destroy_process_group()
    assert counts["passes_requested"] <= 3.05 and counts["launches"] <= 4


@pytest.mark.parametrize("classes", [10, 4099])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_no_recompile_for_another_count_or_number(classes, reduction, monkeypatch):
    compiled = []
    for index, (tokens, number) in enumerate([(3, 0.5), (1, 1.0), (16, 0.25), (33, 0.125)]):
        if index == 1:
            monkeypatch.setattr(
                triton.knobs.runtime, "jit_post_compile_hook", lambda **call: compiled.append(call["repr"])
            )
        options = {"logit_scale": number, "softcap": number, "z_loss": number, "label_smoothing": number}
        options |= {"normalizer": number * 4} if reduction == "mean" else {}
        step_cost(*inputs(classes, tokens), upstreams=(number,), reduction=reduction, **options)
    assert compiled == []
