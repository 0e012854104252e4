"""`LazyLogits`, which decides for each operation whether it stays lazy, is fused, or needs the logits' values.

An operation that stays lazy is still run, so that PyTorch checks its arguments and adds it to autograd's graph. But
the ATen operators that it leads to are only recorded, and return more tensors without values.
"""

import contextlib
import operator
import weakref
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.graph import Node

from ..core.call import required
from ..core.torch_internals import (
    changes_an_argument,
    current_checkpoint,
    has_saved_tensor_hooks,
    is_inside_autograd_function,
    never_traced,
    without_memory,
    without_subclass_functions,
)
from ..core.tree import map_leaves
from ..linear.functional import Head
from ..logits.of_lazy import Lazy
from .following import followed
from .graph import WAITING_PACKAGES, HeadOutput, anchored, only_signals_between, owner_of, saving_as_usual
from .pending import pending
from .recipe import Findings, Recipe, head_after
from .shell import CALLER, QUESTIONS, Args, Kwargs, Shell, layout_of, on_values
from .source import Source, Step
from .transform import RULES, LogitTransform, is_in_place, transform_after
from .uses import USES, fused_use

aten = torch.ops.aten
# Autograd uses these to save a tensor, and to return a function's input as its output.
ALIASES = (aten.detach.default, aten.alias.default, aten.view.default)
# These take only a tensor's shape, dtype and device.
FACTORIES = {
    getattr(aten, form.format(fill)) for fill in ("zeros", "ones", "empty", "full") for form in ("new_{}", "{}_like")
}
GONE_AROUND = "a fused loss has already gone around the gradient of these lazy logits, so {} could not see all of it"


