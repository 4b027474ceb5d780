"""A statistic of windows whose size is a distance on the Earth, so that their footprint differs with the latitude."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.errors import DataError
from haloconv_workers.core.layout import Array, DType, Flags, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.row_weights import Band, RowWeights
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep
from haloconv_workers.steps.window import WindowStep

_SURVEYED_ROWS = 9


def _under(weights: RowWeights, row: int) -> Flags:
    """Where a row's weights are not zero: rows by columns, with odd sides, and the row's own voxel in the middle."""
    table = weights.table(np.array([row]))
    if isinstance(table, Band):
        under: Flags = table.weights.T != 0
        return under
    if np.isnan(table.scales).any():
        raise DataError(f"in row {row}, no voxel lies within the ring.", "Widen the ring.")
    down, left, count = table.spans[:, :3].T
    reach = weights.reach[0]
    half = max(0, -left.min(), (left + count - 1).max())
    under = np.zeros((2 * reach + 1, 2 * half + 1), bool)
    for line, start, length in zip(reach + down, half + left, count):
        under[line, start : start + length] = True
    return under


@dataclass(frozen=True)
class ByLatitude(UnaryStep):
    """Runs a step on each band of rows, with the footprint of that band.

    A window has the voxels that a mean with the same size would weigh. Each of them counts once, whatever its area.
    """

    step: WindowStep
    """Its footprint is a box along the axes that are not on the Earth."""
    windows: tuple[RowWeights, ...]
    """A disk or a ring; or a box's extent across the rows, along them, or both."""
    row_axis: int
    column_axis: int | None
    is_flipped: bool = False
    """True for the second half of an opening or a closing, whose windows are mirrored."""

    takes_complex = False

    @property
    def result_nodata(self) -> int | None:
        return self.step.result_nodata

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return self.step.result_dtype(sources, real)

    def reach(self, ndim: int) -> Shape:
        on_earth = dict(zip((self.row_axis, self.column_axis), map(max, zip(*(own.reach for own in self.windows)))))
        return tuple(max(flat, on_earth.get(axis, 0)) for axis, flat in enumerate(self.step.reach(ndim)))

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(mode == "wrap" and reach > 0 for mode, reach in zip(self.step.boundary.modes, self.reach(ndim)))

    def _stencil(self, row: int, ndim: int) -> Stencil:
        under = functools.reduce(operator.and_, (_under(own, row) for own in self.windows))
        # Empty rows and columns at the edges would keep a box from being recognised as one.
        used = [np.flatnonzero(under.any(other)) for other in (1, 0)]
        spans = [(min(places[0], n // 2), max(places[-1], n // 2) + 1) for places, n in zip(used, under.shape)]
        flat = self.step.stencil
        anchor = list(flat.spread(flat.anchor, ndim, 0))
        sides = [1] * ndim
        for axis, (start, stop), length in zip((self.row_axis, self.column_axis), spans, under.shape):
            if axis is not None and stop - start > 1:
                anchor[axis], sides[axis] = int(length // 2 - start), int(stop - start)
        under = under[Region.of(spans).slices()]
        if self.column_axis is not None and self.column_axis < self.row_axis:
            under = under.T
        footprint = under.reshape(sides) * np.ones(flat.spread(flat.shape, ndim, 1))
        origin = [before - length // 2 for before, length in zip(anchor, footprint.shape)]
        stencil = Stencil.correlation(footprint, range(ndim), origin)
        return stencil.flipped() if self.is_flipped else stencil

    def _step_with(self, stencil: Stencil) -> WindowStep:
        return dataclasses.replace(self.step, stencil=stencil, is_one_of_many=True)

    def _rows(self, region: Region, start: int, stop: int) -> Region:
        return Region.of([(start, stop) if axis == self.row_axis else span for axis, span in enumerate(region.spans)])

    def bands(self, region: Region, volume: Shape) -> Iterator[tuple[WindowStep, Region]]:
        """The parts of a region whose rows share a footprint, each with its step."""
        rows = range(*region.spans[self.row_axis])
        for stencil, band in itertools.groupby(
            rows, lambda row: self._stencil(row % volume[self.row_axis], len(volume))
        ):
            own = list(band)
            yield self._step_with(stencil), self._rows(region, own[0], own[-1] + 1)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        def run(x: Array, out: Array) -> None:
            for step, band in self.bands(target.region, volume):
                step.bind_unary(runtime, volume, source, target.part(band))(x, out[band.slices(target.region)])

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        """The memory is that for the costliest of some rows from end to end, and the time is their mean."""
        rows = np.unique(np.linspace(0, volume[self.row_axis] - 1, _SURVEYED_ROWS).round().astype(int)).tolist()
        steps = [self._step_with(self._stencil(row, len(volume))) for row in rows]
        estimates = [step.estimate_unary(device, volume, source, target) for step in steps]
        total = Estimate.in_turn(estimates)
        footprint_bytes = 3 * 8 * math.prod(2 * reach + 1 for reach in self.reach(len(volume)))
        return total._replace(
            choices=estimates[len(rows) // 2].choices,
            seconds=total.seconds / len(rows),
            host_scratch=total.host_scratch + footprint_bytes,
        )

    def of_constant(self, value: float) -> float | None:
        return self.step.of_constant(value)
