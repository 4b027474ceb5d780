"""Adds up the memory that a worker needs for a pass, with given blocks, cache and threads."""

from __future__ import annotations

import dataclasses
import functools
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

from haloconv.array_io.array import LEAST_UNIT_BYTES
from haloconv.cluster.processes import KEPT_BY_AN_ARENA
from haloconv.cluster.resources import Resources
from haloconv.design.passes import Pass
from haloconv.gpu_io.staging import ENCODING_BLOCKS, READING_BLOCKS, STAGING_BYTES, WRITING_BLOCKS, run_bytes
from haloconv.planning.costliest import BlockCosts, Demand
from haloconv.planning.grid import BlockGrid
from haloconv.planning.planned_pass import CodecRoute, PlannedPass
from haloconv.planning.traffic import Traffic
from haloconv.stores.store import REQUESTS
from haloconv_workers.codecs.chunks import MOST_VALUES
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.executor import BlockCost

Route = Literal["read", "overlap"]

_MB = 1 << 20
IDLE_WORKER = {"cpu": 290 * _MB, "cuda": 750 * _MB}
"""The bytes of a worker process that has loaded its libraries."""
CUDA_CONTEXT = 700 * _MB
"""The bytes that a worker takes of a GPU apart from its arrays."""
_DECODING_COPIES = 6
"""To decode, a GPU holds so many times a block's chunks: encoded, decoded, and as nvCOMP's scratch memory."""
_ENCODING_COPIES = 4
"""To encode, a GPU holds so many times a block's chunks, plain and encoded."""
_ENCODER_SCRATCH = 9 * _MB
"""nvCOMP's scratch memory for zstd, by multiprocessor. It also asks for up to twice the bytes that it is given."""
_BYTES_A_CHUNK = 3200
"""tensorstore's bookkeeping for each chunk, however small the chunk is."""
_ZSTD_CONTEXTS = ((3, 0), (9, 16 * _MB), (19, 96 * _MB), (20, 200 * _MB), (21, 400 * _MB), (22, 800 * _MB))
"""Pairs of a zstd level, and the most bytes that each encoding core holds up to that level."""
_ZSTD_CONTEXT_A_BYTE = 20
"""A zstd context is at most so many times as large as the chunk that it encodes."""
_BUFFER_SLACK = 4096
"""The bytes by which encoded chunks may exceed their plain size."""
_CORE_BATCH = 16 * _MB
"""The bytes of chunks in progress that keep one core busy."""
_MOST_EXTRA_CACHE = 256 * _MB
"""The most bytes of decoded chunks that a worker keeps for the extra inputs."""
_LEAST_CACHE_GAIN = 1.02
"""A cache is kept only if chunks would be decoded at least so many times as often without it."""
_CACHE_MARGIN = 1.05
"""The cache is so many times as large as the chunks that it must hold."""
_MEMORY_FOR_A_BUFFER = 32
"""A worker has at least so many times the bytes of its chunks under way, and of its cache for extra inputs."""
_UNRETURNED_SHARE = 0.15
"""The share by which a CPU worker's resident size may exceed the arrays that it holds."""
_MOST_UNRETURNED_OF_BLOCKS = 2 * KEPT_BY_AN_ARENA
"""Large arrays go straight back to the system, so only what two of malloc's arenas keep stays."""
_WEIGHTS_COPIES = 3
"""While a worker takes in its job, it holds the weights in the message, as unpickled arrays and in their stencils."""


class _Side(NamedTuple):
    """The reading or the writing of one block, in bytes."""

    route: CodecRoute
    values: int
    """The bytes of the block's values."""
    chunks: int
    """The bytes of the whole chunks that hold those values."""
    least: int
    """The bytes that must be decoded or encoded at once."""

    @property
    def buffer(self) -> int:
        """The bytes of the host buffer. It allows for chunks that have not compressed at all."""
        if self.route.on_gpu:
            return max(self.least, min(self.chunks, STAGING_BYTES)) + _BUFFER_SLACK
        return self.values

    def under_way(self, batch: int) -> int:
        """The bytes of encoded and decoded chunks on the host, apart from the buffer."""
        decoded = max(self.least, min(batch, self.chunks))
        return 0 if self.route.by_chunk else decoded + min(decoded, max(self.least, _CORE_BATCH))


