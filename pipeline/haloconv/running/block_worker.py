"""One worker's side of a run: read a block, compute it, and hand it to the writer."""

from __future__ import annotations

import contextlib
import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

import numpy as np

from haloconv.array_io.array import IoResources
from haloconv.base.slots import Slots
from haloconv.base.stopwatch import Stopwatch
from haloconv.design.passes import Constant
from haloconv.gpu_io.protocols import PendingWrite
from haloconv.gpu_io.staging import Buffer, Staging
from haloconv.planning.joint import JointComputation
from haloconv.planning.planned_pass import PlannedPass
from haloconv.publishing.liveness import Process
from haloconv.running.assignment import Assignment, Outcome, Stored
from haloconv.running.block_reader import BlockReader
from haloconv.running.block_writer import BlockWriter
from haloconv.running.memory_monitor import MemoryMonitor
from haloconv.running.precompiling import FirstBlockAlone, bind_fused_passes
from haloconv.running.skipping import Unknown, count_holes, find_known
from haloconv_workers.core.cache import Cache
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region
from haloconv_workers.cpu.helpers import using_cores
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.engines.choice import load_cpu_engines
from haloconv_workers.executor import Tally
from haloconv_workers.runtimes import get_runtime

T = TypeVar("T")

_KEPT_JOINTS = 64
"""A worker keeps the joint computations of this many sets of siblings."""


class _Unwritten(NamedTuple):
    """A block of one pass that is yet to be written."""

    number: int
    write: PendingWrite | None
    unwritten_keys: list[str]
    """The keys of the block's objects that `write` doesn't cover, because they hold only the fill value."""
    tally: Tally = Tally()
    skipped: bool = False


class _Task(NamedTuple):
    """One block in progress, with what it has been lent."""

    planned: PlannedPass
    block: Region
    given: tuple[Array, Region] | None
    """The source's values and their region, if map_overlap has brought them."""
    source_buffer: Buffer
    result_buffers: dict[int, Buffer]
    """By the index of each pass that the block computes."""
    watch: Stopwatch


