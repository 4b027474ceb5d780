"""Chooses a pass's blocks, cache and threads within the workers' memory."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from haloconv.array_io.array import LEAST_UNIT_BYTES
from haloconv.cluster.resources import Resources
from haloconv.design.passes import CodecRoute, Pass
from haloconv.gpu_io.staging import ENCODING_BLOCKS, READING_BLOCKS, STAGING_BYTES, run_bytes
from haloconv.planning.grid import Grid
from haloconv.planning.traffic import Traffic
from haloconv.stores.store import REQUESTS
from haloconv_workers.codecs.chunks import MOST_VALUES
from haloconv_workers.core.device import Gpu
from haloconv_workers.core.region import Region, Shape, ceil_div, even_share, round_up
from haloconv_workers.executor import BlockCost

Route = Literal["read", "overlap"]

_MB = 1 << 20
_IDLE_WORKER = {"cpu": 290 * _MB, "cuda": 750 * _MB}
"""A worker process with its libraries loaded."""
CUDA_CONTEXT = 700 * _MB
"""What a worker takes of a GPU beside its arrays."""
_DECODING_COPIES = 6
_ENCODING_COPIES = 4
"""On the GPU: a block's chunks, encoded and plain, and nvCOMP's scratch memory for decoding."""
_ENCODER_SCRATCH = 9 * _MB
"""nvCOMP's scratch memory for zstd, by multiprocessor. It also asks for up to twice the bytes that it is given."""
_GOOD_BLOCK = {"cpu": 8 << 20, "cuda": 32 << 20}
"""Values in a block. Larger blocks are no faster, and make the start and the end of a run less parallel."""
_GOOD_CHUNKWISE_BLOCK = 64 << 20
"""A block's input then takes no host memory, and its chunks give every core a queue."""
_GOOD_CODEC_BLOCK = 128 << 20
"""nvCOMP needs thousands of frames in a call to fill the GPU."""
_BYTES_A_CHUNK = 3200
"""tensorstore's bookkeeping, however small the chunk."""
_ZSTD_CONTEXTS = ((3, 0), (9, 16 * _MB), (19, 96 * _MB), (20, 200 * _MB), (21, 400 * _MB), (22, 800 * _MB))
"""By level, the most that each encoding core holds beyond what an idle worker is allowed."""
_ZSTD_CONTEXT_A_BYTE = 20
_SLACK = 4096
_CORE_BATCH = 16 * _MB
_SMALL_BLOCK = 1 << 20
_MOST_CACHE = 4 << 30
_MOST_GPU_CACHE = 12 << 30
"""A GPU's blocks are larger, and so is a layer of them."""
_MOST_EXTRA_CACHE = 256 * _MB
_MOST_WINDOW = 256
"""Blocks in one map_overlap graph."""
_GOOD_DECODES = 1.15
_BEARABLE_DECODES = 1.5
"""Beyond this, a GPU's blocks give up room for decoded chunks."""
_SMALL_HALO = 1.4
"""A block with its halo, over the block, up to which arithmetic costs less than decoding does."""


class _Side(NamedTuple):
    """The reading or the writing of one block, in bytes."""

    route: CodecRoute
    values: int
    chunks: int
    """The bytes of the whole chunks that hold those values."""
    least: int
    """What must be coded at once."""

    @property
    def buffer(self) -> int:
        """On the host. Encoded chunks may not have compressed at all."""
        if self.route.on_gpu:
            return max(self.least, min(self.chunks, STAGING_BYTES)) + _SLACK
        return self.values

    def under_way(self, batch: int) -> int:
        """Encoded and decoded copies on the host, beside the buffer."""
        decoded = max(self.least, min(batch, self.chunks))
        return 0 if self.route.by_chunk else decoded + min(decoded, max(self.least, _CORE_BATCH))


