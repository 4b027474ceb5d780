"""Makes a missing chunk an error where an array from Python reads through zarr-python."""

from __future__ import annotations

import asyncio
from typing import Any

from zarr.storage import StorePath, WrapperStore

from haloconv.array_io.array import missing_chunk
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.stores.store import METADATA
from haloconv_workers.core.region import Region


class _StrictStore(WrapperStore[Any]):
    """A store that raises InputError where zarr-python would read the fill value."""

    def __init__(self, store: Any, path: str = "", stored: ZarrArray | None = None) -> None:
        super().__init__(store)
        self._prefix = f"{path}/" if path else ""
        self._stored = stored
        self._whole_shards: set[str] = set()

    def _check_shard(self, key: str) -> None:
        """A shard that is there may still lack some of its chunks."""
        array = self._stored
        assert array is not None
        if (index := array.key_encoding.parse(key.removeprefix(self._prefix))) is not None:
            shard = Region.of([(i * n, (i + 1) * n) for i, n in zip(index, array.objects)])
            if missing := array.first_missing(shard.intersection(Region.whole(array.shape))):
                raise missing_chunk(missing)
        self._whole_shards.add(key)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if self._stored and self._stored.sharding and key not in self._whole_shards:
            await asyncio.to_thread(self._check_shard, key)
        content = await super().get(key, prototype, byte_range)
        if content is None and key.rpartition("/")[2] not in METADATA:
            name = self._stored.store.label(key.removeprefix(self._prefix)) if self._stored else key
            raise missing_chunk(f"chunk {name}")
        return content


def strict_store_path(store: Any, path: str, stored: ZarrArray | None) -> StorePath:
    """The place of an array in one of zarr-python's stores. `stored` is the same array, if it has a path."""
    return StorePath(_StrictStore(store, path, stored), path)
