"""N5 and Neuroglancer precomputed arrays, with one object for each chunk.

Chunks are fetched from the store as Zarr's are, and tensorstore decodes them. Both formats list x first, so the axes
here are in the reverse order.
"""

from __future__ import annotations

import itertools
import math
import re
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from haloconv.array_io.array import IoResources
from haloconv.array_io.files.scattered import Loader, ScatteredArray
from haloconv.array_io.listing import ObjectGrid
from haloconv.array_io.sampling import ObjectSampler, spread_over_grid
from haloconv.array_io.zarr.chunk_keys import GridKeys, KeyEncoding
from haloconv.stores.archive import Archive
from haloconv.stores.folder import Folder
from haloconv.stores.store import Entry, Store, join
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

SAMPLED_OBJECTS = 64
SAMPLER = ObjectSampler(head_bytes=256 << 10, tail_bytes=0)
_CHUNK_NAME = re.compile(r"(-?\d+)--?\d+_(-?\d+)--?\d+_(-?\d+)--?\d+(\.gz|\.br|\.zstd|\.xz|\.bz2)?")


def open_decoder(spec: dict[str, Any], objects: dict[str, bytes], context: Any = None) -> Any:
    """tensorstore's view of an array in memory. Raises ValueError for metadata that it doesn't support."""
    import tensorstore as ts

    memory = ts.KvStore.open("memory://").result()
    for key, content in objects.items():
        memory[key] = content
    spec = {**spec, "fill_missing_data_reads": False}
    return ts.open(spec, kvstore=memory, open=True, assume_metadata=True, context=context).result().T.translate_to[0]


@dataclass(frozen=True)
class ChunkFiles(ScatteredArray):
    store: Store
    metadata: dict[str, Any]
    """The spec for tensorstore, without a kvstore."""

    @abstractmethod
    def key(self, index: Shape) -> str: ...

    @abstractmethod
    def decode(self, content: bytes, region: Region, context: Any) -> Array: ...

    @property
    def objects(self) -> Shape:
        return self.chunks

    @property
    def is_local(self) -> bool:
        return isinstance(self.store, Folder)

    @property
    def member(self) -> str:
        return self.key((0,) * len(self.shape))

    def paths(self) -> list[str]:
        return [getattr(self.store, "file", self.name)]

    def object_name(self, index: Shape) -> str:
        return self.store.label(self.key(index))

    def version(self, index: Shape) -> int | None:
        assert isinstance(self.store, Folder)
        entry = self.store.entry(self.key(index))
        return entry.version if entry else None

    def _sampled_keys(self) -> list[str]:
        counts = list(map(ceil_div, self.shape, self.chunks))
        return [self.key(index) for index in spread_over_grid(counts, SAMPLED_OBJECTS)]

    def _check_stored_size(self, key: str) -> None:
        """Raise JobError if a chunk in a zip file would inflate to far more than its values can take."""
        if isinstance(self.store, Archive):
            self.store.check_inflated_size(key, math.prod(self.chunks))

    def identity(self) -> Any:
        for key in self._sampled_keys():
            self._check_stored_size(key)
        sample = SAMPLER.sample(self.store, self._sampled_keys())
        return {"metadata": self.metadata, "shape": self.shape, "member": self.member, "sample": sample}

    def is_sampled_whole(self) -> bool:
        is_few = math.prod(map(ceil_div, self.shape, self.chunks)) <= SAMPLED_OBJECTS
        return is_few and SAMPLER.reads_whole(self.store, self._sampled_keys())

    def _exists(self, index: Shape) -> bool:
        return self.listing.has(index) if self.listing else self.store.size(self.key(index)) is not None

    def is_absent(self, region: Region) -> bool:
        return not any(map(self._exists, self.chunks_in(region)))

    def first_missing(self, region: Region) -> str | None:
        missing = itertools.filterfalse(self._exists, self.chunks_in(region))
        return next((f"chunk {self.object_name(index)}" for index in missing), None)

    def loader(self, io: IoResources) -> Loader:
        def load(region: Region) -> Array | None:
            index = next(self.chunks_in(region))
            self._check_stored_size(self.key(index))
            if (content := self.store.read(self.key(index))) is not None:
                return self.decode(content, region, io.tensorstore[0])
            self.store.check_absent(self.key(index))
            if self.listing and self.listing.has(index):
                raise self.gone(index)
            return None

        return load


