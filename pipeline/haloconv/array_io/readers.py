"""Opens a reader for any stored array."""

from __future__ import annotations

import numpy as np

from haloconv.array_io.array import IoResources, Reader, StoredArray
from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.tiles.array import TiledArray
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.reader import zarr_reader
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region


def open_reader(array: StoredArray, io: IoResources) -> Reader:
    """After each read, it checks that what it read has not changed since the array was listed."""
    if isinstance(array, ZarrArray) and not isinstance(array, InPlaceArray | TiledArray):
        read = zarr_reader(array, io)
    else:
        read = array.reader(io)

    def read_and_check(region: Region, out: Array) -> None:
        read(region, out)
        array.check_unchanged(region)

    return read_and_check


def read_region(array: StoredArray, region: Region) -> Array:
    """For one small read. Raises InputError."""
    values = np.empty(region.shape, array.dtype)
    open_reader(array, IoResources(2))(region, values)
    return values
