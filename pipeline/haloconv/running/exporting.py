"""Puts an output in place once all its blocks are in the hidden store. The client does this, without workers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from haloconv.array_io.array import IoResources, StoredArray
from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.listing import Listing
from haloconv.array_io.readers import open_reader
from haloconv.array_io.tiles.array import TiledArray
from haloconv.base.ordered import ordered_map
from haloconv.cluster.resources import machine_cores
from haloconv.outputs import tiling
from haloconv.outputs.formats.file_format import FileContent, FileFormat, Piece
from haloconv.outputs.image import Level
from haloconv.outputs.product import Publication
from haloconv.outputs.tables import Batch, Table
from haloconv.publishing import fence
from haloconv.publishing.exports import Exports
from haloconv.publishing.hidden_store import remove_drafts
from haloconv.publishing.lease import Lease
from haloconv.publishing.replacing import sidecars
from haloconv.publishing.signposts import other_stores
from haloconv.publishing.wholeness import file_damage
from haloconv.running.in_place import KeptValues, can_finish, can_move, fill_absent
from haloconv.running.placed_tiles import DamagedTilesError, PlacedTiles
from haloconv.running.placing import Placer
from haloconv.running.report import Report
from haloconv.running.tile_sources import ClientsTiles, TileSource, WorkersTiles
from haloconv.running.tiles_file import TilesFile
from haloconv.stores.folder import Folder, sync
from haloconv.stores.scratch import is_in_scratch, scratch_root
from haloconv.stores.store import write_failure
from haloconv.stores.stored_file import StoredFile
from haloconv_workers.core.errors import HaloconvError, InputError, RunError
from haloconv_workers.core.region import Region

T = TypeVar("T")
R = TypeVar("R")
A = TypeVar("A", bound=StoredArray)

_MOST_THREADS = 32
"""Each thread holds a few pieces, so this bounds the client's memory."""
_BANDS_AHEAD = 2
"""The bands that are fetched from a bucket at once. Each takes several requests at once."""
_BANDS_CHECKED_AHEAD = 7
"""The bands of a file that are checked ahead of the current one. More would take memory, and wait for the GIL."""
_PROBE_BYTES = 64 << 10


class _Stopped(BaseException):
    """Carries the watcher's exception through the library that writes the file, which might otherwise catch it."""


def _check_room(draft: str) -> None:
    """Raise OSError if a file can't grow, as on a full disk. GDAL doesn't always report that, and netCDF never why."""
    with open(draft, "ab") as file:
        size = file.tell()
        file.write(os.urandom(_PROBE_BYTES))
    os.truncate(draft, size)


def _voxels(publication: Publication) -> int:
    """The voxels that are written to a file, on all its levels. A Zarr store counts none."""
    images = publication.images if isinstance(publication.format, FileFormat) else ()
    return sum(math.prod(level.layout.shape) for output in images for level in output.levels)


