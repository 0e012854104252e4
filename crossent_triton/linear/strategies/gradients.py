"""The buffers of a head's gradients, and the step from fp32 sums to the gradients that autograd gets."""

from collections.abc import Iterable

from torch import Tensor

from ...core.backend import backend_for
from ...core.call import Call, accumulator_dtype, required
from ...core.layout import sliced
from ..head import BY_TOKEN, Head, HeadGradients
from ..tokens import Tokens


def new_gradients(call: Call[Head]) -> HeadGradients:
    """An empty one for each tensor that needs it, but for a weight whose gradient goes into the caller's buffer."""
    gradients = {}
    for name in call.needs:
        if name == "weight" and call.request.weight_grad is not None:
            continue
        tensor = required(call.targets.probabilities) if name == "probabilities" else getattr(call.student, name)
        gradients[name] = tensor.new_empty(tensor.shape)
    return HeadGradients(**gradients)


def zero_gradients(call: Call[Head]) -> HeadGradients:
    """For a call in which no token counts."""
    return HeadGradients(*[None if each is None else each.zero_() for each in new_gradients(call)])


def gradients_to_fill(call: Call[Head], classes: int) -> HeadGradients:
    """As `new_gradients`, with zeros in the head's rows of padding, which no tile reaches."""
    gradients = new_gradients(call)
    if classes < call.student.weight.shape[0]:
        for gradient in gradients.by_class().values():
            gradient[classes:] = 0
    return gradients


def new_sums(head: Head, names: Iterable[str], tokens: int, classes: int) -> HeadGradients:
    """Empty fp32 sums for the gradients of these fields of `head`, with so many rows."""
    sums, dtype = {}, accumulator_dtype(head.hidden)
    for name in names:
        shape = getattr(head, name).shape
        sums[name] = head.hidden.new_empty(
            (tokens, shape[-1]) if name in BY_TOKEN else (classes, *shape[1:]), dtype=dtype
        )
    return HeadGradients(**sums)


def store_by_token(out: HeadGradients, sums: HeadGradients, scale: Tensor | None, tokens: Tokens) -> None:
    """Scale and round the taken tokens' sums, and put them in `out` among zeros for the ignored."""
    for name, gradient in out.by_token().items():
        if tokens.indices is not None:
            gradient.zero_()
        total = sliced(getattr(sums, name), slice(0, tokens.count))
        rows = gradient if gradient.dim() == 2 else gradient.flatten(0, -2)
        backend_for(total, "matrix").scale_rows(rows, total, scale, tokens.indices)


def store_by_class(out: HeadGradients, columns: slice, sums: HeadGradients, scale: Tensor | None) -> None:
    """Scale and round sums whose first rows are those of the classes in `columns`, and put them in `out`."""
    for name, total in sums.by_class().items():
        gradient, total = sliced(getattr(out, name), columns), sliced(total, slice(0, columns.stop - columns.start))
        if total.dim() == 1:  # the bias
            gradient, total = gradient[None], total[None]
        backend_for(total, "matrix").scale_rows(gradient, total, scale)
