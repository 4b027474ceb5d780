"""Pinned host memory that outlives a run for a while, since pinning a gigabyte stalls the GPU for about a second."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from haloconv_workers.layout import Array

_IDLE_SECONDS = 30


class PinnedPool:
    """Unlike CuPy's, it doesn't round sizes up to a power of two, and it gives memory back."""

    def __init__(self, allocate: Callable[[int], Any], on_idle: Callable[[], None]) -> None:
        self._allocate, self._on_idle = allocate, on_idle
        self._free: list[Any] = []
        self._lent = 0
        self._timer: threading.Timer | None = None
        # The garbage collector may return a buffer while its own thread holds this.
        self._lock = threading.RLock()

    def take(self, nbytes: int) -> Array:
        with self._lock:
            self._lent += 1
            self._free.sort(key=len)
            fit = next((i for i, memory in enumerate(self._free) if nbytes <= len(memory) <= 4 * nbytes), None)
            memory = None if fit is None else self._free.pop(fit)
            # New memory takes the place of as much old memory, so the total never exceeds one run's.
            room = 0 if memory is None else nbytes
            while self._free and room < nbytes:
                room += len(self._free.pop(0))
        try:
            memory = memoryview(self._allocate(nbytes)) if memory is None else memory
        except BaseException:
            self._give_back(None)
            raise
        array = np.frombuffer(memory, np.uint8)
        weakref.finalize(array, self._give_back, memory).atexit = False
        return array[:nbytes]

    def keep_at_most(self, nbytes: int) -> None:
        with self._lock:
            self._free.sort(key=len)
            while sum(map(len, self._free)) > nbytes:
                self._free.pop()

    def _give_back(self, memory: Any) -> None:
        with self._lock:
            self._lent -= 1
            self._free += [] if memory is None else [memory]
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
