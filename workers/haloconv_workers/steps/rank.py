"""A percentile of each voxel's window, such as its median, minimum or maximum."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Layout, Operation
from haloconv_workers.core.precision import arithmetic_dtype
from haloconv_workers.core.problem import RankMethod
from haloconv_workers.core.rank_problem import MEDIAN, RankProblem, holes_in
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.engines.rank_choice import choose_rank, rank_operation
from haloconv_workers.steps.base import Estimate, Slab
from haloconv_workers.steps.unpack import storable
from haloconv_workers.steps.window import WindowStep


def plain_dtype(stored: DType) -> DType:
    """The dtype in which a step keeps stored values as they are: in native byte order, and uint8 for bool."""
    return np.dtype(np.uint8) if stored.kind == "b" else stored.newbyteorder("=")


@dataclass(frozen=True)
class Rank(WindowStep):
    """Each result is one of the source's values, in the source's dtype, unless that dtype can't hold `cval`."""

    percent: float = MEDIAN
    method: RankMethod = "auto"
    nodata: float | None = None
    """A value that marks holes in the source, as NaN does. In integers it also marks those of the result."""

    @property
    def result_nodata(self) -> int | None:
        return int(self.nodata) if self.nodata is not None and float(self.nodata).is_integer() else None

    def cval_in(self, dtype: DType) -> float | None:
        """`cval` as a dtype holds it, if it does. As a float, the largest integer of 64 bits has been rounded up."""
        if dtype.kind in "iu" and self.boundary.cval == float(np.iinfo(dtype).max):
            return int(np.iinfo(dtype).max)
        return storable(self.boundary.cval, dtype)

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        dtype = plain_dtype(sources[0])
        if self.cval_in(dtype) is not None:
            return dtype
        wider = np.result_type(real, arithmetic_dtype(dtype, None))
        return wider if self.cval_in(wider) is not None else np.dtype(np.float64)

    def _engine_slabs(self, volume: Shape, source: Slab, target: Slab) -> tuple[Slab, Slab]:
        """The arrays that the engine works on. They are the step's own, unless those need converting."""
        dtype = np.dtype(np.float32) if target.layout.dtype == np.float16 else target.layout.dtype
        needed = self.needs(target.region, volume)
        values = Slab.contiguous(needed, dtype) if self._converts(source.layout, dtype) else source.part(needed)
        return values, target if target.layout.dtype == dtype else Slab.contiguous(target.region, dtype)

    def _marks_floats(self, dtype: DType) -> bool:
        """Tell if `nodata` must become NaN first, which is the only hole that the engines know in floats."""
        return self.nodata is not None and dtype.kind == "f"

    def _converts(self, source: Layout, dtype: DType) -> bool:
        return source.dtype != dtype or self._marks_floats(dtype)

    def _problems(self, volume: Shape, source: Slab, target: Slab) -> Iterator[tuple[Region, Region, RankProblem]]:
        """Each piece of the target, with a source whose edges are true faces or out of the window's reach."""
        dtype = target.layout.dtype
        cval = self.cval_in(dtype)
        assert cval is not None
        for piece in self.pieces(target.region, volume):
            held = self.needs(piece, volume)
            problem = RankProblem(
                self.stencil,
                self.percent,
                self.boundary.with_cval(cval),
                source.part(held).layout,
                target.part(piece).layout,
                offset=tuple(a - b for a, b in zip(piece.start, held.start)),
                hole_rule=self.hole_rule,
                nodata=None if dtype.kind == "f" else self.result_nodata,
                is_one_of_many=self.is_one_of_many,
            )
            yield held, piece, problem

    def _operation(self, runtime: Runtime, problem: RankProblem) -> Operation:
        if self.is_one_of_many:
            return choose_rank(runtime.device, problem, self.method).scheme.bind(runtime)
        return rank_operation(runtime, problem, self.method)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        values_slab, results_slab = self._engine_slabs(volume, source, target)
        calls = [
            (self._operation(runtime, problem), held.slices(values_slab.region), piece.slices(target.region))
            for held, piece, problem in self._problems(volume, values_slab, results_slab)
        ]
        dtype = results_slab.layout.dtype
        converts = self._converts(source.layout, dtype)
        if len(calls) == 1 and not converts and (values_slab, results_slab) == (source, target):
            return calls[0][0]
        needed = values_slab.region.slices(source.region)

        def run(x: Array, out: Array) -> None:
            stored = x[needed]
            values = stored.astype(dtype, order="C") if converts else stored
            if self._marks_floats(dtype):
                runtime.xp.copyto(values, math.nan, where=holes_in(stored, self.nodata))
            results = out if out.dtype == dtype else runtime.empty(out.shape, dtype)
            for operation, held, piece in calls:
                operation(values[held], results[piece])
            if results is not out:
                out[...] = results

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        values, results = self._engine_slabs(volume, source, target)
        choices = [choose_rank(device, problem, self.method) for *_, problem in self._problems(volume, values, results)]
        copies = 0 if results == target else results.layout.nbytes
        if self._converts(source.layout, values.layout.dtype):
            copies += values.layout.nbytes + values.region.size
        main = max(choices, key=lambda choice: choice.scheme.seconds)
        return Estimate.in_turn(list(map(Estimate.of_choice, choices)), copies)._replace(choices=(main,))

    def of_constant(self, value: float) -> float | None:
        return value if self.is_same_beyond(value) else None
