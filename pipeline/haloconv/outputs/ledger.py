"""The ledger of an unfinished output: which job owns it, and which blocks are durable. docs/safety.md has the format.

Each run writes only a record of its own, whole, so the ledger needs neither renames, appends nor locks.
"""

from __future__ import annotations

import collections
import contextlib
import json
import re
import threading
import time
import uuid
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from haloconv.inputs.inventory import InputState
from haloconv.outputs import fence
from haloconv.outputs.liveness import SILENCE_SECONDS, Heartbeat, Process
from haloconv.outputs.ranges import Ranges
from haloconv.stores.store import LEDGER, Store, WritableStore
from haloconv_workers.core.errors import JobError
from haloconv_workers.executor import Tally

VERSION = 2
_OWN_NAME = re.compile(
    r"claim-\d+\.json|(token|export)-[0-9a-f]{32}|(run|writer|members)-[0-9a-f]{32}\.json|draft-[0-9a-f]{32}(-\d+)?"
)

Fingerprint = dict[str, str]
Arrays = frozenset[tuple[str, int]]
"""Zarr arrays, each by its key and its number of dimensions."""

_open_records: set[str] = set()
"""The records of this process's runs. One that ended on a full disk could not say so in the ledger."""


def check_version(document: Any, name: str, newest: int) -> None:
    if document.get("version") not in range(1, newest + 1):
        raise JobError(f"{name} has version {document.get('version')}, from a later haloconv. Upgrade this one.")


class Claim(NamedTuple):
    """Made by the run that starts a job. The highest generation counts. Version 1 has no key after `ready`."""

    generation: int
    token: str
    fingerprint: Fingerprint
    grids: list[dict[str, Any]]
    blocks: int
    ready: bool
    """False while an earlier output is being removed."""
    weights: str | None = None
    input: InputState | None = None
    arrays: Arrays | None = None
    """The arrays whose chunks may lie in the output with no metadata."""
    earlier: Mapping[str, Ranges] = MappingProxyType({})
    """The tokens of this job's claims from before its input changed, each with the blocks that no longer count."""

    @property
    def key(self) -> str:
        return f"{LEDGER}/claim-{self.generation}.json"

    def encode(self) -> bytes:
        document = {
            "version": VERSION,
            **self._asdict(),
            "input": self.input and self.input._asdict(),
            "arrays": sorted(self.arrays or ()),
            "earlier": {token: stale.runs() for token, stale in self.earlier.items()},
        }
        return json.dumps(document).encode()

    @classmethod
    def from_json(cls, document: Any) -> Claim:
        claim = cls(*(document[field] for field in cls._fields[:6]))
        if document["version"] == 1:
            return claim
        return claim._replace(
            weights=document["weights"],
            input=InputState.from_json(document["input"]),
            arrays=frozenset((key, ndim) for key, ndim in document["arrays"]),
            earlier={token: Ranges(stale) for token, stale in document["earlier"].items()},
        )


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
        check_version(document, store.label(unknown.key), VERSION)
        return Claim.from_json(document)
    except JobError:
        raise
    except (AttributeError, KeyError, TypeError, ValueError):
        return None if content is None else unknown


class Record(NamedTuple):
    """What one run has done."""

    key: str
    token: str
    process: Process
    active: bool
    updated: float
    done: Ranges
    tally: Tally
    left_out: Mapping[int, int] | None
    """By stage, how many objects of its blocks hold only the fill value and aren't stored. Version 1 doesn't say."""
    input_failed: bool
    """Whether it stopped on input that was damaged or missing."""

    @classmethod
    def from_json(cls, key: str, document: Any) -> Record:
        left_out = document.get("left_out")
        return cls(
            key,
            document["token"],
            Process.from_json(document),
            document["active"],
            float(document["updated"]),
            Ranges(document["done"]),
            Tally(int(document["clipped"]), int(document["filled"])),
            None if left_out is None else {int(stage): count for stage, count in left_out.items()},
            document.get("input_failed", False),
        )

    def encode(self) -> bytes:
        document = {
            "version": VERSION,
            "token": self.token,
            **self.process._asdict(),
            "active": self.active,
            "updated": self.updated,
            "done": self.done.runs(),
            **self.tally._asdict(),
            "left_out": self.left_out,
            "input_failed": self.input_failed,
        }
        return json.dumps(document).encode()

    @property
    def is_live(self) -> bool:
        if self.process == Process.current():
            return self.key in _open_records
        return self.active and time.time() - self.updated < SILENCE_SECONDS and self.process.is_alive(self.updated)


