"""What the answers should be, from PyTorch in float64, and how close to them is close enough."""

import math

import torch
import torch.nn.functional as F

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALVES = [torch.bfloat16, torch.float16]
DTYPES = [torch.float32, *HALVES]


def randn(*shape, dtype=torch.float32, scale=2.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def labels(shape, classes, ignored=0.0, ignore_index=-100):
    shape = (shape,) if isinstance(shape, int) else shape
    target = torch.randint(classes, shape)
    if ignored:
        count = round(ignored * target.numel())
        target.view(-1)[torch.randperm(target.numel())[:count]] = ignore_index
    return target.to(DEVICE)


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def leaf(values):
    """The same memory and strides, as something to differentiate."""
    return values.detach().requires_grad_()


def double(values):
    return None if values is None else values.detach().double().requires_grad_()


def scaled(logits, logit_scale=1.0, softcap=None, temperature=1.0):
    z, temperature = logits * logit_scale, temperature[..., None] if torch.is_tensor(temperature) else temperature
    return (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature


def cross_entropy(
    logits, target, weight=None, *, ignore_index=-100, reduction="mean", label_smoothing=0.0, logit_scale=1.0,
    softcap=None, z_loss=0.0, normalizer=None, token_weight=None,
):  # fmt: skip
    """In the dtype of `logits`, with the classes where PyTorch has them."""
    z, soft = scaled(logits, logit_scale, softcap), target.is_floating_point()
    target, weight = target.to(z.dtype if soft else torch.int64), None if weight is None else weight.to(z.dtype)
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    if not z_loss and normalizer is None and token_weight is None:
        return F.cross_entropy(z, target, weight, reduction=reduction, **options)
    losses = F.cross_entropy(z, target, weight, reduction="none", **options)
    counted = torch.ones_like(losses, dtype=torch.bool) if soft else target != ignore_index
    losses = losses + torch.where(counted, z_loss * z.logsumexp(min(1, z.dim() - 1)) ** 2, 0)
    losses = losses if token_weight is None else losses * token_weight.view(losses.shape)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    if normalizer is None:
        normalizer = counted.sum() if soft or weight is None else weight[target[counted]].sum()
    return losses.sum() / normalizer


def token_stats(logits, target, *, ignore_index=-100, **scaling):
    z, counted = scaled(logits, **scaling), target != ignore_index
    log_p = z.log_softmax(-1)
    picked = log_p.gather(-1, (target * counted).long()[..., None])[..., 0]
    entropy = -(log_p.exp() * log_p.clamp(min=-1e30)).sum(-1)
    floats = (torch.where(counted, each, 0) for each in (picked, z.logsumexp(-1), entropy))
    return *floats, torch.where(counted, logits.argmax(-1), -1)


def picked_log_probs(logits, target, support=None, **scaling):
    """For targets of [..., K]. An empty support is the whole vocabulary."""
    z = allowed = scaled(logits, **scaling)
    if support is not None:
        inside = F.one_hot(support + 1, z.shape[-1] + 1)[..., 1:].any(-2)
        allowed = z.masked_fill(~inside & inside.any(-1, keepdim=True), -torch.inf)
    return torch.where(target != -100, z.gather(-1, target.clamp(min=0)) - allowed.logsumexp(-1, keepdim=True), 0)


def topk(logits, k, mask=None, **scaling):
    indices = logits.argsort(descending=True, stable=True)[..., :k]
    log_probs = scaled(logits, **scaling).log_softmax(-1).gather(-1, indices)
    counted = torch.ones_like(indices, dtype=torch.bool) if mask is None else mask[..., None]
    return log_probs.where(counted, 0), indices.where(counted, -1)


def divergence(
    logits, teacher, *, beta=0.0, temperature=1.0, mask=None, reduction="mean", normalizer=None, target=None,
    target_weight=0.0, logit_scale=1.0, softcap=None, teacher_logit_scale=1.0, teacher_softcap=None,
):  # fmt: skip
    def kl(log_p, log_q):
        possible = log_p > -torch.inf
        return (log_p.exp() * (log_p.where(possible, 0) - log_q.where(possible, 0))).sum(-1)

    log_q = scaled(logits, logit_scale, softcap, temperature).log_softmax(-1)
    log_p = scaled(teacher.detach(), teacher_logit_scale, teacher_softcap, temperature).log_softmax(-1)
    if beta in (0, 1):
        losses = kl(log_q, log_p) if beta else kl(log_p, log_q)
    else:
        log_m = torch.logaddexp(log_p.clamp(min=-1e300) + math.log(beta), log_q.clamp(min=-1e300) + math.log(1 - beta))
        losses = beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)
    counted = torch.ones_like(losses, dtype=torch.bool) if mask is None else mask
    if target is not None:
        counted = counted & (target != -100)
        losses = losses - target_weight * token_stats(logits, target, logit_scale=logit_scale, softcap=softcap)[0]
    losses = torch.where(counted, losses, 0)
    if reduction != "mean":
        return losses if reduction == "none" else losses.sum()
    return losses.sum() / (counted.sum() if normalizer is None else normalizer)


def linear_cross_entropy(hidden, head, target, *, linear_bias=None, weight=None, **options):
    logits = F.linear(hidden, head, linear_bias)
    logits = logits if logits.dtype == torch.float64 else logits.float()
    loss = cross_entropy(logits.flatten(0, -2), target.flatten(0, logits.dim() - 2), weight, **options)
    return loss.view(logits.shape[:-1]) if loss.dim() else loss


def assert_value(actual, expected, tolerance=1e-5):
    assert actual.dtype in (torch.float32, torch.float64)
    torch.testing.assert_close(
        actual.detach().double(), expected.detach(), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def assert_gradient(actual, expected, floor=None):
    """Each element is the exact one, rounded once: half a unit in its last place, plus fp32's error.

    Where two terms cancel, that error is relative to them and not to the result, which `floor` allows for.
    """
    finfo, finite = torch.finfo(actual.dtype), expected.nan_to_num(0, 0, 0).abs()
    if floor is None:
        floor = 1e-6 * max(finite.max().item() if finite.numel() else 0, 1e-30)
    floor += finfo.smallest_normal * finfo.eps / 2
    torch.testing.assert_close(actual.double(), expected, rtol=finfo.eps / 2 + 2e-5, atol=floor, equal_nan=True)


def relative_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def check_cross_entropy(logits, target, weight=None, *, upstream=1.0, floor=None, inplace=False, **options):
    """Compare loss and gradients with the oracle's. Returns the loss and the gradient of the logits."""
    import crossent_triton

    ours, exact = leaf(logits), double(logits)
    exact_target = double(target) if target.requires_grad else target
    expected = cross_entropy(exact, exact_target, weight, **options)
    loss = crossent_triton.cross_entropy(ours, target, weight, inplace=inplace, **options)
    assert_value(loss, expected)
    upstream = upstream * (torch.randn_like(loss) if loss.dim() else torch.ones_like(loss))
    loss.backward(upstream)
    expected.backward(upstream.double())
    assert ours.grad.dtype == logits.dtype
    assert_gradient(ours.grad, exact.grad, floor)
    if target.requires_grad:
        assert_gradient(target.grad, exact_target.grad, floor)
    return loss.detach(), ours.grad
