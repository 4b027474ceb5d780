"""Writes a Zarr array from the GPU: it is cut up there, and whole chunks cross the link."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import TypeVar

from haloconv.stopwatch import Stopwatch
from haloconv.storage import codecs
from haloconv.storage.array import finish_all
from haloconv.storage.link import Buffer, Link
from haloconv.storage.store import WritableStore, write_failure
from haloconv.storage.zarr_array import ZarrArray
from haloconv_workers.codecs.chunks import chunk_rows, disassemble
from haloconv_workers.layout import Array
from haloconv_workers.region import Region, Shape

T = TypeVar("T")


class GpuWriter:
    """As `zarr_writer.Writer`, for an array on the device. The CPU's cores encode the chunks."""

    _shuffled = 0
    """The size of the blocks within which the GPU shuffles a chunk's bytes, or 0."""

    def __init__(self, array: ZarrArray, link: Link) -> None:
        assert array.common is not None
        assert isinstance(array.store, WritableStore)
        self._array, self._store, self._compression = array, array.store, array.common
        self._link, self._runtime, self._means = link, link.runtime, link.means

    def write(self, region: Region, values: Array, buffer: Buffer, watch: Stopwatch) -> None:
        """`buffer` is the caller's own."""
        array, indices = self._array, list(self._array.chunks_in(region))
        _memory, starts = chunk_rows(self._runtime, len(indices), array.chunk_bytes)
        used = disassemble(self._runtime, values, array.chunks, array.fill, self._shuffled, starts)
        watch.lap("download")
        kept = used | (array.metadata["fill_value"] is None)
        if kept.any():
            try:
                self._store_chunks(dict(itertools.compress(zip(indices, starts.tolist()), kept)), buffer, watch)
            except OSError as error:
                raise write_failure(self._store, error) from error

    def _by_object(self, chunks: Mapping[Shape, T]) -> dict[str, dict[Shape, T]]:
        """By the key of their stored object, and their index within it."""
        objects: dict[str, dict[Shape, T]] = {}
        for index, chunk in chunks.items():
            key, inner = self._array.place(index)
            objects.setdefault(key, {})[inner] = chunk
        return objects

    def _store_chunks(self, chunks: dict[Shape, int], buffer: Buffer, watch: Stopwatch) -> None:
        """`chunks` gives each one's device address."""
        means, puts = self._means, []
        for key, members in self._by_object(chunks).items():
            encoded = [means.pool.submit(self._encode_on_cpu, start) for start in members.values()]
            puts.append(means.waiting_pool.submit(self._join, key, list(members), encoded))
        finish_all(puts)
        watch.lap("write")

    def _encode_on_cpu(self, start: int) -> bytes:
        values = self._link.own_buffer().array(self._array.chunks, self._array.dtype)
        self._runtime.transfer(start, values.ctypes.data, values.nbytes)
        return codecs.encode(values, self._compression)

    def _join(self, key: str, inner: Sequence[Shape], encoded: list[Future[bytes]]) -> None:
        parts = finish_all(encoded)
        if sharding := self._array.sharding:
            sizes = [len(part) for part in parts]
            parts.append(sharding.encode_index(dict(zip(inner, zip(itertools.accumulate([0, *sizes]), sizes)))))
        self._put(key, b"".join(parts))

    def _put(self, key: str, content: codecs.Content) -> None:
        self._store.write(key, content, self._means.durable)
        # A run that was killed while tensorstore wrote this object has left its draft.
        if path := self._store.local_path(key):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{path}.__lock")
