"""Reads a Zarr array onto the GPU: encoded chunks cross the link, and are decoded and assembled there."""

from __future__ import annotations

import collections
import contextlib
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from haloconv.stopwatch import Stopwatch
from haloconv.storage import codecs
from haloconv.storage.array import Means, finish_all
from haloconv.storage.zarr_array import Chunks, ZarrArray
from haloconv_workers.codecs import containers
from haloconv_workers.codecs.chunks import Decoded, assemble, copy_runs
from haloconv_workers.codecs.nvcomp import coarse
from haloconv_workers.engines.cuda.runtime import CudaRuntime
from haloconv_workers.layout import Array
from haloconv_workers.region import Region, Shape, round_up

_SLACK_BYTES = 1 << 16

Staging = Callable[[int], Array]
"""Gives so many bytes of pinned memory, which the caller owns until it asks again."""


class DecodedChunks:
    """The chunks most recently asked for, each decoded by the first thread that wants it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._entries: collections.OrderedDict[tuple[str, Shape], Future[Decoded | None]] = collections.OrderedDict()
        self.on_cpu = 0
        """Chunks that were too unusual for the GPU."""

    def get(
        self, name: str, indices: Sequence[Shape], nbytes: int, decode: Callable[[list[Shape]], list[Decoded | None]]
    ) -> list[Decoded | None]:
        with self._lock:
            mine = {index: Future[Decoded | None]() for index in indices if (name, index) not in self._entries}
            futures = [mine.get(index) or self._entries.pop((name, index)) for index in indices]
            self._entries.update({(name, index): future for index, future in zip(indices, futures)})
            while len(self._entries) * nbytes > self._limit:
                self._entries.popitem(last=False)
        try:
            for future, chunk in zip(mine.values(), decode(list(mine)) if mine else ()):
                future.set_result(chunk)
        except BaseException as error:
            with self._lock:
                self._entries.clear()
            for future in mine.values():
                future.set_exception(error)
        return [future.result() for future in futures]


class GpuReader:
    def __init__(self, array: ZarrArray, means: Means, runtime: CudaRuntime, cache: DecodedChunks) -> None:
        assert array.common is not None
        self._array, self._runtime, self._cache, self._chunks = array, runtime, cache, Chunks(array)
        self._means = means
        self._pool = means.pool if array.store.local_path() else means.remote_pool
        self._compression, self._length = array.common, math.prod(array.chunks) * array.dtype.itemsize

    def read(self, region: Region, out: Array, staging: Staging, watch: Stopwatch) -> None:
        array, indices = self._array, list(self._array.chunks_in(region))
        chunks = self._cache.get(array.name, indices, self._length, lambda wanted: self._load(wanted, staging, watch))
        first = tuple(a % n for a, n in zip(region.start, array.chunks))
        assemble(self._runtime, chunks, first, array.chunks, array.fill, out)
        # Other threads may free these chunks as soon as this one lets go of them.
        self._runtime.wait()
        watch.lap("decode")

    def _extent(self, index: Shape) -> tuple[str, int, int] | None:
        """A stored chunk's key, start and size."""
        with self._chunks.blaming(index):
            key, start, stop = self._chunks.locate(index) or ("", 0, None)
            stop = self._array.store.size(key) if key and stop is None else stop
            if stop is not None and stop - start > 2 * self._length + _SLACK_BYTES:
                raise ValueError(f"it has {stop - start} bytes, far more than it can decode to")
            return None if stop is None else (key, start, stop - start)

    def _fetch(self, index: Shape, key: str, start: int, out: memoryview) -> memoryview:
        with self._chunks.blaming(index):
            if self._array.store.read_into(key, start, out) != len(out):
                raise ValueError("the object ends before the chunk does")
            return codecs.without_checksum(out) if self._compression.checksum else out

    def _load(self, indices: list[Shape], staging: Staging, watch: Stopwatch) -> list[Decoded | None]:
        """Chunks are read straight into pinned memory, one after another."""
        is_local = self._array.store.local_path()
        with self._means.turn("read") if is_local else contextlib.nullcontext():
            extents = (map if is_local else self._pool.map)(self._extent, indices)
            present = {index: extent for index, extent in zip(indices, extents) if extent}
            if not present:
                return [None] * len(indices)
            offsets = np.cumsum([0, *(size for *_, size in present.values())])
            host = staging(coarse(int(offsets[-1]) + containers.HEADER_BYTES))
            contents = finish_all(
                [
                    self._pool.submit(self._fetch, index, key, start, host.data[at : at + size])
                    for (index, (key, start, size)), at in zip(present.items(), offsets.tolist())
                ]
            )
        decoded = dict(zip(present, self._decode(host, offsets[:-1], dict(zip(present, contents)), watch)))
        return [decoded.get(index) for index in indices]

    def _decode(
        self, host: Array, offsets: containers.Numbers, contents: dict[Shape, memoryview], watch: Stopwatch
    ) -> list[Decoded]:
        runtime, length, pitch = self._runtime, self._length, round_up(self._length, 16)
        sizes = np.array([len(content) for content in contents.values()])
        if self._compression.is_blosc:
            streams, usable, shuffled = containers.parse_blosc(host, offsets, sizes, length, self._array.dtype.itemsize)
        else:
            streams, usable, shuffled = containers.parse_zstd(host, offsets, sizes, length)
        watch.lap("read")
        encoded = runtime.upload(host)
        runtime.wait()
        watch.lap("upload")

        memory = runtime.empty((coarse(pitch * sizes.size),), np.dtype(np.uint8))
        starts = runtime.address(memory) + pitch * np.arange(sizes.size)
        sources, targets, raw = (
            runtime.address(encoded) + streams.offset,
            starts[streams.chunk] + streams.position,
            streams.raw,
        )
        copy_runs(runtime, sources[raw], targets[raw], streams.size[raw])
        if not raw.all():
            succeeded = runtime.decompress(sources[~raw], streams.size[~raw], targets[~raw], streams.length[~raw])
            usable[streams.chunk[~raw][~succeeded]] = False
        found = [Decoded(start, block, memory) for start, block in zip(starts.tolist(), shuffled.tolist())]
        for i, (index, content) in enumerate(contents.items()):
            if not usable[i]:
                found[i] = self._decode_on_cpu(index, content)
        runtime.wait()
        return found

    def _decode_on_cpu(self, index: Shape, content: memoryview) -> Decoded:
        with self._chunks.blaming(index):
            codecs.decode(
                content, self._compression._replace(checksum=False), values := np.empty(self._length, np.uint8)
            )
        self._cache.on_cpu += 1
        memory = self._runtime.upload(values)
        return Decoded(self._runtime.address(memory), 0, memory)
