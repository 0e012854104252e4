"""Logits that are not computed unless something needs their values.

The head returns a `DeferredLogits`, which records each operation that the model applies to it. So every call is
checked, and nothing has to be known of the model beforehand. If the logits reach a cross-entropy, it is computed from
the head. At the first operation that no `LogitTransform` can express, the head is called after all and the recorded
operations are replayed, which gives what the unpatched model would have.

A `purpose` is what real logits were needed for, in words that end the warning "it needs its logits for ...".
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.torch_internals import constant_when_compiling, is_inside_autograd_function, version_of
from ..core.tree import map_leaves
from ..linear.functional import Head
from ..parallel.head_call import Result
from ..parallel.overrides import Method
from .heads import base_linear, with_bias, with_head
from .logit_transform import LogitTransform, transform_after

# Python looks for operators on the class and never asks `__getattr__`, so a proxy has to define each of them.
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
OPERATORS = [
    *(f"__{prefix}{name}__" for name in ARITHMETIC for prefix in ("", "r", "i") if prefix + name != "imatmul"),
    *(f"__{name}__" for name in "lt le gt ge eq ne neg pos abs bool float iter getitem setitem array".split()),  # noqa: SIM905
]
IN_PLACE_OPERATORS = ("__iadd__", "__imul__", "__itruediv__")

Args = tuple[object, ...]
Kwargs = dict[str, object]
# Stands for `F.cross_entropy`, and takes its arguments with a proxy as the first.
CrossEntropy = Callable[..., Tensor]


class TransformKeywords(TypedDict):
    """The part of a `LogitTransform` that `score_head` takes as keywords."""

    logit_scale: float
    softcap: float | None
    vocab_size: int | None


class DeferredOperation(NamedTuple):
    """An operation on logits that was recorded and not run."""

    operand: int  # which result it takes: 0 is the head's output, and n is that of the nth operation
    function: Callable[..., Tensor]
    position: int  # of the operand among the positional arguments
    others: list[object]  # the rest of those
    keywords: Kwargs

    def run(self, results: list[Tensor]) -> Tensor:
        before, after = self.others[: self.position], self.others[self.position :]
        return self.function(*before, results[self.operand], *after, **self.keywords)


class HeadCall:
    """A call of the head that was deferred, and the operations that have been applied to its output since."""

    def __init__(self, layer: nn.Module, hidden: Tensor) -> None:
        self.layer, self.hidden = layer, hidden
        self.grad_enabled, self.autocast = torch.is_grad_enabled(), autocast_dtype(hidden)
        self.version = None if torch.compiler.is_compiling() or hidden.is_inference() else version_of(hidden)
        self.operations: list[DeferredOperation] = []
        self.edits = 0  # counts the operations in place. Each may have changed any earlier result, through a view
        self.results: list[Tensor] = []  # after a replay: the head's output, and then each operation's
        self.replayed_for: str | None = None  # the purpose of that replay
        self.is_running = False
        self.is_scored = False  # whether a loss or statistics have been computed from the head

    @property
    def is_replayed(self) -> bool:
        return self.replayed_for is not None

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """For using the head late: under the autocast that the model called it in, and without deferring it again.

        A TypeError, here and in `replay`, makes `intercept` call the model again with real logits.
        """
        if self.version is not None and not torch.compiler.is_compiling() and self.version != version_of(self.hidden):
            raise TypeError("the input of the output layer was changed in place afterwards")
        device_type, dtype = self.hidden.device.type, self.autocast
        is_same = dtype == autocast_dtype(self.hidden)
        autocast = contextlib.nullcontext() if is_same else torch.autocast(device_type, dtype, dtype is not None)
        self.is_running = True
        try:
            with autocast:
                yield
        finally:
            self.is_running = False

    def replay(self, purpose: str) -> None:
        """Fill `results`, if that has not been done: call the head after all, and run the recorded operations."""
        if self.is_replayed:
            return
        if self.grad_enabled and not torch.is_grad_enabled() and is_inside_autograd_function():
            raise TypeError("an autograd.Function was given the logits")  # and would pass no gradient to a proxy
        with self.running(), torch.set_grad_enabled(self.grad_enabled):
            self.results, self.replayed_for = [self.layer(self.hidden)], purpose
            for operation in self.operations:
                self.results.append(operation.run(self.results))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast that is on for the tensor's device, or None."""
    device_type = tensor.device.type
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


