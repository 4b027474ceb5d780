"""Watches what a worker holds during a run, on the host and on its GPU."""

from __future__ import annotations

import contextlib
import ctypes
import re
from pathlib import Path

import psutil

from haloconv_workers.core.runtime import Runtime


def _high_water() -> int:
    """The process's peak resident size, or 0 where Linux doesn't say. getrusage would count the parent's too."""
    with contextlib.suppress(OSError, IndexError):
        return 1024 * int(re.findall(rb"VmHWM:\s*(\d+)", Path("/proc/self/status").read_bytes())[0])
    return 0


class MemoryMonitor:
    """Records a worker's peak memory. Beyond `allowed` bytes, it makes glibc return freed memory to the system."""

    def __init__(self, runtime: Runtime, allowed: int) -> None:
        self._runtime = runtime
        self._allowed = allowed
        self._process = psutil.Process()
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: 0)
        self.host_peak = 0
        self.device_peak = 0
        self._earlier = _high_water()
        self._resident_bytes()

    def _resident_bytes(self) -> int:
        size = int(self._process.memory_info().rss)
        if size > self._allowed:
            self._trim(ctypes.c_size_t(0))
        return size

    def note(self) -> None:
        """Update the peaks. A peak between two calls is seen only if it is the process's highest so far."""
        highest = _high_water()
        self.host_peak = max(self.host_peak, self._resident_bytes(), (highest if highest > self._earlier else 0))
        self.device_peak = max(self.device_peak, self._runtime.reserved_bytes())
