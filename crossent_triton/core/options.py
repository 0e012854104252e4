"""The options of every function, each declared once: its check, and the record that carries it.

Numbers go to the kernels in an `Objective`, and the rest to the routes in a `Request`. Custom operators take both.
"""

import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor

from ..kernels.arguments import Objective
from .torch_internals import is_open

Check = Callable[[str, Any], Any]
# Products and reciprocals of a scale have to fit fp32.
SMALLEST, LARGEST = 1e-30, 1e30


class Request(NamedTuple):
    reduction: str | None = "mean"  # None if only statistics are wanted, which are then differentiable
    stats: bool = False  # log_probs and lse
    entropy: bool = False
    argmax: bool = False
    mean_logit: bool = False
    log_sum_sq_probs: bool = False
    divergence: str | None = None  # "forward", "reverse" or "mixture"
    inplace: bool = False
    process_group: str | None = None  # its name
    vocab_start: int | None = None
    # Of a linear head:
    shift: int = 0
    vocab_size: int | None = None
    logits_dtype: torch.dtype | None = None
    backward_dtype: torch.dtype | None = None
    max_workspace_bytes: int | None = None
    dtype: torch.dtype | None = None  # of the matmuls' operands
    teacher_dtype: torch.dtype | None = None
    traced_strategy: str | None = None  # chosen while tracing, where it fixes shapes before the labels are known

    @property
    def reduced(self) -> bool:
        return self.reduction == "mean" or self.reduction == "sum"


def number(low: float, high: float, meaning: str) -> Check:
    def check(name: str, value: Any) -> float:
        if isinstance(value, Tensor):
            if value.requires_grad or not value.is_cpu or value.numel() != 1:
                raise TypeError(f"{name} must be a number: it gets no gradient, and is not read from a device")
        elif not isinstance(value, numbers.Real | torch.SymInt | torch.SymFloat):
            raise TypeError(f"{name} must be {meaning}, got {value!r}")
        if not low <= (value := torch.sym_float(value) if type(value) is torch.SymInt else as_float(value)) <= high:
            raise ValueError(f"{name} must be {meaning}, got {value}")
        return value

    return check


def as_float(value: Any) -> float:
    return value if isinstance(value, torch.SymFloat) or type(value) is float else float(value)  # type: ignore[return-value]


def integer(low: float, meaning: str) -> Check:
    def check(name: str, value: Any) -> int:
        if isinstance(value, float) and value.is_integer() and low > 0:  # as in a budget of 1e9
            value = int(value)
        if isinstance(value, float) or not (isinstance(value, int) or hasattr(value, "__index__")):
            raise TypeError(f"{name} must be {meaning}, got {value!r}")
        if type(value) not in (int, torch.SymInt):  # `index` would tie a compiled graph to one value
            value = int(operator.index(value))
        if not low <= value < 2**63:
            raise ValueError(f"{name} must be {meaning}, got {value}")
        return value

    return check


def one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if not (value is None or isinstance(value, str | torch.dtype)) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(repr(each) for each in choices)}, got {value!r}")
        return value

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


def flag(name: str, value: Any) -> bool:
    if isinstance(value, str | Tensor) or value not in (True, False, None):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def is_process_group(value: object) -> "TypeGuard[torch.distributed.ProcessGroup]":
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


def group_name(name: str, group: Any) -> str:
    if not is_process_group(group):
        raise TypeError(f"{name} must be a ProcessGroup, such as mesh.get_group('tp'), got {group!r}")
    return str(group.group_name)


def byte_count(name: str, value: Any) -> Any:
    whole = int(value) if isinstance(value, float) and 1 <= value < 2**63 else value
    return integer(1, "a positive number of bytes, such as 2**30, or None for the default")(name, whole)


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
    "process_group": optional(group_name),
    "vocab_start": optional(integer(0, "this rank's first class, zero or more")),
    "shift": integer(0, "a count of positions, zero or more (True is 1)"),
    "vocab_size": optional(integer(1, "a positive count of classes")),
    "logits_dtype": one_of(None, torch.float32, torch.bfloat16, torch.float16, torch.float64),
    "backward_dtype": one_of(None, torch.float8_e4m3fn),
    "max_workspace_bytes": optional(byte_count),
}


