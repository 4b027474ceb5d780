"""Checks each chunk that an array from Python reads through zarr-python."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from zarr.storage import StorePath, WrapperStore

from haloconv.array_io.array import missing_chunk, refuse_missing
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.nodes import read_node
from haloconv.base.python_arrays import Location
from haloconv.stores.opening import open_store
from haloconv.stores.store import METADATA
from haloconv_workers.core.errors import JobError
from haloconv_workers.core.region import Region


def zarr_array_at(location: Location) -> ZarrArray | None:
    """The Zarr array at a location, or None if there is none that haloconv could read itself. Raises OSError."""
    with contextlib.suppress(JobError):
        store = open_store(location.path, location.storage_options)
        if (node := read_node(store)) and node.is_array:
            return node.array(store)
    return None


class ChunkChecks(NamedTuple):
    """The checks that a copy of an array makes on the Zarr chunks that it reads."""

    strict: bool
    """True if a chunk that was never stored is an error too."""
    listed: Mapping[str, ZarrArray]
    """The Zarr arrays with their listings, by path. A chunk that differs from its listing is an error."""


class _CheckedStore(WrapperStore[Any]):
    """A store that raises InputError where zarr-python would read a wrong value without noticing."""

    def __init__(self, store: Any, path: str = "", stored: ZarrArray | None = None, strict: bool = True) -> None:
        super().__init__(store)
        self._prefix = f"{path}/" if path else ""
        self._stored = stored
        self._strict = strict
        self._whole_shards: set[str] = set()

    def _check_object(self, array: ZarrArray, key: str, was_found: bool) -> None:
        """Check a chunk or a shard that has just been read."""
        index = array.key_encoding.parse(key)
        if index is None or len(index) != len(array.shape):
            return
        box = Region.of([(i * n, (i + 1) * n) for i, n in zip(index, array.objects)])
        region = box.intersection(Region.whole(array.shape))
        if array.listing:
            if not was_found:
                array.check_absent(index)
            # One voxel is enough to name the object, and a shard may have thousands of chunks.
            array.check_unchanged(Region.of([(start, start + 1) for start in region.start]))
        # A shard that is there may still lack some of its chunks.
        if self._strict and array.sharding and key not in self._whole_shards:
            refuse_missing(array, [region])
            self._whole_shards.add(key)

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        content = await super().get(key, prototype, byte_range)
        if key.rpartition("/")[2] in METADATA:
            return content
        own_key = key.removeprefix(self._prefix)
        if self._stored:
            await asyncio.to_thread(self._check_object, self._stored, own_key, content is not None)
        if content is None and self._strict:
            raise missing_chunk(f"chunk {self._stored.store.label(own_key) if self._stored else key}")
        return content


def checked_store_path(store: Any, path: str, location: Location | None, *, checks: ChunkChecks) -> StorePath:
    """Rebuild one of zarr-python's StorePaths, with checks on the chunks that are read through it."""
    stored = checks.listed.get(location.path) if location else None
    if location and checks.strict and not stored:
        stored = zarr_array_at(location)
    if stored or checks.strict:
        store = _CheckedStore(store, path, stored, checks.strict)
    return StorePath(store, path)
