"""Measuring the time and the peak memory of a call, on a GPU or, for a rehearsal, on the CPU."""

import gc
import itertools
import statistics
import time
from collections.abc import Callable
from typing import TypedDict

import torch

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
# `cross_entropy` learns the upstream gradient from its first two steps, and only the third runs as later ones do.
WARM_UP = 2


class Timing(TypedDict):
    """The median and the quartiles of a call's time, in milliseconds."""

    median: float
    low: float
    high: float


def milliseconds(call: Callable[[], object], seconds: float = 0.25) -> Timing:
    """Time the call, repeating it for about `seconds` on a GPU, and running it once on a CPU.

    Calls are queued back to back, so the host's time shows only where it starves the GPU.
    """
    if not ON_GPU:
        start = time.perf_counter()
        call()
        once = 1e3 * (time.perf_counter() - start)
        return Timing(median=once, low=once, high=once)
    for _ in range(WARM_UP):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
    repeats = min(max(int(seconds / (time.perf_counter() - start)), 3), 100)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    call()  # so that the first interval, too, starts with work in the queue
    marks[0].record()
    for mark in marks[1:]:
        call()
        mark.record()
    torch.cuda.synchronize()
    low, median, high = statistics.quantiles(
        [a.elapsed_time(b) for a, b in itertools.pairwise(marks)], method="inclusive"
    )
    return Timing(median=median, low=low, high=high)


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that the call has allocated at once, its results included."""
    if ON_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        return torch.cuda.max_memory_allocated() - before
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    events = profile.profiler.kineto_results.events()
    held = peak = 0
    for event in sorted((each for each in events if each.name() == "[memory]"), key=lambda each: each.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak


def release_memory() -> None:
    """Hand the cached memory of tensors that are no longer used back to the GPU."""
    if ON_GPU:
        gc.collect()
        torch.cuda.empty_cache()
