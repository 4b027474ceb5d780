"""Writes a Zarr array from the GPU: it is cut up and encoded there, and whole stored objects cross the link."""

from __future__ import annotations

import contextlib
import math
import os
from typing import NamedTuple

import numpy as np

from haloconv.stopwatch import Stopwatch
from haloconv.storage import codecs
from haloconv.storage.array import Means, finish_all
from haloconv.storage.gpu_reader import Staging
from haloconv.storage.store import WritableStore, write_failure
from haloconv.storage.zarr_array import ZarrArray
from haloconv_workers.codecs.chunks import copy_runs, disassemble
from haloconv_workers.codecs.containers import BloscForm, Numbers
from haloconv_workers.codecs.nvcomp import coarse
from haloconv_workers.engines.cuda.runtime import CudaRuntime
from haloconv_workers.layout import Array
from haloconv_workers.region import Region, Shape, round_up

_FRAME_BYTES = 128 << 10
"""zstd's largest block. Smaller frames compress worse, and are no faster."""
_BYTE = np.dtype(np.uint8)


class _Object(NamedTuple):
    """A chunk or a shard within the packed bytes."""

    start: int
    stop: int
    chunks: dict[Shape, tuple[int, int]]
    """Offset in the object and length, by index within a shard."""


class GpuWriter:
    """As `zarr_writer.Writer`, for an array on the device."""

    def __init__(self, array: ZarrArray, means: Means, runtime: CudaRuntime) -> None:
        assert array.common is not None
        assert isinstance(array.store, WritableStore)
        self._array, self._store, self._means, self._runtime = array, array.store, means, runtime
        itemsize, self._checksum = array.dtype.itemsize, array.common.checksum
        self._length, shuffle = math.prod(array.chunks) * itemsize, array.common.shuffle == "byte" and itemsize > 1
        block = min(self._length, _FRAME_BYTES * (itemsize if shuffle else 1))
        # nvCOMP needs each stream to start at a multiple of 4 bytes.
        block -= block % (4 * itemsize) if block > 4 * itemsize else 0
        self._blosc = BloscForm(self._length, block, itemsize, shuffle) if array.common.is_blosc else None

    def _arrange(self, indices: list[Shape], sizes: Numbers) -> tuple[dict[str, _Object], Numbers]:
        """Where each object lies in the packed bytes, and where each chunk begins."""
        members: dict[str, dict[Shape, int]] = {}
        for i, index in enumerate(indices):
            key, inner = self._array.place(index)
            members.setdefault(key, {})[inner] = i
        objects, starts, at, sharding = {}, np.empty_like(sizes), 0, self._array.sharding
        for key, chunks in members.items():
            start, places = at, {}
            for inner, i in chunks.items():
                starts[i], places[inner] = at, (at - start, int(sizes[i]))
                at += int(sizes[i])
            at += sharding.index_bytes if sharding else 0
            objects[key] = _Object(start, at, places)
        return objects, starts

    def write(self, region: Region, values: Array, staging: Staging, watch: Stopwatch) -> None:
        array, runtime, blosc = self._array, self._runtime, self._blosc
        indices = list(array.chunks_in(region))
        plain = runtime.empty((len(indices), round_up(self._length, 16)), _BYTE)
        used = disassemble(
            runtime, values, array.chunks, array.fill, blosc.block * blosc.shuffle if blosc else 0, plain
        )
        rows = np.flatnonzero(used | (array.metadata["fill_value"] is None))
        if not rows.size:
            return
        positions, lengths = blosc.cuts()[:2] if blosc else (np.zeros(1, np.int64), np.array([self._length]))
        sources = (runtime.address(plain) + plain.strides[0] * rows)[:, None] + positions
        with self._means.turn("encode"):
            _memory, *frames = runtime.compress(sources.ravel(), np.tile(lengths, rows.size))
        addresses, sizes = (column.reshape(sources.shape) for column in frames)
        if blosc:
            addresses, sizes = np.where(sizes < lengths, addresses, sources), np.minimum(sizes, lengths)
        offsets, totals = blosc.arrange(sizes) if blosc else (0 * sizes, sizes[:, 0])
        objects, starts = self._arrange([indices[row] for row in rows], totals + 4 * self._checksum)
        packed = runtime.empty((coarse(max(one.stop for one in objects.values())),), _BYTE)
        copy_runs(
            runtime, addresses.ravel(), (runtime.address(packed) + starts[:, None] + offsets).ravel(), sizes.ravel()
        )
        runtime.wait()
        watch.lap("encode")
        host = runtime.download(packed, staging(packed.size))
        del plain, packed, _memory
        watch.lap("download")
        if blosc:
            blosc.write_headers(host, starts, sizes)
        pool = self._means.pool if self._store.local_path() else self._means.remote_pool
        try:
            finish_all([pool.submit(self._put, key, host[one.start : one.stop], one) for key, one in objects.items()])
        except OSError as error:
            raise write_failure(self._store, error) from error
        watch.lap("write")

    def _put(self, key: str, content: Array, one: _Object) -> None:
        for offset, length in one.chunks.values() if self._checksum else ():
            end = offset + length
            content.data[end - 4 : end] = codecs.checksum(content.data[offset : end - 4])
        if sharding := self._array.sharding:
            content.data[-sharding.index_bytes :] = sharding.encode_index(one.chunks)
        self._store.write(key, content.data, self._means.durable)
        # A run that was killed while tensorstore wrote this object has left its draft.
        if path := self._store.local_path(key):
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{path}.__lock")
