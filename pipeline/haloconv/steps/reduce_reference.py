"""The float64 counterpart of a reduction. It reads its source piece by piece."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from haloconv.base.ordered import ordered_map
from haloconv.steps.reference import Exact, Sampler, exact_results, with_fft_rounding
from haloconv_workers.core.layout import Array
from haloconv_workers.core.region import Region, Shape, slab_shape, tile_with_halo
from haloconv_workers.steps.reduction.step import Reduce

_PIECE_VOXELS = 1 << 22
"""The most voxels of the source that are sampled at once."""
_SORTED_VOXELS = 1 << 25
"""The most voxels that are sorted in memory. It is no less than a piece, so a larger group is always taken alone."""

_MOST_THREADS = 8
"""The most pieces that are sampled at once. Each takes several float64 arrays."""
_has_threads = threading.Lock()
"""One reduction at a time spreads over the cores, so that memory doesn't grow with those that `verify` runs at once."""

Pieces = Callable[[], Iterator[Array]]
"""A function that goes through some values once. Each piece of a source has the reduced axes as one last axis."""


def _on_spare_cores(sample: Callable[[Region], Array], parts: Sequence[Region]) -> Iterator[Array]:
    """The values of each part, in order. They are sampled side by side, unless another reduction is doing that."""
    first, *rest = parts
    # Any earlier statistic that all parts need is taken for the first, and has the cores meanwhile.
    yield sample(first)
    if not rest or not _has_threads.acquire(blocking=False):
        yield from map(sample, rest)
        return
    try:
        threads = min(len(os.sched_getaffinity(0)), _MOST_THREADS)
        with ThreadPoolExecutor(threads, "haloconv-verify") as pool:
            yield from ordered_map(pool, threads, sample, rest)
    finally:
        _has_threads.release()


