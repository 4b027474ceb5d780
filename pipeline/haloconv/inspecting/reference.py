"""A program's result in float64, by plain means that share no code with the executor or the engines.

Every value comes with a size: the result with absolute values throughout, against which rounding is judged.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.signal

from haloconv_workers.layout import Array
from haloconv_workers.region import Region, Shape
from haloconv_workers.steps.base import Step
from haloconv_workers.steps.combination import Bank, Combination
from haloconv_workers.steps.gaps import Gaps
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.per_index import PerIndex
from haloconv_workers.steps.richardson_lucy import RichardsonLucy
from haloconv_workers.steps.unpack import Unpack

_DIRECT_TAPS = 64


class Exact(NamedTuple):
    values: Array
    size: Array


Field = Callable[[Region], Exact]
"""Gives any region that lies within the volume."""


def _index(i: int, n: int, mode: str) -> int:
    if mode == "wrap":
        return i % n
    if mode in ("nearest", "constant") or n == 1:
        return min(max(i, 0), n - 1)
    period = 2 * n - 2 * (mode == "mirror")
    return i % period if i % period < n else period - i % period - (mode == "reflect")


def padded(field: Field, region: Region, volume: Shape, mode: str, cval: float) -> Exact:
    """A region that may reach beyond the faces."""
    indices = [np.array([_index(i, n, mode) for i in range(a, b)]) for (a, b), n in zip(region.spans, volume)]
    runs = [np.split(used, np.flatnonzero(np.diff(used) > 1) + 1) for used in map(np.unique, indices)]
    result = None
    for box in itertools.product(*runs):
        part = field(Region.of([(int(run[0]), int(run[-1]) + 1) for run in box]))
        result = result or Exact(np.empty(region.shape, part.values.dtype), np.empty(region.shape))
        places = [np.flatnonzero((index >= run[0]) & (index <= run[-1])) for index, run in zip(indices, box)]
        sources = np.ix_(*(index[place] - run[0] for index, place, run in zip(indices, places, box)))
        for whole, piece in zip(result, part):
            whole[np.ix_(*places)] = piece[sources]
    assert result is not None
    for axis, ((a, b), n) in enumerate(zip(region.spans, volume) if mode == "constant" else ()):
        outside = (*(slice(None),) * axis, [i - a for i in range(a, b) if not 0 <= i < n])
        result.values[outside], result.size[outside] = cval, abs(cval) if np.isfinite(cval) else 0
    return result


def _valid(x: Array, weights: Array) -> Array:
    """The correlation of finite values, wherever the weights lie wholly within them."""
    shape = [n - k + 1 for n, k in zip(x.shape, weights.shape)]
    if np.count_nonzero(weights) > _DIRECT_TAPS and max(weights.shape) < weights.size:
        axes = [axis for axis, k in enumerate(weights.shape) if k > 1]
        return scipy.signal.fftconvolve(x, np.flip(weights), "valid", axes)
    total = np.zeros(shape, np.result_type(x, weights))
    for index in np.argwhere(weights):
        total += weights[tuple(index)] * x[tuple(slice(k, k + n) for k, n in zip(index, shape))]
    return total


def correlated(x: Exact, passes: Sequence[Array]) -> Exact:
    holes = ~np.isfinite(x.values)
    values, size = np.where(holes, 0, x.values), np.where(holes | np.isinf(x.size), 0, x.size)
    for weights in passes:
        values, size = _valid(values, weights), np.abs(_valid(size, np.abs(weights)))
    if holes.any():
        for weights in passes:
            holes = _valid(holes * 1.0, (weights != 0) * 1.0) > 0.5
        values[holes] = np.nan
    if (unsure := np.isinf(x.size)).any():
        for weights in passes:
            unsure = _valid(unsure * 1.0, (weights != 0) * 1.0) > 0.5
        size[unsure] = np.inf
    return Exact(values, size)


@functools.singledispatch
def after(step: Any, field: Field, volume: Shape, region: Region) -> Exact:
    """A region of a step's result."""
    raise NotImplementedError(type(step))


def weights_and_input(step: Linear, field: Field, volume: Shape, region: Region) -> tuple[list[Array], Exact]:
    stencil, ndim = step.stencil, len(volume)
    taps, anchor = stencil.spread(stencil.shape, ndim, 1), stencil.spread(stencil.anchor, ndim, 0)
    under = Region.of([(a - c, b - c + k - 1) for (a, b), c, k in zip(region.spans, anchor, taps)])
    passes = (
        [stencil.parts[0].reshape(taps)]
        if len(stencil.parts) == 1
        else [
            factor.reshape([-1 if a == axis else 1 for a in range(ndim)])
            for axis, factor in zip(stencil.axes, stencil.parts)
        ]
    )
    return passes, padded(field, under, volume, *step.boundary)


