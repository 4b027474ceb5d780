"""Chooses a pass's blocks, cache and threads within the workers' memory.

The *halo ratio* is the number of values in a block with its halo, divided by the number in the block. *Decodes* is how
often each input chunk is decoded, on average.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

from haloconv.cluster.resources import Resources
from haloconv.design.passes import Pass
from haloconv.planning.costliest import BlockCosts, pickled_array_bytes
from haloconv.planning.grid import BlockGrid
from haloconv.planning.planned_pass import PlannedPass
from haloconv.planning.sizing import IDLE_WORKER, Route, Shared, Sizing
from haloconv_workers.core.region import Shape, ceil_div, even_share, round_up
from haloconv_workers.cpu.runtime import SPECTRA_BYTES

_GOOD_BLOCK = {"cpu": 8 << 20, "cuda": 32 << 20}
"""The number of values that a block aims for, by device. Larger blocks are no faster, and run less in parallel."""
_GOOD_CHUNKWISE_BLOCK = 64 << 20
"""The same where the GPU assembles a block from chunks. So many chunks keep every core decoding."""
_GOOD_CODEC_BLOCK = 128 << 20
"""The same where the GPU decodes or encodes. nvCOMP needs thousands of frames in a call to fill the GPU."""
_GOOD_MASKED_BLOCK = 32 << 20
"""The most values that a block aims for under `where`, since a smaller block more often lies wholly outside."""
_SMALL_BLOCK = 1 << 20
"""A block of up to so many values is so quick that it is chosen even if some threads then stay idle."""
_NEARLY_GOOD = 0.7
"""A block stops growing at this share of the good size, since doubling it would overshoot."""
_NOTABLE_HALO = 1.5
"""From this halo ratio on, a block grows beyond the good size."""
_MOST_GROWTH_FOR_HALO = 16
"""The multiple of the good size at which even a block with a notable halo stops growing."""
_MOSTLY_HALO = 2
"""Beyond this halo ratio, larger blocks matter more than a cache or an even load."""
_HALO_FOR_FEWER_THREADS = 3
"""Beyond this halo ratio, a GPU tries half the threads with larger blocks."""
_MEAN_HALO_FOR_FEWER_THREADS = 2
"""The same where the ratio is a mean over all blocks. Blocks at the faces have less halo, and lower that mean."""
_HALO_WORTH_THREADS = 0.8
"""Half the threads are taken if the larger blocks bring the halo ratio under this share of what it was."""
_CRAMPED_SHARE = 0.25
"""A block under this share of the good size has too few frames to keep nvCOMP busy."""
_GROWTH_WORTH_THREADS = 2
"""Half the threads are taken if nvCOMP's blocks then grow by more than this factor."""
_MUCH_COARSER = 8
"""The halo of a source counts for less if each of its voxels gives more than so many of the result's."""
_DECODING_WEIGHT = 0.2
"""The cost of decoding a value once more, where computing on it costs 1."""
_BLOCKS_A_THREAD = 4
"""With at least so many blocks for each thread, the threads finish at about the same time."""
_CODEC_BLOCKS_A_THREAD = 2
"""nvCOMP gains more from large blocks than from an even load, so it needs only so many for each thread."""
_WORTH_A_WIDER_WINDOW = 0.995
"""A wider window must bring the decodes under this share of what they were."""
_WORTH_SMALLER_BLOCKS = 0.9
"""Fewer or smaller blocks on a GPU must bring the decodes under this share of what they were."""
_FEWER_GPU_THREADS = (2, 3, 4, 6)
"""The thread counts that a small GPU tries. With one thread, it would wait for every read and write."""
_MOST_CACHE = 4 << 30
"""The most bytes of decoded chunks that a worker keeps on the host."""
_MOST_GPU_CACHE = 12 << 30
"""The same on a GPU, whose blocks are larger."""
_MOST_WINDOW = 256
"""The most blocks in one map_overlap graph."""
_GOOD_DECODES = 1.15
"""The cache stops growing once the decodes are down to this."""
_BEARABLE_DECODES = 1.5
"""Beyond so many decodes, a GPU's blocks shrink to leave memory for decoded chunks."""
_LEAST_CACHE = 1 << 20
"""A cache that must shrink below so many bytes is given up."""
_CACHE_SHRINKAGE = 0.75
"""The share of its size that a cache keeps each time that it must shrink."""
_SMALL_HALO = 1.4
"""Up to this halo ratio, the arithmetic on the halo costs less than decoding chunks again would."""


