"""Searches for a pass's blocks, cache and threads within the workers' memory.

The search starts from the smallest block, and doubles it while that helps and fits. It then widens the *group* of
blocks that share decoded chunks. The smallest block is the pass's *unit*, which covers whole chunks or shards of its
sinks. Blocks are numbered in *bricks* (see grid.py), which in a new job are the groups.

The *halo ratio* is the number of source voxels that a block reads, divided by the number that it would read without a
halo. *Decodes* is how often each input chunk is decoded, on average.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator

from haloconv.cluster.resources import Resources
from haloconv.design.passes import Pass
from haloconv.planning.candidate import HaloRoute
from haloconv.planning.costliest import BlockCosts
from haloconv.planning.grid import BlockGrid
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.shared_cores import can_share_cores, time_on_shared_cores
from haloconv.planning.sizing import IDLE_WORKER, Sizing
from haloconv_workers.core.region import Shape, ceil_div, even_share, round_up

_GOOD_BLOCK = {"cpu": 8 << 20, "cuda": 32 << 20}
"""The number of values that a block aims for, by device. Larger blocks are no faster, and run less in parallel."""
_GOOD_CHUNKWISE_BLOCK = 64 << 20
"""The values that a block aims for if the GPU assembles it from chunks. Its many chunks keep every core decoding."""
_GOOD_CODEC_BLOCK = 128 << 20
"""The values that a block aims for if the GPU decodes or encodes. nvCOMP needs thousands of frames to fill the GPU."""
_SMALL_BLOCK = 1 << 20
"""A block of up to this many values is so quick that it is chosen even if some threads then stay idle."""
_NEARLY_GOOD = 0.7
"""A block stops growing at this share of the good size, since doubling it would overshoot."""
_SMALL_HALO = 1.4
"""Up to this halo ratio, a GPU's blocks may shrink: the halo then costs less than decoding chunks again would."""
_NOTABLE_HALO = 1.5
"""From this halo ratio on, a block grows beyond the good size."""
_MOST_GROWTH_FOR_HALO = 16
"""The multiple of the good size at which even a block with a notable halo stops growing."""
_HALO_OF_A_WIDE_FILTER = 4
"""A filter counts as wide if its smallest block has a halo ratio beyond this."""
_MOSTLY_HALO = 2
"""Beyond this halo ratio, larger blocks matter more than a cache or an even load."""
_HALO_FOR_FEWER_THREADS = 3
"""Beyond this halo ratio, a GPU tries half the threads with larger blocks."""
_MEAN_HALO_FOR_FEWER_THREADS = 2
"""As `_HALO_FOR_FEWER_THREADS`, for a mean over all blocks. Blocks at the faces have less halo, and lower it."""
_HALO_WORTH_THREADS = 0.8
"""The thread count is halved if the larger blocks bring the halo ratio under this share of what it was."""
_CRAMPED_SHARE = 0.25
"""A block under this share of the good size has too few frames to keep nvCOMP busy."""
_GROWTH_WORTH_THREADS = 2
"""The thread count is halved if nvCOMP's blocks then grow by more than this factor."""
_MUCH_COARSER = 8
"""A source's halo counts for less if each of its voxels gives more than this many voxels of the result."""
_DECODING_COST = 0.2
"""The cost of decoding a value once more, where computing on it costs 1."""
_BLOCKS_PER_THREAD = 4
"""With at least this many blocks for each thread, the threads finish at about the same time."""
_CODEC_BLOCKS_PER_THREAD = 2
"""nvCOMP gains more from large blocks than from an even load, so it needs only this many for each thread."""
_WORTH_A_WIDER_GROUP = 0.995
"""A wider group must cut the decodes to this share or less, which is a saving of 0.5%."""
_WORTH_SMALLER_BLOCKS = 0.9
"""Fewer or smaller blocks on a GPU must cut the decodes to this share or less."""
_FEWER_GPU_THREADS = (2, 3, 4, 6)
"""The thread counts that a small GPU tries. With one thread, it would wait for every read and write."""
_BLOCKS_MEMORY_SHARE = 0.5
"""The share of a worker's free memory that its blocks may usually take. The rest is left for the cache."""
_MOST_CACHE = 4 << 30
"""The most bytes of decoded chunks that a worker keeps on the host."""
_MOST_GPU_CACHE = 12 << 30
"""The most bytes of decoded chunks that a worker keeps on a GPU, whose blocks are larger."""
_MOST_BLOCKS_IN_A_GRAPH = 256
"""The most blocks in one map_overlap graph."""
_GOOD_DECODES = 1.15
"""The cache stops growing once the decodes are down to this."""
_BEARABLE_DECODES = 1.5
"""Beyond this many decodes, a GPU's blocks shrink to leave memory for decoded chunks."""


