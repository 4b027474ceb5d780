"""An array from Python. Each worker gets a copy of the object, and computes the chunks that its blocks need."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import os
import socket
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from haloconv.array_io.array import IoResources, Reader, StoredArray, finish_all
from haloconv.array_io.files.array import unchunked_shape
from haloconv.array_io.listing import DIGEST_MODULUS, Listing, ObjectGrid
from haloconv.array_io.python.checked_store import ChunkChecks, zarr_array_at
from haloconv.array_io.python.chunks import SAMPLED_CHUNKS, PythonChunks
from haloconv.array_io.python.parcel import digest_of, pack, unpack
from haloconv.array_io.python.source_files import SourceChecker, SourceStates
from haloconv.array_io.python.sources import PythonSources, find_sources
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.base import limits
from haloconv.base.python_arrays import Location, library_of
from haloconv.base.urls import is_url, redacted
from haloconv.settings.input import Input
from haloconv.stores.opening import open_store
from haloconv.stores.store import Entry, Unlistable
from haloconv_workers.core.errors import InputError, JobError
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, ceil_div

_HASHED_BYTES = 256 << 20


def _entries(source: Location) -> Iterator[Entry]:
    if os.path.isfile(source.path):
        status = os.stat(source.path)
        yield Entry("", status.st_size, status.st_mtime_ns)
        return
    store = open_store(source.path, source.storage_options)
    entries = iter(store.walk())
    if (first := next(entries, None)) is not None:
        yield first
        yield from entries
    elif is_url(source.path):
        raise Unlistable(f"nothing is listed under {store.name}")


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=6).digest())


def _outermost(source: Location) -> str:
    """The path of a source, or that of the zip file that holds it."""
    if is_url(source.path):
        return redacted(source.path)
    if os.path.exists(source.path):
        return source.path
    return str(getattr(open_store(source.path, {}), "file", source.path))


def source_paths(sources: PythonSources) -> list[str]:
    """The paths that no output may overlap."""
    return [*map(_outermost, sources.locations), *sources.mentioned]


def source_state(source: Location) -> str:
    """A digest that changes when a file or store does: of a small file's content, or else of sizes and dates."""
    if os.path.isfile(source.path) and os.path.getsize(source.path) <= _HASHED_BYTES:
        with open(source.path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return hex(sum(map(_digest, _entries(source))))


@dataclass(frozen=True, kw_only=True)
class _SourcesListing(Listing):
    """The listing of an array from Python, which is one object that is always there."""

    zarr_arrays: Mapping[str, ZarrArray] = field(compare=False)
    """Its Zarr sources by path, each with the listing of all its objects."""
    states: SourceStates = field(compare=False)
    """The states of its other local sources."""

    @property
    def absent(self) -> int:
        """The number of chunks or shards that its Zarr sources lack, even in parts that it doesn't need."""
        return sum(array.listing.absent for array in self.zarr_arrays.values() if array.listing)


def _listed_zarr_array(source: Location) -> ZarrArray | None:
    """The Zarr array at a source, with the listing of all its objects. None if the source is something else."""
    array = None if os.path.isfile(source.path) else zarr_array_at(source)
    if not array or not array.shape or not 0 < math.prod(map(ceil_div, array.shape, array.objects)) <= limits.OBJECTS:
        return None
    listing = array.list_objects(list(map(range, array.shape)))
    # Workers have no use for the digests.
    return dataclasses.replace(array, listing=dataclasses.replace(listing, sizes=(), versions=()))


def _failure(what: str, error: Exception) -> tuple[str, str]:
    """The cause and the remedy for an error in computing an array or a chunk."""
    if isinstance(error, InputError):
        return error.cause, error.remedy
    cause = f"{what} can't be computed ({type(error).__name__}: {error})."
    return cause, "Correct the array, or restore what it reads."


@dataclass(frozen=True)
class PythonArray(StoredArray):
    """An array from Python. It counts as one object, which changes when any file or store that it reads does."""

    pickled: bytes = field(repr=False)
    sources: PythonSources = field(repr=False)
    computed_dtype: DType
    """It differs from `dtype` in its sign if attributes say so."""
    sample: str
    token: str | None
    """Dask's name for it, which follows from its graph, or else a digest of the object. None if all is sampled."""
    repetition: float
    """About how often a run repeats each of Dask's tasks."""
    strict: bool
    """True if a Zarr chunk that was never stored is an error."""

    @classmethod
    def of(cls, name: str, values: Any, spec: Input, chunks: Shape | None = None) -> PythonArray:
        """Prepare an array for the workers. Raises JobError.

        `chunks` are those that it is stored in, if it is not a Dask array.
        """
        is_dask = library_of(values) == "dask"
        # tensorstore has dtypes of its own.
        dtype = getattr(values.dtype, "numpy_dtype", values.dtype)
        if not isinstance(dtype, np.dtype) or dtype.kind not in "biufc":
            raise JobError(f"{name} holds {dtype}, not numbers of NumPy's.", "Choose a numeric array.")
        dtype = dtype.newbyteorder("=")
        if any(map(math.isnan, values.shape)):
            raise JobError(f"{name} has chunks of unknown size.", "Call its compute_chunk_sizes() first.")
        if is_dask and len(values.dask) > limits.DASK_TASKS:
            raise JobError(
                f"{name} has {len(values.dask):,} tasks, over the limit of {limits.DASK_TASKS:,}.", "Use larger chunks."
            )
        shape = tuple(map(int, values.shape))
        if not shape or 0 in shape:
            raise JobError(f"{name} has the shape {list(shape)}, so there is nothing to filter.")
        chunks = tuple(map(int, values.chunksize if is_dask else chunks or unchunked_shape(shape, dtype.itemsize)))
        strict = spec.missing_chunks == "error"
        pickled = pack(values, name)
        declared = None if spec.reads is None else [Location(path, spec.storage_options) for path in spec.reads]
        sources = find_sources(values, declared)
        if strict and sources.unguarded:
            raise JobError(
                f"a missing chunk of {name} would go unnoticed, since {sources.unguarded}.",
                "Read each store with dask.array.from_zarr, or set missing_chunks to fill.",
            )
        try:
            # From the copy, as a worker will have it.
            computed = PythonChunks(unpack(pickled, ChunkChecks(strict, {})), chunks, dtype)
            sample = computed.sample()
        except Exception as error:
            raise JobError(*_failure(name, error)) from error
        is_whole = math.prod(computed.counts) <= SAMPLED_CHUNKS
        token = None if is_whole else values.name if is_dask else digest_of(values)
        return cls(name, shape, dtype, chunks, 0, pickled, sources, dtype, sample, token, computed.repetition(), strict)

    def viewed_as(self, dtype: DType) -> Self:
        # Copying a chunk into a block keeps the bits.
        return dataclasses.replace(self, dtype=dtype)

    def encoding(self) -> str:
        return "from Python"

    @property
    def unseen(self) -> str | None:
        return self.sources.unseen

    def paths(self) -> list[str]:
        return source_paths(self.sources)

    def is_sampled_whole(self) -> bool:
        return self.token is None

    def identity(self) -> Any:
        return {"shape": self.shape, "dtype": self.dtype.name, "token": self.token, "sample": self.sample}

    def _source_states(self, zarr_arrays: Mapping[str, ZarrArray]) -> SourceStates:
        """The states of the local sources whose chunks can't be checked as they are read."""
        sources = self.sources
        unnamed = set()
        for source in sources.locations:
            if is_url(source.path) or source.path in sources.named_files:
                continue
            outermost = _outermost(source)
            is_zipped = outermost != source.path
            if is_zipped or source.path not in zarr_arrays or source.path not in sources.zarr_paths:
                unnamed.add(outermost)
        return SourceStates.of(sorted(sources.named_files), unnamed)

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        # What workers check against is taken first. The ledger's digest then has any change made in between.
        locations = self.sources.locations
        zarr_arrays = {source.path: array for source in locations if (array := _listed_zarr_array(source))}
        states = self._source_states(zarr_arrays)
        size = 0
        version = _digest(self.sources.held) if self.sources.held else 0
        for number, source in enumerate(locations):
            for entry in _entries(source):
                size += entry.size
                version = (version + _digest((number, entry))) % DIGEST_MODULUS
        grid = ObjectGrid.holding(indices, self.shape)
        listing = Listing.of(grid, [((0,) * len(self.shape), Entry("", size, version))])
        fields = {field.name: getattr(listing, field.name) for field in dataclasses.fields(listing)}
        return _SourcesListing(**fields, zarr_arrays=zarr_arrays, states=states)

    def _check_visible(self) -> None:
        """Zarr would read the chunks that it doesn't find as the fill value."""
        for path in map(_outermost, self.sources.locations):
            if not is_url(path) and not os.path.exists(path):
                raise InputError(
                    f"A worker on {socket.gethostname()} doesn't find {path}, which {self.name} reads.",
                    "Keep it in place, on a file system that all workers share.",
                )

    def reader(self, io: IoResources) -> Reader:
        self._check_visible()
        listing = self.listing if isinstance(self.listing, _SourcesListing) else None
        array = unpack(self.pickled, ChunkChecks(self.strict, listing.zarr_arrays if listing else {}))
        chunks = PythonChunks(array, self.chunks, self.computed_dtype)
        checker = SourceChecker(listing.states) if listing and any(listing.states) else None

        def load(index: Shape) -> Array:
            try:
                values = chunks.compute(index)
                # The check comes before the chunk is cached, so that no later block gets values that failed it.
                if checker:
                    checker.check(chunks.recipe(index))
                return values
            except MemoryError:
                raise
            except Exception as error:
                raise InputError(*_failure(f"The chunk {list(index)} of {self.name}", error)) from error

        def copy(index: Shape, region: Region, out: Array) -> None:
            values = io.chunks.get((self.cache_name, index), lambda: load(index))
            assert values is not None
            held = chunks.region(index)
            part = held.intersection(region)
            out[part.slices(region)] = values[part.slices(held)]

        def read(region: Region, out: Array) -> None:
            finish_all([io.pool.submit(copy, index, region, out) for index in chunks.touching(region)])

        return read
