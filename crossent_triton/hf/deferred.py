"""Logits that are not computed unless something needs their values.

The head returns a `DeferredLogits`, which follows each operation that the model applies to it. So every call is
checked, and nothing has to be known of the model beforehand. At the first operation that no `Epilogue` can express,
the head is called after all and the earlier operations are replayed, which gives what the unpatched model would have.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.torch_internals import constant_when_compiling, is_inside_autograd_function, version_of
from ..linear.functional import Head
from ..parallel.head_call import Result
from .epilogue import Epilogue, after
from .heads import base_linear, with_bias, with_head

ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
OPERATORS = [
    *(f"__{prefix}{name}__" for name in ARITHMETIC for prefix in ("", "r", "i") if prefix + name != "imatmul"),
    *(f"__{name}__" for name in "lt le gt ge eq ne neg pos abs bool float iter getitem setitem array".split()),  # noqa: SIM905
]
IN_PLACE_OPERATORS = ("__iadd__", "__imul__", "__itruediv__")


class Step(NamedTuple):
    """An operation that was put off. Its operand is the result of an earlier one; the head's is number 0."""

    operand: int
    function: Callable[..., Tensor]
    position: int
    others: list[Any]
    keywords: dict[str, Any]


class HeadCall:
    """A call of the head that was put off, and what has been done to its result since."""

    def __init__(self, layer: nn.Module, hidden: Tensor) -> None:
        self.layer, self.hidden = layer, hidden
        self.grad_enabled, self.autocast = torch.is_grad_enabled(), autocast_dtype(hidden)
        self.version = None if torch.compiler.is_compiling() or hidden.is_inference() else version_of(hidden)
        self.steps: list[Step] = []
        self.edits = 0  # steps in place. Each may have changed any earlier result, through a view
        self.values: list[Tensor] = []  # the result of every step, once one was needed
        self.needed_for: str | None = None
        self.is_running = False
        self.is_scored = False

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Under the autocast that the model called the head in, and without deferring it again."""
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
        if self.values:
            return
        if self.grad_enabled and not torch.is_grad_enabled() and is_inside_autograd_function():
            raise TypeError("an autograd.Function was given the logits")  # and would pass no gradient to them
        with self.running(), torch.set_grad_enabled(self.grad_enabled):
            self.values, self.needed_for = [self.layer(self.hidden)], purpose
            for operand, function, position, others, keywords in self.steps:
                self.values.append(function(*others[:position], self.values[operand], *others[position:], **keywords))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    device_type = tensor.device.type
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


@torch.compiler.disable
def eagerly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


class Logits:
    """Stands for a tensor of logits, and passes `F.cross_entropy` of it to `loss`."""

    def __init__(self, loss: Callable[..., Tensor]) -> None:
        self.loss, self.is_traced = loss, torch.compiler.is_compiling()

    def dispatch(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Logits made outside a trace stay outside. The compiler cannot carry new ones over a graph break."""
        return function(*args, **kwargs) if self.is_traced else eagerly(function, *args, **kwargs)

    def tensor(self, purpose: str) -> Tensor:
        raise NotImplementedError

    def like(self) -> Any:
        """Anything with its shape, dtype and device."""
        raise NotImplementedError

    def apply(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        if callable(getattr(Tensor, name)):
            return functools.partial(method(name), self)
        return getattr(self.tensor(f"`{name}`"), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is F.cross_entropy and isinstance(args[0], Logits):
            return args[0].dispatch(args[0].loss, *args, **kwargs)
        name = name_of(function)
        for each in args:
            if isinstance(each, Logits):
                return each.dispatch(each.apply, name, function, args, kwargs)
        return on_tensors(name, function, args, kwargs)


@constant_when_compiling  # a trace cannot read the name of a built-in
def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", repr(function))


def method(name: str) -> Callable[..., Any]:
    def on_tensor(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        return getattr(tensor, name)(*args, **kwargs)

    def on_logits(self: Logits, *args: Any, **kwargs: Any) -> Any:
        return self.dispatch(self.apply, name, on_tensor, (self, *args), kwargs)

    return on_logits


for operator in OPERATORS:
    setattr(Logits, operator, method(operator))


def tensors(value: Any, purpose: str) -> Any:
    """The value, with real logits for any that stand in it."""
    if isinstance(value, Logits):
        return value.tensor(purpose)
    if type(value) in (tuple, list):
        return type(value)([tensors(each, purpose) for each in value])
    return {key: tensors(each, purpose) for key, each in value.items()} if type(value) is dict else value


def on_tensors(name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*tensors(args, f"`{name}`"), **tensors(kwargs, f"`{name}`"))


class RealLogits(Logits):
    """Logits that exist. They are followed only so that their loss gets the options of the patch."""

    def __init__(self, loss: Callable[..., Tensor], values: Tensor) -> None:
        super().__init__(loss)
        self.real = values

    def tensor(self, purpose: str) -> Tensor:
        return self.real

    def like(self) -> Tensor:
        return self.real

    def apply(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return followed(self.loss, on_tensors(name, function, args, kwargs))


def followed(loss: Callable[..., Tensor], result: Any) -> Any:
    could_be_logits = isinstance(result, Tensor) and result.is_floating_point() and result.dim() > 1
    return RealLogits(loss, result) if could_be_logits else result


class DeferredLogits(Logits):
    """With `follows_real`, what is computed from them is `RealLogits`, and not a tensor."""

    def __init__(self, loss: Callable[..., Tensor], call: HeadCall, epilogue: Epilogue, follows_real: bool) -> None:
        super().__init__(loss)
        self.call, self.epilogue, self.follows_real = call, epilogue, follows_real
        self.number, self.edits = len(call.steps), call.edits

    def tensor(self, purpose: str) -> Tensor:
        self.call.replay(purpose)
        return self.call.values[self.number]

    def like(self) -> Any:
        return self.call.values[self.number] if self.call.values else self.epilogue

    def is_deferred(self) -> bool:
        """Whether the epilogue is still the whole truth."""
        call = self.call
        return not call.values and self.edits == call.edits and torch.is_grad_enabled() == call.grad_enabled

    def is_laid_out_as_head(self) -> bool:
        return self.epilogue.tokens is None and self.shape[:-1] == self.call.hidden.shape[:-1]

    def apply(self, name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        position = [isinstance(each, Logits) for each in args].index(True)
        others = [*args[:position], *args[position + 1 :]]
        epilogue = after(self.epilogue, name, position, others, kwargs) if self.is_deferred() else None
        if epilogue is None:
            result = on_tensors(name, function, args, kwargs)
            return followed(self.loss, result) if self.follows_real else result
        self.call.steps.append(Step(self.number, function, position, others, kwargs))
        if name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__")):
            self.call.edits += 1
            self.epilogue, self.edits = epilogue._replace(dtype=self.dtype), self.call.edits
            return self
        return DeferredLogits(self.loss, self.call, epilogue, self.follows_real)

    def per_head_token(self, values: Tensor, fill: int) -> Tensor:
        """One value for each row of these logits, laid out as the head's tokens are. Dropped tokens get `fill`."""
        shape, tokens = self.call.hidden.shape[:-1], self.epilogue.tokens
        if tokens is not None:
            everywhere = values.new_full((math.prod(shape),), fill)
            values = everywhere.scatter(0, tokens.flatten().to(values.device), values.flatten())
        return values.reshape(shape)

    def score(self, score: Callable[..., Result]) -> Result:
        """`score(head, logit_scale=..., softcap=..., vocab_size=...)`, where the head's parameters are at hand."""
        epilogue, call = self.epilogue, self.call

        def with_epilogue(head: Head) -> Result:
            classes, width = epilogue.shape[-1], head.weight.shape[0]
            if epilogue.bias is not None:
                head = with_bias(
                    head, epilogue.bias if classes == width else F.pad(epilogue.bias, (0, width - classes))
                )
            vocab_size = None if classes == width else classes
            return score(head, logit_scale=epilogue.logit_scale, softcap=epilogue.softcap, vocab_size=vocab_size)

        call.is_scored = True
        with call.running():
            return with_head(call.layer, call.hidden, with_epilogue)


def defer(loss: Callable[..., Tensor], call: HeadCall, follows_real: bool) -> DeferredLogits:
    hidden, linear = call.hidden, base_linear(call.layer)
    # Outside its own call, a sharded weight may be flat or empty, and an offloaded one is on no device.
    classes = linear.weight.shape[0] if linear.weight.dim() == 2 else linear.out_features
    device = getattr(linear.__dict__.get("_hf_hook"), "execution_device", None)
    device = hidden.device if device is None else torch.device(device)
    epilogue = Epilogue((*hidden.shape[:-1], classes), call.autocast or hidden.dtype, device)
    return DeferredLogits(loss, call, epilogue, follows_real)
