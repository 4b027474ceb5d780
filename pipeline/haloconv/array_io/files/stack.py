"""Arrays of one shape, stacked along new first axes: planes in a folder, or channels and times in HDF5 files."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import itertools
import os
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from haloconv.array_io.array import IoResources, located_files
from haloconv.array_io.files.array import FileArray, Filler
from haloconv.array_io.files.scattered import Loader, ScatteredArray
from haloconv.array_io.listing import ObjectGrid
from haloconv.array_io.sampling import spread
from haloconv.base.regular_files import check_mode
from haloconv.stores.store import REQUESTS, Entry, batched, with_retries
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape

_SAMPLED_PARTS = 8
_OPEN_FILES = 32
_FILES_A_THREAD = 256


@dataclass(frozen=True)
class FileStack(ScatteredArray):
    """Each part is one object. The parts differ from the first only in their file and member."""

    first: FileArray
    locations: tuple[tuple[str, Any], ...]
    """Each part's file and member, in C order."""

    @classmethod
    def of(cls, name: str, counts: Shape, first: FileArray, locations: Sequence[tuple[str, Any]]) -> FileStack:
        """`counts` has the lengths of the new axes."""
        chunks = (1,) * len(counts) + first.chunks
        return cls(name, counts + first.shape, first.dtype, chunks, first.fill, first, tuple(locations))

    @property
    def _counts(self) -> Shape:
        return self.shape[: len(self.shape) - len(self.first.shape)]

    @property
    def objects(self) -> Shape:
        return (1,) * len(self._counts) + self.first.shape

    @property
    def member(self) -> Any:
        return self.first.member

    def _number(self, index: Shape) -> int:
        return functools.reduce(lambda number, pair: number * pair[1] + pair[0], zip(index, self._counts), 0)

    def _part(self, number: int) -> FileArray:
        name, member = self.locations[number]
        return dataclasses.replace(self.first, name=name, member=member)

    def encoding(self) -> str:
        return self.first.encoding()

    def paths(self) -> list[str]:
        return list(dict.fromkeys(name for name, _ in self.locations))

    def object_name(self, index: Shape) -> str:
        return self.locations[self._number(index)][0]

    def version(self, index: Shape) -> int | None:
        with contextlib.suppress(FileNotFoundError):
            return with_retries(lambda: os.stat(self.object_name(index))).st_mtime_ns
        return None

    def entries(self, grid: ObjectGrid) -> Iterator[tuple[Shape, Entry]]:
        def describe(indices: list[Shape]) -> list[tuple[Shape, Entry]]:
            names = list(map(self.object_name, indices))
            statuses = list(map(os.stat, names))
            for name, status in zip(names, statuses):
                check_mode(name, status.st_mode)
            return [(index, Entry("", status.st_size, status.st_mtime_ns)) for index, status in zip(indices, statuses)]

        # On a shared file system each file's size is a request to a server, so several threads ask.
        with ThreadPoolExecutor(REQUESTS) as pool:
            for described in pool.map(describe, batched(itertools.product(*grid.indices), _FILES_A_THREAD)):
                yield from described

    def identity(self) -> Any:
        locations = [(os.path.basename(name), member) for name, member in self.locations]
        with ThreadPoolExecutor(_SAMPLED_PARTS) as pool:
            sample = list(pool.map(lambda n: self._part(n).identity(), spread(len(locations), _SAMPLED_PARTS)))
        return {
            "shape": self.shape,
            "dtype": self.dtype.name,
            "places": hashlib.sha256(repr(locations).encode()).hexdigest(),
            "sample": sample,
        }

    def is_sampled_whole(self) -> bool:
        numbers = range(len(self.locations))
        return len(numbers) <= _SAMPLED_PARTS and all(self._part(number).is_sampled_whole() for number in numbers)

    def filler(self) -> Filler:
        """A function that fills an array with one chunk's region. It keeps no chunks, and checks for no change."""
        located = located_files()
        opened: Cache[Filler] = Cache(_OPEN_FILES)
        new_axes = len(self._counts)

        def locate(number: int) -> FileArray:
            part: FileArray = located.get(number, lambda: self._part(number).located())
            return part

        def fill_part(number: int, region: Region, out: Array) -> None:
            opened.get(number, lambda: _opened(locate(number)))(region, out)

        def fill(region: Region, out: Array) -> None:
            within_part = Region(region.start[new_axes:], region.stop[new_axes:])
            with self.blaming(region):
                with_retries(lambda: fill_part(self._number(region.start), within_part, out[(0,) * new_axes]))

        return fill

    def loader(self, io: IoResources) -> Loader:
        fill = self.filler()

        def load(region: Region) -> Array:
            fill(region, values := np.empty(region.shape, self.dtype))
            return values

        return load


def _opened(part: FileArray) -> Filler:
    """Open a part's file. It is closed when the function is no longer used."""
    with contextlib.ExitStack() as files:
        fill = functools.partial(part.opened_to_fill(files))
        weakref.finalize(fill, files.pop_all().close)
    return fill
