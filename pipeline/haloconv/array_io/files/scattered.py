"""An array that lies in many files or objects, and is not Zarr."""

from __future__ import annotations

import contextlib
import socket
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from haloconv.array_io.array import IoResources, Reader, StoredArray, cells_in, changed_during_run, chunk_reader
from haloconv.array_io.listing import Listing, ObjectGrid
from haloconv.stores.store import Entry
from haloconv_workers.core.errors import DamageError, HaloconvError, InputError
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

Loader = Callable[[Region], Array | None]
"""Given one chunk's region, its values. None stands for the fill value. Safe on several threads."""


def _library_message(error: Exception) -> str:
    """A library's message as a sentence, without the lines of source code that tensorstore appends."""
    return str(error).partition(" [source locations")[0].rstrip(".") + "."


@dataclass(frozen=True)
class ScatteredArray(StoredArray):
    """Each object is a box of the shape `objects`."""

    @property
    @abstractmethod
    def member(self) -> Any:
        """What tells it from other arrays of the same name."""

    @abstractmethod
    def entries(self, grid: ObjectGrid) -> Iterator[tuple[Shape, Entry]]:
        """The stored objects of the grid, with their indices. Raises OSError."""

    @abstractmethod
    def object_name(self, index: Shape) -> str: ...

    @abstractmethod
    def version(self, index: Shape) -> int | None:
        """An object's version on a file system, or None if it is gone."""

    @abstractmethod
    def loader(self, io: IoResources) -> Loader: ...

    @property
    def is_local(self) -> bool:
        return True

    def list_objects(self, indices: Sequence[Sequence[int]]) -> Listing:
        grid = ObjectGrid.holding(indices, self.objects)
        return Listing.of(grid, self.entries(grid))

    def gone(self, index: Shape) -> InputError:
        return InputError(
            f"{self.object_name(index)} was there when the run began, and a worker on {socket.gethostname()} doesn't "
            "find it.",
            "Keep the input in place, where all workers can read it.",
        )

    @contextlib.contextmanager
    def blaming(self, region: Region) -> Iterator[None]:
        """Turn a failure to read a chunk's region into an error that names its object."""
        try:
            yield
        except (HaloconvError, MemoryError):
            raise
        except Exception as error:
            name = self.object_name(next(cells_in(region, self.objects)))
            raise DamageError(f"Can't read {name}: {_library_message(error)}", "Restore it from its source.") from error

    def reader(self, io: IoResources) -> Reader:
        read_chunk = self.loader(io)

        def load(index: Shape) -> Array | None:
            with self.blaming(region := self.chunk_region(index)):
                return read_chunk(region)

        pool: Executor = io.pool if self.is_local else io.waiting_pool
        return chunk_reader(self, io, pool, load)

    def check_unchanged(self, region: Region) -> None:
        # An object store is not asked again. The listing before publishing notices an object that was written.
        listing = self.listing
        if listing is None or listing.newest is None or not self.is_local:
            return
        for index in cells_in(region, self.objects):
            version = self.version(index)
            if version is None and listing.has(index):
                raise self.gone(index)
            if version is not None and (version > listing.newest or not listing.has(index)):
                raise changed_during_run(self.object_name(index))
