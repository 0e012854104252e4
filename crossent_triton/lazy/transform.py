"""The operations that leave logits lazy, in terms that the linear functions can take.

Models and trainers scale their logits, cap them, add a bias, cast them, and drop tokens or padding classes. A
`LogitTransform` sums all that up. Each rule in `RULES` takes one, with the other arguments of a tensor operation, and
returns the transform after that operation. It returns None if the linear functions cannot express the result.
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
    bias_identity: object = None  # stands for it in a `key`, where a tensor would be compared by its entries
    scale: float = 1.0
    softcap: float | None = None
    tokens: Tensor | None = None  # for each row, which of the head's tokens it is. None if all, in order
    is_normalised: bool = False  # whether `log_softmax` has been taken of that
    has_classes_second: bool = False  # whether the tensor is `[batch, classes, positions]`, unlike `shape`

    @property
    def key(self) -> object:
        """Equal for two transforms of one head if each token has the same logits in both."""
        return self.bias_identity, self.scale, self.softcap, self.shape[-1]

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        return (self.shape[0], self.shape[2], self.shape[1]) if self.has_classes_second else self.shape

    def is_class_dim(self, dim: object) -> bool:
        return isinstance(dim, int) and dim in (-1, len(self.shape) - 1)

    def token_numbers(self) -> Tensor:
        """For each row, which of the head's tokens it is."""
        tokens = torch.arange(math.prod(self.shape[:-1]), device=self.device) if self.tokens is None else self.tokens
        return tokens.reshape(self.shape[:-1])

    @property
    def logit_scale(self) -> float:
        """The keyword of that name, whose formula is `softcap * tanh(logit_scale * output / softcap)`."""
        return self.scale if self.softcap is None else self.scale * self.softcap


# An operation such as `split` gives several.
Transformed = LogitTransform | list[LogitTransform] | None


def factor_of(value: object) -> float | None:
    """The value as a positive number of moderate size, or None. A tensor counts if it is one readable constant."""
    if isinstance(value, Tensor):
        if value.numel() != 1 or value.dim() > 1 or value.requires_grad or torch.compiler.is_compiling():
            return None
        value = value.item()
    return value if isinstance(value, (int, float)) and 1e-9 < value < 1e9 else None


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
    # This is a copy, since the tensor may be changed before it is used: ZeRO-3 empties one when its owner's call ends.
    added = bias.reshape(-1).to(torch.promote_types(bias.dtype, torch.float32)) / logits.scale
    dtype = torch.promote_types(logits.dtype, bias.dtype)
    identity = None if torch.compiler.is_compiling() else object()
    return logits._replace(
        bias=added if logits.bias is None else logits.bias + added, bias_identity=identity, dtype=dtype
    )


def to(
    logits: LogitTransform,
    *arguments: Tensor | torch.dtype | torch.device | str | int | None,
    **keywords: torch.dtype | torch.device | str | int | None,
) -> LogitTransform | None:
    """A move to another device, or a cast to a float of at least 16 bits. The cast's rounding is left out."""
    dtype, device = logits.dtype, logits.device
    for argument in (*arguments, *keywords.values()):
        if isinstance(argument, Tensor):
            dtype, device = argument.dtype, argument.device
        elif isinstance(argument, torch.dtype):
            dtype = argument
        elif not isinstance(argument, bool) and argument is not None:  # a bool is `non_blocking` or `copy`
            device = torch.device(argument)
    is_wide_enough = dtype.is_floating_point and dtype.itemsize > 1
    return logits._replace(dtype=dtype, device=device) if is_wide_enough else None


