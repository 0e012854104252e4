"""What the planner knows of a device: how much memory a head may take there by default, and how fast it is.

It all comes from properties that never change. Free memory is not consulted, so the same call gets the same plan.
"""

import functools
from typing import Any, NamedTuple

import torch

from ..core.backend import device_uses_kernels, kernels
from ..core.torch_internals import constant_when_compiling

GB = 10**9
NO_LIMIT = 2**62
# The shares of a card's memory that the limits of a `Card` are.
TILES_SHARE, FROZEN_TILES_SHARE, SUM_SHARE = 1 / 16, 1 / 48, 1 / 8
# A card that is both this large and this fast has none of those limits: it needs large tiles to reach its speed.
ROOMY_BYTES, ROOMY_FLOPS = 64 * GB, 5e14
# The share of its memory bus's peak that a streaming kernel reached on an H200.
STREAMING_SHARE = 0.875


class Card(NamedTuple):
    """All fields are integers, of which the smaller is the safer. So ranks agree by taking the least of each."""

    arch: int  # the compute capability for which our kernels are compiled, or 0 if they are not NVIDIA's or not used
    # The default limits, in bytes:
    tile_bytes: int
    frozen_tile_bytes: int  # for a frozen head with one target a token, which gains little from large tiles
    sum_bytes: int  # for the fp32 sum of the head's gradient, which comes on top of the tiles
    # In a second:
    half_flops: int
    single_flops: int
    bandwidth: int  # bytes


class MatmulRates(NamedTuple):
    """The flops that one multiprocessor sustains in a cycle of its highest clock, with sums in fp32."""

    half: int
    single: int


# By compute capability, or AMD's name. That of 90 was measured on an H200, whose power limit keeps it at two thirds of
# its peak. The others are estimates from the makers' peaks. Only the ratios to bandwidth and to the host's time matter.
RATES: dict[int | str, MatmulRates] = {
    75: MatmulRates(800, 100),
    80: MatmulRates(1650, 120),
    86: MatmulRates(900, 170),
    89: MatmulRates(900, 170),
    90: MatmulRates(2640, 191),
    100: MatmulRates(5000, 191),
    103: MatmulRates(5000, 191),
    120: MatmulRates(900, 170),
    "gfx90a": MatmulRates(750, 170),
    "gfx942": MatmulRates(1100, 170),
    "gfx950": MatmulRates(2200, 170),
}
OTHER_RATES = MatmulRates(900, 170)
# With sums in fp32, a GeForce card's tensor cores run at half the rate of other cards of its architecture.
GEFORCE_HALF_RATE = 500

# It stands for any card that is not there to be asked, as for meta and fake tensors.
H200 = Card(90, NO_LIMIT, NO_LIMIT, NO_LIMIT, half_flops=690 * 10**12, single_flops=50 * 10**12, bandwidth=4200 * GB)
# And this for any device that is no CUDA or ROCm card.
CPU = Card(0, 512 * 10**6, 512 * 10**6, NO_LIMIT, half_flops=2 * 10**12, single_flops=2 * 10**12, bandwidth=50 * GB)


def card_from(properties: Any) -> Card:
    """From what `torch.cuda.get_device_properties` returns, whose clocks are in kHz."""
    arch = 0 if torch.version.hip else 10 * properties.major + properties.minor
    rates = RATES.get(arch or properties.gcnArchName.partition(":")[0], OTHER_RATES)
    cycles = properties.multi_processor_count * properties.clock_rate * 1000
    half_flops = cycles * (GEFORCE_HALF_RATE if "GeForce" in properties.name else rates.half)
    # Two transfers a cycle. Memory that the card shares with the host may be reported with no clock.
    peak_bandwidth = 2 * properties.memory_clock_rate * 1000 * properties.memory_bus_width // 8 or 200 * GB
    # As the card is sold, so that a "24 GB" card gives 24 * 10**9 whatever its driver keeps for itself.
    memory = max(round(properties.total_memory / 2**30), 1) * GB
    is_roomy = memory >= ROOMY_BYTES and half_flops >= ROOMY_FLOPS
    return Card(
        arch=arch,
        tile_bytes=NO_LIMIT if is_roomy else round(memory * TILES_SHARE),
        frozen_tile_bytes=NO_LIMIT if is_roomy else round(memory * FROZEN_TILES_SHARE),
        sum_bytes=NO_LIMIT if is_roomy else round(memory * SUM_SHARE),
        half_flops=half_flops,
        single_flops=cycles * rates.single,
        bandwidth=round(peak_bandwidth * STREAMING_SHARE),
    )


@functools.cache
def described(device: torch.device, uses_kernels: bool) -> Card:
    if device.type == "cuda" and torch.cuda.is_available():
        return card_from(torch.cuda.get_device_properties(device))
    if device.type in ("cuda", "meta"):
        return H200
    # The interpreter and the emulator have a CPU's memory, and the kernels of the card that they stand for.
    arch = kernels("head").machine_of(device).arch if uses_kernels else 0
    return CPU._replace(arch=arch if isinstance(arch, int) else 0)


@constant_when_compiling
def card_numbers(device: torch.device) -> tuple[int, ...]:
    """A function that the compiler calls instead of tracing it, and so one that returns only plain values."""
    return tuple(described(device, device_uses_kernels(device)))


def card_of(device: torch.device) -> Card:
    return Card(*card_numbers(device))
