"""Which of an array's objects are stored, and in which versions. It comes from a listing: no value is read.

Its size doesn't grow with the array, except for one bit an object when some are absent.
"""

from __future__ import annotations

import bisect
import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

from haloconv.stores.store import Entry
from haloconv_workers.core.region import Region, Shape, ceil_div

_MOST_GROUPS = 1024
DIGEST_MODULUS = 1 << 48


def objects_holding(indices: Sequence[int], length: int) -> Sequence[int]:
    """Along one axis, the objects of this length that hold any of these indices, in rising order."""
    if isinstance(indices, range) and indices.step <= length:
        return range(indices[0] // length, indices[-1] // length + 1)
    return sorted({index // length for index in indices})


@dataclass(frozen=True)
class ObjectGrid:
    """The objects of an array that a job needs, gathered into at most 1024 boxes called groups.

    Ledgers hold a digest for each group, so the grouping must not change.
    """

    object_shape: Shape
    indices: tuple[Sequence[int], ...]
    """Along each axis, the objects' indices in rising order."""

    @classmethod
    def holding(cls, indices: Sequence[Sequence[int]], object_shape: Shape) -> ObjectGrid:
        return cls(object_shape, tuple(map(objects_holding, indices, object_shape)))

    @property
    def size(self) -> int:
        return math.prod(map(len, self.indices))

    @functools.cached_property
    def _group_shape(self) -> Shape:
        counts = [len(along) for along in self.indices]
        shape = [1] * len(counts)
        while math.prod(groups := list(map(ceil_div, counts, shape))) > _MOST_GROUPS:
            shape[groups.index(max(groups))] *= 2
        return tuple(shape)

    @property
    def groups(self) -> int:
        return math.prod(ceil_div(len(along), n) for along, n in zip(self.indices, self._group_shape))

    @functools.cached_property
    def _axes(self) -> list[tuple[Sequence[int], int, int, int]]:
        """For each axis: its indices, their number, the length of a group, and the number of groups."""
        return [(own, len(own), n, ceil_div(len(own), n)) for own, n in zip(self.indices, self._group_shape)]

    @functools.cached_property
    def _members(self) -> list[Container[int]]:
        return [along if isinstance(along, range) else frozenset(along) for along in self.indices]

    def includes(self, index: Sequence[int]) -> bool:
        """Whether the grid has this object, or any whose index starts with these numbers."""
        return all(map(operator.contains, self._members, index))

    def locate(self, index: Shape) -> tuple[int, int]:
        """An object's number in C order, and the number of its group."""
        number = group = 0
        for (along, count, length, groups), i in zip(self._axes, index):
            position = bisect.bisect_left(along, i)
            number = number * count + position
            group = group * groups + position // length
        return number, group

    def objects_in(self, region: Region) -> Iterator[Shape]:
        spans = zip(region.spans, self.object_shape)
        return itertools.product(*(range(start // n, ceil_div(stop, n)) for (start, stop), n in spans))


def _digest(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=6).digest())


@dataclass(frozen=True)
class Listing:
    grid: ObjectGrid
    stored: int
    """How many of the grid's objects are stored."""
    bitmap: bytes | None
    """One bit for each object, set if it is stored. None if all are, or none."""
    newest: int | None
    """The highest version of any object. None allows objects to be added and written again."""
    sizes: tuple[int, ...]
    """For each group, a digest of which objects are stored and of their sizes. It is 0 if none is."""
    versions: tuple[int, ...]
    """For each group, a digest of its objects' versions."""
    nbytes: int = 0
    """The total size of the stored objects."""

    @classmethod
    def of(cls, grid: ObjectGrid, objects: Iterable[tuple[Shape, Entry]]) -> Listing:
        bitmap = bytearray(ceil_div(grid.size, 8))
        sizes = [0] * grid.groups
        versions = [0] * grid.groups
        stored = newest = nbytes = 0
        for index, entry in objects:
            number, group = grid.locate(index)
            bitmap[number // 8] |= 1 << number % 8
            # Sums don't depend on the order of the listing.
            sizes[group] = (sizes[group] + _digest(number, entry.size)) % DIGEST_MODULUS
            versions[group] = (versions[group] + _digest(number, entry.version)) % DIGEST_MODULUS
            stored += 1
            nbytes += entry.size
            newest = max(newest, entry.version)
        kept_bitmap = bytes(bitmap) if 0 < stored < grid.size else None
        return cls(grid, stored, kept_bitmap, newest, tuple(sizes), tuple(versions), nbytes)

    @property
    def absent(self) -> int:
        return self.grid.size - self.stored

    def has(self, index: Shape) -> bool:
        if self.bitmap is None:
            return self.stored > 0
        number, _ = self.grid.locate(index)
        return bool(self.bitmap[number // 8] >> number % 8 & 1)

    def absent_in(self, region: Region) -> int:
        return sum(not self.has(index) for index in self.grid.objects_in(region)) if self.absent else 0