@after.register
def _linear(step: Linear, field: Field, volume: Shape, region: Region) -> Exact:
    passes, x = weights_and_input(step, field, volume, region)
    return correlated(x, passes)


@after.register
def _unpack(step: Unpack, field: Field, volume: Shape, region: Region) -> Exact:
    values, size = field(region)
    values = np.where(np.isin(values, step.nodata), np.nan, values * step.scale + step.offset)
    return Exact(values, size * abs(step.scale) + abs(step.offset))


@after.register
def _per_index(step: PerIndex, field: Field, volume: Shape, region: Region) -> Exact:
    parts = [after(one, field, volume, part) for one, part in step.parts(region)]
    return Exact(*(np.concatenate(arrays, step.axis) for arrays in zip(*parts)))


@after.register
def _combination(step: Combination, field: Field, volume: Shape, region: Region) -> Exact:
    terms = [after(term, field, volume, region) for term in step.terms]
    if step.magnitude:
        return Exact(np.sqrt(sum(term.values**2 for term in terms)), sum(term.size for term in terms))
    return Exact(sum(c * term.values for c, term in zip(step.coefficients, terms)), sum(term.size for term in terms))


@after.register
def _bank(step: Bank, field: Field, volume: Shape, region: Region) -> Exact:
    return Exact(*map(np.stack, zip(*(after(one, field, volume, region) for one in step.filters))))


@after.register
def _gaps(step: Gaps, field: Field, volume: Shape, region: Region) -> Exact:
    passes, x = weights_and_input(step.linear, field, volume, region)
    valid = ~np.isnan(x.values)
    share = correlated(Exact(valid * 1.0, valid * 1.0), passes).values / step.linear.stencil.total
    values, size = correlated(Exact(np.where(valid, x.values, 0), np.where(valid, x.size, 0)), passes)
    kept = np.isnan(field(region).values) & step.preserve
    # Where the share is min_weight to within rounding, either answer is right: an infinite size says so.
    size = np.where(np.abs(share - step.min_weight) < 1e-5, np.inf, (size + np.abs(values) / share / 10) / share)
    return Exact(np.where((share < step.min_weight) | kept, np.nan, values / share), size)


@functools.lru_cache(maxsize=2)
def _deconvolved(step: RichardsonLucy, field: Field, volume: Shape, held: Region) -> Array:
    observed, whole = np.maximum(padded(field, held, volume, "wrap", 0).values, 0), Region.whole(held.shape)

    def apply(linear: Linear, values: Array) -> Array:
        return after(linear, lambda part: Exact(*[values[part.slices()]] * 2), held.shape, whole).values

    estimate = np.full(held.shape, 0.5)
    for iteration in range(step.iterations):
        floor = np.maximum(observed / step.largest_ratio if iteration else 0, 1e-300)
        estimate *= np.maximum(apply(step.adjoint, observed / np.maximum(apply(step.blur, estimate), floor)), 0)
    return estimate


@after.register
def _richardson_lucy(step: RichardsonLucy, field: Field, volume: Shape, region: Region) -> Exact:
    """With the exact halo, or for an approximate one with twice that."""
    halo = step.blur.stencil.spread([min(2 * a, b) for a, b in zip(step.halo, step.exact_halo)], len(volume), 0)
    spans = region.grown(halo).spans if step.wraps else region.grown(halo).intersection(Region.whole(volume)).spans
    held = Region.of([(0, n) if b - a >= n else (a, b) for (a, b), n in zip(spans, volume)])
    estimate = _deconvolved(step, field, volume, held)
    values = estimate[region.slices(held)]
    # An approximate halo may leave seams of 0.1% of the peak, which is 100 times float32's accuracy.
    seams = 0 if step.halo == step.exact_halo else 100 * np.max(estimate, initial=0, where=np.isfinite(estimate))
    return Exact(values, values * step.iterations + seams)


def chained(steps: Sequence[Step], field: Field, volume: Shape) -> Field:
    for step in steps:
        field = functools.partial(after, step, field, volume)
    return field


def halved(x: Exact, factors: Shape, hole: float | None) -> Exact:
    def mean(values: Array) -> Array:
        widths = [(0, -n % k) for n, k in zip(values.shape, factors)]
        values = np.pad(values, widths, "edge")
        pairs = [size for n, k in zip(values.shape, factors) for size in (n // k, k)]
        return values.reshape(pairs).mean(tuple(range(1, len(pairs), 2)))

    if hole is None:
        return Exact(*map(mean, x))
    valid = ~np.isnan(x.values) & (x.values != hole)
    share = mean(valid * 1.0)
    return Exact(mean(np.where(valid, x.values, 0)) / share, np.nan_to_num(mean(x.size * valid) / share))
