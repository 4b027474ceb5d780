"""Cuts a box out of a value, so that a step which changes the grid sees only the job's selection."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from haloconv_workers.core.device import Device
from haloconv_workers.core.grid import GridMap
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep, cut_at_faces


@dataclass(frozen=True)
class Crop(UnaryStep):
    """A box of the source, as a volume of its own."""

    box: Region

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return sources[0].newbyteorder("=")

    def grid_map(self, volume: Shape) -> GridMap:
        return GridMap.of_region(self.box)

    def needs(self, wanted: Region, volume: Shape) -> Region:
        spans = []
        for (start, stop), (first, last), length in zip(wanted.spans, self.box.spans, volume):
            size = last - first
            if size == length:
                spans.append((start, stop))
            elif start // size == (stop - 1) // size:
                spans.append((first + start % size, first + start % size + stop - start))
            else:
                # A later step wraps round the faces of the box, and so reads both of its ends.
                spans.append((first, last))
        return Region.of(spans)

    def pieces(self, wanted: Region, volume: Shape) -> list[Region]:
        return cut_at_faces(wanted, [size if size < length else None for size, length in zip(self.box.shape, volume)])

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        windows = [
            (self.needs(piece, volume).slices(source.region), piece.slices(target.region))
            for piece in self.pieces(target.region, volume)
        ]

        def run(x: Array, out: Array) -> None:
            for held, piece in windows:
                out[piece] = x[held]

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        return Estimate((), 0.0, 0)

    def of_constant(self, value: float) -> float | None:
        return value
