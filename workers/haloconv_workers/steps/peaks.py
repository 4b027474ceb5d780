"""Keeps the voxels that are the greatest in their window, and makes all others holes."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import DType, Operation
from haloconv_workers.core.peaks import PeakProblem, least_above
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cpu.peaks import find_peaks, scratch_bytes
from haloconv_workers.cuda.peaks import bind_peaks
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep


@dataclass(frozen=True)
class Peaks(UnaryStep):
    """The source at each voxel over `above` that is the greatest in its window, and NaN elsewhere.

    Of equal voxels, the first in C order is the greatest. Holes, and all that lies beyond the faces, don't count.
    """

    above: float
    sides: tuple[Shape, ...]
    """The window's sides: for all voxels, or on the Earth for each index along `row_axis`."""
    periods: Shape
    """For each axis, the number of voxels after which it wraps, or 0. A block reads an axis that wraps whole."""
    row_axis: int | None = None

    takes_complex = False

    @functools.cached_property
    def _reach(self) -> Shape:
        return tuple(period or max(sides) // 2 for period, sides in zip(self.periods, zip(*self.sides)))

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return arithmetic_dtype(sources[0], None)

    def reach(self, ndim: int) -> Shape:
        return self._reach

    def _problem(self, held: Region, wanted: Region, dtype: DType) -> PeakProblem | None:
        """The problem for one block. None if no value of the dtype is over the threshold."""
        if (least := least_above(self.above, dtype)) is None:
            return None
        offset = tuple(a - b for a, b in zip(wanted.start, held.start))
        sides = self.sides if self.row_axis is None else self.sides[slice(*wanted.spans[self.row_axis])]
        return PeakProblem(least, offset, sides, self.row_axis, self.periods)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        held = self.needs(target.region, volume)
        if (problem := self._problem(held, target.region, source.layout.dtype)) is None:
            return lambda _, out: out.fill(math.nan)
        find: Operation = functools.partial(find_peaks, problem=problem)
        if isinstance(runtime, CudaRuntime):
            find = bind_peaks(runtime, problem, source.part(held).layout, target.layout)
        window = held.slices(source.region)
        return lambda x, out: find(x[window], out)

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        if device.kind == "cuda":
            return Estimate((), 0.0, len(self.sides) * len(volume) * np.dtype(np.int32).itemsize)
        return Estimate((), 0.0, scratch_bytes(self.sides))

    def of_constant(self, value: float) -> float | None:
        return None if value > self.above else math.nan
