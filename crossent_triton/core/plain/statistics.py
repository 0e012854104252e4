"""The sums that describe a row of logits: finding them, storing them as records, and merging those of parts of a row.

`Statistics` says what each sum is. All are of terms in `centred`, the capped logits less their row's maximum. This is
the plain PyTorch counterpart of `statistics.py` and `accumulation.py` in `kernels/maths`.
"""

import math

import torch
from torch import Tensor

from ...kernels.arguments import Batch, Number, Objective, Pair, Statistics
from ...kernels.features import SUMS, Features, word_starts
from ..call import accumulator_dtype, required
from .divergence import (
    are_close,
    as_p_and_q,
    close_terms,
    exact_log_ratio,
    may_be_close,
    product_or_zero,
    recentred_close_sums,
    scales_of,
)
from .formulas import capped, is_one, scale_of_each_token

SlabIndex = tuple[int | slice, ...]
EVERY_ROW = slice(None)
# The argmax of no classes. It is past every class, so it loses each tie.
NO_ARGMAX = 2**30
SUMMED_FIELDS = tuple(name for bit, name in enumerate(Statistics._fields) if SUMS >> bit & 1)


class TokenColumns:
    """What some tokens have one of each, as [tokens, 1] columns, or as numbers where all have the same.

    `rows` says which tokens of `batch`. `classes` is how many logits of each are at hand, which may be a part of
    the vocabulary, or 0 if only the tokens' records are.
    """

    # These two exist only if there are labels.
    has_label: Tensor  # whether the token counts, and its label is among the classes at hand
    label_column: Tensor  # where the label is among them, and 0 if it is not

    def __init__(self, batch: Batch, objective: Objective, rows: slice, classes: int) -> None:
        self.rows = rows
        self.counted: Tensor | None = None  # false where the label is `ignore_index`
        if batch.labels is not None:
            labels = batch.labels[rows, None].long()
            self.counted = labels != objective.ignore_index
            columns = labels if batch.first_class is None else labels - batch.first_class
            self.has_label = self.counted & (columns >= 0) & (columns < classes)
            self.label_column = torch.where(self.has_label, columns, 0)
        self.softmax_scale = objective.softmax_scale
        if batch.temperatures is not None:
            self.softmax_scale = scale_of_each_token(self.softmax_scale, batch.temperatures[rows, None], self.counted)
        self.weight = 1.0 if batch.token_weights is None else batch.token_weights[rows, None]
        self.vocabulary = classes if batch.vocabulary is None else batch.vocabulary


class Slab:
    """The rows at `index` of a batch, as [rows, classes] in the accumulator's dtype. They may be views of the batch."""

    def __init__(self, batch: Batch, index: SlabIndex, objective: Objective) -> None:
        logits = required(batch.logits)
        dtype = accumulator_dtype(logits)

        def rows_of(tensor: Tensor) -> Tensor:
            return tensor[index].to(dtype).flatten(0, -2)

        self.index, self.first_class = index, batch.first_class
        self.logits = rows_of(logits)
        self.probabilities = None if batch.probabilities is None else rows_of(batch.probabilities)
        self.capped = capped(self.logits, objective.tanh_scale)
        self.pair: Pair | None = None  # both sides of a divergence
        if batch.teacher is not None:
            teacher_logits = rows_of(batch.teacher)
            self.pair = Pair(
                student=self.capped,
                teacher=capped(teacher_logits, objective.teacher_tanh_scale),
                student_logits=self.logits,
                teacher_logits=teacher_logits,
            )
        self.class_weights = None if batch.class_weights is None else batch.class_weights.to(dtype)

    def weighted(self, values: Tensor) -> Tensor:
        """`values` times the class weights, if there are any."""
        return values if self.class_weights is None else values * self.class_weights


def as_floats(records: Tensor) -> Tensor:
    """Records are tensors of integers, but every field except `argmax` holds the bits of a float."""
    return records.view(torch.float64 if records.dtype == torch.int64 else torch.float32)


def stored_fields(features: Features) -> list[str]:
    """The fields of `Statistics` that a record holds, in order. The kernels store them in pairs."""
    return [name for first in word_starts(features.recorded) for name in Statistics._fields[first : first + 2]]


def load_records(records: Tensor, features: Features) -> Statistics:
    """Records of [..., words] as statistics whose fields are [..., 1] views. A field that is not stored is zero."""
    floats = as_floats(records)
    fields = dict.fromkeys(Statistics._fields, floats.new_zeros(()))
    for word, name in enumerate(stored_fields(features)):
        fields[name] = (records if name == "argmax" else floats)[..., word : word + 1]
    return Statistics(**fields)


