"""How a slice of the head becomes a matmul's operand. No other file knows how a head's matrices are stored.

A head is never cast whole unless the plan says so: an fp32 head under autocast would need a second copy in bf16.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.call import Call, required
from ..core.layout import sliced
from .head import Head


class Weight(NamedTuple):
    """A matrix with a row for each class: the head's own, or its adapter's."""

    stored: Tensor
    dtype: torch.dtype  # in which the matmuls take it

    @property
    def width(self) -> int:
        return self.stored.shape[1]

    @property
    def needs_cast(self) -> bool:
        """Whether making an operand allocates. It depends on dtypes alone, so it is known while tracing."""
        return self.stored.dtype != self.dtype

    @property
    def needs_copy(self) -> bool:
        """As `needs_cast`, but also true of strides that PyTorch's matmul would copy: it reads by rows or columns."""
        if self.needs_cast:
            return True
        if self.stored.is_contiguous():
            return False
        (classes, width), (class_stride, stride) = self.stored.shape, self.stored.stride()
        return not ((stride == 1 and class_stride >= width) or (class_stride == 1 and stride >= classes))

    @property
    def gradient_dtype(self) -> torch.dtype:
        return self.stored.dtype

    def operand(self, classes: slice) -> Tensor:
        """The rows of these classes, in `dtype`."""
        rows = sliced(self.stored, classes)
        return rows.to(self.dtype) if self.needs_cast else rows

    def unrounded(self, classes: slice) -> Tensor:
        """The same rows in the precision that they have, for a matmul that rounds its operands itself."""
        return sliced(self.stored, classes)

    def for_kernels(self) -> Tensor | None:
        """The matrix as our own kernels read it, which is by aligned rows of floats. None if it is not stored so."""
        stored = self.stored
        class_stride, stride = stored.stride()
        is_aligned = class_stride % 8 == 0 and stored.data_ptr() % 16 == 0
        return stored if stored.shape[0] > 0 and stride == 1 and class_stride > 0 and is_aligned else None

    def without_padding(self, classes: int) -> "Weight":
        return Weight(sliced(self.stored, slice(0, classes)), self.dtype)

    def cast_whole(self) -> "Weight":
        """A copy whose slices are operands as they are."""
        return Weight(self.stored.to(self.dtype, copy=True), self.dtype) if self.needs_copy else self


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

    def for_classes(self, classes: int, casts_once: bool) -> "Operands":
        """Without any rows of padding after the first `classes`. With `casts_once`, the main weight is cast now."""
        if not casts_once and self.bias is None and classes == self.main.weight.stored.shape[0]:
            return self
        weight = self.main.weight.without_padding(classes)
        main, adapter = Term(self.main.hidden, weight.cast_whole() if casts_once else weight), self.adapter
        if adapter is not None:
            adapter = Term(adapter.hidden, adapter.weight.without_padding(classes))
        return Operands(main, adapter, None if self.bias is None else self.bias[:classes].contiguous())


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
