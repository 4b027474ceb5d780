"""Tells whether the process that left an object in a ledger is still at work."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

HEARTBEAT_SECONDS = 20.0
SILENCE_SECONDS = 90.0
"""A process on another host counts as ended when its last heartbeat is this old."""


@functools.cache
def _started(pid: int) -> float:
    return psutil.Process(pid).create_time()


class Process(NamedTuple):
    host: str
    pid: int
    process_started: float

    @classmethod
    def current(cls) -> Process:
        return cls(socket.gethostname(), os.getpid(), _started(os.getpid()))

    @classmethod
    def from_json(cls, document: Any) -> Process:
        return cls(str(document["host"]), int(document["pid"]), float(document["process_started"]))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self, heartbeat: float) -> bool:
        if self.host != socket.gethostname():
            return time.time() - heartbeat < SILENCE_SECONDS
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.process_started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


class Heartbeat:
    """Calls `beat` at intervals on a thread of its own, so that it goes on whatever the caller waits for."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._run, args=(beat,), name="haloconv-heartbeat", daemon=True)
        self._thread.start()

    def _run(self, beat: Callable[[], None]) -> None:
        while not self._stopped.wait(HEARTBEAT_SECONDS):
            # The caller's own writes report a store that keeps failing.
            with contextlib.suppress(OSError):
                beat()

    def stop(self) -> None:
        """No beat is under way when this returns."""
        self._stopped.set()
        self._thread.join()