def store_records(records: Tensor, s: Statistics, features: Features) -> None:
    """The inverse of `load_records`."""
    floats = as_floats(records)
    for word, name in enumerate(stored_fields(features)):
        (records if name == "argmax" else floats)[:, word : word + 1] = getattr(s, name)


def lowest(tensor: Tensor) -> float:
    """The lowest finite number of a tensor's dtype. In place of -inf, it gives 0 and not NaN when multiplied by 0."""
    return torch.finfo(tensor.dtype).min


def exponential(centred: Tensor, softmax_scale: Number) -> Tensor:
    """`exp(softmax_scale * centred)`, in a new tensor."""
    return centred.exp() if is_one(softmax_scale) else (centred * softmax_scale).exp_()


def row_sum(values: Tensor) -> Tensor:
    return values.sum(1, keepdim=True)


def row_maximum(values: Tensor) -> Tensor:
    """It is never -inf, so that subtracting it from a row of -inf gives no NaN."""
    return values.amax(1, keepdim=True).clamp_(min=lowest(values))


def statistics_of(slab: Slab, tokens: TokenColumns, objective: Objective, features: Features) -> Statistics:
    """The statistics of each row of a slab. The sums that `features` does not ask for are zero."""
    rows, classes = slab.logits.shape
    zero = slab.logits.new_zeros(rows, 1)
    s = Statistics._make([zero] * len(Statistics._fields))
    s = s._replace(argmax=zero.long() + NO_ARGMAX, argmax_logit=zero - math.inf)
    if classes == 0:
        return s._replace(row_max=zero + lowest(zero), teacher_max=zero + lowest(zero))
    s = s._replace(row_max=row_maximum(slab.capped))
    centred = slab.capped - s.row_max
    if features.argmax:
        argmax_logit, argmax = slab.logits.max(1, keepdim=True)
        s = s._replace(
            # A NaN wins PyTorch's argmax. As +inf, it also wins when parts of the row are merged.
            argmax_logit=torch.where(argmax_logit.isnan(), math.inf, argmax_logit),
            argmax=argmax if slab.first_class is None else argmax + slab.first_class,
        )
    if slab.pair is not None:
        s = with_divergence_sums(s, slab.pair, centred, objective, features)
    if features.labels or features.soft:
        s = with_softmax_sums(s, slab, centred, tokens, features)
    return s


def with_softmax_sums(
    s: Statistics, slab: Slab, centred: Tensor, tokens: TokenColumns, features: Features
) -> Statistics:
    """`s` with the sums of a cross-entropy. This may overwrite `centred`."""
    exps = exponential(centred, tokens.softmax_scale)
    if features.labels:
        # The label's exponential stays out of the sums: beside it, the rest of a confident row would be rounded away.
        exps.scatter_(1, tokens.label_column, exps.gather(1, tokens.label_column).masked_fill_(tokens.has_label, 0))
        s = with_label_sums(s, slab, centred, tokens)
    s = s._replace(sumexp=row_sum(exps))
    if features.sumsq:
        s = s._replace(sumsq=row_sum(exps * exps))
    if features.entropy and slab.pair is None:  # beside a teacher, the moment is at the divergence's scale
        s = s._replace(moment=row_sum(exps.mul_(centred.clamp(min=lowest(exps)))))
    if features.smoothing or features.mean_logit:
        mass = centred.shape[1] if slab.class_weights is None else slab.class_weights.sum()
        s = s._replace(class_sum=row_sum(slab.weighted(centred)), class_mass=s.class_mass + mass)
    return with_probability_sums(s, slab, centred) if features.soft else s


def with_label_sums(s: Statistics, slab: Slab, centred: Tensor, tokens: TokenColumns) -> Statistics:
    """`s` with the sums over a one-hot target. They are zero in a row whose label is not among the slab's classes."""
    at_label = torch.where(tokens.has_label, centred.gather(1, tokens.label_column), 0)
    mass = weight = tokens.has_label.to(centred.dtype)
    if slab.class_weights is not None:
        weight = torch.where(tokens.has_label, slab.class_weights[tokens.label_column], 0)
    return s._replace(target_sum=at_label, target_mass=mass, weighted_sum=weight * at_label, weighted_mass=weight)


def with_probability_sums(s: Statistics, slab: Slab, centred: Tensor) -> Statistics:
    """`s` with the sums over a target of probabilities. This overwrites `centred`."""
    target = required(slab.probabilities)
    terms = centred.masked_fill_(target == 0, 0).mul_(target)  # the mask makes 0 * -inf zero
    s = s._replace(target_sum=row_sum(terms), target_mass=row_sum(target))
    if slab.class_weights is None:
        return s._replace(weighted_sum=s.target_sum, weighted_mass=s.target_mass)
    return s._replace(weighted_sum=row_sum(slab.weighted(terms)), weighted_mass=row_sum(slab.weighted(target)))


