"""The float64 reference for the statistics of windows. It gathers the values of each window, and sorts or sums them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from haloconv.steps.reference import (
    Exact,
    Sampler,
    ValueSampler,
    exact_result,
    exact_results,
    padded,
    with_fft_rounding,
)
from haloconv_workers.core.layout import Array, Flags
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.rank_problem import MAXIMUM, MINIMUM
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.steps.by_latitude import ByLatitude
from haloconv_workers.steps.deviation import Deviation
from haloconv_workers.steps.rank import Rank, plain_dtype
from haloconv_workers.steps.top_hat import TopHat
from haloconv_workers.steps.window import WindowStep

_GATHERED_VALUES = 1 << 20
_WIDE_ROUNDING = 1e-9
"""The rounding of float64 arithmetic over that of float32, against which sizes are judged."""

WindowStatistic = Callable[[Array], Array]
"""Takes the values of some windows as rows, and gives a number for each row."""


def _each_window(values: Array, footprint: Flags, statistic: WindowStatistic) -> Array:
    """A statistic of each window that lies wholly within the values."""
    shape = tuple(length - taps + 1 for length, taps in zip(values.shape, footprint.shape))
    corners = np.ravel_multi_index(tuple(np.indices(shape)), values.shape).ravel()
    members = np.ravel_multi_index(np.nonzero(footprint), values.shape)
    count = max(1, _GATHERED_VALUES // members.size)
    flat = values.ravel()
    parts = [statistic(flat[corners[start : start + count, None] + members]) for start in range(0, corners.size, count)]
    return np.concatenate(parts).reshape(shape)


def _footprint(step: WindowStep, ndim: int) -> Flags:
    footprint: Flags = step.stencil.dense.reshape(step.stencil.spread(step.stencil.shape, ndim, 1)) != 0
    return footprint


def _covered(step: WindowStep, field: Sampler, volume: Shape, region: Region) -> Exact:
    """The values under all the windows of a region."""
    stencil = step.stencil
    before = stencil.spread(stencil.anchor, len(volume), 0)
    taps = stencil.spread(stencil.shape, len(volume), 1)
    under = Region.of([(a - c, b - c + k - 1) for (a, b), c, k in zip(region.spans, before, taps)])
    return padded(field, under, volume, step.boundary)


def _largest_nearby(step: WindowStep, sizes: Array) -> Array:
    """The largest size in the box around each window."""
    for axis, taps in zip(step.stencil.axes, step.stencil.shape):
        sizes = np.lib.stride_tricks.sliding_window_view(np.nan_to_num(sizes, posinf=np.inf), taps, axis).max(-1)
    return sizes


def _percentile(step: Rank, rows: Array) -> Array:
    # NaN sorts last.
    valid = np.count_nonzero(~np.isnan(rows), axis=1)
    ranks = np.clip(np.floor(valid * step.percent / 100), 0, np.maximum(valid - 1, 0)).astype(np.int64)
    chosen = np.sort(rows, axis=1)[np.arange(len(rows)), ranks]
    return np.where(valid < rows.shape[1], np.nan, chosen) if step.hole_rule == "propagate" else chosen


def _ranked(step: Rank, values: Array) -> Array:
    if step.percent not in (MINIMUM, MAXIMUM):
        return _each_window(values, _footprint(step, values.ndim), functools.partial(_percentile, step))
    spreading, skipping = (np.minimum, np.fmin) if step.percent == MINIMUM else (np.maximum, np.fmax)
    extreme: np.ufunc = spreading if step.hole_rule == "propagate" else skipping
    if step.stencil.nonzero < step.stencil.size:
        return _each_window(values, _footprint(step, values.ndim), lambda rows: extreme.reduce(rows, axis=1))
    for axis, taps in zip(step.stencil.axes, step.stencil.shape):
        values = extreme.reduce(np.lib.stride_tricks.sliding_window_view(values, taps, axis), axis=-1)
    return values


def _is_exact(source: Sampler) -> bool:
    """Tell if the executor holds a value without rounding."""
    return isinstance(source, ValueSampler) and (source.is_stored or source.dtype.kind in "biu")


@exact_results.register
def _rank(step: Rank, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    def with_holes(part: Region) -> Exact:
        values, size = with_fft_rounding(sources[0], part)
        values = values.astype(np.float64)
        return Exact(values if step.nodata is None else np.where(values == step.nodata, np.nan, values), size)

    under = _covered(step, with_holes, volume, region)
    values = _ranked(step, under.values)
    if step.hole_rule == "preserve":
        values = np.where(np.isnan(with_holes(region).values), np.nan, values)
    # No rank moves further than the most that any of its window's values moves.
    size = (
        np.where(np.isfinite(values), np.abs(values), 0) if _is_exact(sources[0]) else _largest_nearby(step, under.size)
    )
    return [Exact(values, size)]


@exact_results.register
def _top_hat(step: TopHat, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    own, background = (source(region) for source in sources)
    with np.errstate(invalid="ignore"):
        difference = (own.values - background.values) * (1 if step.is_bright else -1)
    if step.fills_holes:
        difference = np.where(np.isnan(own.values) & ~np.isnan(background.values), 0, difference)
    dtype = np.result_type(*(plain_dtype(source.dtype) for source in sources if isinstance(source, ValueSampler)))
    if dtype.kind in "iu":
        difference = np.clip(difference, np.iinfo(dtype).min, np.iinfo(dtype).max)
    return [Exact(difference, own.size + background.size)]


def _deviation_of(step: Deviation, rows: Array) -> Array:
    counted = np.ones(rows.shape, bool) if step.hole_rule == "propagate" else ~np.isnan(rows)
    counts = counted.sum(1)
    with np.errstate(invalid="ignore", over="ignore"):
        means = np.sum(rows, 1, where=counted) / counts
        return np.sqrt(np.sum((rows - means[:, None]) ** 2, 1, where=counted) / counts)


@exact_results.register
def _deviation(step: Deviation, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    under = _covered(step, functools.partial(with_fft_rounding, sources[0]), volume, region)
    footprint = _footprint(step, len(volume))
    values = _each_window(under.values.astype(np.float64), footprint, functools.partial(_deviation_of, step))
    if step.hole_rule == "preserve":
        values = np.where(np.isnan(sources[0](region).values), np.nan, values)
    source = sources[0]
    is_narrow = isinstance(source, ValueSampler) and arithmetic_dtype(source.dtype, None) == np.float32
    share = _WIDE_ROUNDING if _is_exact(source) and is_narrow else 1.0
    return [Exact(values, np.nan_to_num(values) + share * _largest_nearby(step, under.size))]


@exact_results.register
def _by_latitude(step: ByLatitude, sources: Sequence[Sampler], volume: Shape, region: Region) -> Sequence[Exact]:
    bands = [exact_result(own, sources[0], volume, band) for own, band in step.bands(region, volume)]
    return [Exact(*(np.concatenate(parts, step.row_axis) for parts in zip(*bands)))]
