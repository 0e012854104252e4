"""A vocabulary split over a process group: checking that the ranks agree, and merging their statistics.

Every sharded call opens with a handshake: one all-gather, in which each rank says how many classes it has, and gives
checksums of all that must be the same everywhere. A rank whose arguments are wrong sends its error instead. So a
mistake raises on all ranks, and none is left waiting in a collective.
"""

from __future__ import annotations

import zlib
from typing import TYPE_CHECKING, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.backend import backend_for
from ..core.call import Call, Side, required
from ..core.checks import require
from ..core.layout import token_count
from ..core.options import is_process_group
from ..core.torch_internals import group_named
from ..kernels.arguments import Batch, PerToken
from ..kernels.features import Features

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

# The errors that one rank can pass on to the others.
ERRORS = (ValueError, TypeError, IndexError, NotImplementedError)
# Room after the fields of a `Handshake`, in 64-bit words, for an error's message or else a head's proposal.
MESSAGE_WORDS = 48
# Two large odd numbers, whose products spread a difference over all 64 bits.
MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


class Handshake[Word](NamedTuple):
    """What each rank tells the others first. Its size is fixed, so this collective matches whatever else does not."""

    error: Word  # 0, or 1 + an index into ERRORS
    classes: Word
    vocab_start: Word  # -1 if it was not given
    tokens: Word
    # Checksums:
    needs: Word
    options: Word
    labels: Word
    factors: Word


DISAGREEMENTS = {
    "tokens": "every rank of process_group must pass the same tokens, but their numbers differ",
    "needs": "the same tensors must require a gradient on every rank of process_group: freeze all shards or none",
    "options": "every rank of process_group must pass the same options, dtypes and hidden sizes",
    "labels": "every rank of process_group must pass the same target, mask and support, as global class indices",
    "factors": "every rank of process_group must pass the same token_weight, temperature, normalizer and scales",
}
MISPLACED = "the shards overlap or leave a gap: vocab_start must be the number of classes before this rank's first"


class Shard(NamedTuple):
    """This rank's classes among those of all ranks."""

    first_class: int
    vocabulary: int  # the classes of all ranks together
    widest: int  # the most classes that a rank has
    narrowest: int
    proposals: list[list[int]]  # each rank's, as it gave it to `locate`


def ranks_in(name: str | None) -> int:
    return 1 if name is None else int(group_named(name).size())


def all_gather(tensor: Tensor, group: ProcessGroup) -> Tensor:
    """Every rank's `tensor`, along a new first dimension."""
    parts = tensor.new_empty((group.size(), *tensor.shape))
    dist.all_gather(list(parts.unbind()), tensor, group=group)
    return parts


def all_reduce(tensor: Tensor | None, name: str | None, op: str = "SUM") -> None:
    """In place, over the process group of this name. Without a group or a tensor, it does nothing."""
    if name is not None and tensor is not None:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group=group_named(name))


def exchange(
    own: Handshake[Tensor | int], group: ProcessGroup, device: torch.device, message: Tensor | None = None
) -> Tensor:
    """Every rank's handshake and message, as one row of words for each. To send a message, the host waits."""
    words = torch.zeros(len(own) + MESSAGE_WORDS, dtype=torch.int64, device=device)
    for word, value in zip(words, own, strict=False):
        word.fill_(value)  # a copy from the host would wait for the device
    if message is not None:
        words[len(own) : len(own) + len(message)] = message
    return all_gather(words, group)


def raise_first_error(exchanged: Tensor) -> None:
    for rank, words in enumerate(exchanged.numpy()):
        if error := Handshake(*words[:-MESSAGE_WORDS]).error:
            message = words[-MESSAGE_WORDS:].tobytes().decode(errors="ignore").strip()
            raise ERRORS[error - 1](f"on rank {rank}: {message}")


def refuse(error: Exception, group: object, like: object) -> NoReturn:
    """Raise an error in this rank's arguments. Any other ranks are waiting for its handshake, and raise it too.

    `group` and `like`, which says the device, are as the user gave them, so they may be what is wrong.
    """
    if is_process_group(group) and not torch.compiler.is_compiling():
        fallback = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
        device = like.device if isinstance(like, Tensor) and not like.is_meta else torch.device(fallback)
        kind = 1 + next(i for i, each in enumerate(ERRORS) if isinstance(error, each))
        blank = Handshake[Tensor | int]._make([0] * len(Handshake._fields))
        text = bytearray(str(error).encode()[: 8 * MESSAGE_WORDS].ljust(8 * MESSAGE_WORDS))
        message = torch.frombuffer(text, dtype=torch.int64)
        raise_first_error(exchange(blank._replace(error=kind), group, device, message).cpu())
    raise error


def checksum(*values: object) -> int:
    """Of values on the host. Tensors are left to `device_checksum`."""
    return zlib.crc32(repr([None if isinstance(each, Tensor) else each for each in values]).encode())


