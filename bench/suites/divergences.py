"""Distillation losses: of logits against a copy, and of two heads against four bare matmuls."""

from collections.abc import Iterator
from functools import partial

import crossent_triton as ct

from .. import ceilings, peers, unfused
from ..case import Case, Priority
from ..inputs import Tensors, hidden_and_head, randn
from . import heads, logits

KINDS = {0.0: "forward KL", 1.0: "reverse KL", 0.5: "Jensen-Shannon"}
# Each student, with its teacher's hidden size.
PAIRS = ((heads.HeadShape(4096, 896, 151936), 3584), (heads.HeadShape(4096, 2048, 128256), 4096))


def of_logits(shape: logits.LogitsShape, beta: float, priority: Priority = Priority.VARIANT) -> Case:
    """The case of `divergence` on a student's and a teacher's logits."""
    return Case(
        suite="divergences",
        name=f"logits, N={shape.tokens}, V={shape.classes}, {KINDS[beta]}",
        make=lambda: (randn(*shape), randn(*shape, trainable=False)),
        contenders={"ours": partial(ct.divergence, beta=beta), **peers.divergence(beta)},
        exact=partial(unfused.divergence, beta=beta),
        ceiling=ceilings.copy(2),
        priority=priority,
        footprint=14 * shape.tokens * shape.classes,
        upstream=0.25,
    )


def of_heads(student: heads.HeadShape, teacher_hidden: int, beta: float, priority: Priority = Priority.VARIANT) -> Case:
    """The case of `linear_divergence`, with a teacher that differs from the student only in its hidden size."""
    teacher = student._replace(hidden=teacher_hidden)

    def make() -> Tensors:
        return *hidden_and_head(*student), *hidden_and_head(*teacher, trains_hidden=False, trains_head=False)

    return Case(
        suite="divergences",
        name=f"heads, {student}, teacher's H={teacher_hidden}, {KINDS[beta]}",
        make=make,
        contenders={"ours": partial(ct.linear_divergence, beta=beta), **peers.linear_divergence(beta)},
        exact=partial(unfused.linear_divergence, beta=beta),
        ceiling=ceilings.matmuls("teacher's logits", *ceilings.THREE_MATMULS),
        priority=priority,
        footprint=student.footprint + teacher.footprint,
        shared=(1, 3),
    )


def cases(tiny: bool) -> Iterator[Case]:
    for beta in KINDS:
        priorities = (Priority.VARIANT, Priority.NOT_HEADLINE) if beta else (Priority.FIRST, Priority.MAIN)
        for (student, teacher_hidden), priority in zip(PAIRS, priorities, strict=True):
            yield (
                of_heads(heads.TINY, 32, beta, priority) if tiny else of_heads(student, teacher_hidden, beta, priority)
            )
            yield of_logits(
                logits.TINY if tiny else logits.LogitsShape(student.tokens, student.classes), beta, priority
            )