def reshape(logits: LogitTransform, *sizes: int) -> LogitTransform | None:
    """A reshape that regroups the tokens, and leaves the classes as the last dimension."""
    if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)):  # `view((a, b))` for `view(a, b)`
        sizes = tuple(sizes[0])
    if not sizes or not all(isinstance(size, (int, torch.SymInt)) for size in sizes):
        return None
    count, given = math.prod(logits.shape), math.prod([size for size in sizes if size != -1])
    shape = tuple([count // max(given, 1) if size == -1 else size for size in sizes])
    return logits._replace(shape=shape) if math.prod(shape) == count and shape[-1] == logits.shape[-1] else None


def flatten(logits: LogitTransform, start_dim: int = 0, end_dim: int = -1) -> LogitTransform | None:
    shape = logits.shape
    start, end = start_dim % len(shape), end_dim % len(shape) + 1
    return reshape(logits, *shape[:start], math.prod(shape[start:end]), *shape[end:])


def unflatten(logits: LogitTransform, dim: int, sizes: Sequence[int]) -> LogitTransform | None:
    dim %= len(logits.shape)
    return reshape(logits, *logits.shape[:dim], *sizes, *logits.shape[dim + 1 :])


def unsqueeze(logits: LogitTransform, dim: int) -> LogitTransform | None:
    dim %= len(logits.shape) + 1
    return reshape(logits, *logits.shape[:dim], 1, *logits.shape[dim:])


def squeeze(logits: LogitTransform, dim: int | Sequence[int] | None = None) -> LogitTransform | None:
    rank = len(logits.shape)
    dims = range(rank) if dim is None else [each % rank for each in ([dim] if isinstance(dim, int) else dim)]
    return reshape(logits, *[size for each, size in enumerate(logits.shape) if size != 1 or each not in dims])


def along_tokens(method: str, dim_at: int) -> Callable[..., Transformed]:
    """The rule for a tensor method that picks or cuts along one dimension, which is its argument at `dim_at`."""

    def rule(logits: LogitTransform, *args: object, **kwargs: object) -> Transformed:
        if logits.is_class_dim(args[dim_at] if dim_at < len(args) else kwargs.get("dim", 0)):
            return None

        def with_tokens(tokens: Tensor) -> LogitTransform:
            return logits._replace(shape=(*tokens.shape[:-1], logits.shape[-1]), tokens=tokens)

        picked = getattr(logits.token_numbers()[..., None], method)(*args, **kwargs)
        return with_tokens(picked) if isinstance(picked, Tensor) else [with_tokens(each) for each in picked]

    return rule


def log_softmax(
    logits: LogitTransform, dim: int | None = None, dtype: torch.dtype | None = None, _stacklevel: int = 0
) -> LogitTransform | None:
    return to(logits._replace(is_normalised=True), dtype) if logits.is_class_dim(dim) else None


def transpose(logits: LogitTransform, first: int, second: int) -> LogitTransform | None:
    """To or from `[batch, classes, positions]`, which is how `F.cross_entropy` takes a batch of sequences."""
    swaps_last_two = len(logits.shape) == 3 and {first % 3, second % 3} == {1, 2}
    return logits._replace(has_classes_second=not logits.has_classes_second) if swaps_last_two else None


def permute(logits: LogitTransform, *dims: int | Sequence[int]) -> LogitTransform | None:
    return transpose(logits, 1, 2) if dims in ((0, 2, 1), ((0, 2, 1),), ([0, 2, 1],)) else None


def index(logits: LogitTransform, key: object) -> LogitTransform | None:
    """`logits[key]`, where the key takes tokens by slices, integers and masks, and may drop the last classes.

    A tensor of indices is refused: it could take a token twice, and the head scores each token against one label.
    """
    entries = list(key) if isinstance(key, tuple) else [key]
    masks = [each for each in entries if isinstance(each, Tensor) and each.dtype == torch.bool]
    simple = [each for each in entries if each is ... or isinstance(each, (slice, int))]
    new_dims = [each for each in entries if each is None]
    if len(masks) + len(simple) + len(new_dims) < len(entries) or any(isinstance(each, bool) for each in simple):
        return None

    # Split off the entry for the classes, if the key reaches that far. It has to be `:` or `:n`.
    indexed_dims = sum(each.dim() for each in masks) + len(simple)
    has_ellipsis = any(each is ... for each in entries)
    reaches_classes = entries and entries[-1] is not ... and (has_ellipsis or indexed_dims == len(logits.shape))
    class_key = entries.pop() if reaches_classes else slice(None)
    if not isinstance(class_key, slice) or class_key.start not in (None, 0) or class_key.step not in (None, 1):
        return None
    classes = len(range(logits.shape[-1])[: class_key.stop]) if class_key.stop is not None else logits.shape[-1]
    if classes != logits.shape[-1]:
        if logits.is_normalised or classes == 0:
            return None
        bias = None if logits.bias is None else logits.bias[:classes]
        logits = logits._replace(shape=(*logits.shape[:-1], classes), bias=bias)

    # Apply the rest of the key to the tokens' numbers, to learn which tokens are left.
    if all(each is ... or (isinstance(each, slice) and each == slice(None)) for each in entries):
        return logits
    tokens = logits.token_numbers()[tuple(entries)]  # type: ignore[index]
    return logits._replace(shape=(*tokens.shape, classes), tokens=tokens)


class Rule(NamedTuple):
    """How one tensor operation changes a transform."""

    apply: Callable[..., Transformed]
    names: str  # of the functions, methods and operators that do it, with spaces between
    keywords: str = ""  # those that it may be called with
    is_arithmetic: bool = False  # which cannot follow `log_softmax`


RULES = {
    name: rule
    for rule in (
        Rule(multiply, "mul mul_ multiply __mul__ __rmul__ __imul__", is_arithmetic=True),
        Rule(divide, "div div_ divide true_divide __truediv__ __itruediv__", is_arithmetic=True),
        Rule(add, "add add_ __add__ __radd__ __iadd__", is_arithmetic=True),
        Rule(tanh, "tanh tanh_", is_arithmetic=True),
        Rule(log_softmax, "log_softmax special_log_softmax", "dim dtype _stacklevel"),
        Rule(to, "to type_as", "device dtype non_blocking copy"),
        Rule(lambda logits, dtype: to(logits, dtype) if isinstance(dtype, torch.dtype) else None, "type"),
        Rule(lambda logits: to(logits, "cpu"), "cpu"),
        Rule(lambda logits: to(logits, torch.float64), "double"),
        Rule(lambda logits: to(logits, torch.float32), "float"),
        Rule(lambda logits: to(logits, torch.bfloat16), "bfloat16"),
        Rule(lambda logits: to(logits, torch.float16), "half"),
        Rule(lambda logits: logits, "contiguous clone detach"),
        Rule(reshape, "view reshape"),
        Rule(lambda logits, other: reshape(logits, *other.shape), "view_as reshape_as"),
        Rule(unflatten, "unflatten"),
        Rule(flatten, "flatten", "start_dim end_dim"),
        Rule(unsqueeze, "unsqueeze", "dim"),
        Rule(squeeze, "squeeze", "dim"),
        Rule(transpose, "transpose swapaxes"),
        Rule(permute, "permute"),
        Rule(index, "__getitem__"),
        Rule(along_tokens("select", dim_at=0), "select", "dim index"),
        Rule(along_tokens("narrow", dim_at=0), "narrow", "dim start length"),
        Rule(along_tokens("unbind", dim_at=0), "unbind", "dim"),
        Rule(along_tokens("split", dim_at=1), "split", "dim"),
        Rule(along_tokens("chunk", dim_at=1), "chunk", "chunks dim"),
    )
    for name in rule.names.split()
}
# Only these may take the logits as a later argument than the first.
COMMUTATIVE = ("mul", "multiply", "add", "__mul__", "__add__")

# And only these may follow a transposition.
ANY_ORDER = ("transpose", "swapaxes", "permute", "to", "float", "contiguous", "clone", "detach")


def is_in_place(name: str) -> bool:
    """For the name of an operation that has a rule."""
    return name in ("__iadd__", "__imul__", "__itruediv__") or (name.endswith("_") and not name.endswith("__"))


def transform_after(
    logits: LogitTransform, name: str, position: int, others: Sequence[object], keywords: dict[str, object]
) -> Transformed:
    """The transform after the operation `name`, or None if no rule can express it.

    The operation takes the logits at `position` among its positional arguments, of which `others` are the rest.
    """
    rule = RULES.get(name)
    if rule is None or (position > 0 and name not in COMMUTATIVE):
        return None
    if keywords and not all(key in rule.keywords.split() for key in keywords):
        return None
    if (rule.is_arithmetic and logits.is_normalised) or (logits.has_classes_second and name not in ANY_ORDER):
        return None
    return rule.apply(logits, *others, **keywords)
