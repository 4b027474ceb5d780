"""Keeps the writes of a run that has lost its output from landing in another job's.

A worker leaves a marker in the ledger, then looks for its claim's token, and only then writes. A run that takes the
output over removes the token, then waits for the markers. Whichever goes second sees the other.
"""

from __future__ import annotations

import contextlib
import json
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

from haloconv.base.documents import parse_json
from haloconv.publishing.liveness import Heartbeat, Process
from haloconv.stores.store import LEDGER, Store, WritableStore, write_failure
from haloconv_workers.core.errors import RunError

_RETRY_SECONDS = 0.5
_POLL_SECONDS = 0.1


def token_key(token: str) -> str:
    return f"{LEDGER}/token-{token}"


def check_token(store: Store, token: str) -> None:
    """Raise RunError unless the claim with this token still holds the output."""
    try:
        if store.size(token_key(token)) is not None:
            return
    except OSError as error:
        raise write_failure(store, error) from error
    raise RunError(
        f"A process on {socket.gethostname()} doesn't find this run's ledger in {store.name}. Either another job has "
        "taken the output over, or the ledger was removed, or the workers don't share the client's file system."
    )


def _remove_marker(store: WritableStore, key: str) -> None:
    """Remove a marker, and keep trying while the store refuses, since a living process's marker holds up other jobs."""
    try:
        store.remove([key])
        # A write that outlasts the publishing is the last thing in the ledger's folder.
        store.remove_folder_if_empty(LEDGER)
    except OSError:
        retry = threading.Timer(_RETRY_SECONDS, _remove_marker, (store, key))
        retry.daemon = True
        retry.start()


class Fence:
    """One process's writes under one claim. Writes that overlap in time share a marker."""

    def __init__(self, store: WritableStore, token: str) -> None:
        self._store = store
        self._token = token
        self._lock = threading.Lock()
        self._writes = 0
        self._marker = contextlib.ExitStack()

    def _leave_marker(self) -> contextlib.ExitStack:
        """Write a marker into the ledger. Closing the returned stack removes the marker."""
        store = self._store
        key = f"{LEDGER}/writer-{uuid.uuid4().hex}.json"

        def mark() -> None:
            marker = {"token": self._token, **Process.current()._asdict(), "updated": time.time()}
            store.write(key, json.dumps(marker).encode(), False)

        with contextlib.ExitStack() as stack:
            stack.callback(_remove_marker, store, key)
            mark()
            stack.callback(Heartbeat(mark).stop)
            return stack.pop_all()

    @contextlib.contextmanager
    def _marked(self) -> Iterator[None]:
        with self._lock:
            if not self._writes:
                self._marker = self._leave_marker()
            self._writes += 1
        try:
            yield
        finally:
            with self._lock:
                self._writes -= 1
                if not self._writes:
                    self._marker.close()

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        """The context for every change to an output's data. Raises RunError, also for an OSError within it."""
        try:
            with self._marked():
                check_token(self._store, self._token)
                yield
        except OSError as error:
            raise write_failure(self._store, error) from error


class WriteMarker(NamedTuple):
    """A write that is under way."""

    key: str
    token: str
    process: Process


def live_writers(store: Store) -> list[WriteMarker]:
    writers = []
    for key in (f"{LEDGER}/{name}" for name in store.names(LEDGER) if name.startswith("writer-")):
        with contextlib.suppress(KeyError, OverflowError, TypeError, ValueError):
            marker = parse_json(store.read(key) or b"")
            process = Process.from_json(marker)
            if process.is_alive(marker["updated"]):
                writers.append(WriteMarker(key, marker["token"], process))
    return writers


def wait_for_writers(
    store: Store, own_token: str | None, seconds: float, tick: Callable[[], None]
) -> WriteMarker | None:
    """Wait for the writes of other claims to end. Returns one that has not ended in time."""
    deadline = time.monotonic() + seconds
    while others := [writer for writer in live_writers(store) if writer.token != own_token]:
        if time.monotonic() > deadline:
            return others[0]
        tick()
        time.sleep(_POLL_SECONDS)
    return None
