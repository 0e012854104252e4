"""The options of every public function, with the check of each and the field that carries it.

`check_options` turns keywords into two tuples. The `Objective` has the numbers that the row maths computes with, and
the `Request` has the choices that the host acts on.
"""

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, SupportsFloat, TypeGuard, cast

import torch
from torch import Tensor

from ..kernels.arguments import Number, Objective
from .torch_internals import is_symbolic

# Given an option's name and what the caller passed, it returns the value to use, or raises an error with that name.
Check = Callable[[str, object], object]
# Options by name that have passed their checks, so that each has the type which its check returns.
Checked = dict[str, Any]
Divergence = Literal["forward", "reverse", "mixture"]
# The range of a scale: its products and reciprocals have to fit fp32.
SMALLEST, LARGEST = 1e-30, 1e30
MOST_TOP_CLASSES = 512


class Request(NamedTuple):
    """Which results a call wants, and how it may compute them. Most fields are the public keywords of their names."""

    # None if only statistics are wanted, which are then differentiable.
    reduction: Literal["none", "mean", "sum"] | None = "mean"
    stats: bool = False  # whether any statistic is wanted. The log-probabilities and the log-sum-exp then always are
    entropy: bool = False
    argmax: bool = False
    mean_logit: bool = False
    log_sum_sq_probs: bool = False
    divergence: Divergence | None = None  # None without a teacher
    inplace: bool = False
    process_group: str | None = None  # the name of the group that the vocabulary is split over
    vocab_start: int | None = None
    # Only for a linear head:
    shift: int = 0
    top_k: int | None = None  # how many of its most likely classes stand for a token's targets
    vocab_size: int | None = None
    logits_dtype: torch.dtype | None = None
    backward_dtype: torch.dtype | None = None
    gradient_tolerance: float | None = None
    max_workspace_bytes: int | None = None
    sum_input_grad: bool = True
    weight_grad: int | None = None  # the number of the caller's buffer: see `linear/weight_grad.py`
    dtype: torch.dtype | None = None  # of the matmuls' operands
    teacher_dtype: torch.dtype | None = None
    traced_strategy: str | None = None  # chosen while tracing, where it fixes shapes before the labels are known

    @property
    def reduced(self) -> bool:
        """Whether the loss is one number."""
        return self.reduction == "mean" or self.reduction == "sum"


def number(low: float, high: float, meaning: str) -> Check:
    """A check for a real number from `low` to `high`. Its errors say that the option must be `meaning`."""

    def check(name: str, value: object) -> float:
        if isinstance(value, Tensor):
            if value.requires_grad or not value.is_cpu or value.numel() != 1:
                raise TypeError(f"{name} must be a number: it gets no gradient, and is not read from a device")
        elif not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
            raise TypeError(f"{name} must be {meaning}, got {value!r}")
        converted = as_float(value)
        if not low <= converted <= high:
            raise ValueError(f"{name} must be {meaning}, got {converted}")
        return converted

    return check


def as_float(value: SupportsFloat | torch.SymInt) -> float:
    """`float(value)`, except that a symbolic number stays symbolic: `float` would tie a compiled graph to one value."""
    if type(value) is torch.SymInt:
        value = torch.sym_float(value)
    if isinstance(value, torch.SymFloat) or type(value) is float:
        return value  # type: ignore[return-value]
    return float(value)


def integer(low: int, meaning: str) -> Check:
    """A check for an integer from `low` up that fits 64 bits. Its errors say that the option must be `meaning`."""

    def check(name: str, value: object) -> int:
        if isinstance(value, float) and value.is_integer() and low > 0:  # a size may be written as 1e9
            value = int(value)
        if isinstance(value, float) or not (isinstance(value, int) or hasattr(value, "__index__")):
            raise TypeError(f"{name} must be {meaning}, got {value!r}")
        # `index` would tie a compiled graph to one value, so it is only for other types, such as NumPy's.
        converted = cast(int, value) if type(value) in (int, torch.SymInt) else int(operator.index(value))
        if not low <= converted < 2**63:
            raise ValueError(f"{name} must be {meaning}, got {converted}")
        return converted

    return check


def one_of(*choices: str | torch.dtype | None) -> Check:
    def check(name: str, value: object) -> object:
        # The type comes first, because comparing a tensor or an array with a choice gives no plain answer.
        if not (value is None or isinstance(value, str | torch.dtype)) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(repr(each) for each in choices)}, got {value!r}")
        return value

    return check


def optional(check: Check) -> Check:
    """The same check, which also lets None through."""
    return lambda name, value: None if value is None else check(name, value)