def ratio(above: float, below: float, side: str) -> Any:
    if not SMALLEST <= (value := above / below) <= LARGEST:
        raise ValueError(f"the ratios of {side}logit_scale, {side}softcap and temperature must be from 1e-30 to 1e30")
    # torch 2.11 compiles anew for each value of a number that meets a tensor only within an expression.
    if is_open(value):
        return torch.ones((), dtype=torch.float64, device="cpu") * above / below
    return value


def transform(scale: float, cap: float | None, temperature: float, side: str = "") -> tuple[float, float | None]:
    """The softmax_scale and the tanh_scale of an `Objective`."""
    return ratio(scale if cap is None else cap, temperature, side), None if cap is None else ratio(scale, cap, side)


def shares_of(beta: float) -> tuple[Any, Any]:
    """The teacher's and the student's, in a mixture. Neither may round to zero in fp32."""
    share: Any = torch.ones((), dtype=torch.float64, device="cpu") * beta if is_open(beta) else beta  # as in `ratio`
    return share + SMALLEST, 1 - share


def objective_of(options: dict[str, Any]) -> Objective:
    scale, cap, temperature = options.get("logit_scale", 1.0), options.get("softcap"), options.get("temperature", 1.0)
    softmax_scale, tanh_scale = transform(scale, cap, temperature)
    smoothing, z_loss = options.get("label_smoothing", 0.0), options.get("z_loss", 0.0)
    objective = Objective(
        options.get("ignore_index", -100), softmax_scale, tanh_scale, smoothing if smoothing > 0 else None,
        z_loss if z_loss > 0 else None, normalizer=options.get("normalizer"),
    )  # fmt: skip
    if "beta" not in options:
        return objective
    teacher = options.get("teacher_logit_scale", 1.0), options.get("teacher_softcap")
    teacher_scale, teacher_tanh_scale = transform(*teacher, temperature, "teacher_")
    beta, target_weight = options["beta"], options.get("target_weight", 0.0)
    share, complement = shares_of(beta) if 0 < beta < 1 else (None, None)
    return objective._replace(
        softmax_scale=transform(scale, cap, 1.0)[0], student_scale=softmax_scale, teacher_scale=teacher_scale, teacher_tanh_scale=teacher_tanh_scale,
        beta=share, beta_complement=complement, target_weight=target_weight if target_weight > 0 else None,
    )  # fmt: skip


def check_options(**given: Any) -> tuple[Objective, Request]:
    """From public keywords. With `beta` they are a divergence's, and with `statistics_only` there is no loss."""
    statistics_only = given.pop("statistics_only", False)
    options = {name: CHECKS[name](name, value) for name, value in given.items()}
    if options.get("vocab_start") is not None and options.get("process_group") is None:
        raise ValueError("vocab_start needs the process_group that the vocabulary is split over")
    if options.get("normalizer") is not None:
        check_has_denominator(options.get("reduction", "mean"))
    fields = {name: value for name, value in options.items() if name in Request._fields}
    if statistics_only:
        fields.update(reduction=None, stats=True)
    elif options.get("return_stats"):
        fields.update(stats=True, entropy=True, argmax=True)
    if "beta" in options:
        fields.update(stats=options.get("entropy", False), argmax=False)  # of them, only the entropy means anything
        fields["divergence"] = "forward" if options["beta"] == 0 else "reverse" if options["beta"] == 1 else "mixture"
    return objective_of(options), Request(**fields)


def check_has_denominator(reduction: str | None) -> None:
    if reduction != "mean":
        raise ValueError(f"normalizer replaces the denominator of reduction='mean', got reduction={reduction!r}")


remembered = functools.lru_cache(maxsize=256, typed=True)(check_options)
IMMUTABLE = frozenset((type(None), bool, int, float, str, torch.dtype))


def settings_of(options: dict[str, Any]) -> tuple[Objective, Request]:
    """`check_options`, which takes as long as the rest of a small step, without the repetition."""
    if not torch.compiler.is_compiling() and IMMUTABLE.issuperset(map(type, options.values())):
        return remembered(**options)
    return check_options(**options)