def _sum_and_count(pieces: Pieces, term: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The sum of a function of the valid values, and their count."""
    sums = [(np.where(np.isnan(x), 0, term(x)).sum(-1), np.count_nonzero(~np.isnan(x), -1)) for x in pieces()]
    total, count = np.sum(sums, 0)
    return total, count


def _sorted_statistic(step: Reduce, values: Array) -> Array:
    if step.statistic == "mad":
        values = np.abs(values - np.nanmedian(values, -1, keepdims=True))
    # NaN sorts last. `nanpercentile` would call a function for each result.
    values.sort(-1)
    position = (
        (np.count_nonzero(~np.isnan(values), -1, keepdims=True) - 1)
        * (50 if step.percent is None else step.percent)
        / 100
    )
    low, high = (np.take_along_axis(values, rank(position).astype(int), -1) for rank in (np.floor, np.ceil))
    share = position % 1
    return np.where(low == high, low, low * (1 - share) + high * share)[..., 0]


def _values_between(values: Pieces, low: float, high: float) -> tuple[int, int, int, Array]:
    """Count the values below `low`, up to `low`, and below `high`. Also give the values between, or an even sample."""
    below = up_to = within = 0
    kept = np.empty(0)
    stride = 1
    for x in values():
        between = x[(x > low) & (x < high)]
        kept = np.concatenate([kept, between[-within % stride :: stride]])
        below, up_to, within = below + np.sum(x < low), up_to + np.sum(x <= low), within + len(between)
        while len(kept) > _SORTED_VOXELS:
            kept, stride = kept[::2], 2 * stride
    return below, up_to, up_to + within, np.sort(kept)


def _value_of_rank(values: Pieces, rank: int) -> float:
    """The value of a rank among more values than the memory holds. Each round narrows an interval around it."""
    outer = inner = -math.inf, math.inf
    while True:
        below, up_to, below_high, kept = _values_between(values, *inner)
        if below <= rank < up_to:
            return inner[0]
        if up_to <= rank < below_high and len(kept) == below_high - up_to:
            return float(kept[rank - up_to])
        if rank < below:
            inner = outer = outer[0], inner[0]
        elif rank >= below_high:
            inner = outer = inner[1], outer[1]
        else:
            outer = inner
            guess = (rank - up_to) * len(kept) // (below_high - up_to)
            margin = math.isqrt(len(kept))
            inner = kept[max(0, guess - margin)], kept[min(len(kept) - 1, guess + margin)]


def _streamed_percentile(values: Pieces, percent: float) -> float:
    if not (count := sum(np.count_nonzero(~np.isnan(x)) for x in values())):
        return math.nan
    position = (count - 1) * percent / 100
    low = _value_of_rank(values, math.floor(position))
    above = [(np.sum(x <= low), np.min(x, initial=math.inf, where=x > low)) for x in values()]
    is_tied = sum(up_to for up_to, _ in above) > math.ceil(position)
    return low if is_tied else low * (1 - position % 1) + min(least for _, least in above) * (position % 1)


def _streamed_statistic(step: Reduce, pieces: Pieces) -> float:
    """A statistic that sorts, for one result whose voxels are too many to hold."""
    first = _streamed_percentile(pieces, 50 if step.percent is None else step.percent)
    if step.statistic != "mad":
        return first
    return _streamed_percentile(lambda: (np.abs(x - first) for x in pieces()), 50)


def _by_rank(step: Reduce, pieces: Pieces) -> Array:
    if step.count > _SORTED_VOXELS:
        return np.array(_streamed_statistic(step, pieces))
    return _sorted_statistic(step, np.concatenate(list(pieces()), -1))


def _extreme(pieces: Pieces, choose: np.ufunc) -> Array:
    return choose.reduce([choose.reduce(x, -1) for x in pieces()])


def _mean(pieces: Pieces, term: Callable[[Array], Array] = np.asarray) -> Array:
    return np.divide(*_sum_and_count(pieces, term))


def _deviation(pieces: Pieces) -> Array:
    mean = _mean(pieces)[..., None]
    return np.sqrt(_mean(pieces, lambda x: (x - mean) ** 2))


_STATISTICS: dict[str, Callable[[Reduce, Pieces], Array]] = {
    "max": lambda _, pieces: _extreme(pieces, np.fmax),
    "min": lambda _, pieces: _extreme(pieces, np.fmin),
    "sum": lambda _, pieces: _sum_and_count(pieces, np.asarray)[0],
    "mean": lambda _, pieces: _mean(pieces),
    "std": lambda _, pieces: _deviation(pieces),
    "median": _by_rank,
    "mad": _by_rank,
    "percentile": _by_rank,
}


def _of_part(step: Reduce, source: Sampler, read: Region) -> Exact:
    """The results for a region of the source that holds the reduced axes whole."""
    kept = tuple(1 if axis in step.axes else length for axis, length in enumerate(read.shape))
    along = tuple(length if axis in step.axes else 1 for axis, length in enumerate(read.shape))
    piece = tuple(map(max, kept, tile_with_halo(along, (1,) * len(along), max(1, _PIECE_VOXELS // math.prod(kept)))))
    is_linear = step.statistic in ("sum", "mean")
    sizes: dict[Region, Array] = {}

    def sampled(part: Region) -> Array:
        region = part.moved(read.start)
        # Each thread has its own handling of NumPy's errors.
        with np.errstate(all="ignore"):
            exact = source(region) if is_linear else with_fft_rounding(source, region)
            values, size = (
                np.moveaxis(own * 1.0, step.axes, range(-len(step.axes), 0)).reshape(*kept, -1) for own in exact
            )
            if part not in sizes:
                size = np.where(np.isnan(values) & ~np.isinf(size), 0, size)
                sizes[part] = np.stack([size.sum(-1), np.count_nonzero(~np.isnan(values), -1), size.max(-1)])
        return values

    def pieces() -> Iterator[Array]:
        parts = list(Region.whole(read.shape).split(piece))
        return _on_spare_cores(sampled, parts)

    with warnings.catch_warnings(action="ignore"):
        results = _STATISTICS[step.statistic](step, pieces)
    totals, counts, largest = np.stack([sizes[part] for part in sorted(sizes)], 1)
    if not is_linear:
        return Exact(results, largest.max(0))
    return Exact(results, totals.sum(0) / (np.maximum(counts.sum(0), 1) if step.statistic == "mean" else 1))


@exact_results.register
def _reduce(step: Reduce, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    result = Exact(np.empty(region.shape), np.empty(region.shape))
    for part in Region.whole(region.shape).split(slab_shape(region.shape, max(1, _PIECE_VOXELS // step.count))):
        spans = part.moved(region.start).spans
        read = Region.of([(0, volume[axis]) if axis in step.axes else span for axis, span in enumerate(spans)])
        for whole, own in zip(result, _of_part(step, sources[0], read)):
            whole[part.slices()] = own
    return [result]
