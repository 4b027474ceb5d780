"""One worker's side of a run: read a block, compute it, write it."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from haloconv.outputs import fence
from haloconv.planning.passes import Pass
from haloconv.running.assignment import Assignment, Outcome
from haloconv.running.priority import Priority
from haloconv.running.resident import Resident
from haloconv.slots import Slots
from haloconv.stopwatch import Stopwatch
from haloconv.storage.array import Means
from haloconv.storage.gpu_reader import GpuReader
from haloconv.storage.link import Buffer, Link
from haloconv.storage.nvcomp_reader import NvcompReader
from haloconv.storage.nvcomp_writer import NvcompWriter
from haloconv.storage.store import WritableStore
from haloconv.storage.zarr_array import ZarrArray
from haloconv.storage.zarr_writer import Writer
from haloconv_workers.cache import Cache
from haloconv_workers.dynamic_range import Extreme
from haloconv_workers.engines.cuda.runtime import CudaRuntime
from haloconv_workers.errors import InputError
from haloconv_workers.executor import Tally
from haloconv_workers.layout import Array
from haloconv_workers.region import Region
from haloconv_workers.runtimes import get_runtime

T = TypeVar("T")
_Slot = tuple[Buffer, Buffer]
"""For reading and for writing."""


class _Made(NamedTuple):
    left_out: list[str]
    """The keys of the block's objects that hold only the fill value."""
    skipped: bool = False
    tally: Tally = Tally()
    extreme: Extreme | None = None


