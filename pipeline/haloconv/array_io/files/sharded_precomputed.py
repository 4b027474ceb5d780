"""A sharded scale of a Neuroglancer precomputed volume, which tensorstore reads from a folder or a web server."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from haloconv.array_io.array import IoResources
from haloconv.array_io.files.chunk_files import SAMPLED_OBJECTS, SAMPLER
from haloconv.array_io.files.scattered import Loader, ScatteredArray
from haloconv.array_io.listing import ObjectGrid
from haloconv.array_io.sampling import spread
from haloconv.stores.store import Entry, Store, join
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, ceil_div

_INDEX_CACHE_BYTES = 16 << 20


@dataclass(frozen=True)
class ShardedPrecomputed(ScatteredArray):
    """A hash may send a chunk to any shard, so all the shards count as one object."""

    store: Store
    metadata: dict[str, Any]
    """The spec for tensorstore, without a kvstore."""
    kvstore: str
    """The volume's URL for tensorstore."""

    @property
    def member(self) -> str:
        return str(self.metadata["scale_metadata"]["key"])

    @property
    def is_local(self) -> bool:
        return self.store.local_path() is not None

    def encoding(self) -> str:
        return f"Neuroglancer precomputed, sharded, {self.metadata['scale_metadata']['encoding']}"

    def object_name(self, index: Shape) -> str:
        return self.store.label(self.member)

    def version(self, index: Shape) -> int | None:
        """The folder's time, which changes when a shard is added or removed."""
        with contextlib.suppress(FileNotFoundError):
            return os.stat(self.object_name(index)).st_mtime_ns
        return None

    def entries(self, grid: ObjectGrid) -> Iterator[tuple[Shape, Entry]]:
        index = (0,) * len(self.shape)
        shards = [entry for entry in self.store.walk(self.member) if entry.key.endswith(".shard")]
        if (version := self.version(index)) is not None:
            newest = max([version, *(entry.version for entry in shards)])
            yield index, Entry(self.member, sum(entry.size for entry in shards), newest)

    def identity(self) -> Any:
        bits = self.metadata["scale_metadata"]["sharding"]["shard_bits"]
        names = [f"{number:0{ceil_div(bits, 4)}x}.shard" for number in spread(1 << bits, SAMPLED_OBJECTS)]
        return {"metadata": self.metadata, "sample": SAMPLER.sample(self.store, [join(self.member, n) for n in names])}

    def is_sampled_whole(self) -> bool:
        return False

    def _opened(self, parent: Any = None) -> Any:
        import tensorstore as ts

        context = ts.Context({"cache_pool": {"total_bytes_limit": _INDEX_CACHE_BYTES}}, parent)
        spec = {**self.metadata, "kvstore": self.kvstore, "recheck_cached_data": False}
        return ts.open(spec, open=True, read=True, context=context).result().T.translate_to[0]

    def first_missing(self, region: Region) -> str | None:
        found = self._opened()[(..., *region.slices()[-3:])].storage_statistics(query_fully_stored=True).result()
        return None if found.fully_stored else f"chunk of {self.object_name(())} in {region}"

    def loader(self, io: IoResources) -> Loader:
        volume = self._opened(io.tensorstore[0])

        def load(region: Region) -> Array:
            return volume[(..., *region.slices()[-3:])].read().result().reshape(region.shape)

        return load
