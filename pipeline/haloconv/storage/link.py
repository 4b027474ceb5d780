"""What a worker's chunks pass through on their way between a store and the GPU."""

from __future__ import annotations

import collections
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future

import numpy as np

from haloconv.storage.array import Means
from haloconv_workers.codecs.chunks import Decoded
from haloconv_workers.engines.cuda.runtime import CudaRuntime
from haloconv_workers.layout import Array, DType
from haloconv_workers.region import Shape
from haloconv_workers.runtime import Runtime


class Buffer:
    """Host memory, pinned if there is a GPU, for one use after another."""

    def __init__(self, runtime: Runtime, usual: int = 0) -> None:
        self._runtime, self._usual, self._memory = runtime, usual, np.empty(0, np.uint8)

    def _take(self, nbytes: int, room: int) -> Array:
        if nbytes > self._memory.size:
            self._memory = self._runtime.host_buffer(max(nbytes, room))
        return self._memory[:nbytes]

    def staging(self, nbytes: int) -> Array:
        """For encoded chunks, whose size varies a little from block to block."""
        return self._take(nbytes, nbytes + nbytes // 4)

    def array(self, shape: Shape, dtype: DType) -> Array:
        return self._take(math.prod(shape) * dtype.itemsize, self._usual).view(dtype).reshape(shape)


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
        self.reading, self.encoding = threading.Lock(), threading.Lock()
        """For stages that one block fills alone. If all did one at once, all would reach the next together."""
        self._threads = threading.local()

    def own_buffer(self) -> Buffer:
        """The calling thread's. It holds one chunk at a time, and so stays in the CPU's cache."""
        if not hasattr(self._threads, "buffer"):
            self._threads.buffer = Buffer(self.runtime)
        buffer: Buffer = self._threads.buffer
        return buffer
