"""Writes a worker's finished blocks on threads of its own, so that the next blocks are computed meanwhile."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from haloconv.array_io.array import IoResources, Writer
from haloconv.array_io.in_place.array import InPlaceArray
from haloconv.array_io.in_place.writer import InPlaceWriter
from haloconv.array_io.tiles.array import TiledArray
from haloconv.array_io.tiles.writer import TileWriter
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.array_io.zarr.writer import ZarrWriter
from haloconv.base.slots import Slots
from haloconv.base.stopwatch import Stopwatch
from haloconv.design.rows import RowSink
from haloconv.gpu_io.nvcomp_writer import NvcompWriter
from haloconv.gpu_io.protocols import DeviceWriter, PendingWrite
from haloconv.gpu_io.staging import Buffer, Staging
from haloconv.planning.planned_pass import PlannedPass
from haloconv.publishing import fence
from haloconv.running.assignment import Assignment
from haloconv.stores.store import WritableStore, write_failure
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.core.runtime import Runtime

T = TypeVar("T")


def _open_writer(array: ZarrArray, io: IoResources) -> Writer:
    if isinstance(array, TiledArray):
        return TileWriter(array, io)
    return InPlaceWriter(array, io) if isinstance(array, InPlaceArray) else ZarrWriter(array, io)


class BlockWriter:
    """Writes blocks durably. A block holds one set of `result_buffers` until then, which bounds the queue."""

    def __init__(self, assignment: Assignment, runtime: Runtime, io: IoResources, staging: Staging | None) -> None:
        self._assignment = assignment
        self._runtime = runtime
        self._io = io
        self._staging = staging
        count = assignment.threads + assignment.queued_writes
        companions = max(len(planned.companions) for planned in assignment.passes)
        sizes = [assignment.buffer_bytes[1], *[0] * companions]
        self.result_buffers = Slots([[Buffer(runtime, size) for size in sizes] for _ in range(count)])
        """Each set has a host buffer for a block's result, and one for each other pass that the block computes."""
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
        shape = array_pass.sink.result_shape(block.shape)
        keeps_rows_only = isinstance(array_pass.sink, RowSink) and self._runtime.device.kind == "cuda"
        if planned.encoding.on_gpu or keeps_rows_only:
            return self._runtime.empty(shape, array_pass.sink.array.dtype)
        return self._runtime.device_buffer_for(buffer.array(shape, array_pass.sink.array.dtype))

    def take_over(
        self, planned: PlannedPass, block: Region, result: Array, buffer: Buffer, watch: Stopwatch
    ) -> PendingWrite:
        """Encode a result on the GPU, or bring it into the buffer."""
        sink = planned.array_pass.sink
        target, arrangement = sink.array, sink.arrangement
        if isinstance(sink, RowSink):
            objects = sink.encode(self._runtime, block, result)
            watch.lap("download")
            return functools.partial(self._write_objects, objects)
        if planned.encoding.on_gpu:
            staging = self._staging
            assert staging is not None
            device_writer = self._device_writers.get(target.name, functools.partial(NvcompWriter, target, staging))
            return device_writer.encode(arrangement.stored(block), arrangement.values(result), watch)
        host = buffer.array(result.shape, target.dtype)
        self._runtime.download(result, host)
        watch.lap("download")

        def write() -> list[str]:
            writer = self._writers.get(target.name, functools.partial(_open_writer, target, self._io))
            return writer.write(arrangement.stored(block), arrangement.values(host))

        return write

    def _write_objects(self, objects: Mapping[str, bytes | None]) -> list[str]:
        """Store objects by their keys. Returns the keys of those that have no content, and are left out."""
        contents = {key: content for key, content in objects.items() if content is not None}
        try:
            self._store.write_many(contents, self._assignment.durable)
        except OSError as error:
            raise write_failure(self._store, error) from error
        return [key for key in objects if key not in contents]

    def write(self, writes: Sequence[PendingWrite | None], unwritten_keys: Sequence[list[str]]) -> list[int]:
        """Make some blocks durable. Each has a write or none, and the keys of the objects that it doesn't write.

        Returns the number of objects that each block has left out. What an earlier input left at those keys is removed.
        """
        with self._fence.writing() if any(writes) else contextlib.nullcontext():
            left_out = [keys + (write() if write else []) for write, keys in zip(writes, unwritten_keys)]
        if self._assignment.stale_objects and any(left_out):
            with self._fence.writing():
                self._store.remove([key for keys in left_out for key in keys])
        return list(map(len, left_out))

    def queue(self, finish: Callable[[], T], held_buffers: contextlib.ExitStack) -> Future[T]:
        """Call `finish` on a writing thread, and then release the block's buffers."""

        def finish_and_leave() -> T:
            with held_buffers:
                return finish()

        return self._pool.submit(finish_and_leave)
