"""One worker's side of a run: read a block, compute it, and hand it to the writer."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import numpy as np

from haloconv.array_io.array import IoResources, Reader, StoredArray, missing_chunk
from haloconv.array_io.files.array import FileArray
from haloconv.array_io.readers import open_reader
from haloconv.array_io.zarr.array import ZarrArray
from haloconv.base import limits
from haloconv.base.slots import Slots
from haloconv.base.stopwatch import Stopwatch
from haloconv.design.passes import Pass
from haloconv.gpu_io.file_reader import FileReader
from haloconv.gpu_io.gpu_reader import GpuReader
from haloconv.gpu_io.nvcomp_reader import NvcompReader
from haloconv.gpu_io.protocols import DeviceReader, PendingWrite
from haloconv.gpu_io.staging import Buffer, Staging
from haloconv.planning.planned_pass import PlannedPass
from haloconv.publishing.liveness import Process
from haloconv.running.assignment import Assignment, Outcome
from haloconv.running.block_writer import BlockWriter
from haloconv.running.memory_monitor import MemoryMonitor
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.choice import load_cpu_engines
from haloconv_workers.executor import Tally
from haloconv_workers.runtimes import get_runtime

T = TypeVar("T")


class _Computed(NamedTuple):
    """A block that is yet to be written."""

    finish: Callable[[], list[int]]
    """Makes the block and those of the fused passes durable, and counts the objects left out of each."""
    skipped: bool = False
    tally: Tally = Tally()


def _refuse_missing(array: StoredArray, parts: Sequence[Region]) -> None:
    if missing := next(filter(None, map(array.first_missing, parts)), None):
        raise missing_chunk(missing)


class BlockWorker:
    """One process's buffers and open arrays for one stage of a run. Its methods are safe on several threads."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._runtime = get_runtime(assignment.device)
        runtime = self._runtime
        if runtime.device.kind == "cpu":
            load_cpu_engines()
        if assignment.scratch:
            # A pool often settles somewhat above the plan, and is then worth keeping for a run that is alike.
            kept = min(3 * assignment.device_bytes // 2, assignment.array_limit)
            runtime.keep_within(assignment.scratch, assignment.pinned_bytes, kept)
        self._io = IoResources(assignment.cores, assignment.cache_bytes, assignment.batch_bytes, assignment.durable)
        self._extra_io = IoResources(assignment.cores, assignment.extra_cache_bytes, assignment.batch_bytes)
        self._extra_readers: Cache[Reader] = Cache(limits.EXTRA_INPUTS)
        # A plate has thousands of passes, so only the latest readers stay open.
        self._readers: Cache[Reader] = Cache(2 * assignment.threads)
        self._device_readers: Cache[DeviceReader] = Cache(2 * assignment.threads)
        self._staging = Staging(runtime, self._io) if isinstance(runtime, CudaRuntime) else None
        self._slots = Slots([Buffer(runtime, assignment.buffer_bytes[0]) for _ in range(assignment.threads)])
        self._writer = BlockWriter(assignment, runtime, self._io, self._staging)
        self._baseline = runtime.counters()
        self._memory = MemoryMonitor(runtime, assignment.host_bytes)
        self._reading = 0.0
        self._lock = threading.Lock()
        self._blocks_done_alone = 0

    def _reader(self, index: int) -> Reader:
        array = self._assignment.passes[index].array_pass.source.array
        return self._readers.get(index, lambda: open_reader(array, self._io))

    def _device_reader(self, index: int) -> DeviceReader:
        planned = self._assignment.passes[index]
        array = planned.array_pass.source.array
        staging = self._staging
        assert staging is not None
        if isinstance(array, FileArray):
            return self._device_readers.get(index, functools.partial(FileReader, array, staging))
        assert isinstance(array, ZarrArray)
        kind = NvcompReader if planned.decoding.on_gpu else GpuReader
        return self._device_readers.get(index, lambda: kind(array, staging))

    def _within_memory(self, work: Callable[[Buffer, bool], T], what: str) -> T:
        """Call `work`. If memory runs out, call it again with no other block running, and with `alone` set."""
        runtime = self._runtime
        with runtime.limited(self._assignment.array_limit):
            with contextlib.suppress(MemoryError), self._slots.take() as buffer, runtime.own_stream():
                return work(buffer, False)
            with self._slots.take(alone=True) as buffer:
                self._blocks_done_alone += 1
                if self._staging:
                    self._staging.decoded.clear()
                return runtime.with_memory_retries(lambda: work(buffer, True), what)

    def read_piece(self, index: int, piece: Region, needed: Region) -> Array:
        """Read a piece of the input for map_overlap. It is zero outside `needed`."""
        source = self._assignment.passes[index].array_pass.source
        part = piece.intersection(needed)
        start = time.perf_counter()
        values = np.zeros(piece.shape, source.array.dtype)
        if part.size:
            with self._slots.take(), self._writer.result_buffers.take():
                source.read(self._reader(index), part, values[part.slices(piece)])
        with self._lock:
            self._reading += time.perf_counter() - start
        return values

    def start(self, number: int, given: tuple[Array, Region] | None = None) -> Future[Outcome]:
        """Compute a block. The future ends when the block is durable.

        If map_overlap has brought the input, `given` is that array and the region that it holds.
        """
        index = self._assignment.numbering.pass_of(number)
        block = self._assignment.numbering.region(number)
        planned = self._assignment.passes[index]

        def work(buffer: Buffer, alone: bool) -> Future[Outcome]:
            with contextlib.ExitStack() as held_buffers:
                outputs = held_buffers.enter_context(self._writer.result_buffers.take(alone))
                watch = Stopwatch()
                self._writer.check_claim()
                if self._is_empty(planned.array_pass, block):
                    computed = self._skip(planned, block)
                else:
                    computed = self._compute(index, block, given, buffer, outputs, watch)
                return self._writer.queue(lambda: self._finish(number, computed, watch), held_buffers.pop_all())

        return self._within_memory(work, f"the block {block}")

    def _finish(self, number: int, computed: _Computed, watch: Stopwatch) -> Outcome:
        runtime = self._runtime
        left_out, *left_out_of_fused = computed.finish()
        if not computed.skipped:
            watch.lap("write")
            self._memory.note()
        with self._lock:
            watch.seconds["read"] += self._reading
            self._reading = 0.0
        counters = {name: count - self._baseline[name] for name, count in runtime.counters().items()}
        counters |= {
            "chunks_decoded_on_cpu_instead": self._staging.too_unusual if self._staging else 0,
            "blocks_done_alone": self._blocks_done_alone,
            "peak_host_bytes": self._memory.host_peak,
            "peak_device_bytes": self._memory.device_peak,
        }
        worker = repr(Process.current())
        details = dict(watch.seconds), worker, runtime.device.name, counters
        return Outcome(number, computed.tally, computed.skipped, left_out, *details, tuple(left_out_of_fused))

    def _is_empty(self, array_pass: Pass, block: Region) -> bool:
        """True if the block's input is absent and its result the fill value, so that nothing need be written."""
        array = array_pass.source.array
        parts = [stored for _, stored in array_pass.source.parts(array_pass.needs(block))]
        if array_pass.strict:
            _refuse_missing(array, parts)
        if not array_pass.leaves_fill or not all(map(array.is_absent, parts)):
            return False
        for part in parts:
            array.check_unchanged(part)
        return True

    def _skip(self, planned: PlannedPass, block: Region) -> _Computed:
        """Leave out a block that is all fill value, and the blocks of the fused passes for as long as they are too."""
        keys = []
        for own, region in ((planned, block), *planned.fused_blocks(block)):
            if not own.array_pass.leaves_fill:
                break
            keys.append(own.array_pass.sink.keys_in(region))
        return _Computed(functools.partial(self._writer.leave_out, keys), skipped=True)

    def _compute(
        self,
        index: int,
        block: Region,
        given: tuple[Array, Region] | None,
        buffer: Buffer,
        outputs: Sequence[Buffer],
        watch: Stopwatch,
    ) -> _Computed:
        planned = self._assignment.passes[index]
        array_pass = planned.array_pass
        runtime = self._runtime
        x, held = self._load(index, block, given, buffer, watch)
        result = self._writer.result_for(planned, block, outputs[0])
        inputs = [x]
        if array_pass.extras:
            # map_overlap may bring more than the block needs.
            needed = array_pass.needs(block)
            inputs = [x[needed.slices(held)], *self._load_extras(array_pass, needed, watch)]
            held = needed
        tally = array_pass.compute(runtime, inputs, held, block, result)
        runtime.wait()
        del x, inputs
        watch.lap("compute")
        writes = [self._writer.take_over(planned, block, result, outputs[0], watch)]
        if planned.fused:
            writes += self._compute_fused(planned, block, result, outputs[1:], watch)
        return _Computed(functools.partial(self._writer.write, writes), False, tally)

    def _compute_fused(
        self, planned: PlannedPass, block: Region, result: Array, outputs: Sequence[Buffer], watch: Stopwatch
    ) -> Iterator[PendingWrite]:
        """Compute each fused pass from the result of the pass before it, while that is on the device."""
        source = planned.array_pass.sink.arrangement.values(result)
        for (fused, region), output in zip(planned.fused_blocks(block), outputs):
            array_pass = fused.array_pass
            result = self._writer.result_for(fused, region, output)
            array_pass.compute(self._runtime, [source], array_pass.needs(region), region, result)
            self._runtime.wait()
            watch.lap("compute")
            yield self._writer.take_over(fused, region, result, output, watch)
            source = result

    def _load_extras(self, array_pass: Pass, needed: Region, watch: Stopwatch) -> list[Array]:
        """Read a block's extra inputs onto the device. Both halo routes do so."""
        arrays = []
        for position, extra in enumerate(array_pass.extras):
            array = extra.view.array
            if extra.strict:
                _refuse_missing(array, extra.stored_parts(needed))
            reader = self._extra_readers.get(position, functools.partial(open_reader, array, self._extra_io))
            values = extra.read(reader, needed)
            watch.lap("read")
            arrays.append(self._runtime.upload(values))
            self._runtime.wait()
            watch.lap("upload")
        return arrays

    def _load(
        self, index: int, block: Region, given: tuple[Array, Region] | None, buffer: Buffer, watch: Stopwatch
    ) -> tuple[Array, Region]:
        """A block's input on the device, and the region that it holds."""
        planned = self._assignment.passes[index]
        array_pass = planned.array_pass
        runtime = self._runtime
        data, held = given or (None, array_pass.needs(block))
        if planned.decoding.by_chunk:
            x = runtime.empty(held.shape, array_pass.source.array.dtype)
            array_pass.source.read(lambda part, out: self._device_reader(index).read(part, out, watch), held, x)
            return x, held
        if data is None:
            array_pass.source.read(
                self._reader(index), held, data := buffer.array(held.shape, array_pass.source.array.dtype)
            )
        watch.lap("read")
        x = runtime.upload(data)
        runtime.wait()
        watch.lap("upload")
        return x, held
