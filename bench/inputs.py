"""Random inputs. Logits have a standard deviation of 2, whether given or made by a head."""

import torch
from torch import Tensor

from .measure import DEVICE

IGNORED = -100
Tensors = tuple[Tensor, ...]


def randn(*shape: int, scale: float = 2.0, trainable: bool = True, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.empty(shape, device=DEVICE, dtype=dtype).normal_(std=scale).requires_grad_(trainable)


def labels(shape: tuple[int, ...], classes: int, ignored: float = 0.0) -> Tensor:
    """Random class indices, of which about the fraction `ignored` are `IGNORED`."""
    target = torch.randint(classes, shape, device=DEVICE)
    return target.masked_fill_(torch.rand(shape, device=DEVICE) < ignored, IGNORED)


def logits_and_labels(tokens: int, classes: int, dtype: torch.dtype = torch.bfloat16) -> Tensors:
    return randn(tokens, classes, dtype=dtype), labels((tokens,), classes)


def hidden_and_head(
    tokens: int, hidden: int, classes: int, *, trains_hidden: bool = True, trains_head: bool = True
) -> Tensors:
    """Hidden states, and the weight of a head."""
    states = randn(tokens, hidden, scale=1, trainable=trains_hidden)
    return states, randn(classes, hidden, scale=2 / hidden**0.5, trainable=trains_head)


def like_a_language_model(
    tokens: int,
    hidden: int,
    classes: int,
    steepness: float,
    *,
    trains_head: bool = True,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensors:
    """Hidden states, a head and labels whose softmax is concentrated, as a trained model's is.

    A logit is a class's prior, which falls by `steepness` times the logarithm of its rank, plus Gaussian noise that
    stands for the context. Each label is drawn from its token's own softmax.
    """
    states, head = (
        randn(tokens, hidden, scale=1, trainable=False, dtype=dtype),
        randn(classes, hidden, scale=3 / hidden**0.5, trainable=False, dtype=dtype),
    )
    ranks = torch.randperm(classes, device=DEVICE) + 1
    states[:, 0], head[:, 0] = 16, -steepness * ranks.log() / 16
    target = torch.cat([(part @ head.t()).float().softmax(1).multinomial(1)[:, 0] for part in states.split(512)])
    return states.requires_grad_(), head.requires_grad_(trains_head), target