def _doublings(sizes: Shape, limits: Shape, unit: Shape) -> list[Shape]:
    """The shapes that about double `sizes` along one axis, last axis first. Each cuts that axis into even parts."""
    options = []
    for axis in reversed(range(len(sizes))):
        if sizes[axis] < limits[axis]:
            grown = round_up(even_share(limits[axis], 2 * sizes[axis]), unit[axis])
            options.append((*sizes[:axis], grown, *sizes[axis + 1 :]))
    return options


def _climb(start: Sizing, options: Callable[[Sizing], Iterable[Sizing]]) -> Sizing:
    """Replace a sizing by the first of its options that fits, until none does."""
    while (better := next((option for option in options(start) if option.fits), None)) is not None:
        start = better
    return start


def _has_formula(array_pass: Pass) -> bool:
    return all(reach.is_exact for reach in array_pass.reaches)


def _halo_ratio(sizing: Sizing, block: Shape) -> float:
    """The halo ratio of an inner block of this shape, or the mean over all blocks if no formula gives that."""
    array_pass = sizing.array_pass
    if _has_formula(array_pass):
        return sizing.traffic(block).held / (math.prod(block) * array_pass.weight)
    # A deskewed block is partly empty, so its size says little of the source's voxels within it.
    return sizing.with_block(block).work * min(1.0, _MUCH_COARSER * array_pass.source_share)


