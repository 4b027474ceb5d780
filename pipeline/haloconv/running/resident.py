"""Watches a worker's resident memory during a run."""

from __future__ import annotations

import ctypes

import psutil


class Resident:
    """glibc keeps freed memory for reuse, also that of earlier runs. Beyond the plan's figure it must give it back."""

    def __init__(self, planned: int) -> None:
        self._planned, self._process = planned, psutil.Process()
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
        self.peak = 0
        self._look()

    def _look(self) -> int:
        size = int(self._process.memory_info().rss)
        if size > self._planned:
            self._trim(ctypes.c_size_t(0))
        return size

    def note(self) -> None:
        self.peak = max(self.peak, self._look())
