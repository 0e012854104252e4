"""`divergence`: the distance between two models' predictions, computed from their heads."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel

import crossent_triton as on_logits

from ..core.call import required
from ..core.options import check_options
from ..core.tree import map_leaves
from ..core.watch import LIBRARIES, report_not_fused
from ..lazy.recipe import Recipe
from ..lazy.source import logits_of
from ..linear.functional import Head
from ..linear.head import BY_TOKEN
from ..parallel.dtensor import is_dtensor
from .heads import language_model
from .loss import as_normalizer, next_labels
from .scoring import Labels, head_keywords_among, labels_of, moved, score_model

# Heads are padded to a multiple of at most this. Two that differ by more cannot have one vocabulary.
MOST_PADDING = 1024


class Teacher(NamedTuple):
    """What is kept of the teacher's call: its head with its scale and cap or, if they were built, its logits."""

    head: Head | None
    logits: Tensor | None
    classes: int
    logit_scale: float = 1.0
    softcap: float | None = None

    def raw_logits(self) -> Tensor:
        """The full logits, before `logit_scale` and `softcap`, for when the two models cannot both be fused."""
        return required(self.logits) if self.head is None else logits_of(self.head.weight.dtype, *self.head)

    def at_students_tokens(self, own: Tensor, students: Tensor) -> "Teacher":
        """With the tokens of the mask `own` moved, in order, to the places in the mask `students`."""

        def placed(rows: Tensor) -> Tensor:
            everywhere = rows.new_zeros((*students.shape, rows.shape[-1]))
            return everywhere.index_put_((students.to(rows.device),), rows[own.to(rows.device)])

        if self.head is None:
            return self._replace(logits=placed(required(self.logits)))
        by_token = {name: placed(each) for name in BY_TOKEN if (each := getattr(self.head, name)) is not None}
        return self._replace(head=self.head._replace(**by_token))


def teacher_of(logits: Recipe | Tensor) -> Teacher:
    if isinstance(logits, Tensor):
        return Teacher(head=None, logits=logits, classes=logits.shape[-1])
    transform = logits.transform
    return Teacher(logits.detached().head, None, transform.shape[-1], transform.logit_scale, transform.softcap)


def with_class_rows(head: Head, count: int) -> Head:
    """The head, cut or padded with zeros to so many rows."""

    def resized(tensor: Tensor) -> Tensor:
        missing = count - len(tensor)
        return tensor[:count] if missing <= 0 else F.pad(tensor, (0, 0) * (tensor.dim() - 1) + (0, missing))

    by_class = {name: each for name, each in head._asdict().items() if name not in BY_TOKEN and each is not None}
    return head._replace(**{name: resized(each) for name, each in by_class.items()})


def shared_classes(student: int, teacher: int) -> int:
    """How many classes two heads of these sizes have in common. The rest of the larger one is taken for padding."""
    if abs(student - teacher) > MOST_PADDING:
        raise ValueError(f"student and teacher must have one vocabulary, but have {student} and {teacher} classes")
    return min(student, teacher)


def boundary_tokens(model: PreTrainedModel) -> set[int]:
    """The tokens with which the model's configuration says that a text begins or ends."""
    config = model.config.get_text_config()
    found = [getattr(config, name, None) for name in ("bos_token_id", "eos_token_id")]
    return {token for each in found if each is not None for token in ([each] if isinstance(each, int) else each)}


def warn_of_other_tokenizer(student: PreTrainedModel, teacher: PreTrainedModel) -> None:
    """Models of one family can differ in size and in their end token, as Qwen2's do. But they share some such token."""
    own, teachers = boundary_tokens(student), boundary_tokens(teacher)
    if own and teachers and own.isdisjoint(teachers):
        warnings.warn(
            f"student and teacher seem to have different tokenizers, which would make their divergence meaningless: "
            f"their texts begin and end with the tokens {sorted(own)} and {sorted(teachers)}",
            skip_file_prefixes=LIBRARIES,
        )


def target_of(labels: Labels) -> Tensor:
    return next_labels(labels.values) if labels.shift else labels.values


