"""Reads a Zarr array onto the GPU with nvCOMP: chunks cross the link encoded."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from haloconv.stopwatch import Stopwatch
from haloconv.storage import codecs
from haloconv.storage.gpu_reader import GpuReader
from haloconv.storage.link import Buffer, batches
from haloconv_workers.codecs import containers
from haloconv_workers.codecs.chunks import Decoded, chunk_rows, copy_runs
from haloconv_workers.codecs.nvcomp import coarse
from haloconv_workers.region import Shape

_SLACK_BYTES = 1 << 16


class _Extent(NamedTuple):
    """Where a chunk is stored."""

    chunk: Shape
    key: str
    start: int
    size: int


class NvcompReader(GpuReader):
    def _extent(self, index: Shape) -> _Extent | None:
        with self._chunks.blaming(index):
            key, start, stop = self._chunks.locate(index) or ("", 0, None)
            stop = self._array.store.size(key) if key and stop is None else stop
            if stop is not None and stop - start > 2 * self._array.chunk_bytes + _SLACK_BYTES:
                raise ValueError(f"it has {stop - start} bytes, far more than it can decode to")
            return None if stop is None else _Extent(index, key, start, stop - start)

    def _fetch(self, extent: _Extent, out: memoryview) -> int:
        """Returns the chunk's size without its checksum."""
        with self._chunks.blaming(extent.chunk):
            if self._array.store.read_into(extent.key, extent.start, out) != len(out):
                raise ValueError("the object ends before the chunk does")
            return len(codecs.without_checksum(out) if self._compression.checksum else out)

    def _send(self, extents: list[_Extent], address: int, buffer: Buffer, watch: Stopwatch) -> containers.Parsed:
        """Read chunks end to end into pinned memory, check them, and copy them to the device."""
        array, ends = self._array, np.cumsum([extent.size for extent in extents])
        host, offsets = buffer.bytes(int(ends[-1]) + containers.HEADER_BYTES), np.append(0, ends[:-1])
        places = [(extent, host.data[at : at + extent.size]) for extent, at in zip(extents, offsets.tolist())]
        sizes = np.array(self._link.each(lambda place: self._fetch(*place), places, not array.store.local_path()))
        if self._compression.is_blosc:
            parsed = containers.parse_blosc(host, offsets, sizes, array.chunk_bytes, array.dtype.itemsize)
        else:
            parsed = containers.parse_zstd(host, offsets, sizes, array.chunk_bytes)
        watch.lap("read")
        self._runtime.transfer(host.ctypes.data, address, host.nbytes)
        watch.lap("upload")
        return parsed

    def _load(self, indices: list[Shape], buffer: Buffer, watch: Stopwatch) -> list[Decoded | None]:
        runtime, is_local = self._runtime, self._array.store.local_path()
        with self._link.reading:
            extents = list(filter(None, (map if is_local else self._pool.map)(self._extent, indices)))
            if not extents:
                return [None] * len(indices)
            sizes = [extent.size for extent in extents]
            encoded = runtime.empty((coarse(sum(sizes) + containers.HEADER_BYTES),), np.dtype(np.uint8))
            runtime.wait()
            parts = []
            for batch in batches(sizes):
                address = runtime.address(encoded) + sum(sizes[: batch.start])
                parts.append(self._send(extents[batch], address, buffer, watch).moved(batch.start, address))
        chunks = [extent.chunk for extent in extents]
        decoded = dict(zip(chunks, self._decode(chunks, containers.Parsed.joined(parts))))
        watch.lap("decode")
        return [decoded.get(index) for index in indices]

    def _decode(self, chunks: list[Shape], parsed: containers.Parsed) -> list[Decoded | None]:
        """The streams' offsets are device addresses."""
        runtime, (streams, usable, shuffled) = self._runtime, parsed
        memory, starts = chunk_rows(runtime, len(chunks), self._array.chunk_bytes)
        raw, frames = streams.where(streams.raw), streams.where(~streams.raw)
        copy_runs(runtime, raw.offset, starts[raw.chunk] + raw.position, raw.size)
        if frames.size.size:
            succeeded = runtime.decompress(
                frames.offset, frames.size, starts[frames.chunk] + frames.position, frames.length
            )
            usable[frames.chunk[~succeeded]] = False
        runtime.wait()
        self._link.too_unusual += int(np.count_nonzero(~usable))
        return [
            Decoded(start, block, memory) if sound or self._load_one(index, start) else None
            for index, start, block, sound in zip(chunks, starts.tolist(), (shuffled * usable).tolist(), usable)
        ]
