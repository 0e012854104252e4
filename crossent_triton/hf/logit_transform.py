"""What a model does to its logits between its head and its loss, in terms that `linear_cross_entropy` can take.

Models scale their logits, cap them, add a bias, cast them, and drop tokens or padding classes. A `LogitTransform`
sums all that up. Each rule in `RULES` takes one, with the other arguments of a tensor operation, and returns the
transform after that operation. It returns None if the linear functions cannot express the result.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class LogitTransform(NamedTuple):
    """How some logits follow from the head's output: `z = scale * (output + bias)`, or `softcap * tanh(z)`.

    They may cover only some of the head's tokens, and only its first `shape[-1]` classes.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    tokens: Tensor | None = None  # for each row, which of the head's tokens it is. None if all, in order

    @property
    def logit_scale(self) -> float:
        """The keyword of that name, whose formula is `softcap * tanh(logit_scale * output / softcap)`."""
        return self.scale if self.softcap is None else self.scale * self.softcap


def factor_of(value: object) -> float | None:
    """The value as a positive, finite number, or None. A tensor counts if it holds one constant that can be read."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.dim() > 1 or value.requires_grad or torch.compiler.is_compiling():
            return None
        value = value.item()
    return value if isinstance(value, (int, float)) and 0 < value < math.inf else None


def multiply(logits: LogitTransform, value: object) -> LogitTransform | None:
    """A factor goes into the scale before a tanh, and into the cap after one."""
    factor = factor_of(value)
    if factor is None:
        return None
    if logits.softcap is None:
        return logits._replace(scale=logits.scale * factor)
    return logits._replace(softcap=logits.softcap * factor)


def divide(logits: LogitTransform, value: object) -> LogitTransform | None:
    divisor = factor_of(value)
    return None if divisor is None else multiply(logits, 1 / divisor)


def tanh(logits: LogitTransform) -> LogitTransform | None:
    """A tanh is a cap of 1, which a later multiplication widens. There can be only one."""
    return logits._replace(softcap=1.0) if logits.softcap is None else None


def add(logits: LogitTransform, bias: object) -> LogitTransform | None:
    """Adding a tensor of one value for each class, before any tanh, adds to the bias."""
    if not isinstance(bias, Tensor) or logits.softcap is not None or not 0 < bias.dim() <= len(logits.shape):
        return None
    if not bias.numel() == bias.shape[-1] == logits.shape[-1]:
        return None
    # This is never the parameter itself, which ZeRO-3 empties when the call of its owner ends.
    added = bias.reshape(-1) if logits.scale == 1 else bias.reshape(-1) / logits.scale
    dtype = torch.promote_types(logits.dtype, bias.dtype)
    return logits._replace(bias=added if logits.bias is None else logits.bias + added, dtype=dtype)


def to(
    logits: LogitTransform, *arguments: Tensor | torch.dtype | torch.device | str | int | None
) -> LogitTransform | None:
    """A move to another device, or a cast to a float of at least 16 bits. The cast's rounding is left out."""
    dtype, device = logits.dtype, logits.device
    for argument in arguments:
        if isinstance(argument, Tensor):
            dtype, device = argument.dtype, argument.device
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif not isinstance(argument, bool) and argument is not None:  # a bool is `non_blocking`
            device = torch.device(argument)
    is_wide_enough = dtype.is_floating_point and dtype.itemsize > 1
    return logits._replace(dtype=dtype, device=device) if is_wide_enough else None


def reshape(logits: LogitTransform, *sizes: int) -> LogitTransform | None:
    """A reshape that regroups the tokens, and leaves the classes as the last dimension."""
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):  # `view((a, b))` for `view(a, b)`
        sizes = tuple(sizes[0])
    if len(sizes) < 2 or not all(isinstance(size, (int, torch.SymInt)) for size in sizes):
        return None
    count, given = math.prod(logits.shape), math.prod([size for size in sizes if size != -1])
    shape = tuple([count // max(given, 1) if size == -1 else size for size in sizes])
    return logits._replace(shape=shape) if math.prod(shape) == count and shape[-1] == logits.shape[-1] else None


def flatten(logits: LogitTransform, start: int = 0, end: int = -1) -> LogitTransform | None:
    shape = logits.shape
    start, end = start % len(shape), end % len(shape) + 1
    return reshape(logits, *shape[:start], math.prod(shape[start:end]), *shape[end:])


def index(logits: LogitTransform, key: object) -> LogitTransform | None:
    """`logits[key]`, where the key takes tokens by slices, integers and masks, and may drop the last classes.

    A tensor of indices is refused: it could take a token twice, and the head scores each token against one label.
    """
    entries = list(key) if isinstance(key, tuple) else [key]
    masks = [each for each in entries if isinstance(each, Tensor) and each.dtype == torch.bool]
    simple = [each for each in entries if each is ... or isinstance(each, (slice, int))]
    if len(masks) + len(simple) < len(entries) or any(isinstance(each, bool) for each in simple):
        return None

    # Split off the entry for the classes, if the key reaches that far. It has to be `:` or `:n`.
    indexed_dims = sum(each.dim() for each in masks) + len(simple)
    has_ellipsis = any(each is ... for each in entries)
    reaches_classes = entries and entries[-1] is not ... and (has_ellipsis or indexed_dims == len(logits.shape))
    class_key = entries.pop() if reaches_classes else slice(None)
    if not isinstance(class_key, slice) or class_key.start not in (None, 0) or class_key.step not in (None, 1):
        return None
    *token_shape, classes = logits.shape
    if class_key.stop is not None:
        classes = len(range(classes)[: class_key.stop])

    # Apply the rest of the key to the tokens' numbers, to learn which tokens are left.
    tokens = logits.tokens
    keeps_all_tokens = all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in entries)
    if not keeps_all_tokens:
        if tokens is None:
            tokens = torch.arange(math.prod(token_shape), device=logits.device)
        tokens = tokens.reshape(token_shape)[tuple(entries)]  # type: ignore[index]
        token_shape = list(tokens.shape)
    bias = None if logits.bias is None else logits.bias[:classes]
    return logits._replace(shape=(*token_shape, classes), tokens=tokens, bias=bias) if token_shape else None


class Rule(NamedTuple):
    """How one tensor operation changes a transform."""

    apply: Callable[..., LogitTransform | None]
    names: str  # of the functions, methods and operators that do it, with spaces between
    keywords: tuple[str, ...] = ()  # the keywords that it may be called with. `apply` gets their values by position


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
# Only these may take the logits as a later argument than the first.
COMMUTATIVE = ("mul", "multiply", "add", "__mul__", "__add__")


def transform_after(
    logits: LogitTransform, name: str, position: int, others: Sequence[object], keywords: dict[str, object]
) -> LogitTransform | None:
    """The transform after the operation `name`, or None if no rule can express it.

    The operation takes the logits at `position` among its positional arguments, of which `others` are the rest.
    """
    rule = RULES.get(name)
    if rule is None or (position > 0 and name not in COMMUTATIVE) or any(key not in rule.keywords for key in keywords):
        return None
    return rule.apply(logits, *others, *keywords.values())