def _doublings(sizes: Shape, limits: Shape, unit: Shape) -> list[Shape]:
    """The shapes that about double `sizes` along one axis, last axis first. Each cuts that axis into even parts."""
    options = []
    for axis in reversed(range(len(sizes))):
        if sizes[axis] < limits[axis]:
            grown = round_up(even_share(limits[axis], 2 * sizes[axis]), unit[axis])
            options.append((*sizes[:axis], grown, *sizes[axis + 1 :]))
    return options


def _grow_while_it_fits(start: Sizing, options: Callable[[Sizing], Iterable[Sizing]]) -> Sizing:
    """Replace a sizing by the first of its options that fits, until none does."""
    best = start
    while (better := next((option for option in options(best) if option.fits), None)) is not None:
        best = better
    return best


def _has_exact_reach(array_pass: Pass) -> bool:
    """True if a formula gives the region that a block reads. None does for a deskewed block, for example."""
    return all(reach.is_exact for reach in array_pass.reaches)


def _halo_ratio(sizing: Sizing, block: Shape) -> float:
    """The halo ratio of an inner block of this shape, or the mean over all blocks if no formula gives that."""
    array_pass = sizing.array_pass
    if _has_exact_reach(array_pass):
        return sizing.traffic(block).held / (math.prod(block) * array_pass.work_per_voxel)
    # A deskewed block is partly empty, so its size says little of the source's voxels within it.
    return sizing.with_block(block).work * min(1.0, _MUCH_COARSER * array_pass.source_share)


