"""What some lazy logits and all that are derived from them have in common: the head, and the steps taken since.

A `purpose` is what real logits were needed for, in words that end the warning "it needs its logits for ...".
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypedDict

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.call import required
from ..core.torch_internals import current_checkpoint, version_of
from ..core.tree import map_leaves
from ..core.watch import report_not_fused
from ..linear.functional import Head
from ..parallel.dtensor import whole
from . import optimizers
from .transform import Transformed


class HeadKeywords(TypedDict, total=False):
    """The options of the linear functions that say how a head is computed, and not what."""

    logits_dtype: torch.dtype | None
    backward_dtype: torch.dtype | None
    gradient_tolerance: float | None
    max_workspace_bytes: int | None


class ChangedInputError(RuntimeError):
    """The hidden states were changed in place after lazy logits were made of them."""


class Step:
    """An operation that was recorded and not run. It takes its `operand`'s value at `position` among the `others`."""

    def __init__(
        self,
        function: Callable[..., Any],
        operand: "Step | None" = None,
        position: int = 0,
        others: Sequence[object] = (),
        keywords: dict[str, object] | None = None,
    ) -> None:
        self.function, self.operand, self.position = function, operand, position
        self.others, self.keywords = list(others), keywords or {}
        self.value: Any = None

    @staticmethod
    def with_value(value: Tensor) -> "Step":
        step = Step(Tensor.detach)
        step.value = value
        return step

    def run(self) -> None:
        arguments = list(self.others)
        if self.operand is not None:
            arguments.insert(self.position, self.operand.value)
        self.value = self.function(*arguments, **self.keywords)
        self.operand, self.others = None, []  # so that a value which no one else needs is freed


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast that is on for the tensor's device, or None."""
    device_type = tensor.device.type
    is_enabled = device_type != "meta" and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_enabled else None


def autocast_to(dtype: torch.dtype | None, tensor: Tensor) -> contextlib.AbstractContextManager[object]:
    if dtype == autocast_dtype(tensor):
        return contextlib.nullcontext()
    return torch.autocast(tensor.device.type, dtype, enabled=dtype is not None)


def in_dtype(head: Head, dtype: torch.dtype) -> Head:
    """With any DTensors gathered."""
    return Head._make([None if each is None else required(whole(each)).to(dtype) for each in head])


def logits_of(dtype: torch.dtype, *tensors: Any) -> Tensor:
    """What the `Head` of these tensors gives without any fusing."""
    with autocast_to(None, tensors[0]):
        head = Head(*tensors)
        if not torch.is_grad_enabled():  # inside an operator, torch 2.11 cannot gather a DTensor that needs a gradient
            head = map_leaves(Tensor, Tensor.detach, head)
        head = in_dtype(head, dtype)
        logits = F.linear(head.hidden, head.weight, head.bias)
        if head.adapter_weight is not None:
            logits = logits + F.linear(required(head.adapter_hidden), head.adapter_weight)
    return logits.contiguous()


def versions_of(head: Head) -> list[int | None]:
    return [None if each is None or each.is_inference() else version_of(each) for each in head]


