"""Interpolates a value onto a grid whose axes are stretched and moved, one axis after another."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import AxisMap, GridMap
from haloconv_workers.core.interpolation import SNAP, Taps
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape, slab_shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.interpolation import MOST_VOXELS, bind_taps, copy_bytes
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep, cut_at_faces

_TAP_BYTES = 128
"""The memory for the taps of one index, with what it takes to compute them."""
_KEPT_SPANS = 4096
"""The source's spans are remembered for so many spans of results. Many blocks share each, and masks ask often."""


def _with_span(region: Region, axis: int, span: tuple[int, int]) -> Region:
    return Region.of([span if other == axis else own for other, own in enumerate(region.spans)])


class ResampledAxis(NamedTuple):
    """One axis that is resampled."""

    axis: int
    map: AxisMap
    length: int
    source_length: int
    source_end: float
    """The position of the source's far face. It is under the length if the last voxel is a box that was cut short."""
    covered: tuple[int, int]
    """The span of the indices that get a value. The others are holes."""
    wraps: bool = False
    """True if the source repeats beyond its faces. Otherwise its outermost values go on."""

    def _centres(self, indices: Array) -> Array:
        """The positions of the source's centres, for indices that may run on round the faces."""
        turns, within = np.divmod(indices, self.source_length)
        return turns * self.source_end + (within + np.minimum(within + 1, self.source_end)) / 2

    def taps(self, indices: Array, order: int) -> Taps:
        """The taps of some of the result's indices. They run on past the faces as those do, or where the axis wraps."""
        copies, own = np.divmod(indices, self.length)
        positions = self.map.scale * (own + 0.5) + self.map.offset
        if not self.wraps:
            positions = np.clip(positions, *self._centres(np.array([0, self.source_length - 1])))
        turns, within = np.divmod(positions + SNAP, self.source_end)
        near = (turns * self.source_length + np.minimum(within // 1, self.source_length - 1)).astype(np.int64)
        distances = positions - self._centres(near)
        is_between = (np.abs(distances) >= SNAP) & (order > 0)
        far = near + np.where(is_between, np.sign(distances), 0).astype(np.int64)
        share = np.where(is_between, distances / np.where(is_between, self._centres(far) - self._centres(near), 1), 0)
        return Taps(self.axis, near + copies * self.source_length, far + copies * self.source_length, share)

    def holes(self, span: tuple[int, int]) -> Iterator[slice]:
        """The runs of holes in an array that holds this span of the result."""
        for part in cut_at_faces(Region.of([span]), [self.length]):
            ((start, stop),) = part.spans
            first, last = (start // self.length * self.length + end for end in self.covered)
            for low, high in ((start, min(stop, first)), (max(start, last), stop)):
                if low < high:
                    yield slice(low - span[0], high - span[0])


@functools.lru_cache(maxsize=_KEPT_SPANS)
def _source_span(axis: ResampledAxis, span: tuple[int, int], order: int) -> tuple[int, int]:
    """The span of the source that a span of the result reads."""
    parts = cut_at_faces(Region.of([span]), [axis.length])
    taps = axis.taps(np.array([(part.start[0], part.stop[0] - 1) for part in parts]), order)
    start, stop = int(np.minimum(taps.near, taps.far).min()), int(np.maximum(taps.near, taps.far).max()) + 1
    return (start, stop) if stop - start < axis.source_length else (0, axis.source_length)


@dataclass(frozen=True)
class Resample(UnaryStep):
    """The source's value at the centre of each new voxel: interpolated linearly, or with order 0 the nearest one."""

    axes: tuple[ResampledAxis, ...]
    """The axes in the order of their passes. Beside a hole, the result depends on that order."""
    order: int = 1
    keeps_unit: bool = True
    """False if the source's unit is untrue of the result, as Jy/pixel is. This changes no value."""
    is_mask: bool = False
    """True if the result is 0 beyond the source, and not a hole."""

    @property
    def outside(self) -> float:
        """The value of the voxels that the source doesn't cover."""
        return 0 if self.is_mask else math.nan

    @property
    def _is_covered(self) -> bool:
        return all(own.covered == (0, own.length) for own in self.axes)

    @property
    def makes_holes(self) -> bool:
        return not self._is_covered and not self.is_mask

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        if self.order:
            return super().result_dtype(sources, real)
        source = sources[0].newbyteorder("=")
        return arithmetic_dtype(source, None) if self.makes_holes and source.kind in "biu" else source

    def grid_map(self, volume: Shape) -> GridMap:
        changed = {own.axis: (own.length, *own.map) for own in self.axes}
        return GridMap.along_axes(*zip(*(changed.get(axis, (length, 1, 0)) for axis, length in enumerate(volume))))

    def reach(self, ndim: int) -> Shape:
        return tuple(int(any(own.axis == axis for own in self.axes)) for axis in range(ndim))

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(any(own.axis == axis and own.wraps for own in self.axes) for axis in range(ndim))

    def needs(self, wanted: Region, volume: Shape) -> Region:
        for own in self.axes:
            wanted = _with_span(wanted, own.axis, _source_span(own, wanted.spans[own.axis], self.order))
        return wanted

    def pieces(self, wanted: Region, volume: Shape) -> list[Region]:
        return [wanted]

    def _passes(self, source: Slab, target: Slab) -> list[tuple[ResampledAxis, Slab]]:
        """Each axis with the array that its pass fills."""
        dtype = target.layout.dtype if self.order else source.layout.dtype
        region = source.region
        passes = []
        for own in self.axes:
            region = _with_span(region, own.axis, target.region.spans[own.axis])
            passes.append((own, Slab.contiguous(region, dtype)))
        return [*passes[:-1], (passes[-1][0], target)]

    def _bind_pass(self, runtime: Runtime, own: ResampledAxis, source: Slab, target: Slab) -> Operation:
        axis = own.axis
        taps = own.taps(np.arange(*target.region.spans[axis]), self.order)
        near, far = ((indices - source.region.start[axis]) % own.source_length for indices in (taps.near, taps.far))
        if not self.order:

            def pick(x: Array, out: Array) -> None:
                out[...] = x[(*(slice(None),) * axis, runtime.upload(near))]

            return pick
        work = []
        for part in Region.whole(target.region.shape).split(slab_shape(target.region.shape, MOST_VOXELS)):
            read = _with_span(part, axis, (0, source.region.shape[axis]))
            own_taps = Taps(axis, *(column[part.slices()[axis]] for column in (near, far, taps.share)))
            fill = bind_taps(runtime, own_taps, source.layout.view(read.shape), target.layout.view(part.shape))
            work.append((fill, read.slices(), part.slices()))

        def blend(x: Array, out: Array) -> None:
            for fill, read, written in work:
                fill(x[read], out[written])

        return blend

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        held = source.part(self.needs(target.region, volume))
        window = held.region.slices(source.region)
        work: list[tuple[Operation, Layout]] = []
        for own, slab in self._passes(held, target):
            work.append((self._bind_pass(runtime, own, held, slab), slab.layout))
            held = slab
        holes = [
            (*(slice(None),) * own.axis, run) for own in self.axes for run in own.holes(target.region.spans[own.axis])
        ]

        def run(x: Array, out: Array) -> None:
            x = x[window]
            for fill, layout in work[:-1]:
                fill(x, result := runtime.empty(layout.shape, layout.dtype))
                x = result
            work[-1][0](x, out)
            for part in holes:
                out[part] = self.outside

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        held = source.part(self.needs(target.region, volume))
        sizes = [slab.layout.nbytes for _, slab in self._passes(held, target)]
        # Order 0 gathers each pass's values into a new array before it stores them.
        gathered = [0 if self.order else size for size in sizes]
        kept = [copy_bytes(device, held.layout) if self.order else 0, *sizes[:-1], 0]
        taps = _TAP_BYTES * sum(target.region.shape[own.axis] for own in self.axes)
        return Estimate((), 0.0, taps + max(map(sum, zip(kept, kept[1:], gathered))))

    def of_constant(self, value: float) -> float | None:
        # In a mask, a hole means the same as the 0 beyond the source.
        return value if self._is_covered or math.isnan(value) or value == self.outside else None