def flag(name: str, value: object) -> bool:
    """The check for True or False. None counts as False."""
    if isinstance(value, str | Tensor) or value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_process_group(value: object) -> "TypeGuard[torch.distributed.ProcessGroup]":
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


def group_name(name: str, group: object) -> str:
    """The check for a process group. It returns the group's name, which is all that a custom operator can take."""
    if not is_process_group(group):
        raise TypeError(f"{name} must be a ProcessGroup, such as mesh.get_group('tp'), got {group!r}")
    return str(group.group_name)


def byte_count(name: str, value: object) -> object:
    """The check for a budget. It rounds a float down, since a budget is often a fraction of the free memory."""
    whole = int(value) if isinstance(value, float) and 1 <= value < 2**63 else value
    return integer(1, "a positive number of bytes, such as 2**30, or None for the default")(name, whole)


def tolerance(name: str, value: object) -> object:
    """The check for a gradient's tolerance. It ties a compiled graph to the value, which a run seldom changes."""
    checked = number(0.003, 0.1, "from 0.003 to 0.1, such as 0.01, or None for exact gradients")(name, value)
    if not torch.compiler.is_compiling():
        return checked
    from torch.fx.experimental.symbolic_shapes import guard_scalar  # slow to import

    return guard_scalar(checked)  # type: ignore[arg-type]


def top_count(name: str, value: object) -> int:
    """The check for the `k` of `linear_topk`. It ties a compiled graph to the value, which shapes the results."""
    meaning = f"a count of classes, from 1 to {MOST_TOP_CLASSES}"
    count = operator.index(cast(int, integer(1, meaning)("k", value)))
    if count > MOST_TOP_CLASSES or isinstance(value, bool):
        raise ValueError(f"k must be {meaning}, got {value}")
    return count


