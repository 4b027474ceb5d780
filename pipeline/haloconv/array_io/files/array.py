"""An array in a single file."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import math
import os
import threading
import weakref
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

import numpy as np

from haloconv.array_io.array import IoResources, Reader, StoredArray, changed_during_run, chunk_reader
from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.stores.store import Entry, with_retries
from haloconv_workers.core.errors import DamageError, JobError, cause_of
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Region, Shape, ceil_div, slab_shape

T = TypeVar("T")
Filler = Callable[[Region, Array], None]
"""A function that fills an array with the values of one chunk's region. It is safe on several threads."""

_SAMPLES = 64
_SAMPLE_BYTES = 128 << 10
_SLAB_BYTES = 1 << 20


def unchunked_shape(shape: Shape, itemsize: int) -> Shape:
    """A chunk for an array that has none: a stretch of it in C order."""
    return slab_shape(shape, _SLAB_BYTES // itemsize)


@dataclass(frozen=True)
class FileArray(StoredArray):
    """An array in one file. Its `name` is the file's path."""

    member: Any
    """Which of the file's arrays it is."""
    description: str
    reading: str | None = field(default=None, kw_only=True)
    """How its values differ from the stored ones, if they do. Fingerprints have this word."""

    @abstractmethod
    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        """Open the file. The function returns the values of one chunk's region, and is safe on several threads."""

    def descriptor(self, files: contextlib.ExitStack) -> int:
        """Open the file for `os.pread`, which is safe on several threads."""
        descriptor = os.open(self.name, os.O_RDONLY)
        files.callback(os.close, descriptor)
        return descriptor

    def located(self) -> FileArray:
        """The same array in the form that is quickest to read, once its file has been parsed in this process."""
        return self

    @property
    def index_bytes(self) -> int:
        """About the memory that it takes to know where the values lie."""
        return 0

    def viewed_as(self, dtype: DType) -> Self:
        # Copying a chunk into a block keeps the bits.
        return replace(self, dtype=dtype, reading=dtype.name)

    def encoding(self) -> str:
        return self.description

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        """As `opened`, but the values go into the caller's array."""
        read = self.opened(files)

        def fill(region: Region, out: Array) -> None:
            out[...] = read(region)

        return fill

    def reader(self, io: IoResources) -> Reader:
        load = self._on_demand(lambda files: io.located.get(self.cache_name, self.located).opened(files))
        return chunk_reader(self, io, io.pool, lambda index: load(self.chunk_region(index)))

    def filler(self) -> Filler:
        """A function that fills an array with one chunk's region. It keeps no chunks, and checks for no change."""
        return self._on_demand(lambda files: self.located().opened_to_fill(files))

    def _on_demand(self, opened: Callable[[contextlib.ExitStack], Callable[..., T]]) -> Callable[..., T]:
        """The file opens at the first call, and closes with the function. Failures become InputError."""
        lock = threading.Lock()
        files = contextlib.ExitStack()
        handles: list[Callable[..., T]] = []

        def load(region: Region, *more: Array) -> T:
            try:
                with lock:
                    handles[:] = handles or [opened(files)]
                return with_retries(lambda: handles[0](region, *more))
            except MemoryError:
                raise
            except Exception as error:
                raise DamageError(
                    f"Can't read {region} of {self.name}: {cause_of(error)}", "Restore the file from its source."
                ) from error

        weakref.finalize(load, files.close)
        return load

    def check_unchanged(self, region: Region) -> None:
        # A file that is gone can still be read through the open handle.
        with contextlib.suppress(OSError):
            if self.listing and os.stat(self.name).st_mtime_ns > (self.listing.newest or math.inf):
                raise changed_during_run(self.name)

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        status = os.stat(self.name)
        entry = Entry(self.name, status.st_size, status.st_mtime_ns)
        return Listing.of(ObjectGrid.holding(indices, self.shape), [((0,) * len(self.shape), entry)])

    def is_sampled_whole(self) -> bool:
        return os.path.getsize(self.name) <= _SAMPLES * _SAMPLE_BYTES

    def identity(self) -> Any:
        size = os.path.getsize(self.name)
        digest = hashlib.sha256()
        with open(self.name, "rb") as file:
            for start in [*range(0, size, max(_SAMPLE_BYTES, ceil_div(size, _SAMPLES))), max(0, size - _SAMPLE_BYTES)]:
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, start))
        reading = {"reading": self.reading} if self.reading else {}
        return {"member": self.member, "shape": self.shape, "size": size, "sample": digest.hexdigest(), **reading}


@dataclass(frozen=True)
class FillingArray(FileArray):
    """A file array that decodes straight into its caller's memory."""

    @abstractmethod
    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler: ...

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        fill = self.opened_to_fill(files)

        def read(region: Region) -> Array:
            fill(region, values := np.empty(region.shape, self.dtype))
            return values

        return read


@dataclass(frozen=True)
class RawArray(FileArray):
    """Uncompressed values from `offset` on. They are read, not mapped, so a worker's memory stays bounded."""

    offset: int
    stored: DType
    fortran: bool

    @classmethod
    def at(
        cls, path: str, member: Any, kind: str, shape: Shape, dtype: DType, offset: int, fortran: bool = False
    ) -> RawArray:
        needed = offset + math.prod(shape) * dtype.itemsize
        size = os.path.getsize(path)
        if size < needed:
            raise JobError(f"{path} is cut short: it has {size:,} bytes, and needs {needed:,}.", "Copy it again.")
        order = -1 if fortran else 1
        # Pieces of rows would each need a read of their own, so wide rows are cut less than they are stacked.
        chunks = _tile(shape[::order], dtype.itemsize)[::order]
        return cls(
            path, shape, dtype.newbyteorder("="), chunks, 0, member, f"{kind}, uncompressed", offset, dtype, fortran
        )

    def _read(self, descriptor: int, region: Region, values: Array) -> None:
        """`values` is contiguous, in the file's order of axes."""
        order = -1 if self.fortran else 1
        shape = self.shape[::order]
        whole_rows = len(shape) < 2 or values.shape[-1] == shape[-1]
        first = int(np.ravel_multi_index(region.start[::order], shape))
        for row, part in enumerate([values.reshape(-1)] if whole_rows else values.reshape(-1, values.shape[-1])):
            position = self.offset + (first + row * shape[-1]) * values.itemsize
            if os.preadv(descriptor, [part.view(np.uint8).data], position) != part.nbytes:
                raise ValueError("the file is cut short")

    def _read_new(self, descriptor: int, region: Region) -> Array:
        values = np.empty(region.shape, self.stored, "F" if self.fortran else "C")
        self._read(descriptor, region, values.T if self.fortran else values)
        return values

    def opened(self, files: contextlib.ExitStack) -> Callable[[Region], Array]:
        return functools.partial(self._read_new, self.descriptor(files))

    def opened_to_fill(self, files: contextlib.ExitStack) -> Filler:
        descriptor = self.descriptor(files)
        is_as_in_memory = self.stored.isnative and not self.fortran

        def fill(region: Region, out: Array) -> None:
            if is_as_in_memory and out.flags.c_contiguous:
                self._read(descriptor, region, out)
            else:
                out[...] = self._read_new(descriptor, region)

        return fill


def _tile(shape: Shape, itemsize: int) -> Shape:
    row = 32 << 10
    if len(shape) < 2 or shape[-1] * itemsize <= row:
        return unchunked_shape(shape, itemsize)
    return *(1,) * (len(shape) - 2), min(shape[-2], _SLAB_BYTES // row), row // itemsize
