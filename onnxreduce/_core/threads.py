"""Making a few calls side by side, where each mostly waits for another process."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def both(first: Callable[[], A], second: Callable[[], B]) -> tuple[A, B]:
    """The first runs in this thread, and the second beside it, with the same context variables."""
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(copy_context().run, second)
        return first(), pending.result()