positive = number(SMALLEST, LARGEST, "a positive number, from 1e-30 to 1e30")
not_negative = number(0, LARGEST, "zero or a positive number, and finite")
fraction = number(0, 1, "a number between 0 and 1")
CHECKS: dict[str, Check] = {
    "reduction": one_of("none", "mean", "sum"),
    "ignore_index": integer(-(2**63), "an integer of 64 bits"),
    "label_smoothing": fraction,
    "logit_scale": positive,
    "softcap": optional(positive),
    "temperature": positive,
    "z_loss": not_negative,
    "normalizer": optional(number(0, LARGEST, "a 0-d tensor or a finite number that is not negative")),
    "beta": fraction,
    "target_weight": not_negative,
    "teacher_logit_scale": positive,
    "teacher_softcap": optional(positive),
    **dict.fromkeys(("return_stats", "entropy", "argmax", "mean_logit", "log_sum_sq_probs", "inplace"), flag),
    "sum_input_grad": flag,
    "process_group": optional(group_name),
    "vocab_start": optional(integer(0, "this rank's first class, zero or more")),
    "shift": integer(0, "a count of positions, zero or more (True is 1)"),
    "top_k": top_count,
    "vocab_size": optional(integer(1, "a positive count of classes")),
    "logits_dtype": one_of(None, torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "backward_dtype": one_of(None, torch.float8_e4m3fn),
    "gradient_tolerance": optional(tolerance),
    "max_workspace_bytes": optional(byte_count),
}


def as_scalar_tensor(value: float) -> Tensor:
    """A number as a 0-d tensor, for arithmetic that involves a symbolic one.

    If a symbolic number meets a tensor only as part of an expression, torch 2.11 compiles again for each value.
    """
    return torch.ones((), dtype=torch.float64, device="cpu") * value


def ratio(above: float, below: float, prefix: str) -> Number:
    """`above / below`, refused if fp32 could not work with it. `prefix` begins the options' names in the error."""
    value = above / below
    if not SMALLEST <= value <= LARGEST:
        raise ValueError(
            f"the ratios of {prefix}logit_scale, {prefix}softcap and temperature must be from 1e-30 to 1e30"
        )
    return as_scalar_tensor(above) / below if is_symbolic(value) else value


def softmax_and_tanh_scales(
    logit_scale: float, softcap: float | None, temperature: float, prefix: str = ""
) -> tuple[Number, Number | None]:
    """Fold three options into the two factors of an `Objective`.

    Without a softcap, the softmax sees `logit_scale / temperature * logits`. With one, it sees
    `softcap / temperature * tanh(logit_scale / softcap * logits)`.
    """
    if softcap is None:
        return ratio(logit_scale, temperature, prefix), None
    return ratio(softcap, temperature, prefix), ratio(logit_scale, softcap, prefix)


def beta_and_complement(beta: float) -> tuple[Number, Number]:
    """The teacher's and the student's shares of a mixture, such that neither rounds to zero in fp32."""
    share = as_scalar_tensor(beta) if is_symbolic(beta) else beta
    return share + SMALLEST, 1 - share


def none_if_zero(weight: float) -> float | None:
    """A term with no weight is switched off, so that the kernels are compiled without it."""
    return weight if weight > 0 else None


def objective_of(options: Checked) -> Objective:
    """The numbers among the options, as the row maths takes them."""
    logit_scale, softcap = options.get("logit_scale", 1.0), options.get("softcap")
    temperature = options.get("temperature", 1.0)
    softmax_scale, tanh_scale = softmax_and_tanh_scales(logit_scale, softcap, temperature)
    objective = Objective(
        ignore_index=options.get("ignore_index", -100),
        softmax_scale=softmax_scale,
        tanh_scale=tanh_scale,
        smoothing=none_if_zero(options.get("label_smoothing", 0.0)),
        z_loss=none_if_zero(options.get("z_loss", 0.0)),
        normalizer=options.get("normalizer"),
    )
    if "beta" not in options:
        return objective

    # The temperature softens both sides of a divergence, but not the cross-entropy that is added to it.
    teacher_scale, teacher_tanh_scale = softmax_and_tanh_scales(
        options.get("teacher_logit_scale", 1.0), options.get("teacher_softcap"), temperature, prefix="teacher_"
    )
    cross_entropy_scale, _ = softmax_and_tanh_scales(logit_scale, softcap, temperature=1.0)
    beta, beta_complement = beta_and_complement(options["beta"]) if 0 < options["beta"] < 1 else (None, None)
    return objective._replace(
        softmax_scale=cross_entropy_scale,
        student_scale=softmax_scale,
        teacher_scale=teacher_scale,
        teacher_tanh_scale=teacher_tanh_scale,
        beta=beta,
        beta_complement=beta_complement,
        target_weight=none_if_zero(options.get("target_weight", 0.0)),
    )


def divergence_named_by(beta: float) -> Divergence:
    if beta == 0:
        return "forward"
    return "reverse" if beta == 1 else "mixture"


def request_of(options: Checked, statistics_only: bool) -> Request:
    """The options that are fields of `Request`, and the fields that follow from the others."""
    fields = {name: value for name, value in options.items() if name in Request._fields}
    if statistics_only:
        fields.update(reduction=None, stats=True)
    elif options.get("return_stats"):
        fields.update(stats=True, entropy=True, argmax=True)
    elif options.get("argmax"):  # beside a loss, which no public function asks for
        fields.update(stats=True)
    if "beta" in options:  # of the statistics, a divergence offers only the entropy
        fields.update(
            divergence=divergence_named_by(options["beta"]), stats=options.get("entropy", False), argmax=False
        )
    return Request(**fields)


def check_options(**given: object) -> tuple[Objective, Request]:
    """Check public keywords, and sort them into the two records. One that is not given takes its default.

    A call that has `beta` is a divergence. `statistics_only=True`, which is not public, asks for no loss.
    """
    statistics_only = bool(given.pop("statistics_only", False))
    options: Checked = {name: CHECKS[name](name, value) for name, value in given.items()}
    if options.get("vocab_start") is not None and options.get("process_group") is None:
        raise ValueError("vocab_start needs the process_group that the vocabulary is split over")
    if options.get("gradient_tolerance") is not None and options.get("backward_dtype") is not None:
        raise ValueError("gradient_tolerance and backward_dtype are two ways to approximate backward: pass only one")
    if options.get("normalizer") is not None:
        check_has_denominator(options.get("reduction", "mean"))
    return objective_of(options), request_of(options, statistics_only)


def check_has_denominator(reduction: str | None) -> None:
    """Refuse a normalizer beside a reduction that divides by nothing."""
    if reduction != "mean":
        raise ValueError(f"normalizer replaces the denominator of reduction='mean', got reduction={reduction!r}")


cached_check_options = functools.lru_cache(maxsize=256, typed=True)(check_options)
# Values of these types can be keys of that cache. A tensor could change after it was checked.
IMMUTABLE = frozenset((type(None), bool, int, float, str, torch.dtype))


def cached_options(options: dict[str, object]) -> tuple[Objective, Request]:
    """`check_options`, cached where that is safe. Uncached, it takes as long as all the rest of a small call."""
    if not torch.compiler.is_compiling() and IMMUTABLE.issuperset(map(type, options.values())):
        return cached_check_options(**options)
    return check_options(**options)
