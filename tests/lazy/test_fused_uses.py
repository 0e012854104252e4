"""What trainers do with their logits runs on the head, in as many matmuls as a direct call, and as accurately."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import crossent_triton as ct
from bench.measure import peak_bytes

from ..oracle import DEVICE, leaf, randn, relative_error
from .programs import B, T, V, check, check_built, labels, operands, outcome

pytestmark = pytest.mark.host
Y, INDEX = labels(), labels(ignored=False)[..., None]
CLASS_WEIGHTS = torch.linspace(0.5, 2, V, device=DEVICE)


def flat(logits, target=Y, loss=F.cross_entropy, **options):
    return loss(logits.reshape(-1, logits.size(-1)), target.flatten(), **options)


def scaled_in_place(logits):
    logits /= 4
    logits += CLASS_WEIGHTS
    return flat(logits.mul_(2).tanh_() * 3)


def in_chunks(logits):
    """As litgpt does."""
    pairs = zip(logits.view(-1, V).split(3), Y.flatten().split(3), strict=True)
    return torch.cat([F.cross_entropy(part, target, reduction="none") for part, target in pairs])


def gather_less_each_rows_logsumexp(logits, index=INDEX):
    """As TRL, OpenRLHF and verl do."""
    return torch.gather(logits, dim=-1, index=index)[..., 0] - torch.stack([row.logsumexp(dim=-1) for row in logits])


def logsumexp_less_gather(logits, index=INDEX):
    return torch.logsumexp(logits, -1) - logits.gather(-1, index).squeeze(-1)


def row_by_row(logits, index=INDEX):
    return torch.stack([F.log_softmax(row, dim=-1).gather(-1, each) for row, each in zip(logits, index, strict=True)])


def loss_and_metrics(logits):
    return flat(logits), logits.argmax(-1), logits[1:].detach().argmax(2, keepdim=True), logits.detach().logsumexp(-1)


LOG_PROBS = [gather_less_each_rows_logsumexp, logsumexp_less_gather, row_by_row]
IN_ONE_CALL = {
    "mean": flat,
    "sum": lambda z: flat(z.float(), reduction="sum"),
    "none, shifted": lambda z: flat(z[..., :-1, :].contiguous(), Y[:, 1:], reduction="none"),
    "options": lambda z: flat(z, weight=CLASS_WEIGHTS, label_smoothing=0.1, target=Y.clamp(min=0), ignore_index=3),
    "our own": lambda z: ct.cross_entropy(z.transpose(1, 2), Y, z_loss=0.1, normalizer=(Y > 0).sum()),
    "our own module": lambda z: flat(z, loss=ct.CrossEntropyLoss(label_smoothing=0.1)),
    "a module": lambda z: torch.nn.CrossEntropyLoss()(z.flatten(0, 1), Y.flatten()),
    "classes second": lambda z: F.cross_entropy(z.transpose(1, 2), Y, reduction="none"),
    "permuted": lambda z: F.cross_entropy(z[:, 1:].permute(0, 2, 1), Y[:, 1:]),
    "cast after transposing": lambda z: F.cross_entropy(z.transpose(1, 2).to(torch.float64).contiguous().float(), Y),
    "other reshapes": lambda z: flat(
        z.view(-1, V).unflatten(0, (B, T)).type(torch.float64).view_as(z.new_zeros(B, T, V))
    ),
    "squeezed rows": lambda z: torch.stack(
        [
            row.log_softmax(-1).gather(-1, at).squeeze(-1)
            for row, at in zip(z.view(-1, 2, V), INDEX.view(-1, 2, 1), strict=True)
        ]
    ),
    "probabilities": lambda z: F.cross_entropy(z.view(-1, V), CLASS_WEIGHTS.softmax(0).expand(B * T, V)),
    "nll_loss": lambda z: flat(z.log_softmax(-1), loss=F.nll_loss),
    "a mask": lambda z: F.cross_entropy(z[Y % 2 == 1], Y[Y % 2 == 1]),
    "one token": lambda z: z[1, -1].log_softmax(0).gather(0, INDEX[0, 0]),
    "a cap, a bias and padding": lambda z: flat((3 * torch.tanh((CLASS_WEIGHTS + z) / 2))[..., :-7].clone()),
    "in place": scaled_in_place,
    "float64": lambda z: flat(z.to(torch.float64)),
    "log_softmax and gather": lambda z: torch.gather(z[:, 1:].log_softmax(-1), dim=2, index=INDEX[:, 1:]),
    "several classes": lambda z: z.log_softmax(2).gather(2, torch.cat([INDEX, INDEX + 1, INDEX], 2)),
    "take_along_dim": lambda z: z.log_softmax(2).take_along_dim(INDEX, dim=2),
    "a logit": lambda z: z.narrow(1, 2, 9).unsqueeze(0).squeeze(0).gather(-1, INDEX[:, :9]),
    "logsumexp": lambda z: (z / 0.7).logsumexp((2,), keepdim=True),
    "topk": lambda z: (z.detach()[:, 1:] / 2).topk(5).indices,
    "topk of log_softmax": lambda z: torch.topk(z[Y > 0].log_softmax(-1).detach(), k=3, dim=1)[1],
    "argmax": lambda z: z.select(0, 1).argmax(dim=-1),
    **{each.__name__: each for each in (in_chunks, *LOG_PROBS)},
}


@pytest.mark.parametrize("trains_head", [True, False])
@pytest.mark.parametrize("name", IN_ONE_CALL)
def test_in_one_call_of_the_head(name, trains_head):
    seen, matmuls = check(IN_ONE_CALL[name], trains_head)
    recomputes = name in ("a logit", "logsumexp") and not trains_head  # a frozen head expects none through that
    assert seen.fused == 1 and not seen.built
    assert matmuls <= 2 + trains_head + 2 * recomputes


@pytest.mark.parametrize("program", [flat, in_chunks, logsumexp_less_gather])
def test_on_the_kernels(program, launches):
    assert check(program)[0].fused == 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("made_inside", [True, False])
def test_without_gradients(mode, made_inside):
    for program in IN_ONE_CALL.values():
        if program is scaled_in_place and not made_inside:
            continue
        with mode(made_inside) if mode is torch.inference_mode else torch.set_grad_enabled(not made_inside):
            logits, real = ct.lazy_logits(*map(leaf, operands())), F.linear(*operands())
        with mode():
            torch.testing.assert_close(program(logits) * 1, program(real), rtol=1e-4, atol=1e-4)


def test_a_loss_and_then_metrics_take_one_forward_matmul():
    seen, matmuls = check(loss_and_metrics)
    counted = (Y != -100).float().mean().item()
    assert matmuls == pytest.approx(1 + 2 * counted) and seen.fused == 2  # the second is for the ignored tokens


def test_a_mean_takes_no_matmul():
    seen, matmuls = check(lambda z: (z[1:].mean(), (z * 2 + CLASS_WEIGHTS)[..., :-3].mean(-1), z.detach().mean()))
    assert matmuls < 0.2 and seen.fused == 0
    assert check(lambda z: z.tanh().detach().mean(dim=-1))[0].fused == 1


def test_two_targets_for_one_token_and_a_result_that_is_dropped():
    def program(logits):
        first, _, second = (F.cross_entropy(logits[0], Y[row], reduction="none") for row in range(3))
        return first, second, logits[1].logsumexp(-1)

    check(program)


def test_a_loop_that_reads_each_tiny_slice_builds_the_logits():
    def program(logits):
        return sum(flat(logits[:, at], Y[:, at], reduction="sum") for at in range(T))

    check_built(program, "`cross_entropy`")
    assert check(program, trains_head=False)[0].fused == T


@pytest.mark.parametrize("program", LOG_PROBS)
def test_as_accurate_as_a_direct_call_for_confident_tokens(program):
    hidden, weight, bias = operands(torch.bfloat16)
    given = hidden * 8, weight, bias
    index = F.linear(*(each.double() for each in given)).argmax(-1, keepdim=True)

    def direct(hidden, weight, bias):
        sign = -1 if program is logsumexp_less_gather else 1
        log_probs = sign * ct.linear_token_stats(hidden, weight, index[..., 0], linear_bias=bias).log_probs
        return log_probs[..., None] if program is row_by_row else log_probs

    expected = outcome(lambda found: found, direct, given)
    actual = outcome(lambda logits: program(logits, index), ct.lazy_logits, given)
    torch.testing.assert_close(actual[0], expected[0], rtol=0, atol=1e-5)
    assert all(map(torch.equal, actual[1], expected[1]))


def test_autocast_is_that_of_the_heads_call():
    def under_autocast(function):
        return torch.autocast(DEVICE, torch.bfloat16)(function)

    direct = under_autocast(lambda hidden, weight, bias: ct.linear_cross_entropy(hidden, weight, Y, linear_bias=bias))
    expected = outcome(lambda loss: loss, direct, operands())
    assert under_autocast(ct.lazy_logits)(*operands()).dtype == torch.bfloat16
    torch.testing.assert_close(outcome(flat, under_autocast(ct.lazy_logits), operands()), expected, rtol=0, atol=0)
    with pytest.warns(ct.NotFusedWarning):
        built = outcome(lambda z: z.float().sin(), under_autocast(ct.lazy_logits), operands())
    real = outcome(lambda z: z.float().sin(), under_autocast(F.linear), operands())
    assert torch.equal(built[0], real[0]) and all(
        relative_error(a, b) < 0.01 for a, b in zip(built[1], real[1], strict=True)
    )


def test_the_memory_of_a_direct_call():
    tokens, classes, budget = 2048, 4096, 2**22
    hidden, weight, target = leaf(randn(tokens, 32)), leaf(randn(classes, 32)), torch.arange(tokens, device=DEVICE)

    def peak(loss):
        return peak_bytes(lambda: torch.autograd.grad(loss(), (hidden, weight)))

    direct = peak(lambda: ct.linear_cross_entropy(hidden, weight, target, max_workspace_bytes=budget))
    lazy = peak(lambda: F.cross_entropy(ct.lazy_logits(hidden, weight, max_workspace_bytes=budget).float(), target))
    assert lazy <= direct + 64 * tokens < tokens * classes


@pytest.mark.parametrize(
    "program",
    [
        lambda z: z.log_softmax(-1).gather(-1, Y[..., None]),
        lambda z: z.gather(-1, INDEX + V),
        lambda z: flat(z, Y + 2 * V),
        lambda z: flat(z, Y[1:]),
        lambda z: z[:, 1:].view(-1, V),
        lambda z: z[B],
        lambda z: z.split(2, dim=5),
    ],
)
@pytest.mark.filterwarnings("ignore::crossent_triton.NotFusedWarning")
@pytest.mark.skipif(DEVICE != "cpu", reason="a bad index is a device-side assert on a GPU")
def test_what_pytorch_refuses_is_refused(program, recwarn):
    with pytest.raises((IndexError, RuntimeError, ValueError)):
        program(ct.lazy_logits(*operands()))


def test_a_bias_in_fp32_is_not_rounded_to_the_heads_precision():
    given, bias = operands(torch.float16), CLASS_WEIGHTS.sin() * 3 - 4000
    bias[-1] = -1e9
    found = flat(ct.lazy_logits(*given).float() + bias, label_smoothing=1e-9, reduction="none")
    exact = flat(F.linear(*(each.double() for each in given)) + bias, label_smoothing=1e-9, reduction="none")
    torch.testing.assert_close(found.double(), exact, rtol=0, atol=2e-3)


def test_threads_that_share_the_rows_of_one_tensor():
    def in_threads(logits):
        with ThreadPoolExecutor(B) as pool:
            return torch.stack(list(pool.map(logsumexp_less_gather, logits, INDEX)))

    expected = outcome(logsumexp_less_gather, F.linear, operands())
    for _ in range(10):
        torch.testing.assert_close(outcome(in_threads, ct.lazy_logits, operands()), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # which the compiler reads, and hides from users
def test_a_waiting_result_may_be_read_in_a_checkpoint_or_a_compiled_graph():
    check(lambda z: checkpoint(torch.square, z.logsumexp(-1), use_reentrant=False))
    torch.compiler.reset()
    program = torch.compile(lambda z: z.logsumexp(-1)[:, 1:].t().square() * 2, backend="aot_eager")
    torch.testing.assert_close(outcome(program, ct.lazy_logits, operands()), outcome(program, F.linear, operands()))


@pytest.mark.parametrize("program", [flat, logsumexp_less_gather])
def test_a_second_derivative_raises(program):
    hidden, *head = map(leaf, operands())
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(program(ct.lazy_logits(hidden, *head)).sum(), hidden, create_graph=True)


def test_our_own_loss_builds_them_for_an_option_that_they_lack():
    check_built(lambda z: flat(z, loss=ct.cross_entropy, softcap=3.0), "`cross_entropy`")
    check_built(lambda z: flat(z.log_softmax(-1), loss=ct.cross_entropy, z_loss=0.1), "`cross_entropy`")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_values_of_topk_are_those_of_the_built_logits(dtype):
    """As a sampler uses them."""
    logits, real = ct.lazy_logits(*operands(dtype)), F.linear(*operands(dtype))
    values, _ = logits.topk(3)
    logits /= 2
    with pytest.warns(ct.NotFusedWarning, match="the values of `topk`"):
        assert torch.equal(values * 1, real.topk(3).values)
    check_built(lambda z: z.topk(3).values, "`topk`")


def test_a_result_that_waits_is_computed_before_an_optimiser_steps():
    hidden, weight, _ = map(leaf, operands())
    expected, waiting = F.linear(hidden, weight)[0].logsumexp(-1), ct.lazy_logits(hidden, weight)[0].logsumexp(-1)
    weight.grad = torch.ones_like(weight)
    torch.optim.SGD([weight], lr=1, weight_decay=0.5).step()
    torch.testing.assert_close(waiting * 1, expected)


def test_slices_at_different_temperatures_do_not_share_a_call():
    seen, _ = check(lambda z: torch.stack([z[0].logsumexp(-1), (z[1] / 2).logsumexp(-1)]))
    assert seen.fused == 2 and not seen.built


def test_a_second_backward_through_results_that_waited_starts_afresh():
    hidden, weight, _ = map(leaf, operands())
    loss = row_by_row(ct.lazy_logits(hidden, weight)).sum()
    first, second = (torch.autograd.grad(loss, (hidden, weight), retain_graph=True) for _ in range(2))
    torch.testing.assert_close(second, first)


def test_our_own_loss_is_fused_under_the_compiler_too():
    torch.compiler.reset()
    assert check(torch.compile(lambda z: flat(z, loss=ct.cross_entropy), backend="eager"))[0].built == []


def test_our_other_losses_of_logits_say_why_they_build_them():
    check_built(lambda z: ct.token_stats(z, Y).log_probs, "one of the linear functions")


def test_other_tensor_subclasses_are_not_handed_our_loss():
    subclass = type("Subclass", (torch.Tensor,), {})
    loss, stats = flat(F.linear(*operands()).as_subclass(subclass), loss=ct.cross_entropy, return_stats=True)
    assert isinstance(stats, ct.TokenStats) and loss.item() == pytest.approx(flat(F.linear(*operands())).item())
