"""Lets a GPU worker's Python threads go before tensorstore's.

tensorstore encodes on every core. A Python thread that they put off the CPU may hold the GIL, and then no thread reads
or feeds the GPU until the encoders run dry.
"""

from __future__ import annotations

import contextlib
import os
import threading
from pathlib import Path

_THREADS = Path("/proc/self/task")
_NICER = 10


class Priority:
    def __init__(self) -> None:
        self._count = 0

    def lower_encoders(self) -> None:
        """Call it often, since tensorstore starts threads as it needs them. Only Linux gives threads a nice value."""
        with contextlib.suppress(OSError):
            # Python's own threads come and go, and are no reason to look again.
            if (count := _THREADS.stat().st_nlink - threading.active_count()) == self._count:
                return
            self._count = count
            nice = os.getpriority(os.PRIO_PROCESS, os.getpid()) + _NICER
            for thread in os.listdir(_THREADS):
                with contextlib.suppress(OSError):
                    if (_THREADS / thread / "comm").read_bytes().startswith(b"ts_pool_worker"):
                        os.setpriority(os.PRIO_PROCESS, int(thread), nice)
