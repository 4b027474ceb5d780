"""Writes a worker's finished blocks on threads of its own, so that the next blocks are computed meanwhile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from haloconv.array_io.array import IoResources, Writer
from haloconv.array_io.zarr.writer import ZarrWriter
from haloconv.base.slots import Slots
from haloconv.base.stopwatch import Stopwatch
from haloconv.gpu_io.nvcomp_writer import NvcompWriter
from haloconv.gpu_io.protocols import DeviceWriter, PendingWrite
from haloconv.gpu_io.staging import Buffer, Staging
from haloconv.planning.planned_pass import PlannedPass
from haloconv.publishing import fence
from haloconv.running.assignment import Assignment
from haloconv.stores.store import WritableStore
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime

T = TypeVar("T")


class BlockWriter:
    """Writes blocks durably. A block holds one set of `result_buffers` until then, which bounds the queue."""

    def __init__(self, assignment: Assignment, runtime: Runtime, io: IoResources, staging: Staging | None) -> None:
        self._assignment = assignment
        self._runtime = runtime
        self._io = io
        self._staging = staging
        count = assignment.threads + assignment.queued_writes
        fused = max(len(planned.fused) for planned in assignment.passes)
        sizes = [assignment.buffer_bytes[1], *[0] * fused]
        self.result_buffers = Slots([[Buffer(runtime, size) for size in sizes] for _ in range(count)])
        """Each set has a host buffer for a block's result, and one for each fused pass."""
        self._pool = ThreadPoolExecutor(count, "haloconv-write")
        # A plate has thousands of arrays, so only the latest writers stay open.
        self._writers: Cache[Writer] = Cache(2 * count * len(sizes))
        self._device_writers: Cache[DeviceWriter] = Cache(2 * count * len(sizes))
        store = assignment.passes[0].array_pass.sink.array.store
        assert isinstance(store, WritableStore)
        self._store = store
        self._fence = fence.Fence(store, assignment.token)

    def check_claim(self) -> None:
        fence.check_token(self._store, self._assignment.token)

    def result_for(self, planned: PlannedPass, block: Region, buffer: Buffer) -> Array:
        """An array on the device to compute a block into. On the CPU it is the buffer itself."""
        array_pass = planned.array_pass
        shape = array_pass.sink.arrangement.result_shape(block.shape)
        if planned.encoding.on_gpu:
            return self._runtime.empty(shape, array_pass.sink.array.dtype)
        return self._runtime.device_buffer_for(buffer.array(shape, array_pass.sink.array.dtype))

    def take_over(
        self, planned: PlannedPass, block: Region, result: Array, buffer: Buffer, watch: Stopwatch
    ) -> PendingWrite:
        """Encode a result on the GPU, or bring it into the buffer."""
        target = planned.array_pass.sink.array
        arrangement = planned.array_pass.sink.arrangement
        if planned.encoding.on_gpu:
            staging = self._staging
            assert staging is not None
            device_writer = self._device_writers.get(target.name, functools.partial(NvcompWriter, target, staging))
            return device_writer.encode(arrangement.stored(block), arrangement.values(result), watch)
        host = buffer.array(result.shape, target.dtype)
        self._runtime.download(result, host)
        watch.lap("download")

        def write() -> list[str]:
            writer = self._writers.get(target.name, functools.partial(ZarrWriter, target, self._io))
            return writer.write(arrangement.stored(block), arrangement.values(host))

        return write

    def write(self, writes: Sequence[PendingWrite]) -> list[int]:
        """Make these writes durable. Returns the number of objects that each has left out."""
        with self._fence.writing():
            left_out = [write() for write in writes]
        return self.leave_out(left_out)

    def leave_out(self, keys: Sequence[list[str]]) -> list[int]:
        """Remove what an earlier input has left at these keys. Returns the length of each list."""
        if self._assignment.stale_objects and any(keys):
            with self._fence.writing():
                self._store.remove([key for some in keys for key in some])
        return list(map(len, keys))

    def queue(self, finish: Callable[[], T], held_buffers: contextlib.ExitStack) -> Future[T]:
        """Call `finish` on a writing thread, and then release the block's buffers."""

        def finish_and_leave() -> T:
            with held_buffers:
                return finish()

        return self._pool.submit(finish_and_leave)
