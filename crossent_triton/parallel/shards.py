"""A vocabulary split over a process group: checking that the ranks agree, and merging their statistics."""

import zlib
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.backend import backend_for
from ..core.call import Call
from ..core.checks import require
from ..core.options import is_process_group
from ..core.torch_internals import group_named
from ..kernels.arguments import Batch, PerToken
from ..kernels.features import Features

# torch.distributed.ProcessGroup, which builds without distributed support lack.
Group = Any
ERRORS = (ValueError, TypeError, IndexError, NotImplementedError)
MESSAGE_WORDS = 47
# Two large odd numbers, whose products spread a difference over all 64 bits.
MIXERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D)


class Greeting(NamedTuple):
    """What each rank tells the others first. Its size is fixed, so this collective matches whatever else does not."""

    error: Any = 0  # 1 + an index into ERRORS, with the message after the last field
    width: Any = 0
    start: Any = -1  # as given, if it was
    able: Any = 1  # whether this rank can take the faster route
    tokens: Any = 0
    needs: Any = 0  # this and the rest are checksums
    options: Any = 0
    labels: Any = 0
    factors: Any = 0


DISAGREEMENTS = {
    "tokens": "every rank of process_group must pass the same tokens, but their numbers differ",
    "needs": "the same tensors must require a gradient on every rank of process_group: freeze all shards or none",
    "options": "every rank of process_group must pass the same options, dtypes and hidden sizes",
    "labels": "every rank of process_group must pass the same target, mask and support, as global class indices",
    "factors": "every rank of process_group must pass the same token_weight, temperature, normalizer and scales",
}
MISPLACED = "the shards overlap or leave a gap: vocab_start must be the number of classes before this rank's first"


class Shard(NamedTuple):
    """Numbers, or 0-d tensors where the host may not wait."""

    first_class: Any = None
    vocabulary: Any = None
    widest: Any = None
    narrowest: Any = None
    able: Any = True


def ranks_in(name: str | None) -> int:
    return 1 if name is None else int(group_named(name).size())


def gathered(tensor: Tensor, group: Group) -> Tensor:
    parts = tensor.new_empty((group.size(), *tensor.shape))
    dist.all_gather(list(parts.unbind()), tensor, group=group)
    return parts


def all_reduce(tensor: Tensor | None, name: str | None, op: str = "SUM") -> None:
    if name is not None and tensor is not None:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group=group_named(name))


def exchanged(own: Greeting, group: Group, device: torch.device, message: str = "") -> Tensor:
    words = torch.zeros(len(own) + MESSAGE_WORDS, dtype=torch.int64, device=device)
    for word, value in zip(words, own, strict=False):
        word.fill_(value)  # a copy from the host would wait for the device
    if message:
        text = bytearray(message.encode()[: 8 * MESSAGE_WORDS].ljust(8 * MESSAGE_WORDS))
        words[len(own) :] = torch.frombuffer(text, dtype=torch.int64)
    return gathered(words, group)


def raise_first_error(greetings: Tensor) -> None:
    for rank, words in enumerate(greetings.numpy()):
        if error := Greeting(*words[:-MESSAGE_WORDS]).error:
            raise ERRORS[error - 1](
                f"on rank {rank}: {words[-MESSAGE_WORDS:].tobytes().decode(errors='ignore').strip()}"
            )


def refuse(error: Exception, group: Group, like: Any) -> NoReturn:
    """Raise an error in this rank's arguments. Any other ranks are waiting for its greeting, and raise it too."""
    if is_process_group(group) and not torch.compiler.is_compiling():
        fallback = "cuda" if dist.get_backend(group) == "nccl" else "cpu"
        device = like.device if isinstance(like, Tensor) and not like.is_meta else torch.device(fallback)
        kind = 1 + next(i for i, each in enumerate(ERRORS) if isinstance(error, each))
        raise_first_error(exchanged(Greeting(error=kind), group, device, str(error)).cpu())
    raise error


def checksum(*values: Any) -> int:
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


def factors_of(call: Call) -> list[Tensor | None]:
    """The tensors that scale the logits or the losses, without whatever the ignored tokens hold."""
    targets = call.targets
    per_token = [each for each in (targets.token_weights, targets.temperatures) if each is not None]
    per_token = [each.where(targets.labels.long() != call.objective.ignore_index, 0) for each in per_token]
    left_open = [each for each in call.objective if isinstance(each, Tensor)]  # by the compiler
    return [*per_token, targets.normalizer, *left_open]


def locate(
    call: Call,
    width: int,
    tokens: int,
    like: Tensor,
    wait: bool,
    needs: tuple[bool, ...] = (),
    able: bool = True,
    problem: tuple[int | str, ...] = (),
) -> Shard:
    """This rank's place among the shards. Unless it may `wait`, a GPU refuses by a device-side assert.

    After it the ranks hold the same targets, so a check of their values fails on all ranks or on none.
    """
    request, targets, group = call.request, call.targets, group_named(str(call.request.process_group))
    shapes = [None if each is None else each.dim() for each in targets], getattr(targets.selected, "shape", None)
    shared = request._replace(vocab_start=None, process_group=None)
    own = Greeting(
        width=width,
        start=-1 if request.vocab_start is None else request.vocab_start,
        able=able,
        tokens=tokens,
        needs=checksum(*needs),
        options=checksum(*call.objective, *shared, like.dtype, shapes, *problem),
        labels=device_checksum([targets.labels, targets.selected]),
        factors=device_checksum(factors_of(call)),
    )
    greetings = exchanged(own, group, like.device)
    if wait or greetings.is_cpu:
        raise_first_error(greetings := greetings.cpu())
    every = Greeting(*greetings[:, :-MESSAGE_WORDS].unbind(1))
    require(every.error == 0, ValueError, "another rank of process_group has refused its arguments")
    for name, message in DISAGREEMENTS.items():
        require(getattr(every, name) == getattr(every, name)[0], ValueError, message)
    starts = torch.where(every.start < 0, every.width.cumsum(0) - every.width, every.start)
    before = ((starts[None, :] < starts[:, None]) * every.width).sum(1)
    same_start = ((starts[None, :] == starts[:, None]) * every.width).sum(1)
    require((every.width == 0) | ((before == starts) & (same_start == every.width)), ValueError, MISPLACED)
    shard = Shard(starts[group.rank()], every.width.sum(), every.width.max(), every.width.min(), every.able.all())
    return Shard(*(each.tolist() for each in shard)) if wait else shard


def complete(
    own: Tensor, batch: Batch, call: Call, features: Features, known: Tensor | None, results: PerToken | None
) -> None:
    """Turn this rank's records into those of whole rows. All merge the same numbers in the same order."""
    parts = gathered(own, group_named(str(call.request.process_group)))
    backend_for(batch.logits).merge(parts, batch, call.objective, features, known, own, results)
