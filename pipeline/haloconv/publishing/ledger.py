"""The ledger of an unfinished output: which job owns it, and which blocks are durable. docs/ledger.md has the format.

Each run writes only a record of its own, whole, so the ledger needs neither renames, appends nor locks.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
import os
import posixpath
import re
import threading
import time
import uuid
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from haloconv.base import limits
from haloconv.base.documents import check_version, parse_json
from haloconv.base.json_checks import of_type, whole_number, whole_numbers
from haloconv.base.version import release_number
from haloconv.inputs.inventory import InputState
from haloconv.publishing import fence, migration
from haloconv.publishing.fingerprint import Fingerprint
from haloconv.publishing.liveness import SILENCE_SECONDS, Heartbeat, Process
from haloconv.publishing.ranges import Ranges
from haloconv.steps.deconvolution.auto import Choices, choices_as_json, choices_from_json
from haloconv.stores.folder import Folder
from haloconv.stores.store import LEDGER, Store, WritableStore, batched, join
from haloconv_workers.core.errors import JobError, RunError
from haloconv_workers.core.region import ceil_div
from haloconv_workers.executor import Tally

VERSION = 3
VALUES = f"{LEDGER}/values"
"""The folder of the hidden arrays, in which a pass stores a value for later passes."""
VALUE_KEY_DIGITS = 16
DRAFT_SUFFIX = re.compile(r"(\.__lock|\.\w+\.partial)$")
"""The suffixes of the files that tensorstore and zarr-python leave when they are killed."""
_VALUE_CHUNK = re.compile(rf"{re.escape(VALUES)}/[0-9a-f]{{{VALUE_KEY_DIGITS}}}/c(/\d+)*({DRAFT_SUFFIX.pattern})?")
_OWN_NAME = re.compile(
    r"claim-\d+\.json|(token|export)-[0-9a-f]{32}|(run|writer|members)-[0-9a-f]{32}\.json|draft-[0-9a-f]{32}(-\d+)?"
    r"|signpost\.json"
)

_DAMAGE = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""The errors that reading a damaged document raises."""
_EMPTY_CLAIM_READS = 10
"""How often an empty claim is read before it counts as damaged. Its run may still be writing it."""
_EMPTY_CLAIM_PAUSE_SECONDS = 0.1
KEYS_PER_REQUEST = 1000
"""The most objects that one request to a store removes."""
_LARGEST = 1 << 62
"""A count or a block number above this shows that its document is damaged."""
_LATEST_TIME = 1 << 35
"""A time above this, in seconds since 1970, shows that its document is damaged."""
_TOKEN = re.compile(r"[0-9a-f]{32}")
_PAUSE_FACTOR = 20
"""A record is saved again after this multiple of the time that saving it took, or after `_LONGEST_PAUSE_SECONDS`."""
_LONGEST_PAUSE_SECONDS = 2.0

Arrays = frozenset[tuple[str, int]]
"""Zarr arrays, each by its key and its number of dimensions."""

_open_records: set[str] = set()
"""The keys of this process's live records. A run that ended on a full disk could not say so in the ledger."""


def _ranges(runs: Any) -> Ranges:
    # In rising order, each run is added at the end.
    return Ranges(sorted(whole_numbers(run, 0, _LARGEST) for run in of_type(runs, list)))


def _token(value: Any) -> str:
    if not _TOKEN.fullmatch(value):
        raise ValueError("not a token")
    return str(value)


def _count_blocks(grid: Any) -> int:
    shape, block, brick = (whole_numbers(grid[key], 1, _LARGEST) for key in ("shape", "block", "brick"))
    if not len(shape) == len(block) == len(brick) <= limits.AXES + 1:
        raise ValueError("a grid's shape, block and brick differ in length")
    return math.prod(map(ceil_div, shape, block))