def _grow_block(start: Sizing, concurrent_passes: int) -> Sizing:
    """Double the block until it has a good size, memory is full, or too few blocks are left for the threads.

    This may halve the threads, to make room for larger blocks.
    """
    planned = start.planned
    array_pass = start.array_pass
    resources = start.resources
    threads_for_pass = resources.workers * start.threads / concurrent_passes
    gpu_codecs = planned.has_gpu_codec
    shares_cores = can_share_cores(start)
    usual = _GOOD_CHUNKWISE_BLOCK if planned.decoding.by_chunk else _GOOD_BLOCK[resources.device.kind]
    # A block with several results takes more memory and time for each voxel, so it aims for fewer voxels.
    good = (_GOOD_CODEC_BLOCK if gpu_codecs else usual) / math.sqrt(array_pass.sink.arrangement.bank or 1)

    def values(sizing: Sizing) -> float:
        return math.prod(map(min, sizing.grid.block, array_pass.shape)) * array_pass.work_per_voxel

    def halo_ratio(sizing: Sizing) -> float:
        return _halo_ratio(sizing, tuple(map(min, sizing.grid.block, array_pass.shape)))

    def overhead(sizing: Sizing) -> float:
        """The halo ratio, with the cost of writing a block row by row. On a CPU, a wide filter hides that cost."""
        if resources.device.kind == "cpu" and halo_ratio(start) > _HALO_OF_A_WIDE_FILTER:
            return halo_ratio(sizing)
        blocks = zip(planned.members, planned.member_blocks(sizing.grid.region(0)))
        return halo_ratio(sizing) + sum(member.array_pass.sink.row_cost(block.shape) for member, block in blocks)

    def waste(sizing: Sizing) -> float:
        return overhead(sizing) + _DECODING_COST * sizing.traffic().decodes

    def options(sizing: Sizing) -> Iterator[Sizing]:
        """Larger blocks, the least wasteful first. Each is estimated only when it is asked for, as that is slow."""
        has_notable_overhead = overhead(sizing) >= _NOTABLE_HALO
        if values(sizing) >= good * (_MOST_GROWTH_FOR_HALO if has_notable_overhead else _NEARLY_GOOD):
            return
        grown = map(sizing.with_block, _doublings(sizing.grid.block, array_pass.shape, planned.unit))
        is_mostly_halo = halo_ratio(sizing) > _MOSTLY_HALO
        # The host's cache needs no room if blocks are mostly halo, or if the GPU keeps the chunks.
        share = 1 if is_mostly_halo or planned.decoding.by_chunk else _BLOCKS_MEMORY_SHARE
        idle = IDLE_WORKER[resources.device.kind]
        most_bytes = idle + share * (resources.memory - idle)
        blocks_per_thread = _CODEC_BLOCKS_PER_THREAD if gpu_codecs else _BLOCKS_PER_THREAD
        least_blocks = threads_for_pass if is_mostly_halo or shares_cores else blocks_per_thread * threads_for_pass
        for option in sorted(grown, key=waste):
            is_parallel_enough = values(option) <= _SMALL_BLOCK or option.grid.size >= least_blocks
            if is_parallel_enough and option.host_bytes <= most_bytes:
                yield option

    grown = _grow_while_it_fits(start, options)
    # More threads give a GPU no more arithmetic, so where blocks are mostly halo, fewer and larger ones are quicker.
    # The same holds where memory keeps nvCOMP's blocks small, since a small call takes as long as a full one.
    # If `grown` still has options, then none of them fits.
    is_cramped = gpu_codecs and values(grown) < good * _CRAMPED_SHARE and any(options(grown))
    widest = _HALO_FOR_FEWER_THREADS if _has_exact_reach(array_pass) else _MEAN_HALO_FOR_FEWER_THREADS
    has_wide_halo = halo_ratio(grown) > widest
    if resources.device.kind == "cuda" and start.threads > 1 and (is_cramped or has_wide_halo):
        larger = _grow_block(dataclasses.replace(grown, threads=start.threads // 2), concurrent_passes)
        helps_codecs = is_cramped and values(larger) > _GROWTH_WORTH_THREADS * values(grown)
        saves_halo = has_wide_halo and halo_ratio(larger) < _HALO_WORTH_THREADS * halo_ratio(grown)
        if helps_codecs or saves_halo:
            return larger
    if shares_cores and start.threads > 1:
        larger = _grow_block(dataclasses.replace(grown, threads=start.threads // 2), concurrent_passes)
        return min(grown, larger, key=lambda sizing: time_on_shared_cores(sizing, concurrent_passes))
    return grown


def _grow_group(start: Sizing, keep_bricks: bool) -> Sizing:
    """Widen the group of blocks that share decoded chunks, for as long as that saves decoding and fits.

    `keep_bricks` is true for a resumed job. Its blocks' numbers are fixed, so a group must lie within one brick.
    """
    resources = start.resources
    ones = (1,) * len(start.group)
    limits = tuple(map(min, start.grid.brick, start.grid.counts)) if keep_bricks else start.grid.counts

    def options(sizing: Sizing) -> list[Sizing]:
        grown = [sizing.with_group(group, keep_bricks) for group in _doublings(sizing.group, limits, ones)]
        if sizing.halo_route == "overlap":
            few = [option for option in grown if math.prod(option.group) <= _MOST_BLOCKS_IN_A_GRAPH]
            return [option for option in few if option.host_bytes - start.host_bytes <= _MOST_CACHE]
        if sizing.decodes <= _GOOD_DECODES:
            return []
        most = _MOST_GPU_CACHE if sizing.planned.decoding.by_chunk else _MOST_CACHE
        return [
            option
            for option in grown
            if math.prod(map(ceil_div, option.grid.counts, option.group)) >= resources.workers
            and option.decodes < _WORTH_A_WIDER_GROUP * sizing.decodes
            and option.cache_bytes <= most
        ]

    if keep_bricks and start.halo_route == "read":
        # The order of blocks is fixed, so the cache helps along the brick's faster axes first.
        best = start
        for axis in reversed(start.grid.order):
            wider = best.with_group((*best.group[:axis], limits[axis], *best.group[axis + 1 :]), keep_bricks)
            if not wider.fits:
                break
            best = wider
        return best
    return _grow_while_it_fits(start, lambda sizing: sorted(options(sizing), key=lambda option: option.decodes))


def _smaller_blocks(sizing: Sizing) -> Iterator[Sizing]:
    """The sizing itself, and then sizings whose longest axis is halved again and again, while the halo stays small."""
    array_pass = sizing.array_pass
    units = sizing.planned.unit
    block = tuple(map(min, sizing.grid.block, map(round_up, array_pass.shape, units)))
    while _halo_ratio(sizing, block) <= _SMALL_HALO:
        yield sizing.with_block(block)
        if not (long := [axis for axis, unit in enumerate(units) if block[axis] > unit]):
            return
        axis = max(long, key=block.__getitem__)
        block = (*block[:axis], round_up(ceil_div(block[axis], 2), units[axis]), *block[axis + 1 :])


def _choose_group(start: Sizing) -> Sizing:
    """Choose the group. If blocks leave a small GPU no memory for decoded chunks, use fewer or smaller blocks."""
    first = _grow_group(start, keep_bricks=False)
    if first.decodes <= _BEARABLE_DECODES or not start.planned.decoding.by_chunk:
        return first
    most = start.resources.threads
    counts = {count for count in (*_FEWER_GPU_THREADS, most) if count <= most} or {1}
    variants = [dataclasses.replace(smaller, threads=count) for smaller in _smaller_blocks(start) for count in counts]
    best = first
    for variant in sorted(variants, key=lambda s: (s.threads * math.prod(s.grid.block), s.threads), reverse=True):
        if not variant.fits:
            continue
        grown = _grow_group(variant, keep_bricks=False)
        if grown.decodes < _WORTH_SMALLER_BLOCKS * best.decodes:
            best = grown
        if best.decodes <= _BEARABLE_DECODES:
            break
    return best


def size_pass(
    planned: PlannedPass,
    resources: Resources,
    halo_route: HaloRoute,
    block: Shape | None,
    grid: BlockGrid | None,
    concurrent_passes: int,
) -> Sizing:
    """The best sizing that fits, or else the smallest there is.

    A given `grid` is kept. A given `block` is rounded up to whole units and cut to the array, and for map_overlap it is
    at least as thick as the halo. `concurrent_passes` is how many passes run at the same time, this one included.
    """
    array_pass = planned.array_pass
    ones = (1,) * len(array_pass.shape)
    halos = [reach.halo if halo_route == "overlap" else 0 for reach in array_pass.reaches]
    axes = zip(array_pass.shape, block or ones, halos, planned.unit)
    first_block = tuple(round_up(min(length, max(size, halo)), unit) for length, size, halo, unit in axes)
    first_grid = grid or BlockGrid(array_pass.shape, first_block, ones)
    costs = BlockCosts(planned, resources.device)
    threads = min(resources.threads, first_grid.size * concurrent_passes)
    sizing = Sizing(planned, resources, halo_route, first_grid, threads, ones, costs)
    while sizing.threads > 1 and not sizing.fits:
        sizing = dataclasses.replace(sizing, threads=sizing.threads - 1)
    if not sizing.fits:
        return sizing
    if not block and not grid:
        rough = _grow_block(dataclasses.replace(sizing, is_rough=True), concurrent_passes)
        grown = dataclasses.replace(rough, is_rough=False)
        sizing = grown if grown.fits else _grow_block(sizing, concurrent_passes)
        threads = min(sizing.threads, sizing.grid.size * concurrent_passes)
        return _choose_group(dataclasses.replace(sizing, threads=threads))
    return _grow_group(sizing, keep_bricks=grid is not None)
