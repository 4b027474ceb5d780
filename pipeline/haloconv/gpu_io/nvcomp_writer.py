"""Writes a Zarr array from the GPU: it is cut up and encoded there, and whole stored objects are copied back."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from haloconv.array_io.zarr import codecs
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.protocols import PendingWrite
from haloconv.gpu_io.staging import NVCOMP_CODECS, Buffer, Staging, batches
from haloconv.stores.store import WritableStore, write_failure
from haloconv_workers.codecs.chunks import chunk_rows, copy_runs, disassemble
from haloconv_workers.codecs.containers import BloscForm
from haloconv_workers.core.layout import Array, Numbers
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.cuda.nvcomp import coarse

_FRAME_BYTES = {"Zstd": 128 << 10, "LZ4": 64 << 10}
"""zstd's largest block: frames of half the size are a quarter faster, and up to an eighth larger. LZ4's window."""


class _Object(NamedTuple):
    """A chunk or a shard within the packed bytes."""

    key: str
    start: int
    stop: int
    rows: list[int]
    """The positions of its chunks among all the chunks of the block."""
    chunks: dict[Shape, tuple[int, int]]
    """Offset in the object and length, by index within a shard."""


class _Packed(NamedTuple):
    """A block's stored objects end to end on the device, still without headers, checksums and indices."""

    memory: Array
    objects: list[_Object]
    starts: Numbers
    """Where each chunk begins."""
    sizes: Numbers
    """The sizes of the compressed streams, as [chunk][stream]."""


class NvcompWriter:
    """A `DeviceWriter` that encodes with nvCOMP."""

    def __init__(self, array: ZarrArray, staging: Staging) -> None:
        assert array.common is not None
        assert isinstance(array.store, WritableStore)
        self._array = array
        self._store = array.store
        self._staging = staging
        self._checksum = array.common.checksum
        self._codec = NVCOMP_CODECS[array.common.name]
        itemsize = array.dtype.itemsize
        shuffle = array.common.shuffle == "byte" and array.dtype.itemsize > 1
        block = min(array.chunk_bytes, _FRAME_BYTES[self._codec] * (itemsize if shuffle else 1))
        # nvCOMP needs each stream to start at a multiple of 4 bytes.
        block -= block % (4 * itemsize) if block > 4 * itemsize else 0
        self._blosc = (
            BloscForm(array.chunk_bytes, block, itemsize, shuffle, self._codec) if array.common.is_blosc else None
        )

    def encode(self, region: Region, values: Array, watch: Stopwatch) -> PendingWrite:
        packed = self._pack(list(self._array.chunks_in(region)), values)
        watch.lap("encode")
        stored_keys = {stored.key for stored in packed.objects} if packed else set()

        def write() -> list[str]:
            if packed:
                with self._staging.writing.take() as buffer:
                    watch.lap("write")
                    self._store_packed(packed, buffer, watch)
            return [key for key in self._array.keys_in(region) if key not in stored_keys]

        return write

    def _store_packed(self, packed: _Packed, buffer: Buffer, watch: Stopwatch) -> None:
        runtime = self._staging.runtime
        durable = self._staging.io.durable
        for batch in batches([stored.stop - stored.start for stored in packed.objects]):
            objects = packed.objects[batch]
            first = objects[0].start
            rows = [row for stored in objects for row in stored.rows]
            host = buffer.bytes(objects[-1].stop - first)
            runtime.transfer(runtime.address(packed.memory) + first, host.ctypes.data, host.nbytes)
            watch.lap("download")
            if self._blosc:
                self._blosc.write_headers(host, packed.starts[rows] - first, packed.sizes[rows])
            try:
                self._staging.in_parts(
                    functools.partial(self._put, objects, host, first), len(objects), self._store, durable
                )
            except OSError as error:
                raise write_failure(self._store, error) from error
            watch.lap("write")

    def _pack(self, indices: list[Shape], values: Array) -> _Packed | None:
        """Cut a block into chunks, and compress them. Returns None if all hold only the fill value."""
        array = self._array
        runtime = self._staging.runtime
        blosc = self._blosc
        _plain, rows = chunk_rows(runtime, len(indices), array.chunk_bytes)
        used = disassemble(
            runtime, values, array.chunks, array.fill, (blosc.block if blosc.shuffle else 0) if blosc else 0, rows
        )
        kept = np.flatnonzero(used | (array.metadata["fill_value"] is None))
        if not kept.size:
            return None
        positions, lengths = blosc.cuts()[:2] if blosc else np.array([[0], [array.chunk_bytes]])
        sources = rows[kept, None] + positions
        with self._staging.encoding:
            _encoded, *frames = runtime.compress(self._codec, sources.ravel(), np.tile(lengths, kept.size))
        addresses, sizes = (column.reshape(sources.shape) for column in frames)
        if blosc:
            addresses = np.where(sizes < lengths, addresses, sources)
            sizes = np.minimum(sizes, lengths)
        offsets, totals = blosc.arrange(sizes) if blosc else (0 * sizes, sizes[:, 0])
        objects, starts = self._arrange([indices[i] for i in kept], totals + (4 if self._checksum else 0))
        memory = runtime.empty((coarse(objects[-1].stop),), np.dtype(np.uint8))
        targets = runtime.address(memory) + starts[:, None] + offsets
        copy_runs(runtime, addresses.ravel(), targets.ravel(), sizes.ravel())
        runtime.wait()
        return _Packed(memory, objects, starts, sizes)

    def _arrange(self, indices: list[Shape], sizes: Numbers) -> tuple[list[_Object], Numbers]:
        """Where each object lies in the packed bytes, and where each chunk begins."""
        members: dict[str, dict[Shape, int]] = {}
        for i, index in enumerate(indices):
            key, inner = self._array.key_and_position(index)
            members.setdefault(key, {})[inner] = i
        objects = []
        starts = np.empty_like(sizes)
        at = 0
        sharding = self._array.sharding
        for key, chunks in members.items():
            start = at
            locations = {}
            for inner, i in chunks.items():
                starts[i] = at
                locations[inner] = (at - start, int(sizes[i]))
                at += int(sizes[i])
            at += sharding.index_bytes if sharding else 0
            objects.append(_Object(key, start, at, list(chunks.values()), locations))
        return objects, starts

    def _put(self, objects: list[_Object], host: Array, first: int, part: slice) -> None:
        """`host` holds the packed bytes from `first` on."""
        sharding = self._array.sharding
        contents = {}
        for stored in objects[part]:
            content = host.data[stored.start - first : stored.stop - first]
            if self._checksum:
                for start, size in stored.chunks.values():
                    end = start + size - 4
                    content[end : end + 4] = codecs.checksum(content[start:end])
            if sharding:
                content[-sharding.index_bytes :] = sharding.encode_index(stored.chunks)
            contents[stored.key] = content
        self._store.write_many(contents, self._staging.io.durable)
        # A run that was killed while tensorstore wrote an object has left its draft.
        if self._store.local_path():
            self._store.remove([f"{key}.__lock" for key in contents])