def score_teacher(
    teacher: nn.Module, labels: Labels, inputs: dict[str, Any], own_inputs: Mapping[str, Any] | None
) -> Teacher:
    """Call the teacher, on the student's inputs or on its own. Either way its tokens end up where the student's are."""
    if own_inputs is None:
        return score_model(teacher, labels, inputs, teacher_of, keeps_head=True)
    inputs = dict(own_inputs)
    if inputs.get("labels") is None and inputs.get("shift_labels") is None:
        raise TypeError("teacher_inputs must have `labels`, which say which of the teacher's tokens count")
    own = labels_of(language_model(teacher), inputs.pop("labels", None), inputs.pop("shift_labels", None))
    target, students = target_of(own), target_of(labels)
    if not torch.equal(target[target != -100].to(students.device), students[students != -100]):
        raise ValueError("the labels of teacher_inputs must count the same tokens as the student's, in the same order")
    found = score_model(teacher, own, inputs, teacher_of, keeps_head=True)
    return found.at_students_tokens(target != -100, students != -100)


def divergence(
    student: nn.Module,
    teacher: nn.Module,
    *,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    teacher_inputs: Mapping[str, object] | None = None,
    beta: float = 0.0,
    temperature: float = 1.0,
    target_weight: float = 0.0,
    reduction: str = "mean",
    num_items_in_batch: Tensor | int | None = None,
    **inputs: object,
) -> Tensor:
    """The `divergence` of two models' logits on `inputs`, over the tokens whose label is not -100.

    Neither model need be patched. Labels and `inputs` are as in `token_stats`. The teacher runs in the mode it is in,
    and gets no gradient. Where one head is padded further than the other, the extra classes are left out.

    Args:
        teacher_inputs: The teacher's own inputs and `labels`, as for a longer prompt. Both sides must count the same
            tokens, in the same order.
        target_weight: Adds this much of the student's cross-entropy on the labels.
        num_items_in_batch: Divides the sum, in place of the count of tokens.
    """
    inner = language_model(student)
    check_options(beta=beta, temperature=temperature, target_weight=target_weight, reduction=reduction)
    if refused := inputs.keys() & {"logits_dtype", "backward_dtype"}:
        raise TypeError(f"hf.divergence does not take {', '.join(sorted(refused))}")
    given, keywords = labels_of(inner, labels, shift_labels), head_keywords_among(inputs, inner, "divergence")
    warn_of_other_tokenizer(inner, language_model(teacher))
    with torch.no_grad():
        teacher_side = score_teacher(teacher, given, inputs, teacher_inputs)
    target = target_of(given)
    arguments = {
        "mask": target != -100,
        "target": target if target_weight else None,
        "beta": beta,
        "temperature": temperature,
        "target_weight": target_weight,
        "reduction": reduction,
        "normalizer": as_normalizer(num_items_in_batch),
        "teacher_logit_scale": teacher_side.logit_scale,
        "teacher_softcap": teacher_side.softcap,
    }

    def of_heads(recipe: Recipe, teacher_head: Head, classes: int) -> Tensor:
        if is_dtensor(recipe.head.weight):  # the two are then split alike, so they need the same rows
            teacher_head = with_class_rows(teacher_head, len(recipe.head.weight))
        scores = recipe.score(
            teacher=map_leaves(Tensor, lambda each: each.to(recipe.source.device), teacher_head),
            vocab_size=classes,
            gradient_tolerance=keywords["gradient_tolerance"],
            max_workspace_bytes=keywords["max_workspace_bytes"],
            **moved(arguments, recipe.source.device),
        )
        return required(scores.loss)

    def score(logits: Recipe | Tensor) -> Tensor:
        width = logits.shape[-1] if isinstance(logits, Tensor) else logits.transform.shape[-1]
        classes, transform = shared_classes(width, teacher_side.classes), {}
        if isinstance(logits, Recipe):
            if teacher_side.head is not None:
                return of_heads(logits, teacher_side.head, classes)
            report_not_fused(inner, "it needs its logits for a teacher that is not fused", logits.needs_gradient)
            transform = {"logit_scale": logits.transform.logit_scale, "softcap": logits.transform.softcap}
            logits = logits_of(logits.source.dtype, *logits.head)
        other = teacher_side.raw_logits().to(logits.device)
        return on_logits.divergence(
            logits[..., :classes], other[..., :classes], **moved(arguments | transform, logits.device)
        )

    return score_model(student, given, inputs, score).to(given.values.device)
