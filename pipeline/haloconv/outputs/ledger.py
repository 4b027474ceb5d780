"""The ledger of an unfinished output: which job owns it, and which blocks are durable. docs/formats.md has the format.

Each run writes only a record of its own, whole, so the ledger needs neither renames, appends nor locks.
"""

from __future__ import annotations

import json
import os
import re
import socket
import time
import uuid
from typing import Any, NamedTuple

import psutil

from haloconv.outputs.ranges import Ranges
from haloconv.storage.store import LEDGER, Store, WritableStore
from haloconv_workers.errors import JobError
from haloconv_workers.executor import Tally

VERSION = 1
HEARTBEAT_SECONDS = 20
_SILENCE_SECONDS = 90
"""A run on another host counts as ended when its record is this old."""

Fingerprint = dict[str, str]


def check_version(document: Any, name: str) -> None:
    if document.get("version") != VERSION:
        raise JobError(f"{name} has version {document.get('version')}, from a later haloconv. Upgrade this one.")


class Claim(NamedTuple):
    """Made once by the run that starts a job. The highest generation counts."""

    generation: int
    token: str
    fingerprint: Fingerprint
    grids: list[dict[str, Any]]
    blocks: int
    ready: bool
    """False while an earlier output is being removed."""

    @property
    def key(self) -> str:
        return f"{LEDGER}/claim-{self.generation}.json"

    @property
    def token_key(self) -> str:
        """An object that workers look for before each write."""
        return f"{LEDGER}/token-{self.token}"

    def encode(self) -> bytes:
        return json.dumps({"version": VERSION, **self._asdict()}).encode()


def read_claim(store: Store) -> Claim | None:
    """A claim that can't be read belongs to no job, and only `overwrite` gets past it."""
    numbers = [int(match[1]) for name in store.names(LEDGER) if (match := re.fullmatch(r"claim-(\d+)\.json", name))]
    if not numbers:
        return None
    unknown = Claim(max(numbers), "", {}, [], 0, False)
    for _ in range(10):
        if (content := store.read(unknown.key)) != b"":
            break
        time.sleep(0.1)
    try:
        document = json.loads(content or b"")
        check_version(document, store.label(unknown.key))
        return Claim(**{field: document[field] for field in Claim._fields})
    except (AttributeError, KeyError, UnicodeError, json.JSONDecodeError):
        return None if content is None else unknown


class Progress(NamedTuple):
    """What all the runs of one claim have recorded."""

    done: Ranges
    tally: Tally
    live: list[str]
    """The runs that seem to be going on, in words."""
    updated: float | None


def _is_live(record: dict[str, Any]) -> bool:
    if not record["active"]:
        return False
    if record["host"] != socket.gethostname():
        return bool(time.time() - record["updated"] < _SILENCE_SECONDS)
    try:
        process = psutil.Process(record["pid"])
        return bool(
            abs(process.create_time() - record["process_started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
        )
    except psutil.Error:
        return False


def read_progress(store: Store, claim: Claim) -> Progress:
    """A record that can't be read is left out, and its blocks are computed again."""
    done, clipped, filled, live, times = Ranges(), 0, 0, [], []
    for name in store.names(LEDGER):
        try:
            record = json.loads(store.read(f"{LEDGER}/{name}") or b"") if name.startswith("run-") else {}
            if record["token"] != claim.token:
                continue
            for start, stop in record["done"]:
                done.add(start, min(stop, claim.blocks))
            clipped, filled = clipped + record["clipped"], filled + record["filled"]
            live += [f"process {record['pid']} on {record['host']}"] * _is_live(record)
            times.append(record["updated"])
        except (KeyError, TypeError, ValueError):
            continue
    return Progress(done, Tally(clipped, filled), live, max(times, default=None))


class Record:
    """This run's own part of the ledger."""

    def __init__(self, store: WritableStore, token: str, durable: bool) -> None:
        self.key, self.done, self.tally, self.saved = f"{LEDGER}/run-{uuid.uuid4().hex}.json", Ranges(), Tally(), 0.0
        self._store, self._durable = store, durable
        owner = {"host": socket.gethostname(), "pid": os.getpid(), "process_started": psutil.Process().create_time()}
        self._fixed = {"version": VERSION, "token": token, **owner}

    def add(self, block: int, tally: Tally) -> None:
        """Only for a block whose data is durable."""
        self.done.add(block, block + 1)
        self.tally = Tally(self.tally.clipped + tally.clipped, self.tally.filled + tally.filled)

    def save(self, active: bool = True) -> None:
        self.saved = time.time()
        record = {
            **self._fixed,
            "active": active,
            "updated": self.saved,
            "done": self.done.runs(),
            **self.tally._asdict(),
        }
        self._store.write(self.key, json.dumps(record).encode(), self._durable)

    def discard(self) -> None:
        self._store.remove(self.key)