@dataclass(frozen=True)
class Sizing:
    """One way to run a pass. Bytes are for one worker."""

    array_pass: Pass
    resources: Resources
    route: Route
    grid: Grid
    threads: int
    window: Shape
    """Blocks that share decoded chunks: through the cache, or in one map_overlap graph."""
    costs: dict[Region, BlockCost] = dataclasses.field(default_factory=dict, compare=False, repr=False)
    """Shared by the variants of one sizing, most of which keep its block."""

    @property
    def cost(self) -> BlockCost:
        """The time and memory of a block in the middle of the grid."""
        grid = self.grid
        middle = tuple((count - 1) // 2 for count in grid.counts)
        block = grid.covering(Region(middle, tuple(i + 1 for i in middle)))
        if block not in self.costs:
            self.costs[block] = self.array_pass.work.estimate(
                self.resources.device, self.array_pass.input_dtypes, block
            )
        return self.costs[block]

    @property
    def uses_fft(self) -> bool:
        return any(choice.scheme.method.endswith("fft") for step in self.cost.nodes.values() for choice in step.choices)

    def _extent(self, blocks: Shape) -> Shape:
        return tuple(n * k for n, k in zip(self.grid.block, blocks))

    @functools.cached_property
    def decodes(self) -> float:
        shared = Traffic(self.array_pass, self._extent(self.window)).decodes
        if self.route == "read":
            return shared
        # Blocks that end within a chunk each decode it.
        blocks, windows = (
            Traffic(self.array_pass, piece, halo=False) for piece in (self.grid.block, self._extent(self.window))
        )
        return shared * blocks.decodes / windows.decodes

    @property
    def tasks(self) -> int:
        """map_overlap slices a piece from each neighbour, joins them, and has a few tasks more."""
        neighbours = math.prod(
            3 for reach, n in zip(self.array_pass.work.reaches(), self.grid.counts) if reach.halo and n > 1
        )
        return self.grid.size * (1 if self.route == "read" else neighbours + 2)

    @functools.cached_property
    def cache_bytes(self) -> int:
        """A layer of blocks across the window, with the blocks that are under way in the next."""
        if self.route == "overlap" or Traffic(self.array_pass, self.grid.block).decodes < 1.02 * self.decodes:
            return 0
        slowest = next(axis for axis in self.grid.order if self.window[axis] > 1)
        layer = math.prod(self.window) // self.window[slowest]
        depth = min(self.window[slowest], 1 + self.threads // (2 * layer))
        touched = Traffic(
            self.array_pass, self._extent(tuple(depth if a == slowest else n for a, n in enumerate(self.window)))
        )
        whole = Traffic(self.array_pass, self._extent(self.window))
        return int(1.05 * min(whole.touched_bytes, touched.touched_bytes * (1 + min(1, self.threads / layer) / 2)))

    @functools.cached_property
    def block_bytes(self) -> tuple[int, int]:
        """The bytes of a block's input and of its output."""
        held = Traffic(self.array_pass, self.grid.block).held * self.array_pass.source.array.dtype.itemsize
        return held, self.array_pass.output_bytes(tuple(map(min, self.grid.block, self.grid.shape)))

    @property
    def batch_bytes(self) -> int:
        """Enough chunks under way to keep the cores busy. Beside a GPU, any two threads must be able to fill them."""
        sharers = min(2, self.threads) if self.resources.device.kind == "cuda" else self.threads
        wanted = ceil_div(_CORE_BATCH * self.resources.cores, sharers)
        return min(wanted, max(_MB, self.resources.memory // (32 * self.threads)))

    @functools.cached_property
    def _sides(self) -> list[_Side]:
        """The reading and the writing of one block."""
        array_pass = self.array_pass
        (held, out) = self.block_bytes
        touched = Traffic(self.array_pass, self.grid.block).touched_bytes
        unit = math.prod(array_pass.target.objects) * array_pass.target.dtype.itemsize
        return [
            _Side(array_pass.decoding, held, touched, array_pass.source.array.chunk_bytes),
            _Side(array_pass.encoding, out, out, unit),
        ]

    @property
    def extra_cache_bytes(self) -> int:
        """Decoded chunks of the extra inputs that a worker keeps."""
        return min(_MOST_EXTRA_CACHE, self.resources.memory // 32)

    @property
    def _extra_bytes(self) -> int:
        """A block's extra inputs on the host, and the chunks that are under way while one is read."""
        extras = self.array_pass.extras
        if not extras:
            return 0
        held = Region.whole(Traffic(self.array_pass, self.grid.block).held_shape)
        under_way = 2 * max(self.batch_bytes, *(extra.view.array.chunk_bytes for extra in extras))
        # On the CPU, the cost of the block has counted the values themselves.
        if self.resources.device.kind == "cpu":
            return under_way
        return under_way + 2 * sum(extra.region(held).size * extra.view.array.dtype.itemsize for extra in extras)

    @property
    def _encoder_bytes(self) -> int:
        """What tensorstore holds for a thread's write, beside the values."""
        target = self.array_pass.target
        if self.array_pass.encoding.on_gpu:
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
        if self.array_pass.decoding.on_gpu:
            return min(self.threads, READING_BLOCKS) * self._sides[0].buffer
        pooled = max(self.resources.cores, REQUESTS) if self.array_pass.decoding.by_chunk else 0
        return pooled * run_bytes(self.array_pass.source.array.chunk_bytes)

    @property
    def buffer_bytes(self) -> list[int]:
        """A thread's host buffers, for reading and for writing."""
        reading, writing = self._sides
        return [0 if reading.route.by_chunk else reading.buffer, writing.buffer]

    @property
    def pinned_bytes(self) -> int:
        return self.threads * sum(self.buffer_bytes) + self._staged_bytes

    @functools.cached_property
    def host_bytes(self) -> int:
        array_pass = self.array_pass
        kind = self.resources.device.kind
        (held, out) = self.block_bytes
        each = max(sum(self.buffer_bytes), self.cost.peak if kind == "cpu" else 0)
        each += max(side.under_way(self.batch_bytes) for side in self._sides)
        each += self._encoder_bytes + self._extra_bytes
        if kind == "cuda":
            each += self.cost.host_scratch
        if array_pass.arrangement.merged_into is not None:
            each += out
        # A chunk that a core decodes may also be in the codec's own memory.
        shared = 0 if array_pass.decoding.by_chunk else self.cache_bytes
        shared += self._staged_bytes if array_pass.decoding.on_gpu else 3 * self._staged_bytes // 2
        if array_pass.extras:
            shared += self.extra_cache_bytes
        if self.route == "overlap":
            window = Traffic(array_pass, self._extent(self.window)).held * array_pass.source.array.dtype.itemsize
            each = each + held
            shared = shared + window // min(self.resources.workers, math.prod(self.window))
        return _IDLE_WORKER[kind] + shared + self.threads * each

    @property
    def device_bytes(self) -> int:
        if not isinstance(self.resources.device, Gpu):
            return 0
        reading, writing = self._sides
        each = self.cost.peak
        shared = 0
        if reading.route.by_chunk:
            each += reading.chunks
            # Cached chunks share allocations with evicted ones.
            shared += 2 * self.cache_bytes
        if writing.route.on_gpu:
            each += _ENCODING_COPIES * writing.chunks
            encoder = 2 * writing.chunks
            if (compression := self.array_pass.target.common) and compression.name.endswith("zstd"):
                encoder += _ENCODER_SCRATCH * self.resources.device.multiprocessors
            shared += min(self.threads, ENCODING_BLOCKS) * encoder
        if reading.route.on_gpu:
            each = max(each, reading.values + _DECODING_COPIES * reading.chunks)
        return CUDA_CONTEXT + self.threads * each + shared

    @property
    def fits(self) -> bool:
        return self.host_bytes <= self.resources.memory and self.device_bytes <= (self.resources.device_memory or 0)

    @property
    def too_long_for_chunk_kernels(self) -> bool:
        touched = Traffic(self.array_pass, self.grid.block).touched_bytes // self.array_pass.source.array.dtype.itemsize
        return max(touched, math.prod(self.grid.block)) > MOST_VALUES

    def with_block(self, block: Shape) -> Sizing:
        return dataclasses.replace(self, grid=self.grid._replace(block=block))

    def with_window(self, window: Shape, keep_bricks: bool) -> Sizing:
        return dataclasses.replace(
            self, window=window, grid=self.grid if keep_bricks else self.grid._replace(brick=window)
        )


def _doublings(sizes: Shape, limits: Shape, unit: Shape) -> list[Shape]:
    """`sizes` about doubled along each axis that has room, the last axis first, and cutting it into even parts."""
    options = []
    for axis in reversed(range(len(sizes))):
        if sizes[axis] < limits[axis]:
            grown = round_up(even_share(limits[axis], 2 * sizes[axis]), unit[axis])
            options.append((*sizes[:axis], grown, *sizes[axis + 1 :]))
    return options


def _climb(start: Sizing, options: Callable[[Sizing], list[Sizing]], waste: Callable[[Sizing], float]) -> Sizing:
    """Keep taking the least wasteful option that fits."""
    while (better := next((option for option in sorted(options(start), key=waste) if option.fits), None)) is not None:
        start = better
    return start


def _grow_block(start: Sizing, peers: int) -> Sizing:
    array_pass = start.array_pass
    resources = start.resources
    slots = resources.workers * start.threads / peers
    scale = math.prod(reach.scale for reach in array_pass.work.reaches())
    gpu_codecs = array_pass.decoding.on_gpu or array_pass.encoding.on_gpu
    usual = _GOOD_CHUNKWISE_BLOCK if array_pass.decoding.by_chunk else _GOOD_BLOCK[resources.device.kind]
    good = (_GOOD_CODEC_BLOCK if gpu_codecs else usual) / math.sqrt(array_pass.arrangement.bank or 1)

    def values(sizing: Sizing) -> int:
        return math.prod(map(min, sizing.grid.block, array_pass.shape)) * scale

    def overhead(sizing: Sizing) -> float:
        return Traffic(array_pass, sizing.grid.block).held / values(sizing)

    def options(sizing: Sizing) -> list[Sizing]:
        if values(sizing) >= good * (0.7 if overhead(sizing) < 1.5 else 16):
            return []
        grown = map(sizing.with_block, _doublings(sizing.grid.block, array_pass.shape, array_pass.unit))
        # Half of the memory is left for sharing chunks, unless blocks are mostly halo or the GPU keeps the chunks.
        whole = overhead(sizing) > 2 or array_pass.decoding.by_chunk
        room = resources.memory if whole else (resources.memory + _IDLE_WORKER[resources.device.kind]) / 2
        enough = slots if overhead(sizing) > 2 else (2 if gpu_codecs else 4) * slots
        return [s for s in grown if (values(s) <= _SMALL_BLOCK or s.grid.size >= enough) and s.host_bytes <= room]

    grown = _climb(
        start, options, lambda sizing: overhead(sizing) + 0.2 * Traffic(array_pass, sizing.grid.block).decodes
    )
    # More threads give a GPU no more arithmetic, so where blocks are mostly halo, fewer and larger ones are quicker.
    # The same holds where memory keeps nvCOMP's blocks small, since a small call takes as long as a full one.
    cramped = gpu_codecs and values(grown) < good / 4 and bool(options(grown))
    if resources.device.kind == "cuda" and start.threads > 1 and (cramped or overhead(grown) > 3):
        larger = _grow_block(dataclasses.replace(grown, threads=start.threads // 2), peers)
        better = values(larger) > 2 * values(grown) if cramped else overhead(larger) < 0.8 * overhead(grown)
        return larger if better else grown
    return grown


def _grow_window(start: Sizing, keep_bricks: bool) -> Sizing:
    resources = start.resources
    ones = (1,) * len(start.window)
    limits = tuple(map(min, start.grid.brick, start.grid.counts)) if keep_bricks else start.grid.counts

    def options(sizing: Sizing) -> list[Sizing]:
        grown = [sizing.with_window(window, keep_bricks) for window in _doublings(sizing.window, limits, ones)]
        if sizing.route == "overlap":
            return [
                s
                for s in grown
                if math.prod(s.window) <= _MOST_WINDOW and s.host_bytes - start.host_bytes <= _MOST_CACHE
            ]
        if sizing.decodes <= _GOOD_DECODES:
            return []
        shares = [s for s in grown if math.prod(map(ceil_div, s.grid.counts, s.window)) >= resources.workers]
        most = _MOST_GPU_CACHE if sizing.array_pass.decoding.by_chunk else _MOST_CACHE
        return [s for s in shares if s.decodes < 0.995 * sizing.decodes and s.cache_bytes <= most]

    if keep_bricks and start.route == "read":
        # The order of blocks is fixed, so the cache helps along the brick's faster axes first.
        for axis in reversed(start.grid.order):
            wider = start.with_window((*start.window[:axis], limits[axis], *start.window[axis + 1 :]), True)
            if not wider.fits:
                break
            start = wider
        return start
    return _climb(start, options, lambda sizing: sizing.decodes)


def _smaller_blocks(sizing: Sizing) -> Iterator[Sizing]:
    """The block itself, and then its longest axis halved again and again, while the halo stays small."""
    array_pass = sizing.array_pass
    block = tuple(map(min, sizing.grid.block, map(round_up, array_pass.shape, array_pass.unit)))
    while Traffic(array_pass, block).held <= _SMALL_HALO * math.prod(block):
        yield sizing.with_block(block)
        if not (long := [axis for axis, unit in enumerate(array_pass.unit) if block[axis] > unit]):
            return
        axis = max(long, key=block.__getitem__)
        block = (*block[:axis], round_up(ceil_div(block[axis], 2), array_pass.unit[axis]), *block[axis + 1 :])


def _with_room_for_chunks(start: Sizing) -> Sizing:
    """On a small GPU, blocks can leave no room to keep decoded chunks. Fewer or smaller ones then save decoding."""
    first = _grow_window(start, keep_bricks=False)
    if first.decodes <= _BEARABLE_DECODES or not start.array_pass.decoding.by_chunk:
        return first
    # With one thread, the GPU would wait for every read and write.
    counts = {count for count in (2, 3, 4, 6, start.resources.threads) if count <= start.resources.threads} or {1}
    variants = [dataclasses.replace(smaller, threads=count) for smaller in _smaller_blocks(start) for count in counts]
    best = first
    for variant in sorted(variants, key=lambda s: (s.threads * math.prod(s.grid.block), s.threads), reverse=True):
        if variant.fits and (grown := _grow_window(variant, keep_bricks=False)).decodes < 0.9 * best.decodes:
            best = grown
        if best.decodes <= _BEARABLE_DECODES:
            break
    return best


def size_pass(
    array_pass: Pass, resources: Resources, route: Route, block: Shape | None, grid: Grid | None, peers: int
) -> Sizing:
    """The best sizing that fits, or else the smallest there is. A given `block` or `grid` is kept.

    `peers` passes, this one included, run at the same time.
    """
    ones = (1,) * len(array_pass.shape)
    least = [max(1, (reach.halo if route == "overlap" else 0)) for reach in array_pass.work.reaches()]
    smallest = tuple(
        round_up(min(n, max(k, m)), u) for n, k, m, u in zip(array_pass.shape, block or ones, least, array_pass.unit)
    )
    first = grid or Grid(array_pass.shape, smallest, ones)
    sizing = Sizing(array_pass, resources, route, first, min(resources.threads, first.size * peers), ones)
    while sizing.threads > 1 and not sizing.fits:
        sizing = dataclasses.replace(sizing, threads=sizing.threads - 1)
    if not sizing.fits:
        return sizing
    if not block and not grid:
        sizing = _grow_block(sizing, peers)
        return _with_room_for_chunks(dataclasses.replace(sizing, threads=min(sizing.threads, sizing.grid.size * peers)))
    return _grow_window(sizing, keep_bricks=grid is not None)
