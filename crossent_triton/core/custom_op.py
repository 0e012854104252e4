"""A loss as the custom operators `crossent_triton::<name>` and `crossent_triton::<name>_backward`.

A custom operator takes only tensors, integers and strings, and returns only tensors. This file turns a `Call` into
such arguments and back. They come in this order:

1. The tensors of the call.
2. For each number of the `Objective`, a 0-d tensor if the compiler has left it symbolic, and otherwise None.
3. In backward only: what forward saved, and the gradients of its results.
4. The `Integers`, and then all other options as one string.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import Objective
from . import saving
from .call import Call, Scores, Side, Tensors, accumulator_dtype, differentiable_scores, required
from .definition import Definition, Inputs, gradients_with_graph
from .options import Request
from .torch_internals import constant_when_compiling, flop_counters

Arguments = Sequence[Any]
SCORE_COUNT = len(Scores._fields)
# A custom operator cannot return None, so an empty tensor of this shape stands for it.
NONE_SHAPE = (0,) * 5


class Integers(NamedTuple):
    """The options that are arguments of their own, so that the compiler can leave them symbolic."""

    ignore_index: int
    shift: int
    vocab_start: int | None
    vocab_size: int | None
    max_workspace_bytes: int | None


# How many arguments follow the tensors.
OPTION_COUNT = len(Integers._fields) + 1


@constant_when_compiling
def encoded(*values: object) -> str:
    return json.dumps(values, default=str)


@functools.lru_cache(maxsize=256)
def decoded(options: str) -> tuple[Objective, Request, tuple[str, ...]]:
    """The objective, the request and the needs that were given to `encoded`, one after the other."""
    values = json.loads(options)
    values = [getattr(torch, v.removeprefix("torch.")) if str(v).startswith("torch.") else v for v in values]
    objective, request, needs = cut(values, len(Objective._fields), len(Request._fields))
    return Objective(*objective), Request(*request), tuple(needs)


def cut(values: Arguments, *lengths: int) -> list[Arguments]:
    """Pieces of these lengths, and the rest."""
    pieces = []
    for length in lengths:
        pieces.append(values[:length])
        values = values[length:]
    return [*pieces, values]


def with_placeholders(tensors: Tensors, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(NONE_SHAPE, dtype=torch.float32) if each is None else each for each in tensors)


def without_placeholders(tensors: Tensors) -> list[Tensor | None]:
    return [None if each is None or is_placeholder(each) else each for each in tensors]


def is_placeholder(tensor: Tensor) -> bool:
    return tensor.dim() == len(NONE_SHAPE) and tensor.shape[0] == 0


def first_tensor(call: Call[Side]) -> Tensor:
    """The logits or the hidden states, whose device and precision everything else follows."""
    return required(call.tensors[0])


def symbolic_numbers(objective: Objective, like: Tensor) -> list[Tensor | None]:
    """Each number that the compiler has left symbolic, as a tensor. Otherwise each new value would compile again."""
    if not torch.compiler.is_compiling():
        return [None] * len(objective)
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    one = torch.ones((), dtype=accumulator_dtype(like), device=like.device)
    numbers: list[Tensor | None] = []
    for value in objective._replace(ignore_index=0):  # which is among the `Integers`
        is_symbolic = isinstance(value, Tensor) or not (value is None or has_static_value(value))
        numbers.append((one * required(value)).to(one.dtype) if is_symbolic else None)
    return numbers


def arguments_of(call: Call[Side], numbers: Tensors, *for_backward: Tensor | None) -> Arguments:
    """The call as a custom operator's arguments. `numbers` are those of its objective that go as tensors."""
    objective = [value if tensor is None else None for value, tensor in zip(call.objective, numbers, strict=True)]
    options = dict(zip((*Objective._fields, *Request._fields), (*objective, *call.request), strict=True))
    integers = [options[name] for name in Integers._fields]
    others = [None if name in Integers._fields else value for name, value in options.items()]
    return *call.tensors, *numbers, *for_backward, *integers, encoded(*others, *call.needs)