def with_divergence_sums(
    s: Statistics, pair: Pair, centred: Tensor, objective: Objective, features: Features
) -> Statistics:
    """`s` with the sums that compare the student with the teacher. `divergence.py` explains p, q and the close sums."""
    student_scale, teacher_scale = scales_of(objective)
    teacher_max = row_maximum(pair.teacher)
    log_student, log_teacher = centred * student_scale, (pair.teacher - teacher_max).mul_(teacher_scale)
    log_p, log_q = as_p_and_q(log_student, log_teacher, features)
    log_ratio = log_p - log_q
    student, teacher = log_student.exp_(), log_teacher.exp_()
    p, q = as_p_and_q(student, teacher, features)
    kl_terms = product_or_zero(p, log_ratio)
    del log_ratio  # frees a slab before the close sums make theirs
    s = s._replace(
        teacher_max=teacher_max, teacher_sumexp=row_sum(teacher), student_sumexp=row_sum(student), kl=row_sum(kl_terms)
    )
    if features.mixture:
        s = s._replace(overlap=row_sum((p * q).sqrt_()))
    if features.entropy:
        s = s._replace(moment=row_sum(centred.clamp(min=lowest(centred)).mul_(student)))

    # Where the sides are far apart, the close sums follow from those above. Other rows are summed again.
    total_p, total_q = as_p_and_q(s.student_sumexp, s.teacher_sumexp, features)
    excess = total_q - total_p
    close_kl = s.kl + excess
    if may_be_close(s, features):
        excess_terms, close_kl_terms = close_terms(p, q, exact_log_ratio(pair, s, objective, features), kl_terms)
        close = are_close(s, features)
        excess = torch.where(close, row_sum(excess_terms), excess)
        close_kl = torch.where(close, row_sum(close_kl_terms), close_kl)
    return s._replace(excess=excess, close_kl=close_kl)


def merged(parts: Statistics, softmax_scale: Number, objective: Objective, features: Features) -> Statistics:
    """The statistics of whole rows, from those of their parts, whose fields are [parts, tokens, 1].

    Each part's sums are measured again from the whole row's maximum, and then added.
    """
    row_max = parts.row_max.amax(0)
    drop = (parts.row_max - row_max).clamp_(min=lowest(row_max))  # what is added to each centred logit of a part
    shrink = exponential(drop, softmax_scale)
    moved = parts._replace(
        row_max=row_max,
        sumexp=parts.sumexp * shrink,
        moment=parts.moment * shrink + parts.sumexp * shrink * drop,
        sumsq=parts.sumsq * shrink * shrink,
        target_sum=parts.target_sum + parts.target_mass * drop,
        weighted_sum=parts.weighted_sum + parts.weighted_mass * drop,
        class_sum=parts.class_sum + parts.class_mass * drop,
    )
    if features.kl or features.mixture:
        moved = with_divergence_moved(parts, moved, drop, objective, features)
    whole = moved._replace(**{name: getattr(moved, name).sum(0) for name in SUMMED_FIELDS})
    if not features.argmax:
        return whole
    argmax_logit = parts.argmax_logit.amax(0)
    first_of_ties = torch.where(parts.argmax_logit == argmax_logit, parts.argmax, NO_ARGMAX).amin(0)
    return whole._replace(argmax_logit=argmax_logit, argmax=first_of_ties)


def with_divergence_moved(
    parts: Statistics, moved: Statistics, drop: Tensor, objective: Objective, features: Features
) -> Statistics:
    """`moved`, with the divergence's sums of `parts` also measured from the whole row's maxima. See `merged`."""
    student_scale, teacher_scale = scales_of(objective)
    teacher_max = parts.teacher_max.amax(0)
    student_drop, teacher_drop = drop * student_scale, (parts.teacher_max - teacher_max) * teacher_scale
    student_shrink = student_drop.exp()
    p_drop, q_drop = as_p_and_q(student_drop, teacher_drop, features)
    total_p, _ = as_p_and_q(parts.student_sumexp, parts.teacher_sumexp, features)
    moved = moved._replace(
        teacher_max=teacher_max,
        student_sumexp=parts.student_sumexp * student_shrink,
        teacher_sumexp=parts.teacher_sumexp * teacher_drop.exp(),
        moment=parts.moment * student_shrink + parts.student_sumexp * student_shrink * drop,
        kl=product_or_zero(p_drop.exp(), parts.kl + product_or_zero(total_p, p_drop - q_drop)),
        overlap=parts.overlap * (p_drop / 2 + q_drop / 2).exp(),
    )
    excess, close_kl = recentred_close_sums(parts, moved, p_drop, objective, features)
    return moved._replace(excess=excess, close_kl=close_kl)