@dataclass(frozen=True)
class N5Array(ChunkFiles):
    """One data set, or several alike that are stacked along new first axes."""

    folders: tuple[str, ...]
    """The key of each data set, in C order."""

    @property
    def _new_axes(self) -> int:
        return len(self.shape) - len(self.metadata["metadata"]["dimensions"])

    def _folder(self, index: Shape) -> str:
        count = self._new_axes
        return self.folders[np.ravel_multi_index((0, *index[:count]), (1, *self.shape[:count]))]

    def _own_key(self, index: Shape) -> str:
        return "/".join(map(str, reversed(index[self._new_axes :])))

    def key(self, index: Shape) -> str:
        return join(self._folder(index), self._own_key(index))

    def encoding(self) -> str:
        return f"N5, {self.metadata['metadata']['compression']['type']}"

    def entries(self, grid: ObjectGrid) -> Iterator[tuple[Shape, Entry]]:
        count = self._new_axes
        keys = GridKeys(KeyEncoding("", "/"), ObjectGrid(self.chunks[count:][::-1], grid.indices[count:][::-1]))
        for outer in itertools.product(*grid.indices[:count]):
            for entry in self.store.walk(self._folder(outer), keys):
                yield (*outer, *reversed(keys.encoding.parse(entry.key) or ())), entry

    def decode(self, content: bytes, region: Region, context: Any) -> Array:
        decoder = open_decoder(self.metadata, {self._own_key(next(self.chunks_in(region))): content}, context)
        return decoder[region.slices()[self._new_axes :]].read().result().reshape(region.shape)


@dataclass(frozen=True)
class PrecomputedArray(ChunkFiles):
    """One scale that is not sharded. It has a first axis for channels only if there are several."""

    suffix: str
    """CloudVolume adds ".gz" to the chunks that it compresses on a disk."""

    @property
    def scale(self) -> dict[str, Any]:
        found: dict[str, Any] = self.metadata["scale_metadata"]
        return found

    def span(self, axis: int, index: int) -> str:
        """Part of a chunk's name, along x, y or z."""
        offset = self.scale["voxel_offset"][axis]
        length = self.chunks[-1 - axis]
        return f"{offset + index * length}-{offset + min(self.shape[-1 - axis], (index + 1) * length)}"

    def _plain_key(self, index: Shape) -> str:
        return join(self.scale["key"], "_".join(self.span(axis, index[-1 - axis]) for axis in range(3)))

    def key(self, index: Shape) -> str:
        return self._plain_key(index) + self.suffix

    def index_of(self, name: str) -> Shape | None:
        """The chunk that has a name. Raises OSError for one that would be overlooked."""
        if not (match := _CHUNK_NAME.fullmatch(name)):
            return None
        starts = zip(map(int, match.groups()[:3]), self.scale["voxel_offset"], reversed(self.chunks))
        index = (0, *reversed([(start - offset) // length for start, offset, length in starts]))[-len(self.shape) :]
        if self._plain_key(index).rpartition("/")[2] + (match[4] or "") != name:
            return None
        if (match[4] or "") != self.suffix:
            raise OSError(0, f"the chunk {name} is compressed in an unknown way, or unlike the others")
        return index

    def encoding(self) -> str:
        return f"Neuroglancer precomputed, {self.scale['encoding']}"

    def entries(self, grid: ObjectGrid) -> Iterator[tuple[Shape, Entry]]:
        for entry in self.store.walk(self.scale["key"], _ChunkNames(self, grid)):
            yield self.index_of(entry.key) or (), entry

    def decode(self, content: bytes, region: Region, context: Any) -> Array:
        plain_bytes = region.size * self.dtype.itemsize
        is_plain = not self.suffix and self.scale["encoding"] == "raw" and len(content) == plain_bytes
        # A bucket hands out a chunk that was stored with Content-Encoding: gzip as it is.
        if content.startswith(b"\x1f\x8b\x08") and not is_plain:
            inflater = zlib.decompressobj(wbits=31)
            content = inflater.decompress(content, 4 * self.chunk_bytes + (1 << 20))
            if not inflater.eof:
                raise ValueError("it is cut short, or inflates to more than a chunk")
        decoder = open_decoder(self.metadata, {self._plain_key(next(self.chunks_in(region))): content}, context)
        return decoder[(..., *region.slices()[-3:])].read().result().reshape(region.shape)


class _ChunkNames(NamedTuple):
    """A `KeyFilter` for the chunks of a grid."""

    array: PrecomputedArray
    grid: ObjectGrid

    def prefixes(self) -> Iterator[str]:
        return (f"{self.array.span(0, index)}_" for index in self.grid.indices[-1])

    def wants(self, key: str) -> bool:
        index = self.array.index_of(key)
        return index is not None and self.grid.includes(index)

    def leads_to_wanted(self, folder: str) -> bool:
        return False
