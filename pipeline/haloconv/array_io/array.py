"""An array in storage, whatever its format."""

from __future__ import annotations

import functools
import itertools
import math
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, Protocol, Self

import numpy as np

from haloconv.array_io.listing import Listing
from haloconv.stores.store import REQUESTS, Store
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.errors import InputError, JobError
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, ceil_div

LEAST_UNIT_BYTES = 16 << 10
"""A smaller chunk counts as this much toward `batch_bytes`."""
_LOCATED_BYTES = 64 << 20
"""The most memory for what is known of parsed files."""
_PARSED_BYTES = 16 << 10
"""About what a library keeps of one parsed file."""


class Reader(Protocol):
    def __call__(self, region: Region, out: Array, /) -> None:
        """Fill a host array with a region. Safe on several threads. Raises InputError, naming the damaged object."""


class Writer(Protocol):
    def write(self, region: Region, values: Array) -> list[str]:
        """Store a host array durably. `region` is whole objects, cut only by the array's faces.

        Returns the keys of the objects that hold only the fill value, and were left out. Raises RunError.
        """


def cells_in(region: Region, cell: Shape) -> Iterator[Shape]:
    """The indices of the boxes of a grid that a region touches."""
    return itertools.product(*(range(start // n, ceil_div(stop, n)) for (start, stop), n in zip(region.spans, cell)))


def is_only_holes(values: Array, fill: float) -> bool:
    """True if the values are all NaN, and that is the fill value. A file's writer leaves such an object out.

    A device's NaN may have other bits than the fill value, which a block that is skipped would get.
    """
    return values.dtype.kind == "f" and fill != fill and bool(np.isnan(values.flat[0]) and np.isnan(values).all())


def located_files() -> Cache[Any]:
    """A cache for what `FileArray.located` gives. Thousands of files can't stay open, but each is parsed only once."""
    return Cache(_LOCATED_BYTES, lambda array: _PARSED_BYTES + array.index_bytes)


class IoResources:
    """What one worker's readers and writers share."""

    def __init__(self, cores: int, cache_bytes: int = 0, batch_bytes: int = 64 << 20, durable: bool = True) -> None:
        """`batch_bytes` bounds the decoded chunks that one read or write has under way."""
        self.cores = cores
        self.cache_bytes = cache_bytes
        self.batch_bytes = batch_bytes
        self.durable = durable
        self.pool = ThreadPoolExecutor(cores, "haloconv-codec")
        self.waiting_pool = ThreadPoolExecutor(max(cores, REQUESTS), "haloconv-io")
        """Threads for work that mostly waits for a disk or a server."""
        self.chunks: Cache[Array | None] = Cache(cache_bytes, lambda chunk: 200 + getattr(chunk, "nbytes", 0))
        self.located = located_files()

    def pool_for(self, store: Store) -> Executor:
        """Where to fetch and decode a store's chunks."""
        return self.pool if store.local_path() else self.waiting_pool

    @functools.cached_property
    def tensorstore(self) -> tuple[Any, Any]:
        """Contexts without and with a cache of decoded chunks."""
        import tensorstore as ts

        limits = {"data_copy_concurrency": {"limit": self.cores}, "file_io_concurrency": {"limit": 2 * self.cores + 2}}
        plain = ts.Context({**limits, "file_io_sync": self.durable})
        return plain, ts.Context({"cache_pool": {"total_bytes_limit": self.cache_bytes}}, plain)


@dataclass(frozen=True)
class StoredArray(ABC):
    name: str
    shape: Shape
    dtype: DType
    """In native byte order."""
    chunks: Shape
    """The least that can be decoded."""
    fill: float
    listing: Listing | None = field(default=None, kw_only=True, compare=False)
    """What was stored when the run began. With it, reading an object that has changed since is an error."""
    cache_name: str = field(default_factory=lambda: uuid.uuid4().hex, init=False, compare=False, repr=False)
    """The name of its decoded chunks in caches. It is random, since two arrays may share a path or their bytes."""

    @property
    def objects(self) -> Shape:
        """The shape of one stored object. A single file is one."""
        return self.shape

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * self.dtype.itemsize

    @property
    def unseen(self) -> str | None:
        """Why `paths` may not name all that the array reads, as a clause. None if it does."""
        return None

    def chunks_in(self, region: Region) -> Iterator[Shape]:
        return cells_in(region, self.chunks)

    def chunk_region(self, index: Shape) -> Region:
        return Region.of([(i * k, min(n, (i + 1) * k)) for i, k, n in zip(index, self.chunks, self.shape)])

    def reader(self, io: IoResources) -> Reader:
        """Every array but a Zarr array has one. Use `open_reader`, which takes them all."""
        raise NotImplementedError

    def viewed_as(self, dtype: DType) -> Self:
        """The same integers with the other sign. It has another `identity`."""
        raise JobError(f"{self.name} holds {self.dtype} that is marked as {dtype}.", f"Convert it to {dtype} first.")

    @abstractmethod
    def identity(self) -> Any:
        """Metadata and a cheap sample of the content, as JSON. Fingerprints hash it, so its form must not change."""

    @abstractmethod
    def is_sampled_whole(self) -> bool:
        """Whether the array is so small that `identity` covers every byte."""

    @abstractmethod
    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        """What is stored for these indices along each axis. No value is read. Raises OSError."""

    @abstractmethod
    def encoding(self) -> str:
        """The format and compression, in words."""

    def paths(self) -> list[str]:
        """Where it lies, for the check that an output doesn't overlap it."""
        return [self.name]

    def check_unchanged(self, region: Region) -> None:  # noqa: B027
        """Raise InputError if a region is no longer what the listing saw. Readers do this after each read."""

    def is_absent(self, region: Region) -> bool:
        """Whether nothing is stored for the region."""
        return False

    def first_missing(self, region: Region) -> str | None:
        """The name of a chunk in the region that isn't stored."""
        return None


def changed_during_run(name: str) -> InputError:
    return InputError(f"{name} was written during the run.", "Let whatever writes the input finish first.")


def gone_during_run(name: str) -> InputError:
    return InputError(
        f"{name} was there when the run began, and is gone.",
        "Restore it if it is input, and stop whatever removes files there.",
    )


def missing_chunk(name: str) -> InputError:
    return InputError(f"The {name} is missing.", "Restore it, or set its input's missing_chunks to fill.")


def refuse_missing(array: StoredArray, regions: Iterable[Region]) -> None:
    """Raise InputError if any of these regions has a chunk that isn't stored."""
    if missing := next(filter(None, map(array.first_missing, regions)), None):
        raise missing_chunk(missing)


def finish_all(futures: list[Future[Any]]) -> list[Any]:
    """The results, or the first error once no task can still touch the caller's buffers."""
    wait(futures)
    return [future.result() for future in futures]


def chunk_reader(array: StoredArray, io: IoResources, pool: Executor, load: Callable[[Shape], Array | None]) -> Reader:
    """A reader for any format that can `load` one chunk by its index. None stands for the fill value."""
    name = array.cache_name

    def copy(part: Region, out: Array) -> None:
        index = tuple(a // n for a, n in zip(part.start, array.chunks))
        chunk = io.chunks.get((name, index), lambda: load(index))
        out[...] = array.fill if chunk is None else chunk[part.folded(array.chunks).slices()]

    def read(region: Region, out: Array) -> None:
        finish_all([pool.submit(copy, part, out[part.slices(region)]) for part in region.split(array.chunks)])

    return read