class Claim(NamedTuple):
    """A claim says which job owns an output. The job's first run makes it, and the highest generation counts."""

    generation: int
    token: str
    fingerprint: Fingerprint
    """The job's fingerprint. It is empty if the claim is damaged."""
    grids: list[dict[str, Any]]
    """The block grid of each pass, as JSON."""
    blocks: int
    ready: bool
    """False while an earlier output is being removed."""
    input: InputState | None = None
    """The state of the job's input, or None if the claim is damaged."""
    arrays: Arrays | None = None
    """The arrays whose chunks may lie in the output with no metadata."""
    earlier: Mapping[str, Ranges] = MappingProxyType({})
    """The tokens of this job's claims from before its input changed, each with the blocks that no longer count."""
    iterations: Choices = ()
    """The counts that `iterations: auto` chose. Every block of the claim is computed with them."""

    @property
    def key(self) -> str:
        return f"{LEDGER}/claim-{self.generation}.json"

    def with_further_grids(self, grids: list[dict[str, Any]]) -> Claim:
        """The claim with the grids of the passes that it lacks. Before 0.3.0, a GeoTIFF's overviews had no passes."""
        further = grids[len(self.grids) :]
        return self._replace(grids=self.grids + further, blocks=self.blocks + sum(map(_count_blocks, further)))

    def encode(self) -> bytes:
        document = {
            "version": VERSION,
            **self._asdict(),
            "input": self.input and self.input._asdict(),
            "arrays": sorted(self.arrays or ()),
            "earlier": {token: stale.runs() for token, stale in self.earlier.items()},
            "iterations": choices_as_json(self.iterations),
        }
        return json.dumps(document).encode()

    @classmethod
    def from_json(cls, document: Any) -> Claim:
        fingerprint = of_type(document["fingerprint"], dict)
        release_number(fingerprint["release"])
        grids = of_type(document["grids"], list)
        blocks = whole_number(document["blocks"], 0, _LARGEST)
        if blocks != sum(map(_count_blocks, grids)):
            raise ValueError("the grids have another number of blocks")
        arrays = document["arrays"]
        return cls(
            whole_number(document["generation"], 0, _LARGEST),
            _token(document["token"]),
            fingerprint,
            grids,
            blocks,
            of_type(document["ready"], bool),
            InputState.from_json(document["input"]),
            None if arrays is None else frozenset((of_type(key, str), of_type(ndim, int)) for key, ndim in arrays),
            {_token(token): _ranges(stale) for token, stale in document["earlier"].items()},
            choices_from_json(document.get("iterations", [])),
        )


def read_claim(store: Store) -> Claim | None:
    """The latest claim, if any. One that can't be read belongs to no job, and only `overwrite` gets past it."""
    numbers = [int(match[1]) for name in store.names(LEDGER) if (match := re.fullmatch(r"claim-(\d+)\.json", name))]
    if not numbers:
        return None
    unknown = Claim(max(numbers), "", {}, [], 0, False)
    for _ in range(_EMPTY_CLAIM_READS):
        if (content := store.read(unknown.key)) != b"":
            break
        time.sleep(_EMPTY_CLAIM_PAUSE_SECONDS)
    try:
        document = parse_json(content or b"")
        check_version(document, store.label(unknown.key), VERSION)
        claim = Claim.from_json(migration.upgraded_claim(document))
    except JobError:
        raise
    except _DAMAGE:
        return None if content is None else unknown
    return claim if claim.generation == unknown.generation else unknown


