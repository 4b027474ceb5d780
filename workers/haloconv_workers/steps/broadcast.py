"""Repeats a value along its axes of length 1, so that it can be combined with a larger one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep


@dataclass(frozen=True)
class Broadcast(UnaryStep):
    """The source, repeated along each axis on which it has one voxel."""

    grid: GridMap
    """How the result's grid lies on the source's."""

    is_view = True

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return sources[0].newbyteorder("=")

    def grid_map(self, volume: Shape) -> GridMap:
        return self.grid

    def needs(self, wanted: Region, volume: Shape) -> Region:
        return Region.of([(0, 1) if length == 1 else span for span, length in zip(wanted.spans, volume)])

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        window = self.needs(target.region, volume).slices(source.region)

        def run(x: Array, out: Array) -> None:
            out[...] = x[window]

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        return Estimate((), 0.0, 0)

    def of_constant(self, value: float) -> float | None:
        return value
