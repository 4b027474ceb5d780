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
from haloconv_workers.steps.linear import Linear
from haloconv_workers.steps.per_index import PerIndex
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
    values, size = np.where(holes, 0, x.values), np.where(holes, 0, x.size)
    for weights in passes:
        values, size = _valid(values, weights), np.abs(_valid(size, np.abs(weights)))
    if holes.any():
        for weights in passes:
            holes = _valid(holes * 1.0, (weights != 0) * 1.0) > 0.5
        values[holes] = np.nan
    return Exact(values, size)


@functools.singledispatch
def after(step: Any, field: Field, volume: Shape, region: Region) -> Exact:
    """A region of a step's result."""
    raise NotImplementedError(type(step))


def weights_and_input(step: Linear, field: Field, volume: Shape, region: Region) -> tuple[list[Array], Exact]:
    stencil, ndim = step.stencil, len(volume)
    taps, anchor = stencil.spread(stencil.shape, ndim, 1), stencil.spread(stencil.anchor, ndim, 0)
    under = Region.of([(a - c, b - c + k - 1) for (a, b), c, k in zip(region.spans, anchor, taps)])
    passes = [stencil.parts[0].reshape(taps)] if len(stencil.parts) == 1 else [
        factor.reshape([-1 if a == axis else 1 for a in range(ndim)]) for axis, factor in zip(stencil.axes, stencil.parts)
    ]  # fmt: skip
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


def chained(steps: Sequence[Step], field: Field, volume: Shape) -> Field:
    for step in steps:
        field = functools.partial(after, step, field, volume)
    return field


def halved(x: Exact, factors: Shape) -> Exact:
    def mean(values: Array) -> Array:
        widths = [(0, -n % k) for n, k in zip(values.shape, factors)]
        values = np.pad(values, widths, "edge")
        pairs = [size for n, k in zip(values.shape, factors) for size in (n // k, k)]
        return values.reshape(pairs).mean(tuple(range(1, len(pairs), 2)))

    return Exact(*map(mean, x))
