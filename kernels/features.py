"""Which terms of the loss and which statistics a call needs, as a compile-time constant of the kernels.

This file does not import Triton, because the plain PyTorch back end shares it.
"""

import functools

from .arguments import Constant, Statistics


class Features(Constant):
    """What a call computes. The kernels take it as `FEATURES`, and are compiled once for each distinct value."""

    labels: bool  # a cross-entropy against class indices
    soft: bool  # a cross-entropy against probabilities
    weighted: bool  # there are class weights
    smoothing: bool  # label smoothing
    entropy: bool  # the entropy is wanted. Beside a teacher, it is the student's at `student_scale`
    argmax: bool
    mean_logit: bool
    sumsq: bool  # the sum of the squared probabilities is wanted
    teacher: bool  # there is a divergence: either `kl` or `mixture`
    kl: bool  # KL(teacher || student), or with `reverse` KL(student || teacher)
    reverse: bool
    mixture: bool  # Jensen-Shannon: each side's KL from a mixture of the two. It takes two passes over the logits
    mixing: bool  # this is the second of those, which is given both sides' normalisers
    # Sets of the fields of `Statistics`, as `bits` makes them.
    partial: int  # what this pass computes from the logits, and so what the record of a part of a row holds
    polled: int  # those of them that the gradient needs, for which a program waits at the board
    recorded: int  # what the record of a finished row holds
    # The size of a record of `partial` and of `recorded`, in 64-bit words. Each word is a pair of fields.
    partial_words: int
    recorded_words: int


def bits(**wanted: object) -> int:
    """The set of the fields of `Statistics` whose keyword is true, as a mask with bit `i` for field `i`."""
    return sum(1 << Statistics._fields.index(name) for name, on in wanted.items() if on)


def word_starts(fields: int) -> list[int]:
    """The index of the first field in each word of a record of the set `fields`.

    Fields 0 and 1 share a word, as do 2 and 3, and so on. A record has each word of which either field is in the set.
    """
    return [first for first in range(0, len(Statistics._fields), 2) if fields >> first & 3]


# `Statistics` lists first the fields that a gradient can need.
FOR_THE_GRADIENT = bits(**dict.fromkeys(Statistics._fields[: Statistics._fields.index("student_to_mixture")], True))
# What a mixture's second pass computes.
MIXTURE = bits(mean_surplus=True, student_to_mixture=True, teacher_to_mixture=True)
CLOSE_SUMS = bits(excess=True, close_kl=True)
# Under this KL, in nats, two sides count as close. They then need the close sums of `maths/divergence.py`.
CLOSE_KL = 2.0**-11
# A mixture's divergence is about `beta * (1 - beta)` times the KL. Under this, it too is summed with more care.
CAREFUL_MIXTURE = 2.0**-9
# Under this sum of exponentials, the student is sure of one class.
SURE_SUMEXP = 1 + 2.0**-10
# The fields that merge by adding: all but the maxima and the argmax.
SUMS = ~bits(row_max=True, teacher_max=True, argmax_logit=True, argmax=True)


@functools.cache
def features_of(
    labels: bool = False,
    soft: bool = False,
    weighted: bool = False,
    smoothing: bool = False,
    entropy: bool = False,
    argmax: bool = False,
    mean_logit: bool = False,
    sumsq: bool = False,
    divergence: str | None = None,
    mixing: bool = False,
) -> Features:
    """The `Features` with these flags, and the sets of statistics that follow from them.

    `divergence` is "forward", "reverse", "mixture", or None without a teacher.
    """
    kl, mixture = divergence in ("forward", "reverse"), divergence == "mixture"
    target = bits(target_sum=True, target_mass=True, weighted_sum=True, weighted_mass=True)
    partial = (target if soft else 0) | bits(
        row_max=True, sumexp=labels or soft, class_mass=smoothing or mean_logit, class_sum=smoothing or mean_logit,
        moment=entropy, sumsq=sumsq, argmax_logit=argmax, argmax=argmax,
        teacher_max=divergence, teacher_sumexp=divergence, student_sumexp=divergence, kl=kl,
        excess=divergence, close_kl=kl, overlap=mixture,
    )  # fmt: skip
    recorded = partial | (target if labels else 0) | (MIXTURE if mixture else 0)
    partial = MIXTURE if mixing else partial
    return Features(
        labels=labels, soft=soft, weighted=weighted, smoothing=smoothing, entropy=entropy, argmax=argmax,
        mean_logit=mean_logit, sumsq=sumsq, teacher=kl or mixture, kl=kl, reverse=divergence == "reverse",
        mixture=mixture, mixing=mixing, partial=partial,
        polled=partial & FOR_THE_GRADIENT & ~bits(class_mass=not weighted), recorded=recorded,
        partial_words=len(word_starts(partial)), recorded_words=len(word_starts(recorded)),
    )  # fmt: skip


def mixing(features: Features) -> Features:
    """The features of a mixture's second pass, given those of its first."""
    return features_of(features.labels, entropy=features.entropy, divergence="mixture", mixing=True)
