"""The head with `gradient_tolerance`, on data that needs about the shares of classes that real models do.

On random logits there would be nothing to skip, for our sampling or for Cut Cross-Entropy's filter.
"""

from collections.abc import Iterator
from functools import partial

import crossent_triton as ct

from .. import peers, unfused
from ..case import Case, Contenders, Priority
from ..ceilings import THREE_MATMULS, matmuls
from ..inputs import like_a_language_model
from .heads import LARGE, TINY, HeadShape

OURS: Contenders = {
    "ours": partial(ct.linear_cross_entropy, gradient_tolerance=0.01),
    "ours, exact": ct.linear_cross_entropy,
}
# How steeply the classes' prior falls with their rank. With none, sampling cannot pay.
STEEPNESS = {"like gpt2": 1.2, "like XLM-R": 1.45, "flat": 0.0}


def case(shape: HeadShape, data: str, trains_head: bool, others: Contenders, priority: Priority) -> Case:
    return Case(
        suite="sampled",
        name=f"{shape}, {data}, {'trained' if trains_head else 'frozen'}",
        make=partial(like_a_language_model, *shape, STEEPNESS[data], trains_head=trains_head),
        contenders=OURS | others,
        exact=unfused.linear_cross_entropy,
        ceiling=matmuls(*THREE_MATMULS[: 2 + trains_head]),
        priority=priority,
        footprint=shape.footprint,
        shared=(1,),
        sampled=True,
    )


def cases(tiny: bool) -> Iterator[Case]:
    large, smaller, others = (
        TINY if tiny else LARGE,
        TINY if tiny else LARGE._replace(hidden=2048),
        peers.linear_cross_entropy(),
    )
    yield from (case(large, "like gpt2", trains_head, others, Priority.FIRST) for trains_head in (True, False))
    yield case(large, "like XLM-R", True, others, Priority.MAIN)
    yield case(large, "like XLM-R", False, {}, Priority.VARIANT)
    for trains_head in (True, False):
        yield case(large, "flat", trains_head, {}, Priority.VARIANT)
        yield case(smaller, "like gpt2", trains_head, {}, Priority.VARIANT)
