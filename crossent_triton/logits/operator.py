"""A loss of logits as a differentiable operator, and the choice of how an eager call is computed.

| Step          | Passes over memory                  | Taken                                                   |
|---------------|-------------------------------------|---------------------------------------------------------|
| `Speculative` | 2                                   | For a scalar loss of long rows, unsharded, not in place |
| `InFloat64`   | 2, and one over the gradient        | For most divergences on a CPU, without kernels          |
| `TwoStep`     | 3, or 1 if nothing needs a gradient | Otherwise                                               |
"""

from ..core.backend import uses_kernels
from ..core.call import Call, Logits
from ..core.definition import Definition, Step
from ..core.layout import overlaps_itself
from ..core.operators import Operator
from ..core.torch_internals import has_saved_tensor_hooks
from ..kernels.arguments import Gradients
from . import composite
from .in_float64 import InFloat64, suits_float64
from .speculative import Speculative, may_speculate, speculate_rows
from .two_step import TRACED, TwoStep

# Speculation needs the mean's denominator first, and one program counts the tokens for it. Rows with fewer classes
# than this come by the million, so that would take too long.
SPECULATIVE_CLASSES = 512
TWO_STEP = TwoStep()


def choose_step(call: Call[Logits]) -> Step[Logits]:
    logits, request = call.student.logits, call.request
    if request.inplace:
        # Under hooks, autograd would not notice that the logits have changed.
        return TwoStep(overwrites_logits=not (has_saved_tensor_hooks() or overlaps_itself(logits)))
    has_long_rows = logits.shape[-1] > SPECULATIVE_CLASSES and logits.numel() > 0
    if has_long_rows and request.process_group is None and may_speculate(call) and uses_kernels(logits):
        return Speculative(speculate_rows)
    return InFloat64() if suits_float64(call) else TWO_STEP


OPERATOR = Operator(
    Definition(
        name="logits",
        side=Logits,
        differentiable=Gradients._fields,
        choose_step=choose_step,
        composite=composite.score,
        traced=TRACED,
    )
)
