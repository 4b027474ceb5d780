"""Correlation with weights that differ from one row of a map to the next."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.device import Device, Gpu
from haloconv_workers.core.layout import Array, Operation
from haloconv_workers.core.problem import Scheme
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.row_weights import RowProblem, RowWeights
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.choice import Choice
from haloconv_workers.engines.cpu import rows as cpu_rows
from haloconv_workers.engines.cuda import rows as cuda_rows
from haloconv_workers.steps.base import Estimate, Slab, UnaryStep

_TABLE_TEMPORARIES = 10
"""The arrays of a table's size that exist at once while it is made."""


def _scheme(device: Device, problem: RowProblem) -> Scheme:
    return cuda_rows.scheme(device, problem) if isinstance(device, Gpu) else cpu_rows.scheme(problem)


@dataclass(frozen=True)
class ByRow(UnaryStep):
    weights: RowWeights
    row_axis: int
    column_axis: int | None
    """It may be None if the weights don't reach along the rows."""
    boundary: Boundary

    takes_complex = False

    def reach(self, ndim: int) -> Shape:
        by_axis = dict(zip((self.row_axis, self.column_axis), self.weights.reach))
        return tuple(by_axis.get(axis, 0) for axis in range(ndim))

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(mode == "wrap" and reach > 0 for mode, reach in zip(self.boundary.modes, self.reach(ndim)))

    def _problems(self, volume: Shape, source: Slab, target: Slab) -> Iterator[tuple[Region, Region, RowProblem]]:
        """Each piece of the target, with a source whose edges are true faces or out of the weights' reach."""
        for piece in self.pieces(target.region, volume):
            held = self.needs(piece, volume)
            problem = RowProblem(
                self.weights,
                self.row_axis,
                self.column_axis,
                self.boundary,
                source.part(held).layout,
                target.part(piece).layout,
                offset=tuple(a - b for a, b in zip(piece.start, held.start)),
                first_row=piece.start[self.row_axis],
                volume_rows=volume[self.row_axis],
            )
            yield held, piece, problem

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        calls = [
            (_scheme(runtime.device, problem).bind(runtime), held.slices(source.region), piece.slices(target.region))
            for held, piece, problem in self._problems(volume, source, target)
        ]

        def run(x: Array, out: Array) -> None:
            for correlate, held, piece in calls:
                correlate(x[held], out[piece])

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        problems = [problem for *_, problem in self._problems(volume, source, target)]
        choices = [Choice(_scheme(device, problem), "the sizes are distances on the Earth") for problem in problems]
        cost = Estimate.in_turn(list(map(Estimate.of_choice, choices)))._replace(choices=(choices[0],))
        making = _TABLE_TEMPORARIES * max(problem.table_bytes for problem in problems)
        if isinstance(device, Gpu):
            return cost._replace(host_scratch=making)
        return cost._replace(scratch=cost.scratch + making, spectra=problems[0].all_table_bytes)

    def of_constant(self, value: float) -> float | None:
        beyond = self.boundary.cval
        if self.boundary.has_constant and any(self.weights.reach) and repr(float(beyond)) != repr(float(value)):
            return None
        keeps_level = self.weights.averages and math.isfinite(value)
        return value if keeps_level or value == 0 or math.isnan(value) else None