def _grow_block(start: Sizing, peers: int) -> Sizing:
    """Double the block until it has a good size, memory is full, or too few blocks are left for the threads."""
    planned = start.planned
    array_pass = start.array_pass
    resources = start.resources
    slots = resources.workers * start.threads / peers
    gpu_codecs = planned.has_gpu_codec
    usual = _GOOD_CHUNKWISE_BLOCK if planned.decoding.by_chunk else _GOOD_BLOCK[resources.device.kind]
    good = (_GOOD_CODEC_BLOCK if gpu_codecs else usual) / math.sqrt(array_pass.sink.arrangement.bank or 1)
    if any(member.array_pass.mask for member in planned.members):
        good = min(good, _GOOD_MASKED_BLOCK)

    def values(sizing: Sizing) -> float:
        return math.prod(map(min, sizing.grid.block, array_pass.shape)) * array_pass.weight

    def halo_ratio(sizing: Sizing) -> float:
        return _halo_ratio(sizing, tuple(map(min, sizing.grid.block, array_pass.shape)))

    def waste(sizing: Sizing) -> float:
        return halo_ratio(sizing) + _DECODING_WEIGHT * sizing.traffic().decodes

    def options(sizing: Sizing) -> Iterator[Sizing]:
        """Larger blocks, the least wasteful first. Each is estimated only when it is asked for, as that is slow."""
        has_small_halo = halo_ratio(sizing) < _NOTABLE_HALO
        if values(sizing) >= good * (_NEARLY_GOOD if has_small_halo else _MOST_GROWTH_FOR_HALO):
            return
        grown = map(sizing.with_block, _doublings(sizing.grid.block, array_pass.shape, planned.unit))
        is_mostly_halo = halo_ratio(sizing) > _MOSTLY_HALO
        # Half of the memory is left for sharing chunks, unless blocks are mostly halo or the GPU keeps the chunks.
        takes_all = is_mostly_halo or planned.decoding.by_chunk
        room = resources.memory if takes_all else (resources.memory + IDLE_WORKER[resources.device.kind]) / 2
        blocks_a_thread = _CODEC_BLOCKS_A_THREAD if gpu_codecs else _BLOCKS_A_THREAD
        enough = slots if is_mostly_halo else blocks_a_thread * slots
        for option in sorted(grown, key=waste):
            is_parallel_enough = values(option) <= _SMALL_BLOCK or option.grid.size >= enough
            if is_parallel_enough and option.host_bytes <= room:
                yield option

    grown = _climb(start, options)
    # More threads give a GPU no more arithmetic, so where blocks are mostly halo, fewer and larger ones are quicker.
    # The same holds where memory keeps nvCOMP's blocks small, since a small call takes as long as a full one.
    cramped = gpu_codecs and values(grown) < good * _CRAMPED_SHARE and any(options(grown))
    widest = _HALO_FOR_FEWER_THREADS if _has_formula(array_pass) else _MEAN_HALO_FOR_FEWER_THREADS
    has_wide_halo = halo_ratio(grown) > widest
    if resources.device.kind == "cuda" and start.threads > 1 and (cramped or has_wide_halo):
        larger = _grow_block(dataclasses.replace(grown, threads=start.threads // 2), peers)
        helps_codecs = cramped and values(larger) > _GROWTH_WORTH_THREADS * values(grown)
        saves_halo = has_wide_halo and halo_ratio(larger) < _HALO_WORTH_THREADS * halo_ratio(grown)
        if helps_codecs or saves_halo:
            return larger
    return grown


def _grow_window(start: Sizing, keep_bricks: bool) -> Sizing:
    """Widen the box of blocks that share decoded chunks, for as long as that saves decoding and fits."""
    resources = start.resources
    ones = (1,) * len(start.window)
    limits = tuple(map(min, start.grid.brick, start.grid.counts)) if keep_bricks else start.grid.counts

    def options(sizing: Sizing) -> list[Sizing]:
        grown = [sizing.with_window(window, keep_bricks) for window in _doublings(sizing.window, limits, ones)]
        if sizing.route == "overlap":
            few = [option for option in grown if math.prod(option.window) <= _MOST_WINDOW]
            return [option for option in few if option.host_bytes - start.host_bytes <= _MOST_CACHE]
        if sizing.decodes <= _GOOD_DECODES:
            return []
        most = _MOST_GPU_CACHE if sizing.planned.decoding.by_chunk else _MOST_CACHE
        return [
            option
            for option in grown
            if math.prod(map(ceil_div, option.grid.counts, option.window)) >= resources.workers
            and option.decodes < _WORTH_A_WIDER_WINDOW * sizing.decodes
            and option.cache_bytes <= most
        ]

    if keep_bricks and start.route == "read":
        # The order of blocks is fixed, so the cache helps along the brick's faster axes first.
        for axis in reversed(start.grid.order):
            wider = start.with_window((*start.window[:axis], limits[axis], *start.window[axis + 1 :]), True)
            if not wider.fits:
                break
            start = wider
        return start
    return _climb(start, lambda sizing: sorted(options(sizing), key=lambda option: option.decodes))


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


def _with_room_for_chunks(start: Sizing) -> Sizing:
    """Choose the window. If blocks leave a small GPU no memory for decoded chunks, use fewer or smaller blocks."""
    first = _grow_window(start, keep_bricks=False)
    if first.decodes <= _BEARABLE_DECODES or not start.planned.decoding.by_chunk:
        return first
    most = start.resources.threads
    counts = {count for count in (*_FEWER_GPU_THREADS, most) if count <= most} or {1}
    variants = [dataclasses.replace(smaller, threads=count) for smaller in _smaller_blocks(start) for count in counts]
    best = first
    for variant in sorted(variants, key=lambda s: (s.threads * math.prod(s.grid.block), s.threads), reverse=True):
        if not variant.fits:
            continue
        grown = _grow_window(variant, keep_bricks=False)
        if grown.decodes < _WORTH_SMALLER_BLOCKS * best.decodes:
            best = grown
        if best.decodes <= _BEARABLE_DECODES:
            break
    return best


def size_pass(
    planned: PlannedPass, resources: Resources, route: Route, block: Shape | None, grid: BlockGrid | None, peers: int
) -> Sizing:
    """The best sizing that fits, or else the smallest there is. A given `block` or `grid` is kept.

    `peers` passes, this one included, run at the same time.
    """
    array_pass = planned.array_pass
    ones = (1,) * len(array_pass.shape)
    least = [max(1, (reach.halo if route == "overlap" else 0)) for reach in array_pass.reaches]
    smallest = tuple(
        round_up(min(n, max(k, m)), u) for n, k, m, u in zip(array_pass.shape, block or ones, least, planned.unit)
    )
    first = grid or BlockGrid(array_pass.shape, smallest, ones)
    costs = BlockCosts(planned, resources.device)
    sizing = Sizing(planned, resources, route, first, min(resources.threads, first.size * peers), ones, costs)
    while sizing.threads > 1 and not sizing.fits:
        sizing = dataclasses.replace(sizing, threads=sizing.threads - 1)
    if not sizing.fits:
        return sizing
    if not block and not grid:
        rough = _grow_block(dataclasses.replace(sizing, is_rough=True), peers)
        grown = dataclasses.replace(rough, is_rough=False)
        sizing = grown if grown.fits else _grow_block(sizing, peers)
        return _with_room_for_chunks(dataclasses.replace(sizing, threads=min(sizing.threads, sizing.grid.size * peers)))
    return _grow_window(sizing, keep_bricks=grid is not None)


def with_queued_writes(sizing: Sizing) -> Sizing:
    """Give the memory that is left to blocks that wait to be written. One for two threads hides the disk's delays."""
    most = min(ceil_div(sizing.threads, 2), sizing.grid.size)
    options = (dataclasses.replace(sizing, queued_writes=count) for count in range(most, 0, -1))
    return next((option for option in options if option.fits), sizing)


def on_the_same_workers(sizings: Sequence[Sizing], passes: Sequence[Pass], peers: int) -> list[Sizing]:
    """Fit the unlike sizings of one stage together. `passes` are all that the stage has.

    A worker keeps the largest cache and buffers that any of them needs, also while it computes another's block. If that
    is too much, it gives up queued writes first, then the cache, and then threads. The result may still not fit.
    """
    held, out = zip(*(sizing.buffer_bytes for sizing in sizings))
    spectra = max(sizing.demand.spectra for sizing in sizings)
    # Images may have weights of their own, as FITS files have beams.
    programs = {array_pass.program.nodes for array_pass in passes}
    spectra = max(spectra, min(SPECTRA_BYTES, spectra * max(len(programs), len(sizings))))
    shared = Shared(
        cache=max(sizing.cache_bytes for sizing in sizings),
        buffers=(max(held), max(out)),
        weights=pickled_array_bytes(array_pass.program for array_pass in passes),
        spectra=spectra,
    )
    # A pass that has few threads only because it has few blocks must not slow the others down.
    limits = [sizing.threads for sizing in sizings if sizing.threads < sizing.grid.size * peers]
    threads = min(limits, default=max(sizing.threads for sizing in sizings))
    queued = max(sizing.queued_writes for sizing in sizings)
    while True:
        together = [
            dataclasses.replace(sizing, threads=threads, queued_writes=queued, shared=shared) for sizing in sizings
        ]
        if all(sizing.fits for sizing in together):
            return together
        if queued:
            queued -= 1
        elif shared.cache:
            shared = shared._replace(cache=int(_CACHE_SHRINKAGE * shared.cache) if shared.cache > _LEAST_CACHE else 0)
        elif threads > 1:
            threads -= 1
        else:
            return together
