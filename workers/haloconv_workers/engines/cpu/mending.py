"""Computes again the outputs that an FFT's rounding may have spoiled on the CPU. `engines/rounding.py` has the rules.

A few such outputs are summed directly. Where there are many, the patch is transformed again in float64. If its range
is too wide for that as well, its values are split by size into bands, and each band is transformed alone. A band adds
nothing to the outputs that its values don't reach.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.boundary import extend
from haloconv_workers.core.layout import Array
from haloconv_workers.core.problem import Problem
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.stencil import Stencil, Weights
from haloconv_workers.engines.cpu import transforms
from haloconv_workers.engines.patches import Costs, cheapest_patch, half_spectrum
from haloconv_workers.engines.rounding import TRUSTED, Levels, Noise, are_rules_off, sensitivity

_FLOAT64 = np.dtype(np.float64)
_SAMPLE_BYTES = 28
"""A patch, its transform and that of the weights in float64, and four masks."""
_PRODUCTS_PER_SAMPLE = 40
"""A direct sum of this many products takes as long as one sample of a patch does in float64."""
_BAND_RANGE = 2.0**20
_SUMS_AT_ONCE = 1024
_FOLDED_ROW = 16
"""Under long 1-D weights, a cell takes values so far apart. Cells are then measured in vectors."""


def measure(samples: Array, axis: int, length: int) -> Levels:
    """The levels of a contiguous patch, in cells along the first `length` values of a filtered axis."""
    from haloconv_workers.engines.cpu.rounding_loops import measure_cells

    if are_rules_off():
        return Levels()
    return Levels(*measure_cells(samples.reshape(math.prod(samples.shape[:axis]), samples.shape[axis], -1), length))


def measure_patch(samples: Array, stencil: Stencil, held: Shape) -> Levels:
    """The levels of a patch that has the source in its first `held` values, and zeros beyond."""
    axis = stencil.axes[-2:][0]
    length = samples.shape[axis]
    if axis == samples.ndim - 1 and stencil.size >= 4 * _FOLDED_ROW and length % _FOLDED_ROW == 0:
        return measure(samples.reshape(-1, length // _FOLDED_ROW, _FOLDED_ROW), 1, ceil_div(held[axis], _FOLDED_ROW))
    return measure(samples, axis, held[axis])


def noise_of(problem: Problem, stencil: Stencil, levels: Levels) -> Noise:
    return sensitivity(stencil, problem.dtype, problem.magnification).noise(levels)


class Mender(NamedTuple):
    problem: Problem
    patch: Shape
    """That of the transforms in float64."""

    @classmethod
    def within(cls, problem: Problem, scratch: int) -> Mender:
        """A mender that takes no more than `scratch` bytes, if the weights allow that."""

        def cost(samples: Costs, axes: Costs) -> Costs:
            crowding = np.maximum(1, samples * _SAMPLE_BYTES / scratch) ** 4
            costs: Costs = (samples * (axes + 1.5) + transforms.BATCH_SAMPLES) * crowding
            return costs

        extents = tuple(problem.target.shape[axis] for axis in problem.stencil.axes)
        return cls(problem, cheapest_patch(extents, problem.stencil.shape, transforms.axis_cost, cost)[0])

    @property
    def scratch(self) -> int:
        return _SAMPLE_BYTES * max(transforms.samples_in(self.patch), transforms.BATCH_SAMPLES)

    def mend(self, source: Array, stencil: Stencil, part: Region, noise: float, out: Array) -> None:
        """`out` has an FFT's result for `part` of the target. Values that aren't finite count as zero."""
        for box in Region.whole(part.shape).split(transforms.outputs_of(self.problem, self.patch)):
            _Tile(self, source, stencil, box.moved(part.start), out[box.slices()]).mend(noise)


class _Tile:
    """The outputs of one of a mender's patches."""

    def __init__(self, mender: Mender, source: Array, stencil: Stencil, part: Region, out: Array) -> None:
        self._problem, self._patch = mender
        self._source = source
        self._stencil = stencil
        self._out = out
        self._held = self._problem.footprint(part)
        self._shape = tuple(map(max, stencil.spread(self._patch, out.ndim, 1), self._held.shape))

    def mend(self, noise: float) -> None:
        doubtful = ~(np.isfinite(self._out) & (np.abs(self._out) >= TRUSTED * noise))
        if not self._are_few(doubtful):
            doubtful = self._transform_in_bands()
        if doubtful.any():
            self._sum_directly(doubtful)

    def _are_few(self, outputs: Array) -> bool:
        return bool(np.count_nonzero(outputs) * self._stencil.nonzero < _PRODUCTS_PER_SAMPLE * math.prod(self._shape))

    def _samples(self, above: float = 0.0, up_to: float = float(np.finfo(np.float64).max)) -> Array:
        """The patch in float64, with zeros for the values whose size is outside these limits."""
        samples = np.zeros(self._shape)
        extend(self._source, self._held, self._problem.boundary, samples[self._held.slices(self._held)])
        sizes = np.abs(samples)
        samples[~((sizes > above) & (sizes <= up_to))] = 0
        return samples

    def _correlate(self, samples: Callable[[], Array], weights: Weights, noise: float = 0.0) -> Array:
        """`samples` makes the patch, which is then held no longer than it is needed."""
        stencil = self._stencil
        spectrum = half_spectrum(weights, self._patch)
        values = transforms.forward(samples(), stencil.axes)
        values *= spectrum.reshape(stencil.spread(spectrum.shape, values.ndim, 1))
        del spectrum
        return transforms.inverse(values, stencil.axes, self._patch[-1], self._out.shape, noise)

    def _transform_in_bands(self) -> Array:
        """Fill all outputs anew, and return a mask of those that are still in doubt."""
        self._out[...] = 0
        doubtful = np.zeros(self._out.shape, bool)
        top = float(np.finfo(np.float64).max)
        while top:
            top = self._add_band(top, doubtful)
        return doubtful

    def _add_band(self, up_to: float, doubtful: Array) -> float:
        """Add the share of the largest values that are at most `up_to`. Returns the limit for the next band, or 0."""
        stencil = self._stencil
        samples = self._samples(0.0, up_to)
        top = float(max(samples.max(), -samples.min()))
        levels = measure_patch(samples, stencil, self._held.shape)
        del samples
        if not top:
            return 0.0
        rule = sensitivity(stencil, _FLOAT64, self._problem.magnification)
        above = top / _BAND_RANGE if rule.noise(levels).is_troubled else 0.0
        # The band is scaled to sizes under 1, so that no sum overflows.
        exponent = math.frexp(top)[1]
        noise = rule.noise(Levels(*np.ldexp(levels[:2], -exponent).clip(max=(4, math.inf)).tolist())).size

        def band() -> Array:
            values = self._samples(above, up_to)
            return np.ldexp(values, -exponent, out=values)

        def marks() -> Array:
            values = self._samples(above, up_to)
            return np.not_equal(values, 0, out=values)

        reached = self._correlate(marks, (stencil.dense != 0) * 1.0) > 0.5 if above else None
        result = self._correlate(band, stencil.dense, noise)
        if reached is not None:
            result[~reached] = 0
            reached &= np.abs(result) < TRUSTED * noise
        self._out += np.ldexp(result, exponent, out=result)
        del result
        if reached is not None:
            # Where weights cancel, a small result is still right beside the result with absolute weights.
            if not self._are_few(reached):
                reached &= self._correlate(lambda: np.abs(band()), np.abs(stencil.dense)) < TRUSTED * noise
            doubtful |= reached
        return above

    def _sum_directly(self, outputs: Array) -> None:
        from haloconv_workers.engines.cpu.rounding_loops import sum_at

        samples = self._samples().reshape(-1)
        weights = self._stencil.dense.reshape(self._problem.taps)
        marks = np.zeros(self._shape, bool)
        marks[Region.whole(weights.shape).slices()] = weights != 0
        offsets = np.flatnonzero(marks)
        factors = weights[weights != 0]
        marks[...] = False
        marks[Region.whole(outputs.shape).slices()] = outputs
        all_starts = np.flatnonzero(marks)
        for first in range(0, all_starts.size, _SUMS_AT_ONCE):
            starts = all_starts[first : first + _SUMS_AT_ONCE]
            self._out[np.unravel_index(starts, self._shape)] = sum_at(samples, starts, offsets, factors)
