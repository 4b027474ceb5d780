"""Halves axes so that the result has the extent of its source, as the overviews of a GeoTIFF have."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.region import Region, Shape, ceil_div, slab_shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep

_SLAB_RESULTS = {"cpu": 1 << 15, "cuda": 1 << 20}
"""So many results are computed at once. On the CPU, their temporaries stay in the cache."""
_TEMPORARIES = 4
"""A slab holds at most this many arrays of sums that are as large as its source."""


def _weighted_sums(xp: ModuleType, x: Array, axis: int, span: tuple[int, int], length: int, dtype: DType) -> Array:
    """The sums for a span of results, from just the values that they need of an axis with this length.

    With `m` results of an odd length, result `j` covers `j / m` of voxel `2j - 1`, all of voxel `2j`, and
    `(m - 1 - j) / m` of voxel `2j + 1`. The weights are those times `m` over a power of two, so they add up exactly.
    """

    def along(start: int, stop: int | None = None, step: int = 1) -> tuple[slice, ...]:
        return *(slice(None),) * axis, slice(start, stop, step)

    if length % 2 == 0:
        sums = xp.multiply(x[along(0, step=2)], 0.5, dtype=dtype)
        sums += xp.multiply(x[along(1, step=2)], 0.5, dtype=dtype)
        return sums
    count = ceil_div(length, 2)
    scale = _scale(length)
    indices = xp.arange(*span, dtype=np.float64).reshape(-1, *(1,) * (x.ndim - axis - 1))
    # The first result has no voxel before its own, and the last has none after it.
    centre = int(span[0] > 0)
    sums = xp.multiply(x[along(centre, step=2)], count * scale, dtype=dtype)
    before = x[along(1 - centre, 2 * len(indices) - 2 + centre, 2)]
    sums[along(1 - centre)] += before * (indices[1 - centre :] * scale)
    after = x[along(centre + 1, step=2)]
    sums[along(0, after.shape[axis])] += after * ((count - 1 - indices[: after.shape[axis]]) * scale)
    return sums


def _scale(length: int) -> float:
    return 0.5 ** length.bit_length()


def _total_weight(length: int) -> float:
    """What the weights of one result add up to, along an axis of this length."""
    return length * _scale(length) if length % 2 else 1.0


@dataclass(frozen=True)
class HalveByArea(UnaryStep):
    """The mean of the valid voxels under each new voxel, weighted by how much of each it covers.

    An odd length is rounded up as it is halved, so that a new voxel is a little under two of the source's long. The
    step is a program's only one, and gives its output's dtype.
    """

    axes: tuple[int, ...]
    stored: DType
    hole: int | None = None
    """The value that marks holes in integers, as NaN does in floats."""

    @property
    def result_nodata(self) -> int | None:
        return self.hole

    @property
    def _sum_dtype(self) -> DType:
        return np.result_type(self.stored, np.float64)

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return self.stored

    def grid_map(self, volume: Shape) -> GridMap:
        shape = tuple(ceil_div(length, 2) if axis in self.axes else length for axis, length in enumerate(volume))
        return GridMap.by_extent(volume, shape)

    def needs(self, wanted: Region, volume: Shape) -> Region:
        spans = list(wanted.spans)
        for axis in self.axes:
            start, stop = spans[axis]
            spans[axis] = max(0, 2 * start - volume[axis] % 2), min(volume[axis], 2 * stop)
        return Region.of(spans)

    def pieces(self, wanted: Region, volume: Shape) -> list[Region]:
        return [wanted]

    def _sums(self, xp: ModuleType, x: Array, wanted: Region, volume: Shape) -> Array:
        for axis in self.axes:
            x = _weighted_sums(xp, x, axis, wanted.spans[axis], volume[axis], np.result_type(x.dtype, np.float64))
        return x

    def _means(self, xp: ModuleType, x: Array, wanted: Region, volume: Shape) -> Array:
        valid = x == x if self.hole is None else x != self.hole
        # Both ways give the same bits, so the CPU may take the quicker one.
        if xp is np and valid.all():
            return self._sums(xp, x, wanted, volume) / math.prod(_total_weight(volume[axis]) for axis in self.axes)
        sums = self._sums(xp, xp.where(valid, x, x.dtype.type(0)), wanted, volume)
        return sums / self._sums(xp, valid, wanted, volume)

    def _slab(self, device: Device, shape: Shape) -> Shape:
        return slab_shape(shape, _SLAB_RESULTS[device.kind])

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        shape = target.region.shape

        def run(x: Array, out: Array) -> None:
            for part in Region.whole(shape).split(self._slab(runtime.device, shape)):
                wanted = part.moved(target.region.start)
                with np.errstate(invalid="ignore"):
                    means = self._means(runtime.xp, x[self.needs(wanted, volume).slices(source.region)], wanted, volume)
                part_out = out[part.slices()]
                runtime.conversion(Layout.of(means), Layout.of(part_out), self.hole)(means, part_out, None)

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        slab = self._slab(device, target.region.shape)
        values = math.prod(2 * length + 1 if axis in self.axes else length for axis, length in enumerate(slab))
        return Estimate((), 0.0, _TEMPORARIES * values * self._sum_dtype.itemsize)

    def of_constant(self, value: float) -> float | None:
        return value
