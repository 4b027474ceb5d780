"""Finds out what lies at the output path, and whether a job may write there. Nothing here changes anything."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from haloconv.array_io.zarr.nodes import ZarrNode, read_node
from haloconv.base.urls import is_url
from haloconv.inputs.model.reads import Read
from haloconv.job.model import Job
from haloconv.outputs.formats.table import SUFFIXES, is_named_for_unwritten_format
from haloconv.outputs.provenance import PROVENANCE, check_provenance
from haloconv.publishing import contents, ledger
from haloconv.publishing.hidden_store import hidden_path, hidden_store
from haloconv.publishing.identity import Comparison, Identity
from haloconv.publishing.ledger import Arrays, Claim
from haloconv.publishing.overlap import check_links, check_replaceable
from haloconv.publishing.wholeness import added_arrays, damage_refusal, store_damage
from haloconv.steps.deconvolution.auto import Choices
from haloconv.stores.folder import Folder
from haloconv.stores.remote import Remote
from haloconv.stores.store import LEDGER, METADATA, Store, WritableStore
from haloconv_workers.core.errors import JobError, located

Action = Literal["start", "resume", "replace", "nothing"]

_MOVE_IT_AWAY = "Even overwrite won't remove it: move it away, or choose another path."
_QUICK_LOOK = 20_000
"""The number of objects that a plan looks at, of an earlier output and of each source."""


def _check_suffix(where: str, store: Store) -> None:
    """Refuse a name that promises a format other than Zarr, unless a store is there already."""
    if not is_named_for_unwritten_format(store.name):
        return
    with looking_at(store, where):
        holds_zarr = not {LEDGER, *METADATA}.isdisjoint(store.names())
    if not holds_zarr:
        raise JobError(
            f"haloconv doesn't write the format that {os.path.basename(store.name)} is named for.",
            f"End the path in .zarr, or in one of {', '.join(SUFFIXES)}.",
            where,
        )


def nearest_folder(folder: Folder) -> str:
    """The folder itself, or the nearest one above it that exists. Raises JobError if a file is in the way."""
    nearest = folder.nearest_existing()
    if not os.path.isdir(nearest):
        raise JobError(f"{nearest} is a file or a broken link, and must be a folder.", "Choose another path.")
    return nearest


def open_output(job: Job, is_exported: bool) -> WritableStore:
    """The store that takes the blocks of a job with one output."""
    path = job.first_output.path
    where = job.where("output")
    if is_url(path):
        store = Remote(path, job.first_output.storage_options)
        if store.is_web:
            raise JobError(
                f"{store.name} is on a web server, which can only be read.", "Use a path, s3:// or gs://.", where
            )
        _check_suffix(where, store)
        if not is_exported:
            return store
        if not is_url(hidden_path(store.name)):
            cause = f"{store.name} has no folder for the unfinished blocks, which are kept beside the output."
            raise JobError(cause, "Name a bucket, and a path within it, as in s3://bucket/results/a.tif.", where)
        return hidden_store(path, job.first_output.storage_options)
    folder = Folder(hidden_path(path) if is_exported else path)
    with located(where):
        nearest_folder(folder)
    _check_suffix(where, Folder(path))
    return folder


class State(NamedTuple):
    """What lies at the path of a Zarr output."""

    published: ZarrNode | None
    """The metadata of the store's root, if the store opens as Zarr."""
    claim: Claim | None
    stranger: str | None
    """The key of an object that lies there, if there is neither Zarr metadata nor a claim."""

    @property
    def provenance(self) -> dict[str, Any]:
        found = self.published and self.published.attributes.get(PROVENANCE)
        return found if isinstance(found, dict) else {}


def _look(store: Store) -> State:
    names = [name for name in store.names() if name != LEDGER and not contents.CLUTTER.fullmatch(name)]
    claim = ledger.read_claim(store)
    try:
        root = read_node(store)
    except JobError:
        return State(None, None, next(name for name in names if name in METADATA))
    return State(root, claim, None if claim or root or not names else contents.first_object(store))