def device_checksum(tensors: list[Tensor | None]) -> Tensor | int:
    """Of the bits of some tensors, in order. It stays on their device, so the host does not wait."""
    present = [each.flatten() for each in tensors if each is not None]
    if not present:
        return 0
    words = torch.cat(
        [each.double().view(torch.int64) if each.is_floating_point() else each for each in present]
    ).long()
    words.add_(torch.arange(len(words), device=words.device), alpha=MIXERS[0])
    # In a sum that is linear in the words, a change to one can make up for a change to another.
    for mixer in MIXERS:
        words.mul_(mixer).bitwise_xor_(words >> 32)
    return words.sum()


def factors_of(call: Call[Side]) -> list[Tensor | None]:
    """The tensors that scale the logits or the losses, without whatever the ignored tokens hold."""
    targets = call.targets
    per_token = [each for each in (targets.token_weights, targets.temperatures) if each is not None]
    per_token = [each.where(required(targets.labels).long() != call.objective.ignore_index, 0) for each in per_token]
    symbolic = [each for each in call.objective if isinstance(each, Tensor)]  # numbers that the compiler left so
    return [*per_token, targets.normalizer, *symbolic]


def handshake_of(call: Call[Side], rows: Tensor, classes: int, *must_match: object) -> Handshake[Tensor | int]:
    """`rows` are the logits or the hidden states. `must_match` is whatever else all ranks need to have alike."""
    request, targets = call.request, call.targets
    shapes = [each is None for each in targets], getattr(targets.selected, "shape", None)
    shared = request._replace(vocab_start=None, process_group=None, traced_strategy=None, weight_grad=None)
    return Handshake(
        error=0,
        classes=classes,
        vocab_start=-1 if request.vocab_start is None else request.vocab_start,
        tokens=token_count(rows),
        needs=0,
        options=checksum(*call.objective, *shared, rows.dtype, shapes, *must_match),
        labels=device_checksum([targets.labels, targets.selected]),
        factors=device_checksum(factors_of(call)),
    )


def check_agreement(exchanged: Tensor) -> tuple[Handshake[Tensor], Tensor]:
    """Returns all ranks' handshakes, with one element a rank in each field, and each rank's first class.

    After this the ranks are known to hold the same targets, so a check of their values fails on all or on none.
    """
    if exchanged.is_cpu:
        raise_first_error(exchanged)
    every = Handshake(*exchanged[:, :-MESSAGE_WORDS].unbind(1))
    require(every.error == 0, ValueError, "another rank of process_group has refused its arguments")
    for name, message in DISAGREEMENTS.items():
        require(getattr(every, name) == getattr(every, name)[0], ValueError, message)
    widths = every.classes
    starts = torch.where(every.vocab_start < 0, widths.cumsum(0) - widths, every.vocab_start)
    classes_before = ((starts[None, :] < starts[:, None]) * widths).sum(1)
    classes_at_same_start = ((starts[None, :] == starts[:, None]) * widths).sum(1)
    fits = (classes_before == starts) & (classes_at_same_start == widths)
    require((widths == 0) | fits, ValueError, MISPLACED)
    return every, starts


def locate_without_waiting(call: Call[Side], logits: Tensor) -> tuple[Tensor, Tensor]:
    """This rank's first class and the size of the vocabulary, as 0-d tensors. A GPU refuses by a device-side assert."""
    group = group_named(required(call.request.process_group))
    every, starts = check_agreement(exchange(handshake_of(call, logits, logits.shape[-1]), group, logits.device))
    return starts[group.rank()].clone(), every.classes.sum()


def locate(
    call: Call[Side], hidden: Tensor, classes: int, proposal: tuple[int, ...], must_match: tuple[object, ...]
) -> Shard:
    """The place of this rank's part of a head. The host waits for the answer, because it plans the tiles by it.

    A `proposal` is whatever else the ranks need to know of each other for that, in as many integers on each.
    """
    group = group_named(required(call.request.process_group))
    # A head's backward has collectives, so all ranks must want the same gradients.
    own = handshake_of(call, hidden, classes, *must_match)._replace(needs=checksum(*call.needs))
    exchanged = exchange(own, group, hidden.device, torch.tensor(proposal, dtype=torch.int64, device="cpu")).cpu()
    every, starts = check_agreement(exchanged)
    widths, proposals = every.classes.tolist(), exchanged[:, len(own) : len(own) + len(proposal)].tolist()
    return Shard(starts.tolist()[group.rank()], sum(widths), max(widths), min(widths), proposals)


def merge_records(
    records: Tensor,
    batch: Batch,
    call: Call[Side],
    features: Features,
    known: Tensor | None = None,
    results: PerToken | None = None,
) -> None:
    """Turn this rank's `records` into those of whole rows, in place. All merge the same numbers in the same order."""
    like = records.view(torch.float64 if records.itemsize == 8 else torch.float32)  # which says who merges them
    parts = all_gather(records, group_named(required(call.request.process_group)))
    backend_for(like).merge(parts, batch, call.objective, features, known, records, results)