def _computed_part(result: Array, unknown: Unknown) -> Array:
    """The view of a result that must be computed. The rest gets its known value."""
    if unknown.computed == unknown.written:
        return result
    result.fill(unknown.margin)
    return result[..., *unknown.computed.slices(unknown.written)]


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
        io = IoResources(assignment.cores, assignment.cache_bytes, assignment.batch_bytes, assignment.durable)
        self._staging = Staging(runtime, io) if isinstance(runtime, CudaRuntime) else None
        self._slots = Slots([Buffer(runtime, assignment.buffer_bytes[0]) for _ in range(assignment.threads)])
        self._reader = BlockReader(assignment, runtime, io, self._staging)
        self._writer = BlockWriter(assignment, runtime, io, self._staging)
        self._joints: Cache[JointComputation] = Cache(_KEPT_JOINTS)
        self._baseline = runtime.counters()
        self._memory = MemoryMonitor(runtime, assignment.host_bytes)
        self._reading = 0.0
        self._lock = threading.Lock()
        self._blocks_done_alone = 0
        self._is_first_block = True
        self._first_alone = FirstBlockAlone(runtime)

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
        planned = self._assignment.passes[index]
        part = piece.intersection(needed)
        start = time.perf_counter()
        values = np.zeros(piece.shape, planned.array_pass.source.array.dtype)
        if part.size:
            with self._slots.take(), self._writer.result_buffers.take():
                self._reader.read_on_host(planned, part, values[part.slices(piece)])
        with self._lock:
            self._reading += time.perf_counter() - start
        return values

    def start(self, number: int, given: tuple[Array, Region] | None = None) -> Future[Outcome]:
        """Compute a block. The future ends when the block is durable.

        If map_overlap has brought the input, `given` is that array and the region that it holds.
        """
        numbering = self._assignment.numbering
        planned = self._assignment.passes[numbering.pass_of(number)]
        block = numbering.region(number)

        def work(buffer: Buffer, alone: bool) -> Future[Outcome]:
            with contextlib.ExitStack() as held_buffers:
                buffers = held_buffers.enter_context(self._writer.result_buffers.take(alone))
                indices = (own.index for own in (planned, *planned.companions))
                watch = Stopwatch()
                self._writer.check_claim()
                unwritten = self._make(_Task(planned, block, given, buffer, dict(zip(indices, buffers)), watch))
                return self._writer.queue(lambda: self._finish(number, unwritten, watch), held_buffers.pop_all())

        return self._within_memory(work, f"the block {block}")

    def _finish(self, number: int, unwritten: Sequence[_Unwritten], watch: Stopwatch) -> Outcome:
        """Make the blocks durable. This runs on a writing thread."""
        runtime = self._runtime
        left_out = self._writer.write([own.write for own in unwritten], [own.unwritten_keys for own in unwritten])
        blocks = tuple(Stored(own.number, own.tally, own.skipped, count) for own, count in zip(unwritten, left_out))
        if any(own.write for own in unwritten):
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
        return Outcome(number, blocks, dict(watch.seconds), repr(Process.current()), runtime.device.name, counters)

    def _make(self, task: _Task) -> list[_Unwritten]:
        """Compute a block, its siblings' blocks and those of their fused passes, as far as they aren't known."""
        planned = task.planned
        if self._is_first_block:
            self._is_first_block = False
            bind_fused_passes(planned, task.block, self._runtime)
        known = find_known(planned, task.block, self._reader.read_input)
        task.watch.lap("read")
        members = planned.members
        computed = self._compute(
            task, [(member, own) for member, own in zip(members, known) if isinstance(own, Unknown)]
        )
        unwritten: list[_Unwritten] = []
        for member, block, own in zip(members, planned.member_blocks(task.block), known):
            if isinstance(own, Constant):
                unwritten += self._hand_over_constant(task, member, block, own)
            else:
                result, tally = computed.pop(0)
                tally = tally._replace(filled=tally.filled + own.trimmed_holes)
                unwritten += self._hand_over(task, member, block, own.written, result, tally)
        return unwritten

    def _compute(self, task: _Task, work: list[tuple[PlannedPass, Unknown]]) -> list[tuple[Array, Tally]]:
        """Read once what some members' blocks need, and compute them together on the device."""
        if not work:
            return []
        passes = [member.array_pass.within_mask if own.is_inside else member.array_pass for member, own in work]
        joint = self._joints.get(
            tuple((member.index, own.is_inside) for member, own in work),
            lambda: JointComputation(passes, [member.origins for member, _ in work]),
        )
        blocks = [own.computed for _, own in work]
        needed, *extra_regions = joint.input_regions(blocks)
        given, held = task.given or (None, needed)
        if joint.reads_source:
            source = self._reader.load_source(task.planned, needed, given, task.source_buffer, task.watch)
            if joint.extras:
                # map_overlap may bring more than the block needs.
                source, held = source[needed.slices(held)], needed
        else:
            source, held = self._runtime.empty((1,) * len(needed.shape), joint.source.array.dtype), needed
        inputs = [source]
        for extra, region in zip(joint.extras, extra_regions):
            inputs.append(self._reader.load_extra(extra, region, task.watch))
        results = [self._result_for(task, member, own.written) for member, own in work]
        targets = [_computed_part(result, own) for result, (_, own) in zip(results, work)]
        with self._first_alone.computing(), using_cores(self._cores_for_a_block):
            tallies = joint.compute(self._runtime, inputs, [held, *extra_regions], blocks, targets)
        self._runtime.wait()
        task.watch.lap("compute")
        return list(zip(results, tallies))

    def _cores_for_a_block(self) -> int:
        """An even share of the worker's cores. It grows toward the end of a run, as the other blocks finish."""
        assignment = self._assignment
        # A worker that waits for a server has more threads than cores.
        cores = (
            assignment.threads + assignment.helpers if assignment.helpers else min(assignment.threads, assignment.cores)
        )
        return cores // self._slots.taken

    def _result_for(self, task: _Task, planned: PlannedPass, block: Region) -> Array:
        return self._writer.result_for(planned, block, task.result_buffers[planned.index])

    def _hand_over(
        self, task: _Task, member: PlannedPass, block: Region, part: Region, result: Array, tally: Tally
    ) -> Iterator[_Unwritten]:
        """Give the writer `result`, which is `part` of a member's block, and then the results of its fused passes.

        Each fused pass is computed from the result of the pass before it, while that is on the device.
        """
        blocks = [(member, block), *member.fused_blocks(block)]
        parts = [part, *(region for _, region in member.fused_blocks(part))]
        source = None
        for (planned, own_block), own_part in zip(blocks, parts):
            if planned.index in self._assignment.unneeded:
                return
            array_pass = planned.array_pass
            if source is not None:
                result = self._result_for(task, planned, own_part)
                tally = array_pass.compute(self._runtime, [source], array_pass.needs(own_part), own_part, result)
                self._runtime.wait()
                task.watch.lap("compute")
            write = self._writer.take_over(planned, own_part, result, task.result_buffers[planned.index], task.watch)
            trimmed_keys = []
            if own_part != own_block:
                written_keys = set(array_pass.sink.keys_in(own_part))
                trimmed_keys = [key for key in array_pass.sink.keys_in(own_block) if key not in written_keys]
            yield _Unwritten(self._assignment.numbering.number_of(planned.index, own_block), write, trimmed_keys, tally)
            if member.fused:
                source = array_pass.sink.arrangement.values(result)

    def _hand_over_constant(
        self, task: _Task, member: PlannedPass, block: Region, constant: Constant
    ) -> Iterator[_Unwritten]:
        """Store a block that has one value. If that is the fill value, no object is written."""
        tally = Tally(filled=count_holes(member, block, constant))
        if not member.array_pass.sink.leaves_out(constant.stored):
            result = self._result_for(task, member, block)
            result.fill(constant.stored)
            self._runtime.wait()
            for unwritten in self._hand_over(task, member, block, block, result, tally):
                yield unwritten._replace(skipped=True)
            return
        # A fused pass whose result isn't its fill value too is left to its own stage.
        fused = itertools.takewhile(lambda entry: entry[0].array_pass.leaves_fill, member.fused_blocks(block))
        for planned, region in ((member, block), *fused):
            if planned.index in self._assignment.unneeded:
                return
            number = self._assignment.numbering.number_of(planned.index, region)
            keys = planned.array_pass.sink.keys_in(region)
            yield _Unwritten(number, None, keys, tally if planned is member else Tally(), skipped=True)
