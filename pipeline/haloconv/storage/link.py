"""What a worker's chunks pass through on their way between a store and the GPU."""

from __future__ import annotations

import collections
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

from haloconv.storage.array import Means, finish_all
from haloconv_workers.codecs.chunks import Decoded
from haloconv_workers.codecs.nvcomp import coarse
from haloconv_workers.engines.cuda.runtime import CudaRuntime
from haloconv_workers.layout import Array, DType
from haloconv_workers.region import Shape, ceil_div
from haloconv_workers.runtime import Runtime

T = TypeVar("T")
R = TypeVar("R")

STAGING_BYTES = 64 << 20
"""Encoded chunks cross the link in batches of up to this size, since pinning a gigabyte takes about a second."""
_READING_BLOCKS, _ENCODING_BLOCKS = 2, 3
"""nvCOMP takes as long for a few frames as for thousands, so one block's frames don't fill the GPU."""
_QUICK_FILES = 4
"""Files of one block under way in the page cache. More threads would only queue for Python's lock."""


def batches(sizes: Sequence[int]) -> Iterator[slice]:
    """Consecutive objects that fit the staging buffer together, or one that is larger."""
    first = total = 0
    for i, size in enumerate(sizes):
        if total and total + size > STAGING_BYTES:
            yield slice(first, i)
            first, total = i, 0
        total += size
    yield slice(first, len(sizes))


class Buffer:
    """Host memory, pinned if there is a GPU, for one use after another."""

    def __init__(self, runtime: Runtime, usual: int = 0) -> None:
        self._runtime, self._usual, self._memory = runtime, usual, np.empty(0, np.uint8)

    def array(self, shape: Shape, dtype: DType) -> Array:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes > self._memory.size:
            self._memory = self._runtime.host_buffer(coarse(nbytes) if nbytes > self._usual else self._usual)
        return self._memory[:nbytes].view(dtype).reshape(shape)

    def bytes(self, count: int) -> Array:
        return self.array((count,), np.dtype(np.uint8))


class DecodedChunks:
    """The chunks most recently asked for, each decoded by the first thread that wants it."""

    def __init__(self, limit: int) -> None:
        self._limit, self._lock = limit, threading.Lock()
        self._entries: collections.OrderedDict[tuple[str, Shape], Future[Decoded | None]] = collections.OrderedDict()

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


class Link:
    """One worker's GPU readers and writers share it."""

    def __init__(self, runtime: CudaRuntime, means: Means) -> None:
        self.runtime, self.means, self.decoded = runtime, means, DecodedChunks(means.cache_bytes)
        self.too_unusual = 0
        """Chunks that were meant for nvCOMP, and decoded on the CPU instead."""
        self.reading, self.encoding = threading.Semaphore(_READING_BLOCKS), threading.Semaphore(_ENCODING_BLOCKS)
        """If all blocks were in one stage at once, all would reach the next together, and leave the first idle."""
        self._threads = threading.local()

    def each(self, transfer: Callable[[T], R], objects: Sequence[T], slow: bool) -> list[R]:
        """Read or write many stored objects. `slow` says that each waits for a server or a disk."""
        step = 1 if slow else ceil_div(len(objects), _QUICK_FILES)

        def run(first: int) -> list[R]:
            return [transfer(one) for one in objects[first : first + step]]

        futures = [self.means.waiting_pool.submit(run, first) for first in range(0, len(objects), step)]
        return list(itertools.chain(*finish_all(futures)))

    def own_buffer(self) -> Buffer:
        """The calling thread's. It holds one chunk at a time, and so stays in the CPU's cache."""
        if not hasattr(self._threads, "buffer"):
            self._threads.buffer = Buffer(self.runtime)
        buffer: Buffer = self._threads.buffer
        return buffer
