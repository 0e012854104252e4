"""`generate` samples from its logits, so a model that was patched with `lazy=True` has to give it real ones."""

import functools
import threading

from transformers import GenerationMixin

from ..parallel.overrides import Method, wrapped


class ThisThread(threading.local):
    def __init__(self) -> None:
        self.is_generating = False


THIS_THREAD = ThisThread()


def is_generating() -> bool:
    return THIS_THREAD.is_generating


def generate(original: Method, *args: object, **kwargs: object) -> object:
    earlier, THIS_THREAD.is_generating = THIS_THREAD.is_generating, True
    try:
        return original(*args, **kwargs)
    finally:
        THIS_THREAD.is_generating = earlier


@functools.cache
def adapt_generation() -> None:
    """Once for each process. The wrapper is never taken off."""
    GenerationMixin.generate = wrapped(GenerationMixin.generate, generate)  # type: ignore[method-assign]
