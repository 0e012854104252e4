"""Lazy logits while `torch.compile` traces a patched model, where a tensor without values cannot be made.

`TracedLogits` is a plain object with a tensor's methods, which never leaves the model's call. It has the same rules and
the same uses as `LazyLogits`.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.call import required
from ..core.torch_internals import constant_when_compiling
from ..core.tree import map_leaves
from .following import Loss, could_be_logits
from .recipe import Recipe, head_after
from .shell import Args, Kwargs
from .source import Source, Step
from .transform import LogitTransform, is_in_place, transform_after
from .uses import USES, fused_use

# Python looks for operators on the class and never asks `__getattr__`, so a proxy has to define each of them.
ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
OPERATORS = [
    *(f"__{prefix}{name}__" for name in ARITHMETIC for prefix in ("", "r", "i") if prefix + name != "imatmul"),
    *(f"__{name}__" for name in "lt le gt ge eq ne neg pos abs bool float iter getitem setitem array".split()),  # noqa: SIM905
]


class TracedLogits:
    """Stands for the value of a `step`. Without a `source` that is real, and is only followed to its `loss`."""

    def __init__(
        self, step: Step, loss: Loss, source: Source | None = None, transform: LogitTransform | None = None
    ) -> None:
        self.step, self.loss, self.source, self.transform = step, loss, source, transform
        self.edits = 0 if source is None else source.edits  # how many changes in place `transform` accounts for
        self.grad_enabled = torch.is_grad_enabled()

    def materialise(self, purpose: str) -> Tensor:
        if self.source is not None:
            with torch.set_grad_enabled(self.grad_enabled):
                self.source.build(purpose)
        return self.step.value

    def is_lazy(self) -> bool:
        source = self.source
        if source is None or source.is_built:
            return False
        return self.edits == source.edits and torch.is_grad_enabled() == self.grad_enabled

    def recipe(self) -> Recipe | None:
        """For a fused use, or None if there can be none."""
        if not self.is_lazy():
            return None
        source, transform = required(self.source), required(self.transform)
        return Recipe(head_after(source.current_head(), transform), transform, source, findings=None)

    def apply(self, name: str, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
        """The result of `function(*args, **kwargs)`, the operation `name`, where this is the first proxy in `args`."""
        position = [isinstance(each, TracedLogits) for each in args].index(True)
        others = [*args[:position], *args[position + 1 :]]
        if self.is_lazy() and name in USES and position == 0:
            fused = fused_use(name, required(self.recipe()), others, kwargs)
            if fused is not None:
                return fused
        # A transform does not say that its logits are detached.
        if self.is_lazy() and name != "detach":
            after = transform_after(required(self.transform), name, position, others, kwargs)
            if after is not None:
                return self.derived(Step(function, self.step, position, others, kwargs), after, is_in_place(name))
        result = call_on_real_logits(name, function, args, kwargs)
        return followed_in_trace(self.loss, result) if self.source is None or self.source.follows_real else result

    def derived(self, step: Step, after: LogitTransform | list[LogitTransform], in_place: bool) -> object:
        source = required(self.source)
        source.recorded(step, in_place)
        if isinstance(after, list):
            steps = [source.recorded(Step(operator.getitem, step, 0, [at])) for at in range(len(after))]
            return tuple([TracedLogits(each, self.loss, source, part) for each, part in zip(steps, after, strict=True)])
        if not in_place:
            return TracedLogits(step, self.loss, source, after)
        self.transform, self.edits = after._replace(dtype=self.dtype), source.edits
        return self

    def like(self) -> Tensor | LogitTransform:
        """Something with the logits' dtype and device, which costs nothing to get."""
        return required(self.transform) if self.step.value is None else self.step.value

    @property
    def shape(self) -> torch.Size:
        like = self.like()
        return like.shape if isinstance(like, Tensor) else torch.Size(like.tensor_shape)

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

    def __getattr__(self, name: str) -> Any:
        """A tensor's other methods go to `apply`, and its other attributes are read from the real logits."""
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute '{name}'")
        if callable(getattr(Tensor, name)):
            return functools.partial(proxy_method(name), self)
        return getattr(self.materialise(f"`{name}`"), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:
        """PyTorch calls this in place of any of its functions that is given a proxy."""
        kwargs = kwargs or {}
        if function is F.cross_entropy and isinstance(args[0], TracedLogits):
            return args[0].loss(*args, **kwargs)
        for each in args:
            if isinstance(each, TracedLogits):
                return each.apply(name_of(function), function, args, kwargs)
        return call_on_real_logits(name_of(function), function, args, kwargs)  # the proxy is in a list, or is a keyword


@constant_when_compiling  # a trace cannot read the name of a built-in
def name_of(function: object) -> str:
    return getattr(function, "__name__", repr(function))


def proxy_method(name: str) -> Callable[..., object]:
    """The method of a proxy that hands the tensor method `name` to `apply`."""

    def on_tensor(tensor: Tensor, *args: object, **kwargs: object) -> object:
        return getattr(tensor, name)(*args, **kwargs)

    def on_proxy(self: TracedLogits, *args: object, **kwargs: object) -> object:
        return self.apply(name, on_tensor, (self, *args), kwargs)

    return on_proxy


for operator_name in OPERATORS:
    setattr(TracedLogits, operator_name, proxy_method(operator_name))


def call_on_real_logits(name: str, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> object:
    args, kwargs = map_leaves(TracedLogits, lambda proxy: proxy.materialise(f"`{name}`"), (args, kwargs))
    return function(*args, **kwargs)


def followed_in_trace(loss: Loss, result: object) -> object:
    """The result of an operation on logits, behind a new proxy if it could still be logits."""
    if not could_be_logits(result):
        return result
    return TracedLogits(Step.with_value(cast(Tensor, result)), loss)


def traced_output(source: Source) -> TracedLogits:
    """The output of the source's head."""
    transform = LogitTransform(source.shape, source.dtype, source.device)
    return TracedLogits(source.first_step(), required(source.loss), source, transform)
