"""Sizes that follow from the tiling in force, so that tests keep their meaning when it is tuned."""

import torch

from crossent_triton.kernels import tiling
from crossent_triton.kernels.triton_internals import machine_of

from ..oracle import DEVICE


def threads_of_a_part():
    return tiling.PART.warps * machine_of(torch.device(DEVICE)).warp_size


def logits_in_a_part(dtype):
    """Each thread reads a few vectors of 16 bytes."""
    return threads_of_a_part() * tiling.PART.vectors * 16 // dtype.itemsize
