"""Keeps the writes of a run that has lost its output from landing in another job's.

A worker leaves a marker in the ledger, then looks for its claim's token, and only then writes. A run that takes the
output over removes the token, then waits for the markers. Whichever goes second sees the other.
"""

from __future__ import annotations

import contextlib
import json
import socket
import time
import uuid
from collections.abc import Callable, Iterator
from typing import NamedTuple

from haloconv.outputs.liveness import Heartbeat, Process
from haloconv.stores.store import LEDGER, Store, WritableStore, write_failure
from haloconv_workers.core.errors import RunError


def token_key(token: str) -> str:
    return f"{LEDGER}/token-{token}"


def check_token(store: Store, token: str) -> None:
    """Raises RunError unless the claim with this token still holds the output."""
    try:
        if store.size(token_key(token)) is not None:
            return
    except OSError as error:
        raise write_failure(store, error) from error
    raise RunError(
        f"A process on {socket.gethostname()} doesn't find this run's ledger in {store.name}. Either another job has "
        "taken the output over, or the ledger was removed, or the workers don't share the client's file system."
    )


@contextlib.contextmanager
def writing(store: WritableStore, token: str) -> Iterator[None]:
    """Every change to an output's data is made within this. Raises RunError, also for an OSError within."""
    key = f"{LEDGER}/writer-{uuid.uuid4().hex}.json"

    def mark() -> None:
        marker = {"token": token, **Process.current()._asdict(), "updated": time.time()}
        store.write(key, json.dumps(marker).encode(), False)

    try:
        with contextlib.ExitStack() as stack:
            # A write that outlasts the publishing is the last thing in the ledger's folder.
            stack.callback(store.remove_folder_if_empty, LEDGER)
            stack.callback(store.remove, [key])
            mark()
            stack.callback(Heartbeat(mark).stop)
            check_token(store, token)
            yield
    except OSError as error:
        raise write_failure(store, error) from error


class WriteMarker(NamedTuple):
    """A write that is under way."""

    key: str
    token: str
    process: Process


def live_writers(store: Store) -> list[WriteMarker]:
    writers = []
    for key in (f"{LEDGER}/{name}" for name in store.names(LEDGER) if name.startswith("writer-")):
        with contextlib.suppress(KeyError, TypeError, ValueError):
            marker = json.loads(store.read(key) or b"")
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
        time.sleep(0.1)
    return None
