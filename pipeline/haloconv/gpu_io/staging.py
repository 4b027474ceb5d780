"""The pinned buffers and caches that chunks pass through between a store and the GPU."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import numpy as np

from haloconv.array_io.array import IoResources, finish_all
from haloconv.base.slots import Slots
from haloconv.stores.store import REQUESTS, Store
from haloconv_workers.codecs.chunks import Decoded
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array, DType
from haloconv_workers.core.region import Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cuda.nvcomp import Codec, coarse
from haloconv_workers.cuda.runtime import CudaRuntime

R = TypeVar("R")

NVCOMP_CODECS: dict[str, Codec] = {"zstd": "Zstd", "blosc-zstd": "Zstd", "blosc-lz4": "LZ4"}
"""The compressors that the GPU handles."""
STAGING_BYTES = 64 << 20
"""Encoded chunks are copied to and from the GPU in batches of up to this size, since pinning a gigabyte takes about a
second.
"""
READING_BLOCKS = 2
WRITING_BLOCKS = 4
ENCODING_BLOCKS = 3
"""nvCOMP takes as long for a few frames as for thousands, so one block's frames don't fill the GPU."""
_QUICK_THREADS = 4
"""Threads that read one block's files from the page cache. More are no faster."""
_RUN_BYTES = 8 << 20
_MOST_FILES = 16
"""The files that a thread takes at a time."""


def chunks_in_a_run(chunk_bytes: int) -> int:
    """How many a core fetches, decodes and sends to the GPU at a time."""
    return max(1, min(_MOST_FILES, _RUN_BYTES // chunk_bytes))


def run_bytes(chunk_bytes: int) -> int:
    """Room for a run, both encoded and decoded."""
    return 2 * chunks_in_a_run(chunk_bytes) * chunk_bytes + 4096


def batches(sizes: Sequence[int]) -> Iterator[slice]:
    """Consecutive objects that fit the staging buffer together, or one that is larger."""
    first = total = 0
    for i, size in enumerate(sizes):
        if total and total + size > STAGING_BYTES:
            yield slice(first, i)
            first = i
            total = 0
        total += size
    yield slice(first, len(sizes))


class Buffer:
    """Host memory, pinned if there is a GPU, for one use after another."""

    def __init__(self, runtime: Runtime, usual: int = 0) -> None:
        self._runtime = runtime
        self._usual = usual
        self._memory = np.empty(0, np.uint8)

    def array(self, shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > self._memory.size:
            self._memory = self._runtime.host_buffer(coarse(nbytes) if nbytes > self._usual else self._usual)
        return self._memory[:nbytes].view(dtype).reshape(shape)

    def bytes(self, count: int) -> Array:
        return self.array((count,), np.dtype(np.uint8))


class DeviceChunk(NamedTuple):
    """A chunk that is on the GPU, or that a thread is bringing there. It is None if the store doesn't have it."""

    decoded: Future[Decoded | None]
    nbytes: int


class Staging:
    """The buffers, the cache of decoded chunks and the limits that one worker's GPU readers and writers share."""

    def __init__(self, runtime: CudaRuntime, io: IoResources) -> None:
        self.runtime = runtime
        self.io = io
        self.decoded: Cache[DeviceChunk] = Cache(io.cache_bytes, lambda chunk: chunk.nbytes)
        self.too_unusual = 0
        """Chunks that were meant for nvCOMP, and decoded on the CPU instead."""
        self.reading = Slots([Buffer(runtime) for _ in range(READING_BLOCKS)])
        self.writing = Slots([Buffer(runtime) for _ in range(WRITING_BLOCKS)])
        self.encoding = threading.Semaphore(ENCODING_BLOCKS)
        """Limits the blocks that encode at once. Otherwise all would move on together, and leave the encoder idle."""
        self._threads = threading.local()

    def in_parts(self, transfer: Callable[[slice], R], count: int, store: Store, durable: bool = False) -> list[R]:
        """Read or write this many stored objects, with more threads where each waits for a server or a disk."""
        threads = REQUESTS if durable else _QUICK_THREADS
        step = min(_MOST_FILES, ceil_div(count, threads)) if store.local_path() else 1
        return finish_all([self.io.waiting_pool.submit(transfer, slice(i, i + step)) for i in range(0, count, step)])

    def own_buffer(self, usual: int = 0) -> Buffer:
        """The calling thread's buffer."""
        if not hasattr(self._threads, "buffer"):
            self._threads.buffer = Buffer(self.runtime, usual)
        buffer: Buffer = self._threads.buffer
        return buffer