class LazyLogits(Shell, Lazy):
    source: Source
    step: Step  # which has the values, once the source is built
    # These are None on a tensor that only autograd holds:
    transform: LogitTransform | None
    findings: Findings | None
    edits: int  # how many of the source's changes in place `transform` accounts for
    # The `grad_fn` through which gradients reach the head as `transform` says. A different one is someone else's.
    node: Node | None

    def computed(self, purpose: str) -> Tensor:
        with self.source.lock:
            self.source.build(purpose)
        return self.step.value

    def replace_values(self, values: Tensor) -> None:
        self.step = Step.with_value(values)

    @classmethod
    @never_traced
    def __torch_function__(cls, function: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if function is F.cross_entropy and isinstance(args[0], LazyLogits) and args[0].source.loss is not None:
            return args[0].source.loss(*args, **kwargs)
        with without_subclass_functions():
            if name in QUESTIONS:
                return function(*args, **kwargs)
            position = next((at for at, each in enumerate(args) if isinstance(each, LazyLogits)), None)
            logits = None if position is None else args[position]
            if logits is not None and position is not None:
                with logits.source.lock:
                    result = logits.without_values(name, function, position, args, kwargs)
                if result is not None:
                    return result
            return with_values(name, function, logits, args, kwargs)

    def without_values(self, name: str, function: Any, position: int, args: Args, kwargs: Kwargs) -> object | None:
        """The result of an operation that has these logits at `position`, or None if it needs their values."""
        others = [*args[:position], *args[position + 1 :]]
        if any(isinstance(each, LazyLogits) for each in (*others, *kwargs.values())):
            return None
        if name in RULES:
            return self.derived(name, function, position, others, args, kwargs)
        recipe = self.recipe() if name in USES and position == 0 else None
        result = None if recipe is None else fused_use(name, recipe, others, kwargs)
        return self.with_top_values(result) if name == "topk" and result is not None else result

    def with_top_values(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        """Reading the values builds the logits. Samplers compare the two, so they must have the same bits."""
        as_now = self.derived("clone", Tensor.clone, 0, [], (self,), {})  # these may yet be changed in place
        assert isinstance(as_now, LazyLogits)

        def values() -> Tensor:
            return as_now.computed("the values of `topk`").topk(indices.shape[-1]).values

        layout = torch.empty(indices.shape, device="meta")
        return torch.return_types.topk((pending(values, layout, self.dtype, self.device), indices))

    def is_lazy(self) -> bool:
        """Whether the head and `transform` still stand for these logits, and for the way that their gradient goes."""
        source = self.source
        if self.transform is None or source.is_built or self.edits != source.edits:
            return False
        # A checkpoint repeats its code in backward, and has to do the same then, whatever has been built meanwhile.
        if current_checkpoint() not in (None, source.checkpoint):
            return False
        if not (self.requires_grad and torch.is_grad_enabled()) or (
            self.node is not None and self.grad_fn is self.node
        ):
            return True
        if self.node is None or not only_signals_between(self.grad_fn, self.node):
            return False
        source.is_anchored = True
        return True

    def recipe(self) -> Recipe | None:
        """For a fused use, or None if there can be none."""
        with without_subclass_functions():
            if not self.is_lazy():
                return None
            source, transform = self.source, required(self.transform)
            self.findings = self.findings or Findings()
            if transform.dtype != self.dtype or transform.device != self.device:  # as under autocast
                transform = transform._replace(dtype=self.dtype, device=self.device)
            head = head_after(source.head_as_called(), transform)
            if not (self.requires_grad and torch.is_grad_enabled()):
                return Recipe(head, transform, source, self.findings).detached()
            if source.is_anchored:
                head = Head(*anchored(head, self, source.scaling_hooks))
            return Recipe(head, transform, source, self.findings)

    def derived(
        self, name: str, function: Any, position: int, others: list[object], args: Args, kwargs: Kwargs
    ) -> object | None:
        """Run an operation that has a rule, without values. Returns None if the rule cannot express this call."""
        source, in_place = self.source, is_in_place(name)
        hides_from_autograd = in_place and self.requires_grad and not torch.is_grad_enabled()
        if hides_from_autograd or not self.is_lazy():
            return None
        try:
            after = transform_after(required(self.transform), name, position, others, kwargs)
        except (TypeError, IndexError, RuntimeError):  # bad arguments, of which PyTorch gives the better account
            return None
        # A bias could need a gradient where these logits have been cut off from that of the head or an earlier bias.
        revives = not self.requires_grad and any(isinstance(each, Tensor) and each.requires_grad for each in others)
        bias = required(self.transform).bias
        if after is None or (revives and (source.needs_gradient or (bias is not None and bias.requires_grad))):
            return None

        source.recording = after
        try:
            # A hook that offloads what autograd saves would build it. A checkpoint's only drops it.
            with saving_as_usual(has_saved_tensor_hooks() and current_checkpoint() is None):
                result = function(*args, **kwargs)
        finally:
            source.recording = None
        self.findings = self.findings or Findings()
        pairs = zip(result, after, strict=True) if isinstance(after, list) else [(result, after)]
        for child, transform in pairs:
            child.transform, child.findings, child.edits = transform, self.findings, source.edits
            source.handed_out.append(weakref.ref(child))
            if child is not self or in_place:  # a wrapper's function gives its output a node once it has returned
                child.node = self.node if is_inside_autograd_function() else child.grad_fn
        return result

    @classmethod
    @never_traced
    def __torch_dispatch__(cls, operator: Any, types: object, args: Args = (), kwargs: Kwargs | None = None) -> object:  # type: ignore[override]
        kwargs = kwargs or {}
        with without_subclass_functions():
            position = next((at for at, each in enumerate(args[:2]) if isinstance(each, LazyLogits)), None)
            if position is not None:
                with args[position].source.lock:
                    result = args[position].operator_without_values(operator, position, args, kwargs)
                if result is not None:
                    return result
            return on_values(operator, args, kwargs)

    def operator_without_values(self, function: Any, position: int, args: Args, kwargs: Kwargs) -> object | None:
        """The result of an ATen operator, or None if it needs the values."""
        if self.source.is_built:
            return None
        if self.source.recording is not None:
            return self.recorded(function, position, args, kwargs)
        if function in ALIASES and (len(args) == 1 or list(args[1]) == list(self.shape)):
            alias = self.recorded(function, position, args, kwargs)
            alias.transform, alias.edits, alias.node = self.transform, self.edits, self.node
            return alias
        if position == 0 and function.overloadpacket in FACTORIES:
            like = torch.empty((), dtype=self.dtype, device=self.device).expand(self.shape)
            return function(like, *args[1:], **kwargs)
        return None

    def recorded(self, function: Any, position: int, args: Args, kwargs: Kwargs) -> Any:
        """Record an ATen operator that a rule has led to, and return tensors without values for its results."""
        if self.is_inference() or torch.is_inference_mode_enabled():  # autograd would otherwise have taken it apart
            result = function.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        source, others = self.source, [*args[:position], *args[position + 1 :]]
        # A view takes only numbers. Another operator's tensors may be changed before they are used.
        copies = others if function.is_view else map_leaves(Tensor, Tensor.clone, others)
        in_place = changes_an_argument(function)
        step = source.recorded(Step(function, self.step, position, copies, kwargs), in_place)
        if in_place:
            return self
        if not function.is_view and function is not aten._unsafe_view.default:
            layout, device = result_layout(function, self, kwargs), kwargs.get("device") or self.device
            return new_logits(source, step, layout, result_dtype(function, self, others, kwargs), device)

        layouts = function(layout_of(self), *others, **kwargs)
        is_inference = self.is_inference()  # a view is of the same kind as its base
        with (
            contextlib.nullcontext()
            if is_inference == torch.is_inference_mode_enabled()
            else torch.inference_mode(is_inference)
        ):
            if isinstance(layouts, Tensor):
                return new_logits(source, step, layouts, self.dtype, self.device)
            steps = [source.recorded(Step(operator.getitem, step, 0, [at])) for at in range(len(layouts))]
            return [new_logits(source, *each, self.dtype, self.device) for each in zip(steps, layouts, strict=True)]

    def accepts_hook(self, hook: Any) -> bool:
        """Whether these logits can stay lazy with this hook on their gradient: it only has to learn when that comes."""
        if not owner_of(hook).startswith(WAITING_PACKAGES):
            return False
        self.source.is_anchored = True
        if owner_of(hook).startswith("deepspeed."):  # it may also divide the gradient by the count of accumulated steps
            self.source.scaling_hooks.append(hook)
        return True


def result_layout(function: Any, logits: LazyLogits, kwargs: Kwargs) -> Tensor:
    """Of an ATen operator that a rule has led to, and that makes no view."""
    if function is aten.index.Tensor:
        return torch.empty(cast(LogitTransform, logits.source.recording).tensor_shape, device="meta")
    strides = list(logits.stride())
    if strides == sorted(strides, reverse=True) or function is aten._log_softmax.default:
        return torch.empty(logits.shape, device="meta")  # which takes a tenth of the time
    return torch.empty_like(layout_of(logits), memory_format=kwargs.get("memory_format") or torch.preserve_format)


def result_dtype(function: Any, logits: Tensor, others: list[Any], kwargs: Kwargs) -> torch.dtype:
    """Of an ATen operator that a rule has led to."""
    if function is aten._log_softmax.default:
        _, half_to_float = others
        return torch.float32 if half_to_float else logits.dtype
    if others and isinstance(others[0], Tensor) and others[0].dim():
        return torch.promote_types(logits.dtype, others[0].dtype)
    return kwargs.get("dtype") or logits.dtype


def new_logits(source: Source, step: Step, layout: Tensor, dtype: torch.dtype, device: torch.device) -> LazyLogits:
    logits = without_memory(LazyLogits, layout, dtype, device)
    logits.__dict__.update(source=source, step=step, transform=None, findings=None, edits=source.edits, node=None)
    return logits


def with_values(name: str, function: Any, logits: LazyLogits | None, args: Args, kwargs: Kwargs) -> object:
    """Run an operation as PyTorch would. Any operator that it leads to has the logits built."""
    watched = []  # the logits whose own gradient it asks for
    if logits is not None and (
        name == "retain_grad" or (name == "register_hook" and not logits.accepts_hook(*args[1:], *kwargs.values()))
    ):
        watched = [logits]
    elif function is torch.autograd.grad:
        watched = [each for each in args[1] if isinstance(each, LazyLogits)]
    for each in watched:
        if each.source.has_fused_gradient:
            raise RuntimeError(GONE_AROUND.format(f"`{name}`"))
        each.materialise(f"`{name}`")

    earlier, CALLER.purpose = CALLER.purpose, f"`{name}`"
    try:
        result = function(*args, **kwargs)
    finally:
        CALLER.purpose = earlier
    return followed(logits.source.loss, result) if logits is not None and logits.source.follows_real else result


def lazy_output(source: Source) -> LazyLogits:
    """The output of the source's head."""
    layout = torch.empty(source.shape, device="meta")
    step = source.first_step()
    with without_subclass_functions():
        logits = HeadOutput.apply(
            lambda: new_logits(source, step, layout, source.dtype, source.device), *required(source.head)
        )
        logits.transform, logits.node = LogitTransform(source.shape, source.dtype, source.device), logits.grad_fn
    source.handed_out.append(weakref.ref(logits))
    return logits
