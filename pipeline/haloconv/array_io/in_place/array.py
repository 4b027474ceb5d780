"""An array of a hidden store whose values lie in the file that is to become the output."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from haloconv.array_io.array import IoResources, Reader, cells_in, finish_all
from haloconv.array_io.in_place.checksums import RECEIPT_BYTES, BandChecksums, receipt_for
from haloconv.array_io.in_place.raw_layout import RawLayout, slabs_of
from haloconv.array_io.in_place.values_file import ValuesFile
from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.chunk_keys import GridKeys
from haloconv_workers.core.errors import DamageError, InputError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, round_up, slab_shape

_SLAB_BYTES = 2 << 20
"""Values are read and summed up in slabs of so many bytes."""
_CHECKED_SLAB_BYTES = 8 << 20
"""The same for the last check, when the workers are gone. A slab takes a turn at the GIL for each object."""
_BAND_ROW_BYTES = 64 << 10
"""Without tiles each row takes a system call, so neighbouring objects are read together until it has so many bytes."""


@dataclass(frozen=True)
class InPlaceArray(ZarrArray):
    """An array whose objects have the keys of a Zarr array's, but hold only a receipt: the CRC32C of their values.

    A receipt is written once its values are durable. Listing, auditing and removing receipts therefore work as they
    do for chunks. An object without a receipt holds the fill value, whatever the file has there.
    """

    raw: RawLayout
    file: ValuesFile

    @property
    def common(self) -> None:
        return None

    def encoding(self) -> str:
        return "the values of an uncompressed file"

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        grid = ObjectGrid.holding(indices, self.objects)
        # The length is checked first, since the receipts of a lost file are gone before a new one has its length.
        entries = self.store.walk(self.key, GridKeys(self.key_encoding, grid)) if self.file.has_its_length() else ()
        # A power cut can leave a new receipt empty.
        receipts = (entry for entry in entries if entry.size == RECEIPT_BYTES)
        return Listing.of(grid, ((self.key_encoding.parse(entry.key) or (), entry) for entry in receipts))

    @contextlib.contextmanager
    def _reading(self) -> Iterator[int]:
        try:
            with self.file.opened(os.O_RDONLY) as descriptor:
                yield descriptor
        except OSError as error:
            raise InputError(f"Can't read {self.file.path}: {error.strerror}.", "Stop whatever changes it.") from error

    def _has(self, index: Shape) -> bool:
        return self.listing.has(index) if self.listing else self.store.size(self.object_key(index)) is not None

    def absent_parts(self, region: Region) -> list[Region]:
        """The parts of a region that belong to objects without a receipt."""
        if self.listing and not self.listing.absent:
            return []
        parts = zip(cells_in(region, self.objects), region.split(self.objects))
        return [part for index, part in parts if not self._has(index)]

    def read_unchecked(self, region: Region) -> Array:
        """The values of a region, which are not compared with their receipts. Raises InputError."""
        absent = self.absent_parts(region)
        if sum(part.size for part in absent) == region.size:
            return np.full(region.shape, self.fill, self.dtype)
        with self._reading() as descriptor:
            values = self.raw.read(descriptor, region)
        for part in absent:
            values[part.slices(region)] = self.fill
        return values

    def bands(self, region: Region) -> Iterator[Region]:
        """The whole objects that a region touches, in bands of neighbours along the rows."""
        axes = zip(region.spans, self.objects, self.shape)
        covering = Region.of([(start - start % n, min(length, round_up(stop, n))) for (start, stop), n, length in axes])
        row_bytes = _SLAB_BYTES // self.raw.tile[0] if self.raw.tile else _BAND_ROW_BYTES
        width = round_up(max(1, row_bytes // self.dtype.itemsize), self.objects[-1])
        return covering.split((*self.objects[:-1], width))

    def _slab_shape(self, band: Region, nbytes: int) -> Shape:
        *outer, rows, columns = (1, *slab_shape(band.shape, max(band.shape[-1], nbytes // self.dtype.itemsize)))
        # A slab that cuts through tiles would be read in many short stretches.
        if self.raw.tile and rows < band.shape[-2]:
            rows = round_up(rows, self.raw.tile[0])
        return (*outer, rows, columns)[1:]

    def slabs(self, band: Region) -> Iterator[Region]:
        """A band in small slabs of whole rows. They bring the values of each object in C order."""
        return slabs_of(band, self._slab_shape(band, _SLAB_BYTES))

    def check_band(self, band: Region, wanted: tuple[Region, Array] | None = None) -> list[str]:
        """Read a band, and return the keys of the receipts that its values don't match. Raises InputError.

        `wanted` is a region with an array for it, which gets the band's part of its values.
        """
        indices = list(cells_in(band, self.objects))
        absent = self.absent_parts(band)
        if len(absent) == len(indices):
            if wanted:
                wanted[1][band.intersection(wanted[0]).slices(wanted[0])] = self.fill
            return []
        largest = self._slab_shape(band, _SLAB_BYTES if wanted else _CHECKED_SLAB_BYTES)
        sums = BandChecksums(largest, self.dtype, self.objects[-1])
        buffer, spare = np.empty((2, math.prod(largest)), self.dtype)
        with self._reading() as descriptor:
            for slab in slabs_of(band, largest):
                self.raw.read_into(descriptor, slab, values := buffer[: slab.size].reshape(slab.shape), spare)
                sums.add(values)
                if wanted and (shared := slab.intersection(wanted[0])).size:
                    for part in absent:
                        values[part.intersection(slab).slices(slab)] = self.fill
                    wanted[1][shared.slices(wanted[0])] = values[shared.slices(slab)]
        pairs = zip(indices, sums.checksums)
        receipts = {self.object_key(index): receipt_for(checksum) for index, checksum in pairs if self._has(index)}
        return [key for key, receipt in receipts.items() if self.store.read(key) != receipt]

    def reader(self, io: IoResources) -> Reader:
        def read(region: Region, out: Array) -> None:
            checks = [io.pool.submit(self.check_band, band, (region, out)) for band in self.bands(region)]
            for keys in filter(None, finish_all(checks)):
                cause = f"The values in {self.file.path} don't match their checksum in {self.store.label(keys[0])}."
                raise DamageError(cause, "Delete the checksum's file, so that they are computed again.")

        return read
