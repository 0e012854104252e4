"""One definition of a differentiable operator, for every way in which PyTorch may be running us.

Plain eager calls go through an autograd function, because the dispatcher would cost more host time than the launches
do. All others go through the custom operators `crossent_triton::<name>` and `crossent_triton::<name>_backward`.
"""

import functools
import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.arguments import Objective
from . import saving
from .call import Call, Scores, Targets, accumulator_dtype, differentiable_fields
from .options import Request
from .torch_internals import constant_when_compiling, flop_counters, is_plain_eager, is_transformed

# Which of the student's tensors, and then the probabilities, get a gradient.
Needed = tuple[bool, ...]
Flat = Sequence[Any]
SCORES = len(Scores._fields)
# An operator cannot return None, so a tensor of this shape stands for it.
NONE = (0,) * 5


class Integers(NamedTuple):
    """The options that are arguments of their own to a custom operator, so that the compiler can leave them open."""

    ignore_index: int
    shift: int
    vocab_start: int | None
    vocab_size: int | None
    max_workspace_bytes: int | None


# How many arguments follow a custom operator's tensors: the integers, and all other options as one string.
SETTINGS = len(Integers._fields) + 1


class Definition(NamedTuple):
    name: str
    side: Any  # the record of the student and of the teacher
    state: Any  # the record that forward leaves for backward
    forward: Callable[[Call, Needed], tuple[Scores, Any]]
    backward: Callable[[Call, Any, Scores, Needed, bool], Flat]  # the flag says that it runs eagerly
    fake_forward: Callable[[Call, Needed], tuple[Scores, Any]]
    fake_backward: Callable[[Call, Needed], Flat]
    composite: Callable[[Call], Scores]  # from differentiable operators, or an error
    # For an operator with matmuls, which also reads the device and so stays out of the compiler's CUDA graphs.
    flops: Callable[[Call, Any, Needed, Scores | None], int] | None = None


@constant_when_compiling
def encoded(*values: Any) -> str:
    return json.dumps(values, default=str)


@functools.lru_cache(maxsize=256)
def decoded(settings: str) -> tuple[Objective, Request, Needed]:
    values = [getattr(torch, v[6:]) if str(v).startswith("torch.") else v for v in json.loads(settings)]
    objective, request, needed = cut(values, len(Objective._fields), len(Request._fields))
    return Objective(*objective), Request(*request), tuple(needed)


def cut(values: Flat, *lengths: int) -> list[Flat]:
    """Pieces of these lengths, and the rest."""
    pieces = []
    for length in lengths:
        pieces.append(values[:length])
        values = values[length:]
    return [*pieces, values]


def filled(tensors: Flat, like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(NONE, dtype=torch.float32) if each is None else each for each in tensors)


def emptied(tensors: Flat) -> list[Any]:
    return [None if each is None or (each.dim() == len(NONE) and each.shape[0] == 0) else each for each in tensors]


def symbolic_numbers(objective: Objective, like: Tensor) -> list[Tensor | None]:
    """A number that the compiler has left open goes in as a tensor, or each new value would compile again."""
    if not torch.compiler.is_compiling():
        return [None] * len(objective)
    from torch.fx.experimental.symbolic_shapes import has_static_value  # slow to import

    one = torch.ones((), dtype=accumulator_dtype(like), device=like.device)
    numbers = objective._replace(ignore_index=0)  # which is among the `Integers`
    is_open = (isinstance(each, Tensor) or not (each is None or has_static_value(each)) for each in numbers)
    return [(one * value).to(one.dtype) if open else None for value, open in zip(numbers, is_open, strict=True)]