@contextlib.contextmanager
def looking_at(store: Store, where: str) -> Iterator[None]:
    """Turn a failure to read the store into a JobError at `where`."""
    try:
        yield
    except OSError as error:
        cause = f"can't look at {store.name}: {error.strerror}."
        raise JobError(cause, "Check the path and its access.", where) from error


def inspect(store: Store) -> State:
    """What lies in a store now. Raises OSError, or JobError if its provenance can't be read."""
    state = _look(store)
    # Another run may have published, and removed its ledger, between two of those reads.
    state = _look(store) if state.stranger else state
    if state.provenance:
        check_provenance(state.provenance, store.name)
    return state


class Decision(NamedTuple):
    """What a run would do with the output path."""

    action: Action
    state: State
    changed: frozenset[int] = frozenset()
    """For `resume`: which digests of the input's listing have changed, by their positions."""
    arrays: Arrays = frozenset()
    """For `replace`: the arrays to remove."""
    waits: bool = False
    """True if another run of this job is already clearing the output, or is copying to it."""
    continued: Claim | None = None
    """The claim whose blocks a run keeps, with a grid for each of the job's passes. A new pass has an empty one."""


@dataclass(frozen=True)
class Destination:
    """A Zarr output that is written in place, and the job that wants to write it."""

    store: WritableStore
    identity: Identity
    sources: tuple[Read, ...]
    arrays: Arrays
    """The arrays that the job writes."""
    overwrite: bool = field(kw_only=True)
    """True if the job may replace what the store holds."""
    iterations: Choices = field(default=(), kw_only=True)
    """The counts that the job has for `iterations: auto`."""
    found_whole: set[tuple[str, str]] = field(default_factory=set, kw_only=True)
    """The outputs that need not be checked again, each by its path and by its provenance or its file's version."""

    @property
    def where(self) -> str:
        """The text by which messages name the output's key in the job."""
        return self.identity.job.where("output")

    def refusal(self, fault: str, remedy: str) -> JobError:
        """The error for a store that the job may not write. `fault` follows the store's name in a sentence."""
        return JobError(f"{self.store.name} {fault}", remedy, self.where)

    def identity_of(self, index: int) -> Identity:
        """The identity of one of the job's publications. A Zarr store that is written in place is the only one."""
        return self.identity

    def provenance(self, index: int = 0) -> dict[str, Any]:
        """The provenance of whatever is published at one of the job's paths. It is empty if there is none."""
        return inspect(self.store).provenance

    def _store_damage(self, store: Store, provenance: dict[str, Any]) -> str | None:
        key = store.name, repr(provenance)
        damage = None if key in self.found_whole else store_damage(store, provenance)
        if not damage:
            self.found_whole.add(key)
        return damage

    def damage(self, index: int = 0) -> str | None:
        """The damage to the output at one of the job's paths, in words, or None if it is whole."""
        return self._store_damage(self.store, self.provenance())

    def note_written(self, index: int, provenance: dict[str, Any]) -> None:
        """Remember that this run has just checked and published an output, which saves checking it again."""
        self.found_whole.add((self.store.name, repr(self.provenance(index))))

    def is_own(self, index: int = 0, token: str | None = None) -> bool:
        """True if this job made the output at one of its paths, whole or not.

        An exported output stays in place while it is computed again. With `token`, only that claim's output counts.
        """
        provenance = self.provenance()
        return bool(provenance) and not self.identity.compare_finished(provenance).differences

    def is_finished(self, index: int = 0, token: str | None = None) -> bool:
        """True if one of the job's paths has this job's output, and that is whole."""
        return self.is_own(index, token) and not self.damage(index)

    def is_published(self, token: str | None = None) -> bool:
        """True if every path of the job has its finished output."""
        return self.is_finished()

    def recomputes(self, action: Action) -> bool:
        """True if a run with this action is to replace the job's own finished output."""
        return action == "replace" and self.is_published()

    def clean_up(self, token: str | None = None) -> None:
        """Remove the ledger of a published output, unless a live run has claimed it to replace the output.

        `token` is that of the caller's own claim.
        """
        claim = ledger.read_claim(self.store)
        if claim is None or claim.ready or not ledger.read_progress(self.store, claim).live:
            ledger.remove_ledger(self.store)

    def decide(self, keep_finished: bool, thorough: bool) -> Decision:
        """Decide what a run would do with the output path. Raises JobError or OSError.

        With `keep_finished`, this job's finished output stays even with `overwrite`. Unless `thorough`, only some
        objects are looked at, so `replace` doesn't prove that all of them may be removed.
        """
        while True:
            state = inspect(self.store)
            try:
                return self._decide(state, keep_finished, None if thorough else _QUICK_LOOK)
            except JobError:
                # Another run may have claimed or published the output during the look.
                if _version_of(inspect(self.store)) == _version_of(state):
                    raise

    def _decide(self, state: State, keep_finished: bool, most: int | None) -> Decision:
        """The decision for one state of the output. `most` limits the number of objects that are looked at."""
        job = self.identity.job
        claim = state.claim
        self.refuse_foreign(state.stranger)
        finished = self.identity.compare_finished(state.provenance) if state.provenance else None
        if finished and not finished.differences and (keep_finished or not self.overwrite):
            if not (damage := self._store_damage(self.store, state.provenance)):
                return Decision("nothing", state)
            if not self.overwrite:
                raise damage_refusal(self.store.name, damage, self.where)
        if not claim and not state.published:
            return Decision("start", state)

        progress = claim and ledger.read_progress(self.store, claim)
        unfinished = progress and self.identity.compare_unfinished(
            progress.claim, progress.input_failed, progress.began
        )
        is_own = bool(unfinished and not unfinished.differences)
        if claim and progress and unfinished and is_own:
            # A claim without blocks is that of a copy from a hidden store, which can't be continued.
            has_blocks = claim.ready and claim.blocks > 0
            if has_blocks and not state.published:
                if unfinished.changed and progress.live:
                    raise self.refusal(
                        f"is being written by {progress.live[0]}, and the input has changed since that began.",
                        "Stop it first.",
                    )
                return Decision("resume", state, unfinished.changed, continued=claim)
            if not has_blocks and progress.live:
                return Decision("replace" if state.published else "start", state, waits=True)

        survey = contents.survey(self.store, claim, most)
        self.refuse_foreign(survey.foreign_key)
        # A run of this job may have been stopped while it cleared the output.
        if not self.overwrite and (state.published or not is_own):
            raise self.refusal(
                f"already holds {_in_words(state, finished or unfinished)}.",
                "Choose another path, or set output.overwrite to replace it.",
            )
        if progress and progress.live and not is_own:
            raise self.refusal(
                f"is being written by another job ({progress.live[0]}).", "Stop that first, or choose another path."
            )
        if added := added_arrays(state.provenance, survey.arrays):
            raise self.refusal(f"holds the array {added[0]}, which was added after haloconv wrote it.", _MOVE_IT_AWAY)
        if state.published:
            check_replaceable(job, self.store.name, self.sources)
        check_links(job, self.store, self.sources, most)
        return Decision("replace", state, arrays=survey.arrays)

    def refuse_foreign(self, key: str | None) -> None:
        """Raise JobError for the key of an object that haloconv may not remove. None means that there is none."""
        if key is not None:
            path = self.store.local_path(key)
            what = (
                "a link" if path and os.path.islink(path) else "part of neither a Zarr store nor an unfinished output"
            )
            raise self.refusal(f"holds {key}, which is {what}.", _MOVE_IT_AWAY)


def _version_of(state: State) -> Any:
    """A value that changes when another run claims the output, clears it or publishes it."""
    return repr(state.published), state.claim and (state.claim.token, state.claim.ready)


def _in_words(state: State, comparison: Comparison | None) -> str:
    """What the store holds, as it follows the words "already holds"."""
    if state.published and not state.provenance:
        return "a Zarr store"
    kind = "a finished" if state.published else "an unfinished"
    is_known = state.published or (state.claim and state.claim.fingerprint)
    differences = f", which differs in {' and '.join(comparison.differences)}" if comparison and is_known else ""
    return f"{kind} output of another job{differences}"