@torch.compiler.disable
def eagerly(function: Method, /, *args: object, **kwargs: object) -> object:
    """Call the function where `torch.compile` does not trace it."""
    return function(*args, **kwargs)


class LogitsProxy:
    """Stands for a tensor of logits in a model's code, and has a tensor's attributes, methods and operators.

    `F.cross_entropy` of it goes to `loss`. Every other operation goes to `apply`, which a subclass defines.
    """

    def __init__(self, loss: CrossEntropy) -> None:
        self.loss, self.is_traced = loss, torch.compiler.is_compiling()

    def dispatch(self, function: Method, *args: object, **kwargs: object) -> object:
        """Call the function, and keep the compiler out of it unless this proxy was made in a trace.

        The compiler cannot carry the new proxies that the function makes over a graph break.
        """
        return function(*args, **kwargs) if self.is_traced else eagerly(function, *args, **kwargs)

    def materialise(self, purpose: str) -> Tensor:
        """The real logits, which are computed now if they do not exist yet."""
        raise NotImplementedError

    def like(self) -> Tensor | LogitTransform:
        """Something with the logits' shape, dtype and device, which costs nothing to get."""
        raise NotImplementedError

    def apply(self, name: str, function: Method, args: Args, kwargs: Kwargs) -> object:
        """The result of `function(*args, **kwargs)`, the operation `name`, where this is the first proxy in `args`."""
        raise NotImplementedError

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.like().shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.like().dtype

    @property
    def device(self) -> torch.device:
        return self.like().device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={list(self.shape)})"

    def __getattr__(self, name: str) -> object:
        """A tensor's other methods go to `apply`, and its other attributes are read from the real logits."""
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        if callable(getattr(Tensor, name)):
            return functools.partial(proxy_method(name), self)
        return getattr(self.materialise(f"`{name}`"), name)

    @classmethod
    def __torch_function__(
        cls, function: Method, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> object:
        """PyTorch calls this in place of any of its functions that is given a proxy."""
        kwargs = kwargs or {}
        if function is F.cross_entropy and isinstance(args[0], LogitsProxy):
            return args[0].dispatch(args[0].loss, *args, **kwargs)
        name = name_of(function)
        for each in args:
            if isinstance(each, LogitsProxy):
                return each.dispatch(each.apply, name, function, args, kwargs)
        return call_on_real_logits(name, function, args, kwargs)  # the proxy is in a list, or is a keyword


@constant_when_compiling  # a trace cannot read the name of a built-in
def name_of(function: Method) -> str:
    return getattr(function, "__name__", repr(function))


def proxy_method(name: str) -> Method:
    """The method of a proxy that hands the tensor method `name` to `apply`."""

    def on_tensor(tensor: Tensor, *args: object, **kwargs: object) -> object:
        return getattr(tensor, name)(*args, **kwargs)

    def on_proxy(self: LogitsProxy, *args: object, **kwargs: object) -> object:
        return self.dispatch(self.apply, name, on_tensor, (self, *args), kwargs)

    return on_proxy


for operator in OPERATORS:
    setattr(LogitsProxy, operator, proxy_method(operator))


def as_tensor(logits: Tensor | LogitsProxy, purpose: str) -> Tensor:
    return logits.materialise(purpose) if isinstance(logits, LogitsProxy) else logits


def without_proxies(value: Result, purpose: str) -> Result:
    """The value, with real logits in place of each proxy that it is or holds."""
    return map_leaves(LogitsProxy, lambda proxy: proxy.materialise(purpose), value)


def call_on_real_logits(name: str, function: Method, args: Args, kwargs: Kwargs) -> object:
    return function(*without_proxies(args, f"`{name}`"), **without_proxies(kwargs, f"`{name}`"))


class RealLogits(LogitsProxy):
    """Logits that exist. They have a proxy only so that their cross-entropy gets the options of the patch."""

    def __init__(self, loss: CrossEntropy, values: Tensor) -> None:
        super().__init__(loss)
        self.real = values

    def materialise(self, purpose: str) -> Tensor:
        return self.real

    def like(self) -> Tensor:
        return self.real

    def apply(self, name: str, function: Method, args: Args, kwargs: Kwargs) -> object:
        return followed(self.loss, call_on_real_logits(name, function, args, kwargs))


def followed(loss: CrossEntropy, result: object) -> object:
    """The result of an operation on logits: behind a new proxy if it could still be logits, or else as it is."""
    if isinstance(result, Tensor) and result.is_floating_point() and result.dim() > 1:
        return RealLogits(loss, result)
    return result


class DeferredLogits(LogitsProxy):
    """The logits that `transform` would make of the output of a deferred head call.

    With `follows_real`, an operation that cannot be deferred gives `RealLogits`, and not a bare tensor.
    """

    def __init__(self, loss: CrossEntropy, call: HeadCall, transform: LogitTransform, follows_real: bool) -> None:
        super().__init__(loss)
        self.call, self.transform, self.follows_real = call, transform, follows_real
        self.result_index = len(call.operations)  # where these logits will be in `call.results`
        self.known_edits = call.edits  # how many operations in place `transform` accounts for

    def materialise(self, purpose: str) -> Tensor:
        self.call.replay(purpose)
        return self.call.results[self.result_index]

    def like(self) -> Tensor | LogitTransform:
        return self.call.results[self.result_index] if self.call.is_replayed else self.transform

    def is_deferred(self) -> bool:
        """Whether the head and `transform` can still stand for these logits.

        They cannot once real logits exist, after an edit in place through another proxy, or in another grad mode.
        """
        call = self.call
        return not call.is_replayed and self.known_edits == call.edits and torch.is_grad_enabled() == call.grad_enabled

    def is_laid_out_as_head(self) -> bool:
        """Whether these logits have all the head's tokens, in the shape that the head had them."""
        return self.transform.tokens is None and self.shape[:-1] == self.call.hidden.shape[:-1]

    def apply(self, name: str, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
        """Record the operation if a rule can express it. Otherwise run it on the real logits."""
        position = [isinstance(each, LogitsProxy) for each in args].index(True)
        others = [*args[:position], *args[position + 1 :]]
        transform = transform_after(self.transform, name, position, others, kwargs) if self.is_deferred() else None
        if transform is None:
            result = call_on_real_logits(name, function, args, kwargs)
            return followed(self.loss, result) if self.follows_real else result
        self.call.operations.append(DeferredOperation(self.result_index, function, position, others, kwargs))
        is_in_place = name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
        if not is_in_place:
            return DeferredLogits(self.loss, self.call, transform, self.follows_real)
        self.call.edits += 1
        self.transform, self.known_edits = transform._replace(dtype=self.dtype), self.call.edits
        return self

    def per_head_token(self, values: Tensor, fill: int) -> Tensor:
        """Lay out `values`, one for each row of these logits, as the head's tokens are. Dropped tokens get `fill`."""
        shape, tokens = self.call.hidden.shape[:-1], self.transform.tokens
        if tokens is not None:
            everywhere = values.new_full((math.prod(shape),), fill)
            values = everywhere.scatter(0, tokens.flatten().to(values.device), values.flatten())
        return values.reshape(shape)

    def score(self, score: Callable[[Head, TransformKeywords], Result]) -> Result:
        """Compute something of these logits from the head, inside its call, where its parameters have been fetched.

        `score` gets the head, with the transform's bias added to its own, and the keywords for the scale, the cap and
        the count of classes. The head has all its tokens, even if these logits have dropped some.
        """
        transform, call = self.transform, self.call

        def with_transform(head: Head) -> Result:
            classes = transform.shape[-1]
            dropped = head.weight.shape[0] - classes
            if transform.bias is not None:
                head = with_bias(head, transform.bias if dropped == 0 else F.pad(transform.bias, (0, dropped)))
            keywords: TransformKeywords = {
                "logit_scale": transform.logit_scale,
                "softcap": transform.softcap,
                "vocab_size": None if dropped == 0 else classes,
            }
            return score(head, keywords)

        call.is_scored = True
        with call.running():
            return with_head(call.layer, call.hidden, with_transform)


def defer(loss: CrossEntropy, call: HeadCall, follows_real: bool) -> DeferredLogits:
    """A proxy for the output of the head, with the shape, dtype and device that the real output would have."""
    hidden, linear = call.hidden, base_linear(call.layer)
    # Outside its own call, a sharded weight may be flat or empty, and an offloaded one is on no device.
    classes = linear.weight.shape[0] if linear.weight.dim() == 2 else linear.out_features
    device = getattr(linear.__dict__.get("_hf_hook"), "execution_device", None)
    device = hidden.device if device is None else torch.device(device)
    transform = LogitTransform((*hidden.shape[:-1], classes), call.autocast or hidden.dtype, device)
    return DeferredLogits(loss, call, transform, follows_real)