class Progress(NamedTuple):
    """What all the runs of one job have recorded."""

    claim: Claim
    records: list[Record]

    def valid(self, record: Record) -> Ranges:
        """A record's blocks, less those whose input has changed since."""
        return record.done.within(range(self.claim.blocks)) - self.claim.earlier.get(record.token, Ranges())

    @property
    def done(self) -> Ranges:
        return Ranges(sorted(run for record in self.records for run in self.valid(record).runs()))

    @property
    def tallied(self) -> Ranges:
        """The blocks that are counted in `tally`, and must not be counted again."""
        return Ranges(sorted(run for record in self.records for run in record.done.runs()))

    @property
    def tally(self) -> Tally:
        return Tally(*map(sum, zip(*(record.tally for record in self.records))))

    @property
    def live(self) -> list[Process]:
        return [record.process for record in self.records if record.token == self.claim.token and record.is_live]

    @property
    def input_failed(self) -> bool:
        return any(record.input_failed for record in self.records if record.token == self.claim.token)

    @property
    def updated(self) -> float | None:
        return max((record.updated for record in self.records), default=None)


def read_progress(store: Store, claim: Claim) -> Progress:
    """A record that can't be read is left out, and its blocks are computed again."""
    records = []
    for key in (f"{LEDGER}/{name}" for name in store.names(LEDGER) if name.startswith("run-")):
        with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError):
            record = Record.from_json(key, json.loads(store.read(key) or b""))
            if record.token == claim.token or record.token in claim.earlier:
                records.append(record)
    return Progress(claim, records)


def own_keys(store: Store, prefix: str = "") -> list[str]:
    """The ledger's objects whose names start so. Anything else in its folder is not ours."""
    return [f"{LEDGER}/{name}" for name in store.names(LEDGER) if name.startswith(prefix) and _OWN_NAME.fullmatch(name)]


def remove_ledger(store: WritableStore) -> None:
    """Remove all but the markers of writes that are under way, so that a later job waits for them."""
    store.remove(own_keys(store, "token-"))
    kept = {writer.key for writer in fence.live_writers(store)}
    store.remove([key for key in own_keys(store) if key not in kept])
    store.remove_folder_if_empty(LEDGER)


_PAUSE_A_WRITE = 20
"""A record is saved again after so many times as long as saving it took, or after `_LONGEST_PAUSE` seconds."""
_LONGEST_PAUSE = 2.0


class Recorder:
    """Keeps this run's record in the ledger, and its heartbeat going. Its methods raise OSError."""

    def __init__(self, store: WritableStore, token: str, durable: bool) -> None:
        self.key = f"{LEDGER}/run-{uuid.uuid4().hex}.json"
        self.tally = Tally()
        self.input_failed = False
        self._store = store
        self._token = token
        self._durable = durable
        self._done = Ranges()
        self._left_out: collections.Counter[int] = collections.Counter()
        self._unsaved = True
        self._next_write = 0.0
        self._next_due = 0.0
        self._lock = threading.RLock()
        _open_records.add(self.key)
        self._heartbeat = Heartbeat(self.save)

    def add(self, block: int, stage: int, tally: Tally, left_out: int) -> None:
        """Only for a block whose data is durable."""
        with self._lock:
            if block not in self._done:
                self._done.add(block, block + 1)
                self._left_out[stage] += left_out
                self.tally = Tally(self.tally.clipped + tally.clipped, self.tally.filled + tally.filled)
                self._unsaved = True

    @property
    def record(self) -> Record:
        active = self.key in _open_records
        done = Ranges(self._done.runs())
        details = self.tally, dict(self._left_out), self.input_failed
        return Record(self.key, self._token, Process.current(), active, time.time(), done, *details)

    def save(self) -> None:
        with self._lock:
            time.sleep(max(0, self._next_write - time.monotonic()))
            start = time.monotonic()
            self._store.write(self.key, self.record.encode(), self._durable)
            self._unsaved = False
            now = time.monotonic()
            self._next_write = now + self._store.rewrite_seconds
            self._next_due = now + min(_LONGEST_PAUSE, _PAUSE_A_WRITE * (now - start))

    def save_if_new(self) -> None:
        """If there is anything new, and the store takes another write without a wait."""
        if self._unsaved and time.monotonic() >= self._next_write:
            self.save()

    def save_if_due(self) -> None:
        """The same with pauses, so that saving takes a small share of the caller's time even on a busy disk."""
        if time.monotonic() >= self._next_due:
            self.save_if_new()

    def close(self) -> None:
        """The run no longer counts as live. A last `save` tells other processes."""
        self._heartbeat.stop()
        _open_records.discard(self.key)
