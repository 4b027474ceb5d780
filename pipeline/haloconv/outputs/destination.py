"""What lies at the output path, and whether a job may write there. Nothing here changes anything."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal, NamedTuple

from haloconv.job.fields import is_url
from haloconv.job.model import Job
from haloconv.outputs import ledger
from haloconv.outputs.ledger import Claim, Fingerprint
from haloconv.outputs.product import PROVENANCE
from haloconv.storage.folder import Folder
from haloconv.storage.nodes import Node, read_node
from haloconv.storage.remote import Remote
from haloconv.storage.store import LEDGER, METADATA, Store, WritableStore
from haloconv_workers.errors import JobError

Action = Literal["start", "resume", "replace", "nothing"]

_CLUTTER = re.compile(r"\.DS_Store|Thumbs\.db|desktop\.ini|\._.*|\.nfs\w+")
_CHUNK = re.compile(r"(c|(c\.)?\d+(\.\d+)*)(\.__lock|\.\w+\.partial)?")


def open_output(job: Job) -> WritableStore:
    path, place = job.output.path, job.place("output")
    if is_url(path):
        store = Remote(path, job.output.storage_options)
        if store.is_web:
            raise JobError(
                f"{place}: {store.name} is on a web server, which can only be read. Use a path, s3:// or gs://."
            )
        return store
    folder = Folder(path)
    if not os.path.isdir(nearest := folder.nearest_existing()):
        raise JobError(
            f"{place}: {nearest} is a file or a broken link, and the output must be a folder. Choose another path."
        )
    if path.lower().endswith((".zip", ".tif", ".tiff", ".h5", ".hdf5", ".fits", ".npy", ".nc")):
        raise JobError(
            f"{place}: the output is a Zarr folder, which {os.path.basename(path)} would belie. End it in .zarr."
        )
    return folder


def _contains(outer: str, inner: str) -> bool:
    if is_url(outer) or is_url(inner):
        outer, inner = (re.sub("/+", "/", url).replace("gcs:", "gs:", 1).rstrip("/") for url in (outer, inner))
        return f"{inner}/".startswith(f"{outer}/")
    # Comparing the folders themselves also sees through bind mounts, and file systems that ignore case.
    real = Path(os.path.realpath(inner))
    above = [path for path in (real, *real.parents, *Path(inner).parents) if path.exists()]
    return os.path.exists(outer) and any(os.path.samefile(outer, path) for path in above)


def check_apart(job: Job, store: Store, sources: Iterable[tuple[str, str]]) -> None:
    """Refuse an output that is, holds or lies in anything the job reads. Each source is its role and its path."""
    for role, path in sources:
        if _contains(store.name, path) or _contains(path, store.name):
            raise JobError(f"{job.place('output')}: {store.name} overlaps {role}, {path}. Choose a path apart from it.")


class State(NamedTuple):
    published: Node | None
    claim: Claim | None
    stranger: str | None
    """A name there that is part of neither a Zarr store nor an unfinished output."""

    @property
    def provenance(self) -> dict[str, Any]:
        found = self.published and self.published.attributes.get(PROVENANCE)
        return found if isinstance(found, dict) else {}

    def holds(self, fingerprint: Fingerprint) -> bool:
        """Whether it is this job's finished output."""
        return self.provenance.get("fingerprint") == fingerprint


def _belongs(store: Store, root: Node | None, name: str) -> bool:
    if name == LEDGER or _CLUTTER.fullmatch(name):
        return True
    if root is None or name in METADATA:
        return root is not None
    if root.is_array:
        return _CHUNK.fullmatch(name) is not None
    # Some writers leave a plate's rows, and the OME folder, without metadata of their own.
    return name == "OME" or any(
        read_node(store, key) for key in (name, *(f"{name}/{n}" for n in store.names(name)[:3]))
    )


def _look(store: Store) -> State:
    names = store.names()
    try:
        root = read_node(store)
        claim = ledger.read_claim(store)
    except JobError:
        if LEDGER in names:
            raise
        return State(None, None, next(name for name in names if name in METADATA))
    return State(
        root, claim, None if claim and not root else next((n for n in names if not _belongs(store, root, n)), None)
    )


@contextlib.contextmanager
def looking_at(store: Store, place: str) -> Iterator[None]:
    """Blame `place` if the store can't be read."""
    try:
        yield
    except OSError as error:
        raise JobError(f"{place}: can't look at {store.name}: {error.strerror}. Check its access.") from error


def inspect(store: Store) -> State:
    state = _look(store)
    # Another run may have published, and removed its ledger, between two of those reads.
    state = _look(store) if state.stranger else state
    if state.provenance:
        ledger.check_version(state.provenance, f"The provenance of {store.name}")
    return state


def _difference(found: Any, fingerprint: Fingerprint) -> str:
    parts = [part for part in fingerprint if isinstance(found, dict) and found and found.get(part) != fingerprint[part]]
    words = {"steps": "its steps or weights", "input": "its input", "output": "its output settings"}
    return f", which differs in {' and '.join(words[part] for part in parts)}" if parts else ""


def decide(job: Job, store: Store, state: State, fingerprint: Fingerprint, shared: bool) -> Action:
    """`shared` is for the parts of a job array, which never wipe their own job's finished output."""
    place, claim, overwrite = f"{job.place('output')}: {store.name}", state.claim, job.output.overwrite
    if state.holds(fingerprint) and (shared or not overwrite):
        return "nothing"
    if state.stranger:
        raise JobError(
            f"{place} holds {state.stranger}, which is part of neither a Zarr store nor an unfinished haloconv "
            "output. Even overwrite won't remove it: choose another path."
        )
    if claim and claim.fingerprint == fingerprint and not state.published:
        return "resume"
    if not claim and not state.published:
        return "start"
    if not overwrite:
        found = state.provenance.get("fingerprint") if state.published else claim and claim.fingerprint
        what = "an unfinished output" if not state.published else "a finished output" if state.provenance else None
        what = f"{what} of another job{_difference(found, fingerprint)}" if what else "a Zarr store"
        raise JobError(f"{place} already holds {what}. Choose another path, or set output.overwrite to replace it.")
    if claim and claim.fingerprint != fingerprint and (live := ledger.read_progress(store, claim).live):
        raise JobError(f"{place} is being written by another job ({live[0]}). Stop that first, or choose another path.")
    return "replace"
