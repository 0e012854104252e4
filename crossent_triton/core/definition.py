"""What a loss has to supply to become a differentiable operator. `operators.py` does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import Objective
from .call import Call, Scores, Side, Targets, Tensors
from .options import Request


class Step[S: Side](ABC):
    """How one call is computed. The same object runs forward and then backward, so it can hold what was planned.

    It should hold no tensor of the call. Autograd saves those, checks them, and hands them back in `call`.
    """

    @abstractmethod
    def forward(self, call: Call[S]) -> tuple[Scores, Tensors]:
        """The results, and the tensors to save for backward."""

    @abstractmethod
    def backward(self, call: Call[S], saved: Tensors, dscores: Scores) -> Tensors:
        """A gradient or None for each of `Definition.differentiable`, given those of the results."""

    def release(self) -> None:  # noqa: B027
        """Called in place of `backward` if autograd goes another way, so that a step can free what it holds."""


class Traced[S: Side](NamedTuple):
    """The loss as a pair of custom operators, between which only a fixed list of tensors can pass."""

    saved: tuple[str, ...]  # the names of those tensors
    forward: Callable[[Call[S]], tuple[Scores, Tensors]]
    backward: Callable[[Call[S], Tensors, Scores], Tensors]
    # These two only make outputs of the right shapes.
    fake_forward: Callable[[Call[S]], tuple[Scores, Tensors]]
    fake_backward: Callable[[Call[S]], Tensors]
    # Turns an eager step and what it saved into that list, for a backward that is traced when forward was not.
    from_eager: Callable[[Step[S], Call[S], Tensors], Tensors]
    # Makes the choices that fix the outputs' shapes, while the call is being traced.
    prepare: Callable[[Call[S]], Call[S]] | None = None
    # For `FlopCounterMode`: those of forward or, if given the results' gradients, those of backward.
    flops: Callable[[Call[S], Tensors, Scores | None], int] | None = None
    waits_for_device: bool = False  # which keeps it out of the compiler's CUDA graphs


class Definition[S: Side](NamedTuple):
    name: str
    side: type[S]
    differentiable: tuple[str, ...]  # the fields of the student, or of `Targets`, that can get a gradient
    choose_step: Callable[[Call[S]], Step[S]]  # for a plain eager call
    composite: Callable[[Call[S]], Scores]  # the same loss from PyTorch's differentiable operators, or an error
    traced: Traced[S]
    # Whether a sharding wrapper may free the student's tensors after forward, and gather them again elsewhere.
    operands_may_move: bool = False


class Inputs[S: Side]:
    """A definition's calls as the flat lists of tensors that autograd deals in, and back again."""

    def __init__(self, definition: Definition[S]) -> None:
        self.side, self.differentiable_names = definition.side, definition.differentiable
        fields: tuple[str, ...] = definition.side._fields  # type: ignore[attr-defined]
        self.names = (*fields, *Targets._fields, *(f"teacher_{name}" for name in fields))  # of `Call.tensors`
        self.student_end, self.targets_end = len(fields), len(fields) + len(Targets._fields)
        self.differentiable_places = tuple(self.names.index(name) for name in definition.differentiable)

    def call_of(self, tensors: Tensors, objective: Objective, request: Request, needs: tuple[str, ...]) -> Call[S]:
        """The inverse of `Call.tensors`. Any tensors after those are left alone."""
        student = self.side(*tensors[: self.student_end])  # type: ignore[arg-type]
        targets = Targets(*tensors[self.student_end : self.targets_end])
        teacher = None
        if tensors[self.targets_end] is not None:
            teacher = self.side(*tensors[self.targets_end : len(self.names)])  # type: ignore[arg-type]
        return Call(student, targets, teacher, objective, request, needs)

    def differentiable(self, tensors: Tensors) -> list[Tensor | None]:
        return [tensors[place] for place in self.differentiable_places]

    def needing_gradients(self, differentiable: Tensors) -> tuple[str, ...]:
        if not torch.is_grad_enabled():
            return ()
        named = zip(self.differentiable_names, differentiable, strict=True)
        return tuple([name for name, tensor in named if tensor is not None and tensor.requires_grad])


def gradients_with_graph[S: Side](definition: Definition[S], call: Call[S], dscores: Scores) -> Tensors:
    """What backward returns under `create_graph=True`: autograd's own gradients of the composite."""
    inputs = Inputs(definition)
    tensors = dict(zip(inputs.names, call.tensors, strict=True))
    # Aliases, or the inner backward would fire the inputs' hooks, and follow a target back to the logits.
    aliases = {name: each.view_as(each) for name, each in tensors.items() if name in call.needs and each is not None}
    aliased = inputs.call_of([*(tensors | aliases).values()], call.objective, call.request, call.needs)
    pairs = zip(definition.composite(aliased), dscores, strict=True)
    outputs, arriving = zip(*[(score, dscore) for score, dscore in pairs if dscore is not None], strict=True)
    gradients = torch.autograd.grad(outputs, [*aliases.values()], arriving, create_graph=True)
    by_name = dict(zip(aliases, gradients, strict=True))
    return [by_name.get(name) for name in definition.differentiable]