class CustomOperator[S: Side]:
    """Making one registers both operators with PyTorch."""

    def __init__(self, definition: Definition[S]) -> None:
        self.definition, self.traced, self.inputs = definition, definition.traced, Inputs(definition)
        inputs = [*self.inputs.names, *(f"symbolic_{name}" for name in Objective._fields)]
        saved = [f"saved_{name}" for name in self.traced.saved]
        arriving = [f"d{name}" for name in Scores._fields]
        self.forward_op = self.register(definition.name, self.run_forward, inputs, SCORE_COUNT + len(saved))
        self.backward_op = self.register(
            f"{definition.name}_backward", self.run_backward, inputs + saved + arriving, len(definition.differentiable)
        )
        self.forward_op.register_autograd(self.autograd_backward, setup_context=self.save_for_backward)

    def register(
        self, name: str, run: Callable[[Arguments, bool], Tensors], tensors: list[str], outputs: int
    ) -> torch.library.CustomOpDef:
        parameters = [f"Tensor? {each}" for each in tensors] + [f"SymInt? {each}" for each in Integers._fields]
        operator = torch.library.custom_op(
            f"crossent_triton::{name}",
            lambda *arguments: run(arguments, False),
            mutates_args=(),
            schema=f"({', '.join(parameters)}, str options) -> ({', '.join(['Tensor'] * outputs)})",
            tags=[torch.Tag.cudagraph_unsafe] if self.traced.waits_for_device else [],
        )
        operator.register_fake(lambda *arguments: run(arguments, True))
        return operator

    def scores(self, call: Call[S]) -> Scores:
        """The call's results, through the forward operator."""
        if self.traced.prepare is not None:
            call = self.traced.prepare(call)
        self.tell_flop_counters()
        outputs = self.forward_op(*arguments_of(call, symbolic_numbers(call.objective, first_tensor(call))))
        return Scores(*without_placeholders(outputs[:SCORE_COUNT]))

    def gradients(self, call: Call[S], saved: Tensors, dscores: Scores) -> Tensors:
        """The call's gradients, through the backward operator unless they need a graph of their own."""
        if torch.is_grad_enabled():
            return gradients_with_graph(self.definition, call, dscores)
        self.tell_flop_counters()
        numbers = [each if isinstance(each, Tensor) else None for each in call.objective]
        return without_placeholders(self.backward_op(*arguments_of(call, numbers, *saved, *dscores)))

    def call_of(self, arguments: Arguments) -> tuple[Call[S], Tensors]:
        """The inverse of `arguments_of`: the call, and the tensors that are for backward."""
        objective, request, needs = decoded(arguments[-1])
        tensors, numbers, for_backward = cut(arguments[:-OPTION_COUNT], len(self.inputs.names), len(objective))
        symbolic = {name: each for name, each in zip(Objective._fields, numbers, strict=True) if each is not None}
        integers = Integers(*arguments[-OPTION_COUNT:-1])._asdict()
        objective = objective._replace(**symbolic, ignore_index=integers.pop("ignore_index"))
        return self.inputs.call_of(tensors, objective, request._replace(**integers), needs), for_backward

    def backward_call_of(self, arguments: Arguments) -> tuple[Call[S], Tensors, Scores]:
        """The call, what forward saved, and the gradients of its results."""
        call, for_backward = self.call_of(arguments)
        return call, for_backward[:-SCORE_COUNT], Scores(*for_backward[-SCORE_COUNT:])

    def run_forward(self, arguments: Arguments, fake: bool) -> Tensors:
        call, _ = self.call_of(arguments)
        scores, saved = self.traced.fake_forward(call) if fake else self.traced.forward(call)
        return with_placeholders((*scores, *saved), first_tensor(call))

    def run_backward(self, arguments: Arguments, fake: bool) -> Tensors:
        call, saved, dscores = self.backward_call_of(arguments)
        gradients = self.traced.fake_backward(call) if fake else self.traced.backward(call, saved, dscores)
        return with_placeholders(gradients, first_tensor(call))

    def save_for_backward(self, ctx: Any, inputs: Arguments, output: Sequence[Tensor]) -> None:
        call, _ = self.call_of(inputs)
        scores, saved = output[:SCORE_COUNT], output[SCORE_COUNT:]
        ctx.options = inputs[-OPTION_COUNT:]
        ctx.save_for_backward(*saving.savable(inputs[:-OPTION_COUNT]), *without_placeholders(saved))
        has_gradient = differentiable_scores(call.request)
        detached = [score for name, score in zip(Scores._fields, scores, strict=True) if name not in has_gradient]
        ctx.mark_non_differentiable(*detached, *saved)
        ctx.set_materialize_grads(False)

    def autograd_backward(self, ctx: Any, *arriving: Tensor | None) -> Tensors:
        """A gradient or None for every argument of the forward operator."""
        call, saved = self.call_of((*ctx.saved_tensors, *ctx.options))
        # A tracing compiler also sends gradients for the detached results, and for the placeholders.
        by_name = dict(zip(Scores._fields, without_placeholders(arriving[:SCORE_COUNT]), strict=True))
        dscores = Scores(**{name: by_name[name] for name in differentiable_scores(call.request)})
        # A traced graph can be run with other needs than it was traced with.
        names = self.definition.differentiable
        needs = tuple(name for name in names if ctx.needs_input_grad[self.inputs.names.index(name)])
        gradients = dict(zip(names, self.gradients(call._replace(needs=needs), saved, dscores), strict=True))
        others = [None] * (len(Objective._fields) + OPTION_COUNT)
        return *[gradients.get(name) for name in self.inputs.names], *others

    def tell_flop_counters(self) -> None:
        """Give each active `FlopCounterMode` the formulas of both operators."""
        flops, counters = self.traced.flops, flop_counters()
        if flops is None or not counters:
            return

        def of_forward(*arguments: object, out_val: Tensors) -> int:
            call, _ = self.call_of(arguments)
            return flops(call, without_placeholders(out_val[SCORE_COUNT:]), None)

        def of_backward(*arguments: object, out_val: Tensors) -> int:
            return flops(*self.backward_call_of(arguments))

        name, ours = self.definition.name, torch.ops.crossent_triton
        formulas = {getattr(ours, name): of_forward, getattr(ours, f"{name}_backward"): of_backward}
        for counter in counters:
            counter.flop_registry.update(formulas)