class Shared(NamedTuple):
    """The bytes that a worker keeps throughout a stage, whichever pass its present blocks belong to."""

    cache: int
    buffers: tuple[int, int]
    """The host buffers for a block's input and for its result."""
    weights: int
    spectra: int


@dataclass(frozen=True)
class Sizing:
    """One way to run a pass. Bytes are for one worker."""

    planned: PlannedPass
    resources: Resources
    route: Route
    grid: BlockGrid
    threads: int
    window: Shape
    """The box of blocks that share decoded chunks, through the cache or in one map_overlap graph. It counts blocks."""
    costs: BlockCosts = dataclasses.field(compare=False, repr=False)
    """The estimates so far. All variants of a sizing share them, since most variants keep the block."""
    queued_writes: int = 0
    """How many blocks may wait to be written while every thread computes another."""
    is_rough: bool = False
    """True if only the typical block is counted, to compare shapes of block quickly. No plan has such a sizing."""
    shared: Shared | None = None
    """What the workers hold for all the passes of its stage, if those differ."""

    @property
    def array_pass(self) -> Pass:
        return self.planned.array_pass

    @property
    def cost(self) -> BlockCost:
        """The methods and the time of a typical block."""
        return self.costs.typical(self.grid)

    @functools.cached_property
    def demand(self) -> Demand:
        return self.costs.of_typical(self.grid) if self.is_rough else self.costs.of_costliest(self.grid)

    def traffic(self, piece: Shape | None = None, halo: bool = True) -> Traffic:
        """The reading of the pass in pieces of this shape, by default in its blocks."""
        return self.costs.traffic.of(piece or self.grid.block, halo)

    @property
    def work(self) -> float:
        """The number of source voxels in all blocks with their halos, divided by the number without."""
        array_pass = self.array_pass
        covered = math.prod(array_pass.shape) * array_pass.source_share
        return self.traffic().held_in_all / min(covered, math.prod(array_pass.source.shape))

    @property
    def covers_units(self) -> bool:
        """True if each block covers whole objects of all its sinks. A fixed grid may not, for some companions."""
        axes = zip(self.grid.block, self.grid.shape, self.planned.unit)
        return all(size >= length or size % unit == 0 for size, length, unit in axes)

    def _extent(self, blocks: Shape) -> Shape:
        return tuple(n * k for n, k in zip(self.grid.block, blocks))

    @functools.cached_property
    def decodes(self) -> float:
        """How often each input chunk is decoded, on average."""
        shared = self.traffic(self._extent(self.window)).decodes
        if self.route == "read":
            return shared
        # Blocks that end within a chunk each decode it.
        blocks, windows = (self.traffic(piece, halo=False) for piece in (self.grid.block, self._extent(self.window)))
        return shared * blocks.decodes / windows.decodes

    @property
    def tasks(self) -> int:
        """The number of Dask tasks. For each block, map_overlap has one for each neighbour and two more."""
        neighbours = math.prod(3 for reach, n in zip(self.array_pass.reaches, self.grid.counts) if reach.halo and n > 1)
        return self.grid.size * (1 if self.route == "read" else neighbours + 2)

    @functools.cached_property
    def cache_bytes(self) -> int:
        """The size of the cache. It holds the chunks of one layer of the window, and of blocks begun in the next."""
        if self.shared:
            return self.shared.cache
        uncached_decodes = self.traffic().decodes
        if self.route == "overlap" or uncached_decodes < _LEAST_CACHE_GAIN * self.decodes:
            return 0
        slowest = next(axis for axis in self.grid.order if self.window[axis] > 1)
        layer = math.prod(self.window) // self.window[slowest]
        depth = min(self.window[slowest], 1 + self.threads // (2 * layer))
        touched = self.traffic(self._extent(tuple(depth if a == slowest else n for a, n in enumerate(self.window))))
        whole = self.traffic(self._extent(self.window))
        with_next_layer = touched.touched_bytes * (1 + min(1, self.threads / layer) / 2)
        return int(_CACHE_MARGIN * min(whole.touched_bytes, with_next_layer))

    @functools.cached_property
    def block_bytes(self) -> tuple[int, int]:
        """The bytes of a block's input and of its output."""
        held = self.traffic().held * self.array_pass.source.array.dtype.itemsize
        return held, self.array_pass.sink.block_bytes(tuple(map(min, self.grid.block, self.grid.shape)))

    @property
    def batch_bytes(self) -> int:
        """The bytes of chunks that one read or write has in progress. With a GPU, two threads must fill all cores."""
        sharers = min(2, self.threads) if self.resources.device.kind == "cuda" else self.threads
        wanted = ceil_div(_CORE_BATCH * self.resources.cores, sharers)
        return min(wanted, max(_MB, self.resources.memory // (_MEMORY_FOR_A_BUFFER * self.threads)))

    @functools.cached_property
    def _sides(self) -> list[_Side]:
        """The reading and the writing of one block."""
        array_pass = self.array_pass
        (held, out) = self.block_bytes
        touched = self.traffic().touched_bytes
        # The sinks of a block are written one after another, so the largest counts.
        members = zip(self.planned.members, self.planned.member_blocks(self.grid.region(0)))
        largest = max(member.array_pass.sink.block_bytes(block.shape) for member, block in members)
        targets = (member.array_pass.sink.array for member in self.planned.members)
        unit = max(math.prod(target.objects) * target.dtype.itemsize for target in targets)
        return [
            _Side(self.planned.decoding, held, touched, array_pass.source.array.chunk_bytes),
            _Side(self.planned.encoding, out, largest, unit),
        ]

    @property
    def extra_cache_bytes(self) -> int:
        """The bytes of the extra inputs' decoded chunks that a worker keeps."""
        return min(_MOST_EXTRA_CACHE, self.resources.memory // _MEMORY_FOR_A_BUFFER)

    @property
    def _extra_bytes(self) -> int:
        """A block's extra inputs on the host, and the chunks that are under way while one is read."""
        joint = self.planned.joint
        if not joint.extras:
            return 0
        extras = [extra.input for extra in joint.extras]
        under_way = 2 * max(self.batch_bytes, *(extra.view.array.chunk_bytes for extra in extras))
        # On the CPU, the cost of the block has counted the values themselves.
        if self.resources.device.kind == "cpu":
            return under_way
        _, *regions = joint.input_regions(self.planned.member_blocks(self.costs.typical_block(self.grid)))
        held = (extra.region(region).size * extra.view.array.dtype.itemsize for extra, region in zip(extras, regions))
        return under_way + 2 * sum(held)

    @property
    def _encoder_bytes(self) -> int:
        """What tensorstore holds for a thread's write, beside the values."""
        target = self.array_pass.sink.array
        if self.planned.encoding.on_gpu:
            return 0
        writing = self._sides[1]
        chunks = ceil_div(max(writing.least, min(self.batch_bytes, writing.chunks)), target.chunk_bytes)
        if not target.sharding:
            chunks = min(chunks, ceil_div(self.batch_bytes, LEAST_UNIT_BYTES))
        context = 0
        if target.common and target.common.name == "zstd":
            largest = next(size for level, size in _ZSTD_CONTEXTS if target.common.level <= level)
            context = min(largest, _ZSTD_CONTEXT_A_BYTE * target.chunk_bytes)
        return chunks * _BYTES_A_CHUNK + context * min(chunks, ceil_div(self.resources.cores, self.threads))

    @property
    def _staged_bytes(self) -> int:
        """The buffers through which whole chunks reach the GPU."""
        if self.planned.decoding.on_gpu:
            return min(self.threads, READING_BLOCKS) * self._sides[0].buffer
        pooled = max(self.resources.cores, REQUESTS) if self.planned.decoding.by_chunk else 0
        return pooled * run_bytes(self.array_pass.source.array.chunk_bytes)

    @property
    def _own_buffer_bytes(self) -> list[int]:
        return [0 if side.route.by_chunk else side.buffer for side in self._sides]

    @property
    def buffer_bytes(self) -> list[int]:
        """A block's host buffers, for its input and for its result."""
        return list(self.shared.buffers) if self.shared else self._own_buffer_bytes

    @property
    def _kept_weights_bytes(self) -> int:
        """The job's weights on the host, and their spectra."""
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
        """The most bytes on the device while a block is computed, for the members or for a fused pass."""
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
        """The buffers through which encoded chunks leave the GPU."""
        writing = self._sides[1]
        return min(self.threads + self.queued_writes, WRITING_BLOCKS) * writing.buffer if writing.route.on_gpu else 0

    @property
    def pinned_bytes(self) -> int:
        held, out = self.buffer_bytes
        results = (self.threads + self.queued_writes) * (out + self._companion_bytes)
        return self.threads * held + results + self._staged_bytes + self._download_bytes

    def _unreturned_bytes(self, block_bytes: int) -> int:
        """Freed memory that malloc keeps in a CPU worker, between cached chunks and from the blocks' arrays."""
        if self.resources.device.kind != "cpu":
            return 0
        of_blocks = min(_UNRETURNED_SHARE * block_bytes, _MOST_UNRETURNED_OF_BLOCKS)
        return int(_UNRETURNED_SHARE * self.cache_bytes + of_blocks)

    @functools.cached_property
    def host_bytes(self) -> int:
        array_pass = self.array_pass
        kind = self.resources.device.kind
        held, _ = self.block_bytes
        each = sum(self.buffer_bytes)
        if kind == "cpu":
            each += max(0, self._peak - sum(self._own_buffer_bytes))
        each += max(side.under_way(self.batch_bytes) for side in self._sides)
        each += self._extra_bytes
        if kind == "cuda":
            each += self.demand.host_scratch
        writing = self._encoder_bytes + self._companion_bytes
        writing += sum(other.array_pass.sink.copied_bytes(region.shape) for other, region in self._all_blocks)
        each += writing
        waiting = writing + self.buffer_bytes[1] + self._sides[1].under_way(self.batch_bytes)
        # A chunk that a core decodes may also be in the codec's own memory.
        shared = 0 if self.planned.decoding.by_chunk else self.cache_bytes
        shared += self._staged_bytes if self.planned.decoding.on_gpu else 3 * self._staged_bytes // 2
        shared += self._kept_weights_bytes
        if self.planned.joint.extras:
            shared += self.extra_cache_bytes
        if self.route == "overlap":
            window = self.traffic(self._extent(self.window)).held * array_pass.source.array.dtype.itemsize
            each = each + held
            shared = shared + window // min(self.resources.workers, math.prod(self.window))
        blocks = self.threads * each + self.queued_writes * waiting
        return IDLE_WORKER[kind] + shared + self._download_bytes + blocks + self._unreturned_bytes(blocks)

    @property
    def device_bytes(self) -> int:
        if not isinstance(self.resources.device, Gpu):
            return 0
        reading, writing = self._sides
        each = self._peak
        shared = 0
        if reading.route.by_chunk:
            each += reading.chunks
            # Cached chunks share allocations with evicted ones.
            shared += 2 * self.cache_bytes
        if writing.route.on_gpu:
            each += _ENCODING_COPIES * writing.chunks
            encoder = 2 * writing.chunks
            if (compression := self.array_pass.sink.array.common) and compression.name.endswith("zstd"):
                encoder += _ENCODER_SCRATCH * self.resources.device.multiprocessors
            shared += min(self.threads, ENCODING_BLOCKS) * encoder
            shared += self.queued_writes * writing.chunks + (self.threads + self.queued_writes) * self._companion_bytes
        if reading.route.on_gpu:
            each = max(each, reading.values + _DECODING_COPIES * reading.chunks)
        return CUDA_CONTEXT + self.threads * each + shared

    @property
    def fits(self) -> bool:
        return self.host_bytes <= self.resources.memory and self.device_bytes <= (self.resources.device_memory or 0)

    @property
    def too_long_for_chunk_kernels(self) -> bool:
        touched = self.traffic().touched_bytes // self.array_pass.source.array.dtype.itemsize
        return max(touched, math.prod(self.grid.block)) > MOST_VALUES

    def with_block(self, block: Shape) -> Sizing:
        return dataclasses.replace(self, grid=self.grid._replace(block=block))

    def with_window(self, window: Shape, keep_bricks: bool) -> Sizing:
        return dataclasses.replace(
            self, window=window, grid=self.grid if keep_bricks else self.grid._replace(brick=window)
        )