def _write_failure(publication: Publication, draft: str, error: Exception) -> RunError:
    """The error for a file that its library could not write, which names the disk's fault if there is one."""
    try:
        _check_room(draft)
    except OSError as disk_error:
        error = disk_error
    # netCDF keeps a file open that it could not close, so removing the file would free no space.
    with contextlib.suppress(OSError):
        os.truncate(draft, 0)
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        if is_in_scratch(draft):
            failure = write_failure(Folder(scratch_root()), error)
            return failure.with_further_remedy("Or set TMPDIR to a folder with room for the whole file.")
        return write_failure(publication.store, error)
    cause = f"Can't write {publication.path}: {error.__cause__ or error}."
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
        self._pool = ThreadPoolExecutor(self._io.cores, "haloconv-export")
        self._fence = fence.Fence(exports.store, lease.claim.token)
        self._placer = Placer(exports, lease, tick)

    def run(self, provenances: Mapping[int, dict[str, Any]]) -> None:
        """Export the publications with these numbers. Raises RunError or OSError."""
        exports = self._exports
        chosen = [exports.publications[index] for index in provenances]
        # A file for a bucket is written and then uploaded, so its values count twice.
        self._report.begin_export(sum(_voxels(own) * (1 if own.is_local else 2) for own in chosen))
        if len(self._lease.progress().live) == 1:
            for store in (exports.store, *other_stores(exports.store, exports.own_stores.values())):
                remove_drafts(store)
        with self._io.pool, self._pool:
            for (index, provenance), publication in zip(provenances.items(), chosen):
                self._tick()
                if isinstance(publication.format, FileFormat):
                    with self._placer.draft_folder(publication) as folder:
                        self._export(index, os.path.join(folder, "output"), provenance)
                else:
                    self._placer.place_store(index, provenance, self._listings)
        self._check_all_there()
        if self._durable:
            for folder in {os.path.dirname(own.path) for own in chosen if own.is_local}:
                sync(folder)

    def _check_all_there(self) -> None:
        """Check every output again, since a long export leaves time for an early one to be removed or damaged."""
        exports = self._exports
        for index, publication in enumerate(exports.publications):
            if not exports.provenance(index) or exports.damage(index):
                raise RunError(f"{publication.path} was removed or damaged during the run.")

    def _export(self, index: int, draft: str, provenance: dict[str, Any]) -> None:
        publication = self._exports.publications[index]
        arrays = [level.array for output in publication.images for level in output.levels]
        in_place = [self._listed(array) for array in arrays if isinstance(array, InPlaceArray)]
        has_tiles = any(isinstance(array, TiledArray) for array in arrays)
        try:
            is_alone = (bool(in_place) or has_tiles) and self._is_alone()
            takes_file = bool(in_place) and is_alone and can_move(in_place[0].file, os.path.dirname(draft))
            with self._fence.writing() if is_alone else contextlib.nullcontext():
                self._check_values(in_place, takes_file)
                kept = KeptValues(in_place if takes_file else ())
                file = self._write_file(publication, draft, provenance, kept, moves_tiles=has_tiles and is_alone)
                self._placer.place_file(index, file, draft, provenance, self._upload_watcher(publication))
        except RunError:
            # Another run of the job may have moved the values away as its finished file.
            if not (in_place or has_tiles) or not self._lease.is_finished(index):
                raise

    def _is_alone(self) -> bool:
        """True if no other run of the job is live, and no worker is writing. Otherwise a file's values are copied.

        A run saves its record before it asks this. So of two runs, at most one finds itself alone and writes a header.
        """
        return len(self._lease.progress().live) == 1 and not fence.live_writers(self._exports.store)

    def _upload_watcher(self, publication: Publication) -> Callable[[float], None]:
        """A function that reports what share of a file has been uploaded."""
        before = self._report.exported

        def sent(share: float) -> None:
            self._report.exported = before + int(share * _voxels(publication))
            self._tick()

        return sent

    def _check_values(self, arrays: list[InPlaceArray], fills_absent: bool) -> None:
        """Compare all values that were written in place with their receipts. Raises RunError if some are damaged."""

        def check(array: InPlaceArray, band: Region) -> tuple[Region, list[str]]:
            if fills_absent:
                fill_absent(array, band)
            return band, array.check_band(band)

        damaged: list[str] = []
        try:
            for array in arrays:
                bands = array.bands(Region.whole(array.shape))
                for band, keys in ordered_map(self._pool, _BANDS_CHECKED_AHEAD, functools.partial(check, array), bands):
                    damaged += keys
                    self._report.exported += band.size
                    self._tick()
        except InputError as error:
            # The file is in the hidden store, so the job can make it again.
            raise RunError(error.cause, error.remedy, error.where) from error
        if damaged:
            raise self._discard(damaged, arrays[0].file.path)

    def _discard(self, keys: list[str], name: str) -> RunError:
        """Remove damaged objects, and return the error that says so."""
        with self._fence.writing():
            self._exports.store.remove(keys)
        cause = f"{len(keys):,} parts of {name} don't match their checksums."
        return RunError(cause, "The next run computes them again. If this happens again, check the disk.")

    def _with_tiles(self, publication: Publication, draft: str, tiles: PlacedTiles, moves: bool) -> str:
        """Join the tiles to a draft that has room for them, and return the path of the whole file."""
        store = self._exports.store
        if moves and isinstance(store, Folder):
            file = TilesFile(store, publication.folder, tiles.layout_number, self._durable)
            if can_finish(store, file.path, os.path.dirname(draft)):
                tiles.move_into(file, draft)
                return file.path
        tiles.copy_into(draft)
        return draft

    def _write_file(
        self, publication: Publication, draft: str, provenance: dict[str, Any], kept: KeptValues, moves_tiles: bool
    ) -> str:
        """Write a file and check it. Returns its path: the draft's, or that of a file in the hidden store."""
        assert isinstance(publication.format, FileFormat)
        table = self._table(publication)
        tiles = PlacedTiles(functools.partial(self._tile_source, publication), self._map, self._advance)
        content = FileContent(
            publication.spec, publication.images, provenance, self._pieces, tiles, table, self._map, kept.keeps
        )
        try:
            publication.format.write(draft, content)
            _check_room(draft)
            file = self._with_tiles(publication, draft, tiles, moves_tiles) if tiles else kept.completed(draft)
            if damage := file_damage(StoredFile.at(file), publication.format):
                raise ValueError(damage)
        except _Stopped as stopped:
            raise stopped.args[0] from None
        except DamagedTilesError as damaged:
            raise self._discard(damaged.args[0], self._exports.store.label(publication.folder)) from None
        except InputError as error:
            # The chunk is in the hidden store, so the job can make it again.
            remedy = "If the chunk is damaged, delete its file; otherwise check the access to it."
            raise RunError(error.cause, remedy, error.where) from error
        except HaloconvError:
            raise
        except Exception as error:
            raise _write_failure(publication, draft, error) from error
        if self._durable and publication.is_local:
            for path in (file, *sidecars(draft, publication.format)):
                sync(path)
        return file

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

    def _advance(self, voxels: int) -> None:
        self._report.exported += voxels
        self._tick_within_library()

    def _tile_source(self, publication: Publication, level: Level) -> TileSource:
        array = self._listed(level.array)
        if isinstance(array, TiledArray):
            return WorkersTiles(array)
        assert isinstance(publication.format, FileFormat)
        encoding = publication.format.tile_encoding(publication.spec, level)
        assert encoding is not None
        return ClientsTiles(array, encoding, open_reader(array, self._io))

    def _map(self, function: Callable[[T], R], items: Iterable[T]) -> Generator[R, None, None]:
        return ordered_map(self._pool, self._io.cores + 1, function, items)

    def _listed(self, array: A) -> A:
        return dataclasses.replace(array, listing=self._listings[array.name])

    def _loader(self, array: StoredArray) -> Callable[[Region], Piece]:
        if isinstance(array, InPlaceArray):
            # `_check_values` has compared these values with their receipts.
            return lambda region: (region, array.read_unchecked(region))
        read = open_reader(array, self._io)

        def load(region: Region) -> Piece:
            read(region, values := np.empty(region.shape, array.dtype))
            return region, values

        return load

    def _boxes(self, level: Level) -> Iterator[Piece]:
        """A level's values in boxes. The next boxes are read while the caller writes one."""
        load = self._loader(self._listed(level.array))
        if level.array.store.local_path():
            return self._map(load, tiling.pieces_of(level.layout))
        return ordered_map(self._pool, _BANDS_AHEAD, load, tiling.bands_of(level.array))

    def _pieces(self, level: Level) -> Iterator[Piece]:
        for box, values in self._boxes(level):
            for region in tiling.pieces_in(box, level.layout):
                self._advance(0 if isinstance(level.array, InPlaceArray) else region.size)
                yield region, values[region.slices(box)]