class Record(NamedTuple):
    """A record holds the blocks that one run has finished."""

    key: str
    token: str
    process: Process
    active: bool
    """False once the run has ended in an orderly way."""
    updated: float
    done: Ranges
    tally: Tally
    left_out: Mapping[int, int] | None
    """By stage, how many objects of its blocks hold only the fill value and aren't stored. None if unknown."""
    input_failed: bool
    """True if the run stopped on input that was damaged or missing."""

    @classmethod
    def from_json(cls, key: str, document: Any) -> Record:
        left_out = document["left_out"]
        if not 0 <= document["updated"] < _LATEST_TIME:
            raise ValueError("the time of the record is out of range")
        return cls(
            key,
            _token(document["token"]),
            Process.from_json(document),
            of_type(document["active"], bool),
            float(document["updated"]),
            _ranges(document["done"]),
            Tally(*(whole_number(document[count], 0, _LARGEST) for count in ("clipped", "filled"))),
            None if left_out is None else {int(stage): of_type(count, int) for stage, count in left_out.items()},
            of_type(document["input_failed"], bool),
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
    """The records of all the runs of one job."""

    claim: Claim
    records: list[Record]

    def valid(self, record: Record) -> Ranges:
        """A record's blocks, less those whose input has changed since."""
        return record.done - self.claim.earlier.get(record.token, Ranges())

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
        """The processes of the runs that are still working under this claim."""
        return [record.process for record in self.records if record.token == self.claim.token and record.is_live]

    @property
    def input_failed(self) -> bool:
        return any(record.input_failed for record in self.records if record.token == self.claim.token)

    @property
    def began(self) -> float | None:
        """The time at which the process of the first run started."""
        return min((record.process.process_started for record in self.records), default=None)

    @property
    def updated(self) -> float | None:
        return max((record.updated for record in self.records), default=None)


def read_progress(store: Store, claim: Claim) -> Progress:
    """Read a claim's records. A record that can't be read is left out, and its blocks are computed again."""
    records = []
    for key in (f"{LEDGER}/{name}" for name in store.names(LEDGER) if name.startswith("run-")):
        with contextlib.suppress(*_DAMAGE):
            record = Record.from_json(key, migration.upgraded_record(parse_json(store.read(key) or b"")))
            if record.token == claim.token or record.token in claim.earlier:
                records.append(record._replace(done=record.done.within(range(claim.blocks))))
    return Progress(claim, records)


def own_keys(store: Store, prefix: str = "") -> list[str]:
    """The keys of the ledger's objects whose names have this prefix. Other files in its folder are left out."""
    return [f"{LEDGER}/{name}" for name in store.names(LEDGER) if name.startswith(prefix) and _OWN_NAME.fullmatch(name)]


def remove_hidden_arrays(store: WritableStore) -> None:
    """Remove the chunks of the hidden arrays. Raises OSError, or RunError if some stay."""
    if posixpath.basename(VALUES) not in store.names(LEDGER):
        return

    def chunk_keys() -> Iterator[str]:
        keys = (join(VALUES, entry.key) for entry in store.walk(VALUES) if not entry.is_link)
        return filter(_VALUE_CHUNK.fullmatch, keys)

    folder = store.local_path(VALUES)
    if folder and os.path.islink(folder):
        raise RunError(f"{folder} is a link, and haloconv removes nothing behind a link.", "Remove the link.")
    for keys in batched(chunk_keys(), KEYS_PER_REQUEST):
        store.remove(keys)
    if left := next(chunk_keys(), None):
        raise not_removed(store, left)
    if folder:
        Folder(folder).remove_empty_folders()
        store.remove_folder_if_empty(VALUES)


def not_removed(store: Store, key: str) -> RunError:
    return RunError(
        f"{store.label(key)} is still there after it was removed.", "Allow deleting, or choose another path."
    )


def remove_ledger(store: WritableStore) -> None:
    """Remove the ledger. The markers of writes in progress stay, so that a later job waits for those writes."""
    store.remove(own_keys(store, "token-"))
    # The output is finished by now, and the next claim removes any hidden arrays that stay.
    with contextlib.suppress(RunError):
        remove_hidden_arrays(store)
    kept = {writer.key for writer in fence.live_writers(store)}
    store.remove([key for key in own_keys(store) if key not in kept])
    store.remove_folder_if_empty(LEDGER)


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
        """Record a block. Its data must be durable already."""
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
            self._next_due = now + min(_LONGEST_PAUSE_SECONDS, _PAUSE_FACTOR * (now - start))

    def save_if_new(self, wait: bool = False) -> None:
        """Save anything new. If the store takes no other write just yet, that is done only with `wait`."""
        if self._unsaved and (wait or time.monotonic() >= self._next_write):
            self.save()

    def save_if_due(self) -> None:
        """Save anything new, with pauses that keep saving to a small share of the caller's time on a busy disk."""
        if time.monotonic() >= self._next_due:
            self.save_if_new()

    def close(self) -> None:
        """Stop counting the run as live. A last `save` tells other processes."""
        self._heartbeat.stop()
        _open_records.discard(self.key)