class Operator:
    def __init__(self, definition: Definition) -> None:
        self.definition, name, side = definition, definition.name, definition.side._fields
        self.side_length, self.input_count = len(side), 2 * len(side) + len(Targets._fields)
        self.no_gradients = (None,) * (self.input_count - len(side) - 1)
        inputs = [*side, *Targets._fields, *(f"teacher_{each}" for each in side)]
        inputs += [f"open_{each}" for each in Objective._fields]
        states = [f"saved_{each}" for each in definition.state._fields]
        tags = [] if definition.flops is None else [torch.Tag.cudagraph_unsafe]

        def register(name: str, run: Callable[..., Flat], tensors: list[str], outputs: int) -> Any:
            arguments = "".join(f"Tensor? {each}, " for each in tensors)
            arguments += "".join(f"SymInt? {each}, " for each in Integers._fields)
            schema = f"({arguments}str settings) -> ({', '.join(['Tensor'] * outputs)})"
            real, fake = (lambda *flat: run(False, *flat)), (lambda *flat: run(True, *flat))
            op = torch.library.custom_op(f"crossent_triton::{name}", real, mutates_args=(), schema=schema, tags=tags)
            op.register_fake(fake)
            return op

        self.forward_op = register(name, self.run_forward, inputs, SCORES + len(states))
        arriving = [f"d{each}" for each in Scores._fields]
        self.backward_op = register(f"{name}_backward", self.run_backward, inputs + states + arriving, len(side) + 1)
        self.forward_op.register_autograd(self.traced_backward, setup_context=self.traced_context)

    def call_of(self, tensors: Flat, objective: Objective, request: Request) -> Call:
        side, length, end = self.definition.side, self.side_length, self.input_count
        student, targets, teacher = tensors[:length], tensors[length : end - length], tensors[end - length : end]
        return Call(side(*student), Targets(*targets), side(*teacher), objective, request)

    def unflattened(self, flat: Flat) -> tuple[Call, Needed, Flat]:
        """From a custom operator's arguments. Also returns the tensors that follow those of the call."""
        objective, request, needed = decoded(flat[-1])
        tensors, numbers, rest = cut(flat[:-SETTINGS], self.input_count, len(objective))
        objective = Objective(
            *[fixed if open is None else open for fixed, open in zip(objective, numbers, strict=True)]
        )
        integers = Integers(*flat[-SETTINGS:-1])._asdict()
        objective = objective._replace(ignore_index=integers.pop("ignore_index"))
        return self.call_of(tensors, objective, request._replace(**integers)), needed, rest

    def flattened(self, call: Call, needed: Needed, numbers: Flat, *rest: Any) -> Flat:
        objective = [value if open is None else None for value, open in zip(call.objective, numbers, strict=True)]
        options = dict(zip((*Objective._fields, *Request._fields), (*objective, *call.request), strict=True))
        integers = [options[name] for name in Integers._fields]
        fixed = [None if name in Integers._fields else value for name, value in options.items()]
        return *call.student, *call.targets, *call.teacher, *numbers, *rest, *integers, encoded(*fixed, *needed)

    def run_forward(self, fake: bool, *flat: Any) -> Flat:
        call, needed, _ = self.unflattened(flat)
        scores, state = (self.definition.fake_forward if fake else self.definition.forward)(call, needed)
        return filled((*scores, *state), flat[0])

    def run_backward(self, fake: bool, *flat: Any) -> Flat:
        call, needed, rest = self.unflattened(flat)
        if fake:
            return filled(self.definition.fake_backward(call, needed), flat[0])
        state, dscores = self.definition.state(*rest[:-SCORES]), Scores(*rest[-SCORES:])
        return filled(self.definition.backward(call, state, dscores, needed, False), flat[0])

    def tell_flop_counters(self) -> None:
        if self.definition.flops is not None:
            for counter in flop_counters():
                counter.flop_registry.update(self.flop_formulas())

    def flop_formulas(self) -> dict[Any, Callable[..., int]]:
        definition = self.definition

        def forward(*flat: Any, out_val: Flat) -> int:
            call, needed, _ = self.unflattened(flat)
            return definition.flops(call, definition.state(*emptied(out_val[SCORES:])), needed, None)  # type: ignore[misc]

        def backward(*flat: Any, out_val: Flat) -> int:
            call, needed, rest = self.unflattened(flat)
            return definition.flops(call, definition.state(*rest[:-SCORES]), needed, Scores(*rest[-SCORES:]))  # type: ignore[misc]

        ours = torch.ops.crossent_triton
        return {getattr(ours, definition.name): forward, getattr(ours, f"{definition.name}_backward"): backward}

    def traced(self, call: Call, needed: Needed) -> Scores:
        if is_transformed():  # a custom operator would drop forward-mode tangents without a word
            return self.definition.composite(call)
        self.tell_flop_counters()
        numbers = symbolic_numbers(call.objective, call.student[0])
        return Scores(*emptied(self.forward_op(*self.flattened(call, needed, numbers))[:SCORES]))

    def traced_context(self, ctx: Any, inputs: Flat, output: Flat) -> None:
        call, _, _ = self.unflattened(inputs)
        ctx.settings = inputs[-SETTINGS:]
        ctx.save_for_backward(*saving.savable(inputs[:-SETTINGS]), *emptied(output[SCORES:]))
        differentiable = differentiable_fields(call.request)
        ctx.mark_non_differentiable(*[each for i, each in enumerate(output) if i not in differentiable])
        ctx.set_materialize_grads(False)

    def traced_backward(self, ctx: Any, *arriving: Tensor | None) -> Flat:
        call, _, state = self.unflattened((*ctx.saved_tensors, *ctx.settings))
        differentiable = differentiable_fields(call.request)
        # A tracing compiler also sends gradients for the outputs that stand for None.
        dscores = emptied([arriving[i] if i in differentiable else None for i in range(SCORES)])
        needed = ctx.needs_input_grad[: self.side_length + 1]
        gradients = self.gradients(call, self.definition.state(*state), Scores(*dscores), needed, eager=False)
        return *gradients, *self.no_gradients, *[None] * (len(Objective._fields) + SETTINGS)

    def gradients(self, call: Call, state: Any, dscores: Scores, needed: Needed, eager: bool) -> Flat:
        if torch.is_grad_enabled():
            return self.differentiable_gradients(call, dscores, needed)
        if eager and is_plain_eager(dscores):
            return self.definition.backward(call, state, dscores, needed, True)
        self.tell_flop_counters()
        numbers = [each if isinstance(each, Tensor) else None for each in call.objective]
        return emptied(self.backward_op(*self.flattened(call, needed, numbers, *state, *dscores)))

    def differentiable_gradients(self, call: Call, dscores: Scores, needed: Needed) -> Flat:
        """What backward returns under `create_graph=True`."""
        tensors = [*call.student, *call.targets, *call.teacher]
        # Aliases, or the inner backward would fire the inputs' hooks, and follow a target back to the logits.
        tensors[: len(needed)] = [x.view_as(x) if need else x for x, need in zip(tensors, needed, strict=False)]
        scores = self.definition.composite(self.call_of(tensors, call.objective, call.request))
        pairs = [(score, each) for score, each in zip(scores, dscores, strict=True) if each is not None]
        wanted = [x for x, need in zip(tensors, needed, strict=False) if need]
        outputs, arriving = zip(*pairs, strict=True)
        found = iter(torch.autograd.grad(outputs, wanted, arriving, create_graph=True))
        return [next(found) if need else None for need in needed]


class Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Operator, call: Call, needed: Needed, *differentiable: Tensor) -> Flat:
        scores, state = operator.definition.forward(call, needed)
        ctx.operator, ctx.objective, ctx.request, ctx.needed = operator, call.objective, call.request, needed
        saving.save(ctx, (*call.student, *call.targets, *call.teacher, *state))
        return differentiable_outputs(ctx, scores, call.request)

    @staticmethod
    def backward(ctx: Any, *arriving: Tensor | None) -> Flat:
        operator = ctx.operator
        if all(each is None for each in arriving):
            return (None,) * (3 + len(ctx.needed))
        tensors = saving.restore(ctx, may_move=operator.definition.flops is not None)
        call, state = operator.call_of(tensors, ctx.objective, ctx.request), tensors[operator.input_count :]
        dscores = Scores(*arriving)
        return None, None, None, *operator.gradients(call, operator.definition.state(*state), dscores, ctx.needed, True)


def differentiable_outputs(ctx: Any, scores: Scores, request: Request) -> Flat:
    """What an autograd function returns. Gradients that never arrive stay None, and cost nothing."""
    if not request.stats:
        return (scores.loss,)
    differentiable = differentiable_fields(request)
    ctx.mark_non_differentiable(*[x for i, x in enumerate(scores) if x is not None and i not in differentiable])
    ctx.set_materialize_grads(False)
    return tuple(scores)


def needs_of(call: Call) -> Needed:
    tensors = (*call.student, call.targets.probabilities)
    enabled = torch.is_grad_enabled()
    return tuple([enabled and each is not None and each.requires_grad for each in tensors])