class Source:
    """One call of a head, whose logits have not been computed unless it `is_built`."""

    def __init__(self, head: Head, keywords: HeadKeywords, owner: nn.Module | None) -> None:
        self.is_traced = torch.compiler.is_compiling()
        if not self.is_traced and head.hidden.is_inference():  # which has no version that would show a change
            head = head._replace(hidden=head.hidden.clone())
        self.head: Head | None = head  # until it is built
        self.keywords, self.owner = keywords, owner  # the owner is what a warning names
        self.autocast, self.device = autocast_dtype(head.hidden), head.hidden.device
        self.dtype = head.hidden.dtype if self.autocast is None or head.hidden.itemsize == 8 else self.autocast
        self.shape = (*head.hidden.shape[:-1], head.weight.shape[0])
        self.needs_gradient = torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in head])
        self.steps: list[Callable[[], Step | None]] = []  # references, in order
        self.handed_out: list[weakref.ref[Any]] = []  # the lazy tensors that a user's code has been given
        self.edits = 0  # counts the steps in place. Each may have changed any earlier result, through a view
        self.recording: Transformed = None  # what the operation that is being recorded will give
        self.is_scored = False  # whether anything has been computed from the head
        self.has_fused_gradient = False  # and whether a gradient will go around the logits for that
        self.keeps_statistics = True  # whether a loss also finds the argmax, in case that is asked for next

        # What a patched model sets for the duration of its call:
        self.loss: Callable[..., Tensor] | None = None  # takes the place of `F.cross_entropy`
        self.follows_real = False  # whether that holds too for what is computed from real logits

        # What wrappers such as FSDP have asked for. See `graph.py`.
        self.is_anchored = False
        self.scaling_hooks: list[Callable[[Tensor], Tensor]] = []

        if not self.is_traced:
            self.lock = threading.RLock()  # threads may share the slices of one tensor
            # A view of each tensor that needs a gradient, which still does if the tensor is frozen meanwhile.
            trains = self.needs_gradient
            self.trained = [x.view_as(x) if trains and x is not None and x.requires_grad else None for x in head]
            self.versions, self.optimizer_steps = versions_of(head), optimizers.steps_taken()
            self.checkpoint, self.is_inference = current_checkpoint(), torch.is_inference_mode_enabled()

    @property
    def is_built(self) -> bool:
        return self.head is None

    def note_use(self, has_gradient: bool) -> None:
        self.is_scored, self.has_fused_gradient = True, self.has_fused_gradient or has_gradient

    def first_step(self) -> Step:
        return self.recorded(Step(logits_of, others=[self.dtype, *required(self.head)]))

    def recorded(self, step: Step, is_in_place: bool = False) -> Step:
        """A step is forgotten with the last tensor that needs it, unless it is in place, where any might."""
        self.steps.append((lambda: step) if is_in_place or self.is_traced else weakref.ref(step))
        self.edits += is_in_place
        return step

    def current_head(self) -> Head:
        """The head, or an error if it would no longer give the logits that it stood for."""
        head = required(self.head)
        if self.is_traced:
            return head
        versions, parameters = versions_of(head), (head.weight, head.bias, head.adapter_weight)
        if versions[0] != self.versions[0]:
            raise ChangedInputError("the input of the output layer was changed in place while its logits were lazy")
        has_stepped = optimizers.steps_taken() != self.optimizer_steps
        if versions != self.versions or (has_stepped and any(x is not None and x.requires_grad for x in parameters)):
            raise RuntimeError(
                "these logits are lazy, and their head has changed since, as by an optimiser's step. "
                "Compute what you need of them before the step"
            )
        if not head.weight.is_meta and not head.weight.untyped_storage().nbytes() and head.weight.numel():
            raise RuntimeError("these logits are lazy, and their weight has been freed, as by FSDP: `fuse` its layer")
        return head

    def head_as_called(self) -> Head:
        """`current_head`, with gradients for those tensors that needed one when it was called, and for no others."""

        def as_called(tensor: Tensor | None, trained: Tensor | None) -> Tensor | None:
            if tensor is None or tensor.requires_grad == (trained is not None):
                return tensor
            return tensor.detach() if trained is None else trained

        return Head._make(map(as_called, self.current_head(), self.trained))

    def build(self, purpose: str) -> None:
        """Give every step its value, if that has not been done."""
        if self.is_built:
            return
        hidden = self.current_head().hidden
        report_not_fused(self.owner, f"it needs its logits for {purpose}", self.needs_gradient)
        with contextlib.nullcontext() if self.is_traced else self.below_autograd(hidden):
            for reference in self.steps:
                step = reference()
                if step is not None and step.value is None:  # it has one if an earlier try ran out of memory
                    step.run()
        self.head, self.steps, self.trained = None, [], []

    def below_autograd(self, hidden: Tensor) -> contextlib.ExitStack:
        """For eager steps: they are ATen operators, which autograd and autocast have seen when they were recorded."""
        stack = contextlib.ExitStack()
        if self.is_inference != torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(self.is_inference))
        stack.enter_context(torch.no_grad())
        stack.enter_context(autocast_to(None, hidden))
        return stack
