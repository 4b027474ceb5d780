"""Reads a Zarr array onto the GPU with nvCOMP: chunks cross the link encoded."""

from __future__ import annotations

import contextlib

import numpy as np

from haloconv.stopwatch import Stopwatch
from haloconv.storage import codecs
from haloconv.storage.array import finish_all
from haloconv.storage.gpu_reader import GpuReader
from haloconv.storage.link import Buffer
from haloconv_workers.codecs import containers
from haloconv_workers.codecs.chunks import Decoded, chunk_rows, copy_runs
from haloconv_workers.codecs.nvcomp import coarse
from haloconv_workers.layout import Array
from haloconv_workers.region import Shape

_SLACK_BYTES = 1 << 16


class NvcompReader(GpuReader):
    def _extent(self, index: Shape) -> tuple[str, int, int] | None:
        """A stored chunk's key, start and size."""
        with self._chunks.blaming(index):
            key, start, stop = self._chunks.locate(index) or ("", 0, None)
            stop = self._array.store.size(key) if key and stop is None else stop
            if stop is not None and stop - start > 2 * self._array.chunk_bytes + _SLACK_BYTES:
                raise ValueError(f"it has {stop - start} bytes, far more than it can decode to")
            return None if stop is None else (key, start, stop - start)

    def _fetch(self, index: Shape, key: str, start: int, out: memoryview) -> memoryview:
        with self._chunks.blaming(index):
            if self._array.store.read_into(key, start, out) != len(out):
                raise ValueError("the object ends before the chunk does")
            return codecs.without_checksum(out) if self._compression.checksum else out

    def _load(self, indices: list[Shape], buffer: Buffer, watch: Stopwatch) -> list[Decoded | None]:
        """Chunks are read straight into pinned memory, one after another."""
        is_local = self._array.store.local_path()
        with self._link.reading if is_local else contextlib.nullcontext():
            extents = (map if is_local else self._pool.map)(self._extent, indices)
            present = {index: extent for index, extent in zip(indices, extents) if extent}
            if not present:
                return [None] * len(indices)
            offsets = np.cumsum([0, *(size for *_, size in present.values())])
            host = buffer.staging(coarse(int(offsets[-1]) + containers.HEADER_BYTES))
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
        runtime, length = self._runtime, self._array.chunk_bytes
        sizes = np.array([len(content) for content in contents.values()])
        if self._compression.is_blosc:
            streams, usable, shuffled = containers.parse_blosc(host, offsets, sizes, length, self._array.dtype.itemsize)
        else:
            streams, usable, shuffled = containers.parse_zstd(host, offsets, sizes, length)
        watch.lap("read")
        encoded = runtime.upload(host)
        runtime.wait()
        watch.lap("upload")

        memory, starts = chunk_rows(runtime, sizes.size, length)
        sources, targets = runtime.address(encoded) + streams.offset, starts[streams.chunk] + streams.position
        raw = streams.raw
        copy_runs(runtime, sources[raw], targets[raw], streams.size[raw])
        if not raw.all():
            succeeded = runtime.decompress(sources[~raw], streams.size[~raw], targets[~raw], streams.length[~raw])
            usable[streams.chunk[~raw][~succeeded]] = False
        runtime.wait()
        for (index, content), start, sound in zip(contents.items(), starts.tolist(), usable):
            if not sound:
                self._decode_on_cpu(index, content, self._compression._replace(checksum=False), start)
                self._link.too_unusual += 1
        watch.lap("decode")
        return [Decoded(start, block, memory) for start, block in zip(starts.tolist(), (shuffled * usable).tolist())]
