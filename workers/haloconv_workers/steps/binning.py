"""Replaces each box of voxels by its mean, which gives a coarser grid."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import CostClass, Estimate, Slab, UnaryStep, cut_at_faces

_CPU_SLAB = 1 << 18
"""How many results the CPU makes at once, so that the sums stay in its cache."""


def _divide(sums: Array, count: int) -> None:
    """Divide in place. For a power of two, multiplying is as exact and is quicker."""
    if count.bit_count() > 1:
        sums /= count
    elif count > 1 and sums.size:
        sums *= 1 / count


def _means_along(x: Array, axis: int, factor: int, dtype: DType) -> Array:
    before = (slice(None),) * axis
    sums = x[(*before, slice(0, None, factor))].astype(dtype, order="C")
    for first in range(1, min(factor, x.shape[axis])):
        terms = x[(*before, slice(first, None, factor))]
        boxes = sums[(*before, slice(terms.shape[axis]))]
        boxes += terms
    whole_boxes, rest = divmod(x.shape[axis], factor)
    _divide(sums[(*before, slice(whole_boxes))], factor)
    _divide(sums[(*before, slice(whole_boxes, None))], rest)
    return sums


def _box_means(x: Array, factors: Shape, dtype: DType) -> Array:
    for axis, factor in enumerate(factors):
        if factor > 1:
            x = _means_along(x, axis, factor, dtype)
    return x.astype(dtype, copy=False)


def _cpu_slabs(x: Array, out: Array, factors: Shape) -> Iterator[tuple[Array, Array]]:
    """Matching parts of a source and of its result, each small enough for the CPU's cache."""
    if out.size <= _CPU_SLAB:
        yield x, out
        return
    axis = next(axis for axis, length in enumerate(out.shape) if length > 1)
    middle = out.shape[axis] // 2
    for part, part_out in zip(np.split(x, [middle * factors[axis]], axis), np.split(out, [middle], axis)):
        yield from _cpu_slabs(part, part_out, factors)


@dataclass(frozen=True)
class Bin(UnaryStep):
    """The mean of each box of `factors` voxels. A last box that is cut short uses the voxels that it has."""

    factors: Shape
    hole: float | None = None
    """The value, which may be NaN, that is left out of each mean. Only a box of holes alone gives a hole."""
    stored: DType | None = None
    """For a program's last step: the output's dtype, to which each part of the result is converted as it is made.

    Holes keep their value in an integer dtype, and are otherwise NaN.
    """

    @property
    def cost_class(self) -> CostClass:
        return CostClass((Bin, self.factors, self.hole is None, self.stored))

    @property
    def result_nodata(self) -> int | None:
        is_integer = self.stored is not None and self.stored.kind in "iu"
        return int(self.hole) if is_integer and self.hole is not None else None

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return super().result_dtype(sources, real) if self.stored is None else self.stored

    def grid_map(self, volume: Shape) -> GridMap:
        return GridMap.of_boxes(volume, self.factors)

    def needs(self, wanted: Region, volume: Shape) -> Region:
        def on_source(position: int, factor: int, length: int) -> int:
            # Under a later step that wraps, the boxes start afresh in each copy of the volume.
            copies, box = divmod(position, ceil_div(length, factor))
            return copies * length + box * factor

        return Region(*(tuple(map(on_source, corner, self.factors, volume)) for corner in wanted))

    def pieces(self, wanted: Region, volume: Shape) -> list[Region]:
        """Cut `wanted` at the faces where the last box is cut short."""
        periods = [
            ceil_div(length, factor) if length % factor else None for length, factor in zip(volume, self.factors)
        ]
        return cut_at_faces(wanted, periods)

    def _dtypes(self, source: DType, target: DType) -> tuple[DType, DType]:
        """The dtypes of the sums, and of the share of each box that is valid."""
        real = arithmetic_dtype(source, target)
        sums = np.result_type(real, np.complex64) if source.kind == "c" else real
        # Halving gives only shares that float32 holds exactly.
        return sums, np.dtype(np.float32) if max(self.factors) <= 2 else real

    def _fill(self, runtime: Runtime, x: Array, out: Array) -> None:
        hole = self.hole
        sum_dtype, share_dtype = self._dtypes(x.dtype, out.dtype)
        with np.errstate(invalid="ignore"):
            # On the CPU, looking for NaN takes less time than leaving it out.
            if hole is None or (runtime.device.kind == "cpu" and math.isnan(hole) and not np.isnan(x).any()):
                means = _box_means(x, self.factors, sum_dtype)
            else:
                valid = x == x if math.isnan(hole) else x != hole
                means = _box_means(runtime.xp.where(valid, x, x.dtype.type(0)), self.factors, sum_dtype)
                means /= _box_means(valid, self.factors, share_dtype)
        runtime.conversion(Layout.of(means), Layout.of(out), self.result_nodata)(means, out, None)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        windows = [
            (self.needs(piece, volume).slices(source.region), piece.slices(target.region))
            for piece in self.pieces(target.region, volume)
        ]

        def run(x: Array, out: Array) -> None:
            for held, piece in windows:
                whole = x[held], out[piece]
                for part, part_out in _cpu_slabs(*whole, self.factors) if runtime.device.kind == "cpu" else [whole]:
                    self._fill(runtime, part, part_out)

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        held = self.needs(target.region, volume)
        dtype = source.layout.dtype
        sum_dtype, share_dtype = self._dtypes(dtype, target.layout.dtype)
        # The axes are binned in turn, so the most sums are held while the second is binned.
        binned_axes = [axis for axis, factor in enumerate(self.factors) if factor > 1]
        sizes = [math.prod(target.region.shape[: axis + 1] + held.shape[axis + 1 :]) for axis in binned_axes]
        sums = (sum(sizes[:2]) or held.size) * sum_dtype.itemsize
        masks = 0 if self.hole is None else held.size * (dtype.itemsize + share_dtype.itemsize)
        # The result and its conversion together are allowed half of the source's bytes.
        conversion = max(0, held.size * (dtype.itemsize // 2) - target.layout.nbytes)
        return Estimate((), 0.0, sums + masks + conversion)

    def of_constant(self, value: float) -> float | None:
        return math.nan if value == self.hole and self.result_nodata is None else value
