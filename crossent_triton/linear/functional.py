"""`linear_cross_entropy` and `linear_token_stats`: the functions of hidden states and a head."""

import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import checks, dtensor, sharding
from ..kernels.arguments import Normalizer
from ..layout import as_rows
from ..modes import constant_when_compiling, is_plain_eager
from ..request import Request, TokenStats, packed, shaped
from ..routes import normalizer_tensor
from ..sharding import Group
from . import operators, planner

# A compiled graph that takes any number of tokens has the strategy that suits this many.
MANY_TOKENS = 2**17


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    z_loss: float = 0.0,
    normalizer: Normalizer = None,
    shift: bool = False,
    logits_dtype: torch.dtype | None = None,
    max_workspace_bytes: int | None = None,
    return_stats: bool = False,
    process_group: Group = None,
    vocab_start: int | None = None,
) -> Any:
    """The `cross_entropy` of `F.linear(input, linear_weight, linear_bias)`, a tile of logits at a time.

    `input` is `[..., H]`, `linear_weight` is `[V, H]` and `target` is `[...]`. Ignored tokens cost no matmul.

    Args:
        shift: Scores position t against `target[..., t + 1]`, and ignores the last position.
        logits_dtype: `torch.float32` keeps the matmul's result unrounded.
        max_workspace_bytes: Bounds what is allocated beyond the results and one fp32 `[N, H]` buffer.
    """
    objective = checks.objective_of(ignore_index, logit_scale, softcap, label_smoothing, z_loss)
    request = Request(objective, checks.reduction_of(reduction), return_stats, return_stats, return_stats)
    loss, stats = score_head(
        input, linear_weight, linear_bias, target, request, weight, normalizer,
        shift, logits_dtype, max_workspace_bytes, process_group, vocab_start,
    )  # fmt: skip
    return (loss, stats) if return_stats else loss


def linear_token_stats(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    entropy: bool = False,
    argmax: bool = False,
    shift: bool = False,
    logits_dtype: torch.dtype | None = None,
    max_workspace_bytes: int | None = None,
    process_group: Group = None,
    vocab_start: int | None = None,
) -> TokenStats:
    """The `token_stats` of `F.linear(input, linear_weight, linear_bias)`. See `linear_cross_entropy`."""
    objective = checks.objective_of(ignore_index, logit_scale, softcap, temperature=temperature)
    _, stats = score_head(
        input, linear_weight, linear_bias, target, Request(objective, None, True, entropy, argmax), None, None,
        shift, logits_dtype, max_workspace_bytes, process_group, vocab_start,
    )  # fmt: skip
    assert stats is not None
    return stats


def check_head(hidden: Tensor, head: Tensor, bias: Tensor | None, target: Tensor) -> None:
    checks.check_tensor("input", hidden, checks.FLOAT_DTYPES)
    checks.check_tensor("linear_weight", head, checks.FLOAT_DTYPES, hidden.device)
    if hidden.dim() == 0 or head.dim() != 2 or head.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"input must be [..., H] and linear_weight [V, H], got {list(hidden.shape)} and {list(head.shape)}"
        )
    if bias is not None:
        checks.check_tensor("linear_bias", bias, checks.FLOAT_DTYPES, hidden.device)
        checks.check_shape("linear_bias", bias, head.shape[:1], "one value a class")
    checks.check_labels(target, hidden.shape[:-1], hidden.device)


def matmul_dtype(hidden: Tensor, head: Tensor, bias: Tensor | None) -> torch.dtype:
    """That of `F.linear`. Autocast's casts are left to the tiles, which spares a copy of the head."""
    dtypes, device = {each.dtype for each in (hidden, head, bias) if each is not None}, hidden.device.type
    if torch.float64 not in dtypes and device != "meta" and torch.is_autocast_enabled(device):
        return torch.get_autocast_dtype(device)
    if len(dtypes) > 1:
        raise TypeError(f"outside autocast, input, linear_weight and linear_bias must have one dtype, got {dtypes}")
    return hidden.dtype


def shifted(target: Tensor, ignore_index: int) -> Tensor:
    if target.dim() == 0:
        raise ValueError("shift needs a dimension of positions, got a single token")
    return F.pad(dtensor.whole(target).long(), (0, 1), value=ignore_index)[..., 1:]


@constant_when_compiling
def constant_strategy(budget: int | None, group: str | None, *fields: Any) -> str:
    problem = planner.Problem(*fields)._replace(may_keep=False, ranks=sharding.ranks_in(group))
    if budget is not None and (group is not None or budget < planner.least_workspace(problem)):
        return "recompute"
    return planner.choose_plan(problem, budget).strategy


def traced_strategy(problem: planner.Problem, budget: int | None, group: str | None) -> str:
    """Never "keep": a compiled graph may not overwrite what it has saved."""
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    if has_static_value(problem.tokens):
        tokens = operator.index(problem.tokens)
    elif budget is None or problem.tokens <= MANY_TOKENS:
        tokens = MANY_TOKENS
    else:
        return "recompute"
    hidden, classes = operator.index(problem.hidden), operator.index(problem.classes)
    return constant_strategy(budget, group, planner.rounded_up(tokens), tokens, hidden, classes, *problem[4:])


def score_head(
    hidden: Tensor,
    head: Tensor,
    bias: Tensor | None,
    target: Tensor,
    request: Request,
    weight: Tensor | None,
    normalizer: Normalizer,
    shift: bool,
    logits_dtype: torch.dtype | None,
    budget: int | None,
    process_group: Group,
    vocab_start: int | None,
) -> tuple[Tensor, TokenStats | None]:
    check_head(hidden, head, bias, target)
    normalizer = checks.normalizer_of(normalizer, str(request.reduction), hidden.device)
    if shift:
        target = shifted(target, request.objective.ignore_index)
    if dtensor.any_among(hidden, head, bias, target, weight):
        dtensor.refuse_own_group(process_group, vocab_start)

        def local(*arguments: Any) -> tuple[Tensor, TokenStats | None]:
            return score_head(*arguments[:7], False, logits_dtype, budget, *arguments[7:])  # type: ignore[call-arg]

        return dtensor.of_head(local, hidden, head, bias, target, request, weight, normalizer)

    checks.check_class_weights(weight, head.shape[0], hidden.device)
    dtype = matmul_dtype(hidden, head, bias)
    if logits_dtype not in (None, dtype, torch.float32) or (logits_dtype or dtype).itemsize < dtype.itemsize:
        raise ValueError(f"logits_dtype must be {dtype} or, for half precision, torch.float32; got {logits_dtype}")
    budget = None if budget is None else operator.index(int(budget))
    group, first_class = sharding.locate_shard(process_group, vocab_start, head.shape[0], hidden)
    request, rows, logits_dtype = request._replace(group=group), as_rows(hidden), logits_dtype or dtype
    needed = [each is not None and each.requires_grad and torch.is_grad_enabled() for each in (hidden, head, bias)]
    strategy = None
    if not is_plain_eager(rows, head, bias, target, weight, normalizer):
        strategy = traced_strategy(
            operators.problem_of(rows, head, request, dtype, logits_dtype, needed), budget, group
        )
    outputs = operators.run(
        rows, head, bias, target.flatten().long().contiguous(), None if weight is None else weight.contiguous(),
        first_class, normalizer_tensor(normalizer, hidden), *packed(request),
        dtype, logits_dtype, needed, budget, strategy,
    )  # fmt: skip
    return shaped(outputs, target.shape, request)
