"""Adds up the memory that a worker needs for a pass, with given blocks, cache and threads.

This is the model behind `run.memory` and `run.device_memory`. tests/planning/test_measured_memory.py compares it with
real workers.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

from haloconv.array_io.array import LEAST_UNIT_BYTES
from haloconv.cluster.processes import KEPT_BY_AN_ARENA
from haloconv.gpu_io.staging import ENCODING_BLOCKS, READING_BLOCKS, STAGING_BYTES, WRITING_BLOCKS, run_bytes
from haloconv.planning.candidate import Candidate
from haloconv.planning.planned_pass import CodecRoute, PlannedPass
from haloconv.stores.store import REQUESTS
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.region import Region, ceil_div
from haloconv_workers.cpu.helpers import HELPER_BYTES

_MB = 1 << 20
IDLE_WORKER = {"cpu": 290 * _MB, "cuda": 750 * _MB}
"""The bytes of a worker process that has loaded its libraries."""
CUDA_CONTEXT = 700 * _MB
"""The bytes that a worker takes of a GPU apart from its arrays."""
_DECODING_COPIES = 6
"""To decode, a GPU holds this many copies of a block's chunks: encoded, decoded, and as nvCOMP's scratch memory."""
_ENCODING_COPIES = 4
"""To encode, a GPU holds this many copies of a block's chunks, plain and encoded."""
_ENCODER_SCRATCH = 9 * _MB
"""nvCOMP's scratch memory for zstd, per multiprocessor of the GPU."""
_ENCODER_SCRATCH_PER_BYTE = 2
"""nvCOMP also asks for up to this multiple of the bytes that it is given to encode."""
_BYTES_PER_CHUNK = 3200
"""tensorstore's bookkeeping for each chunk, however small the chunk is."""
_ZSTD_CONTEXTS = ((3, 0), (9, 16 * _MB), (19, 96 * _MB), (20, 200 * _MB), (21, 400 * _MB), (22, 800 * _MB))
"""Pairs of a zstd level, and the most bytes that each encoding core holds up to that level."""
_ZSTD_CONTEXT_PER_BYTE = 20
"""A zstd context is at most this many times as large as the chunk that it encodes."""
_BUFFER_SLACK = 4096
"""The bytes by which encoded chunks may exceed their plain size."""
_CORE_BATCH = 16 * _MB
"""The bytes of chunks in progress that keep one core busy."""
_MOST_EXTRA_CACHE = 256 * _MB
"""The most bytes of decoded chunks that a worker keeps for the extra inputs."""
_BUFFER_DIVISOR = 32
"""The chunks in progress, and the extra inputs' cache, may each take a worker's memory divided by this."""
_GPU_IO_THREADS = 2
"""On a GPU worker, this many threads that read or write are to keep all cores busy, while the others compute."""
_STAGING_OVERHEAD = 1.5
"""A chunk that a core decodes for the GPU may also be in the codec's own memory. This factor allows for that."""
_GPU_CACHE_OVERHEAD = 2
"""A GPU's cache may take this multiple of its size, since cached chunks share allocations with evicted ones."""
_UNRETURNED_SHARE = 0.15
"""The share by which a CPU worker's resident size may exceed the arrays that it holds."""
_MOST_UNRETURNED_OF_BLOCKS = 2 * KEPT_BY_AN_ARENA
"""Large arrays return to the system when they are freed. At most two of malloc's arenas stay full."""
_WEIGHTS_COPIES = 3
"""While a worker takes in its job, it holds the weights in the message, as unpickled arrays and in their stencils."""


