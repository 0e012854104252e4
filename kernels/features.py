"""Which statistics a call needs, as a compile-time constant of the kernels."""

import functools
from typing import Any

from .arguments import Constant, Statistics


class Features(Constant):
    labels: bool  # a cross-entropy against class indices
    soft: bool  # one against probabilities
    weighted: bool  # by class
    smoothing: bool
    entropy: bool  # beside a teacher, the student's at the divergence's softmax_scale
    argmax: bool
    mean_logit: bool
    sumsq: bool
    kl: bool  # a divergence from a teacher, or in `reverse` to it
    reverse: bool
    mixture: bool  # a divergence of both sides from their mixture
    mixing: bool  # its second sweep, which knows both normalisers
    # Sets of the fields of `Statistics`, with a bit for each.
    gathered: int  # by this sweep, from the logits
    polled: int  # those of them that the gradient needs
    recorded: int  # all that a finished row has
    # How many pairs of fields a record of each set holds.
    gathered_pairs: int
    recorded_pairs: int


def bits(**wanted: Any) -> int:
    return sum(1 << Statistics._fields.index(name) for name, on in wanted.items() if on)


def pair_starts(fields: int) -> list[int]:
    """The first field of each pair that a record of `fields` holds."""
    return [first for first in range(0, len(Statistics._fields), 2) if fields >> first & 3]


FOR_THE_GRADIENT = bits(**dict.fromkeys(Statistics._fields[: Statistics._fields.index("student_to_mixture")], True))
MIXTURE = bits(mean_surplus=True, student_to_mixture=True, teacher_to_mixture=True)
CLOSE_SUMS = bits(excess=True, close_kl=True)
# Under this KL, in nats, two sides count as close. `maths/divergence.py` says what follows.
CLOSE_KL = 2.0**-11
# A mixture's divergence is about `beta * (1 - beta)` times the KL. Under this, it too is summed with more care.
CAREFUL_MIXTURE = 2.0**-9
# Under this sum of exponentials, the student is sure of one class.
SURE_SUMEXP = 1 + 2.0**-10
# The rest are maxima.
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
    """`divergence` is "forward", "reverse" or "mixture"."""
    kl, mixture = divergence in ("forward", "reverse"), divergence == "mixture"
    target = bits(target_sum=True, target_mass=True, weighted_sum=True, weighted_mass=True)
    gathered = (target if soft else 0) | bits(
        row_max=True, sumexp=labels or soft, class_mass=smoothing or mean_logit, class_sum=smoothing or mean_logit,
        moment=entropy, sumsq=sumsq, argmax_logit=argmax, argmax=argmax,
        teacher_max=divergence, teacher_sumexp=divergence, student_sumexp=divergence, kl=kl,
        excess=divergence, close_kl=kl, overlap=mixture,
    )  # fmt: skip
    recorded = gathered | (target if labels else 0) | (MIXTURE if mixture else 0)
    gathered = MIXTURE if mixing else gathered
    return Features(
        labels=labels, soft=soft, weighted=weighted, smoothing=smoothing, entropy=entropy, argmax=argmax,
        mean_logit=mean_logit, sumsq=sumsq, kl=kl, reverse=divergence == "reverse", mixture=mixture, mixing=mixing,
        gathered=gathered, polled=gathered & FOR_THE_GRADIENT & ~bits(class_mass=not weighted), recorded=recorded,
        gathered_pairs=len(pair_starts(gathered)), recorded_pairs=len(pair_starts(recorded)),
    )  # fmt: skip


def mixing(features: Features) -> Features:
    """For the second sweep of a mixture."""
    return features_of(features.labels, entropy=features.entropy, divergence="mixture", mixing=True)
