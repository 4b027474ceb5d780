"""A pool of a few objects that many threads take turns with.

A thread waits when all of them are taken, which keeps a worker within the plan's memory.
"""

from __future__ import annotations

import contextlib
import queue
import threading
from collections.abc import Iterator, Sequence
from typing import Generic, TypeVar

T = TypeVar("T")


class Slots(Generic[T]):
    def __init__(self, slots: Sequence[T]) -> None:
        self._count = len(slots)
        self._taking = threading.Lock()
        self._free: queue.LifoQueue[T] = queue.LifoQueue()
        for slot in slots:
            self._free.put(slot)

    @property
    def taken(self) -> int:
        """How many slots are lent now."""
        return self._count - self._free.qsize()

    @contextlib.contextmanager
    def take(self, alone: bool = False) -> Iterator[T]:
        """Lend one slot. With `alone`, wait until every slot is free, and keep the others unused meanwhile."""
        with self._taking:
            taken = [self._free.get() for _ in range(self._count if alone else 1)]
        try:
            yield taken[0]
        finally:
            for slot in reversed(taken):
                self._free.put(slot)
