"""Compiling on all cores: worker processes run each contender, which fills Triton's and Inductor's disk caches."""

import math
import multiprocessing
import os
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import NamedTuple

import torch
from tqdm import tqdm

from .measure import ON_GPU, release_memory

CONTEXT_BYTES = 2**30  # allowed for each worker's CUDA context and libraries
UNFINISHED = "not compiled in time"


class Job(NamedTuple):
    call: Callable[[], object]  # must pickle
    footprint: int = 0  # about the bytes of device memory that it needs


def described(error: BaseException) -> str:
    """The error's type and the start of its message, short enough for a table."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:100]}"


def default_count() -> int:
    """How many workers to start: one for each core, as far as the card has room for their CUDA contexts."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # The contexts get at most a quarter of the card.
    return max(min(cores, torch.cuda.mem_get_info()[0] // (4 * CONTEXT_BYTES)), 1) if ON_GPU else 1


def serve(connection: Connection) -> None:
    """A worker's loop: receive a function, run it, and send back its failure or None."""
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker would start a pool of its own
    torch.set_num_threads(1)
    while True:
        call, failure = connection.recv(), None
        try:
            torch.compiler.reset()
            call()
        except Exception as error:
            # A job that shares the card is not at fault for running out of memory. Compilers wrap that error.
            crowded = "out of memory" in str(error) or "ALLOC_FAILED" in str(error)
            failure = None if crowded else described(error)
        if ON_GPU:
            torch.cuda.synchronize()  # after a fault on the device this raises, and the worker is replaced
        release_memory()
        connection.send(failure)


class Worker:
    """A process that runs `serve`, and our end of the pipe to it."""

    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.connection, theirs = context.Pipe()
        # Not a daemon, which could not start the processes that some compilers use.
        self.process = context.Process(target=serve, args=(theirs,))
        self.process.start()
        theirs.close()

    def stop(self) -> None:
        self.process.kill()
        self.process.join()
        self.connection.close()


def forget_autotuning(since: float) -> None:
    """Delete the launch shapes that Inductor has chosen `since` then, so that it chooses them again.

    It keeps the shape that it timed fastest, and a worker timed them on a busy card.
    """
    from torch._inductor.runtime.runtime_utils import cache_dir

    for choice in Path(cache_dir()).rglob("*.best_config"):
        if choice.stat().st_mtime >= since:
            choice.unlink()


def run_all(jobs: Sequence[Job], count: int, deadline: float = math.inf, room: float | None = None) -> list[str | None]:
    """Run the jobs in up to `count` workers, and return each job's failure, or None.

    Jobs run together only while their footprints fit in `room` bytes, and a larger one runs alone. `deadline` is a
    time of `time.monotonic`. A job that has not ended by then fails as `UNFINISHED`.
    """
    if room is None:
        room = 0.9 * torch.cuda.mem_get_info()[0] - count * CONTEXT_BYTES if ON_GPU else math.inf
    failures: list[str | None] = [UNFINISHED] * len(jobs)
    waiting, started = list(range(len(jobs))), time.time()
    idle: list[Worker] = []
    busy: dict[Worker, int] = {}  # the index of each one's job
    progress = tqdm(desc="compiling", total=len(jobs))
    try:
        while (waiting or busy) and time.monotonic() < deadline:
            for index in list(waiting):
                taken = sum(jobs[each].footprint for each in busy.values())
                if len(busy) < count and (not busy or taken + jobs[index].footprint <= room):
                    worker = idle.pop() if idle else Worker()
                    busy[worker] = index
                    worker.connection.send(jobs[index].call)
                    waiting.remove(index)
            ready = wait([worker.connection for worker in busy], timeout=1)
            for worker in [each for each in busy if each.connection in ready]:
                index = busy.pop(worker)
                progress.update()
                try:
                    failures[index] = worker.connection.recv()
                    idle.append(worker)
                except (EOFError, ConnectionError):
                    failures[index] = "crashed its process"
                    worker.stop()
    finally:
        progress.close()
        for worker in (*idle, *busy):
            worker.stop()
    if ON_GPU:
        forget_autotuning(started)
    return failures
