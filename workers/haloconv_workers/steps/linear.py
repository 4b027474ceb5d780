"""Correlation with one stencil."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from haloconv_workers.core.boundary import Boundary
from haloconv_workers.core.device import Device
from haloconv_workers.core.layout import Array, DType, Operation
from haloconv_workers.core.problem import Method, Problem
from haloconv_workers.core.region import Region, Shape
from haloconv_workers.core.runtime import Runtime
from haloconv_workers.core.stencil import Stencil
from haloconv_workers.engines.choice import choose, correlator
from haloconv_workers.steps.base import CostClass, Estimate, Slab, UnaryStep


def _real(slab: Slab) -> Slab:
    """A view of its real or imaginary parts."""
    return slab._replace(layout=slab.layout.real_part)


@dataclass(frozen=True)
class Linear(UnaryStep):
    stencil: Stencil
    boundary: Boundary
    method: Method = "auto"
    wide: bool = False
    """Whether it computes in float64 whatever the program's arithmetic is."""
    reads_finite: bool = False
    """Whether its source is known to hold neither NaN nor infinity."""
    magnification: float = 1.0
    """See `Problem.magnification`."""
    support: Region | None = None
    """See `Problem.support`. This box is one of the volume."""

    @property
    def cost_class(self) -> CostClass:
        stencil = self.stencil
        is_separable = tuple(stencil.factors(np.dtype(dtype)) is not None for dtype in (np.float32, np.float64))
        geometry = stencil.axes, stencil.shape, stencil.anchor, self.boundary.modes
        return CostClass((geometry, is_separable, self.method, self.wide, self.reads_finite), stencil.nonzero)

    def result_dtype(self, sources: Sequence[DType], real: DType) -> DType:
        return super().result_dtype(sources, np.dtype(np.float64) if self.wide else real)

    def wraps(self, ndim: int) -> tuple[bool, ...]:
        return tuple(mode == "wrap" and reach > 0 for mode, reach in zip(self.boundary.modes, self.reach(ndim)))

    def reach(self, ndim: int) -> Shape:
        return self.stencil.reach(ndim)

    def split(self, dtype: DType) -> tuple[Linear, Linear]:
        """Separable weights as a pass along their first axis, and then the rest."""
        axis, *axes = self.stencil.axes
        anchor, *anchors = self.stencil.anchor
        first, *rest = self.stencil.factors(dtype) or ()
        head = Stencil((axis,), (anchor,), [first])
        tail = Stencil(tuple(axes), tuple(anchors), rest)
        filtered_boundary = self.boundary.with_cval(self.boundary.cval * head.total)
        return Linear(head, self.boundary, self.method), Linear(tail, filtered_boundary, self.method)

    def problems(self, volume: Shape, source: Slab, target: Slab) -> Iterator[tuple[Region, Region, Problem]]:
        """Each piece of the target, with a source whose edges are true faces or out of the weights' reach."""
        for piece in self.pieces(target.region, volume):
            held = self.needs(piece, volume)
            offset = tuple(a - b for a, b in zip(piece.start, held.start))
            layouts = source.part(held).layout, target.part(piece).layout
            problem = Problem(self.stencil, self.boundary, *layouts, offset)
            problem = problem._replace(is_finite=self.reads_finite, magnification=self.magnification)
            support = self.support and self.support.intersection(held).moved([-start for start in held.start])
            yield held, piece, problem._replace(support=support)

    def bind_unary(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        if target.layout.dtype.kind == "c":
            return self._bind_parts(runtime, volume, source, target)
        problems = list(self.problems(volume, source, target))
        if problems[0][:2] == (source.region, target.region):
            return correlator(runtime, problems[0][2], self.method)
        calls = [
            (correlator(runtime, problem, self.method), held.slices(source.region), piece.slices(target.region))
            for held, piece, problem in problems
        ]

        def run(x: Array, out: Array) -> None:
            for correlate, held, piece in calls:
                correlate(x[held], out[piece])

        return run

    def _bind_parts(self, runtime: Runtime, volume: Shape, source: Slab, target: Slab) -> Operation:
        """The real and imaginary parts are filtered apart, in place."""
        slabs = (_real(source), _real(target))
        is_complex = source.layout.dtype.kind == "c"
        real = self.bind_unary(runtime, volume, *slabs)
        imaginary = dataclasses.replace(self, boundary=self.boundary.with_cval(0.0)).bind_unary(runtime, volume, *slabs)

        def run(x: Array, out: Array) -> None:
            real(x.real, out.real)
            if is_complex:
                imaginary(x.imag, out.imag)
            else:
                out.imag[...] = 0

        return run

    def estimate_unary(self, device: Device, volume: Shape, source: Slab, target: Slab) -> Estimate:
        if target.layout.dtype.kind == "c":
            each = self.estimate_unary(device, volume, _real(source), _real(target))
            return Estimate.in_turn([each, each._replace(spectra=0)])
        choices = [choose(device, problem, self.method) for *_, problem in self.problems(volume, source, target)]
        main = max(choices, key=lambda choice: choice.scheme.seconds)
        return Estimate.in_turn(list(map(Estimate.of_choice, choices)))._replace(choices=(main,))

    def of_constant(self, value: float) -> float | None:
        if math.isnan(value):
            dense = self.stencil.nonzero == self.stencil.size
            return value if dense or (self.stencil.nonzero and not self.boundary.has_constant) else None
        uniform = math.isfinite(value) and (not self.boundary.has_constant or self.boundary.cval == value)
        return value * self.stencil.total if uniform else None