class _Side(NamedTuple):
    """The reading or the writing of one block."""

    codec: CodecRoute
    value_bytes: int
    """The bytes of the block's values."""
    touched_bytes: int
    """The bytes of the whole chunks that hold those values."""
    least_bytes: int
    """The bytes that must be decoded or encoded at once."""

    @property
    def buffer_bytes(self) -> int:
        """The bytes of the host buffer. It allows for chunks that have not compressed at all."""
        if self.codec.on_gpu:
            return max(self.least_bytes, min(self.touched_bytes, STAGING_BYTES)) + _BUFFER_SLACK
        return self.value_bytes

    def bytes_in_progress(self, batch: int) -> int:
        """The bytes on the host, beside the buffer, while chunks are decoded or encoded `batch` bytes at a time."""
        decoded = max(self.least_bytes, min(batch, self.touched_bytes))
        encoded = min(decoded, max(self.least_bytes, _CORE_BATCH))
        return 0 if self.codec.by_chunk else decoded + encoded


@dataclass(frozen=True)
class Sizing(Candidate):
    """One way to run a pass, with the memory that it needs. Bytes are for one worker."""

    @functools.cached_property
    def block_bytes(self) -> tuple[int, int]:
        """The bytes of a block's input and of its output."""
        input_bytes = self.traffic().held * self.array_pass.source.array.dtype.itemsize
        return input_bytes, self.array_pass.sink.block_bytes(tuple(map(min, self.grid.block, self.grid.shape)))

    @property
    def batch_bytes(self) -> int:
        """The bytes of chunks that one read or write has in progress. Together, the threads' batches fill all cores."""
        sharers = min(_GPU_IO_THREADS, self.threads) if self.resources.device.kind == "cuda" else self.threads
        wanted = ceil_div(_CORE_BATCH * self.resources.cores, sharers)
        return min(wanted, max(_MB, self.resources.memory // (_BUFFER_DIVISOR * self.threads)))

    @functools.cached_property
    def _sides(self) -> list[_Side]:
        """The reading and the writing of one block."""
        array_pass = self.array_pass
        input_bytes, result_bytes = self.block_bytes
        touched = self.traffic().touched_bytes
        # The sinks of a block are written one after another, so the largest counts.
        members = zip(self.planned.members, self.planned.member_blocks(self.grid.region(0)))
        largest = max(member.array_pass.sink.block_bytes(block.shape) for member, block in members)
        targets = (member.array_pass.sink.array for member in self.planned.members)
        object_bytes = max(math.prod(target.objects) * target.dtype.itemsize for target in targets)
        return [
            _Side(self.planned.decoding, input_bytes, touched, array_pass.source.array.chunk_bytes),
            _Side(self.planned.encoding, result_bytes, largest, object_bytes),
        ]

    @property
    def extra_cache_bytes(self) -> int:
        """The bytes of the extra inputs' decoded chunks that a worker keeps."""
        return min(_MOST_EXTRA_CACHE, self.resources.memory // _BUFFER_DIVISOR)

    @property
    def _extra_bytes(self) -> int:
        """The bytes of a block's extra inputs on the host, and of the chunks in progress while one is read."""
        joint = self.planned.joint
        if not joint.extras:
            return 0
        extras = [extra.input for extra in joint.extras]
        # A batch is held both encoded and decoded.
        in_progress = 2 * max(self.batch_bytes, *(extra.view.array.chunk_bytes for extra in extras))
        # On the CPU, the cost of the block has counted the values themselves.
        if self.resources.device.kind == "cpu":
            return in_progress
        _, *regions = joint.input_regions(self.planned.member_blocks(self.costs.typical_block(self.grid)))
        held = (extra.region(region).size * extra.view.array.dtype.itemsize for extra, region in zip(extras, regions))
        # Each region is read, and may then be copied once on its way to the GPU.
        return in_progress + 2 * sum(held)

    @property
    def _encoder_bytes(self) -> int:
        """The bytes that tensorstore holds for a thread's write, beside the values."""
        target = self.array_pass.sink.array
        if self.planned.encoding.on_gpu:
            return 0
        writing = self._sides[1]
        chunks = ceil_div(max(writing.least_bytes, min(self.batch_bytes, writing.touched_bytes)), target.chunk_bytes)
        if not target.sharding:
            chunks = min(chunks, ceil_div(self.batch_bytes, LEAST_UNIT_BYTES))
        context = 0
        if target.common and target.common.name == "zstd":
            largest = next(size for level, size in _ZSTD_CONTEXTS if target.common.level <= level)
            context = min(largest, _ZSTD_CONTEXT_PER_BYTE * target.chunk_bytes)
        return chunks * _BYTES_PER_CHUNK + context * min(chunks, ceil_div(self.resources.cores, self.threads))

    @property
    def _upload_bytes(self) -> int:
        """The bytes of the buffers through which whole chunks reach the GPU."""
        if self.planned.decoding.on_gpu:
            return min(self.threads, READING_BLOCKS) * self._sides[0].buffer_bytes
        pooled = max(self.resources.cores, REQUESTS) if self.planned.decoding.by_chunk else 0
        return pooled * run_bytes(self.array_pass.source.array.chunk_bytes)

    @property
    def _own_buffer_bytes(self) -> list[int]:
        return [0 if side.codec.by_chunk else side.buffer_bytes for side in self._sides]

    @property
    def buffer_bytes(self) -> list[int]:
        """The bytes of a block's host buffers, for its input and for its result."""
        return list(self.shared.buffers) if self.shared else self._own_buffer_bytes

    @property
    def _kept_weights_bytes(self) -> int:
        """The bytes of the job's weights on the host, and of their spectra."""
        weights = self.shared.weights if self.shared else self.costs.weights_bytes
        spectra = self.shared.spectra if self.shared else self.demand.spectra
        return _WEIGHTS_COPIES * weights + spectra

    @functools.cached_property
    def _all_blocks(self) -> list[tuple[PlannedPass, Region]]:
        return list(self.planned.all_blocks(self.grid.region(0)))

    @functools.cached_property
    def _companion_bytes(self) -> int:
        """The bytes of the results that the siblings and the fused passes make from one block."""
        return sum(other.array_pass.sink.block_bytes(region.shape) for other, region in self._all_blocks[1:])

    @functools.cached_property
    def _peak(self) -> int:
        """The most bytes that computing a block takes on the CPU or the GPU, with its siblings and fused passes."""
        peaks = [self.demand.peak]
        members = {member.index for member in self.planned.members}
        own_result = self.block_bytes[1] if self.planned.siblings else 0
        for other, region in self._all_blocks:
            if other.index not in members:
                cost = other.array_pass.estimate(self.resources.device, region)
                peaks.append(cost.peak + self._companion_bytes + own_result)
        return max(peaks)

    @property
    def _download_bytes(self) -> int:
        """The bytes of the buffers through which encoded chunks leave the GPU."""
        writing = self._sides[1]
        return (
            min(self.threads + self.queued_writes, WRITING_BLOCKS) * writing.buffer_bytes if writing.codec.on_gpu else 0
        )

    @property
    def pinned_bytes(self) -> int:
        """The bytes of all host buffers. A GPU worker pins them, so that copies to and from the GPU are fast."""
        input_buffer, result_buffer = self.buffer_bytes
        results = (self.threads + self.queued_writes) * (result_buffer + self._companion_bytes)
        return self.threads * input_buffer + results + self._upload_bytes + self._download_bytes

    def _unreturned_bytes(self, block_bytes: int) -> int:
        """The freed bytes that malloc keeps in a CPU worker, between cached chunks and from the blocks' arrays."""
        if self.resources.device.kind != "cpu":
            return 0
        of_blocks = min(_UNRETURNED_SHARE * block_bytes, _MOST_UNRETURNED_OF_BLOCKS)
        return int(_UNRETURNED_SHARE * self.cache_bytes + of_blocks)

    @functools.cached_property
    def _writing_bytes(self) -> int:
        """The bytes that writing a block takes on the host, apart from its result's buffer and chunks."""
        copies = sum(other.array_pass.sink.copied_bytes(region.shape) for other, region in self._all_blocks)
        return self._encoder_bytes + self._companion_bytes + copies

    @property
    def _host_bytes_per_thread(self) -> int:
        """The bytes of one block on the host, from reading it to writing it."""
        total = sum(self.buffer_bytes) + self._extra_bytes + self._writing_bytes
        total += max(side.bytes_in_progress(self.batch_bytes) for side in self._sides)
        if self.resources.device.kind == "cpu":
            # The peak includes the block's input and result, which lie in the buffers.
            total += max(0, self._peak - sum(self._own_buffer_bytes))
        else:
            total += self.demand.host_scratch
        if self.halo_route == "overlap":
            # Dask joins a block and its halo into a new array.
            total += self.block_bytes[0]
        return total

    @property
    def _host_bytes_per_queued_write(self) -> int:
        return self._writing_bytes + self.buffer_bytes[1] + self._sides[1].bytes_in_progress(self.batch_bytes)

    @property
    def _host_bytes_per_worker(self) -> int:
        """The bytes that all of a worker's threads share: caches, weights, and the buffers for the GPU."""
        decoding = self.planned.decoding
        total = self._kept_weights_bytes + self._download_bytes
        total += self._upload_bytes if decoding.on_gpu else int(_STAGING_OVERHEAD * self._upload_bytes)
        if not decoding.by_chunk:
            total += self.cache_bytes
        if self.planned.joint.extras:
            total += self.extra_cache_bytes
        if self.halo_route == "overlap":
            # Dask spreads the input of one group of blocks over the workers.
            group_bytes = self.traffic(self._extent(self.group)).held * self.array_pass.source.array.dtype.itemsize
            total += group_bytes // min(self.resources.workers, math.prod(self.group))
        return total

    @functools.cached_property
    def host_bytes(self) -> int:
        """A worker's peak memory: the idle process, what its threads share, and each block that it holds."""
        blocks = self.threads * self._host_bytes_per_thread + self.queued_writes * self._host_bytes_per_queued_write
        blocks += self.helpers * HELPER_BYTES
        idle = IDLE_WORKER[self.resources.device.kind]
        return idle + self._host_bytes_per_worker + blocks + self._unreturned_bytes(blocks)

    @property
    def device_bytes(self) -> int:
        """A worker's peak memory on its GPU: the CUDA context, what its threads share, and each thread's block."""
        if not isinstance(self.resources.device, Gpu):
            return 0
        reading, writing = self._sides
        per_thread = self._peak
        per_worker = 0
        if reading.codec.by_chunk:
            per_thread += reading.touched_bytes
            per_worker += _GPU_CACHE_OVERHEAD * self.cache_bytes
        if writing.codec.on_gpu:
            per_thread += _ENCODING_COPIES * writing.touched_bytes
            encoder = _ENCODER_SCRATCH_PER_BYTE * writing.touched_bytes
            if (compression := self.array_pass.sink.array.common) and compression.name.endswith("zstd"):
                encoder += _ENCODER_SCRATCH * self.resources.device.multiprocessors
            per_worker += min(self.threads, ENCODING_BLOCKS) * encoder
            per_worker += self.queued_writes * writing.touched_bytes
            per_worker += (self.threads + self.queued_writes) * self._companion_bytes
        if reading.codec.on_gpu:
            # Decoding ends before computing begins, so only the larger of the two counts.
            per_thread = max(per_thread, reading.value_bytes + _DECODING_COPIES * reading.touched_bytes)
        return CUDA_CONTEXT + self.threads * per_thread + per_worker

    @property
    def fits(self) -> bool:
        """True if a worker stays within its memory, and within its GPU's."""
        return self.host_bytes <= self.resources.memory and self.device_bytes <= (self.resources.device_memory or 0)
