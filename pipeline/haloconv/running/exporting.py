"""Puts an output in place once all its blocks are in the hidden store. The client does this, without workers."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from haloconv.array_io.array import IoResources
from haloconv.array_io.listing import Listing
from haloconv.array_io.zarr.reader import careful_reader
from haloconv.cluster.resources import machine_cores
from haloconv.outputs import tiling
from haloconv.outputs.formats.file_format import FileContent, FileFormat, Piece
from haloconv.outputs.image import Level
from haloconv.outputs.product import Publication
from haloconv.outputs.tables import Batch, Table
from haloconv.publishing import fence
from haloconv.publishing.exports import Exports
from haloconv.publishing.hidden_store import new_draft, remove_draft, remove_drafts
from haloconv.publishing.lease import Lease
from haloconv.publishing.replacing import place_file, place_store, sidecars
from haloconv.publishing.signposts import other_stores
from haloconv.publishing.wholeness import file_damage
from haloconv.running.report import Report
from haloconv.stores.folder import Folder, sync
from haloconv.stores.store import write_failure
from haloconv_workers.core.errors import HaloconvError, InputError, JobError, RunError
from haloconv_workers.core.region import Region

_MOST_THREADS = 8
_PROBE_BYTES = 64 << 10


class _Stopped(BaseException):
    """Carries the watcher's exception through the library that writes the file, which might otherwise catch it."""


def _check_room(draft: str) -> None:
    """Raise OSError if a file can't grow, as on a full disk. GDAL doesn't always report that, and netCDF never why."""
    with open(draft, "ab") as file:
        size = file.tell()
        file.write(os.urandom(_PROBE_BYTES))
    os.truncate(draft, size)


def _write_failure(path: str, draft: str, error: Exception) -> RunError:
    """The error for a file that its library could not write, which names the disk's fault if there is one."""
    try:
        _check_room(draft)
    except OSError as disk_error:
        error = disk_error
    # netCDF keeps a file open that it could not close, so removing the file would free no space.
    with contextlib.suppress(OSError):
        os.truncate(draft, 0)
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return write_failure(Folder(path), error)
    cause = f"Can't write {path}: {error.__cause__ or error}."
    return RunError(cause, "If that happens again, choose another format.")


class Exporter:
    """Writes each file, or moves each Zarr store, from the hidden store to its path."""

    def __init__(
        self, exports: Exports, lease: Lease, listings: Mapping[str, Listing], report: Report, tick: Callable[[], None]
    ) -> None:
        """`listings` has the listing of each hidden array by its name. A chunk that vanishes is then an error."""
        self._exports = exports
        self._lease = lease
        self._listings = listings
        self._report = report
        self._tick = tick
        self._durable = exports.identity.job.run.fsync
        self._io = IoResources(min(_MOST_THREADS, machine_cores()))
        self._reading_ahead = ThreadPoolExecutor(1, "haloconv-export")

    def run(self, provenances: Mapping[int, dict[str, Any]]) -> None:
        """Export the publications with these numbers. Raises RunError or OSError."""
        exports = self._exports
        files = [exports.publications[index] for index in provenances]
        images = [output for file in files if isinstance(file.format, FileFormat) for output in file.images]
        self._report.begin_export(sum(Region.whole(level.layout.shape).size for i in images for level in i.levels))
        if len(self._lease.progress().live) == 1:
            for store in (exports.store, *other_stores(exports.store, exports.own_stores.values())):
                remove_drafts(store)
        with self._reading_ahead, self._io.pool:
            for index, provenance in provenances.items():
                self._tick()
                os.makedirs(drafts := new_draft(exports.own_stores[exports.publications[index].key]))
                try:
                    self._export(index, os.path.join(drafts, "output"), provenance)
                finally:
                    remove_draft(drafts)
        self._check_all_there()
        if self._durable:
            for folder in {os.path.dirname(exports.publications[index].path) for index in provenances}:
                sync(folder)

    def _check_all_there(self) -> None:
        """Check every output again, since a long export leaves time for an early one to be removed or damaged."""
        exports = self._exports
        for index, publication in enumerate(exports.publications):
            if not exports.provenance(index) or exports.damage(index):
                raise RunError(f"{publication.path} was removed or damaged during the run.")

    def _export(self, index: int, draft: str, provenance: dict[str, Any]) -> None:
        exports = self._exports
        publication = exports.publications[index]
        if isinstance(publication.format, FileFormat):
            self._write_file(publication, draft, provenance)
        else:
            self._lease.publish(publication.objects(provenance))
        if self._lease.is_finished(index):
            # Another run of the job was quicker.
            return
        try:
            # A long run gives others time to put something at the path.
            action = exports.action_for(index, keep_finished=False, thorough=True)
        except JobError as error:
            raise RunError(error.cause, error.remedy, error.where) from None
        fence.check_token(exports.store, self._lease.claim.token)
        os.makedirs(os.path.dirname(publication.path), exist_ok=True)
        if isinstance(publication.format, FileFormat):
            place_file(draft, publication.path, publication.format)
            exports.note_written(index, provenance)
        elif action != "nothing":
            place_store(exports.store.local_path(publication.folder), publication.path, draft)
            exports.note_written(index, provenance)

    def _write_file(self, publication: Publication, draft: str, provenance: dict[str, Any]) -> None:
        assert isinstance(publication.format, FileFormat)
        content = FileContent(publication.spec, publication.images, provenance, self._pieces, self._table(publication))
        try:
            publication.format.write(draft, content)
            _check_room(draft)
            if damage := file_damage(draft, publication.format):
                raise ValueError(damage)
        except _Stopped as stopped:
            raise stopped.args[0] from None
        except InputError as error:
            # The chunk is in the hidden store, so the job can make it again.
            remedy = "If the chunk is damaged, delete its file; otherwise check the access to it."
            raise RunError(error.cause, remedy, error.where) from error
        except HaloconvError:
            raise
        except Exception as error:
            raise _write_failure(publication.path, draft, error) from error
        if self._durable:
            for path in (draft, *sidecars(draft, publication.format)):
                sync(path)

    def _table(self, publication: Publication) -> Table | None:
        if (stored := publication.table) is None:
            return None

        def batches() -> Iterator[Batch]:
            for batch in stored.batches(self._listings[stored.array.name]):
                self._tick_within_library()
                yield batch

        return Table(stored.columns, batches)

    def _tick_within_library(self) -> None:
        try:
            self._tick()
        except Exception as error:
            raise _Stopped(error) from None

    def _pieces(self, level: Level) -> Iterator[Piece]:
        """The pieces of a level, in the order of the file. The next piece is read while the caller writes one."""
        array = dataclasses.replace(level.array, listing=self._listings[level.array.name])
        read = careful_reader(array, self._io)

        def load(region: Region) -> Piece:
            read(region, values := np.empty(region.shape, array.dtype))
            return region, values

        loads = (self._reading_ahead.submit(load, region) for region in tiling.pieces_of(level.layout))
        coming = next(loads, None)
        while coming:
            region, values = coming.result()
            coming = next(loads, None)
            self._report.exported += region.size
            self._tick_within_library()
            yield region, values
