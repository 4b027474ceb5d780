"""Puts a checked file or a whole Zarr store at its path: by a rename on a disk, or by an upload or a copy."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from haloconv.array_io.listing import Listing
from haloconv.outputs.formats.file_format import FileFormat
from haloconv.outputs.product import Publication
from haloconv.publishing import fence
from haloconv.publishing.exports import Exports
from haloconv.publishing.hidden_store import new_draft, new_draft_key, remove_draft
from haloconv.publishing.lease import Lease
from haloconv.publishing.replacing import place_file, place_sidecars, place_store
from haloconv.running.copying import copy_store
from haloconv.stores.folder import Folder
from haloconv.stores.scratch import scratch_folder
from haloconv.stores.store import write_failure
from haloconv.stores.stored_file import StoredFile
from haloconv.stores.uploads import uploading
from haloconv_workers.core.errors import JobError, RunError


@contextlib.contextmanager
def _as_run_errors() -> Iterator[None]:
    """A refusal that comes only after the blocks were computed is a failure of the run, which keeps them."""
    try:
        yield
    except JobError as error:
        raise RunError(error.cause, error.remedy, error.where) from None


class Placer:
    """Puts a run's outputs at their paths, each by its index. Its methods raise RunError or OSError."""

    def __init__(self, exports: Exports, lease: Lease, tick: Callable[[], None]) -> None:
        self._exports = exports
        self._lease = lease
        self._tick = tick

    @contextlib.contextmanager
    def draft_folder(self, publication: Publication) -> Iterator[str]:
        """A new folder for an output's draft: beside the output, or else in the hidden store or on this machine."""
        stores = self._exports.own_stores[publication.key], self._exports.store
        if (store := next((store for store in stores if isinstance(store, Folder)), None)) is None:
            with scratch_folder() as folder:
                yield folder
            return
        os.makedirs(folder := new_draft(store))
        try:
            yield folder
        finally:
            remove_draft(folder)

    def _is_wanted(self, index: int) -> bool:
        """False if another run of the job was quicker. Raises RunError if the path may not be written any more."""
        if self._lease.is_finished(index):
            return False
        # A long run gives others time to put something at the path.
        with _as_run_errors():
            action = self._exports.action_for(index, keep_finished=False, thorough=True)
        fence.check_token(self._exports.store, self._lease.claim.token)
        return action != "nothing"

    def place_file(
        self, index: int, file: str, draft: str, provenance: dict[str, Any], sent: Callable[[float], None]
    ) -> None:
        """Move or upload a file, with the sidecars of its draft. `sent` is told what share has been uploaded."""
        publication = self._exports.publications[index]
        assert isinstance(publication.format, FileFormat)
        if publication.is_local:
            if self._is_wanted(index):
                os.makedirs(os.path.dirname(publication.path), exist_ok=True)
                place_file(file, draft, publication.path, publication.format)
                self._exports.note_written(index, provenance)
            return
        note = StoredFile(self._exports.own_stores[publication.key], new_draft_key())
        try:
            with uploading(file, publication.file, note, sent) as complete:
                if self._is_wanted(index):
                    place_sidecars(draft, publication.file, publication.format)
                    complete()
        except OSError as error:
            # Another run of the job may have been quicker, and have aborted this upload.
            if not self._lease.is_finished(index):
                raise write_failure(publication.store, error) from error

    def place_store(self, index: int, provenance: dict[str, Any], listings: Mapping[str, Listing]) -> None:
        """Give a Zarr store its metadata, and move or copy it. `listings` has its arrays by name."""
        exports = self._exports
        publication = exports.publications[index]
        if publication.is_local and (new := exports.store.local_path(publication.folder)):
            self._lease.publish(publication.objects(provenance))
            if self._is_wanted(index):
                os.makedirs(os.path.dirname(publication.path), exist_ok=True)
                with self.draft_folder(publication) as folder:
                    place_store(new, publication.path, os.path.join(folder, "output"))
                exports.note_written(index, provenance)
            return
        # The fence keeps another run that finishes first from removing the hidden store under this copy.
        with fence.Fence(exports.store, self._lease.claim.token).writing(), _as_run_errors():
            try:
                if self._is_wanted(index):
                    copy_store(publication, exports.alone(index), provenance, listings, self._tick)
            except OSError as error:
                raise write_failure(publication.store, error) from error
