"""What a model does between its head and its loss, in the terms of `linear_cross_entropy`.

Each rule takes an `Epilogue` and the other arguments of a tensor operation. It returns the `Epilogue` after the
operation, or None if the linear functions cannot express it.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Epilogue(NamedTuple):
    """The logits are `z = scale * (head + bias)`, or `softcap * tanh(z)`, of some tokens and the first classes."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    tokens: Tensor | None = None  # for each row, which of the head's tokens it is. None if all, in order

    @property
    def logit_scale(self) -> float:
        return self.scale if self.softcap is None else self.scale * self.softcap


def factor_of(value: Any) -> float | None:
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.dim() > 1 or value.requires_grad or torch.compiler.is_compiling():
            return None
        value = value.item()
    return value if isinstance(value, (int, float)) and 0 < value < math.inf else None


def multiply(logits: Epilogue, value: Any) -> Epilogue | None:
    if (factor := factor_of(value)) is None:
        return None
    if logits.softcap is None:
        return logits._replace(scale=logits.scale * factor)
    return logits._replace(softcap=logits.softcap * factor)


def divide(logits: Epilogue, value: Any) -> Epilogue | None:
    return None if (divisor := factor_of(value)) is None else multiply(logits, 1 / divisor)


def tanh(logits: Epilogue) -> Epilogue | None:
    return logits._replace(softcap=1.0) if logits.softcap is None else None


def add(logits: Epilogue, bias: Any) -> Epilogue | None:
    if not isinstance(bias, Tensor) or logits.softcap is not None or not 0 < bias.dim() <= len(logits.shape):
        return None
    if not bias.numel() == bias.shape[-1] == logits.shape[-1]:
        return None
    # Always a new tensor: ZeRO-3 empties a parameter when the call of its owner ends.
    added = bias.reshape(-1) if logits.scale == 1 else bias.reshape(-1) / logits.scale
    dtype = torch.promote_types(logits.dtype, bias.dtype)
    return logits._replace(bias=added if logits.bias is None else logits.bias + added, dtype=dtype)


def to(logits: Epilogue, *targets: Any) -> Epilogue | None:
    dtype, device = logits.dtype, logits.device
    for target in targets:
        if isinstance(target, Tensor):
            dtype, device = target.dtype, target.device
        elif isinstance(target, torch.dtype):
            dtype = target
        elif not isinstance(target, bool) and target is not None:  # a bool is `non_blocking`
            device = torch.device(target)
    is_wide_enough = dtype.is_floating_point and dtype.itemsize > 1
    return logits._replace(dtype=dtype, device=device) if is_wide_enough else None


def reshape(logits: Epilogue, *sizes: Any) -> Epilogue | None:
    """Of the tokens alone."""
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):
        sizes = tuple(sizes[0])
    if len(sizes) < 2 or not all(isinstance(size, (int, torch.SymInt)) for size in sizes):
        return None
    count, given = math.prod(logits.shape), math.prod([size for size in sizes if size != -1])
    shape = tuple([count // max(given, 1) if size == -1 else size for size in sizes])
    return logits._replace(shape=shape) if math.prod(shape) == count and shape[-1] == logits.shape[-1] else None


def flatten(logits: Epilogue, start: int = 0, end: int = -1) -> Epilogue | None:
    shape = logits.shape
    start, end = start % len(shape), end % len(shape) + 1
    return reshape(logits, *shape[:start], math.prod(shape[start:end]), *shape[end:])


def index(logits: Epilogue, key: Any) -> Epilogue | None:
    """Slices and masks of the tokens, which take none twice, and a slice that drops the last classes."""
    entries = list(key) if isinstance(key, tuple) else [key]
    masks = [each for each in entries if isinstance(each, Tensor) and each.dtype == torch.bool]
    simple = [each for each in entries if each is ... or isinstance(each, (slice, int))]
    if len(masks) + len(simple) < len(entries) or any(isinstance(each, bool) for each in simple):
        return None
    indexed = sum(each.dim() for each in masks) + len(simple)
    has_ellipsis = any(each is ... for each in entries)
    reaches_classes = entries and entries[-1] is not ... and (has_ellipsis or indexed == len(logits.shape))
    classes = entries.pop() if reaches_classes else slice(None)
    if not isinstance(classes, slice) or classes.start not in (None, 0) or classes.step not in (None, 1):
        return None
    *shape, width = logits.shape
    width = width if classes.stop is None else len(range(width)[: classes.stop])
    tokens = logits.tokens
    if not all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in entries):
        tokens = torch.arange(math.prod(shape), device=logits.device) if tokens is None else tokens
        tokens = tokens.reshape(shape)[tuple(entries)]
        shape = list(tokens.shape)
    bias = None if logits.bias is None else logits.bias[:width]
    return logits._replace(shape=(*shape, width), tokens=tokens, bias=bias) if shape else None


class Rule(NamedTuple):
    apply: Callable[..., Epilogue | None]
    names: str
    keywords: tuple[str, ...] = ()  # those that may be passed on by position


RULES = {
    name: rule
    for rule in (
        Rule(multiply, "mul mul_ multiply __mul__ __rmul__ __imul__"),
        Rule(divide, "div div_ divide true_divide __truediv__ __itruediv__"),
        Rule(add, "add add_ __add__ __radd__ __iadd__"),
        Rule(tanh, "tanh tanh_"),
        Rule(index, "__getitem__"),
        Rule(to, "to type_as", ("device", "dtype", "non_blocking")),
        Rule(lambda logits: to(logits, torch.float32), "float"),
        Rule(lambda logits: logits, "contiguous clone"),
        Rule(reshape, "view reshape"),
        Rule(flatten, "flatten"),
    )
    for name in rule.names.split()
}
COMMUTATIVE = ("mul", "multiply", "add", "__mul__", "__add__")


def after(logits: Epilogue, name: str, position: int, others: list[Any], keywords: dict[str, Any]) -> Epilogue | None:
    """The epilogue after the operation `name`, which takes the logits at `position` among its arguments."""
    rule = RULES.get(name)
    if rule is None or (position > 0 and name not in COMMUTATIVE) or any(key not in rule.keywords for key in keywords):
        return None
    return rule.apply(logits, *others, *keywords.values())
