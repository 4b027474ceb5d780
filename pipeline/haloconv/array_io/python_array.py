"""An array from Python. Each worker gets a copy of the object, and computes the chunks that its blocks need."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from haloconv.array_io.array import IoResources, Reader, StoredArray, finish_all
from haloconv.array_io.file_array import unchunked_shape
from haloconv.array_io.listing import DIGEST_MODULUS, Listing, ObjectGrid
from haloconv.array_io.parcel import Parcel, digest_of, pack
from haloconv.array_io.python_chunks import SAMPLED_CHUNKS, PythonChunks
from haloconv.base import limits
from haloconv.base.python_arrays import Location, library_of
from haloconv.base.urls import is_url, redacted
from haloconv.stores.opening import open_store
from haloconv.stores.store import Entry, Store
from haloconv_workers.core.errors import InputError
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape


def _entries(source: Location) -> Iterator[Entry]:
    if os.path.isfile(source.path):
        status = os.stat(source.path)
        return iter([Entry("", status.st_size, status.st_mtime_ns)])
    return _store(source).walk()


def _store(source: Location) -> Store:
    return open_store(source.path, source.storage_options)


def _failure(what: str, error: Exception) -> str:
    return f"{what} can't be computed ({type(error).__name__}: {error}). Correct the array, or restore what it reads."


@dataclass(frozen=True)
class PythonArray(StoredArray):
    """It counts as one object, which changes when any file or store that it reads does."""

    parcel: Parcel = field(repr=False)
    computed_dtype: DType
    """It differs from `dtype` in its sign if attributes say so."""
    sample: str
    token: str | None
    """Dask's name for it, which follows from its graph, or else a digest of the object. None if all is sampled."""
    repetition: float
    """About how often a run repeats each of Dask's tasks."""

    @classmethod
    def of(cls, name: str, values: Any, chunks: Shape | None = None) -> PythonArray:
        """`chunks` are those that it is stored in, if it is not a Dask array. Raises ValueError."""
        is_dask = library_of(values) == "dask"
        # tensorstore has dtypes of its own.
        dtype = getattr(values.dtype, "numpy_dtype", values.dtype)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biufc":
            raise ValueError(f"{name} holds {dtype}, not numbers of NumPy's. Choose a numeric array.")
        dtype = dtype.newbyteorder("=")
        if any(map(math.isnan, values.shape)):
            raise ValueError(f"{name} has chunks of unknown size. Call its compute_chunk_sizes() first.")
        if is_dask and len(values.dask) > limits.DASK_TASKS:
            raise ValueError(
                f"{name} has {len(values.dask):,} tasks, over the limit of {limits.DASK_TASKS:,}. Use larger chunks."
            )
        shape = tuple(map(int, values.shape))
        if not shape or 0 in shape:
            raise ValueError(f"{name} has the shape {list(shape)}, so there is nothing to filter.")
        chunks = tuple(map(int, values.chunksize if is_dask else chunks or unchunked_shape(shape, dtype.itemsize)))
        parcel = pack(values, name)
        try:
            # From the copy, as a worker will have it.
            computed = PythonChunks(pickle.loads(parcel.content), chunks, dtype)
            sample = computed.sample()
        except Exception as error:
            raise ValueError(_failure(name, error)) from error
        is_whole = math.prod(computed.counts) <= SAMPLED_CHUNKS
        token = None if is_whole else values.name if is_dask else digest_of(values)
        return cls(name, shape, dtype, chunks, 0, parcel, dtype, sample, token, computed.repetition())

    def viewed_as(self, dtype: DType) -> Self:
        # Copying a chunk into a block keeps the bits.
        return dataclasses.replace(self, dtype=dtype)

    def encoding(self) -> str:
        return "from Python"

    def paths(self) -> list[str]:
        local = (source for source in self.parcel.sources if not is_url(source.path))
        remote = (redacted(source.path) for source in self.parcel.sources if is_url(source.path))
        return [*(getattr(_store(source), "file", source.path) for source in local), *remote]

    def is_sampled_whole(self) -> bool:
        return self.token is None

    def identity(self) -> Any:
        return {"shape": self.shape, "dtype": self.dtype.name, "token": self.token, "sample": self.sample}

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        size = version = 0
        for number, source in enumerate(self.parcel.sources):
            for entry in _entries(source):
                size += entry.size
                digest = hashlib.blake2b(repr((number, entry)).encode(), digest_size=6).digest()
                version = (version + int.from_bytes(digest)) % DIGEST_MODULUS
        return Listing.of(ObjectGrid.holding(indices, self.shape), [((0,) * len(self.shape), Entry("", size, version))])

    def _check_visible(self) -> None:
        """Zarr would read the chunks that it doesn't find as the fill value."""
        for path in self.paths():
            if not is_url(path) and not os.path.exists(path):
                raise InputError(
                    f"A worker on {socket.gethostname()} doesn't find {path}, which {self.name} reads. Keep it in "
                    "place, on a file system that all workers share."
                )

    def reader(self, io: IoResources) -> Reader:
        self._check_visible()
        chunks = PythonChunks(pickle.loads(self.parcel.content), self.chunks, self.computed_dtype)

        def load(index: Shape) -> Array:
            try:
                return chunks.compute(index)
            except MemoryError:
                raise
            except Exception as error:
                raise InputError(_failure(f"The chunk {list(index)} of {self.name}", error)) from error

        def copy(index: Shape, region: Region, out: Array) -> None:
            values = io.chunks.get((self.cache_name, index), lambda: load(index))
            assert values is not None
            held = chunks.region(index)
            part = held.intersection(region)
            out[part.slices(region)] = values[part.slices(held)]

        def read(region: Region, out: Array) -> None:
            finish_all([io.pool.submit(copy, index, region, out) for index in chunks.touching(region)])

        return read
