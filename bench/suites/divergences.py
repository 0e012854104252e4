"""Distillation losses: of logits against a copy, and of two heads against four bare matmuls."""

from collections.abc import Iterator
from functools import partial

import crossent_triton as ct

from .. import ceilings, peers, unfused
from ..case import Case, Rank
from ..inputs import Tensors, hidden_and_head, randn
from . import heads, logits

KINDS = {0.0: "forward KL", 1.0: "reverse KL", 0.5: "Jensen-Shannon"}
# Each student, with its teacher's hidden size.
PAIRS = ((heads.Shape(4096, 896, 151936), 3584), (heads.Shape(4096, 2048, 128256), 4096))


def of_logits(shape: logits.Shape, beta: float, rank: Rank = Rank.VARIANT) -> Case:
    return Case(
        "divergences", f"logits, N={shape.tokens}, V={shape.classes}, {KINDS[beta]}",
        lambda: (randn(*shape), randn(*shape, trainable=False)),
        {"ours": partial(ct.divergence, beta=beta), **peers.divergence(beta)}, partial(unfused.divergence, beta=beta),
        ceilings.copy(2), rank, footprint=14 * shape.tokens * shape.classes, upstream=0.25,
    )  # fmt: skip


def of_heads(student: heads.Shape, teacher_hidden: int, beta: float, rank: Rank = Rank.VARIANT) -> Case:
    teacher = student._replace(hidden=teacher_hidden)

    def make() -> Tensors:
        return *hidden_and_head(*student), *hidden_and_head(*teacher, trainable=(False, False))

    return Case(
        "divergences", f"heads, {student}, teacher's H={teacher_hidden}, {KINDS[beta]}", make,
        {"ours": partial(ct.linear_divergence, beta=beta), **peers.linear_divergence(beta)},
        partial(unfused.linear_divergence, beta=beta), ceilings.matmuls("teacher's logits", *ceilings.THREE_MATMULS),
        rank, student.footprint + teacher.footprint, shared=(1, 3),
    )  # fmt: skip


def cases(tiny: bool) -> Iterator[Case]:
    for beta in KINDS:
        ranks = (Rank.VARIANT, Rank.NOT_HEADLINE) if beta else (Rank.FIRST, Rank.MAIN)
        for (student, teacher_hidden), rank in zip(PAIRS, ranks, strict=True):
            yield of_heads(heads.TINY, 32, beta, rank) if tiny else of_heads(student, teacher_hidden, beta, rank)
            yield of_logits(logits.TINY if tiny else logits.Shape(student.tokens, student.classes), beta, rank)
