"""An array of a hidden store whose values lie in the file that is to become the output."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import google_crc32c
import numpy as np

from haloconv.array_io.array import IoResources, Reader, cells_in, finish_all
from haloconv.array_io.in_place.raw_layout import RawLayout, slabs_of
from haloconv.array_io.in_place.values_file import ValuesFile
from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.array_io.zarr.array import ZarrArray
from haloconv_workers.core.errors import DamageError, InputError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, round_up, slab_shape

_SLAB_BYTES = 4 << 20
"""Values are read and summed up in slabs of so many bytes."""
_BAND_ROW_BYTES = 64 << 10
"""Neighbouring objects are read together until their rows have so many bytes, since each row takes a system call."""


def checksum_with(checksum: int, values: Array) -> int:
    """The CRC32C of some values, continued with further ones. That of no values is 0."""
    for slab in Region.whole(values.shape).split(slab_shape(values.shape, _SLAB_BYTES // values.itemsize)):
        content = np.ascontiguousarray(values[slab.slices()]).reshape(-1).view(np.uint8)
        checksum = google_crc32c.extend(checksum, content)
    return checksum


def receipt_for(checksum: int) -> bytes:
    return checksum.to_bytes(4, "little")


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
        # The length is checked first, since the receipts of a lost file are gone before a new one has its length.
        if self.file.has_its_length():
            return super().list_objects(indices)
        return Listing.of(ObjectGrid.holding(indices, self.objects), ())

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
        width = round_up(_BAND_ROW_BYTES // self.dtype.itemsize, self.objects[-1])
        return covering.split((*self.objects[:-1], width))

    def slabs(self, band: Region) -> Iterator[Region]:
        """A band in small slabs. They bring the values of each object in C order."""
        return slabs_of(band, slab_shape(band.shape, _SLAB_BYTES // self.dtype.itemsize))

    def check_band(self, band: Region, wanted: tuple[Region, Array] | None = None) -> list[str]:
        """Read a band, and return the keys of the receipts that its values don't match. Raises InputError.

        `wanted` is a region with an array for it, which gets the band's part of its values.
        """
        checksums = {index: 0 for index in cells_in(band, self.objects) if self._has(index)}
        for slab in self.slabs(band) if checksums or wanted else ():
            values = self.read_unchecked(slab)
            for index, part in zip(cells_in(slab, self.objects), slab.split(self.objects)):
                if index in checksums:
                    checksums[index] = checksum_with(checksums[index], values[part.slices(slab)])
            if wanted and (shared := slab.intersection(wanted[0])).size:
                wanted[1][shared.slices(wanted[0])] = values[shared.slices(slab)]
        receipts = {self.object_key(index): receipt_for(checksum) for index, checksum in checksums.items()}
        return [key for key, receipt in receipts.items() if self.store.read(key) != receipt]

    def reader(self, io: IoResources) -> Reader:
        def read(region: Region, out: Array) -> None:
            checks = [io.pool.submit(self.check_band, band, (region, out)) for band in self.bands(region)]
            for keys in filter(None, finish_all(checks)):
                cause = f"The values in {self.file.path} don't match their checksum in {self.store.label(keys[0])}."
                raise DamageError(cause, "Delete the checksum's file, so that they are computed again.")

        return read
