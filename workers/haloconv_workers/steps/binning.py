"""Replaces each box of voxels by one statistic of it, which gives a coarser grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.boxes import Boxes, BoxStatistic
from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.region import Region, Shape, ceil_div
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.cpu.boxes import SLAB_VALUES, box_statistics, scratch_bytes, slabs
from haloconv_workers.cuda.boxes import bind_boxes
from haloconv_workers.cuda.runtime import CudaRuntime
from haloconv_workers.steps.base import CostClass, Estimate, Slab, UnaryStep, cut_at_faces


def _integer_sum_dtype(source: DType, count: int) -> DType:
    """The narrowest integer that holds any sum of this many values. Sums of 64-bit integers are float64."""
    if source.itemsize == 8:
        return np.dtype(np.float64)
    if source.kind == "i":
        return np.min_scalar_type(int(np.iinfo(source).min) * count)
    return np.min_scalar_type((1 if source.kind == "b" else int(np.iinfo(source).max)) * count)


@dataclass(frozen=True)
class Bin(UnaryStep):
    """One statistic of the valid voxels in each box of `factors` voxels.

    A last box that is cut short uses the voxels that it has. Only a box of holes alone gives a hole.
    """

    factors: Shape
    hole: float | None = None
    """For a mean: a value that marks holes, as NaN always does."""
    stored: DType | None = None
    """For a program's last step: the output's dtype, to which each part of the result is converted as it is made.

    Holes keep their value in an integer dtype, and are otherwise NaN.
    """
    statistic: BoxStatistic = "mean"
    keeps_unit: bool = True
    """False if the source's unit is untrue of the result, as Jy/pixel is of a mean. This changes no value."""
    percent: float | None = None
    """For a median: the percentile to take in its place."""

    @property
    def _boxes(self) -> Boxes:
        hole = None if self.hole is None or math.isnan(self.hole) else self.hole
        return Boxes(self.factors, self.statistic, hole, self.percent)

    @property
    def takes_complex(self) -> bool:
        return self.statistic in ("mean", "sum")

    @property
    def cost_class(self) -> CostClass:
        return CostClass((Bin, self.factors, self.statistic, self._boxes.hole is None, self.stored))

    @property
    def result_nodata(self) -> int | None:
        is_integer = self.stored is not None and self.stored.kind in "iu"
        return int(self.hole) if is_integer and self.hole is not None else None

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        if self.stored is not None:
            return self.stored
        source = sources[0].newbyteorder("=")
        if source.kind in "biu" and self.statistic in ("min", "max"):
            return np.dtype(np.uint8) if source.kind == "b" else source
        if source.kind in "biu" and self.statistic == "sum":
            return _integer_sum_dtype(source, self._boxes.size)
        return super().result_dtype(sources, real)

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

    def _computed_dtype(self, source: DType, target: DType) -> DType:
        """The dtype of the statistics before they are converted to the target's."""
        if self.stored is None:
            return target
        real = arithmetic_dtype(source, target)
        return np.result_type(real, np.complex64) if source.kind == "c" else real

    def _bind_kernel(self, runtime: CudaRuntime, source: Layout, target: Layout) -> Operation:
        dtype = self._computed_dtype(source.dtype, target.dtype)
        if dtype == target.dtype:
            return bind_boxes(runtime.launcher, self._boxes, source, target)
        computed = Layout.contiguous(target.shape, dtype)
        launch = bind_boxes(runtime.launcher, self._boxes, source, computed)
        convert = runtime.conversion(computed, target, self.result_nodata)

        def run(x: Array, out: Array) -> None:
            launch(x, results := runtime.empty(computed.shape, dtype))
            convert(results, out, None)

        return run

    def _bind_piece(self, runtime: Runtime, source: Layout, target: Layout) -> Operation:
        if isinstance(runtime, CudaRuntime) and source.dtype.kind != "c":
            return self._bind_kernel(runtime, source, target)
        boxes = self._boxes
        dtype = self._computed_dtype(source.dtype, target.dtype)

        def run(x: Array, out: Array) -> None:
            for part, part_out in slabs(x, out, self.factors) if runtime.device.kind == "cpu" else [(x, out)]:
                results = box_statistics(runtime.xp, part, boxes, dtype)
                runtime.conversion(Layout.of(results), Layout.of(part_out), self.result_nodata)(results, part_out, None)

        return run

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        work = []
        for piece in self.pieces(target.region, volume):
            held = self.needs(piece, volume)
            fill = self._bind_piece(runtime, source.part(held).layout, target.part(piece).layout)
            work.append((fill, held.slices(source.region), piece.slices(target.region)))

        def run(x: Array, out: Array) -> None:
            for fill, read, written in work:
                fill(x[read], out[written])

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        dtype = self._computed_dtype(source.layout.dtype, target.layout.dtype)
        if device.kind == "cuda" and dtype.kind != "c":
            return Estimate((), 0.0, 0 if dtype == target.layout.dtype else target.region.size * dtype.itemsize)
        values = self.needs(target.region, volume).size
        if device.kind == "cpu":
            values = min(values, max(SLAB_VALUES, self._boxes.size))
        return Estimate((), 0.0, scratch_bytes(values, self._boxes, source.layout.dtype, dtype))

    def of_constant(self, value: float) -> float | None:
        if self.statistic == "sum" and math.isfinite(value) and value:
            # A last box that is cut short has another sum.
            return None
        return math.nan if value == self.hole and self.result_nodata is None else value
