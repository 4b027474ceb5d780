"""Pinned host memory that outlives a run for a while, since pinning a gigabyte stalls the GPU for about a second."""

from __future__ import annotations

import bisect
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from haloconv_workers.core.layout import Array

_IDLE_SECONDS = 30


def _roomy(nbytes: int) -> int:
    return nbytes + nbytes // 16


class Pinning:
    """Gives pinned memory, or pageable memory once the system refuses to pin more, as WSL2 soon does.

    Copies to and from pageable memory are slower, and give the same values.
    """

    def __init__(self, refusal: type[Exception]) -> None:
        self.refused = 0
        """How many buffers were given as pageable memory."""
        self._refusal = refusal

    def allocate(self, pin: Callable[[int], Any], nbytes: int) -> Any:
        try:
            return pin(nbytes)
        except self._refusal:
            self.refused += 1
            return np.empty(nbytes, np.uint8)


class PinnedPool:
    """Unlike CuPy's, it doesn't round sizes up to a power of two, and it gives memory back."""

    def __init__(self, allocate: Callable[[int], Any], on_idle: Callable[[], None]) -> None:
        self._allocate = allocate
        self._on_idle = on_idle
        self._free: list[Any] = []
        self._lent = self._limit = 0
        self._timer: threading.Timer | None = None
        # The garbage collector may return a buffer while its own thread holds this.
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> Array:
        with self._lock:
            fit = next((i for i, memory in enumerate(self._free) if nbytes <= len(memory) <= _roomy(nbytes)), None)
            memory = None if fit is None else self._free.pop(fit)
            size = nbytes if memory is None else len(memory)
            self._lent += size
            self._make_room()
        try:
            memory = memoryview(self._allocate(nbytes)) if memory is None else memory
        except BaseException:
            self._give_back(size, None)
            raise
        array = np.frombuffer(memory, np.uint8)
        weakref.finalize(array, self._give_back, size, memory).atexit = False
        return array[:nbytes]

    def keep_at_most(self, nbytes: int) -> None:
        """What a run will take in all. Free buffers go only as far as they would add to that."""
        with self._lock:
            self._limit = _roomy(nbytes)
            self._make_room()

    def _make_room(self) -> None:
        """The smallest go first, since they are the quickest to pin again."""
        while self._free and self._lent + sum(map(len, self._free)) > self._limit:
            self._free.pop(0)

    def _give_back(self, size: int, memory: Any) -> None:
        with self._lock:
            self._lent -= size
            if memory is not None:
                bisect.insort(self._free, memory, key=len)
            if self._timer:
                self._timer.cancel()
            if not self._lent:
                self._timer = threading.Timer(_IDLE_SECONDS, self._release)
                self._timer.daemon = True
                self._timer.start()

    def _release(self) -> None:
        with self._lock:
            if not self._lent:
                self._free.clear()
                self._on_idle()