class Station:
    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._runtime = assignment, get_runtime(assignment.device)
        runtime = self._runtime
        if assignment.scratch:
            # A pool often settles somewhat above the plan, and is then worth keeping for a run that is alike.
            kept = min(3 * assignment.device_bytes // 2, assignment.array_limit)
            runtime.keep_within(assignment.scratch, assignment.pinned_bytes, kept)
        self._means = Means(assignment.cores, assignment.cache_bytes, assignment.batch_bytes, assignment.durable)
        self._opened: Cache[Any] = Cache(4 * assignment.threads)
        self._link = Link(runtime, self._means) if isinstance(runtime, CudaRuntime) else None
        held, out = assignment.buffer_bytes
        self._slots = Slots([(Buffer(runtime, held), Buffer(runtime, out)) for _ in range(assignment.threads)])
        self._baseline, self._resident = runtime.counters(), Resident(runtime, assignment.host_bytes)
        self._reading, self._lock = 0.0, threading.Lock()
        self._crowded = 0
        self._priority = Priority()

    def _reader(self, index: int) -> Any:
        """A `Reader`, or a `GpuReader`."""
        route, array = self._assignment.passes[index].decoding, self._assignment.passes[index].source.array

        def make() -> Any:
            if not route.by_chunk:
                return array.reader(self._means)
            assert isinstance(array, ZarrArray) and self._link
            return (NvcompReader if route.on_gpu else GpuReader)(array, self._link)

        return self._opened.get((index, "reader"), make)

    def _writer(self, index: int) -> Any:
        """A `Writer`, or an `NvcompWriter`."""
        one = self._assignment.passes[index]

        def make() -> Any:
            if not one.encoding.on_gpu:
                return Writer(one.target, self._means)
            assert self._link
            return NvcompWriter(one.target, self._link)

        return self._opened.get((index, "writer"), make)

    def _within_memory(self, work: Callable[[_Slot], T], what: str) -> T:
        """Work that runs out of memory is done again with the worker to itself."""
        runtime = self._runtime
        with runtime.limited(self._assignment.array_limit):
            with contextlib.suppress(MemoryError), self._slots.take() as slot, runtime.own_stream():
                return work(slot)
            with self._slots.take(alone=True) as slot:
                self._crowded += 1
                if self._link:
                    self._link.decoded.clear()
                return runtime.persist(lambda: work(slot), what)

    def read_piece(self, index: int, piece: Region, needed: Region) -> Array:
        """For map_overlap: `piece` of the input, with zeros where no block needs it."""
        source, part, start = self._assignment.passes[index].source, piece.intersection(needed), time.perf_counter()
        values = np.zeros(piece.shape, source.array.dtype)
        if part.size:
            with self._slots.take():
                source.read(self._reader(index), part, values[part.slices(piece)])
        with self._lock:
            self._reading += time.perf_counter() - start
        return values

    def process(self, number: int, given: tuple[Array, Region] | None = None) -> Outcome:
        """Make a block durable. `given` is its input and the region that this holds, if map_overlap brought it."""
        numbering, runtime = self._assignment.numbering, self._runtime
        index, block = numbering.pass_of(number), numbering.region(number)
        one = self._assignment.passes[index]

        store, token = one.target.store, self._assignment.token
        assert isinstance(store, WritableStore)

        def work(slot: _Slot) -> tuple[_Made, Stopwatch]:
            watch = Stopwatch()
            fence.check_token(store, token)
            if self._is_empty(one, block):
                made = _Made(one.target.keys_in(one.arrangement.stored(block)), skipped=True)
            else:
                made = self._make(index, block, given, slot, watch)
            if self._assignment.stale_objects and made.left_out:
                with fence.writing(store, token):
                    store.remove(made.left_out)
            return made, watch

        made, watch = self._within_memory(work, f"the block {block}")
        with self._lock:
            watch.seconds["read"] += self._reading
            self._reading = 0.0
        counters = {name: count - self._baseline[name] for name, count in runtime.counters().items()}
        counters |= {
            "chunks_decoded_on_cpu_instead": self._link.too_unusual if self._link else 0,
            "blocks_done_alone": self._crowded,
            "peak_host_bytes": self._resident.host_peak,
            "peak_device_bytes": self._resident.device_peak,
        }
        worker = f"{socket.gethostname()}:{os.getpid()}"
        result = made.tally, made.skipped, len(made.left_out), made.extreme
        return Outcome(number, *result, dict(watch.seconds), worker, runtime.device.name, counters)

    def _is_empty(self, one: Pass, block: Region) -> bool:
        """Whether the block's input is absent and its result the fill value, so that nothing need be written."""
        array, parts = one.source.array, [stored for _, stored in one.source.parts(one.work.needs(block))]
        if one.strict and (missing := next(filter(None, map(array.first_missing, parts)), None)):
            raise InputError(f"The {missing} is missing. Restore it, or set input.missing_chunks to fill.")
        if not one.leaves_fill or not all(map(array.is_absent, parts)):
            return False
        for part in parts:
            array.check_unchanged(part)
        return True

    def _make(
        self,
        index: int,
        block: Region,
        given: tuple[Array, Region] | None,
        slot: _Slot,
        watch: Stopwatch,
    ) -> _Made:
        one, runtime = self._assignment.passes[index], self._runtime
        x, held = self._bring(index, block, given, slot[0], watch)
        shape, stored = one.arrangement.result_shape(block.shape), one.arrangement.stored(block)
        out = None if one.encoding.on_gpu else slot[1].array(shape, one.target.dtype)
        result = runtime.empty(shape, one.target.dtype) if out is None else runtime.stand_in(out)
        tally = one.work.compute(runtime, x, held, block, result)
        extreme = one.work.extreme_in(runtime, x) if self._assignment.watch_range else None
        runtime.wait()
        del x
        watch.lap("compute")
        if out is not None:
            runtime.download(result, out)
            watch.lap("download")
            if self._link:
                self._priority.lower_encoders()
        assert isinstance(one.target.store, WritableStore)
        with fence.writing(one.target.store, self._assignment.token):
            if out is None:
                left_out = self._writer(index).write(stored, one.arrangement.values(result), slot[1], watch)
            else:
                left_out = self._writer(index).write(stored, one.arrangement.values(out))
        watch.lap("write")
        self._resident.note()
        return _Made(left_out, False, tally, extreme)

    def _bring(
        self, index: int, block: Region, given: tuple[Array, Region] | None, buffer: Buffer, watch: Stopwatch
    ) -> tuple[Array, Region]:
        """A block's input on the device, and the region that it holds."""
        one, runtime = self._assignment.passes[index], self._runtime
        data, held = given or (None, one.work.needs(block))
        if one.decoding.by_chunk:
            x = runtime.empty(held.shape, one.source.array.dtype)
            one.source.read(lambda part, out: self._reader(index).read(part, out, watch), held, x)
            return x, held
        if data is None:
            one.source.read(self._reader(index), held, data := buffer.array(held.shape, one.source.array.dtype))
        watch.lap("read")
        x = runtime.upload(data)
        runtime.wait()
        watch.lap("upload")
        return x, held
