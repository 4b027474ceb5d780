"""Tells whether the process that left an object in a ledger is still at work."""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_START_TOLERANCE_SECONDS = 2
"""Two start times of a process id that differ by less than this are those of one process."""
HEARTBEAT_SECONDS = 20.0
"""A process rewrites its objects in the ledger this often, to show that it is alive."""
SILENCE_SECONDS = 90.0
"""A process that can't be looked up counts as ended when its last heartbeat is this old."""


@functools.cache
def _started(pid: int) -> float:
    return psutil.Process(pid).create_time()


def _process_table() -> str:
    """A name for the set of processes that this process can look up by their ids.

    A host name is not enough: containers may share one, and each numbers its processes anew. The user is part of the
    name because a system may hide the processes of other users.
    """
    if sys.platform != "linux":
        return f"user {os.getuid()}"
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"boot {boot}, namespace {os.stat('/proc/self/ns/pid').st_ino}, user {os.getuid()}"


class Process(NamedTuple):
    host: str
    pid: int
    process_started: float
    process_table: str | None
    """The set of processes in which `pid` has its meaning. Ledgers before version 3 don't record it."""

    @classmethod
    def current(cls) -> Process:
        return cls(socket.gethostname(), os.getpid(), _started(os.getpid()), _process_table())

    @classmethod
    def from_json(cls, document: Any) -> Process:
        started = float(document["process_started"])
        return cls(str(document["host"]), int(document["pid"]), started, document.get("process_table"))

    def __str__(self) -> str:
        return f"process {self.pid} on {self.host}"

    def is_alive(self, heartbeat: float) -> bool:
        """True if the process may still be at work. `heartbeat` is the time of its last sign of life."""
        has_our_host_name = self.host == socket.gethostname()
        if has_our_host_name and self.process_table == _process_table():
            return self._exists()
        # With no table on record, finding the process shows that it lives, but not finding it shows nothing.
        if has_our_host_name and self.process_table is None and self._exists():
            return True
        return time.time() - heartbeat < SILENCE_SECONDS

    def _exists(self) -> bool:
        try:
            process = psutil.Process(self.pid)
            # A killed process is a zombie as soon as its first thread has ended, while others may still be writing.
            has_ended = process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1
            return abs(process.create_time() - self.process_started) < _START_TOLERANCE_SECONDS and not has_ended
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
        """Stop the heartbeat. No beat is under way when this returns."""
        self._stopped.set()
        self._thread.join()
