"""Adds up where a thread's time goes."""

from __future__ import annotations

import collections
import time


class Stopwatch:
    """The seconds that one thread has spent on each activity."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = collections.defaultdict(float)
        self._last = time.perf_counter()

    def lap(self, activity: str) -> None:
        """Charge the time since the last lap to an activity, such as reading."""
        now = time.perf_counter()
        self.seconds[activity] += now - self._last
        self._last = now
