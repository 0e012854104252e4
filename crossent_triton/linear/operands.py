"""How a slice of the head becomes a matmul's operand, and what that costs.

The strategies, the routes, the backward matmuls and the planner read a head's weights only through `Weight`. So
a new format, such as a quantised one, takes its tensors and their checks in `head.py`, its keywords in
`functional.py`, and the methods below.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call, required
from ..core.layout import sliced
from .head import Head
from .problem import CopyCost


class Weight(NamedTuple):
    """A matrix with a row for each class: the head's own, or its adapter's.

    It is converted a slice at a time, because an fp32 head under autocast would otherwise need a whole copy in bf16.
    """

    matrix: Tensor  # as the user holds it
    operand_dtype: torch.dtype  # in which the matmuls take it

    def operand(self, classes: slice) -> Tensor:
        """The rows of these classes, in `operand_dtype`."""
        rows = sliced(self.matrix, classes)
        return rows.to(self.operand_dtype) if self.needs_cast else rows

    def unrounded(self, classes: slice) -> Tensor:
        """The same rows as floats of any precision, for the fp8 backward, which does its own rounding.

        It may be asked for every class at once, and a budget has room for one copy of them in half precision.
        """
        return sliced(self.matrix, classes) if self.is_floats else self.operand(classes)

    def cast_whole(self) -> "Weight":
        """A copy whose slices are operands as they are."""
        if not self.needs_copy:
            return self
        whole = self.operand(slice(0, self.matrix.shape[0]))
        return Weight(whole if self.needs_cast else whole.clone(), self.operand_dtype)

    def for_kernels(self) -> Tensor | None:
        """The matrix for the kernels that gather a few of its rows themselves, or None if they cannot read it."""
        class_stride, stride = self.matrix.stride()
        is_aligned = class_stride % 8 == 0 and self.matrix.data_ptr() % 16 == 0
        has_rows = self.matrix.shape[0] > 0 and stride == 1 and class_stride > 0
        return self.matrix if self.is_floats and has_rows and is_aligned else None

    @property
    def is_floats(self) -> bool:
        """Whether `matrix` holds the weights themselves, as in every format so far. Others take the library route."""
        return self.matrix.dtype.is_floating_point

    @property
    def hidden_size(self) -> int:
        return self.matrix.shape[1]

    @property
    def gradient_dtype(self) -> torch.dtype:
        return self.matrix.dtype

    @property
    def needs_cast(self) -> bool:
        """Whether `operand` allocates. It depends on dtypes alone, so it is known while tracing."""
        return self.matrix.dtype != self.operand_dtype

    @property
    def needs_copy(self) -> bool:
        """As `needs_cast`, but also true of strides that PyTorch's matmul would copy: it reads by rows or columns."""
        if self.needs_cast:
            return True
        if self.matrix.is_contiguous():
            return False
        (classes, size), (class_stride, stride) = self.matrix.shape, self.matrix.stride()
        return not ((stride == 1 and class_stride >= size) or (class_stride == 1 and stride >= classes))

    @property
    def copy_cost(self) -> CopyCost:
        """Of one class's row, if it is cast or copied. The estimate takes it to be read from fp32."""
        written = self.hidden_size * self.operand_dtype.itemsize
        return CopyCost(allocated=written, moved=self.hidden_size * 4 + written)


def total_copy_cost(weights: list[Weight]) -> CopyCost:
    each = [weight.copy_cost for weight in weights]
    return CopyCost(sum([cost.allocated for cost in each]), sum([cost.moved for cost in each]))


class Term(NamedTuple):
    """One product, `hidden @ weight.T`."""

    hidden: Tensor
    weight: Weight


class Operands(NamedTuple):
    """A head as what its logits are the sum of."""

    main: Term
    adapter: Term | None
    bias: Tensor | None

    @property
    def terms(self) -> list[Term]:
        return [self.main] if self.adapter is None else [self.main, self.adapter]


def operands_of(head: Head, dtype: torch.dtype) -> Operands:
    adapter = None
    if head.adapter_weight is not None:
        adapter = Term(required(head.adapter_hidden), Weight(head.adapter_weight, dtype))
    return Operands(Term(head.hidden, Weight(head.weight, dtype)), adapter, head.bias)


def student_of(call: Call[Head]) -> Operands:
    return operands_of(call.student, required(call.request.dtype))


def teacher_of(call: Call[Head]) -> Operands | None:
    return None if call.teacher is None else operands_of(call.teacher, required(call.request.teacher_dtype))


def all_terms(call: Call[Head]) -> list[Term]:
    """The student's, and then any teacher's."""
    teacher = teacher_of(call)
    return student_of(call).terms + ([] if teacher is None else teacher.terms)
