"""The keys under which a Zarr array stores its chunks or shards."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from haloconv.array_io.listing import ObjectGrid
from haloconv.array_io.zarr import codecs
from haloconv_workers.core.region import Shape

_OBJECTS_A_PREFIX = 50_000
_MOST_PREFIXES = 100_000


@functools.cache
def _key_pattern(start: str, separator: str) -> re.Pattern[str]:
    number = "(?:0|[1-9][0-9]*)"
    return re.compile(f"{re.escape(start)}{number}(?:{re.escape(separator)}{number})*")


class KeyEncoding(NamedTuple):
    """How an index becomes a key such as `c/0/1/2` or `0.1.2`. Keys are relative to the array."""

    start: str
    separator: str

    @classmethod
    def of(cls, metadata: Mapping[str, Any]) -> KeyEncoding:
        if metadata["zarr_format"] == 2:
            return cls("", metadata.get("dimension_separator") or ".")
        name, settings = codecs.named(metadata["chunk_key_encoding"])
        if name == "default":
            separator = settings.get("separator", "/")
            return cls(f"c{separator}", separator)
        return cls("", settings.get("separator", "."))

    def key(self, index: Shape) -> str:
        return self.start + self.separator.join(map(str, index))

    def parse(self, key: str) -> Shape | None:
        """The numbers in a key, or in a folder on the way to one. None for any other name."""
        if _key_pattern(*self).fullmatch(key):
            return tuple(map(int, key[len(self.start) :].split(self.separator)))
        return () if f"{key}/" == self.start else None


class GridKeys(NamedTuple):
    """A `KeyFilter` for the objects of a grid."""

    encoding: KeyEncoding
    grid: ObjectGrid

    def prefixes(self) -> Iterator[str]:
        counts = [len(along) for along in self.grid.indices]
        depth = 0
        while (
            depth < len(counts) - 1
            and math.prod(counts[depth:]) > _OBJECTS_A_PREFIX
            and math.prod(counts[: depth + 1]) <= _MOST_PREFIXES
        ):
            depth += 1
        for index in itertools.product(*self.grid.indices[:depth]):
            yield self.encoding.key(index) + self.encoding.separator if index else self.encoding.start

    def wants(self, key: str) -> bool:
        index = self.encoding.parse(key)
        return index is not None and len(index) == len(self.grid.indices) and self.grid.includes(index)

    def leads_to_wanted(self, folder: str) -> bool:
        index = self.encoding.parse(folder) if self.encoding.separator == "/" else None
        return index is not None and len(index) < len(self.grid.indices) and self.grid.includes(index)
